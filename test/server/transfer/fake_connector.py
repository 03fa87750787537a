"""The simulation with a connector that works late, and with a peer that is slow and sometimes fails."""

import random

from msgspec.structs import replace

from banyan.protocol.messages import Finish, Handoff, Sampling
from banyan.protocol.transfer import Available, Cancel, Done, Fetch, GrowTier, HostCopy, ReceiveKV, SendKV
from scheduler.fake_model import cells_of, inputs
from scheduler.simulation import Simulation

JUNK = -3


class FakeConnector:
    """A transfer spoils its destination at once, and reads its source and writes its result as late as it may."""

    def __init__(self, simulation, seed, loss):
        self.started, self.copies, self.remote, self.lost, self.offered = [], [], [], set(), {}
        self._simulation, self._host = simulation, {}
        self._random, self._loss = random.Random(seed), loss
        self._events, self._claims = [], {}
        self.host_limit = None  # the pages that the host has memory for, if not all
        self.growths, self.grown_pages, self.is_pinning = [], 0, True

    @property
    def _memory(self):
        return self._simulation.runner.memory

    def start_transfer(self, transfer):
        if isinstance(transfer, GrowTier):
            self.growths.append(transfer)
            return
        self.started.append(transfer)
        (self.copies if isinstance(transfer, HostCopy) else self.remote).append(transfer)
        targets = transfer.pages if isinstance(transfer, HostCopy) and not transfer.to_host else []
        if isinstance(transfer, Fetch) and transfer.id in self._claims:
            targets = [page for run in transfer.runs for page in run.pages]
        for page in targets:
            self._memory[page] = [JUNK] * len(self._memory[page])

    def poll_transfers(self, wait=False):
        while wait and self.copies:
            self._copy(self.copies.pop(0))
        events, self._events = self._events, []
        return events

    def work(self, chance):
        if self.copies and self._random.random() < chance:
            self._copy(self.copies.pop(0))
        if self.growths and self.is_pinning and self._random.random() < chance:
            self._grow(self.growths.pop(0))
        if self.remote and self._random.random() < chance:
            id = self._random.choice(self.remote).id  # peers keep no order, but for that within a transfer
            self.remote.remove(transfer := next(transfer for transfer in self.remote if transfer.id == id))
            self._talk(transfer)
        if self._events:
            assert self._simulation.loop.awaits_transfers, "an idle loop would sleep through this"
            self._simulation.submit()

    def _grow(self, growth):
        assert growth.host_pages <= self._simulation.capacity.host_pages
        if self.host_limit is not None and growth.host_pages > self.host_limit:
            self._events.append(Done(growth.id, Finish("error")))
            return
        self.grown_pages = growth.host_pages
        self._events.append(Done(growth.id))

    def _copy(self, copy):
        pinned_pages = max(self.grown_pages, self._simulation.capacity.ready_host_pages)
        assert all(1 <= page <= pinned_pages for page in copy.host_pages)
        for page, host_page in zip(copy.pages, copy.host_pages, strict=True):
            if copy.to_host:
                self._host[host_page] = self._memory[page].copy()
            else:
                self._memory[page] = self._host[host_page].copy()
        self._events.append(Done(copy.id))

    def _pages(self, room, length):
        """For each group, what its pages hold that it takes to resume after so many tokens."""
        capacity, size = self._simulation.capacity, self._simulation.capacity.page_size
        cells = cells_of(inputs(self._simulation.requests[room]))[:length]
        full = [cells[at : at + size] for at in range(0, length, size)] if capacity.has_full_layers else []
        return [full, *(group.resumed_from(cells) for group in self._simulation.runner.groups)]

    def _offered_length(self, room):
        capacity, request = self._simulation.capacity, self._simulation.requests[room]
        length = len(request.token_ids)
        return (length - 1) // capacity.page_size * capacity.page_size if capacity.groups else length

    def _talk(self, transfer):
        if isinstance(transfer, SendKV):
            room = int(transfer.handoff.room)
            for pages, expected in zip(transfer.pages, self._pages(room, transfer.length)):
                assert [
                    self._memory[page][: len(cells)] for page, cells in zip(pages, expected, strict=True)
                ] == expected
            assert room not in self.offered
            self.offered[room] = transfer.length
            self._events.append(Done(transfer.id))
            return
        if isinstance(transfer, ReceiveKV):
            room = self._claims[transfer.id] = int(transfer.handoff.room)
            self._events.append(Available(transfer.id, self._offered_length(room), 0))
        if transfer.id not in self._claims:
            return
        if isinstance(transfer, Cancel) or self._random.random() < self._loss:
            self.lost.add(self._claims.pop(transfer.id))
            self._events.append(Done(transfer.id, Finish("error")))
        elif isinstance(transfer, Fetch):
            room = self._claims.pop(transfer.id)
            offered = self._pages(room, self._offered_length(room))
            for run in transfer.runs:
                for index, page in enumerate(run.pages, run.first):
                    cells = offered[run.group][index]
                    self._memory[page][: len(cells)] = cells
            self._events.append(Done(transfer.id))


class MovingSimulation(Simulation):
    """`pace` is the chance, in each turn, that a transfer advances. A tier that `grows` starts with no memory."""

    def __init__(self, role="null", host_ratio=0, loss=0.0, pace=0.4, grows=False, **settings):
        self.connector, self.pace, self.role = FakeConnector(self, settings.get("seed", 0), loss), pace, role
        self._host_ratio = 0 if settings.get("disable_radix_cache") else host_ratio
        self._grows = grows
        super().__init__(**settings)

    def amend(self, capacity):
        pages = int(self._host_ratio * capacity.pool_pages)
        ready_pages = 0 if self._grows else pages
        return replace(capacity, host_pages=pages, ready_host_pages=ready_pages, disaggregation_mode=self.role)

    def submit(self, *requests):
        if self.role != "null":
            requests = [replace(request, handoff=Handoff(str(request.id), b"")) for request in requests]
        if self.role == "prefill":
            requests = [replace(r, sampling=Sampling(0, seed=r.id), logprobs=None, constraint=None) for r in requests]
        return super().submit(*requests)

    def turn(self, times=1):
        for _ in range(times):
            self.connector.work(self.pace)
            super().turn()
        return self

    def run(self):
        """The loop is left asleep while only the connector has work."""
        self.turn()
        for _ in range(20_000):
            is_moving = self.connector.copies or self.connector.remote or self.connector.growths
            if not (self._busy or self._inbox or self.compiler.jobs or is_moving):
                break
            if self.compiler.jobs:
                self.compiler.run_one()
            self.turn()
        assert not self.loop.awaits_transfers, "an idle loop would go on polling"
        return super().run()

    def _check(self, id, expected):
        if id in self.connector.lost and id not in self.aborted | self.stopped:
            assert self.replies[id].finish == Finish("error") and not self.replies[id].tokens
        elif id not in self.connector.lost:
            super()._check(id, expected)
