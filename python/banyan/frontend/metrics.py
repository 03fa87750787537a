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
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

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
class CallStats:
    """What the metrics keep for one API call, which may have many requests."""

    began: float = field(default_factory=time.monotonic)
    streamed: bool = False
    counted: bool = True  # False for a health probe
    start: RequestStart | None = None  # of the request that was heard from first
    failed: bool = False
    unstarted: int = 0  # its live requests that have had no Output yet


class Series:
    """The metrics that carry the label `is_streaming`."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = self.output_tokens = 0
        self.first_token = Histogram(_REQUEST_SECONDS)
        self.whole = Histogram(_REQUEST_SECONDS)
        self.per_token = Histogram(_TOKEN_SECONDS)


@dataclass(slots=True)
class _OpenRequest:
    series: Series
    stats: CallStats
    submitted: float
    prompt_tokens: int
    live: bool  # background requests wait by design, so they stay out of the latencies
    tokens: int = 0
    first: float = 0.0  # when its first token came
    last: float = 0.0  # when its latest token came


class Metrics:
    def __init__(self, queue_share: int = 1) -> None:
        """One caller's requests take at most `queue_share` places in the queue."""
        self.series = {False: Series(), True: Series()}  # by whether they are streamed
        self.queued = Histogram(_REQUEST_SECONDS)
        self.between_tokens = Histogram(_TOKEN_SECONDS)
        self.prompt_lengths = Histogram(_LENGTHS)
        self.output_lengths = Histogram(_LENGTHS)
        self.cached_tokens = self.aborted = self.failed = self.refused = 0
        self.verifications = self.verified_tokens = 0  # of the requests that have ended
        self.live = self.background = 0  # in the engine now, running or waiting
        self.beyond_share = 0  # the waiting requests beyond their callers' shares of the queue
        self._queue_share = queue_share
        self.engine = EngineTotals()  # as the scheduler last reported them
        self._verified = deque([self.engine], RECENT_REPORTS + 1)  # the reports that brought verifications
        self._open: dict[int, _OpenRequest] = {}
        self._prompts: deque[tuple[int, int]] = deque(maxlen=RECENT_PROMPTS)  # cached tokens, all tokens
        self._marks: deque[tuple[float, int]] = deque(maxlen=RECENT_SECONDS + 1)  # a time, and all output by then

    def open(self, requests: Sequence[GenerateRequest], stats: CallStats) -> None:
        now = time.monotonic()
        series = self.series[stats.streamed]
        if not stats.counted:
            return
        for request in requests:
            live = not request.background
            self._open[request.id] = _OpenRequest(
                series, stats, submitted=now, prompt_tokens=len(request.token_ids), live=live
            )
            self.live += live
            self.background += request.background
            if live:
                self._count_unstarted(stats, 1)

    def observe(self, outputs: Sequence[Output]) -> None:
        now = time.monotonic()
        if not self._marks or now >= self._marks[-1][0] + 1:
            self._marks.append((now, self._output_tokens()))
        for output in outputs:
            progress = self._open.get(output.id)
            if progress is None:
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
        """Speculation's recent acceptance length and acceptance rate. Both are 0 before the first verification."""
        old = self._verified[0]
        new = self._verified[-1]
        verifications = new.verifications - old.verifications
        tokens = new.verified_tokens - old.verified_tokens
        accepted = tokens - verifications  # each verification also gives one token that was not drafted
        drafted = new.drafted_tokens - old.drafted_tokens
        return tokens / max(1, verifications), accepted / max(1, drafted)

    def throughput(self) -> float:
        """Output tokens a second, over the last RECENT_SECONDS."""
        now = time.monotonic()
        for marked_at, tokens_then in self._marks:
            if marked_at > now - RECENT_SECONDS:
                return (self._output_tokens() - tokens_then) / max(now - marked_at, 1.0)
        return 0.0

    def hit_rate(self) -> float:
        cached_tokens = sum(cached for cached, _ in self._prompts)
        prompt_tokens = sum(length for _, length in self._prompts)
        return cached_tokens / max(1, prompt_tokens)

    def _output_tokens(self) -> int:
        return sum(series.output_tokens for series in self.series.values())

    def _count_unstarted(self, stats: CallStats, change: int) -> None:
        self.beyond_share -= max(0, stats.unstarted - self._queue_share)
        stats.unstarted += change
        self.beyond_share += max(0, stats.unstarted - self._queue_share)

    def _start(self, progress: _OpenRequest, output: Output, admitted: float, first: float) -> None:
        progress.first = progress.last = first
        if progress.stats.start is None:
            progress.stats.start = RequestStart(progress.submitted, admitted, first)
        progress.series.prompt_tokens += progress.prompt_tokens
        self.cached_tokens += output.cached_tokens
        self._prompts.append((output.cached_tokens, progress.prompt_tokens))
        if progress.live:
            self._count_unstarted(progress.stats, -1)
            self.queued.add(max(0.0, admitted - progress.submitted))
            if output.token_ids:
                progress.series.first_token.add(first - progress.stats.began)

    def _end(self, progress: _OpenRequest, reason: str, now: float) -> None:
        if progress.live and not progress.first:
            self._count_unstarted(progress.stats, -1)
        self.live -= progress.live
        self.background -= not progress.live
        progress.series.requests += 1
        self.aborted += reason == "abort"
        if reason == "error":
            self.failed += 1
            progress.stats.failed = True
        self.prompt_lengths.add(progress.prompt_tokens)
        self.output_lengths.add(progress.tokens)
        if progress.live:
            progress.series.whole.add(now - progress.stats.began)
            if progress.tokens > 1:
                progress.series.per_token.add((progress.last - progress.first) / (progress.tokens - 1))
