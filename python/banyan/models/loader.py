"""Builds a decoder from a checkpoint, and refuses one that does not fit it exactly."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from banyan.checkpoint import read_model_config
from banyan.config import ModelConfig, StartupError
from banyan.layers.parameters import Parameters
from banyan.models.decoder import EMBEDDING, HEAD, Decoder, DecoderSpec
from banyan.models.families import find_family
from banyan.models.weight_copy import copy_weights
from banyan.models.weight_files import Stored, find_tensors
from banyan.models.weight_map import Rule, translate

logger = logging.getLogger(__name__)

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
NAMES_SHOWN = 5


def load_model(config: ModelConfig, device: torch.device) -> Decoder:
    keys = read_model_config(config)
    family = find_family(keys)
    spec = family.spec(keys)
    spec = replace(spec, context_length=choose_context(config.context_length, spec.context_length))
    dtype = choose_dtype(config.dtype, keys, device)

    if config.load_format == "dummy":
        decoder, parameters = _allocate(spec, dtype, device)
        fill_at_random(parameters.targets)
        return decoder

    drafting = (Rule(rf"^model\.layers\.{len(spec.layers) + i}\.", None) for i in range(spec.draft_layers))
    tensors = translate(find_tensors(config), (*family.weight_map, *drafting))
    if spec.tied_head:
        spec = replace(spec, tied_head=_merge_head(tensors))
    decoder, parameters = _allocate(spec, dtype, device)
    fill(parameters, tensors, device)
    return decoder


def fill(parameters: Parameters, tensors: dict[str, Stored], device: torch.device) -> None:
    targets = parameters.targets_for(tensors)
    _check_fit(tensors, targets)
    copy_weights([(tensors[name], target) for name, target in targets.items()], device)
    torch.cuda.empty_cache()  # returns what dtype conversion used, and does nothing on a CPU


def choose_context(requested: int | None, longest: int) -> int:
    if requested is not None and not 0 < requested <= longest:
        raise StartupError(
            f"--context-length is {requested:,}, and the model takes from 1 to {longest:,} tokens. "
            "For more, set a rope_scaling with --json-model-override-args."
        )
    return requested or longest


def choose_dtype(requested: str, keys: dict[str, Any], device: torch.device) -> torch.dtype:
    if requested != "auto":
        return DTYPES[requested]
    if device.type == "cpu":
        return torch.float32
    return DTYPES.get(str(keys.get("dtype") or keys.get("torch_dtype")), torch.bfloat16)


def _allocate(spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> tuple[Decoder, Parameters]:
    parameters = Parameters(dtype, device, spec.context_length)
    with allocating(dtype, device):
        return Decoder(spec, parameters), parameters


@contextmanager
def allocating(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights do not fit in the free memory of {device} as {dtype}. "
            "Free the device, or choose a smaller model or --dtype."
        ) from error


def _merge_head(tensors: dict[str, Stored]) -> bool:
    """Leaves a tied checkpoint's one matrix under the embedding's name. False if it really holds two."""
    head, embedding = f"{HEAD}.weight", f"{EMBEDDING}.weight"
    if head in tensors and embedding in tensors and not tensors[head].equals(tensors[embedding]):
        logger.warning("config.json ties %s to %s, but they differ. Both are loaded.", head, embedding)
        return False
    if head in tensors:
        tensors[embedding] = tensors.pop(head)
    return True


def fill_at_random(targets: dict[str, Tensor]) -> None:
    generator = torch.Generator(next(iter(targets.values())).device).manual_seed(0)
    for name, target in targets.items():
        if target.is_floating_point():
            target.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
        else:  # MXFP4's codes, and scales of about 2 ** -7
            least, end = (119, 122) if name.endswith("scales") else (0, 256)
            target.random_(least, end, generator=generator)


def misfits(shapes: dict[str, tuple[int, ...]], targets: dict[str, Tensor]) -> list[str]:
    """A sentence for each way in which stored tensors of these shapes fail to fill the targets."""
    faults: dict[str, Collection[str]] = {
        "Missing": targets.keys() - shapes.keys(),
        "Unused": shapes.keys() - targets.keys(),
        "Misshapen": [
            f"{name} is {list(shapes[name])} instead of {list(target.shape)}"
            for name, target in targets.items()
            if shapes.get(name, target.shape) != target.shape
        ],
    }
    return [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]


def _check_fit(tensors: dict[str, Stored], targets: dict[str, Tensor]) -> None:
    report = misfits({name: stored.loaded_shape for name, stored in tensors.items()}, targets)
    both = [(name, tensors[name], target) for name, target in targets.items() if name in tensors]
    if odd := [f"{name} is {found.type_name}" for name, found, target in both if not found.converts_to(target.dtype)]:
        report.append(f"Of an unsupported type: {abridge(odd)}.")
    if report:
        raise StartupError(" ".join(["The checkpoint's weights do not fit its config.json.", *report]))


def abridge(names: Collection[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
