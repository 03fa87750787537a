"""Tokenizers from files that only rank byte strings, as tiktoken does: Mistral's tekken.json and Kimi's tiktoken.model.

tiktoken joins whichever neighbours make the token of lowest rank. That is BPE with a merge for each cut of a token.
"""

import base64
from pathlib import Path
from typing import Annotated, Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from banyan.hub.checkpoint import read_json
from banyan.text.safe_cuts import KIMI_PATTERN
from banyan.text.vocabulary import byte_level_alphabet

MAX_SPECIAL_TOKENS = 1 << 16  # Mistral's files have 1,000
KIMI_RESERVED = 256  # ids after the ranks. tokenizer_config.json names some of them.
# Before tekken.json listed its special tokens, they were these.
FIRST_TEKKEN_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int  # with the special tokens. The file ranks more tokens than the model has.
    default_num_special_tokens: Annotated[int, msgspec.Meta(le=MAX_SPECIAL_TOKENS)]


class _TekkenToken(msgspec.Struct):
    rank: int
    token_bytes: bytes  # in base64


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def read_tekken(path: Path) -> Tokenizer:
    """The special tokens have the first ids, and a text opens with <s>."""
    tekken = msgspec.convert(read_json(path), _Tekken)
    config = tekken.config
    named = dict(enumerate(FIRST_TEKKEN_TOKENS))
    if tekken.special_tokens is not None:
        named = {token.rank: token.token_str for token in tekken.special_tokens}
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config.default_num_special_tokens)]
    ranked = config.default_vocab_size - len(special)
    ranks = {token.token_bytes: token.rank for token in tekken.vocab if token.rank < ranked}
    tokenizer = _from_ranks(ranks, config.pattern, first_tokens=special)
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", special.index("<s>"))])
    return tokenizer


def read_tiktoken(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """The pattern is in the checkpoint's own code, which never runs. Kimi's checkpoints all have the same one."""
    lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    tokenizer = _from_ranks(ranks, KIMI_PATTERN, first_tokens=[])
    declared = settings.get("added_tokens_decoder") or {}
    reserved = []
    for token_id in range(len(ranks), len(ranks) + KIMI_RESERVED):
        entry = declared.get(str(token_id), f"<|reserved_token_{token_id}|>")
        entry = {"content": entry} if isinstance(entry, str) else entry
        reserved.append(AddedToken(entry["content"], special=entry.get("special", True), normalized=False))
    tokenizer.add_tokens(reserved)
    if tokenizer.get_vocab_size() != len(ranks) + KIMI_RESERVED:  # every later token would have the wrong id
        raise ValueError("`added_tokens_decoder` in its settings has a token that is empty or repeated")
    return tokenizer


def _from_ranks(ranks: dict[bytes, int], pattern: str, first_tokens: list[str]) -> Tokenizer:
    if sorted(ranks.values()) != list(range(len(ranks))) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise ValueError("its ranks must run from 0 without a gap, and cover every byte")
    spelling = {byte: character for character, byte in byte_level_alphabet().items()}
    tokens = [token.decode("latin-1").translate(spelling) for token in sorted(ranks, key=ranks.__getitem__)]
    known = set(tokens)
    merges = [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    vocabulary = {token: token_id for token_id, token in enumerate([*first_tokens, *tokens])}
    if len(vocabulary) < len(first_tokens) + len(tokens):
        raise ValueError("two of its tokens have the same text")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
