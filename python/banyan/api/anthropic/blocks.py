"""Anthropic's content blocks, decoded to those of a Conversation."""

import json
import re
from typing import Any, Literal

from banyan.api.anthropic.tools import MessagesTool, MessagesToolset
from banyan.api.body import Items, Json, JsonObject, missing_field
from banyan.api.text_files import AttachedFile
from banyan.chat.conversation import Block, Reasoning, Text, ToolCall, ToolResult
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

Role = Literal["user", "assistant", "system"]

# Claude Code opens the system prompt with this line. It changes with each request, and so would every token's KV.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TEXT_TYPES = ("text", "document", "search_result")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
# Redacted thinking is encrypted for the model that wrote it. The other types record what Anthropic's servers did.
_IGNORED_TYPES = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "tool_search_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "advisor_tool_result",
    "mcp_tool_use",
    "mcp_tool_result",
    "mcp_tool_listing",
    "fallback",
)
_BLOCK_TYPES = {
    "system": ("text", *_TOOL_CHANGES),
    "user": (*_TEXT_TYPES, "image", "tool_result", *_TOOL_CHANGES),
    "assistant": ("text", "tool_use", "thinking", *_IGNORED_TYPES),
}


class PlainBlock(JsonObject):
    type: str
    text: str | None = None


class Source(JsonObject):
    type: str
    data: str | None = None
    url: str | None = None
    content: str | Items[PlainBlock] | None = None


class InnerBlock(PlainBlock):
    """The fields of every type of block that a tool's result may hold. Which are required depends on the type."""

    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    content: str | Items[PlainBlock] | Json | None = None
    tool_name: str | None = None

    def image(self, where: str) -> Media:
        match self.source:
            case Source(type="base64", data=str(source)) | Source(type="url", url=str(source)):
                return Media("image", (source,), where)
        message = f"`{where}.source` must be of the type `base64`, with its `data`, or `url`, with its `url`."
        raise RequestError(message, f"{where}.source")

    def read(self, where: str, is_new: bool) -> str:
        """The block as text. `is_new` says that the user has just sent it.

        An unreadable document is refused only while it is new. Refusing one in the history would end the conversation.
        """
        if self.type == "text":
            return self.require("text", where)
        if self.type == "search_result":
            source = self.source if isinstance(self.source, str) else None
            return _lines(self.title, source and f"Source: {source}", _plain(self.require("content", where)))
        if self.type != "document":
            return f"[{self.type[:40]} cannot be shown]"
        try:
            return _lines(self.title, self.context, self._document(f"{where}.source"))
        except RequestError:
            if is_new:
                raise
            return _lines(self.title, self.context, "[This document cannot be shown. Only text can.]")

    def _document(self, where: str) -> str:
        match self.source:
            case Source(type="text", data=str(data)):
                return data
            case Source(type="base64", data=str(data)):
                return AttachedFile(file_data=data).read(where)
            case Source(type="content", content=content) if content is not None:
                return _plain(content)
        raise RequestError(f"`{where}` must be of the type `text`, `content` or `base64`, with its text.", where)


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _plain(content: str | list[Any] | Json) -> str:
    if isinstance(content, list):
        return _lines(*(block.text for block in content))
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


class ToolChange(JsonObject):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: MessagesTool | None = None


class ContentBlock(InnerBlock):
    """The fields of every type of block."""

    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | Items[InnerBlock] | Json | None = None  # type: ignore[assignment]
    is_error: bool | None = None
    status: str | None = None
    thinking: str | None = None
    tool: ToolChange | None = None

    def decode(self, toolset: MessagesToolset, where: str, is_new: bool) -> Block:
        match self.type:
            case "thinking":
                return Reasoning(self.require("thinking", where))
            case "tool_use":
                # Spaced as models write JSON, so that the text is the one that was generated and cached.
                arguments = json.dumps(self.input or {}, ensure_ascii=False)
                return ToolCall(self.require("id", where), self.require("name", where), arguments)
            case "tool_result":
                return self._result(toolset, where)
            case "tool_addition" | "tool_removal":
                return Text(self._change_tools(toolset, where))
            case "image":
                return self.image(where)
        return Text(self.read(where, is_new))

    def _result(self, toolset: MessagesToolset, where: str) -> ToolResult:
        if isinstance(self.content, dict):
            raise RequestError(f"`{where}.content` must be a string or a list of blocks.", f"{where}.content")
        texts = [self.content] if isinstance(self.content, str) else []
        images = []
        references = []
        for index, block in enumerate(self.content if isinstance(self.content, list) else []):
            path = f"{where}.content[{index}]"
            if block.type == "image":
                images.append(block.image(path))
            elif block.type == "tool_reference":
                references.append(block.require("tool_name", path))
            else:
                texts.append(block.read(path, is_new=False))
        if references:
            texts.append(toolset.load(references))
        text = "\n".join(texts)
        if self.is_error or self.status == "failed":
            text = f"Error: {text}"  # templates have no other place for the flag
        return ToolResult(self.require("tool_use_id", where), text, tuple(images))

    def _change_tools(self, toolset: MessagesToolset, where: str) -> str:
        change: ToolChange = self.require("tool", where)
        name = change.name
        if change.definition is not None:
            tool = change.definition.decode(f"{where}.tool.definition")
            toolset.define(tool)
            name = tool.name
        if name is None:
            raise missing_field(f"{where}.tool.name")
        return toolset.load([name]) if self.type == "tool_addition" else toolset.remove(name)


def decode_blocks(
    role: Role, content: str | list[ContentBlock], toolset: MessagesToolset, where: str, is_last_user_turn: bool
) -> list[Block]:
    given = [ContentBlock(type="text", text=content)] if isinstance(content, str) else content
    # A client puts some of what a tool returned, such as a PDF, beside the result and not in it.
    is_new = is_last_user_turn and not any(block.type == "tool_result" for block in given)
    blocks: list[Block] = []
    for index, block in enumerate(given):
        path = f"{where}[{index}]"
        if block.type not in _BLOCK_TYPES[role]:
            known = ", ".join(_BLOCK_TYPES[role])
            message = f"`{path}.type` is {block.type[:40]!r}, and here must be one of {known}."
            raise RequestError(message, f"{path}.type")
        if block.type not in _IGNORED_TYPES:
            blocks.append(block.decode(toolset, path, is_new))
    if role == "system":
        blocks = [Text(_BILLING_LINE.sub("", block.text)) for block in blocks if isinstance(block, Text)]
    blocks = [block for block in blocks if block != Text("")]
    if role == "user" and not blocks:
        return [Text("")]
    return blocks
