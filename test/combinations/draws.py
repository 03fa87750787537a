"""What a seed says about the server: a value on each axis."""

import random
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from banyan.settings import compatibility as table
from banyan.settings.config import (
    CacheConfig,
    ChatConfig,
    Config,
    LoraConfig,
    ModelConfig,
    ParallelConfig,
    RunnerConfig,
    SchedulerConfig,
    SpeculationConfig,
    TransferConfig,
)


class Kind(NamedTuple):
    variant: str
    traits: tuple = ()
    experts: bool = False
    draft_layer: bool = False
    encoder_kv: int = 0  # the most positions that a request takes beside its text
    assistant: bool = False
    stages: str | None = None  # its --pp-layer-partition, if an even one would part layers that share KV


KINDS = {
    "dense": Kind("qwen3, tied, large eps"),
    "window": Kind("gemma 3, two ropes"),
    "only windows": Kind("mistral, window"),
    "hybrid": Kind("qwen3.5-moe", experts=True, draft_layer=True),
    "mamba": Kind("nemotron-h", experts=True, draft_layer=True),
    "latent": Kind("deepseek v3", experts=True, draft_layer=True),
    "experts": Kind("glm-4.5, groups, qk norm", experts=True, draft_layer=True),
    "sinks": Kind("gpt-oss", experts=True),
    "learned positions": Kind("gpt-2"),
    "images": Kind("qwen2.5-vl", (table.IMAGES,)),
    "whole images": Kind("gemma 3, with its tower", encoder_kv=32),
    "images in rows": Kind("mistral 3, with its tower"),
    "images, hybrid": Kind("qwen3.5-moe, with its tower", experts=True, draft_layer=True),
    "deepstack": Kind("qwen3-vl"),
    "images across": Kind("mllama", (table.IMAGES, table.CROSS_ATTENTION), encoder_kv=256),
    "encoder-decoder": Kind("bart", (table.CROSS_ATTENTION, table.ENCODER_DECODER), encoder_kv=64),
    "shared kv": Kind("gemma 4, shared KV, per-layer embeddings", assistant=True, stages="1,4"),
    "experts beside an mlp": Kind("gemma 4, experts", experts=True, assistant=True),
    "fallback": Kind("gemma 4, shared KV, per-layer embeddings", (table.FALLBACK,)),
}
# Families whose blocks differ little from those above. No seed draws them, and a slow test gives each its features.
FURTHER_KINDS = {
    "minimax m2": Kind("minimax m2", experts=True),
    "mistral 3": Kind("mistral 3 on ministral 3, tied"),
    "muse glimmer": Kind("muse glimmer"),
    "kimi k2.5": Kind("kimi k2.5", experts=True),
    "latent experts": Kind("nemotron-h, latent experts", experts=True, draft_layer=True),
}
DRAFTS = {
    "": ("NONE",),
    "default": (None,),
    "ngram": ("NGRAM",),
    "eagle chain": ("EAGLE", "eagle", 3, 1),
    "eagle3 tree": ("EAGLE3", "eagle3", 3, 3, 9),
    "nextn tree": ("NEXTN", None, 2, 3, 6),
    "assistant tree": ("FROZEN_KV_MTP", "assistant", 3, 2, 6),
}
SPLITS = {
    "": {},
    "tp": {"tp_size": 2},
    "pp": {"pp_size": 2},
    "ep": {"tp_size": 2, "ep_size": 2},
    "dp attention": {"tp_size": 2, "attn_dp_size": 2},
    "two batches": {"tp_size": 2, "ep_size": 2, "attn_dp_size": 2, "enable_two_batch_overlap": True},
    "sequences": {"tp_size": 2, "enable_sp_layernorm": True},
}
# A value that is listed twice is drawn twice as often. The first asks for the least.
AXES = {
    "kind": list(KINDS),
    "weights": ["", "", "fp8", "4-bit"],
    "cache": ["", "", "fp8"],
    "drafts": list(DRAFTS),
    "adapters": [False, True],
    "split": ["", "", "", *SPLITS],
    "prefixes": ["cached", "cached", "host tier", "host tier", "from a peer", "not cached"],
    "chunk": [-1, 13, 13, 40],
    "page": [16, 4, 4, 1],
    "tight": [False, True, True],
    "overlap": [False, True, True, True],
    "event": ["", "update", "update", "pause", "release", "reload"],
}


