"""4-bit integer weights. The formats differ only in how they pack codes, zeros and scales."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan.weights.quant.encoded import Encoded, FetchRegion, Parts
from banyan_kernel.nibbles import split_bytes
from banyan_kernel.weights import Int4

# The sizes of a group in memory. A stored group may become several.
SMALLEST_GROUP = 32
LARGEST_GROUP = 128
MIDDLE = 8  # the zero of a symmetric format


@dataclass(frozen=True)
class Codes:
    """A weight is (code - zero) * scale."""

    codes: Tensor  # [outputs, inputs] uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups] uint8
    groups: Tensor  # [inputs] int64: the group of each

    @classmethod
    def nearest(cls, weight: Tensor, group: int, dtype: torch.dtype) -> Self:
        """Rounds each group to 16 steps between its extremes, with scales that `dtype` holds exactly."""
        grouped = weight.unflatten(1, (-1, group)).float()
        low = grouped.amin(2).clamp_(max=0)
        high = grouped.amax(2).clamp_(min=0)
        scales = ((high - low) / 15).clamp_(min=1e-7).to(dtype)
        zeros = (-low / scales).round_().clamp_(1, 15)  # GPTQ cannot store a zero of 0
        steps = (grouped / scales[..., None]).round_()
        codes = steps.add_(zeros[..., None]).clamp_(0, 15).byte().flatten(1)
        groups = torch.arange(weight.shape[1], device=weight.device) // group
        return cls(codes, scales, zeros.byte(), groups)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return ((self.codes.float() - self.zeros[:, self.groups]) * self.scales[:, self.groups]).to(dtype)


@dataclass(frozen=True)
class Int4Format:
    group: int
    ordered: bool = False  # inputs are sorted by their group
    piecewise: ClassVar[bool] = False
    stacks: ClassVar[bool] = True

    @classmethod
    def of(cls, *runs: int, ordered: bool = False) -> Self | None:
        """For groups of these sizes."""
        group = math.gcd(LARGEST_GROUP, *runs)
        return cls(group, ordered) if group >= SMALLEST_GROUP else None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Int4:
        *experts, outputs, inputs = shape
        words = torch.empty(*experts, outputs, inputs // 8, dtype=torch.int32, device=device)
        groups = torch.empty(*experts, outputs, inputs // self.group, 2, dtype=dtype, device=device)
        order = torch.empty(*experts, inputs, dtype=torch.int32, device=device) if self.ordered else None
        return Int4(words, groups, order)

    def store(self, weight: Int4, pieces: dict[int, Tensor | Codes], afresh: bool) -> None:
        dtype = weight.groups.dtype
        parts = [Codes.nearest(x, self.group, dtype) if isinstance(x, Tensor) else x for x in pieces.values()]
        order = parts[0].groups.argsort(stable=True) if self.ordered else None
        columns = slice(None) if order is None else order

        codes = []
        scales = []
        zeros = []
        for part in parts:
            stored_groups = part.groups[columns][:: self.group]  # the one that each group in memory lies in
            codes.append(part.codes[..., columns])
            scales.append(part.scales[..., stored_groups].to(dtype))
            zeros.append(part.zeros[..., stored_groups])
        held_order = None if order is None else order.int()
        packed = _tensors(Int4.pack(torch.cat(codes, -2), torch.cat(scales, -2), torch.cat(zeros, -2), held_order))
        for name, tensor in _tensors(weight).items():
            tensor.copy_(packed[name])

    def dense(self, weight: Int4, dtype: torch.dtype) -> Tensor:
        return weight.dense(dtype)


def _tensors(weight: Int4) -> dict[str, Tensor]:
    return {name: field for name, field in vars(weight).items() if isinstance(field, Tensor)}


@dataclass(frozen=True)
class StoredInt4(Encoded):
    outputs: int
    inputs: int
    group: int
    groups: Tensor | None  # [inputs] int64, with act-order
    reads_stacks: ClassVar[bool] = True

    @abstractmethod
    def unpack(self, fetch: FetchRegion, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The codes in these rows and columns, and all the scales and zeros of these rows."""

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs

    @property
    def order(self) -> Tensor | None:
        return self.groups

    def weight_format(self, inputs: Shard) -> Int4Format | None:
        if self.groups is not None:
            return Int4Format.of(*self.groups[inputs.within()].bincount().tolist(), ordered=True)
        return Int4Format.of(self.group, inputs.start, inputs.size)

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Codes:
        codes, scales, zeros = self.unpack(fetch, rows, columns)
        if self.groups is None:
            groups = torch.arange(columns.start, columns.stop, device=codes.device) // self.group
        else:
            groups = self.groups[columns].to(codes.device)
        return Codes(codes, scales, zeros, groups)


def take_groups(parts: Parts, suffix: str, inputs: int, count: int) -> Tensor:
    groups = parts.take(suffix, ["I32", "I64"], inputs).load().long()
    if not 0 <= groups.min() <= groups.max() < count:
        raise StartupError(f"{parts.stem}{suffix} must hold numbers of groups, from 0 to {count - 1}.")
    return groups


def nibbles(words: Callable[[slice], Tensor], span: slice, order: list[int] | None = None) -> Tensor:
    """Entries `span` of each row, where a 32-bit word holds eight: the lowest first, or in the nibbles `order`."""
    packed = words(slice(span.start // 8, cdiv(span.stop, 8)))
    entries = split_bytes(packed.flatten().view(torch.uint8)).view(*packed.shape, 8)
    if order:
        entries = entries[..., order]
    first = span.start % 8
    return entries.flatten(-2)[..., first : first + span.stop - span.start]
