"""AWQ: words run along the outputs, with their nibbles interleaved."""

from dataclasses import dataclass

from torch import Tensor

from banyan.protocol.sizes import cdiv
from banyan.weights.files import FLOATS, Stored
from banyan.weights.quant.encoded import FetchRegion, Parts, Scheme
from banyan.weights.quant.four_bit import Int4Format, StoredInt4, nibbles

NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs


@dataclass(frozen=True)
class Awq(StoredInt4):
    qweight: Stored  # [inputs, outputs / 8]
    qzeros: Stored  # [groups, outputs / 8]
    scales: Stored  # [groups, outputs]

    def unpack(self, fetch: FetchRegion, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        every = slice(0, self.scales.shape[0])
        codes = nibbles(lambda words: fetch(self.qweight, columns, words), rows, NIBBLES)
        zeros = nibbles(lambda words: fetch(self.qzeros, every, words), rows, NIBBLES)
        return codes.mT, fetch(self.scales, every, rows).mT, zeros.mT


class AwqScheme(Scheme):
    markers = (".qweight",)

    bits: int = 4
    w_bit: int = 4
    group_size: int = 128  # -1 is a whole row
    q_group_size: int | None = None
    version: str = "gemm"

    def __post_init__(self) -> None:
        if (self.bits, self.w_bit, self.version.lower()) != (4, 4, "gemm"):
            raise ValueError("only 4 bits in the gemm layout load")
        self.group_size = max(self.q_group_size or self.group_size, 0)

    def encoded(self, parts: Parts) -> Awq:
        qweight = parts.take(".qweight", ["I32"], None, None)
        inputs = qweight.shape[0]
        outputs = 8 * qweight.shape[1]
        group = self.group_size or inputs
        count = cdiv(inputs, group)
        qzeros = parts.take(".qzeros", ["I32"], count, outputs // 8)
        scales = parts.take(".scales", FLOATS, count, outputs)
        return Awq(outputs, inputs, group, groups=None, qweight=qweight, qzeros=qzeros, scales=scales)

    def weight_format(self, inputs: int) -> Int4Format | None:
        return Int4Format.of(self.group_size, inputs)


SCHEME = AwqScheme
