"""Builds each distinct grammar once, and refuses what cannot be enforced."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import msgspec

from banyan.chat import schemas
from banyan.chat.conversation import OutputFormat, Tool
from banyan.chat.markup import Markup
from banyan.chat.tool_grammar import ReplyRules, reply_grammar
from banyan.grammar.checker import Checker
from banyan.grammar.compiler import GrammarError, check_depth, compile_format
from banyan.protocol.messages import RequestError

_CACHED_GRAMMARS = 256
_SECONDS_FOR_TOOLS = 10
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_MAY_ADD_KEYS = ("additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "allOf", "$ref")


class Constraints:
    """Any thread may call it. Requests that bring the same new grammar together wait for one build."""

    def __init__(self, checker: Checker, whitespace: str | None) -> None:
        self._checker, self._whitespace = checker, whitespace
        self._built: OrderedDict[bytes, Future[str | tuple[str, str | None]]] = OrderedDict()
        self._lock = threading.Lock()

    def answer(self, output_format: OutputFormat) -> str:
        kind, spec, param = output_format.kind, output_format.spec, output_format.param
        whitespace = self._whitespace if output_format.whitespace is None else output_format.whitespace

        def build() -> str:
            try:
                return self._checked(compile_format(kind, spec, whitespace))
            except GrammarError as error:
                raise RequestError(f"`{param}` cannot be enforced: {error}", param) from error

        return self._once(output_format, build, param)

    def reply(self, rules: ReplyRules, tools: Sequence[Tool], markup: Markup) -> str:
        """`tools` are those that may be called. Formats and their markup are fixed for the model's life."""
        return self._once((rules, tools), lambda: self._reply(rules, tools, markup), "tools")

    def _reply(self, rules: ReplyRules, tools: Sequence[Tool], markup: Markup) -> str:
        def attempt(rules: ReplyRules, parameters: dict[str, dict[str, Any]]) -> str:
            for schema in parameters.values():
                check_depth(schema)
            grammar = reply_grammar(replace(rules, tools=parameters), markup)
            return grammar if grammar == rules.answer else self._checked(grammar)

        def enforceable(tool: Tool) -> dict[str, Any]:
            for schema in _schemas(tool):
                if time.monotonic() > deadline:
                    raise GrammarError(f"they take over {_SECONDS_FOR_TOOLS} s to compile. Send fewer or simpler ones.")
                try:
                    attempt(ReplyRules(rules.calls, required=True), {tool.name: schema})
                    return schema
                except GrammarError as error:
                    fault = error
            raise RequestError(f"The parameters of the tool {tool.name!r} cannot be enforced: {fault}", "tools")

        deadline = time.monotonic() + _SECONDS_FOR_TOOLS
        try:
            try:
                return attempt(rules, {tool.name: _schemas(tool)[0] for tool in tools})
            except GrammarError:
                return attempt(rules, {tool.name: enforceable(tool) for tool in tools})
        except GrammarError as error:
            raise RequestError(f"The tools cannot be enforced: {error}", "tools") from error

    def _checked(self, grammar: str) -> str:
        self._checker.check(grammar)
        return grammar

    def _once(self, source: object, build: Callable[[], str], param: str) -> str:
        """A refusal is remembered too, so a client that retries a slow grammar pays for it once."""
        try:
            key = hashlib.sha256(msgspec.json.encode(source)).digest()
        except (RecursionError, UnicodeError) as error:
            raise RequestError(f"`{param}` is nested too deeply, or is not valid Unicode.", param) from error
        with self._lock:
            known = self._built.pop(key, None)
            self._built[key] = future = known or Future()
            if len(self._built) > _CACHED_GRAMMARS:
                self._built.popitem(last=False)
        if known is None:
            try:
                future.set_result(build())
            except RequestError as error:
                future.set_result((error.message, error.param))
            except BaseException as error:  # no fault of the grammar's, so the next request tries again
                with self._lock:
                    self._built.pop(key, None)
                future.set_exception(error)
        outcome = future.result()
        if isinstance(outcome, tuple):
            raise RequestError(*outcome)
        return outcome


def _schemas(tool: Tool) -> list[dict[str, Any]]:
    """What to hold a tool's arguments to, best first. Only a strict tool's schema is a promise."""
    schema = tool.parameters
    if schema is None:
        return [_NO_PARAMETERS]
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return [schema] if tool.strict else [schema, {}]
    named = [key for key in required if isinstance(key, str) and key in properties]
    if named == required and schema.keys().isdisjoint(_MAY_ADD_KEYS):  # a tool has no use for keys it does not name
        schema = schema | {"additionalProperties": False}
    if tool.strict:
        return [schema]
    typed = {key: {"type": sorted(schemas.types(value, schema))} for key, value in properties.items()}
    return [schema, {"properties": typed, "required": named}, {}]
