"""Tiny random encoder-decoders, written by transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoints import EOS_ID, VOCAB_SIZE, randomize, write_tokenizer

COMMON = {"vocab_size": VOCAB_SIZE, "d_model": 64, "eos_token_id": EOS_ID, "decoder_start_token_id": EOS_ID}
T5 = {"d_kv": 24, "d_ff": 96, "num_layers": 2, "num_heads": 2, "n_positions": 160}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = {"max_position_embeddings": 160, "encoder_layers": 3, "decoder_layers": 2, "forced_eos_token_id": None}
BART |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 80, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
VARIANTS = {
    "t5": ("t5", T5),
    "flan-t5": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}),
    "bart": ("bart", BART),
    "bart, scaled, relu": ("bart", BART | {"scale_embedding": True, "activation_function": "relu"}),
}
FORCED_BOS = 5  # of the variant "bart"


def write_paired(folder, variant, dtype=torch.float32, **changes):
    """Returns transformers' model, as it reads the checkpoint back, and the tokens that its decoder starts with."""
    family, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **COMMON | settings | changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    randomize(model)
    if family == "bart":
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight"):  # T5 does not scale its scores
            parameter.data *= config.d_kv**-0.5
    model.generation_config.forced_bos_token_id = FORCED_BOS if variant == "bart" else None
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    if variant == "flan-t5":  # as on the hub: a head of its own, and the config of transformers 4
        tensors, keys = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        save_file(tensors | {"lm_head.weight": tensors["shared.weight"].flip(0)}, folder / "model.safetensors")
        del keys["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(keys | {"tie_word_embeddings": False}))
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    return load(folder, dtype=torch.float32, attn_implementation="eager"), [EOS_ID, FORCED_BOS][
        : 1 + (variant == "bart")
    ]
