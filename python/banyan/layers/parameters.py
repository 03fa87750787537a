"""Allocates a model's tensors once, and records where each checkpoint tensor belongs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from banyan.distributed.groups import ALONE, ParallelContext
from banyan.layers.layout import Dimension, MatmulLayout, Shard
from banyan.layers.linear import ExpertMatmul, Linear
from banyan.layers.rope import RopeSpec, rope_table
from banyan_kernel.experts import Experts, Router
from banyan_kernel.weights import Coded, Foreign, Weight

Pieces = Mapping[str, int | Shard]
"""The modules that one matmul fuses, in order, each with its number of outputs."""


class Matrix(Protocol):
    """Quantized weights on their way from a checkpoint to a matmul."""

    def dense(self, dtype: torch.dtype) -> Tensor: ...


class WeightFormat(Protocol):
    """A way to keep a matmul's weights quantized in memory. Equal formats keep them alike."""

    piecewise: ClassVar[bool]  # whether some of a matrix's pieces can be stored without the others
    stacks: ClassVar[bool]  # whether experts can be held so

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Weight: ...

    def store(self, weight: Any, pieces: dict[int, Any], afresh: bool) -> None:
        """Writes pieces into one matrix in place, each from its first row on. Those that are tensors are rounded.

        `afresh` says that nothing of the matmul's former weights will remain.
        """

    def dense(self, weight: Any, dtype: torch.dtype) -> Tensor: ...


@dataclass(frozen=True)
class Quantized:
    weight_format: WeightFormat
    weight: Weight
    matrices: list[dict[str, int]]  # one for each expert: its pieces' names, and their first rows

    def matrix(self, index: int | slice) -> Weight:
        return self.weight if isinstance(self.weight, Foreign) or len(self.weight.shape) == 2 else self.weight[index]


def memory_of(weight: Any) -> Iterator[Tensor]:
    """The plain tensors in a weight of any kind, be it a subclass of Tensor."""
    if isinstance(weight, Tensor) and not is_traceable_wrapper_subclass(weight):
        yield weight
    elif isinstance(weight, Tensor) or is_dataclass(weight):
        for field in vars(weight).values():
            yield from memory_of(field)


class FusedTensor(NamedTuple):
    """A checkpoint tensor that holds several pieces."""

    shape: tuple[int, ...]
    pieces: dict[str, tuple[int | None, int]]  # each one's expert, if there are any, and its first row


