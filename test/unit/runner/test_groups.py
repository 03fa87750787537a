"""Windows and recurrent states under the real scheduler, against transformers. With a GPU, these run there."""

import json
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from msgspec import structs

from banyan.process.memory import MemoryStatus
from banyan.protocol.messages import Constraint, GenerateRequest, Logprobs, Sampling, Submit
from banyan.runner.caches import pool as device_pool
from banyan.runner.caches.state import StateGroup
from banyan.runner.graphs import Graphs
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import CacheConfig, SpeculationConfig, StartupError
from banyan_kernel.attention.worklist import WorkPlanner
from banyan_kernel.cuda import gated_delta_net as cuda_kernel
from checkpoints import TINY, VOCAB_SIZE, load_reference, randomize, write_checkpoint
from models.comparison import logprob_errors
from models.variants import GEMMA3, GPT_OSS, HYBRID, HYBRID_MOE, SHARING
from runner.driving import configure, conversations, generate, tokens_of
from runner.test_runner import worst_regret
from runner.test_speculation import FAVOURED, HIDDEN, with_drafts  # noqa: F401

LONG = {"max_position_embeddings": 2048, "hidden_size": HIDDEN, "head_dim": 64, "dtype": torch.bfloat16}
MODELS = {
    "all windows": ("mistral", {"sliding_window": 600}),
    "some windows": ("gemma3_text", GEMMA3 | {"sliding_window": 40}),
    "windows and sinks": ("gpt_oss", GPT_OSS | {"sliding_window": 150}),
    "states": ("qwen3_5_text", HYBRID),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp("model"), family, **settings | LONG)
        for name, (family, settings) in MODELS.items()
    }


def oracle(folder):
    reference = load_reference(folder)
    return torch.no_grad()(lambda tokens: reference(torch.tensor([tokens])).logits[0])


@pytest.mark.parametrize("name", MODELS)
def test_long_conversations_under_shared_prefixes_are_transformers(folders, name):
    """The window pools are as small as they can be, and smaller than the longest request where the window allows."""
    config = replace(configure(folders[name], page_size=16), cache=CacheConfig(swa_full_tokens_ratio=0.01))
    requests, runner = conversations(8, temperature=0), ModelRunner(config)
    runner.pool.banks[0][:, :-1] = 255  # NaN in all but the blank page. Attention loads more than it sees.
    outputs = generate(config, requests, runner)
    assert worst_regret(oracle(folders[name]), requests, outputs) < 1e-4
    assert sum(rows[0].opening.cached_tokens for rows in outputs) >= 2 * 896
    [group] = runner.capacity.groups
    assert group.window is None or group.max_entries * 16 <= group.window + 440


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["all windows", "some windows", "states"])
def test_half_precision_is_nearly_transformers_and_decodes_in_graphs(folders, name, monkeypatch):
    fits, fit = [], Graphs.fit
    monkeypatch.setattr(Graphs, "fit", lambda *both: fits.append((both[1], fit(*both))) or fits[-1][1])
    requests = conversations(12, temperature=0)
    outputs = generate(configure(folders[name], "bfloat16"), requests)
    assert worst_regret(oracle(folders[name]), requests, outputs) < 0.5
    assert all(captured for needed, captured in fits if needed.tokens <= 12)


def test_recurrent_layers_launch_their_kernels_for_prompts_only_in_steps_that_have_one(folders, monkeypatch):
    fits, fit = [], Graphs.fit
    monkeypatch.setattr(Graphs, "fit", lambda *both: fits.append((both[1], fit(*both))) or fits[-1][1])
    config = configure(folders["states"], cuda_graph_max_bs=100)
    config = replace(config, scheduler=replace(config.scheduler, max_running_requests=24))
    draw = random.Random(0)
    lengths = [3] * 20 + [16, 17, 70]
    requests = [
        GenerateRequest(i, draw.choices(range(VOCAB_SIZE), k=length), Sampling(26 - i, temperature=0))
        for i, length in enumerate(lengths)
    ]
    outputs = generate(config, requests)
    assert worst_regret(oracle(folders["states"]), requests, outputs) < 1e-4
    steps = [(needed, captured) for needed, captured in fits if needed.work]
    assert [captured.tokens for needed, captured in steps if captured.long_rows] == [64, 100]
    assert any(needed.tokens > 16 and not captured.long_rows for needed, captured in steps)


