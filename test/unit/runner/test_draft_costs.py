"""The cost model against the steps that were measured on an H100, which docs/performance.md has. Nothing is timed."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from banyan.check.memory import RankMemory
from banyan.protocol.step_cost import Decodes
from banyan.runner.outputs.draft_costs import drafter_traits
from banyan.settings.command_line import config_from_settings

GPU = torch.device("cuda")
ONE_USER = Decodes(1, 256, 256)
shape = runpy.run_path(Path(__file__).parents[3] / "benchmark/yardstick/shapes.py")["shape"]


def rank_of(folder, name):
    (folder / "config.json").write_text(json.dumps(shape(name)))
    config = config_from_settings({"model_path": folder, "speculative_algorithm": "NGRAM", "context_length": 4096})
    return RankMemory.of(config, 0, GPU)


def costs_of(folder, name):
    rank = rank_of(folder, name)
    return drafter_traits(rank.loaded, rank.layout.dtypes, GPU).costs


@pytest.mark.parametrize(("name", "milliseconds"), [("qwen-27b", 10.1), ("qwen-moe", 0.99), ("qwen-0.6b", 0.80)])
def test_plain_step_of_one_user_is_as_measured(tmp_path, name, milliseconds):
    assert 1000 * costs_of(tmp_path, name).model(ONE_USER) == pytest.approx(milliseconds, rel=0.1)


def test_drafts_read_more_experts(tmp_path):
    """Four tokens pick 29.1 of 128 experts where one picks 8. An expert is three matrices in each of 12 layers."""
    costs = costs_of(tmp_path, "qwen-moe")
    more_bytes = (29.1 - 8) * 12 * 3 * 2048 * 768 * 2
    assert costs.model(ONE_USER, drafts=3) - costs.model(ONE_USER) == pytest.approx(more_bytes / 3e12, rel=0.02)


@pytest.mark.parametrize(("name", "spreads"), [("llama-8b", True), ("qwen-0.6b", False), ("qwen-moe", False)])
def test_only_a_heavy_dense_model_spreads_prompts(tmp_path, name, spreads):
    assert rank_of(tmp_path, name).loaded.spreads_prompts == spreads
