"""compressed-tensors: its FP8 and NVFP4 schemes, and 4-bit integers with unquantized activations."""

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
from banyan.weights.quant.encoded import EVERY_LINEAR, Encoded, FetchRegion, Parts, Scheme, Target
from banyan.weights.quant.four_bit import MIDDLE, Int4Format, StoredInt4, nibbles, take_groups
from banyan.weights.quant.nvfp4 import Nvfp4Format, StoredNvfp4
from banyan_kernel.weights import NVFP4_BLOCK

FP8 = "float8"
FP4 = "float4"
INT4 = "int4"
UNQUANTIZED = "unquantized"
# The activations that go with each kind of weights, the narrowest kind first. FP4 activations stay unquantized here.
ACTIVATIONS = {FP4: (FP4, UNQUANTIZED), INT4: (UNQUANTIZED,), FP8: (FP8, UNQUANTIZED)}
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
        zeros = self.zeros
        if zeros is None:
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
        """The rows and inputs that share a scale, unless they are a whole row or the whole tensor."""
        if self.block_structure:
            return self.block_structure
        return (1, self.group_size) if self.group_size and self.group_size > 0 else None

    def group(self, inputs: int) -> int:
        """How many inputs of a row share a scale."""
        return self.block[1] if self.block else inputs


class ConfigGroup(msgspec.Struct):
    weights: Numbers
    input_activations: Numbers | None = None
    targets: tuple[str, ...] = (EVERY_LINEAR,)

    def __post_init__(self) -> None:
        weights = self.weights.kind
        activations = self.input_activations.kind if self.input_activations else UNQUANTIZED
        if activations not in ACTIVATIONS.get(weights, ()):
            raise ValueError(f"{weights} weights with {activations} activations do not load. FP8, NVFP4 and W4A16 do")
        if weights == FP4 and self.weights.group_size != NVFP4_BLOCK:
            raise ValueError(f"float4 weights load only as NVFP4, whose group_size is {NVFP4_BLOCK}")
        if any(target[:1].isupper() for target in self.targets):  # a class, whose modules we cannot tell apart
            self.targets = (EVERY_LINEAR,)

    def weight_format(self, inputs: int) -> WeightFormat | None:
        if self.weights.kind == FP4:
            return Nvfp4Format.of(inputs)
        if self.weights.kind == INT4:
            return Int4Format.of(self.weights.group(inputs), inputs)
        activations = self.input_activations
        static = activations is not None and not activations.dynamic
        return Fp8Format.of(self.weights.block, inputs, static, rounds_inputs=activations is not None)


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
        if ".weight_global_scale" in parts:
            parts.discard(".input_global_scale")
            return StoredNvfp4.take(parts, ".weight_packed", ".weight_global_scale", divides=True)
        if ".weight_packed" in parts:
            return self._int4(parts)
        groups = self._groups(FP8)
        shapes = [group.weights.block for group in groups if group.weights.block]
        # Where groups disagree, inputs without a scale of their own stay unrounded, which is never less exact.
        rounds = ".input_scale" in parts or all(group.input_activations for group in groups)
        return StoredFp8.take(parts, shapes, rounds)

    def targets(self) -> list[Target]:
        groups = [group for kind in ACTIVATIONS for group in self._groups(kind)]
        # A group that names a module comes before one that takes every linear layer.
        by_precedence = sorted(groups, key=lambda group: EVERY_LINEAR in group.targets)
        listed = [Target(group.targets, group.weight_format) for group in by_precedence]
        # A regex may miss experts, since our names for them are not every checkpoint's. Those that are not ignored
        # take the narrowest format, so that a model that fits is not refused.
        return listed + [Target(["experts"], group.weight_format) for group in groups[:1]]

    def check(self, device: torch.device) -> None:
        if self._groups(FP8) and not self._groups(FP4):  # beside NVFP4, a card without FP8 expands those layers
            require_fp8(device)

    def _groups(self, kind: str) -> list[ConfigGroup]:
        return [group for group in (self.config_groups or {}).values() if group.weights.kind == kind]

    def _int4(self, parts: Parts) -> CompressedInt4:
        outputs, inputs = parts.take(".weight_shape", ["I32", "I64"], 2).load().tolist()
        words = parts.take(".weight_packed", ["I32"], outputs, cdiv(inputs, 8))
        scales = parts.take(".weight_scale", FLOATS, outputs, None)
        count = scales.shape[1]
        groups = self._groups(INT4)
        sizes = [group.weights.group(inputs) for group in groups]
        size = next((size for size in sizes if cdiv(inputs, size) == count), None)
        if size is None:
            raise StartupError(f"{parts.stem}.weight_scale has {count} groups, which fits no group_size of the config.")
        zeros = None
        order = None
        if not any(group.weights.symmetric for group in groups) or ".weight_zero_point" in parts:
            zeros = parts.take(".weight_zero_point", ["I32"], cdiv(outputs, 8), count)
        if ".weight_g_idx" in parts:
            order = take_groups(parts, ".weight_g_idx", inputs, count)
        return CompressedInt4(outputs, inputs, size, order, words, scales, zeros)


SCHEME = CompressedScheme
