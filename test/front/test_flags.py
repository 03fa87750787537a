import argparse
import subprocess
import sys

import pytest

from banyan.cli import main
from banyan.flags import add_flags, build_config, reference
from serving import ROOT


def parse(line):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return build_config(vars(parser.parse_args(line.split())))


def test_flags_page_matches_the_settings():
    assert (ROOT / "docs/flags.md").read_text() == reference() + "\n", "run: python -m banyan.flags > docs/flags.md"


def test_sglang_and_vllm_spellings_give_the_same_settings():
    sglang = parse("--model-path m --context-length 64 --disable-radix-cache --mem-fraction-static .5 --page-size 4")
    vllm = parse("--model m --max-model-len 64 --no-enable-prefix-caching --gpu-memory-utilization .5 --block-size 4")
    assert sglang == vllm
    assert (vllm.model.context_length, vllm.runner.mem_fraction_static, vllm.http.port) == (64, 0.5, 30000)
    assert vllm.scheduler.disable_radix_cache


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "--model-path"),
        ("--model m --page-size 3", "--page-size must be a power of two"),
        ("--model m --chunked-prefill-size 0", "--chunked-prefill-size must be"),
        ("--model m --mem-fraction-static nan", "--mem-fraction-static must be"),
        ("--model m --port 70000", "--port must be"),
        ("--model m --dtype int3", "--dtype"),
        ("--model m --hf-overrides [1]", "must be a JSON object"),
    ],
)
def test_bad_setting_is_refused_before_anything_starts(line, complaint, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["serve", *line.split()])
    assert complaint in f"{exit_.value.code} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("banyan.cli", {"torch", "transformers", "fastapi", "tokenizers", "zmq"}),
        ("banyan.api.lifecycle", {"torch", "transformers"}),
        ("banyan.managers.detokenizer", {"torch", "transformers", "fastapi"}),
    ],
)
def test_process_imports_only_what_it_needs(module, heavy):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "python", text=True).split()
    assert module in loaded and not heavy.intersection(loaded)
