"""Seeded mixes of every feature, and proof that the simulation notices planted faults."""

import random

import pytest

from banyan.cache.audit import AuditError
from banyan.cache.radix_cache import RadixCache
from banyan.protocol.control import Flush, Pause, Resume, Tune
from banyan.protocol.messages import Constraint, Logprobs
from banyan.scheduler.admissions import Admissions
from banyan.scheduler.memory import Memory
from scheduler.fake_model import EOS, run_alone
from scheduler.simulation import Simulation, request, text

GRAMMARS = [
    'start: "abcabc" /[a-d]{1,5}/ "hhgghhgghhgghhgg" /[ef]/ "ab"',
    'start: (/[ab]/ "cdefg")+',
    "start: /[a-h]{3,20}/",
    'start: "a"',
    "start: /(ab/",
    None,
]


def random_request(rng, id, earlier, limit):
    """Prompts share nested prefixes, repeat, or continue an earlier conversation."""
    prompt = text(rng.randrange(3), rng.choice([0, 3, 16, 70, 140])) + text(rng.randrange(4), rng.choice([0, 8, 70]))
    if earlier and rng.random() < 0.3:
        previous = rng.choice(earlier)
        prompt = previous.token_ids + run_alone(previous, limit).tokens * rng.randrange(2)
    prompt = (prompt + text(100 + id, rng.choice([0, 1, 5, 20])))[: limit - rng.choice([1, 2, 30])] or [1]
    stop, constraint, logprobs = rng.choice([[], [], [EOS], [EOS, ord("a")]]), None, None
    if rng.random() < 0.3:
        closer = rng.choice([b"", b"", b">", b"<a>", b"<<>"])
        constraint = Constraint(rng.choice(GRAMMARS), tuple(closer), rng.choice([None, 0, 3, 9]))
        stop = stop[:1]
    if rng.random() < 0.25:
        logprobs = Logprobs(prompt_start=rng.choice([None, 1, rng.randint(1, len(prompt))]))
    return request(
        id,
        prompt,
        max_tokens=rng.choice([0, 1, 2, 7, 30, 60]),
        stop=stop,
        min_tokens=rng.choice([0, 0, 5]),
        logprobs=logprobs,
        constraint=constraint,
        priority=rng.randrange(3),
        background=rng.random() < 0.15,
        cache_salt=rng.choice(["", "", "", "other"]),
        call_token_ids=tuple(b"ab"[: id % 3]),
    )


def random_order(rng):
    nodes, budget = rng.choice([None, None, 1, 2]), rng.choice([None, 16, 30])
    tune = Tune(budget, rng.choice(["fair", "fcfs", "lpm"]), nodes, rng.choice([True, False]))
    return rng.choice([Pause(retract=True), Pause(retract=False), Resume(), Resume(), Resume(), Flush(), tune])


def simulate(seed, orders=0.0, build=Simulation):
    rng = random.Random(seed)
    page_size = rng.choice([1, 4, 4, 16, 16])
    simulation = build(
        page_size=page_size,
        pages=rng.choice([64, 160, 256, 256, 640]) // page_size,
        slots=rng.choice([1, 4, 16, 16]),
        context=rng.choice([200, 1024]),
        depth=rng.choice([0, 1, 1, 1]),
        drafts=rng.choice([0, 0, 1, 4, 12]),
        seed=seed,
        chunked_prefill_size=rng.choice([-1, 3, 16, 50, 512]),
        schedule_policy=rng.choice(["fair", "fcfs", "lpm"]),
        enable_priority_scheduling=rng.random() < 0.3,
        disable_radix_cache=rng.random() < 0.1,
    )
    requests = []
    while len(requests) < 20:
        for _ in range(rng.choice([1, 1, 2, 6])):
            requests.append(random_request(rng, len(requests), requests, simulation.capacity.max_request_tokens))
            simulation.submit(requests[-1])
        for _ in range(rng.choice([0, 1, 2, 10, 30])):
            simulation.turn()
            if simulation.compiler.jobs and rng.random() < 0.5:
                simulation.compiler.run_one()
            if rng.random() < 0.06:
                rng.choice([simulation.abort, simulation.stop])(rng.choice(requests).id)
            if orders and rng.random() < orders:
                simulation.command(random_order(rng))
    simulation.command(Resume())
    return simulation.run()


@pytest.mark.parametrize("first_seed", range(0, 160, 20))
def test_every_request_gets_the_reply_it_gets_alone(first_seed):
    runs = [simulate(seed) for seed in range(first_seed, first_seed + 20)]
    plans = [plan for run in runs for plan in run.runner.plans]
    # The mix must reach the hard paths, or it proves little.
    assert any(run.scheduler.totals.retractions for run in runs)
    assert any(plan.forced for plan in plans) and any(plan.scorings for plan in plans)
    assert any(max(plan.shared) for plan in plans)


def test_pausing_flushing_and_tuning_change_no_reply():
    runs = [simulate(seed, orders=0.3) for seed in range(200, 230)]
    admissions = [admission for run in runs for plan in run.runner.plans for admission in plan.admitted]
    resumed = sum(len(admission.token_ids) > admission.num_prompt for admission in admissions)
    assert resumed > sum(run.scheduler.totals.retractions for run in runs), "no pause retracted anything"


def simulate_until_failure():
    for seed in range(20):
        simulate(seed)


def test_planted_double_free_is_caught(monkeypatch):
    release = Memory.release

    def release_twice(memory, allocation):
        release(memory, allocation)
        memory.free(allocation.pages[allocation.tree_pages :])

    monkeypatch.setattr(Memory, "release", release_twice)
    with pytest.raises(AuditError, match=r"several owners: \[\d"):
        simulate_until_failure()


def test_planted_leak_is_caught(monkeypatch):
    monkeypatch.setattr(RadixCache, "free", lambda tree, pages: None)
    with pytest.raises(AuditError, match=r"With none: \[\d"):
        simulate_until_failure()


def test_planted_write_to_a_shared_page_is_caught(monkeypatch):
    allocate = Memory.allocate

    def recompute_last_cached_token(*arguments):
        allocation = allocate(*arguments)
        if allocation and allocation.computed_len:
            allocation.computed_len = allocation.planned_len = allocation.resume_len = allocation.computed_len - 1
        return allocation

    monkeypatch.setattr(Memory, "allocate", recompute_last_cached_token)
    simulation = Simulation().submit(request(1, text(0, 20))).run()
    with pytest.raises(AssertionError, match="a shared page is written"):
        simulation.submit(request(2, text(0, 20))).run()


def test_planted_early_release_is_caught(monkeypatch):
    monkeypatch.setattr(Admissions, "_in_flight", lambda admissions, allocation: False)
    simulation = Simulation(slots=1).submit(request(1, text(1, 9)), request(2, text(2, 9))).turn(3)
    simulation.abort(1)
    with pytest.raises(AssertionError, match="reused too soon"):
        simulation.run()


def test_planted_wrong_cache_key_changes_the_output(monkeypatch):
    monkeypatch.setattr("banyan.scheduler.prompt.encode", lambda token_ids: bytes(4 * len(token_ids)))
    simulation = Simulation().submit(request(1, text(1, 20))).run()
    with pytest.raises(AssertionError, match="differs from its run alone"):
        simulation.submit(request(2, text(2, 20))).run()
