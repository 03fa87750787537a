"""The body of /v1/messages, and the Conversation that it asks for."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from banyan.api.anthropic.blocks import ContentBlock, Role, decode_blocks
from banyan.api.anthropic.tools import Toolset, ToolSpec
from banyan.api.body import Items, Json, Shape
from banyan.api.openai.common import GenerationBody
from banyan.chat.conversation import Block, Conversation, Message, Text, ToolResult
from banyan.frontend.validator import check_range
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError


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


class Turn(Shape):
    role: Role
    content: str | Items[ContentBlock]
    output_config: OutputConfig | None = None  # a system turn may change the effort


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
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise RequestError("`tool_choice.name` is required.", "tool_choice.name")
        demanded = choice.name if choice.type == "tool" else None
        toolset = Toolset(self.tools, demanded)
        messages = self._messages(toolset)
        thinks = self.thinking.type != "disabled"
        check_range(self.thinking.budget_tokens or 0, 0, 2**31, "thinking.budget_tokens")
        is_prefilled = messages[-1].role == "assistant"
        return Conversation(
            messages,
            tools=toolset.callable(),
            listed_tools=toolset.listed(),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=None if demanded is None else [demanded],
            parallel_tool_calls=not choice.disable_parallel_tool_use and demanded is None,
            output_format=self.output_format(),
            continue_final_message=is_prefilled,
            add_generation_prompt=not is_prefilled,
            template_kwargs=self.chat_template_kwargs,
            thinking=thinks,
            reasoning_effort=self._effort(),
            reasoning_budget=self.thinking.budget_tokens if thinks else None,
        )

    def _effort(self) -> str | None:
        changes = [turn.output_config.effort for turn in self.messages if turn.output_config]
        return next(filter(None, reversed(changes)), self.output_config.effort)

    def _messages(self, toolset: Toolset) -> list[Message]:
        messages: list[Message] = []
        for block in decode_blocks("system", self.system, toolset, "system", is_last_user_turn=False):
            _append(messages, "system", block)
        last_user_turn = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=None)
        for index, turn in enumerate(self.messages):
            where = f"messages[{index}].content"
            blocks = decode_blocks(turn.role, turn.content, toolset, where, index == last_user_turn)
            has_results = any(isinstance(block, ToolResult) for block in blocks)
            for block in blocks:
                _append(messages, "system" if has_results and _is_client_note(block) else turn.role, block)
        if not self.messages or not messages:
            raise RequestError("`messages` must hold at least one message with content.", "messages")
        return messages

    def _spellings(self) -> Mapping[str, tuple[Any, Any]]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.beta_format}
        return {
            **{name: ("json_schema", given and given.spec) for name, given in formats.items()},
            **super()._spellings(),
        }


def _is_client_note(block: Block) -> bool:
    """Claude Code puts notes of its own beside results.

    As a user's turn they would end the loop. Templates hide the reasoning of a loop that has ended, and that would
    change every cached token since its start.
    """
    if not isinstance(block, Text):
        return False
    text = block.text.strip()
    return text == "Tool loaded." or (text.startswith("<system-reminder>") and text.endswith("</system-reminder>"))


def _append(messages: list[Message], role: Role, block: Block) -> None:
    """Each tool result becomes a message of its own, and turns in a row by one role become one."""
    if isinstance(block, ToolResult):
        messages.append(Message("tool", [block]))
        return
    if not messages or messages[-1].role != role:
        messages.append(Message(role, [block]))
        return
    # An assistant's blocks are pieces of one text. Anyone else's are paragraphs, or images.
    blocks = messages[-1].blocks
    if role != "assistant" and not isinstance(block, Media) and not isinstance(blocks[-1], Media):
        blocks.append(Text("\n\n"))
    blocks.append(block)
