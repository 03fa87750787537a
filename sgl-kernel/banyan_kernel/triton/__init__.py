"""Triton kernels. Each has a twin of the same name in `reference`."""

from banyan_kernel.triton.attention import attention
from banyan_kernel.triton.pointwise import gated_activation, prepare_tokens, rms_norm, rope_and_store, take_rows
from banyan_kernel.triton.sampling import adjust_logits, sample

__all__ = [
    "adjust_logits",
    "attention",
    "gated_activation",
    "prepare_tokens",
    "rms_norm",
    "rope_and_store",
    "sample",
    "take_rows",
]
