"""Every variant under the real scheduler and runner, against transformers. With a GPU, these run there, in graphs."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from banyan.models.families import FAMILIES, find_family
from banyan.models.load import load_model
from banyan.protocol.messages import GenerateRequest, Logprobs, Sampling
from banyan.runner.model_runner import ModelRunner
from banyan.settings.config import ModelConfig, SpeculationConfig
from banyan.training.teacher import teach
from checkpoints import VOCAB_SIZE, load_reference, respell_as_transformers_4, write_checkpoint
from models.comparison import logprob_errors
from models.variants import DEEPSEEK, GPT_OSS, VARIANTS
from runner.driving import configure, generate, tokens_of

# Sizes at which a Hopper GPU runs its CUDA kernels.
WIDE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


def spec_of(folder):
    keys = json.loads((folder / "config.json").read_text())
    return find_family(keys).spec(keys)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_are_transformers_in_both_config_spellings(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)
    assert logprob_errors(tmp_path, "float32", model_impl="native").max() < 1e-4
    spec = spec_of(tmp_path)
    respell_as_transformers_4(tmp_path)
    assert spec_of(tmp_path) == spec


@pytest.mark.gpu
@pytest.mark.parametrize("variant", {family: name for name, (family, _) in VARIANTS.items()}.values())
def test_bfloat16_logprobs_are_nearly_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(
        tmp_path, family, **settings | ({} if "kv_lora_rank" in settings else WIDE) | {"dtype": torch.bfloat16}
    )
    # Rounding sends a few tokens to other experts. Unrelated logprobs differ by about 6.
    assert logprob_errors(tmp_path, "bfloat16").quantile(0.75) < 0.4


def write_mxfp4(tmp_path, **settings):
    """Returns transformers' model of the unpacked weights."""
    write_checkpoint(tmp_path, "gpt_oss", **GPT_OSS | settings)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(121, 125, blocks, generator=generator).byte()
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    keys = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(keys))

    reference = load_reference(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    return reference.to("cpu", torch.float32)


def test_mxfp4_experts_stay_packed_and_give_what_transformers_unpacks(tmp_path):
    assert logprob_errors(tmp_path, "float32", write_mxfp4(tmp_path)).max() < 1e-4
    for load_format in "auto", "dummy":
        model = load_model(ModelConfig(str(tmp_path), load_format=load_format), torch.device("cpu"))
        assert model.layers[0][1].mixer.experts.down.weight.dtype == torch.uint8


UNUSUAL = [
    "gemma 2, tight caps",
    "gpt-oss",
    "gpt-2",
    "qwen2-moe",
    "deepseek v3",
    "gemma 4, shared KV, per-layer embeddings",
]


@pytest.mark.parametrize("variant", UNUSUAL)
def test_speculation_changes_no_token_up_to_the_end_of_the_context(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings | {"max_position_embeddings": 64})
    config = configure(tmp_path, max_total_tokens=512)
    config = replace(config, model=replace(config.model, context_length=64))
    sampling = Sampling(54, seed=0, logit_bias={40: 9.0, 41: 9.0})  # repeats, which can be drafted
    requests = [GenerateRequest(0, list(range(10)), sampling)]
    [plain] = generate(config, requests)
    [drafted] = generate(replace(config, speculation=SpeculationConfig("NGRAM")), requests)
    assert tokens_of(drafted) == tokens_of(plain)
    assert any(len(row.token_ids) > 1 for row in drafted)


@pytest.mark.parametrize("variant", UNUSUAL)
def test_draft_trainers_teacher_has_transformers_final_states(variant, tmp_path):
    family, settings = VARIANTS[variant]
    write_checkpoint(tmp_path, family, **settings)
    tokens = torch.randint(VOCAB_SIZE, (2, 20), generator=torch.Generator().manual_seed(0))
    lesson = teach(load_model(ModelConfig(str(tmp_path)), torch.device("cpu")), tokens, (1,))
    with torch.no_grad():
        expected = load_reference(tmp_path).base_model(tokens).last_hidden_state
    torch.testing.assert_close(lesson.final, expected, atol=1e-4, rtol=0)


def test_latent_cache_has_one_row_for_a_token(tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3", **DEEPSEEK)
    [pool] = ModelRunner(configure(tmp_path, page_size=1, disable_cuda_graph=True)).pool.banks
    assert pool[0, 0].nbytes == 4 * (DEEPSEEK["kv_lora_rank"] + DEEPSEEK["qk_rope_head_dim"])
    assert len(pool) == json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"]


def test_groups_that_flashinfer_cannot_serve_take_the_next_backend_with_a_warning(tmp_path, caplog):
    write_checkpoint(tmp_path, "gpt_oss", **GPT_OSS)
    groups = ModelRunner(configure(tmp_path, attention_backend="flashinfer")).forward_pass.groups
    assert [group.kernel.name for group in groups.attention] == ["portable", "portable"]
    assert "soft cap, sinks or a bias" in caplog.text and "a window whose pages are freed" in caplog.text


@pytest.mark.slow
def test_distilgpt2_continues_as_transformers_does():
    name = "distilbert/distilgpt2"
    text = "The library opened at nine, and the first reader through the door asked for a book about"
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    request = GenerateRequest(0, prompt, Sampling(30, temperature=0), logprobs=Logprobs(0))
    [rows] = generate(configure(name, chunk=8), [request])
    output = tokens_of(rows)
    with torch.no_grad():
        exact = load_reference(name)(torch.tensor([prompt + output[:-1]])).logits[0, -30:].log_softmax(-1).max(1)
    assert output == exact.indices.tolist()
    assert [entry.logprob for row in rows for entry in row.logprobs] == pytest.approx(exact.values.tolist(), abs=1e-3)


def test_every_family_has_a_variant():
    types = {family for family, _ in VARIANTS.values()}
    types |= {"gemma3", "gemma4"}  # test_models.py has them, since their checkpoints take a vision tower
    multimodal = {
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    }  # in unit/runner/test_groups.py
    multimodal |= {name for name in FAMILIES if name.startswith(("Mistral3", "Kimi", "Muse"))}  # in test_text_parts.py
    assert {MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family] for family in types} | multimodal == FAMILIES.keys()
