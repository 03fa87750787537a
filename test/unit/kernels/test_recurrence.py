"""The gated delta rule's kernels against their twin."""

import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.recurrence import ROUTE_COLUMNS, Delta, StateRows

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
PADDING, PAGES = 3, 14


def state_rows(rows, device):
    counts = [count for count, *_ in rows]
    routes = []
    for index, (count, source, saves, live) in enumerate(rows):
        ends, pages = zip(*saves, *[(0, 0)] * (2 - len(saves)), (count, live))
        routes.append([sum(counts[:index]), source, *ends, *pages])
    columns = (
        sorted(routes, key=lambda route: -route[4]) + [[0] * ROUTE_COLUMNS],
        [sum(count > 1 for count in counts)],
        [source for _, source, *_ in rows] + [0],
        [slot for slot, count in enumerate(counts) for _ in range(count)] + [len(rows)] * PADDING,
        [offset for count in counts for offset in range(count)] + [0] * PADDING,
    )
    return StateRows._make(torch.tensor(column, dtype=torch.int32, device=device) for column in columns)


@pytest.mark.parametrize(
    ("rows", "key_heads", "heads", "key_dim", "value_dim", "taps", "repeats"),
    [
        (MIXED, 2, 4, 12, 40, 4, False),
        (MIXED, 1, 1, 128, 128, 4, False),
        (MIXED, 1, 1, 16, 16, 4, True),
        (MANY, 1, 3, 16, 8, 2, False),
    ],
    ids=["odd sizes", "real heads", "one token repeated", "many rows"],
)
def test_delta_rule(
    rows, key_heads, heads, key_dim, value_dim, taps, repeats, device, dtype, triton_kernels, assert_near
):
    generator, tokens = torch.Generator().manual_seed(0), sum(count for count, *_ in rows)
    channels = 2 * key_heads * key_dim + heads * value_dim

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    x, controls = draw(tokens + PADDING, channels + heads * value_dim), draw(tokens + PADDING, 2 * heads)
    if repeats:  # equal keys, written in full and hardly fading, are the worst case for the triangular system
        x[:], controls[:, :heads], controls[:, heads:] = x[0].clone(), 6, -4
    rates = draw(2, heads, dtype=torch.float32)
    delta = Delta(draw(channels, 1, taps), rates[0] - 2, rates[1].clone(), draw(value_dim), 1e-6)
    ours = draw(PAGES, taps - 1, channels), draw(PAGES, heads, key_dim, value_dim, dtype=torch.float32)
    x[tokens:] = ours[0][0] = ours[1][0] = torch.nan  # padding and page 0 reach nothing
    theirs, table = [pool.clone() for pool in ours], state_rows(rows, device)

    found = triton_kernels.delta_rule(x, controls, delta, *ours, table)
    assert_near(found[:tokens], reference.delta_rule(x, controls, delta, *theirs, table)[:tokens])
    assert torch.equal(ours[0][1:], theirs[0][1:])
    assert_near(ours[1][1:].to(dtype), theirs[1][1:])
