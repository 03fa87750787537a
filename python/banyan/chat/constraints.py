"""Builds the grammar of an answer or a reply, and refuses what cannot be enforced."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from banyan.chat import schemas
from banyan.chat.conversation import OutputFormat, Tool
from banyan.chat.markup import Markup
from banyan.chat.tool_grammar import ReplyRules, reply_grammar
from banyan.grammar.checker import Checker, SlowGrammar
from banyan.grammar.compiler import GrammarError, check_depth, compile_format
from banyan.grammar.keywords import variants
from banyan.protocol.messages import RequestError

_SECONDS_FOR_TOOLS = 10
_QUICK_SECONDS_FOR_TOOLS = 1
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_MAY_ADD_KEYS = ("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "allOf", "$ref")


class Constraints:
    """Any thread may call it. Its methods block while a grammar compiles, so the server wraps each call in a Recipe.

    With `quick`, they raise SlowGrammar instead of taking long.
    """

    def __init__(self, checker: Checker, whitespace: str | None) -> None:
        self._checker = checker
        self._whitespace = whitespace

    def answer(self, output_format: OutputFormat, quick: bool) -> str:
        kind = output_format.kind
        spec = output_format.spec
        param = output_format.param
        whitespace = self._whitespace if output_format.whitespace is None else output_format.whitespace
        try:
            for grammar in compile_format(kind, spec, whitespace, output_format.strict):
                try:
                    return self._checked(grammar, quick)
                except GrammarError as error:
                    fault = error
            raise fault
        except GrammarError as error:
            raise RequestError(f"`{param}` cannot be enforced: {error}", param) from error

    def reply(self, rules: ReplyRules, tools: Sequence[Tool], markup: Markup, quick: bool) -> str:
        """`tools` are those that may be called."""

        def attempt(rules: ReplyRules, parameters: dict[str, dict[str, Any]]) -> str:
            grammar = reply_grammar(replace(rules, tools=parameters), markup)
            return grammar if grammar == rules.answer else self._checked(grammar, quick)

        def enforceable(tool: Tool) -> dict[str, Any]:
            for schema in _schemas(tool):
                elapsed = time.monotonic() - began
                if quick and elapsed > _QUICK_SECONDS_FOR_TOOLS:
                    raise SlowGrammar
                if elapsed > _SECONDS_FOR_TOOLS:
                    raise GrammarError(f"they take over {_SECONDS_FOR_TOOLS} s to compile. Send fewer or simpler ones.")
                try:
                    attempt(ReplyRules(rules.calls, required=True), {tool.name: schema})
                    return schema
                except GrammarError as error:
                    fault = error
            raise _unenforceable(tool, fault)

        began = time.monotonic()
        try:
            try:  # usually the best schemas all compile. If not, each tool gets the best that does.
                return attempt(rules, {tool.name: next(_schemas(tool)) for tool in tools})
            except GrammarError:
                return attempt(rules, {tool.name: enforceable(tool) for tool in tools})
        except GrammarError as error:
            raise RequestError(f"The tools cannot be enforced: {error}", "tools") from error

    def _checked(self, grammar: str, quick: bool) -> str:
        self._checker.check(grammar, quick)
        return grammar


def _unenforceable(tool: Tool, cause: GrammarError) -> RequestError:
    return RequestError(f"The parameters of the tool {tool.name!r} cannot be enforced: {cause}", "tools")


def _schemas(tool: Tool) -> Iterator[dict[str, Any]]:
    """The schemas that may constrain a tool's arguments, strictest first. A strict tool has only its own."""
    schema = _NO_PARAMETERS if tool.parameters is None else tool.parameters
    try:
        check_depth(schema)
    except GrammarError as error:
        if tool.strict:
            raise _unenforceable(tool, error) from None
        yield {}
        return
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        declared_required = [key for key in required if isinstance(key, str) and key in properties]
        if declared_required == required and schema.keys().isdisjoint(_MAY_ADD_KEYS):
            schema = schema | {"additionalProperties": False}  # a tool has no use for keys that it does not name
        yield from variants(schema, tool.strict)
        if not tool.strict:
            only_types = {key: {"type": sorted(schemas.types(value, schema))} for key, value in properties.items()}
            yield {"properties": only_types, "required": declared_required, "additionalProperties": False}
    else:
        yield from variants(schema, tool.strict)
    if not tool.strict:
        yield {}
