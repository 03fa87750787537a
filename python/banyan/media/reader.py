"""Puts a request's images and videos in its prompt. All decoding and scaling happens in threads of its own."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from banyan.media.decoding import BadMedia, image_pixels, read_image, read_video, video_pixels
from banyan.media.families import VisionFamily
from banyan.media.layouts import Cut, Parts
from banyan.media.parts import Media, Placeholders, TooManyPixels
from banyan.media.settings import load_layout
from banyan.media.sources import is_link, unpack
from banyan.protocol.messages import MultimodalItem, Placement, RequestError
from banyan.settings.config import Config, StartupError
from banyan.text.tokenizer import Tokenizer, TooManyTokens

if TYPE_CHECKING:
    from banyan.media.fetching import Fetcher

T = TypeVar("T")

THREADS = min(8, os.cpu_count() or 1)
CACHE_BYTES = 256 << 20
# Over all the prompts of one request:
MAX_DECODED_PIXELS = 1 << 32
MAX_PIXEL_BYTES = 1 << 30  # after scaling


class Expanded(NamedTuple):
    """Tokens, with the multimodal items among them."""

    token_ids: list[int]
    items: tuple[MultimodalItem, ...]

    @property
    def size(self) -> int:
        return sum(len(item.pixels) for item in self.items)


@dataclass
class Content:
    """The files of an image or a video, and then what they become. All its repeats in a request share it."""

    media: Media
    key: bytes  # in the cache
    files: list[bytes]
    expanded: Expanded | None


class Gathered(NamedTuple):
    """A prompt whose files are at hand and within the limits. None has been decoded yet."""

    token_ids: list[int]
    contents: dict[int, Content]  # by the index of the placeholder, in order
    salt: str


@dataclass
class Allowance:
    """What one request has used so far, over all its prompts."""

    fetcher: "Fetcher | None" = None
    contents: dict[Hashable, Content] = field(default_factory=dict)  # by the salt, and by what the client sent
    decoded_pixels: int = 0
    scaled_bytes: int = 0

    def count_decoded(self, pixels: int) -> None:
        self.decoded_pixels += pixels
        if self.decoded_pixels > MAX_DECODED_PIXELS:
            raise TooManyPixels(f"The request's images have more than {MAX_DECODED_PIXELS:,} pixels to decode.")

    def count_scaled(self, size: int) -> None:
        self.scaled_bytes += size
        if self.scaled_bytes > MAX_PIXEL_BYTES:
            raise TooManyPixels(f"Once scaled, the request's images take more than {MAX_PIXEL_BYTES:,} bytes.")

    async def fetch(self, link: str) -> bytes:
        if self.fetcher is None:
            raise BadMedia("is a link, and this server fetches none without --allowed-media-domains. Send a data URL.")
        return await self.fetcher.fetch(link)


class MediaReader:
    """Used from one event loop, which alone touches the cache."""

    def __init__(self, family: VisionFamily, config: Config, tokenizer: Tokenizer) -> None:
        self._config = config.media
        self._tokenizer = tokenizer
        layout = load_layout(family, config)
        self._layout = layout
        image, video = map(tokenizer.backend.id_to_token, (layout.image_id, layout.video_id))
        if image is None or video is None:
            raise StartupError(f"The tokenizer lacks the placeholder of config.json, whose id is {layout.image_id}.")
        self.placeholders = Placeholders(image, video, layout.inline)
        self._ids = {"image": layout.image_id, "video": layout.video_id}
        self._wrapped_video = tokenizer.encode(layout.inline.format(video), add_special_tokens=False)
        self._threads = ThreadPoolExecutor(THREADS, "media")
        # A conversation sends its images again at each turn.
        self._cache: LRUCache[bytes, Expanded] = LRUCache(CACHE_BYTES, getsizeof=lambda expanded: expanded.size)
        self._fetcher = None
        if config.media.allowed_media_domains:
            from banyan.media.fetching import Fetcher  # a server that fetches nothing needs no HTTP client

            self._fetcher = Fetcher

    def allowance(self) -> Allowance:
        return Allowance(self._fetcher(self._config) if self._fetcher else None)

    def in_prompt_order(self, token_ids: list[int], media: Sequence[Media], param: str) -> list[Media | None]:
        """The media in the order of a raw prompt's placeholders. If both kinds use one token, images come first."""
        kinds = {
            token_id: [each for each in media if self._ids[each.kind] == token_id] for token_id in self._ids.values()
        }
        for token_id, given in kinds.items():
            found = token_ids.count(token_id)
            if found != len(given):
                token = self._tokenizer.backend.id_to_token(token_id)
                counts = f"The prompt has {found:,} of the placeholder {token}, for {len(given):,} images or videos."
                raise RequestError(f"{counts} Write it once for each.", param)
        remaining = {token_id: iter(given) for token_id, given in kinds.items()}
        return [next(remaining[token_id]) for token_id in token_ids if token_id in kinds]

    async def gather(
        self, token_ids: list[int], media: Sequence[Media | None], salt: str, allowance: Allowance
    ) -> Gathered:
        """Fetches the files, and counts their pixels from their headers. A placeholder whose entry is None stays."""
        placeholders = set(self._ids.values())
        indices = [index for index, token_id in enumerate(token_ids) if token_id in placeholders]
        given = [(index, each) for index, each in zip(indices, media) if each is not None]
        if len(indices) != len(media):
            raise RequestError("This tokenizer does not keep image placeholders whole, so it cannot take images.")
        for kind, most in (self._config.limit_mm_data_per_request or {}).items():
            of_kind = [each for _, each in given if each.kind == kind]
            if len(of_kind) > most:
                raise RequestError(f"A prompt may have at most {most:,} of the type {kind}.", of_kind[most].where)
        contents = {index: await self._content(each, salt, allowance) for index, each in given}
        return Gathered(token_ids, contents, salt)

    async def expand(self, prompt: Gathered, limit: int, allowance: Allowance) -> Expanded:
        """Replaces the placeholders. Past `limit`, it raises TooManyTokens."""
        ids: list[int] = []
        items: list[MultimodalItem] = []
        done = 0  # tokens of the prompt that are copied or replaced
        shift = 0
        for index, content in prompt.contents.items():
            if len(ids) > limit:
                raise TooManyTokens(limit)
            margin = 1 if self._is_wrapped_video(prompt.token_ids, index) else 0
            self._append(ids, prompt.token_ids[done : index - margin])
            done = index + 1 + margin
            expanded = await self._read(content, prompt.salt, allowance)
            self._append(ids, expanded.token_ids)
            start = len(ids) - len(expanded.token_ids)
            items += [_moved(item, start, shift) for item in expanded.items]
            shift = items[-1].placement.shift if items[-1].placement else 0
        self._append(ids, prompt.token_ids[done:])
        return Expanded(ids, tuple(items))

    def _append(self, ids: list[int], more: list[int]) -> None:
        """A processor tokenizes the prompt with its images written out, so two tokens that meet may become one.

        Gemma 3's images begin and end with newlines, and it has a token for each run of those.
        """
        if ids and more:
            vocabulary = self._tokenizer.backend
            last = vocabulary.id_to_token(ids[-1])
            first = vocabulary.id_to_token(more[0])
            joined = vocabulary.token_to_id(last + first) if last and first else None
            if joined is not None:
                ids[-1] = joined
                more = more[1:]
        ids += more

    def _is_wrapped_video(self, token_ids: list[int], index: int) -> bool:
        """Whether the token on each side of the placeholder is to go with it."""
        return self._layout.wraps_frames and index > 0 and token_ids[index - 1 : index + 2] == self._wrapped_video

    async def _content(self, media: Media, salt: str, allowance: Allowance) -> Content:
        """A repeat or a cached image is not decoded, so its pixels do not count."""
        sent = salt, media.kind, media.fps, media.sources
        if sent in allowance.contents:
            return allowance.contents[sent]
        with _blaming(media):
            fetched = {source: await allowance.fetch(source) for source in media.sources if is_link(source)}
            files, key = await self._in_thread(_files, media, fetched, salt)
            content = Content(media, key, files, self._cache.get(key))
            if content.expanded is None:
                allowance.count_decoded(await self._in_thread(self._pixels, content))
        allowance.contents[sent] = content
        return content

    async def _read(self, content: Content, salt: str, allowance: Allowance) -> Expanded:
        if content.expanded is None:
            with _blaming(content.media):
                content.expanded = await self._in_thread(self._cut, content, salt, allowance)
            if content.expanded.size <= CACHE_BYTES:
                self._cache[content.key] = content.expanded
        allowance.count_scaled(content.expanded.size)
        return content.expanded

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    def _pixels(self, content: Content) -> int:
        if content.media.kind == "video":
            return video_pixels(content.files, self._config)
        if len(content.files) > 1:
            raise BadMedia("holds several files, and an image is one.")
        return image_pixels(content.files[0], self._config)

    def _cut(self, content: Content, salt: str, allowance: Allowance) -> Expanded:
        if content.media.kind == "video":
            frames, interval = read_video(content.files, content.media.fps, self._config, allowance.count_decoded)
            return self._write(self._layout.video(frames, interval), salt)
        return self._write(self._layout.image(read_image(content.files[0], self._config)), salt)

    def _write(self, parts: Parts, salt: str) -> Expanded:
        ids: list[int] = []
        items = []
        whole = hashlib.sha256(repr(salt).encode())
        for part in parts:
            if isinstance(part, str):
                ids += self._tokenizer.encode(part, add_special_tokens=False)
            elif isinstance(part, int):
                ids.append(part)
            else:
                item, item_ids = self._item(part, start=len(ids))
                items.append(item)
                ids += item_ids
                whole.update(repr((item.shape, item.grid, item.placement)).encode())
                whole.update(item.pixels)
        digest = whole.digest()
        items = _placed(items)
        items = [replace(item, digest=b"%b%d" % (digest, index)) for index, item in enumerate(items)]
        return Expanded(ids, tuple(items))

    def _item(self, cut: Cut, start: int) -> tuple[MultimodalItem, list[int]]:
        """The item without its digest, and its tokens."""
        ids = [cut.token_id] * cut.length
        row_break = self._tokenizer.encode(cut.row_break, add_special_tokens=False)
        if row_break:
            rows, columns = cut.grid
            row = ids[:columns]
            ids = row + (row_break + row) * (rows - 1)
        frames, _, height, width = cut.pixels.shape
        item = MultimodalItem(
            start=start,
            length=len(ids),
            digest=b"",
            shape=(frames, height, width),
            pixels=cut.pixels.tobytes(),
            grid=cut.grid,
            placement=cut.placement,
            row_gap=len(row_break),
        )
        return item, ids


