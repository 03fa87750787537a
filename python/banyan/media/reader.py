"""Puts a request's images and videos in its prompt. All decoding and scaling happens in threads of its own."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cachetools import LRUCache
from msgspec.structs import replace

from banyan.media.decoding import BadMedia, read_image, read_video
from banyan.media.families import VisionFamily
from banyan.media.layouts import Parts
from banyan.media.parts import Media, Placeholders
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
MAX_PIXEL_BYTES = 1 << 30  # after scaling, over all the prompts of one request


class Expanded(NamedTuple):
    """Tokens, with the multimodal items among them."""

    token_ids: list[int]
    items: tuple[MultimodalItem, ...]

    @property
    def size(self) -> int:
        return sum(len(item.pixels) for item in self.items)


@dataclass
class Allowance:
    """What is left to one request, over all its prompts."""

    fetcher: "Fetcher | None" = None
    pixel_bytes: int = MAX_PIXEL_BYTES

    async def fetch(self, link: str) -> bytes:
        if self.fetcher is None:
            raise BadMedia("is a link, and this server fetches none without --allowed-media-domains. Send a data URL.")
        return await self.fetcher.fetch(link)


class MediaReader:
    """Used from one event loop, which alone touches the cache."""

    def __init__(self, family: VisionFamily, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config.media, tokenizer
        self._layout = layout = load_layout(family, config)
        image, video = map(tokenizer.backend.id_to_token, (layout.image_id, layout.video_id))
        if image is None or video is None:
            raise StartupError(f"The tokenizer lacks the placeholder of config.json, whose id is {layout.image_id}.")
        self.placeholders = Placeholders(image, video, layout.inline)
        self._ids = {"image": layout.image_id, "video": layout.video_id}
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
        """For a raw prompt, which must have a placeholder for each. Where they share one, images come first."""
        kinds = {
            token_id: [each for each in media if self._ids[each.kind] == token_id] for token_id in self._ids.values()
        }
        for token_id, given in kinds.items():
            if (found := token_ids.count(token_id)) != len(given):
                token = self._tokenizer.backend.id_to_token(token_id)
                counts = f"The prompt has {found:,} of the placeholder {token}, for {len(given):,} images or videos."
                raise RequestError(f"{counts} Write it once for each.", param)
        remaining = {token_id: iter(given) for token_id, given in kinds.items()}
        return [next(remaining[token_id]) for token_id in token_ids if token_id in kinds]

    async def attach(
        self, token_ids: list[int], media: Sequence[Media | None], salt: str, limit: int, allowance: Allowance
    ) -> Expanded:
        """Replaces each placeholder, but those whose entry is None. Past `limit`, it raises TooManyTokens."""
        placeholders = set(self._ids.values())
        places = [index for index, token_id in enumerate(token_ids) if token_id in placeholders]
        given = [(place, each) for place, each in zip(places, media) if each is not None]
        if len(places) != len(media):
            raise RequestError("This tokenizer does not keep image placeholders whole, so it cannot take images.")
        for kind, most in (self._config.limit_mm_data_per_request or {}).items():
            if beyond := [each for _, each in given if each.kind == kind][most:]:
                raise RequestError(f"A prompt may have at most {most:,} of the type {kind}.", beyond[0].where)
        ids: list[int] = []
        items: list[MultimodalItem] = []
        done = shift = 0
        for place, each in given:
            if len(ids) > limit:
                raise TooManyTokens(limit)
            ids += token_ids[done:place]
            expanded, done = await self._read(each, salt, allowance), place + 1
            items += [_moved(item, len(ids), shift) for item in expanded.items]
            ids += expanded.token_ids
            shift = items[-1].place.shift if items[-1].place else 0
        return Expanded(ids + token_ids[done:], tuple(items))

    async def _read(self, media: Media, salt: str, allowance: Allowance) -> Expanded:
        try:
            fetched = {source: await allowance.fetch(source) for source in media.sources if is_link(source)}
            files, key = await self._in_thread(_files, media, fetched, salt)
            expanded = self._cache.get(key) or await self._in_thread(self._cut, media, files, salt)
        except BadMedia as error:
            raise RequestError(f"`{media.where}` {error}", media.where, code="invalid_image") from None
        if expanded.size <= CACHE_BYTES:
            self._cache[key] = expanded
        allowance.pixel_bytes -= expanded.size
        if allowance.pixel_bytes < 0:
            message = f"Once scaled, a request's images may take {MAX_PIXEL_BYTES:,} bytes. Send fewer at a time."
            raise RequestError(message, media.where)
        return expanded

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    def _cut(self, media: Media, files: list[bytes], salt: str) -> Expanded:
        if media.kind == "video":
            return self._write(self._layout.video(*read_video(files, media.fps, self._config)), salt)
        if len(files) > 1:
            raise BadMedia("holds several files, and an image is one.")
        return self._write(self._layout.image(read_image(files[0], self._config)), salt)

    def _write(self, parts: Parts, salt: str) -> Expanded:
        ids: list[int] = []
        items, whole = [], hashlib.sha256(repr(salt).encode())
        for part in parts:
            if isinstance(part, str):
                ids += self._tokenizer.encode(part, add_special_tokens=False)
                continue
            frames, _, height, width = part.pixels.shape
            pixels, shape = part.pixels.tobytes(), (frames, height, width)
            items.append(MultimodalItem(len(ids), part.length, b"", shape, pixels, part.grid, part.place))
            ids += [part.token_id] * part.length
            whole.update(repr((shape, part.grid, part.place)).encode())
            whole.update(pixels)
        digest = whole.digest()
        return Expanded(ids, tuple(replace(each, digest=b"%b%d" % (digest, i)) for i, each in enumerate(items)))


def _files(media: Media, fetched: dict[str, bytes], salt: str) -> tuple[list[bytes], bytes]:
    """The files, and the key of what they become. The salt keeps timing from revealing another tenant's images."""
    files = [file for source in media.sources for file in ([fetched[source]] if source in fetched else unpack(source))]
    key = hashlib.sha256(repr((salt, media.kind, media.fps, [len(file) for file in files])).encode())
    for file in files:
        key.update(file)
    return files, key.digest()


def _moved(item: MultimodalItem, start: int, shift: int) -> MultimodalItem:
    """The item of an image that begins at the token `start`, whose position is `start + shift`."""
    place, by = item.place, start + shift
    moved = place and Placement(place.time + by, place.corner + by, place.shift + shift)
    return replace(item, start=item.start + start, place=moved)
