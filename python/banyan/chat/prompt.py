"""Renders a conversation through one template, so that its tools and every message reach the model."""

from contextlib import suppress
from dataclasses import replace

from banyan.chat.conversation import Conversation, Message, Text, Tool, ToolCall
from banyan.chat.formats import CallFormat
from banyan.chat.history import History
from banyan.chat.learning.support import TemplateSupport
from banyan.chat.learning.trials import Trials
from banyan.chat.listings import ToolListingCache
from banyan.chat.marks import PromptMarks, disguise_tags
from banyan.chat.media import Attachments
from banyan.chat.shown_tools import ShownTools
from banyan.chat.template import Json, TemplateTimeout
from banyan.chat.tool_text import describe_tools
from banyan.protocol.messages import RequestError

OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "chat_template"})
_CUT = "\ue000cut\ue000"


class PromptRenderer:
    def __init__(self, trials: Trials, support: TemplateSupport, calls: CallFormat) -> None:
        self._template = trials.template
        self._no_tools = trials.no_tools
        self._support = support
        self._calls = calls
        self._shown_tools = support.tools and ShownTools(trials, support.tools)
        self._listing_cache = (
            ToolListingCache(self._template, support.tools) if support.tools and support.tools.only_listed else None
        )

    def render(self, conversation: Conversation, variables: Json, attachments: Attachments | None = None) -> str:
        """A template may refuse what no trial foresaw. It then gets the conversation in ever plainer forms."""
        if reserved := sorted(OWN_VARIABLES & variables.keys()):
            raise RequestError(f"`{reserved[0]}` cannot be a template argument.", "chat_template_kwargs")
        if not conversation.messages:
            raise RequestError("A conversation needs at least one message.", "messages")
        continues = conversation.continue_final_message
        messages = _with_cut(conversation.messages) if continues else conversation.messages
        if attachments:
            messages = attachments.mark(messages)
        variables = variables | {"add_generation_prompt": conversation.add_generation_prompt and not continues}

        def attempt(support: TemplateSupport, disguised: bool) -> str:
            tools, listing = self._tools(conversation, support)
            marks = PromptMarks()
            history = History(support, self._calls)
            arranged = history.arrange(messages, listing, variables["add_generation_prompt"], marks)
            if disguised:
                arranged = [disguise_tags(message) for message in arranged]
            render = self._listing_cache.render if tools and self._listing_cache else self._template.render
            with_tools = variables | {"tools": tools or self._no_tools}
            text = attachments.render(render, arranged, with_tools) if attachments else render(arranged, with_tools)
            text = marks.resolve(text)
            return _cut(text) if continues else text

        try:
            return attempt(self._support, disguised=False)
        except TemplateTimeout:
            raise
        except RequestError:
            for support in self._support, self._support.plainest():
                with suppress(RequestError):
                    return attempt(support, disguised=True)
            raise

    def _tools(self, conversation: Conversation, support: TemplateSupport) -> tuple[list[Json] | None, str]:
        """The tools for the template to list, or else a description of them for the system message."""
        functions = [_function(tool) for tool in conversation.tools]
        if not functions:
            return None, ""
        try:
            if support.tools and self._shown_tools:
                return [self._shown_tools.shown(function) for function in functions], ""
            return None, describe_tools(functions, self._calls, conversation.tool_choice != "none")
        except (RecursionError, UnicodeError) as error:
            raise RequestError("`tools` is nested too deeply, or is not valid Unicode.", "tools") from error


def _function(tool: Tool) -> Json:
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return function


def _with_cut(messages: list[Message]) -> list[Message]:
    """For `continue_final_message`: marks the last message's end, where `_cut` then ends the prompt."""
    *earlier, last = messages
    if any(isinstance(block, ToolCall) for block in last.blocks):
        raise RequestError("A message with tool calls cannot be continued.", "continue_final_message")
    return [*earlier, replace(last, blocks=[*last.blocks, Text(_CUT + " ")])]


def _cut(text: str) -> str:
    """The prompt up to the final message's end. If the template trims messages, that one is trimmed too."""
    kept, cut, rest = text.rpartition(_CUT)
    if not cut:
        raise RequestError("The model's chat template does not show the final message.", "continue_final_message")
    return kept if rest.startswith(" ") else kept.rstrip()
