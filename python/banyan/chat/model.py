"""Makes a conversation's prompt, the grammar that constrains its reply, and a parser for that reply."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import msgspec

from banyan.chat.calls import CallRules
from banyan.chat.constraints import Constraints
from banyan.chat.conversation import Conversation, OutputFormat, Text, Tool, ToolCall
from banyan.chat.findings import Findings
from banyan.chat.formats import CallFormat, Frame, ReasoningFormat
from banyan.chat.history import without_media
from banyan.chat.learning.dialect import learn_dialect
from banyan.chat.media import Attachments, media_of
from banyan.chat.named_formats import CALL_FORMATS, REASONING_FORMATS, SMOLLM2, F, NamedFormat, named
from banyan.chat.parser import ParserState, ReplyParser, Syntax
from banyan.chat.prompt import OWN_VARIABLES, PromptRenderer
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
    reasoning_limits: Constraint | None  # the reasoning's closer and budget. It lacks only the grammar.
    grammar: Recipe | None
    marker_ids: tuple[int, ...]  # for DetokenizerSettings.marker_ids
    new_parser: Callable[[], ReplyParser]  # one for each choice
    media: Sequence[Media | None] = ()  # for each placeholder in the text; None for one that a user typed
    call_token_ids: tuple[int, ...] = ()  # the markers that only a tool call has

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
        self._tokenizer = tokenizer
        self.placeholders = placeholders  # None for a model that reads only text
        self._default_variables = config.default_chat_template_kwargs or {}
        if reserved := sorted(OWN_VARIABLES & self._default_variables.keys()):
            raise StartupError(f"--default-chat-template-kwargs cannot set `{reserved[0]}`.")

        tokens = {token.content: i for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
        eos_tokens = [text for text, token_id in tokens.items() if token_id in tokenizer.eos_token_ids]
        templates = load_templates(config.chat_template, tokenizer.folder, tokenizer.settings)
        self._dialects = {name: learn_dialect(template, eos_tokens) for name, template in templates.items()}
        self._dialect = self._dialects.get("tool_use") or self._dialects.get("default")
        try:
            calls = self._call_format(config.tool_call_parser, "--tool-call-parser")
            self._reasoning = self._reasoning_format(config.reasoning_parser, "--reasoning-parser")
            for_llguidance({}, config.constrained_json_whitespace_pattern)
        except (RequestError, GrammarError) as error:
            raise StartupError(str(error)) from error
        self._calls = calls or SMOLLM2
        self.findings: Findings | None = None
        if self._dialect:
            self.findings = Findings.of(self._dialect, self._calls, self._reasoning, config.tool_call_parser)

        self._renderers = {}
        for name, dialect in self._dialects.items():
            # A template whose calls cannot be read must not show the model its own format.
            support = dialect.support if calls else replace(dialect.support, tools=None, calls=None)
            self._renderers[name] = PromptRenderer(dialect.trials, support, self._calls)
        self._frame = self._dialect.frame if self._dialect else Frame()
        self._with_tools = Syntax.of(self._calls, self._reasoning, self._frame, tokens)
        self._without_tools = Syntax.of(None, self._reasoning, self._frame, tokens)
        self._constraints = Constraints(Checker(tokenizer, vocab_size), config.constrained_json_whitespace_pattern)

    def prepare(self, conversation: Conversation, rendered: str | None = None) -> ChatPrompt:
        """`rendered` is the end of a prompt that the client has made itself. The template then renders nothing."""
        name = self._template_name(conversation)
        callable_tools = _callable_tools(conversation)
        conversation, attachments = self._attach_media(conversation)
        efforts = self._dialects[name].efforts
        asked = efforts.variables(conversation.thinking, conversation.reasoning_effort, conversation.template_kwargs)
        variables = efforts.with_defaults(asked, self._default_variables)
        text = rendered
        if text is None:
            listed = conversation.tools if conversation.listed_tools is None else conversation.listed_tools
            text = self._renderers[name].render(replace(conversation, tools=listed), variables, attachments)

        syntax = self._reply_syntax(conversation, text, thinks=efforts.thinks(variables))
        if syntax.reasoning and syntax.start == "turn" and syntax.thinks and conversation.reasoning_budget is not None:
            # The budget is counted from the first token, so the model must not be left to open its reasoning.
            text += syntax.frame.first_start + syntax.reasoning.opener
            syntax = replace(syntax, start="reasoning")
        limits, grammar = self._constraint(conversation, callable_tools, syntax)
        rules = CallRules(
            self._calls,
            tools={tool.name: tool.parameters for tool in callable_tools},
            earlier_calls=_count_calls(conversation),
            constrained=grammar is not None,
        )
        new_parser = partial(ReplyParser, replace(syntax, calls=rules if callable_tools else None))
        return ChatPrompt(
            text,
            reasoning_limits=limits,
            grammar=grammar,
            marker_ids=tuple(syntax.markup.marker_ids.values()),
            new_parser=new_parser,
            media=attachments.media if attachments else (),
            call_token_ids=self._call_token_ids() if callable_tools else (),
        )

    def constrain(self, output_format: OutputFormat) -> Recipe:
        """The grammar for a raw prompt."""
        return Recipe.of(output_format, partial(self._constraints.answer, output_format), output_format.param)

    def text_parser(
        self, tool_call_parser: str | None = None, reasoning_parser: str | None = None, tools: Sequence[Tool] = ()
    ) -> ReplyParser:
        """A parser for text that comes without token ids. None leaves a part unparsed; "auto" is the model's format."""
        calls = self._calls if tool_call_parser == "auto" else self._call_format(tool_call_parser, "tool_call_parser")
        reasoning = self._reasoning
        if reasoning_parser != "auto":
            reasoning = self._reasoning_format(reasoning_parser, "reasoning_parser")
        frame = self._frame if "auto" in (tool_call_parser, reasoning_parser) else Frame()
        syntax = replace(
            Syntax.of(calls, reasoning, frame, {}),
            calls=CallRules(calls, {tool.name: tool.parameters for tool in tools}) if calls else None,
            start="reasoning" if reasoning and reasoning.implied else "turn",
        )
        return ReplyParser(syntax)

    def _template_name(self, conversation: Conversation) -> str:
        if not self._renderers:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template.",
                "messages",
            )
        return "tool_use" if conversation.tools and "tool_use" in self._renderers else "default"

    def _reply_syntax(self, conversation: Conversation, prompt: str, thinks: bool) -> Syntax:
        syntax = self._with_tools if conversation.tools else self._without_tools
        return replace(
            syntax,
            start=_initial_state(prompt, conversation, syntax),
            thinks=thinks,
            separate_reasoning=conversation.separate_reasoning,
            structured=conversation.output_format is not None and conversation.tool_choice != "required",
        )

    def _call_format(self, name: str | None, param: str) -> CallFormat | None:
        """Where a name means the template's own format, the template knows its spacing best."""
        if self._dialect and (name == "auto" or name in self._dialect.call_names):
            return self._dialect.calls
        return _named(CALL_FORMATS, name, param)

    def _reasoning_format(self, name: str | None, param: str) -> ReasoningFormat | None:
        if name == "auto":
            return next(filter(None, (dialect.reasoning for dialect in self._dialects.values())), None)
        return _named(REASONING_FORMATS, name, param)

    def _call_token_ids(self) -> tuple[int, ...]:
        """The markers that only a tool call has."""
        markers = self._with_tools.markup.marker_ids
        others = self._without_tools.markup.marker_ids.keys() - {self._calls.frame.call_end}
        return tuple(token_id for marker, token_id in markers.items() if marker not in others)

    def _attach_media(self, conversation: Conversation) -> tuple[Conversation, Attachments | None]:
        if not media_of(conversation.messages):
            return conversation, None
        if self.placeholders is None:
            messages = without_media(conversation.messages, conversation.continue_final_message)
            return replace(conversation, messages=messages), None
        return conversation, Attachments(self.placeholders)

    def _constraint(
        self, conversation: Conversation, tools: list[Tool], syntax: Syntax
    ) -> tuple[Constraint | None, Recipe | None]:
        reasoning = syntax.reasoning if syntax.start == "reasoning" else None
        budget = conversation.reasoning_budget if reasoning else None
        has_grammar = conversation.output_format is not None or _restricts_calls(conversation)
        if not has_grammar and budget is None:
            return None, None
        closer: tuple[int, ...] = ()
        if reasoning and reasoning.closer in syntax.markup.marker_ids:
            closer = (syntax.markup.marker_ids[reasoning.closer],)
        elif reasoning and budget is not None:
            if has_grammar:  # text can be tokenized in many ways, and the scheduler would miss all but one
                raise RequestError(
                    f"This model has no single token for {reasoning.closer}, "
                    "so a reasoning budget cannot be combined with an output format or a tool constraint."
                )
            closer = tuple(self._tokenizer.encode(reasoning.closer, add_special_tokens=False))
        limits = Constraint(reasoning_end=closer, reasoning_budget=budget)
        if not has_grammar:
            return limits, None
        rules = ReplyRules(
            self._calls if conversation.tools else None,
            offered=tuple(tool.name for tool in conversation.tools),
            required=conversation.tool_choice == "required",
            parallel=conversation.parallel_tool_calls,
            reasoning=syntax.reasoning,
            frame=syntax.frame,
            start="closed" if closer else syntax.start,
        )
        output_format = conversation.output_format

        def attempt(quick: bool) -> str:
            answer = self._constraints.answer(output_format, quick) if output_format else None
            return self._constraints.reply(replace(rules, answer=answer), tools, syntax.markup, quick)

        cache_key = rules, tools, output_format  # the markup is left out, since it is fixed for the model's life
        param = output_format.param if output_format else "tools"
        return limits, Recipe.of(cache_key, attempt, param)


