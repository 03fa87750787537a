"""The model families, by their names in config.json."""

from dataclasses import replace

from banyan.hub.checkpoint import find_architecture
from banyan.media.families import VISION_FAMILIES, find_vision
from banyan.models.family import Family, Keys
from banyan.settings.config import StartupError
from banyan.weights.names import LLAMA_WEIGHTS, Rule, add_one, deinterleave, transpose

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
    slides=lambda traits, layer: traits.use_sliding_window and layer >= traits.max_window_layers,
)

QWEN2_MOE = Family(
    defaults=_QWEN_MOE
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    | {"shared_expert_intermediate_size": 5632, "qkv_bias": True},
    fixed=_NO_BIASES | {"shared_expert_gate": True},
    slides=lambda traits, layer: traits.use_sliding_window and layer % 2 == 0 and layer < traits.max_window_layers,
)

QWEN3 = Family(defaults=_QWEN | {"head_dim": 128}, fixed={"mlp_bias": False, "use_qk_norm": True}, slides=QWEN2.slides)

QWEN3_MOE = Family(
    defaults=_QWEN_MOE | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    fixed=QWEN3.fixed | {"layer_types": None},
    spellings=_LOCAL_EXPERTS,
    slides=lambda traits, layer: traits.use_sliding_window,
)

