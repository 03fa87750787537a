"""Windows and recurrent states, in the pool and the radix tree that they share with full attention."""

import random

import pytest

from banyan.cache.audit import AuditError
from banyan.cache.entry_cache import EntryCache
from banyan.protocol.capacity import GroupCapacity
from banyan.protocol.messages import Span
from banyan.scheduler.admissions import Admissions
from banyan.scheduler.groups.state import StateAllocator
from scheduler.simulation import Simulation, request, text
from scheduler.test_simulation import simulate

WINDOW, STATE = (GroupCapacity(64, window=10),), (GroupCapacity(48),)


def with_groups(build=Simulation, **settings):
    """Ceilings and pools, each from the least that a lone request needs up to plenty."""
    rng, size, pages = random.Random(settings["seed"]), settings["page_size"], settings["pages"]
    step = settings["chunked_prefill_size"] if settings["chunked_prefill_size"] > 0 else 2000
    groups, least_pages = [], 0
    for window in rng.choice([[], [], [1], [7], [7], [33], [16, 50]]):
        least, parts = min(pages, (window + step + 3 * settings["drafts"]) // size + 3), rng.choice([1, 1, 3])
        groups.append(GroupCapacity(least + rng.choice([0, 0, 5, 200]), window, parts))
        least_pages += least * parts
    has_full_layers = not groups or rng.random() < 0.8
    if not groups or rng.random() < 0.3:
        groups.append(GroupCapacity(rng.choice([2, 5, 48]), None, rng.choice([1, 2, 5])))
        least_pages += 2 * groups[-1].pages_per_entry
    extra_pages = least_pages + rng.choice([0, 0, 10, 400])
    return build(groups=tuple(groups), extra_pages=extra_pages, has_full_layers=has_full_layers, **settings)


@pytest.mark.parametrize(
    "first_seed", [0, 40, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(80, 800, 40))]
)
def test_every_request_gets_the_reply_it_gets_alone(first_seed):
    runs = [simulate(seed, 0.2 * (seed % 3 == 0), with_groups) for seed in range(first_seed, first_seed + 40)]
    for recurrent in False, True:
        alike = [run for run in runs if recurrent == (run.capacity.groups[-1].window is None)]
        assert any(run.scheduler.totals.retractions for run in alike)
        assert any(run.scheduler.totals.cached_tokens for run in alike)
        assert any(run.scheduler.totals.verified_tokens > run.scheduler.totals.verifications for run in alike)


def test_one_pool_serves_many_short_requests_and_then_one_long():
    """No fixed split of these 100 pages holds both 7 states of 5 pages, and a text of 80."""
    simulation = Simulation(pages=85, extra_pages=15, groups=(GroupCapacity(20, None, 5),), drafts=0)
    simulation.submit(*(request(id, text(id, 2), 3) for id in range(7))).run()
    simulation.submit(request(100, text(100, 300), 20)).run()
    assert max(len(plan.slots) for plan in simulation.runner.plans) == 7
    assert simulation.scheduler.totals.retractions == 0


def test_checkpoints_and_kv_are_evicted_together_oldest_first():
    simulation = Simulation(pages=50, extra_pages=15, groups=(GroupCapacity(20, None, 5),))
    for id, seed in enumerate([0, 1, 2, 0, 3, 4, 0, 1]):  # the pool holds four such conversations, and one that runs
        simulation.submit(request(id, text(seed, 33), 1)).run()
    assert [simulation.cached_tokens[id] for id in (3, 6, 7)] == [32, 32, 0]


def test_windows_that_a_long_prompt_leaves_behind_evict_no_other_conversation():
    simulation = Simulation(pages=100, extra_pages=20, groups=(GroupCapacity(120, 10, 2),), chunked_prefill_size=8)
    for id, prompt in enumerate([text(0, 41), text(1, 200), text(0, 41)]):
        simulation.submit(request(id, prompt, 1)).run()
    assert simulation.cached_tokens[2] == 40


@pytest.mark.parametrize("seed", range(6))
def test_next_turn_resumes_after_an_output_that_was_drafted(seed):
    simulation = Simulation(groups=STATE, drafts=3, seed=seed).submit(request(1, text(0, 30), 41)).run()
    assert simulation.scheduler.totals.verified_tokens > simulation.scheduler.totals.verifications
    simulation.submit(request(2, text(0, 30) + simulation.replies[1].tokens + text(1, 9)))
    assert simulation.run().cached_tokens[2] == 68


def test_a_long_request_holds_only_its_window_and_two_chunks():
    simulation = Simulation(groups=(GroupCapacity(200, 10),), chunked_prefill_size=8).submit(
        request(1, text(0, 300), 300)
    )
    assert simulation.run().runner.groups[0].most_in_a_row <= (10 + 2 * 8) // 4 + 2


def test_long_requests_run_together_in_a_window_pool_smaller_than_any_of_them():
    simulation = Simulation(pages=1024, groups=(GroupCapacity(60, 10),), chunked_prefill_size=16)
    simulation.submit(*(request(id, text(id, 100), 200) for id in range(5))).run()
    assert max(len(plan.slots) for plan in simulation.runner.plans) == 5
    assert simulation.scheduler.totals.retractions == 0


