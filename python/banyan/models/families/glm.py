"""GLM-4.5 to 4.7: MoE with a shared expert, and an MTP layer. GLM-4.7-Flash has MLA, and is in deepseek.py."""

from banyan.models.draft_layer import DraftLayout
from banyan.models.families.decoder import DecoderFamily
from banyan.models.families.settings import NO_BIASES
from banyan.weights.names import LLAMA_WEIGHTS, NameRule

_WEIGHTS = *LLAMA_WEIGHTS, NameRule(r"\.shared_experts\.", ".shared_expert.")

_DRAFT_LAYOUT = DraftLayout(
    prefix="model.layers.{index}.",
    blocks="",
    embedding_norm="enorm",
    state_norm="hnorm",
    join="eh_proj",
    final_norm="shared_head.norm",
    # The layer is saved with copies of the model's embedding and output matrix.
    weight_map=(*_WEIGHTS, NameRule(r"\.(embed_tokens|shared_head\.head)\.", None)),
)

GLM4_MOE = DecoderFamily(
    defaults={
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "qkv_bias": False,
        "use_qk_norm": False,
        "num_nextn_predict_layers": 1,
        "first_k_dense_replace": 1,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    fixed=NO_BIASES
    | {
        "sliding_window": None,
        "scoring_func": "sigmoid",
        "score_correction": True,
    },
    spellings={
        "n_routed_experts": "num_experts",
        "attention_bias": "qkv_bias",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
    weight_map=_WEIGHTS,
    draft_layout=_DRAFT_LAYOUT,
)
