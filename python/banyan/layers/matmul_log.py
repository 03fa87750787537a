"""Says in the log which kernels multiply by a model's weights."""

import logging

from banyan.layers.parameters import Parameters
from banyan_kernel import matmul, moe
from banyan_kernel.fusion import InputRows
from banyan_kernel.weights import name_format

logger = logging.getLogger(__name__)

STEP_SIZES = range(8, 2049, 8)  # backends take over from each other at some of these


def log_matmul_backends(parameters: Parameters) -> None:
    """One line for each weight format, or more if some of its shapes take other backends."""
    steps = [InputRows(size, parameters.dtype, parameters.device) for size in STEP_SIZES]
    weights = {(name_format(linear.weight), linear.weight.shape): linear.weight for linear in parameters.linears}
    choices = {(name, matmul.name_backends(steps, weight)) for (name, _), weight in weights.items()}
    for name, backends in sorted(choices):
        logger.info("Matmuls by %s weights run on %s.", name, backends)
    for router, experts in parameters.mixtures[:1]:  # a model's layers have experts of one kind
        logger.info("Experts run on %s.", moe.name_backends(steps, router, experts))
