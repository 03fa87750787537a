"""The server's settings. Each field is the flag of the same name, so the CLI and its docs derive from here."""

import ipaddress
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from banyan.settings.ranges import (
    ADDRESS,
    FRACTION,
    POSITIVE,
    POSITIVE_OR_UNLIMITED,
    POWER_OF_TWO,
    RANK_COUNT,
    Range,
    at_least,
    between,
    matching,
    positive_up_to,
)

T = TypeVar("T")
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class StartupError(Exception):
    """A fault that the operator can mend. Its message says how, and is shown without a traceback."""


def user_path(text: str | Path) -> Path:
    """As a shell reads it. `Path.expanduser` would raise RuntimeError for a ~name that is no user's."""
    return Path(os.path.expanduser(text))


def flag(default: T, help: str, *aliases: str, valid: Range | None = None, unset_by: tuple[str, ...] = ()) -> T:
    """A field that is also a flag. `unset_by` lists the values on a command line that stand for None."""
    return field(default=default, metadata={"help": help, "aliases": aliases, "valid": valid, "unset_by": unset_by})


@dataclass(frozen=True)
class ModelConfig:
    """The model and its tokenizer."""

    model_path: str = flag("", "A checkpoint folder, or a Hugging Face hub id.", "--model")
    tokenizer_path: str | None = flag(None, "Where the tokenizer is, if not with the model.", "--tokenizer")
    skip_tokenizer_init: bool = flag(False, "Load no tokenizer: token ids go in, and token ids come out.")
    revision: str | None = flag(None, "The hub branch, tag or commit.")
    download_dir: str | None = flag(None, "The hub cache folder.")
    model_impl: Literal["auto", "native", "transformers"] = flag(
        "auto", "Whose code runs the model. auto is ours, or transformers' for an architecture that we lack.", "--impl"
    )
    is_embedding: bool = flag(False, "Serve a causal model's embeddings instead of its text. Other kinds need no flag.")
    load_format: Literal["auto", "safetensors", "pt", "gguf", "bitsandbytes", "layered", "dummy"] = flag(
        "auto", "The kind of weight files. layered quantizes one matrix at a time, and dummy fills them at random."
    )
    quantization: str | None = flag(
        None, "fp8 or bitsandbytes quantizes weights as they load. A quantized checkpoint needs no flag.", "-q"
    )
    torchao_config: str | None = flag(
        None, "Quantize with torchao: int8wo, int8dq, int4wo-128, fp8wo, fp8dq-per_row..."
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = flag(
        "auto", "The type of weights and KV. auto is the checkpoint's on a GPU, and float32 on a CPU."
    )
    context_length: int | None = flag(
        None,
        "The most tokens in a prompt and its output. Default, or `auto`: the model's, as far as the KV pool holds it.",
        "--max-model-len",
        valid=at_least(2),
        unset_by=("auto", "-1"),
    )
    json_model_override_args: dict[str, Any] | None = flag(
        None, "A JSON object laid over config.json.", "--hf-overrides"
    )


@dataclass(frozen=True)
class SchedulerConfig:
    """Batching and the prefix cache."""

    chunked_prefill_size: int = flag(
        8192,
        "The most tokens in one step. -1 never splits a prompt.",
        "--max-num-batched-tokens",
        valid=POSITIVE_OR_UNLIMITED,
    )
    max_running_requests: int | None = flag(
        None, "The most requests in a batch. Default: 512 on a GPU, 64 on a CPU.", "--max-num-seqs", valid=POSITIVE
    )
    schedule_policy: Literal["fair", "fcfs", "lpm"] = flag(
        "fair", "Who goes first: short and cached prompts within a bound, the oldest, or the longest cached prefix."
    )
    enable_priority_scheduling: bool = flag(False, "Honour each request's priority: higher values run first.")
    schedule_low_priority_values_first: bool = flag(False, "Lower priority values run first.")
    disable_radix_cache: bool = flag(False, "Never reuse a prefix.", "--no-enable-prefix-caching")
    disable_overlap_schedule: bool = flag(
        False, "Finish each step before planning the next, for debugging.", "--no-async-scheduling"
    )
    watchdog_timeout: float = flag(300.0, "Seconds that one step may take before the server exits.", valid=POSITIVE)
    decode_log_interval: int = flag(1000, "Steps between statistics lines.", valid=POSITIVE)
    prefill_stall_ms: float = flag(
        110.0,
        "While requests decode on a GPU, prompts add about this long to a step at most. -1 sets no limit.",
        valid=POSITIVE_OR_UNLIMITED,
    )


@dataclass(frozen=True)
class RunnerConfig:
    """The device, its memory and its kernels."""

    device: Literal["auto", "cuda", "cpu"] = flag("auto", "auto takes a GPU if there is one.")
    mem_fraction_static: float | None = flag(
        None,
        "The share of device memory for weights and KV. Default: all that a step's activations leave.",
        "--gpu-memory-utilization",
        "--device-memory-utilization",
        valid=FRACTION,
    )
    max_total_tokens: int | None = flag(
        None, "The KV pool's size in tokens. Default: from free memory.", valid=POSITIVE
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "bf16", "float16"] = flag(
        "auto",
        "fp8, which is fp8_e4m3, halves the memory of a token's KV. auto is --dtype, and the others set --dtype.",
    )
    page_size: int | None = flag(
        None, "Tokens in a KV page, a power of two. Default: by device.", "--block-size", valid=POWER_OF_TWO
    )
    attention_backend: Literal["triton", "flashinfer"] = flag("triton", "flashinfer needs the extra of that name.")
    sampling_backend: Literal["triton", "flashinfer"] = flag("triton", "flashinfer needs the extra of that name.")
    enable_torch_compile: bool = flag(False, "Compile what runs as torch operations, such as torchao's matmuls.")
    disable_cuda_graph: bool = flag(False, "Run every step eagerly.", "--enforce-eager", "--disable-decode-cuda-graph")
    disable_prefill_cuda_graph: bool = flag(False, "Run steps that hold prompt tokens eagerly.")
    cuda_graph_max_bs: int | None = flag(
        None,
        "The most tokens in a captured step. Default: 2048.",
        "--cuda-graph-max-bs-decode",
        "--max-cudagraph-capture-size",
        valid=POSITIVE,
    )


@dataclass(frozen=True)
class CacheConfig:
    """Sliding windows and recurrent states. They draw on the same pool as full attention."""

    disable_hybrid_swa_memory: bool = flag(
        False, "Keep the pages that have left a layer's window.", "--disable-hybrid-kv-cache-manager"
    )
    swa_full_tokens_ratio: float | None = flag(
        None, "A ceiling on the window layers' tokens, for each token that full attention may hold.", valid=FRACTION
    )
    max_mamba_cache_size: int | None = flag(
        None, "A ceiling on the recurrent states in the pool. A third as many requests may run.", valid=POSITIVE
    )
    mamba_ssm_dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "What recurrent states are stored as. auto is float32.", "--mamba-ssm-cache-dtype"
    )


