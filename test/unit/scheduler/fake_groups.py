"""The fake device's window and state pools. A row must find in them the cells that it finds in the full one."""

from collections import defaultdict

from banyan.protocol.plan import SAVES


def fake_side(group, number, page_size, simulation):
    return (FakeWindow if group.window else FakeState)(group, number, page_size, simulation)


class _FakeSide:
    def __init__(self, group, number, page_size, simulation):
        self.group, self.number, self.page_size, self._simulation = group, number, page_size, simulation
        self.most_in_a_row = 0
        self._cells = defaultdict(lambda: -1)

    def _write(self, page, offset, cell):
        assert 0 < page <= self.group.num_pages
        assert page not in self._simulation.side(self.number).cache.beside.values(), "a cached side page is written"
        self._cells[page, offset] = cell


class FakeWindow(_FakeSide):
    def run(self, plan, row, table, start, cells):
        size, first = self.page_size, max(0, start - self.group.window + 1)
        found = [self._cells[table[position // size], position % size] for position in range(first, start)]
        assert found == cells[first:start], "a window has lost its keys"
        for position in range(start, start + plan.counts[row]):
            self._write(table[position // size], position % size, cells[position] if position < len(cells) else -2)
        self.most_in_a_row = max(self.most_in_a_row, sum(page > 0 for page in table))


class FakeState(_FakeSide):
    def run(self, plan, row, table, start, cells):
        source, live, saves = plan.state_rows[row]
        assert (self._cells[source, 0] == cells[start - 1]) if start else not source, "a row resumes from another state"
        others = [other for index, other in enumerate(plan.state_rows) if index != row]
        assert len(saves) <= SAVES and list(saves) == sorted(saves)
        for count, page in *saves, (plan.counts[row], live):
            assert count > 0 and all(page not in (other.source, other.live) for other in others)
            self._write(page, 0, cells[start + count - 1])
