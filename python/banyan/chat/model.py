"""A conversation in; out come its prompt, its constraint and a parser for the reply."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec

from banyan.chat.constraints import Constraints
from banyan.chat.conversation import Conversation, OutputFormat, Text, Tool, ToolCall
from banyan.chat.formats import CALL_FORMATS, REASONING_FORMATS, SMOLLM2, CallFormat, F, ReasoningFormat, choose
from banyan.chat.history import without_media
from banyan.chat.learning.effort import Efforts, learn_efforts
from banyan.chat.learning.shapes import learn_shapes
from banyan.chat.learning.trials import Trials
from banyan.chat.media import Attachments, media_of
from banyan.chat.parser import Parser, Place, Syntax
from banyan.chat.prompt import OWN_VARIABLES, Prompter
from banyan.chat.template import load_templates
from banyan.chat.tool_grammar import ReplyRules
from banyan.grammar.builder import Recipe
from banyan.grammar.checker import Checker
from banyan.grammar.compiler import GrammarError, for_llguidance
from banyan.media.parts import Media, Placeholders
from banyan.protocol.messages import Constraint, RequestError
from banyan.settings.config import ChatConfig, StartupError
from banyan.text.tokenizer import Tokenizer

MAX_TOOLS = 1024
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # holds its own special tokens, so it is encoded without adding any
    reasoning_limits: Constraint | None  # the constraint, but for its grammar
    grammar: Recipe | None
    marker_ids: tuple[int, ...]  # for DetokenizerSettings.marker_ids
    new_parser: Callable[[], Parser]  # one for each choice
    media: Sequence[Media | None] = ()  # for each placeholder in the text; None for one that a user typed

    @cached_property
    def constraint(self) -> Constraint | None:
        """Blocks while the grammar is built. The server has a GrammarBuilder do that, and calls `constrained_by`."""
        return self.constrained_by(self.grammar.build() if self.grammar else None)

    def constrained_by(self, grammar: str | None) -> Constraint | None:
        return self.reasoning_limits and msgspec.structs.replace(self.reasoning_limits, grammar=grammar)


class ChatModel:
    """What the server knows of how its model converses. Methods block, and any thread may call them."""

    def __init__(
        self, config: ChatConfig, tokenizer: Tokenizer, vocab_size: int, placeholders: Placeholders | None = None
    ) -> None:
        templates = load_templates(config.chat_template, tokenizer.folder, tokenizer.settings)
        self._source = source = "".join(template.source for template in templates.values())
        self._tokenizer, self._placeholders = tokenizer, placeholders
        try:
            calls = _format(CALL_FORMATS, config.tool_call_parser, source, "--tool-call-parser")
            self._reasoning = _format(REASONING_FORMATS, config.reasoning_parser, source, "--reasoning-parser")
            for_llguidance({}, config.constrained_json_whitespace_pattern)
        except (RequestError, GrammarError) as error:
            raise StartupError(str(error)) from error
        self._calls = calls or SMOLLM2
        self._default_variables = config.default_chat_template_kwargs or {}
        if reserved := sorted(OWN_VARIABLES & self._default_variables.keys()):
            raise StartupError(f"--default-chat-template-kwargs cannot set `{reserved[0]}`.")
        self._prompters: dict[str, Prompter] = {}
        self._efforts: dict[str, Efforts] = {}
        for name, template in templates.items():
            trials = Trials(template)
            self._efforts[name] = learn_efforts(trials)
            shapes = learn_shapes(trials, self._efforts[name].variables(True, None, {}))
            if calls is None:
                shapes = replace(shapes, tools=None, calls=None)
            self._prompters[name] = Prompter(trials, shapes, self._calls)
        tokens = {token.content: i for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
        self._with_tools = Syntax.of(self._calls, self._reasoning, tokens)
        self._without_tools = Syntax.of(None, self._reasoning, tokens)
        self._constraints = Constraints(Checker(tokenizer, vocab_size), config.constrained_json_whitespace_pattern)

    def prepare(self, conversation: Conversation, rendered: str | None = None) -> ChatPrompt:
        """`rendered` is the end of a prompt that the client has made itself. The template then renders nothing."""
        if not self._prompters:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        callable_tools = _callable_tools(conversation)
        name = "tool_use" if conversation.tools and "tool_use" in self._prompters else "default"
        conversation, attachments = self._attach_media(conversation)
        efforts = self._efforts[name]
        asked = efforts.variables(conversation.thinking, conversation.reasoning_effort, conversation.template_kwargs)
        variables = efforts.variables(None, None, self._default_variables) | asked
        listed = conversation.tools if conversation.listed_tools is None else conversation.listed_tools
        text = rendered
        if text is None:
            text = self._prompters[name].render(replace(conversation, tools=listed), variables, attachments)
        start, reasoning = _start(text, conversation, self._reasoning), self._reasoning
        has_budget = conversation.reasoning_budget is not None and efforts.thinks(variables)
        if reasoning and start == "turn" and has_budget:
            # The budget is counted from the first token, so the model must not be left to open its reasoning.
            text, start = text + reasoning.opener, "reasoning"
        syntax = replace(
            self._with_tools if conversation.tools else self._without_tools,
            tools={tool.name: tool.parameters for tool in callable_tools},
            earlier_calls=sum(isinstance(b, ToolCall) for message in conversation.messages for b in message.blocks),
            start=start,
            separate_reasoning=conversation.separate_reasoning,
            structured=conversation.output_format is not None and conversation.tool_choice != "required",
        )
        limits, grammar = self._constraint(conversation, callable_tools, syntax)
        syntax = replace(syntax, calls=syntax.calls if callable_tools else None, constrained=limits is not None)
        marker_ids, media = tuple(syntax.markup.marker_ids.values()), attachments.media if attachments else ()
        return ChatPrompt(text, limits, grammar, marker_ids, partial(Parser, syntax), media)

    def constrain(self, output_format: OutputFormat) -> Recipe:
        """The grammar for a raw prompt."""
        return Recipe.of(output_format, partial(self._constraints.answer, output_format), output_format.param)

    def text_parser(
        self, tool_call_parser: str | None = None, reasoning_parser: str | None = None, tools: Sequence[Tool] = ()
    ) -> Parser:
        """A parser for text that comes without token ids. None leaves a part unparsed; "auto" is the model's format."""
        calls: CallFormat | None = self._calls
        reasoning = self._reasoning
        if tool_call_parser != "auto":
            calls = _format(CALL_FORMATS, tool_call_parser, self._source, "tool_call_parser")
        if reasoning_parser != "auto":
            reasoning = _format(REASONING_FORMATS, reasoning_parser, self._source, "reasoning_parser")
        start: Place = "reasoning" if reasoning and reasoning.implied else "turn"
        parameters = {tool.name: tool.parameters for tool in tools}
        return Parser(replace(Syntax.of(calls, reasoning, {}), tools=parameters, start=start))

    def _attach_media(self, conversation: Conversation) -> tuple[Conversation, Attachments | None]:
        if not media_of(conversation.messages):
            return conversation, None
        if self._placeholders is None:
            messages = without_media(conversation.messages, conversation.continue_final_message)
            return replace(conversation, messages=messages), None
        return conversation, Attachments(self._placeholders)

    def _constraint(
        self, conversation: Conversation, tools: list[Tool], syntax: Syntax
    ) -> tuple[Constraint | None, Recipe | None]:
        reasoning = syntax.reasoning if syntax.start == "reasoning" else None
        budget = conversation.reasoning_budget if reasoning else None
        binds = conversation.output_format is not None or _restricts_calls(conversation)
        if not binds and budget is None:
            return None, None
        closer: tuple[int, ...] = ()
        if reasoning and reasoning.closer in syntax.markup.marker_ids:
            closer = (syntax.markup.marker_ids[reasoning.closer],)
        elif reasoning and budget is not None:
            if binds:  # text can be tokenized in many ways, and the scheduler would miss all but one
                raise RequestError(
                    f"This model has no single token for {reasoning.closer}, "
                    "so a reasoning budget cannot be combined with an output format or a tool constraint."
                )
            closer = tuple(self._tokenizer.encode(reasoning.closer, add_special_tokens=False))
        if not binds:
            return Constraint(None, closer, budget), None
        rules = ReplyRules(
            syntax.calls,
            offered=tuple(tool.name for tool in conversation.tools),
            required=conversation.tool_choice == "required",
            parallel=conversation.parallel_tool_calls,
            reasoning=syntax.reasoning,
            frame=syntax.frame,
            start="closed" if closer else syntax.start,
        )
        output_format = conversation.output_format

        def build() -> str:
            answer = self._constraints.answer(output_format) if output_format else None
            return self._constraints.reply(replace(rules, answer=answer), tools, syntax.markup)

        # Formats and their markup are fixed for the model's life.
        recipe = Recipe.of((rules, tools, output_format), build, output_format.param if output_format else "tools")
        return Constraint(None, closer, budget), recipe


