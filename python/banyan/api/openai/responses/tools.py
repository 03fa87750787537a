"""The tools of a request. The model knows only functions, so each kind of tool is given to it as one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from cachetools.func import lru_cache

from banyan.api.body import Items, Json, JsonObject, Label, missing_field
from banyan.chat.conversation import Tool
from banyan.frontend.validator import check_size
from banyan.grammar.compiler import MAX_SOURCE_CHARACTERS, GrammarError
from banyan.grammar.lark_regex import lark_to_regex
from banyan.protocol.messages import RequestError

SEARCH = "tool_search"  # the type of that tool, and the model's name for it
INPUT = "input"  # the one parameter of a custom tool's function

MAX_GRAMMARS = 64

_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "programmatic_tool_calling")
_DEFAULT_NAMESPACE = "functions"
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a function. It knows no namespaces."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def is_hosted(tool_type: str) -> bool:
    """Whether OpenAI's servers would run it. Types may have a suffix, as in web_search_preview."""
    return tool_type.startswith(_HOSTED)


@lru_cache(maxsize=MAX_GRAMMARS)  # an agent sends the same grammars with every request
def _anchored_regex(syntax: str, definition: str) -> str:
    regex = lark_to_regex(definition) if syntax == "lark" else definition
    return f"^(?:{regex})$"


