"""Calculates the tables of docs/sizing.md. Each rank's share is built by the real decoder, without memory."""

import math

import torch

from banyan.distributed.groups import Group, ParallelContext
from banyan.layers.parameters import Parameters
from banyan.models.families import find_family
from banyan.models.transformer import Transformer
from banyan.settings.config import ParallelConfig

GB = 1e9
CARD, RESERVE = 80 * GB, 10 * GB  # the second is for activations, graphs and NCCL
DECODES = 256
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
}  # fmt: skip
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "num_attention_heads": 128, "first_k_dense_replace": 3, "n_routed_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
CASES = [  # with the bytes of a quantized weight
    (LLAMA, 2, [{"tp_size": 4}, {"tp_size": 8}, {"tp_size": 16}, {"pp_size": 4}, {"tp_size": 4, "pp_size": 2}]),
    (
        DEEPSEEK,
        1,
        [
            {"tp_size": 16},
            {"tp_size": 8, "pp_size": 2},
            {"tp_size": 16, "ep_size": 16, "attn_dp_size": 2},
            {"tp_size": 16, "ep_size": 16, "attn_dp_size": 16},
            {"tp_size": 32, "ep_size": 32, "attn_dp_size": 32},
        ],
    ),
]


def holdings(keys: dict, weight_bytes: int, sizes: ParallelConfig, stage: int) -> tuple[int, int]:
    """A rank's bytes of weights, and of KV for a token."""
    groups = (Group(0, size) for size in (sizes.tp_size, sizes.tp_size // sizes.attn_dp_size, sizes.attn_dp_size))
    parameters = Parameters(
        torch.bfloat16, torch.device("meta"), 1, ParallelContext(sizes, *groups, stages=Group(stage, sizes.pp_size))
    )
    model = Transformer(find_family(keys).spec(keys), parameters)
    weights = sum(
        tensor.numel() * (weight_bytes if "_proj" in name and "kv_b_proj" not in name else 2)
        for name, tensor in parameters.targets.items()
    )
    return weights, 2 * sum(
        math.prod(tensor.shape) for index in model.held_caches for tensor in model.caches[index].tensors
    )


def sent(keys: dict, sizes: ParallelConfig) -> float:
    """Bytes that a rank sends while all requests gain a token, if collectives are rings."""
    sets, within = sizes.attn_dp_size, sizes.tp_size // sizes.attn_dp_size
    stream = 2 * keys["hidden_size"] * DECODES / sets
    all_reduce = 2 * stream * (within - 1) / within
    layer = 2 * all_reduce + 2 * stream * (sets - 1)
    logits = 2 * keys["vocab_size"] * DECODES / sets * (within - 1) / within
    return math.ceil(keys["num_hidden_layers"] / sizes.pp_size) * layer + max(logits, stream * (sizes.pp_size > 1))


if __name__ == "__main__":
    for keys, weight_bytes, layouts in CASES:
        print("\n| Flags | GPUs | Weights | KV a token | KV tokens | Sent a step |\n|---|---|---|---|---|---|")
        for layout in layouts:
            sizes = ParallelConfig(**layout)
            stages = [holdings(keys, weight_bytes, sizes, stage) for stage in range(sizes.pp_size)]
            tokens = sizes.attn_dp_size * min((CARD - RESERVE - weights) / row for weights, row in stages)
            flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in layout.items())
            weights, row = map(max, zip(*stages))
            cells = f"{weights / GB:.1f} GB", f"{row / 1e3:.0f} kB", f"{round(tokens, -4):,.0f}"
            print(f"| `{flags}` | {sizes.ranks} | {' | '.join(cells)} | {sent(keys, sizes) / 1e6:,.0f} MB |")