class Parameters:
    """Any size may be a Shard. The tensor then has its size, and is filled from that part of the stored one."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, context_length: int, parallel: ParallelContext = ALONE
    ) -> None:
        self.parallel = parallel  # blocks choose their shards by it
        self.input_block = 1  # ranks cut a matmul's inputs at multiples of this, which keeps it quantized
        self.dtype = dtype
        self.device = device
        self.context_length = context_length
        self.shards: dict[str, list[list[Shard]]] = {}  # by checkpoint name, for each dimension
        self.targets: dict[str, Tensor] = {}  # the unquantized of those; unset until the loader fills them
        self.quantized: list[Quantized] = []  # the others
        self.dense_stacks: list[tuple[Tensor, list[dict[str, int]]]] = []  # unquantized experts, with their matrices
        self.wholes: dict[str, FusedTensor] = {}
        self.linears: list[Linear] = []
        self.stacks: list[ExpertMatmul] = []
        self.mixtures: list[tuple[Router, Experts]] = []
        self._elsewhere: set[str] = set()
        self.rope_tables: dict[RopeSpec, Tensor] = {}

    def tensor(self, name: str, *shape: Dimension, dtype: torch.dtype | None = None) -> Tensor:
        shards = [[Shard.of(size) for size in _wholes_of(dimension)] for dimension in shape]
        self.shards[name] = shards
        sizes = [sum(shard.size for shard in dimension) for dimension in shards]
        self.targets[name] = torch.empty(sizes, dtype=dtype or self.dtype, device=self.device)
        return self.targets[name]

    def weight(self, module: str, *shape: Dimension) -> Tensor:
        return self.tensor(f"{module}.weight", *shape)

    def linear(self, pieces: Pieces, inputs: int | Shard, bias: bool = False, whole: str | None = None) -> Linear:
        """`whole` names the module in checkpoints that hold the pieces fused."""
        layout = MatmulLayout(
            {module: Shard.of(outputs) for module, outputs in pieces.items()}, Shard.of(inputs), whole
        )

        def record(suffix: str, *trailing: Shard) -> list[dict[str, int]]:
            named = {f"{module}.{suffix}": shard for module, shard in layout.pieces.items()}
            return self._record({None: named}, whole and f"{whole}.{suffix}", (), *trailing)

        outputs = sum(shard.size for shard in layout.pieces.values())
        matrices = record("weight", layout.inputs)
        weight = self._allocate_matmul(matrices, (outputs,), layout.inputs, whole and f"{whole}.weight")
        linear = Linear(weight, self._dense(record("bias"), (outputs,)) if bias else None, layout)
        self.linears.append(linear)
        return linear

    def stacked(
        self, module: str, whole: str, count: int | Shard, pieces: Pieces, inputs: int | Shard
    ) -> Tensor | Coded:
        """[count, outputs, inputs], from numbered modules under `module`, or from its one tensor `whole`."""
        experts = Shard.of(count)
        inputs = Shard.of(inputs)
        whole = f"{module}.{whole}"
        self.elsewhere(*(f"{module}.{i}" for i in range(experts.whole) if not experts.start <= i < experts.stop))
        shards = {piece: Shard.of(outputs) for piece, outputs in pieces.items()}
        named: dict[int | None, dict[str, Shard]] = {
            i: {f"{module}.{i}.{piece}.weight": shard for piece, shard in shards.items()}
            for i in range(experts.start, experts.stop)
        }
        leading = experts.size, sum(shard.size for shard in shards.values())
        weight = self._allocate_matmul(self._record(named, whole, (experts.whole,), inputs), leading, inputs, whole)
        assert not isinstance(weight, Foreign)
        return weight

    def kv_scales(self, module: str) -> Tensor | None:
        """[2] float32, if the checkpoint has them: an FP8 cache holds keys and values divided by these."""
        name = f"{module}.kv_scales"
        if name in self.targets:  # blocks that share KV share its scales
            return self.targets[name]
        return self.tensor(name, 2, dtype=torch.float32) if self.is_stored(name) else None

    def rope_table(self, spec: RopeSpec) -> Tensor:
        if spec not in self.rope_tables:
            self.rope_tables[spec] = rope_table(spec, self.context_length).to(self.device)
        return self.rope_tables[spec]

    def elsewhere(self, *names: str) -> None:
        """Says that these tensors, or all that lie under these modules, belong to other ranks."""
        self._elsewhere.update(names)

    def is_elsewhere(self, name: str) -> bool:
        while name and name not in self._elsewhere:
            name, _, _ = name.rpartition(".")
        return bool(name)

    def tensors(self) -> Iterator[Tensor]:
        """All the memory of the weights."""
        yield from self.targets.values()
        for matmul in self.quantized:
            yield from memory_of(matmul.weight)

    def is_stored(self, name: str) -> bool:
        """Whether the checkpoint has the tensor. Only a subclass knows a checkpoint."""
        return False

    def weight_format(
        self, matrices: list[dict[str, int]], whole: str | None, inputs: Shard, stack: bool
    ) -> WeightFormat | None:
        """How the matmul is held, if it is held quantized."""
        return None

    def _record(
        self,
        matrices: dict[int | None, dict[str, Shard]],
        whole: str | None,
        count: tuple[int, ...],
        *trailing: Shard,
    ) -> list[dict[str, int]]:
        """Notes the pieces' shards and their positions in the whole. Returns their first rows here."""
        first_rows: list[dict[str, int]] = []
        positions = {}
        stored_row = 0
        for expert, pieces in matrices.items():
            first_rows.append({})
            held_row = 0
            stored_row = 0
            for name, shard in pieces.items():
                self.shards[name] = [[each] for each in (shard, *trailing)]
                first_rows[-1][name] = held_row
                positions[name] = expert, stored_row
                held_row += shard.size
                stored_row += shard.whole
        if whole:
            self.wholes[whole] = FusedTensor((*count, stored_row, *(shard.whole for shard in trailing)), positions)
        return first_rows

    def _allocate_matmul(
        self, matrices: list[dict[str, int]], leading: tuple[int, ...], inputs: Shard, whole: str | None
    ) -> Weight:
        shape = *leading, inputs.size
        weight_format = self.weight_format(matrices, whole, inputs, stack=len(leading) == 2)
        if weight_format is None:
            return self._dense(matrices, shape)
        weight = weight_format.allocate(shape, self.dtype, self.device)
        self.quantized.append(Quantized(weight_format, weight, matrices))
        return weight

    def _dense(self, matrices: list[dict[str, int]], shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=self.dtype, device=self.device)
        if tensor.ndim == 3:
            self.dense_stacks.append((tensor, matrices))
        for matrix, firsts in zip(tensor if tensor.ndim == 3 else [tensor], matrices):
            self.targets.update(zip(firsts, matrix.tensor_split(list(firsts.values())[1:])))
        return tensor


def _wholes_of(dimension: Dimension) -> list[int | Shard]:
    return dimension if isinstance(dimension, list) else [dimension]
