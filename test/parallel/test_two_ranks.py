"""Two real ranks over gloo, against transformers and against one rank. With a GPU, both run there and share it."""

from dataclasses import replace
from functools import partial
from unittest import mock

import msgspec
import pytest
import torch

from adapter_folders import write_adapter
from banyan.protocol.control import FromDisk, ReleaseMemory, ResumeMemory, StartProfile
from banyan.protocol.messages import GenerateRequest, Logprobs, RequestError, RequestExtras, Sampling
from banyan.runner import model_runner
from banyan.settings.config import ChatConfig, SpeculationConfig, TransferConfig
from checkpoints import VOCAB_SIZE, load_reference, write_checkpoint
from lora.test_adapted_experts import KINDS, write_adapted_mxfp4, write_adapters, write_variant
from lora.test_adapted_models import check, with_adapters
from lora.test_runner_updates import BOTH, PROMPT, Driver
from models.comparison import logprob_errors
from models.test_families import write_mxfp4
from models.test_text_parts import write_text_part
from models.variants import HYBRID, VARIANTS
from native_support import continuation
from parallel.ranks import started
from runner.assistants import CLUSTERED
from runner.draft_layers import write_model
from runner.driving import configure, generate, tokens_of
from runner.heads import LAYOUTS, write_head
from runner.test_assistant import LARGE, SMALL, assert_drafts_like, assisted, record_drafts, write_pair
from runner.test_draft_layer import drafting
from runner.test_groups import repeating_turns
from runner.test_speculation import FAVOURED, mixed_requests, speculating, summary
from transfer.test_pages import MODELS as MOVED
from transfer.test_pages import assert_prefixes_return
from vision.test_vision_models import TALL, TOLERANCE, WIDE, Rig, error
from vision_checkpoints import Reference, write_vision_checkpoint
from weights.test_quantized import FORMATS, MODELS
from weights.writers import quantize_checkpoint

slow = partial(pytest.param, marks=pytest.mark.slow)

BY_FAMILY = {family: name for name, (family, _) in VARIANTS.items()}
WITH_MORE_TO_CUT = [
    "llama, groups of 1, biases",
    "llama, groups of 4, tied",
    "mixtral, window",
    "nemotron-h, dense, biases",
    "nemotron-h",
    "minimax m2, one KV head",
    "deepseek v2, plain queries",
    "deepseek v3, halves turn, biases",
]


@pytest.fixture(scope="module")
def ranks():
    with started(2) as runners:
        yield runners


def errors(ranks, folder, variant, **sizes):
    family, settings = VARIANTS[variant]
    write_checkpoint(folder, family, **settings)
    return logprob_errors(folder, "float32", spread=partial(ranks, **sizes))


@pytest.mark.parametrize("variant", [*BY_FAMILY.values(), *WITH_MORE_TO_CUT])
def test_every_family_gives_transformers_logprobs_with_its_weights_split(ranks, tmp_path, variant):
    assert errors(ranks, tmp_path, variant, tp_size=2).max() < 1e-4


def test_a_gate_that_is_a_module_of_its_own_is_split_with_the_heads(ranks, tmp_path):
    reference = write_text_part(tmp_path, "muse glimmer")
    assert logprob_errors(tmp_path, "float32", reference, partial(ranks, tp_size=2)).max() < 1e-4


