"""What each rank would hold, by the runner's own arithmetic."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from banyan.distributed.groups import Group, ParallelContext
from banyan.media.choice import has_processor
from banyan.process.memory import GIB, MemoryStatus
from banyan.protocol.sizes import cdiv
from banyan.runner.caches.layout import CacheLayout
from banyan.runner.caches.sizing import GPU_SLACK, PoolSize, pool_budget, size_pool
from banyan.runner.draft_room import lack_of_room
from banyan.runner.inputs.lora import LoraInput
from banyan.runner.loaded import LoadedModel
from banyan.runner.outline import META, check_weights_fit, outline
from banyan.runner.slots import SlotTable
from banyan.settings.config import Config, ParallelConfig, StartupError
from banyan.speculative.choice import RANDOM_WEIGHTS, Speculation

CONTEXT_BYTES = GIB  # of a card, which the driver and CUDA's context take before the first tensor


@dataclass(frozen=True)
class RankMemory:
    """In bytes. A pipeline stage's first rank stands for all of its ranks, since none holds more."""

    loaded: LoadedModel
    layout: CacheLayout
    weights: int
    tables: int  # the slot table and the adapters' slots
    working: int

    @classmethod
    def of(cls, config: Config, stage: int, device: torch.device) -> "RankMemory | None":
        """None for a model on transformers' code."""
        parallel = _first_rank_of(stage, config.parallel)
        loaded = outline(config, parallel, device, with_tower=has_processor(config))
        if loaded is None:
            return None
        if loaded.speculation.is_default and (hindrance := _fault_of_draft_files(config, loaded, device)):
            loaded = loaded.without_drafts(hindrance)
        return cls._holding(loaded, config, parallel)

    @classmethod
    def _holding(cls, loaded: LoadedModel, config: Config, parallel: ParallelContext) -> "RankMemory":
        limits = loaded.limits
        layout = loaded.cache_layout(config, META)
        slots = SlotTable(limits, loaded.model.spec.vocab_size, layout.num_page_tables, layout.state_columns, META)
        tables = slots.nbytes
        working = loaded.working_bytes(layout, parallel)
        if config.lora.enabled:
            without_files = replace(config, lora=replace(config.lora, lora_paths=None))
            adapters = LoraInput(without_files, loaded.model, slots, limits.most_logits)
            tables += adapters.banks.memory.nbytes
            working += adapters.working_bytes(limits.tokens)
        return cls(loaded, layout, loaded.weight_bytes, tables, working)

    @property
    def set_aside(self) -> int:
        """All that a card holds beside the weights and the pool."""
        return CONTEXT_BYTES + self.tables + self.working + GPU_SLACK

    def on_card(self, config: Config, card_bytes: int) -> "RankMemory":
        """Without a draft layer that no flag asked for, if the card has no room for it."""
        if not self.loaded.speculation.is_default:
            return self
        parallel = _first_rank_of(0, config.parallel)  # a pipeline never drafts
        lack = lack_of_room(self.loaded, config, parallel, META, self._pool_budget(config, card_bytes))
        return self._holding(self.loaded.without_drafts(lack), config, parallel) if lack else self

    def _pool_budget(self, config: Config, card_bytes: int) -> int:
        held = self.weights + self.tables
        memory = MemoryStatus(free=card_bytes - CONTEXT_BYTES - held, total=card_bytes, held=held)
        return pool_budget(config, memory, self.working, on_gpu=True)

    def pool(self, config: Config, card_bytes: int) -> PoolSize:
        check_weights_fit(config, self.weights, card_bytes - CONTEXT_BYTES)
        size = size_pool(self.layout, config, self.loaded.limits, self._pool_budget(config, card_bytes))
        if size is None:
            raise StartupError(
                f"A card of {card_bytes / GIB:.1f} GiB leaves no memory for a KV pool: the weights take "
                f"{self.weights / GIB:.1f} GiB, and {self.set_aside / GIB:.1f} GiB are set aside. Raise --tp-size or "
                "--mem-fraction-static, or lower --chunked-prefill-size or --max-running-requests."
            )
        return size

    def gives_up_tower(self, config: Config, card_bytes: int) -> bool:
        """Whether the runner would serve text alone, for lack of memory."""
        if not self.loaded.has_optional_tower:
            return False
        try:
            self.pool(config, card_bytes)
        except StartupError:
            return True
        return False

    def without_tower(self, config: Config, stage: int) -> "RankMemory":
        loaded = self.loaded.without_tower("The vision tower leaves no memory for a KV pool.")
        return self._holding(loaded, config, _first_rank_of(stage, config.parallel))

    def conversation_pages(self, tokens: int) -> int:
        """The pool's pages that one conversation holds while it generates, with no prefix in common."""
        layout = self.layout
        token_pages = cdiv(tokens, layout.page_size)
        pages = token_pages if layout.full else 0
        for group in layout.windows:
            window_pages = cdiv(group.window_size, layout.page_size) + 1
            pages += min(token_pages, window_pages) * group.pages_per_entry
        return pages + sum(group.pages_per_entry for group in layout.states)


def _fault_of_draft_files(config: Config, loaded: LoadedModel, device: torch.device) -> str:
    """An outline takes the draft layer on config.json's word. Weights that are on disk already may tell better."""
    if config.model.load_format == "dummy":
        return RANDOM_WEIGHTS
    if not any(Path(config.model.model_path).glob("*.safetensors")):
        return ""
    return Speculation.choose(config, loaded.model, Group(), device).hindrance


def _first_rank_of(stage: int, sizes: ParallelConfig) -> ParallelContext:
    return ParallelContext(
        sizes,
        tensor=Group(0, sizes.tp_size),
        attention=Group(0, sizes.tp_size // sizes.attn_dp_size),
        peers=Group(0, sizes.attn_dp_size),
        stages=Group(stage, sizes.pp_size),
    )
