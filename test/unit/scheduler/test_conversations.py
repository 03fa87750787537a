"""More conversations than the pool holds, and requests of very different sizes, under the default policy."""

import random

import pytest
from msgspec.structs import replace

from banyan.cache.returns import LEAST_PATIENCE
from banyan.protocol.capacity import GroupCapacity
from banyan.protocol.messages import Submit
from banyan.scheduler.fair_queue import PASSED_EXTRA, PASSED_ROUNDS
from banyan.workers.dp_attention import Lockstep
from scheduler.fake_model import ALPHABET, run_alone
from scheduler.simulation import Simulation, request, text

HISTORY, NEW_TOKENS, ANSWER, TURNS = 400, 6, 4, 7
GROUPS = {"full": (), "window": (GroupCapacity(1000, 40),), "state": (GroupCapacity(1000, None, 2),)}


class Agents:
    """Each conversation sends its next turn when its last has ended. At most `at_once` are open, in rotation."""

    def __init__(self, count, ratio, at_once, groups=(), turns=TURNS, build=Simulation, call_token_ids=(), **settings):
        pages = int(count * (HISTORY + turns * (NEW_TOKENS + ANSWER)) / ratio) // 16
        settings = {"extra_pages": 4 * len(groups) * count} | settings
        self.simulation = build(page_size=16, pages=pages, groups=groups, **settings)
        self.texts = [text(number, HISTORY) for number in range(count)]
        self.passed = []  # for each request, how many that came later ended before it
        idle, open_ids, next_id, turns_left = list(range(count)), {}, 0, [turns] * count
        self.later_turns = []
        while idle or open_ids:
            while idle and len(open_ids) < at_once:
                number = idle.pop(0)
                self.texts[number] = self.texts[number] + text(1000 + next_id, NEW_TOKENS)
                self.simulation.submit(request(next_id, self.texts[number], ANSWER, call_token_ids=call_token_ids))
                self.later_turns += [next_id] * (turns_left[number] < turns)
                open_ids[next_id], next_id = number, next_id + 1
            self.simulation.turn()
            for id in [id for id in self.simulation.ended if id in open_ids]:
                number = open_ids.pop(id)
                self.texts[number] = self.texts[number] + self.simulation.replies[id].tokens
                self.passed.append(sum(other > id for other in self.simulation.ended))
                turns_left[number] -= 1
                idle += [number] * (turns_left[number] > 0)
        self.simulation.run()

    @property
    def hit_rate(self):
        """Of the turns that could hit."""
        simulation = self.simulation
        cached = sum(simulation.cached_tokens[id] for id in self.later_turns)
        return cached / sum(len(simulation.requests[id].token_ids) for id in self.later_turns)


@pytest.mark.parametrize(("ratio", "least"), [(0.8, 0.95), (1.25, 0.6), (2, 0.35)])
@pytest.mark.parametrize("at_once", [1, 3, 12])
@pytest.mark.parametrize(
    "kind", ["full", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("window", "state"))]
)
def test_the_hit_rate_falls_gradually_and_nobody_starves(kind, at_once, ratio, least):
    agents = Agents(12, ratio, at_once, GROUPS[kind])
    assert agents.hit_rate >= least
    assert max(agents.passed) <= PASSED_ROUNDS * at_once + PASSED_EXTRA + at_once


def test_conversations_that_take_turns_hit_after_others_that_returned_at_once():
    """Then neither the newest pages nor the oldest are those worth least."""
    simulation = Simulation(page_size=16, pages=128)
    ids = iter(range(1000))
    for number in range(16):
        simulation.submit(request(next(ids), text(number, 100), 1)).run()
        simulation.submit(request(next(ids), text(number, 100) + text(100 + number, 60), 1)).run()
    for turn in range(5):
        last_turn = [request(next(ids), text(200 + number, 240) + [5] * turn, 1) for number in range(10)]
        for each in last_turn:
            simulation.submit(each).run()
    assert sum(simulation.cached_tokens[each.id] for each in last_turn) > 0.6 * 10 * 240


def test_requests_that_wait_for_a_slot_keep_their_prefixes():
    assert Agents(12, 1.25, at_once=12, slots=2).hit_rate >= 0.6


def test_tokens_that_are_computed_again_are_counted():
    assert Agents(6, 0.5, at_once=1, turns=3).simulation.scheduler.totals.recomputed_tokens == 0
    agents = Agents(6, 2, at_once=1, turns=3)
    missed = sum(HISTORY - min(HISTORY, agents.simulation.cached_tokens[id]) for id in agents.later_turns)
    assert 0.8 * missed < agents.simulation.scheduler.totals.recomputed_tokens < 1.1 * missed


def test_a_conversation_that_returns_at_once_outlives_a_flood_of_requests_that_never_return():
    simulation, conversation = Simulation(page_size=16, pages=100), text(0, 300)
    for turn in range(30):
        conversation = conversation + text(100 + turn, 5)
        simulation.submit(request(turn, conversation, 1)).run()
        for other in range(random.Random(turn).randint(1, 3)):
            simulation.submit(request(1000 + 10 * turn + other, text(1000 + 10 * turn + other, 300), 1)).run()
    assert all(simulation.cached_tokens[turn] >= 288 for turn in range(1, 30))


