"""The host tier's copies, on whichever device there is."""

import random
from dataclasses import replace

import pytest
import torch

from banyan.grammar.masks import Grammars
from banyan.kv_transfer import pages
from banyan.kv_transfer.mover import PageMover
from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import SpeculationConfig, StartupError, TransferConfig
from banyan.workers.loop import Loop
from checkpoints import VOCAB_SIZE, write_checkpoint
from models.variants import HYBRID, SHARING, VARIANTS
from runner.driving import configure, generate, no_sync, tokens_of
from runner.heads import LAYOUTS, write_head

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODELS = {
    "plain": ("llama", {}),
    "draft head": ("llama", {}),
    "fp8 cache": ("llama", {}),
    "windows": VARIANTS["gemma 3, two ropes"],
    "latent": VARIANTS["deepseek v3"],
    "several pools": ("gemma4_text", SHARING | {"global_head_dim": 32}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shapes", [[(3, 2, 2, 4, 16)], [(3, 2, 2, 4, 16), (1, 2, 1, 4, 8)], [(2, 1, 1, 1, 5)]])
def test_pages_come_back_whole_in_other_places_and_touch_no_others(monkeypatch, device, shapes):
    pools = [torch.randn(layers, planes, 60, *rest, device=device).bfloat16() for layers, planes, *rest in shapes]
    monkeypatch.setattr(pages, "BLOCK_BYTES", 7 * sum(pool[:, :, 0].nbytes for pool in pools))
    monkeypatch.setattr(pages, "SLAB_BYTES", 1)
    draw, expected = random.Random(0), [pool.clone() for pool in pools]
    sources, targets, places = draw.sample(range(1, 60), 36), draw.sample(range(1, 60), 36), [*range(33), 40, 38, 35]
    for pool in expected:
        pool[:, :, targets] = pool[:, :, sources]
    copier = PageCopier(pools)
    host = HostPages(41, copier.page_bytes, copier.device)
    copier.copy(sources, host, places, to_host=True)
    copier.copy(targets[::-1], host, places[::-1], to_host=False).result()
    assert all(map(torch.equal, pools, expected))


@pytest.mark.parametrize(
    ("device", "kind"), [*(("cpu", kind) for kind in MODELS), pytest.param("cuda", "plain", marks=pytest.mark.gpu)]
)
def test_evicted_prefixes_return_beside_running_requests_and_change_no_output(tmp_path, device, kind):
    (family, settings), draw = MODELS[kind], random.Random(0)
    folder = write_checkpoint(tmp_path / "model", family, **settings)
    config = configure(folder, device=device, max_total_tokens=256, page_size=16, cuda_graph_max_bs=4)
    config = replace(config, transfer=TransferConfig(enable_hierarchical_cache=True, hicache_ratio=4))
    if kind == "fp8 cache":
        config = replace(config, runner=replace(config.runner, kv_cache_dtype="fp8"))
    if kind == "draft head":
        (tmp_path / "head").mkdir()
        write_head(tmp_path / "head", replace(LAYOUTS["eagle, no bias"], draft_vocab=None), 64, VOCAB_SIZE)
        config = replace(config, speculation=SpeculationConfig("EAGLE", str(tmp_path / "head"), 2, 1))
    prompts = [draw.choices(range(VOCAB_SIZE), k=100) for _ in range(5)]
    requests = [GenerateRequest(i, prompts[i % 5] + [i], Sampling(2 + 4 * (i % 3), seed=i)) for i in range(10)]
    runner, rows = ModelRunner(config), []
    expected = generate(config, requests, runner)
    assert not any(own[0].opening.cached_tokens for own in expected), "nothing was evicted"

    for pool in runner.parts.pools:  # so that no page of the first run can stand in for one that was not copied
        pool.zero_()
    mover = PageMover(config, runner.parts.pools, runner.parts.model.weights, None, lambda: None)
    scheduler = Scheduler(config.scheduler, runner.capacity, Grammars(None, VOCAB_SIZE, None), False, mover)
    loop = Loop(scheduler, runner, 1, lambda batch: rows.extend(batch.rows))
    with no_sync():
        loop.turn([Submit(requests)])
        while loop.turn([]) or loop.load.waiting or loop.load.used_tokens:
            scheduler.seating.audit()
    found = [[row for row in rows if row.id == request.id] for request in requests]
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    assert [own[0].opening.cached_tokens for own in found] == [0] * 5 + [96] * 5


@pytest.mark.parametrize("flags", [{"enable_hierarchical_cache": True}, {"disaggregation_mode": "decode"}])
def test_recurrent_model_is_refused(tmp_path, flags):
    config = configure(write_checkpoint(tmp_path, "qwen3_5_text", **HYBRID))
    with pytest.raises(StartupError, match="with a model with recurrent layers"):
        ModelRunner(replace(config, transfer=TransferConfig(**flags)))