def _format(formats: Sequence[F], name: str | None, template: str, param: str) -> F | None:
    try:
        return choose(formats, name, template) if name else None
    except LookupError as error:
        raise RequestError(f"{param}: {error}", param) from error


def _callable_tools(conversation: Conversation) -> list[Tool]:
    if len(conversation.tools) > MAX_TOOLS:
        raise RequestError(f"There are {len(conversation.tools):,} tools, and the limit is {MAX_TOOLS:,}.", "tools")
    tools: dict[str, Tool] = {}
    for tool in conversation.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise RequestError(
                f"The tool name {tool.name[:140]!r} must be 1 to 128 letters, digits or any of _ - . : /", "tools"
            )
        if tool.name in tools:
            raise RequestError(f"Two tools are named {tool.name!r}.", "tools")
        tools[tool.name] = tool
    allowed = _allowed(tools, conversation.allowed_tools)
    if conversation.tool_choice == "required" and not allowed:
        raise RequestError("`tool_choice` requires a call, and there is no tool to call.", "tool_choice")
    return [] if conversation.tool_choice == "none" else allowed


def _allowed(tools: Mapping[str, Tool], names: list[str] | None) -> list[Tool]:
    if names is None:
        return list(tools.values())
    if missing := [name for name in names if name not in tools]:
        raise RequestError(f"`tool_choice` names {missing[0][:140]!r}, which is not in `tools`.", "tool_choice")
    return [tools[name] for name in dict.fromkeys(names)]


def _restricts_calls(conversation: Conversation) -> bool:
    return bool(conversation.tools) and (
        conversation.tool_choice != "auto"
        or conversation.allowed_tools is not None
        or not conversation.parallel_tool_calls
        or any(tool.strict for tool in conversation.tools)
    )


def _start(prompt: str, conversation: Conversation, reasoning: ReasoningFormat | None) -> Place:
    """Where in a reply the prompt leaves the model."""
    begun = ""
    if conversation.continue_final_message:
        begun = "".join(block.text for block in conversation.messages[-1].blocks if isinstance(block, Text))
    if reasoning is None:
        return "text" if begun else "turn"
    opener, tail = reasoning.opener.strip(), prompt[-256:].rstrip()
    if tail.endswith(opener) or begun.rfind(opener) > begun.rfind(reasoning.closer):
        return "reasoning"
    if tail.endswith(reasoning.closer):
        return "answer"
    if begun or (reasoning.frame.answer and tail.endswith(reasoning.frame.answer)):
        return "text"
    return "reasoning" if reasoning.implied else "turn"
