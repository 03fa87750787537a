"""Chat models on real templates and a small tokenizer, and a stand-in for the detokenizer."""

import functools
import json
import tempfile
from pathlib import Path

import tokenizers
from llguidance import LLMatcher

from banyan.chat.conversation import Conversation, Message, Text, Tool, ToolCall
from banyan.chat.events import Delta, End, Start, collect
from banyan.chat.model import ChatModel
from banyan.grammar.compiler import load_vocabulary
from banyan.settings.config import ChatConfig
from banyan.text.tokenizer import Tokenizer

DATA = Path(__file__).parents[2] / "data"
SAMPLES = json.loads((DATA / "tool-calls.json").read_text())
TOOLS = [Tool(**tool["function"]) for tool in SAMPLES["tools"]]
SPECIAL = """
    [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|python_tag|> <|python_start|> <|python_end|> <|start|> <|channel|>
    <|message|> <|constrain|> <|end|> <|call|> <|return|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|>
    <|tool_call_end|> <|tool_call_start|> <|eom|> <|message_model|> <|content_text|> <|content_thinking|>
    <|content_invoke_tool_json|> <|end_message|>
"""
ADDED = """
    <tool_call> </tool_call> <think> </think> <arg_key> </arg_key> <arg_value> </arg_value> <｜tool▁calls▁begin｜>
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜
"""
ADD, NOTE = {"name": "add", "arguments": {"a": 1, "b": -2}}, {"name": "note", "arguments": {"text": "done"}}
ADD_JSON, NOTE_JSON = json.dumps(ADD), json.dumps(NOTE)
DS_BEGIN, DS_END, DS_SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
KIMI_CALL = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
# `add`, then `note`, in every format that can hold two calls.
TWO_CALLS = {
    sample["parser"]: sample["output"].split("</think>")[-1].lstrip()
    for sample in SAMPLES["samples"]
    if sample["calls"] == [ADD, NOTE]
} | {
    "smollm2": f"<tool_call>[{ADD_JSON}, {NOTE_JSON}]</tool_call>",
    "mistral-array": f"[TOOL_CALLS][{ADD_JSON}, {NOTE_JSON}]",
    "llama3": f"{ADD_JSON}; {NOTE_JSON}".replace("arguments", "parameters"),
    "pythonic": '[add(a=1, b=-2), note(text="done")]',
    "deepseekv31": f'<｜tool▁calls▁begin｜>{DS_BEGIN}add{DS_SEP}{{"a": 1, "b": -2}}{DS_END}'
    f'{DS_BEGIN}note{DS_SEP}{{"text": "done"}}{DS_END}<｜tool▁calls▁end｜>',
    "kimi_k2": "<|tool_calls_section_begin|>"
    + KIMI_CALL.format("add:0", '{"a": 1, "b": -2}')
    + KIMI_CALL.format("note:1", '{"text": "done"}')
    + "<|tool_calls_section_end|>",
}
# Each format, as the template and the --tool-call-parser that select it. One without a template goes by its name.
FORMATS = {name: ("smollm2", name) for name in TWO_CALLS} | {
    "qwen25": ("qwen2_5", "auto"),
    "smollm2": ("smollm2", "auto"),
    "mistral": ("mistral_medium_3_5", "auto"),
    "mistral-array": ("mistral_array", "auto"),
    "llama3": ("llama3_1", "auto"),
    "qwen3_coder": ("qwen3_coder", "auto"),
    "glm45": ("glm4moe", "auto"),
    "glm47": ("glm4_7", "auto"),
    "gemma4": ("gemma4", "auto"),
    "deepseekv3": ("deepseekv3_v3", "auto"),
    "deepseekv31": ("deepseekv3_v5", "auto"),
    "gpt-oss": ("gptoss", "auto"),
}
OWN_TEMPLATES = {
    "mistral_array": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS]"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}{% endfor %}",
    "looks_up": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% for t in tools or [] if t.function.name == m.name %} is known{% endfor %}{% endfor %}",
    "flat": "{% for t in tools or [] %}{{ t.name + ': ' + t.description }} {{ t.parameters | tojson }}\n{% endfor %}"
    "Call with <tool_call>.\n{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
}
PUBLISHED = sorted(path.stem for path in (DATA / "templates").glob("*.jinja"))
NO_THINKING = {"enable_thinking": False}


