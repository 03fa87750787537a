"""Writes each step's plan. Nothing else does, and nothing changes a plan afterwards."""

from dataclasses import dataclass, field

from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import RequestExtras
from banyan.protocol.plan import Admission, Embedding, Encoding, Forced, MultimodalRow, Pool, Scoring, StepPlan
from banyan.scheduler.batch import Batch
from banyan.scheduler.memory import Memory
from banyan.scheduler.recent_outputs import RecentOutputs
from banyan.scheduler.request import Allocation
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.step import ScheduledStep


@dataclass(slots=True)
class _Chunks:
    """What the rows need whose tokens come from the host: a prompt, retracted output or forced text."""

    admitted: list[Admission] = field(default_factory=list)
    forced: list[Forced] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    embeddings: list[Embedding] = field(default_factory=list)
    multimodal: list[MultimodalRow] = field(default_factory=list)
    rope_shifts: list[tuple[int, int]] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)


class Planner:
    def __init__(
        self, capacity: Capacity, batch: Batch, memory: Memory, speculation: DraftPolicy, recent_outputs: RecentOutputs
    ) -> None:
        self._is_pipeline = capacity.stages > 1
        self._batch = batch
        self._memory = memory
        self._speculation = speculation
        self._recent_outputs = recent_outputs

    def plan(self, number: int) -> ScheduledStep | None:
        """Makes a row of each allocation that has a `count`, and records that the device will run it."""
        rows, shared = self._batch.rows()
        if not rows:
            return None
        groups = [group.describe(rows) for group in self._memory.groups]
        relayed = _relayed(rows) if self._is_pipeline else []
        starts = [allocation.planned_len for allocation in rows]
        counts = [allocation.count for allocation in rows]
        row_counts = counts.copy()
        samples = [True] * len(rows)
        captures = []
        chunks = _Chunks()
        for row, allocation in enumerate(rows):
            request = allocation.request
            end = starts[row] + counts[row]
            if not allocation.decoding:
                if not allocation.last_step:
                    chunks.admitted.append(_admission(allocation, self._recent_outputs.seen_by(request)))
                _describe_chunk(chunks, row, allocation)
                allocation.decoding = samples[row] = request.length == end < request.max_length
                starts[row] = max(starts[row], request.text_start)  # an Encoding computes what comes before
                row_counts[row] = end - starts[row]
            if request.captures_states:
                captures.append(row)
            allocation.planned_len = end
            allocation.last_step = number

        verifying = self._speculation.verifying(rows)
        plan = StepPlan(
            step=number,
            slots=[allocation.slot for allocation in rows],
            starts=starts,
            counts=row_counts,
            samples=samples,
            shared=shared,
            admitted=chunks.admitted,
            page_writes=[write for group in groups for write in group.page_writes],
            forced=chunks.forced,
            relayed=relayed,
            drafts=[allocation.drafts for allocation in rows] if verifying else (),
            drafting=self._speculation.draft_next(rows, samples, shared),
            state_rows=[state_row for group in groups for state_row in group.state_rows],
            embeddings=chunks.embeddings,
            multimodal=chunks.multimodal,
            rope_shifts=chunks.rope_shifts,
            encodings=chunks.encodings,
            scorings=chunks.scorings,
            captures=captures,
            pools=chunks.pools,
        )
        return ScheduledStep(plan, rows, counts, verifying)


def _relayed(rows: list[Allocation]) -> list[Forced]:
    """The token that each row's last step drew. In a pipeline, that step has been committed by now."""
    relayed = []
    for allocation in rows:
        if allocation.decoding or allocation.forced is not None:
            position = allocation.planned_len
            relayed.append(Forced(allocation.slot, position, allocation.request.tokens(position, position + 1)))
    return relayed


def _describe_chunk(chunks: _Chunks, row: int, allocation: Allocation) -> None:
    request = allocation.request
    start = max(allocation.planned_len, request.text_start)
    end = allocation.planned_len + allocation.count
    if allocation.planned_len < request.text_start:
        chunks.encodings.append(_encoding(row, allocation))
    if allocation.forced is not None:
        chunks.forced.append(allocation.forced)
        allocation.forced = None
    unscored = request.unscored()
    scored = range(max(unscored.start, start), min(unscored.stop, end))
    if scored:
        chunks.scorings.append(Scoring(row, scored.start - start, request.tokens(scored.start + 1, scored.stop + 1)))
    if request.source.extras is not None:
        _describe_extras(chunks, row, allocation, request.source.extras, range(start, end))


def _admission(allocation: Allocation, recent_outputs: list[int]) -> Admission:
    request = allocation.request
    source = request.source
    return Admission(
        slot=allocation.slot,
        token_ids=request.tokens(0, request.length),
        num_prompt=request.num_prompt,
        num_cached=max(allocation.planned_len, request.text_start),
        sampling=source.sampling,
        logprobs=source.logprobs,
        embedded=bool(source.extras and source.extras.embeds),
        encoder_kv=request.encoder_kv,
        adapter=source.adapter,
        lora_slot=request.lora_slot or 0,
        recent_outputs=recent_outputs,
    )


def _encoding(row: int, allocation: Allocation) -> Encoding:
    request = allocation.request
    extras = request.source.extras
    start = allocation.planned_len
    if extras and extras.items:
        return Encoding(row, start, token_ids=[], items=[item for item in extras.items if item.stop > start])
    assert request.encoder_kv is not None and start == 0, "an encoder's input is never partly reused"
    return Encoding(row, start, token_ids=request.tokens(0, len(request.encoder_kv.prompt)), items=[])


def _describe_extras(chunks: _Chunks, row: int, allocation: Allocation, extras: RequestExtras, chunk: range) -> None:
    num_prompt = allocation.request.num_prompt
    if extras.embeds and chunk.start < num_prompt:
        width = len(extras.embeds) // num_prompt
        chunks.embeddings.append(Embedding(row, extras.embeds[chunk.start * width : chunk.stop * width]))
    if extras.pooled and chunk.stop == num_prompt:
        chunks.pools.append(Pool(row, num_prompt if extras.second_segment is None else extras.second_segment))
    if chunk.start >= allocation.prefill_len:
        return
    shift = None
    for item in extras.items:
        if item.start < chunk.stop and chunk.start < item.stop:
            chunks.multimodal.append(MultimodalRow(row, item))
        elif item.placement and item.stop <= chunk.start:
            shift = item.placement.shift
    if shift is not None:
        chunks.rope_shifts.append((allocation.slot, shift))
