"""The host tier's copies, on whichever device there is."""

import random
from dataclasses import replace

import pytest
import torch

from banyan.config import TransferConfig
from banyan.grammar.masks import Grammars
from banyan.kv_transfer import pages
from banyan.kv_transfer.mover import PageMover
from banyan.kv_transfer.pages import HostPages, PageCopier
from banyan.managers.scheduler_process import Loop
from banyan.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.scheduler.scheduler import Scheduler
from checkpoints import VOCAB_SIZE, write_checkpoint
from runner.driving import configure, generate, no_sync, tokens_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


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


@pytest.mark.parametrize("device", DEVICES)
def test_evicted_prefixes_return_beside_running_requests_and_change_no_output(tmp_path, device):
    folder, draw = write_checkpoint(tmp_path), random.Random(0)
    config = configure(folder, device=device, max_total_tokens=768, page_size=16)
    prompts = [draw.choices(range(VOCAB_SIZE), k=300) for _ in range(5)]
    requests = [GenerateRequest(i, prompts[i % 5] + [i], Sampling(10 + 7 * (i % 3), seed=i)) for i in range(10)]
    runner, rows = ModelRunner(config), []
    expected = generate(config, requests, runner)
    assert not any(own[0].opening.cached_tokens for own in expected), "nothing was evicted"

    config = replace(config, transfer=TransferConfig(enable_hierarchical_cache=True, hicache_ratio=4))
    mover = PageMover(config, runner.pools, runner.weights, None, lambda: None)
    scheduler = Scheduler(config.scheduler, runner.capacity, Grammars(None, VOCAB_SIZE, None), mover=mover)
    loop = Loop(scheduler, runner, 1, lambda batch: rows.extend(batch.rows))
    with no_sync():
        loop.turn([Submit(requests)])
        while loop.turn([]) or loop.load.waiting or loop.load.used_tokens:
            scheduler.audit()
    found = [[row for row in rows if row.id == request.id] for request in requests]
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    assert [own[0].opening.cached_tokens for own in found] == [0] * 5 + [288] * 5
