"""The model families, by their names in config.json."""

from banyan.config import StartupError
from banyan.models.family import Family, Keys
from banyan.models.weight_map import LLAMA_WEIGHTS, Rule

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_QWEN_MOE = _QWEN | {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": None}
_LOCAL_EXPERTS = {"num_local_experts": "num_experts"}

LLAMA = Family(defaults={"max_position_embeddings": 2048}, fixed={"sliding_window": None})

MISTRAL = Family(defaults=_MISTRAL | {"sliding_window": 4096}, fixed=_NO_BIASES)

MIXTRAL = Family(
    defaults=_MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2},
    fixed=_NO_BIASES,
    spellings=_LOCAL_EXPERTS,
    weight_map=(
        *LLAMA_WEIGHTS,
        Rule(r"\.block_sparse_moe\.", ".mlp."),
        Rule(r"\.w1\.", ".gate_proj."),
        Rule(r"\.w2\.", ".down_proj."),
        Rule(r"\.w3\.", ".up_proj."),
    ),
)

QWEN2 = Family(
    defaults=_QWEN,
    fixed=_NO_BIASES | {"qkv_bias": True},
    slides=lambda _, traits, layer: traits.use_sliding_window and layer >= traits.max_window_layers,
)

QWEN2_MOE = Family(
    defaults=_QWEN_MOE
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
    fixed=_NO_BIASES | {"shared_expert_gate": True},
    slides=lambda _, traits, layer: traits.use_sliding_window and layer % 2 == 0 and layer < traits.max_window_layers,
)

QWEN3 = Family(defaults=_QWEN | {"head_dim": 128}, fixed={"mlp_bias": False, "use_qk_norm": True}, slides=QWEN2.slides)

QWEN3_MOE = Family(
    defaults=_QWEN_MOE | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    fixed=QWEN3.fixed | {"layer_types": None},
    spellings=_LOCAL_EXPERTS,
    slides=lambda _, traits, layer: traits.use_sliding_window,
)

GLM4_MOE = Family(
    defaults={"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
    | {"qkv_bias": False, "use_qk_norm": False, "num_nextn_predict_layers": 1, "first_k_dense_replace": 1}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1}
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1},
    fixed=_NO_BIASES | {"sliding_window": None, "scoring_func": "sigmoid", "score_correction": True},
    spellings={
        "n_routed_experts": "num_experts",
        "attention_bias": "qkv_bias",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
    weight_map=(*LLAMA_WEIGHTS, Rule(r"\.shared_experts\.", ".shared_expert.")),
)

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": MISTRAL,
    "MixtralForCausalLM": MIXTRAL,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen2MoeForCausalLM": QWEN2_MOE,
    "Qwen3ForCausalLM": QWEN3,
    "Qwen3MoeForCausalLM": QWEN3_MOE,
    "Glm4MoeForCausalLM": GLM4_MOE,
}


def find_family(config: Keys) -> Family:
    architectures = config.get("architectures")
    for name, family in FAMILIES.items():
        if isinstance(architectures, list) and name in architectures:
            return family
    raise StartupError(f"config.json has the architectures {architectures}. Supported: {', '.join(FAMILIES)}.")
