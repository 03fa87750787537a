"""Files as people save them, and the ways in which they reach the server."""

import asyncio
import base64
import itertools
import random
import time

import numpy as np
import pytest
from PIL import Image

from banyan.media.decoding import BadMedia, read_image, read_video, video_pixels
from banyan.media.fetching import Fetcher
from banyan.media.sources import unpack
from banyan.settings.config import MediaConfig, StartupError
from vision.hosts import Host
from vision_checkpoints import noise, saved

CONFIG = MediaConfig()
RED, BLUE, WHITE, GREY = (200, 30, 30), (30, 30, 200), (255, 255, 255), (90, 90, 90)


def halves(left, right, mode="RGB"):
    image = Image.new(mode, (48, 32), left)
    image.paste(Image.new(mode, (24, 32), right), (24, 0))
    return image


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


FLAG = halves(RED, BLUE)
PALETTE = FLAG.quantize(2)
CLEAR = PALETTE.getpixel((40, 0))
# The file, and the colours of its left and right halves as a viewer shows them.
FILES = {
    **{kind: (saved(FLAG, kind), RED, BLUE) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")},
    "progressive": (saved(FLAG, "JPEG", progressive=True), RED, BLUE),
    "a phone's JPEG with a second picture": (saved(FLAG, "MPO", save_all=True, append_images=[noise(9, 9)]), RED, BLUE),
    "animated": (saved(FLAG, "GIF", save_all=True, append_images=[noise(48, 32)]), RED, BLUE),
    "grey": (saved(halves(90, 255, "L"), "JPEG"), GREY, WHITE),
    "16-bit grey": (saved(halves(90 * 257, 65535, "I;16")), GREY, WHITE),
    "one bit": (saved(halves(0, 1, "1")), (0, 0, 0), WHITE),
    "palette": (saved(PALETTE), RED, BLUE),
    "clear palette": (saved(PALETTE, transparency=CLEAR), RED, WHITE),
    "clear GIF": (saved(PALETTE, "GIF", transparency=CLEAR), RED, WHITE),
    "alpha": (saved(halves((*RED, 255), (0, 0, 0, 0), "RGBA")), RED, WHITE),
    "half alpha": (saved(halves((0, 0, 0, 165), (0, 0, 0, 0), "RGBA"), "WEBP", lossless=True), GREY, WHITE),
    "grey alpha": (saved(halves((90, 255), (0, 0), "LA")), GREY, WHITE),
    "CMYK": (saved(FLAG.convert("CMYK"), "JPEG"), RED, BLUE),
    "turned": (saved(FLAG.rotate(90, expand=True), "JPEG", exif=exif(6)), RED, BLUE),
    "mirrored": (saved(FLAG, "WEBP", exif=exif(2)), BLUE, RED),
    "damaged EXIF": (saved(FLAG, exif=b"Exif\0\0nonsense"), RED, BLUE),
}


@pytest.mark.parametrize("name", FILES)
def test_file_reads_as_a_viewer_shows_it(name):
    file, left, right = FILES[name]
    image = read_image(file, CONFIG)
    assert (image.mode, image.size) == ("RGB", (48, 32))
    assert np.abs(np.array([image.getpixel((6, 16)), image.getpixel((42, 16))]) - [left, right]).max() <= 6


@pytest.mark.filterwarnings("ignore")
def test_damaged_file_is_read_or_refused_and_never_raises_anything_else():
    draw, refused = random.Random(0), 0
    for file, *_ in list(FILES.values()) * 10:
        damaged = bytearray(file[: draw.choice([len(file), draw.randrange(len(file))])] or b"0")
        for _ in range(3):
            damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        try:
            frames, _ = read_video([bytes(damaged)], None, MediaConfig(max_image_pixels=1 << 16))
            assert {frame.mode for frame in frames} == {"RGB"}
        except BadMedia:
            refused += 1
    assert refused > 100


def test_limits_are_checked_before_any_pixel_is_decoded():
    header = saved(noise(40, 30))[:60]
    with pytest.raises(BadMedia, match="is 40 by 30 pixels, and --max-image-pixels is 1,199"):
        read_image(header, MediaConfig(max_image_pixels=1199))
    with pytest.raises(BadMedia, match="is damaged"):
        read_image(header, MediaConfig(max_image_pixels=1200))
    with pytest.raises(BadMedia, match="at most 200 times"):
        read_image(saved(noise(1, 201)), CONFIG)
    with pytest.raises(BadMedia, match="is not a PNG"):
        read_image(saved(FLAG, "TIFF"), CONFIG)
    frames = [noise(4, 4, seed) for seed in range(17)]
    with pytest.raises(BadMedia, match="has 17 frames and at least 272 pixels"):
        read_video([saved(frames[0], save_all=True, append_images=frames[1:])], None, MediaConfig(max_image_pixels=16))


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_every_frame_of_an_animation_counts_for_its_pixels(kind):
    first, *rest = (noise(12, 10, seed) for seed in range(7))
    assert video_pixels([saved(first, kind, save_all=True, append_images=rest)], CONFIG) == 7 * 12 * 10


def test_gif_that_outgrows_its_header_has_the_difference_counted():
    file = bytearray(saved(noise(4, 4), "GIF", save_all=True, append_images=[noise(4, 4, 1)]))
    second_frame = file.rindex(b",\0\0\0\0\x04\0\x04\0")
    file[second_frame + 1] = 96  # its left edge
    growth = []
    read_video([bytes(file)], None, CONFIG, growth.append)
    assert (video_pixels([bytes(file)], CONFIG), sum(growth)) == (2 * 4 * 4, 96 * 4)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_animation_is_sampled_by_its_clock(kind):
    first, *rest = (Image.new("RGB", (8, 8), (shade,) * 3) for shade in range(0, 200, 20))
    file = saved(first, kind, save_all=True, append_images=rest, duration=[1000] + [250] * 8 + [1000], lossless=True)
    frames, interval = read_video([file], None, CONFIG)
    assert ([frame.getpixel((0, 0))[0] for frame in frames], interval) == ([0, 0, 20, 60, 100, 140, 180, 180], 0.5)


def test_too_many_frames_are_thinned_and_all_take_the_first_ones_size():
    files = [saved(Image.new("L", (8 + shade, 8), shade)) for shade in range(9)]
    frames, interval = read_video(files, 6, MediaConfig(max_video_frames=3))
    assert ([(frame.size, frame.getpixel((0, 0))[0]) for frame in frames], interval) == (
        [((8, 8), shade) for shade in (0, 3, 6)],
        0.5,
    )


def test_base64_is_read_as_clients_write_it():
    file = bytes(range(256))
    plain = base64.b64encode(file).decode()
    spellings = plain, plain.rstrip("="), base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()
    for opening, packed in itertools.product(["", "data:;base64,", " DATA:image/jpg;charset=utf-8;base64,"], spellings):
        assert unpack(opening + packed) == [file]


def fetch(*links, hosts, **limits):
    async def run():
        fetcher = Fetcher(MediaConfig(hosts, **limits))
        return [await fetcher.fetch(link) for link in links]

    return asyncio.run(run())


def test_each_redirect_is_checked():
    with Host() as listed, Host() as other:
        target, elsewhere = listed.serve("/a", b"file"), other.serve("/a", b"private")
        assert fetch(listed.serve("/near", status=302, Location="/a"), hosts=[listed.name]) == [b"file"]
        away = listed.serve("/away", status=307, Location=elsewhere)
        refusals = {
            away: f"redirects to {other.name}, which",
            elsewhere: f"is at {other.name}, which",
            f"http://{listed.name}@{other.name}/a": f"is at {other.name}, which",
            listed.serve("/file", status=302, Location="file:///a.png"): "other than an http",
            listed.serve("/loop", status=301, Location="/loop"): "more than 5 times",
            listed.serve("/gone", status=404): "answered 404",
            listed.serve("/short", b"fi", **{"Content-Length": 4}): "could not be fetched",
        }
        for link, message in refusals.items():
            with pytest.raises(BadMedia, match=message):
                fetch(link, hosts=[listed.name])
        assert not other.asked
        assert fetch(away, target, hosts=["127.0.0.1"]) == [b"private", b"file"]


def test_a_requests_links_share_its_limits_on_size_and_time():
    def dripping():
        while True:
            time.sleep(0.01)
            yield b"0"

    with Host() as host:
        small, limits = host.serve("/small", bytes(600)), {"hosts": [host.name], "max_fetched_bytes": 1200}
        assert fetch(small, small, **limits) == [bytes(600)] * 2
        for links in [small] * 3, [host.serve("/endless", itertools.repeat(bytes(100)))]:
            with pytest.raises(BadMedia, match="--max-fetched-bytes is 1,200"):
                fetch(*links, **limits)
        with pytest.raises(BadMedia, match="--media-fetch-timeout is 0.2 s"):
            fetch(host.serve("/slow", dripping()), hosts=[host.name], media_fetch_timeout=0.2)


@pytest.mark.parametrize("name", ["https://example.com", "*.example.com", "a.com,b.com"])
def test_host_that_could_never_match_stops_the_start(name):
    with pytest.raises(StartupError, match="HOST:PORT"):
        MediaConfig([name])
