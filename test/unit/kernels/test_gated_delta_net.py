"""Gated DeltaNet's kernels against their twin."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import banyan_kernel
from banyan_kernel import Normed, Residual, reference
from banyan_kernel.gated_delta_net import (
    MAX_PENDING,
    PENDING_HEADER,
    DeferredProjection,
    DeltaNetInputs,
    DeltaNetState,
    DeltaNetWeights,
    KeptInputs,
    pending_width,
)
from banyan_kernel.reference.gated_delta_net import read_matrices
from recurrent_steps import Row, Step, random_rows


class Sizes(NamedTuple):
    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    conv_kernel: int = 4


MIXED = [
    Row(1, source=1, target=1),
    Row(150, source=2, target=3, checkpoints=((2, 9), (72, 10))),
    Row(1, source=0, target=4, checkpoints=((1, 11),)),
    Row(3, source=5, target=5, checkpoints=((2, 12),)),
    Row(17, source=6, target=6, checkpoints=((1, 13), (17, 14))),
    Row(1, source=2, target=7),
    Row(64, source=0, target=8),
]
VERIFY = [Row(4, source=1, target=0), Row(1, source=2, target=0), Row(20, source=3, target=0)]
COMMIT = [Row(1, 1, 1), Row(0, 2, 2), Row(3, 3, 3, ((2, 9),)), Row(0, 5, 8), Row(2, 6, 6)]
SMALL = Sizes(1, 2, 16, 16)


def operands(step, sizes, dtype, interleaved=False):
    key_heads, group, key_dim, value_dim, conv_kernel = sizes
    heads = key_heads * group
    widths = [key_dim, key_dim, group * value_dim, group * value_dim]
    qkvz = step.draw_tokens(key_heads * sum(widths), dtype)
    ba = step.draw_tokens(2 * heads, dtype)
    if interleaved:
        views = qkvz.unflatten(1, (key_heads, -1)).split(widths, 2)
    else:
        views = [part.unflatten(1, (key_heads, -1)) for part in qkvz.split([key_heads * n for n in widths], 1)]
    weights = DeltaNetWeights(
        conv_weight=step.draw(step.shapes[0][1], 1, conv_kernel, dtype=dtype),
        A_log=step.draw(heads) - 2,
        dt_bias=step.draw(heads),
        norm_weight=step.draw(value_dim, dtype=dtype),
        norm_eps=1e-6,
    )
    return DeltaNetInputs(*views, ba, interleaved), weights


def new_step(rows, sizes, device, lanes=2, width=128, offset=40):
    key_heads, group, key_dim, value_dim, conv_kernel = sizes
    channels = key_heads * (2 * key_dim + group * value_dim)
    heads = key_heads * group
    shapes = [(conv_kernel - 1, channels), (heads, key_dim, value_dim), (heads, pending_width(key_dim, value_dim))]
    return Step(rows, shapes, lanes, width, device, offset)


def draw_states(step, dtype, state_dtype):
    """Each head of each state has its own number of pending updates."""
    conv_state, ssm_state, pending = step.draw_states(dtype, state_dtype, torch.float32)
    for state in step.state_ids:
        lists = pending.read(state) / 4
        lists[:, 0] = torch.randint(MAX_PENDING + 1, [len(lists)], generator=step.generator)
        lists[:, 1:PENDING_HEADER].sigmoid_()
        pending.write(state, lists)
    return conv_state, ssm_state, pending


@pytest.fixture
def compare(triton_kernels, assert_near):
    def check(step, inputs, weights, state_dtype=torch.float32, repeats=1):
        def operation(kernels, states, rows):
            return kernels.gated_delta_rule(inputs, weights, DeltaNetState(*states), rows)

        def matrices(states, target):
            return read_matrices(DeltaNetState(*states), target)

        states = draw_states(step, inputs.q.dtype, state_dtype)
        step.compare(triton_kernels, operation, states, matrices, assert_near, repeats)

    return check


@pytest.mark.parametrize(
    ("rows", "sizes", "lanes", "width"),
    [
        pytest.param(MIXED, Sizes(2, 2, 12, 40), 3, 24, id="odd sizes, pages narrower than a line"),
        pytest.param(MIXED[:2], Sizes(1, 2, 128, 128), 2, 32768, id="real heads"),
        pytest.param(random_rows(0, [2, 18, 1, 0, 5, 70]), Sizes(1, 3, 16, 8, 2), 5, 56, id="short convolution"),
        pytest.param(random_rows(1, [16, 17, 65, 1]), Sizes(2, 1, 32, 16), 1, 1000, id="one value head a key head"),
        pytest.param(VERIFY, SMALL, 2, 128, id="verify"),
        pytest.param(COMMIT, SMALL, 2, 128, id="commit"),
    ],
)
def test_ragged_rows_in_scattered_pages(rows, sizes, lanes, width, device, dtype, compare):
    step = new_step(rows, sizes, device, lanes, width)
    compare(step, *operands(step, sizes, dtype))


def test_projections_that_are_ordered_by_key_head(device, dtype, compare):
    sizes = Sizes(2, 2, 16, 8)
    step = new_step(random_rows(2, [2, 20]), sizes, device)
    compare(step, *operands(step, sizes, dtype, interleaved=True))


def test_state_of_16_bits(device, dtype, compare):
    step = new_step(random_rows(3, [1, 70, 3]), SMALL, device)
    compare(step, *operands(step, SMALL, dtype), state_dtype=torch.bfloat16 if device.type == "cuda" else torch.half)


def test_one_token_repeated(device, dtype, compare):
    """Equal keys, written in full and hardly decaying, are the worst case for a chunk's triangular system."""
    step = new_step([Row(130, source=1, target=1)], SMALL, device)
    inputs, weights = operands(step, SMALL, dtype)
    for view in inputs.q, inputs.k, inputs.v:
        view[:] = view[0].clone()
    b, a = inputs.b_and_a()
    b.fill_(6)
    a.fill_(-4)
    compare(step, inputs, weights)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="The CUDA kernel needs a GPU.")
