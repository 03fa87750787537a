"""Plain torch twins of the GPU kernels. They are the specification, and they serve on a CPU."""

from banyan_kernel.reference.adapters import expand, expert_terms, shrink
from banyan_kernel.reference.attention import attention, widen_pages
from banyan_kernel.reference.drafting import branch, continue_matches, copy_long_matches, prune, rescore_shortlist
from banyan_kernel.reference.experts import route, run_experts
from banyan_kernel.reference.gated_delta_net import gated_delta_rule
from banyan_kernel.reference.mamba2 import selective_scan
from banyan_kernel.reference.matmul import interleave, multiply, round_input, unpack_int4, unpack_nvfp4
from banyan_kernel.reference.mla import absorb_queries, expand_latents, project_heads, store_latents
from banyan_kernel.reference.pointwise import add_normed, gated_activation, rms_norm, rope_and_store, take_rows
from banyan_kernel.reference.sampling import adjust_logits, sample
from banyan_kernel.reference.state_rows import sort_state_rows
from banyan_kernel.reference.tokens import accept, gather_paths, prepare_tokens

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
