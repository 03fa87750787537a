import json
import random

import pytest
from transformers import AutoTokenizer

from banyan.settings.config import ModelConfig, StartupError
from banyan.text.tokenizer import Tokenizer
from serving import SMOL
from tokenizer_kinds import awkward_text, train, write_model


def assert_same_ids(source):
    ours, theirs = Tokenizer.load(ModelConfig(str(source))), AutoTokenizer.from_pretrained(source)
    rng = random.Random(1)
    for text in [awkward_text(rng, 30) for _ in range(100)] + ["<|im_start|>user\nIn 1234<|im_end|>\n"]:
        for special in True, False:
            assert ours.encode(text, special) == theirs.encode(text, add_special_tokens=special), text


def test_real_tokenizer_gives_the_ids_of_transformers():
    assert_same_ids(SMOL)


@pytest.mark.parametrize(
    ("kind", "model_type", "settings"),
    [
        ("llama3", "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("gpt2", "llama", {"tokenizer_class": "GPT2Tokenizer", "unk_token": "</s>"}),
        ("qwen2", "qwen2", {"tokenizer_class": "Qwen2Tokenizer", "unk_token": None, "pad_token": "</s>"}),
        ("sentencepiece", "mistral", {"tokenizer_class": "LlamaTokenizer", "unk_token": "</s>"}),
        ("prepending", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "unk_token": "</s>"}),
        ("prepending", "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True, "unk_token": "</s>"}),
    ],
)
def test_each_tokenizer_class_gives_the_ids_of_transformers(tmp_path, kind, model_type, settings):
    assert_same_ids(write_model(tmp_path, train(kind), model_type, **settings))


def test_eos_is_the_union_of_the_tokenizer_and_both_configs(tmp_path):
    write_model(tmp_path, train("gpt2"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 7}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 7]}), encoding="utf-8-sig")
    assert Tokenizer.load(ModelConfig(str(tmp_path))).eos_token_ids == (7, 9, train("gpt2").token_to_id("</s>"))


def test_folder_without_a_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(StartupError, match="--tokenizer-path"):
        Tokenizer.load(ModelConfig(str(tmp_path)))
