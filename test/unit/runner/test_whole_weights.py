"""Every kind of model lists all its weights, which the release of memory and disaggregation rely on."""

import pytest
from safetensors.torch import load_file, save_file

from banyan.kv_transfer.connector import _identity
from banyan.protocol.control import ReleaseMemory, ResumeMemory
from banyan.protocol.messages import GenerateRequest, Logprobs, RequestExtras, Sampling
from banyan.runner.model_runner import ModelRunner
from checkpoints import write_checkpoint
from paired_checkpoints import write_paired
from pooled_checkpoints import write_model
from runner.driving import configure, generate

PROMPT = list(range(100, 120))
GENERATING = GenerateRequest(0, PROMPT, Sampling(3, temperature=0), logprobs=Logprobs(0))
KINDS = {
    "fallback": (lambda folder: write_checkpoint(folder, "granite"), GENERATING),
    "encoder-decoder": (lambda folder: write_paired(folder, "t5"), GENERATING),
    "encoder": (
        lambda folder: write_model(folder, "bert", "bare"),
        GenerateRequest(0, PROMPT, Sampling(0), extras=RequestExtras(pooled=True)),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_released_weights_are_freed_and_come_back_unchanged(kind, tmp_path):
    write, request = KINDS[kind]
    write(tmp_path)
    config = configure(tmp_path, cuda_graph_max_bs=2)
    runner = ModelRunner(config)

    def answer():
        [rows] = generate(config, [request], runner)
        return [(row.token_ids, row.logprobs, row.states) for row in rows]

    def obey(order):
        runner.check(order)
        runner.perform(order)

    before, embedding = answer(), runner.loaded.model.embedding.untyped_storage()
    obey(ReleaseMemory(("weights",)))
    assert not embedding.nbytes() or not embedding.resizable()  # on a CPU, transformers maps the checkpoint's file
    obey(ResumeMemory(("weights",)))
    assert answer() == before


def test_servers_on_transformers_code_differ_if_only_a_layer_does(tmp_path):
    def identity():
        config = configure(tmp_path, disable_cuda_graph=True)
        return _identity(config, {}, ModelRunner(config).loaded.model.weights)["the weights"]

    write_checkpoint(tmp_path, "granite")
    before = identity()
    assert identity() == before
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.v_proj.weight"] *= 2  # as a merged adapter would, leaving the embedding alone
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    assert identity() != before
