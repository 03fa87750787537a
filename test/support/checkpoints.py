"""Tiny random checkpoints, written by transformers, so that our reader is never checked against our own writer."""

import copy
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 320
BOS_ID, EOS_ID = VOCAB_SIZE - 3, VOCAB_SIZE - 1
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LEARNED_BUFFERS = "correction_bias", "layer_scalar"
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}


def write_checkpoint(
    folder, family="llama", *, seed=0, dtype=torch.float32, shard_size="1GB", original_format=True, **settings
):
    """Writes a model of transformers' type `family`, with `settings` laid over TINY, and returns the folder."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model, seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_format)
    write_tokenizer(folder)
    return Path(folder)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    # transformers' own start (zero biases, unit norms, nearly flat attention) would hide most mistakes.
    learned_buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(LEARNED_BUFFERS)]
    for parameter in [*model.parameters(), *learned_buffers]:
        spread = 0.3 if parameter.ndim == 1 else 1.5 * parameter.shape[-1] ** -0.5
        parameter.data.normal_(1.0 if (parameter == 1).all() else 0.0, spread, generator=generator)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # or a recurrent state would fade within a few tokens, and its faults with it
            parameter.data -= 3
        # Gemma 4 does not scale its scores. With unit norms they would be huge, and magnify float32's noise.
        if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter.data *= 2 * parameter.numel() ** -0.5


def write_tokenizer(folder):
    """Byte-level BPE of VOCAB_SIZE tokens: the 256 bytes, a few merges, then SPECIAL_TOKENS."""
    pairs = [(first, second) for first in "Ġetao" for second in "etaoinshrdlcu"][: BOS_ID - 256]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in pairs]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL_TOKENS[0],
        eos_token=SPECIAL_TOKENS[2],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def load_reference(folder, dtype=torch.float32, **options):
    """transformers' own model for a checkpoint."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=dtype, attn_implementation="eager", **options)
    if model.config.model_type == "gpt_oss":  # transformers 5.17 clamps at 7, whatever the config says
        for layer in model.model.layers:
            layer.mlp.experts.limit = getattr(model.config, "swiglu_limit", 7.0)
    return model


def respell_as_transformers_4(folder):
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text())
    if "rope_parameters" not in config:
        return
    if config["model_type"] == "gemma4_text":  # it is newer than that, and was published with these keys
        [full] = {json.dumps(layer) for layer in config.pop("per_layer_config").values()}
        config["global_head_dim"] = json.loads(full)["head_dim"]
        config["num_global_key_value_heads"] = json.loads(full).get("num_key_value_heads")
        path.write_text(json.dumps(config))
        return
    rope = config.pop("rope_parameters")
    if "sliding_attention" in rope:
        rope, config["rope_local_base_freq"] = rope["full_attention"], rope["sliding_attention"]["rope_theta"]
    keeps_types = config["model_type"] == "ministral"  # it has no other way to name its windowed layers
    if not keeps_types and "linear_attention" in (types := config.pop("layer_types", None) or []):
        config["full_attention_interval"] = types.index("full_attention") + 1
    config["torch_dtype"], config["rope_theta"] = config.pop("dtype"), rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    path.write_text(json.dumps(config))
