"""Checkpoints with a vision tower, of which only the text model is served, against transformers."""

import copy
import json

import pytest
import torch
import transformers

from banyan.models.load import load_model
from banyan.settings.config import ModelConfig
from banyan_kernel.weights import Int4
from checkpoints import TINY, randomize, write_tokenizer
from models.comparison import logprob_errors
from models.variants import DEEPSEEK, MINISTRAL3
from weights.writers import gptq, quantize_checkpoint

TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
MUSE = {"num_hidden_layers": 4, "sliding_window": 7, "qk_scale_factor": 1.7, "output_multiplier": 0.6}
MUSE |= {"final_logit_softcapping": 5.0, "post_norm_eps": 0.05, "rms_norm_eps": 0.01}
TEXT_PARTS = {
    "mistral 3 on mistral": ("mistral3", {"model_type": "mistral", "sliding_window": None}, False),
    "mistral 3 on ministral 3, tied": ("mistral3", MINISTRAL3 | {"model_type": "ministral3"}, True),
    "kimi k2.5": ("kimi_k25", DEEPSEEK | {"model_type": "deepseek_v3"}, False),
    "muse glimmer": ("muse_glimmer", MUSE, False),
}


def write_text_part(folder, name):
    """Returns transformers' model."""
    model_type, text, tied = TEXT_PARTS[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers lacks {model_type}")
    sections = copy.deepcopy({"text_config": TINY | text, "vision_config": TOWER})
    config = transformers.AutoConfig.for_model(model_type, **sections, tie_word_embeddings=tied)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    keys = json.loads((folder / "config.json").read_text())
    del keys["tie_word_embeddings"]  # as most are published
    if model_type == "kimi_k25":
        keys["architectures"] = ["KimiK25ForConditionalGeneration"]
    (folder / "config.json").write_text(json.dumps(keys))
    return model.eval()


@pytest.mark.parametrize("name", TEXT_PARTS)
def test_logprobs_are_transformers(name, tmp_path):
    reference = write_text_part(tmp_path, name)
    assert logprob_errors(tmp_path, "float32", reference, model_impl="native").max() < 1e-4


def test_quantization_config_inside_text_config_is_heeded(tmp_path):
    write_text_part(tmp_path / "plain", "kimi k2.5")
    quantized, _ = quantize_checkpoint(tmp_path / "plain", tmp_path, gptq(32), ignore="^(?!.*experts)")
    keys = json.loads((quantized / "config.json").read_text())
    keys["text_config"]["quantization_config"] = keys.pop("quantization_config")
    (quantized / "config.json").write_text(json.dumps(keys))
    model = load_model(ModelConfig(str(quantized)), torch.device("cpu"))
    assert isinstance(model.layers[1][1].mixer.experts.down.weight, Int4)