def _named(rows: tuple[NamedFormat[F], ...], name: str | None, param: str) -> F | None:
    try:
        return named(rows, name) if name and name != "auto" else None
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


def _count_calls(conversation: Conversation) -> int:
    return sum(isinstance(block, ToolCall) for message in conversation.messages for block in message.blocks)


def _restricts_calls(conversation: Conversation) -> bool:
    return bool(conversation.tools) and (
        conversation.tool_choice != "auto"
        or conversation.allowed_tools is not None
        or not conversation.parallel_tool_calls
        or any(tool.strict for tool in conversation.tools)
    )


def _initial_state(prompt: str, conversation: Conversation, syntax: Syntax) -> ParserState:
    """Where in a reply the prompt leaves the model."""
    reasoning = syntax.reasoning
    prefill = ""
    if conversation.continue_final_message:
        prefill = "".join(block.text for block in conversation.messages[-1].blocks if isinstance(block, Text))
    if reasoning is None:
        return "text" if prefill else "turn"
    opener = reasoning.opener.strip()
    tail = prompt[-256:].rstrip()
    if tail.endswith(opener) or prefill.rfind(opener) > prefill.rfind(reasoning.closer):
        return "reasoning"
    if tail.endswith(reasoning.closer):
        return "answer"
    if prefill or (syntax.frame.answer and tail.endswith(syntax.frame.answer)):
        return "text"
    return "reasoning" if reasoning.implied else "turn"
