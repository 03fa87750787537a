"""Finds where a tokenizer lets a text be cut, so that the pieces' ids, joined, are the whole text's ids.

A cut lies between two characters, of one of three kinds:

- A printable ASCII character and a space, as in prose and code.
- A letter and a digit, as in base64 and hexadecimal.
- A letter and a full-width punctuation mark, as in Chinese and Japanese.

It is safe if every stage of the tokenizer treats the two sides independently:

- Unicode normalization does: the right character never joins what precedes it, and the left one stays as it is.
- Added tokens do, unless one holds both characters, or looks at its neighbours.
- The pre-tokenizer does if it always splits there, and neither side's splits depend on the other side.
- Without such a split, BPE does if no token of the vocabulary spans the cut, since no merge can then cross it.

Anything that is not known to be safe gets no cuts.
"""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import tokenizers

Stage = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json describes it


class _Kind(NamedTuple):
    """A kind of cut."""

    lefts: str  # the inside of a regex's character class
    rights: str  # each character that may open the next piece


_LETTERS = "A-Za-z\u4e00-\u9fa5\u3041-\u3096\u30a1-\u30fa"  # Latin, Han, hiragana and katakana
_BEFORE_SPACE = _Kind("!-~", " ")
_BEFORE_DIGIT = _Kind(_LETTERS, "0123456789")
_BEFORE_PUNCTUATION = _Kind(_LETTERS, "，。、；：！？")
_ALL_KINDS = [_BEFORE_SPACE, _BEFORE_DIGIT, _BEFORE_PUNCTUATION]

_COMPOSED_FORMS = {"NFC", "NFKC"}
_UNICODE_FORMS = _COMPOSED_FORMS | {"NFD", "NFKD"}
_SPACE = "▁"  # as SentencePiece spells it
_SPELLS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_MERGED_BYTE = re.compile(r"<0x[0-9A-F]{2}>.|.<0x[0-9A-F]{2}>")

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_UPPER_BUT_HAN, _LOWER_BUT_HAN = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = [
    r"[\p{Han}]+",
    f"{_LEADER}{_UPPER_BUT_HAN}*{_LOWER_BUT_HAN}+{_CONTRACTIONS}?",
    f"{_LEADER}{_UPPER_BUT_HAN}+{_LOWER_BUT_HAN}*{_CONTRACTIONS}?",
]
KIMI_PATTERN = "|".join([*_KIMI_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])

