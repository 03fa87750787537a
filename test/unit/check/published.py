"""The config.json of each model in the launch lines: transformers' own for its class, at the published sizes."""

import copy
from typing import NamedTuple

import pytest
import transformers


class Published(NamedTuple):
    architecture: str
    model_type: str
    sizes: dict  # of the text model, where they are not transformers' defaults
    quantization: dict | None = None
    text_type: str | None = None  # if the sizes belong in a text_config

    def config(self, **sections):
        if self.model_type not in transformers.CONFIG_MAPPING:
            pytest.skip(f"this version of transformers lacks {self.model_type}")
        settings = copy.deepcopy(self.sizes)
        if self.text_type:
            settings = {"text_config": settings | {"model_type": self.text_type}, **copy.deepcopy(sections)}
        return transformers.AutoConfig.for_model(self.model_type, architectures=[self.architecture], **settings)


def sizes(hidden, layers, heads, kv_heads, vocabulary, context, **others):
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **others,
    }


def compressed(weights, activations=None, ignore=("lm_head",)):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)}


FLOAT8 = {"type": "float", "num_bits": 8}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MINIMAX_FP8 = BLOCK_FP8 | {"fmt": "float8_e4m3fn"}
STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
ROW_FP8 = compressed(FLOAT8 | {"strategy": "channel"}, FLOAT8 | {"strategy": "token", "dynamic": True})
INT4_EXPERTS = compressed(
    {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
    ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
)
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
MODELOPT_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

QWEN_DENSE = "Qwen3_5ForConditionalGeneration", "qwen3_5"
QWEN_MOE = "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"
QWEN_CODER = "Qwen3MoeForCausalLM", "qwen3_moe"
GEMMA = "Gemma4ForConditionalGeneration", "gemma4"
GLM = "Glm4MoeForCausalLM", "glm4_moe"
NEMOTRON = "NemotronHForCausalLM", "nemotron_h"
DEEPSEEK = "DeepseekV3ForCausalLM", "deepseek_v3"

QWEN_27B = sizes(5120, 64, 24, 4, 248320, 262144, intermediate_size=17408, linear_num_value_heads=48)
QWEN_35B = sizes(2048, 40, 16, 2, 248320, 262144, num_experts=256, moe_intermediate_size=512, mtp_num_hidden_layers=1)
QWEN_397B = sizes(
    4096, 60, 32, 2, 248320, 262144, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024, linear_num_value_heads=64, mtp_num_hidden_layers=1,
)  # fmt: skip
CODER_30B = sizes(2048, 48, 32, 4, 151936, 262144, head_dim=128, num_experts=128, moe_intermediate_size=768)
CODER_480B = sizes(6144, 62, 96, 8, 151936, 262144, head_dim=128, num_experts=160, moe_intermediate_size=2560)
GLM_355B = sizes(
    5120, 92, 96, 8, 151552, 202752, head_dim=128, intermediate_size=12288, moe_intermediate_size=1536,
    n_routed_experts=160, first_k_dense_replace=3, attention_bias=True, use_qk_norm=True, num_nextn_predict_layers=1,
)  # fmt: skip
GEMMA_E4B = sizes(2560, 42, 8, 2, 262144, 131072, intermediate_size=10240, num_kv_shared_layers=18)
LARGE_GEMMA = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
GEMMA_26B = LARGE_GEMMA | sizes(
    2816, 30, 16, 8, 262144, 262144, intermediate_size=2112, num_global_key_value_heads=2,
    enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
)  # fmt: skip
GEMMA_31B = LARGE_GEMMA | sizes(5376, 60, 32, 16, 262144, 262144, intermediate_size=21504, num_global_key_value_heads=4)
NEMOTRON_NANO = sizes(
    2688, 52, 32, 2, 131072, 262144, mamba_num_heads=64, n_routed_experts=128, num_experts_per_tok=6,
    moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
    hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
)  # fmt: skip
NEMOTRON_SUPER = sizes(
    4096, 88, 32, 2, 131072, 262144, mamba_num_heads=128, n_routed_experts=512, num_experts_per_tok=22,
    moe_intermediate_size=2688, moe_shared_expert_intermediate_size=5376, moe_latent_size=1024,
    hybrid_override_pattern="MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
)  # fmt: skip
MINIMAX = sizes(3072, 62, 48, 8, 200064, 204800, rotary_dim=64)
KIMI = sizes(7168, 61, 64, 64, 163840, 262144, n_routed_experts=384, first_k_dense_replace=1, n_group=1, topk_group=1)
KIMI |= {"num_nextn_predict_layers": 0}
DEVSTRAL = sizes(12288, 88, 96, 8, 131072, 262144, intermediate_size=28672)
MINISTRAL = sizes(5120, 40, 32, 8, 131072, 262144, intermediate_size=16384)
LLAMA_70B = sizes(8192, 80, 64, 8, 128256, 131072, intermediate_size=28672)

PUBLISHED = {
    "Qwen3.5-397B-A17B": Published(*QWEN_MOE, QWEN_397B, None, "qwen3_5_moe_text"),
    "Qwen3.6-35B-A3B-FP8": Published(*QWEN_MOE, QWEN_35B, BLOCK_FP8, "qwen3_5_moe_text"),
    "Qwen3.6-27B-FP8": Published(*QWEN_DENSE, QWEN_27B, BLOCK_FP8, "qwen3_5_text"),
    "Qwen3.8-27B-NVFP4": Published(*QWEN_DENSE, QWEN_27B, MODELOPT_NVFP4, "qwen3_5_text"),
    "Qwen3-Coder-30B-A3B-Instruct": Published(*QWEN_CODER, CODER_30B),
    "Qwen3-Coder-480B-A35B-Instruct-FP8": Published(*QWEN_CODER, CODER_480B, BLOCK_FP8),
    "gpt-oss-120b": Published("GptOssForCausalLM", "gpt_oss", {}, {"quant_method": "mxfp4"}),
    "GLM-4.7": Published(*GLM, GLM_355B),
    "GLM-4.7-FP8": Published(*GLM, GLM_355B, ROW_FP8),
    "GLM-4.7-Flash": Published("Glm4MoeLiteForCausalLM", "glm4_moe_lite", {}),
    "gemma-4-E4B-it": Published(*GEMMA, GEMMA_E4B, None, "gemma4_text"),
    "gemma-4-26B-A4B-it": Published(*GEMMA, GEMMA_26B, None, "gemma4_text"),
    "gemma-4-31B-it": Published(*GEMMA, GEMMA_31B, None, "gemma4_text"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-FP8": Published(*NEMOTRON, NEMOTRON_NANO, MODELOPT_FP8),
    "NVIDIA-Nemotron-3-Super-120B-A12B-BF16": Published(*NEMOTRON, NEMOTRON_SUPER),
    "MiniMax-M2.7": Published("MiniMaxM2ForCausalLM", "minimax_m2", MINIMAX, MINIMAX_FP8),
    "Kimi-K2.6": Published("KimiK25ForConditionalGeneration", "kimi_k25", KIMI, INT4_EXPERTS, "deepseek_v3"),
    "Kimi-K2-Thinking": Published(*DEEPSEEK, KIMI, INT4_EXPERTS),
    "DeepSeek-V3.1-Terminus": Published(*DEEPSEEK, {"max_position_embeddings": 163840}, BLOCK_FP8),
    "DeepSeek-R1-0528": Published(*DEEPSEEK, {"max_position_embeddings": 163840}, BLOCK_FP8),
    "Devstral-2-123B-Instruct-2512": Published("Ministral3ForCausalLM", "ministral3", DEVSTRAL, STATIC_FP8),
    "Ministral-3-14B-Instruct-2512": Published(
        "Mistral3ForConditionalGeneration", "mistral3", MINISTRAL, STATIC_FP8, "ministral3"
    ),
    "Llama-3.3-70B-Instruct": Published("LlamaForCausalLM", "llama", LLAMA_70B),
    "GLM-5-FP8": Published("GlmMoeDsaForCausalLM", "glm_moe_dsa", {}, BLOCK_FP8),
    "GLM-5.2-FP8": Published("GlmMoeDsaForCausalLM", "glm_moe_dsa", {}, BLOCK_FP8),
    "DeepSeek-V3.2-Exp": Published("DeepseekV32ForCausalLM", "deepseek_v32", {}, BLOCK_FP8),
    "DeepSeek-V4-Pro": Published("DeepseekV4ForCausalLM", "deepseek_v4", {}, BLOCK_FP8),
    "Llama-4-Scout-17B-16E-Instruct": Published("Llama4ForConditionalGeneration", "llama4", {}),
}
