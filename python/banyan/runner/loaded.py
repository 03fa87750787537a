"""Everything of a runner's that has weights. It is loaded first, and the pool takes the memory that is left."""

from dataclasses import dataclass

import torch
from torch import Tensor

from banyan.distributed.groups import ParallelContext
from banyan.models.choice import open_model
from banyan.models.compiled import compile_model
from banyan.models.interface import Model
from banyan.models.pooling.loader import Pooled, load_pooled, pools
from banyan.models.transformer import Decoder
from banyan.protocol.cache_spec import Snapshot
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.limits import Limits
from banyan.settings import compatibility
from banyan.settings.config import Config
from banyan.speculative.draft_layer import DraftLayer
from banyan.speculative.drafter import TreeShape, tree_shapes
from banyan.speculative.head import Head
from banyan.speculative.head_files import load_head

HEAVY_WEIGHTS = 4 << 30  # bytes. With fewer, launches and KV take most of a decode step.


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    limits: Limits
    pooled: Pooled | None
    draft_head: Head | DraftLayer | None
    draft_trees: list[TreeShape]  # empty without speculation
    vision: VisionEncoder | None
    weight_bound: bool  # as in Capacity

    @classmethod
    def load(cls, config: Config, parallel: ParallelContext, device: torch.device) -> "LoadedModel":
        pooled = None
        if pools(config.model):
            compatibility.check(config, compatibility.POOLING)
            pooled = load_pooled(config.model, device)
        else:
            compatibility.check(config)
        model = pooled.model if pooled else open_model(config.model, device, parallel)
        weight_bound = device.type == "cuda" and torch.cuda.memory_allocated(device) >= HEAVY_WEIGHTS
        compatibility.check(config, *model.traits)
        if config.runner.enable_torch_compile:
            compile_model(model)

        is_recurrent = any(isinstance(cache.retention, Snapshot) for cache in model.caches)
        trees = tree_shapes(config.speculation, chains_only=is_recurrent)
        limits = Limits.of(config, model, device, trees, whole=pooled is not None and pooled.about.whole)
        draft_head = None
        if compatibility.DRAFT_HEAD.is_flagged(config):
            assert isinstance(model, Decoder)
            draft_head = load_head(config, model)
        vision = VisionEncoder.open(config, model, limits.tokens, device)
        if vision:
            compatibility.check(config, compatibility.IMAGES)
        return cls(model, limits, pooled, draft_head, trees, vision, weight_bound)

    def weights(self) -> list[Tensor]:
        """Those whose memory can be released."""
        tower_weights = self.vision.tower.weights.tensors() if self.vision else ()
        return [*self.model.weights, *tower_weights]
