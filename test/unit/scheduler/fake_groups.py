"""The fake device's windows and recurrent states. They lie in the same pages as full attention's cells.

A row must find in them what its text so far has put there, so a page that two groups own changes what one reads.
"""

from banyan.protocol.plan import MAX_CHECKPOINTS_PER_STEP, StateEntry


def fake_group(group, number, simulation):
    return (FakeWindow if group.window else FakeState)(group, number, simulation)


class _FakeGroup:
    """A table has the pages of one entry after another. Each page of an entry holds its cells in a form of its own."""

    def __init__(self, group, number, simulation):
        self.group, self.number, self._simulation = group, number, simulation
        self.page_size = simulation.capacity.page_size
        self.most_in_a_row = 0

    def pages_for(self, cells):
        """What an entry's pages hold, for a page's worth of cells."""
        return [[hash((self.number, part, cell)) for cell in cells] for part in range(self.group.pages_per_entry)]

    def _entry(self, table, index):
        size = self.group.pages_per_entry
        assert len(table) >= (index + 1) * size, "a row has too few entries"
        return table[index * size : (index + 1) * size]

    def _holds(self, table, index, offset, cell):
        memory = self._simulation.runner.memory
        found = [memory[page][offset] if page else None for page in self._entry(table, index)]
        return found == [page[0] for page in self.pages_for([cell])]

    def _write(self, table, index, offset, cell, cached):
        for page, [value] in zip(self._entry(table, index), self.pages_for([cell])):
            assert page and page not in cached, "a cached entry is written"
            self._simulation.runner.memory[page][offset] = value

    def _cached_pages(self):
        return {page for entry in self._simulation.entries(self.number).attached.values() for page in entry.pages}


class FakeWindow(_FakeGroup):
    def run(self, plan, row, table, start, cells):
        size, cached = self.page_size, self._cached_pages()
        for position in range(max(0, start - self.group.window + 1), start):
            assert self._holds(table, *divmod(position, size), cells[position]), "a window has lost its keys"
        for position in range(start, start + plan.counts[row]):
            self._write(table, *divmod(position, size), cells[position] if position < len(cells) else -2, cached)
        self.most_in_a_row = max(self.most_in_a_row, sum(page > 0 for page in table) // self.group.pages_per_entry)

    def resumed_from(self, cells):
        size = self.page_size
        first = max(0, len(cells) - self.group.window + 1) // size
        return [page for at in range(first * size, len(cells), size) for page in self.pages_for(cells[at : at + size])]


class FakeState(_FakeGroup):
    """A state is its text's last cell, in every cell of its pages."""

    def run(self, plan, row, table, start, cells):
        source, checkpoints, deferred = plan.state_rows[row]
        assert (source is None) == (start == 0), "a row resumes from another state"
        for offset in range(self.page_size) if start else ():
            assert self._holds(table, source, offset, cells[start - 1]), "a row resumes from another state"
        assert len(checkpoints) <= MAX_CHECKPOINTS_PER_STEP and list(checkpoints) == sorted(checkpoints)
        if deferred:
            assert plan.counts[row] == 1 + (plan.drafts[row] if plan.drafts else 0), "a deferred token has no logits"
            until_page_end = len(cells) - len(cells) % self.page_size - start
            checkpoints = [until_page_end] if checkpoints and until_page_end > 0 else []
        else:
            assert (start, len(cells)) == (plan.starts[row], start + plan.counts[row]), "a state takes in drafts"
        saves = [*enumerate(checkpoints, StateEntry.CHECKPOINT), (StateEntry.LIVE, len(cells) - start)]
        cached = self._cached_pages()
        for entry, count in saves:
            assert count > 0
            for offset in range(self.page_size):
                self._write(table, entry, offset, cells[start + count - 1], cached)

    def resumed_from(self, cells):
        return self.pages_for([cells[-1]] * self.page_size) if cells else []
