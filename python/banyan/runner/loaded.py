"""Everything of a runner's that has weights. It is loaded first, and the pool takes the memory that is left."""

from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.media.choice import load_vision
from banyan.media.families import VisionFamily
from banyan.models.compiled import compile_model
from banyan.models.interface import Model
from banyan.models.load import open_model
from banyan.models.pooling.choice import pools
from banyan.protocol.cache_spec import Snapshot
from banyan.runner.caches.layout import CacheLayout
from banyan.runner.caches.paged_kv import attention_workspace_bytes
from banyan.runner.caches.sizing import activation_bytes, cache_dtypes
from banyan.runner.caches.state import kept_input_bytes
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.limits import Limits
from banyan.settings import compatibility
from banyan.settings.config import Config
from banyan.speculative.draft_head import DraftHead
from banyan.speculative.drafter import TreeShape, tree_shapes
from banyan.speculative.head_files import load_head

HEAVY_WEIGHTS = 4 << 30  # bytes. With fewer, launches and KV take most of a decode step.


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    limits: Limits
    draft_head: DraftHead | None
    draft_trees: list[TreeShape]  # empty without speculation
    vision: VisionEncoder | None
    # As in Capacity:
    why_text_only: str
    weight_bound: bool

    @classmethod
    def load(
        cls,
        config: Config,
        parallel: ParallelContext,
        device: torch.device,
        storage: torch.device | None = None,
        with_tower: bool = True,
    ) -> "LoadedModel":
        """With `storage`, the tensors lie there, and `device` only sets the defaults."""
        storage = storage or device
        known_traits = [compatibility.POOLING] if pools(config.model) else []
        compatibility.check(config, *known_traits)  # before any weights are read
        model = open_model(config.model, storage, parallel)
        weight_bound = storage.type == "cuda" and torch.cuda.memory_allocated(device) >= HEAVY_WEIGHTS
        compatibility.check(config, *model.traits)
        if config.runner.enable_torch_compile:
            compile_model(model)

        is_recurrent = any(isinstance(cache.retention, Snapshot) for cache in model.caches)
        trees = tree_shapes(config.speculation, chains_only=is_recurrent)
        limits = Limits.of(config, model, device, trees, whole=model.pooling is not None and model.pooling.about.whole)
        draft_head = None
        if compatibility.DRAFT_HEAD.is_flagged(config):
            draft_head = load_head(config, model)

        def open_tower(family: VisionFamily) -> VisionEncoder | None:
            return VisionEncoder.open(family, config, model, limits.tokens, storage) if with_tower else None

        vision = load_vision(config, open_tower)
        return cls(model, limits, draft_head, trees, vision.loaded, vision.why_text_only, weight_bound)

    def weights(self) -> list[Tensor]:
        """Those whose memory can be released."""
        tower_weights = self.vision.tower.weights.tensors() if self.vision else ()
        return [*self.model.weights, *tower_weights]

    @property
    def weight_bytes(self) -> int:
        head_weights = self.draft_head.parameters.tensors() if self.draft_head else ()
        return sum(tensor.nbytes for tensor in (*self.weights(), *head_weights))

    def cache_layout(self, config: Config, device: torch.device) -> CacheLayout:
        return CacheLayout(
            caches=self.model.caches,
            held=self.model.held_caches,
            draft_cache=self.draft_head.cache if self.draft_head else None,
            dtypes=cache_dtypes(config, self.model.dtype, device),
            page_size=self.limits.page_size,
            longest_window=0 if config.cache.disable_hybrid_swa_memory else self.model.spec.context_length,
        )

    def working_bytes(self, layout: CacheLayout, parallel: ParallelContext) -> int:
        """What a step without adapters needs beside the pool."""
        model = self.model
        limits = self.limits
        taps = len(self.draft_head.taps) if self.draft_head else 0
        total = activation_bytes(model, limits.tokens + limits.captured_tokens, limits.most_logits, taps)
        total += attention_workspace_bytes(layout, model.embedding.device)
        # Under data-parallel attention, the feed-forward blocks also take the other ranks' tokens.
        gathered_tokens = (parallel.peers.size - 1) * limits.tokens
        total += gathered_tokens * (model.spec.top_k + 4) * model.spec.hidden_size * model.dtype.itemsize
        if self.vision:
            total += self.vision.working_bytes()
        if self.draft_trees:
            total += sum(kept_input_bytes(group, limits, model.dtype) for group in layout.states)
        return total