QWEN3_5 = Family(
    defaults={
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    | {"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 4},
    fixed=QWEN3.fixed | {"sliding_window": None},
    section="text_config",
    slides=lambda traits, layer: False,
    weight_map=(
        *LLAMA_WEIGHTS,
        Rule(r"^(model\.)?(mtp|visual)\.", None),
        Rule(r"^model\.language_model\.", "model."),
        Rule(r"(?<!linear_attn\.)norm\.weight$", relayout=add_one),
    ),
    gated_attention=True,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    defaults=QWEN3_5.defaults
    | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    fixed=QWEN3_5.fixed | {"shared_expert_gate": True},
)

QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    defaults=QWEN3_5_MOE.defaults
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None},
    fixed=QWEN3_5_MOE.fixed | {"interleaved_projections": True},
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

_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

DEEPSEEK_V2 = Family(
    defaults=_LATENT
    | {"max_position_embeddings": 2048, "first_k_dense_replace": 0}
    | {"num_experts": 64, "num_experts_per_tok": None, "moe_intermediate_size": 1407, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.0, "topk_method": "greedy", "n_group": None, "topk_group": None},
    fixed={"mlp_bias": False, "norm_topk_prob": False},
    spellings={"n_routed_experts": "num_experts"},
    weight_map=GLM4_MOE.weight_map,
)

DEEPSEEK_V3 = Family(
    defaults=_LATENT
    | {"max_position_embeddings": 4096, "first_k_dense_replace": 3, "rope_interleave": True}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 8, "topk_group": 4}
    | {"num_nextn_predict_layers": 1},
    fixed={"mlp_bias": False, "scoring_func": "sigmoid", "score_correction": True},
    spellings={"n_routed_experts": "num_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    weight_map=GLM4_MOE.weight_map,
)

GPT_OSS = Family(
    defaults={"max_position_embeddings": 131072, "rope_theta": 150_000.0, "rms_norm_eps": 1e-5, "head_dim": 64}
    | {"attention_bias": True, "sliding_window": 128, "num_key_value_heads": 8}
    | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    fixed={"mlp_bias": True},
    spellings=_LOCAL_EXPERTS,
    slides=lambda traits, layer: layer % 2 == 0,
    weight_map=(
        Rule(r"\.router\.", ".gate."),
        Rule(r"\.experts\.(gate_up|down)_proj$", relayout=transpose),
        Rule(r"\.experts\.gate_up_proj", relayout=deinterleave),
    ),
    sinks=True,
    takes_mxfp4=True,
)

_GEMMA = (
    {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
    | {"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096}
    | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "use_bidirectional_attention": None}
)

GEMMA2 = Family(
    defaults=_GEMMA
    | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    fixed={"mlp_bias": False},
    spellings={"hidden_activation": "hidden_act"},
    slides=lambda traits, layer: (layer + 1) % traits.sliding_window_pattern != 0,
    weight_map=(
        *LLAMA_WEIGHTS,
        Rule(r"norm\.weight$", relayout=add_one),
        Rule(r"\.post_attention_layernorm\.", ".self_attn.output_norm."),
        Rule(r"\.pre_feedforward_layernorm\.", ".post_attention_layernorm."),
        Rule(r"\.post_feedforward_layernorm\.", ".mlp.output_norm."),
    ),
    output_norms=True,
    scaled_embedding=True,
)

GEMMA3 = replace(
    GEMMA2,
    defaults=_GEMMA
    | {"vocab_size": 262208, "max_position_embeddings": 131072, "final_logit_softcapping": None}
    | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 10_000.0},
    fixed={"mlp_bias": False, "use_qk_norm": True},
)

GEMMA3_TEXT_PART = replace(
    GEMMA3,
    section="text_config",
    weight_map=(
        Rule(r"^(model\.)?(vision_tower|multi_modal_projector)\.", None),
        Rule(r"^language_model\.", ""),
        Rule(r"^model\.language_model\.", "model."),
        *GEMMA3.weight_map,
    ),
)

PHI3 = Family(
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    fixed=_NO_BIASES | {"layer_types": None},
)

SMOLLM3 = Family(
    defaults={"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
    | {"num_key_value_heads": 4, "use_sliding_window": False, "no_rope_layers": None, "no_rope_layer_interval": 4},
    slides=lambda traits, layer: traits.use_sliding_window and not traits.rotates(layer),
)

GPT2 = Family(
    defaults={"max_position_embeddings": 1024, "hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
    | {"tie_word_embeddings": True, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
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
        Rule(r"\.attn\.(masked_)?bias$", None),  # saved causal masks
        Rule(r"^transformer\.", ""),
        Rule(r"\.c_(attn|proj|fc)\.weight$", relayout=transpose),
        Rule(r"^wte\.", "model.embed_tokens."),
        Rule(r"^wpe\.", "model.embed_positions."),
        Rule(r"^ln_f\.", "model.norm."),
        Rule(r"^h\.", "model.layers."),
        Rule(r"\.ln_1\.", ".input_layernorm."),
        Rule(r"\.ln_2\.", ".post_attention_layernorm."),
        Rule(r"\.attn\.c_attn\.", ".self_attn.qkv_proj."),
        Rule(r"\.attn\.c_proj\.", ".self_attn.o_proj."),
        Rule(r"\.mlp\.c_fc\.", ".mlp.up_proj."),
        Rule(r"\.mlp\.c_proj\.", ".mlp.down_proj."),
    ),
    gated_mlp=False,
    layer_norms=True,
    learned_positions=True,
)

FAMILIES: dict[str, Family] = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": MISTRAL,
    "MixtralForCausalLM": MIXTRAL,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen2MoeForCausalLM": QWEN2_MOE,
    "Qwen3ForCausalLM": QWEN3,
    "Qwen3MoeForCausalLM": QWEN3_MOE,
    "Qwen3NextForCausalLM": QWEN3_NEXT,
    "Qwen3_5ForCausalLM": QWEN3_5,
    "Qwen3_5ForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForCausalLM": QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5_MOE,
    "Glm4MoeForCausalLM": GLM4_MOE,
    "DeepseekV2ForCausalLM": DEEPSEEK_V2,
    "DeepseekV3ForCausalLM": DEEPSEEK_V3,
    "GptOssForCausalLM": GPT_OSS,
    "Gemma2ForCausalLM": GEMMA2,
    "Gemma3ForCausalLM": GEMMA3,
    "Gemma3ForConditionalGeneration": GEMMA3_TEXT_PART,
    "Phi3ForCausalLM": PHI3,
    "SmolLM3ForCausalLM": SMOLLM3,
    "GPT2LMHeadModel": GPT2,
}


def find_family(config: Keys) -> Family:
    if family := find_architecture(config, FAMILIES):
        return family
    if vision := find_vision(config):
        from banyan.models.vision.text import text_family  # importing transformers takes seconds

        return text_family(vision, config, FAMILIES)
    supported = ", ".join([*FAMILIES, *VISION_FAMILIES])
    raise StartupError(f"config.json has the architectures {config.get('architectures')}. Supported: {supported}.")
