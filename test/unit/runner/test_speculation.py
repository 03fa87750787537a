"""Speculation changes no output, and its heads compute what their layouts say. With a GPU, these run there."""

import json
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

import banyan_kernel
from banyan.protocol.messages import Abort, Constraint, GenerateRequest, Logprobs, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError
from banyan_kernel.slots import Setting, ancestors
from checkpoints import EOS_ID, VOCAB_SIZE, load_reference, write_checkpoint
from models.variants import HYBRID
from runner.driving import configure, conversations, generate, tokens_of
from runner.heads import LAYOUTS, draft_logits, write_head

HIDDEN = 128
# Random heads guess little, unless both they and the requests favour a few tokens.
FEW = [40, 41, 42, 43]
FAVOURED = dict.fromkeys(FEW, 9.0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"hidden_size": HIDDEN, "head_dim": 64, "num_hidden_layers": 7, "max_position_embeddings": 1024}
    return write_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **settings)


def speculating(config, algorithm, head=None, steps=None, topk=None, nodes=None, **settings):
    speculation = SpeculationConfig(algorithm, head and str(head), steps, topk, nodes, **settings)
    return replace(config, speculation=speculation)


@pytest.fixture(params=[("NGRAM",), ("eagle", 3, 1), ("eagle3", 3, 3, 10), ("eagle", 4, 4, 8)], ids=str)
def with_drafts(request, tmp_path, monkeypatch):
    name, *tree = request.param
    if name == "NGRAM":
        return lambda config: speculating(config, name)
    write_head(tmp_path, replace(LAYOUTS[name], draft_vocab=None), HIDDEN, VOCAB_SIZE)
    branch = banyan_kernel.branch

    def favour(logits, *rest):
        logits[:, FEW[0] : FEW[-1] + 1] += 9
        branch(logits, *rest)

    monkeypatch.setattr(banyan_kernel, "branch", favour)
    return lambda config: speculating(config, LAYOUTS[name].algorithm, tmp_path, *tree)


def summary(rows):
    return tokens_of(rows), rows[-1].finish


