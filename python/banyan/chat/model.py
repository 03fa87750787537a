"""A conversation in; out come its prompt, its constraint and a parser for the reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from banyan.chat.conversation import Conversation, OutputFormat, Text, Tool
from banyan.chat.parser import Parser
from banyan.chat.template import load_templates
from banyan.config import ChatConfig
from banyan.messages import Constraint, RequestError
from banyan.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # holds its own special tokens, so it is encoded without adding any
    constraint: Constraint | None
    marker_ids: tuple[int, ...]  # for Decoding.marker_ids
    new_parser: Callable[[], Parser]  # one for each choice


class ChatModel:
    """What the server knows of how its model converses. Methods block, and any thread may call them."""

    def __init__(self, config: ChatConfig, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._templates = load_templates(config.chat_template, tokenizer.folder, tokenizer.settings)

    def prepare(self, conversation: Conversation) -> ChatPrompt:
        if not self._templates:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        blocks = [block for message in conversation.messages for block in message.blocks]
        if conversation.tools or conversation.output_format or not all(isinstance(block, Text) for block in blocks):
            raise RequestError("Only plain chat is supported.", "messages")
        messages = [
            {"role": message.role, "content": "".join(b.text for b in message.blocks if isinstance(b, Text))}
            for message in conversation.messages
        ]
        text = self._templates["default"].render(messages, add_generation_prompt=conversation.add_generation_prompt)
        return ChatPrompt(text, None, (), Parser)

    def constrain(self, output_format: OutputFormat) -> Constraint:
        """The constraint for a raw prompt."""
        raise RequestError("Structured output is not supported.", output_format.param)

    def text_parser(
        self, tool_call_parser: str | None = None, reasoning_parser: str | None = None, tools: Sequence[Tool] = ()
    ) -> Parser:
        """A parser for text that comes without token ids. None leaves a part unparsed; "auto" is the model's format."""
        if tool_call_parser or reasoning_parser:
            raise RequestError("Only plain chat is supported.", "tool_call_parser")
        return Parser()
