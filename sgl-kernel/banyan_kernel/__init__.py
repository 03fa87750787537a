"""Banyan's compute operations. The tensors' device picks the kernel: torch on a CPU, Triton or CUDA on a GPU."""

from banyan_kernel.fusion import Activation, Epilogue, Gate, Normed, Residual, Rope
from banyan_kernel.ops import attention, attention_planner, linear, prepare_tokens, sample, take_rows

__all__ = [
    "Activation",
    "Epilogue",
    "Gate",
    "Normed",
    "Residual",
    "Rope",
    "attention",
    "attention_planner",
    "linear",
    "prepare_tokens",
    "sample",
    "take_rows",
]
