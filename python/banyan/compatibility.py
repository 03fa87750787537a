"""The one table of features that cannot be used together. A pair in it stops start-up, and any other pair works."""

from collections.abc import Callable
from typing import NamedTuple

from banyan.config import Config, StartupError


class Feature(NamedTuple):
    name: str  # as a message words it
    flagged: Callable[[Config], object] | None = None  # None for a trait of the model, known once it is read


SPECULATION = Feature("--speculative-algorithm", lambda c: c.speculation.speculative_algorithm)
DRAFT_HEAD = Feature("a draft head", lambda c: c.speculation.speculative_algorithm not in (None, "NGRAM"))
FLASHINFER = Feature("--attention-backend flashinfer", lambda c: c.runner.attention_backend == "flashinfer")
HOST_TIER = Feature("--enable-hierarchical-cache", lambda c: c.transfer.enable_hierarchical_cache)
DISAGGREGATION = Feature("--disaggregation-mode", lambda c: c.transfer.disaggregation_mode != "null")
NO_PREFIX_CACHE = Feature("--disable-radix-cache", lambda c: c.scheduler.disable_radix_cache)
LORA = Feature("adapters", lambda c: c.lora.enabled)

POOLING = Feature("a model that pools")
FALLBACK = Feature("a model that runs on transformers' code")
CROSS_ATTENTION = Feature("a model with cross attention")
UNUSUAL_ATTENTION = Feature("attention that is latent, or has a soft cap or sinks")
RECURRENT = Feature("a model with recurrent layers")
SEVERAL_POOLS = Feature("a model whose layers share KV, or cache different things")

CONFLICTS: list[tuple[Feature, Feature, str]] = [
    (SPECULATION, POOLING, "It generates nothing."),
    (DRAFT_HEAD, FALLBACK, "NGRAM can draft for it."),
    (LORA, POOLING, "Merge the adapter into the checkpoint."),
    (LORA, CROSS_ATTENTION, "Merge the adapter into the checkpoint."),
    (LORA, FALLBACK, "Merge the adapter into the checkpoint."),
    (FLASHINFER, SPECULATION, "FlashInfer needs lengths that speculation leaves on the device. Choose one."),
    (SPECULATION, RECURRENT, "A state cannot take back a rejected draft."),
    (FLASHINFER, SEVERAL_POOLS, "Use --attention-backend triton."),
    (HOST_TIER, NO_PREFIX_CACHE, "The tier is part of the prefix cache."),
    (HOST_TIER, POOLING, "Leave the flag out."),
    (DISAGGREGATION, POOLING, "It has nothing to decode."),
    (DISAGGREGATION, LORA, "Two servers could hold different adapters under one name."),
    (HOST_TIER, RECURRENT, "Only pages of KV are moved, and its state is not among them."),
    (DISAGGREGATION, RECURRENT, "Only pages of KV are moved, and its state is not among them."),
    (HOST_TIER, CROSS_ATTENTION, "Leave the flag out."),
    (DISAGGREGATION, CROSS_ATTENTION, "Let one server both prefill and decode."),
    (FLASHINFER, POOLING, "Use --attention-backend triton."),
    (DRAFT_HEAD, CROSS_ATTENTION, "NGRAM can draft for it."),
    (FLASHINFER, CROSS_ATTENTION, "Use --attention-backend triton."),
    (FLASHINFER, UNUSUAL_ATTENTION, "Use --attention-backend triton."),
]


def check(config: Config, *traits: Feature) -> None:
    """Refuses a conflict among the flags, and the traits of the model that the caller knows."""
    for *pair, advice in CONFLICTS:
        if all(feature.flagged(config) if feature.flagged else feature in traits for feature in pair):
            raise StartupError(f"Banyan cannot use {pair[0].name} with {pair[1].name}. {advice}")
