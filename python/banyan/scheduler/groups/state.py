"""Recurrent layers, such as Gated DeltaNet: a request holds one live state, and leaves checkpoints of it in the cache.

A checkpoint is a copy that a step makes as it passes the end of a page. A prompt gets them where other requests are
expected to resume. The output gets one rolling checkpoint, which each page's end overwrites.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from banyan.cache.entry_cache import Entry, EntryCache, pages_of
from banyan.protocol.plan import MAX_CHECKPOINTS_PER_STEP, PageWrite, StateEntry, StateRow, StepPlan, StepResult
from banyan.protocol.sizes import round_down
from banyan.protocol.transfer import PageRun
from banyan.scheduler.groups.allocator import GroupAllocator, GroupRows
from banyan.scheduler.request import Allocation

PLAIN_ROW = StateRow(StateEntry.LIVE)
USUAL_PROMPT_CHECKPOINTS = 2  # in a step: after the system prompt, and before the generation prompt


class _Checkpoint(NamedTuple):
    length: int
    entry: Entry


@dataclass(slots=True)
class _Recurrence:
    length: int  # the tokens in the live state, as of the last committed step
    source: Entry | None  # the checkpoint that it resumes from, until a step has read it
    live: Entry | None = None
    has_run: bool = False  # whether any step has been planned for it
    drafts_in_flight: int = 0  # rows
    expected_lens: set[int] = field(default_factory=set)
    prompt_checkpoints: list[_Checkpoint] = field(default_factory=list)  # not yet in the tree
    # Only the steps that write it hold the rolling checkpoint. In between, the pool may take it back.
    rolling: Entry | None = None
    rolling_len: int = 0


class StateAllocator(GroupAllocator):
    def __init__(self, cache: EntryCache, group: int, page_size: int, caching: bool) -> None:
        self.pages_per_entry = cache.pages_per_entry
        self._cache = cache
        self._group = group
        self._page_size = page_size
        self._caching = caching
        self._states: dict[Allocation, _Recurrence] = {}
        self._prefilling: set[Allocation] = set()  # those whose prompts are not all planned

    @property
    def room(self) -> int:
        return self._cache.room

    def open(self, allocation: Allocation, hit: list[int]) -> None:
        source = None
        if hit and not allocation.awaits_transfer:
            source = self._cache.attached[hit[-1]]
            self._cache.hold([source])
        self._states[allocation] = _Recurrence(allocation.resume_len, source)
        self._prefilling.add(allocation)

    def missing(self, allocation: Allocation, length: int) -> int:
        if self._states[allocation].live is not None:
            return 0
        return 2 if allocation.awaits_transfer else 1

    def headroom(self, running: int) -> int:
        return 0

    def foreseen(self) -> int:
        """The checkpoints of each unfinished prompt, and one of some output."""
        return USUAL_PROMPT_CHECKPOINTS * len(self._prefilling) + 1

    def reserve(self, allocation: Allocation, length: int) -> None:
        state = self._states[allocation]
        if state.live is None:
            [state.live] = self._cache.allocate(1)
            if allocation.awaits_transfer:
                [state.source] = self._cache.allocate(1)
            if state.source is not None:
                state.source.promising = True

    def incoming(self, allocation: Allocation) -> PageRun:
        source = self._states[allocation].source
        entries = [source] if source is not None and allocation.awaits_transfer else []
        return PageRun(self._group, first=0, pages=pages_of(entries))

    def expect(self, allocation: Allocation, length: int) -> None:
        self._states[allocation].expected_lens.add(length)

    def describe(self, rows: Sequence[Allocation]) -> GroupRows:
        described = GroupRows()
        for allocation in rows:
            described.state_rows.append(self._describe_row(allocation, described.page_writes))
        return described

    def commit(self, rows: Sequence[Allocation], plan: StepPlan, result: StepResult) -> None:
        for row, (allocation, state_row) in enumerate(zip(rows, plan.state_rows)):
            state = self._states[allocation]
            start = state.length
            has_drafts = bool(plan.drafts and plan.drafts[row])
            state.length += len(result.token_ids[row]) if has_drafts else plan.counts[row]
            state.drafts_in_flight -= has_drafts
            if state.source is not None:
                self._cache.drop([state.source])
                state.source = None
            if state_row.checkpoints and start >= allocation.prefill_len:
                assert state.rolling is not None
                if self._passes_page(start, state.length):
                    state.rolling_len = round_down(state.length, self._page_size)
                self._cache.drop([state.rolling])

    def publish(self, allocation: Allocation, start: int) -> None:
        state = self._states[allocation]
        published_len = allocation.tree_pages * self._page_size
        if state.source is not None and allocation.resume_len <= published_len:
            self._attach(allocation, allocation.resume_len, state.source)
        while state.prompt_checkpoints and state.prompt_checkpoints[0].length <= published_len:
            length, entry = state.prompt_checkpoints.pop(0)
            entry.promising = length in state.expected_lens or length >= allocation.prefill_len
            self._attach(allocation, length, entry)
            self._cache.drop([entry])
        rolling = state.rolling
        if rolling is not None and rolling.pages and not rolling.holders and 0 < state.rolling_len <= published_len:
            self._attach(allocation, state.rolling_len, rolling)
            self._give_up_rolling(state)

    def release(self, allocation: Allocation) -> None:
        state = self._states.pop(allocation)
        self._prefilling.discard(allocation)
        self._give_up_rolling(state)
        self._cache.drop(_held_by(state))

    def held(self) -> list[Entry]:
        entries = []
        for state in self._states.values():
            entries += _held_by(state)
            if state.rolling is not None:
                entries += [state.rolling] * state.rolling.holders
        return entries

    def _describe_row(self, allocation: Allocation, writes: list[PageWrite]) -> StateRow:
        state = self._states[allocation]
        start = allocation.planned_len
        end = start + allocation.count
        if end >= allocation.prefill_len:
            self._prefilling.discard(allocation)
        is_decode = allocation.count == 1 + allocation.drafts
        deferred = is_decode and bool(allocation.drafts or state.drafts_in_flight)
        saves = self._caching and (deferred or self._passes_page(start, end))
        if state.has_run and not deferred and not saves:
            return PLAIN_ROW

        state.drafts_in_flight += allocation.drafts > 0
        source = StateEntry.LIVE if state.has_run else self._begin(allocation, writes)
        checkpoints = []
        if saves and start < allocation.prefill_len:
            checkpoints = self._checkpoint_prompt(state, start, end)
        elif saves:
            checkpoints = self._checkpoint_output(state, end)
        if checkpoints:
            pages = pages_of(checkpoint.entry for checkpoint in checkpoints)
            writes.append(PageWrite(allocation.slot, StateEntry.CHECKPOINT, pages, self._group))
        return StateRow(source, tuple(checkpoint.length - start for checkpoint in checkpoints), deferred)

    def _begin(self, allocation: Allocation, writes: list[PageWrite]) -> StateEntry | None:
        """Tells the device of a newcomer's states. Returns the one that its first row starts from."""
        state = self._states[allocation]
        assert state.live is not None
        state.has_run = True
        writes.append(PageWrite(allocation.slot, StateEntry.LIVE, state.live.pages, self._group))
        if state.source is None:
            return None
        writes.append(PageWrite(allocation.slot, StateEntry.SOURCE, state.source.pages, self._group))
        return StateEntry.SOURCE

    def _checkpoint_prompt(self, state: _Recurrence, start: int, end: int) -> list[_Checkpoint]:
        """Where other requests are expected to resume, and failing that at the chunk's last full page."""
        branch_points = sorted(length for length in state.expected_lens if start < length <= end)
        lengths = [round_down(end, self._page_size)]
        if branch_points:
            *earlier, last = branch_points
            lengths = [*earlier[: MAX_CHECKPOINTS_PER_STEP - 1], last]
        entries = self._cache.allocate(min(len(lengths), self._cache.available))
        checkpoints = [_Checkpoint(length, entry) for length, entry in zip(lengths, entries)]
        state.prompt_checkpoints += checkpoints
        return checkpoints

    def _checkpoint_output(self, state: _Recurrence, end: int) -> list[_Checkpoint]:
        if state.rolling is not None and state.rolling.pages:
            self._cache.hold([state.rolling])
        elif self._cache.available:
            [state.rolling] = self._cache.allocate(1)
            state.rolling.promising = state.rolling.pending = True
            state.rolling_len = 0
        else:
            return []
        return [_Checkpoint(round_down(end, self._page_size), state.rolling)]

    def _give_up_rolling(self, state: _Recurrence) -> None:
        """Leaves the rolling checkpoint to the tree if it hangs there, and frees it if not."""
        rolling = state.rolling
        state.rolling = None
        if rolling is not None and rolling.pages:
            self._cache.hold([rolling])
            rolling.pending = False
            self._cache.drop([rolling])

    def _attach(self, allocation: Allocation, length: int, entry: Entry) -> None:
        self._cache.attach(allocation.pages[length // self._page_size - 1], entry, allocation.node)

    def _passes_page(self, start: int, end: int) -> bool:
        return start // self._page_size < end // self._page_size


def _held_by(state: _Recurrence) -> list[Entry]:
    entries = [entry for entry in (state.live, state.source) if entry is not None]
    return entries + [checkpoint.entry for checkpoint in state.prompt_checkpoints]
