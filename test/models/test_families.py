"""Every variant under the real scheduler and runner, against transformers. With a GPU, these run there, in graphs."""

import json
import random

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from banyan.messages import GenerateRequest, Logprobs, Sampling, Submit
from banyan.models.families import FAMILIES, find_family
from checkpoints import VOCAB_SIZE, load_reference, respell_as_transformers_4, write_checkpoint
from models.variants import VARIANTS
from runner.driving import configure, generate, tokens_of

ANSWER = 6
# Sizes at which a Hopper GPU runs its CUDA kernels.
WIDE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def logprob_errors(folder, dtype):
    """For each scored token, the largest error in the logprobs of the whole vocabulary.

    A prompt is scored in chunks and answered. Two more then find its first 32 tokens in the cache.
    """
    draw, everything = random.Random(0), tuple(range(VOCAB_SIZE))
    first, second, third = (draw.choices(everything, k=length) for length in (45, 20, 2))
    prompts = first, first[:32] + second, first[:32] + third
    requests = [
        GenerateRequest(i, prompt, Sampling(ANSWER, seed=i), logprobs=Logprobs(0, everything, None if i else 1))
        for i, prompt in enumerate(prompts)
    ]
    config = configure(folder, dtype, chunk=19, page_size=8, max_total_tokens=512, cuda_graph_max_bs=16)
    found, reference = [], load_reference(folder)
    outputs = generate(config, requests, turns=in_turn(requests))
    assert [rows[0].opening.cached_tokens for rows in outputs] == [0, 32, 32]
    for request, rows in zip(requests, outputs):
        entries = (rows[0].opening.prompt_logprobs or []) + [entry for row in rows for entry in row.logprobs or []]
        with torch.no_grad():
            exact = reference(torch.tensor([request.token_ids + tokens_of(rows)[:-1]])).logits[0].log_softmax(-1)
        ours = torch.tensor([[logprob for _, logprob in entry.chosen] for entry in entries])
        found.append((ours - exact[-len(ours) :]).abs().amax(1))
    assert [len(errors) for errors in found] == [len(first) - 1 + ANSWER, ANSWER, ANSWER]
    return torch.cat(found)


def in_turn(requests):
    """The others arrive while the first is being answered."""
    return [[Submit(requests[:1])], *[[]] * 4, *([Submit([request])] for request in requests[1:])]


def spec_of(folder):
    keys = json.loads((folder / "config.json").read_text())
    return find_family(keys).spec(keys)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_are_transformers_in_both_config_spellings(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)
    assert logprob_errors(tmp_path, "float32").max() < 1e-4
    spec = spec_of(tmp_path)
    respell_as_transformers_4(tmp_path)
    assert spec_of(tmp_path) == spec


@pytest.mark.gpu
@pytest.mark.parametrize("variant", {family: name for name, (family, _) in VARIANTS.items()}.values())
def test_bfloat16_logprobs_are_nearly_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings | WIDE | {"dtype": torch.bfloat16})
    # Rounding sends a few tokens to other experts. Unrelated logprobs differ by about 6.
    assert logprob_errors(tmp_path, "bfloat16").quantile(0.75) < 0.4


def test_every_family_has_a_variant():
    types = {family for family, _ in VARIANTS.values()}
    assert {MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family] for family in types} == FAMILIES.keys()