@contextmanager
def _blaming(media: Media) -> Iterator[None]:
    try:
        yield
    except BadMedia as error:
        raise RequestError(f"`{media.where}` {error}", media.where, code="invalid_image") from None


def _files(media: Media, fetched: dict[str, bytes], salt: str) -> tuple[list[bytes], bytes]:
    """The files, and the key of what they become. The salt keeps timing from revealing another tenant's images."""
    files = []
    for source in media.sources:
        files += [fetched[source]] if source in fetched else unpack(source)
    key = hashlib.sha256(repr((salt, media.kind, media.fps, [len(file) for file in files])).encode())
    for file in files:
        key.update(file)
    return files, key.digest()


def _placed(items: list[MultimodalItem]) -> list[MultimodalItem]:
    """A layout places each run of adjacent items as if it began the prompt. This moves each past what precedes it."""
    placed: list[MultimodalItem] = []
    run_start = shift = 0
    for item in items:
        previous = placed[-1] if placed else None
        if previous is None or previous.stop < item.start:
            run_start = item.start
            shift = previous.placement.shift if previous and previous.placement else 0
        placed.append(_moved(replace(item, start=item.start - run_start), run_start, shift))
    return placed


def _moved(item: MultimodalItem, start: int, shift: int) -> MultimodalItem:
    """The item, once its image begins at the token `start`, whose M-RoPE position is `start + shift`."""
    moved = None
    if item.placement is not None:
        position = start + shift
        moved = Placement(
            item.placement.time + position, item.placement.corner + position, item.placement.shift + shift
        )
    return replace(item, start=item.start + start, placement=moved)
