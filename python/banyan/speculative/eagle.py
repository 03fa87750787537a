"""Drafts trees with a head: EAGLE's, the model's own MTP layer, or Gemma 4's assistant.

Most heads keep KV of their own in the target's pages. An entry at a position is for the target's state there and the
token after it. So the last entry of a cached page may be for another continuation, which costs a trifle of acceptance
where recomputing the page would cost time.

An assistant stores nothing. Each of its drafts attends over the target's KV of the accepted text, and over no draft.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import banyan_kernel
from banyan.layers.forward_batch import ForwardBatch, KVCache, no_attention
from banyan.speculative.draft_head import DraftHead, own_cache
from banyan.speculative.drafter import TreeShape
from banyan_kernel import Residual, take_rows
from banyan_kernel.attention.backends import AttentionBackend
from banyan_kernel.attention.worklist import WorkList
from banyan_kernel.slots import MAX_NODES, Beam, Setting, Slots, StepTokens, Trees


class DraftKV(NamedTuple):
    """The pages of one of the head's caches, and the kernel that attends over them."""

    keys: Tensor
    values: Tensor
    backend: AttentionBackend


class EagleDrafter:
    def __init__(self, head: DraftHead, kv: list[DraftKV], shapes: list[TreeShape], rows: int, tokens: int) -> None:
        """`rows` and `tokens` are the most in a step."""
        target = head.target
        device = target.embedding.device
        self._head = head
        self._kv = kv
        self._stores_kv = own_cache(head) is not None
        self.taps = {layer: target.embedding.new_zeros(tokens, target.spec.hidden_size) for layer in head.taps}
        self._states = target.embedding.new_zeros(tokens, head.hidden_size)
        self._roots = torch.zeros(tokens, dtype=torch.int32, device=device)
        self._grown = Trees(
            self._roots.new_zeros(rows + 1, MAX_NODES), self._roots.new_zeros(rows + 1, MAX_NODES).long()
        )
        self._levels = {
            shape: [self._level(level, shape.width, rows) for level in range(shape.depth)] for shape in shapes
        }

    def catch_up(self, slots: Slots, token_slots: Tensor, offsets: Tensor, sources: Tensor) -> None:
        states = self._states[: len(offsets)]
        states.copy_(self._head.states([self.taps[layer][: len(offsets)] for layer in self._head.taps]))
        if not self._stores_kv:
            return
        # Positions past the accepted ones get entries too. They are overwritten before anything attends to them.
        [kv] = self._kv
        roots = self._roots[: len(offsets)]
        tokens = banyan_kernel.prepare_tokens(slots, token_slots, offsets, roots, Setting.PREVIOUS_LENGTH, lead=1)
        cache = KVCache(kv.keys, kv.values, tokens.addresses, no_attention)
        batch = ForwardBatch(tokens.ids, tokens.positions, {0: cache})
        self._head.store(take_rows(Residual(states), sources), batch)

    def draft(self, shape: TreeShape, slots: Slots, row_slots: Tensor, tips: Tensor, work: Sequence[WorkList]) -> None:
        growing = replace(slots, trees=self._grown)
        count = len(row_slots) * shape.width
        token_slots, sources = (x.repeat_interleave(shape.width) for x in (row_slots, tips))
        beam = Beam(row_slots, row_slots.new_empty(len(row_slots), MAX_NODES, dtype=torch.float32), sources)
        states = Residual(self._states)
        for level, (nodes, offsets) in enumerate(self._levels[shape]):
            tokens = banyan_kernel.prepare_tokens(growing, token_slots, offsets[:count], nodes[:count], lead=1)
            batch = self._level_batch(tokens, work, branches=shape.width > 1)
            logits, states = self._head.step(take_rows(states, beam.sources), batch)
            banyan_kernel.branch(logits, self._head.vocabulary, growing, beam, level)
        banyan_kernel.prune(self._grown, beam, 1 + shape.depth * shape.width, slots.trees)

    def _level(self, level: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
        """The nodes whose children make up a level, and their offsets.

        The root's entry is the slot's last. A node that stores no KV stands there too.
        """
        nodes = torch.arange(1 + (level - 1) * width, 1 + level * width).clamp(min=0).repeat(rows).to(self._roots)
        offsets = nodes - 1 if self._stores_kv else torch.full_like(nodes, -1)
        return nodes, offsets

    def _level_batch(self, tokens: StepTokens, work: Sequence[WorkList], branches: bool) -> ForwardBatch:
        """Only where drafts have entries must a node skip those of other branches."""
        skips = tokens.skips if branches and self._stores_kv else None
        caches = {}
        for index, (kv, work_list) in enumerate(zip(self._kv, work)):
            attend = partial(kv.backend.run, work=replace(work_list, positions=tokens.key_indices, skips=skips))
            caches[index] = KVCache(kv.keys, kv.values, tokens.addresses, attend)
        positions = tokens.positions if self._stores_kv else tokens.key_indices
        return ForwardBatch(tokens.ids, positions, caches)
