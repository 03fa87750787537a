"""A response's items: from the many ways that clients write them to the one form that is stored, and on to messages."""

from typing import Any, Literal

from banyan.api.body import Items, Json, Shape
from banyan.api.openai.media import MediaPart
from banyan.chat.conversation import Block, Message, Reasoning, Text, ToolCall, ToolResult
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class Part(MediaPart):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None


class Item(Shape):
    """The fields of every type of item. Which of them are required depends on the type."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    output: str | Items[Part] | None = None

    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and self.role is None else "message")

    def need(self, name: str, where: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise RequestError(f"`{where}.{name}` is required.", f"{where}.{name}")
        return value

    def stored(self, where: str) -> Json:
        """The item as `input_items` lists it, though it may still lack an id."""
        kind = self.kind()
        item: Json = {
            "id": self.id,
            "type": kind,
            "status": "incomplete" if self.status == "incomplete" else "completed",
        }
        if kind == "message":
            part = "output_text" if self.need("role", where) == "assistant" else "input_text"
            return item | {"role": self.role, "content": _parts(self.need("content", where), part, f"{where}.content")}
        if kind == "reasoning":
            return item | {
                "summary": _parts(self.summary or [], "summary_text", f"{where}.summary"),
                "content": _parts(self.content or [], "reasoning_text", f"{where}.content"),
            }
        if kind == "function_call":
            call = {name: self.need(name, where) for name in ("call_id", "name", "arguments")}
            return item | call | ({"namespace": self.namespace} if self.namespace else {})
        if kind == "function_call_output":
            parts = _parts(self.need("output", where), "input_text", f"{where}.output")
            is_text = all("text" in part for part in parts)
            return item | {"call_id": self.need("call_id", where), "output": _text(parts) if is_text else parts}
        known = ", ".join([*ID_PREFIXES, "item_reference"])
        raise RequestError(f"`{where}.type` is {kind[:40]!r}, and must be one of {known}.", f"{where}.type")


def text_part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | ({"annotations": [], "logprobs": []} if kind == "output_text" else {})


def _parts(content: str | list[Part], kind: str, where: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(kind, content)]
    parts = []
    for index, part in enumerate(content):
        if kind == "input_text" and (media := part.media(f"{where}[{index}]")):
            parts.append(_media_part(media))
            continue
        if part.type not in _TEXT_PARTS:
            param = f"{where}[{index}].type"
            raise RequestError(f"`{param}` is {part.type[:40]!r}, which is not supported here.", param)
        name = "refusal" if part.type == "refusal" else "text"
        if (text := getattr(part, name)) is None:
            raise RequestError(f"`{where}[{index}].{name}` is required.", f"{where}[{index}].{name}")
        parts.append(text_part(kind, text))
    return parts


def _media_part(media: Media) -> Json:
    if media.kind == "image":
        return {"type": "input_image", "image_url": media.sources[0], "detail": "auto"}
    return {"type": "video", "video": list(media.sources), "fps": media.fps}


def _text(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)


def _blocks(parts: list[Json], where: str) -> list[Block]:
    return [
        Text(part["text"]) if "text" in part else MediaPart.model_validate(part).media(f"{where}[{index}]") or Text("")
        for index, part in enumerate(parts)
    ]


def item_id(kind: str, response_id: str, place: int | str) -> str:
    """An item's id holds its response's, which is how a reference to it is followed."""
    return f"{ID_PREFIXES[kind]}_{response_id.removeprefix('resp_')}_{place}"


def response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def give_ids(items: list[Json], response_id: str) -> None:
    """Ids are the cursors of `input_items`, so each item needs one of its own."""
    seen = set()
    for index, item in enumerate(items):
        if not item["id"] or item["id"] in seen:
            item["id"] = item_id(item["type"], response_id, f"in{index}")
        seen.add(item["id"])


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a function. It knows no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def to_messages(items: list[Json], earlier: int = 0) -> list[Message]:
    """The items of one turn of the model's become one message. The first `earlier` are a stored response's."""
    answered = {item["call_id"] for item in items if item["type"] == "function_call_output"}
    messages: list[Message] = []
    for index, (before, item) in enumerate(zip([None, *(item["type"] for item in items)], items), -earlier):
        if item["type"] == "function_call" and item["status"] == "incomplete" and item["call_id"] not in answered:
            continue  # it was cut off or malformed, so it was never a call
        message = _message(item, f"input[{index}]" if index >= 0 else "previous_response_id")
        same_turn = messages and messages[-1].role == message.role == "assistant"
        if same_turn and not before == item["type"] == "message":
            messages[-1].blocks.extend(message.blocks)
        elif message.blocks or item["type"] == "message":
            messages.append(message)
    return messages


def _message(item: Json, where: str) -> Message:
    if item["type"] == "message":
        return Message(item["role"], _blocks(item["content"], f"{where}.content"))
    if item["type"] == "function_call_output":
        if isinstance(output := item["output"], str):
            return Message("tool", [ToolResult(item["call_id"], output)])
        media = tuple(block for block in _blocks(output, f"{where}.output") if isinstance(block, Media))
        return Message("tool", [ToolResult(item["call_id"], _text(output), media)])
    if item["type"] == "function_call":
        name = full_name(item.get("namespace"), item["name"])
        return Message("assistant", [ToolCall(item["call_id"], name, item["arguments"])])
    thoughts: list[Block] = [Reasoning(part["text"]) for part in item["content"] or item["summary"]]
    return Message("assistant", thoughts)
