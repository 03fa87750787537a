"""Checks that tensors fit a model's parameters, before any is written."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from banyan.layers.parameters import Parameters
from banyan.settings.config import StartupError
from banyan.weights.files import Stored
from banyan.weights.pieces import Found
from banyan.weights.quant.encoded import Encoded, Source, common_format
from banyan.weights.write import Fit

NAMES_SHOWN = 5


def fit(parameters: Parameters, sources: Mapping[str, Source], complete: bool = True, update: bool = False) -> Fit:
    """Raises StartupError with every way in which they do not fit. Unless `complete`, some may be missing."""
    found, expected = _match(parameters, sources, complete)
    shapes = {}
    for name, source in sources.items():
        is_spare = isinstance(source, Stored) and source.spare
        if name in expected or not (is_spare or parameters.is_elsewhere(name)):
            shapes[name] = source.loaded_shape
    faults = _misfits(shapes, expected) + _mistyped(parameters, found)
    if update and not faults:
        faults = _unstorable(parameters, found)
    if faults:
        subject = "The checkpoint's weights do not fit its config.json."
        if update:
            subject = "The weights do not fit the model."
        raise StartupError(" ".join([subject, *faults]))
    return Fit(parameters, found)


def _match(
    parameters: Parameters, sources: Mapping[str, Source], complete: bool
) -> tuple[dict[str, Found], dict[str, tuple[int, ...]]]:
    """Where each piece lies among the sources, and the shapes that the sources must have."""
    found: dict[str, Found] = {}
    expected: dict[str, tuple[int, ...]] = {}
    for name in sources.keys() & parameters.wholes.keys():
        fused = parameters.wholes[name]
        expected[name] = fused.shape
        for piece, (expert, row) in fused.pieces.items():
            found[piece] = Found(sources[name], expert, row)
    for name, shards in parameters.shards.items():
        if name in found:
            continue
        if complete or name in sources:
            expected[name] = tuple(sum(shard.whole for shard in dimension) for dimension in shards)
        if name in sources:
            found[name] = Found(sources[name])
    return found, expected


def _mistyped(parameters: Parameters, found: dict[str, Found]) -> list[str]:
    mistyped = []
    for name, (source, *_) in found.items():
        dtype = parameters.targets[name].dtype if name in parameters.targets else parameters.dtype
        if isinstance(source, Stored) and not source.converts_to(dtype):
            mistyped.append(f"{name} is {source.type_name}")
    return [f"Of an unsupported type: {abridge(mistyped)}."] if mistyped else []


def _unstorable(parameters: Parameters, found: dict[str, Found]) -> list[str]:
    lacking: list[str] = []
    unlike: list[str] = []
    for matmul in parameters.quantized:
        for firsts in matmul.matrices:
            given = [name for name in firsts if name in found]
            if given and not matmul.weight_format.piecewise:
                lacking += [name for name in firsts if name not in found]
            sources = [found[name].source for name in given]
            quantized = any(isinstance(source, Encoded) for source in sources)
            if quantized and common_format([sources], parameters.shards[given[0]][1][0]) != matmul.weight_format:
                unlike += given
    faults = {"Fused with others that were sent, and needed with them": lacking, "Quantized in another way": unlike}
    return [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]


def _misfits(shapes: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]]) -> list[str]:
    """A sentence for each way in which the stored tensors differ from those that are expected."""
    faults: dict[str, Collection[str]] = {
        "Missing": expected.keys() - shapes.keys(),
        "Unused": shapes.keys() - expected.keys(),
        "Misshapen": [
            f"{name} is {list(shapes[name])} instead of {list(shape)}"
            for name, shape in expected.items()
            if shapes.get(name, shape) != shape
        ],
    }
    return [f"{fault}: {abridge(names)}." for fault, names in faults.items() if names]


def abridge(names: Collection[str]) -> str:
    rest = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def fill_at_random(targets: dict[str, Tensor]) -> None:
    generator = torch.Generator(next(iter(targets.values())).device).manual_seed(0)
    for name, target in targets.items():
        if target.is_floating_point():
            target.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
        else:  # MXFP4's codes, and scales of about 2 ** -7
            least, end = (119, 122) if name.endswith("scales") else (0, 256)
            target.random_(least, end, generator=generator)
