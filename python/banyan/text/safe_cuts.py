"""Finds where a tokenizer lets a text be cut, so that the pieces' ids, joined, are the whole text's ids.

A cut lies between a printable ASCII character and a space, and the space opens the next piece. It is
safe if every stage of the tokenizer treats the two sides independently:

- Unicode normalization does: a space never joins what precedes it, and ASCII stays as it is.
- Added tokens do, unless one holds that character and a space, or strips the space after it.
- The pre-tokenizer does if it always splits there, and neither side's splits depend on the other side.
- Without such a split, BPE does if no token of the vocabulary spans the cut, since no merge can then cross it.

Anything that is not known to be safe gets no cuts.
"""

import json
import re
from typing import Any

import tokenizers

_PRINTABLE = frozenset(map(chr, range(0x21, 0x7F)))
_UNICODE_FORMS = {"NFC", "NFD", "NFKC", "NFKD"}
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEADER = r"[^\r\n\p{L}\p{N}]?"

# The branches of published splitting patterns. None can match a space after a printable character, none
# looks behind, and the only one that looks ahead does so after whitespace, which never ends a piece.
_LOCAL_BRANCHES = [
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", _CONTRACTIONS),
    *(r" ?\p{L}+", _LEADER + r"\p{L}+", _LEADER + r"[\p{L}\p{M}]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"),
    *(
        _LEADER + word + ending
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", _CONTRACTIONS + "?")
    ),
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


def find_cuts(backend: tokenizers.Tokenizer) -> re.Pattern[str] | None:
    """A pattern whose matches start at safe cuts, or None if this tokenizer has none."""
    if any(stage["type"] not in _UNICODE_FORMS for stage in _stages(backend.normalizer, "normalizers")):
        return None
    if isinstance(backend.model, tokenizers.models.BPE) and backend.model.dropout:
        return None
    lefts = _allowed_by_splitting(backend) & _allowed_by_added_tokens(backend)
    return re.compile(f" (?<=[{re.escape(''.join(sorted(lefts)))}] )") if lefts else None


def _stages(component: Any, key: str) -> list[dict[str, Any]]:
    def flatten(stage: dict[str, Any]) -> list[dict[str, Any]]:
        return [leaf for part in stage[key] for leaf in flatten(part)] if stage["type"] == "Sequence" else [stage]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _allowed_by_added_tokens(backend: tokenizers.Tokenizer) -> frozenset[str]:
    barred = set()
    for token in backend.get_added_tokens_decoder().values():
        content = token.content
        if token.normalized and backend.normalizer:
            content = backend.normalizer.normalize_str(content)
        if token.single_word and content.startswith(" "):  # it looks at the character before the cut
            return frozenset()
        barred.update(re.findall("(.)(?= )", content + " " * token.rstrip))
    return _PRINTABLE - barred


def _allowed_by_splitting(backend: tokenizers.Tokenizer) -> frozenset[str]:
    stages = _stages(backend.pre_tokenizer, "pretokenizers")
    for index, stage in enumerate(stages):
        kind, later = stage["type"], stages[index + 1 :]
        pattern = _local_pattern(stage) if kind == "Split" else ""
        if kind == "Metaspace" and not stage["split"]:
            return frozenset() if later else _allowed_by_merges(backend, stage["replacement"])
        if kind == "Metaspace" or (kind == "ByteLevel" and stage["use_regex"]) or pattern.endswith(r"|\s+"):
            # Later stages see the same splits either way. Only Metaspace asks where in the text a split lies.
            return frozenset() if any(other["type"] == "Metaspace" for other in later) else _PRINTABLE
        if kind != "Digits" and not pattern:
            break
    return frozenset()


def _local_pattern(split: dict[str, Any]) -> str:
    """The Split stage's pattern if it is made of known branches, or else an empty string."""
    pattern = split["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    is_local = split["behavior"] == "Isolated" and not split["invert"] and _LOCAL_PATTERN.fullmatch(pattern)
    return pattern if is_local else ""


def _allowed_by_merges(backend: tokenizers.Tokenizer, space: str) -> frozenset[str]:
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE):
        return frozenset()
    vocabulary = backend.get_vocab(with_added_tokens=False)
    if model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix or space not in vocabulary:
        return frozenset()
    spanned = re.findall(f"(.)(?={re.escape(space)})", "\n".join(vocabulary))
    return frozenset(left for left in _PRINTABLE.difference(spanned) if left in vocabulary)
