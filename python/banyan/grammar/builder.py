"""Builds each distinct grammar once, in threads of its own. Requests wait for it on the event loop."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
from cachetools import LRUCache

from banyan.protocol.messages import RequestError

THREADS = 4
CACHED_GRAMMARS = 256


@dataclass(frozen=True)
class Recipe:
    """A grammar that has yet to be built. `build` may block for seconds, and refuses with a RequestError."""

    key: bytes
    build: Callable[[], str]

    @classmethod
    def of(cls, source: object, build: Callable[[], str], param: str) -> Self:
        """`source` is all that the grammar depends on."""
        try:
            return cls(hashlib.sha256(msgspec.json.encode(source)).digest(), build)
        except (RecursionError, UnicodeError) as error:
            raise RequestError(f"`{param}` is nested too deeply, or is not valid Unicode.", param) from error


class _Refusal(NamedTuple):
    message: str
    param: str | None


@dataclass
class _Build:
    future: Future[str | _Refusal]
    waiters: int = 0


class GrammarBuilder:
    """Used from one event loop. A refusal is cached too, so a client that retries a slow grammar pays for it once."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "grammar")
        self._builds: LRUCache[bytes, _Build] = LRUCache(CACHED_GRAMMARS)

    async def build(self, recipe: Recipe) -> str:
        build = self._builds.get(recipe.key)
        if build is None or _has_no_outcome(build.future):
            build = _Build(self._threads.submit(_outcome, recipe))
            self._builds[recipe.key] = build
        if not build.future.done():
            await _wait(build)
        outcome = build.future.result()
        if isinstance(outcome, _Refusal):
            raise RequestError(outcome.message, outcome.param)
        return outcome


async def _wait(build: _Build) -> None:
    build.waiters += 1
    try:
        await asyncio.shield(asyncio.wrap_future(build.future))
    finally:
        build.waiters -= 1
        if not build.waiters:
            build.future.cancel()  # drops a build that is still queued


def _has_no_outcome(future: Future[str | _Refusal]) -> bool:
    """Whether the build was dropped, or failed through no fault of the grammar's."""
    return future.cancelled() or (future.done() and future.exception() is not None)


def _outcome(recipe: Recipe) -> str | _Refusal:
    try:
        return recipe.build()
    except RequestError as error:
        return _Refusal(error.message, error.param)