@dataclass(frozen=True)
class SpeculationConfig:
    """Speculative decoding."""

    speculative_algorithm: Literal["EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "NGRAM", "NONE"] | None = flag(
        None, "What drafts. NGRAM needs no head. Default: NEXTN, the checkpoint's own draft layer, if it has one."
    )
    speculative_draft_model_path: str | None = flag(
        None,
        "The folder or hub id of an EAGLE head, or of Gemma 4's assistant, which needs no --speculative-algorithm.",
        "--speculative-draft-model",
        "--spec-model",
    )
    speculative_num_steps: int | None = flag(
        None, "A draft's depth. Default: 4 (EAGLE), 3 (NEXTN, an assistant), 7 (NGRAM).", valid=POSITIVE
    )
    speculative_eagle_topk: int | None = flag(
        None, "Nodes grown at each depth. Default: 4, or 1 (a chain) for NEXTN and an assistant.", valid=POSITIVE
    )
    speculative_num_draft_tokens: int | None = flag(
        None,
        "The most nodes that are verified, the root among them. Default: 8, all of a chain, or 16 of a copy.",
        valid=between(2, 64),
    )
    disable_adaptive_speculation: bool = flag(
        False, "Draft the largest tree that fits a step, even if it does not pay."
    )
    disable_speculative_copying: bool = flag(False, "Keep a head's drafts even where the text has a long match.")
    speculative_output_matrix: Literal["auto", "int4", "exact"] = flag(
        "auto", "Whether a head reads the model's output matrix, or a 4-bit copy. auto makes the copy on a GPU."
    )


