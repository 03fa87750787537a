"""FP8 as its own `quant_method`, and as `--quantization fp8`."""

from typing import Annotated, Literal

import msgspec
import torch

from banyan.weights.quant.eight_bit import MARKERS, Fp8Format, StoredFp8, require_fp8
from banyan.weights.quant.encoded import Parts, Scheme

Size = Annotated[int, msgspec.Meta(gt=0)]


class Fp8Scheme(Scheme):
    markers = MARKERS

    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"

    def encoded(self, parts: Parts) -> StoredFp8:
        if self.activation_scheme == "dynamic":
            parts.discard(".input_scale")
        return StoredFp8.take(parts, [self.weight_block_size] if self.weight_block_size else [])

    def weight_format(self, inputs: int) -> Fp8Format:
        return Fp8Format.of(self.weight_block_size, inputs, self.activation_scheme == "static")

    def check(self, device: torch.device) -> None:
        require_fp8(device)


SCHEME = Fp8Scheme
