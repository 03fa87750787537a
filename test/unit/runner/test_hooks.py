"""Embeddings in, hidden states out, logit processors and profiles. With a GPU, these run there."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from banyan.protocol.control import ControlMessage, Flush, Pause, Resume, StartProfile
from banyan.protocol.messages import Constraint, GenerateRequest, Logprobs, RequestExtras, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.runner.outputs.processors import Processors
from banyan.settings.config import ChatConfig, SpeculationConfig, StartupError
from checkpoints import EOS_ID, VOCAB_SIZE, load_reference, write_checkpoint
from runner.driving import ON_GPU, configure, generate, tokens_of
from runner.heads import LAYOUTS, write_head

HIDDEN = 128
PROCESSORS = [f"logit_processors:{name}" for name in ("count_up", "upside_down", "faulty")]
PROMPT = list(range(100, 190))  # longer than a step
REPEATING = Sampling(30, temperature=0, logit_bias={40: 50.0})  # its drafts are accepted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"hidden_size": HIDDEN, "head_dim": 64}
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **settings)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder).requires_grad_(False)


def build(folder, speculation, dtype="float32"):
    config = configure(folder, dtype, chunk=48, page_size=16 if dtype != "float32" else 4)
    config = replace(config, speculation=speculation, chat=ChatConfig(custom_logit_processors=PROCESSORS))
    runner = ModelRunner(config)

    def run(*requests, turns=None):
        """Beside a request that has no hooks, and whose output they must not change."""
        neighbour = GenerateRequest(99, [40] * 9, REPEATING)
        *found, beside = generate(
            config, [*requests, neighbour], runner, [[Submit([neighbour, *requests])], *(turns or [])]
        )
        assert tokens_of(beside) == [40] * 30
        assert any(row.verified for row in beside) == bool(speculation.speculative_algorithm)
        return found

    run.config, run.runner = config, runner
    return run


@pytest.fixture(scope="module", params=[None, "NGRAM", "EAGLE"])
def run(request, folder, tmp_path_factory):
    if request.param != "EAGLE":
        return build(folder, SpeculationConfig(request.param))
    write_head(head := tmp_path_factory.mktemp("head"), LAYOUTS["eagle"], HIDDEN, VOCAB_SIZE)
    return build(folder, SpeculationConfig("EAGLE", str(head), 3, 2, 7))


def interruptions(*after):
    """Retracts everything after each of these numbers of turns, and flushes the cache every other time."""
    turns = []
    for index, wait in enumerate(after):
        orders = [Pause(retract=True), *[Flush()] * (index % 2), Resume()]
        turns += [*[[]] * wait, [ControlMessage(0, order) for order in orders]]
    return turns


def embedded(id, vectors, sampling, **extras):
    return GenerateRequest(
        id, [0] * len(vectors), sampling, cache_salt=str(id), extras=RequestExtras(vectors.numpy().tobytes(), **extras)
    )


def states_of(rows):
    return torch.tensor(np.frombuffer(b"".join(row.states or b"" for row in rows), np.float32)).view(-1, HIDDEN)


def processed(id, name, sampling=Sampling(12, temperature=0), **params):  # noqa: B008
    return GenerateRequest(
        id, PROMPT[: 10 * id + 5], sampling, extras=RequestExtras(processor=name, params=json.dumps(params))
    )


@pytest.mark.parametrize("turns", [[], interruptions(0, 1, 6, 7)], ids=["straight", "retracted"])
def test_hidden_states_are_transformers_at_every_position(run, reference, turns):
    extras, dictated = (
        RequestExtras(hidden_states=True),
        Constraint(LLMatcher.grammar_from_regex("[ab]{2}, and then it ended")),
    )
    requests = [
        GenerateRequest(0, PROMPT, Sampling(1)),  # puts the prompt in the cache, which has no states to give
        GenerateRequest(1, PROMPT, REPEATING, extras=extras),
        GenerateRequest(2, PROMPT[:7], Sampling(0), extras=extras),
        GenerateRequest(3, PROMPT[:9], Sampling(40, stop_token_ids=(EOS_ID,)), constraint=dictated, extras=extras),
    ]
    plain, *found = run(*requests, turns=turns)
    assert all(row.states is None for row in plain)
    for request, rows in zip(requests[1:], found):
        expected = reference.model(torch.tensor([request.token_ids + tokens_of(rows)[:-1]])).last_hidden_state[0]
        torch.testing.assert_close(states_of(rows), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("turns", [[], interruptions(0, 1, 6, 7)], ids=["straight", "retracted"])
def test_embeddings_generate_what_they_do_in_transformers(run, reference, turns):
    prompts = [torch.randn(length, HIDDEN, generator=torch.Generator().manual_seed(length)) for length in (90, 1, 13)]
    found = run(*(embedded(i, vectors, Sampling(16, temperature=0)) for i, vectors in enumerate(prompts)), turns=turns)
    for vectors, output in zip(prompts, map(tokens_of, found)):
        inputs = torch.cat([vectors, reference.model.embed_tokens.weight[output[:-1]]])
        logits = reference(inputs_embeds=inputs[None]).logits[0, -16:]
        assert (logits.amax(1) - logits[range(16), output]).max() < 1e-3


def test_placeholders_of_embeddings_are_not_penalised_as_tokens(run):
    sampling = Sampling(1, temperature=0, repetition_penalty=2, logit_bias={0: 100.0, 1: 70.0})
    assert tokens_of(run(embedded(0, torch.ones(3, HIDDEN), sampling))[0]) == [0]


@pytest.mark.gpu
def test_embeddings_and_hidden_states_in_half_precision_are_nearly_transformers(folder, reference):
    vectors = reference.model.embed_tokens.weight[PROMPT]
    [rows] = build(folder, SpeculationConfig(), "bfloat16")(embedded(0, vectors, Sampling(8), hidden_states=True))
    expected = reference.model(torch.tensor([PROMPT + tokens_of(rows)[:-1]])).last_hidden_state[0]
    assert torch.cosine_similarity(states_of(rows), expected).min() > 0.98


@pytest.mark.parametrize("turns", [[], interruptions(3, 4)], ids=["straight", "retracted"])
def test_processor_sees_the_whole_history_and_its_own_parameters(run, turns):
    found = run(processed(0, "count_up", step=1), processed(5, "count_up", step=7), turns=turns)
    assert list(map(tokens_of, found)) == [list(range(105, 117)), list(range(161, 245, 7))]


def test_processor_steers_sampling_and_leaves_logprobs_raw(run, reference):
    extras = RequestExtras(processor="upside_down")
    [rows] = run(GenerateRequest(0, PROMPT, Sampling(1, temperature=0), logprobs=Logprobs(), extras=extras))
    worst = reference(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).min(0)
    assert tokens_of(rows) == [worst.indices] and rows[0].logprobs[0].logprob == pytest.approx(
        worst.values.item(), abs=1e-3
    )


def test_processor_that_raises_fails_only_its_request(run):
    faults = [("crash", 0, 500), ("value", 3, 400), ("exit", 11, 500), ("shape", 1, 500)]
    requests = [processed(i, "faulty", fault=fault, after=after) for i, (fault, after, _) in enumerate(faults)]
    *failed, blinded, counted = run(*requests, processed(4, "faulty", fault="nan"), processed(5, "count_up", step=1))
    for rows, (_, after, status) in zip(failed, faults):
        assert (rows[-1].finish.reason, rows[-1].finish.status, len(tokens_of(rows))) == ("error", status, after)
    assert "'faulty' raised ValueError: on purpose" in failed[1][-1].finish.message
    assert blinded[-1].finish.reason == "length" and all(0 <= token < VOCAB_SIZE for token in tokens_of(blinded))
    assert tokens_of(counted) == list(range(155, 167))


@pytest.mark.parametrize(
    ("specs", "complaint"),
    [
        (["count_up"], "takes NAME=MODULE:FUNCTION"),
        (["absent_module:f"], "No module named 'absent_module'"),
        (["logit_processors:absent"], "has no attribute 'absent'"),
        (["absent.py:f"], "FileNotFoundError"),
        (["json:JSONDecoder"], "must be a function"),
        (["a=json:loads", "a=json:dumps"], "Two logit processors are named 'a'"),
    ],
)
def test_processor_that_cannot_be_installed_stops_the_start(specs, complaint):
    with pytest.raises(StartupError, match=complaint):
        Processors(specs)


@pytest.mark.parametrize("run", ["NGRAM"], indirect=True)
def test_profile_by_stage_writes_a_trace_of_each(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)  # ending a trace waits for the device
    run.runner.start_profile(StartProfile(str(tmp_path), num_steps=2, start_step=1, by_stage=True))
    generate(run.config, [GenerateRequest(0, PROMPT * 2, Sampling(60))], run.runner)
    assert run.runner.stop_profile().count("Wrote") == len(list(tmp_path.iterdir())) == 2
    for stage in "prefill", "decode":
        events = json.loads(gzip.decompress(next(tmp_path.glob(f"*-{stage}.trace.json.gz")).read_bytes()))[
            "traceEvents"
        ]
        steps = [event["name"] for event in events if event.get("cat") == "user_annotation"]
        assert len(steps) == 2 and all(name.startswith(f"{stage} step: 1 rows") for name in steps)
        assert any(event.get("cat") == ("kernel" if ON_GPU else "cpu_op") for event in events)
