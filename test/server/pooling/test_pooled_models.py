"""Vectors from the real scheduler and runner, against transformers, which sees one text at a time."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from banyan.protocol.messages import Abort, GenerateRequest, RequestExtras, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError
from pooled_checkpoints import assert_near, states_of, unit, write_model, write_modules
from runner.driving import ON_GPU, configure, generate

_DRAW = random.Random(0)
_LONG = _DRAW.choices(range(5, 300), k=600)  # more than a tile of queries on any device, and more than a chunk
PROMPTS = [_LONG, _LONG[:1], _LONG[:300] + [7], *(_DRAW.choices(range(5, 300), k=2 + 3 * i) for i in range(20)), _LONG]
MEAN = ("Pooling", {"pooling_mode": "mean"})


def request(index, prompt, second_segment=None):
    return GenerateRequest(index, prompt, Sampling(0), extras=RequestExtras(pooled=True, second_segment=second_segment))


def run(config, requests=None, turns=None):
    """The vectors, and each request's cached tokens. By default, all arrive together but the last."""
    requests = requests or [request(*entry) for entry in enumerate(PROMPTS)]
    turns = turns or [[Submit(requests[:-1])], *[[]] * 30, [Submit(requests[-1:])]]
    rows = [row for [row] in generate(config, requests, turns=turns)]
    assert not any(row.token_ids for row in rows)
    return [np.frombuffer(row.states or b"", np.float32).copy() for row in rows], [
        r.opening.cached_tokens for r in rows
    ]


def embedding(config):
    return replace(config, model=replace(config.model, is_embedding=True))


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("bert", "bare", {}),
        ("bert", "masked", {"hidden_act": "relu", "layer_norm_eps": 0.01}),
        ("roberta", "masked", {"type_vocab_size": 1}),
        ("xlm-roberta", "bare", {"pad_token_id": 3}),
    ],
)
def test_encoder_sees_all_of_a_text_and_reuses_none_of_it(tmp_path, family, head, settings):
    model = write_model(tmp_path, family, head, **settings)
    vectors, cached = run(configure(tmp_path, chunk=50))
    assert_near(np.stack(vectors), torch.stack([unit(states_of(model, prompt)[0]) for prompt in PROMPTS]))
    assert not any(cached)


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "causal"), ("qwen3", "bare"), ("gemma2", "bare"), ("gpt2", "bare")]
)
def test_decoder_embeds_its_last_token_in_chunks_and_behind_a_cached_prefix(tmp_path, family, head):
    model = write_model(tmp_path, family, head)
    config = configure(tmp_path, chunk=50)
    vectors, cached = run(embedding(config) if head == "causal" else config)
    assert_near(np.stack(vectors), torch.stack([unit(states_of(model, prompt)[-1]) for prompt in PROMPTS]))
    assert cached[-1] == (576 if ON_GPU else 592)  # the whole pages before its last token


@pytest.mark.parametrize("family", ["bert", "roberta", "llama", "qwen2", "gemma2", "gpt2"])
def test_classifier_gives_transformers_logits(tmp_path, family):
    model = write_model(tmp_path, family, "classifier", num_labels=3)
    vectors, _ = run(configure(tmp_path))
    assert_near(np.stack(vectors), torch.cat([model(torch.tensor([prompt])).logits for prompt in PROMPTS]))


@pytest.mark.parametrize(("family", "head"), [("bert", "bare"), ("qwen3", "causal")])
def test_every_pooling_mode_covers_the_whole_text(tmp_path, family, head):
    def expected(states):
        weights = torch.arange(1.0, len(states) + 1)
        sums = states.mean(0), states.sum(0) / len(states) ** 0.5, weights @ states / weights.sum()
        return torch.cat([states[-1], states[0], states.amax(0), *sums])

    model = write_model(tmp_path, family, head)
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(tmp_path, ("Pooling", {"pooling_mode": modes}))
    vectors, _ = run(configure(tmp_path, chunk=50))
    assert_near(np.stack(vectors), torch.stack([expected(states_of(model, prompt)) for prompt in PROMPTS]))


def test_dense_modules_follow_the_pooling(tmp_path):
    model, first, second = write_model(tmp_path, "bert", "bare"), torch.nn.Linear(64, 24), torch.nn.Linear(24, 8, False)
    plain = {"out_features": 8, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    write_modules(tmp_path, MEAN, ("Dense", {"out_features": 24}), ("Dense", plain), ("Normalize", None))
    for path, layer in ("2_Dense", first), ("3_Dense", second):
        save_file(layer.state_dict(prefix="linear."), tmp_path / path / "model.safetensors")
    expected = [unit(second(first(states_of(model, prompt).mean(0)).tanh())) for prompt in PROMPTS]
    assert_near(np.stack(run(configure(tmp_path))[0]), torch.stack(expected).detach())


def test_encoder_in_a_small_pool_survives_an_abort_in_flight(tmp_path):
    model = write_model(tmp_path, "bert", "bare")
    requests = [request(*entry) for entry in enumerate(PROMPTS)]
    [aborted, *vectors], _ = run(
        configure(tmp_path, max_total_tokens=640), requests, [[Submit(requests)], [Abort([0])]]
    )
    assert len(aborted) == 0
    assert_near(np.stack(vectors), torch.stack([unit(states_of(model, prompt)[0]) for prompt in PROMPTS[1:]]))


def test_half_precision_is_nearly_the_same(tmp_path):
    model = write_model(tmp_path, "bert", "bare", hidden_size=128, num_attention_heads=2)
    write_modules(tmp_path, MEAN, ("Normalize", None))
    vectors, _ = run(configure(tmp_path, dtype="float16"))
    assert_near(np.stack(vectors), torch.stack([unit(states_of(model, p).mean(0)) for p in PROMPTS]), 5e-3)


@pytest.mark.parametrize(
    ("modules", "keys", "cause"),
    [
        ([MEAN, ("LayerNorm", None)], {}, "Pooling, LayerNorm after the model"),
        ([("Pooling", None)], {}, "1_Pooling/config.json is missing"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "median"),
        ([MEAN, ("Dense", {"out_features": 8})], {}, "2_Dense/model.safetensors is missing"),
        ([MEAN], {"architectures": ["MPNetModel"]}, "MPNetModel"),
        ([], {"position_embedding_type": "relative_key"}, "relative_key"),
        ([], {"architectures": ["BertForSequenceClassification"]}, "Missing: classifier.bias"),
        ([], {"num_hidden_layers": 1}, "Unused: encoder.layers.1"),
    ],
)
def test_checkpoint_that_cannot_be_followed_stops_the_start(tmp_path, modules, keys, cause):
    write_model(tmp_path, "bert", "bare")
    write_modules(tmp_path, *modules)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(StartupError, match=cause):
        ModelRunner(configure(tmp_path))


def test_model_that_pools_takes_no_drafts(tmp_path):
    write_model(tmp_path, "llama", "bare")
    with pytest.raises(StartupError, match="--speculative-algorithm"):
        ModelRunner(replace(configure(tmp_path), speculation=SpeculationConfig("NGRAM")))
