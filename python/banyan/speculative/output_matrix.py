"""A 4-bit copy of the model's output matrix, for a head that has none of its own.

Reading that matrix is most of what a draft costs. The copy has a quarter of its bytes, and every token, so it suits
every language. Four bits alone often misplace the likeliest token, so the best few logits are then computed exactly.
"""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.linear import Linear
from banyan.layers.parameters import memory_of
from banyan.models.embedding import EMBEDDING
from banyan.models.options import allocating
from banyan.models.transformer import HEAD, Transformer
from banyan.settings.config import SpeculationConfig
from banyan.weights.quant.four_bit import Int4Format
from banyan_kernel import linear, rescore_shortlist
from banyan_kernel.fusion import Deferred, Epilogue, Input
from banyan_kernel.reference.drafting import SHORTLIST
from banyan_kernel.weights import Int4

ROWS_ROUNDED = 4096  # at once, since rounding works in float32


@dataclass(slots=True, eq=False, kw_only=True)
class _Shortlisting(Linear):
    exact: Tensor  # [tokens, hidden], which `weight` is a copy of

    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor:
        assert isinstance(x, Tensor) and epilogue is None
        logits = linear(x, self.weight)
        rescore_shortlist(logits, x, self.exact)
        return logits


class RoundedOutput:
    def __init__(self, target: Transformer, weight_format: Int4Format) -> None:
        self._exact = exact = target.head.matrix
        self._name = f"{EMBEDDING if target.spec.head.tied else HEAD}.weight"
        self._format = weight_format
        with allocating(exact.dtype, exact.device):
            self._copy = weight_format.allocate(exact.shape, exact.dtype, exact.device)
            self._round()
        num_logits = target.spec.vocab_size - target.spec.head.input_only_tokens
        own = _Shortlisting(self._copy, exact=exact)
        self.matmul = sharding.whole_logits(target.parameters.parallel, own, num_logits)

    @classmethod
    def of(cls, target: Transformer, config: SpeculationConfig, device: torch.device) -> "RoundedOutput | None":
        """None where drafts use the matrix itself. A CPU has no kernel that gains from 4 bits."""
        choice = config.speculative_output_matrix
        if choice == "exact" or (choice == "auto" and device.type != "cuda"):
            return None
        weight = target.head.weight
        if not isinstance(weight, Tensor) or target.spec.head.bias or len(weight) % SHORTLIST:
            return None
        weight_format = Int4Format.of(weight.shape[1])
        return cls(target, weight_format) if weight_format else None

    @property
    def tensors(self) -> list[Tensor]:
        return list(memory_of(self._copy))

    def follow(self, updated: Container[str]) -> None:
        """Comes after the model's weights of these names have been replaced."""
        if self._name in updated:
            self._round()

    def _round(self) -> None:
        """In place, which keeps graphs valid."""
        if self._exact.is_meta:
            return
        for first in range(0, len(self._exact), ROWS_ROUNDED):
            rows = slice(first, first + ROWS_ROUNDED)
            part = Int4(self._copy.words[rows], self._copy.groups[rows])
            self._format.store(part, {0: self._exact[rows]}, afresh=True)
