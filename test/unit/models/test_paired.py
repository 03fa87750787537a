"""Encoder-decoders under the real scheduler and runner, against transformers. With a GPU, these run there."""

import json
import random
import re
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher
from transformers.models.t5.modeling_t5 import T5Attention

from banyan.models.embedding import RelativeBuckets
from banyan.models.transformer import CrossKV
from banyan.protocol.messages import Constraint, GenerateRequest, Logprobs, Sampling, Submit
from banyan.runner.graphs import Graphs
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError, TransferConfig
from banyan.text.tokenizer import Tokenizer
from banyan_kernel.attention.worklist import KernelLane, WorkPlanner
from checkpoints import EOS_ID, VOCAB_SIZE
from paired_checkpoints import VARIANTS, write_paired
from runner.driving import ON_GPU, configure, generate, tokens_of

EVERYTHING = Logprobs(0, tuple(range(VOCAB_SIZE)))
LONG = random.Random(0).choices(range(VOCAB_SIZE), k=150)
# The second differs from the first only at its end, and the third repeats the first.
PROMPTS = LONG, LONG[:-1] + [7], LONG, LONG[:64], LONG[:1], LONG[:20]


def requests_for(prompts, length=18, **sampling):
    return [
        GenerateRequest(i, prompt, Sampling(length, seed=i, **sampling), logprobs=EVERYTHING)
        for i, prompt in enumerate(prompts)
    ]


@torch.no_grad()
def errors(reference, start, requests, outputs):
    """For each output token, the largest error in the logprobs of the whole vocabulary."""
    found = []
    for request, rows in zip(requests, outputs):
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for row in rows for entry in row.logprobs])
        text = torch.tensor([start + tokens_of(rows)[:-1]])
        exact = reference(torch.tensor([request.token_ids]), decoder_input_ids=text).logits[0].log_softmax(-1)
        assert len(ours) == request.sampling.max_tokens
        found.append((ours - exact[-len(ours) :]).abs().amax(1))
    return torch.cat(found)


@pytest.fixture
def encoded(monkeypatch):
    """The tokens in each pass of an encoder."""
    counts, encode = [], CrossKV.encode

    def count(model, batch):
        counts.append(len(batch.input_ids))
        return encode(model, batch)

    monkeypatch.setattr(CrossKV, "encode", count)
    return counts


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_are_transformers_and_each_input_is_encoded_once(tmp_path, encoded, variant):
    reference, start = write_paired(tmp_path, variant)
    config, requests = configure(tmp_path, chunk=100, page_size=8, cuda_graph_max_bs=16), requests_for(PROMPTS)
    runner = ModelRunner(config)
    encoded.clear()
    outputs = generate(config, requests, runner, [[Submit(requests)]])
    assert errors(reference, start, requests, outputs).max() < 1e-4
    assert [rows[0].opening.cached_tokens for rows in outputs] == [0, 0, 150, 0, 0, 0]
    assert sum(encoded) == 150 + 150 + 64 + 1 + 20 and len(encoded) < 5


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["flan-t5", "bart"])
def test_bfloat16_logprobs_are_nearly_transformers(tmp_path, variant):
    wide = {"d_model": 128} | ({"d_kv": 64} if variant == "flan-t5" else {})
    reference, start = write_paired(tmp_path, variant, torch.bfloat16, **wide)
    requests = requests_for([*PROMPTS, *[LONG] * 6])
    outputs = generate(configure(tmp_path, "bfloat16", cuda_graph_max_bs=16), requests)
    assert errors(reference, start, requests, outputs).quantile(0.9) < 0.4  # unrelated logprobs differ by about 6


def test_retracted_request_whose_input_was_evicted_encodes_it_again(tmp_path, encoded):
    reference, start = write_paired(tmp_path, "t5")
    config, requests = configure(tmp_path, chunk=16, page_size=8, max_total_tokens=176), requests_for(PROMPTS[4:], 70)
    config = replace(config, transfer=TransferConfig(disable_hierarchical_cache=True))  # or the input would come back
    runner = ModelRunner(config)
    encoded.clear()  # on a GPU, it has warmed the encoder up
    outputs = generate(config, requests, runner, [[Submit(requests)]])
    assert errors(reference, start, requests, outputs).max() < 1e-4
    assert encoded == [1, 20, 20]


