"""Triton kernels. Each has a twin of the same name in `reference`."""

from banyan_kernel.triton.adapters import expand, shrink
from banyan_kernel.triton.attention import attention
from banyan_kernel.triton.drafting import branch, continue_matches, copy_long_matches, prune, rescore_shortlist
from banyan_kernel.triton.expert_adapters import expert_terms
from banyan_kernel.triton.experts import run_experts
from banyan_kernel.triton.gated_delta_net import gated_delta_rule
from banyan_kernel.triton.mamba2 import selective_scan
from banyan_kernel.triton.matmul import multiply, unpack_int4, unpack_nvfp4
from banyan_kernel.triton.mla import absorb_queries, expand_latents, project_heads, store_latents
from banyan_kernel.triton.output_norm import add_normed
from banyan_kernel.triton.pointwise import gated_activation, rms_norm, rope_and_store, take_rows
from banyan_kernel.triton.recurrent.rows import sort_state_rows
from banyan_kernel.triton.rounding import interleave, round_input
from banyan_kernel.triton.routing import route
from banyan_kernel.triton.sampling import adjust_logits, sample
from banyan_kernel.triton.tokens import accept, gather_paths, prepare_tokens
from banyan_kernel.triton.widening import widen_pages

__all__ = [
    "absorb_queries",
    "accept",
    "add_normed",
    "adjust_logits",
    "attention",
    "branch",
    "continue_matches",
    "copy_long_matches",
    "expand",
    "expand_latents",
    "expert_terms",
    "gated_activation",
    "gated_delta_rule",
    "gather_paths",
    "interleave",
    "multiply",
    "prepare_tokens",
    "project_heads",
    "prune",
    "rescore_shortlist",
    "rms_norm",
    "rope_and_store",
    "round_input",
    "route",
    "run_experts",
    "sample",
    "selective_scan",
    "shrink",
    "sort_state_rows",
    "store_latents",
    "take_rows",
    "unpack_int4",
    "unpack_nvfp4",
    "widen_pages",
]
