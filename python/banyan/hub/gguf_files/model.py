"""From a GGUF file's keys and tensor names to those of a Hugging Face checkpoint."""

import re
from pathlib import Path
from typing import Any

from banyan.settings.config import StartupError

ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe"}
KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{piece}": f"mlp.{piece}_proj" for piece in ("gate", "up", "down")},
    **{f"ffn_{piece}_exps": f"mlp.experts.*.{piece}_proj" for piece in ("gate", "up", "down")},
}
ROPE_FACTORS = "rope_freqs.weight"  # Llama 3's scaling, as a divisor for each frequency

_TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
_QUERY_OR_KEY = re.compile(r"(?:blk\.\d+\.)?attn_[qk]\.(?:weight|bias)")

Tensors = dict[str, tuple[Path, Any]]  # by its GGUF name: a tensor's file, and the gguf library's record of it


def describe_model(metadata: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """config.json, and where each tensor lies in the files, by its Hugging Face name."""
    architecture = metadata["general.architecture"]
    if architecture not in ARCHITECTURES:
        raise StartupError(f"The GGUF file's architecture is {architecture}. Supported: {', '.join(ARCHITECTURES)}.")
    config = _config(architecture, metadata, tensors)
    return config, _tensor_index(architecture, tensors, config["head_dim"])


def _config(architecture: str, metadata: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    keys = {config_key: own[gguf_key] for gguf_key, config_key in KEYS.items() if own.get(gguf_key)}
    family = "Mixtral" if architecture == "llama" and "num_experts" in keys else ARCHITECTURES[architecture]
    head_dim = keys.setdefault("head_dim", keys["hidden_size"] // keys["num_attention_heads"])
    keys.setdefault("num_key_value_heads", keys["num_attention_heads"])
    _, embedding = tensors["token_embd.weight"]
    return keys | {
        "architectures": [f"{family}ForCausalLM"],
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": int(embedding.shape[1]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rope_scaling(own, tensors),
        "norm_topk_prob": True,
    }


def _tensor_index(architecture: str, tensors: Tensors, head_dim: int) -> dict[str, dict[str, Any]]:
    index = {}
    for gguf_name, (path, tensor) in tensors.items():
        if gguf_name == ROPE_FACTORS:
            continue
        name = _checkpoint_name(gguf_name)
        shape = [int(size) for size in tensor.shape[::-1]]
        experts = shape.pop(0) if "*" in name else 1  # GGUF stacks them in one tensor
        size = int(tensor.n_bytes) // experts
        # For Llama alone, llama.cpp puts the two elements of a head that RoPE rotates together in adjacent rows.
        is_paired = architecture == "llama" and bool(_QUERY_OR_KEY.fullmatch(gguf_name))
        for expert in range(experts):
            index[name.replace("*", str(expert))] = {
                "path": str(path),
                "size": size,
                "type": tensor.tensor_type.name,
                "shape": shape,
                "paired": head_dim if is_paired else None,
                "offset": int(tensor.data_offset) + expert * size,
            }
    return index


def _checkpoint_name(gguf_name: str) -> str:
    """With * for an expert's number. A name that is not known stays as it is."""
    match = _TENSOR_NAME.fullmatch(gguf_name)
    if not match or match["module"] not in MODULES:
        return gguf_name
    layer = f"model.layers.{match['layer']}." if match["layer"] else ""
    return f"{layer}{MODULES[match['module']]}.{match['kind']}"


def _rope_scaling(own: dict[str, Any], tensors: Tensors) -> dict[str, Any] | None:
    if ROPE_FACTORS in tensors:
        factors = tensors[ROPE_FACTORS][1].data.tolist()
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    kind = own.get("rope.scaling.type", "none")
    if kind == "none":
        return None
    original = own.get("rope.scaling.original_context_length")
    return {"rope_type": kind, "factor": own["rope.scaling.factor"], "original_max_position_embeddings": original}
