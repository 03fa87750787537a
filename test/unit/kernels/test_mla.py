"""MLA's kernels equal their twins, and attention is the same in the latent space and expanded from it."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.attention import expansion
from banyan_kernel.attention.backends import choose_backend
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import KernelLane, WorkList, WorkPlanner
from banyan_kernel.mla import Expansion, LatentNorms, Rotation

ON_GPU = torch.cuda.is_available()
FP8 = torch.float8_e4m3fn


def rotation(tokens, rotary, interleaved, device):
    angles = torch.rand(50, rotary // 2, device=device) * 6
    positions = torch.randint(50, (tokens,), device=device, dtype=torch.int32)
    return Rotation(torch.cat([angles.cos(), angles.sin()], 1), positions, interleaved)


@pytest.mark.parametrize(
    ("query", "rank", "rotary", "normed", "interleaved", "fp8"),
    [(768, 512, 64, True, True, False), (72, 48, 12, False, False, False), (40, 64, 16, True, True, True)],
)
def test_store_latents(triton_kernels, device, dtype, assert_near, query, rank, rotary, normed, interleaved, fp8):
    torch.manual_seed(0)
    product = torch.randn(5, query + rank + rotary).to(device, dtype) * 3
    latent_norm, query_norm = (torch.randn(width).to(device, dtype) for width in (rank, query))
    norms = LatentNorms(latent_norm, query_norm if normed else None, 1e-6)
    addresses = torch.tensor([3, 9, 4, 15, 0], dtype=torch.int32, device=device)
    turned = rotation(5, rotary, interleaved, device)
    ours, theirs = torch.ones(2, 4, 1, 4, rank + rotary).to(device, FP8 if fp8 else dtype)
    actual = triton_kernels.store_latents(product, norms, turned, addresses, ours)
    assert_near(actual, reference.store_latents(product, norms, turned, addresses, theirs))
    if fp8:  # the twin rounds twice, so an element may land on the next code
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=1 / 8, atol=2**-9)
    else:
        assert_near(ours.flatten(0, 2), theirs.flatten(0, 2))


@pytest.mark.parametrize("tokens", [1, 19, 300])
@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_go_into_the_latent_space_and_results_out(
    triton_kernels, device, dtype, assert_near, tokens, interleaved
):
    torch.manual_seed(0)
    heads, plain, rotary, rank, value_dim = (20, 192, 64, 512, 256) if ON_GPU else (2, 24, 12, 80, 40)
    weight = torch.randn(heads, plain + value_dim, rank).to(device, dtype) / 8
    # Without a latent of their own, queries are the first columns of a wider product.
    q = torch.randn(tokens, heads + 1, plain + rotary).to(device, dtype)[:, :heads]
    arguments = q, weight[:, :plain], rotation(tokens, rotary, interleaved, device)
    assert_near(triton_kernels.absorb_queries(*arguments), reference.absorb_queries(*arguments))
    arguments = torch.randn(tokens, heads, rank).to(device, dtype), weight[:, plain:].mT
    assert_near(triton_kernels.project_heads(*arguments), reference.project_heads(*arguments))


class Step:
    """Rows behind a shared prefix, and what textbook attention over each head's own keys and values gives for them."""

    def __init__(self, variant, counts, lengths, prefix):
        heads, rank, page_size, device = variant.heads, variant.latent_dim, variant.page_size, variant.device
        rotary = variant.head_dim - rank
        key_dim, value_dim = variant.expanded_dims
        plain = key_dim - rotary
        self.counts, self.lengths, self.prefix, self.device = np.array(counts), np.array(lengths), prefix, device
        self.scale = key_dim**-0.5

        pages = max(lengths) // page_size + 1
        self.table = torch.randperm(len(counts) * pages).view(-1, pages)
        self.table[:, : prefix // page_size] = self.table[0, : prefix // page_size].clone()
        cache = torch.full((len(counts) * pages, 1, page_size, variant.head_dim), torch.nan)
        places = [
            (row[torch.arange(n) // page_size], 0, torch.arange(n) % page_size) for row, n in zip(self.table, lengths)
        ]
        for place, length in zip(places, lengths):
            cache[place] = torch.randn(length, variant.head_dim)
        self.cache = cache.to(device, variant.kv_dtype)

        q = torch.randn(sum(counts), heads, key_dim).to(device, variant.dtype)
        weight = (torch.randn(heads, plain + value_dim, rank) * rank**-0.5).to(device, variant.dtype)
        self.expansion = Expansion(q[..., :plain], weight)
        self.absorbed = torch.cat([reference.project_heads(q[..., :plain], weight[:, :plain]), q[..., plain:]], 2)
        self.latents = self.cache[..., :rank]

        expected = []
        for queries, place in zip(q.double().split(counts), places):
            latents, rotated = self.cache.double()[place].split([rank, rotary], 1)
            own_keys, values = (latents @ weight.double().mT).split([plain, value_dim], 2)
            scores = queries.transpose(0, 1) @ torch.cat([own_keys, rotated.expand(heads, -1, -1)], 2).mT
            is_seen = torch.ones_like(scores[0], dtype=torch.bool).tril(len(latents) - len(queries))
            expected.append(((scores * self.scale).where(is_seen, -torch.inf).softmax(2) @ values).transpose(0, 1))
        self.expected = torch.cat(expected)

    def work(self, planner, slack):
        rows = len(self.counts)
        schedule = planner.plan(np.arange(rows), self.counts, self.lengths + slack, [0] + [self.prefix] * (rows - 1))
        assert all(np.less_equal(schedule.size, planner.largest_size(self.counts.sum(), rows)))
        positions = np.concatenate([np.arange(end - count, end) for count, end in zip(self.counts, self.lengths)])
        arrays = schedule.bounds, schedule.items, schedule.part_starts, positions, self.table
        tensors = (torch.as_tensor(x).to(self.device, torch.int32) for x in arrays)
        return schedule, WorkList(*tensors, schedule.size)


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize(("page_size", "workspace_pages", "expanded_rows"), [(16, 10, 2), (64, 7, 1)])
def test_expanded_rows_and_latent_rows_share_a_step(
    triton_kernels, device, dtype, assert_near, monkeypatch, kernels, page_size, workspace_pages, expanded_rows
):
    torch.manual_seed(0)
    monkeypatch.setattr(expansion, "kernels_for", lambda _: reference if kernels == "reference" else triton_kernels)
    variant = AttentionVariant(device, dtype, dtype, 3, 1, 144, page_size, latent_dim=128, expanded_dims=(48, 24))
    step = Step(variant, [1, 2, 400, 1, 1, 430], [300, 140, 540, 200, 129, 600], prefix=128)
    workspace_bytes = workspace_pages * 3 * expansion.PAGE_SIZE * 72 * 2
    latent = WorkPlanner(KernelLane(8, 6, 16), KernelLane(8, 6, 16), min_saving=1, all_wide_from=0, token_cost=0)
    planner = expansion.ExpandingPlanner.around(
        latent, KernelLane(64, 1, 16), variant, expansion.Workspace(workspace_bytes, 3, *variant.expanded_dims)
    )
    schedule, work = step.work(planner, slack=20)
    assert schedule.expanded_rows == expanded_rows

    attended = reference.attention(step.absorbed, step.cache, step.latents, step.scale, None, work)
    out = reference.project_heads(attended, step.expansion.to_values.mT)
    attend = partial(expansion.attend_expanded, reference.attention, step.absorbed, step.cache, step.scale)
    attend(work, step.expansion, out, workspace_bytes)
    assert_near(out, step.expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "expanded_dims", "page_size", "fp8"),
    [(20, (256, 256), 64, False), (20, (256, 256), 16, True), (32, (192, 128), 64, False)],
)
def test_chosen_backend_equals_textbook_attention(device, assert_near, heads, expanded_dims, page_size, fp8):
    stored = FP8 if fp8 else torch.bfloat16
    variant = AttentionVariant(device, torch.bfloat16, stored, heads, 1, 576, page_size, 512, expanded_dims)
    backend = choose_backend(variant)
    planner = replace(backend.planner(variant), min_saving=1, token_cost=0)
    for seed in range(3):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        counts = [1, 1, draw.randint(700, 768), 3, draw.randint(1, 500), 1, draw.randint(1400, 1536)]
        step = Step(variant, counts, [256 + draw.randint(0, 900) + count for count in counts], prefix=256)
        schedule, work = step.work(planner, slack=draw.choice([0, 70]))
        assert bool(schedule.expanded_rows) == bool(backend.workspace_bytes(variant))
        actual = backend.run(step.absorbed, step.cache, step.latents, step.scale, None, work, expansion=step.expansion)
        assert_near(actual, step.expected)
