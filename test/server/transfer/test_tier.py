"""What the host tier holds, and when it moves it, in the simulation."""

from functools import partial

import pytest
from msgspec.structs import replace

from banyan.protocol.capacity import GroupCapacity
from scheduler.simulation import request, text
from scheduler.test_conversations import GROUPS, Agents, calling
from scheduler.test_groups import with_groups
from scheduler.test_simulation import simulate
from transfer.fake_connector import MovingSimulation
from transfer.test_simulated import loads

PAGE, LENGTH, POOL = 16, 161, 200
KINDS = {  # and the pool's pages that one conversation takes
    "full": ({"pages": POOL}, 10),
    "window": ({"pages": POOL - 8, "groups": (GroupCapacity(POOL, 40),), "extra_pages": 8}, 14),
    "state": ({"pages": POOL - 6, "groups": (GroupCapacity(POOL, None, 2),), "extra_pages": 6}, 12),
    "only windows": ({"pages": 2000, "groups": (GroupCapacity(POOL, 140),), "extra_pages": POOL}, 10),
}


def new_simulation(kind, **settings):
    return MovingSimulation(page_size=PAGE, has_full_layers=kind != "only windows", **KINDS[kind][0], **settings)


def hits_of_a_round(simulation, count, at_once):
    """Sends each conversation's prompt once. Returns how many found all of it."""
    ids = range(len(simulation.requests), len(simulation.requests) + count)
    for first in range(0, count, at_once):
        for number in range(first, min(first + at_once, count)):
            simulation.submit(request(ids[number], text(number, LENGTH), 1))
        simulation.turn()
        while simulation.loop.load.running or simulation.loop.load.waiting:
            simulation.turn()
    return sum(simulation.cached_tokens[id] == LENGTH - 1 for id in ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("host_ratio", "at_once", "pace"),
    [(1, 3, 0.1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0.5, 1, 1), (3, 100, 0.02)])],
)
def test_the_tier_adds_to_the_pool_however_slow_the_bus_is(kind, host_ratio, at_once, pace):
    """A tier that mirrored the pool would hold half of these at a ratio of 1."""
    simulation = new_simulation(kind, host_ratio=host_ratio, pace=pace, slots=3)
    count = int(0.85 * (1 + host_ratio) * POOL / KINDS[kind][1])
    assert [hits_of_a_round(simulation, count, at_once) for _ in range(3)] == [0, count, count]
    assert simulation.run().scheduler.totals.recomputed_tokens == 0


