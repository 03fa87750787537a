"""Attention over a planned work list equals plain attention, row by row, for random trees of prefixes."""

import os
import random
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.attention import expansion
from banyan_kernel.attention.backends import PortableAttention, choose_backend
from banyan_kernel.attention.bidirectional import BidirectionalSpan, claimed_positions, claimed_window, plan_spans
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import KernelLane, WorkItem, WorkList, WorkPlanner, WorkSize
from draft_trees import skips_for

ON_GPU = torch.cuda.is_available()


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    window: int | None = None
    cap: float | None = None
    sinks: bool = False
    latent: int | None = None  # the part of a key that is its value
    fp8: bool = False
    gated: bool = False

    def variant(self, device, dtype):
        stored = torch.float8_e4m3fn if self.fp8 else dtype
        traits = {"window": bool(self.window), "soft_cap": bool(self.cap), "sinks": self.sinks}
        return AttentionVariant(device, dtype, stored, *self[:4], latent_dim=self.latent, **traits)


SHAPES = [
    Shape(8, 2, 128, 64),
    Shape(3, 1, 64, 16),
    Shape(2, 2, 80, 1),
    Shape(7, 1, 32, 4, 100, gated=True),
    Shape(10, 2, 128, 128, 200),
    Shape(1, 1, 128, 8),
    Shape(2, 1, 256, 16, cap=3.0),
    Shape(4, 1, 64, 64, 30, sinks=True),
    Shape(2, 1, 64, 16, cap=3.0, sinks=True),
    Shape(4, 2, 128, 64, fp8=True),
    Shape(6, 1, 56, 4, latent=48),
    Shape(2, 1, 80, 16, latent=64, fp8=True),
    Shape(16, 1, 576, 64, latent=512) if ON_GPU else Shape(16, 1, 80, 64, latent=64),
]
# Each of these takes a path of its own through the CUDA kernel.
CUDA_SHAPES = [
    Shape(24, 4, 256, 64, gated=True),
    Shape(16, 2, 256, 64, fp8=True, gated=True),
    Shape(4, 2, 256, 128, 200),
    Shape(8, 1, 256, 8, fp8=True),
    Shape(16, 2, 64, 64, 128, sinks=True, fp8=True),
    Shape(16, 2, 512, 64),
    Shape(3, 1, 512, 16, 100, cap=3.0, sinks=True, fp8=True, gated=True),
    Shape(20, 1, 576, 64, latent=512),
    Shape(20, 1, 576, 16, latent=512, fp8=True),
    Shape(128, 1, 576, 128, latent=512),
    Shape(32, 1, 320, 64, latent=256),
]
KERNELS = ["reference", "triton", pytest.param("chosen", marks=pytest.mark.gpu)]


def kernel_under_test(kernels, triton_kernels, variant):
    """A planner and the attention that it plans for. On Hopper, the chosen one is the CUDA kernel."""
    if kernels == "chosen":
        backend = choose_backend(variant)
        return backend.planner(variant), backend.run
    return PortableAttention().planner(variant), (reference if kernels == "reference" else triton_kernels).attention


