"""Plain torch twins of the GPU kernels. They are the specification, and they serve on a CPU."""

from banyan_kernel.reference.attention import attention
from banyan_kernel.reference.pointwise import gated_activation, prepare_tokens, rms_norm, rope_and_store, take_rows
from banyan_kernel.reference.sampling import adjust_logits, sample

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
