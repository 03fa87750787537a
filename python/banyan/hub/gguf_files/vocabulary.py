"""From a GGUF file's vocabulary to tokenizer.json and tokenizer_config.json."""

import json
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# GGUF's types of token.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
ENDINGS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}  # a file names only one or two

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
SPLITS = {  # a file only names how its text is split
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **{name: [_WORDS + r"\p{N}{1,3}" + _REST] for name in _LLAMA3},
    **{name: [_WORDS + r"\p{N}" + _REST] for name in _QWEN2},
}

# tokenizer_config.json's name for a special token -> the GGUF key that has its id.
_SPECIAL_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}


def describe_tokenizer(metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The files, which are none for a kind of tokenizer that is not known, and config.json's special ids."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens: list[str] = own.get("tokens", [])
    types = own.get("token_type", [NORMAL] * len(tokens))
    ends = {own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own}
    ends |= {i for i, token in enumerate(tokens) if token in ENDINGS and types[i] == CONTROL}
    special_ids = {"bos_token_id": own.get("bos_token_id"), "eos_token_id": sorted(ends)}
    vocabulary = {token: i for i, token in enumerate(tokens)}
    if own.get("model") == "gpt2" and own.get("pre") in SPLITS:
        tokenizer = _byte_level(vocabulary, own["merges"], own["pre"])
    elif own.get("model") == "llama":
        tokenizer = _sentence_pieces(vocabulary, own["scores"], types, own.get("add_space_prefix", True))
    else:
        return {}, special_ids
    added = [(token, kind) for token, kind in zip(tokens, types) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, special=kind != USER_DEFINED, normalized=False) for token, kind in added])

    settings: dict[str, Any] = {name: tokens[own[key]] for name, key in _SPECIAL_TOKENS.items() if key in own}
    if own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in _LLAMA3):
        first = {"id": "first", "ids": [own["bos_token_id"]], "tokens": [settings["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", "first $A first $B", [first])
    if templates := _chat_templates(metadata):
        settings["chat_template"] = templates
    return {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": settings}, special_ids


def _chat_templates(metadata: dict[str, Any]) -> list[dict[str, str]]:
    """The default has the key `tokenizer.chat_template`, and any other has its name after that."""
    templates = []
    for key, source in metadata.items():
        if key == "tokenizer.chat_template" or key.startswith("tokenizer.chat_template."):
            name = key.partition("chat_template.")[2] or "default"
            templates.append({"name": name, "template": source})
    return templates


def _byte_level(vocabulary: dict[str, int], merges: list[str], split: str) -> Tokenizer:
    pairs = [(first, second) for first, second in (merge.split(" ") for merge in merges)]
    tokenizer = Tokenizer(_bpe(vocabulary, pairs, ignore_merges=split in _LLAMA3))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[split]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.normalizer = normalizers.NFC() if split in _QWEN2 else None
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(vocabulary: dict[str, int], scores: list[float], types: list[int], prefix: bool) -> Tokenizer:
    """SentencePiece joins whichever neighbours make the piece of highest score, which is a list of merges."""
    pieces = {token for token, i in vocabulary.items() if types[i] == NORMAL}
    best_first = sorted(pieces, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
    halves = ((token[:i], token[i:]) for token in best_first for i in range(1, len(token)))
    pairs = [(first, second) for first, second in halves if first in pieces and second in pieces]
    tokenizer = Tokenizer(_bpe(vocabulary, pairs, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if prefix else "never", split=False)
    strip = [decoders.Strip(" ", left=1)] if prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _bpe(vocabulary: dict[str, int], pairs: list[tuple[str, str]], **options: bool) -> Any:
    if any(token not in vocabulary for first, second in pairs for token in (first, second, first + second)):
        raise ValueError("a merge is of tokens that the vocabulary lacks")
    return models.BPE(vocabulary, pairs, **options)
