"""Drafts that are copied: from a long match beside a head, and from recent outputs. With a GPU, these run there."""

from dataclasses import replace

import pytest

from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig
from checkpoints import write_checkpoint
from runner.draft_layers import write_model
from runner.driving import configure, generate, tokens_of
from runner.test_draft_layer import RECURRENT


def longest_run(rows):
    return max(len(row.token_ids) for row in rows)


@pytest.mark.parametrize(
    ("kind", "width"), [(RECURRENT[0], 1), pytest.param("glm-4.5, groups, qk norm", 3, marks=pytest.mark.slow)]
)
def test_long_match_is_copied_beside_a_head_that_guesses_nothing(tmp_path, kind, width):
    """The model goes mostly by its last token, so it quotes its own text when that is in the prompt."""
    write_model(tmp_path, kind, copying=True, useless_layer=True)
    config = configure(tmp_path, page_size=4, cuda_graph_max_bs=4)
    plain_runner = ModelRunner(config)
    [text] = map(tokens_of, generate(config, [GenerateRequest(0, [5], Sampling(40, temperature=0))], plain_runner))
    quoting = GenerateRequest(0, [*text, 6, *text[:14]], Sampling(55, temperature=0))
    straying = GenerateRequest(1, [*range(100, 130), *range(100, 114)], Sampling(12, seed=1))
    expected = list(map(tokens_of, generate(config, [quoting, straying], plain_runner)))

    speculation = SpeculationConfig("NEXTN", None, 3, width)
    runner = ModelRunner(replace(config, speculation=speculation))
    found = generate(config, [quoting, straying], runner)
    assert list(map(tokens_of, found)) == expected
    assert longest_run(found[0]) == 16

    depths = []
    forward = runner.forward

    def note_depth(plan):
        depths.append(plan.drafting and runner.capacity.drafts[plan.drafting.offer].depth)
        forward(plan)

    runner.forward = note_depth
    [rows] = generate(config, [quoting], runner, adaptive=True)
    assert tokens_of(rows) == expected[0] and longest_run(rows) >= 8
    assert 0 in depths, "the head ran at every step, though its drafts were never used"

    speculation = replace(speculation, disable_speculative_copying=True)
    [rows] = generate(replace(config, speculation=speculation), [quoting])
    assert tokens_of(rows) == expected[0] and longest_run(rows) <= 2


def test_ngram_drafts_from_an_earlier_output_only_under_its_salt(tmp_path):
    """All take the same slot in turn, and give the same answer."""
    config = replace(configure(write_checkpoint(tmp_path), cuda_graph_max_bs=8), speculation=SpeculationConfig("NGRAM"))
    config = replace(config, scheduler=replace(config.scheduler, max_running_requests=1))
    sampling = Sampling(20, temperature=2.0, seed=3)
    requests = [GenerateRequest(i, [1, 2, 3], sampling, cache_salt=salt) for i, salt in enumerate("aaba")]
    turns = [turn for request in requests for turn in ([Submit([request])], *[[]] * 25)]
    found = generate(config, requests, turns=turns)
    assert len({tuple(tokens_of(rows)) for rows in found}) == 1
    assert list(map(longest_run, found)) == [1, 8, 1, 8]
