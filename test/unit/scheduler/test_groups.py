"""Window pages and recurrent states beside the radix tree."""

import random

import pytest

from banyan.cache.audit import AuditError
from banyan.cache.side_cache import SideCache
from banyan.protocol.capacity import SideGroup
from banyan.protocol.messages import Span
from banyan.scheduler.side_groups import States, Windows
from scheduler.simulation import Simulation, request, text
from scheduler.test_simulation import simulate

WINDOW, STATE = (SideGroup(64, window=10),), (SideGroup(48),)


def with_groups(**settings):
    """Pools from the least that a lone request needs up to plenty."""
    rng, size, pages = random.Random(settings["seed"]), settings["page_size"], settings["pages"]
    step = settings["chunked_prefill_size"] if settings["chunked_prefill_size"] > 0 else 2000
    sides = [
        SideGroup(min(pages, (window + step + 3 * settings["drafts"]) // size + rng.choice([3, 3, 8, 200])), window)
        for window in rng.choice([[], [1], [7], [7], [33], [16, 50]])
    ]
    if not sides or rng.random() < 0.3:
        sides, settings["drafts"] = [*sides, SideGroup(rng.choice([2, 5, 48]))], 0
    return Simulation(sides=tuple(sides), **settings)


@pytest.mark.parametrize("first_seed", [0, 40])
def test_every_request_gets_the_reply_it_gets_alone(first_seed):
    runs = [simulate(seed, 0.2 * (seed % 3 == 0), with_groups) for seed in range(first_seed, first_seed + 40)]
    for recurrent in False, True:
        alike = [run for run in runs if recurrent == (run.capacity.side_groups[-1].window is None)]
        assert any(run.scheduler.totals.retractions for run in alike)
        assert any(run.scheduler.totals.cached_tokens for run in alike)


def test_a_long_request_holds_only_its_window_and_two_chunks():
    simulation = Simulation(sides=(SideGroup(200, 10),), chunked_prefill_size=8).submit(request(1, text(0, 300), 300))
    assert simulation.run().runner.sides[0].most_in_a_row <= (10 + 2 * 8) // 4 + 2


def test_long_requests_run_together_in_a_window_pool_smaller_than_any_of_them():
    simulation = Simulation(pages=1024, sides=(SideGroup(60, 10),), chunked_prefill_size=16)
    simulation.submit(*(request(id, text(id, 100), 200) for id in range(5))).run()
    assert max(len(plan.slots) for plan in simulation.runner.plans) == 5
    assert simulation.scheduler.totals.retractions == 0


@pytest.mark.parametrize("sides", [WINDOW, STATE, WINDOW + STATE])
def test_next_turn_resumes_after_the_output_and_a_twin_after_the_prompt(sides):
    simulation = Simulation(sides=sides).submit(request(1, text(0, 30), 41)).run()
    simulation.submit(request(2, text(0, 30) + simulation.replies[1].tokens + text(1, 9)), request(3, text(0, 30)))
    assert simulation.run().cached_tokens == {1: 0, 2: 68, 3: 28}


def test_a_state_is_saved_where_texts_have_parted():
    simulation = Simulation(sides=STATE)
    for id in range(3):
        simulation.submit(request(id, text(9, 50) + text(id, 20))).run()
    assert simulation.cached_tokens == {0: 0, 1: 0, 2: 48}


@pytest.mark.parametrize("sides", [WINDOW, STATE])
def test_requests_that_arrive_together_compute_their_prefix_once(sides):
    simulation = Simulation(sides=sides).submit(*(request(id, text(9, 100) + text(id, 20)) for id in range(4)))
    assert simulation.run().cached_tokens == {0: 0, 1: 100, 2: 100, 3: 100}


def test_a_hit_needs_its_window_and_recomputing_restores_it():
    simulation = Simulation(sides=(SideGroup(12, 10),), chunked_prefill_size=8)
    for id, prompt in enumerate([text(0, 41), text(1, 200), text(0, 41), text(0, 41)]):
        simulation.submit(request(id, prompt, 1)).run()
    assert simulation.cached_tokens == {0: 0, 1: 0, 2: 0, 3: 40}


@pytest.mark.parametrize("sides", [(SideGroup(14, 10),), STATE])
def test_whole_spans_fit_beside_groups(sides):
    simulation, spans = Simulation(sides=sides, chunked_prefill_size=24), (Span(20, 44, b"a", whole=True),)
    simulation.submit(*(request(id, text(0, 50 + id), spans=spans) for id in range(4))).run()
    assert simulation.cached_tokens[3] == 48


@pytest.mark.parametrize("sides", [(SideGroup(12, 10),), (SideGroup(2),)])
def test_background_request_makes_way_when_only_a_side_group_is_short(sides):
    simulation = Simulation(sides=sides, chunked_prefill_size=16)
    simulation.submit(request(1, text(1, 30), 100, background=True)).turn(20).submit(request(2, text(2, 30)))
    assert simulation.run().ended == [2, 1]


def test_planted_early_slide_is_caught(monkeypatch):
    first = Windows.first
    monkeypatch.setattr(Windows, "first", lambda side, end: first(side, end + 1))
    with pytest.raises(AssertionError, match="lost its keys"):
        Simulation(sides=WINDOW, depth=0).submit(request(1, text(0, 30), 30)).run()


def test_planted_checkpoint_on_the_wrong_page_is_caught(monkeypatch):
    attach = SideCache.attach
    monkeypatch.setattr(SideCache, "attach", lambda cache, tree_page, page: attach(cache, tree_page - 1, page))
    simulation = Simulation(sides=STATE).submit(request(1, text(0, 30), 1)).run()
    with pytest.raises(AssertionError, match="another state"):
        simulation.submit(request(2, text(0, 30))).run()


def test_planted_leak_of_a_state_is_caught(monkeypatch):
    monkeypatch.setattr(States, "release", lambda side, seat: side._seats.pop(seat))
    with pytest.raises(AuditError, match="holders"):
        Simulation(sides=STATE).submit(request(1, text(0, 30))).run()
