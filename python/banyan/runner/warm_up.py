"""Compiles every kernel and captures every graph, so that no request waits for either."""

import logging

import torch

from banyan.runner.batch import Shape
from banyan.runner.forward import ForwardPass
from banyan.runner.graphs import buckets
from banyan.runner.host_copies import reserve_staging

logger = logging.getLogger(__name__)

COMPILED_SIZES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048]  # other steps run the kernels of these


def warm_up(forward: ForwardPass) -> None:
    limits = forward.limits
    device = forward.model.embedding.device
    if device.type == "cuda":
        logger.info("Compiling kernels. This is slow only the first time.")
        reserve_staging(device)
        for shape in forward.shapes([min(size, limits.tokens) for size in COMPILED_SIZES]):
            _rehearse(forward, shape)
    _capture(forward, buckets(limits.captured_tokens))
    if device.type == "cuda":  # the largest step has to fit, and its memory stays in torch's cache
        _rehearse(forward, forward.shapes([limits.tokens])[-1])
        torch.cuda.synchronize()


def drop_graphs(forward: ForwardPass) -> None:
    _capture(forward, [])


def _capture(forward: ForwardPass, token_counts: list[int]) -> None:
    forward.capture(token_counts)
    forward.output.capture(token_counts)


def _rehearse(forward: ForwardPass, shape: Shape) -> None:
    forward.warm_up(shape)
    forward.output.warm_up(shape.tokens)
