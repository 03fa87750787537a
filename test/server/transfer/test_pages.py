"""The host tier's copies, on whichever device there is."""

import random
from dataclasses import replace

import pytest
import torch

from banyan.kv_transfer import pages
from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import ParallelConfig, SpeculationConfig, TransferConfig
from checkpoints import VOCAB_SIZE, write_checkpoint
from models.variants import HYBRID, SHARING, VARIANTS
from runner.driving import configure, generate, tokens_of
from runner.heads import LAYOUTS, write_head

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODELS = {
    "plain": ("llama", {}),
    "draft head": ("llama", {}),
    "fp8 cache": ("llama", {}),
    "windows": VARIANTS["gemma 3, two ropes"],
    "latent": VARIANTS["deepseek v3"],
    "states": ("qwen3_5_text", HYBRID),
    "only windows": VARIANTS["mistral, window"],
    "several pools": ("gemma4_text", SHARING | {"global_head_dim": 32}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shapes", [[(6, 256)], [(6, 256), (2, 64)], [(2, 10)]])
def test_pages_come_back_whole_in_other_places_and_touch_no_others(monkeypatch, device, shapes):
    pools = [torch.randint(256, (lanes, 60, width), dtype=torch.uint8, device=device) for lanes, width in shapes]
    monkeypatch.setattr(pages, "BLOCK_BYTES", 7 * sum(pool[:, 0].nbytes for pool in pools))
    monkeypatch.setattr(pages, "SLAB_BYTES", 1)
    draw, expected = random.Random(0), [pool.clone() for pool in pools]
    sources, targets, places = draw.sample(range(1, 60), 36), draw.sample(range(1, 60), 36), [*range(33), 40, 38, 35]
    for pool in expected:
        pool[:, targets] = pool[:, sources]
    copier = PageCopier(pools)
    host = HostPages(41, copier.page_bytes, copier.device)
    copier.copy(sources, host, places, to_host=True)
    copier.copy(targets[::-1], host, places[::-1], to_host=False).result()
    assert all(map(torch.equal, pools, expected))


@pytest.mark.parametrize(
    ("device", "kind"),
    [
        *(("cpu", kind) for kind in MODELS),
        *(pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("plain", "windows", "states")),
    ],
)
def test_evicted_prefixes_return_beside_running_requests_and_change_no_output(tmp_path, device, kind):
    family, settings = MODELS[kind]
    folder = write_checkpoint(tmp_path / "model", family, **settings)
    config = configure(folder, device=device, max_total_tokens=256, page_size=16, cuda_graph_max_bs=4)
    config = replace(config, transfer=TransferConfig(enable_hierarchical_cache=True, hicache_ratio=4))
    if kind == "fp8 cache":
        config = replace(config, runner=replace(config.runner, kv_cache_dtype="fp8"))
    if kind == "draft head":
        (tmp_path / "head").mkdir()
        write_head(tmp_path / "head", replace(LAYOUTS["eagle, no bias"], draft_vocab=None), 64, VOCAB_SIZE)
        config = replace(config, speculation=SpeculationConfig("EAGLE", str(tmp_path / "head"), 2, 1))
    runner = ModelRunner(config)
    assert len(runner.capacity.groups) == (kind in ("windows", "states", "only windows", "several pools"))
    assert_prefixes_return(config, runner)


def assert_prefixes_return(config, runner):
    in_order = replace(config.scheduler, schedule_policy="fcfs")  # or a twin would go before its prefix is evicted
    config = replace(config, scheduler=in_order)
    draw = random.Random(0)
    prompts = [draw.choices(range(VOCAB_SIZE), k=100) for _ in range(8)]
    # The last three push the first five out of the pool, before eviction has learned that prompts return.
    requests = [GenerateRequest(i, prompts[i % 8] + [i], Sampling(2 + 4 * (i % 3), seed=i)) for i in range(13)]
    plain = replace(config, transfer=TransferConfig(disable_hierarchical_cache=True), parallel=ParallelConfig())
    expected = generate(plain, requests, turns=[[Submit(requests)]])
    assert not any(own[0].opening.cached_tokens for own in expected), "nothing was evicted"
    found = generate(config, requests, runner, turns=[[Submit(requests)]])
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    assert [own[0].opening.cached_tokens for own in found] == [0] * 8 + [96] * 5
