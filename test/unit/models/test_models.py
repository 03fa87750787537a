import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.models.load import load_model
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights import copy as weight_copy
from checkpoints import TINY, VOCAB_SIZE, load_reference, randomize, write_checkpoint, write_tokenizer
from models.comparison import logprob_errors
from models.variants import GEMMA3, GEMMA3_ROPE, GEMMA4_SMALL, GLM, MINIMAX, QWEN_WINDOW, rope

PROMPT = torch.randint(VOCAB_SIZE, (40,), generator=torch.Generator().manual_seed(0))
PAGE_SIZE = 4
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def load(folder, device="cpu", **settings):
    return load_model(ModelConfig(model_path=str(folder), **settings), torch.device(device))


def logits_of(model, chunks=(25, 14, 1)):
    """Runs PROMPT in chunks, so that the later ones read back the stored keys and values."""
    (kv_heads, head_dim), device, found = model.caches[0].tensors[0].shape, model.embedding.device, []
    shape = (len(model.caches), 2, len(PROMPT) // PAGE_SIZE, kv_heads, PAGE_SIZE, head_dim)
    kv = torch.zeros(shape, dtype=model.dtype, device=device)
    everywhere = torch.arange(len(PROMPT), dtype=torch.int32, device=device)
    for ids, positions in zip(PROMPT.int().to(device).split(chunks), everywhere.split(chunks)):

        def attend(q, keys, values, scale, window, behind=positions[:, None] - everywhere, expansion=None, **options):
            assert all(option is None for option in options.values())
            k, v = (
                x.transpose(1, 2).flatten(0, 1).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values)
            )
            scores = torch.einsum("qhd,khd->hqk", q, k) * scale
            unseen = (behind < 0) | (behind >= (window or len(PROMPT)))
            attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), v)
            if expansion is not None:  # MLA's values are latents, of which each head makes its own
                attended = torch.einsum("qhr,hdr->qhd", attended, expansion.to_values)
            return attended.contiguous()

        caches = {index: KVCache(keys, values, positions, attend) for index, (keys, values) in enumerate(kv)}
        stream = model.forward(ForwardBatch(ids, positions, caches))
        found.append(model.logits(stream.value()))
    return torch.cat(found).cpu()


def assert_matches_transformers(model, folder, tolerance=1e-4):
    with torch.no_grad():
        expected = load_reference(folder)(PROMPT[None]).logits[0]
    torch.testing.assert_close(logits_of(model).float(), expected, atol=tolerance, rtol=0)


