"""SGLang's and vLLM's flags that are not Banyan's own, and what becomes of each.

One that only tunes a peer's insides is ignored with a warning. One that would change the answers, the exposure or the
devices in use stops the start, since ignoring it would mislead.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class PeerFlag:
    spellings: str  # between spaces, and without the leading dashes
    outcome: Literal["translated", "ignored", "refused"]
    reason: str
    # Values that need neither a warning nor a refusal, and the settings that they stand for.
    values: Mapping[str, Settings] = field(default_factory=dict)
    translate: Callable[[str], Settings] | None = None  # for any other value. It raises ValueError if it cannot.


def _ignored(spellings: str, reason: str, *usual: str) -> PeerFlag:
    return PeerFlag(spellings, "ignored", reason, dict.fromkeys(usual, {}))


def _refused(spellings: str, reason: str, *harmless: str) -> PeerFlag:
    return PeerFlag(spellings, "refused", reason, dict.fromkeys(harmless, {}))


def _chain(tokens: str) -> Settings:
    """vLLM drafts chains, and counts them without their root."""
    depth = int(tokens)
    return {"speculative_num_steps": depth, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": depth + 1}


def _method(name: str) -> Settings:
    if name in ("mtp", "deepseek_mtp", "glm4_moe_mtp"):
        return {"speculative_algorithm": "NEXTN"}
    if name not in ("eagle", "eagle3", "ngram"):
        raise ValueError(name)
    return {"speculative_algorithm": name.upper()}


def _speculation(text: str) -> Settings:
    given = json.loads(text)
    if not isinstance(given, dict):
        raise ValueError(text)
    settings = {**_method(str(given.get("method"))), **_chain(str(given.get("num_speculative_tokens")))}
    return settings | {"speculative_draft_model_path": str(given["model"])} if given.get("model") else settings


_BY_PRIORITY = {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}
_POOLS = dict.fromkeys(["pooling", "embed", "embedding"], {"is_embedding": True})

PEER_FLAGS = (
    PeerFlag(
        "runner task",
        "translated",
        "It may be auto, generate, pooling or embed.",
        {"auto": {}, "generate": {}} | _POOLS,
    ),
    PeerFlag("scheduling-policy", "translated", "It may be fcfs or priority.", {"fcfs": {}, "priority": _BY_PRIORITY}),
    PeerFlag(
        "generation-config",
        "translated",
        "It may be auto or vllm. Give other defaults to --preferred-sampling-params.",
        {"auto": {}, "vllm": {"sampling_defaults": "openai"}},
    ),
    PeerFlag("spec-method", "translated", "It may be eagle, eagle3, mtp or ngram.", translate=_method),
    PeerFlag("spec-tokens", "translated", "It is the length of a chain of drafts.", translate=_chain),
    PeerFlag(
        "speculative-config",
        "translated",
        "It needs `method` (eagle, eagle3, mtp or ngram) and `num_speculative_tokens`, and may have `model`.",
        translate=_speculation,
    ),
    _ignored("speculative-token-map", "A head drafts from the vocabulary that it was saved with."),
    _ignored(
        "speculative-accept-threshold-single speculative-accept-threshold-acc",
        "A draft is accepted only if the model would have sampled it.",
        "1",
        "1.0",
    ),
    _ignored("trust-remote-code no-trust-remote-code", "A checkpoint's own code is never run."),
    _ignored("tokenizer-mode", "The fast tokenizer is always used.", "auto"),
    _ignored("skip-server-warmup", "The server is always warm when it is ready."),
    _ignored("enable-auto-tool-choice", "Tool calls are always parsed."),
    _ignored("enable-metrics", "/metrics is always served."),
    _ignored("collect-detailed-traces", "A span always has the times for queue, prefill and decode."),
    _ignored("enable-prefix-caching", "The prefix cache is on unless --disable-radix-cache is given."),
    _ignored("async-scheduling", "Steps overlap unless --disable-overlap-schedule is given."),
    _ignored("no-enforce-eager", "CUDA graphs are on unless --disable-cuda-graph is given."),
    _ignored("enable-mixed-chunk enable-chunked-prefill", "Prompt chunks and decoding always share steps."),
    _ignored("max-prefill-tokens no-enable-chunked-prefill", "--chunked-prefill-size is a step's one budget."),
    _ignored("schedule-conservativeness", "Admission needs no tuning: a request that runs out of pages resumes later."),
    _ignored("radix-eviction-policy", "The least recently used prefix is evicted first.", "lru"),
    _ignored("hicache-write-policy", "Pages go to the host tier when their request ends.", "write_through"),
    _ignored("kv-offloading-size swap-space", "--enable-hierarchical-cache keeps KV in host memory."),
    _ignored("disaggregation-transfer-backend", "KV always moves over NIXL.", "nixl"),
    _ignored("num-gpu-blocks-override", "--max-total-tokens sizes the KV pool."),
    _ignored(
        "grammar-backend guided-decoding-backend structured-outputs-config",
        "Grammars always use llguidance.",
        "llguidance",
        "auto",
    ),
    _ignored(
        "cuda-graph-bs cuda-graph-bs-decode cudagraph-capture-sizes disable-cuda-graph-padding",
        "The sizes of graphs follow from --cuda-graph-max-bs.",
    ),
    _ignored("torch-compile-max-bs compilation-config", "--enable-torch-compile compiles for every size at once."),
    _ignored(
        "enable-p2p-check disable-custom-all-reduce enable-nccl-nvls distributed-executor-backend load-balance-method",
        "It tunes a way of spanning devices that is not used here.",
    ),
    _ignored("enable-custom-logit-processor", "Processors are installed by name, with --custom-logit-processors."),
    _ignored(
        "disable-log-requests no-enable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level "
        "log-level-http show-time-cost",
        "--log-level, --log-requests and --decode-log-interval decide what is logged.",
    ),
    _ignored("enable-multimodal", "A model that reads images is always served with them."),
    _ignored("allowed-local-media-path", "Local files are never read for a client. Send data URLs."),
    _ignored("max-logprobs", "A request may ask for up to 128."),
    _refused("enable-dp-attention", "Give --attn-dp-size, which divides --tp-size."),
    _refused("cpu-offload-gb", "The weights must fit the device.", "0"),
    _ignored("max-loaded-loras max-cpu-loras", "An adapter stays in the host's memory until it is unloaded."),
    _ignored("lora-backend lora-dtype lora-eviction-policy", "Adapters have one implementation."),
    _ignored("enable-memory-saver enable-sleep-mode enable-weights-cpu-backup", "Memory can always be released."),
    _refused("enable-deterministic-inference", "A seed fixes the noise, but logits may differ with the batch."),
    _refused("logits-processors", "Install processors with --custom-logit-processors, whose interface differs."),
)

# The peers' other choices for flags that Banyan has too. None changes what is answered, so each gives the default.
OTHER_CHOICES = {
    "attention_backend": ("fa3", "fa4", "flashmla", "torch_native", "trtllm_mha", "flash_attn", "triton_attn"),
    "sampling_backend": ("pytorch",),
    "schedule_policy": ("random", "dfs-weight", "lof"),
}
