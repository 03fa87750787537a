"""GPT-2: learned positions, layer norms, and an MLP without a gate."""

from banyan.models.families.decoder import DecoderFamily
from banyan.weights.names import NameRule, transpose

GPT2 = DecoderFamily(
    defaults={
        "max_position_embeddings": 1024,
        "hidden_act": "gelu_new",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    fixed={"attention_bias": True, "mlp_bias": True}
    | dict.fromkeys(["num_key_value_heads", "head_dim", "sliding_window", "rope_parameters", "rope_scaling"]),
    spellings={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    weight_map=(
        NameRule(r"\.attn\.(masked_)?bias$", None),  # saved causal masks
        NameRule(r"^transformer\.", ""),
        NameRule(r"\.c_(attn|proj|fc)\.weight$", relayout=transpose),
        NameRule(r"^wte\.", "model.embed_tokens."),
        NameRule(r"^wpe\.", "model.embed_positions."),
        NameRule(r"^ln_f\.", "model.norm."),
        NameRule(r"^h\.", "model.layers."),
        NameRule(r"\.ln_1\.", ".input_layernorm."),
        NameRule(r"\.ln_2\.", ".post_attention_layernorm."),
        NameRule(r"\.attn\.c_attn\.", ".self_attn.qkv_proj."),
        NameRule(r"\.attn\.c_proj\.", ".self_attn.o_proj."),
        NameRule(r"\.mlp\.c_fc\.", ".mlp.up_proj."),
        NameRule(r"\.mlp\.c_proj\.", ".mlp.down_proj."),
    ),
    gated_mlp=False,
    layer_norms=True,
    learned_positions=True,
)
