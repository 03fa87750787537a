"""OpenAI's messages and tools, decoded to a Conversation."""

import json
from typing import Literal

from pydantic import Field

from banyan.api.body import Body, Items, Json, JsonObject, missing_field
from banyan.api.openai.media import MediaPart
from banyan.api.text_files import AttachedFile
from banyan.chat.conversation import (
    Block,
    Conversation,
    Message,
    OutputFormat,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from banyan.frontend.validator import check_range
from banyan.media.parts import Media
from banyan.protocol.messages import RequestError

MAX_MESSAGES = 20_000

# A part's type -> the field that holds its text.
_PART_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}


class ContentPart(MediaPart):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    file: AttachedFile | None = None


class PastFunction(JsonObject):
    name: str
    arguments: str | Json | None = None


class PastCall(JsonObject):
    id: str | None = None
    type: Literal["function"] | None = None
    function: PastFunction


class ChatMessage(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[PastCall] | None = None
    function_call: PastFunction | None = None
    tool_call_id: str | None = None


class Function(JsonObject):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionTool(JsonObject):
    type: Literal["function"] = "function"
    function: Function

    def decode(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class ChatToolChoice(JsonObject):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(JsonObject):
    """As OpenRouter's clients send it."""

    effort: str | None = None
    enabled: bool | None = None


class ThinkingOptions(JsonObject):
    """As the clients of DeepSeek, Z.ai and Moonshot send it."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None


class ConversationFields(Body):
    REFUSED = {
        "chat_template": "Start the server with --chat-template.",
        "functions": "Use `tools`.",
        "function_call": "Use `tool_choice`.",
        "documents": "Put them in `chat_template_kwargs`.",
    }

    messages: Items[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    tools: Items[FunctionTool] = []
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}
    separate_reasoning: bool = True
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    thinking: ThinkingOptions = Field(default_factory=ThinkingOptions)
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = None
    custom_params: Json = {}

    def conversation(self, output_format: OutputFormat | None = None) -> Conversation:
        if not self.messages:
            raise RequestError("`messages` must hold at least one message.", "messages")
        mode, allowed, is_named = self._tool_choice()
        return Conversation(
            self._messages(),
            tools=[tool.decode() for tool in self.tools],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not is_named,
            output_format=output_format,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
            thinking=self._thinking(),
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            separate_reasoning=self.separate_reasoning,
            reasoning_budget=self._reasoning_budget(),
        )

    def files(self) -> list[AttachedFile]:
        contents = [message.content for message in self.messages if isinstance(message.content, list)]
        return [part.file for content in contents for part in content if part.file]

    def _messages(self) -> list[Message]:
        messages: list[Message] = []
        for index, given in enumerate(self.messages):
            follows_result = bool(messages) and messages[-1].role == "tool"
            is_attachment = follows_result and _holds_results_media(given)
            is_new = given is self.messages[-1] and given.role == "user" and not is_attachment
            message = _message(given, f"messages[{index}]", is_new)
            if is_attachment:
                messages[-1] = _with_attachment(messages[-1], message.blocks)
            else:
                messages.append(message)
        return messages

    def _tool_choice(self) -> tuple[Literal["none", "auto", "required"], list[str] | None, bool]:
        """The mode, the tools that may be called if not all may, and whether one function is forced by name."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice, None, False
        if choice.type == "function" and choice.function:
            return "required", [choice.function.name], True
        if choice.type == "allowed_tools" and choice.allowed_tools:
            return choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools], False
        raise missing_field(f"tool_choice.{choice.type}")

    def _thinking(self) -> bool | None:
        if self.thinking.type is not None:
            return self.thinking.type != "disabled"
        return self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking

    def _reasoning_budget(self) -> int | None:
        param = "thinking_token_budget"
        budget = self.thinking_token_budget
        if budget is None:
            param = "custom_params.thinking_budget"
            budget = self.custom_params.get("thinking_budget")
        if budget is None or budget == -1:
            return None
        if type(budget) is not int:
            raise RequestError(f"`{param}` must be a valid integer.", param)
        check_range(budget, 0, 2**31, param)
        return budget


def _holds_results_media(message: ChatMessage) -> bool:
    """OpenAI takes no image in a result, so opencode sends it in a user's message of its own making.

    As a user's turn, that would end the agent's loop of tool calls. Templates drop the reasoning of a loop that has
    ended, which would change the prompt from the loop's start on, and so miss the prefix cache.
    """
    parts = message.content if isinstance(message.content, list) else []
    return message.role == "user" and bool(parts) and parts[0].text == "Attached media from tool result:"


def _with_attachment(message: Message, blocks: list[Block]) -> Message:
    [result] = message.blocks
    assert isinstance(result, ToolResult)
    text = "\n".join([result.text, *(block.text for block in blocks if isinstance(block, Text))])
    media = (*result.media, *(block for block in blocks if isinstance(block, Media)))
    return Message("tool", [ToolResult(result.call_id, text, media)], message.name)


def _message(message: ChatMessage, where: str, is_new: bool) -> Message:
    blocks = _content(message, f"{where}.content", is_new)
    calls = [(call.id or "", call.function) for call in message.tool_calls or ()]
    if message.function_call:
        calls.append(("", message.function_call))
    if message.role != "assistant":
        if calls:
            raise RequestError("Only an assistant's message may have `tool_calls`.", f"{where}.tool_calls")
        if message.content is None and message.role not in ("tool", "function"):
            raise missing_field(f"{where}.content")
    if message.role == "tool" or message.role == "function":
        text = "\n".join(block.text for block in blocks if isinstance(block, Text))
        media = tuple(block for block in blocks if isinstance(block, Media))
        return Message("tool", [ToolResult(message.tool_call_id or "", text, media)], message.name)
    if message.role == "assistant":
        if reasoning := message.reasoning_content or message.reasoning:
            blocks.insert(0, Reasoning(reasoning))
        if message.refusal:
            blocks.append(Text(message.refusal))
        blocks += [ToolCall(call_id, function.name, _arguments(function)) for call_id, function in calls]
    return Message(message.role, blocks, message.name)


def _arguments(function: PastFunction) -> str:
    if not isinstance(function.arguments, dict):
        return function.arguments or ""
    try:
        return json.dumps(function.arguments, ensure_ascii=False)  # spaced, as models write it
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The arguments of a past call cannot be written as JSON: {error}.", "messages") from None


def _content(message: ChatMessage, where: str, is_new: bool) -> list[Block]:
    if message.content is None:
        return []
    if isinstance(message.content, str):
        return [Text(message.content)]
    return [_block(part, message.role, f"{where}[{index}]", is_new) for index, part in enumerate(message.content)]


def _block(part: ContentPart, role: str, where: str, is_new: bool) -> Block:
    if media := part.media(where):
        return media
    if part.type == "file":
        file = part.file or AttachedFile()
        return Text(file.show(f"{where}.file", is_new))
    name = _PART_FIELDS.get(part.type)
    if name is None or (name == "thinking" and role != "assistant"):
        message = f"`{where}.type` is {part.type[:40]!r}, and only text, files, images and videos are supported."
        raise RequestError(message, f"{where}.type")
    text = part.require(name, where)
    return Reasoning(text) if name == "thinking" else Text(text)
