import contextlib
import sys

import numpy as np
import pytest
import torch

from banyan.runner.flashinfer import FlashInferAttention, _library, obstacle, prepare_truncate, truncate
from banyan.settings.config import StartupError
from banyan_kernel.attention.variant import AttentionVariant

DEVICE = torch.device("cuda")
HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, PAGES, MAX_ROWS, WIDTH = 6, 2, 64, 16, 600, 512, 64
VARIANTS = [(0.125, None), (0.2, 37)]


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def normal(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


@pytest.fixture(scope="module")
def kv():
    pytest.importorskip("flashinfer")
    return normal(1, 2, PAGES, KV_HEADS, PAGE_SIZE, HEAD_DIM)


@pytest.fixture(scope="module")
def backend(kv):
    return FlashInferAttention(HEADS, kv[0, 0], MAX_ROWS, WIDTH, VARIANTS)


def step(counts, ends):
    return np.array(counts), np.array(ends), np.random.default_rng(ends).integers(1, PAGES, (len(ends), WIDTH))


def attend_all(attend, q, kv):
    return torch.stack([attend(q, kv[0, 0], kv[0, 1], *variant) for variant in VARIANTS])


def assert_attention(found, q, kv, counts, ends, page_table):
    for result, (scale, window) in zip(found, VARIANTS):
        expected = []
        for queries, end, pages in zip(q[: counts.sum()].float().split(counts.tolist()), ends.tolist(), page_table):
            row = kv[0][:, pages.tolist()].transpose(2, 3).flatten(1, 2)[:, :end]
            keys, values = row.float().repeat_interleave(HEADS // KV_HEADS, 2)
            positions = torch.arange(end, device=DEVICE)
            behind = positions[-len(queries) :, None] - positions
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
            weights = scores.masked_fill((behind < 0) | (behind >= (window or end)), -torch.inf).softmax(-1)
            expected.append(torch.einsum("hqk,khd->qhd", weights, values))
        torch.testing.assert_close(result[: counts.sum()].float(), torch.cat(expected), atol=0.02, rtol=0.02)
        assert result.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "ends"), [([1], [1]), ([1, 1, 1], [16, 17, 1000]), ([1, 200, 33, 1], [90, 200, 700, 5]), ([300], [1024])]
)
def test_eager_attention_matches_plain_torch(backend, kv, counts, ends):
    rows, q = step(counts, ends), normal(sum(counts) + 3, HEADS, HEAD_DIM)
    assert_attention(attend_all(backend.plan(*rows, None), q, kv), q, kv, *rows)


@pytest.mark.gpu
def test_steps_queued_behind_a_busy_device_each_follow_their_own_plan(backend, kv):
    q = normal(MAX_ROWS, HEADS, HEAD_DIM)
    graphs = {}
    for size in (4, MAX_ROWS):
        attend = backend.plan(*step([1], [1]), size)
        graphs[size] = captured(lambda attend=attend, size=size: attend_all(attend, q[:size], kv))
    steps = [
        (4, step([1] * 3, [1000, 3, 48])),
        (4, step([1] * 4, [2, 900, 17, 333])),
        (None, step([40, 1], [640, 70])),
        (None, step([1, 1, 90], [7, 1024, 90])),
        (MAX_ROWS, step([1] * 70, range(5, 705, 10))),
        (4, step([1], [512])),
    ]
    for _ in range(2):  # the first round allocates pinned memory, which may drain the queue
        found = []
        torch.cuda._sleep(1 << 30)
        with no_sync():
            for size, rows in steps:
                attend = backend.plan(*rows, size)
                if size is not None:
                    graphs[size][0].replay()
                found.append(attend_all(attend, q, kv) if size is None else graphs[size][1].clone())
        for result, (_, rows) in zip(found, steps):
            assert_attention(result, q, kv, *rows)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [320, 128256])
def test_truncation_matches_a_sort_eagerly_and_in_a_graph(vocab):
    pytest.importorskip("flashinfer")
    settings = [(0, 1.0), (1, 1.0), (50, 1.0), (0, 0.9), (50, 0.5), (vocab, 1e-6), (200, 0.99)]
    top_k = torch.tensor([k for k, _ in settings], dtype=torch.int32, device=DEVICE)
    top_p = torch.tensor([p for _, p in settings], device=DEVICE)
    original = 4 * normal(len(settings), vocab, dtype=torch.float32)
    original[-1, 100:] = -torch.inf  # a grammar leaves fewer tokens than top-k asks for
    eager, replayed = original.clone(), torch.zeros_like(original)
    prepare_truncate(DEVICE)
    with no_sync():
        truncate(eager, top_k, top_p)
    graph, _ = captured(lambda: truncate(replayed, top_k, top_p))
    replayed.copy_(original)
    graph.replay()

    assert torch.equal(eager, replayed)
    for logits, found, (k, p) in zip(original, eager, settings):
        ranked = logits.sort(descending=True).values[: k or vocab]
        mass = ranked.double().softmax(0).cumsum(0)
        last = len(ranked) - 1 if p == 1 else int((mass < p).sum())
        assert torch.equal(found, logits.masked_fill(logits < ranked[last], -torch.inf)), (k, p)


def test_missing_package_is_refused_by_naming_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    _library.cache_clear()
    with pytest.raises(StartupError, match="Install the flashinfer extra"):
        prepare_truncate(DEVICE)


def test_float32_attention_is_left_to_another_backend():
    variant = AttentionVariant(DEVICE, torch.float32, torch.float32, HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE)
    assert obstacle(variant) == "a cache of torch.float32"
