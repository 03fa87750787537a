"""A request's way from the queue to a seat in the batch, and out again once no step or transfer needs its memory."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Finish, RequestError
from banyan.protocol.plan import StepPlan
from banyan.protocol.transfer import Mover
from banyan.scheduler.adapters import AdapterPlaces
from banyan.scheduler.batch import Batch
from banyan.scheduler.grouped_memory import GroupedMemory
from banyan.scheduler.memory import Memory
from banyan.scheduler.policy import new_queue
from banyan.scheduler.prefills import Prefills
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.statistics import Totals
from banyan.scheduler.transfers import Landed, Transfers
from banyan.settings.config import SchedulerConfig


def splits_prompts(config: SchedulerConfig, capacity: Capacity) -> bool:
    return config.chunked_prefill_size > 0 and not capacity.whole_prompts


def largest_step(config: SchedulerConfig, capacity: Capacity) -> int:
    if splits_prompts(config, capacity):
        return config.chunked_prefill_size
    return max(config.chunked_prefill_size, capacity.context_length + capacity.max_running_requests)


@dataclass(slots=True)
class Step:
    """A step in flight, and the memory that must outlast it."""

    plan: StepPlan
    seats: list[Allocation]
    verifying: dict[int, tuple[int, int]] = field(default_factory=dict)  # by row: the offer, and how many drafts
    leaving: list[Allocation] = field(default_factory=list)
    duplicates: list[int] = field(default_factory=list)


class Admissions:
    """Owns each request's status. Budget decides who is seated and who is retracted."""

    def __init__(self, config: SchedulerConfig, capacity: Capacity, totals: Totals, mover: Mover | None) -> None:
        budget, caching = largest_step(config, capacity), not (config.disable_radix_cache or capacity.whole_prompts)
        # With no more seats than the budget has tokens, every running request gets a token in every step.
        slots = min(capacity.max_running_requests, budget)
        self.memory = (
            GroupedMemory(slots, capacity, caching, budget)
            if capacity.side_groups
            else Memory(slots, capacity.num_pages, capacity.page_size, caching)
        )
        self.totals = totals
        self.queue = new_queue(config.schedule_policy, self.memory)
        self.batch = Batch(capacity.page_size)
        self.steps: deque[Step] = deque()
        self.transfers = Transfers(self.memory, mover) if mover else None
        self.adapters = AdapterPlaces(capacity.adapter_places, capacity.adapters, self._requeue, self.retract)
        self._held: list[Request] | None = None  # while it is a list, requests that have never run wait there
        self.waiting_tokens = 0
        self._prefills = Prefills(self.memory)

    @property
    def transferring(self) -> list[Allocation]:
        """The seats that are held outside the batch while their KV moves."""
        return self.transfers.seats if self.transfers else []

    @property
    def is_returning(self) -> bool:
        """Whether memory will soon be free without a retraction."""
        copying = bool(self.transfers and self.transfers.is_returning)
        return copying or any(step.leaving or step.duplicates for step in self.steps)

    def enqueue(self, request: Request) -> None:
        if not (self.transfers and self.transfers.claim(request)):
            self.queue.push(request)

    def reorder(self, policy: str) -> None:
        before, self.queue = self.queue, new_queue(policy, self.memory)
        while request := before.first():
            before.pop()
            self.queue.push(request)

    def hold_newcomers(self) -> None:
        self._held = self._held or []

    def admit_newcomers(self) -> None:
        held, self._held = self._held or [], None
        for request in held:
            self.queue.push(request)

    def holds(self, request: Request) -> bool:
        """Keeps a newcomer where it blocks no request that has begun, in the queue or at an adapter's place."""
        if self._held is None or request.cached_tokens is not None:
            return False
        self._held.append(request)
        self.adapters.leave(request)
        return True

    def defers(self, request: Request) -> bool:
        """Keeps a request that must wait for its adapter's place, or for a prefix that another is computing."""
        return bool(request.source.adapter and not self.adapters.claim(request)) or self._prefills.follow(request)

    def take(self, seat: Allocation) -> bool:
        """Returns whether the seat has joined the batch. If not, it does when its KV has arrived."""
        request = seat.request
        request.status, request.seat = "loading", seat
        self.waiting_tokens -= len(request.tokens)
        self._prefills.lead(seat)
        if self.transfers and self.transfers.fill(seat):
            return False
        self._start(seat, seat.computed)
        return True

    def collect(self, landed: Landed | None, fail: Callable[[Request, Finish], None]) -> None:
        if landed is None:
            return
        self.memory.version += 1
        for request in landed.available:
            self.queue.push(request)
        for request, failure in landed.failed:
            fail(request, failure)
        for seat in landed.freed:
            self._free(seat)
        for seat, cached in landed.filled:
            self._start(seat, cached)
            self.publish(seat)

    def publish(self, seat: Allocation) -> None:
        """Offers a seat's committed pages to other requests."""
        in_tree = seat.in_tree
        if duplicates := self.memory.publish(seat):
            if self._in_flight(seat):
                self.steps[-1].duplicates += duplicates
            else:
                self.memory.free(duplicates)
        if seat.in_tree > in_tree and seat.request.status == "running":
            self.batch.remove(seat)
            self.batch.add(seat)
        for follower in self._prefills.advance(seat):
            self.queue.push(follower)

    def retract(self, seat: Allocation) -> None:
        self.totals.retractions += 1
        seat.request.status = "retracted"
        self._vacate(seat)

    def retract_all(self) -> None:
        """The operator asks for these, so they are not counted."""
        for seat in self.batch.seats.copy():
            seat.request.status = "retracted"
            self._vacate(seat)

    def end(self, request: Request) -> None:
        status, request.status = request.status, "finished"
        if self.transfers:
            self.transfers.end(request)
        if request.source.adapter:
            self.adapters.close(request)
        if request.seat is None:
            self.waiting_tokens -= len(request.tokens)
        elif status == "running":
            self._vacate(request.seat)

    def release_after(self, step: Step) -> None:
        """Takes back what had to outlast a step that is now committed."""
        if step.duplicates:
            self.memory.free(step.duplicates)
        for seat in step.leaving:
            self._release(seat)

    def flush(self) -> None:
        if running := len(self.batch.seats) + len(self.transferring):
            raise RequestError(f"{running:,} running request(s) hold KV. Wait, or pause with the mode `retract`.")
        self.memory.cache.clear()
        if self.transfers:
            self.transfers.flush()

    def audit(self) -> None:
        """Raises AuditError unless every slot and page has exactly one owner."""
        seats = self.batch.seats + [seat for step in self.steps for seat in step.leaving] + self.transferring
        self.memory.audit(seats, (page for step in self.steps for page in step.duplicates))

    def _start(self, seat: Allocation, cached: int) -> None:
        request = seat.request
        request.status = "running"
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted = request.counted(cached), time.monotonic()
            self.totals.prompt_tokens += request.counted(request.num_prompt)
            self.totals.cached_tokens += request.cached_tokens
        self.batch.add(seat)

    def _requeue(self, request: Request) -> None:
        self.queue.push(request)  # which `reorder` may have replaced

    def _vacate(self, seat: Allocation) -> None:
        self.batch.remove(seat)
        if self._in_flight(seat):
            self.steps[-1].leaving.append(seat)
        else:
            self._release(seat)

    def _release(self, seat: Allocation) -> None:
        if not (self.transfers and self.transfers.keep(seat)):
            self._free(seat)

    def _free(self, seat: Allocation) -> None:
        request = seat.request
        request.seat = None
        self.memory.release(seat)
        self.adapters.leave(request)
        for follower in self._prefills.resign(seat):
            self.queue.push(follower)
        if request.status == "retracted":
            request.status = "waiting"
            self.waiting_tokens += len(request.tokens)
            self.queue.push(request)

    def _in_flight(self, seat: Allocation) -> bool:
        return bool(self.steps) and seat.last_step >= self.steps[0].plan.step