@pytest.mark.parametrize(
    ("sizes", "width", "interleaved", "dtype", "state_dtype"),
    [
        (Sizes(4, 3, 128, 128), 32768, False, torch.bfloat16, torch.float32),
        (Sizes(2, 2, 128, 128), 1536, True, torch.bfloat16, torch.bfloat16),
        (Sizes(2, 1, 64, 128, 2), 512, False, torch.float16, torch.float16),
        (Sizes(1, 4, 128, 64, 3), 2560, True, torch.float16, torch.float32),
    ],
    ids=["Qwen3.5", "Qwen3-Next", "narrow keys", "narrow values"],
)
def test_short_rows_whose_states_line_up_with_the_pages(sizes, width, interleaved, dtype, state_dtype, device, compare):
    rows = random_rows(5, [1, 1, 4, 0, 16, 2, 8] + [1, 1, 1, 3] * 9)
    rows[2] = rows[2]._replace(target=0, checkpoints=())
    step = new_step(rows, sizes, device, lanes=3, width=width, offset=1024)
    compare(step, *operands(step, sizes, dtype, interleaved), state_dtype, repeats=2)


def room_to_keep(step, inputs, tokens):
    """For these tokens, and three of padding."""
    listed = torch.tensor([*tokens, 0, 0, 0], dtype=torch.int32, device=step.device)
    qkv, ba = (inputs.q.new_zeros(len(listed), width) for width in (step.shapes[0][1], inputs.ba.shape[1]))
    return KeptInputs(listed, max(row.tokens for row in step.rows if not row.target), qkv, ba)


def side_by_side(*views):
    return torch.cat([view.flatten(1) for view in views], 1)