class Draw(NamedTuple):
    seed: int
    kind: str
    weights: str
    cache: str
    drafts: str
    adapters: bool
    split: str
    prefixes: str
    chunk: int
    page: int
    tight: bool  # the pools hold little more than one request
    overlap: bool
    event: str  # what the operator does in the middle

    @classmethod
    def of(cls, seed):
        """Most seeds steer round the table, since a refusal exercises little."""
        rng = random.Random(seed)
        draw = LEAST._replace(seed=seed, kind=rng.choice(AXES["kind"]))
        for axis in rng.sample(list(AXES)[1:], len(AXES) - 1):
            options = [other for value in AXES[axis] if (other := draw._replace(**{axis: value})).is_meaningful]
            draw = rng.choice([other for other in options if seed % 10 == 9 or not other.conflicts])
        return draw

    @property
    def model(self):
        return (KINDS | FURTHER_KINDS)[self.kind]

    @property
    def is_meaningful(self):
        dealt, reloads = "ep_size" in SPLITS[self.split], self.event == "reload"
        transposed = (self.kind, self.weights) == ("learned positions", "4-bit")  # our writers take only Linear
        outdated = self.prefixes == "from a peer" and self.event == "update"  # the peer would need the weights too
        same_as_no_drafts = self.drafts == "default" and not self.model.draft_layer
        unassisted = self.drafts == "assistant tree" and not self.model.assistant
        is_possible = (self.model.experts or not dealt) and (self.adapters or not reloads)
        return is_possible and not (transposed or outdated or same_as_no_drafts or unassisted)

    @property
    def conflicts(self):
        """The table's pairs that it has. The traits come from KINDS, and not from the code that finds them."""
        config, traits = self.config("model"), list(self.model.traits)
        traits += [table.NO_DRAFT_LAYER] * (not self.model.draft_layer) + [table.QUANTIZED] * (self.weights == "4-bit")
        return [
            f"{first.name} with {second.name}"
            for first, second, _ in table.CONFLICTS
            if (first in traits or first.is_flagged(config)) and (second in traits or second.is_flagged(config))
        ]

    @property
    def values(self):
        return set(zip(AXES, self[1:]))

    @property
    def pairs(self):
        """Of its kind and the features that it turns on."""
        on = [
            (axis, value) for axis, value, least in zip(AXES, self[1:], LEAST[1:]) if axis == "kind" or value != least
        ]
        return set(combinations(on, 2))

    @property
    def rounds(self):
        return "fp8" in (self.weights, self.cache)

    def config(self, folder):
        """The heads and the adapters lie inside the model's folder."""
        algorithm, head, *tree = DRAFTS[self.drafts] + (None,) * (2 - len(DRAFTS[self.drafts]))
        adapters = [f"{name}={folder}/{name}" for name in "abc"] if self.adapters else None
        pool = 128 + self.model.encoder_kv if self.tight or self.prefixes == "host tier" else 2048
        fixed = self.seed % 3 > 0
        output_matrix = ("exact", "int4")[self.seed // 2 % 2]
        drafting = {"disable_adaptive_speculation": fixed, "speculative_output_matrix": output_matrix}
        role = "decode" if self.prefixes == "from a peer" else "null"
        impl = "transformers" if table.FALLBACK in self.model.traits else "auto"
        stages = self.model.stages if self.split == "pp" else None
        return Config(
            ModelConfig(str(folder), model_impl=impl, quantization="fp8" if self.weights == "fp8" else None),
            SchedulerConfig(
                self.chunk, 6, ("fair", "fcfs", "fair", "lpm")[self.seed % 4], enable_priority_scheduling=True,
                disable_radix_cache=self.prefixes == "not cached", disable_overlap_schedule=not self.overlap,
                prefill_stall_ms=1e-6 if self.seed % 2 else 1e9,  # a tower's slice is one layer, or all of them
            ),
            RunnerConfig("cpu", max_total_tokens=pool, kv_cache_dtype=self.cache or "auto", page_size=self.page),
            CacheConfig(swa_full_tokens_ratio=0.01, max_mamba_cache_size=10 if self.tight else 40),
            SpeculationConfig(algorithm, head and f"{folder}/{head}", *tree, **drafting),
            TransferConfig(self.prefixes == "host tier", hicache_ratio=5, disaggregation_mode=role),
            LoraConfig(lora_paths=adapters, max_device_loras=2),
            ParallelConfig(**SPLITS[self.split], pp_layer_partition=stages),
            ChatConfig(random_seed=self.seed, custom_logit_processors=["logit_processors:count_up"]),
        )  # fmt: skip

    def plain_config(self, folder):
        """The same weights and nothing else. A rank rounds its share of an input by a scale of its own, and remembers
        only its own roundings, so FP8 keeps the split."""
        kept = {"kind": self.kind, "weights": self.weights, "cache": self.cache, "adapters": self.adapters}
        config = LEAST._replace(seed=self.seed, split=self.split * self.rounds, prefixes="not cached", **kept)
        config = config.config(folder)
        return replace(
            config,
            runner=replace(config.runner, disable_cuda_graph=True),
            cache=replace(config.cache, disable_hybrid_swa_memory=True),
            lora=replace(config.lora, max_device_loras=3),
        )


LEAST = Draw(0, *(values[0] for values in AXES.values()))


def covering(draws, count):
    """So many of the draws. Each adds what those before it lack: a kind, then the most values, then the most pairs."""
    chosen, values, pairs = [], set(), set()
    for _ in range(count):
        kinds = {draw.kind for draw in chosen}
        gains = [(draw.kind not in kinds, len(draw.values - values), len(draw.pairs - pairs)) for draw in draws]
        chosen.append(best := draws[gains.index(max(gains))])
        values, pairs = values | best.values, pairs | best.pairs
    return chosen
