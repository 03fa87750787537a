"""Qwen 2 and 3, dense and MoE, and the hybrids with Gated DeltaNet: Qwen3-Next and Qwen 3.5."""

from dataclasses import replace

from banyan.models.draft_layer import DraftLayout
from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.settings import LOCAL_EXPERTS, NO_BIASES
from banyan.weights.names import LLAMA_WEIGHTS, NameRule, add_one

_QWEN = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}

_QWEN_MOE = _QWEN | {
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}

QWEN2 = DecoderFamily(
    defaults=_QWEN,
    fixed=NO_BIASES | {"qkv_bias": True},
    slides=lambda keys, layer: keys.use_sliding_window and layer >= keys.max_window_layers,
)

QWEN2_MOE = DecoderFamily(
    defaults=_QWEN_MOE
    | {
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
    },
    fixed=NO_BIASES | {"shared_expert_gate": True},
    slides=lambda keys, layer: keys.use_sliding_window and layer % 2 == 0 and layer < keys.max_window_layers,
)

QWEN3 = DecoderFamily(
    defaults=_QWEN | {"head_dim": 128}, fixed={"mlp_bias": False, "use_qk_norm": True}, slides=QWEN2.slides
)

QWEN3_MOE = DecoderFamily(
    defaults=_QWEN_MOE
    | {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    fixed=QWEN3.fixed | {"layer_types": None},
    spellings=LOCAL_EXPERTS,
    slides=lambda keys, layer: keys.use_sliding_window,
)

QWEN3_VL_MOE = replace(QWEN3_MOE, fixed=QWEN3_MOE.fixed | {"norm_topk_prob": True})

_DRAFT_LAYOUT = DraftLayout(
    prefix="mtp.",
    blocks="layers.0",
    embedding_norm="pre_fc_norm_embedding",
    state_norm="pre_fc_norm_hidden",
    join="fc",
    final_norm="norm",
    weight_map=(
        *LLAMA_WEIGHTS,
        NameRule(r"^model\.mtp\.", "mtp."),
        NameRule(r"^mtp\.layers\.[1-9]", None),
        NameRule(r"norm(_embedding|_hidden)?\.weight$", relayout=add_one),
    ),
)

QWEN3_5 = DecoderFamily(
    defaults={
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "full_attention_interval": 4,
        "num_nextn_predict_layers": 1,
    },
    fixed=QWEN3.fixed | {"sliding_window": None},
    spellings={"mtp_num_hidden_layers": "num_nextn_predict_layers"},
    section="text_config",
    slides=lambda keys, layer: False,
    weight_map=(
        *LLAMA_WEIGHTS,
        NameRule(r"^(model\.)?(mtp|visual)\.", None),
        NameRule(r"^model\.language_model\.", "model."),
        NameRule(r"(?<!linear_attn\.)norm\.weight$", relayout=add_one),
    ),
    draft_layout=_DRAFT_LAYOUT,
    gated_attention=True,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    defaults=QWEN3_5.defaults
    | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    fixed=QWEN3_5.fixed | {"shared_expert_gate": True},
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    defaults=QWEN3_5_MOE.defaults
    | {
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    fixed=QWEN3_5_MOE.fixed | {"interleaved_projections": True},
)
