"""Gemma 4's assistant computes what transformers' does, on the model's own KV, and changes no output."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import banyan_kernel
from banyan import Engine
from banyan.distributed.groups import ALONE
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.runner.outline import outline
from banyan.settings.command_line import Parser
from banyan.settings.config import SpeculationConfig, StartupError
from banyan.settings.flags import build_config
from banyan_kernel.slots import Setting, ancestors
from banyan_kernel.weights import Int4
from checkpoints import load_reference, write_checkpoint
from models.variants import VARIANTS
from runner.assistants import CLUSTERED, change_config, run_assistant, write_assistant
from runner.driving import configure, generate, tokens_of
from runner.heads import LAYOUTS, write_head
from runner.test_draft_layer import FEW, accept_length, toy_texts

SMALL, LARGE = "gemma 4, shared KV, per-layer embeddings", "gemma 4, keys as values"
TOKEN_ORDER = "masked_embedding.token_ordering"


def write_pair(folder, variant, **own):
    """Returns the model and its assistant, which lies inside the model's folder."""
    family, settings = VARIANTS[variant]
    model = load_reference(write_checkpoint(folder, family, **settings))
    return model, write_assistant(folder / "assistant", settings, **own)


def assisted(config, *tree, algorithm=None, **settings):
    """Only the assistant drafts, and in every step."""
    speculation = SpeculationConfig(
        algorithm,
        f"{config.model.model_path}/assistant",
        *tree,
        disable_adaptive_speculation=True,
        disable_speculative_copying=True,
        **settings,
    )
    return replace(config, speculation=speculation)


def record_drafts(monkeypatch, favours_few=False):
    """The list that each level of drafts is added to."""
    calls, branch = [], banyan_kernel.branch

    def record(logits, columns, slots, beam, level):
        calls.append([level, *(x.clone() for x in (logits, beam.slots, slots.settings, *slots.trees))])
        if favours_few:  # as the request does, so that some are accepted
            logits[:, : len(FEW)] = logits.max() + 9 - torch.arange(len(FEW), device=logits.device)
        branch(logits, columns, slots, beam, level)

    monkeypatch.setattr(banyan_kernel, "branch", record)
    return calls


@torch.no_grad()
def assert_drafts_like(model, assistant, calls, text, width):
    for level, logits, [slot, *_], settings, tokens, skips in calls:
        nodes = range(width * (level - 1) + 1, width * level + 1) if level else [0]
        for node, found in zip(nodes, logits.cpu()):
            drafts = tokens[slot, [*ancestors(node, int(skips[slot, node])), node][1:]].tolist() if node else []
            known = text[: settings[slot, Setting.LENGTH] + 1]
            expected = run_assistant(model, assistant, torch.tensor([known]), torch.tensor([drafts]).long())[0, -1]
            is_open = expected > expected.min() if assistant.masked_embedding else torch.ones_like(found).bool()
            assert torch.equal(found > -1e4, is_open)
            torch.testing.assert_close(found[is_open], expected[is_open], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "variant, own, width",
    [
        (SMALL, CLUSTERED, 1),
        (LARGE, {}, 2),
        pytest.param(SMALL, CLUSTERED | {"tie_word_embeddings": False}, 2, marks=pytest.mark.slow),
    ],
)
def test_assistant_gives_the_logits_of_transformers(tmp_path, monkeypatch, variant, own, width):
    """After a prompt in chunks, behind a cached prefix, and after steps that accept drafts. Old windows are freed."""
    model, assistant = write_pair(tmp_path, variant, **own)
    config = configure(tmp_path, chunk=16, page_size=4, disable_cuda_graph=True)
    config = assisted(config, 3, width, 7, speculative_output_matrix="exact")
    runner = ModelRunner(config)
    assert runner.pool.layout.windows and runner.pool.layout.draft is None
    calls = record_drafts(monkeypatch, favours_few=True)
    first, again = (GenerateRequest(i, list(range(50, 91)), Sampling(9, seed=1, logit_bias=FEW)) for i in range(2))
    rows, rows_again = generate(config, [first, again], runner, [[Submit([first])], *[[]] * 20, [Submit([again])]])
    assert tokens_of(rows) == tokens_of(rows_again) and rows_again[0].opening.cached_tokens == 40
    assert len(calls) >= 12 and max(len(row.token_ids) for row in rows) > 1
    assert_drafts_like(model, assistant, calls, first.token_ids + tokens_of(rows), width)


