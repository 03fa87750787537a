"""Where new weights come from. All of an update is at hand and has been checked before any of it is written."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec
import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from banyan.distributed.weight_group import WeightGroup
from banyan.models.interface import Model
from banyan.protocol.control import FromDisk, FromGroup, FromTensors, JoinGroup, ReadWeight
from banyan.protocol.messages import RequestError
from banyan.runner.inputs.vision import VisionEncoder
from banyan.settings.config import ModelConfig, StartupError
from banyan.speculative.choice import Speculation
from banyan.speculative.output_matrix import RoundedOutput
from banyan.weights.files import Stored, find_tensors
from banyan.weights.model_weights import Weights
from banyan.weights.write import Fit

logger = logging.getLogger(__name__)

MAX_VALUES_READ = 1 << 22


@dataclass(frozen=True)
class Checked:
    """The decoder's part of an update, and that of any vision tower or built-in draft layer."""

    fits: list[Fit]
    vision: VisionEncoder | None
    rounded_output: RoundedOutput | None

    def write(self) -> None:
        for fit in self.fits:
            fit.write()
        if self.vision:
            self.vision.forget()
        if self.rounded_output:
            self.rounded_output.follow(self.fits[0].found)


class Updates:
    """Whatever cannot be done raises RequestError."""

    def __init__(
        self, config: ModelConfig, model: Model, vision: VisionEncoder | None, speculation: Speculation
    ) -> None:
        self._config = config
        self._model = model
        self._vision = vision
        self._speculation = speculation
        self._groups: dict[str, WeightGroup] = {}

    @property
    def _weights(self) -> Weights:
        if self._model.checkpoint is None:
            raise RequestError("Weights can be read and replaced only in a model that runs on Banyan's own code.")
        return self._model.checkpoint

    def _check(self, tensors: Mapping[str, Stored | Tensor], complete: bool = False) -> Checked:
        fits = [self._weights.check_update(tensors, complete)]
        if self._vision:
            tower = self._vision.tower
            is_left_out = tower.family.optional and not any(re.match(tower.family.tower, name) for name in tensors)
            fits.append(tower.weights.check_update(tensors, complete and not is_left_out))
        fits += self._check_draft_layer(tensors)
        return Checked(fits, self._vision, self._speculation.rounded_output)

    def _check_draft_layer(self, tensors: Mapping[str, Stored | Tensor]) -> list[Fit]:
        """Trainers often leave the layer out. An old one changes no answer, so it never fails an update."""
        head = self._speculation.head
        if head is None or self._speculation.algorithm != "NEXTN":
            return []
        assert isinstance(head.parameters, Weights)
        try:
            return [head.parameters.check_update(tensors)]
        except StartupError as error:
            logger.warning("The draft layer keeps its weights. %s", error)
            return []

    def from_disk(self, request: FromDisk) -> Checked:
        load_format = cast(Any, request.load_format)
        config = replace(self._config, model_path=request.path, revision=None, load_format=load_format)
        return self._check(find_tensors(config), complete=True)

    def from_tensors(self, request: FromTensors) -> Checked:
        tensors: dict[str, Tensor] = {}
        for index, file in enumerate(request.files):
            try:
                tensors |= load(file)
            except SafetensorError as error:
                message = f"Entry {index} of the tensors is cut off, or is not in the safetensors format: {error}"
                raise RequestError(message) from error
        if not tensors:
            raise RequestError("The update has no tensors.")
        return self._check(tensors)

    def from_group(self, request: FromGroup) -> Checked:
        """Even tensors that will be refused are received, so that the sender goes on and the group stays in step."""
        group, device = self._group(request.group), self._model.embedding.device
        try:
            tensors = {
                name: group.receive(getattr(torch, dtype), shape, device) for name, dtype, shape in request.tensors
            }
        except RuntimeError as error:
            self.leave(request.group)
            message = f"The broadcast failed, and the group {request.group!r} has been left: {_first_line(error)}"
            raise RequestError(message) from error
        return self._check(tensors)

    def join(self, request: JoinGroup) -> None:
        """Each rank of the model is a member."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if request.name in self._groups:
            raise RequestError(f"There is a group named {request.name!r}. Call /destroy_weights_update_group first.")
        if request.rank + ranks > request.size:
            raise RequestError(f"`world_size` must be at least `rank_offset` plus the server's {ranks} rank(s).")
        try:
            self._groups[request.name] = WeightGroup(
                request.address,
                request.port,
                request.rank + rank,
                request.size,
                request.name,
                request.backend,
                request.seconds,
            )
        except RuntimeError as error:
            raise RequestError(f"The group could not be joined: {_first_line(error)}") from error

    def leave(self, name: str) -> None:
        self._group(name).close()
        del self._groups[name]

    def read(self, request: ReadWeight) -> str:
        """The first rows, as JSON."""
        tower = self._vision and self._vision.tower
        weights = tower.weights if tower and re.match(tower.family.tower, request.name) else self._weights
        rows = weights.read(request.name)[: request.rows]
        if rows.numel() > MAX_VALUES_READ:
            raise RequestError(f"That is {rows.numel():,} values, and the most is {MAX_VALUES_READ:,}. Ask for fewer.")
        return msgspec.json.encode(rows.float().tolist()).decode()

    def _group(self, name: str) -> WeightGroup:
        if name not in self._groups:
            raise RequestError(f"There is no group named {name!r}. Call /init_weights_update_group first.")
        return self._groups[name]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
