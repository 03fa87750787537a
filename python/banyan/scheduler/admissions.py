"""A request's way from the queue into the batch, and out again once no step or transfer needs its memory."""

import time
from collections import deque
from typing import Literal

from banyan.cache.keys import TOKEN_BYTES
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import RequestError
from banyan.protocol.sizes import cdiv, round_down
from banyan.protocol.transfer import KVConnector
from banyan.scheduler.adapters import LoraSlots
from banyan.scheduler.batch import Batch
from banyan.scheduler.fair_queue import FairQueue
from banyan.scheduler.memory import Memory
from banyan.scheduler.policy import new_queue
from banyan.scheduler.prefills import Prefills
from banyan.scheduler.request import Allocation, Request
from banyan.scheduler.restores import Restore
from banyan.scheduler.statistics import Totals
from banyan.scheduler.step import ScheduledStep
from banyan.scheduler.transfers import TransferOutcomes, Transfers
from banyan.scheduler.upcoming import Upcoming
from banyan.settings.config import SchedulerConfig

MOST_HELD_STEPS = 256


def splits_prompts(config: SchedulerConfig, capacity: Capacity) -> bool:
    return config.chunked_prefill_size > 0 and not capacity.whole_prompts


def step_budget(config: SchedulerConfig, capacity: Capacity) -> int:
    if splits_prompts(config, capacity):
        return config.chunked_prefill_size
    return max(config.chunked_prefill_size, capacity.context_length + capacity.max_running_requests)


def largest_step(config: SchedulerConfig, capacity: Capacity) -> int:
    """What the runner's buffers hold."""
    return step_budget(config, capacity) + capacity.whole_image_tokens


