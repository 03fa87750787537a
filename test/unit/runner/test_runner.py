"""The runner under the real scheduler, against transformers. With a GPU, these run there, through its graphs."""

import pytest
import torch

from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling
from banyan.runner import forward
from banyan.runner.graphs import Graphs, buckets
from banyan.runner.model_runner import ModelRunner
from banyan.runner.outputs.tokens import TokenOutput
from banyan.settings.config import StartupError
from checkpoints import VOCAB_SIZE, load_reference, write_checkpoint
from no_sync import DeviceRead
from runner.driving import configure, conversations, generate, tokens_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "max_position_embeddings": 2048}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama", dtype=torch.bfloat16, **settings)


@pytest.fixture(scope="module")
def logits_of(folder):
    reference = load_reference(folder)
    return torch.no_grad()(lambda tokens: reference(torch.tensor([tokens])).logits[0])


def worst_regret(logits_of, requests, outputs):
    regrets = []
    for request, rows in zip(requests, outputs):
        output = tokens_of(rows)
        assert len(output) == request.sampling.max_tokens
        logits = logits_of(request.token_ids + output[:-1])[-len(output) :]
        regrets.append((logits.amax(1) - logits[range(len(output)), output]).max())
    return max(regrets)


@pytest.mark.parametrize("page_size", [1, 4, 64])
def test_greedy_output_is_transformers(folder, logits_of, page_size):
    requests = conversations(20, temperature=0)
    assert worst_regret(logits_of, requests, generate(configure(folder, page_size=page_size), requests)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_greedy_output_in_half_precision_is_nearly_transformers(folder, logits_of, dtype, backend):
    if backend == "flashinfer":
        pytest.importorskip("flashinfer")
    requests = conversations(20, temperature=0)
    config = configure(folder, dtype, attention_backend=backend, sampling_backend=backend)
    # A token at random falls short by about 4.
    assert worst_regret(logits_of, requests, generate(config, requests)) < 0.3


def test_padded_replay_samples_what_eager_steps_do(folder, monkeypatch):
    requests = conversations(20, temperature=0.9, top_p=0.9, top_k=50, presence_penalty=0.5)
    eager = generate(configure(folder, disable_cuda_graph=True), requests)
    found, choose = [], Graphs.fit
    monkeypatch.setattr(Graphs, "fit", lambda *a: found.append(choose(*a)) or found[-1])
    assert list(map(tokens_of, generate(configure(folder), requests))) == list(map(tokens_of, eager))
    assert {shape.tokens for shape in found if shape and any(shape.work)} >= {1, 2, 4, 8, 16}


def test_retraction_changes_no_sampled_token(folder):
    sampling = {"frequency_penalty": 0.3, "repetition_penalty": 1.3}
    requests = [GenerateRequest(i, [i] * 20, Sampling(90, seed=i, **sampling)) for i in range(6)]
    roomy, tight = (configure(folder, max_total_tokens=size, page_size=4) for size in (4096, 240))
    runner, admissions = ModelRunner(tight), []
    runner.forward = lambda plan: (admissions.extend(plan.admitted), ModelRunner.forward(runner, plan))
    assert list(map(tokens_of, generate(tight, requests, runner))) == list(map(tokens_of, generate(roomy, requests)))
    assert len(admissions) > len(requests)


def test_penalties_bias_and_minimum_length_follow_their_definitions(folder, logits_of):
    prompt, stop, favoured = list(range(30)), 7, 100
    sampling = Sampling(40, 25, 0, 0, 1, 0, 0, 0.4, 0.2, 1.5, {stop: 80, favoured: 3}, (stop,))
    expected = []
    while len(expected) < 25:
        x, uses = logits_of(prompt + expected)[-1], torch.tensor(expected).long().bincount(minlength=VOCAB_SIZE)
        x[favoured] += 3
        for token in set(prompt + expected):
            x[token] = x[token] / 1.5 if x[token] > 0 else x[token] * 1.5
        x[stop] = -torch.inf
        expected.append(int((x - 0.4 * uses - 0.2 * (uses > 0)).argmax()))
    [rows] = generate(configure(folder), [GenerateRequest(0, prompt, sampling)])
    assert tokens_of(rows) == [*expected, stop]


def test_logprobs_of_prompts_and_outputs_are_transformers(folder, logits_of):
    requests = conversations(4, Logprobs(top=3, token_ids=(5, 2), prompt_start=1), temperature=0.5)
    for request, rows in zip(requests, generate(configure(folder, chunk=600), requests)):
        tokens = request.token_ids + tokens_of(rows)
        found = rows[0].opening.prompt_logprobs + [entry for row in rows for entry in row.logprobs or []]
        assert [entry.token_id for entry in found] == tokens[1:]
        for entry, exact in zip(found, logits_of(tokens[:-1]).log_softmax(-1)):
            assert [logprob for _, logprob in entry.top] == pytest.approx(exact.topk(3).values.tolist(), abs=2e-4)
            assert [token for token, _ in entry.chosen] == [5, 2]
            for token, logprob in [(entry.token_id, entry.logprob), *entry.top, *entry.chosen]:
                assert logprob == pytest.approx(exact[token].item(), abs=2e-4)


def test_a_device_without_room_names_the_flags_to_change(folder):
    with pytest.raises(StartupError, match="no memory for a KV pool.*--mem-fraction-static"):
        ModelRunner(configure(folder, mem_fraction_static=1e-9))


@pytest.mark.gpu
def test_a_failed_capture_names_the_flags_to_change(folder, monkeypatch):
    launch = forward.ForwardPass._launch

    def too_large(*arguments):
        launch(*arguments)
        torch.empty(1 << 45 if torch.cuda.is_current_stream_capturing() else 1, device="cuda")

    monkeypatch.setattr(forward.ForwardPass, "_launch", too_large)
    with pytest.raises(StartupError, match="could not be captured.*--cuda-graph-max-bs"):
        ModelRunner(configure(folder))


def test_buckets_end_at_the_largest_size_and_pad_little():
    assert (buckets(0), buckets(1), buckets(27)) == ([], [1], [1, 2, 4, 8, 16, 24, 27])
    sizes = buckets(2048)
    assert all(upper <= max(lower + 8, lower * 9 / 8) for lower, upper in zip(sizes, sizes[1:]))


@pytest.mark.parametrize(
    "read",
    [lambda x: x[0].item(), lambda x: x.tolist(), lambda x: bool(x.any()), lambda x: x[x > 0], torch.nonzero],
    ids=["item", "tolist", "if", "mask", "nonzero"],
)
def test_planted_read_of_a_device_value_in_a_step_is_caught(tmp_path, monkeypatch, read):
    config = configure(write_checkpoint(tmp_path), disable_cuda_graph=True)
    runner, take = ModelRunner(config), TokenOutput.take
    monkeypatch.setattr(TokenOutput, "take", lambda *given: (take(*given), read(given[2].tokens.positions)))
    with pytest.raises((DeviceRead, RuntimeError), match="wait for the device|synchronizing CUDA operation"):
        generate(config, [GenerateRequest(0, [1, 2, 3], Sampling(2))], runner)
