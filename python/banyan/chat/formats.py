"""How each model family writes tool calls and reasoning. The parser, the grammar and the prompt all read this data.

Literals are spelled as the model's template spells them. Grammars write them so; the parser also takes other spacing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar


@dataclass(frozen=True)
class Pairs:
    """Arguments as keys and values: key_start KEY key_end VALUE value_end, with `separator` between pairs.

    `tagged` values are raw text, typed by the tool's schema. `python` values are Python literals. `quoted` values are
    JSON with bare keys and with strings between two `quote`s.
    """

    values: Literal["tagged", "python", "quoted"]
    key_end: str
    key_start: str = ""
    value_end: str = ""
    separator: str = ""
    quote: str = ""
    python_words: bool = False  # True, False and None, not true, false and null


@dataclass(frozen=True)
class Frame:
    """The markup around every message of a reply, for a model that writes several in one turn."""

    start: str = ""  # begins each message; the prompt holds the first
    answer: str = ""  # begins the answer
    others: tuple[str, ...] = ()

    @property
    def literals(self) -> tuple[str, ...]:
        return (self.start, self.answer, *self.others) if self.start else ()


@dataclass(frozen=True)
class CallFormat:
    """A group of calls is `opener` CALL... `closer`.

    A call is call_start NAME name_end ARGUMENTS call_end, or else a JSON envelope that holds the name and arguments.
    """

    names: tuple[str, ...]  # for --tool-call-parser
    signs: tuple[tuple[str, ...], ...]  # a template that holds every string of one of these uses the format
    opener: str
    closer: str = ""
    call_start: str = ""
    name_end: str = ""
    call_end: str = ""
    pairs: Pairs | None = None  # None for JSON arguments
    envelope: str = ""  # the envelope's key for the arguments, if calls are written as envelopes
    separator: str | None = ""  # between calls; None if a reply holds only one
    grouped: bool = False  # whether parallel calls share a group
    bracketed: bool = False  # whether a group's calls are between [ and ]
    bare: bool = False  # whether the opener and closer are usually left out
    annotated: bool = False  # whether text between the name and the last word of name_end is ignored
    other_openers: tuple[str, ...] = ()
    ids: Literal["openai", "mistral", "numbered"] = "openai"  # a numbered call has ":" and its number after the name
    frame: Frame = Frame()

    @property
    def literals(self) -> tuple[str, ...]:
        own = (self.opener, self.closer, self.call_start, self.name_end, self.call_end, *self.other_openers)
        pairs = self.pairs
        return own + ((pairs.key_start, pairs.key_end, pairs.value_end, pairs.quote) if pairs else ())


@dataclass(frozen=True)
class ReasoningFormat:
    names: tuple[str, ...]  # for --reasoning-parser
    signs: tuple[tuple[str, ...], ...]
    opener: str
    closer: str
    implied: bool = False  # the output starts inside the reasoning, even if the prompt does not open it
    on_request: bool = False  # the model reasons only if a template argument asks it to
    frame: Frame = Frame()


_HARMONY = Frame(
    "<|start|>assistant",
    "<|channel|>final<|message|>",
    (
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|end|>",
        "<|call|>",
        "<|return|>",
    ),
)
_MISTRAL = CallFormat(
    ("mistral",), (("[TOOL_CALLS]", "[ARGS]"),), "[TOOL_CALLS]", name_end="[ARGS]", annotated=True, ids="mistral"
)
SMOLLM2 = CallFormat(
    ("smollm2",),
    (("<tool_call>[",),),
    "<tool_call>",
    "</tool_call>",
    envelope="arguments",
    separator=", ",
    grouped=True,
    bracketed=True,
)

# Where several formats match a template, the first wins.
CALL_FORMATS = (
    CallFormat(
        ("gpt-oss", "openai"),
        (("<|channel|>", "<|message|>"),),
        "<|channel|>commentary to=functions.",
        name_end=" <|constrain|>json<|message|>",
        separator=None,
        annotated=True,
        other_openers=("<|start|>assistant to=functions.", "<|channel|>analysis to=functions."),
        frame=_HARMONY,
    ),
    CallFormat(
        ("kimi_k2",),
        (("<|tool_calls_section_begin|>",),),
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        call_start="<|tool_call_begin|>functions.",
        name_end="<|tool_call_argument_begin|>",
        call_end="<|tool_call_end|>",
        grouped=True,
        ids="numbered",
    ),
    CallFormat(
        ("deepseekv3", "deepseek_v3"),
        (("<｜tool▁calls▁begin｜>", "```json"),),
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        call_start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        name_end="\n```json\n",
        call_end="\n```<｜tool▁call▁end｜>",
        separator="\n",
        grouped=True,
    ),
    CallFormat(
        ("deepseekv31", "deepseek_v31"),
        (("<｜tool▁calls▁begin｜>",),),
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        call_start="<｜tool▁call▁begin｜>",
        name_end="<｜tool▁sep｜>",
        call_end="<｜tool▁call▁end｜>",
        grouped=True,
    ),
    CallFormat(
        ("gemma4",),
        (("<|tool_call>",),),
        "<|tool_call>",
        "<tool_call|>",
        call_start="call:",
        name_end="{",
        call_end="}",
        pairs=Pairs("quoted", ":", separator=",", quote='<|"|>'),
    ),
    CallFormat(
        ("qwen3_coder", "qwen3_xml"),
        (("<tool_call>", "<function=", "<parameter="),),
        "<tool_call>\n",
        "\n</tool_call>",
        call_start="<function=",
        name_end=">\n",
        call_end="</function>",
        pairs=Pairs("tagged", ">\n", "<parameter=", "\n</parameter>\n", python_words=True),
        separator="\n",
    ),
    CallFormat(
        ("glm47", "glm"),
        (("</arg_key><arg_value>",),),
        "<tool_call>",
        "</tool_call>",
        pairs=Pairs("tagged", "</arg_key><arg_value>", "<arg_key>", "</arg_value>"),
    ),
    CallFormat(
        ("glm45", "glm"),
        (("<arg_key>",),),
        "<tool_call>",
        "</tool_call>",
        name_end="\n",
        pairs=Pairs("tagged", "</arg_key>\n<arg_value>", "<arg_key>", "</arg_value>\n"),
        separator="\n",
    ),
    _MISTRAL,
    replace(_MISTRAL, signs=(("[TOOL_CALLS]",),), envelope="arguments", separator=", ", grouped=True, bracketed=True),
    SMOLLM2,
    CallFormat(
        ("qwen25", "qwen", "hermes"),
        (("<tool_call>",),),
        "<tool_call>\n",
        "\n</tool_call>",
        envelope="arguments",
        separator="\n",
    ),
    CallFormat(
        ("pythonic", "llama4_pythonic"),
        (("<|python_start|>",), ("[func_name1(",)),
        "<|python_start|>",
        "<|python_end|>",
        name_end="(",
        call_end=")",
        pairs=Pairs("python", "=", separator=", ", python_words=True),
        separator=", ",
        grouped=True,
        bracketed=True,
        bare=True,
    ),
    CallFormat(
        ("llama3", "llama3_json", "llama4_json"),
        (("<|python_tag|>",), ("ipython", '"parameters": ')),
        "<|python_tag|>",
        envelope="parameters",
        separator="; ",
        grouped=True,
        bare=True,
    ),
)

REASONING_FORMATS = (
    ReasoningFormat(
        ("gpt-oss", "openai_gptoss"),
        (("<|channel|>", "<|message|>"),),
        "<|channel|>analysis<|message|>",
        "<|end|>",
        frame=_HARMONY,
    ),
    ReasoningFormat(("gemma4",), (("<|channel>",),), "<|channel>thought\n", "<channel|>", on_request=True),
    ReasoningFormat(("kimi",), (("◁think▷",),), "◁think▷", "◁/think▷"),
    ReasoningFormat(("mistral",), (("[THINK]",),), "[THINK]", "[/THINK]"),
    ReasoningFormat(
        ("qwen3", "glm45", "glm47", "kimi_k2", "deepseek-v3", "deepseek_v3"),
        (("<think>",), ("</think>",)),
        "<think>",
        "</think>",
    ),
    ReasoningFormat(("deepseek-r1", "deepseek_r1", "qwen3-thinking"), (), "<think>", "</think>", implied=True),
)

F = TypeVar("F", CallFormat, ReasoningFormat)


def detect(formats: Iterable[F], template: str) -> F | None:
    return next((f for f in formats if any(all(sign in template for sign in signs) for signs in f.signs)), None)


def choose(formats: Sequence[F], name: str, template: str) -> F | None:
    """The format of that name, or the template's for "auto". The template also decides among formats of one name."""
    if name == "auto":
        return detect(formats, template)
    named = [f for f in formats if name in f.names]
    if not named:
        known = sorted({name for f in formats for name in f.names})
        raise LookupError(f"{name!r} is not one of auto, {', '.join(known)}.")
    return detect(named, template) or named[0]