class Admissions:
    """Owns each request's status. Budget decides who is admitted and who is retracted."""

    def __init__(
        self, config: SchedulerConfig, capacity: Capacity, totals: Totals, connector: KVConnector | None
    ) -> None:
        # With no more slots than a step has tokens, every running request gets a token in every step.
        num_slots = min(capacity.max_running_requests, step_budget(config, capacity))
        reuses_prefixes = not (config.disable_radix_cache or capacity.whole_prompts)
        self.memory = Memory(capacity, num_slots, largest_step(config, capacity), reuses_prefixes)
        self.totals = totals
        self.batch = Batch(capacity.page_size)
        self.steps: deque[ScheduledStep] = deque()  # those in flight
        self.transfers = Transfers(self.memory, capacity, connector)
        self._upcoming = Upcoming(self.memory, self.transfers.tier)
        self.queue = new_queue(config.schedule_policy, self.memory, self._upcoming.cached_tokens)
        self.adapters = LoraSlots(capacity.lora_slots, capacity.adapters, self._push, self.retract)
        self.waiting_tokens = 0
        self._held: list[Request] | None = None  # while it is a list, requests that have never run wait there
        self._prefills = Prefills(self.memory)

    @property
    def is_returning(self) -> bool:
        """Whether memory will soon be free without a retraction."""
        return self.transfers.is_returning or any(step.leaving or step.duplicates for step in self.steps)

    def enqueue(self, request: Request) -> None:
        if not self.transfers.claim(request):
            self._push(request)

    def reorder(self, policy: str) -> None:
        before = self.queue
        self.queue = new_queue(policy, self.memory, self._upcoming.cached_tokens)
        while request := before.first():
            before.pop()
            request.turn = None
            self.queue.push(request)

    def hold_newcomers(self) -> None:
        if self._held is None:
            self._held = []

    def admit_newcomers(self) -> None:
        for request in self._held or ():
            self._push(request)
        self._held = None

    def holds(self, request: Request) -> bool:
        """Keeps a newcomer where it blocks no request that has begun, in the queue or at a LoRA slot."""
        if self._held is None or request.cached_tokens is not None:
            return False
        self._held.append(request)
        self.adapters.leave(request)
        return True

    def defers(self, request: Request) -> bool:
        """Keeps a request that must wait for a LoRA slot, or for a prefix that another is computing."""
        if request.source.adapter and not self.adapters.claim(request):
            return True
        return self._prefills.follow(request)

    def hold_back(self, request: Request) -> Literal["admit", "postponed", "wait"]:
        """Keeps a mostly new prompt from evicting conversations that are about to go on, for a bounded time.

        While those take their turns the device is busy anyway, and each that is spared is not computed again.
        """
        queue = self.queue
        has_run_before = request.cached_tokens is not None
        fits_uncached = cdiv(request.length, self.memory.page_size) <= self._spare_pages()
        if has_run_before or fits_uncached:
            return "admit"
        if not isinstance(queue, FairQueue) or not queue.may_be_passed(request):
            return "admit"

        resume_len = max(self._upcoming.cached_tokens(request), self.transfers.offered_len(request))
        new_pages = cdiv(request.length - resume_len, self.memory.page_size)
        if request.is_mostly_cached(resume_len) or new_pages <= self._spare_pages():
            return "admit"

        evicts_warm = not self._fits_over_cold(new_pages)
        if (evicts_warm or queue.has_cached_waiting()) and queue.postpone(request):
            return "postponed"
        if not evicts_warm or not self.batch.allocations:
            return "admit"

        if request.first_held_step is None:
            request.first_held_step = self.totals.steps
        held_steps = self.totals.steps - request.first_held_step
        return "wait" if held_steps < MOST_HELD_STEPS else "admit"

    def defers_for_restore(self, request: Request) -> bool:
        """Keeps a request while its prefix comes back from the host tier."""
        restores = self.transfers.restores_for(request)
        return restores is not None and restores.defers(request)

    def allocate(self, request: Request) -> Allocation | None:
        """None while pages are short, or some of its prefix is still on the host."""
        restores = self.transfers.restores_for(request)
        if restores and restores.is_needed(request):
            return None
        return self.memory.allocate(request, self.transfers.offered_len(request))

    def look_ahead(self) -> None:
        """Starts the copies that later steps will need done: in for waiting requests, and out to make room."""
        if self.transfers.restores is None:
            return
        if self.batch.allocations:
            self.transfers.restores.prefetch()
            self.memory.evict_ahead()
        self.transfers.send_evicted()
        self.transfers.grow_tier()

    def admit(self, allocation: Allocation) -> bool:
        """Returns whether the allocation has joined the batch. If not, it does when its KV has arrived."""
        request = allocation.request
        request.status = "loading"
        request.allocation = allocation
        self._stop_waiting(request)
        if request.cached_tokens is None:
            self._count_reuse(allocation)
        self._prefills.lead(allocation)
        if self.transfers.fill(allocation):
            return False
        self._start(allocation, allocation.computed_len)
        return True

    def apply(self, outcomes: TransferOutcomes) -> None:
        self.memory.version += 1
        for request in outcomes.available:
            self._push(request)
        for restore in reversed(outcomes.restored):  # each goes to the front of the queue
            self._resume_waiting(restore)
        for allocation in outcomes.freed:
            self._free(allocation)
        for allocation, cached_tokens in outcomes.filled:
            self._start(allocation, cached_tokens)
            self.publish(allocation)

    def publish(self, allocation: Allocation) -> None:
        """Offers an allocation's committed pages to other requests."""
        tree_pages_before = allocation.tree_pages
        self.memory.publish(allocation)
        if allocation.duplicates and self._in_flight(allocation):
            self.steps[-1].duplicates += allocation.take_duplicates()
        elif allocation.duplicates:
            self.memory.free(allocation.take_duplicates())
        if allocation.tree_pages > tree_pages_before and allocation.request.status == "running":
            self.batch.remove(allocation)
            self.batch.add(allocation)
        for follower in self._prefills.advance(allocation):
            self._push(follower)

    def retract(self, allocation: Allocation) -> None:
        self.totals.retractions += 1
        allocation.request.status = "retracted"
        self._vacate(allocation)

    def retract_all(self) -> None:
        """The operator asks for these retractions, so they are not counted."""
        for allocation in self.batch.allocations.copy():
            allocation.request.status = "retracted"
            self._vacate(allocation)

    def end(self, request: Request) -> None:
        was_running = request.status == "running"
        request.status = "finished"
        self.transfers.end(request)
        if request.cached_tokens is not None:
            self._upcoming.request_ended(request)
        if request.source.adapter:
            self.adapters.close(request)
        if request.allocation is None:
            self._stop_waiting(request)
            request.let_go()
        elif was_running:
            self._vacate(request.allocation)

    def release_after(self, step: ScheduledStep) -> None:
        """Takes back what had to outlast a step that is now committed."""
        if step.duplicates:
            self.memory.free(step.duplicates)
        for allocation in step.leaving:
            self._release(allocation)

    def flush(self) -> None:
        running = len(self.batch.allocations) + len(self.transfers.allocations)
        if running:
            raise RequestError(f"{running:,} running request(s) hold KV. Wait, or pause with the mode `retract`.")
        self.memory.cache.clear()
        self.memory.returns.forget()
        self.transfers.flush()

    def audit(self) -> None:
        """Raises AuditError unless every slot and page has exactly one owner, on the device and on the host."""
        leaving = [allocation for step in self.steps for allocation in step.leaving]
        duplicates = [page for step in self.steps for page in step.duplicates]
        allocations = self.batch.allocations + leaving + self.transfers.allocations
        self.memory.audit(allocations, duplicates, self.transfers.held())
        if self.transfers.tier:
            self.transfers.tier.cache.audit()

    def _count_reuse(self, allocation: Allocation) -> None:
        request = allocation.request
        once_computed = self._upcoming.request_admitted(allocation)
        reusable = min(once_computed, len(self.memory.reusable(request)) // TOKEN_BYTES)
        self.totals.recomputed_tokens += max(0, round_down(reusable, self.memory.page_size) - allocation.resume_len)
        resident_len = min(request.resident_len, allocation.computed_len)
        self.totals.resident_tokens += resident_len
        self.totals.restored_tokens += allocation.computed_len - resident_len

    def _spare_pages(self) -> int:
        """How many pages a newcomer could take without any text leaving both levels."""
        tier = self.transfers.tier
        return self.memory.cache.tree.free_pages + (tier.spare_pages if tier else 0)

    def _fits_over_cold(self, pages: int) -> bool:
        tier = self.transfers.tier
        if tier and tier.cache.pool.has_cold(tier.cache.pool.tenants, pages - len(tier.cache.pool.free)):
            return True
        return self.memory.cache.tree.fits_over_cold(pages)

    def _start(self, allocation: Allocation, cached_len: int) -> None:
        request = allocation.request
        request.status = "running"
        if request.cached_tokens is None:
            request.cached_tokens = request.counted(cached_len)
            request.admitted = time.monotonic()
            self.totals.prompt_tokens += request.counted(request.num_prompt)
            self.totals.cached_tokens += request.cached_tokens
        self.batch.add(allocation)

    def _push(self, request: Request) -> None:
        self.queue.push(request)
        if request.status != "waiting":
            return
        self._upcoming.request_waits(request)
        if restores := self.transfers.restores_for(request):
            restores.note_waiting(request)

    def _resume_waiting(self, restore: Restore) -> None:
        for request in reversed(restore.passed):
            self.queue.put_back(request)
        for request in restore.request, *restore.passed:
            if request.status == "waiting":
                self._upcoming.request_waits(request)

    def _stop_waiting(self, request: Request) -> None:
        self.waiting_tokens -= request.length
        self._upcoming.request_left(request)
        if self.transfers.restores:
            self.transfers.restores.forget(request)

    def _vacate(self, allocation: Allocation) -> None:
        self.batch.remove(allocation)
        if self._in_flight(allocation):
            self.steps[-1].leaving.append(allocation)
        else:
            self._release(allocation)

    def _release(self, allocation: Allocation) -> None:
        if not self.transfers.keep(allocation):
            self._free(allocation)

    def _free(self, allocation: Allocation) -> None:
        request = allocation.request
        request.allocation = None
        self.memory.release(allocation)
        self._upcoming.allocation_released(allocation)
        self.adapters.leave(request)
        for follower in self._prefills.resign(allocation):
            self._push(follower)
        if request.status == "retracted":
            request.status = "waiting"
            self.waiting_tokens += request.length
            self._push(request)

    def _in_flight(self, allocation: Allocation) -> bool:
        return bool(self.steps) and allocation.last_step >= self.steps[0].plan.step
