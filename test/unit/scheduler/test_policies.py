"""What is computed, when and for whom. `Simulation.run` also checks every reply against its run alone."""

from dataclasses import replace

import pytest

from banyan.protocol.messages import Finish, Logprobs
from banyan.protocol.plan import TIMED_TOKENS
from banyan.scheduler.memory import Memory
from scheduler.fake_model import run_alone
from scheduler.simulation import Simulation, request, text

overlap = pytest.mark.parametrize("depth", [0, 1])


@overlap
@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize("chunk", [-1, 48, 4096])
def test_requests_that_arrive_together_compute_their_prefix_once(depth, page_size, chunk):
    simulation = Simulation(page_size, pages=1024 // page_size, depth=depth, chunked_prefill_size=chunk)
    simulation.submit(*(request(id, text(0, 160) + [id] * 10, max_tokens=5) for id in range(8))).run()
    assert simulation.computed_tokens == 160 + 8 * (10 + 4)
    assert sorted(simulation.cached_tokens.values()) == [0] + [160] * 7


def test_nested_prefixes_are_each_computed_once_and_shared_exactly():
    prompts = [text(0, 128) + text(1 + id % 2, 64) + [id] * 4 for id in range(6)]
    simulation = Simulation().submit(*(request(id, prompt, 20) for id, prompt in enumerate(prompts))).run()
    assert simulation.computed_tokens == 128 + 2 * 64 + 6 * (4 + 19)
    assert [0, 192, 192, 128, 192, 192] in [plan.shared for plan in simulation.runner.plans]


def test_followers_go_on_when_their_leader_is_aborted():
    simulation = Simulation(chunked_prefill_size=32)
    simulation.submit(*(request(id, text(0, 200) + [id]) for id in range(4))).turn(2).abort(0)
    simulation.run()
    assert simulation.computed_tokens == 200 + 3 * 8  # the two chunks that it finished are kept


@overlap
def test_short_prefix_computed_twice_is_stored_once(depth):
    simulation = Simulation(depth=depth).submit(*(request(id, text(0, 32) + [id], 3) for id in range(4))).run()
    plans = simulation.runner.plans
    assert plans[0].counts == [33] * 4
    assert plans[-1].shared == [0, 32, 32, 32]


def test_crowd_repeats_a_short_prefix_only_so_often():
    simulation = Simulation(pages=1024, slots=64).submit(*(request(id, text(0, 32) + [id], 1) for id in range(64)))
    assert simulation.run().computed_tokens == 32 + 512 + 64


def test_next_turn_reuses_the_answer():
    first = request(1, text(0, 20), max_tokens=21)
    simulation = Simulation().submit(first).run()
    simulation.submit(request(2, first.token_ids + run_alone(first, 1024).tokens + [1, 2, 3])).run()
    assert simulation.cached_tokens[2] == 40  # the last token sampled has no KV


def test_salts_keep_prefixes_apart():
    simulation = Simulation()
    for id, salt in enumerate("aba"):
        simulation.submit(request(id, text(0, 21), cache_salt=salt)).run()
    assert simulation.cached_tokens == {0: 0, 1: 0, 2: 20}


def test_disabled_cache_shares_nothing():
    simulation = Simulation(disable_radix_cache=True).submit(request(1, text(0, 99)), request(2, text(0, 99))).run()
    simulation.submit(request(3, text(0, 99))).run()
    assert simulation.computed_tokens == 3 * (99 + 7)


def test_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(pages=24)
    for id, seed in enumerate([0, 1, 0, 2, 0, 1]):
        simulation.submit(request(id, text(seed, 41), max_tokens=1)).run()
    # Two prompts leave 10 pages each and 4 free. The third needs 11, and takes 7 from the older.
    assert list(simulation.cached_tokens.values()) == [0, 0, 40, 0, 40, 12]


def test_prompt_logprobs_limit_the_cache_hit():
    simulation = Simulation().submit(request(1, text(0, 40))).run()
    simulation.submit(request(2, text(0, 40), logprobs=Logprobs(prompt_start=17))).run()
    assert simulation.cached_tokens[2] == 16


def test_decoding_goes_on_beside_a_chunked_prompt():
    simulation = Simulation(chunked_prefill_size=32).submit(request(1, text(1, 5), 20)).turn(2)
    simulation.submit(request(2, text(2, 70), 1)).run()
    assert [sorted(plan.counts) for plan in simulation.runner.plans[2:6]] == [[1, 31], [1, 31], [1, 8], [1]]


@overlap
@pytest.mark.parametrize("drafts", [0, 3])
def test_requests_that_outgrow_the_pool_are_retracted_and_finish(depth, drafts):
    simulation = Simulation(page_size=16, pages=16, depth=depth, drafts=drafts)
    simulation.submit(*(request(id, text(id, 20), 150) for id in range(8))).run()
    assert simulation.scheduler.totals.retractions
    assert simulation.ended[0] == 0


def test_request_may_fill_the_pool_and_one_that_cannot_fit_fails_alone():
    simulation = Simulation(pages=16).submit(request(1, text(1, 64)), request(2, text(2, 30), 34)).run()
    assert simulation.replies[1].finish == Finish("error")
    assert len(simulation.replies[2].tokens) == 34


@pytest.mark.parametrize("chunked_neighbour", [False, True])
@pytest.mark.parametrize("way", ["max_tokens", "stop", "abort"])
def test_request_that_ends_at_prefill_leaves_its_neighbours_unchanged(way, chunked_neighbour):
    requests = [request(id, text(id, 9), 20) for id in range(7)]
    first_token = run_alone(requests[3], 1024).tokens[0]
    requests[3] = request(3, text(3, 9), 1 if way == "max_tokens" else 20, [first_token] * (way == "stop"))
    requests += [request(7, text(7, 300))] * chunked_neighbour
    simulation = Simulation(drafts=3, chunked_prefill_size=80).submit(*requests).turn()
    if way == "abort":
        simulation.abort(3)
    simulation.run()
    assert simulation.runner.plans[0].counts[:7] == [9] * 7
    assert simulation.ended[0] == 3 and len(simulation.replies[3].tokens) == (way != "abort")


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("lpm", [0, 3, 2, 1])])
def test_policy_orders_admission(policy, order):
    simulation = Simulation(slots=1, schedule_policy=policy).submit(request(0, text(0, 40))).run()
    simulation.submit(*(request(id, text(0, 40)[: id * 10] + [id]) for id in (1, 2, 3))).run()
    assert simulation.opened == order