def test_rows_within_their_window_read_a_shared_prefix_once(folders, monkeypatch):
    spans, find = [], WorkPlanner._spans
    monkeypatch.setattr(WorkPlanner, "_spans", lambda *given: spans.append(find(*given)) or spans[-1])
    prefix = random.Random(0).choices(range(VOCAB_SIZE), k=576)
    requests = [GenerateRequest(i, prefix + [i] * (1 + 3 * i), Sampling(50, temperature=0)) for i in range(8)]
    outputs = generate(configure(folders["all windows"], page_size=16), requests)
    assert any(spans) and worst_regret(oracle(folders["all windows"]), requests, outputs) < 1e-4


@pytest.mark.parametrize(
    ("name", "with_drafts"),
    [("all windows", ("NGRAM",)), ("all windows", ("eagle", 3, 3, 8)), ("some windows", ("eagle3", 3, 3, 10))],
    indirect=["with_drafts"],
    ids=str,
)
def test_drafts_change_no_token_while_the_window_slides(name, with_drafts, tmp_path):  # noqa: F811
    family, settings = MODELS[name]
    folder = write_checkpoint(
        tmp_path / "model", family, **settings | LONG | {"sliding_window": 9, "num_hidden_layers": 7}
    )
    config = configure(folder, page_size=4)
    requests = [GenerateRequest(i, [*range(60), i], Sampling(30, seed=i, logit_bias=FAVOURED)) for i in range(2)]
    masked = generate(replace(config, cache=CacheConfig(disable_hybrid_swa_memory=True)), requests)
    drafted = generate(with_drafts(config), requests)
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, masked))
    assert any(len(row.token_ids) > 1 for rows in drafted for row in rows)