@pytest.mark.parametrize(
    ("sizes", "interleaved", "prompt", "drafts"),
    [(Sizes(2, 3, 128, 128), False, 16, 4), (Sizes(2, 2, 64, 128), True, 70, 16), (Sizes(1, 2, 64, 64), False, 3, 20)],
    ids=["short rows", "far behind a long row", "a long row of drafts"],
)
def test_rows_without_a_target_leave_their_inputs(sizes, interleaved, prompt, drafts, device, triton_kernels):
    """As in a step, a prompt has only its last token among the kept ones."""
    rows = [Row(2, source=1, target=0), Row(prompt, 2, 2), Row(drafts, 3, 0), Row(1, 4, 0)]
    step = new_step(rows, sizes, device, width=32768, offset=1024)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    inputs, weights = operands(step, sizes, dtype, interleaved)
    tokens = step.real.nonzero().flatten().tolist()
    del tokens[2 : 1 + prompt]
    kept = room_to_keep(step, inputs, tokens)
    state = DeltaNetState(*draw_states(step, dtype, torch.float32))
    triton_kernels.gated_delta_rule(inputs, weights, state, step.plan(triton_kernels), kept)
    without_target = [0, 1, *range(3, len(tokens))]
    assert torch.equal(kept.qkv[without_target], side_by_side(inputs.q, inputs.k, inputs.v)[tokens][without_target])
    assert torch.equal(kept.ba[without_target], side_by_side(*inputs.b_and_a())[tokens][without_target])


@pytest.mark.gpu
def test_layers_whose_inputs_are_ready_overlap_in_a_graph_and_leave_the_same_states(device):
    sizes = Sizes(4, 3, 128, 128)
    step = new_step(COMMIT, sizes, device, width=32768, offset=1024)
    dtype = torch.bfloat16
    layers = [(*operands(step, sizes, dtype), draw_states(step, dtype, torch.float32)) for _ in range(12)]

    def advance(are_ready):
        copies = [[state._replace(pool=state.pool.clone()) for state in states] for *_, states in layers]
        all_rows = [banyan_kernel.plan_state_rows(step.routes, step.tokens, max_row_tokens=4) for _ in layers]
        for (inputs, weights, _), states, rows in zip(layers, copies, all_rows):
            banyan_kernel.gated_delta_rule(inputs._replace(are_ready=are_ready), weights, DeltaNetState(*states), rows)
        return [state.pool.clone() for states in copies for state in states]

    expected = advance(are_ready=False)
    advance(are_ready=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = advance(are_ready=True)
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("interleaved", [False, True])
def test_deferred_projection_equals_the_product(interleaved, device, assert_near):
    sizes, hidden = Sizes(2, 2, 128, 128), 640
    dtype = torch.bfloat16
    step = new_step([Row(3, source=1, target=0)], sizes, device, width=32768, offset=1024)
    inputs, weights = operands(step, sizes, dtype, interleaved)
    states = draw_states(step, dtype, torch.float32)
    x = Normed(Residual(step.draw_tokens(hidden, dtype) * 3), step.draw(hidden, dtype=dtype), 1e-6)
    weight = step.draw(2 * sizes.key_heads * sizes.group, hidden, dtype=dtype) / 24
    product = F.rms_norm(x.stream.total.float(), [hidden], x.weight.float(), x.eps) @ weight.float().T
    kept = room_to_keep(step, inputs, range(3))

    def run(operations, ba, kept=None):
        copies = [state._replace(pool=state.pool.clone()) for state in states]
        rows = banyan_kernel.plan_state_rows(step.routes, step.tokens)
        out = operations.gated_delta_rule(inputs._replace(ba=ba), weights, DeltaNetState(*copies), rows, kept)
        return out[step.real]

    expected = run(reference, product)
    assert_near(run(banyan_kernel, DeferredProjection(x, weight)), expected)
    assert_near(run(banyan_kernel, DeferredProjection(x, weight), kept), expected)
    assert_near(kept.ba[:3], side_by_side(*inputs._replace(ba=product).b_and_a())[:3])


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_sorted_as_the_twin_sorts_them(seed, device, triton_kernels):
    lengths = torch.randint(0, 40 * 3**seed, [50 * (seed + 1)], generator=torch.Generator().manual_seed(seed)).tolist()
    step = new_step(random_rows(seed, lengths), SMALL, device)
    found, expected = step.plan(triton_kernels), step.plan(reference)
    assert torch.equal(found.short_routes, expected.short_routes)
    assert torch.equal(found.long_routes, expected.long_routes)
    assert torch.equal(found.counts, expected.counts)
    assert sorted(found.chunks.tolist()) == sorted(expected.chunks.tolist())
