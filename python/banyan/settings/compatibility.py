"""The one table of features that cannot be used together. A pair in it stops start-up, and any other pair works."""

import re
from collections.abc import Callable
from typing import NamedTuple

from banyan.settings.config import Config, ModelConfig, StartupError


class Feature(NamedTuple):
    name: str  # as a message words it
    flagged: Callable[[Config], object] | None = None  # None for a trait of the model, known once it is read

    def is_flagged(self, config: Config) -> bool:
        return bool(self.flagged and self.flagged(config))


SPECULATION = Feature("--speculative-algorithm", lambda c: c.speculation.speculative_algorithm not in (None, "NONE"))
DRAFT_HEAD = Feature("a draft head", lambda c: c.speculation.speculative_algorithm not in (None, "NONE", "NGRAM"))
NGRAM = Feature("NGRAM", lambda c: c.speculation.speculative_algorithm == "NGRAM")
BRANCHES = Feature("--speculative-eagle-topk above 1", lambda c: (c.speculation.speculative_eagle_topk or 1) > 1)
HEAD_FOLDER = Feature(
    "--speculative-draft-model-path",
    lambda c: c.speculation.speculative_draft_model_path not in (None, "", c.model.model_path),
)
# With a folder, NEXTN stands for Gemma 4's assistant, and not for the model's own layer.
NEXTN = Feature("NEXTN", lambda c: c.speculation.speculative_algorithm == "NEXTN" and not HEAD_FOLDER.is_flagged(c))
HOST_TIER = Feature("--enable-hierarchical-cache", lambda c: c.transfer.enable_hierarchical_cache)
NO_HOST_TIER = Feature("--disable-hierarchical-cache", lambda c: c.transfer.disable_hierarchical_cache)
DISAGGREGATION = Feature("--disaggregation-mode", lambda c: c.transfer.disaggregation_mode != "null")
NO_PREFIX_CACHE = Feature("--disable-radix-cache", lambda c: c.scheduler.disable_radix_cache)
LORA = Feature("adapters", lambda c: c.lora.enabled)
RANKS = Feature("--tp-size or --pp-size", lambda c: c.parallel.ranks > 1)
PIPELINE = Feature("--pp-size", lambda c: c.parallel.pp_size > 1)
NODES = Feature("--nnodes", lambda c: c.parallel.nnodes > 1)
REPLICAS = Feature("--dp-size", lambda c: c.parallel.dp_size > 1)
DP_ATTENTION = Feature("--attn-dp-size", lambda c: c.parallel.attn_dp_size > 1)
SEQUENCE_PARALLEL = Feature("--enable-sp-layernorm", lambda c: c.parallel.enable_sp_layernorm)
TRANSFORMERS = Feature("--model-impl transformers", lambda c: c.model.model_impl == "transformers")
QUANTIZATION = Feature("--quantization", lambda c: c.model.quantization)
OTHER_QUANTIZATION = Feature("another --quantization", lambda c: c.model.quantization not in (None, "bitsandbytes"))
BITSANDBYTES = Feature("--load-format bitsandbytes", lambda c: c.model.load_format == "bitsandbytes")
TORCHAO = Feature("--torchao-config", lambda c: c.model.torchao_config)

POOLING = Feature("a model that pools")
FALLBACK = Feature("a model that runs on transformers' code")
CROSS_ATTENTION = Feature("a model with cross attention")
ENCODER_DECODER = Feature("an encoder-decoder")
QUANTIZED = Feature("a checkpoint with a quantization_config")
NO_DRAFT_LAYER = Feature("a model without a built-in draft layer")
IMAGES = Feature("a model that reads images")

Conflict = tuple[Feature, Feature, str]

# These ask for two things that exclude each other, so no release will combine them.
CONTRADICTIONS: list[Conflict] = [
    (SPECULATION, POOLING, "It generates nothing."),
    (DISAGGREGATION, POOLING, "It has nothing to decode."),
    (HOST_TIER, NO_PREFIX_CACHE, "The tier is part of the prefix cache."),
    (HOST_TIER, NO_HOST_TIER, "Choose one."),
    (DP_ATTENTION, SEQUENCE_PARALLEL, "Each already gives the ranks different tokens. Choose one."),
    (NGRAM, BRANCHES, "It drafts chains. Leave the flag out."),
    (NEXTN, NO_DRAFT_LAYER, "Qwen 3.5 has one, and Gemma 4 an assistant. Use NGRAM, or EAGLE3 with a head."),
    (TORCHAO, QUANTIZATION, "They are different ways to quantize. Choose one."),
    (TORCHAO, BITSANDBYTES, "They are different ways to quantize. Choose one."),
    (BITSANDBYTES, OTHER_QUANTIZATION, "They are different ways to quantize. Choose one."),
]

