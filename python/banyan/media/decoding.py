"""From files, as people save them, to upright RGB images. Every function blocks."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from banyan.media.parts import MAX_FRAMES, TooManyPixels
from banyan.settings.config import MediaConfig

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_ASPECT_RATIO = 200
VIDEO_IMAGES = 16  # the frames that are decoded for one video may hold the pixels of this many of the largest images
FRAMES_PER_SECOND = 2.0  # picked from an animation, and assumed of frames that come one by one
FEWEST_FRAMES = 4
DEFAULT_FRAME_MS = 100  # what browsers make of a frame without a duration


class BadMedia(Exception):
    """Its message ends a sentence that begins with the field's name."""


def image_pixels(file: bytes, config: MediaConfig) -> int:
    """How many pixels `read_image` decodes, by the file's header."""
    with _reading():
        image = _open(file, config)
    return image.width * image.height


def video_pixels(files: Sequence[bytes], config: MediaConfig) -> int:
    """How many pixels `read_video` decodes, by the files' headers."""
    if len(files) == 1:
        with _reading():
            frames = getattr(_open(files[0], config), "n_frames", 1)
        pixels = frames * image_pixels(files[0], config)
    else:
        sizes = [image_pixels(file, config) for file in _picked_stills(files, config)]
        frames = len(sizes)
        pixels = sum(max(size, sizes[0]) for size in sizes)  # each is scaled to the first one's size
    _check_total(frames, pixels, config)
    return pixels


def read_image(file: bytes, config: MediaConfig) -> Image.Image:
    """The image, or the first frame of an animation."""
    with _reading():
        return _rgb(_open(file, config))


def read_video(
    files: Sequence[bytes], fps: float | None, config: MediaConfig, count_growth: Callable[[int], None] = lambda _: None
) -> tuple[Iterator[Image.Image], float]:
    """The frames that are picked, each decoded when it is asked for, and the seconds between them.

    A GIF's frame may grow its canvas. `count_growth` is told of those pixels, which `video_pixels` cannot know.
    """
    with _reading():
        first = _open(files[0], config)
        durations = _durations(first, config, count_growth) if len(files) == 1 else []
    if len(durations) > 1:
        ends = np.cumsum(durations)
        count = min(max(round(ends[-1] * FRAMES_PER_SECOND), FEWEST_FRAMES), len(ends), config.max_video_frames)
        picked = np.searchsorted(ends, (np.arange(count) + 1e-6) * ends[-1] / count)
        return _animation(_open(files[0], config), picked.tolist()), float(ends[-1]) / count
    stills = _picked_stills(files, config)
    return _stills(stills, config), len(files) / len(stills) / (fps or FRAMES_PER_SECOND)


def _picked_stills(files: Sequence[bytes], config: MediaConfig) -> list[bytes]:
    count = min(len(files), config.max_video_frames)
    return [files[index * len(files) // count] for index in range(count)]


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (BadMedia, TooManyPixels):
        raise
    except UnidentifiedImageError:
        raise BadMedia("is not a PNG, JPEG, WebP, GIF or BMP file. Send a video as its frames.") from None
    except Image.DecompressionBombError as error:
        raise BadMedia(f"has too many pixels: {error}") from None
    except Exception as error:  # a decoder raises whatever the damage leads it to
        raise BadMedia(f"is damaged, and cannot be decoded: {error}") from None


def _open(file: bytes, config: MediaConfig) -> Image.Image:
    """Reads no more than the header."""
    image = Image.open(io.BytesIO(file), formats=FORMATS)
    _check_size(image, config)
    return image


def _check_size(image: Image.Image, config: MediaConfig) -> None:
    size = f"is {image.width:,} by {image.height:,} pixels"
    if image.width * image.height > config.max_image_pixels:
        raise BadMedia(f"{size}, and --max-image-pixels is {config.max_image_pixels:,}. Scale it down.")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise BadMedia(f"{size}, and one side may be at most {MAX_ASPECT_RATIO} times the other.")


def _rgb(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # viewers show a photo whose EXIF is damaged, too
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _durations(image: Image.Image, config: MediaConfig, count_growth: Callable[[int], None]) -> list[float]:
    """Each frame's duration in seconds. A frame builds on those before it, so all are decoded."""
    count = getattr(image, "n_frames", 1)
    durations = []
    pixels = 0
    declared = image.width * image.height
    for index in range(count):
        image.seek(index)
        _check_size(image, config)  # a GIF's frame may grow its canvas
        pixels += image.width * image.height
        _check_total(count, pixels + (count - index - 1) * image.width * image.height, config)
        count_growth(image.width * image.height - declared)
        image.load()
        durations.append((image.info.get("duration") or DEFAULT_FRAME_MS) / 1000)
    return durations


def _check_total(frames: int, pixels: int, config: MediaConfig) -> None:
    most = VIDEO_IMAGES * config.max_image_pixels
    if frames > MAX_FRAMES or pixels > most:
        limits = f"the limits are {MAX_FRAMES:,} and {most:,}"
        raise BadMedia(f"has {frames:,} frames and at least {pixels:,} pixels in all, and {limits}.")


def _animation(image: Image.Image, picked: list[int]) -> Iterator[Image.Image]:
    size = None
    for index in picked:
        with _reading():
            image.seek(index)
            frame = _rgb(image)
        size = size or frame.size
        yield frame.resize(size)


def _stills(files: list[bytes], config: MediaConfig) -> Iterator[Image.Image]:
    size = None
    for file in files:
        frame = read_image(file, config)
        size = size or frame.size
        yield frame.resize(size)