@pytest.mark.parametrize(("policy", "order"), [("fair", [2, 1]), ("fcfs", [1, 2])])
def test_a_short_request_does_not_wait_out_a_long_prompt(policy, order):
    simulation = Simulation(chunked_prefill_size=32, schedule_policy=policy)
    simulation.submit(request(1, text(1, 800), 1)).turn(3).submit(request(2, text(2, 20), 3))
    assert simulation.run().ended == order


def test_a_long_prompt_ends_among_short_requests_that_never_stop():
    simulation = Simulation(pages=1024, chunked_prefill_size=32).submit(request(0, text(0, 800), 1))
    for id in range(1, 200):
        simulation.submit(request(id, text(id, 32), 1)).turn()
    assert simulation.run().ended.index(0) < 20


def test_one_request_of_many_prompts_shuts_no_other_client_out():
    simulation = Simulation(slots=2).submit(*(request(id, text(id, 10), 2) for id in range(300))).turn(10)
    assert simulation.submit(request(1000, text(1000, 40), 2)).run().ended.index(1000) < 20


def test_under_data_parallel_attention_the_prompts_of_one_request_are_one_client():
    sets = [Simulation(slots=2), Simulation(slots=2)]
    requests = [request(id, text(id, 10), 2) for id in range(100)] + [request(100, text(100, 40), 2)]
    ended = []
    for each in sets:
        each.requests |= {source.id: source for source in requests}
    loop = Lockstep(
        [each.scheduler for each in sets],
        [each.runner for each in sets],
        depth=1,
        send=lambda batch: ended.extend(row.id for row in batch.rows if row.finish),
    )
    loop.turn([Submit(requests[:50]), Submit([]), Submit(requests[50:100], continues=True), Submit(requests[100:])])
    for _ in range(20):
        loop.turn([])
    assert ended.index(100) < 10


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("policy", ["fair", "fcfs"])
def test_the_prefix_of_a_waiting_request_is_evicted_last(kind, policy):
    simulation = Simulation(pages=100, extra_pages=30, slots=1, groups=GROUPS[kind], schedule_policy=policy)
    for id in range(3):
        simulation.submit(request(id, text(id, 101), 1)).run()
    simulation.submit(request(3, text(3, 1), 300)).turn(2)
    simulation.submit(request(4, text(0, 101), 1)).run()
    simulation.submit(request(5, text(1, 101), 1)).run()
    assert (simulation.cached_tokens[4], simulation.cached_tokens[5]) == (100, 0)


def test_the_checkpoints_of_a_conversation_s_older_turns_give_way_to_other_conversations():
    """Ten turns' checkpoints would take the whole pool."""
    simulation = Simulation(pages=100, extra_pages=20, groups=(GroupCapacity(12, None, 10),))
    simulation.submit(request(100, text(100, 61), 1)).run()
    for turn in range(10):
        simulation.submit(request(turn, text(0, 81 + 8 * turn), 1)).run()
    assert [simulation.cached_tokens[turn] for turn in range(1, 10)] == list(range(80, 152, 8))
    assert simulation.submit(request(101, text(100, 70), 1)).run().cached_tokens[101] == 60


def calling(id, prompt, is_call=True):
    """A request whose output has a tool call's marker, or lacks it."""
    source = request(id, prompt, 4)
    markers = run_alone(source, 1024).tokens[:1] if is_call else [0]
    return replace(source, call_token_ids=tuple(markers))


@pytest.mark.parametrize("kind", GROUPS)
def test_a_conversation_that_ended_in_a_tool_call_outlives_newer_ones(kind):
    simulation = Simulation(pages=100, extra_pages=30, groups=GROUPS[kind])
    simulation.submit(calling(0, text(0, 101))).run().submit(calling(1, text(1, 101), is_call=False)).run()
    for id in range(2, 8):
        simulation.submit(request(id, text(id, 101), 1)).run()
    simulation.submit(request(10, text(0, 120))).run().submit(request(11, text(1, 120))).run()
    assert (simulation.cached_tokens[10], simulation.cached_tokens[11]) == (100, 0)


def test_a_tool_call_that_is_never_answered_stops_being_awaited():
    simulation = Simulation(pages=100).submit(calling(0, text(0, 101))).run()
    for id in range(1, LEAST_PATIENCE + 12):
        simulation.submit(request(id, text(id, 40), 1)).run()
    assert simulation.submit(request(1000, text(0, 120))).run().cached_tokens[1000] == 0


@pytest.mark.parametrize(("ratio", "least"), [(1.25, 0.6), (2, 0.35)])
def test_the_hit_rate_falls_gradually_when_every_turn_is_a_tool_call(ratio, least):
    assert Agents(12, ratio, at_once=3, call_token_ids=tuple(ALPHABET)).hit_rate >= least


@pytest.mark.parametrize("length", range(64, 68))
def test_a_recurrent_model_resumes_where_the_front_expects_prompts_to_part(length):
    """The next turn drops the generation prompt's last tokens, and another conversation shares the system prompt."""
    system, question = text(0, 30), text(1, length - 35)
    simulation = Simulation(groups=(GroupCapacity(48),))
    simulation.submit(request(1, system + question + text(2, 5), branch_points=(30, length - 5))).run()
    simulation.submit(request(2, system + question + text(3, 20)), request(3, system + text(4, 20))).run()
    assert (simulation.cached_tokens[2], simulation.cached_tokens[3]) == ((length - 5) // 4 * 4, 28)