# [IPv6 address or network], or a name or an IPv4 network, and then an optional port.
_PREFILL_SERVER = re.compile(
    r"(?:\[(?P<ipv6>[\da-fA-F:.]+(?:/\d+)?)\]|(?P<host>[\w.-]+|[\d.]+/\d+))(?::(?P<port>\d{1,5}))?", re.ASCII
)


class PrefillServer(NamedTuple):
    """An entry of --disaggregation-prefill-servers."""

    host: str  # a name, an address or a network
    port: int

    def covers(self, host: str, port: int) -> bool:
        """No name is looked up, so a name is covered only by itself."""
        try:
            within = ipaddress.ip_address(host) in ipaddress.ip_network(self.host, strict=False)
            return port == self.port and within and "%" not in host  # ipaddress takes any text as an IPv6 zone
        except ValueError:
            return port == self.port and "/" not in host and host.lower() == self.host.lower()


@dataclass(frozen=True)
class TransferConfig:
    """KV in host memory, and between servers."""

    enable_hierarchical_cache: bool = flag(
        False,
        "Insist on the host tier, which keeps what the KV pool evicts. On a GPU it is on anyway if memory is free.",
        "--enable-hicache",
    )
    hicache_ratio: float = flag(2.0, "The host tier's size, in KV pools.", valid=positive_up_to(1_000_000))
    hicache_size: float | None = flag(
        None, "The host tier's size in GB, in place of the ratio.", valid=between(0, 1_000_000)
    )
    disaggregation_mode: Literal["null", "prefill", "decode"] = flag(
        "null", "Compute prompts for other servers, or take their KV. It needs the extra `nixl`."
    )
    disaggregation_bootstrap_port: int = flag(
        8998, "The port on --host where a prefill server meets decode servers.", valid=between(1, 65535)
    )
    disaggregation_prefill_servers: list[str] | None = flag(
        None,
        "Where a request may send a decode server, each as `NAME`, `ADDRESS` or `NETWORK`, with an optional "
        "`:PORT`. Default: loopback, at the bootstrap port.",
    )
    disaggregation_timeout: float = flag(
        300.0, "Seconds that a request may wait for its KV, queues included.", valid=positive_up_to(86400)
    )
    disable_hierarchical_cache: bool = flag(False, "Keep no KV in host memory.", "--disable-hicache")

    def __post_init__(self) -> None:
        self.prefill_servers()  # a bad entry stops the start, and not the first request

    def prefill_servers(self) -> list[PrefillServer]:
        servers = []
        for entry in self.disaggregation_prefill_servers or ["127.0.0.1", "localhost"]:
            found = _PREFILL_SERVER.fullmatch(entry)
            if not found or int(found["port"] or 0) > 65535:
                forms = "`prefill-0`, `10.0.0.0/24:8998` and `[fd00::/64]`"
                raise StartupError(f"--disaggregation-prefill-servers has {entry!r}, and takes forms such as {forms}.")
            port = int(found["port"] or self.disaggregation_bootstrap_port)
            servers.append(PrefillServer(found["ipv6"] or found["host"], port))
        return servers