def test_pages_larger_than_a_prompt_and_unsplit_steps_change_nothing(tmp_path):
    reference, start = write_paired(tmp_path, "t5")
    requests = requests_for(PROMPTS[:4], 4)
    outputs = generate(configure(tmp_path, chunk=-1, page_size=128), requests)
    assert errors(reference, start, requests, outputs).max() < 1e-4


@pytest.mark.parametrize("all_wide_from", [None, 160])
def test_every_step_of_the_decoder_fits_a_captured_shape(tmp_path, monkeypatch, all_wide_from):
    """The planner splits and shares as a GPU's does. The first row alone has 150 keys across, and over 160 in all."""
    reference, start = write_paired(tmp_path, "bart")
    planner, fit, fitted = (
        WorkPlanner(KernelLane(32, 16, 16), KernelLane(4, 12, 16), 1, all_wide_from, 0),
        Graphs.fit,
        [],
    )
    if not ON_GPU:
        monkeypatch.setattr(WorkPlanner, "for_device", lambda *_, **__: planner)
    monkeypatch.setattr(Graphs, "fit", lambda *arguments: fitted.append(fit(*arguments)) or fitted[-1])
    requests = requests_for(PROMPTS)
    outputs = generate(configure(tmp_path, cuda_graph_max_bs=16), requests)
    assert errors(reference, start, requests, outputs).max() < 1e-4
    assert len(fitted) > 18 and None not in fitted


def test_ngram_drafts_from_the_encoders_input_and_changes_no_output(tmp_path):
    write_paired(tmp_path, "t5")
    config, few = configure(tmp_path), dict.fromkeys([40, 41], 30.0)
    requests = requests_for([[40, 41, 41, 40] * 9, LONG], logit_bias=few)
    found = generate(replace(config, speculation=SpeculationConfig("NGRAM")), requests)
    assert list(map(tokens_of, found)) == list(map(tokens_of, generate(config, requests)))
    assert any(row.verified and len(row.token_ids) > 1 for row in found[0])


def test_output_follows_a_grammar_that_forces_text(tmp_path):
    write_paired(tmp_path, "bart")
    config, rule = configure(tmp_path), Constraint(LLMatcher.grammar_from_regex("[a-c]{3}, and then [d-f]{3}"))
    [rows] = generate(config, [GenerateRequest(0, LONG, Sampling(30, stop_token_ids=(EOS_ID,)), constraint=rule)])
    assert re.fullmatch("[a-c]{3}, and then [d-f]{3}", Tokenizer.load(config.model).backend.decode(tokens_of(rows)))


def test_repetition_penalty_counts_only_the_decoders_tokens(tmp_path):
    reference, start = write_paired(tmp_path, "bart")
    [rows] = generate(configure(tmp_path), requests_for([LONG], temperature=0, repetition_penalty=2.0))
    options = {"max_new_tokens": 19, "repetition_penalty": 2.0, "eos_token_id": None}
    assert start + tokens_of(rows) == reference.generate(torch.tensor([LONG]), **options)[0].tolist()


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("buckets", [RelativeBuckets(32, 128), RelativeBuckets(64, 1000)], ids=str)
def test_buckets_of_distances_are_transformers(buckets, both_ways):
    ahead = torch.arange(-2000, 2000 if both_ways else 1)
    expected = T5Attention._relative_position_bucket(ahead, both_ways, buckets.count, buckets.reach)
    assert buckets.by_distance(both_ways)[ahead.clamp(-buckets.reach, buckets.reach) + buckets.reach].equal(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder_layers": 3}, "Missing: decoder.layers.2"),
        ({"encoder_attention_heads": 4}, "must be equal"),
        ({"decoder_start_token_id": None}, "decoder_start_token_id is None"),
    ],
)
def test_checkpoint_that_cannot_be_served_is_refused(tmp_path, changes, message):
    write_paired(tmp_path, "bart")
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(StartupError, match=message):
        ModelRunner(configure(tmp_path))