def mixed_requests():
    letters = Constraint(LLMatcher.grammar_from_regex("([I-L]{2,9}(, and then |;))+"))  # I to L are FEW
    thinking = Constraint(letters.grammar, (FEW[0], FEW[1], FEW[1]), 9)
    variants = [
        ({"temperature": 0}, None, None),
        ({"temperature": 0.8, "top_p": 0.9, "top_k": 20}, None, Logprobs(top=2)),
        ({"temperature": 0, "frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.1}, None, None),
        ({"min_tokens": 11, "stop_token_ids": (FEW[2],)}, None, None),
        ({"stop_token_ids": (EOS_ID,)}, letters, None),
        ({"stop_token_ids": (EOS_ID,), "frequency_penalty": 0.1}, thinking, None),
        ({"stop_token_ids": (EOS_ID,)}, letters, Logprobs(prompt_start=1)),
    ]
    return [
        GenerateRequest(
            i,
            request.token_ids[:200] + [i],
            Sampling(40, seed=i, logit_bias=FAVOURED, **sampling),
            logprobs=asked,
            constraint=rule,
        )
        for i, (request, (sampling, rule, asked)) in enumerate(zip(conversations(7), variants))
    ]


@pytest.fixture(scope="module")
def plain(folder):
    return generate(configure(folder), mixed_requests())


@pytest.mark.parametrize("pool", [{"page_size": 16}, {"page_size": 4, "max_total_tokens": 300, "chunk": 48}], ids=str)
def test_output_is_that_of_plain_decoding(folder, with_drafts, plain, pool):
    found = generate(with_drafts(configure(folder, **pool)), mixed_requests())
    assert list(map(summary, found)) == list(map(summary, plain))
    for rows, expected in zip(found, plain):
        logprobs = [[entry.logprob for row in each for entry in row.logprobs or []] for each in (rows, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    accepting = [any(row.verified and len(row.token_ids) > 1 for row in rows) for rows in found]
    assert sum(accepting[:4]) >= 3 and any(accepting[4:]), "too few drafts were accepted to show anything"


@pytest.mark.gpu
def test_greedy_output_in_half_precision_is_nearly_transformers(folder, with_drafts):
    reference, requests = load_reference(folder), conversations(12, temperature=0, logit_bias=FAVOURED)
    found = generate(with_drafts(configure(folder, "bfloat16")), requests)
    for request, output in zip(requests, map(tokens_of, found)):
        logits = reference(torch.tensor([request.token_ids + output[:-1]])).logits[0, -len(output) :].detach()
        logits[:, FEW] += 9
        assert (logits.amax(1) - logits[range(len(output)), output]).max() < 0.5
    assert max(len(row.token_ids) for rows in found for row in rows) > 2


@pytest.mark.parametrize("with_drafts", [("eagle3", 3, 3, 10)], indirect=True)
def test_request_that_ends_early_leaves_its_neighbours_unchanged(folder, with_drafts):
    config = configure(folder, chunk=120, disable_cuda_graph=False)
    plain_runner, runner = ModelRunner(config), ModelRunner(with_drafts(config))
    requests = [GenerateRequest(i, [i + 1] * 9, Sampling(12, seed=i, logit_bias=FAVOURED)) for i in range(7)]
    alone = [generate(config, [request], plain_runner)[0] for request in requests]
    runs = [row.token_ids for row in generate(config, requests[3:4], runner)[0]]
    inside = next(sum(map(len, runs[:i])) + 1 for i, run in enumerate(runs) if len(run) > 1)
    first, long = tokens_of(alone[3])[0], GenerateRequest(9, list(range(300)), Sampling(2))
    endings = [({"max_tokens": 1}, 1), ({"stop_token_ids": (first,)}, 1), ({"max_tokens": inside}, inside), ({}, None)]
    for changes, length in endings:
        sampling = Sampling(**{"max_tokens": 12, "seed": 3, "logit_bias": FAVOURED} | changes)
        batch = [*requests[:3], GenerateRequest(3, requests[3].token_ids, sampling), *requests[4:]]
        for beside in [], [long]:
            found = generate(config, batch, runner, [[Submit(batch + beside)], [] if length else [Abort([3])]])
            assert tokens_of(found.pop(3)) == tokens_of(alone[3])[: length or 0]
            assert list(map(summary, found)) == list(map(summary, alone[:3] + alone[4:]))


@pytest.mark.parametrize("with_drafts", [("eagle3", 2, 3, 7)], indirect=True)
def test_samples_follow_the_targets_distribution(folder, with_drafts):
    prompt, count, reference = [5, 6, 7], 480, load_reference(folder)
    bias = dict.fromkeys(FEW[:3], 30.0)
    requests = [GenerateRequest(i, prompt, Sampling(4, temperature=2.0, seed=i, logit_bias=bias)) for i in range(count)]
    found = generate(with_drafts(configure(folder)), requests, turns=[[Submit(requests)]])
    assert sum(len(row.token_ids) > 1 for rows in found for row in rows) > count / 4
    texts = torch.cartesian_prod(*[torch.tensor(FEW[:3])] * 3)
    logits = reference(torch.cat([torch.tensor(prompt).expand(27, -1), texts], 1)).logits[:, 2:5, FEW[:3]].detach()
    expected = count * (logits / 2).softmax(-1).gather(2, texts[..., None] - FEW[0]).prod(1).flatten()
    seen = torch.tensor([sum(tokens_of(rows)[:3] == text for rows in found) for text in texts.tolist()])
    statistic = ((seen - expected) ** 2 / expected).sum()
    assert seen.sum() == count and torch.special.gammaincc(torch.tensor(13.0), statistic / 2) > 1e-3


def assert_head_gives_the_logits_of_its_layout(folder, tmp_path, monkeypatch, name, width):
    layout, calls, branch = LAYOUTS[name], [], banyan_kernel.branch
    tensors, target = write_head(tmp_path, layout, HIDDEN, VOCAB_SIZE), load_reference(folder)
    vocabulary = torch.arange(len(tensors.get("d2t", range(VOCAB_SIZE)))) + tensors.get("d2t", 0)
    few = vocabulary[:3].tolist()

    def record(logits, columns, slots, beam, level):
        calls.append([level, *(x.clone() for x in (logits, columns, beam.slots, slots.settings, *slots.trees))])
        logits[:, :3] += 9
        branch(logits, columns, slots, beam, level)

    config = configure(folder, chunk=16, page_size=4, disable_cuda_graph=True)
    config = speculating(config, layout.algorithm, tmp_path, 3, width, 7, speculative_output_matrix="exact")
    runner = ModelRunner(config)
    monkeypatch.setattr(banyan_kernel, "branch", record)
    request = GenerateRequest(0, list(range(50, 91)), Sampling(16, seed=1, logit_bias=dict.fromkeys(few, 9.0)))
    [rows] = generate(config, [request], runner)
    text = request.token_ids + tokens_of(rows)
    assert len(calls) >= 6 and max(len(row.token_ids) for row in rows) > 1
    for level, logits, columns, [slot], settings, tokens, skips in calls:
        assert columns.tolist() == vocabulary.tolist()
        nodes = range(width * (level - 1) + 1, width * level + 1) if level else [0]
        for node, found in zip(nodes, logits.cpu()):
            drafts = tokens[slot, [*ancestors(node, int(skips[slot, node])), node][1:]].tolist() if node else []
            expected = draft_logits(layout, tensors, target, text[: settings[slot, Setting.LENGTH] + 1], drafts)
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", LAYOUTS)
def test_served_head_gives_the_logits_of_its_layout(folder, tmp_path, monkeypatch, name):
    assert_head_gives_the_logits_of_its_layout(folder, tmp_path, monkeypatch, name, width=2)


def test_eagle3_head_drafts_chains_from_recurrent_layers(tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 7, "layer_types": HYBRID["layer_types"] * 2 + ["full_attention"]}
    folder = write_checkpoint(tmp_path / "model", "qwen3_5_text", **HYBRID | layers, hidden_size=HIDDEN)
    assert_head_gives_the_logits_of_its_layout(folder, tmp_path, monkeypatch, "eagle3", width=1)


@pytest.mark.parametrize(
    ("algorithm", "hidden", "changes", "message"),
    [
        ("EAGLE3", 64, {}, "hidden size of 64, and the model's is 128"),
        ("EAGLE3", HIDDEN, {"vocab_size": 999}, "vocabulary size of 999, and the model's is 320"),
        ("EAGLE3", HIDDEN, {"draft_vocab_size": 150}, r"lm_head.weight is \[200, 128\] instead of \[150, 128\]"),
        (
            "EAGLE3",
            HIDDEN,
            {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]},
            r"layers \[3, 17, 30\], and the model has 7",
        ),
        ("EAGLE3", HIDDEN, {"fc_norm": True}, "Missing: fc_norm.0.weight"),
        ("EAGLE", HIDDEN, {}, "is for --speculative-algorithm EAGLE3"),
    ],
)
def test_head_that_does_not_fit_is_refused(folder, tmp_path, algorithm, hidden, changes, message):
    write_head(tmp_path, LAYOUTS["eagle3"], hidden, VOCAB_SIZE)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(StartupError, match=message):
        ModelRunner(speculating(configure(folder), algorithm, tmp_path))


@pytest.mark.gpu
def test_drafts_are_accepted_over_an_fp8_cache(folder, with_drafts):
    config = with_drafts(configure(folder, "bfloat16", kv_cache_dtype="fp8"))
    requests = [GenerateRequest(i, FEW * (9 + i), Sampling(30, temperature=0, logit_bias=FAVOURED)) for i in range(4)]
    outputs = generate(config, requests)
    assert all(len(tokens_of(rows)) == 30 for rows in outputs)
    assert max(len(row.token_ids) for rows in outputs for row in rows) > 1