def test_lpm_matches_each_request_a_bounded_number_of_times(monkeypatch):
    matched, cached_tokens = [], Memory.cached_tokens
    monkeypatch.setattr(Memory, "cached_tokens", lambda *arguments: matched.append(1) or cached_tokens(*arguments))
    simulation = Simulation(slots=1, pages=16, schedule_policy="lpm")
    simulation.submit(*(request(id, text(id, 9), 1) for id in range(500))).run()
    assert 500 <= len(matched) <= 12 * 500


@pytest.mark.parametrize(
    ("settings", "order"),
    [
        ({}, [0, 1, 2]),
        ({"enable_priority_scheduling": True}, [1, 0, 2]),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [2, 0, 1]),
    ],
)
def test_priority_orders_admission(settings, order):
    requests = [request(id, text(id, 9), priority=priority) for id, priority in enumerate([0, 5, -5])]
    assert Simulation(slots=1, **settings).submit(*requests).run().opened == order


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
@pytest.mark.parametrize(("slots", "pages"), [(16, 2048), (64, 560)], ids=["slots", "pages"])
def test_live_requests_displace_background_ones_at_once(policy, slots, pages):
    simulation = Simulation(slots=slots, pages=pages, schedule_policy=policy)
    simulation.submit(*(request(id, text(id, 100), 20, background=True) for id in range(16))).turn(3)
    assert simulation.loop.load.running == 16
    simulation.submit(*(request(id, text(id, 60), 2) for id in range(100, 108))).turn(3)
    assert simulation.opened[16:] == list(range(100, 108))
    assert 0 < simulation.scheduler.totals.retractions <= 8
    simulation.run()


def test_background_prompts_take_small_chunks_only_beside_live_requests():
    simulation = Simulation(pages=512).submit(request(1, text(1, 5), 3), request(2, text(2, 1000), 1, background=True))
    assert [sum(plan.counts) for plan in simulation.turn(2).runner.plans] == [5 + 256, 1 + 256]
    simulation.run().submit(request(3, text(3, 1000), 1, background=True)).run()
    assert simulation.runner.plans[-1].counts == [1000]


@pytest.mark.parametrize(
    ("decodes", "prompt", "chunks"),
    [(20, 600, [236, 236, 128]), (20, 1200, [300, 236, 236, 236, 192]), (20, 2100, [2100]), (3, 600, [600])],
)
def test_a_few_prompts_are_spread_over_the_steps_of_many_decodes(decodes, prompt, chunks):
    simulation = Simulation(page_size=16, slots=32, context=4096)
    simulation.submit(*(request(id, [id], 12) for id in range(decodes))).turn(2)
    simulation.submit(request(99, text(0, prompt), 1)).run()
    assert [max(plan.counts) for plan in simulation.runner.plans if max(plan.counts) > 1] == chunks


def test_a_prompt_is_spread_by_what_it_has_to_compute():
    simulation = Simulation(16, pages=512, slots=32, context=4096).submit(request(98, text(0, 3201), 1)).run()
    simulation.submit(*(request(id, [id], 12) for id in range(20))).turn(2)
    simulation.submit(request(99, text(0, 3200) + text(1, 300), 1)).run()
    assert [max(plan.counts) for plan in simulation.runner.plans if max(plan.counts) > 1] == [3201, 236, 64]


def timed(simulation, token_seconds, key_seconds):
    """Gives the fake device a clock. Returns the seconds of each step that has a decode in it."""
    collect, plans, stalls = simulation.runner.collect, simulation.runner.plans, []

    def collect_timed():
        result = collect()
        plan = plans[result.step - 1]
        keys = sum(count * (start + count / 2) for start, count in zip(plan.starts, plan.counts))
        seconds = 0.01 + sum(plan.counts) * token_seconds + keys * key_seconds
        stalls.extend([seconds] * (1 in plan.counts))
        return replace(result, seconds=seconds if sum(plan.counts) >= TIMED_TOKENS else None)

    simulation.runner.collect = collect_timed
    return stalls


@pytest.mark.parametrize(("token_seconds", "key_seconds"), [(1e-4, 1e-9), (3e-5, 2e-8), (1e-4, 1e-8)])
def test_prompts_stall_a_stream_for_a_time_and_not_for_a_count_of_tokens(token_seconds, key_seconds):
    simulation = Simulation(page_size=64, pages=600, context=16384, chunked_prefill_size=4096, prefill_stall_ms=100)
    stalls = timed(simulation, token_seconds, key_seconds)
    simulation.submit(request(0, text(0, 12000), 1)).run()
    assert simulation.runner.plans[0].counts == [4096], "with nobody to stall, steps are as large as they may be"
    simulation.submit(request(1, text(1, 8), 30)).turn(3).submit(request(2, text(2, 12000), 1)).run()
    longest = sorted(stalls)[-5:]
    assert longest[0] > 0.07 and longest[-1] < 0.14