@pytest.mark.parametrize("groups", [WINDOW, STATE, WINDOW + STATE])
def test_next_turn_resumes_after_the_output_and_a_twin_after_the_prompt(groups):
    simulation = Simulation(groups=groups).submit(request(1, text(0, 30), 41)).run()
    simulation.submit(request(2, text(0, 30) + simulation.replies[1].tokens + text(1, 9)), request(3, text(0, 30)))
    assert simulation.run().cached_tokens == {1: 0, 2: 68, 3: 28}


def test_a_state_is_saved_where_texts_have_parted():
    simulation = Simulation(groups=STATE)
    for id in range(3):
        simulation.submit(request(id, text(9, 50) + text(id, 20))).run()
    assert simulation.cached_tokens == {0: 0, 1: 0, 2: 48}


@pytest.mark.parametrize("groups", [WINDOW, STATE])
def test_requests_that_arrive_together_compute_their_prefix_once(groups):
    simulation = Simulation(groups=groups).submit(*(request(id, text(9, 100) + text(id, 20)) for id in range(4)))
    assert simulation.run().cached_tokens == {0: 0, 1: 100, 2: 100, 3: 100}


def test_a_hit_needs_its_window_and_recomputing_restores_it():
    simulation = Simulation(groups=(GroupCapacity(12, 10),), chunked_prefill_size=8)
    for id, seed in enumerate([0, 1, 2, 3, 4, 0, 0]):
        simulation.submit(request(id, text(seed, 41), 1)).run()
    assert (simulation.cached_tokens[5], simulation.cached_tokens[6]) == (0, 40)


@pytest.mark.parametrize("groups", [(GroupCapacity(14, 10),), STATE])
def test_whole_spans_fit_beside_groups(groups):
    simulation, spans = Simulation(groups=groups, chunked_prefill_size=24), (Span(20, 44, b"a", whole=True),)
    simulation.submit(*(request(id, text(0, 50 + id), spans=spans) for id in range(4))).run()
    assert simulation.cached_tokens[3] == 48


@pytest.mark.parametrize("groups", [(GroupCapacity(12, 10),), (GroupCapacity(2),)])
def test_background_request_makes_way_when_only_another_group_is_short(groups):
    simulation = Simulation(groups=groups, chunked_prefill_size=16)
    simulation.submit(request(1, text(1, 30), 100, background=True)).turn(20).submit(request(2, text(2, 30)))
    assert simulation.run().ended == [2, 1]


def test_planted_early_slide_is_caught(monkeypatch):
    first_needed = EntryCache.first_needed
    monkeypatch.setattr(EntryCache, "first_needed", lambda cache, end: first_needed(cache, end + 1) if end else 0)
    with pytest.raises(AssertionError, match="lost its keys"):
        Simulation(groups=WINDOW, depth=0).submit(request(1, text(0, 30), 30)).run()


def test_planted_checkpoint_on_the_wrong_page_is_caught(monkeypatch):
    attach = EntryCache.attach
    monkeypatch.setattr(EntryCache, "attach", lambda cache, tree_page, *rest: attach(cache, tree_page - 1, *rest))
    simulation = Simulation(groups=STATE).submit(request(1, text(0, 30), 1)).run()
    with pytest.raises(AssertionError, match="another state"):
        simulation.submit(request(2, text(0, 30))).run()


def test_planted_leak_of_a_state_is_caught(monkeypatch):
    monkeypatch.setattr(StateAllocator, "release", lambda group, allocation: group._states.pop(allocation))
    with pytest.raises(AuditError, match="holders"):
        Simulation(groups=STATE).submit(request(1, text(0, 30))).run()


def test_planted_state_that_is_committed_twice_is_caught(monkeypatch):
    commit = StateAllocator.commit
    monkeypatch.setattr(StateAllocator, "commit", lambda *given: (commit(*given), commit(*given)))
    with pytest.raises(AuditError, match="holders"):
        Simulation(groups=STATE, drafts=3).submit(request(1, text(0, 30), 30)).run()


def test_planted_forward_pass_that_commits_unverified_drafts_is_caught(monkeypatch):
    describe = StateAllocator._describe_row
    monkeypatch.setattr(StateAllocator, "_describe_row", lambda *given: describe(*given)._replace(deferred=False))
    with pytest.raises(AssertionError, match="takes in drafts"):
        Simulation(groups=STATE, drafts=3).submit(request(1, text(0, 30), 30)).run()


@pytest.mark.parametrize("groups", [WINDOW, STATE])
@pytest.mark.parametrize("audited", [True, False])
def test_planted_page_that_two_groups_own_is_caught(monkeypatch, groups, audited):
    allocate = EntryCache.allocate

    def leave_the_pages_free(cache, count):
        entries = allocate(cache, count)
        for entry in entries[:1]:
            cache.pool.release(entry.pages)
        return entries

    monkeypatch.setattr(EntryCache, "allocate", leave_the_pages_free)
    if not audited:
        monkeypatch.setattr(Admissions, "audit", lambda admissions: None)
    caught = (AuditError, "several owners") if audited else (AssertionError, "lost its keys|another state")
    with pytest.raises(caught[0], match=caught[1]):
        Simulation(groups=groups).submit(request(1, text(0, 30), 30), request(2, text(1, 30), 30)).run()
