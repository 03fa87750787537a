#!/usr/bin/env python3
"""Simulates a workload of the yardstick through the real scheduler, with qwen-27b's pool on an H100.

It runs no model. The hits and evictions are the scheduler's own. The times come from a model of the card, so they
are estimates.
"""

import argparse
import heapq
import statistics
import sys
from collections import deque
from pathlib import Path

from banyan.grammar.masks import Grammars
from banyan.kv_transfer.tier_size import size_tier
from banyan.protocol.capacity import Capacity, GroupCapacity
from banyan.protocol.messages import GenerateRequest, Sampling, Submit, TokenBatch
from banyan.protocol.plan import TIMED_TOKENS, StepPlan, StepResult, TokenMasks
from banyan.protocol.transfer import Done, GrowTier, HostCopy
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import Config, ModelConfig, SchedulerConfig
from banyan.workers.loop import Loop

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from workloads import WORKLOADS, Workload, Writer

VOCAB_SIZE = 50_000
PAGE_SIZE = 64
TOKEN_BYTES = 64 << 10
PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
POOL_TOKENS = 713_856
STATE_PAGES = 2496 // PAGE_SIZE

# Chosen to be near `single` and `coding-cold` in docs/performance.md.
WEIGHTS_SECONDS = 10e-3
TOKEN_SECONDS = 50e-6
PREFILL_KEY_SECONDS = 0.65e-9  # for one token and one key
MEMORY_BYTES_PER_SECOND = 2.8e12
PINNED_BYTES_PER_SECOND = 2e9
IDLE_POLL_SECONDS = 0.002


class Card:
    """A runner and its connector, on a simulated clock. Every row samples token 7."""

    def __init__(self, capacity: Capacity, bus_bytes_per_second: float) -> None:
        self.capacity = capacity
        self.now = 0.0
        self.copied_bytes = {True: 0, False: 0}  # by whether they went to the host
        self._bus_bytes_per_second = bus_bytes_per_second
        self._steps: deque[tuple[StepPlan, float, float]] = deque()  # each with its end, and how long it takes
        self._copies: deque[tuple[int, float]] = deque()  # each id with its end
        self._growths: deque[tuple[int, float]] = deque()
        self._pinned_pages = 0

    def forward(self, plan: StepPlan) -> None:
        seconds = WEIGHTS_SECONDS
        for start, count in zip(plan.starts, plan.counts):
            seconds += (start * TOKEN_BYTES + 2 * STATE_PAGES * PAGE_BYTES) / MEMORY_BYTES_PER_SECOND
            if count > 1:
                seconds += count * (TOKEN_SECONDS + (start + count / 2) * PREFILL_KEY_SECONDS)
        begin = self._steps[-1][1] if self._steps else self.now
        self._steps.append((plan, begin + seconds, seconds))

    def sample(self, masks: TokenMasks | None, processings: object) -> None:
        pass

    def collect(self) -> StepResult:
        plan, self.now, seconds = self._steps.popleft()
        runs = [[7] if samples else [] for samples in plan.samples]
        return StepResult(plan.step, runs, seconds=seconds if sum(plan.counts) >= TIMED_TOKENS else None)

    def start_transfer(self, transfer: HostCopy | GrowTier) -> None:
        if isinstance(transfer, HostCopy):
            self._copy(transfer)
            return
        size = (transfer.host_pages - self._pinned_pages) * PAGE_BYTES
        self._pinned_pages = transfer.host_pages
        self._growths.append((transfer.id, self.now + size / PINNED_BYTES_PER_SECOND))

    def _copy(self, copy: HostCopy) -> None:
        size = len(copy.pages) * PAGE_BYTES
        self.copied_bytes[copy.to_host] += size
        begin = max(self.now, self._copies[-1][1]) if self._copies else self.now
        self._copies.append((copy.id, begin + size / self._bus_bytes_per_second))

    def poll_transfers(self, wait: bool = False) -> list[Done]:
        events = []
        for transfers in self._copies, self._growths:
            while transfers and transfers[0][1] <= self.now:
                transfer_id, _ = transfers.popleft()
                events.append(Done(transfer_id))
        return events


