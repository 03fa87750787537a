"""Real servers on two GPUs, with NCCL's collectives in their graphs, against transformers."""

import pytest
import torch

from checkpoints import write_checkpoint
from models.variants import VARIANTS
from parallel.test_processes import PROMPT, assert_is_greedy
from serving import Server

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.mark.parametrize(
    "variant, flags",
    [
        ("llama", "--tp-size 2"),
        ("llama", "--pp-size 2"),
        ("llama", "--tp-size 2 --enable-sp-layernorm --speculative-algorithm NGRAM"),
        ("qwen2-moe", "--tp-size 2 --ep-size 2"),
        ("deepseek v3", "--tp-size 2 --ep-size 2 --attn-dp-size 2 --enable-two-batch-overlap"),
    ],
)
def test_greedy_output_is_transformers(tmp_path, variant, flags):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    small = "--max-total-tokens", 4096, "--cuda-graph-max-bs", 16, "--chunked-prefill-size", 64
    with Server(tmp_path, *flags.split(), *small, "--max-running-requests", 8) as server:
        assert_is_greedy(server, tmp_path, [PROMPT, PROMPT[:3], PROMPT[9:]])