def test_assistant_reads_an_fp8_cache_with_the_models_scales(tmp_path, monkeypatch):
    """Scales that are powers of two change no rounding, so they change no draft either."""
    write_pair(tmp_path, LARGE)
    calls, request = record_drafts(monkeypatch), GenerateRequest(0, list(range(20)), Sampling(3, temperature=0))

    def first_draft():
        config = assisted(configure(tmp_path, kv_cache_dtype="fp8", disable_cuda_graph=True))
        runner = ModelRunner(config)
        calls.clear()
        generate(config, [request], runner)
        return calls[0][1][0]

    unscaled = first_draft()
    scales = {"k_scale": torch.tensor(0.25), "v_scale": torch.tensor(0.5)}
    scales = {f"model.layers.{layer}.self_attn.{name}": x.clone() for layer in (1, 2) for name, x in scales.items()}
    save_file(load_file(tmp_path / "model.safetensors") | scales, tmp_path / "model.safetensors")
    torch.testing.assert_close(first_draft(), unscaled, atol=0.05, rtol=0)


def test_4_bit_copy_is_of_the_assistants_own_output_matrix(tmp_path):
    _, assistant = write_pair(tmp_path, LARGE)
    config = assisted(configure(tmp_path, disable_cuda_graph=True), speculative_output_matrix="int4")
    output = ModelRunner(config).loaded.speculation.head.output
    states = torch.randn(100, 32, generator=torch.Generator().manual_seed(0))
    assert isinstance(output.weight, Int4)
    found = output(states.to(output.exact)).argmax(1).cpu()
    assert (found == assistant.lm_head(states).argmax(1)).sum() >= 95


def train(model, assistant, steps):
    """The model learns the next token. The assistant learns three more, from one place in each text."""
    optimizer = torch.optim.Adam([*model.parameters(), *assistant.parameters()], lr=3e-3)
    for step in range(steps):
        texts, known = toy_texts(32, 28), 6 + step % 18
        drafted = run_assistant(model, assistant, texts[:, :known], texts[:, known : known + 2])
        loss = F.cross_entropy(drafted.mT, texts[:, known : known + 3])
        loss += F.cross_entropy(model(texts[:, :23], use_cache=False).logits[:, 1:].mT, texts[:, 2:24])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.slow
def test_trained_assistant_is_accepted_with_the_plain_answer(tmp_path):
    """The last token alone does not tell the next, so the assistant has to use the model's states or its KV."""
    torch.manual_seed(0)
    model, assistant = write_pair(tmp_path, LARGE)
    train(model, assistant, steps=400)
    model.save_pretrained(tmp_path)
    assistant.save_pretrained(tmp_path / "assistant")
    texts = toy_texts(6, 24).tolist()
    requests = [GenerateRequest(i, text[:6], Sampling(18, temperature=0)) for i, text in enumerate(texts)]
    config = configure(tmp_path, chunk=16, page_size=4, cuda_graph_max_bs=8)
    found = generate(assisted(config), requests)
    assert list(map(tokens_of, found)) == list(map(tokens_of, generate(config, requests))) == [x[6:] for x in texts]
    assert accept_length(found) > 2.5


@pytest.mark.slow
def test_engine_drafts_with_an_assistant_that_only_its_path_names(tmp_path):
    write_pair(tmp_path, LARGE)
    flags = {"speculative_draft_model_path": tmp_path / "assistant", "disable_adaptive_speculation": True}
    with Engine(tmp_path, max_total_tokens=512, **flags) as engine:
        reply = engine.generate("Hello", {"max_new_tokens": 8, "ignore_eos": True})
        assert reply["meta_info"]["spec_verify_ct"] > 0
        assert engine.server_info()["speculative_algorithm"] == "FROZEN_KV_MTP"


@pytest.mark.gpu
@pytest.mark.parametrize("variant, own", [(SMALL, CLUSTERED | {"centroid_intermediate_top_k": 18}), (LARGE, {})])
def test_graphs_draft_as_eager_steps_do(tmp_path, variant, own):
    write_pair(tmp_path, variant, **own)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(60, temperature=9, seed=i)) for i in range(4)]
    captured = generate(assisted(configure(tmp_path, cuda_graph_max_bs=16)), requests)
    eager = generate(assisted(configure(tmp_path, disable_cuda_graph=True)), requests)
    assert list(map(tokens_of, captured)) == list(map(tokens_of, eager))
    assert accept_length(captured) == accept_length(eager) > 1.5  # so hot a draw is mostly noise, which drafts share


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    write_pair(folder, SMALL, **CLUSTERED)
    return folder


