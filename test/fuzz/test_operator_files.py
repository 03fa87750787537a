"""Flags, config files, templates and JSONL are read, or refused with a message."""

import json

import msgspec

from banyan.batches.input_file import InputFile
from banyan.chat.model import ChatModel
from banyan.protocol.messages import RequestError
from banyan.settings.command_line import Parser
from banyan.settings.compatibility import check, check_ranks
from banyan.settings.config import ChatConfig, Config, StartupError
from banyan.settings.flags import build_config
from banyan.training.prompt_file import read_prompts
from chat.support import TOOLS, ask, template_source, tokenizer
from fuzz.damage import ODD, damage_bytes, damage_json

DEEP = "[" * 3000 + "]" * 3000
WORDS = [
    *map(json.dumps, ODD), "", "nan", "inf", "-inf", "1e999", "9" * 400 + "k", "2", "8", "4k", "a=b", "=", "a:1",
    "~nobody-here", "\udcff", DEEP, f'{{"a": {DEEP}}}', '{"a": NaN}', '{"a": "\\ud800"}', '{"method": []}',
    '{"method": "ngram", "model": 1}', '{"method": "ngram", "num_speculative_tokens": "a"}', '{"name": 1}',
]  # fmt: skip
YAML = b"""model: m
context-length: 4096
enforce-eager: true
lora-paths: [a=b, c=d]
hf-overrides: {rope_scaling: {factor: 2.0}, when: x}
served-model-name: "a b"
"""
YAML_PIECES = [
    *b"&a *a <<: ? - !!int !!set !!bool !!binary !!timestamp !!float [ { ' \" # | > % @ 2024-13-45 0x_ =".split(),
    *(b"\n", b"\t", b": ", b" ", b"\n---\n", b"&a [*a]", b"\nlora-paths: &a [*a]\n", DEEP.encode()),
    *(b"\nhf-overrides: {%s}\n" % entry for entry in (b"a: 2024-13-45", b"2024-01-01: a", b"a: &b [*b]", b"a: 0x_")),
]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TURNS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "tool_calls": [CALL]}]
LINES = [
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": TURNS}},
    {"conversations": [{"from": "human", "value": "Hi"}], "tools": [{"type": "function", "function": {"name": "f"}}]},
    {"prompt": "Hi"},
]


def settle(parser, words):
    """As far as a start goes before it makes a process. The children must get the settings as they are."""
    config = build_config(parser.read(words))
    check_ranks(config)
    check(config)
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config


def test_flags(rng, rounds, trials):
    parser = Parser()
    flags = sorted({action.option_strings[0] for action in parser._actions if action.nargs != 0} - {"--config"})
    for flag in flags:
        for _ in rounds(3):
            words = ["m", f"{flag}={rng.choice(WORDS)}"] + rng.choice([[], [], [f"{rng.choice(flags)}=2"]])
            with trials.of(words, StartupError):
                settle(parser, words)
    trials.check()


def test_dotted_flags(rng, rounds, trials):
    parser = Parser()
    flags = ["--hf-overrides", "--speculative-config", "-sc", "-cc", "--limit-mm-per-prompt", "--port", "--config"]
    keys = [".method", ".model", ".num_speculative_tokens", ".image", ".a.b", ".a", ".a+", "..", ".a" * 3000, ""]
    for _ in rounds(150):
        words = ["m"]
        for _ in range(rng.randrange(1, 4)):
            words += [rng.choice(flags) + rng.choice(keys), rng.choice([*WORDS, "ngram", "1,2"])]
        with trials.of([word[:60] for word in words], StartupError):
            settle(parser, words[: rng.choice([None, None, None, -1])])
    trials.check()


def test_config_file(tmp_path, rng, rounds, trials):
    parser, path = Parser(), tmp_path / "flags.yaml"
    for _ in rounds(150):
        path.write_bytes(text := damage_bytes(rng, YAML, pieces=YAML_PIECES))
        with trials.of(text, StartupError):
            settle(parser, ["--config", str(path)])
    trials.check()


def test_template(tmp_path, rng, rounds, trials):
    path, pieces = tmp_path / "chat.jinja", [*b"{{ }} {% %} {# ' | . ( [ - break |nope".split(), b"{% break %}"]
    for _ in rounds(25):
        sound = template_source(rng.choice(["smollm2", "qwen2_5", "mistral"])).encode()
        path.write_bytes(damage_bytes(rng, sound, pieces=pieces))
        with trials.of(path.read_bytes(), (StartupError, RequestError)):
            ChatModel(ChatConfig(chat_template=str(path)), tokenizer(), 0).prepare(ask(tools=TOOLS))
    trials.check()


def test_jsonl(tmp_path, rng, rounds, trials):
    """A damaged line never costs a batch the sound one before it."""
    path, first = tmp_path / "lines.jsonl", json.dumps(LINES[0] | {"custom_id": "first"}).encode() + b"\n"
    for _ in rounds(200):
        line = json.dumps(damage_json(rng, rng.choice(LINES))).encode()
        pieces = [b"\r", b"\\ud800", DEEP.encode(), b"[" * 990 + b"]" * 990 + b",", b"\xef\xbb\xbf"]
        path.write_bytes(first + (damage_bytes(rng, line, pieces=pieces) if rng.random() < 0.4 else line))
        with trials.of(path.read_bytes()[len(first) :], StartupError):
            count, errors = InputFile(path, [LINES[0]["url"]], 10_000).check()
            assert count >= 1 and all(error.line >= 2 and str(error).encode() for error in errors)
            read_prompts(path, 10_000, chat=True)
    trials.check()