def test_hybrid_resumes_a_conversation_and_a_system_prompt_with_transformers_logprobs(folders):
    config, draw = configure(folders["states"], page_size=16), random.Random(0)
    system, *questions = (draw.choices(range(VOCAB_SIZE), k=length) for length in (70, 30, 25, 40, 9))
    prompts = [system + question for question in questions[:3]]
    asked, sampling = Logprobs(0, tuple(range(VOCAB_SIZE))), Sampling(30, temperature=0)
    runner, logits_of = ModelRunner(config), oracle(folders["states"])
    [first] = generate(config, [GenerateRequest(0, prompts[0], sampling)], runner)
    prompts.append(prompts[0] + tokens_of(first) + questions[3])
    requests = [GenerateRequest(i, prompt, sampling, logprobs=asked) for i, prompt in enumerate(prompts)]
    outputs = generate(config, requests, runner, [turn for r in requests for turn in [[Submit([r])], *[[]] * 35]])
    assert [rows[0].opening.cached_tokens for rows in outputs] == [0, 0, 64, 128]
    for prompt, rows in zip(prompts, outputs):
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for row in rows for entry in row.logprobs])
        torch.testing.assert_close(
            ours, logits_of(prompt + tokens_of(rows)[:-1])[-30:].log_softmax(1), atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(("name", "gain"), [("all windows", 7.9), ("some windows", 1.45), ("windows and sinks", 1.3)])
def test_the_same_memory_holds_more_tokens_of_long_requests(folders, name, gain, monkeypatch):
    monkeypatch.setattr(device_pool, "device_memory", lambda device: MemoryStatus(1 << 26, 1 << 26, 0))
    config = configure(folders[name], max_total_tokens=None, mem_fraction_static=1.0, disable_cuda_graph=True)
    masked = ModelRunner(replace(config, cache=CacheConfig(disable_hybrid_swa_memory=True)))
    runner = ModelRunner(config)
    assert not masked.capacity.groups and runner.capacity.num_pages > gain * masked.capacity.num_pages
    assert sum(bank.nbytes for bank in runner.pool.banks) <= 1 << 26


def test_layers_that_share_kv_store_none(tmp_path):
    write_checkpoint(tmp_path, "gemma4_text", **SHARING, global_head_dim=32)
    groups = ModelRunner(configure(tmp_path)).forward_pass.groups.attention
    assert [(len(group.kv.layers), group.kv.planes.shape[-1]) for group in groups] == [(1, 32), (2, 16)]
    assert sum(len(group.layers) for group in groups) == 5


def test_a_ceiling_on_states_bounds_the_running_requests(folders):
    config = configure(folders["states"], disable_cuda_graph=True)
    capacity = ModelRunner(replace(config, cache=CacheConfig(max_mamba_cache_size=7))).capacity
    assert (capacity.groups[0].max_entries, capacity.max_running_requests) == (7, 2)
    with pytest.raises(StartupError, match="needs 3 recurrent states.*--max-mamba-cache-size"):
        ModelRunner(replace(config, cache=CacheConfig(max_mamba_cache_size=2)))


@pytest.mark.parametrize("name", ["some windows", "states"])
def test_groups_that_fight_over_a_small_pool_are_transformers(folders, name, monkeypatch):
    """With no flag, the longest request may take nearly all the pool, so pages keep passing from group to group."""
    config = configure(folders[name], chunk=64, page_size=16, max_total_tokens=None, mem_fraction_static=1.0)
    roomy = ModelRunner(replace(config, runner=replace(config.runner, max_total_tokens=1024))).pool
    [group], page_bytes = roomy.size.groups, roomy.layout.page_bytes
    room = (64 + 24 * group.pages_per_entry if group.window else 64 + 5 * group.pages_per_entry) * page_bytes
    monkeypatch.setattr(device_pool, "device_memory", lambda device: MemoryStatus(room, room, 0))
    requests = conversations(8, temperature=0)
    assert worst_regret(oracle(folders[name]), requests, generate(config, requests)) < 1e-4


def repeating_turns(config, runner=None):
    """A conversation of two turns, which NGRAM can draft for. Returns the tokens of each, and the second's rows."""
    first = GenerateRequest(0, [*FAVOURED, *range(60, 90), *FAVOURED], Sampling(43, seed=1, logit_bias=FAVOURED))
    runner = runner or ModelRunner(config)
    [answer] = generate(config, [first], runner)
    second = structs.replace(first, id=1, token_ids=first.token_ids + tokens_of(answer) + [7], logprobs=Logprobs(0))
    turns = [[Submit([first])], *[[]] * 50, [Submit([second])]]
    rows = generate(config, [first, second], runner, turns)
    return list(map(tokens_of, rows)), rows[1]


@pytest.mark.parametrize("with_drafts", [("NGRAM",), ("eagle3", 3, 3, 10)], indirect=True, ids=str)
def test_drafts_change_no_token_of_a_recurrent_model_and_leave_a_checkpoint(with_drafts, tmp_path):  # noqa: F811
    deeper = {"num_hidden_layers": 9, "layer_types": HYBRID["layer_types"] * 3}
    config = configure(write_checkpoint(tmp_path / "model", "qwen3_5_text", **HYBRID | LONG | deeper), page_size=4)
    expected, plain = repeating_turns(config)
    found, drafted = repeating_turns(with_drafts(config))
    assert found == expected and any(len(row.token_ids) > 1 for row in drafted)
    assert drafted[0].opening.cached_tokens == plain[0].opening.cached_tokens >= 30 + 40
    logprobs = [[entry.logprob for row in rows for entry in row.logprobs] for rows in (plain, drafted)]
    assert logprobs[1] == pytest.approx(logprobs[0], abs=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("users", [1, 5])
def test_cuda_kernel_keeps_and_commits_the_accepted_drafts(tmp_path, monkeypatch, users):
    """For one user it also projects b and a itself. Errors in a state would show in the logprobs that follow."""
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    folder = write_checkpoint(tmp_path, "qwen3_5_text", **HYBRID | LONG | heads)
    speculation = SpeculationConfig("NGRAM", speculative_num_draft_tokens=4)
    config = replace(configure(folder, "bfloat16", cuda_graph_max_bs=32), speculation=speculation)
    monkeypatch.setattr(cuda_kernel, "run", run := Mock(wraps=cuda_kernel.run))
    everything = Logprobs(0, tuple(range(VOCAB_SIZE)))
    requests = [
        GenerateRequest(i, [*range(60, 100 + i)], Sampling(90, seed=i, logit_bias=FAVOURED), logprobs=everything)
        for i in range(users)
    ]
    logits_of = oracle(folder)
    for request, rows in zip(requests, generate(config, requests)):
        assert sum(len(row.token_ids) > 1 for row in rows) >= 5
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for row in rows for entry in row.logprobs])
        exact = logits_of(request.token_ids + tokens_of(rows)[:-1])[-len(ours) :].log_softmax(1)
        assert (ours - exact).abs().amax(1).quantile(0.9) < 0.4  # with the wrong gates kept, it is over 1.7
    assert any(call.args[0].are_ready for call in run.call_args_list)


