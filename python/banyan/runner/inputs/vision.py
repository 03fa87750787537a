"""Turns the pictures that a step reaches into vectors, which take the place of their tokens."""

import logging
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from banyan.hub.checkpoint import read_model_config
from banyan.media.families import find_vision
from banyan.models.interface import Model
from banyan.models.transformer import Decoder
from banyan.protocol.messages import Finish, MultimodalItem
from banyan.protocol.plan import MultimodalRow, StepPlan
from banyan.runner.host_copies import upload
from banyan.runner.inputs.mrope import Mrope
from banyan.settings.config import Config, StartupError

if TYPE_CHECKING:
    from banyan.models.vision.tower import Tower

logger = logging.getLogger(__name__)

BATCH_PIXELS = {"cuda": 5 << 20, "cpu": 1 << 20}  # in one call of the tower, unless a single picture has more
CACHED_TOKENS = 16384


class VisionEncoder:
    """A picture is encoded when a chunk first reaches it. Recent vectors are kept, for the next chunk and for a cache
    hit that ends inside a picture."""

    def __init__(self, tower: "Tower", model: Decoder, slots: int, tokens: int, device: torch.device) -> None:
        self.tower = tower
        self._device = device
        self._largest, length = tower.layout.largest
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._room = self._capacity = max(CACHED_TOKENS, 2 * length)
        self._vector_bytes = (self._capacity + length + tokens) * model.spec.hidden_size * model.dtype.itemsize
        sections = tower.layout.rope_sections
        self.mrope = Mrope(model.spec, sections, slots, tokens, device) if sections else None

    @classmethod
    def open(
        cls, config: Config, model: Model, slots: int, tokens: int, device: torch.device
    ) -> "VisionEncoder | None":
        if not (isinstance(model, Decoder) and (family := find_vision(read_model_config(config.model)))):
            return None
        from banyan.models.vision.tower import Tower  # importing transformers takes seconds

        return cls(Tower(family, config, model.dtype, device), model, slots, tokens, device)

    def working_bytes(self) -> int:
        """The most that it needs beside its weights. On a GPU, the largest batch is run to find out."""
        if self._device.type != "cuda":
            return self._vector_bytes
        frames, height, width = self._largest
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        try:
            shape = self._batch_size(self._largest), frames, 3, height, width
            self.tower.encode(torch.zeros(shape, dtype=torch.uint8, device=self._device))
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The vision tower has no memory for {width:,} by {height:,} pixels. "
                "Free the device, or allow smaller images with --mm-process-config."
            ) from error
        except ValueError as error:
            raise StartupError(f"The vision tower cannot encode a black image: {error}.") from error
        return torch.cuda.max_memory_reserved(self._device) - before + self._vector_bytes

    def forget(self) -> None:
        self._cache.clear()
        self._room = self._capacity

    def embed(self, plan: StepPlan) -> tuple[list[tuple[int, Tensor]], dict[int, Finish]]:
        """Vectors, by the step's token that they start at, and the rows whose pictures could not be encoded."""
        firsts = [0, *accumulate(plan.counts)]
        wanted: dict[bytes, list[MultimodalRow]] = {}
        for each in plan.pictures:
            wanted.setdefault(each.picture.digest, []).append(each)
        embeddings, failures = [], {}
        for digest, vectors in self._vectors([rows[0].picture for rows in wanted.values()]):
            for row, picture in wanted[digest]:
                if isinstance(vectors, Finish):
                    failures[row] = vectors
                    continue
                start, first = plan.starts[row], max(plan.starts[row], picture.start)
                reached = vectors[first - picture.start : start + plan.counts[row] - picture.start]
                embeddings.append((firsts[row] + first - start, reached.clone()))  # the rest may be evicted
        return embeddings, failures

    def _vectors(self, pictures: list[MultimodalItem]) -> Iterator[tuple[bytes, Tensor | Finish]]:
        missing: dict[tuple[int, int, int], list[MultimodalItem]] = {}
        for picture in pictures:
            if picture.digest in self._cache:
                self._cache.move_to_end(picture.digest)
                yield picture.digest, self._cache[picture.digest]
            else:
                missing.setdefault(picture.shape, []).append(picture)
        for shape, alike in missing.items():
            size = self._batch_size(shape)
            for first in range(0, len(alike), size):
                yield from self._encode(alike[first : first + size])

    def _encode(self, batch: Sequence[MultimodalItem]) -> Iterator[tuple[bytes, Tensor | Finish]]:
        if isinstance(found := self._attempt(batch), Tensor):
            for picture, vectors in zip(batch, found):
                yield picture.digest, self._keep(picture.digest, vectors.clone())
        elif len(batch) == 1:
            yield batch[0].digest, found
        else:  # so that the fault is laid on the picture that has it
            for picture in batch:
                yield from self._encode([picture])

    def _attempt(self, batch: Sequence[MultimodalItem]) -> Tensor | Finish:
        frames, height, width = batch[0].shape
        try:
            pixels = np.stack(
                [np.frombuffer(each.pixels, np.uint8).reshape(frames, 3, height, width) for each in batch]
            )
            vectors = self.tower.encode(upload(pixels, self._device))
            if vectors.shape[1] != batch[0].length:
                raise ValueError(f"the tower gave {vectors.shape[1]:,} vectors for {batch[0].length:,} tokens")
            return vectors
        except Exception as error:
            logger.exception("The vision tower failed.")
            return Finish("error", message=f"An image could not be encoded: {str(error).partition(chr(10))[0][:200]}")

    def _keep(self, digest: bytes, vectors: Tensor) -> Tensor:
        self._cache[digest] = vectors
        self._room -= len(vectors)
        while self._room < 0:
            self._room += len(self._cache.popitem(last=False)[1])
        return vectors

    def _batch_size(self, shape: tuple[int, int, int]) -> int:
        """Holds no more pixels than the batch that `working_bytes` ran."""
        largest = self._largest[1] * self._largest[2]
        return max(1, largest * max(1, BATCH_PIXELS[self._device.type] // largest) // (shape[1] * shape[2]))
