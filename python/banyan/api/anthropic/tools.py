"""The tools of a Messages request, and which of them are loaded."""

from banyan.api.body import Json, JsonObject, missing_field
from banyan.api.late_tools import describe_loaded
from banyan.chat.conversation import Tool
from banyan.protocol.messages import RequestError

_HOSTED_SEARCH = "tool_search_tool_"


def _parameters(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _editor(*commands: str) -> tuple[str, Json]:
    lines = "For view: the first and last line to show, from 1. A last line of -1 is the file's end."
    return "Views, creates and edits files.", _parameters(
        ["command", "path"],
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        path=_text("The path of a file, or for view of a directory."),
        view_range={"type": "array", "items": {"type": "integer"}, "description": lines},
        file_text=_text("For create: the whole content."),
        old_str=_text("For str_replace: the exact text to replace, which must occur once."),
        new_str=_text("For str_replace: the text that takes its place."),
        insert_line={"type": "integer", "description": "For insert: the line that the text follows. 0 is the start."},
        insert_text=_text("For insert: the text."),
    )


_BASH = (
    "Runs a command in a bash shell, which keeps its state from call to call.",
    _parameters(
        [],
        command=_text("The command. Required, unless restart is true."),
        restart={"type": "boolean", "description": "Starts a new shell instead."},
    ),
)
# Claude was trained on these tools, so a request names only their type. Any other model has to be told of them.
_BUILT_IN = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor("undo_edit"),
    "text_editor_20250124": _editor("undo_edit"),
    "text_editor_20250429": _editor(),
    "text_editor_20250728": _editor(),
}


class MessagesTool(JsonObject):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def is_hosted_search(self) -> bool:
        return (self.type or "").startswith(_HOSTED_SEARCH)

    def decode(self, where: str) -> Tool:
        description = self.description
        parameters = self.input_schema
        if self.type in _BUILT_IN:
            description, parameters = _BUILT_IN[self.type]
        elif self.type not in (None, "custom"):
            supported = "Only bash, text_editor and tools that bring an `input_schema` are supported."
            raise RequestError(f"`{where}.type` is {(self.type or '')[:40]!r}. {supported}", f"{where}.type")
        if self.name is None or parameters is None:
            param = f"{where}.name" if self.name is None else f"{where}.input_schema"
            raise missing_field(param)
        return Tool(self.name, description, parameters, bool(self.strict))


class MessagesToolset:
    """Follows which tools may be called, as the messages are read in order."""

    def __init__(self, specs: list[MessagesTool], forced_tool: str | None) -> None:
        # A deferred tool stays out of the prompt only if the client may have a tool of its own that finds it.
        uses_hosted_search = any(spec.is_hosted_search() for spec in specs)
        can_search = not uses_hosted_search and not all(spec.defer_loading for spec in specs)
        self._listed: list[Tool] = []
        self._known: dict[str, Tool] = {}
        for index, spec in enumerate(specs):
            if spec.is_hosted_search():
                continue
            tool = spec.decode(f"tools[{index}]")
            self._known[tool.name] = tool
            is_deferred = can_search and spec.defer_loading
            if not is_deferred or tool.name == forced_tool:
                self._listed.append(tool)
        self._loaded: dict[str, Tool] = {}
        self._removed: set[str] = set()

    def define(self, tool: Tool) -> None:
        self._known[tool.name] = tool

    def load(self, names: list[str]) -> str:
        """Makes the tools callable, and returns what the model is told. A name may outlive its MCP server.

        A tool is described once, however often it is loaded, so that the prompt grows no faster than the request.
        """
        found = [self._known[name] for name in dict.fromkeys(names) if name in self._known]
        new = [tool for tool in found if self._loaded.get(tool.name) is not tool]
        described = [tool for tool in found if self._loaded.get(tool.name) is tool]
        self._loaded |= {tool.name: tool for tool in found}
        self._removed -= set(names)
        lines = [describe_loaded(new)] if new else []
        lines += [f"The tool {tool.name} is available, as described above." for tool in described]
        lines += [f"The tool {name} is not available." for name in names if name not in self._known]
        return "\n".join(lines)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def listed(self) -> list[Tool]:
        """The tools that the template lists at the top of the prompt."""
        return self._listed or self.callable()

    def callable(self) -> list[Tool]:
        """The tools that the reply may call."""
        tools = [tool for tool in self._listed if tool.name not in self._loaded] + list(self._loaded.values())
        return [tool for tool in tools if tool.name not in self._removed]
