"""A model's parameters together with its checkpoint: how each matmul is held, and how weights get in and out."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from banyan.distributed.groups import ALONE, ParallelContext
from banyan.layers.layout import Shard
from banyan.layers.matmul_log import log_matmul_backends
from banyan.layers.parameters import Parameters, WeightFormat
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.copy import THREADS
from banyan.weights.files import Stored, find_tensors
from banyan.weights.fit import abridge, fill_at_random, fit
from banyan.weights.input_block import input_block
from banyan.weights.names import INVERSES, WeightMap, translate
from banyan.weights.quant.choice import choose_quantization
from banyan.weights.quant.eight_bit import Fp8Format, has_fp8
from banyan.weights.quant.encoded import Encoded, Source, common_format
from banyan.weights.quant.kv_scales import gather_kv_scales
from banyan.weights.quant.nvfp4 import Nvfp4Format
from banyan.weights.quant.stand_ins import StandIns
from banyan.weights.stacks import upright_stacks
from banyan.weights.write import Fit

logger = logging.getLogger(__name__)

HEAD = "lm_head.weight"
ROUTER = re.compile(r"\.(gate|shared_expert_gate)\.weight$")  # which is never held quantized


class Weights(Parameters):
    """Build the model on it, and then `load`. Whatever does not fit raises StartupError, before anything is written."""

    def __init__(
        self, config: ModelConfig, keys: dict[str, Any], rules: WeightMap,
        dtype: torch.dtype, device: torch.device, context_length: int, parallel: ParallelContext = ALONE,
    ) -> None:  # fmt: skip
        super().__init__(dtype, device, context_length, parallel)
        self.rules = rules
        self._load_format = config.load_format
        self._scheme, self._requested = choose_quantization(config, keys, device)
        self.input_block = input_block(self._scheme)
        self._hidden_size = (keys.get("text_config") or keys).get("hidden_size")
        is_random = config.load_format == "dummy"
        self._stand_ins = StandIns(self._scheme, keys, rules) if is_random and self._scheme else None
        self._tied: dict[str, str] = {}
        self._expanded: list[str] = []
        self.sources = {} if is_random else self._interpret(find_tensors(config))

    def tie(self, head: str, embedding: str) -> bool:
        """Takes the head for the embedding from now on. False if the checkpoint really holds two matrices."""
        if not _merge(self.sources, head, embedding):
            logger.warning("config.json ties %s to %s, but they differ. Both are loaded.", head, embedding)
            return False
        self._tied[head] = embedding
        return True

    def load(self) -> None:
        if self.device.type == "meta":  # an outline has shapes, and no values
            return
        if self._load_format == "dummy":
            self._fill_at_random()
        else:
            fit(self, self.sources).write(self._workers)
        self.sources = {}  # they may keep files mapped
        log_matmul_backends(self)
        if self._expanded:
            logger.warning("No kernel takes these as they are quantized, so they are held in %s: %s.",
                           self.dtype, abridge(self._expanded))  # fmt: skip

    def check_update(self, tensors: Mapping[str, Stored | Tensor], complete: bool = False) -> Fit:
        """For whole tensors under a checkpoint's names. The result's `write` replaces the weights in place."""
        sources = self._interpret({name: Stored.of(tensor) for name, tensor in tensors.items()})
        for head, embedding in self._tied.items():
            if not _merge(sources, head, embedding):
                raise StartupError(f"The model ties {head} to {embedding}, and the new ones differ.")
        return fit(self, sources, complete, update=True)

    def read(self, name: str) -> Tensor:
        """This rank's part of a weight, by its checkpoint's name and in that layout, without quantization."""
        renamed = translate({name: Stored.of(torch.empty(0))}, self.rules)
        ours, stored = next(iter(renamed.items()), ("", None))
        ours = self._tied.get(ours, ours)
        if stored is None or not (ours in self.shards or ours in self.wholes):
            raise StartupError(f"The model has no weight named {name!r}.")
        if whole := self.wholes.get(ours):
            tensor = torch.cat([self._read(piece) for piece in whole.pieces])
            if len(whole.shape) == 3:
                tensor = tensor.unflatten(0, (len({expert for expert, _ in whole.pieces.values()}), -1))
        else:
            tensor = self._read(ours)
        for relayout in reversed(stored.relayouts):
            if relayout not in INVERSES:
                raise StartupError(f"{name!r} was rearranged as it loaded, and cannot be read back.")
            tensor = INVERSES[relayout](tensor)
        return tensor

    def is_stored(self, name: str) -> bool:
        return name in self.sources

    def weight_format(
        self, matrices: list[dict[str, int]], whole: str | None, inputs: Shard, stack: bool
    ) -> WeightFormat | None:
        names = list(matrices[0])
        if any(map(ROUTER.search, names)):
            return None
        is_quantized, weight_format = self._given_format(matrices, whole, inputs)
        if names == [HEAD]:  # it stays quantized only in NVFP4, whose published checkpoints count on that
            return weight_format if isinstance(weight_format, Nvfp4Format) else None
        if not is_quantized:
            return None
        lacks_fp8 = isinstance(weight_format, Fp8Format) and not has_fp8(self.device)
        if weight_format is None or lacks_fp8 or (stack and not weight_format.stacks):
            self._expanded += [whole] if stack and whole else names
            return None
        if isinstance(weight_format, Fp8Format):
            return weight_format.for_rows([self.shards[name][0][0] for name in names])
        return weight_format

    def _given_format(
        self, matrices: list[dict[str, int]], whole: str | None, inputs: Shard
    ) -> tuple[bool, WeightFormat | None]:
        """Whether any piece of the matmul is quantized or is to be, and the format on which all its pieces agree."""
        if self._requested:
            return True, self._requested.weight_format(inputs.size)
        if self._stand_ins:
            listed = [self._stand_ins.find(name, whole) for name in matrices[0]]
            formats = {format_for(inputs.size) if format_for else None for format_for in listed}
            agreed = formats.pop() if len(formats) == 1 else None
            return any(listed), agreed
        fused = self.sources.get(whole or "")
        sources = []
        for piece_names in matrices:
            found = [fused or self.sources.get(name) for name in piece_names]
            sources.append([source for source in found if source])
        if any(isinstance(source, Encoded) for pieces in sources for source in pieces):
            return True, common_format(sources, inputs)
        return False, None

    @property
    def _workers(self) -> int:
        return 1 if self._load_format == "layered" else THREADS

    def _interpret(self, tensors: dict[str, Stored]) -> dict[str, Source]:
        """Under our names, with each quantized module's tensors as one source."""
        tensors = gather_kv_scales(upright_stacks(translate(tensors, self.rules), self._hidden_size))
        return self._scheme.gather(tensors) if self._scheme else dict(tensors)

    def _read(self, name: str) -> Tensor:
        if name in self.targets:
            return self.targets[name]
        matmul, index = next((p, i) for p in self.quantized for i, firsts in enumerate(p.matrices) if name in firsts)
        matrix = matmul.weight_format.dense(matmul.matrix(index), self.dtype)
        return matrix.narrow(0, matmul.matrices[index][name], self.shards[name][0][0].size)

    def _fill_at_random(self) -> None:
        fill_at_random(self.targets)
        generator = torch.Generator(self.device).manual_seed(0)
        for matmul in self.quantized:
            dense = torch.empty(matmul.weight.shape[-2:], dtype=self.dtype, device=self.device)
            for index in range(len(matmul.matrices)):
                matmul.weight_format.store(matmul.matrix(index), {0: dense.normal_(0, 0.02, generator=generator)}, True)


def _merge(sources: dict[str, Source], head: str, embedding: str) -> bool:
    """Leaves one matrix, under the embedding's name, unless there are two that differ."""
    first = sources.get(head)
    second = sources.get(embedding)
    if first and second and not (isinstance(first, Stored) and isinstance(second, Stored) and first.equals(second)):
        return False
    if first:
        sources[embedding] = sources.pop(head)
    return True
