"""The body of /v1/messages, and the Conversation that it asks for."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from banyan.api.anthropic.blocks import ContentBlock, Role, decode_blocks
from banyan.api.anthropic.tools import MessagesTool, MessagesToolset
from banyan.api.body import Items, Json, JsonObject, missing_field
from banyan.api.openai.common import GenerationBody
from banyan.chat.conversation import Block, Conversation, Message, Text, ToolResult
from banyan.frontend.validator import check_range
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

NO_THREADS = "thread_unsupported_request"  # the error code on which Anthropic's clients resend the whole conversation


class MessagesToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(JsonObject):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = None


class SchemaFormat(JsonObject):
    type: Literal["json_schema"]
    spec: Json = Field(alias="schema")


class OutputConfig(JsonObject):
    effort: str | None = None
    format: SchemaFormat | None = None


class Thread(JsonObject):
    type: str | None = None


class InputMessage(JsonObject):
    role: Role
    content: str | Items[ContentBlock]
    output_config: OutputConfig | None = None  # a system turn may change the effort


class MessagesBody(GenerationBody):
    REFUSED = {
        **GenerationBody.REFUSED,
        "mcp_servers": "Offer their tools in `tools`.",
        "container": "",
        "compaction": "Ask for a summary in a user's turn.",
    }

    messages: Items[InputMessage]
    system: str | Items[ContentBlock] = ""
    n: Literal[1] = 1
    stop: str | Items[str] = Field([], alias="stop_sequences")
    tools: Items[MessagesTool] = []
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    beta_format: SchemaFormat | None = Field(None, alias="output_format")
    thread: Thread = Field(default_factory=Thread)
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        if self.thread.type == "continue":
            message = "This server keeps no threads. Send the whole conversation, without `thread`."
            raise RequestError(message, "thread", code=NO_THREADS)
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise missing_field("tool_choice.name")
        forced_tool = choice.name if choice.type == "tool" else None
        toolset = MessagesToolset(self.tools, forced_tool)
        messages = self._messages(toolset)
        thinks = self.thinking.type != "disabled"
        check_range(self.thinking.budget_tokens or 0, 0, 2**31, "thinking.budget_tokens")
        is_prefilled = messages[-1].role == "assistant"
        return Conversation(
            messages,
            tools=toolset.callable(),
            listed_tools=toolset.listed(),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=None if forced_tool is None else [forced_tool],
            parallel_tool_calls=not choice.disable_parallel_tool_use and forced_tool is None,
            output_format=self.output_format(),
            continue_final_message=is_prefilled,
            add_generation_prompt=not is_prefilled,
            template_kwargs=self.chat_template_kwargs,
            thinking=thinks,
            reasoning_effort=self._effort(),
            reasoning_budget=self.thinking.budget_tokens if thinks else None,
        )

    def _effort(self) -> str | None:
        """The last turn that sets an effort outranks the request's own."""
        for turn in reversed(self.messages):
            if turn.output_config and turn.output_config.effort:
                return turn.output_config.effort
        return self.output_config.effort

    def _messages(self, toolset: MessagesToolset) -> list[Message]:
        messages: list[Message] = []
        for block in decode_blocks("system", self.system, toolset, "system", is_last_user_turn=False):
            _append(messages, "system", block)
        last_user_turn = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=None)
        for index, turn in enumerate(self.messages):
            where = f"messages[{index}].content"
            blocks = decode_blocks(turn.role, turn.content, toolset, where, index == last_user_turn)
            has_results = any(isinstance(block, ToolResult) for block in blocks)
            for block in blocks:
                role = "system" if has_results and _is_client_note(block) else turn.role
                _append(messages, role, block)
        if not self.messages or not messages:
            raise RequestError("`messages` must hold at least one message with content.", "messages")
        return messages

    def _constraint_fields(self) -> Mapping[str, tuple[Any, Any]]:
        formats = {"output_config.format": self.output_config.format, "output_format": self.beta_format}
        own = {name: ("json_schema", given.spec) for name, given in formats.items() if given}
        return {**own, **super()._constraint_fields()}


def _is_client_note(block: Block) -> bool:
    """Claude Code puts notes of its own beside results.

    As a user's turn, a note would end the agent's loop of tool calls. Templates drop the reasoning of a loop that has
    ended, which would change the prompt from the loop's start on, and so miss the prefix cache.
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
