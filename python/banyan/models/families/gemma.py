"""Gemma 2 and 3: sandwich norms, and windows in most layers.

Their norms scale by 1 + weight, and that sum is rounded to the model's dtype.
"""

from dataclasses import replace

from banyan.models.families.decoder import DecoderFamily
from banyan.weights.names import LLAMA_WEIGHTS, NameRule, add_one, text_model_rules

_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "use_bidirectional_attention": None,
}

GEMMA2 = DecoderFamily(
    defaults=_GEMMA
    | {
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    fixed={"mlp_bias": False},
    spellings={"hidden_activation": "hidden_act"},
    slides=lambda keys, layer: (layer + 1) % keys.sliding_window_pattern != 0,
    weight_map=(
        *LLAMA_WEIGHTS,
        NameRule(r"norm\.weight$", relayout=add_one),
    ),
    sandwich_norms=True,
    scaled_embedding=True,
)

GEMMA3 = replace(
    GEMMA2,
    defaults=_GEMMA
    | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000.0,
    },
    fixed={"mlp_bias": False, "use_qk_norm": True},
)

GEMMA3_TEXT_PART = replace(
    GEMMA3,
    section="text_config",
    bidirectional_images=True,
    weight_map=(
        *text_model_rules("vision_tower", "multi_modal_projector"),
        *GEMMA3.weight_map,
    ),
)