def random_rows(draw, page_size, scale):
    """Each row's pages, query count and length, in the order of a random tree whose nodes hold whole pages."""
    numbers = iter(range(1, 1 << 30))

    def grow(pages, depth):
        if depth == 0 or draw.random() < 0.2:
            count = draw.choice([1, 1, 1, 1, 2, 3, draw.randint(4, 40 * scale)])
            length = len(pages) * page_size + draw.randint(0, 100 * scale) + count
            yield pages + [next(numbers) for _ in range(-(-length // page_size) - len(pages))], count, length
            return
        pages = pages + [next(numbers) for _ in range(-(-draw.randint(0, 150 * scale) // page_size))]
        for _ in range(draw.randint(2, 3)):
            yield from grow(pages, depth - 1)

    return [row for _ in range(draw.randint(1, 2)) for row in grow([], draw.randint(1, 3 if scale > 1 else 2))]


def plan(planner, rows, page_size, slack):
    tables, counts, lengths = zip(*rows)
    shared = [0] + [len(os.path.commonprefix([a, b])) * page_size for a, b in zip(tables, tables[1:])]
    return planner.plan(np.arange(len(rows)), np.array(counts), np.array(lengths) + slack, shared)


def written_cache(rows, kv_heads, page_size, head_dim):
    """Random keys and values, the page table, and the queries' positions.

    Whatever no row has written is NaN, as another request may have left it.
    """
    kv = torch.full((2, max(max(p) for p, _, _ in rows) + 1, kv_heads, page_size, head_dim), torch.nan)
    table = torch.zeros(len(rows), max(len(p) for p, _, _ in rows), dtype=torch.int32)
    for slot, (pages, _, length) in enumerate(rows):
        table[slot, : len(pages)] = torch.tensor(pages)
        at = torch.arange(length)
        kv[:, table[slot, at // page_size], :, at % page_size] = torch.randn(length, 2, kv_heads, head_dim)
    positions = np.concatenate([np.arange(length - count, length) for _, count, length in rows])
    return kv, table, positions


def plain_attention(q, kv, rows, window, trees, cap, sinks):
    """`trees` has, for some rows, the parent of each query after the first."""
    results = []
    for (pages, count, length), queries, parents in zip(rows, q.double().split([row[1] for row in rows]), trees):
        k, v = (x[pages].transpose(0, 1).flatten(1, 2)[:, :length].double() for x in kv)
        k, v = (x.repeat_interleave(q.shape[1] // len(x), 0) for x in (k, v))
        seen = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        for node, parent in enumerate(parents, 1):
            seen[node, length - count : length - count + node] = seen[parent, length - count : length - count + node]
        seen &= seen.flip(1).cumsum(1).flip(1) <= (window or length)
        scores = queries.transpose(0, 1) @ k.mT * 0.3
        scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~seen.to(q.device), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, count, 1)], 2)
        results.append((scores.softmax(-1)[..., :length] @ v).transpose(0, 1))
    return torch.cat(results)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: str(tuple(shape)))
@pytest.mark.parametrize("kernels", KERNELS)
def test_work_list_equals_plain_attention(triton_kernels, device, dtype, assert_near, shape, kernels):
    check_random_steps(triton_kernels, device, dtype, assert_near, shape, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", CUDA_SHAPES, ids=lambda shape: str(tuple(shape)))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_wide_heads_equal_plain_attention(triton_kernels, device, dtype, assert_near, shape):
    check_random_steps(triton_kernels, device, dtype, assert_near, shape, "chosen")


def check_random_steps(triton_kernels, device, dtype, assert_near, shape, kernels, seeds=range(12)):
    heads, kv_heads, head_dim, page_size, window, cap, sunk, latent, _, gated = shape
    variant = shape.variant(device, dtype)
    sinks = torch.linspace(2, 8, heads).to(device, dtype) if sunk else None
    interpreted = kernels == "triton" and not ON_GPU
    shared_spans = 0
    for seed in seeds:
        if interpreted and seed >= 2 and shared_spans:  # the interpreter is slow
            break
        draw = random.Random(f"{seed} {shape[:5]} {dtype}")
        torch.manual_seed(seed)
        rows = random_rows(draw, page_size, scale=1 if interpreted else draw.choice([1, 4]))
        planner, attention = kernel_under_test(kernels, triton_kernels, variant)
        if not ON_GPU:
            planner = WorkPlanner(
                KernelLane(draw.choice([5, 32]), 6, 16), replace(planner.narrow, capacity=20, overhead=16), 1
            )
        planner = replace(planner, min_saving=1, token_cost=0)
        has_narrow_kernel = planner.all_wide_from != 0
        if has_narrow_kernel:
            planner = replace(planner, all_wide_from=draw.choice([1, None]))
        # The host may know only an upper bound on each length.
        slack = draw.choice([0, 70])
        schedule = plan(planner, rows, page_size, slack)
        unshared = plan(replace(planner, min_saving=1 << 40), rows, page_size, slack)
        shared_spans += keys_read(schedule) < keys_read(unshared)

        kv, table, positions = written_cache(rows, kv_heads, page_size, head_dim)
        q, kv = torch.randn(len(positions), heads, head_dim).to(device, dtype), kv.to(device, variant.kv_dtype)
        wide, total = schedule.wide_items, len(schedule.items)
        arrays = [0, wide, total], schedule.items, schedule.part_starts, positions, table
        tensors = [torch.as_tensor(x).to(device, torch.int32) for x in arrays]
        work = WorkList(*tensors, WorkSize(wide + 1, total - wide + has_narrow_kernel, schedule.size.parts))
        trees = [
            [draw.randrange(n) for n in range(1, count)] if seed % 2 and count <= 64 else [] for _, count, _ in rows
        ]
        if seed % 2:
            skips = [skips_for(parents) if parents else [0] * count for parents, (_, count, _) in zip(trees, rows)]
            work = replace(work, skips=torch.tensor(sum(skips, []), device=device))
        assert all(np.less_equal(schedule.size, planner.largest_size(len(q), len(rows))))

        kv = (kv[0], kv[0, ..., :latent]) if latent else kv
        expected = plain_attention(q, kv, rows, window, trees, cap, sinks)
        gates = torch.rand(expected.shape).to(device, dtype) if gated else None
        actual = attention(q, *kv, 0.3, window, work, cap, sinks, gates=gates)
        assert_near(actual, expected * gates if gated else expected)
    assert shared_spans or planner.wide.tokens == 1  # a tile of one token gains nothing by a span


@pytest.mark.parametrize("kernels", KERNELS)
def test_tokens_at_their_rows_last_place_see_the_whole_row(triton_kernels, device, dtype, assert_near, kernels):
    torch.manual_seed(0)
    counts, page_size = np.array([600, 1, 9]), 64
    table = torch.arange(30, dtype=torch.int32).view(3, 10)
    q, kv = torch.randn(610, 1, 64).to(device, dtype), torch.randn(2, 30, 1, page_size, 64).to(device, dtype)
    planner, attention = kernel_under_test(kernels, triton_kernels, Shape(1, 1, 64, page_size).variant(device, dtype))
    assert planner.wide.tokens < counts[0]
    schedule = replace(planner, causal=False).plan(np.arange(3), counts, counts, [0, 0, 0])
    bounds = [0, schedule.wide_items, len(schedule.items)]
    arrays = bounds, schedule.items, schedule.part_starts, (counts - 1).repeat(counts), table
    work = WorkList(*(torch.as_tensor(x).to(device, torch.int32) for x in arrays), schedule.size)

    expected = []
    for queries, pages in zip(q[:, 0].double().split(counts.tolist()), table.tolist()):
        k, v = kv[:, pages].flatten(1, 3)[:, : len(queries)].double()
        expected.append((queries @ k.T * 0.3).softmax(-1) @ v)
    assert_near(attention(q, *kv, 0.3, None, work), torch.cat(expected)[:, None])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100])
def test_fp8_cache_stays_accurate_at_128k_keys(triton_kernels, device, assert_near, tokens):
    torch.manual_seed(0)
    length, shape = 1 << 17, Shape(12, 2, 256, 64, fp8=True)
    planner, attention = kernel_under_test("chosen", triton_kernels, shape.variant(device, torch.bfloat16))
    # Values with a mean make the sums grow, which is where a short accumulator loses the late terms.
    kv = (torch.randn(2, length // 64, 2, 64, 256, device=device) + 1).to(torch.float8_e4m3fn)
    q = torch.randn(tokens, 12, 256, device=device, dtype=torch.bfloat16) / 5
    rows = [(list(range(length // 64)), tokens, length)]
    schedule = plan(planner, rows, 64, slack=0)
    arrays = schedule.bounds, schedule.items, schedule.part_starts, np.arange(length - tokens, length), [rows[0][0]]
    work = WorkList(*(torch.as_tensor(x).to(device, torch.int32) for x in arrays), schedule.size)
    expected = plain_attention(q, kv.float(), rows, None, [[]], None, None)
    assert_near(attention(q, *kv, 0.3, None, work), expected)


def check_widened_chunks(planner, attend, shape, counts, device, dtype, assert_near):
    """The rows share their first 128 keys. Returns how many of them were expanded."""
    heads, kv_heads, head_dim, page_size, _, cap, sunk, _, _, gated = shape
    torch.manual_seed(0)
    numbers = iter((torch.randperm(20_000 // page_size) + 1).tolist())
    prefix = [next(numbers) for _ in range(128 // page_size)]
    lengths = [128 + count + 37 * row for row, count in enumerate(counts, 1)]
    tables = [prefix + [next(numbers) for _ in range(-(-(length - 128) // page_size))] for length in lengths]
    rows = list(zip(tables, counts, lengths))
    kv, table, positions = written_cache(rows, kv_heads, page_size, head_dim)
    kv = kv.to(device, torch.float8_e4m3fn)

    schedule = plan(replace(planner, min_saving=1, token_cost=0), rows, page_size, slack=20)
    assert all(np.less_equal(schedule.size, planner.largest_size(sum(counts), len(rows))))
    arrays = schedule.bounds, schedule.items, schedule.part_starts, positions, table
    work = WorkList(*(torch.as_tensor(x).to(device, torch.int32) for x in arrays), schedule.size)
    q = torch.randn(len(positions), heads, head_dim).to(device, dtype)
    sinks = torch.linspace(2, 8, heads).to(device, dtype) if sunk else None
    gates = torch.rand(q.shape).to(device, dtype) if gated else None
    expected = plain_attention(q, kv.float(), rows, None, [[]] * len(rows), cap, sinks)
    assert_near(attend(q, *kv, 0.3, None, work, cap, sinks, gates=gates), expected * gates if gated else expected)
    return schedule.expanded_rows


@pytest.mark.parametrize(("page_size", "workspace_pages", "expanded_rows"), [(8, 13, 2), (64, 8, 1)])
@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_long_chunks_attend_to_a_widened_copy_of_an_fp8_cache(
    triton_kernels, device, dtype, assert_near, monkeypatch, kernels, page_size, workspace_pages, expanded_rows
):
    monkeypatch.setattr(expansion, "kernels_for", lambda _: reference if kernels == "reference" else triton_kernels)
    shape = Shape(32, 2, 16, page_size, cap=3.0, sinks=True, fp8=True, gated=True)
    workspace = expansion.Workspace(workspace_pages * 2 * expansion.PAGE_SIZE * 32 * 2, 2, 16, 16)
    in_place = WorkPlanner(KernelLane(8, 6, 16), KernelLane(8, 6, 16), min_saving=1, all_wide_from=0)
    planner = expansion.ExpandingPlanner.around(
        in_place, KernelLane(64, 1, 16), shape.variant(device, dtype), workspace
    )

    def attend(q, keys, values, scale, window, work, cap, sinks, gates):
        twin = partial(reference.attention, cap=cap, sinks=sinks, gates=gates)
        out = twin(q, keys, values, scale, window, work)
        expansion.attend_widened(twin, q, (keys, values), scale, work, out, workspace.size)
        return out

    counts = [1, 2, 440, 1, 500]
    assert check_widened_chunks(planner, attend, shape, counts, device, dtype, assert_near) == expanded_rows


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        Shape(24, 4, 256, 64, fp8=True, gated=True),
        Shape(32, 8, 128, 16, fp8=True),
        Shape(64, 8, 64, 64, cap=3.0, sinks=True, fp8=True),
        Shape(16, 2, 512, 64, fp8=True),
    ],
    ids=lambda shape: str(tuple(shape)),
)
def test_chosen_backend_widens_an_fp8_cache_for_long_chunks(device, assert_near, shape):
    variant = shape.variant(device, torch.bfloat16)
    backend = choose_backend(variant)
    counts = [1, 1, 2040, 3, 100]
    expanded_rows = check_widened_chunks(
        backend.planner(variant), backend.run, shape, counts, device, torch.bfloat16, assert_near
    )
    assert bool(expanded_rows) == bool(backend.workspace_bytes(variant))


def keys_read(schedule):
    return int((schedule.items[:, WorkItem.END] - schedule.items[:, WorkItem.START]).sum())


H100 = WorkPlanner(KernelLane(32, 16, 256, many_waves=12), KernelLane(4, 48, 96), 2048)


def test_each_of_several_nested_prefixes_is_read_once():
    # Twenty rows share 1,024 keys, and ten of them 2,048 more. Another twelve share 4,096. Each has 100 of its own.
    shared = [0] + [3072] * 9 + [1024] * 10 + [0] + [4096] * 11
    ends = np.array([3172] * 10 + [1124] * 10 + [4196] * 12)
    assert keys_read(H100.plan(np.arange(32), np.ones(32, int), ends, shared)) == 1024 + 2048 + 4096 + 32 * 100


def test_short_chunks_behind_a_cached_prefix_share_its_reading():
    schedule = H100.plan(np.arange(4), np.array([1, 9, 12, 10]), np.full(4, 8192 + 64), [0, 8192, 8192, 8192])
    assert keys_read(schedule) == 8192 + 4 * 64


def test_rows_that_share_nothing_get_one_item_each_and_no_merge():
    schedule = H100.plan(np.arange(200), np.ones(200, int), np.arange(500, 700), [0] * 200)
    assert (len(schedule.items), schedule.wide_items, schedule.part_starts[-1]) == (200, 0, 0)


def test_one_long_row_is_split_across_the_device():
    schedule = H100.plan(np.arange(1), np.ones(1, int), np.array([16384]), [0])
    assert len(schedule.items) >= 24 and keys_read(schedule) == 16384


def block_loads(schedule, lane):
    """The keys that each block gets through, if they take the items in order, each when it is free."""
    loads = np.zeros(lane.capacity)
    for item in schedule.items:
        loads[loads.argmin()] += item[WorkItem.END] - item[WorkItem.START] + lane.overhead
    return loads


@pytest.mark.parametrize("chunk", [1, 100, 300, 530, 1100, 2100])
@pytest.mark.parametrize("prefix", [0, 12288])
def test_blocks_end_together_whatever_the_chunk(chunk, prefix):
    """Eleven rows decode beside a chunk."""
    counts, ends = np.array([1] * 11 + [chunk]), np.arange(20_000, 56_000, 3000)
    schedule = replace(H100, all_wide_from=0).plan(np.arange(12), counts, ends, [0] + [prefix] * 11)
    loads = block_loads(schedule, H100.wide)
    assert loads.max() < 1.02 * loads.mean()


@pytest.mark.parametrize("chunk", [1, 60, 160, 210, 460])
def test_blocks_end_together_on_a_prefix_whose_tiles_fill_no_whole_wave(chunk):
    """MLA's tiles hold 3 tokens. Those of 95 decoding rows and a chunk fill between 0.24 and 1.4 waves."""
    lane = KernelLane(3, 132, 128, many_waves=12)
    planner = WorkPlanner(lane, lane, 2048, all_wide_from=0)
    counts = np.array([1] * 95 + [chunk])
    schedule = planner.plan(np.arange(96), counts, 8192 + 400 + counts, [0] + [8192] * 95)
    loads = block_loads(schedule, lane)
    assert loads.max() < 1.1 * loads.mean()
    assert all(np.less_equal(schedule.size, planner.usual_sizes(counts.sum(), 96)[-1]))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_bias_goes_by_the_distance_from_query_to_key(triton_kernels, device, dtype, assert_near, kernels, causal):
    torch.manual_seed(0)
    counts, ends, reach = np.array([70, 1]), np.array([140, 200]), 9
    table, bias = torch.arange(8, dtype=torch.int32).view(2, 4), torch.randn(4, 2 * reach + 1).to(device, dtype) * 2
    q, kv = torch.randn(71, 4, 32).to(device, dtype), torch.randn(2, 8, 2, 64, 32).to(device, dtype)
    planner = replace(WorkPlanner.for_device(device, 4, 2), causal=causal)
    schedule, places = planner.plan(np.arange(2), counts, ends, [0, 0]), np.r_[70:140, 199]
    positions = places if causal else (ends - 1).repeat(counts)
    arrays = [0, schedule.wide_items, len(schedule.items)], schedule.items, schedule.part_starts, positions, table
    *tensors, true = (torch.as_tensor(x).to(device, torch.int32) for x in (*arrays, places))
    work = WorkList(*tensors, schedule.size, bias_positions=None if causal else true)

    expected = []
    for query, slot, place, last in zip(q.double(), np.arange(2).repeat(counts), places, positions):
        k, v = kv[:, table[slot]].transpose(1, 2).flatten(2, 3)[:, :, : last + 1].repeat_interleave(2, 1).double()
        added = bias[:, [reach + min(max(key - place, -reach), reach) for key in range(last + 1)]]
        expected.append(((query[:, None] @ k.mT * 0.3 + added[:, None]).softmax(-1) @ v)[:, 0])
    attention = {"reference": reference, "triton": triton_kernels}[kernels].attention
    assert_near(attention(q, *kv, 0.3, None, work, bias=bias), torch.stack(expected))


SPANS = [BidirectionalSpan(1, range(3, 20)), BidirectionalSpan(0, range(150, 221))]
SPAN_KEYS = 256  # in each slot


def plain_bidirectional(q, keys, values, pages, window):
    """A token sees all of its span, and before that as far as its own window reaches."""
    results = []
    for (slot, positions), queries in zip(SPANS, q.double().split([len(span.positions) for span in SPANS])):
        k, v = (x.double()[pages[slot]].transpose(0, 1).flatten(1, 2) for x in (keys, values))
        k, v = (x.repeat_interleave(q.shape[1] // len(x), 0)[:, : positions.stop] for x in (k, v))
        age = torch.tensor(positions)[:, None] - torch.arange(positions.stop)
        is_hidden = age.to(q.device) >= (window or SPAN_KEYS)
        scores = (queries.transpose(0, 1) @ k.mT * 0.1).masked_fill(is_hidden, -torch.inf)
        results.append((scores.softmax(-1) @ v).transpose(0, 1))
    return torch.cat(results)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(2, 1, 64, 16, window=40),  # shorter than a span
        Shape(2, 1, 64, 16),
        pytest.param(Shape(16, 8, 256, 64, window=100), marks=pytest.mark.gpu),
        pytest.param(Shape(16, 8, 256, 64, window=100, fp8=True), marks=pytest.mark.gpu),
    ],
    ids=lambda shape: str(tuple(shape)),
)
@pytest.mark.parametrize("kernels", KERNELS)
def test_bidirectional_spans_equal_plain_attention(triton_kernels, device, dtype, assert_near, shape, kernels):
    torch.manual_seed(0)
    variant = shape.variant(device, dtype)
    planner, attend = kernel_under_test(kernels, triton_kernels, variant)
    schedule, positions = plan_spans(planner, SPANS), claimed_positions(SPANS)
    pages = torch.randperm(2 * SPAN_KEYS // shape.page_size, device=device).view(2, -1)
    cached = torch.randn(2, pages.numel(), shape.kv_heads, shape.page_size, shape.head_dim, device=device)
    keys, values = cached.to(variant.kv_dtype)
    q = torch.randn(len(positions), shape.heads, shape.head_dim, device=device).to(dtype)

    columns = schedule.bounds, schedule.items, schedule.part_starts, positions
    tensors = (torch.tensor(column, dtype=torch.int32, device=device) for column in columns)
    work = WorkList(*tensors, pages.int(), schedule.size)
    attended = attend(q, keys, values, 0.1, claimed_window(shape.window), work)
    assert_near(attended, plain_bidirectional(q, keys, values, pages, shape.window))
