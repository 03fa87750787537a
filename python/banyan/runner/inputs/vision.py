"""Turns images into vectors with the model's vision tower.

The scheduler has images encoded ahead of their chunks, between steps. One that is missing is encoded within its step.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from banyan.media.families import VisionFamily
from banyan.models.interface import Model
from banyan.protocol.messages import Finish, MultimodalItem
from banyan.protocol.plan import ROUND_TOKENS
from banyan.runner.host_copies import upload
from banyan.settings import compatibility
from banyan.settings.config import Config, StartupError

if TYPE_CHECKING:
    from banyan.models.vision.tower import Tower

logger = logging.getLogger(__name__)

BATCH_PIXELS = {"cuda": 5 << 20, "meta": 5 << 20, "cpu": 1 << 20}  # in one call, unless a single image has more
CACHED_TOKENS = 16384


class VisionEncoder:
    """Recent vectors are kept, for an image's next chunk and for a cache hit that ends inside it."""

    def __init__(self, tower: "Tower", model: Model, step_tokens: int, device: torch.device) -> None:
        self.tower = tower
        self._device = device
        self._largest, length = tower.layout.largest
        cached_tokens = max(CACHED_TOKENS, ROUND_TOKENS + 2 * length)  # a round, and an image that is half prefilled
        self._cache: LRUCache[bytes, Tensor] = LRUCache(cached_tokens, getsizeof=len)
        self._failures: dict[bytes, Finish] = {}  # of the last round, until a step reports them
        width = (1 + tower.layout.deepstack_layers) * model.spec.hidden_size
        self._vector_bytes = (cached_tokens + length + step_tokens) * width * model.dtype.itemsize

    @classmethod
    def open(
        cls, family: VisionFamily, config: Config, model: Model, step_tokens: int, device: torch.device
    ) -> "VisionEncoder":
        if compatibility.FALLBACK in model.traits:
            raise StartupError("A model that runs on transformers' code takes no vision tower.")
        if family.optional and model.pooling:
            raise StartupError("A model that pools takes no images.")
        from banyan.models.vision.tower import Tower  # importing transformers takes seconds

        return cls(Tower(family, config, model.dtype, device), model, step_tokens, device)

    @cached_property
    def working_bytes(self) -> int:
        """The most that it needs beside its weights. A GPU runs the largest batch, and an outline estimates it."""
        frames, height, width = self._largest
        batch_size = self._batch_size(self._largest)
        if self._device.type == "cpu":
            return self._vector_bytes
        if self._device.type == "meta":
            return self.tower.estimate_activation_bytes(batch_size * height * width) + self._vector_bytes
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_reserved(self._device)
        try:
            shape = batch_size, frames, 3, height, width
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
        self.start_ahead([])
        self._cache.clear()

    def start_ahead(self, items: Sequence[MultimodalItem]) -> None:
        """The work is done as the tower's slices run."""
        self._failures = {}
        self.tower.slices.cancel()
        if items:
            self.tower.slices.start(partial(self._encode_ahead, items))

    def vectors(self, items: Sequence[MultimodalItem]) -> Iterator[tuple[bytes, Tensor | Finish]]:
        """Each digest once, with its vectors or with the reason why it has none."""
        if any(item.digest not in self._cache for item in items):
            self.tower.slices.run(math.inf)  # there is memory for one run of the tower at a time
        return self._find(items)

    def _encode_ahead(self, items: Sequence[MultimodalItem]) -> None:
        self._failures = {digest: found for digest, found in self._find(items) if isinstance(found, Finish)}

    def _find(self, items: Sequence[MultimodalItem]) -> Iterator[tuple[bytes, Tensor | Finish]]:
        missing: dict[tuple[int, int, int], list[MultimodalItem]] = {}  # by shape
        for digest, item in {item.digest: item for item in items}.items():
            if digest in self._cache:
                yield digest, self._cache[digest]
            elif digest in self._failures:
                yield digest, self._failures.pop(digest)
            else:
                missing.setdefault(item.shape, []).append(item)
        for shape, alike in missing.items():
            size = self._batch_size(shape)
            for first in range(0, len(alike), size):
                yield from self._encode(alike[first : first + size])

    def _encode(self, batch: Sequence[MultimodalItem]) -> Iterator[tuple[bytes, Tensor | Finish]]:
        found = self._attempt(batch)
        if isinstance(found, Tensor):
            for item, vectors in zip(batch, found):
                self._cache[item.digest] = kept = vectors.clone()
                yield item.digest, kept
        elif len(batch) == 1:
            yield batch[0].digest, found
        else:  # so that the fault is laid on the image that has it
            for item in batch:
                yield from self._encode([item])

    def _attempt(self, batch: Sequence[MultimodalItem]) -> Tensor | Finish:
        frames, height, width = batch[0].shape
        try:
            pixels = np.stack(
                [np.frombuffer(each.pixels, np.uint8).reshape(frames, 3, height, width) for each in batch]
            )
            vectors = self.tower.encode(upload(pixels, self._device))
            if vectors.shape[1] != batch[0].num_vectors:
                raise ValueError(f"the tower gave {vectors.shape[1]:,} vectors for {batch[0].num_vectors:,} tokens")
            return vectors
        except Exception as error:
            logger.exception("The vision tower failed.")
            return Finish("error", message=f"An image could not be encoded: {str(error).partition(chr(10))[0][:200]}")

    def _batch_size(self, shape: tuple[int, int, int]) -> int:
        """Holds no more pixels than the batch that `working_bytes` ran."""
        largest = self._largest[1] * self._largest[2]
        return max(1, largest * max(1, BATCH_PIXELS[self._device.type] // largest) // (shape[1] * shape[2]))
