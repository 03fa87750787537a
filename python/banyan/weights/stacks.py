"""Stacks of experts are held as [experts, outputs, inputs]. Qwen3-VL's are published the other way round.

transformers saves the same model in either way, under the same names, so only the shapes tell.
"""

from dataclasses import replace

from banyan.weights.files import Stored
from banyan.weights.names import transpose

# Which dimension of each stack is the hidden size, when it is transposed.
_HIDDEN_DIMENSIONS = {"gate_up_proj": 1, "down_proj": 2}


def upright_stacks(tensors: dict[str, Stored], hidden_size: object) -> dict[str, Stored]:
    """A square stack follows the other one of its layer."""
    upright = dict(tensors)
    for module in {name.rpartition(".")[0] for name in tensors if _is_transposed(name, tensors[name], hidden_size)}:
        for name in (f"{module}.{stack}" for stack in _HIDDEN_DIMENSIONS):
            if stack := tensors.get(name):
                upright[name] = replace(stack, relayouts=(*stack.relayouts, transpose))
            if (scales := tensors.get(f"{name}_scale_inv")) and len(scales.shape) == 3:  # of FP8's blocks
                upright[f"{name}_scale_inv"] = Stored.of(scales.load().mT.contiguous())
    return upright


def _is_transposed(name: str, stored: Stored, hidden_size: object) -> bool:
    dimension = _HIDDEN_DIMENSIONS.get(name.rpartition(".experts.")[2])
    if dimension is None or stored.relayouts or len(stored.shape) != 3:
        return False
    return stored.shape[dimension] == hidden_size and stored.shape[1] != stored.shape[2]
