"""A checkpoint's tokenizer: the ids of its tokenizer.json, whatever class its settings name."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tokenizers
from tokenizers import AddedToken, processors

from banyan.hub.checkpoint import locate, read_json
from banyan.settings.config import ModelConfig, StartupError
from banyan.text.ranked_files import TEKKEN_SETTINGS, read_tekken, read_tiktoken

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

LONG_TEXT = 1 << 17  # characters. The tokenizer takes about 200 bytes for each, so a longer text is counted first.
_SLICE = 1 << 14  # characters that are counted at a time
_SLICE_ERROR = 16  # more tokens than cutting a text at any one place adds to it


class TooManyTokens(Exception):
    """A text was given up before its end, since it has more than `bound` tokens."""

    def __init__(self, bound: int) -> None:
        super().__init__(bound)
        self.bound = bound


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


_Listed = list[str | _Token | None] | dict[str, str | _Token | None] | None
_SETTING_TYPES = {
    **dict.fromkeys(_NAMED_TOKENS, str | _Token | None),
    **dict.fromkeys(["additional_special_tokens", "extra_special_tokens"], _Listed),
    "added_tokens_decoder": dict[Annotated[str, msgspec.Meta(pattern=r"^\d{1,9}$")], str | _Token] | None,
}


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # tokenizer_config.json and special_tokens_map.json; bos_token and its like are strings
    folder: Path
    eos_token_ids: tuple[int, ...]  # the tokenizer's, config.json's and generation_config.json's

    @classmethod
    def load(cls, config: ModelConfig) -> "Tokenizer":
        model_folder = locate(config.model_path, config)
        folder = locate(config.tokenizer_path, config) if config.tokenizer_path else model_folder
        model = read_json(model_folder / "config.json") | (config.json_model_override_args or {})
        if config.skip_tokenizer_init:
            settings = {}
            backend = tokenizers.Tokenizer(tokenizers.models.BPE())  # it has no tokens, so every id's text is empty
        else:
            settings = _read_settings(folder)
            backend, implied = _read_any(folder, settings)
            settings = implied | {name: value for name, value in settings.items() if value is not None}
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        settings |= {name: _content(settings[name]) for name in _NAMED_TOKENS if settings.get(name)}
        _honour_add_bos_token(backend, settings)

        eos = [backend.token_to_id(settings["eos_token"])] if settings.get("eos_token") else []
        for source in model, model.get("text_config"), read_json(model_folder / "generation_config.json"):
            declared = source.get("eos_token_id") if isinstance(source, dict) else None
            eos += declared if isinstance(declared, list) else [declared]
        eos_ids = {token_id for token_id in eos if isinstance(token_id, int) and token_id >= 0}
        return cls(backend, settings, folder, tuple(sorted(eos_ids)))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Releases the GIL while it works."""
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def prefix_over(self, text: str, tokens: int) -> str | None:
        """A prefix of the text that has more than so many tokens, if there clearly is one. It takes little memory."""
        counted = 0
        for start in range(0, len(text), _SLICE):
            counted += len(self.encode(text[start : start + _SLICE], add_special_tokens=False)) - _SLICE_ERROR
            if counted > tokens:
                return text[: start + _SLICE]
        return None


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "tokenizer_config.json")
    special = read_json(folder / "special_tokens_map.json")
    # The map is the older file, and rules only where the config predates `added_tokens_decoder`.
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    for key, expected in _SETTING_TYPES.items():
        try:
            msgspec.convert(settings.get(key) or None, expected)
        except msgspec.ValidationError as error:
            raise StartupError(f"`{key}` in the tokenizer's settings in {folder} cannot be used: {error}.") from error
    return settings


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception:  # the library raises nothing more specific
        pass
    try:
        return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:
        raise StartupError(f"{path} is not a tokenizer: {error}") from error


def _read_any(folder: Path, settings: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The backend, and the settings that its file implies."""
    if (folder / "tokenizer.json").is_file():
        backend = _read_backend(folder / "tokenizer.json")
        _add_missing_tokens(backend, settings)
        return backend, {}
    path = folder / "tekken.json"
    try:
        if path.is_file():
            return read_tekken(path), TEKKEN_SETTINGS
        path = folder / "tiktoken.model"
        if path.is_file():
            return read_tiktoken(path, settings), {}
    except StartupError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise StartupError(f"{path} is not a tokenizer: {error}") from error
    return _convert(folder)


def _add_missing_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """The settings may number tokens past the end of tokenizer.json. Those that the file has stay as it has them."""
    declared = settings.get("added_tokens_decoder") or {}
    size = backend.get_vocab_size()
    missing: list[AddedToken] = []
    for token_id in itertools.count(size):
        entry = declared.get(str(token_id))
        if not entry or backend.token_to_id(_content(entry)) is not None:
            break
        given = {} if isinstance(entry, str) else entry
        options = {key: given[key] for key in _Token.__struct_fields__ if key in given and key != "content"}
        missing.append(AddedToken(_content(entry), **options))
    if missing:
        backend.add_tokens(missing)


def _honour_add_bos_token(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """DeepSeek's settings ask for a BOS that the file's post-processor does not add."""
    wanted = settings.get("add_bos_token")
    bos = backend.token_to_id(settings["bos_token"]) if settings.get("bos_token") else None
    if not isinstance(wanted, bool) or bos is None:
        return
    before, after = special_tokens_around(backend)
    adds_bos = before[:1] == [bos]
    if wanted == adds_bos:
        return
    sides = {"before": [bos, *before] if wanted else before[1:], "after": after}
    pieces = [{"id": side, "ids": ids, "tokens": list(map(backend.id_to_token, ids))} for side, ids in sides.items()]
    backend.post_processor = processors.TemplateProcessing("before $A after", "before $A after before $B after", pieces)


def special_tokens_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after every text. They belong to no sequence of an encoding."""
    probe = backend.encode("a")
    in_text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe)]
    return probe.ids[: in_text[0]], probe.ids[in_text[-1] + 1 :]


def _convert(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The backend and the named tokens, from an older format such as vocab.json with merges.txt."""
    advice = "Point --tokenizer-path at a folder that has one."
    if not any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model")):
        raise StartupError(f"{folder} has no tokenizer.json. {advice}")
    from transformers import AutoTokenizer

    try:
        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return converted.backend_tokenizer, converted.special_tokens_map
    except Exception as error:
        raise StartupError(f"{folder} has no tokenizer.json, and making one failed ({error}). {advice}") from error
