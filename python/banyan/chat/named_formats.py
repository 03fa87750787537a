"""The formats that --tool-call-parser and --reasoning-parser can name, under SGLang's and vLLM's names.

A model needs no row here: its formats are learned from its template. A row serves text that comes without a template,
a template that never writes a call, and quirks of a model that its template does not show.
"""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from banyan.chat.formats import KEY_HOLE, NAME_HOLE, NUMBER_HOLE, CallFormat, Envelope, Frame, Pairs, ReasoningFormat

F = TypeVar("F", CallFormat, ReasoningFormat)


@dataclass(frozen=True)
class NamedFormat(Generic[F]):
    names: tuple[str, ...]
    format: F
    signs: tuple[str, ...] = ()  # a template that shows no example, and mentions one of these, uses the format
    overrides_template: bool = False  # it knows more than a template shows, so it wins over the format that is learned


def _envelopes(opener: str, closer: str, arguments: str = "arguments") -> CallFormat:
    """One JSON object for each call, each in a group of its own."""
    return CallFormat(
        opener,
        closer,
        call_start='{"name": "',
        name_end=f'", "{arguments}": ',
        call_end="}",
        envelope=Envelope(arguments=arguments),
        separator="\n",
    )


def _listed(calls: CallFormat) -> CallFormat:
    """The same calls, as the items of one list in square brackets."""
    return replace(calls, separator=", ", grouped=True, brackets=("[", "]"))


def _invocations(group: str, prefix: str = "", says_type: bool = False) -> CallFormat:
    """`<invoke name="...">` around each call, and `<parameter name="...">` around each value."""
    pairs = Pairs("tagged", key_start=f'<{prefix}parameter name="', key_end='">', value_end=f"</{prefix}parameter>\n")
    if says_type:
        pairs = replace(pairs, key_end='" string="true">', json_key_end='" string="false">')
    return CallFormat(
        opener=f"<{group}>\n",
        closer=f"\n</{group}>",
        call_start=f'<{prefix}invoke name="',
        name_end='">\n',
        call_end=f"</{prefix}invoke>",
        pairs=pairs,
        separator="\n",
        grouped=True,
    )


def _function_tags(group: str) -> CallFormat:
    """`<function=...>` around each call, and `<parameter=...>` around each value."""
    return CallFormat(
        opener=f"<{group}>\n",
        closer=f"\n</{group}>",
        call_start="<function=",
        name_end=">\n",
        call_end="</function>",
        pairs=Pairs("tagged", key_start="<parameter=", key_end=">\n", value_end="\n</parameter>\n"),
        separator="\n",
    )


def _python(opener: str, closer: str) -> CallFormat:
    """[name(key=value, ...), ...]"""
    pairs = Pairs("python", key_end="=", separator=", ")
    return _listed(CallFormat(opener, closer, name_end="(", call_end=")", pairs=pairs))


def _minimax_m3() -> CallFormat:
    tag = "]<]minimax[>[<"  # a token of its own precedes every tag
    return CallFormat(
        opener=f"{tag}tool_call>\n",
        closer=f"\n{tag}/tool_call>",
        call_start=f'{tag}invoke name="',
        name_end='">',
        call_end=f"{tag}/invoke>",
        pairs=Pairs("elements", key_start=tag, key_end=">", value_end=f"{tag}/{KEY_HOLE}>", item="item"),
        separator="\n",
        grouped=True,
    )


