"""Reads a PEFT folder of LoRA weights."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from torch import Tensor

from banyan.hub.checkpoint import locate, read_json
from banyan.layers.lora import Factors
from banyan.models.embedding import EMBEDDING
from banyan.models.transformer import HEAD
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.files import Relayout, read_file
from banyan.weights.fit import abridge
from banyan.weights.names import WeightMap, deinterleave, transpose

SETTINGS = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
# Each of these makes an adapter more than a low-rank term.
UNSUPPORTED = (
    "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication",
    "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora",
)  # fmt: skip
STACKS = "gate_up_proj", "up_proj", "down_proj"  # the experts' parameters, in the order that PEFT wraps them
CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)
_WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.weight")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")


class AdapterKeys(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(gt=0)]
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(gt=0)]] = {}
    alpha_pattern: dict[str, float] = {}
    target_parameters: list[str] = []


class Adapter(NamedTuple):
    factors: dict[str, Factors]  # by our names for the modules
    # PEFT saves the embedding and the head too, if it adapts one. These go by the checkpoint's names, with our own.
    copies: dict[str, tuple[str, Tensor]]


def _read_settings(source: str, config: ModelConfig) -> AdapterKeys:
    path = _locate(source, config) / SETTINGS
    if not path.is_file():
        raise StartupError(f"{path.parent} has no {SETTINGS}. Give a folder that PEFT saved.")
    keys = {key: value for key, value in read_json(path).items() if value is not None}
    if (kind := keys.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"{path} is for {kind!r}, and only LORA adapters are supported.")
    features = [key for key in UNSUPPORTED if keys.get(key)]
    if keys.get("bias", "none") != "none":
        features.append("bias")
    if features:
        raise StartupError(f"{path} sets {', '.join(features)}, which is not supported. Merge it into the checkpoint.")
    if CHANGES_THE_BASE.match(start := str(keys.get("init_lora_weights"))):
        raise StartupError(f"{path} was initialized by {start}, which changes the base weights. Convert it to LoRA.")
    try:
        return msgspec.convert(keys, AdapterKeys, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not valid: {error}.") from error


def read_adapter(source: str, config: ModelConfig, rules: WeightMap) -> Adapter:
    settings = _read_settings(source, config)
    pairs: dict[str, dict[str, Tensor]] = {}  # A and B, by module
    copies = {}
    others = []
    for name, tensor in _read_tensors(_locate(source, config)).items():
        factor = _FACTOR.fullmatch(name)
        if factor and tensor.is_floating_point() and tensor.ndim == 2:
            module, letter = factor.groups()
            pairs.setdefault(module, {})[letter] = tensor
            continue
        weight = _WEIGHT.fullmatch(name)
        own_module = _translate(f"{weight[1]}.weight", rules)[0] if weight else None
        if weight and own_module in (EMBEDDING, HEAD):
            copies[f"{weight[1]}.weight"] = f"{own_module}.weight", tensor
        else:
            others.append(name)
    if others:
        raise StartupError(f"These tensors are not LoRA factors: {abridge(others)}.")
    if halves := [module for module, pair in pairs.items() if len(pair) < 2]:
        raise StartupError(f"These modules lack lora_A or lora_B: {abridge(halves)}.")
    if not pairs:
        raise StartupError("It has no tensors.")
    found = (_factors(module, pair["A"], pair["B"], settings, rules) for module, pair in sorted(pairs.items()))
    return Adapter(dict(found), copies)


def _factors(path: str, a: Tensor, b: Tensor, settings: AdapterKeys, rules: WeightMap) -> tuple[str, Factors]:
    """With our name for what they change."""
    key = _target(path, settings.target_parameters)
    module = key.removesuffix(".weight")
    stacked = key.endswith(tuple(f".experts.{name}" for name in STACKS))
    rank = _own(settings.rank_pattern, key, settings.r)
    alpha = _own(settings.alpha_pattern, key, settings.lora_alpha)
    has_rank = len(a) % rank == 0 if stacked else len(a) == rank
    if len(a) != b.shape[1] or not has_rank:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise StartupError(f"{SETTINGS} gives {module} the rank {rank}, and its factors are {shapes}.")
    if stacked:  # an expert's ranks are neighbours in a, and in b the experts take turns
        a = a.unflatten(0, (-1, rank))
        b = b.unflatten(1, (rank, -1)).permute(2, 0, 1)
    name, relayouts = _translate(module if stacked else f"{module}.weight", rules)
    for relayout in relayouts:  # PEFT's factors have one orientation, so a transposed weight needs nothing more
        if stacked and relayout is deinterleave and b.shape[1] % 2 == 0:
            b = deinterleave(b)
        elif relayout is not transpose:
            raise StartupError(f"The model takes no adapter at {module}.")
    return name, Factors(module, a, b, alpha / (math.sqrt(rank) if settings.use_rslora else rank))


def _target(path: str, parameters: list[str]) -> str:
    """The module or parameter that the factors at this path change.

    PEFT wraps a module once for each of its targeted parameters, and the path only tells how deep the wrapper lies.
    """
    module = path.replace(".base_layer", "")
    depth = path.count(".base_layer")
    own = [f"{module}.{name}" for name in (STACKS if module.endswith(".experts") else ["weight"])]
    wrapped = [key for key in own if any(f".{key}".endswith(f".{target}") for target in parameters)]
    return wrapped[-1 - depth] if depth < len(wrapped) else path


def _locate(source: str, config: ModelConfig) -> Path:
    return locate(source, config, [SETTINGS, SAFETENSORS, PICKLE])


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    for name in SAFETENSORS, PICKLE:
        if (folder / name).is_file():
            return read_file(folder / name)
    raise StartupError(f"{folder} has neither {SAFETENSORS} nor {PICKLE}.")


def _own(patterns: dict[str, Any], module: str, default: float) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name decides."""
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise StartupError(f"{SETTINGS} has the pattern {error.pattern!r}, which is not valid: {error}.") from error


def _translate(name: str, rules: WeightMap) -> tuple[str, list[Relayout]]:
    """Our name for a weight's module, and how the weight is rearranged as it loads."""
    ours = name
    relayouts = []
    for rule in rules:
        if re.search(rule.pattern, ours):
            if rule.replacement is None:
                raise StartupError(f"The model takes no adapter at {name.removesuffix('.weight')}.")
            ours = re.sub(rule.pattern, rule.replacement, ours)
            relayouts += [rule.relayout] if rule.relayout else []
    return ours.removesuffix(".weight"), relayouts