class InputFormat(JsonObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def pattern(self, where: str) -> str:
        if self.syntax is None or self.definition is None:
            param = f"{where}.syntax" if self.syntax is None else f"{where}.definition"
            raise missing_field(param)
        try:
            if len(self.definition) > MAX_SOURCE_CHARACTERS:
                raise GrammarError(f"it has over {MAX_SOURCE_CHARACTERS:,} characters.")
            return _anchored_regex(self.syntax, self.definition)
        except GrammarError as error:
            raise RequestError(f"`{where}.definition` cannot be enforced: {error}", f"{where}.definition") from None


@dataclass(frozen=True)
class OfferedTool:
    """A tool that the client runs."""

    spec: "SingleTool"
    namespace: str | None
    shown: Tool  # as the prompt describes it
    enforced: Tool  # as the grammar and the parser know it


class SingleTool(JsonObject):
    type: str = "function"
    name: Label | None = None  # a namespace's is repeated in the name of each of its tools
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None
    execution: Literal["server", "client"] | None = None

    def is_hosted(self) -> bool:
        return is_hosted(self.type) or (self.type == SEARCH and self.execution != "client")

    def offer(self, namespace: str | None, where: str) -> OfferedTool:
        if self.type == SEARCH:
            search = Tool(SEARCH, self.description or "Finds more tools.", self.parameters or _QUERY)
            return OfferedTool(self, None, search, search)
        if self.type not in ("function", "custom"):
            message = f"`{where}.type` is {self.type[:40]!r}. Offer it as a `function` or a `custom` tool."
            raise RequestError(message, f"{where}.type")
        if self.name is None:
            raise RequestError(f"`{where}.name` is required. Here it stands beside `type`.", f"{where}.name")
        tool = Tool(full_name(namespace, self.name), self.description, self.parameters, bool(self.strict))
        if self.type == "function":
            return OfferedTool(self, namespace, tool, tool)
        shown, enforced = self._custom(tool, f"{where}.format")
        return OfferedTool(self, namespace, shown, enforced)

    def _custom(self, tool: Tool, where: str) -> tuple[Tool, Tool]:
        """A custom tool is a function of one string. The model reads its grammar, and is held to it as a pattern."""
        tool = replace(tool, parameters=_input_schema({"description": "The tool's whole input, as plain text."}))
        if self.format is None or self.format.type == "text":
            return tool, tool
        pattern = self.format.pattern(where)
        notation = "Lark grammar" if self.format.syntax == "lark" else "regular expression"
        rule = f"`{INPUT}` must match this {notation}:\n{self.format.definition}"
        shown = replace(tool, description=f"{tool.description}\n\n{rule}" if tool.description else rule)
        return shown, replace(tool, parameters=_input_schema({"pattern": pattern}), strict=True)

    def echo(self) -> Json:
        if self.type == "function":
            required = {"description": self.description, "parameters": self.parameters, "strict": bool(self.strict)}
            return self.model_dump(exclude_none=True, include={"type", "name", "defer_loading"}) | required
        fields = self.model_dump(exclude_none=True, exclude={"tools", "parameters"})
        return fields | {"parameters": self.parameters} if self.parameters else fields


def _input_schema(keywords: Json) -> Json:
    return {"type": "object", "properties": {INPUT: {"type": "string", **keywords}}, "required": [INPUT]}


class ResponsesTool(SingleTool):
    """A tool, or a namespace of them."""

    tools: Items[SingleTool] = []

    def echo(self) -> Json:
        if self.type != "namespace":
            return super().echo()
        tools = echo_tools(self.tools)
        return {"type": "namespace", "name": self.name or "", "description": self.description or "", "tools": tools}


def check_grammars(specs: Iterable[ResponsesTool], param: str) -> None:
    """A short grammar can take a tenth of a second to read."""
    formats = [tool.format for spec in specs for tool in (spec, *spec.tools) if tool.format]
    check_size(len({each.definition for each in formats}), MAX_GRAMMARS, "different grammars", param)


def echo_tools(specs: Iterable[SingleTool]) -> list[Json]:
    return [spec.echo() for spec in specs if not spec.is_hosted()]


def offers(specs: Iterable[ResponsesTool], where: str) -> Iterator[OfferedTool]:
    """Hosted tools are left out, since this server runs none."""
    for index, spec in enumerate(specs):
        if spec.type == "namespace":
            for inner, member in enumerate(spec.tools):
                yield member.offer(spec.name, f"{where}[{index}].tools[{inner}]")
        elif not spec.is_hosted():
            yield spec.offer(None, f"{where}[{index}]")


def offers_in(item: Json, where: str) -> list[OfferedTool]:
    """The tools of a stored `additional_tools` or `tool_search_output` item."""
    return list(offers(_specs_in(item), f"{where}.tools"))


def _specs_in(item: Json) -> Iterator[ResponsesTool]:
    return map(ResponsesTool.model_validate, item.get("tools", ()))


def _newest(batches: list[list[OfferedTool]]) -> list[OfferedTool]:
    """The tools of all batches, but for those that a later batch defines again."""
    last_batch = {offer.shown.name: index for index, batch in enumerate(batches) for offer in batch}
    return [offer for index, batch in enumerate(batches) for offer in batch if last_batch[offer.shown.name] == index]


class ResponsesToolset:
    """The request's tools, and those that its items add."""

    def __init__(self, specs: list[ResponsesTool], items: list[tuple[Json, str]]) -> None:
        check_grammars((spec for item, _ in items for spec in _specs_in(item)), "input")  # with those of stored turns
        batches = [list(offers(specs, "tools"))]  # of those that the top of the prompt may list
        late: list[OfferedTool] = []  # those that are described where an item loads them
        self.opening_items: set[str] = set()  # the ids of the items whose tools the top of the prompt lists
        has_tools = bool(batches[0])
        has_answered = False
        for item, where in items:
            has_answered |= item.get("role") == "assistant" or "call_id" in item or item["type"] == "reasoning"
            if "tools" not in item:
                continue
            # Tools that come before the model's first turn are listed at the top. So are later ones if there are no
            # others, since a template explains how to call tools only if it has some to list.
            if item["type"] == "additional_tools" and not (has_answered and has_tools):
                batches.append(offers_in(item, where))
                has_tools |= bool(batches[-1])
                self.opening_items.add(item["id"])
            else:
                late += offers_in(item, where)
        initial = _newest(batches)
        can_search = any(offer.spec.type == SEARCH for offer in initial)
        self._listed = [offer for offer in initial if not (can_search and offer.spec.defer_loading)]
        self._deferred = {offer.shown.name: offer for offer in initial if can_search and offer.spec.defer_loading}
        self._late = {offer.shown.name: offer for offer in late}
        self._by_name = {offer.shown.name: offer for offer in initial} | self._late

    def find(self, name: str) -> OfferedTool | None:
        return self._by_name.get(name)

    def demand(self, name: str) -> None:
        """A deferred tool that `tool_choice` names cannot wait to be found."""
        offer = self._deferred.pop(name, None)
        if offer and name not in self._late:
            self._listed.append(offer)

    def listed(self) -> list[Tool]:
        """The tools that the template lists at the top of the prompt."""
        return [offer.shown for offer in self._listed or self._late.values()]

    def callable(self) -> list[Tool]:
        """The tools that the reply may call."""
        current = [offer for offer in self._listed if offer.shown.name not in self._late]
        return [offer.enforced for offer in (*current, *self._late.values())]
