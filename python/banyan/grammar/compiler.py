"""Builds llguidance grammars for JSON, regexes, EBNF and choices."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from banyan.grammar import lark
from banyan.grammar.keywords import rewritten, variants
from banyan.grammar.string_formats import STRING_FORMATS
from banyan.text.surrogates import replace_lone_surrogates
from banyan.text.tokenizer import Tokenizer

MAX_SCHEMA_DEPTH = 64
MAX_SOURCE_CHARACTERS = 100_000  # of a regex or an EBNF grammar
MAX_CHOICES = 50_000
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACE = r"(?:[ \t\r\n]|\\[ trn]|\\x(?:20|0[9aAdD]))"
_WHITESPACE_REGEX = re.compile(rf"(?:{_SPACE}|\[(?:{_SPACE}|\[{_SPACE}+\])+\]|\(\?:|[()|?*+]|\{{\d+,?\d*\}}){{1,200}}+")


class GrammarError(Exception):
    """A constraint that cannot be enforced. Its message completes the sentence "It cannot be enforced: ..."."""


def vocabulary_arguments(tokenizer: Tokenizer, vocab_size: int) -> tuple[str, int, list[int] | None]:
    size = max(vocab_size, tokenizer.backend.get_vocab_size())
    return tokenizer.backend.to_str(), size, list(tokenizer.eos_token_ids) or None


def load_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    """llguidance's view of the tokenizer, which takes a second or two to build. Masks cover at least `vocab_size`."""
    return LLTokenizer(*vocabulary_arguments(tokenizer, vocab_size))


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        nested = [node for node in level if isinstance(node, dict | list)]
        if not nested:
            return
        level = []
        for node in nested:
            level += node.values() if isinstance(node, dict) else node
    raise GrammarError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep.")


def _with_real_dates(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance's dates include the year 0 and a leap day in every year, which clients then fail to read."""
    if schema.get("format") not in ("date", "date-time") or "pattern" in schema:
        return schema
    return schema | {"pattern": f"^(?:{STRING_FORMATS[schema['format']]})$"}


def for_llguidance(schema: Any, whitespace: str | None) -> dict[str, Any]:
    """The schema with our options for llguidance. They replace its own, which could turn enforcement off.

    By default JSON is one line with a space after each comma and colon: then all punctuation is forced text, and a
    model cannot lose itself in whitespace.
    """
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise GrammarError("a JSON schema must be an object.")
    options: dict[str, Any] = _ONE_LINE
    if whitespace == "":
        options = {"whitespace_flexible": False}
    elif whitespace is not None:
        options = {"whitespace_pattern": _only_whitespace(whitespace)}
    return rewritten(schema, _with_real_dates) | {"x-guidance": options}


def for_arguments(schema: Any) -> dict[str, Any]:
    """As `for_llguidance`, for a part of a call. Some models were trained on JSON with spaces, and some without."""
    return for_llguidance(schema, None) | {"x-guidance": _ONE_LINE | {"item_separator": ", ?", "key_separator": ": ?"}}


def _only_whitespace(regex: str) -> str:
    """Any other character would make the output something other than JSON."""
    spaces = regex.replace("\\s", "[ \\t\\r\\n]")
    if not _WHITESPACE_REGEX.fullmatch(spaces):
        raise GrammarError(f"the whitespace pattern {regex[:80]!r} may match only spaces, tabs and line ends.")
    return spaces


def compile_format(kind: str, spec: Any, whitespace: str | None, strict: bool) -> Iterator[str]:
    """The Lark grammar of an output format. For a schema that is not strict, ever looser ones follow."""
    if kind not in ("json_object", "json_schema"):
        yield _compile_text_format(kind, spec)
        return
    schema = {"type": "object"} if kind == "json_object" else _parsed(spec)
    check_depth(schema)
    for variant in variants(schema, strict):
        grammar = lark.Grammar()
        yield grammar.source(grammar.json(for_llguidance(variant, whitespace)))


def _compile_text_format(kind: str, spec: Any) -> str:
    grammar = lark.Grammar()
    if kind == "choice":
        has_valid_length = isinstance(spec, list) and 0 < len(spec) <= MAX_CHOICES
        if not (has_valid_length and all(isinstance(choice, str) for choice in spec)):
            raise GrammarError(f"the choices must be a list of 1 to {MAX_CHOICES:,} strings.")
        return grammar.source(grammar.sequence([lark.one_of(spec)]))
    if not isinstance(spec, str) or len(spec) > MAX_SOURCE_CHARACTERS:
        raise GrammarError(f"it must be a string of at most {MAX_SOURCE_CHARACTERS:,} characters.")
    if kind == "regex":
        return grammar.source(grammar.sequence([lark.pattern(spec) if spec else ""]))
    try:
        return any_to_lark(spec.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # the converter raises nothing more specific
        raise GrammarError(f"it is not valid GBNF or Lark: {str(error)[:300]}") from error


def _parsed(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    repaired = replace_lone_surrogates(schema.encode(errors="backslashreplace"))
    try:
        return json.loads(repaired.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from error


def combine(main: str, **parts: str) -> str:
    """One grammar, in which `main` refers to each part as @name."""
    named = [{"name": name, "lark_grammar": source} for name, source in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": main}, *named]}, ensure_ascii=False)
