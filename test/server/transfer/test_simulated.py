"""The scheduler's side of transfers, in the simulation's seeded mixes and in single cases."""

from functools import partial

import pytest

from banyan.protocol.control import Flush, Pause, Resume
from banyan.protocol.messages import Span
from banyan.protocol.transfer import Copy, Fetch
from banyan.scheduler.transfers import Transfers
from scheduler.simulation import request, text
from scheduler.test_simulation import simulate
from transfer.fake_mover import MovingSimulation


def mixes(seeds, **settings):
    return [simulate(seed, 0.2 * (seed % 3 == 0), partial(MovingSimulation, **settings)) for seed in seeds]


def loads(run):
    return [copy for copy in run.mover.started if isinstance(copy, Copy) and not copy.to_host]


@pytest.mark.parametrize("host_ratio", [1.5, 4])
def test_host_tier_changes_no_reply(host_ratio):
    runs = mixes(range(30), host_ratio=host_ratio)
    assert sum(len(loads(run)) for run in runs) > 10 and any(run.scheduler.totals.retractions for run in runs)


def test_decode_server_gives_the_same_replies_and_a_lost_transfer_fails_alone():
    runs = mixes(range(30, 60), role="decode", host_ratio=2, loss=0.1)
    assert any(run.mover.lost - run.aborted - run.stopped for run in runs)
    assert any(isinstance(order, Fetch) and order.first and order.pages for run in runs for order in run.mover.started)


def test_prefill_server_keeps_each_prompt_intact_until_it_is_taken():
    for run in mixes(range(60, 80), role="prefill", host_ratio=2, pace=0.1):
        assert run.mover.offered == set(run.requests)


def test_decode_server_computes_the_last_token_of_a_prompt_and_no_other():
    simulation = MovingSimulation(role="decode").submit(request(1, text(1, 103), max_tokens=5)).run()
    assert simulation.computed_tokens == 5


@pytest.mark.parametrize(("role", "first"), [("null", 8), ("decode", 9)])
def test_kv_that_arrives_never_ends_inside_a_whole_span(role, first):
    prompt, spans = text(1, 30), (Span(9, 30, b"picture", whole=True),)
    simulation = MovingSimulation(role, host_ratio=4, pages=16).submit(request(1, prompt, spans=spans)).run()
    simulation.submit(request(2, text(2, 63), max_tokens=1)).run().submit(request(3, prompt, spans=spans)).run()
    assert [a.num_cached for plan in simulation.runner.plans for a in plan.admitted][-1] == first


def evicted():
    """Request 1's prompt is on the host alone."""
    simulation = MovingSimulation(host_ratio=4, pages=40).submit(request(1, text(1, 101))).run()
    return simulation.submit(request(2, text(2, 150))).run()


def test_evicted_prefix_comes_back_once_for_all_who_want_it_while_others_run():
    simulation = evicted().submit(request(3, text(3, 4), max_tokens=12))
    simulation.pace = 0
    simulation.submit(request(4, text(1, 101)), request(5, text(1, 101))).turn(20)
    assert simulation.ended == [1, 2, 3]
    simulation.pace = 1
    simulation.run()
    assert simulation.cached_tokens[4] == simulation.cached_tokens[5] == 100
    assert [len(copy.pages) for copy in loads(simulation)] == [25]


def test_flush_empties_the_tier_of_what_a_pause_has_just_sent_there():
    simulation = evicted().submit(request(3, text(3, 60), max_tokens=40)).turn(5)
    for order in Pause(retract=True), Flush(), Resume():
        simulation.command(order)
    simulation.submit(request(4, text(1, 101))).run()
    assert simulation.cached_tokens[4] == 0 and not loads(simulation)


def test_planted_release_under_a_copy_is_caught(monkeypatch):
    def keep_nothing(transfers, seat):
        transfers._memory.free(transfers._memory.publish(seat))
        if (missing := transfers._tier.add(seat))[0]:
            transfers._mover.start(Copy(-1, *missing, to_host=True))
        return False

    monkeypatch.setattr(Transfers, "keep", keep_nothing)
    with pytest.raises(AssertionError, match="differs from its run alone"):
        mixes(range(30), host_ratio=4)
