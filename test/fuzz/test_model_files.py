"""A damaged checkpoint, tokenizer, adapter or GGUF file loads, or stops the start with a message."""

import base64
import json
import shutil

import pytest
import torch

from adapter_folders import write_adapter
from banyan.chat.model import ChatModel
from banyan.models.adapter_files import read_adapter
from banyan.models.load import open_model
from banyan.settings.config import ChatConfig, ModelConfig, StartupError
from banyan.text.tokenizer import Tokenizer
from banyan.weights.names import LLAMA_WEIGHTS
from checkpoints import CHAT_TEMPLATE, write_checkpoint
from fuzz.damage import changes, damage_bytes, damage_json
from models.variants import EXPERTS, GEMMA4_SMALL, STRETCH, rope
from weights import writers
from weights.test_gguf import write_gguf

FAMILIES = {
    "llama": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "qwen3_moe": EXPERTS | rope("yarn", **STRETCH),
    "gemma3_text": {"sliding_window": 8},
    "gemma4_text": GEMMA4_SMALL,
}
SCHEMES = {
    "fp8": writers.fp8_block(32, 32),
    "awq": writers.awq(32),
    "gptq": writers.gptq(32, act_order=True),
    "compressed": writers.compressed_act_order(32),
}


def load(path, **settings):
    return open_model(ModelConfig(str(path), **settings), torch.device("cpu"))


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.mark.parametrize("family", FAMILIES)
def test_config(family, tmp_path, rng, rounds, trials):
    path = write_checkpoint(tmp_path, family, **FAMILIES[family]) / "config.json"
    sound = read(path)
    for _ in rounds(60):
        path.write_text(json.dumps(damaged := damage_json(rng, sound)))
        with trials.of(changes(sound, damaged), StartupError):
            load(tmp_path, model_impl="native")
    trials.check()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantization_config(scheme, checkpoint, tmp_path, rng, rounds, trials):
    folder, _ = writers.quantize_checkpoint(checkpoint, tmp_path, SCHEMES[scheme])
    for _ in rounds(30):
        keys = {"quantization_config": damage_json(rng, SCHEMES[scheme].config)}
        with trials.of(keys, StartupError):
            load(folder, json_model_override_args=keys, load_format=rng.choice(["auto", "dummy"]))
    trials.check()


def test_safetensors_header(folder, rng, rounds, trials):
    sound = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(sound[:8], "little")
    header = json.loads(sound[8:end])
    for _ in rounds(60):
        text = json.dumps(damaged := damage_json(rng, header)).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + sound[end:])
        with trials.of(changes(header, damaged), StartupError):
            load(folder)
        path.write_bytes(damage_bytes(rng, sound, end))
        with trials.of("bytes", StartupError):
            load(folder)
    trials.check()


def test_tokenizer_settings(folder, rng, rounds, trials):
    token = {"content": "<|im_end|>", "special": True, "lstrip": False}
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<|endoftext|>",
            "eos_token": token,
            "added_tokens_decoder": {"319": token},
            "additional_special_tokens": ["<|im_start|>"],
            "extra_special_tokens": {"image_token": "<|im_start|>"},
            "chat_template": [{"name": "default", "template": CHAT_TEMPLATE}],
        },
        "config.json": {"eos_token_id": [319], "text_config": {"eos_token_id": 317}},
    }
    (folder / "chat_template.jinja").unlink()
    for _ in rounds(100):
        damaged = {name: damage_json(rng, keys) if rng.random() < 0.6 else keys for name, keys in files.items()}
        for name, keys in damaged.items():
            (folder / name).write_text(json.dumps(keys))
        with trials.of([changes(files[name], damaged[name]) for name in files], StartupError):
            ChatModel(ChatConfig(), Tokenizer.load(ModelConfig(str(folder))), 320)
    trials.check()


@pytest.mark.parametrize("file", ["tekken.json", "tiktoken.model"])
def test_file_of_ranks(file, tmp_path, rng, rounds, trials):
    tokens = [base64.b64encode(token).decode() for token in [*(bytes([byte]) for byte in range(256)), b"ab", b"abc"]]
    vocab = [{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)]
    tekken = {
        "config": {"pattern": r"\p{L}+|\s+|.", "default_vocab_size": 262, "default_num_special_tokens": 4},
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
        "vocab": vocab[256:],
    }
    lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)).encode()
    for _ in rounds(60):
        if file == "tekken.json":
            damaged = damage_json(rng, tekken)
            if isinstance(damaged.get("vocab"), list):
                damaged["vocab"] += vocab[:256]
            (tmp_path / file).write_text(json.dumps(damaged))
        else:
            damaged = damage_json(rng, {"added_tokens_decoder": {"258": {"content": "<s>", "special": True}}})
            (tmp_path / "tokenizer_config.json").write_text(json.dumps(damaged))
            (tmp_path / file).write_bytes(rng.choice([lines, damage_bytes(rng, lines, pieces=[b" ", b"\n", b"-"])]))
        with trials.of(damaged, StartupError):
            tokenizer = Tokenizer.load(ModelConfig(str(tmp_path)))
            assert tokenizer.backend.decode(tokenizer.encode("abc 雪", add_special_tokens=False)) == "abc 雪"
    trials.check()


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_adapter(file, checkpoint, tmp_path, rng, rounds, trials):
    patterns = {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {"q_proj": 3}, "target_modules": ["q_proj", "v_proj"]}
    write_adapter(tmp_path, checkpoint, safe=file.endswith("safetensors"), **patterns)
    path, weights = tmp_path / "adapter_config.json", (tmp_path / file).read_bytes()
    sound = {key: value for key, value in read(path).items() if value and key != "target_modules"}
    for _ in rounds(80):
        in_settings = rng.random() < 0.5
        path.write_text(json.dumps(damaged := damage_json(rng, sound) if in_settings else sound))
        (tmp_path / file).write_bytes(weights if in_settings else damage_bytes(rng, weights, 1200))
        with trials.of(changes(sound, damaged), StartupError):
            read_adapter(str(tmp_path), ModelConfig(), LLAMA_WEIGHTS)
    trials.check()


def test_adapter_settings_as_people_save_them_read_like_clean_ones(checkpoint, tmp_path):
    write_adapter(tmp_path, checkpoint)
    for rank, encoding in ("8.0", "utf-8-sig"), ('"8"', "utf-16"):
        (tmp_path / "adapter_config.json").write_text(f'{{"r": {rank},\r\n"lora_alpha": 4}}', encoding)
        adapter = read_adapter(str(tmp_path), ModelConfig(), LLAMA_WEIGHTS)
        assert {factors.scale for factors in adapter.factors.values()} == {0.5}


def test_gguf(folder, tmp_path, rng, rounds, trials):
    sound = write_gguf(folder, tmp_path / "sound.gguf", "Q4_0").read_bytes()
    tokens, after_tokens = sound.index(b"tokenizer.ggml.tokens") + 60, sound.index(b"tokenizer.ggml.bos_token_id")
    for index in rounds(25):
        start, size = rng.choice([(0, tokens), (after_tokens, 1400)])
        (path := tmp_path / f"{index}.gguf").write_bytes(sound[:start] + damage_bytes(rng, sound[start:], size))
        with trials.of(index, StartupError):
            load(path, download_dir=str(tmp_path))
            ChatModel(ChatConfig(), Tokenizer.load(ModelConfig(str(path), download_dir=str(tmp_path))), 320)
    trials.check()
