"""Banyan's compute operations. The tensors' device picks the kernel: torch on a CPU, Triton or CUDA on a GPU."""

from banyan_kernel.fusion import Activation, Epilogue, Gate, Normed, Residual, Rope
from banyan_kernel.matmul import gated_linear, linear, partial_sums
from banyan_kernel.moe import mix_experts
from banyan_kernel.ops import (
    accept,
    add_adapters,
    add_normed,
    adjust_logits,
    branch,
    continue_matches,
    delta_rule,
    expert_terms,
    gather_paths,
    prepare_tokens,
    prune,
    rope_and_store,
    sample,
    take_rows,
)
from banyan_kernel.prologue import norm

__all__ = [
    "Activation",
    "Epilogue",
    "Gate",
    "Normed",
    "Residual",
    "Rope",
    "accept",
    "add_adapters",
    "adjust_logits",
    "add_normed",
    "branch",
    "continue_matches",
    "delta_rule",
    "expert_terms",
    "gated_linear",
    "gather_paths",
    "linear",
    "mix_experts",
    "norm",
    "partial_sums",
    "prepare_tokens",
    "prune",
    "rope_and_store",
    "sample",
    "take_rows",
]