EXPERTS = {"tp_size": 2, "ep_size": 2}
DIVIDED = {"tp_size": 2, "attn_dp_size": 2}
OVERLAPPED = EXPERTS | DIVIDED | {"enable_two_batch_overlap": True}
SEQUENCES = {"tp_size": 2, "enable_sp_layernorm": True}
SHARED_KV = "gemma 4, shared KV, per-layer embeddings"
WAYS = {
    "mamba, experts without a gate": ("nemotron-h", EXPERTS),
    "latent experts": ("nemotron-h, latent experts", EXPERTS),
    "mamba, in stages": ("nemotron-h", {"pp_size": 2}),
    "experts beside an MLP": ("gemma 4, experts", EXPERTS),
    "experts beside an MLP, in two batches": ("gemma 4, experts", OVERLAPPED),
    "shared KV, heads split": (SHARED_KV, {"tp_size": 2}),
    "shared KV, in stages": (SHARED_KV, {"pp_size": 2, "pp_layer_partition": "1,4"}),
    "per-layer embeddings, sequences": (SHARED_KV, SEQUENCES),
    "experts, stacked with biases": ("gpt-oss", EXPERTS),
    "experts, numbered, one shared": ("qwen2-moe", EXPERTS),
    "divided attention": ("llama, groups of 1, biases", DIVIDED),
    "divided latent attention": ("deepseek v3", EXPERTS | DIVIDED),
    "two batches, latent": ("deepseek v3", OVERLAPPED),
    "two batches": ("qwen2-moe", OVERLAPPED),
    "divided attention, windows": ("gpt-oss", DIVIDED),
    "divided attention, recurrent": ("qwen3.5-moe", OVERLAPPED),
    "sequences, recurrent": ("qwen3-next, a dense layer", SEQUENCES),
    "sequences, output norms": ("gemma 3, two ropes", SEQUENCES),
    "sequences, layer norms": ("gpt-2", SEQUENCES),
    "sequences, latent": ("deepseek v3", SEQUENCES | EXPERTS),
    "stages of 2 and 1 layers, tied": ("gemma 3, two ropes", {"pp_size": 2}),
    "stages of 1 and 2 layers": ("gemma 3, two ropes", {"pp_size": 2, "pp_layer_partition": "1,2"}),
    "stages, dense and then sparse": ("deepseek v3", {"pp_size": 2}),
    "stages, learned positions": ("gpt-2, scale by layer", {"pp_size": 2}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_splitting_gives_transformers_logprobs(ranks, tmp_path, way):
    variant, sizes = WAYS[way]
    assert errors(ranks, tmp_path, variant, **sizes).max() < 1e-4


@pytest.mark.parametrize(
    "name, model, sizes",
    [
        ("gptq", "llama", {"tp_size": 2}),
        ("gptq, act-order", "experts", EXPERTS),
        ("awq", "fused", {"tp_size": 2}),
        ("modelopt nvfp4", "experts", {"tp_size": 2}),
        slow("modelopt nvfp4", "latent-experts", EXPERTS),
        slow("compressed nvfp4", "fused", {"tp_size": 2}),
        slow("compressed fp8, weights only", "llama", {"tp_size": 2}),
        slow("compressed int4", "experts", {"tp_size": 2}),
        slow("bitsandbytes nf4, nested", "llama", {"tp_size": 2}),
    ],
)
def test_quantized_weights_are_split_too(ranks, tmp_path, name, model, sizes):
    family, settings = MODELS[model]
    (tmp_path / "quantized").mkdir()
    plain = write_checkpoint(tmp_path / "plain", family, **settings)
    with mock.patch("torch.distributed.is_initialized", bool):  # or compressed-tensors would share out its work
        quantized, expanded = quantize_checkpoint(plain, tmp_path / "quantized", FORMATS[name][0])
    found = logprob_errors(quantized, "float32", load_reference(expanded), spread=partial(ranks, **sizes))
    assert found.max() < 1e-3


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, EXPERTS], ids=["by columns", "by experts"])
def test_mxfp4_experts_are_split_while_packed(ranks, tmp_path, sizes):
    reference = write_mxfp4(tmp_path, intermediate_size=160)  # five blocks, which two ranks share unevenly
    assert logprob_errors(tmp_path, "float32", reference, spread=partial(ranks, **sizes)).max() < 1e-4


@pytest.mark.parametrize("kind", ["deepseek v3", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_a_checkpoints_own_draft_layer_is_accepted_as_on_one_rank(ranks, tmp_path, kind):
    write_model(tmp_path, kind, copying=True)
    config = drafting(configure(tmp_path, chunk=24, page_size=8, cuda_graph_max_bs=16), 3, 3, 8)
    requests = [GenerateRequest(i, [*range(30), 40 + i], Sampling(20, temperature=i / 2, seed=i)) for i in range(2)]
    expected, (config, runners) = generate(config, requests), ranks(config, tp_size=2)
    runs = [
        [[row.token_ids for row in rows] for rows in each] for each in (expected, generate(config, requests, runners))
    ]
    assert runs[0] == runs[1] and max(map(len, runs[1][0])) > 2


@pytest.mark.parametrize(
    "variant, targets, sizes",
    [
        ("llama", ["embed_tokens", "k_proj", "o_proj", "up_proj", "down_proj", "lm_head"], {"tp_size": 2}),
        ("llama", ["embed_tokens", "q_proj", "down_proj", "lm_head"], {"pp_size": 2}),
        ("qwen3.5, biases", "all-linear", SEQUENCES),
    ],
    ids=["tensors", "stages", "sequences, recurrent"],
)
def test_adapters_give_pefts_logprobs(ranks, tmp_path, variant, targets, sizes):
    family, settings = VARIANTS[variant]
    model = write_checkpoint(tmp_path, family, **settings)
    oracles = {"a": write_adapter(model / "a", model, target_modules=targets), "": load_reference(model)}
    config, runners = ranks(with_adapters(model, ["a"]), **sizes)
    check(config, oracles, 3, runner=runners)


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, EXPERTS, slow(SEQUENCES | EXPERTS), slow({"pp_size": 2})], ids=str)
def test_adapters_on_experts_give_pefts_logprobs(ranks, tmp_path, sizes):
    oracles = write_adapters(write_variant(tmp_path, "qwen2-moe"), KINDS)
    config, runners = ranks(with_adapters(tmp_path, KINDS), **sizes)
    check(config, oracles, 5, runner=runners)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp_size": 2}, EXPERTS], ids=["by columns", "by experts"])
