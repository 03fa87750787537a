"""How much is drafted, on costs like those of real models."""

from msgspec import structs

from banyan.protocol.capacity import Capacity, Draft, DrafterTraits
from banyan.protocol.control import Flush
from banyan.protocol.step_cost import AttentionCost, Decodes, PassCost, StepCosts
from banyan.scheduler.speculation import DraftPolicy
from banyan.scheduler.step import Verification
from scheduler.simulation import Simulation, request, text

TREE, CHAIN_OF_3, CHAIN_OF_1, ONLY_COPIES = range(4)
OFFERS = Draft(8, 4, 4, 12), Draft(4, 3, 1, 2), Draft(2, 1, 1, 0), Draft(1, 0, 1, 0)
# In units of the dense model's weights.
DENSE = StepCosts(forward=PassCost(weights=1, token=1 / 256), level=PassCost(weights=0.08))
EXPERTS = structs.replace(DENSE, forward=PassCost(weights=0.3, experts=22, expert_share=1 / 32))
GOOD = [3.2, 2.6, 1.7, 1]
POOR = [1.6, 1.5, 1.3, 1]
NOTHING = [1, 1, 1, 1]


def new_policy(costs=DENSE, copied_nodes=0):
    offers = OFFERS if copied_nodes else OFFERS[:ONLY_COPIES]
    capacity = Capacity("fake", 100, 1024, 4, 256, 512, offers, drafter=DrafterTraits("EAGLE", costs, copied_nodes))
    return DraftPolicy(capacity, adaptive=True)


def offers_chosen(policy, rows, run_lengths, steps=300, length=100):
    chosen = []
    for _ in range(steps):
        choice = policy.choose(Decodes(rows, rows * length, rows * length))
        chosen.append(choice and choice.offer)
        if choice and choice.offer != ONLY_COPIES:
            for _ in range(rows):
                policy.record(Verification(choice.offer, 1), run_lengths[choice.offer], was_copied=False)
    return chosen


def usual_offer(costs, rows, run_lengths, length=100):
    chosen = offers_chosen(new_policy(costs), rows, run_lengths, length=length)
    return max(set(chosen), key=chosen.count)


def test_trees_shrink_as_the_load_grows():
    assert [usual_offer(DENSE, rows, GOOD) for rows in (1, 60, 120, 200)] == [TREE, CHAIN_OF_3, CHAIN_OF_1, None]


def test_drafting_stops_while_nothing_is_accepted_and_resumes_after():
    policy = new_policy()
    assert offers_chosen(policy, 4, NOTHING, 5000).count(None) > 4600
    assert offers_chosen(policy, 4, GOOD, 1000)[-300:] == [TREE] * 300


def test_poor_drafts_pay_on_a_dense_model_and_not_where_each_reads_more_experts():
    assert usual_offer(DENSE, 1, POOR) is not None
    assert usual_offer(EXPERTS, 1, POOR) is None
    assert usual_offer(EXPERTS, 60, POOR) is not None, "so many rows read most experts anyway"


def test_short_chains_that_do_well_lead_to_longer_ones():
    """At the acceptance that is first hoped for, a chain of 3 would not be worth its experts."""
    policy = new_policy(structs.replace(DENSE, forward=PassCost(weights=0.6, experts=13, expert_share=1 / 32)))
    run_lengths = [3.5, 3.5, 1.9]
    chosen = offers_chosen(policy, 1, run_lengths)
    assert chosen[0] == CHAIN_OF_1
    assert chosen[-1] == CHAIN_OF_3


def test_poor_drafts_stop_paying_once_reading_states_again_takes_long():
    recurrent = structs.replace(DENSE, forward=PassCost(weights=1, state=0.1), commit=PassCost(state=0.05))
    run_lengths = [1.3, 1.3, 1.25]
    assert usual_offer(recurrent, 1, run_lengths) is not None
    assert usual_offer(recurrent, 60, run_lengths) is None


