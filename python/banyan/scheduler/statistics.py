"""What the scheduler says of itself, in the log and to the metrics."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import EngineTotals, Load

logger = logging.getLogger(__name__)

RETRACTION_LOG_SECONDS = 10.0
REPORT_SECONDS = 1.0


@dataclass(slots=True)
class Totals:
    """Counts since the start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    resident_tokens: int = 0  # those of the cached ones that were on the device
    restored_tokens: int = 0  # those that came from the host tier
    recomputed_tokens: int = 0  # those of the others that a conversation's earlier turn had computed
    output_tokens: int = 0
    retractions: int = 0
    verifications: int = 0  # rows that held drafts
    verified_tokens: int = 0  # the tokens that those rows gave
    drafted_tokens: int = 0
    grammars_asked: int = 0
    grammars_prepared: int = 0


class TotalsReport:
    """Sends the totals when they have changed, and while the loop is busy no more than once a second."""

    def __init__(self, totals: Totals, send: Callable[[EngineTotals], None]) -> None:
        self._totals = totals
        self._send = send
        self._sent = EngineTotals()
        self._due = 0.0

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        totals = self._totals
        self._due = time.monotonic() + REPORT_SECONDS
        report = EngineTotals(
            retractions=totals.retractions,
            compiling=totals.grammars_asked - totals.grammars_prepared,
            verifications=totals.verifications,
            drafted_tokens=totals.drafted_tokens,
            verified_tokens=totals.verified_tokens,
            resident_tokens=totals.resident_tokens,
            restored_tokens=totals.restored_tokens,
            recomputed_tokens=totals.recomputed_tokens,
        )
        if report != self._sent:
            self._sent = report
            self._send(report)


class StatisticsLog:
    """Writes a line every `interval` steps, and one for retractions at most every few seconds."""

    def __init__(self, totals: Totals, capacity: Capacity, interval: int) -> None:
        self._totals = totals
        self._pool_tokens = capacity.pool_tokens
        self._interval = interval
        self._logged = replace(totals)
        self._since = time.monotonic()
        self._retractions = 0
        self._quiet_until = 0.0

    def skip(self, idle_seconds: float) -> None:
        """Keeps time without work out of the token rate."""
        self._since += idle_seconds

    def update(self, load: Load) -> None:
        totals = self._totals
        if totals.retractions > self._retractions and (not load.running or time.monotonic() >= self._quiet_until):
            logger.warning(
                "%d request(s) retracted, for lack of KV pages or to make way for others. They will resume.",
                totals.retractions - self._retractions,
            )
            self._retractions = totals.retractions
            self._quiet_until = time.monotonic() + RETRACTION_LOG_SECONDS
        if 0 < self._interval <= totals.steps - self._logged.steps:
            now = time.monotonic()
            before = self._logged
            verified = totals.verifications - before.verifications
            accepted = totals.verified_tokens - before.verified_tokens
            logger.info(
                "%d running, %d waiting, KV %.0f%% used, %d of %d prompt tokens cached, "
                "%d retractions, %.1f tokens/s%s",
                load.running,
                load.waiting,
                100 * load.used_tokens / self._pool_tokens,
                totals.cached_tokens - before.cached_tokens,
                totals.prompt_tokens - before.prompt_tokens,
                totals.retractions - before.retractions,
                (totals.output_tokens - before.output_tokens) / (now - self._since),
                f", accept length {accepted / verified:.2f}" if verified else "",
            )
            self._logged = replace(totals)
            self._since = now
