"""What sentence-transformers saves beside a checkpoint: the modules after the model, and how texts are prepared."""

import glob
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from banyan.hub.checkpoint import locate, read_json
from banyan.models.families.settings import Count
from banyan.models.pooling.head import MODES, Dense, PoolingHeadSpec
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.files import SINGLE_FILE, Stored, find_tensors

T = TypeVar("T")
_MODE_SWITCHES = {  # the older spelling, in the order in which results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*)?$")] = ""  # a folder right inside the checkpoint's

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _Transformer(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _Library(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class SentenceFiles:
    """A checkpoint that has none of the files gives no head, and leaves texts as they are."""

    head: PoolingHeadSpec | None
    max_seq_length: int | None
    lowercase: bool
    prefix: str
    activation: str | None  # of a cross-encoder's score

    @classmethod
    def read(cls, config: ModelConfig, context_length: int) -> "SentenceFiles":
        folder = locate(config.model_path, config)
        modules = _modules(config)
        text = _read(folder / "sentence_bert_config.json", _Transformer)
        library = _read(folder / "config_sentence_transformers.json", _Library)
        prefix = library.prompts.get(library.default_prompt_name or "") or ""
        longest = text.max_seq_length
        if modules and longest is None:  # newer versions keep it as the tokenizer's limit
            limit = read_json(folder / "tokenizer_config.json").get("model_max_length")
            longest = limit if isinstance(limit, int) and limit > 0 else context_length
        head = _head(config, modules[1:], bool(prefix)) if modules[1:] else None
        return cls(head, longest and min(longest, context_length), text.do_lower_case, prefix, library.activation_fn)


def has_pooling_module(config: ModelConfig) -> bool:
    return any(module.kind == "Pooling" for module in _modules(config))


def dense_tensors(config: ModelConfig, head: PoolingHeadSpec) -> dict[str, Stored]:
    """The weights of the Dense modules, each of which has a file of its own."""
    tensors: dict[str, Stored] = {}
    for dense in head.layers:
        path = dense.module.removesuffix(".linear")
        folder = locate(config.model_path, config, [f"{glob.escape(path)}/{SINGLE_FILE}"]) / path
        found = find_tensors(replace(config, model_path=str(folder)))
        tensors |= {f"{path}.{name}": stored for name, stored in found.items()}
    return tensors


def _modules(config: ModelConfig) -> list[_Module]:
    path = locate(config.model_path, config) / "modules.json"
    try:
        return msgspec.convert(json.loads(path.read_bytes()), list[_Module]) if path.is_file() else []
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} cannot be used: {error}.") from error


def _head(config: ModelConfig, modules: list[_Module], has_prefix: bool) -> PoolingHeadSpec:
    kinds = [module.kind for module in modules]
    normalize = kinds[-1] == "Normalize"
    between = modules[1 : len(modules) - normalize]
    if kinds[0] != "Pooling" or any(module.kind != "Dense" for module in between):
        raise StartupError(
            f"modules.json has {', '.join(kinds)} after the model. Supported: Pooling, any Dense, and then Normalize."
        )
    path = _settings_of(config, modules[0])
    pooling = _read(path, _Pooling)
    keys = read_json(path)
    named = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    modes = named or [mode for key, mode in _MODE_SWITCHES.items() if keys.get(key)]
    if not modes or not MODES.keys() >= set(modes):
        raise StartupError(f"{path} has the pooling modes {modes}, and needs some of {', '.join(MODES)}.")
    if has_prefix and not pooling.include_prompt:
        raise StartupError(f"{path} leaves the default prompt out of the pooling, which is not supported.")
    return PoolingHeadSpec(tuple(modes), tuple(_dense(config, module) for module in between), normalize)


def _dense(config: ModelConfig, module: _Module) -> Dense:
    path = _settings_of(config, module)
    dense = _read(path, _Dense)
    activation = dense.activation_function.rpartition(".")[2]
    if activation not in ("Tanh", "Identity") or dense.use_residual:
        raise StartupError(f"{path} has {'a residual' if dense.use_residual else activation}, which is not supported.")
    return Dense(f"{module.path}.linear", dense.out_features, dense.bias, activation == "Tanh")


def _settings_of(config: ModelConfig, module: _Module) -> Path:
    name = f"{module.path}/config.json"
    path = locate(config.model_path, config, [glob.escape(name)]) / module.path / "config.json"
    if not path.is_file():
        raise StartupError(f"{path} is missing, and modules.json names its folder.")
    return path


def _read(path: Path, kind: type[T]) -> T:
    keys: dict[str, Any] = read_json(path)
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} cannot be used: {error}.") from error
