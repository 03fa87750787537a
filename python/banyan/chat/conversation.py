"""What every chat API decodes to: messages of ordered, typed blocks."""

from dataclasses import dataclass, field
from typing import Any, Literal

from banyan.media.parts import Media

QUOTED_CHARACTERS = 200  # of a message, by which it is found in a rendered prompt


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class ToolResult:
    call_id: str
    text: str
    media: tuple[Media, ...] = ()  # shown after the text


Block = Text | Reasoning | ToolCall | ToolResult | Media


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    blocks: list[Block]
    name: str | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_object", "json_schema", "regex", "ebnf", "choice"]
    spec: Any = None  # the schema, the pattern, the grammar or the list of choices
    whitespace: str | None = None  # a regex for the whitespace in JSON
    param: str = "response_format"  # the field to name in an error
    strict: bool = True  # otherwise a schema's keywords that cannot be enforced are dropped


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # a named choice is "required", with one name and no parallel calls
    parallel_tool_calls: bool = True
    output_format: OutputFormat | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking: bool | None = None  # None leaves it to the effort, and then to the template
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    reasoning_budget: int | None = None
    listed_tools: list[Tool] | None = None  # what the top of the prompt describes, if that is not `tools`

    def preamble(self, rendered: str) -> str:
        """What a rendering of the conversation has before the first user message: the tools and the system prompt."""
        start = 0
        for message in self.messages:
            text = next((block.text.strip() for block in message.blocks if isinstance(block, Text)), "")
            if message.role not in ("system", "developer"):
                return rendered[: max(rendered.find(text[:QUOTED_CHARACTERS], start), start)]
            ending = text[-QUOTED_CHARACTERS:]
            found = rendered.find(ending, start)
            if found >= 0:  # the user's words may stand in the system prompt too
                start = found + len(ending)
        return rendered[:start]