# The branches of published splitting patterns. None can match across a cut of any of the three kinds, none
# looks behind, and the only one that looks ahead does so after whitespace, which never ends a piece.
_LOCAL_BRANCHES = [
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", _CONTRACTIONS),
    *(r" ?\p{L}+", _LEADER + r"\p{L}+", _LEADER + r"[\p{L}\p{M}]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"),
    *(
        _LEADER + word + ending
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", _CONTRACTIONS + "?")
    ),
    *_KIMI_WORDS,
    *(r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+"),
    *(
        marks + ending
        for marks in (r" ?[^\s\p{L}\p{N}]+", r" ?[^\s\p{L}\p{M}\p{N}]+", r" ?[\p{P}\p{S}]+")
        for ending in ("", r"[\r\n]*", r"[\r\n/]*")
    ),
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
_BRANCH = "(?:" + "|".join(map(re.escape, _LOCAL_BRANCHES)) + ")"
_LOCAL_PATTERN = re.compile(rf"{_BRANCH}(?:\|{_BRANCH})*")
# A pattern that has one of these matches any letter.
_WORD_BRANCHES = (r"\p{L}+", r"[\p{L}\p{M}]+", f"{_UPPER}*{_LOWER}+", "|".join(_KIMI_WORDS))


def find_cuts(backend: tokenizers.Tokenizer) -> re.Pattern[str] | None:
    """A pattern whose matches start at safe cuts, or None if this tokenizer has none."""
    if isinstance(backend.model, tokenizers.models.BPE) and backend.model.dropout:
        return None
    kinds, merged_tokens = _candidates(backend)
    added_tokens = backend.get_added_tokens_decoder().values()
    if any(token.single_word for token in added_tokens):  # such a token looks at the characters around it
        starts_with_space = any(token.single_word and token.content.startswith(" ") for token in added_tokens)
        kinds = [kind for kind in kinds if kind is _BEFORE_SPACE and not starts_with_space]
    if not kinds:
        return None
    tokens = "\n".join([*merged_tokens, *_spellings(backend, added_tokens)]).replace(_SPACE, " ")
    rights = "".join(kind.rights for kind in kinds)
    checks = "|".join(_lookbehind(kind, tokens) for kind in kinds)
    return re.compile(f"[{rights}](?:{checks})")  # a pattern that opens with a class is searched for fastest


def _candidates(backend: tokenizers.Tokenizer) -> tuple[list[_Kind], list[str]]:
    """The kinds of cut that the stages allow, and the vocabulary if only its merges keep the sides apart."""
    normalizers, splitters = _stages(backend)
    forms = {stage["type"] for stage in normalizers}
    if normalizers == [_SPELLS_SPACES] and all(stage.get("pattern") == {"String": " "} for stage in splitters):
        return _kinds_by_merges(backend, _ALL_KINDS)  # Gemma's, which splits at spaces once none is left
    if not forms <= _UNICODE_FORMS:
        return [], []
    for index, stage in enumerate(splitters):
        name = stage["type"]
        later = splitters[index + 1 :]
        pattern = _local_pattern(stage) if name == "Split" else ""
        if name == "Metaspace" and not stage["split"]:
            is_last = not later and stage["replacement"] == _SPACE
            return _kinds_by_merges(backend, [_BEFORE_SPACE] if is_last else [])
        splits_like_gpt2 = name == "ByteLevel" and stage["use_regex"]
        if name == "Metaspace" or splits_like_gpt2 or pattern.endswith(r"|\s+"):
            # Later stages see the same splits either way. Only Metaspace asks where in the text a split lies.
            if any(other["type"] == "Metaspace" for other in later):
                return [], []
            ends_words = splits_like_gpt2 or any(branch in pattern for branch in _WORD_BRANCHES)
            adds_space = any(other.get("add_prefix_space") for other in splitters)
            keeps_letters = forms <= _COMPOSED_FORMS  # the other forms part a kana from its voicing mark
            if ends_words and keeps_letters and not adds_space:
                return _ALL_KINDS, []
            return [_BEFORE_SPACE], []
        if name != "Digits" and not pattern:
            break
    return [], []


def _stages(backend: tokenizers.Tokenizer) -> tuple[list[Stage], list[Stage]]:
    """The normalizers and the pre-tokenizers. They are serialized from a copy without the large vocabulary."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    empty.normalizer = backend.normalizer
    empty.pre_tokenizer = backend.pre_tokenizer
    described = json.loads(empty.to_str())
    return _flatten(described["normalizer"], "normalizers"), _flatten(described["pre_tokenizer"], "pretokenizers")


def _flatten(stage: Stage | None, key: str) -> list[Stage]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [leaf for part in stage[key] for leaf in _flatten(part, key)]


def _local_pattern(split: Stage) -> str:
    """The Split stage's pattern if it is made of known branches, or else an empty string."""
    pattern = split["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    is_local = split["behavior"] == "Isolated" and not split["invert"] and _LOCAL_PATTERN.fullmatch(pattern)
    return pattern if is_local else ""


def _kinds_by_merges(backend: tokenizers.Tokenizer, kinds: list[_Kind]) -> tuple[list[_Kind], list[str]]:
    """The kinds that BPE alone can keep apart, and the vocabulary to check for tokens that span a cut."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE):
        return [], []
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix:
        return [], []
    vocabulary = backend.get_vocab(with_added_tokens=False)
    if _MERGED_BYTE.search("\n".join(vocabulary)):  # a token's spelling would not show what it spans
        return [], []
    # An unknown character on the right could be fused with one on the left.
    known = [kind for kind in kinds if all(right in vocabulary for right in kind.rights.replace(" ", _SPACE))]
    return known, list(vocabulary)


def _spellings(backend: tokenizers.Tokenizer, added_tokens: Iterable[tokenizers.AddedToken]) -> list[str]:
    """The text that each added token takes, with the space that it strips."""
    spellings = []
    for token in added_tokens:
        content = token.content
        if token.normalized and backend.normalizer:
            content = backend.normalizer.normalize_str(content)
        spellings.append(content + " " if token.rstrip else content)
    return spellings


def _lookbehind(kind: _Kind, tokens: str) -> str:
    """A regex lookbehind that matches just past the right character of a cut that none of `tokens` spans."""
    rights = re.escape(kind.rights + unicodedata.normalize("NFKC", kind.rights))
    spanned = "".join(sorted(set(re.findall(f"(.)(?=[{rights}])", tokens))))
    check = f"(?<=[{kind.lefts}][{kind.rights}])"
    return f"{check}(?<![{re.escape(spanned)}].)" if spanned else check
