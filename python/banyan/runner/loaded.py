"""Everything of a runner's that has weights. It is loaded first, and the pool takes the memory that is left."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.media.choice import load_vision
from banyan.media.families import VisionFamily
from banyan.models.compiled import compile_model
from banyan.models.interface import Model
from banyan.models.load import open_model
from banyan.models.pooling.choice import pools
from banyan.runner.caches.layout import CacheLayout
from banyan.runner.caches.paged_kv import attention_workspace_bytes
from banyan.runner.caches.sizing import activation_bytes, cache_dtypes
from banyan.runner.caches.state import kept_input_bytes
from banyan.runner.inputs.bidirectional import bidirectional_layers
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.limits import Limits
from banyan.settings import compatibility
from banyan.settings.config import Config
from banyan.speculative.choice import Speculation
from banyan.speculative.draft_head import own_cache

HEAVY_WEIGHTS = 4 << 30  # bytes. With fewer, launches and KV take most of a decode step.


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    limits: Limits
    speculation: Speculation
    vision: VisionEncoder | None
    device: torch.device  # where the model would run. An outline's own tensors are on the meta device
    why_text_only: str  # as in Capacity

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
        compatibility.check(config, *model.traits)
        if config.runner.enable_torch_compile:
            compile_model(model)

        speculation = Speculation.choose(config, model, parallel.tensor, device)
        whole = model.pooling is not None and model.pooling.about.whole
        limits = Limits.of(config, model, device, speculation, whole)

        def open_tower(family: VisionFamily) -> VisionEncoder | None:
            return VisionEncoder.open(family, config, model, limits.tokens, storage) if with_tower else None

        vision = load_vision(config, open_tower)
        if vision.loaded and bidirectional_layers(model):
            limits = limits.with_whole_images(vision.loaded.tower.layout.largest[1])
        return cls(model, limits, speculation, vision.loaded, device, vision.why_text_only)

    def without_drafts(self, hindrance: str = "") -> "LoadedModel":
        """The limits stay, since tables may have been made for them. They suit plain steps too."""
        return replace(self, speculation=Speculation(hindrance=hindrance))

    @property
    def has_optional_tower(self) -> bool:
        return self.vision is not None and self.vision.tower.family.optional

    def without_tower(self, reason: str) -> "LoadedModel":
        return replace(self, vision=None, why_text_only=reason)

    def weights(self) -> list[Tensor]:
        """Those whose memory can be released."""
        tower_weights = self.vision.tower.weights.tensors() if self.vision else ()
        return [*self.model.weights, *tower_weights, *self.speculation.weights()]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights())

    @property
    def spreads_prompts(self) -> bool:
        """Whether prompts should be prefilled in small chunks beside decodes, whose time goes to reading the weights.

        Not with experts: each gets few of a step's tokens, so a long chunk costs little more than a short one.
        """
        is_dense = self.model.spec.top_k == 0
        is_heavy = sum(tensor.nbytes for tensor in self.model.weights) >= HEAVY_WEIGHTS
        return self.device.type == "cuda" and is_dense and is_heavy

    def cache_layout(self, config: Config, device: torch.device) -> CacheLayout:
        head = self.speculation.head
        return CacheLayout(
            caches=self.model.caches,
            held=self.model.held_caches,
            draft_cache=own_cache(head) if head else None,
            dtypes=cache_dtypes(config, self.model.dtype, device),
            page_size=self.limits.page_size,
            longest_window=0 if config.cache.disable_hybrid_swa_memory else self.model.spec.context_length,
        )

    def working_bytes(self, layout: CacheLayout, parallel: ParallelContext) -> int:
        """What a step without adapters needs beside the pool."""
        model = self.model
        limits = self.limits
        head = self.speculation.head
        taps = len(head.taps) if head else 0
        total = activation_bytes(model, limits.tokens + limits.captured_tokens, limits.most_logits, taps)
        # Only CUDA kernels have a workspace. Without a card, as in `banyan check`, it is unknown which would run.
        if torch.cuda.is_available():
            total += attention_workspace_bytes(layout, self.device)
        # Under data-parallel attention, the feed-forward blocks also take the other ranks' tokens.
        gathered_tokens = (parallel.peers.size - 1) * limits.tokens
        total += gathered_tokens * (model.spec.top_k + 4) * model.spec.hidden_size * model.dtype.itemsize
        if self.vision:
            total += self.vision.working_bytes
        if self.speculation.trees:
            total += sum(kept_input_bytes(group, limits, model.dtype) for group in layout.states)
        return total
