"""The last part of a speculative step: caches and drafter take in what was accepted, and the next trees grow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import banyan_kernel
from banyan.distributed.groups import Group
from banyan.protocol.capacity import VERIFIED_TOKENS, Draft
from banyan.protocol.plan import Drafting, StepPlan
from banyan.protocol.sizes import cdiv
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.caches.draft import DraftAttention
from banyan.runner.caches.group import Accepted, CacheGroup
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.graphs import Graphs, buckets
from banyan.runner.host_copies import download, upload
from banyan.runner.in_flight import InFlightStep
from banyan.runner.limits import Limits
from banyan.runner.outputs.sampler import Sampler
from banyan.runner.slots import SlotTable
from banyan.speculative.choice import Speculation
from banyan.speculative.drafter import Drafter, TreeShape
from banyan.speculative.eagle import EagleDrafter
from banyan.speculative.ngram import NgramDrafter

ONLY_COPIES = TreeShape(depth=0, width=1, nodes=1)  # for steps in which a head does not pay


@dataclass(frozen=True)
class DraftSource:
    """A drafter, and what a head attends over."""

    drafter: Drafter
    shapes: list[TreeShape]
    attention: DraftAttention | None = None
    copies: bool = False  # whether a long match takes the place of the drafter's tree

    @classmethod
    def of(cls, speculation: Speculation, groups: CacheGroups, limits: Limits) -> "DraftSource":
        head = speculation.head
        shapes = speculation.trees
        if head is None:
            return cls(NgramDrafter(groups.slots.texts), shapes)
        attention = DraftAttention(head.caches, groups)
        drafter = EagleDrafter(head, attention.kv, shapes, limits.rows, limits.tokens)
        return cls(drafter, shapes, attention, copies=speculation.copied_nodes > 0)


class DraftPass:
    def __init__(
        self,
        source: DraftSource,
        groups: Sequence[CacheGroup],
        slots: SlotTable,
        step_buffer: StepBuffer,
        sampler: Sampler,
        ranks: Group,
    ) -> None:
        device = sampler.tips.device
        self.taps = source.drafter.taps
        self._drafter = source.drafter
        self._shapes = [*source.shapes, ONLY_COPIES] if source.copies else source.shapes
        self._attention = source.attention
        self._committing = [group for group in groups if group.commits]
        self._padding_slot = slots.padding_slot
        self._slots = source.attention.slots if source.attention else slots.device
        self._step_buffer = step_buffer
        self._sampler = sampler
        self._ranks = ranks

        self._max_rows = len(sampler.tips)
        max_tokens = self._max_rows * self._shapes[0].width
        self._buffer = StepBuffer(self._max_rows, self._max_rows, max_tokens, slots.padding_slot, device)
        for planner in source.attention.planners if source.attention else ():
            self._buffer.add_work_list(planner, max_tokens, self._max_rows)
        self._copied = sampler.tips.new_zeros(self._max_rows) if source.copies else None
        self._commit_graphs = Graphs(self._commit, device)
        self._catch_up_graphs = Graphs(self._catch_up, device)
        self._draft_graphs = [Graphs(partial(self._draft, tree), device) for tree in self._shapes]
        self.offers = tuple(Draft(tree.nodes, tree.depth, tree.width, self._reach(tree)) for tree in self._shapes)

    def prepare(self, plan: StepPlan) -> None:
        if self._attention:
            self._attention.write_pages(plan)

    def warm_up(self, tokens: int) -> None:
        """After a step of `tokens` tokens of padding."""
        self._commit(Shape(min(tokens, len(self._sampler.hidden))))
        self._catch_up(Shape(tokens))
        for tree in self._shapes:
            rows = min(cdiv(tokens, tree.width), self._most_rows(tree))
            for shape in self._buffer.usual_shapes(rows * tree.width, rows):
                self._buffer.fill(Rows.none(), shape, schedules={})
                self._draft(tree, shape)

    def capture(self, token_counts: list[int]) -> None:
        most_tokens = max(token_counts, default=0)
        if self._committing:
            sizes = buckets(min(most_tokens, len(self._sampler.hidden)))
            self._commit_graphs.capture([Shape(logits) for logits in sizes], "Capturing commits")
        if self.taps:
            self._catch_up_graphs.capture([Shape(tokens) for tokens in token_counts], "Capturing the drafter")
        for tree, graphs in zip(self._shapes, self._draft_graphs):
            row_counts = buckets(min(most_tokens, self._most_rows(tree)))
            shapes = [shape for rows in row_counts for shape in self._buffer.usual_shapes(rows * tree.width, rows)]
            graphs.capture(shapes, "Capturing drafts")

    def run(self, step: InFlightStep) -> None:
        if step.commits:
            self._commit_graphs.run_padded(Shape(step.rows.logits))
        self._catch_up_graphs.run(Shape(step.tokens))
        drafting = step.plan.drafting
        if drafting is None:
            return
        self._grow_trees(step, drafting)
        for table in self._slots.trees:
            self._ranks.share(table)  # each rank runs the whole drafter, and rounding may set them apart
        if self._copied is not None:
            step.copied = download(self._copied[: len(drafting.rows)])
        if drafting.reported:
            slots = upload(step.rows.slots[drafting.reported], self._sampler.tips.device)
            step.trees = [download(table.index_select(0, slots)) for table in self._slots.trees]

    def _grow_trees(self, step: InFlightStep, drafting: Drafting) -> None:
        tree = self._shapes[drafting.offer]
        graphs = self._draft_graphs[drafting.offer]
        # A row that is not drafted for turns into padding, so that the others keep their numbers.
        is_drafted = np.array(drafting.rows)
        slots = np.where(is_drafted, step.rows.slots, self._padding_slot)
        counts = np.full(len(slots), tree.width)
        ends = np.where(is_drafted, step.rows.ends, 1) + self._reach(tree)
        rows = Rows(slots, counts, ends, samples=is_drafted, drafts=np.zeros_like(counts))
        schedules = {}
        if self._attention:
            shared = (is_drafted * np.roll(is_drafted, 1) * step.plan.shared).tolist()
            schedules = self._attention.plan(rows, shared)
        needed = self._buffer.shape_of(rows, schedules)
        shape = graphs.fit(needed) or needed
        self._buffer.fill(rows, shape, schedules)
        graphs.run(shape)

    def _reach(self, tree: TreeShape) -> int:
        if self._attention is None or self._attention.own is None:
            return 0
        return max(tree.depth - 1, 0) * tree.width

    def _most_rows(self, tree: TreeShape) -> int:
        return min(self._max_rows, VERIFIED_TOKENS // max(tree.nodes, 2))

    def _commit(self, shape: Shape) -> None:
        """The shape's tokens are rows of logits."""
        accepted = Accepted(self._step_buffer.inputs(Shape(0)), shape.tokens, self._sampler.paths[: shape.tokens])
        for group in self._committing:
            group.commit(accepted)

    def _catch_up(self, shape: Shape) -> None:
        inputs = self._step_buffer.inputs(shape)
        self._drafter.catch_up(self._slots, inputs.token_slots, inputs.offsets, inputs.sources)

    def _draft(self, tree: TreeShape, shape: Shape) -> None:
        inputs = self._buffer.inputs(shape)
        rows = shape.tokens // tree.width
        row_slots = inputs.slots[:rows]
        if tree.depth:
            work = self._attention.work_lists(inputs) if self._attention else []
            self._drafter.draft(tree, self._slots, row_slots, self._sampler.tips[:rows], work)
        if self._copied is not None:
            banyan_kernel.copy_long_matches(self._slots, row_slots, tree.nodes, self._copied[:rows])
