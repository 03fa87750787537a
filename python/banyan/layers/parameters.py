"""Allocates a model's tensors once, and records where each checkpoint tensor belongs."""

from collections.abc import Container

import torch
from torch import Tensor

from banyan.layers.layout import Cut, Layout
from banyan.layers.linear import Linear
from banyan.layers.rope import RopeSpec, rope_table

Pieces = dict[str, int]
"""The modules that one product fuses, in order, each with its number of outputs."""


class Parameters:
    def __init__(self, dtype: torch.dtype, device: torch.device, context_length: int) -> None:
        self.targets: dict[str, Tensor] = {}  # by checkpoint name; contiguous, and unset until the loader fills them
        self.linears: list[Linear] = []
        self._wholes: dict[str, tuple[Tensor, list[str]]] = {}  # with the targets that they are made of
        self._dtype, self._device, self._context_length = dtype, device, context_length
        self._rope_tables: dict[RopeSpec, Tensor] = {}

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.targets[name] = torch.empty(shape, dtype=dtype or self._dtype, device=self._device)
        return self.targets[name]

    def weight(self, module: str, *shape: int) -> Tensor:
        return self.tensor(f"{module}.weight", *shape)

    def linear(self, pieces: Pieces, inputs: int, bias: bool = False, whole: str | None = None) -> Linear:
        """`whole` names the module in checkpoints that hold the pieces fused."""

        def fused(suffix: str, *trailing: int) -> Tensor:
            sizes = {f"{module}.{suffix}": outputs for module, outputs in pieces.items()}
            return self._fused(sizes, whole and f"{whole}.{suffix}", (-1,), *trailing)

        layout = Layout({module: Cut.of(outputs) for module, outputs in pieces.items()}, Cut.of(inputs), whole)
        self.linears.append(Linear(fused("weight", inputs), fused("bias") if bias else None, layout))
        return self.linears[-1]

    def stacked(self, module: str, whole: str, count: int, pieces: Pieces, inputs: int) -> Tensor:
        """[count, outputs, inputs], from numbered modules under `module`, or from its one tensor `whole`."""
        sizes = {f"{module}.{i}.{piece}.weight": outputs for i in range(count) for piece, outputs in pieces.items()}
        return self._fused(sizes, f"{module}.{whole}", (count, -1), inputs)

    def rope_table(self, spec: RopeSpec) -> Tensor:
        if spec not in self._rope_tables:
            self._rope_tables[spec] = rope_table(spec, self._context_length).to(self._device)
        return self._rope_tables[spec]

    def targets_for(self, stored: Container[str]) -> dict[str, Tensor]:
        """The targets, but with each whole that a checkpoint of these names holds in place of its pieces."""
        wholes = {name: tensor for name, (tensor, _) in self._wholes.items() if name in stored}
        covered = {piece for name in wholes for piece in self._wholes[name][1]}
        return {name: tensor for name, tensor in self.targets.items() if name not in covered} | wholes

    def _fused(self, sizes: dict[str, int], whole: str | None, leading: tuple[int, ...], *trailing: int) -> Tensor:
        rows = torch.empty(sum(sizes.values()), *trailing, dtype=self._dtype, device=self._device)
        self.targets.update(zip(sizes, rows.split(list(sizes.values()))))
        shaped = rows.unflatten(0, leading)
        if whole:
            self._wholes[whole] = shaped, list(sizes)
        return shaped
