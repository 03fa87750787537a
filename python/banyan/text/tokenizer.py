"""A checkpoint's tokenizer: the ids of transformers' AutoTokenizer, without the cost of importing it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from banyan.hub.checkpoint import locate, read_json
from banyan.settings.config import ModelConfig, StartupError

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
_SHAPES = {  # of the settings that are read here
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
        settings = {} if config.skip_tokenizer_init else _read_settings(folder)
        if config.skip_tokenizer_init:
            backend = tokenizers.Tokenizer(tokenizers.models.BPE())  # it has no tokens, so every id's text is empty
        elif (folder / "tokenizer.json").is_file():
            backend = _read_backend(folder / "tokenizer.json")
            if model.get("model_type") != "mistral":  # transformers takes Mistral's file as it is
                _apply_class(backend, settings)
            _add_declared_tokens(backend, settings)
        else:
            backend, named = _convert(folder)
            settings |= named
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        settings |= {name: _content(settings[name]) for name in _NAMED_TOKENS if settings.get(name)}

        eos = [backend.token_to_id(settings["eos_token"])] if settings.get("eos_token") else []
        for source in model, model.get("text_config"), read_json(model_folder / "generation_config.json"):
            declared = source.get("eos_token_id") if isinstance(source, dict) else None
            eos += declared if isinstance(declared, list) else [declared]
        return cls(backend, settings, folder, tuple(sorted({i for i in eos if isinstance(i, int) and i >= 0})))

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
    settings, special = read_json(folder / "tokenizer_config.json"), read_json(folder / "special_tokens_map.json")
    # The map is the older file, and rules only where the config predates `added_tokens_decoder`.
    settings = special | settings if "added_tokens_decoder" in settings else settings | special
    for key, shape in _SHAPES.items():
        try:
            msgspec.convert(settings.get(key) or None, shape)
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


def _apply_class(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """transformers lets these tokenizer classes overrule the file on how text is split.

    `add_bos_token` is not among the settings that count: beside a tokenizer.json, its post-processor decides.
    """
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = settings.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif name == "LlamaTokenizer" and "ByteLevel" not in f"{backend.pre_tokenizer}{backend.decoder}":
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        strip = [] if prefix_space is False else [decoders.Strip(" ", left=1)]
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Adds the tokens that the settings declare and tokenizer.json lacks, or describes differently."""

    def build(token: str | dict[str, Any], **forced: bool) -> AddedToken:
        options = (
            {} if isinstance(token, str) else {key: token[key] for key in _Token.__struct_fields__[1:] if key in token}
        )
        return AddedToken(_content(token), **options | forced)

    present = {token.content: repr(token) for token in backend.get_added_tokens_decoder().values()}
    numbered = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0]))
    missing = [token for _, entry in numbered if repr(token := build(entry)) != present.get(token.content)]
    known = present.keys() | {token.content for token in missing}
    special = [settings.get(name) for name in _NAMED_TOKENS]
    for key in "additional_special_tokens", "extra_special_tokens":
        listed = settings.get(key) or []
        special += listed.values() if isinstance(listed, dict) else listed
    missing += [build(token, special=True) for token in special if token and _content(token) not in known]
    if missing:
        backend.add_tokens(missing)


def _convert(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The backend and the named tokens, from an older format such as vocab.json with merges.txt."""
    advice = "Point --tokenizer-path at a folder that has one."
    if not any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model", "tekken.json")):
        raise StartupError(f"{folder} has no tokenizer.json. {advice}")
    from transformers import AutoTokenizer

    try:
        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return converted.backend_tokenizer, converted.special_tokens_map
    except Exception as error:
        raise StartupError(f"{folder} has no tokenizer.json, and making one failed ({error}). {advice}") from error
