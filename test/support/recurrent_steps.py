"""Steps of ragged rows over a pool of scattered pages, for the tests of the recurrent kernels."""

import math
import random
from typing import NamedTuple

import torch

from banyan_kernel import reference
from banyan_kernel.state_rows import SEGMENTS, StateRows
from banyan_kernel.states import PagedState


class Row(NamedTuple):
    """States are numbered from 1, and 0 is none."""

    tokens: int
    source: int
    target: int
    checkpoints: tuple[tuple[int, int], ...] = ()  # (tokens done, state)


def random_rows(seed, lengths):
    """Rows that start afresh, from their own state or from a shared one, and write any number of states."""
    chance, rows = random.Random(seed), []
    for index, length in enumerate(lengths):
        own, *spares = range(2 + SEGMENTS * index, 2 + SEGMENTS * (index + 1))
        ends = sorted(chance.sample(range(1, length + 1), min(length, chance.randrange(SEGMENTS))))
        rows.append(Row(length, chance.choice([0, 1, own, own]), own, tuple(zip(ends, spares))))
    return rows


class Step:
    """Each row is followed by a token that is in no row."""

    def __init__(self, rows, shapes, lanes, width, device, offset=40):
        self.rows, self.shapes, self.device, self.offset = rows, shapes, device, offset
        self.generator = torch.Generator().manual_seed(0)
        self.real = torch.tensor([at < row.tokens for row in rows for at in range(row.tokens + 1)], device=device)
        self.tokens = len(self.real)

        pages_a_state = math.ceil((offset + max(map(math.prod, shapes))) / (lanes * width))
        last_state = max(max(row.source, row.target, *(state for _, state in row.checkpoints)) for row in rows)
        pages = (last_state + 1) * pages_a_state
        self.state_ids = range(0, pages, pages_a_state)
        self.pool_shape = lanes, pages, width
        self.page_lists = torch.randperm(pages, generator=self.generator).to(device, torch.int32)

        routes, first_token, self.written = [], 0, []
        for row in rows:
            unused = [(0, 0)] * (SEGMENTS - 1 - len(row.checkpoints))
            ends, targets = zip(*row.checkpoints, *unused, (row.tokens, row.target))
            ids = [state * pages_a_state for state in (row.source, *targets)]
            routes.append([first_token, ids[0], *ends, *ids[1:]])
            self.written += [state for state in ids[1:] if state and row.tokens]
            first_token += row.tokens + 1
        self.routes = torch.tensor(routes, dtype=torch.int32, device=device)

    def draw(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype)

    def draw_tokens(self, width, dtype):
        values = self.draw(self.tokens, width, dtype=dtype)
        values[~self.real] = torch.nan
        return values

    def draw_states(self, *dtypes):
        pools = [self.draw(*self.pool_shape, dtype=dtype) for dtype in dtypes]
        return [PagedState(pool, self.page_lists, self.offset, shape) for pool, shape in zip(pools, self.shapes)]

    def plan(self, kernels):
        longest = max(row.tokens for row in self.rows)
        rows = StateRows.zeros(len(self.routes), self.tokens, longest, self.device)
        kernels.sort_state_rows(self.routes, rows)
        return rows

    def run(self, kernels, operation, states, repeats=1):
        """Returns the outputs and the states after them. Nothing but the rows' targets may change."""
        changed = [state._replace(pool=state.pool.clone()) for state in states]
        outputs = []
        for _ in range(repeats):
            rows = self.plan(kernels)
            outputs.append(operation(kernels, changed, rows)[self.real])
            assert not rows.arrivals.any()
        for before, after in zip(states, changed):
            restored = after._replace(pool=after.pool.clone())
            for target in self.written:
                restored.write(target, before.read(target))
            assert torch.equal(restored.pool, before.pool)
        return torch.cat(outputs), changed

    def compare(self, kernels, operation, states, read_matrices, assert_near, repeats=1):
        """The states are the conv state, the ssm state, and any more. Matrices are held to the lowest precision."""
        out, found = self.run(kernels, operation, states, repeats)
        expected_out, expected = self.run(reference, operation, states, repeats)
        assert_near(out, expected_out)
        precision = min(out.dtype, states[1].pool.dtype, key=lambda dtype: dtype.itemsize)
        for target in self.written:
            assert torch.equal(found[0].read(target), expected[0].read(target))
            assert_near(read_matrices(found, target).to(precision), read_matrices(expected, target))
