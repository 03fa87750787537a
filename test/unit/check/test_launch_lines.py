"""The launch lines that SGLang and vLLM publish, unchanged but for the model's path."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers

from banyan.cli import main
from check.published import PUBLISHED
from checkpoints import TINY, randomize, write_tokenizer
from models import variants
from serving import Server

MISSING_DESIGNS = {
    "GLM-5-FP8": "sparse attention",
    "GLM-5.2-FP8": "sparse attention",
    "DeepSeek-V3.2-Exp": "sparse attention",
    "DeepSeek-V4-Pro": "sparse attention",
    "Llama-4-Scout-17B-16E-Instruct": "chunked attention",
}
QUICK = "gpt-oss-120b", "MiniMax-M2.7", "DeepSeek-V4-Pro"


class Line(NamedTuple):
    engine: str
    later: bool
    words: list[str]

    @classmethod
    def parse(cls, text):
        label, _, command = text.partition(": ")
        return cls(label.split()[-1], label.startswith("later"), shlex.split(command))

    @property
    def repository(self):
        return next(word for word in self.words if "/" in word)

    @property
    def model(self):
        return self.repository.partition("/")[2]


TEXTS = (Path(__file__).parents[2] / "data/launch-lines.txt").read_text().splitlines()
LINES = [Line.parse(text) for text in TEXTS if not text.startswith("#")]


def cases(lines):
    return [
        pytest.param(line, id=f"{line.engine} {line.model}", marks=[] if line.model in QUICK else [pytest.mark.slow])
        for line in lines
    ]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The exit status of `banyan check`, or its error."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(line):
        published = PUBLISHED[line.model]
        keys = json.loads(published.config().to_json_string())
        if published.quantization:
            keys["quantization_config"] = published.quantization
        (tmp_path / "config.json").write_text(json.dumps(keys))
        with pytest.raises(SystemExit) as ending:
            main(["check", *(str(tmp_path) if word == line.repository else word for word in line.words)])
        return ending.value.code

    return run


@pytest.mark.parametrize("line", cases(line for line in LINES if not line.later))
def test_line_passes_the_check_on_the_native_path(line, check, capsys):
    assert check(line) == 0
    assert f"native, as {PUBLISHED[line.model].architecture}" in capsys.readouterr().out


@pytest.mark.parametrize("line", cases(line for line in LINES if line.later))
def test_missing_design_is_refused_by_name_in_one_line(line, check):
    error = check(line)
    assert f"The model has {MISSING_DESIGNS[line.model]}" in error and "\n" not in error


TINY_SIZES = {  # by transformers' type
    "qwen3_5": variants.HYBRID,
    "qwen3_5_moe": variants.HYBRID_MOE,
    "qwen3_moe": variants.EXPERTS,
    "gpt_oss": variants.GPT_OSS,
    "glm4_moe": variants.GLM,
    "glm4_moe_lite": variants.DEEPSEEK,
    "gemma4": variants.GEMMA4_MOE,
    "nemotron_h": variants.NEMOTRON_LATENT,
    "minimax_m2": variants.MINIMAX,
    "kimi_k25": variants.DEEPSEEK,
    "deepseek_v3": variants.DEEPSEEK,
    "ministral3": variants.MINISTRAL3,
    "mistral3": variants.MINISTRAL3,
    "llama": {},
}
TINY_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
TINY_TOWER |= {"num_attention_heads": 1, "num_heads": 1}
# A tiny checkpoint has a short context and no draft layer, and runs on one rank.
NOT_FOR_TINY = "--model", "--tp", "--tensor-parallel", "--data-parallel", "--enable-expert", "--speculative"
NOT_FOR_TINY += "--context-length", "--max-model-len", "--host", "--port"
LINE_OF_EACH_CLASS = {PUBLISHED[line.model].architecture: line for line in LINES if not line.later}


def write_tiny(folder, published):
    tiny = published._replace(sizes=TINY | {"pad_token_id": None} | TINY_SIZES[published.model_type])
    if tiny.text_type:
        model = transformers.AutoModelForImageTextToText.from_config(tiny.config(vision_config=TINY_TOWER))
    else:
        model = transformers.AutoModelForCausalLM.from_config(tiny.config())
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | {"architectures": [published.architecture]}))


def flags_for_tiny(line):
    kept = []
    keeps = False  # the words before the first flag are the model's path
    for word in line.words:
        if word.startswith("--"):
            keeps = not word.startswith(NOT_FOR_TINY)
        if keeps:
            kept.append(word)
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("architecture", LINE_OF_EACH_CLASS)
def test_class_starts_on_a_tiny_checkpoint_and_answers(architecture, tmp_path):
    line = LINE_OF_EACH_CLASS[architecture]
    write_tiny(tmp_path, PUBLISHED[line.model])
    with Server(tmp_path, *flags_for_tiny(line), "--device", "cpu", "--max-total-tokens", 1024) as server:
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3
