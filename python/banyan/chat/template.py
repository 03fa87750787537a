"""Finds a checkpoint's chat templates, and renders them in a sandbox to the text that transformers gives."""

import codecs
import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
from jinja2.sandbox import ImmutableSandboxedEnvironment

from banyan.hub.checkpoint import read_json
from banyan.protocol.messages import RequestError
from banyan.settings.config import StartupError, user_path

Json = dict[str, Any]

BUILT_IN = Path(__file__).with_name("templates")
# Of processor time. Some templates go through all the messages for each message, and a thread cannot be stopped.
RENDER_SECONDS = 30


class TemplateTimeout(RequestError):
    """Unlike a template's refusal, it is no reason to try the conversation in another shape."""


class Template:
    """One compiled Jinja template."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        try:
            self._compiled = _ENVIRONMENT.from_string(_with_deadline(source))
            self.variables = sorted(jinja2.meta.find_undeclared_variables(_ENVIRONMENT.parse(source)))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from error
        except (SyntaxError, RecursionError) as error:  # Jinja leaves some faults to Python, such as a stray `break`
            raise StartupError(f"The chat template has an error: {error}") from error

    def render(self, messages: list[Json], variables: Json) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **self._special_tokens}
        own = {"messages": messages, "_deadline": time.thread_time() + RENDER_SECONDS}
        try:
            return self._compiled.render(defaults | variables | own)
        except TimeoutError:
            message = f"The model's chat template takes over {RENDER_SECONDS} s for {len(messages):,} messages."
            raise TemplateTimeout(f"{message} Shorten the conversation.", "messages") from None
        except Exception as error:  # a template is a program, and the request's values can make it raise anything
            raise RequestError(f"The model's chat template refused this conversation: {error}", "messages") from error


def _with_deadline(source: str) -> jinja2.nodes.Template:
    """The parsed template, in which each loop begins by looking at the clock."""
    tree = _ENVIRONMENT.parse(source)
    for loop in list(tree.find_all(jinja2.nodes.For)):
        loop.iter = jinja2.nodes.Filter(loop.iter, "before_deadline", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(_ENVIRONMENT)
    return tree


@jinja2.pass_context
def _before_deadline(context: jinja2.runtime.Context, items: object) -> object:
    if time.thread_time() > context["_deadline"]:
        raise TimeoutError
    return items


def as_parts(message: Json) -> Json:
    """The message with its content as a list of typed parts."""
    text = message["content"]
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}


def load_templates(choice: str | None, folder: Path, settings: dict[str, Any]) -> dict[str, Template]:
    """The templates by name: `default`, and `tool_use` if there is one. A base model has none."""
    sources = _chosen_sources(choice) if choice else _checkpoint_sources(folder, settings)
    if sources and "default" not in sources:
        raise StartupError(f"None of the chat templates {sorted(sources)} is named 'default'. Pass --chat-template.")
    tokens = _special_tokens(settings)
    return {name: Template(sources[name], tokens) for name in ("default", "tool_use") if name in sources}


def _chosen_sources(choice: str) -> dict[str, str]:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.jinja")}
    path = built_in.get(choice, user_path(choice))
    if path.suffix == ".json" and (sources := _named_sources(read_json(path))):
        return sources
    source = "" if path.suffix == ".json" else _read_source(path)
    if "messages" not in source:
        raise StartupError(
            f"--chat-template {choice!r} is neither a file with a template that reads `messages`, "
            f"nor one of {', '.join(sorted(built_in))}."
        )
    return {"default": source}


def _checkpoint_sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    sources = {name: source for name, path in files.items() if (source := _read_source(path))}
    return sources or _named_sources(settings) or _named_sources(read_json(folder / "chat_template.json"))


def _named_sources(settings: dict[str, Any]) -> dict[str, str]:
    match settings.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case dict(sources) if all(isinstance(source, str) for source in sources.values()):
            return sources
        case list(entries) if all(map(_is_named_source, entries)):
            return {entry["name"]: entry["template"] for entry in entries}
    raise StartupError("`chat_template` must be a string, or a list of objects with a `name` and a `template`.")


def _is_named_source(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _read_source(path: Path) -> str:
    """A template file's text, or "" if there is no such file. Jinja itself reads CRLF as LF."""
    try:
        content = path.read_bytes() if path.is_file() else b""
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"The chat template {path} could not be read: {error}") from error


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    spellings = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Unlike Jinja's own, it escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the text that training learns from. Serving renders its body and no more."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.filters["before_deadline"] = _before_deadline
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
