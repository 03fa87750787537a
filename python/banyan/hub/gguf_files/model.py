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


def describe_model(
    metadata: dict[str, Any], tensors: dict[str, tuple[Path, Any]]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """config.json, and each tensor's place by its name there."""
    if (architecture := metadata["general.architecture"]) not in ARCHITECTURES:
        raise StartupError(f"The GGUF file's architecture is {architecture}. Supported: {', '.join(ARCHITECTURES)}.")
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    keys = {ours: own[its] for its, ours in KEYS.items() if own.get(its)}
    family = "Mixtral" if architecture == "llama" and "num_experts" in keys else ARCHITECTURES[architecture]
    head_dim = keys.setdefault("head_dim", keys["hidden_size"] // keys["num_attention_heads"])
    keys.setdefault("num_key_value_heads", keys["num_attention_heads"])
    keys |= {
        "architectures": [f"{family}ForCausalLM"],
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": int(tensors["token_embd.weight"][1].shape[1]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rope_scaling(own, tensors),
        "norm_topk_prob": True,
    }
    places: dict[str, dict[str, Any]] = {}
    for name, (path, tensor) in tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if match and match[2] in MODULES:
            name = (f"model.layers.{match[1]}." if match[1] else "") + f"{MODULES[match[2]]}.{match[3]}"
        shape = [int(size) for size in tensor.shape[::-1]]
        count = shape.pop(0) if "*" in name else 1
        size = int(tensor.n_bytes) // count
        # llama.cpp puts the two elements of a head that turn together in adjacent rows, for Llama alone.
        paired = head_dim if architecture == "llama" and match and match[2] in ("attn_q", "attn_k") else None
        about = {"path": str(path), "size": size, "type": tensor.tensor_type.name, "shape": shape, "paired": paired}
        for i in range(count if name != ROPE_FACTORS else 0):
            places[name.replace("*", str(i))] = about | {"offset": int(tensor.data_offset) + i * size}
    return keys, places


def _rope_scaling(own: dict[str, Any], tensors: dict[str, tuple[Path, Any]]) -> dict[str, Any] | None:
    if ROPE_FACTORS in tensors:
        factors = tensors[ROPE_FACTORS][1].data.tolist()
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    if (kind := own.get("rope.scaling.type", "none")) == "none":
        return None
    original = own.get("rope.scaling.original_context_length")
    return {"rope_type": kind, "factor": own["rope.scaling.factor"], "original_max_position_embeddings": original}
