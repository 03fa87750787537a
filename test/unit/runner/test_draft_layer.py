"""NEXTN: a checkpoint's own draft layer computes what transformers' does, and changes no output."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

import banyan_kernel
from banyan.protocol.messages import GenerateRequest, Sampling
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig, StartupError
from banyan_kernel.slots import Setting, ancestors
from checkpoints import load_reference, randomize, write_checkpoint
from models.variants import VARIANTS
from runner.driving import configure, generate, tokens_of

KINDS = ["deepseek v3", "glm-4.5, groups, qk norm"]
FEW = {0: 9.0, 1: 9.0, 2: 9.0}


def write_model(folder, kind, copying=False):
    """Adds transformers' draft layer to a checkpoint, under the published names. Returns the model and the layer.

    With `copying`, blocks add little to the stream and the draft layer passes the embedding on. So both the model and
    the layer go mostly by the last token, and agree.
    """
    family, settings = VARIANTS[kind]
    model = load_reference(write_checkpoint(folder, family, original_format=False, **settings))
    last, index = model.model.layers[-1], len(model.model.layers)
    layer = MtpLayer(model.config, type(last), type(last.input_layernorm), index - 1).eval()
    for parameter in layer.parameters():
        parameter.data.fill_(parameter.ndim == 1)
    randomize(layer, seed=1)
    if copying:
        for name, parameter in [*model.named_parameters(), *layer.named_parameters()]:
            if "o_proj" in name or "down_proj" in name:
                parameter.data *= 0.003
        layer.enorm.weight.data.fill_(1)
        layer.eh_proj.weight.data = torch.eye(*layer.eh_proj.weight.shape)
        layer.post_norm.weight.data = model.model.norm.weight.data.clone()
        model.save_pretrained(folder, save_original_format=False)
    own = {
        k.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): x for k, x in layer.state_dict().items()
    }
    own |= {"embed_tokens.weight": model.model.embed_tokens.weight, "shared_head.head.weight": model.lm_head.weight}
    path = folder / "model.safetensors"
    save_file(load_file(path) | {f"model.layers.{index}.{name}": x.detach().clone() for name, x in own.items()}, path)
    return model, layer


@torch.no_grad()
def draft_logits(model, layer, text, drafts):
    """Each place joins the state there with the next token. A draft's state is the layer's own output."""
    states = model.model(torch.tensor([text[:-1]])).last_hidden_state
    for count in range(len(drafts) + 1):
        embedded = model.model.embed_tokens(torch.tensor([text[1:] + drafts[:count]]))
        positions = torch.arange(1, embedded.shape[1] + 1)[None]
        causal = torch.full((1, 1, embedded.shape[1], embedded.shape[1]), -torch.inf).triu(1)
        output = layer(embedded, states, model.model.rotary_emb(embedded, positions), causal, positions, None)
        states = torch.cat([states, output[:, -1:]], 1)
    return model.lm_head(states[0, -1])


def drafting(config, *tree):
    return replace(config, speculation=SpeculationConfig("NEXTN", None, *tree))


@pytest.mark.parametrize("kind", KINDS)
def test_draft_layer_gives_the_logits_of_transformers_layer(tmp_path, monkeypatch, kind):
    (model, layer), calls, branch = write_model(tmp_path, kind), [], banyan_kernel.branch

    def record(logits, columns, slots, beam, level):
        calls.append([level, *(x.clone() for x in (logits, beam.slots, slots.settings, *slots.trees))])
        logits[:, : len(FEW)] += 9
        branch(logits, columns, slots, beam, level)

    config = configure(tmp_path, chunk=16, page_size=4, disable_cuda_graph=True)
    runner = ModelRunner(drafting(config, 3, 2, 7))
    monkeypatch.setattr(banyan_kernel, "branch", record)
    request = GenerateRequest(0, list(range(50, 91)), Sampling(12, seed=1, logit_bias=FEW))
    [rows] = generate(config, [request], runner)
    text = request.token_ids + tokens_of(rows)
    assert len(calls) >= 6 and max(len(row.token_ids) for row in rows) > 1
    for level, logits, [slot], settings, tokens, skips in calls:
        for node, found in zip([2 * level - 1, 2 * level] if level else [0], logits.cpu()):
            drafts = tokens[slot, [*ancestors(node, int(skips[slot, node])), node][1:]].tolist() if node else []
            expected = draft_logits(model, layer, text[: settings[slot, Setting.LENGTH] + 1], drafts)
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_accepted_and_the_output_is_that_of_plain_decoding(tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    config = configure(tmp_path, chunk=24, page_size=8, cuda_graph_max_bs=16)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(20, temperature=i / 2, seed=i)) for i in range(3)]
    plain = list(map(tokens_of, generate(config, requests)))
    assert len(set(plain[0])) > 3, "a text that repeats one token shows little"
    for tree in (), (3, 3, 8):
        found = generate(drafting(config, *tree), requests)
        assert list(map(tokens_of, found)) == plain
        runs = [len(row.token_ids) for rows in found for row in rows if row.verified]
        assert sum(runs) / len(runs) > 2.5


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_accepted_in_bfloat16(tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(40, temperature=0)) for i in range(4)]
    found = generate(drafting(configure(tmp_path, "bfloat16", cuda_graph_max_bs=16)), requests)
    runs = [len(row.token_ids) for rows in found for row in rows if row.verified]
    assert sum(runs) / len(runs) > 2.5


def test_model_without_a_draft_layer_is_refused(tmp_path):
    family, settings = VARIANTS[KINDS[0]]
    with pytest.raises(StartupError, match=r"saved without it \(model.layers.2"):
        ModelRunner(drafting(configure(write_checkpoint(tmp_path / "stripped", family, **settings))))
    with pytest.raises(StartupError, match="NEXTN with a model without a built-in draft layer"):
        ModelRunner(drafting(configure(write_checkpoint(tmp_path / "llama"))))
