"""The body of POST /v1/responses, and the Conversation that it asks for."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import orjson
from pydantic import Field

from banyan.api.body import Items, Json, Shape
from banyan.api.openai.common import GenerationBody
from banyan.api.openai.responses.items import Item, full_name, to_messages
from banyan.chat.conversation import Conversation, Message, Text, Tool
from banyan.frontend.validator import check_range
from banyan.protocol.messages import RequestError

NO_LOGPROBS = "Use `logprobs` on /v1/chat/completions."


class FunctionSpec(Shape):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def decode(self, namespace: str | None, where: str) -> Tool:
        if self.type != "function":
            message = f"`{where}.type` is {self.type[:40]!r}. The server runs no tools, so offer a `function`."
            raise RequestError(message, f"{where}.type")
        if self.name is None:
            raise RequestError(f"`{where}.name` is required. Here it stands beside `type`.", f"{where}.name")
        return Tool(full_name(namespace, self.name), self.description, self.parameters, bool(self.strict))

    def echo(self) -> Json:
        fields = {"description": self.description, "parameters": self.parameters, "strict": bool(self.strict)}
        return {"type": "function", "name": self.name, **fields}


class ToolSpec(FunctionSpec):
    """A function, or a namespace of them."""

    tools: Items[FunctionSpec] = []

    def echo(self) -> Json:
        if self.type != "namespace":
            return super().echo()
        tools = [tool.echo() for tool in self.tools]
        return {"type": "namespace", "name": self.name or "", "description": self.description or "", "tools": tools}


class NamedFunction(Shape):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedFunctions(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedFunction]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    spec: Json | None = Field(None, alias="schema")


class TextSettings(Shape):
    format: TextFormat | None = None


class ReasoningSettings(Shape):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    REFUSED = {
        **GenerationBody.REFUSED,
        "background": "Use /v1/batches.",
        "conversation": "Use `previous_response_id`.",
        "prompt": "Send `instructions` and `input`.",
        "messages": "Send them as `input`.",
        "context_management": "Shorten `input`.",
        "top_logprobs": NO_LOGPROBS,
    }

    input: str | Items[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    n: Literal[1] = 1
    tools: Items[ToolSpec] = []
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings | None = None
    reasoning: ReasoningSettings = Field(default_factory=ReasoningSettings)
    include: Items[str] = []
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}
    thinking_token_budget: int | None = None

    def conversation(self, items: list[Json]) -> Conversation:
        """`items` is the whole input, in its stored form."""
        messages = [Message("system", [Text(self.instructions)])] if self.instructions else []
        earlier = len(items) - (1 if isinstance(self.input, str) else len(self.input))
        if not (messages := messages + to_messages(items, earlier)):
            raise RequestError("`input` must hold at least one message.", "input")
        check_range(self.thinking_token_budget or 0, 0, 2**31, "thinking_token_budget")
        mode, allowed = self._choice()
        return Conversation(
            messages,
            [function.decode(namespace, where) for namespace, function, where in self.functions()],
            mode,
            None if allowed is None else [full_name(function.namespace, function.name) for function in allowed],
            self.parallel_tool_calls and not isinstance(self.tool_choice, NamedFunction),
            self.output_format(),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            reasoning_budget=self.thinking_token_budget,
        )

    def functions(self) -> Iterator[tuple[str | None, FunctionSpec, str]]:
        """Each function, with its namespace and its place in the body."""
        for index, tool in enumerate(self.tools):
            if tool.type == "namespace":
                yield from ((tool.name, each, f"tools[{index}].tools[{i}]") for i, each in enumerate(tool.tools))
            else:
                yield None, tool, f"tools[{index}]"

    def echo(self) -> Json:
        """The settings that a response repeats."""
        given = self._text_format()
        text_format: Json = {"type": given.type}
        if given.type == "json_schema":
            text_format |= {"name": given.name or "output", "schema": given.spec, "strict": True}
        choice = self.tool_choice
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "max_output_tokens": self.max_output_tokens,
            "tools": [tool.echo() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "background": False,
            "metadata": self.metadata,
        }

    def check_echo(self) -> None:
        """JSON is read to a greater depth than it is written."""
        echo = self.echo()
        for name, param in (("tools", "tools"), ("text", "text.format")):
            try:
                orjson.dumps([[[echo[name]]]])  # as deep as it lies in a batch's output
            except orjson.JSONEncodeError:
                raise RequestError(f"`{param}` is nested more than 250 levels deep.", param) from None

    def _choice(self) -> tuple[Literal["none", "auto", "required"], list[NamedFunction] | None]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return choice, None
        return ("required", [choice]) if isinstance(choice, NamedFunction) else (choice.mode, choice.tools)

    def _text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat.model_validate({"type": "text"})

    def _spellings(self) -> Mapping[str, tuple[Any, Any]]:
        given = self._text_format()
        if given.type == "json_schema" and given.spec is None:
            raise RequestError("`text.format.schema` is required.", "text.format.schema")
        spec = {"text": None, "json_object": True, "json_schema": given.spec}[given.type]
        return {"text.format": (given.type, spec), **super()._spellings()}