class Clients:
    """Each user sends its next turn when the last is answered and its pause is over."""

    def __init__(self, card: Card) -> None:
        self.scheduler = Scheduler(
            SchedulerConfig(), card.capacity, Grammars(None, VOCAB_SIZE, lambda: None), connector=card
        )
        self._card = card
        self._loop = Loop(self.scheduler, card, 1, self._receive)
        self._num_sent = 0

    def send(self, workload: Workload) -> None:
        self.first_tokens: list[float] = []
        self.history_tokens = 0  # of the prompts: those that an earlier turn had computed
        self.missed_tokens = 0  # those of them that were computed again
        self._workload = workload
        self._contexts = [token_ids(workload.system + user.history) for user in workload.users]
        self._open: dict[int, tuple[int, int, float, int]] = {}  # by id: user, turn, when it was sent, its history
        self._due = [(self._card.now + user.turns[0].pause, number, 0) for number, user in enumerate(workload.users)]
        heapq.heapify(self._due)
        while self._due or self._open:
            if self._loop.turn(self._take_due()):
                continue
            if self._loop.awaits_transfers:
                self._card.now += IDLE_POLL_SECONDS
            elif self._due:
                self._card.now = self._due[0][0]

    def _take_due(self) -> list[Submit]:
        submits = []
        while self._due and self._due[0][0] <= self._card.now:
            sent, user, number = heapq.heappop(self._due)
            turn = self._workload.users[user].turns[number]
            self._open[self._num_sent] = user, number, sent, len(self._contexts[user])
            self._contexts[user] += token_ids(turn.text)
            request = GenerateRequest(self._num_sent, self._contexts[user].copy(), Sampling(turn.max_tokens))
            submits.append(Submit([request]))
            self._num_sent += 1
        return submits

    def _receive(self, batch: TokenBatch) -> None:
        for row in batch.rows:
            user, number, sent, history_len = self._open[row.id]
            self._contexts[user] += row.token_ids
            if row.opening:
                self.first_tokens.append(self._card.now - sent)
                self.history_tokens += history_len
                self.missed_tokens += max(0, history_len - row.opening.cached_tokens)
            if row.finish:
                del self._open[row.id]
                turns = self._workload.users[user].turns
                if number + 1 < len(turns):
                    heapq.heappush(self._due, (self._card.now + turns[number + 1].pause, user, number + 1))


def token_ids(text: str) -> list[int]:
    return list(map(int, text.split()))


def new_capacity(pool_tokens: int, host_free_bytes: int) -> Capacity:
    """The tier has its default size."""
    num_pages = pool_tokens // PAGE_SIZE
    extra_pages = 3 * STATE_PAGES
    pool_pages = num_pages + extra_pages
    return Capacity(
        device="simulated",
        vocab_size=VOCAB_SIZE,
        context_length=1 << 18,
        page_size=PAGE_SIZE,
        num_pages=num_pages,
        max_running_requests=512,
        spreads_prompts=True,
        groups=(GroupCapacity(pool_pages // STATE_PAGES, None, STATE_PAGES),),
        extra_pages=extra_pages,
        host_pages=size_tier(Config(ModelConfig()), pool_pages, PAGE_BYTES, host_free_bytes).pages,
    )


def simulate(workload: Workload, pool_tokens: int, host_free_gb: float, bus_gb_per_second: float) -> str:
    card = Card(new_capacity(pool_tokens, int(host_free_gb * 1e9)), bus_gb_per_second * 1e9)
    clients = Clients(card)
    if workload.primed:
        clients.send(workload.priming())
    began = card.now
    totals = clients.scheduler.totals
    output_before = totals.output_tokens
    clients.send(workload)
    waits = sorted(clients.first_tokens)
    return (
        f"tier {card.capacity.host_pages * PAGE_BYTES / 1e9:4.0f} GB: "
        f"{clients.missed_tokens / clients.history_tokens:6.2%} of the histories computed again, "
        f"{totals.restored_tokens / clients.history_tokens:4.0%} restored, "
        f"{(totals.output_tokens - output_before) / (card.now - began):4.0f} tokens/s, "
        f"first token {statistics.median(waits):5.2f} s, p99 {waits[len(waits) * 99 // 100]:5.2f} s, "
        f"{card.copied_bytes[True] / 1e9:4.0f} GB out, {card.copied_bytes[False] / 1e9:4.0f} GB in"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["fleet", "coding", "agents"], default="fleet")
    parser.add_argument("--pool-tokens", type=int, default=POOL_TOKENS)
    parser.add_argument("--host-free", type=float, nargs="+", default=[0, 45, 90], help="in GB")
    parser.add_argument("--bus", type=float, default=25, help="in GB a second")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()

    vocabulary = [str(token_id) for token_id in range(VOCAB_SIZE)]
    for seed in range(args.seeds):
        workload = WORKLOADS[args.workload](Writer(vocabulary, f"{seed} {args.workload}"))
        for host_free_gb in args.host_free:
            figures = simulate(workload, args.pool_tokens, host_free_gb, args.bus)
            print(f"seed {seed}, {host_free_gb:3.0f} GB free, {figures}", flush=True)


if __name__ == "__main__":
    main()
