"""The host memory that requests hold in the scheduler."""

import tracemalloc

import msgspec
import pytest

from banyan.protocol.messages import Abort, Constraint, Submit
from scheduler.simulation import Simulation, request, text

LENGTH = 20_000
LIST_BYTES = 8 * LENGTH


@pytest.fixture
def held():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def blocked(**settings):
    """A simulation whose one slot is taken, with a request at the head of its queue."""
    simulation = Simulation(page_size=16, pages=2048, slots=1, context=32768, **settings)
    return simulation.submit(request(0, text(0, 8), max_tokens=500), request(1, text(1, 8))).turn(2)


def packed(requests):
    [submit] = Submit.pack(requests)
    return msgspec.msgpack.encode(submit)


def over_the_wire(requests):
    return msgspec.msgpack.decode(packed(requests), type=Submit)


def test_choices_travel_with_one_copy_of_their_prompt_and_arrive_as_they_were():
    prompt = [7] * LENGTH
    requests = [*(request(id, prompt) for id in range(64)), request(64, prompt, max_tokens=3), request(65, [1])]
    assert len(packed(requests)) < 2.1 * LENGTH  # one more, for other settings
    assert list(over_the_wire(requests).unpack()) == requests


def test_prompts_of_one_body_travel_with_one_copy_of_their_grammar():
    constraint = Constraint("a" * LENGTH)
    prompts = [[number] for number in range(32)]
    requests = [request(id, prompts[id // 2], constraint=constraint) for id in range(64)]
    assert len(packed(requests)) < 1.1 * LENGTH
    assert list(over_the_wire(requests).unpack()) == requests


def test_many_long_prompts_travel_in_parts_and_queue_as_one_client():
    prompts = [[number] * LENGTH for number in range(16)]
    requests = [request(10 + id, prompts[id // 2]) for id in range(32)]
    parts = list(Submit.pack(requests))
    assert [len(list(part.unpack())) for part in parts] == [14, 14, 4]
    assert [each for part in parts for each in part.unpack()] == requests

    simulation = blocked()
    for part in parts:
        simulation.loop.apply(part)
        simulation.loop.apply(Submit([]))  # as when a grammar has compiled
    simulation.loop.apply(Submit([request(99, [99] * (LENGTH + 1000))]))
    queue = simulation.scheduler.admissions.queue
    order = []
    while first := queue.first():
        order.append(first.source.id)
        queue.pop()
    assert order == [1, 10, 99, *range(11, 42)]


def test_choices_share_one_copy_of_their_prompt_in_the_scheduler(held):
    simulation, prompt = blocked(schedule_policy="lpm"), [7] * LENGTH
    before = held()
    simulation.loop.apply(over_the_wire([request(id, prompt) for id in range(10, 74)]))
    simulation.abort(1)
    simulation.turn(2)
    assert simulation.scheduler.admissions.queue.first().source.id >= 10  # which matched them all against the cache
    assert held() - before < 4 * LIST_BYTES


@pytest.mark.parametrize("policy", ["fcfs", "lpm"])
def test_waiting_request_that_is_aborted_gives_its_memory_back_at_once(held, policy):
    simulation = blocked(schedule_policy=policy)
    before = held()
    for id in range(10, 42):
        simulation.scheduler.add([request(id, [id] * LENGTH)])
    assert held() - before > 32 * LIST_BYTES
    simulation.loop.apply(Abort(list(range(10, 42))))
    assert len(simulation.scheduler.take_output().rows) == 32
    assert held() - before < LIST_BYTES
    simulation.run()


def test_queue_that_never_moves_does_not_collect_the_requests_that_left(held):
    scheduler = blocked().scheduler

    def come_and_go(ids):
        for id in ids:
            scheduler.add([request(id, [1])])
            scheduler.abort(id)
        scheduler.take_output()
        return held()

    before = held()
    after_few = come_and_go(range(10, 1000)) - before
    assert come_and_go(range(1000, 6000)) - before < 2 * after_few
