"""The table of model variants: transformers' type for each, and the settings of a tiny checkpoint."""

import torch

from checkpoints import VOCAB_SIZE


def rope(rope_type, **keys):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **keys}}


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GEMMA = {"sliding_window": 7, "query_pre_attn_scalar": 40, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
GPT_OSS = {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 7, "swiglu_limit": 1.5}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
DEEPSEEK = LATENT | GLM | {"num_key_value_heads": 4, "head_dim": 8}
DEEPSEEK |= {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
HYBRID = DELTA | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID_MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48}
SHARING = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "sliding_window": 7}
SHARING |= {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]}
SHARING |= {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8}
GEMMA4_SMALL = SHARING | {"global_head_dim": 32, "use_double_wide_mlp": True, "tie_word_embeddings": True}
GEMMA4 = {"num_hidden_layers": 3, "sliding_window": 7, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True}
GEMMA4 |= {"attention_k_eq_v": True, "global_head_dim": 32, "num_global_key_value_heads": 1}
GEMMA4 |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "final_logit_softcapping": 5.0}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32}
MINISTRAL3 = rope("yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.3)
MINIMAX = {"num_local_experts": 6, "num_experts_per_tok": 3} | rope("default", partial_rotary_factor=0.5)
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
NEMOTRON_MOE = MAMBA | GLM | {"moe_shared_expert_intermediate_size": 48, "routed_scaling_factor": 1.5}
NEMOTRON_LATENT = NEMOTRON_MOE | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 32}
VARIANTS = {
    "llama": ("llama", rope("default")),
    "llama, groups of 1, biases": ("llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama, groups of 4, tied": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama, gelu, large eps": ("llama", {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}),
    "llama, a window that it ignores": ("llama", {"sliding_window": 7}),
    "llama, sharded bf16": ("llama", {"shard_size": "40KB", "dtype": torch.bfloat16}),
    "llama, linear rope": ("llama", rope("linear", factor=2.5)),
    "llama, llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH)),
    "mistral, window": ("mistral", {"sliding_window": 7}),
    "mistral, groups of 3": ("mistral", {"sliding_window": None, "num_attention_heads": 6, "head_dim": 32}),
    "ministral": ("ministral", {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}),
    "ministral 3": ("ministral3", MINISTRAL3),
    "qwen2, window off, fp16": ("qwen2", QWEN_WINDOW | {"use_sliding_window": False, "dtype": torch.float16}),
    "qwen2, window in the last layer": ("qwen2", QWEN_WINDOW),
    "qwen2, yarn": ("qwen2", rope("yarn", **STRETCH)),
    "qwen2, yarn with a set magnitude": ("qwen2", rope("yarn", attention_factor=1.3, **STRETCH)),
    "qwen3, tied, large eps": ("qwen3", {"tie_word_embeddings": True, "head_dim": 32, "rms_norm_eps": 0.01}),
    "qwen3, biases, window": ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    "qwen3, tuned yarn": (
        "qwen3",
        rope("yarn", beta_fast=8.0, beta_slow=2.0, truncate=False, mscale=1.0, mscale_all_dim=0.5, **STRETCH),
    ),
    "mixtral, window": ("mixtral", {"sliding_window": 7}),
    "mixtral, stacked experts": ("mixtral", {"num_local_experts": 4, "original_format": False}),
    "qwen2-moe-shared-like-routed": (
        "qwen2_moe",
        EXPERTS | {"shared_expert_intermediate_size": EXPERTS["moe_intermediate_size"]},
    ),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 48}),
    "qwen2-moe, a dense layer, window": (
        "qwen2_moe",
        EXPERTS | QWEN_WINDOW | {"shared_expert_intermediate_size": 48, "decoder_sparse_step": 2, "qkv_bias": False},
    ),
    "qwen3-moe, sharded": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "shard_size": "90KB"}),
    "qwen3-moe, stacked experts, a dense layer, window": (
        "qwen3_moe",
        EXPERTS | QWEN_WINDOW | {"mlp_only_layers": [1], "original_format": False},
    ),
    "qwen3-next, a dense layer": ("qwen3_next", HYBRID_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "qwen3.5, tied, two taps": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
    "qwen3.5, biases": ("qwen3_5_text", HYBRID | {"attention_bias": True, "linear_num_value_heads": 2}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_MOE),
    "glm-4.5, biases": ("glm4_moe", GLM | {"attention_bias": True, "first_k_dense_replace": 0}),
    "glm-4.5, groups, qk norm": (
        "glm4_moe",
        GLM | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True, "n_shared_experts": 2},
    ),
    "deepseek v2, plain queries": ("deepseek_v2", DEEPSEEK | {"q_lora_rank": None}),
    "deepseek v2, groups, yarn": (
        "deepseek_v2",
        DEEPSEEK | {"topk_method": "group_limited_greedy"} | rope("yarn", mscale=0.7, mscale_all_dim=0.7, **STRETCH),
    ),
    "deepseek v3, halves turn, biases": ("deepseek_v3", DEEPSEEK | {"rope_interleave": False, "attention_bias": True}),
    "deepseek v3": ("deepseek_v3", DEEPSEEK | {"rms_norm_eps": 0.01}),
    "glm-4.7-flash": ("glm4_moe_lite", DEEPSEEK | {"mlp_layer_types": ["sparse", "dense"], "v_head_dim": 24}),
    "minimax m2, one KV head": ("minimax_m2", MINIMAX | {"num_key_value_heads": 1}),
    "minimax m2": ("minimax_m2", MINIMAX),
    "nemotron-h, dense, biases": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M-*M", "use_bias": True}),
    "nemotron-h": ("nemotron_h", NEMOTRON_MOE | {"hybrid_override_pattern": "M*EME"}),
    "nemotron-h, latent experts": ("nemotron_h", NEMOTRON_LATENT),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gemma 2, no caps": ("gemma2", GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma 2, tight caps": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma 3, head of 256": ("gemma3_text", GEMMA | {"head_dim": 256, "query_pre_attn_scalar": 4096}),
    "gemma 3, two ropes": ("gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPE}),
    "gemma 4, shared KV, per-layer embeddings": ("gemma4_text", GEMMA4_SMALL | {"rms_norm_eps": 0.01}),
    "gemma 4, keys as values": ("gemma4_text", GEMMA4),
    "gemma 4, experts": ("gemma4_text", GEMMA4_MOE),
    "phi-3, window": ("phi3", {"sliding_window": 7, "pad_token_id": None}),
    "phi-3, partial rotary": ("phi3", {"pad_token_id": None} | rope("default", partial_rotary_factor=0.75)),
    "smollm3, listed layers": ("smollm3", {"no_rope_layers": [0, 1], "pad_token_id": None} | rope("yarn", **STRETCH)),
    "smollm3, window": ("smollm3", QWEN_WINDOW | {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "gpt-2, scale by layer": ("gpt2", {"n_inner": 80, "scale_attn_by_inverse_layer_idx": True}),
    "gpt-2": ("gpt2", {}),
}