def test_long_context_favours_drafts_unless_attention_is_bound_by_arithmetic():
    def costs(pair):
        attention = (AttentionCost(None, key=1e-4, pair=pair),)
        return structs.replace(EXPERTS, forward=structs.replace(EXPERTS.forward, attention=attention))

    assert usual_offer(costs(pair=1e-6), 1, POOR, length=100_000) is not None
    assert usual_offer(costs(pair=2e-4), 1, POOR, length=100_000) is None


def test_rows_that_copy_get_long_chains_while_those_are_accepted():
    policy = new_policy(copied_nodes=16)
    decodes = Decodes(2, 200, 200)
    assert policy.choose(decodes, copying=1).copied_drafts == 15
    for _ in range(20):
        policy.record(Verification(TREE, 15), 16, was_copied=True)
    assert policy.choose(decodes, copying=2) == (ONLY_COPIES, 15), "no row needs the head"
    assert policy.choose(Decodes(40, 4000, 4000), copying=40).copied_drafts == 3, "a step verifies 256 tokens"

    policy = new_policy(EXPERTS, copied_nodes=16)
    for _ in range(200):
        policy.record(Verification(TREE, 15), 1, was_copied=True)
    assert policy.choose(decodes, copying=2) is None


def test_long_matches_are_looked_for_while_the_head_does_not_pay():
    last = offers_chosen(new_policy(copied_nodes=16), 4, NOTHING, 1000)[-400:]
    assert last.count(None) > 300 and last.count(ONLY_COPIES) > 30


def test_an_answer_that_is_shorter_than_a_draft_reaches_is_still_drafted_for():
    simulation = Simulation(drafts=12).submit(request(0, text(0, 20), max_tokens=8)).run()
    assert simulation.scheduler.totals.verifications > 0


def record_plans(simulation):
    plans = []
    forward = simulation.runner.forward
    simulation.runner.forward = lambda plan: (plans.append(plan), forward(plan))
    return plans


def test_burst_beside_drafts_stays_within_the_rows_of_logits():
    simulation = Simulation(slots=512, pages=4096, drafts=3, chunked_prefill_size=4096)
    plans = record_plans(simulation)
    simulation.submit(*(request(i, text(i, 2), max_tokens=16) for i in range(80))).turn(3)
    simulation.submit(*(request(i, text(i, 2), max_tokens=2) for i in range(80, 512))).run()
    assert max(len(plan.slots) + sum(plan.drafts) for plan in plans if plan.drafts) == 512


class WithRecentOutputs(Simulation):
    def amend(self, capacity):
        return structs.replace(capacity, drafter=structs.replace(capacity.drafter, recent_tokens=8))


def outputs_seen(simulation, *requests):
    """What each request is given of those before it."""
    plans = record_plans(simulation)
    for each in requests:
        simulation.submit(each).run()
    return [list(admission.recent_outputs) for plan in plans for admission in plan.admitted]


def test_recent_outputs_stay_under_their_salt_and_adapter():
    owners = [("x", ""), ("y", ""), ("", ""), ("x", "a"), ("", "a"), ("x", ""), ("x", "a"), ("x", "")]
    requests = [
        structs.replace(request(i, text(i, 5), max_tokens=6), cache_salt=salt, adapter=adapter)
        for i, (salt, adapter) in enumerate(owners)
    ]
    simulation = WithRecentOutputs(drafts=3)
    seen = outputs_seen(simulation, *requests)
    outputs = [simulation.replies[each.id].tokens for each in requests]
    assert all(outputs)
    assert seen == [[], [], [], [], [], outputs[0], outputs[3], (outputs[0] + outputs[5])[-8:]]


def test_recent_outputs_go_with_the_prefix_cache():
    first, second = (request(i, text(i, 5), max_tokens=6) for i in range(2))
    assert outputs_seen(WithRecentOutputs(drafts=3, disable_radix_cache=True), first, second) == [[], []]
    simulation = WithRecentOutputs(drafts=3).submit(first).run()
    simulation.command(Flush())
    assert outputs_seen(simulation, second) == [[]]
