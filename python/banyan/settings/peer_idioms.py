"""Flags whose meaning in a peer's launch line depends on other flags. Each rule rewrites the values in place."""

from collections.abc import Callable
from typing import Any

from banyan.settings.config import StartupError

Values = dict[str, Any]


def _dp_attention(values: Values) -> None:
    """With --enable-dp-attention, SGLang's --dp-size counts sets of the --tp-size ranks, and not replicas."""
    if values.pop("enable_dp_attention", False) and values["attn_dp_size"] == 1:
        values["attn_dp_size"] = values["dp_size"]
        values["dp_size"] = 1


def _experts_across_replicas(values: Values) -> None:
    """With --enable-expert-parallel, vLLM's replicas each attend alone, and share one set of experts among them."""
    replicas = values["dp_size"]
    if values["enable_expert_parallel"] and replicas > 1:
        values["tp_size"] *= replicas
        values["attn_dp_size"] *= replicas
        values["dp_size"] = 1


def _own_draft_layer(values: Values) -> None:
    """SGLang's EAGLE without a head drafts with the model's own layer."""
    if values["speculative_algorithm"] == "EAGLE" and values["speculative_draft_model_path"] is None:
        values["speculative_algorithm"] = "NEXTN"


def _unquantized_kv(values: Values) -> None:
    """KV that is not quantized has the type of the weights, so naming one type names both."""
    kv_dtype = {"bf16": "bfloat16"}.get(values["kv_cache_dtype"], values["kv_cache_dtype"])
    if kv_dtype not in ("bfloat16", "float16"):
        return
    dtype = {"half": "float16"}.get(values["dtype"], values["dtype"])
    if dtype not in ("auto", kv_dtype):
        raise StartupError(f"--kv-cache-dtype is {kv_dtype} and --dtype is {dtype}. KV has the weights' type, or fp8.")
    values["dtype"] = kv_dtype
    values["kv_cache_dtype"] = "auto"


IDIOMS: tuple[Callable[[Values], None], ...] = (
    _dp_attention,
    _experts_across_replicas,
    _own_draft_layer,
    _unquantized_kv,
)
