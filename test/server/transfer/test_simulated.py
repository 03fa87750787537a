"""The scheduler's side of transfers, in the simulation's seeded mixes and in single cases."""

from functools import partial

import pytest

from banyan.cache.page_pool import PagePool
from banyan.protocol.control import Flush, Pause, Resume
from banyan.protocol.messages import Span
from banyan.protocol.transfer import Fetch, HostCopy
from scheduler.simulation import request, text
from scheduler.test_groups import STATE, WINDOW, with_groups
from scheduler.test_simulation import simulate
from transfer.fake_connector import MovingSimulation


def mixes(seeds, **settings):
    return [simulate(seed, 0.2 * (seed % 3 == 0), partial(MovingSimulation, **settings)) for seed in seeds]


def loads(run):
    return [copy for copy in run.connector.started if isinstance(copy, HostCopy) and not copy.to_host]


def fetched(run):
    return [part for fetch in run.connector.started if isinstance(fetch, Fetch) for part in fetch.runs]


def mixes_with_groups(seeds, **settings):
    build = partial(with_groups, partial(MovingSimulation, **settings))
    return [simulate(seed, 0.2 * (seed % 3 == 0), build) for seed in seeds]


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(90, 900, 90))]
)
def test_windows_and_states_move_as_full_attention_does(first_seed):
    on_host = mixes_with_groups(range(first_seed, first_seed + 30), host_ratio=3)
    decoding = mixes_with_groups(range(first_seed + 30, first_seed + 60), role="decode", host_ratio=2, loss=0.05)
    prefilling = mixes_with_groups(range(first_seed + 60, first_seed + 80), role="prefill", host_ratio=2, pace=0.2)
    for recurrent in False, True:
        assert any(loads(run) for run in on_host if recurrent == (run.capacity.groups[-1].window is None))
    kinds = {
        run.capacity.groups[part.group - 1].window is None for run in decoding for part in fetched(run) if part.group
    }
    assert kinds == {False, True}
    assert all(run.connector.offered.keys() == run.requests.keys() for run in prefilling)


@pytest.mark.parametrize("groups", [WINDOW, STATE, WINDOW + STATE])
def test_evicted_conversation_comes_back_with_its_window_and_its_state(groups):
    simulation = MovingSimulation(host_ratio=4, pages=40, groups=groups).submit(request(1, text(1, 101))).run()
    simulation.submit(request(2, text(2, 150))).run()
    simulation.submit(request(3, text(1, 101) + simulation.replies[1].tokens + [1]), request(4, text(1, 101))).run()
    assert (simulation.cached_tokens[3], simulation.cached_tokens[4]) == (108, 100)


@pytest.mark.parametrize("groups", [WINDOW, STATE])
@pytest.mark.parametrize("cached", [True, False])
def test_windows_and_states_are_handed_over_at_the_last_full_page(groups, cached):
    prompt, settings = request(1, text(1, 103), max_tokens=5), {"groups": groups, "disable_radix_cache": not cached}
    prefill = MovingSimulation(role="prefill", chunked_prefill_size=16, **settings).submit(prompt).run()
    assert prefill.connector.offered == {1: 100}
    assert MovingSimulation(role="decode", **settings).submit(prompt).run().computed_tokens == 3 + 4


@pytest.mark.parametrize("role", ["null", "prefill", "decode"])
def test_a_request_whose_pages_move_still_holds_only_its_window(role):
    simulation = MovingSimulation(role, host_ratio=2, groups=WINDOW, chunked_prefill_size=8)
    assert (
        simulation.submit(request(1, text(0, 300), 300)).run().runner.groups[0].most_in_a_row <= (10 + 2 * 8) // 4 + 2
    )


@pytest.mark.parametrize("host_ratio", [1.5, 4])
def test_host_tier_changes_no_reply(host_ratio):
    runs = mixes(range(30), host_ratio=host_ratio)
    assert sum(len(loads(run)) for run in runs) > 10 and any(run.scheduler.totals.retractions for run in runs)


def test_decode_server_gives_the_same_replies_and_a_lost_transfer_fails_alone():
    runs = mixes(range(30, 60), role="decode", host_ratio=2, loss=0.1)
    assert any(run.connector.lost - run.aborted - run.stopped for run in runs)
    assert any(part.first for run in runs for part in fetched(run))


def test_prefill_server_keeps_each_prompt_intact_until_it_is_taken():
    for run in mixes(range(60, 80), role="prefill", host_ratio=2, pace=0.1):
        assert run.connector.offered.keys() == run.requests.keys()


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
    simulation = MovingSimulation(host_ratio=2, pages=720, context=2048).submit(request(1, text(1, 101))).run()
    simulation.submit(request(2, text(2, 1500))).run().submit(request(3, text(3, 1500))).run()
    simulation.pace = 0
    simulation.submit(request(4, text(1, 101)), request(5, text(1, 101)), request(6, text(6, 4))).turn(20)
    assert simulation.ended == [1, 2, 3, 6]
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
    monkeypatch.setattr(PagePool, "begin_copy", lambda pool, pages: None)
    monkeypatch.setattr(PagePool, "end_copy", lambda pool, pages: None)
    with pytest.raises(AssertionError, match="differs from its run alone"):
        mixes(range(30), host_ratio=4)
