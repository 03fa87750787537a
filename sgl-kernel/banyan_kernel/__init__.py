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
    copy_long_matches,
    expert_terms,
    gather_paths,
    prepare_tokens,
    prune,
    rescore_shortlist,
    rope_and_store,
    sample,
    take_rows,
)
from banyan_kernel.prologue import norm
from banyan_kernel.recurrent import gated_delta_rule, plan_state_rows, selective_scan

__all__ = [
    "Activation",
    "Epilogue",
    "Gate",
    "Normed",
    "Residual",
    "Rope",
    "accept",
    "add_adapters",
    "add_normed",
    "adjust_logits",
    "branch",
    "continue_matches",
    "copy_long_matches",
    "expert_terms",
    "gated_delta_rule",
    "gated_linear",
    "gather_paths",
    "linear",
    "mix_experts",
    "norm",
    "partial_sums",
    "plan_state_rows",
    "prepare_tokens",
    "prune",
    "rescore_shortlist",
    "rope_and_store",
    "sample",
    "selective_scan",
    "take_rows",
]
