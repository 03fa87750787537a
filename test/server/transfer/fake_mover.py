"""The simulation with a mover that works late, and with a peer that is slow and sometimes fails."""

import random
from itertools import accumulate

from msgspec.structs import replace

from banyan.protocol.messages import Finish, Handoff, Sampling
from banyan.protocol.transfer import Available, Cancel, Claim, Copy, Done, Fetch, Offer
from banyan.scheduler.transfers import Transfers
from scheduler.fake_model import inputs
from scheduler.simulation import Simulation

JUNK = -3


def cells_of(request):
    return list(accumulate(inputs(request), lambda cell, token: hash((cell, token)), initial=0))[1:]


class FakeMover:
    """A transfer spoils its destination at once, and reads its source and writes its result as late as it may."""

    def __init__(self, simulation, role, host_pages, seed, loss):
        self.role, self.host_pages = role, host_pages
        self.started, self.copies, self.remote, self.lost, self.offered = [], [], [], set(), set()
        self._simulation, self._kv, self._host = simulation, simulation.runner._kv, {}
        self._random, self._loss = random.Random(seed), loss
        self._news, self._claims = [], {}

    def start(self, transfer):
        self.started.append(transfer)
        (self.copies if isinstance(transfer, Copy) else self.remote).append(transfer)
        is_load = isinstance(transfer, Copy) and not transfer.to_host
        if is_load or (isinstance(transfer, Fetch) and transfer.id in self._claims):
            for page in transfer.pages:
                self._kv[page] = [JUNK] * len(self._kv[page])

    def take_news(self, wait=False):
        while wait and self.copies:
            self._copy(self.copies.pop(0))
        news, self._news = self._news, []
        return news

    def work(self, chance):
        if self.copies and self._random.random() < chance:
            self._copy(self.copies.pop(0))
        if self.remote and self._random.random() < chance:
            id = self._random.choice(self.remote).id  # peers keep no order, but for that within a transfer
            self.remote.remove(transfer := next(transfer for transfer in self.remote if transfer.id == id))
            self._talk(transfer)
        if self._news:
            self._simulation.submit()

    def _copy(self, copy):
        assert copy.pages and all(1 <= page <= self.host_pages for page in copy.host_pages)
        for page, place in zip(copy.pages, copy.host_pages, strict=True):
            if copy.to_host:
                self._host[place] = self._kv[page].copy()
            else:
                self._kv[page] = self._host[place].copy()
        self._news.append(Done(copy.id))

    def _talk(self, transfer):
        requests, size = self._simulation.requests, self._simulation.capacity.page_size
        if isinstance(transfer, Offer):
            if transfer.pages:
                expected = cells_of(requests[int(transfer.handoff.room)])
                assert [cell for page in transfer.pages for cell in self._kv[page]][: len(expected)] == expected
            assert int(transfer.handoff.room) not in self.offered
            self.offered.add(int(transfer.handoff.room))
            self._news.append(Done(transfer.id))
            return
        if isinstance(transfer, Claim):
            self._claims[transfer.id] = int(transfer.handoff.room)
            self._news.append(Available(transfer.id, 0))
        if transfer.id not in self._claims:
            return
        if isinstance(transfer, Cancel) or self._random.random() < self._loss:
            self.lost.add(self._claims.pop(transfer.id))
            self._news.append(Done(transfer.id, Finish("error")))
        elif isinstance(transfer, Fetch):
            cells = cells_of(requests[self._claims.pop(transfer.id)]) + [JUNK] * size
            for index, page in enumerate(transfer.pages, transfer.first):
                self._kv[page] = cells[index * size : (index + 1) * size]
            self._news.append(Done(transfer.id))


class MovingSimulation(Simulation):
    """`pace` is the chance, in each turn, that a transfer advances."""

    def __init__(self, role="null", host_ratio=0, loss=0.0, pace=0.4, **settings):
        super().__init__(**settings)
        host_pages = 0 if self.config.disable_radix_cache else int(host_ratio * self.capacity.num_pages)
        self.mover, self.pace = FakeMover(self, role, host_pages, settings.get("seed", 0), loss), pace
        self.scheduler.seating.transfers = Transfers(self.scheduler.seating.memory, self.mover)

    def submit(self, *requests):
        if self.mover.role != "null":
            requests = [replace(request, handoff=Handoff(str(request.id), b"")) for request in requests]
        if self.mover.role == "prefill":
            requests = [replace(r, sampling=Sampling(0, seed=r.id), logprobs=None, constraint=None) for r in requests]
        return super().submit(*requests)

    def turn(self, times=1):
        for _ in range(times):
            self.mover.work(self.pace)
            super().turn()
        return self

    def run(self):
        """The loop is left asleep while only the mover has work."""
        self.turn()
        for _ in range(20_000):
            if not (self._busy or self._inbox or self.compiler.jobs or self.mover.copies or self.mover.remote):
                break
            if self.compiler.jobs:
                self.compiler.run_one()
            self.turn()
        return super().run()

    def _check(self, id, expected):
        if id in self.mover.lost and id not in self.aborted | self.stopped:
            assert self.replies[id].finish == Finish("error") and not self.replies[id].tokens
        elif id not in self.mover.lost:
            super()._check(id, expected)