@dataclass(frozen=True)
class LoraConfig:
    """LoRA adapters."""

    enable_lora: bool = flag(False, "Make room for adapters. --lora-paths does too.")
    lora_paths: list[str] | None = flag(
        None, "PEFT folders or hub ids to load at start, each as `PATH` or `NAME=PATH`.", "--lora-modules"
    )
    max_lora_rank: int | None = flag(
        None, "The largest rank. Default: 16, or the largest among --lora-paths.", valid=between(1, 1024)
    )
    max_device_loras: int = flag(
        8, "The most adapters in one step.", "--max-loras-per-batch", "--max-loras", valid=between(1, 1024)
    )
    lora_target_modules: list[str] | None = flag(
        None,
        "What adapters may change, as `q_proj v_proj` or `all experts`. Default: the layers, and what --lora-paths do.",
    )

    def __post_init__(self) -> None:
        if len(self.adapters()) < len(self.lora_paths or ()):
            raise StartupError("--lora-paths has two adapters of one name.")

    @property
    def enabled(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    def adapters(self) -> dict[str, str]:
        """The paths of --lora-paths, by name."""
        return dict(map(_named_adapter, self.lora_paths or ()))


def _named_adapter(entry: str) -> tuple[str, str]:
    """The name and path in PATH, NAME=PATH or a JSON object, whose keys are vLLM's or, with `lora_`, SGLang's."""
    name, path = entry.split("=", 1) if "=" in entry else (entry, entry)
    if entry.startswith("{"):
        try:
            keys = {key.removeprefix("lora_"): value for key, value in json.loads(entry).items()}
        except (ValueError, RecursionError) as error:
            raise StartupError(f"--lora-paths has {entry!r}, which is not valid JSON: {error}.") from error
        name = keys.get("name", "")
        path = keys.get("path", "")
    if not all(isinstance(part, str) and part and part.isprintable() for part in (name, path)):
        raise StartupError(f"--lora-paths has {entry!r}, and takes PATH or NAME=PATH.")
    return name, path


@dataclass(frozen=True)
class ParallelConfig:
    """Several GPUs and machines."""

    tp_size: int = flag(1, "Ranks that split each layer's weights.", "--tensor-parallel-size", "--tp", valid=RANK_COUNT)
    pp_size: int = flag(
        1, "Pipeline stages, each of --tp-size ranks.", "--pipeline-parallel-size", "--pp", valid=RANK_COUNT
    )
    pp_layer_partition: str | None = flag(
        None,
        "Each stage's layers, such as `42,38`. Default: as even as can be.",
        valid=matching(r" *[1-9][0-9]*( *, *[1-9][0-9]*)* *", "counts such as 42,38"),
    )
    dp_size: int = flag(
        1, "Replicas behind one server, each with its own ranks.", "--data-parallel-size", "--dp", valid=RANK_COUNT
    )
    ep_size: int = flag(
        1, "Sets of ranks that the experts are dealt out among.", "--expert-parallel-size", "--ep", valid=RANK_COUNT
    )
    enable_expert_parallel: bool = flag(
        False, "Deal the experts out among all ranks. As in vLLM, those of --dp-size count too, and attend apart."
    )
    enable_ep_moe: bool = flag(False, "Make --ep-size equal to --tp-size.")
    attn_dp_size: int = flag(
        1, "Sets of ranks that each attend for requests of their own, and hold only their KV.", valid=RANK_COUNT
    )
    enable_two_batch_overlap: bool = flag(False, "Exchange half of a step's tokens while the other half is computed.")
    enable_sp_layernorm: bool = flag(False, "Between blocks, a rank holds and norms only its share of the tokens.")
    nnodes: int = flag(1, "Machines that the ranks are spread over.", valid=RANK_COUNT)
    node_rank: int = flag(0, "This machine's number. Machine 0 serves HTTP.", valid=at_least(0))
    dist_init_addr: str | None = flag(
        None, "Machine 0's `HOST:PORT` on a private network.", "--nccl-init-addr", "--master-addr", valid=ADDRESS
    )
    dist_timeout: float = flag(
        300.0, "Seconds that a rank may take to join, or stay silent, before all of them exit.", valid=between(5, 86400)
    )
    base_gpu_id: int = flag(0, "The GPU of this machine's first rank.", valid=at_least(0))
    gpu_id_step: int = flag(
        1, "From one rank's GPU to the next. 0 puts all on one card, over gloo, for checking.", valid=at_least(0)
    )

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def expert_sets(self) -> int:
        return self.tp_size if self.enable_expert_parallel or self.enable_ep_moe else self.ep_size

    @property
    def node_ranks(self) -> range:
        """The ranks that run on this machine."""
        each = self.ranks // self.nnodes
        return range(self.node_rank * each, (self.node_rank + 1) * each)

    @property
    def stage_layers(self) -> list[int]:
        return [int(count) for count in self.pp_layer_partition.split(",")] if self.pp_layer_partition else []

    @property
    def meeting_point(self) -> tuple[str, int]:
        host, _, port = (self.dist_init_addr or "").rpartition(":")
        return host.strip("[]"), int(port)


@dataclass(frozen=True)
class ChatConfig:
    """Prompts and replies."""

    chat_template: str | None = flag(None, "A Jinja file, or one of chatml, llama-2, llama-3 and mistral.")
    default_chat_template_kwargs: dict[str, Any] | None = flag(
        None, 'Template variables for requests that do not set them, such as `{"enable_thinking": false}`.'
    )
    tool_call_parser: str = flag("auto", "The model's tool-call format. auto reads it from the chat template.")
    reasoning_parser: str = flag("auto", "The model's reasoning format. auto reads it from the chat template.")
    constrained_json_whitespace_pattern: str | None = flag(None, "A regex for the whitespace in constrained JSON.")
    sampling_defaults: Literal["model", "openai"] = flag(
        "model", "Where unset sampling fields come from: the checkpoint's generation config, or OpenAI's defaults."
    )
    preferred_sampling_params: dict[str, Any] | None = flag(
        None, 'Defaults that come before those, such as `{"temperature": 0.2}`.', "--override-generation-config"
    )
    logprobs_mode: LogprobsMode = flag(
        "raw_logprobs", "Report the model's own logprobs or logits, or those that were sampled from."
    )
    random_seed: int | None = flag(None, "Seeds the seeds of requests that bring none.", "--seed")
    custom_logit_processors: list[str] | None = flag(
        None, "Functions that a request may name, each as `NAME=MODULE:FUNCTION` or `NAME=FILE.py:FUNCTION`."
    )
    allow_auto_truncate: bool = flag(False, "Cut a request that is too long: its output first, then its prompt's end.")
    stream_interval: int = flag(1, "Tokens in each streamed chunk.", valid=POSITIVE)
    incremental_streaming_output: bool = flag(
        False, "Each chunk of /generate holds only what is new.", "--stream-output"
    )


@dataclass(frozen=True)
class MediaConfig:
    """Images and videos."""

    allowed_media_domains: list[str] | None = flag(
        None, "The hosts whose http(s) URLs are fetched, each as HOST or HOST:PORT. Default: none."
    )
    media_fetch_timeout: float = flag(10.0, "Seconds for fetching all the URLs of one request.", valid=POSITIVE)
    max_fetched_bytes: int = flag(32 << 20, "The most that is fetched for one request.", valid=POSITIVE)
    max_image_pixels: int = flag(
        1 << 26, "The most pixels in an image or a frame, before it is scaled.", valid=at_least(1)
    )
    max_video_frames: int = flag(32, "The most frames that the model is shown of one video.", valid=at_least(1))
    limit_mm_data_per_request: dict[str, Any] | None = flag(
        None, 'The most of each kind in a prompt, such as `{"image": 4, "video": 0}`.', "--limit-mm-per-prompt"
    )
    mm_process_config: dict[str, Any] | None = flag(
        None, 'Laid over preprocessor_config.json, such as `{"max_pixels": 1000000}`.', "--mm-processor-kwargs"
    )
    language_model_only: bool = flag(False, "Serve the text model alone, and leave the vision tower out.")

    def __post_init__(self) -> None:
        for kind, most in (self.limit_mm_data_per_request or {}).items():
            if kind not in ("image", "video", "audio") or type(most) is not int or most < 0:
                raise StartupError("--limit-mm-data-per-request must give `image` and `video` counts of 0 or more.")
        for name in self.allowed_media_domains or ():
            if not name or set(name) & set("/*, "):
                advice = "Give each host in full, as HOST or HOST:PORT."
                raise StartupError(f"--allowed-media-domains has {name!r}. {advice}")


@dataclass(frozen=True)
class HttpConfig:
    """The HTTP server."""

    host: str = flag(
        "127.0.0.1", "The address to listen on.", valid=matching(r"\S+", "an address or a name, such as 0.0.0.0")
    )
    port: int = flag(30000, "The port to listen on.", valid=between(0, 65535))
    root_path: str | None = flag(
        None,
        "The prefix that a proxy serves the routes under. Paths work with it and without it.",
        "--fastapi-root-path",
        valid=matching(r"(/[^\s?#]*)?", "a path such as /llm"),
    )
    served_model_name: list[str] | None = flag(
        None, "The model's public ids, of which replies have the first. Default: the model path."
    )
    weight_version: str = flag("default", "What /model_info and /generate call the weights, until an update.")
    enable_cache_report: bool = flag(
        False, "Does nothing: usage always has the cached tokens.", "--enable-prompt-tokens-details"
    )
    max_body_bytes: int = flag(32 << 20, "The largest request body.", valid=POSITIVE)
    max_queued_requests: int | None = flag(
        None, "The most requests that may wait. Others get 503. Default: no limit.", valid=at_least(0)
    )
    timeout_keep_alive: int = flag(
        120, "Seconds until an idle connection, or one that is not read, is closed.", valid=between(1, 86400)
    )
    shutdown_delay: int = flag(
        0, "Seconds after SIGTERM in which probes get 503 but new requests are still served.", valid=at_least(0)
    )
    shutdown_timeout: float = flag(25.0, "Seconds that open requests then get to finish.", valid=at_least(0))
    log_level: Literal["debug", "info", "warning", "error"] = flag("info", "The least severe level that is logged.")
    log_requests: bool = flag(False, "Log a line of JSON for each request.", "--enable-log-requests")
    log_requests_level: int = flag(
        0, "0 logs sizes and times, 1 adds sampling, 2 the ends of texts, 3 whole texts.", valid=between(0, 3)
    )


@dataclass(frozen=True)
class TraceConfig:
    """OpenTelemetry traces."""

    enable_trace: bool = flag(False, "Send a span for each request. It needs the extra `otel`.")
    otlp_traces_endpoint: str | None = flag(
        None,
        "The receiver, which turns traces on: `HOST:PORT` for gRPC, or a URL that ends in `/v1/traces` for HTTP. "
        "Default: the SDK's environment variables, or localhost:4317.",
        valid=matching(r"((grpc|https?)://)?[^\s/]+(/[^\s/]+)*/?", "HOST:PORT, or a grpc, http or https URL"),
    )

    @property
    def enabled(self) -> bool:
        return self.enable_trace or self.otlp_traces_endpoint is not None


@dataclass(frozen=True, repr=False)
class AccessConfig:
    """Keys, TLS and CORS."""

    api_key: str | None = flag(None, "The key that every route needs, except probes, metrics and the web page.")
    admin_api_key: str | None = flag(None, "The key that opens the routes that change the server.")
    open_admin_routes: bool = flag(False, "Open those routes without an admin key, for a trainer's private network.")
    ssl_certfile: str | None = flag(None, "A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: str | None = flag(None, "The certificate's private key, if it is not in the same file.")
    allowed_origins: str | None = flag(None, "The origins whose pages may call the API, between commas, or *.")

    def __post_init__(self) -> None:
        if self.open_admin_routes and self.admin_api_key is not None:
            raise StartupError("--open-admin-routes would make --admin-api-key needless. Give one of the two.")
        for name, key in ("--api-key", self.api_key), ("--admin-api-key", self.admin_api_key):
            # An unset shell variable gives an empty key, which must not leave the server open.
            if key is not None and not (key and all("!" <= character <= "~" for character in key)):
                raise StartupError(f"{name} must be one or more printable ASCII characters, without spaces.")


@dataclass(frozen=True)
class StorageConfig:
    """Files, batches and stored responses."""

    file_storage_path: str | None = flag(
        None, "The data folder, which replicas on one host may share. Default: ~/.local/share/banyan."
    )
    max_file_bytes: int = flag(512 << 20, "The largest upload.", valid=POSITIVE)
    response_ttl: float = flag(7 * 86400.0, "Seconds that a stored response is kept. 0 stores none.", valid=at_least(0))
    batch_lease_seconds: float = flag(
        10.0, "Seconds after which the batches of a silent replica are taken over.", valid=between(1, 3600)
    )


@dataclass(frozen=True)
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    runner: RunnerConfig = field(default_factory=RunnerConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    transfer: TransferConfig = field(default_factory=TransferConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    chat: ChatConfig = field(default_factory=ChatConfig)
    media: MediaConfig = field(default_factory=MediaConfig)
    http: HttpConfig = field(default_factory=HttpConfig)
    trace: TraceConfig = field(default_factory=TraceConfig)
    access: AccessConfig = field(default_factory=AccessConfig)
    storage: StorageConfig = field(default_factory=StorageConfig)

    @property
    def model_names(self) -> list[str]:
        distinct = dict.fromkeys(self.http.served_model_name or ())
        return [name for name in distinct if name] or [self.model.model_path]

    def without_keys(self) -> Self:
        """The settings that may be shown, or sent to another process."""
        return replace(self, access=replace(self.access, api_key=None, admin_api_key=None))
