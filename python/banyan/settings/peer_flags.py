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
    if name == "mtp" or name.endswith("_mtp"):
        return {"speculative_algorithm": "NEXTN"}
    if name not in ("eagle", "eagle3", "ngram"):
        raise ValueError(name)
    return {"speculative_algorithm": name.upper()}


def _speculation(text: str) -> Settings:
    given = json.loads(text)
    if not isinstance(given, dict):
        raise ValueError(text)
    default_method = "mtp" if given.get("model") else None  # vLLM's recipes name none for Gemma 4's assistant
    settings = dict(_method(str(given.get("method", default_method))))
    if "num_speculative_tokens" in given:
        settings |= _chain(str(given["num_speculative_tokens"]))
    if given.get("model"):
        settings["speculative_draft_model_path"] = str(given["model"])
    return settings


def _dp_attention(value: str) -> Settings:
    if value:
        raise ValueError(value)
    return {"enable_dp_attention": True}  # settings/peer_idioms.py reads it beside --dp-size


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
        "It needs `method` (eagle, eagle3, mtp or ngram), and may have `num_speculative_tokens` and `model`.",
        translate=_speculation,
    ),
    PeerFlag(
        "enable-dp-attention",
        "translated",
        "It takes no value, and reads --dp-size as --attn-dp-size.",
        translate=_dp_attention,
    ),
    _ignored("speculative-token-map", "A head drafts from the vocabulary that it was saved with."),
    _ignored(
        "speculative-accept-threshold-single speculative-accept-threshold-acc",
        "A draft is accepted only if the model would have sampled it.",
        "1",
        "1.0",
    ),
    _ignored("trust-remote-code no-trust-remote-code", "A checkpoint's own code is never run."),
    _ignored("tokenizer-mode tokenizer-backend", "The fast tokenizer is always used.", "auto"),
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
    _ignored("radix-eviction-policy", "Old prefixes go first, unless they are about to be used.", "lru"),
    _ignored(
        "hicache-write-policy", "Pages go to the host tier as the pool evicts them.", "write_back", "write_through"
    ),
    _ignored("kv-offloading-size swap-space", "--hicache-size sizes the KV in host memory."),
    _ignored("disaggregation-transfer-backend", "KV always moves over NIXL.", "nixl"),
    _ignored("num-gpu-blocks-override", "--max-total-tokens sizes the KV pool."),
    _ignored(
        "grammar-backend guided-decoding-backend structured-outputs-config",
        "Grammars always use llguidance.",
        "llguidance",
        "auto",
    ),
    _ignored(
        "cuda-graph-bs cuda-graph-bs-decode cuda-graph-bs-prefill cuda-graph-max-bs-prefill cuda-graph-config "
        "cuda-graph-backend-decode cuda-graph-backend-prefill cudagraph-capture-sizes disable-cuda-graph-padding",
        "The sizes of graphs follow from --cuda-graph-max-bs.",
    ),
    _ignored("torch-compile-max-bs compilation-config", "--enable-torch-compile compiles for every size at once."),
    _ignored(
        "enable-p2p-check disable-custom-all-reduce enable-nccl-nvls distributed-executor-backend load-balance-method",
        "It tunes a way of spanning devices that is not used here.",
    ),
    _ignored(
        "moe-backend moe-runner-backend linear-backend bf16-gemm-backend fp8-gemm-backend fp8-gemm-runner-backend "
        "fp4-gemm-backend fp4-gemm-runner-backend kernel-config attention-config prefill-attention-backend "
        "decode-attention-backend speculative-draft-attention-backend speculative-moe-runner-backend "
        "speculative-attention-mode mamba-backend mamba-prefill-backend mamba-ssu-algorithm gdn-prefill-backend "
        "kda-prefill-backend kda-decode-backend linear-attn-backend linear-attn-prefill-backend "
        "linear-attn-decode-backend linear-attn-verify-backend dsa-prefill-backend dsa-decode-backend "
        "mm-attention-backend mm-encoder-attn-backend hicache-io-backend disable-shared-experts-fusion "
        "enable-flashinfer-autotune no-enable-flashinfer-autotune disable-flashinfer-autotune "
        "flashinfer-mla-disable-ragged disable-cascade-attn use-replayssm optimization-level performance-mode",
        "Kernels are chosen by the model and the card.",
    ),
    _ignored(
        "all2all-backend moe-a2a-backend speculative-moe-a2a-backend deepep-mode deepep-config moe-dense-tp-size "
        "enable-dp-lm-head enable-flashinfer-allreduce-fusion flashinfer-allreduce-fusion-backend enable-symm-mem "
        "enable-torch-symm-mem enable-eplb eplb-config expert-placement-strategy enable-dbo data-parallel-backend",
        "Ranks exchange tokens and place experts in one way, which docs/parallelism.md describes.",
    ),
    _ignored(
        "mm-encoder-tp-mode mm-enable-dp-encoder mm-processor-cache-gb mm-processor-cache-type mm-feature-transport "
        "image-processor-backend skip-mm-profiling",
        "Every rank has a whole vision tower, and images have one way to it.",
    ),
    _ignored(
        "config-format model-loader-extra-config safetensors-load-strategy max-parallel-loading-workers "
        "weight-loader-disable-mmap weight-loader-prefetch-checkpoints enable-ep-weight-filter no-use-tqdm-on-load",
        "There is one loader, which reads config.json and the Hugging Face weight files.",
    ),
    _ignored(
        "mamba-radix-cache-strategy mamba-scheduler-strategy mamba-cache-mode mamba-block-size mamba-track-interval "
        "mamba-full-memory-ratio",
        "Recurrent states share the pool and the prefix cache with KV.",
    ),
    _ignored("enable-custom-logit-processor", "Processors are installed by name, with --custom-logit-processors."),
    _ignored(
        "disable-log-requests no-enable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level "
        "log-level-http show-time-cost",
        "--log-level, --log-requests and --decode-log-interval decide what is logged.",
    ),
    _ignored("enable-multimodal", "Images are served unless --language-model-only is given."),
    _ignored("allowed-local-media-path", "Local files are never read for a client. Send data URLs."),
    _ignored("max-logprobs", "A request may ask for up to 128."),
    _refused("cpu-offload-gb", "The weights must fit the device.", "0"),
    _ignored("max-loaded-loras max-cpu-loras", "An adapter stays in the host's memory until it is unloaded."),
    _ignored("lora-backend lora-dtype lora-eviction-policy", "Adapters have one implementation."),
    _ignored("enable-memory-saver enable-sleep-mode enable-weights-cpu-backup", "Memory can always be released."),
    _refused("enable-deterministic-inference", "A seed fixes the noise, but logits may differ with the batch."),
    _refused("logits-processors", "Install processors with --custom-logit-processors, whose interface differs."),
)

# The peers' other choices for flags that Banyan has too. None changes what is answered, so each gives the default.
OTHER_CHOICES = {
    "attention_backend": (
        "fa3",
        "fa4",
        "flash_attn",
        "flex_attention",
        "torch_native",
        "triton_attn",
        "trtllm_mha",
        "flashmla",
        "flash_attn_mla",
        "flashinfer_mla",
        "cutedsl_mla",
        "cutlass_mla",
        "triton_mla",
        "trtllm_mla",
    ),
    "load_format": ("hf", "mistral", "fastsafetensors", "instanttensor", "npcache", "runai_streamer"),
    "sampling_backend": ("pytorch",),
    "schedule_policy": ("random", "dfs-weight", "lof"),
}
