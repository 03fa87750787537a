"""bitsandbytes' 4-bit floats, which its own kernels multiply by, and its 8-bit checkpoints, which are expanded."""

import json
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.process.extras import import_extra
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan.weights.files import FLOATS, Stored
from banyan.weights.quant.encoded import Encoded, FetchRegion, Parts, Scheme
from banyan_kernel.weights import Foreign

BLOCK = 64  # weights that share a scale, where a checkpoint does not say


def _library() -> Any:
    return import_extra("bitsandbytes", "bitsandbytes")


@dataclass(frozen=True)
class BnbMatrix:
    codes: Tensor  # [outputs, inputs / 2] uint8
    absmax: Tensor  # [outputs, blocks] float32
    kind: str
    block: int

    def __call__(self, x: Tensor) -> Tensor:
        return _library().matmul_4bit(x, self.codes.view(-1, 1), self._state(x.dtype))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return _library().functional.dequantize_4bit(self.codes.reshape(-1, 1), self._state(dtype))

    def _state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size([len(self.codes), 2 * self.codes.shape[1]])
        state = _library().functional.QuantState
        return state(self.absmax.flatten(), shape, blocksize=self.block, quant_type=self.kind, dtype=dtype)


@dataclass(frozen=True)
class BnbFormat:
    kind: str
    block: int
    piecewise: ClassVar[bool] = True
    stacks: ClassVar[bool] = False

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Foreign:
        outputs, inputs = shape
        codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=device)
        absmax = codes.new_empty(outputs, inputs // self.block, dtype=torch.float32)
        return Foreign(BnbMatrix(codes, absmax, self.kind, self.block), shape)

    def store(self, weight: Any, pieces: dict[int, Tensor | BnbMatrix], afresh: bool) -> None:
        for row, piece in pieces.items():
            if isinstance(piece, Tensor):
                codes, state = _library().functional.quantize_4bit(piece, blocksize=self.block, quant_type=self.kind)
                piece = BnbMatrix(codes.view(len(piece), -1), state.absmax.view(len(piece), -1), self.kind, self.block)
            rows = slice(row, row + len(piece.codes))
            weight.multiply.codes[rows] = piece.codes
            weight.multiply.absmax[rows] = piece.absmax

    def dense(self, weight: Any, dtype: torch.dtype) -> Tensor:
        return weight.multiply.dense(dtype)


@dataclass(frozen=True)
class FourBit(Encoded):
    """Blocks run through the flattened weight. Their scales may be quantized in turn."""

    codes: Stored
    state: dict[str, Stored]  # as the library's QuantState names its tensors
    shape: tuple[int, int]
    kind: str
    block: int

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        return self.shape

    def weight_format(self, inputs: Shard) -> BnbFormat | None:
        return None if any(size % self.block for size in inputs) else BnbFormat(self.kind, self.block)

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor | BnbMatrix:
        functional = _library().functional
        outputs, inputs = self.shape
        codes = fetch(self.codes).view(torch.uint8)
        state = functional.QuantState.from_dict({key: fetch(x) for key, x in self.state.items()}, codes.device)
        if self.weight_format(Shard(columns.start, columns.stop, inputs)) is None:
            return functional.dequantize_4bit(codes.view(-1, 1), state)[rows, columns]
        absmax = state.absmax
        if state.nested:
            absmax = functional.dequantize_blockwise(absmax, state.state2).float() + state.offset
        own_codes = codes.view(outputs, -1)[rows, columns.start // 2 : columns.stop // 2]
        own_absmax = absmax.view(outputs, -1)[rows, columns.start // self.block : columns.stop // self.block]
        return BnbMatrix(own_codes, own_absmax, self.kind, self.block)


@dataclass(frozen=True)
class EightBit(Encoded):
    """The library's matmul picks out large activations by their values, which no CUDA graph can do."""

    codes: Stored
    absmax: Stored  # of each row

    @property
    def loaded_shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def weight_format(self, inputs: Shard) -> None:
        return None

    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor:
        return fetch(self.codes, rows, columns) * fetch(self.absmax, rows).float()[:, None] / 127


class BnbScheme(Scheme):
    markers = ".weight.absmax", ".SCB"

    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"

    def encoded(self, parts: Parts) -> Encoded:
        if ".SCB" in parts:
            parts.discard(".weight_format")
            rows = parts.take(".weight", ["I8"], None, None)
            return EightBit(replace(rows, relayouts=()), parts.take(".SCB", FLOATS, rows.shape[0]))
        kind = "fp4" if ".weight.quant_state.bitsandbytes__fp4" in parts else "nf4"
        notes = f"quant_state.bitsandbytes__{kind}"
        nested = ["nested_absmax", "nested_quant_map"] if ".weight.nested_absmax" in parts else []
        state = {key: parts.take(f".weight.{key}", ["U8", *FLOATS]) for key in (notes, "absmax", "quant_map", *nested)}
        codes = replace(parts.take(".weight", ["U8", *FLOATS]), relayouts=())  # it is stored as a Linear's
        try:
            about = json.loads(state[notes].load().numpy().tobytes())
            outputs, inputs = about["shape"]
            block = about["blocksize"]
            count = outputs * inputs
            if codes.size != cdiv(count, 2) or state["absmax"].shape != (cdiv(count, block),):
                raise ValueError("its shape does not fit the tensors")
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise StartupError(f"{parts.stem}.weight.{notes} is damaged: {error}.") from error
        return FourBit(codes, state, (outputs, inputs), kind, block)

    def weight_format(self, inputs: int) -> BnbFormat | None:
        return None if inputs % BLOCK else BnbFormat(self.bnb_4bit_quant_type, BLOCK)

    def check(self, device: torch.device) -> None:
        _library()


SCHEME = BnbScheme
