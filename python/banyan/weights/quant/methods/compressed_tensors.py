"""compressed-tensors: its FP8 schemes, and 4-bit integers with unquantized activations."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from banyan.layers.parameters import WeightFormat
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan.weights.files import FLOATS, Stored
from banyan.weights.quant.eight_bit import Fp8Format, StoredFp8, require_fp8
from banyan.weights.quant.encoded import Encoded, FetchRegion, Parts, Scheme
from banyan.weights.quant.four_bit import MIDDLE, Int4Format, StoredInt4, nibbles, take_groups

FP8 = "float8"
INT4 = "int4"
Size = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class CompressedInt4(StoredInt4):
    """Codes and zeros are signed, and stored with 8 added."""

    words: Stored  # [outputs, inputs / 8]
    scales: Stored  # [outputs, groups]
    zeros: Stored | None  # [outputs / 8, groups]

    def unpack(self, fetch: FetchRegion, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        codes = nibbles(lambda words: fetch(self.words, rows, words), columns)
        scales = fetch(self.scales, rows)
        if (zeros := self.zeros) is None:
            return codes, scales, codes.new_full(scales.shape, MIDDLE)
        return codes, scales, nibbles(lambda words: fetch(zeros, words).mT, rows).mT


class Numbers(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: bool | str = False

    @property
    def kind(self) -> str:
        return f"{self.type}{self.num_bits}"

    @property
    def block(self) -> tuple[int, int] | None:
        return self.block_structure or ((1, self.group_size) if self.group_size and self.group_size > 0 else None)


class ConfigGroup(msgspec.Struct):
    weights: Numbers
    input_activations: Numbers | None = None

    def __post_init__(self) -> None:
        kinds = self.weights.kind, self.input_activations.kind if self.input_activations else "unquantized"
        if kinds not in ((FP8, FP8), (FP8, "unquantized"), (INT4, "unquantized")):
            raise ValueError("{} weights with {} activations do not load. FP8 and W4A16 do".format(*kinds))


class CompressedScheme(Scheme):
    markers = (".weight_scale",)

    config_groups: dict[str, ConfigGroup] | None = None
    kv_cache_scheme: Numbers | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.transform_config or (self.sparsity_config or {}).get("format", "dense") != "dense":
            raise ValueError("transforms and sparse storage do not load")
        if self.kv_cache_scheme and self.kv_cache_scheme.kind != FP8:
            raise ValueError(f"the kv_cache_scheme is {self.kv_cache_scheme.kind}, and only FP8's scales load")

    def encoded(self, parts: Parts) -> Encoded:
        if ".weight_packed" in parts:
            return self._packed(parts)
        groups = self._groups(FP8)
        shapes = [group.weights.block for group in groups if group.weights.block]
        # Where groups disagree, inputs without a scale of their own stay unrounded, which is never less exact.
        rounds = ".input_scale" in parts or all(group.input_activations for group in groups)
        return StoredFp8.take(parts, shapes, rounds)

    def weight_format(self, inputs: int) -> WeightFormat | None:
        for group in self._groups(INT4):
            return Int4Format.of((group.weights.block or (1, 0))[1], inputs)
        for group in self._groups(FP8):
            static = group.input_activations is not None and not group.input_activations.dynamic
            return Fp8Format.of(group.weights.block, inputs, static, bool(group.input_activations))
        return None

    def check(self, device: torch.device) -> None:
        if self._groups(FP8):
            require_fp8(device)

    def _groups(self, kind: str) -> list[ConfigGroup]:
        return [group for group in (self.config_groups or {}).values() if group.weights.kind == kind]

    def _packed(self, parts: Parts) -> CompressedInt4:
        outputs, inputs = parts.take(".weight_shape", ["I32", "I64"], 2).load().tolist()
        words = parts.take(".weight_packed", ["I32"], outputs, cdiv(inputs, 8))
        scales = parts.take(".weight_scale", FLOATS, outputs, None)
        count = scales.shape[1]
        groups = self._groups(INT4)
        sizes = [(group.weights.block or (1, inputs))[1] for group in groups]
        if (size := next((size for size in sizes if cdiv(inputs, size) == count), None)) is None:
            raise StartupError(f"{parts.stem}.weight_scale has {count} groups, which fits no group_size of the config.")
        zeros = order = None
        if not any(group.weights.symmetric for group in groups) or ".weight_zero_point" in parts:
            zeros = parts.take(".weight_zero_point", ["I32"], cdiv(outputs, 8), count)
        if ".weight_g_idx" in parts:
            order = take_groups(parts, ".weight_g_idx", inputs, count)
        return CompressedInt4(outputs, inputs, size, order, words, scales, zeros)


SCHEME = CompressedScheme