def edit_weights(folder, changes):
    """Sets tensors by name. None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama, tmp_path):
    """A checkpoint that the test may damage."""
    return shutil.copytree(llama, tmp_path / "copy")


def test_layer_types_choose_the_windowed_layers(tmp_path):
    write_checkpoint(tmp_path, "qwen3", layer_types=["sliding_attention", "full_attention"], **QWEN_WINDOW)
    assert_matches_transformers(load(tmp_path), tmp_path)


def test_rope_scaling_override_keeps_the_checkpoints_theta(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", **rope("default"))
    stretched = write_checkpoint(tmp_path / "stretched", **rope("yarn", factor=4.0))
    model = load(plain, json_model_override_args={"rope_scaling": {"type": "yarn", "factor": 4}})
    assert model.spec.context_length == 2048
    assert_matches_transformers(model, stretched)


FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.2, 1.5, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
LONGROPE = {"pad_token_id": None} | rope("longrope", partial_rotary_factor=0.75, **FACTORS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", rope("dynamic", factor=4.0)),
        ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 16}),
        ("phi3", LONGROPE | {"original_max_position_embeddings": len(PROMPT)}),
        ("phi3", LONGROPE | {"original_max_position_embeddings": len(PROMPT) - 1}),
    ],
)
def test_rope_that_varies_with_length_is_transformers_at_the_context_length(family, settings, tmp_path):
    write_checkpoint(tmp_path, family, **settings)
    assert_matches_transformers(load(tmp_path, context_length=len(PROMPT)), tmp_path)


@pytest.mark.parametrize("original_format", [True, False])
def test_text_part_of_a_model_with_images_is_served(original_format, tmp_path):
    text = TINY | GEMMA3 | {"rope_parameters": GEMMA3_ROPE}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path, save_original_format=original_format)
    ours = load(tmp_path)
    assert ours.spec.context_length == 512
    assert_matches_transformers(ours, tmp_path, 1e-5)


def test_text_part_of_gemma_4_is_served_from_its_published_layout(tmp_path):
    """Those checkpoints hold K and V projections even for the layers that share another's KV."""
    text = TINY | GEMMA4_SMALL | {"use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision | {"num_key_value_heads": 1})
    model = transformers.Gemma4ForConditionalGeneration(config)
    randomize(model)
    model.save_pretrained(tmp_path)
    unused = "model.language_model.layers.3.self_attn"
    edit_weights(tmp_path, {f"{unused}.k_proj.weight": torch.ones(32, 64), f"{unused}.k_norm.weight": torch.ones(16)})
    write_tokenizer(tmp_path)
    assert logprob_errors(tmp_path, "float32", model_impl="native").max() < 1e-4


def test_minimax_takes_its_rotary_dim_as_it_is_published(tmp_path):
    write_checkpoint(tmp_path, "minimax_m2", **MINIMAX)
    published = {"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 500.0, "rotary_dim": 8}
    assert_matches_transformers(load(tmp_path, json_model_override_args=published), tmp_path)


def test_gpt2_loads_without_its_prefix_and_with_saved_masks(tmp_path):
    write_checkpoint(tmp_path, "gpt2")
    expected, tensors = logits_of(load(tmp_path)), load_file(tmp_path / "model.safetensors")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    edit_weights(tmp_path, dict.fromkeys(tensors) | bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8).bool()})
    assert torch.equal(logits_of(load(tmp_path)), expected)
    edit_weights(tmp_path, {"transformer.ln_f.bias": torch.ones(64), "h.0.mlp.c_fc.weight": torch.ones(3)})
    with pytest.raises(StartupError, match=r"Unused: transformer.ln_f.bias.*up_proj.weight is \[3\]"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("bfloat16", torch.bfloat16, 0.4), ("half", torch.half, 0.05)]
)
def test_narrow_dtypes_stay_close(llama, name, dtype, tolerance):
    model = load(llama, dtype=name)
    assert logits_of(model).dtype == dtype
    assert_matches_transformers(model, llama, tolerance)


def test_tensors_larger_than_a_buffer_load_inside_inference_mode(llama, monkeypatch):
    monkeypatch.setattr(weight_copy, "BUFFER_BYTES", 1000)
    with torch.inference_mode():
        assert_matches_transformers(load(llama), llama)