_HARMONY_FRAME = Frame(
    start="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    ends=("<|end|>", "<|call|>", "<|return|>"),
    header_tags=("<|channel|>", "<|constrain|>", "<|message|>"),
    call_end="<|call|>",
)
_HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    name_end=" <|constrain|>json<|message|>",
    separator=None,
    other_heads=(
        f"<|channel|>commentary to=functions.{NAME_HOLE}<|constrain|>json<|message|>",
        f" to=functions.{NAME_HOLE}<|channel|>commentary json<|message|>",
    ),
    frame=_HARMONY_FRAME,
)
_MUSE_FRAME = Frame(start="<|start|>assistant", answer=" to=user<|message|>", ends=("<|eom|>", "<|eot|>"))
_MUSE = replace(
    _invocations("atem:function_calls", "atem:"),
    header=f" to={NAME_HOLE}<|message|>",
    separator="<|eom|><|start|>assistant",
    grouped=False,
    frame=_MUSE_FRAME,
)
_INKLING_FRAME = Frame(start="<|message_model|>", answer="<|content_text|>", ends=("<|end_message|>",))
_INKLING = replace(
    _envelopes("<|content_invoke_tool_json|>", "<|end_message|>", "args"),
    header=NAME_HOLE,
    separator="<|message_model|>",
    frame=_INKLING_FRAME,
)
_KIMI = CallFormat(
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
    call_start="<|tool_call_begin|>functions.",
    name_end="<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    grouped=True,
)
_DEEPSEEK_V31 = CallFormat(
    opener="<｜tool▁calls▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
    call_start="<｜tool▁call▁begin｜>",
    name_end="<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    grouped=True,
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    call_start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_end="\n```json\n",
    call_end="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_GEMMA = CallFormat(
    opener="<|tool_call>",
    closer="<tool_call|>",
    call_start="call:",
    name_end="{",
    call_end="}",
    pairs=Pairs("quoted", key_end=":", separator=",", quote='<|"|>'),
)
_GLM47 = CallFormat(
    opener="<tool_call>",
    closer="</tool_call>",
    pairs=Pairs("tagged", key_start="<arg_key>", key_end="</arg_key><arg_value>", value_end="</arg_value>"),
)
_GLM45 = replace(
    _GLM47,
    name_end="\n",
    pairs=Pairs("tagged", key_start="<arg_key>", key_end="</arg_key>\n<arg_value>", value_end="</arg_value>\n"),
    separator="\n",
)
_COHERE = CallFormat(
    opener="<|START_ACTION|>",
    closer="<|END_ACTION|>",
    call_start=f'{{"tool_call_id": "{NUMBER_HOLE}", "tool_name": "',
    name_end='", "parameters": ',
    call_end="}",
    envelope=Envelope(name="tool_name", arguments="parameters", others=("tool_call_id",)),
)
_APERTUS = CallFormat("<|tools_prefix|>", "<|tools_suffix|>", call_start='{"', name_end='": ', call_end="}")
_COHERE_FRAME = Frame(ends=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"))
_LLAMA = replace(_envelopes("<|python_tag|>", "", "parameters"), separator="; ", grouped=True, bare=True)
SMOLLM2 = _listed(_envelopes("<tool_call>", "</tool_call>"))

# Where several rows have the same name or sign, the first wins.
CALL_FORMATS = (
    NamedFormat(("gpt-oss", "openai"), _HARMONY, overrides_template=True),
    NamedFormat(("kimi_k2",), replace(_KIMI, ids="numbered"), ("<|tool_calls_section_begin|>",)),
    NamedFormat(("deepseekv3", "deepseek_v3"), _DEEPSEEK_V3, ("<｜tool▁calls▁begin｜>",)),
    NamedFormat(("deepseekv31", "deepseek_v31"), _DEEPSEEK_V31),
    NamedFormat(("deepseekv32", "deepseek_v32"), _invocations("｜DSML｜function_calls", "｜DSML｜", says_type=True)),
    NamedFormat(("deepseekv4", "deepseek_v4"), _invocations("｜DSML｜tool_calls", "｜DSML｜", says_type=True)),
    NamedFormat(("deepseekv41", "deepseek_v41"), _invocations("｜DSML｜ calls", "｜DSML｜ ", says_type=True)),
    NamedFormat(("minimax-m2", "minimax_m2"), _invocations("minimax:tool_call")),
    NamedFormat(("minimax-m3", "minimax_m3"), _minimax_m3()),
    NamedFormat(("muse", "muse_glimmer", "musespark"), _MUSE),
    NamedFormat(("inkling", "inkling2"), _INKLING),
    NamedFormat(("gemma4",), _GEMMA, ("<|tool_call>call:",)),
    NamedFormat(("qwen3_coder", "qwen3_xml", "qwen4", "step3p5"), _function_tags("tool_call"), ("<parameter=",)),
    NamedFormat(("seed_oss",), _function_tags("seed:tool_call")),
    NamedFormat(("glm47", "glm"), _GLM47, ("</arg_key><arg_value>",)),
    NamedFormat(("glm45", "glm", "poolside_v1", "ling3"), _GLM45, ("<arg_key>",)),
    NamedFormat(
        ("mistral",),
        CallFormat("[TOOL_CALLS]", name_end="[ARGS]", annotated=True, ids="mistral"),
        ("[ARGS]",),
        overrides_template=True,
    ),
    NamedFormat(
        ("mistral",),
        replace(_listed(_envelopes("[TOOL_CALLS]", "")), ids="mistral"),
        ("[TOOL_CALLS]",),
        overrides_template=True,
    ),
    NamedFormat(("smollm2",), SMOLLM2, ("<tool_call>[",)),
    NamedFormat(("qwen25", "qwen", "hermes"), _envelopes("<tool_call>\n", "\n</tool_call>"), ("<tool_call>",)),
    NamedFormat(("lfm2",), _python("<|tool_call_start|>", "<|tool_call_end|>"), ("<|tool_list_start|>",)),
    NamedFormat(
        ("olmo3",),
        replace(_python("<function_calls>", "</function_calls>"), separator="\n", brackets=("", "")),
        ("<function_calls>",),
    ),
    NamedFormat(("granite",), _listed(_envelopes("<|tool_call|>", "")), ("<|tool_call|>",)),
    NamedFormat(("phi4_mini_json",), _listed(_envelopes("functools", ""))),
    NamedFormat(("apertus", "apertus2509"), _listed(_APERTUS)),
    NamedFormat(("cohere_command3", "cohere_command4"), replace(_listed(_COHERE), frame=_COHERE_FRAME)),
    NamedFormat(
        ("pythonic", "llama4_pythonic"),
        replace(_python("<|python_start|>", "<|python_end|>"), bare=True),
        ("<|python_start|>", "[func_name1("),
        overrides_template=True,
    ),
    NamedFormat(("llama3", "llama3_json", "llama4_json"), _LLAMA, ("<|python_tag|>",), overrides_template=True),
)

_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    NamedFormat(
        ("gpt-oss", "openai_gptoss"),
        ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", frame=_HARMONY_FRAME),
        ("<|channel|>analysis",),
        overrides_template=True,
    ),
    NamedFormat(
        ("gemma4",),
        ReasoningFormat("<|channel>thought\n", "<channel|>", loses_opener=True),
        ("<|channel>",),
        overrides_template=True,
    ),
    NamedFormat(
        ("muse", "muse_glimmer", "musespark"), ReasoningFormat(" to=self<|message|>", "<|eom|>", frame=_MUSE_FRAME)
    ),
    NamedFormat(("inkling",), ReasoningFormat("<|content_thinking|>", "<|end_message|>", frame=_INKLING_FRAME)),
    NamedFormat(
        ("cohere_command3", "cohere_command4"),
        ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>", frame=_COHERE_FRAME),
    ),
    NamedFormat(("kimi",), ReasoningFormat("◁think▷", "◁/think▷"), ("◁think▷",)),
    NamedFormat(("mistral",), ReasoningFormat("[THINK]", "[/THINK]"), ("[THINK]",)),
    NamedFormat(("seed_oss",), ReasoningFormat("<seed:think>", "</seed:think>")),
    NamedFormat(("minimax-m3", "minimax_m3"), ReasoningFormat("<mm:think>", "</mm:think>")),
    NamedFormat(
        ("qwen3", "qwen4", "glm45", "glm47", "kimi_k2", "poolside_v1", "ling3"), _THINK, ("<think>", "</think>")
    ),
    NamedFormat(("deepseek-v3", "deepseek_v3", "deepseek-v4", "deepseek_v4", "deepseek-v41", "deepseek_v41"), _THINK),
    NamedFormat(("deepseek-r1", "deepseek_r1", "qwen3-thinking", "step3", "step3p5"), replace(_THINK, implied=True)),
    NamedFormat(("minimax", "minimax_m2", "nemotron_3", "nemotron_v3", "olmo3"), replace(_THINK, implied=True)),
    NamedFormat(("minimax-append-think", "minimax_m2_append_think"), replace(_THINK, implied=True, stays_in_text=True)),
)


def mentioned(rows: tuple[NamedFormat[F], ...], template: str) -> NamedFormat[F] | None:
    """The first row that has one of its signs in the template's source."""
    return next((row for row in rows if any(sign in template for sign in row.signs)), None)


def named(rows: tuple[NamedFormat[F], ...], name: str) -> F:
    for row in rows:
        if name in row.names:
            return row.format
    known = sorted({name for row in rows for name in row.names})
    raise LookupError(f"{name!r} is not one of auto, {', '.join(known)}.")
