"""NEXTN: a checkpoint's own draft layer computes what transformers' does, and changes no output."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import banyan_kernel
from banyan.models.load import load_model
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError
from banyan.speculative.mtp import load_mtp_head
from banyan_kernel.slots import Setting, ancestors
from checkpoints import write_checkpoint
from models.variants import VARIANTS
from runner.draft_layers import as_multimodal, read_model, run_layer, save, write_model
from runner.driving import configure, generate, tokens_of
from weights.writers import fp8_block, modelopt_nvfp4, quantize_checkpoint, unstack_experts

RECURRENT = ["qwen3.5, tied, two taps", "qwen3.5-moe", "qwen3-next, a dense layer", "nemotron-h, latent experts"]
KINDS = ["deepseek v3", "glm-4.5, groups, qk norm", "glm-4.7-flash", *RECURRENT]
FEW = {0: 9.0, 1: 9.0, 2: 9.0}


@torch.no_grad()
def draft_logits(model, layer, text, drafts):
    """Each place joins the state there with the next token. A draft's state is the layer's own output."""
    states = model.model(torch.tensor([text[:-1]])).last_hidden_state
    for count in range(len(drafts) + 1):
        output = run_layer(model, layer, torch.tensor([text[1:] + drafts[:count]]), states)
        states = torch.cat([states, output[:, -1:]], 1)
    return model.lm_head(states[0, -1])


def drafting(config, *tree, **settings):
    """With the layer alone, so that what is accepted is its doing."""
    speculation = SpeculationConfig("NEXTN", None, *tree, disable_speculative_copying=True, **settings)
    return replace(config, speculation=speculation)


def accept_length(outputs):
    runs = [len(row.token_ids) for rows in outputs for row in rows if row.verified]
    return sum(runs) / len(runs)


def assert_drafts_like(model, layer, folder, monkeypatch, width):
    """Every draft's logits, after a prompt in chunks and after steps that accept drafts."""
    calls, branch = [], banyan_kernel.branch

    def record(logits, columns, slots, beam, level):
        calls.append([level, *(x.clone() for x in (logits, beam.slots, slots.settings, *slots.trees))])
        logits[:, : len(FEW)] += 9
        branch(logits, columns, slots, beam, level)

    config = configure(folder, chunk=16, page_size=4, disable_cuda_graph=True)
    runner = ModelRunner(drafting(config, 3, width, 7, speculative_output_matrix="exact"))
    monkeypatch.setattr(banyan_kernel, "branch", record)
    request = GenerateRequest(0, list(range(50, 91)), Sampling(18, seed=1, logit_bias=FEW))
    [rows] = generate(config, [request], runner)
    text = request.token_ids + tokens_of(rows)
    assert len(calls) >= 6 and max(len(row.token_ids) for row in rows) > 1
    for level, logits, [slot], settings, tokens, skips in calls:
        nodes = range(width * (level - 1) + 1, width * level + 1) if level else [0]
        for node, found in zip(nodes, logits.cpu()):
            drafts = tokens[slot, [*ancestors(node, int(skips[slot, node])), node][1:]].tolist() if node else []
            expected = draft_logits(model, layer, text[: settings[slot, Setting.LENGTH] + 1], drafts)
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_draft_layer_gives_the_logits_of_transformers_layer(tmp_path, monkeypatch, kind):
    model, layer = write_model(tmp_path, kind)
    assert_drafts_like(model, layer, tmp_path, monkeypatch, width=1 if kind in RECURRENT else 2)


def test_nemotron_draft_layer_has_the_blocks_of_its_pattern(tmp_path, monkeypatch):
    model, layer = write_model(tmp_path, "nemotron-h", mtp_hybrid_override_pattern="*-E")
    keys = json.loads((tmp_path / "config.json").read_text())
    del keys["mtp_layers_block_type"]
    (tmp_path / "config.json").write_text(json.dumps(keys | {"mtp_hybrid_override_pattern": "*-E"}))
    assert_drafts_like(model, layer, tmp_path, monkeypatch, width=1)

    (tmp_path / "config.json").write_text(json.dumps(keys | {"mtp_hybrid_override_pattern": "M*"}))
    assert load_model(configure(tmp_path).model, torch.device("cpu")).spec.draft_layer is None


def test_draft_layer_of_a_multimodal_checkpoint_in_fp8_blocks(tmp_path, monkeypatch):
    """Blocks this small are expanded as they load, so the reference is exact."""
    source = tmp_path / "source"
    write_model(source, "qwen3.5-moe")
    unstack_experts(source / "model.safetensors")
    quantized, expanded = quantize_checkpoint(source, tmp_path, fp8_block(16, 16))
    as_multimodal(quantized)
    assert_drafts_like(*read_model(expanded), quantized, monkeypatch, width=1)


