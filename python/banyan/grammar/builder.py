"""Builds each distinct grammar once, in threads of its own. Requests wait for it on the event loop.

Every grammar first gets a quick attempt. One that needs longer starts again in other threads, so slow grammars queue
only behind one another.
"""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
from cachetools import LRUCache

from banyan.grammar.checker import SlowGrammar
from banyan.protocol.messages import RequestError

THREADS = 4
SLOW_THREADS = 2  # fewer than the scheduler's, which compiles each grammar again
CACHED_GRAMMARS = 256


@dataclass(frozen=True)
class Recipe:
    """A grammar that has yet to be built, and its cache key. Building a bad one raises RequestError."""

    key: bytes
    attempt: Callable[[bool], str]  # told to be quick, it may raise SlowGrammar

    @classmethod
    def of(cls, source: object, attempt: Callable[[bool], str], param: str) -> Self:
        """`source` is all that the grammar depends on."""
        try:
            return cls(hashlib.sha256(msgspec.json.encode(source)).digest(), attempt)
        except (RecursionError, UnicodeError) as error:
            raise RequestError(f"`{param}` is nested too deeply, or is not valid Unicode.", param) from error

    def build(self) -> str:
        """May block for seconds."""
        return self.attempt(False)


class _Refusal(NamedTuple):
    message: str
    param: str | None


_Outcome = str | _Refusal | None  # None if a quick attempt was not enough


@dataclass
class _Build:
    future: Future[_Outcome]
    waiters: int = 0


class GrammarBuilder:
    """Used from one event loop. A refusal is cached too, so a client that retries a slow grammar pays for it once."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "grammar")
        self._slow_threads = ThreadPoolExecutor(SLOW_THREADS, "slow-grammar")
        self._builds: LRUCache[tuple[bytes, bool], _Build] = LRUCache(CACHED_GRAMMARS)

    async def build(self, recipe: Recipe) -> str:
        outcome = await self._attempt(recipe, quick=True)
        if outcome is None:
            outcome = await self._attempt(recipe, quick=False)
        if isinstance(outcome, _Refusal):
            raise RequestError(outcome.message, outcome.param)
        assert outcome is not None
        return outcome

    async def _attempt(self, recipe: Recipe, quick: bool) -> _Outcome:
        build = self._builds.get((recipe.key, quick))
        if build is None or _has_no_outcome(build.future):
            threads = self._threads if quick else self._slow_threads
            build = _Build(threads.submit(_outcome, recipe, quick))
            self._builds[recipe.key, quick] = build
        if not build.future.done():
            await _wait(build)
        return build.future.result()


async def _wait(build: _Build) -> None:
    build.waiters += 1
    try:
        await asyncio.shield(asyncio.wrap_future(build.future))
    finally:
        build.waiters -= 1
        if not build.waiters:
            build.future.cancel()  # drops a build that is still queued


def _has_no_outcome(future: Future[_Outcome]) -> bool:
    """Whether the build was dropped, or failed through no fault of the grammar's."""
    return future.cancelled() or (future.done() and future.exception() is not None)


def _outcome(recipe: Recipe, quick: bool) -> _Outcome:
    try:
        return recipe.attempt(quick)
    except SlowGrammar:
        return None
    except RequestError as error:
        return _Refusal(error.message, error.param)
