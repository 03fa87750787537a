"""New weights on the simulated device, among priorities, retraction and too few places for adapters."""

import random

import pytest

from banyan.protocol.control import FromDisk
from lora.test_places import NAMES, simulation_with
from scheduler.simulation import request, text


@pytest.mark.parametrize("seed", range(40))
def test_no_reply_is_begun_on_old_weights_and_ended_on_new(seed):
    rng, midway = random.Random(seed), []
    policy = rng.choice(["fcfs", "lpm"])
    run = simulation_with(rng.randint(1, 2), pages=20, enable_priority_scheduling=True, schedule_policy=policy)
    run.runner.perform = lambda _: midway.append(set(run.opened) - set(run.ended))
    for id in range(12):
        if id == 7:
            run.command(FromDisk("new"))
        fields = {"priority": rng.randrange(3), "adapter": rng.choice(["", *NAMES])}
        run.submit(request(id, text(id, 12), max_tokens=20, **fields)).turn(rng.randrange(4))
    run.run()
    assert midway == [set()]
