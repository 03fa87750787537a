"""More adapters than places, on the simulated device."""

import random

import pytest

from banyan.protocol.control import ForgetAdapter, LoadAdapter, Pause, Resume, UnloadAdapter
from scheduler.simulation import Simulation, request, text

NAMES = "a", "ab", "abc", "abcd"  # the fake model tells adapters apart by their lengths


def simulation_with(places, **settings):
    class Placed(Simulation):
        adapters = {"adapters": NAMES, "lora_slots": places}

    simulation = Placed(**settings)
    simulation.performed = []
    runner = simulation.runner
    runner.prepare = runner.check = lambda order: None
    runner.is_prepared, runner.perform = lambda: True, simulation.performed.append
    return simulation


def page_ins(simulation):
    """The adapters that were copied to the device, in order. Every row must find its own in its place."""
    resident, seated, copied = {}, {}, []
    for plan in simulation.runner.plans:
        for admission in plan.admitted:
            seated[admission.slot] = admission
            if admission.adapter and resident.get(admission.lora_slot) != admission.adapter:
                resident[admission.lora_slot] = admission.adapter
                copied.append(admission.adapter)
        rows = [seated[slot] for slot in plan.slots]
        assert all(resident[row.lora_slot] == row.adapter for row in rows if row.adapter)
    assert len(resident) <= simulation.capacity.lora_slots
    return copied


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_gets_its_own_adapters_and_ends(seed):
    rng = random.Random(seed)
    simulation = simulation_with(
        rng.choice([1, 2, 3]),
        pages=rng.choice([40, 256]),
        slots=rng.choice([2, 16]),
        depth=rng.choice([0, 1, 1]),
        drafts=rng.choice([0, 3]),
        chunked_prefill_size=rng.choice([-1, 16, 50]),
        schedule_policy=rng.choice(["fcfs", "lpm"]),
        enable_priority_scheduling=rng.random() < 0.5,
    )
    for id in range(24):
        fields = {"adapter": rng.choice(["", *NAMES]), "priority": rng.randrange(3), "background": rng.random() < 0.2}
        simulation.submit(request(id, text(0, rng.choice([1, 80])) + text(id, 5), rng.choice([1, 5, 30]), **fields))
        simulation.turn(rng.choice([0, 0, 1, 8]))
        if rng.random() < 0.15:
            simulation.abort(rng.randint(0, id))
        if rng.random() < 0.05:
            simulation.command(Pause(retract=True))
            simulation.command(Resume())
    assert page_ins(simulation.run())


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
def test_steady_traffic_does_not_starve_an_adapter_without_a_place(policy):
    simulation = simulation_with(2, schedule_policy=policy)
    for id in range(40):
        simulation.submit(request(id, text(id, 6), 10, adapter="abc" if id == 5 else NAMES[id % 2])).turn(2)
    assert simulation.run().ended.index(5) < 12


def test_others_pass_a_request_that_waits_for_a_place():
    simulation = simulation_with(2)
    names = "a", "ab", "abc", "", "ab", "a"  # the last is for the place that has been closed
    simulation.submit(*(request(id, text(id, 6), 50, adapter=name) for id, name in enumerate(names[:3]))).turn(3)
    simulation.submit(*(request(id, text(id, 6), 5, adapter=name) for id, name in enumerate(names) if id > 2))
    assert simulation.run().opened[:4] == [0, 1, 3, 4]


def test_background_request_gives_up_its_place():
    simulation = simulation_with(1).submit(request(0, text(0, 6), 200, adapter="a", background=True)).turn(5)
    assert simulation.submit(request(1, text(1, 6), 5, adapter="ab")).run().ended == [1, 0]


def test_least_recently_used_adapter_is_paged_out():
    simulation = simulation_with(2)
    for id, name in enumerate(["a", "ab", "a", "abc", "a", "ab"]):
        simulation.submit(request(id, text(id, 6), adapter=name)).run()
    assert page_ins(simulation) == ["a", "ab", "abc", "ab"]


def test_pinned_adapter_is_never_paged_out():
    simulation = simulation_with(2)
    simulation.command(LoadAdapter("pinned", "folder", pinned=True))
    for id, name in enumerate(["pinned", "a", "ab", "a", "pinned"]):
        simulation.turn(3).submit(request(id, text(id, 6), adapter=name)).run()
    assert page_ins(simulation)[1:] == ["a", "ab", "a"]


def test_unloaded_adapter_is_forgotten_only_after_its_last_request():
    simulation = simulation_with(1)
    simulation.submit(request(0, text(0, 6), 20, adapter="a"), request(1, text(1, 6), 20, adapter="ab")).turn(3)
    simulation.command(UnloadAdapter("ab"))
    assert simulation.turn(25).performed == [] and simulation.ended == [0]
    assert simulation.run().performed == [ForgetAdapter("ab")]
    finish = simulation.submit(request(2, [1], adapter="ab")).turn().replies[2].finish
    assert finish.reason == "error"
