"""Input items: from the many ways that clients write them to the one form that is stored."""

from collections.abc import Iterator
from typing import Any, Literal

import orjson

from banyan.api.body import Items, Json, JsonObject
from banyan.api.openai.responses.parts import Part, stored_output, stored_parts
from banyan.api.openai.responses.tools import ResponsesTool, check_grammars, echo_tools, is_hosted, offers
from banyan.api.service import Service
from banyan.api.text_files import load_uploads
from banyan.protocol.messages import RequestError

MAX_ITEMS = 50_000

ID_PREFIXES = {
    "message": "msg",
    "agent_message": "amsg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
    "configuration_update": "cfg",
}


class EffortUpdate(JsonObject):
    effort: str | None = None


class Item(JsonObject):
    """The fields of every type of item. Which of them are required depends on the type."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    author: str | None = None
    recipient: str | None = None
    summary: Items[Part] | None = None
    encrypted_content: str | None = None
    reasoning: EffortUpdate | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | Items[Part] | None = None
    execution: Literal["server", "client"] | None = None
    tools: Items[ResponsesTool] | None = None

    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and self.role is None else "message")

    def files(self) -> Iterator[Part]:
        for parts in (self.content, self.output):
            if isinstance(parts, list):
                yield from (part for part in parts if part.type == "input_file")

    def stored(self, where: str) -> Json:
        """The item as it is listed, though it may still lack an id."""
        status = "incomplete" if self.status == "incomplete" else "completed"
        return {"id": self.id, "type": self.kind(), "status": status} | self._own_fields(where)

    def _own_fields(self, where: str) -> Json:
        match self.kind():
            case "message":
                text_type = "output_text" if self.require("role", where) == "assistant" else "input_text"
                return {"role": self.role, "content": self._content(text_type, where)}
            case "agent_message":
                return self._required(where, "author", "recipient") | {"content": self._content("input_text", where)}
            case "reasoning":
                return self._optional("encrypted_content") | {
                    "summary": stored_parts(self.summary or [], "summary_text", f"{where}.summary"),
                    "content": stored_parts(self.content or [], "reasoning_text", f"{where}.content"),
                }
            case "function_call":
                if not isinstance(self.require("arguments", where), str):
                    raise RequestError(f"`{where}.arguments` must be a valid string.", f"{where}.arguments")
                return self._required(where, "call_id", "name", "arguments") | self._optional("namespace")
            case "custom_tool_call":
                return self._required(where, "call_id", "name", "input") | self._optional("namespace")
            case "function_call_output" | "custom_tool_call_output":
                output = stored_output(self.require("output", where), f"{where}.output")
                if self.kind() == "function_call_output":  # a client may give one that no call asked for
                    return self._optional("call_id") | {"output": output}
                return self._required(where, "call_id") | {"output": output}
            case "tool_search_call":
                check_writable(self.arguments, f"{where}.arguments")
                return self._search() | {"arguments": self.arguments}
            case "tool_search_output":
                return self._search() | {"tools": self._tools(where)}
            case "additional_tools":
                return {"role": "developer", "tools": self._tools(where)}
            case "configuration_update":
                return {"reasoning": {"effort": self.reasoning and self.reasoning.effort}}
        known = ", ".join([*ID_PREFIXES, "item_reference"])
        raise RequestError(f"`{where}.type` is {self.kind()[:40]!r}, and must be one of {known}.", f"{where}.type")

    def _required(self, where: str, *names: str) -> Json:
        return {name: self.require(name, where) for name in names}

    def _optional(self, name: str) -> Json:
        return self.model_dump(include={name}, exclude_none=True)

    def _content(self, text_type: str, where: str) -> list[Json]:
        return stored_parts(self.require("content", where), text_type, f"{where}.content")

    def _search(self) -> Json:
        return {"call_id": self.call_id, "execution": self.execution or "client"}

    def _tools(self, where: str) -> list[Json]:
        list(offers(self.require("tools", where), f"{where}.tools"))  # a faulty tool is refused before it is stored
        tools = echo_tools(self.tools or [])
        check_writable(tools, f"{where}.tools")
        return tools


def check_writable(value: Any, param: str) -> None:
    """JSON is read to a greater depth than it is written."""
    try:
        orjson.dumps([[[[value]]]])  # as deep as it lies in a batch's output
    except orjson.JSONEncodeError:
        raise RequestError(f"`{param}` is nested more than 250 levels deep.", param) from None


async def read_items(service: Service, given: list[Item], param: str) -> list[tuple[Json, str]]:
    """Each item in its stored form, with its path in the body. Items of hosted tools are left out."""
    check_grammars((spec for item in given for spec in item.tools or ()), param)
    referenced = await _follow_references(service, given, param)
    await load_uploads(service, (file for item in given for file in item.files()))

    def read() -> list[tuple[Json, str]]:
        items = []
        for index, item in enumerate(given):
            if not is_hosted(item.kind()):
                where = f"{param}[{index}]"
                items.append((referenced.get(index) or item.stored(where), where))
        return items

    return await service.lane.run(read)


async def _follow_references(service: Service, given: list[Item], param: str) -> dict[int, Json]:
    """The output items that the input names by id, by their indexes in it."""
    outputs: dict[str, dict[str, Json]] = {}
    referenced = {}
    for index, item in enumerate(given):
        if item.kind() != "item_reference":
            continue
        where = f"{param}[{index}].id"
        wanted = item.require("id", f"{param}[{index}]")
        owner = _response_of(wanted)
        if owner not in outputs:
            response = await service.data.responses.get(owner, where)
            outputs[owner] = {output["id"]: output for output in response["output"]}
        if wanted not in outputs[owner]:
            raise RequestError(f"`{where}` must name an output item of a stored response, and only once.", where)
        referenced[index] = outputs[owner].pop(wanted)
    return referenced


def item_id(kind: str, response_id: str, suffix: int | str) -> str:
    """An item's id holds its response's, which is how a reference to it is followed."""
    return f"{ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{suffix}"


def _response_of(item_id: str) -> str:
    _, _, after_prefix = item_id.partition("_")
    return "resp_" + after_prefix.partition("_")[0]


def give_ids(items: list[Json], response_id: str) -> None:
    """Ids are the cursors of lists, so each item needs one of its own."""
    seen = set()
    for index, item in enumerate(items):
        if not item["id"] or item["id"] in seen:
            item["id"] = item_id(item["type"], response_id, f"in{index}")
        seen.add(item["id"])


def items_after(items: list[Json], after: str | None, order: Literal["asc", "desc"]) -> list[Json]:
    """The items that follow the cursor."""
    items = items if order == "asc" else items[::-1]
    if after is None:
        return items
    ids = [item["id"] for item in items]
    if after not in ids:
        raise RequestError("`after` must be the id of an item in this list.", "after")
    return items[ids.index(after) + 1 :]
