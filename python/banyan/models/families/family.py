"""A family: how its config.json becomes a spec of blocks, and how its checkpoints name their weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from banyan.models.embedding import EMBEDDING
from banyan.models.options import choose_context
from banyan.models.spec import TransformerSpec
from banyan.models.transformer import HEAD
from banyan.settings.config import ModelConfig
from banyan.weights.model_weights import Weights
from banyan.weights.names import LLAMA_WEIGHTS, WeightMap

Keys = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    weight_map: WeightMap = LLAMA_WEIGHTS
    default_dtype: str = "bfloat16"  # on a GPU, if config.json names none

    @abstractmethod
    def spec(self, config: Keys) -> TransformerSpec:
        """With the longest context that the model is meant for."""

    def with_context(self, spec: TransformerSpec, requested: int | None) -> TransformerSpec:
        return replace(spec, context_length=choose_context(requested, spec.context_length))

    def with_checkpoint(self, spec: TransformerSpec, weights: Weights, config: ModelConfig) -> TransformerSpec:
        """With what only the checkpoint's other files can tell."""
        tied = spec.head.tied and weights.tie(f"{HEAD}.weight", f"{EMBEDDING}.weight")
        return replace(spec, head=replace(spec.head, tied=tied))