def outlined(*flags):
    """What the flags would load, without a weight."""
    config = build_config(Parser().read(list(map(str, flags))))
    return outline(config, ALONE, torch.device("cpu"), with_tower=False)


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-draft-model-path PATH",
        "--speculative-algorithm NEXTN --speculative-draft-model-path PATH",
        "--speculative-algorithm EAGLE --speculative-draft-model-path PATH",
        "--speculative-algorithm FROZEN_KV_MTP --speculative-draft-model-path PATH",
        '--speculative-config {"model":"PATH","num_speculative_tokens":3}',
        '--speculative-config {"method":"mtp","model":"PATH"}',
    ],
)
def test_assistant_is_recognised_under_each_spelling(pair, flags):
    speculation = outlined("--model", pair, *flags.replace("PATH", f"{pair}/assistant").split()).speculation
    assert speculation.algorithm == "FROZEN_KV_MTP" and speculation.trees[0] == (3, 1, 4)


def test_assistant_reads_the_last_layer_of_each_type_in_a_deeper_model(tmp_path):
    family, settings = VARIANTS[LARGE]
    layers = {"num_hidden_layers": 9, "layer_types": settings["layer_types"] * 3}
    write_checkpoint(tmp_path, family, **settings | layers)
    write_assistant(tmp_path / "assistant", settings)
    head = outlined("--model", tmp_path, "--spec-model", tmp_path / "assistant").speculation.head
    assert [cache.shares for cache in head.caches] == [7, 7, 8]


def test_outline_counts_the_assistants_weights_and_no_more_kv(pair):
    plain, drafting = outlined("--model", pair), outlined("--model", pair, "--spec-model", pair / "assistant")
    stored = load_file(pair / "assistant/model.safetensors")
    del stored[TOKEN_ORDER]
    assert drafting.weight_bytes - plain.weight_bytes == sum(x.nbytes for x in stored.values())
    layouts = [loaded.cache_layout(configure(pair), torch.device("cpu")) for loaded in (plain, drafting)]
    assert layouts[0].page_bytes == layouts[1].page_bytes


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"backbone_hidden_size": 80}, "hidden size of 80, and the model's is 64"),
        ({"text": {"vocab_size": 400}}, "vocabulary size of 400"),
        ({"text": {"num_key_value_heads": 1}}, "KV head count of 1, and the model's is 2"),
        ({"text": {"head_dim": 8}}, "head size of 8"),
        ({"num_centroids": 7}, "num_centroids is 7"),
    ],
)
def test_assistant_that_does_not_fit_is_refused(pair, tmp_path, changes, cause):
    shutil.copy(pair / "assistant/config.json", tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=cause):
        outlined("--model", pair, "--spec-model", tmp_path)


def test_wrong_pairings_are_refused(pair, tmp_path):
    assistant = "--spec-model", pair / "assistant"
    with pytest.raises(StartupError, match="the model is not a Gemma 4"):
        outlined("--model", write_checkpoint(tmp_path / "llama"), *assistant)
    with pytest.raises(StartupError, match="--pp-size with --speculative-algorithm"):
        outlined("--model", pair, *assistant, "--pp-size", 2, "--pp-layer-partition", "1,4")
    write_head(tmp_path / "eagle", LAYOUTS["eagle3"], 64, 320)
    with pytest.raises(StartupError, match="not Gemma 4's assistant. An EAGLE head needs"):
        outlined("--model", pair, "--speculative-algorithm", "NEXTN", "--spec-model", tmp_path / "eagle")


def test_unreadable_path_stops_the_start_only_if_an_algorithm_needs_it(pair, tmp_path, caplog):
    stale = SpeculationConfig(speculative_draft_model_path=str(tmp_path))
    config = replace(configure(pair), speculation=stale)
    assert ModelRunner(config).loaded.speculation.algorithm is None
    assert "It has no config.json. It is left out" in caplog.text
    with pytest.raises(StartupError, match="It has no config.json"):
        ModelRunner(replace(config, speculation=replace(stale, speculative_algorithm="EAGLE3")))


def test_damaged_token_order_is_refused(pair, tmp_path):
    folder = shutil.copytree(pair, tmp_path / "pair")
    tensors = load_file(pair / "assistant/model.safetensors")
    order = tensors.pop(TOKEN_ORDER)
    for stored, cause in ({}, "it needs a masked_embedding"), ({TOKEN_ORDER: order + 1}, "leads outside"):
        save_file(tensors | stored, folder / "assistant/model.safetensors")
        with pytest.raises(StartupError, match=cause):
            ModelRunner(assisted(configure(folder)))
