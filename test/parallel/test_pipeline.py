"""The scheduler under a pipeline, in the simulator."""

from functools import partial

import pytest

from banyan.distributed.broadcast import Broadcast
from banyan.workers.loop import Loop
from scheduler import simulation, test_simulation
from scheduler.simulation import request, text


class Pipeline(simulation.Simulation):
    """Notes how many steps are in flight, and that none needs a token that the host has not seen."""

    def __init__(self, **settings):
        super().__init__(**settings | {"drafts": 0})
        runner = Broadcast(self.capacity, self.runner, [], [], defers_steps=True)
        self.loop = Loop(self.scheduler, runner, self.capacity.stages, self._receive)
        self.depths, plans, forward = [], [], runner.forward

        def watched(plan):
            before = plans[len(plans) + 1 - self.scheduler.steps_in_flight :]
            drawing = {slot for step in before for slot, samples in zip(step.slots, step.samples) if samples}
            assert not drawing & set(plan.slots)
            self.depths.append(self.scheduler.steps_in_flight)
            plans.append(plan)
            forward(plan)

        runner.forward = watched


@pytest.fixture(params=[2, 4])
def stages(request, monkeypatch):
    monkeypatch.setattr(simulation, "Capacity", partial(simulation.Capacity, stages=request.param))
    monkeypatch.setattr(test_simulation, "Simulation", Pipeline)
    return request.param


def test_every_request_gets_the_reply_it_gets_alone(stages):
    runs = [test_simulation.simulate(seed, orders=seed % 2 / 5) for seed in range(20 * stages, 20 * stages + 20)]
    assert any(run.scheduler.totals.retractions for run in runs)
    assert any(plan.forced for run in runs for plan in run.runner.plans)


def test_decodes_are_dealt_evenly_and_keep_every_stage_busy(stages):
    run = Pipeline().submit(*(request(i, text(i, 5), max_tokens=20) for i in range(8))).run()
    assert {len(plan.slots) for plan in run.runner.plans[1:-stages]} == {8 // stages}
    assert set(run.depths[stages:]) == {stages}


def test_chunks_of_one_prompt_are_in_flight_together(stages):
    assert max(Pipeline(chunked_prefill_size=16).submit(request(0, text(0, 200))).run().depths) > stages - 1