# These could work together, and Banyan has not built them.
LIMITS: list[Conflict] = [
    (DRAFT_HEAD, FALLBACK, "NGRAM can draft for it."),
    (DRAFT_HEAD, CROSS_ATTENTION, "NGRAM can draft for it."),
    (LORA, POOLING, "Merge the adapter into the checkpoint."),
    (LORA, CROSS_ATTENTION, "Merge the adapter into the checkpoint."),
    (LORA, FALLBACK, "Merge the adapter into the checkpoint."),
    (DISAGGREGATION, REPLICAS, "Start a server for each replica, and give the router all of them."),
    (DISAGGREGATION, LORA, "Two servers could hold different adapters under one name."),
    (DISAGGREGATION, NODES, "A decode server looks for all of a prefill server's ranks at one address."),
    (DISAGGREGATION, DP_ATTENTION, "A decode server would not know which ranks hold the prompt. Use --tp-size alone."),
    (RANKS, POOLING, "Serve it on one device."),
    (RANKS, FALLBACK, "Only the families in docs/models.md are split."),
    (RANKS, CROSS_ATTENTION, "Serve it on one device."),
    (REPLICAS, NODES, "Start a server for each replica, behind a router."),
    (PIPELINE, SPECULATION, "The earlier stages would not know which drafts were accepted. Use --tp-size."),
    (PIPELINE, DP_ATTENTION, "Raise --tp-size instead."),
    (DP_ATTENTION, IMAGES, "For images, use --tp-size alone. For text, --language-model-only leaves them out."),
    (DP_ATTENTION, LORA, "Use --tp-size alone."),
    (SEQUENCE_PARALLEL, DRAFT_HEAD, "The head reads layers of which a rank has only some tokens. NGRAM can draft."),
    (TRANSFORMERS, POOLING, "It serves only models that generate."),
    (TRANSFORMERS, ENCODER_DECODER, "It serves only causal models."),
    (FALLBACK, QUANTIZED, "Only unquantized weights load."),
    (FALLBACK, QUANTIZATION, "Only our own decoder's weights can be quantized."),
    (FALLBACK, BITSANDBYTES, "Only our own decoder's weights can be quantized."),
    (FALLBACK, TORCHAO, "Only our own decoder's weights can be quantized."),
]

CONFLICTS = CONTRADICTIONS + LIMITS


def check(config: Config | ModelConfig, *traits: Feature) -> None:
    """Refuses a conflict among the flags and the traits of the model, as far as the caller knows them."""
    config = config if isinstance(config, Config) else Config(config)
    for first, second, advice in CONFLICTS:
        if all(feature.is_flagged(config) or feature in traits for feature in (first, second)):
            raise StartupError(f"Banyan cannot use {first.name} with {second.name}. {advice}")


def check_ranks(config: Config) -> None:
    """Refuses sizes that do not fit each other, whatever the model."""
    sizes = config.parallel
    for name, part, whole_name, whole in (
        ("--ep-size", sizes.ep_size, "--tp-size", sizes.tp_size),
        ("--attn-dp-size", sizes.attn_dp_size, "--tp-size", sizes.tp_size),
        ("--nnodes", sizes.nnodes, "--tp-size times --pp-size", sizes.ranks),
    ):
        if whole % part:
            divisors = ", ".join(str(size) for size in range(1, whole + 1) if whole % size == 0)
            raise StartupError(f"{name} is {part} and must divide {whole_name}, so it may be {divisors}.")
    if sizes.node_rank >= sizes.nnodes:
        raise StartupError(f"--node-rank may be from 0 to {sizes.nnodes - 1}, since it counts --nnodes.")
    if sizes.nnodes > 1 and not sizes.dist_init_addr:
        raise StartupError("--nnodes needs --dist-init-addr, the HOST:PORT of node 0.")
    if len(sizes.stage_layers) not in (0, sizes.pp_size):
        raise StartupError("--pp-layer-partition needs a count for each of --pp-size.")
    if sizes.enable_two_batch_overlap and sizes.attn_dp_size == 1:
        raise StartupError("--enable-two-batch-overlap needs --attn-dp-size.")
    if sizes.enable_sp_layernorm and sizes.tp_size == 1:
        raise StartupError("--enable-sp-layernorm needs --tp-size.")


def tables() -> list[str]:
    """The limits and the contradictions, as docs/status.md shows them."""
    return [_table(LIMITS), _table(CONTRADICTIONS)]


def _table(conflicts: list[Conflict]) -> str:
    header = ["| Feature | Cannot be used with | Why, or what to do |", "|---|---|---|"]
    rows = sorted(f"| {first.name} | {second.name} | {advice} |" for first, second, advice in conflicts)
    return re.sub(r"--\w[\w-]*", r"`\g<0>`", "\n".join(header + rows))


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