def test_adapters_on_mxfp4_experts_are_split_too(ranks, tmp_path, sizes):
    oracles = write_adapted_mxfp4(tmp_path)
    config, runners = ranks(with_adapters(tmp_path, ["a"]), **sizes)
    check(config, oracles, 2, runner=runners)


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
def test_new_weights_reach_every_rank_after_its_memory_was_released(ranks, tmp_path, sizes):
    before, after = (write_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    config, [runner] = ranks(configure(before, cuda_graph_max_bs=8), **sizes)
    driver = Driver(config, runner)
    assert driver.submit().run() == continuation(load_reference(before), PROMPT)
    driver.run(ReleaseMemory(BOTH), ResumeMemory(BOTH), FromDisk(str(after)))
    assert driver.submit().run() == continuation(load_reference(after), PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
@pytest.mark.parametrize("family", ["llava", "qwen2.5-vl"])
def test_images_give_transformers_logprobs(ranks, tmp_path, family, sizes):
    rig, prompt = Rig(write_vision_checkpoint(tmp_path, family)), ("Look at <image> and then at <image>.", [WIDE, TALL])
    (rig.config, rig.runner), reference = ranks(rig.config, **sizes), Reference(tmp_path)
    [request] = rig.requests(*prompt, scored=True)
    [rows] = rig.run([request])
    assert error(reference, reference.inputs(*prompt), request, rows) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("variant, sizes", [("llama", {"tp_size": 2}), ("mixtral, stacked experts", OVERLAPPED)])
def test_two_ranks_that_share_a_card_match_one_rank(ranks, tmp_path, variant, sizes):
    """In bfloat16, at sizes where a Hopper GPU runs its CUDA kernels. Unrelated logprobs differ by about 6."""
    family, settings = VARIANTS[variant]
    wide = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "dtype": torch.bfloat16}
    config = configure(write_checkpoint(tmp_path, family, **settings | wide), "bfloat16", chunk=16)
    asked = Logprobs(0, tuple(range(VOCAB_SIZE)), 1)
    requests = [GenerateRequest(i, list(range(i, 120, 3)), Sampling(4, seed=i), logprobs=asked) for i in range(2)]
    alone, (config, runners) = generate(config, requests), ranks(config, **sizes)
    for both in zip(alone, generate(config, requests, runners)):
        entries = (rows[0].opening.prompt_logprobs + rows[0].logprobs for rows in both)
        one, two = (torch.tensor([[logprob for _, logprob in entry.chosen] for entry in each]) for each in entries)
        assert len(two) == 40 and (one - two).abs().amax(1).quantile(0.75) < 0.4
        assert len(tokens_of(both[1])) == 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    family, settings = VARIANTS["qwen2-moe, a dense layer, window"]
    return write_checkpoint(tmp_path_factory.mktemp("model"), family, num_hidden_layers=3, **settings)


def crowd():
    """Sampling, penalties, grammars that jump ahead, logprobs and a processor, all in the same steps."""
    counting = RequestExtras(processor="count_up", params='{"step": 3}')
    requests = [msgspec.structs.replace(each, token_ids=each.token_ids[-60:]) for each in mixed_requests()]
    return [*requests, GenerateRequest(7, [5, 6, 7], Sampling(9, logit_bias=FAVOURED), extras=counting)]


def crowded(folder):
    """A pool so small that requests are retracted."""
    config = configure(folder, page_size=4, max_total_tokens=240, chunk=48)
    return replace(config, chat=ChatConfig(custom_logit_processors=["logit_processors:count_up"]))


@pytest.fixture(scope="module")
def alone(folder):
    return list(map(summary, generate(crowded(folder), crowd())))


def test_ranks_draft_by_default_only_if_all_have_the_room(ranks, tmp_path, monkeypatch):
    write_model(tmp_path, "qwen3.5-moe", copying=True)
    plain = configure(tmp_path, cuda_graph_max_bs=4)
    requests = [GenerateRequest(0, list(range(20)), Sampling(9, temperature=0))]
    answer = tokens_of(*generate(plain, requests))
    monkeypatch.setattr(model_runner, "pool_budget", lambda *_: 1 << 16)  # on this rank alone
    config, runners = ranks(replace(plain, speculation=SpeculationConfig()), tp_size=2)
    assert not runners[0].capacity.drafts
    assert tokens_of(*generate(config, requests, runners)) == answer


@pytest.mark.parametrize(
    "sizes, drafter",
    [({"pp_size": 2}, None), ({"tp_size": 2}, "eagle"), slow(OVERLAPPED, "eagle3"), slow(SEQUENCES, "NGRAM")],
    ids=["stages", "tensors, EAGLE", "divided attention, EAGLE-3", "sequences, n-grams"],
)
def test_a_crowd_gets_what_one_rank_gives(ranks, folder, alone, tmp_path, sizes, drafter):
    config = crowded(folder)
    if drafter in LAYOUTS:
        write_head(tmp_path, replace(LAYOUTS[drafter], draft_vocab=None), 64, VOCAB_SIZE)
        config = speculating(config, LAYOUTS[drafter].algorithm, tmp_path, 2, 3, 6)
    elif drafter:
        config = speculating(config, drafter)
    config, runners = ranks(config, **sizes)
    found = generate(config, crowd(), runners)
    assert list(map(summary, found)) == alone
    assert any(row.verified for rows in found for row in rows) == bool(drafter)


@pytest.mark.parametrize("variant, own", [(SMALL, CLUSTERED), slow(LARGE, {})])
def test_assistant_is_split_with_the_kv_heads_that_it_reads(ranks, tmp_path, monkeypatch, variant, own):
    model, assistant = write_pair(tmp_path, variant, **own)
    config, runners = ranks(assisted(configure(tmp_path, page_size=4, disable_cuda_graph=True)), tp_size=2)
    calls, request = record_drafts(monkeypatch), GenerateRequest(0, list(range(50, 80)), Sampling(4, seed=1))
    [rows] = generate(config, [request], runners)
    assert len(calls) >= 6
    assert_drafts_like(model, assistant, calls, request.token_ids + tokens_of(rows), width=1)


def test_an_order_reaches_every_rank_and_its_refusal_comes_back(ranks, folder, tmp_path):
    config, [runner] = ranks(configure(folder), tp_size=2)
    with pytest.raises(RequestError, match="No profile"):
        runner.stop_profile()
    runner.start_profile(StartProfile(str(tmp_path), activities=("CPU",)))
    generate(config, [GenerateRequest(0, [1, 2], Sampling(1))], [runner])
    assert runner.stop_profile().startswith("Wrote")
    assert len(list(tmp_path.glob("*.trace.json.gz"))) == 2


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"pp_size": 2}], ids=str)
@pytest.mark.parametrize("kind", ["windows", "states"])
def test_each_rank_restores_its_share_of_windows_and_states_from_the_host(ranks, tmp_path, kind, sizes):
    family, settings = MOVED[kind]
    config = configure(write_checkpoint(tmp_path, family, **settings), max_total_tokens=256, page_size=16)
    config, runners = ranks(replace(config, transfer=TransferConfig(True, hicache_ratio=4)), **sizes)
    assert runners[0].capacity.groups
    assert_prefixes_return(config, runners)


def test_drafts_change_no_token_of_a_recurrent_model_that_is_split(ranks, tmp_path):
    config = configure(write_checkpoint(tmp_path, "qwen3_5_text", **HYBRID), page_size=4, chunk=13)
    expected, plain = repeating_turns(config)
    found, drafted = repeating_turns(*ranks(speculating(config, "NGRAM"), tp_size=2))
    assert found == expected and any(len(row.token_ids) > 1 for row in drafted)
    assert drafted[0].opening.cached_tokens == plain[0].opening.cached_tokens > 0
