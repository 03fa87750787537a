"""From files, as people save them, to upright RGB images. Every function blocks."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from banyan.media.parts import MAX_FRAMES
from banyan.settings.config import MediaConfig

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_ASPECT_RATIO = 200
VIDEO_IMAGES = 16  # the frames that are decoded for one video may hold the pixels of this many of the largest images
FRAMES_PER_SECOND = 2.0  # picked from an animation, and assumed of frames that come one by one
FEWEST_FRAMES = 4
DEFAULT_FRAME_MS = 100  # what browsers make of a frame without a duration


class BadMedia(Exception):
    """Its message ends a sentence that begins with the field's name."""


def read_image(file: bytes, config: MediaConfig) -> Image.Image:
    """Of an animation, its first frame."""
    with _reading():
        return _rgb(_open(file, config))


def read_video(files: Sequence[bytes], fps: float | None, config: MediaConfig) -> tuple[Iterator[Image.Image], float]:
    """The frames that are picked, each decoded when it is asked for, and the seconds between them."""
    with _reading():
        first = _open(files[0], config)
        durations = _durations(first, config) if len(files) == 1 else []
    if len(durations) > 1:
        ends = np.cumsum(durations)
        count = min(max(round(ends[-1] * FRAMES_PER_SECOND), FEWEST_FRAMES), len(ends), config.max_video_frames)
        picked = np.searchsorted(ends, (np.arange(count) + 1e-6) * ends[-1] / count)
        return _animation(_open(files[0], config), picked.tolist()), float(ends[-1]) / count
    count = min(len(files), config.max_video_frames)
    stills = _stills([files[index * len(files) // count] for index in range(count)], config)
    return stills, len(files) / count / (fps or FRAMES_PER_SECOND)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadMedia:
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


def _durations(image: Image.Image, config: MediaConfig) -> list[float]:
    """In seconds. A frame builds on those before it, so all are decoded."""
    count, durations, pixels = getattr(image, "n_frames", 1), [], 0
    for index in range(count):
        image.seek(index)
        _check_size(image, config)  # a GIF's frame may grow its canvas
        pixels += image.width * image.height
        _check_total(count, pixels + (count - index - 1) * image.width * image.height, config)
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
    size, pixels = None, 0
    for file in files:
        frame = read_image(file, config)
        size = size or frame.size
        pixels += max(frame.width * frame.height, size[0] * size[1])
        _check_total(len(files), pixels, config)
        yield frame.resize(size)
