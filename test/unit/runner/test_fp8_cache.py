"""An FP8 KV cache gives what transformers gives when its keys and values are rounded the same way."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import SpeculationConfig
from checkpoints import load_reference, write_checkpoint
from models.comparison import logprob_errors
from models.variants import VARIANTS
from runner.driving import configure, conversations, generate, tokens_of


def rounding_reference(folder, scales):
    def attend(module, q, k, v, *arguments, **options):
        k, v = ((x / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by for x, by in zip((k, v), scales))
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("rounding", attend)
    transformers.AttentionMaskInterface.register("rounding", sdpa_mask)
    model = load_reference(folder)
    model.set_attn_implementation("rounding")
    return model


def in_fp8(config):
    return replace(config, runner=replace(config.runner, kv_cache_dtype="fp8")), None


def first_variant(family):
    return next(settings for name, settings in VARIANTS.values() if name == family)


@pytest.mark.parametrize(
    ("family", "scales"),
    [("llama", None), ("llama", (0.013, 0.002)), ("qwen3_next", (0.3, 0.7)), ("gemma3_text", None), ("gpt_neox", None)],
)
def test_logprobs_are_those_of_rounded_keys_and_values(family, scales, tmp_path):
    write_checkpoint(tmp_path, family, **{} if family in ("llama", "gpt_neox") else first_variant(family))
    reference = rounding_reference(tmp_path, scales or (1, 1))
    if scales:
        tensors = load_file(tmp_path / "model.safetensors")
        for block in [name.removesuffix(".k_proj.weight") for name in tensors if name.endswith(".k_proj.weight")]:
            tensors |= {f"{block}.{kind}_scale": torch.tensor(scale) for kind, scale in zip("kv", scales)}
        save_file(tensors, tmp_path / "model.safetensors")
    # An element that lies between two codes may go to either, which moves the tokens after it a little.
    errors = logprob_errors(tmp_path, "float32", reference, spread=in_fp8)
    assert errors.median() < logprob_errors(tmp_path, "float32", reference).median() / 10


def test_latent_rows_are_rounded_too(tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3", **first_variant("deepseek_v3"))
    assert 1e-3 < logprob_errors(tmp_path, "float32", spread=in_fp8).median() < 0.6  # unrelated ones differ by 6


def test_drafts_change_no_token(tmp_path):
    config = configure(write_checkpoint(tmp_path), kv_cache_dtype="fp8")
    requests = conversations(3, temperature=0)
    drafted = generate(replace(config, speculation=SpeculationConfig("NGRAM")), requests)
    assert list(map(tokens_of, drafted)) == list(map(tokens_of, generate(config, requests)))


def test_a_token_takes_a_byte_for_each_element(tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=3, num_key_value_heads=2, head_dim=16)
    [pool] = ModelRunner(configure(tmp_path, kv_cache_dtype="fp8", page_size=16, disable_cuda_graph=True)).pool.banks
    assert pool.nbytes == (8192 + 2 * 16) * 3 * 2 * 2 * 16  # with the page for padding and the blank one