def test_ngram_on_a_recurrent_model_with_hits_chunks_grammars_and_retraction_changes_no_token(tmp_path):
    config = configure(write_checkpoint(tmp_path, "qwen3_5_text", **HYBRID), page_size=4)
    letters = Constraint('start: (/[I-L]{2,6}/ "abcdef")+')
    requests = [
        GenerateRequest(
            i, [*range(60, 100), *FAVOURED, i], Sampling(70, seed=i, logit_bias=FAVOURED), constraint=grammar
        )
        for i, grammar in enumerate([None, letters, None, letters, None])
    ]
    plain = replace(config, scheduler=replace(config.scheduler, disable_radix_cache=True))
    tight = configure(tmp_path, chunk=13, page_size=4, max_total_tokens=160)
    tight = replace(tight, speculation=SpeculationConfig("NGRAM"))
    runner, admitted = ModelRunner(tight), []
    forward = runner.forward
    runner.forward = lambda plan: (admitted.extend(plan.admitted), forward(plan))
    drafted = generate(tight, requests, runner, [[Submit(requests)]])
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, generate(plain, requests)))
    assert any(row.verified and len(row.token_ids) > 1 for rows in drafted[1::2] for row in rows)
    assert any(rows[0].opening.cached_tokens for rows in drafted)
    assert any(len(admission.token_ids) > admission.num_prompt for admission in admitted), "none was retracted"


def test_planted_state_that_the_device_commits_twice_is_caught(folders, monkeypatch):
    config = replace(configure(folders["states"], page_size=4), speculation=SpeculationConfig("NGRAM"))
    expected, _ = repeating_turns(config)
    commit = StateGroup.commit
    monkeypatch.setattr(StateGroup, "commit", lambda *given: (commit(*given), commit(*given)))
    assert repeating_turns(config)[0] != expected


def test_a_state_of_16_bits_takes_less_room_and_is_nearly_transformers(folders):
    config = configure(folders["states"], page_size=1)
    wide, narrow = (
        ModelRunner(replace(config, cache=CacheConfig(mamba_ssm_dtype=name))) for name in ("auto", "float16")
    )
    assert narrow.capacity.groups[0].pages_per_entry < wide.capacity.groups[0].pages_per_entry
    requests = conversations(3, temperature=0)
    assert worst_regret(oracle(folders["states"]), requests, generate(config, requests, narrow)) < 0.02


TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("family", "text", "rest"),
    [
        ("qwen3_5", HYBRID | {"head_dim": 32}, {"vision_config": TOWER}),
        ("qwen3_5_moe", HYBRID_MOE | {"head_dim": 32}, {"vision_config": TOWER}),
        ("gemma4", SHARING | {"global_head_dim": 32}, {}),
    ],
)
def test_text_part_of_a_multimodal_checkpoint(family, text, rest, tmp_path):
    config = transformers.AutoConfig.for_model(family, text_config=TINY | text, **rest)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomize(model)
    model.save_pretrained(tmp_path)
    assert "ConditionalGeneration" in json.loads((tmp_path / "config.json").read_text())["architectures"][0]
    assert logprob_errors(tmp_path, "float32", model).max() < 1e-4
