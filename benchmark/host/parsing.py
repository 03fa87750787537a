"""Measures the front's cost of tool calls: parsing a token, and preparing a prompt with 30 tools. Needs no GPU.

python benchmark/host/parsing.py
"""

import argparse
import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from banyan.chat.calls import CallRules
from banyan.chat.conversation import Conversation, Message, Text, Tool
from banyan.chat.events import collect
from banyan.chat.formats import Frame
from banyan.chat.model import ChatModel
from banyan.chat.named_formats import CALL_FORMATS
from banyan.chat.parser import ReplyParser, Syntax
from banyan.chat.tool_text import write_calls
from banyan.settings.config import ChatConfig, ModelConfig
from banyan.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
TEMPLATES = ("smollm2", "qwen3", "llama3_1", "glm4_7", "qwen3_coder", "gptoss", "gemma4")
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "rows": {"type": "array"}}}
REPEATS = 3


def least_seconds(work, repeats=REPEATS):
    """In the thread's own processor time, so that other load on the machine counts for little."""
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return min(times)


def tokens_of(tokenizer, output):
    starts = sorted({start for start, _ in tokenizer.backend.encode(output, add_special_tokens=False).offsets} | {0})
    return [output[start:end] for start, end in zip(starts, [*starts[1:], len(output)])]


def parse(new_parser, pieces):
    parser = new_parser()
    return [event for piece in pieces for event in parser.feed(piece)] + parser.finish()


def per_token(tokenizer, calls, output, arguments):
    """Feeds the output a token at a time. Markup is spelled out, which is the slower way to match it."""
    pieces = tokens_of(tokenizer, output)
    syntax = replace(Syntax.of(calls, None, Frame(), {}), calls=CallRules(calls, {"write": SCHEMA}))
    run = partial(parse, partial(ReplyParser, syntax), pieces)
    seconds = least_seconds(run)
    [block] = collect(run())
    assert json.loads(block.arguments) == arguments if arguments else block.text == output
    return seconds / len(pieces) * 1e6


def parsing(tokenizer):
    source = "".join(path.read_text() for path in sorted((ROOT / "python/banyan/scheduler").glob("*.py"))) * 20
    rows = [{"id": i, "tags": ["a", "b"], "ok": True} for i in range(2200)]
    cases = [
        {"text": "What is the tide in Oslo?"},
        {"text": source[:10_000]},
        {"text": source[:100_000]},
        {"rows": rows},
    ]
    print(
        "| µs a token | Prose | Short call | 10 kB string | 100 kB string | 100 kB of objects |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for row in CALL_FORMATS:
        calls = row.format
        costs = [per_token(tokenizer, calls, source[:10_000], None)]
        costs += [per_token(tokenizer, calls, write_calls(calls, [("write", case)]), case) for case in cases]
        name = row.names[0] + " (array)" * (row.names[0] == "mistral" and calls.bracketed)
        print(f"| {name} |", " | ".join(f"{cost:.1f}" for cost in costs), "|")


def repeating(tokenizer):
    """Outputs that keep the parser in doubt. Its time is linear if ten times the length costs the same a token."""
    value = "</think><tool_call>\n<function=write>\n<parameter=text>\n"
    cases = [
        ("End tags in a value", "qwen3_8", value, "a\n</function>\n</tool_call>\n"),
        ("Start tags in a value", "qwen3_8", value, "a\n<parameter=rows>\n"),
        (
            "Calls with no end tag",
            "qwen3_8",
            "</think>",
            value.removeprefix("</think>") + "a\n</function>\n</tool_call>b",
        ),
        (
            "Calls drafted in reasoning",
            "qwen3_8",
            "",
            "So <tool_call>\n<function=write>\n</function>\n</tool_call> no. ",
        ),
        ("Openers in reasoning", "qwen3_8", "", "<tool_call>"),
        ("Headers with no end", "gptoss", "", "<|channel|>commentary to"),
        ("Calls with no name", "gemma4", "", "call:wr "),
    ]
    print("\n| µs a token | 300 times | 3,000 times | 3,000 times, fed whole |", "|---" * 4 + "|", sep="\n")
    for label, template, start, piece in cases:
        config = ChatConfig(chat_template=str(ROOT / f"test/data/templates/{template}.jinja"))
        conversation = Conversation([Message("user", [Text("Go.")])], [Tool("write", None, SCHEMA)])
        new_parser = ChatModel(config, tokenizer, 0).prepare(conversation).new_parser
        short, long = (tokens_of(tokenizer, start + piece * count) for count in (300, 3000))
        runs = [(short, len(short)), (long, len(long)), (["".join(long)], len(long))]
        costs = [least_seconds(partial(parse, new_parser, pieces)) / count * 1e6 for pieces, count in runs]
        print(f"| {label} |", " | ".join(f"{cost:.1f}" for cost in costs), "|")


def preparing(tokenizer):
    def conversation(number, **fields):
        """Built anew each time, as a request's body is."""
        properties = {f"field{i}": {"type": "string", "description": "What this field is for. " * 3} for i in range(6)}
        schema = json.dumps({"type": "object", "properties": properties, "required": ["field0"]})
        tools = [Tool(f"tool{i}", "What this tool does. " * 8, json.loads(schema)) for i in range(30)]
        return Conversation([Message("user", [Text(f"Question {number}")])], tools, **fields)

    print("\n| ms a request | auto | required |", "|---" * 3 + "|", sep="\n")
    for name in TEMPLATES:
        config = ChatConfig(chat_template=str(ROOT / f"test/data/templates/{name}.jinja"))
        model, costs = ChatModel(config, tokenizer, 0), []
        for choice in "auto", "required":
            requests = [conversation(number, tool_choice=choice) for number in range(20)]
            costs.append(least_seconds(lambda m=model, r=requests: m.prepare(r.pop()), len(requests)) * 1e3)
        print(f"| {name} |", " | ".join(f"{cost:.2f}" for cost in costs), "|")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    loaded = Tokenizer.load(ModelConfig(model_path=flags.parse_args().tokenizer))
    parsing(loaded)
    repeating(loaded)
    preparing(loaded)
