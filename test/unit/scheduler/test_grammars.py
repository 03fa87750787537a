"""Constraints in the loop. `Simulation.run` also checks every reply against its run alone."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from llguidance import LLExecutor

from banyan.grammar.masks import Grammars
from banyan.protocol.messages import Constraint, Finish, Logprobs
from scheduler.fake_model import EOS, VOCAB_SIZE, vocabulary
from scheduler.simulation import Simulation, request, text

MOSTLY_FORCED = Constraint('start: "abcdefgh" /[ab]/ "hgfedcba" /[cd]/')


def reply_to(constraint, max_tokens=40, **fields):
    simulation = Simulation().submit(request(1, text(1, 9), max_tokens, [EOS], constraint=constraint, **fields)).run()
    return simulation, bytes(simulation.replies[1].tokens)


def test_forced_text_is_jumped_over():
    simulation, output = reply_to(MOSTLY_FORCED)
    assert (output[:8], output[9:17], len(output)) == (b"abcdefgh", b"hgfedcba", 18)
    assert [plan.counts for plan in simulation.runner.plans[:4]] == [[9], [8], [1], [8]]


def test_forced_text_is_decoded_when_logprobs_are_asked():
    simulation, output = reply_to(MOSTLY_FORCED, logprobs=Logprobs())
    assert output == reply_to(MOSTLY_FORCED)[1]
    assert len(simulation.replies[1].logprobs) == 18
    assert not any(plan.forced for plan in simulation.runner.plans)


def test_forced_text_ends_at_max_tokens():
    simulation, output = reply_to(MOSTLY_FORCED, max_tokens=5)
    assert (output, simulation.replies[1].finish) == (b"abcde", Finish("length"))


def test_reasoning_is_closed_at_its_budget_and_then_the_grammar_binds():
    assert reply_to(Constraint('start: "ab"', tuple(b"<hh>"), reasoning_budget=0))[1] == b"<hh>ab"
    free = reply_to(Constraint('start: "ab"', tuple(b"<hh>")))[1]
    assert free[4:6] == b"<h", "the model begins the closer by itself, just inside a budget of 6"
    assert reply_to(Constraint('start: "ab"', tuple(b"<hh>"), reasoning_budget=3))[1] == free[:3] + b"<hh>ab"
    assert reply_to(Constraint('start: "ab"', tuple(b"<hh>"), reasoning_budget=6))[1] == free[:4] + b"<hh>ab"


def test_others_run_while_a_grammar_compiles_and_it_compiles_once():
    simulation = Simulation().submit(*(request(id, text(id, 9), constraint=MOSTLY_FORCED) for id in (1, 2)))
    simulation.submit(request(3, text(3, 9))).turn(20)
    assert simulation.ended == [3]
    assert len(simulation.compiler.jobs) == 2  # the vocabulary, and the grammar
    simulation.run()


def prepared(grammars, vocab_size=VOCAB_SIZE):
    """Real compiler threads. Returns the mask builder, and each grammar's guide or failure."""
    woken = SimpleQueue()
    with ThreadPoolExecutor(2) as threads:
        builder = Grammars(vocabulary, vocab_size, lambda: woken.put(None), threads)
        for id, grammar in enumerate(grammars):
            builder.prepare(id, Constraint(grammar), frozenset())
            woken.get(timeout=30)
    return builder, [guide for _, guide in builder.take_prepared()]


def test_vocabulary_that_was_read_ahead_is_not_read_again():
    reads, woken = [], SimpleQueue()
    builder = Grammars(lambda: reads.append(None) or vocabulary(), VOCAB_SIZE, lambda: woken.put(None))
    builder.read_vocabulary()
    assert len(reads) == 1
    builder.prepare(1, Constraint('start: "a"'), frozenset())
    woken.get(timeout=30)
    [(_, guide)] = builder.take_prepared()
    assert bytes(allowed(builder.masks([guide])[0][0])) == b"a" and len(reads) == 1


def test_unreadable_vocabulary_fails_grammars_and_not_start_up():
    def unreadable():
        raise ValueError("unknown decoder")

    woken = SimpleQueue()
    builder = Grammars(unreadable, VOCAB_SIZE, lambda: woken.put(None))
    builder.read_vocabulary()
    builder.prepare(1, Constraint('start: "a"'), frozenset())
    woken.get(timeout=30)
    [(_, failure)] = builder.take_prepared()
    assert failure.reason == "error" and "unknown decoder" in failure.message


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def test_bad_grammar_names_its_fault():
    _, [failure] = prepared(["start: /(ab/"])
    assert failure.reason == "error" and "unclosed group" in failure.message


@pytest.mark.parametrize("parallel", [False, True])
def test_matcher_that_breaks_fails_only_its_row(parallel):
    builder, guides = prepared([f"start: /[a-{last}]x/" for last in "bcdef"])
    builder._threads = LLExecutor(2) if parallel else None
    guides[2].grammar.consume_token(ord("z"))
    bits, outcomes = builder.masks(guides)
    assert [bytes(allowed(bits[row])) for row in (0, 1, 3, 4)] == [b"ab", b"abc", b"abcde", b"abcdef"]
    assert outcomes.pop(2).reason == "error" and outcomes == [[]] * 4
    assert allowed(bits[2]), "the sampler needs a token to choose"


def test_grammar_that_needs_a_token_the_model_lacks_fails():
    builder, guides = prepared(['start: "z"', "start: /[AB]/"], vocab_size=96)
    bits, outcomes = builder.masks(guides)
    assert "needs token 122" in outcomes[0].message
    assert bits.shape == (2, 3) and bytes(allowed(bits[1])) == b"AB"


def test_drafts_under_the_forced_text_that_ends_a_request_are_not_cached():
    simulation = Simulation(page_size=1, drafts=3)
    first = request(1, text(1, 9), 40, [EOS], constraint=Constraint('start: /[ab]{4}/ "hgfedcba"'))
    simulation.submit(first).run()
    assert simulation.runner.plans[-1].drafts == [3]
    simulation.submit(request(2, first.token_ids + simulation.replies[1].tokens + [1])).run()
    assert simulation.cached_tokens[2] <= 9 + 4