def template_source(name):
    """`name` is that of a template, or else a template itself."""
    if "{" in name:
        return name
    return OWN_TEMPLATES.get(name) or (DATA / "templates" / f"{name}.jinja").read_text()


@functools.cache
def backend(markers=True):
    """Trained on the samples, so that its tokens straddle the edges of markup as a real model's do."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([sample["output"] for sample in SAMPLES["samples"]], trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", *(SPECIAL.split() if markers else ())])
    tokenizer.add_tokens(ADDED.split() if markers else [])
    return tokenizer


def tokenizer(markers=True, source=""):
    settings = {"chat_template": source, "bos_token": "<s>", "eos_token": "</s>"}
    folder = Path(tempfile.gettempdir()) / "no-such-checkpoint"
    return Tokenizer(backend(markers), settings, folder, (backend(markers).token_to_id("</s>"),))


@functools.cache
def vocabulary(markers=True):
    return load_vocabulary(tokenizer(markers), 0)


@functools.lru_cache(maxsize=4)  # each may hold a process
def model(template, parser="auto", markers=True, **config):
    return ChatModel(ChatConfig(tool_call_parser=parser, **config), tokenizer(markers, template_source(template)), 0)


def say(role, text):
    return Message(role, [Text(text)])


def ask(**fields):
    return Conversation([say("user", "Go.")], **fields)


def prepare(format_name, markers=True, **fields):
    fields = {"tools": TOOLS, "template_kwargs": NO_THINKING} | fields
    return model(*FORMATS[format_name], markers).prepare(ask(**fields))


def encode(text, markers=True):
    return backend(markers).encode(text, add_special_tokens=False).ids


def units(prompt, token_ids, markers=True):
    """An output as its characters and marker tokens, each with whether it is a marker."""
    found, run = [], []
    for token_id in [*token_ids, None]:
        if token_id is None or token_id in prompt.marker_ids:
            found += [(character, False) for character in backend(markers).decode(run, skip_special_tokens=False)]
            found += [] if token_id is None else [(backend(markers).id_to_token(token_id), True)]
            run = []
        else:
            run.append(token_id)
    return found


def run(prompt, output, cuts=()):
    """The events of an output of `units`, fed in pieces that end at `cuts`."""
    parser, events = prompt.new_parser(), []
    for start, end in zip([0, *cuts], [*cuts, len(output)]):
        text, offsets = "", []
        for piece, is_marker in output[start:end]:
            offsets += [len(text)] * is_marker
            text += piece
        events += parser.feed(text, offsets or None)
    return events + parser.finish()


def summary(events):
    """Checks the events' shape. Text is a string, reasoning a 1-tuple, and a call (name, arguments, complete)."""
    index, kind, ends = -1, None, []
    for event in events:
        if isinstance(event, Start):
            assert kind is None and event.index == index + 1
            index, kind = event.index, event.kind
            assert bool(event.id) == bool(event.name) == (kind == "tool_call")
        assert (event.index, event.kind) == (index, kind)
        assert not isinstance(event, Delta) or event.text
        if isinstance(event, End):
            ends.append(event.complete)
            kind = None
    assert kind is None
    ids = [event.id for event in events if isinstance(event, Start) and event.id]
    assert len(set(ids)) == len(ids)
    return [
        (b.name, b.arguments, complete) if isinstance(b, ToolCall) else b.text if isinstance(b, Text) else (b.text,)
        for b, complete in zip(collect(events), ends)
    ]


def parse(prompt, text, markers=True):
    """The summary of an output, which must be the same whole and a character at a time."""
    output = units(prompt, encode(text, markers), markers)
    whole = summary(run(prompt, output))
    assert summary(run(prompt, output, range(1, len(output)))) == whole, text
    return whole


def calls_of(blocks):
    calls = [block for block in blocks if isinstance(block, tuple) and len(block) == 3]
    return [{"name": name, "arguments": json.loads(text)} for name, text, complete in calls if complete]


def matcher(constraint, markers=True):
    found = LLMatcher(vocabulary(markers), constraint.grammar, log_level=0)
    assert not found.is_error(), found.get_error()
    return found


def allows(constraint, text, markers=True):
    found = matcher(constraint, markers)
    return found.consume_tokens(encode(text, markers)) and found.is_accepting()
