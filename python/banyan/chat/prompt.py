"""Renders a conversation through one template, so that its tools and every message reach the model."""

from dataclasses import replace

from banyan.chat.conversation import Conversation, Text, Tool, ToolCall
from banyan.chat.formats import SMOLLM2, CallFormat
from banyan.chat.history import arrange
from banyan.chat.listings import Listings
from banyan.chat.media import Showing
from banyan.chat.shapes import Json, find_shapes
from banyan.chat.template import Template
from banyan.chat.tool_text import describe_tools
from banyan.protocol.messages import RequestError

_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "chat_template"})
_CUT = "\ue000cut\ue000"


class Prompter:
    def __init__(self, template: Template, calls: CallFormat | None) -> None:
        self._template = template
        self._shapes = find_shapes(template)
        if calls is None:  # the template may have a format of its own, but we could not read its calls
            self._shapes = replace(self._shapes, tools=None, calls=None)
        self._calls = calls or SMOLLM2
        shape = self._shapes.tools
        self._with_tools = Listings(template, shape) if shape and shape.only_listed else template

    def render(self, conversation: Conversation, showing: Showing | None = None) -> str:
        if reserved := sorted(_OWN_VARIABLES & conversation.template_kwargs.keys()):
            raise RequestError(f"`{reserved[0]}` cannot be a template argument.", "chat_template_kwargs")
        if not conversation.messages:
            raise RequestError("A conversation needs at least one message.", "messages")
        functions, shape = [_function(tool) for tool in conversation.tools], self._shapes.tools
        tools, guide = None, ""
        if functions and shape:
            tools = [shape.wrap(function) for function in functions]
        elif functions:
            try:
                guide = describe_tools(functions, self._calls, conversation.tool_choice != "none")
            except (RecursionError, UnicodeError) as error:
                raise RequestError("`tools` is nested too deeply, or is not valid Unicode.", "tools") from error
        messages, continues = conversation.messages, conversation.continue_final_message
        if continues:
            if any(isinstance(block, ToolCall) for block in messages[-1].blocks):
                raise RequestError("A message with tool calls cannot be continued.", "continue_final_message")
            messages = [*messages[:-1], replace(messages[-1], blocks=[*messages[-1].blocks, Text(_CUT + " ")])]
        variables = {"tools": tools, "add_generation_prompt": conversation.add_generation_prompt and not continues}
        arranged = arrange(showing.mark(messages) if showing else messages, self._shapes, self._calls, guide)
        render, variables = (
            (self._with_tools if tools else self._template).render,
            conversation.template_kwargs | variables,
        )
        text = showing.render(render, arranged, variables) if showing else render(arranged, variables)
        return _cut(text) if continues else text


def _function(tool: Tool) -> Json:
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return function


def _cut(text: str) -> str:
    """The prompt up to the final message's end. If the template trims messages, that one is trimmed too."""
    kept, cut, rest = text.rpartition(_CUT)
    if not cut:
        raise RequestError("The model's chat template does not show the final message.", "continue_final_message")
    return kept if rest.startswith(" ") else kept.rstrip()