@pytest.mark.parametrize("writer", [fp8_block(), pytest.param(modelopt_nvfp4(), marks=pytest.mark.slow)])
def test_draft_layer_is_held_quantized_beside_a_plain_fc(tmp_path, writer):
    source = tmp_path / "source"
    wide = dict.fromkeys(["hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 256)
    write_model(source, "qwen3.5-moe", copying=True, head_dim=64, linear_value_head_dim=32, **wide)
    unstack_experts(source / "model.safetensors")
    quantized, _ = quantize_checkpoint(source, tmp_path, writer)
    config = configure(quantized, disable_cuda_graph=True)
    held = load_mtp_head(config.model, load_model(config.model, torch.device("cpu"))).parameters.quantized
    names = {name for matmul in held for matrix in matmul.matrices for name in matrix}
    assert {"mtp.layers.0.self_attn.q_proj.weight", "mtp.layers.0.mlp.experts.5.down_proj.weight"} <= names
    assert "mtp.fc.weight" not in names

    requests = [GenerateRequest(0, list(range(20)), Sampling(13, temperature=0))]
    found = generate(drafting(config), requests)
    assert list(map(tokens_of, found)) == list(map(tokens_of, generate(config, requests)))
    assert accept_length(found) > 2.5


@pytest.mark.parametrize("kind", KINDS[:2])
def test_drafts_are_accepted_and_the_output_is_that_of_plain_decoding(tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    config = configure(tmp_path, chunk=24, page_size=8, cuda_graph_max_bs=16)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(20, temperature=i / 2, seed=i)) for i in range(3)]
    plain = list(map(tokens_of, generate(config, requests)))
    assert len(set(plain[0])) > 3, "a text that repeats one token shows little"
    for tree in (), (3, 3, 8):
        found = generate(drafting(config, *tree), requests)
        assert list(map(tokens_of, found)) == plain
        assert accept_length(found) > 2.5


@pytest.mark.parametrize(
    "kind", [RECURRENT[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in [*RECURRENT[1:], "glm-4.7-flash"])]
)
def test_conversation_in_chunks_resumes_under_drafts_with_the_plain_answer(tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    config = configure(tmp_path, chunk=13, page_size=4, cuda_graph_max_bs=8)
    plain = configure(tmp_path, disable_cuda_graph=True)
    plain = replace(plain, scheduler=replace(plain.scheduler, disable_radix_cache=True))
    first = GenerateRequest(0, list(range(31)), Sampling(22, temperature=1, seed=0))
    [answer] = map(tokens_of, generate(plain, [first]))
    history = first.token_ids + answer
    seconds = [GenerateRequest(i, history + [40 + i] * 15, Sampling(20, temperature=i - 1, seed=i)) for i in (1, 2)]
    expected = [answer, *map(tokens_of, generate(plain, seconds))]

    turns = [[Submit([first])], *[[]] * 30, [Submit(seconds)]]
    found = generate(drafting(config), [first, *seconds], turns=turns)
    assert list(map(tokens_of, found)) == expected
    assert all(rows[0].opening.cached_tokens >= 48 for rows in found[1:])
    assert accept_length(found) > 2.5


def toy_texts(count, length):
    """Two of ten tokens at random, and from there on each is the sum of the last two."""
    tokens = list(torch.randint(10, (2, count)))
    while len(tokens) < length:
        tokens.append((tokens[-2] + tokens[-1]) % 10)
    return torch.stack(tokens, 1)


def train(model, layer, steps):
    """The model learns the next token, and the layer the one after, from the model's states and from its own."""
    optimizer = torch.optim.Adam([*model.parameters(), *layer.parameters()], lr=3e-3)
    for _ in range(steps):
        texts = toy_texts(16, 24)
        states = [model.model(texts[:, :-1], use_cache=False).last_hidden_state]
        for depth in 1, 2:
            states.append(run_layer(model, layer, texts[:, depth:-1], states[-1][:, :-1]))
        losses = [F.cross_entropy(model.lm_head(x[:, 1:]).mT, texts[:, 2 + depth :]) for depth, x in enumerate(states)]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()


@pytest.mark.slow
def test_trained_draft_layer_of_a_recurrent_model_is_accepted(tmp_path):
    """The last token alone does not tell the next, so the layer has to use the states that it is given."""
    torch.manual_seed(0)
    model, layer = write_model(tmp_path, RECURRENT[0])
    train(model, layer, steps=250)
    save(tmp_path, model, layer)
    texts = toy_texts(6, 24).tolist()
    requests = [GenerateRequest(i, text[:6], Sampling(18, temperature=0)) for i, text in enumerate(texts)]
    config = configure(tmp_path, chunk=16, page_size=4, cuda_graph_max_bs=8)
    found = generate(drafting(config), requests)
    assert list(map(tokens_of, found)) == list(map(tokens_of, generate(config, requests))) == [x[6:] for x in texts]
    assert accept_length(found) > 2.5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_accepted_in_bfloat16(tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(40, temperature=0)) for i in range(4)]
    found = generate(drafting(configure(tmp_path, "bfloat16", cuda_graph_max_bs=16)), requests)
    assert accept_length(found) > 2.5


def test_model_without_a_draft_layer_is_refused(tmp_path):
    family, settings = VARIANTS[KINDS[0]]
    with pytest.raises(StartupError, match=r"saved without it \(model.layers.2"):
        ModelRunner(drafting(configure(write_checkpoint(tmp_path / "stripped", family, **settings))))
    family, settings = VARIANTS[RECURRENT[0]]
    with pytest.raises(StartupError, match=r"saved without it \(mtp\."):
        ModelRunner(drafting(configure(write_checkpoint(tmp_path / "stripped qwen", family, **settings))))
    disowned = write_checkpoint(tmp_path / "none", family, **settings, mtp_num_hidden_layers=0)
    with pytest.raises(StartupError, match="NEXTN with a model without a built-in draft layer"):
        ModelRunner(drafting(configure(disowned)))
    with pytest.raises(StartupError, match="NEXTN with a model without a built-in draft layer"):
        ModelRunner(drafting(configure(write_checkpoint(tmp_path / "llama"))))
