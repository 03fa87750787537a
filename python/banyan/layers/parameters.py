"""Allocates a model's tensors once, and records where each checkpoint tensor belongs."""

import torch
from torch import Tensor

from banyan.layers.linear import Linear
from banyan.layers.rope import RopeSpec, rope_table

Pieces = dict[str, int]
"""The modules that one product fuses, in order, each with its number of outputs."""


class Parameters:
    def __init__(self, dtype: torch.dtype, device: torch.device, context_length: int) -> None:
        self.targets: dict[str, Tensor] = {}  # by checkpoint name; contiguous, and unset until the loader fills them
        self._dtype, self._device, self._context_length = dtype, device, context_length
        self._rope_tables: dict[RopeSpec, Tensor] = {}

    def weight(self, module: str, rows: int, *trailing: int) -> Tensor:
        return self._fused({module: rows}, "weight", *trailing)

    def linear(self, pieces: Pieces, inputs: int, bias: bool = False) -> Linear:
        return Linear(self._fused(pieces, "weight", inputs), self._fused(pieces, "bias") if bias else None)

    def rope_table(self, spec: RopeSpec) -> Tensor:
        if spec not in self._rope_tables:
            self._rope_tables[spec] = rope_table(spec, self._context_length).to(self._device)
        return self._rope_tables[spec]

    def _fused(self, pieces: Pieces, suffix: str, *trailing: int) -> Tensor:
        whole = torch.empty(sum(pieces.values()), *trailing, dtype=self._dtype, device=self._device)
        for module, part in zip(pieces, whole.split(list(pieces.values()))):
            self.targets[f"{module}.{suffix}"] = part
        return whole
