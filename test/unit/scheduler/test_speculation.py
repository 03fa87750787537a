from banyan.protocol.capacity import Draft
from banyan.scheduler.speculation import DraftPolicy
from scheduler.simulation import Simulation, request, text

OFFERS = Draft(8, 4, 12, 0.3, 1 / 512), Draft(4, 3, 2, 0.22, 1 / 512), Draft(2, 1, 0, 0.08, 1 / 512)


def choices(policy, rows, run_lengths, steps):
    chosen = []
    for _ in range(steps):
        chosen.append(policy.choose(rows))
        for _ in range(0 if chosen[-1] is None else rows):
            policy.record(chosen[-1], run_lengths[chosen[-1]])
    return chosen


def test_trees_shrink_as_the_load_grows():
    last = [choices(DraftPolicy(OFFERS, 1024, True), rows, [3.2, 2.6, 1.7], 50)[-1] for rows in (1, 60, 120, 200)]
    assert last == [0, 1, 2, None]


def test_drafting_stops_while_nothing_is_accepted_and_resumes_after():
    policy = DraftPolicy(OFFERS, 1024, True)
    assert choices(policy, 4, [1, 1, 1], 5000).count(None) > 4600
    assert choices(policy, 4, [3.2, 2.6, 1.7], 1000)[-300:] == [0] * 300


def test_an_answer_that_is_shorter_than_a_draft_reaches_is_still_drafted_for():
    simulation = Simulation(drafts=12).submit(request(0, text(0, 20), max_tokens=8)).run()
    assert simulation.scheduler.totals.verifications > 0
