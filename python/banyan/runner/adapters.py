"""Keeps the loaded adapters on the host, pages them into the scheduler's places, and tells tokens which is theirs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from banyan.checkpoint import read_model_config
from banyan.config import Config, StartupError
from banyan.layers.adapters import AdapterBanks
from banyan.models.adapter_files import read_factors, read_settings
from banyan.models.decoder import Decoder
from banyan.models.families import find_family
from banyan.models.interface import Model
from banyan.plan import Admission
from banyan.runner.batch import Rows
from banyan.runner.transfer import upload
from banyan_kernel.adapters import BAND, Choice

logger = logging.getLogger(__name__)


class Adapters:
    """Copies are in the steps' own stream, so a place may be refilled while a step in flight still reads it."""

    def __init__(self, config: Config, model: Model, slots: int) -> None:
        assert isinstance(model, Decoder)
        self._is_elsewhere = model.parameters.is_elsewhere
        lora, self._config, paths = config.lora, config.model, config.lora.adapters()
        self._rules = find_family(read_model_config(config.model)).weight_map
        ranks = [BAND]
        for name, path in paths.items():
            with _naming(name):
                ranks.append(read_settings(path, config.model).largest_rank)
        targets, rank = set(lora.lora_target_modules or ()) - {"all"}, lora.max_lora_rank or max(ranks)
        self.banks = AdapterBanks(model.parameters.linears, targets, lora.max_device_loras, rank, model.embedding)
        self.images = {name: self.read(name, path) for name, path in paths.items()}  # by key
        self._resident = [""] * lora.max_device_loras
        self._host = np.zeros((slots + 1, len(Choice)), np.int32)  # the last slot is for padding
        self._choices = torch.zeros(self._host.shape, dtype=torch.int32, device=model.embedding.device)
        size = self.banks.memory.nbytes / (1 << 20)
        logger.info("There are places for %d adapters of rank %d, in %.0f MiB.", lora.max_device_loras, rank, size)

    def read(self, name: str, path: str) -> Tensor:
        """An image for `images`. Any thread may call it."""
        with _naming(name):
            adapter = read_factors(path, self._config, self._rules)
            return self.banks.image({at: own for at, own in adapter.items() if not self._is_elsewhere(f"{at}.weight")})

    def admit(self, admissions: Sequence[Admission]) -> None:
        before = self._host.copy()
        for admission in admissions:
            key, place = admission.adapter, admission.place
            self._host[admission.slot] = place, len(self.images[key]) if key else 0
            if key and self._resident[place] != key:
                self._resident[place], image = key, self.images[key]
                self.banks.memory[place, : len(image)].copy_(image, non_blocking=True)
        if not np.array_equal(before, self._host):
            self._choices.copy_(upload(self._host.copy(), self._choices.device))

    def are_used(self, rows: Rows) -> bool:
        return bool(self._host[rows.slots, Choice.BANDS].any())

    @contextmanager
    def attached(self, token_slots: Tensor, wanted: Tensor | None) -> Iterator[None]:
        """For a forward pass, whose last products may be of the `wanted` tokens alone. Those are fewer."""
        choices = self._choices.index_select(0, token_slots)
        narrowed = {} if wanted is None else {len(wanted): choices.index_select(0, wanted)}
        with self.banks.attached({len(choices): choices} | narrowed):
            yield


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, OSError) as error:
        raise StartupError(f"The adapter {name!r} cannot be loaded. {error}") from error
