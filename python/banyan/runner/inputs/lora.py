"""Keeps the loaded adapters on the host, copies them into their LoRA slots, and tells each token which is its own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.lora import EXPERTS, Adaptable, AdapterBanks, target_of
from banyan.models.adapter_files import Adapter, read_adapter
from banyan.models.interface import Model
from banyan.runner.host_copies import upload
from banyan.runner.inputs.interface import StepInput
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan.settings.config import Config, StartupError
from banyan_kernel.adapters import BAND, LoraChoice
from banyan_kernel.attention.worklist import Ints

logger = logging.getLogger(__name__)

GRAPH_BYTES = 1 << 30  # left free on a GPU for the second set of graphs, whose steps run adapters


class LoraInput(StepInput):
    """Copies are in the steps' own stream, so a LoRA slot may be refilled while a step in flight still reads it."""

    def __init__(self, config: Config, model: Model, slots: SlotTable, logits: int) -> None:
        assert model.checkpoint is not None and model.readout is not None
        lora = config.lora
        self._config = config.model
        self._weights = model.checkpoint
        first = {}
        for name, path in lora.adapters().items():
            with _naming(name):
                first[name] = read_adapter(path, config.model, self._weights.rules)
        factors = [pair for adapter in first.values() for pair in adapter.factors.items()]
        rank = lora.max_lora_rank or max([BAND, *(own.rank for _, own in factors)])
        named, used = set(lora.lora_target_modules or ()), {target_of(name) for name, _ in factors}
        self.banks = AdapterBanks(
            _adapted_matmuls(model, named, used), named, lora.max_device_loras, rank, model.embedding
        )
        self._terms = model.spec.top_k * model.spec.hidden_size if EXPERTS in named | used else 0  # of a token
        self.images: dict[str, Tensor] = {}  # by key
        for name, adapter in first.items():
            with _naming(name):
                self.images[name] = self._image(adapter)
        self._resident = [""] * lora.max_device_loras
        self._choices = slots.add_column(len(LoraChoice))
        self._logit_choices = self._choices.device.new_zeros(logits, len(LoraChoice))
        self._adapts_logits = self.banks.keep_attached(model.readout, self._logit_choices)
        size = self.banks.memory.nbytes / (1 << 20)
        logger.info("There are slots for %d adapters of rank %d, in %.0f MiB.", lora.max_device_loras, rank, size)

    def working_bytes(self, tokens: int) -> int:
        return GRAPH_BYTES + tokens * self._terms * self.banks.memory.itemsize

    def read(self, name: str, path: str) -> Tensor:
        """An image for `images`. Any thread may call it."""
        with _naming(name):
            return self._image(read_adapter(path, self._config, self._weights.rules))

    def prepare(self, step: Step) -> None:
        for admission in step.plan.admitted:
            key = admission.adapter
            bands = len(self.images[key]) if key else 0
            self._choices.write(admission.slot, [admission.lora_slot, bands])
            if key and self._resident[admission.lora_slot] != key:
                self._resident[admission.lora_slot] = key
                self.banks.fill(admission.lora_slot, self.images[key])
        step.adapted = bool(self._choices.host[step.rows.slots, LoraChoice.BANDS].any())

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        if launch.shape.adapted:
            choices = self._choices.device.index_select(0, launch.inputs.token_slots)
            # A matmul finds its rows' adapters by how many rows it has. The last layer's may have only the wanted ones.
            by_row_count = {len(choices): choices}
            if launch.wanted is not None:
                by_row_count[len(launch.wanted)] = choices.index_select(0, launch.wanted)
            launch.scope.enter_context(self.banks.attached(by_row_count))
        return batch

    def expect_logits(self, slots: Ints | list[int], counts: Ints | list[int]) -> None:
        """The model's next logits have so many rows for each of these slots."""
        if self._adapts_logits:
            choices = self._choices.host[np.repeat(slots, counts)]
            self._logit_choices[: len(choices)].copy_(upload(choices, self._logit_choices.device))

    def _image(self, adapter: Adapter) -> Tensor:
        is_elsewhere = self._weights.is_elsewhere
        image = self.banks.image({at: own for at, own in adapter.factors.items() if not is_elsewhere(f"{at}.weight")})
        for name, (own_name, copy) in adapter.copies.items():
            if not is_elsewhere(own_name) and not self._is_base(name, own_name, copy):
                raise StartupError(f"It holds {name}, which differs from the model's. Merge it into the checkpoint.")
        return image

    def _is_base(self, name: str, own_name: str, copy: Tensor) -> bool:
        """Up to the rounding of a 16-bit type."""
        if not (base := self._weights.read(name)).untyped_storage().nbytes():
            raise StartupError(f"Its {name} cannot be compared with the model's while the weights are released.")
        if shards := self._weights.shards.get(own_name):
            copy = copy[shards[0][0].within()]
        pairs = zip(copy.split(4096), base.split(4096))
        return copy.shape == base.shape and all(a.float().allclose(b.cpu().float(), 0.01, 1e-5) for a, b in pairs)


def _adapted_matmuls(model: Model, named: set[str], used: set[str]) -> Iterator[Adaptable]:
    """The costly ones are there only if the flag names them or an adapter at start uses them."""
    absent = ({EXPERTS} if named else {EXPERTS, "gate", "embed_tokens", "lm_head"}) - named - used
    return (each for each in model.adaptable if each.layout and absent.isdisjoint(map(target_of, each.layout.pieces)))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, OSError) as error:
        raise StartupError(f"The adapter {name!r} cannot be loaded. {error}") from error
