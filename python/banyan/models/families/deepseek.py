"""DeepSeek V2 and V3, which have MLA and MoE with grouped routing, and those built like V3: GLM-4.7-Flash and Kimi."""

from dataclasses import replace

from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.glm import GLM4_MOE
from banyan.weights.names import NameRule, text_model_rules

_LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

DEEPSEEK_V2 = DecoderFamily(
    defaults=_LATENT
    | {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "num_experts": 64,
        "num_experts_per_tok": None,
        "moe_intermediate_size": 1407,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
        "n_group": None,
        "topk_group": None,
    },
    fixed={"mlp_bias": False, "norm_topk_prob": False},
    spellings={"n_routed_experts": "num_experts"},
    weight_map=GLM4_MOE.weight_map,
)

DEEPSEEK_V3 = DecoderFamily(
    defaults=_LATENT
    | {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "rope_interleave": True,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "num_nextn_predict_layers": 1,
    },
    fixed={
        "mlp_bias": False,
        "scoring_func": "sigmoid",
        "score_correction": True,
    },
    spellings={
        "n_routed_experts": "num_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
    weight_map=GLM4_MOE.weight_map,
    draft_layout=GLM4_MOE.draft_layout,
)

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults=DEEPSEEK_V3.defaults
    | {
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
    },
)

KIMI_K25_TEXT_PART = replace(
    DEEPSEEK_V3,
    section="text_config",
    weight_map=(
        *text_model_rules("vision_tower", "mm_projector"),
        NameRule(r"^model\.blocks\.", "model.layers."),  # as transformers saves it
        *DEEPSEEK_V3.weight_map,
    ),
)
