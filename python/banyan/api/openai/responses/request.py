"""The body of POST /v1/responses, and the Conversation that it asks for."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from banyan.api.body import Items, Json, JsonObject, missing_field
from banyan.api.openai.common import GenerationBody
from banyan.api.openai.objects import check_metadata
from banyan.api.openai.responses.history import to_messages
from banyan.api.openai.responses.items import Item, check_writable
from banyan.api.openai.responses.tools import (
    SEARCH,
    ResponsesTool,
    ResponsesToolset,
    check_grammars,
    echo_tools,
    full_name,
    is_hosted,
)
from banyan.chat.conversation import Conversation, Message, Text
from banyan.frontend.validator import check_range
from banyan.protocol.messages import RequestError

_NO_LOGPROBS = "Use `logprobs` on /v1/chat/completions."


class NamedTool(JsonObject):
    type: str
    name: str | None = None
    namespace: str | None = None

    def full_name(self) -> str:
        if self.type == SEARCH:
            return SEARCH
        if self.type not in ("function", "custom"):
            message = f"`tool_choice` demands {self.type[:40]!r}, and this server runs no tools. Name a function."
            raise RequestError(message, "tool_choice")
        if self.name is None:
            raise missing_field("tool_choice.name")
        return full_name(self.namespace, self.name)


class ResponsesToolChoice(NamedTool):
    """One tool, or with the type `allowed_tools` several."""

    mode: Literal["auto", "required"] | None = None
    tools: Items[NamedTool] | None = None


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    spec: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class TextSettings(JsonObject):
    format: TextFormat | None = None


class ReasoningSettings(JsonObject):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # its older name

    def asked_summary(self) -> str | None:
        summary = self.summary or self.generate_summary
        return summary if summary in ("auto", "concise", "detailed") else None


class ConversationId(JsonObject):
    id: str


class ResponsesBody(GenerationBody):
    REFUSED = {
        **GenerationBody.REFUSED,
        "background": "Use /v1/batches.",
        "prompt": "Send `instructions` and `input`.",
        "messages": "Send them as `input`.",
        "context_management": "Shorten `input`, or set `truncation` to auto.",
        "top_logprobs": _NO_LOGPROBS,
    }

    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | ConversationId | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    n: Literal[1] = 1
    tools: Items[ResponsesTool] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings = Field(default_factory=ReasoningSettings)
    include: Items[str] = []
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}
    thinking_token_budget: int | None = None

    def check(self) -> None:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(f"`include` may not ask for logprobs. {_NO_LOGPROBS}", "include")
        if self.conversation_id() is not None and self.previous_response_id is not None:
            raise RequestError("Send `conversation` or `previous_response_id`, and not both.", "conversation")
        check_metadata(self.metadata)
        check_range(self.thinking_token_budget or 0, 0, 2**31, "thinking_token_budget")
        check_grammars(self.tools, "tools")
        check_writable(echo_tools(self.tools), "tools")
        check_writable(self._text_format().spec, "text.format")

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, ConversationId) else self.conversation or None

    def decode(self, items: list[tuple[Json, str]]) -> tuple[Conversation, ResponsesToolset]:
        """`items` is the whole input in its stored form, each with its path in the body."""
        toolset = ResponsesToolset(self.tools, items)
        messages = [Message("system", [Text(self.instructions)])] if self.instructions else []
        messages += to_messages(items, toolset)
        if not messages:
            raise RequestError("`input` must hold at least one message.", "input")
        mode, allowed = self._choice()
        for name in allowed or ():
            toolset.demand(name)
        is_named = isinstance(self.tool_choice, ResponsesToolChoice) and self.tool_choice.type != "allowed_tools"
        conversation = Conversation(
            messages,
            tools=toolset.callable(),
            listed_tools=toolset.listed(),
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not is_named,
            output_format=self.output_format(),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self._effort(items),
            reasoning_budget=self.thinking_token_budget,
        )
        return conversation, toolset

    def echo(self) -> Json:
        """The settings that a response repeats."""
        given = self._text_format()
        text_format: Json = {"type": given.type}
        if given.type == "json_schema":
            text_format |= {"name": given.name or "output", "schema": given.spec, "strict": self._is_strict()}
        choice = self.tool_choice
        conversation_id = self.conversation_id()
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "conversation": {"id": conversation_id} if conversation_id else None,
            "max_output_tokens": self.max_output_tokens,
            "tools": echo_tools(self.tools),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.asked_summary()},
            "truncation": self.truncation,
            "background": False,
            "metadata": self.metadata,
        }

    def _effort(self, items: list[tuple[Json, str]]) -> str | None:
        """The last item that sets an effort outranks the request's own."""
        for item, _ in reversed(items):
            if item["type"] == "configuration_update" and item["reasoning"]["effort"]:
                return item["reasoning"]["effort"]
        return self.reasoning.effort

    def _choice(self) -> tuple[Literal["none", "auto", "required"], list[str] | None]:
        """The mode, and the names of the tools that may be called if not all may."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice, None
        if choice.type != "allowed_tools":
            return "required", [choice.full_name()]
        if choice.mode is None or choice.tools is None:
            raise RequestError("`tool_choice` needs `mode` and `tools` for allowed_tools.", "tool_choice")
        return choice.mode, [tool.full_name() for tool in choice.tools if not is_hosted(tool.type)]

    def _text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat.model_validate({"type": "text"})

    def _is_strict(self) -> bool:
        return self._text_format().strict is not False

    def _constraint_fields(self) -> Mapping[str, tuple[Any, Any]]:
        given = self._text_format()
        if given.type == "json_schema" and given.spec is None:
            raise missing_field("text.format.schema")
        spec = {"text": None, "json_object": True, "json_schema": given.spec}[given.type]
        return {"text.format": (given.type, spec), **super()._constraint_fields()}
