"""GGUF's block types. Q4_0 is 4-bit integers in groups of 32, and the gguf library expands the others."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.process.extras import import_extra
from banyan.settings.config import StartupError
from banyan.weights.files import TYPES, Stored
from banyan.weights.quant.encoded import Encoded, FetchRegion, Scheme, Source
from banyan.weights.quant.four_bit import MIDDLE, Codes, Int4Format

Q4_GROUP = 32


@dataclass(frozen=True)
class Blocks(Encoded):
    octets: Stored  # [outputs, bytes]
    type_name: str
    inputs: int

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        return self.octets.shape[0], self.inputs

    def weight_format(self, inputs: Shard) -> Int4Format | None:
        return Int4Format.of(Q4_GROUP, inputs.start, inputs.size) if self.type_name == "Q4_0" else None

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor | Codes:
        octets = fetch(self.octets, rows)
        if self.type_name != "Q4_0":
            return _expand(octets, self.type_name)[:, columns]
        # A block is a float16 scale and 16 bytes, with the first 16 codes in their low nibbles.
        halves, pairs = octets.unflatten(1, (-1, 2 + Q4_GROUP // 2)).tensor_split([2], 2)
        scales = halves.flatten().view(torch.float16).view(len(octets), -1)
        codes = torch.cat([pairs & 15, pairs >> 4], 2).flatten(1)[:, columns]
        groups = torch.arange(columns.start, columns.stop, device=codes.device) // Q4_GROUP
        return Codes(codes, scales, codes.new_full(scales.shape, MIDDLE), groups)


def _expand(octets: Tensor, type_name: str) -> Tensor:
    gguf = import_extra("gguf", "gguf")
    try:
        return torch.from_numpy(gguf.dequantize(octets.cpu().numpy(), gguf.GGMLQuantizationType[type_name]))
    except NotImplementedError as error:
        raise StartupError(f"The GGUF file has tensors of the type {type_name}, which cannot be expanded.") from error


class GgufScheme(Scheme):
    def gather(self, tensors: dict[str, Stored]) -> dict[str, Source]:
        sources = dict[str, Source](tensors)
        for name, stored in tensors.items():
            if stored.type_name not in TYPES and len(stored.shape) == 2 and not isinstance(stored.origin, Tensor):
                outputs, inputs = stored.shape
                octets = replace(stored, type_name="U8", shape=(outputs, stored.size // outputs))
                sources[name] = Blocks(octets, stored.type_name, inputs)
        return sources

    def weight_format(self, inputs: int) -> None:
        return None


SCHEME = GgufScheme
