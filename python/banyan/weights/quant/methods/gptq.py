"""GPTQ: words run down the inputs for codes, and along the outputs for zeros."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from banyan.protocol.sizes import cdiv
from banyan.weights.files import FLOATS, Stored
from banyan.weights.quant.encoded import FetchRegion, Parts, Scheme
from banyan.weights.quant.four_bit import Int4Format, StoredInt4, nibbles, take_groups


@dataclass(frozen=True)
class Gptq(StoredInt4):
    qweight: Stored  # [inputs / 8, outputs]
    qzeros: Stored  # [groups, outputs / 8]
    scales: Stored  # [groups, outputs]
    zero_offset: int

    def unpack(self, fetch: FetchRegion, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        every = slice(0, self.scales.shape[0])
        codes = nibbles(lambda words: fetch(self.qweight, words, rows).mT, columns)
        zeros = nibbles(lambda words: fetch(self.qzeros, every, words), rows)
        return codes, fetch(self.scales, every, rows).mT, zeros.mT + self.zero_offset


class GptqScheme(Scheme):
    markers = (".qweight",)

    bits: int = 4
    group_size: int = 128  # -1 is a whole row
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # a later name for the same
    is_marlin_format: bool = False

    def __post_init__(self) -> None:
        if self.bits != 4 or self.is_marlin_format:
            raise ValueError("only 4 bits in GPTQ's own layout load")

    def encoded(self, parts: Parts) -> Gptq:
        qweight = parts.take(".qweight", ["I32"], None, None)
        inputs = 8 * qweight.shape[0]
        outputs = qweight.shape[1]
        group = self.group_size if self.group_size > 0 else inputs
        count = cdiv(inputs, group)
        scales = parts.take(".scales", FLOATS, count, outputs)
        qzeros = parts.take(".qzeros", ["I32"], count, cdiv(outputs, 8))
        groups = take_groups(parts, ".g_idx", inputs, count) if self.desc_act and count > 1 else None
        parts.discard(".g_idx")
        if ".bias" in parts and not parts.tensors[f"{parts.stem}.bias"].load().any():
            parts.spare(".bias")  # older writers save zeros for a module that has none
        zero_offset = int((self.checkpoint_format or self.format) != "gptq_v2")
        return Gptq(outputs, inputs, group, groups, qweight, qzeros, scales, zero_offset)

    def weight_format(self, inputs: int) -> Int4Format | None:
        return Int4Format.of(max(self.group_size, 0), inputs, ordered=self.desc_act)


SCHEME = GptqScheme
