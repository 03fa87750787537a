"""What the flags choose for any model, native or not: its context length and its dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from banyan.settings.config import StartupError

LONGEST_CONTEXT = 1 << 24  # float32 tells no later positions apart
DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def choose_context(requested: int | None, longest: int) -> int:
    if requested is not None and not 0 < requested <= longest:
        raise StartupError(
            f"--context-length is {requested:,}, and the model takes from 1 to {longest:,} tokens. "
            "For more, set a rope_scaling with --json-model-override-args."
        )
    if (context := requested or longest) > LONGEST_CONTEXT:
        raise StartupError(f"The context is {context:,} tokens. Set --context-length to at most {LONGEST_CONTEXT:,}.")
    return context


def choose_dtype(requested: str, keys: dict[str, Any], device: torch.device) -> torch.dtype:
    if requested != "auto":
        return DTYPES[requested]
    if device.type == "cpu":
        return torch.float32
    return DTYPES.get(str(keys.get("dtype") or keys.get("torch_dtype")), torch.bfloat16)


@contextmanager
def allocating(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # a CPU's lack of memory has no class of its own
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise StartupError(
            f"The weights do not fit in the free memory of {device} as {dtype}. "
            "Free the device, or choose a smaller model, --dtype or --quantization."
        ) from error