@pytest.mark.parametrize("names", [[EMBEDDING, HEAD], [HEAD]])
def test_tied_matrix_is_held_once_under_whichever_names_it_was_saved(names, tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    expected = logits_of(load(tmp_path))
    edit_weights(
        tmp_path, {EMBEDDING: None} | dict.fromkeys(names, load_file(tmp_path / "model.safetensors")[EMBEDDING])
    )
    model = load(tmp_path)
    assert model.head.weight.is_set_to(model.embedding)
    assert torch.equal(logits_of(model), expected)


def test_head_that_differs_is_kept_although_the_config_ties_it(llama):
    assert_matches_transformers(load(llama, json_model_override_args={"tie_word_embeddings": True}), llama)


def test_saved_rope_buffers_are_ignored(llama, folder):
    edit_weights(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_matches_transformers(load(folder), llama)


def test_built_in_draft_layer_is_passed_over_and_no_other(tmp_path):
    write_checkpoint(tmp_path, "glm4_moe", **GLM)
    expected = logits_of(load(tmp_path))
    edit_weights(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert torch.equal(logits_of(load(tmp_path)), expected)
    edit_weights(tmp_path, {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    with pytest.raises(StartupError, match="Unused: model.layers.3.eh_proj.weight"):
        load(tmp_path)


def test_missing_expert_is_refused_by_name(tmp_path):
    write_checkpoint(tmp_path, "glm4_moe", **GLM)
    edit_weights(tmp_path, {"model.layers.1.mlp.experts.7.up_proj.weight": None})
    with pytest.raises(StartupError, match=r"Missing: model.layers.1.mlp.experts.7.up_proj.weight\.$"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "architecture", "key"),
    [
        ("gemma4_text", "Gemma4ForCausalLM", "hidden_size_per_layer_input"),
        ("gemma4_text", "Gemma4ForCausalLM", "vocab_size_per_layer_input"),
        ("qwen3_next", "Qwen3NextForCausalLM", "linear_conv_kernel_dim"),
        ("qwen3_next", "Qwen3NextForCausalLM", "shared_expert_intermediate_size"),
    ],
)
def test_size_that_overflows_is_refused_by_name(tmp_path, family, architecture, key):
    transformers.AutoConfig.for_model(family, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=key):
        load(tmp_path, model_impl="native", json_model_override_args={key: 1 << 64})


def test_dummy_weights_need_only_the_config(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    first, second = (logits_of(load(tmp_path, load_format="dummy")) for _ in range(2))
    assert first.std() > 0.01
    assert torch.equal(first, second)


def test_context_length_is_the_models_unless_lowered(llama):
    assert load(llama).spec.context_length == 512
    assert load(llama, context_length=100).spec.context_length == 100
    with pytest.raises(StartupError, match="--context-length is 513.* 512 tokens"):
        load(llama, context_length=513)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*Supported: LlamaForCausalLM"),
        ({"architectures": None}, "architectures None"),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantization_config \(hqq\)"),
        ({"rope_scaling": {"type": "mrope"}}, "rope type 'mrope'"),
        ({"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "longrope.*8 entries"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, r"quantization_config \(mxfp4\)"),
        ({"architectures": ["Gemma3ForCausalLM"], "use_bidirectional_attention": True}, "only causal"),
        ({"rope_scaling": {"rope_type": "linear"}}, "linear rope.*`factor`"),
        ({"partial_rotary_factor": 0.2}, "partial_rotary_factor is 0.2"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor is 2"),
        ({"architectures": ["MixtralForCausalLM"], "num_experts_per_tok": 9}, "num_experts_per_tok is 9.* 8 experts"),
        ({"architectures": ["Glm4MoeForCausalLM"], "n_group": 3}, r"128 experts .* n_group \(3\)"),
        ({"hidden_act": "relu2"}, "hidden_act is .relu2."),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, r"multiple of num_key_value_heads \(3\)"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 2 layers"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"num_hidden_layers": 3}, "Missing: model.layers.2.input_layernorm.weight, .* and 4 more"),
    ],
)
def test_bad_config_is_refused_by_name(llama, overrides, message):
    with pytest.raises(StartupError, match=message):
        load(llama, json_model_override_args=overrides)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, f"Missing: {HEAD}"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, "Unused: model.layers.0.mlp.up_proj.bias"),
        ({HEAD: torch.ones(64, 320)}, rf"{HEAD} is \[64, 320\] instead of \[320, 64\]"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, f"{NORM} is I8"),
        ({NORM: torch.ones(64, dtype=torch.uint8)}, f"{NORM} is U8"),
    ],
)
def test_bad_weight_is_refused_by_name(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(StartupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:8] + b"?" + data[9:], "has a damaged header"),
        (lambda data: data.replace(b"[320,64]", b"[321,64]"), "has a damaged header"),
        (lambda data: b"version 1\noid sha256:0\nsize 1\n", "is not a safetensors file"),
    ],
)
def test_damaged_file_is_refused_by_name(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=f"model.safetensors {message}"):
        load(folder)


def test_absent_file_is_refused_by_name(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="model.safetensors is missing"):
        load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: "part-2.safetensors"}}))
    with pytest.raises(StartupError, match="part-2.safetensors is missing"):
        load(folder)
