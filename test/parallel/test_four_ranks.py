"""The ways of splitting a model that combine only from four ranks on."""

from functools import partial

import pytest

from checkpoints import write_checkpoint
from models.comparison import logprob_errors
from models.variants import VARIANTS
from parallel.ranks import started
from parallel.test_two_ranks import crowd, crowded
from runner.driving import generate
from runner.test_speculation import summary

pytestmark = pytest.mark.slow

MIXED = {"tp_size": 4, "ep_size": 2, "attn_dp_size": 2}
WAYS = {
    "tensors and stages": ("gemma 3, two ropes", {"tp_size": 2, "pp_size": 2}),
    "experts, sequences and stages": (
        "deepseek v3",
        {"tp_size": 2, "pp_size": 2, "enable_expert_parallel": True, "enable_sp_layernorm": True},
    ),
    "each KV head on two ranks": ("qwen3, biases, window", {"tp_size": 4}),
    "each expert on two ranks": ("gpt-oss", {"tp_size": 4, "ep_size": 2}),
    "attention on two pairs": ("qwen2-moe", MIXED),
    "latent attention on two pairs, two batches": ("deepseek v3", MIXED | {"enable_two_batch_overlap": True}),
}


@pytest.fixture(scope="module")
def ranks():
    with started(4) as runners:
        yield runners


@pytest.mark.parametrize("way", WAYS)
def test_logprobs_are_transformers(ranks, tmp_path, way):
    variant, sizes = WAYS[way]
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    assert logprob_errors(tmp_path, "float32", spread=partial(ranks, **sizes)).max() < 1e-4


@pytest.mark.parametrize("sizes", [{"pp_size": 4}, {"tp_size": 2, "pp_size": 2}, MIXED], ids=str)
def test_a_crowd_gets_what_one_rank_gives(ranks, tmp_path, sizes):
    family, settings = VARIANTS["qwen2-moe"]
    config = crowded(write_checkpoint(tmp_path, family, num_hidden_layers=5, **settings))
    alone, (config, runners) = generate(config, crowd()), ranks(config, **sizes)
    assert list(map(summary, generate(config, crowd(), runners))) == list(map(summary, alone))
