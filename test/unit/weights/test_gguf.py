"""GGUF files, written by the gguf library."""

import json

import gguf
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from banyan.chat.template import load_templates
from banyan.hub import checkpoint
from banyan.hub.gguf_files.vocabulary import describe_tokenizer
from banyan.settings.config import ModelConfig, StartupError
from banyan.text.tokenizer import Tokenizer
from banyan_kernel.weights import Int4
from checkpoints import BOS_ID, CHAT_TEMPLATE, EOS_ID, write_checkpoint
from models.test_models import PROMPT, assert_matches_transformers, load, logits_of
from models.variants import EXPERTS, STRETCH, rope

TYPES = gguf.GGMLQuantizationType
TEXT = "<|im_start|>the rain's  at 1234 to\n\nthé sea 🙂<|im_end|>"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_gguf(folder, path, kind="F32", architecture="llama", split="gpt-2", **options):
    """As llama.cpp's converter would. The folder's weights become the values that the file holds."""
    config, writer = transformers.AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, architecture, **options)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        writer.add_rope_scaling_orig_ctx_len(config.rope_parameters["original_max_position_embeddings"])
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], 2)
    tensors, stacks = load_file(folder / "model.safetensors"), {}
    for name, tensor in sorted(tensors.items()):
        stored = TYPES[kind] if tensor.ndim == 2 and not name.endswith("gate.weight") else TYPES.F32
        data = gguf.quantize(tensor.numpy(), stored)
        tensors[name] = torch.from_numpy(gguf.dequantize(data, stored)).clone()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        before, expert, after = name.partition(".experts.")
        stacks.setdefault((before + expert + after.partition(".")[2], stored), []).append(torch.from_numpy(data))
    for (name, stored), parts in stacks.items():
        data = (torch.stack(parts) if ".experts." in name else parts[0]).numpy()
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return path


LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)
SPARSE = EXPERTS | {"norm_topk_prob": True, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "architecture", "kind", "settings"),
    [
        ("llama", "llama", "F16", LLAMA3 | {"attention_bias": True}),
        ("llama", "llama", "Q4_0", {"tie_word_embeddings": True}),
        ("llama", "llama", "Q5_1", {}),
        ("mixtral", "llama", "Q4_0", {"num_local_experts": 4}),
        ("qwen2", "qwen2", "Q8_0", rope("yarn", **STRETCH)),
        ("qwen3", "qwen3", "BF16", {"head_dim": 32}),
        ("qwen3_moe", "qwen3moe", "Q8_0", SPARSE),
    ],
)
def test_logits_are_those_of_the_values_in_the_file(family, architecture, kind, settings, tmp_path):
    folder = write_checkpoint(tmp_path / "original", family, **settings)
    model = load(write_gguf(folder, tmp_path / "model.gguf", kind, architecture))
    assert isinstance(model.layers[0][0].mixer.qkv.weight, Int4) == (kind == "Q4_0")
    assert_matches_transformers(model, folder, 2e-4)


@pytest.fixture
def original(tmp_path):
    return write_checkpoint(tmp_path / "original")


def test_transformers_reads_the_same_model_from_the_file(original, tmp_path):
    path = write_gguf(original, tmp_path / "model.gguf", "Q4_0")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(logits_of(load(path)), reference(PROMPT[None]).logits[0], atol=2e-4, rtol=0)


def test_folder_of_shards_loads_and_a_missing_shard_is_named(original, tmp_path):
    write_gguf(original, tmp_path / "model.gguf", split_max_tensors=12)
    assert_matches_transformers(load(tmp_path), original)
    (tmp_path / "model-00002-of-00002.gguf").unlink()
    with pytest.raises(StartupError, match="model-00002-of-00002.gguf is missing"):
        load(tmp_path)


def test_file_on_the_hub_is_the_only_one_fetched(original, tmp_path, monkeypatch):
    asked = []
    write_gguf(original, tmp_path / "model.gguf")
    monkeypatch.setattr(checkpoint, "_download", lambda *request: asked.append(request) or tmp_path)
    assert_matches_transformers(load("owner/repository/model.gguf", revision="v2"), original)
    assert set(asked) == {("owner/repository", "v2", None, ("model.gguf",))}


def test_tokenizer_and_chat_template_come_from_the_file(original, tmp_path):
    tokenizer = Tokenizer.load(ModelConfig(str(write_gguf(original, tmp_path / "model.gguf"))))
    ids = transformers.AutoTokenizer.from_pretrained(original)(TEXT).input_ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.backend.decode(ids, skip_special_tokens=False) == TEXT
    assert tokenizer.eos_token_ids == (BOS_ID, EOS_ID)
    assert load_templates(None, tokenizer.folder, tokenizer.settings)["default"].source == CHAT_TEMPLATE


def test_sentence_pieces_join_by_their_scores():
    pieces = {"<unk>": 0, "<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "c": -9}
    pieces |= {"ab": -2, "bc": -1, "▁a": -3}
    own = {"model": "llama", "tokens": list(pieces), "scores": list(pieces.values()), "bos_token_id": 1}
    own["token_type"] = [2, 3, 6, 6] + [1] * 7
    files, _ = describe_tokenizer({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(files["tokenizer.json"]))
    encoding = tokenizer.encode("abc abé")
    assert encoding.tokens == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoding.ids) == "abc abé"


def test_unknown_tokenizer_needs_the_original(original, tmp_path):
    path = write_gguf(original, tmp_path / "model.gguf", split="another")
    with pytest.raises(StartupError, match="Point --tokenizer-path at the original"):
        load(path)
    assert Tokenizer.load(ModelConfig(str(path), tokenizer_path=str(original))).encode("<|im_end|>") == [EOS_ID]


@pytest.mark.parametrize("kept", [0, 3, 100, 5000, -40])
def test_cut_off_file_is_refused(kept, original, tmp_path):
    path = write_gguf(original, tmp_path / "model.gguf")
    load(path)  # what is cached of the whole file must not stand for the cut one
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match="model.gguf is truncated"):
        load(path)


def test_other_files_are_refused_with_the_cause(original, tmp_path):
    with pytest.raises(StartupError, match="architecture is falcon. Supported: llama"):
        load(write_gguf(original, tmp_path / "first.gguf", architecture="falcon"))
    write_gguf(original, tmp_path / "second.gguf")
    with pytest.raises(StartupError, match="several GGUF models.*first.gguf, second.gguf"):
        load(tmp_path)
    with pytest.raises(StartupError, match="third.gguf is missing"):
        load(tmp_path / "third.gguf")
    with pytest.raises(StartupError, match="neither is nor holds a .gguf file"):
        load(original, load_format="gguf")
