"""The body of /v1/messages, and the Conversation that it asks for."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import orjson
from pydantic import Field

from banyan.api.body import Items, Json, Shape
from banyan.api.openai.common import GenerationBody
from banyan.chat.conversation import Block, Conversation, Message, Reasoning, Text, Tool, ToolCall, ToolResult
from banyan.frontend.validator import check_range
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

Role = Literal["user", "assistant", "system"]

# Claude Code opens the system prompt with this line. It changes with each request, and so would every token's KV.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TEXT_TYPES = ("text", "document")
_BLOCK_TYPES = {
    "system": ("text",),
    "user": (*_TEXT_TYPES, "image", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


class Source(Shape):
    type: str
    data: str | None = None
    url: str | None = None


class TextBlock(Shape):
    type: str
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None

    def need(self, name: str, where: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise RequestError(f"`{where}.{name}` is required.", f"{where}.{name}")
        return value

    def check_type(self, types: tuple[str, ...], where: str) -> None:
        if self.type not in types:
            message = f"`{where}.type` is {self.type[:40]!r}, and here must be one of {', '.join(types)}."
            raise RequestError(message, f"{where}.type")

    def image(self, where: str) -> Media:
        source = self.source if isinstance(self.source, Source) else None
        given = source and {"base64": source.data, "url": source.url}.get(source.type)
        if not isinstance(given, str):
            message = f"`{where}.source` must be of the type `base64`, with its `data`, or `url`, with its `url`."
            raise RequestError(message, f"{where}.source")
        return Media("image", (given,), where)

    def read(self, where: str) -> str:
        self.check_type(_TEXT_TYPES, where)
        if self.type == "text":
            return self.need("text", where)
        if not isinstance(self.source, Source) or self.source.type != "text" or self.source.data is None:
            raise RequestError(f"`{where}.source` must be of the type `text`, with its `data`.", f"{where}.source")
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ContentBlock(TextBlock):
    """The fields of every type of block. Which of them are required depends on the type."""

    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | Items[TextBlock] | Json | None = None
    is_error: bool | None = None
    thinking: str | None = None

    def decode(self, where: str) -> Block:
        if self.type == "thinking":
            return Reasoning(self.need("thinking", where))
        if self.type == "tool_use":
            try:
                arguments = orjson.dumps(self.input or {}).decode()
            except orjson.JSONEncodeError as error:
                raise RequestError(f"`{where}.input` cannot be written as JSON: {error}.", f"{where}.input") from None
            return ToolCall(self.need("id", where), self.need("name", where), arguments)
        if self.type == "tool_result":
            return ToolResult(self.need("tool_use_id", where), *self._result(f"{where}.content"))
        return self.image(where) if self.type == "image" else Text(self.read(where))

    def _result(self, where: str) -> tuple[str, tuple[Media, ...]]:
        text, images = self.content or "", []
        if isinstance(text, dict):
            raise RequestError(f"`{where}` must be a string or a list of blocks.", where)
        if isinstance(text, list):
            blocks = [(block, f"{where}[{index}]") for index, block in enumerate(text)]
            images = [block.image(place) for block, place in blocks if block.type == "image"]
            text = "\n".join(block.read(place) for block, place in blocks if block.type != "image")
        return f"Error: {text}" if self.is_error else text, tuple(images)  # templates have no other place for the flag


class Turn(Shape):
    role: Role
    content: str | Items[ContentBlock]


class ToolSpec(Shape):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def decode(self, where: str) -> Tool:
        if self.type not in (None, "custom"):
            message = f"`{where}.type` is {self.type[:40]!r}. Only tools that bring an `input_schema` are supported."
            raise RequestError(message, f"{where}.type")
        if self.name is None or self.input_schema is None:
            param = f"{where}.name" if self.name is None else f"{where}.input_schema"
            raise RequestError(f"`{param}` is required.", param)
        return Tool(self.name, self.description, self.input_schema, bool(self.strict))


class ToolUse(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Shape):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = None


class SchemaFormat(Shape):
    type: Literal["json_schema"]
    spec: Json = Field(alias="schema")


class OutputConfig(Shape):
    effort: str | None = None
    format: SchemaFormat | None = None


class MessagesBody(GenerationBody):
    REFUSED = {**GenerationBody.REFUSED, "mcp_servers": "Offer their tools in `tools`.", "container": ""}

    messages: Items[Turn]
    system: str | Items[ContentBlock] = ""
    n: Literal[1] = 1
    stop: str | Items[str] = Field([], alias="stop_sequences")
    tools: Items[ToolSpec] = []
    tool_choice: ToolUse = Field(default_factory=ToolUse)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    beta_format: SchemaFormat | None = Field(None, alias="output_format")
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        messages, choice = self._messages(), self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise RequestError("`tool_choice.name` is required.", "tool_choice.name")
        thinks = self.thinking.type != "disabled"
        check_range(self.thinking.budget_tokens or 0, 0, 2**31, "thinking.budget_tokens")
        is_prefilled = messages[-1].role == "assistant"
        return Conversation(
            messages,
            [tool.decode(f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "required" if choice.type == "any" or choice.type == "tool" else choice.type,
            [choice.name or ""] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use and choice.type != "tool",
            self.output_format(),
            continue_final_message=is_prefilled,
            add_generation_prompt=not is_prefilled,
            template_kwargs=self.chat_template_kwargs,
            thinking=thinks,
            reasoning_effort=self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens if thinks else None,
        )

    def _messages(self) -> list[Message]:
        """Each tool result becomes a message of its own, and turns in a row by one role become one."""
        messages: list[Message] = []
        turns: list[tuple[Role, str | list[ContentBlock], str]] = [("system", self.system, "system")]
        turns += [(turn.role, turn.content, f"messages[{i}].content") for i, turn in enumerate(self.messages)]
        for role, content, where in turns:
            for block in _blocks(role, content, where):
                if isinstance(block, ToolResult):
                    messages.append(Message("tool", [block]))
                elif messages and messages[-1].role == role:
                    # An assistant's blocks are pieces of one text. Anyone else's are paragraphs, or images.
                    joins = (
                        role == "assistant" or isinstance(block, Media) or isinstance(messages[-1].blocks[-1], Media)
                    )
                    messages[-1].blocks.extend([block] if joins else [Text("\n\n"), block])
                else:
                    messages.append(Message(role, [block]))
        if not self.messages or not messages:
            raise RequestError("`messages` must hold at least one message with content.", "messages")
        return messages

    def _spellings(self) -> Mapping[str, tuple[Any, Any]]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.beta_format}
        return {
            **{name: ("json_schema", given and given.spec) for name, given in formats.items()},
            **super()._spellings(),
        }


def _blocks(role: Role, content: str | list[ContentBlock], where: str) -> list[Block]:
    blocks: list[Block] = [Text(content)] if isinstance(content, str) else []
    for index, block in enumerate([] if isinstance(content, str) else content):
        block.check_type(_BLOCK_TYPES[role], f"{where}[{index}]")
        if block.type != "redacted_thinking":  # only the model that wrote it can read it
            blocks.append(block.decode(f"{where}[{index}]"))
    if role == "system":
        blocks = [Text(_BILLING_LINE.sub("", block.text)) for block in blocks if isinstance(block, Text)]
    return [block for block in blocks if block != Text("")] or ([Text("")] if role == "user" else [])
