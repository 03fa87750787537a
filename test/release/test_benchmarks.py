"""The scripts of benchmark/, run as a person runs them, at the smallest sizes. No speed is checked."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageColor

from banyan.chat.named_formats import CALL_FORMATS
from checkpoints import write_checkpoint
from other_packages import environment_with
from runner.heads import LAYOUTS, write_head
from serving import ENVIRONMENT, ROOT, SMOL
from vision_checkpoints import write_vision_checkpoint

BENCHMARK = ROOT / "benchmark"
SCRIPTS = [
    str(path.relative_to(BENCHMARK))
    for folder in ("host", "kernels", "serving", "tools")
    for path in sorted(BENCHMARK.glob(f"{folder}/*.py"))
    if "__main__" in path.read_text()
]
SENTENCE_TRANSFORMERS = "sentence-transformers==6.3.0"  # only embedding.py imports it


def run(script, *arguments, python=sys.executable):
    """What it prints."""
    command = [python, BENCHMARK / script, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout


def table(output):
    """The rows of the first Markdown table, each by heading."""
    lines = re.search(r"(^\|.*\n)+", output, re.MULTILINE)[0].splitlines()
    headings, _rule, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [dict(zip(headings, row, strict=True)) for row in rows]


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "serving/embedding.py"])
def test_script_imports_and_explains_itself(script, monkeypatch, capsys):
    """It runs in this process, so that torch is imported once for all of them."""
    path = BENCHMARK / script
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_path(path, run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: {path.name}")


def test_chart_draws_both_engines_from_the_performance_page(tmp_path):
    run("tools/chart.py", "--output", tmp_path / "chart.png")
    pixels = np.array(Image.open(tmp_path / "chart.png").convert("RGB"))
    for colour in "#1a7f4b", "#8a94a6":
        assert (pixels == ImageColor.getrgb(colour)).all(axis=-1).mean() > 0.02


@pytest.mark.slow
class TestHost:
    def test_fleet_computes_less_again_with_a_host_tier(self):
        output = run("host/fleet.py", "--host-free", 0, 90)
        without, with_tier = re.findall(r"([\d.]+)% of the histories computed again, +(\d+)% restored", output)
        assert float(with_tier[0]) < float(without[0])
        assert int(with_tier[1]) > int(without[1]) == 0

    def test_growth_runs_each_case_and_one_of_ten_times_its_size(self):
        output = run("host/growth.py", SMOL, "--runs", 1, "--share", 0.02)
        cases = re.findall(r"(\d+) +(\d+) +(\d+) \|(?: +-?[\d.]+){6}$", output, re.MULTILINE)
        sizes = np.array(cases, int)
        assert (sizes[1::2] // sizes[::2].clip(min=1)).tolist() == [[10, 1, 0], [1, 10, 0], [1, 1, 10]]

    def test_masks_follows_both_schemas_over_the_whole_vocabulary(self):
        output = run("host/masks.py", SMOL, "--rows", 2)
        assert "49,152 tokens" in output
        assert re.findall(r"2 rows, (.*): median", output) == ["free strings", "strings with maxLength"]

    def test_parsing_reads_back_every_call_format(self):
        measured = [row["µs a token"].removesuffix(" (array)") for row in table(run("host/parsing.py"))]
        assert measured == [row.names[0] for row in CALL_FORMATS]

    def test_planning_covers_each_batch_size_and_policy(self):
        output = run("host/planning.py")
        assert set(re.findall(r"(\d+) rows behind", output)) == {"1", "64", "96", "256"}
        assert set(re.findall(r"(\w+) +\d+ requests of", output)) == {"fair", "fcfs", "lpm"}


@pytest.mark.slow
class TestServing:
    def test_adapters_serves_the_ones_that_it_writes(self, tmp_path):
        output = run("serving/adapters.py", "tiny", "--adapters", 2, "--users", 2, "--workdir", tmp_path)
        assert re.search(r"chat, 2 adapters of rank 16: [\d.]+% of the base's", output)

    def test_comparisons_gets_as_many_tokens_with_a_schema_as_without(self, tmp_path):
        output = run("serving/comparisons.py", "tiny", "--users", 2, "--workdir", tmp_path)
        free, *constrained = re.findall(r"json: (\d+) output tokens", output)
        assert constrained == [free, free]
        assert re.findall(r"^(\w+).*tok/s with", output, re.MULTILINE) == ["schema"] * 2 + ["tools"] + ["sharing"] * 2

    def test_cpu_batch_gets_the_answers_of_transformers(self, tmp_path):
        output = run("serving/cpu_batch.py", "--model", write_checkpoint(tmp_path), "--requests", 3)
        assert "3 of 3 answers are identical" in output

    def test_embedding_gets_the_vectors_of_sentence_transformers(self, pytestconfig):
        python = environment_with([SENTENCE_TRANSFORMERS], pytestconfig.cache.mkdir("sentence-transformers")) / "python"
        model = "sentence-transformers/all-MiniLM-L6-v2"
        output = run("serving/embedding.py", model, "--sentences", 8, "--rounds", 1, python=python)
        assert float(re.search(r"Largest difference: (\S+)", output)[1]) < 1e-5

    def test_front_end_streams_on_both_routes(self):
        output = run("serving/front_end.py", "--streams", 2, "--tokens", 50)
        assert re.findall(r"^(/\S+): .* tokens an event", output, re.MULTILINE) == [
            "/v1/completions",
            "/v1/chat/completions",
        ]
        assert "96 prompts" in output

    def test_host_tier_gets_its_prefix_back_in_each_round(self, tmp_path):
        """The script fails unless the whole prefix is cached, and gives the same token."""
        output = run("serving/host_tier.py", "tiny", "--tokens", 1024, "--rounds", 2, "--workdir", tmp_path)
        assert "host tier" in output
        assert len(table(output)) == 2

    def test_images_counts_more_tokens_for_a_larger_image(self, tmp_path):
        model = write_vision_checkpoint(tmp_path, "qwen3-vl")
        outputs = [run("serving/images.py", model, "--count", 2, "--size", side, side) for side in (32, 64)]
        small, large = (int(re.search(r"(\d+) tokens in a prompt", output)[1]) for output in outputs)
        assert small < large

    def test_speculation_accepts_drafts_only_where_there_is_a_drafter(self, tmp_path):
        write_head(tmp_path, LAYOUTS["eagle3"], hidden=576, vocab=49152)
        sizes = "--prompts", 1, "--tokens", 24, "--users", 2, "--rounds", 1
        output = run("serving/speculation.py", SMOL, tmp_path, *sizes)
        results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        accept_lengths = {result["variant"]: result["editing"]["accept_length"] for result in results}
        assert list(accept_lengths) == ["plain", "EAGLE3", "EAGLE3 alone", "NGRAM"]
        assert accept_lengths["NGRAM"] > accept_lengths["plain"] == 1

    def test_speculation_projects_the_cost_of_a_round(self):
        output = run("serving/speculation.py", "--round-cost", "tiny", "--loads", "single", "--tokens", 16)
        result = json.loads(output)
        assert result["measured"].keys() == {"device", "plain_step_ms", "round_ms", "ratio"}
        assert result["cost_model_of_h100"]["ratio"] > 1

    def test_speed_tabulates_the_yardstick_and_its_check_of_the_answers(self, tmp_path):
        [row] = table(run("serving/speed.py", "tiny", "--only", "single", "--workdir", tmp_path))
        assert (row["Model"], row["Workload"]) == ("tiny", "single")
        assert float(row["Regret"]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gptq", "nvfp4", "mixed"])
def test_four_bit_copy_is_smaller_than_its_dense_twin_and_has_its_perplexity(layout, tmp_path):
    source = write_checkpoint(tmp_path / "source", hidden_size=128, intermediate_size=256, head_dim=32)
    run("tools/four_bit.py", source, tmp_path / "packed", "--format", layout)
    run("tools/four_bit.py", source, tmp_path / "dense", "--format", layout, "--dense")
    rows = [f"--model {tmp_path / name}" for name in ("dense", "packed")]
    dense, packed = table(run("tools/perplexity.py", *rows, "--tokens", 256))
    assert float(packed["Perplexity"]) == pytest.approx(float(dense["Perplexity"]), rel=0.01)
    assert int(packed["Weights, MB"]) < int(dense["Weights, MB"])
