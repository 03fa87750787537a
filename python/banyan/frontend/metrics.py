"""Counts and times every request, from its submission to its last Output, whether or not its caller still waits.

The numbers are plain attributes, since a token has a fraction of a microsecond to spend here.
"""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from banyan.protocol.messages import EngineTotals, GenerateRequest, Output

RECENT_SECONDS = 5  # for the token rate
RECENT_PROMPTS = 100  # for the cache's hit rate
RECENT_REPORTS = 10  # of the scheduler's, for speculation


def _bounds(lowest: int, highest: int, steps: Sequence[float]) -> list[float]:
    """`steps` in each decade from 10**lowest to 10**highest."""
    return [float(f"{step}e{power}") for power in range(lowest, highest) for step in steps] + [10.0**highest]


_TOKEN_SECONDS = _bounds(-3, 1, (1, 1.5, 2, 3, 4, 5, 6, 8))
_REQUEST_SECONDS = _bounds(-3, 3, (1, 2, 3, 5, 7))
_LENGTHS = _bounds(0, 6, (1, 2, 5))


class Histogram:
    def __init__(self, bounds: list[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, total: float, count: int = 1) -> None:
        """Adds `count` equal values, which sum to `total`."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.sum += total


class RequestStart(NamedTuple):
    """A request's way to its first token, by time.monotonic."""

    submitted: float
    admitted: float
    first_token: float


@dataclass(slots=True)
class Origin:
    """How a caller's requests came to be, and what the Meter has seen of them."""

    began: float = field(default_factory=time.monotonic)
    streamed: bool = False
    counted: bool = True  # a health probe is not
    start: RequestStart | None = None  # of the request that was heard from first
    failed: bool = False


class Series:
    """What is kept apart for streamed requests and for the others."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = self.output_tokens = 0
        self.first_token, self.whole = Histogram(_REQUEST_SECONDS), Histogram(_REQUEST_SECONDS)
        self.per_token = Histogram(_TOKEN_SECONDS)


@dataclass(slots=True)
class _Progress:
    series: Series
    origin: Origin
    submitted: float
    prompt_tokens: int
    live: bool  # background requests wait by design, so they stay out of the latencies
    tokens: int = 0
    first: float = 0.0
    last: float = 0.0


class Metrics:
    def __init__(self) -> None:
        self.series = {False: Series(), True: Series()}  # by whether they are streamed
        self.queued, self.between_tokens = Histogram(_REQUEST_SECONDS), Histogram(_TOKEN_SECONDS)
        self.prompt_lengths, self.output_lengths = Histogram(_LENGTHS), Histogram(_LENGTHS)
        self.cached_tokens = self.aborted = self.failed = self.refused = 0
        self.verifications = self.verified_tokens = 0  # of the requests that have ended
        self.live = self.background = 0  # in the engine now, running or waiting
        self.engine = EngineTotals()  # as the scheduler last reported them
        self._verified = deque([self.engine], RECENT_REPORTS + 1)  # the reports that brought verifications
        self._open: dict[int, _Progress] = {}
        self._prompts: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)  # cached tokens, all tokens
        self._marks: deque[tuple[float, int]] = deque(maxlen=RECENT_SECONDS + 1)  # a time, the output before it

    def open(self, requests: Sequence[GenerateRequest], origin: Origin) -> None:
        now, series = time.monotonic(), self.series[origin.streamed]
        for request in requests if origin.counted else ():
            live = not request.background
            self._open[request.id] = _Progress(series, origin, now, len(request.token_ids), live)
            self.live += live
            self.background += request.background

    def observe(self, outputs: Sequence[Output]) -> None:
        now = time.monotonic()
        if not self._marks or now >= self._marks[-1][0] + 1:
            self._marks.append((now, self._output_tokens()))
        for output in outputs:
            if (progress := self._open.get(output.id)) is None:
                continue
            count = gaps = len(output.token_ids)
            if output.start is not None:
                self._start(progress, output, *output.start)
                gaps -= 1
            progress.tokens += count
            progress.series.output_tokens += count
            if gaps > 0 and progress.live:
                self.between_tokens.add(now - progress.last, gaps)
                progress.last = now
            if output.finish is not None:
                self.verifications += output.verifications
                self.verified_tokens += output.verified_tokens
                self._end(self._open.pop(output.id), output.finish.reason, now)

    def note(self, totals: EngineTotals) -> None:
        if totals.verifications > self.engine.verifications:
            self._verified.append(totals)
        self.engine = totals

    def acceptance(self) -> tuple[float, float]:
        """Of late, the tokens that a verification has given, and the share of drafts accepted. 0 before the first."""
        old, new = self._verified[0], self._verified[-1]
        rows, tokens = new.verifications - old.verifications, new.verified_tokens - old.verified_tokens
        return tokens / max(1, rows), (tokens - rows) / max(1, new.drafted_tokens - old.drafted_tokens)

    def throughput(self) -> float:
        """Output tokens a second, of late."""
        now = time.monotonic()
        since, before = next((mark for mark in self._marks if mark[0] > now - RECENT_SECONDS), (now, None))
        return 0.0 if before is None else (self._output_tokens() - before) / max(now - since, 1.0)

    def hit_rate(self) -> float:
        return sum(cached for cached, _ in self._prompts) / max(1, sum(length for _, length in self._prompts))

    def _output_tokens(self) -> int:
        return sum(series.output_tokens for series in self.series.values())

    def _start(self, progress: _Progress, output: Output, admitted: float, first: float) -> None:
        progress.first = progress.last = first
        if progress.origin.start is None:
            progress.origin.start = RequestStart(progress.submitted, admitted, first)
        progress.series.prompt_tokens += progress.prompt_tokens
        self.cached_tokens += output.cached_tokens
        self._prompts.append((output.cached_tokens, progress.prompt_tokens))
        if progress.live:
            self.queued.add(max(0.0, admitted - progress.submitted))
            if output.token_ids:
                progress.series.first_token.add(first - progress.origin.began)

    def _end(self, progress: _Progress, reason: str, now: float) -> None:
        self.live -= progress.live
        self.background -= not progress.live
        progress.series.requests += 1
        self.aborted += reason == "abort"
        if reason == "error":
            self.failed += 1
            progress.origin.failed = True
        self.prompt_lengths.add(progress.prompt_tokens)
        self.output_lengths.add(progress.tokens)
        if progress.live:
            progress.series.whole.add(now - progress.origin.began)
            if progress.tokens > 1:
                progress.series.per_token.add((progress.last - progress.first) / (progress.tokens - 1))
