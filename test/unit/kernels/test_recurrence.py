"""The gated delta rule's kernels against their twin."""

import math

import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.recurrence import ROUTE_COLUMNS, Delta, StateRows
from banyan_kernel.states import PagedState

# Tokens, the source page, the checkpoints as (tokens, page), and the page that takes the state at the end.
MIXED = [
    (1, 1, [], 1),
    (75, 2, [(8, 9), (40, 10)], 3),
    (1, 0, [(1, 11)], 4),
    (2, 5, [(2, 12)], 5),
    (33, 0, [], 6),
    (1, 2, [], 7),
]
MANY = [(2 + page % 3, page, [], page) for page in range(1, 12)]
VERIFY = [(4, 1, [], 0), (1, 2, [], 0), (3, 0, [], 0)]
COMMIT = [(1, 1, [], 1), (0, 2, [], 2), (3, 3, [(2, 9)], 3), (1, 4, [], 4), (0, 5, [], 8), (2, 6, [], 6)]
PADDING, PAGES = 3, 14


def state_rows(rows, stride, device):
    """Unsorted, as the device builds them. Each row is followed by a token in no row. State n has the id n * stride."""
    counts = [count + 1 for count, *_ in rows]
    routes = []
    for index, (count, source, saves, live) in enumerate(rows):
        ends, pages = zip(*saves, *[(0, 0)] * (2 - len(saves)), (count, live))
        routes.append([sum(counts[:index]), source * stride, *ends, *(page * stride for page in pages)])
    columns = (
        routes + [[0] * ROUTE_COLUMNS],
        [len(rows)],
        [source * stride for _, source, *_ in rows] + [0],
        [slot for slot, count in enumerate(counts) for _ in range(count)] + [len(rows)] * PADDING,
        [offset for count in counts for offset in range(count)] + [0] * PADDING,
    )
    return StateRows._make(torch.tensor(column, dtype=torch.int32, device=device) for column in columns)


@pytest.mark.parametrize(
    ("rows", "key_heads", "heads", "key_dim", "value_dim", "taps", "repeats", "lanes", "width"),
    [
        (MIXED, 2, 4, 12, 40, 4, False, 3, 24),
        (MIXED, 1, 1, 128, 128, 4, False, 2, 4096),
        (MIXED, 1, 1, 16, 16, 4, True, 1, 8),
        (MANY, 1, 3, 16, 8, 2, False, 5, 1000),
        (VERIFY, 1, 2, 16, 16, 4, False, 2, 64),
        (COMMIT, 1, 2, 16, 16, 4, False, 2, 64),
    ],
    ids=["odd sizes", "real heads", "one token repeated", "many rows", "verify", "commit"],
)
def test_delta_rule(
    rows, key_heads, heads, key_dim, value_dim, taps, repeats, lanes, width, device, dtype, triton_kernels, assert_near
):
    generator, tokens = torch.Generator().manual_seed(0), sum(count + 1 for count, *_ in rows)
    channels = 2 * key_heads * key_dim + heads * value_dim

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    x, controls = draw(tokens + PADDING, channels + heads * value_dim), draw(tokens + PADDING, 2 * heads)
    if repeats:  # equal keys, written in full and hardly fading, are the worst case for the triangular system
        x[:], controls[:, :heads], controls[:, heads:] = x[0].clone(), 6, -4
    rates = draw(2, heads, dtype=torch.float32)
    delta = Delta(draw(channels, 1, taps), rates[0] - 2, rates[1].clone(), draw(value_dim), 1e-6)
    shapes, offset = [(taps - 1, channels), (heads, key_dim, value_dim)], 40
    stride = math.ceil((offset + max(map(math.prod, shapes))) / (lanes * width))
    page_lists = torch.randperm(PAGES * stride, generator=generator).to(device, torch.int32)
    pools = draw(lanes, PAGES * stride, width), draw(lanes, PAGES * stride, width, dtype=torch.float32)
    table = state_rows(rows, stride, device)
    real = torch.tensor([at < count for count, *_ in rows for at in range(count + 1)] + [False] * PADDING)
    x[~real] = controls[~real] = torch.nan
    ours, theirs = (
        [PagedState(pool.clone(), page_lists, offset, shape) for pool, shape in zip(pools, shapes)] for _ in range(2)
    )

    found = triton_kernels.delta_rule(x, controls, delta, *ours, table)
    assert_near(found[real], reference.delta_rule(x, controls, delta, *theirs, table)[real])

    written = {page for count, _, saves, live in rows for _, page in [*saves, (count, live)] if count and page}
    for state in (page * stride for page in written):
        assert torch.equal(ours[0].read(state), theirs[0].read(state))
        assert_near(ours[1].read(state).to(dtype), theirs[1].read(state))
    for paged, pool in zip(ours + theirs, pools * 2):
        for state in (page * stride for page in written):
            paged.write(state, paged._replace(pool=pool).read(state))
        assert torch.equal(paged.pool, pool), "Something else was written."
