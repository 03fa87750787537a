"""`--enable-torch-compile`: compiles the parts of a model that run as torch operations, and not our kernels."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from banyan.models.interface import Model
from banyan.weights.quant.torchao import TorchaoMatmul
from banyan_kernel.weights import Foreign

logger = logging.getLogger(__name__)

VARIANTS = 64  # of one function: for each shape of weights, for one token and for more


def compile_model(model: Model) -> int:
    """Returns the number of parts. They compile when they first run, which is while the server warms up."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, VARIANTS)
    parts = list(_parts(model, set()))
    for owner, name in parts:
        setattr(owner, name, _compiled(getattr(owner, name)))
    if not parts:
        logger.info("--enable-torch-compile finds nothing to compile: this model runs on fused kernels throughout.")
    return len(parts)


def _parts(node: Any, seen: set[int]) -> Iterator[tuple[object, str]]:
    """Each as an object, and the name of its function."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, torch.nn.Module):  # of the fallback. Attention calls back into the runner, and stays eager.
        yield from ((module, "forward") for module in node.modules() if type(module).__name__.endswith(("MLP", "Norm")))
    elif isinstance(node, TorchaoMatmul):
        yield node, "linear"
    elif isinstance(node, Foreign):
        yield from _parts(node.multiply, seen)
    elif isinstance(node, list | tuple) or type(node).__module__.startswith("banyan."):
        for child in node if isinstance(node, list | tuple) else getattr(node, "__dict__", {}).values():
            yield from _parts(child, seen)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(lambda *args, **kwargs: function(*args, **kwargs), dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return compiled(*args, **kwargs)
        with torch.compiler.set_stance("eager_on_recompile"):  # compiling would end the capture
            return compiled(*args, **kwargs)

    return run