@pytest.mark.parametrize("groups", [(GroupCapacity(12, 40),), (GroupCapacity(4, None, 2),)])
def test_windows_and_states_that_their_ceiling_evicts_go_to_the_tier_without_their_kv(groups):
    simulation = MovingSimulation(host_ratio=1, page_size=PAGE, pages=POOL, groups=groups, chunked_prefill_size=64)
    assert [hits_of_a_round(simulation, 8, at_once=1) for _ in range(2)] == [0, 8]
    assert max(len(copy.pages) for copy in loads(simulation.run())) <= 3


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.slow) for kind in GROUPS])
@pytest.mark.parametrize(("ratio", "least"), [(1.25, 0.6), (2, 0.35)])
def test_past_both_levels_the_hit_rate_still_falls_gradually(kind, ratio, least):
    """Each level is half of the pool that these conversations would have without a tier.

    Each level wastes part of a conversation, so there are enough of them for that to be a small share.
    """
    half = {"ratio": 2 * ratio, "extra_pages": 4 * len(GROUPS[kind]) * 48 // 2}
    agents = Agents(48, at_once=3, groups=GROUPS[kind], build=partial(MovingSimulation, host_ratio=1), **half)
    assert agents.hit_rate >= least


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_copied_until_the_pool_is_nearly_full(kind):
    simulation = new_simulation(kind, host_ratio=2)
    hits_of_a_round(simulation, 8, at_once=2)
    assert simulation.run().connector.started == []


def test_short_requests_are_admitted_into_a_full_pool_without_waiting_for_the_bus():
    simulation = new_simulation("full", host_ratio=2)
    hits_of_a_round(simulation, 25, at_once=1)
    simulation.run().pace = 0
    assert 100 in simulation.submit(request(100, text(100, 60), 20)).turn(25).ended


@pytest.mark.parametrize("kind", KINDS)
def test_no_request_waits_for_the_host_s_memory_to_be_pinned(kind):
    simulation = new_simulation(kind, host_ratio=2, grows=True)
    simulation.connector.is_pinning = False
    simulation.submit(*(request(id, text(id, LENGTH), 1) for id in range(60))).turn(60)
    assert len(simulation.ended) == 60 and simulation.connector.growths
    simulation.connector.is_pinning = True
    simulation.run()


@pytest.mark.parametrize("kind", KINDS)
def test_the_tier_takes_memory_only_as_the_pool_fills_and_soon_enough_to_lose_nothing(kind):
    simulation = new_simulation(kind, host_ratio=4, grows=True, pace=1)
    hits_of_a_round(simulation, 4, at_once=1)
    assert simulation.run().connector.grown_pages == 0
    count = 2 * POOL // KINDS[kind][1]
    hits_of_a_round(simulation, count, at_once=1)
    assert POOL < simulation.connector.grown_pages < 1.5 * POOL
    assert hits_of_a_round(simulation, count, at_once=1) == count


def after_a_batch_job(kind):
    """The pool holds about 200 of its prompts, and has seen 600."""
    settings = KINDS[kind][0] | {"pages": 10 * POOL}
    if kind != "full":
        settings["groups"] = tuple(replace(group, max_entries=10 * POOL) for group in settings["groups"])
    simulation = MovingSimulation(page_size=PAGE, host_ratio=2, grows=True, pace=1, **settings)
    return ask_in_turn(simulation, [text(1000 + number, LENGTH) for number in range(600)])


def ask_in_turn(simulation, prompts):
    for prompt in prompts:
        simulation.submit(request(len(simulation.requests), prompt, 1)).turn(3)
    return simulation.run()


@pytest.mark.parametrize("kind", ["full", "state"])
def test_a_batch_job_pins_nothing_and_the_conversations_after_it_lose_nothing(kind):
    simulation = after_a_batch_job(kind)
    assert simulation.connector.grown_pages == 0
    hits_of_a_round(simulation, 20, at_once=1)
    assert hits_of_a_round(simulation, 20, at_once=1) == 20 and simulation.connector.grown_pages == 0
    hits_of_a_round(simulation, 300, at_once=1)
    assert hits_of_a_round(simulation, 300, at_once=1) == 300


def test_the_tier_grows_once_a_conversation_returns_to_find_its_text_gone():
    simulation = after_a_batch_job("full")
    rounds = [hits_of_a_round(simulation, 300, at_once=1) for _ in range(3)]
    assert rounds[-1] == 300 and simulation.scheduler.totals.recomputed_tokens < 300 * LENGTH


def test_the_tier_grows_for_documents_that_get_several_questions():
    def asked(document, question):
        return text(document, LENGTH) + text(2000 + 2 * document + question, 64)

    simulation = ask_in_turn(after_a_batch_job("full"), [asked(0, 0), asked(0, 1)])
    ask_in_turn(simulation, [asked(document, 0) for document in range(1, 250)])
    ask_in_turn(simulation, [asked(1, 1)])
    assert simulation.cached_tokens[len(simulation.requests) - 1] == LENGTH - 1


def test_what_the_host_still_has_is_evicted_without_a_copy():
    simulation = new_simulation("full", host_ratio=4)
    for _ in range(4):
        hits_of_a_round(simulation, 30, at_once=1)
    copies = simulation.run().connector.started
    assert sum(len(copy.pages) for copy in copies if copy.to_host) <= 30 * 10 < sum(len(c.pages) for c in copies)


@pytest.mark.parametrize("policy", ["fair", "fcfs", "lpm"])
@pytest.mark.parametrize("kind", KINDS)
def test_prefixes_come_back_in_queue_order_while_their_requests_wait_for_a_slot(kind, policy):
    simulation = new_simulation(kind, host_ratio=2, slots=1, schedule_policy=policy, pace=1)
    hits_of_a_round(simulation, 32, at_once=1)
    simulation.run().submit(request(99, text(99, 1), 60)).turn(2)
    waiting = [request(100 + number, text(number, LENGTH), 1) for number in range(12)]
    simulation.submit(*waiting).turn(50)

    is_back = [simulation.scheduler.cached_tokens(each) == LENGTH - 1 for each in waiting]
    assert is_back == sorted(is_back, reverse=True) and 5 <= sum(is_back) <= POOL // 2 // 9
    totals = simulation.run().scheduler.totals
    assert (totals.restored_tokens, totals.resident_tokens, totals.retractions) == (12 * (LENGTH - 1), 0, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("awaited", ["tool call", "waiting request"])
def test_a_full_tier_evicts_an_awaited_prefix_last(kind, awaited):
    simulation = new_simulation(kind, host_ratio=0.5, slots=1, schedule_policy="fcfs")
    simulation.submit(calling(0, text(0, LENGTH), is_call=awaited == "tool call"), request(1, text(1, LENGTH))).run()
    simulation.submit(*(request(id, text(id, LENGTH), 1) for id in range(2, 40)), request(40, text(40, 900), 1))
    if awaited == "tool call":
        simulation.run()
    simulation.submit(request(100, text(0, LENGTH))).run().submit(request(101, text(1, LENGTH))).run()
    assert (simulation.cached_tokens[100], simulation.cached_tokens[101]) == (LENGTH - 1, 0)


def short_of_memory(**settings):
    simulation = MovingSimulation(host_ratio=4, grows=True, **settings)
    simulation.connector.host_limit = settings["seed"] % 4 * simulation.capacity.pool_pages // 3
    return simulation


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (12, 24, 36))])
def test_a_host_that_runs_out_of_memory_ends_the_tier_s_growth_and_changes_no_reply(first_seed):
    builds = short_of_memory, partial(with_groups, short_of_memory)
    runs = [simulate(seed, build=builds[seed % 3 == 0]) for seed in range(first_seed, first_seed + 12)]
    tiers = [(run.scheduler.admissions.transfers.tier, run) for run in runs if run.capacity.host_pages]
    shrunk = [(tier, run) for tier, run in tiers if tier.cache.pool.num_pages < run.capacity.host_pages]
    assert all(tier.cache.pool.num_pages <= run.connector.host_limit for tier, run in shrunk)
    assert any(not tier.cache.is_empty for tier, _ in shrunk)
