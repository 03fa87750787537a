"""Spans and adapters in the cache's keys, and spans that are never split."""

import random

import pytest

from banyan.cache.keys import namespace
from banyan.protocol.messages import Span
from scheduler.simulation import Simulation, request, text


def cached_after(first, second):
    simulation = Simulation().submit(request(1, text(0, 40), **first)).run()
    return simulation.submit(request(2, **{"token_ids": text(0, 40)} | second)).run().cached_tokens[2]


def test_another_digest_is_a_miss_from_the_page_where_its_span_begins():
    cat, dog = ({"spans": (Span(11, 30, digest),)} for digest in (b"cat", b"dog"))
    assert [cached_after(cat, cat), cached_after(cat, dog), cached_after(cat, {})] == [36, 8, 8]


@pytest.mark.parametrize(("whole", "cached"), [(False, 28), (True, 8)])
def test_a_hit_ends_inside_a_span_only_if_it_is_not_whole(whole, cached):
    spans = {"spans": (Span(11, 30, b"cat", whole),)}
    assert cached_after(spans, spans | {"token_ids": text(0, 30) + text(1, 10)}) == cached


def test_adapters_share_no_pages():
    assert [cached_after({"adapter": "a"}, {"adapter": other}) for other in ("a", "ab", "")] == [36, 0, 0]
    assert len({namespace(*pair) for pair in [("ab", ""), ("b", "a"), ("", "ab"), ("1:ab", "")]}) == 4


def test_a_whole_span_that_no_step_holds_is_refused():
    simulation = Simulation(chunked_prefill_size=16)
    simulation.scheduler.add([request(1, text(0, 40), spans=(Span(3, 20, b"", whole=True),))])
    (row,) = simulation.scheduler.take_output().rows
    assert row.finish.status == 400 and "17 tokens" in row.finish.message and "holds 16" in row.finish.message


@pytest.mark.parametrize("seed", range(20))
def test_requests_with_spans_get_the_replies_they_get_alone(seed):
    rng = random.Random(seed)
    simulation = Simulation(pages=rng.choice([30, 200]), chunked_prefill_size=24, drafts=rng.choice([0, 4]), seed=seed)
    for id in range(16):
        places = [(0, 5), (9, 33), (33, 41), (60, rng.choice([61, 70]))]
        spans = tuple(Span(*place, rng.choice([b"a", b"a", b"a", b"b"]), place[0] > 0) for place in places)
        prompt = text(0, rng.choice([35, 62, 70]))
        prompt += text(rng.randrange(2), rng.choice([70, 80]) - len(prompt))
        fields = {"spans": spans, "adapter": rng.choice(["", "", "a"]), "background": rng.random() < 0.2}
        simulation.submit(request(id, prompt, 20, **fields)).turn(rng.choice([0, 0, 3, 10]))
    simulation.run()
