"""Compiles every kernel and captures every graph, so that no request waits for either."""

import logging

import numpy as np
import torch

from banyan.runner.batch import Shape
from banyan.runner.graphs import buckets
from banyan.runner.host_copies import reserve_staging
from banyan.runner.parts import Parts

logger = logging.getLogger(__name__)

COMPILED_SIZES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048]  # other steps run the kernels of these


def warm_up(parts: Parts) -> None:
    limits, on_gpu, sizes = parts.limits, parts.device.type == "cuda", buckets(parts.limits.captured_tokens)
    if on_gpu:
        logger.info("Compiling kernels. This is slow only the first time.")
        reserve_staging(parts.device)
        for shape in parts.forward.shapes([min(size, limits.tokens) for size in COMPILED_SIZES]):
            _rehearse(parts, shape)
    parts.forward.capture(sizes)
    if parts.place.samples and not parts.pooler:
        parts.sampler.capture(buckets(min(limits.captured_tokens, limits.logits)))
    if parts.drafts:
        parts.drafts.capture(sizes)
    if on_gpu:  # the largest step has to fit, and its memory stays in torch's cache
        _rehearse(parts, parts.forward.shapes([limits.tokens])[-1])
        torch.cuda.synchronize()


def drop_graphs(parts: Parts) -> None:
    for part in parts.forward, parts.sampler, parts.drafts:
        if part:
            part.capture([])


def _rehearse(parts: Parts, shape: Shape) -> None:
    if parts.cross:
        parts.cross.prefaces.warm_up(shape.tokens)
    parts.forward.warm_up(shape)
    if parts.pooler:
        parts.pooler.pool(np.array([shape.tokens]))
    elif parts.place.samples:
        parts.sampler.sample_eagerly(min(shape.tokens, len(parts.sampler.hidden)))
    if parts.drafts:
        parts.drafts.warm_up(shape.tokens)
