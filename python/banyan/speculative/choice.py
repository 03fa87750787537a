"""What drafts: whatever the flags name, and otherwise the checkpoint's own draft layer, if that can be used."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from banyan.distributed.groups import Group
from banyan.models.interface import Model
from banyan.protocol.cache_spec import Snapshot
from banyan.settings import compatibility
from banyan.settings.config import Config, SpeculationConfig, StartupError
from banyan.speculative.assistant import AssistantHead
from banyan.speculative.draft_head import DraftHead
from banyan.speculative.drafter import TreeShape, copied_nodes, tree_shapes
from banyan.speculative.head_files import load_head, names_assistant
from banyan.speculative.output_matrix import RoundedOutput

RANDOM_WEIGHTS = "With --load-format dummy, its weights would be random."
PEERS_MUST_AGREE = "Prefill and decode servers must agree on it, so give both --speculative-algorithm NEXTN."


@dataclass(frozen=True)
class Speculation:
    algorithm: str | None = None
    trees: list[TreeShape] = field(default_factory=list)  # largest first
    head: DraftHead | None = None
    rounded_output: RoundedOutput | None = None
    copied_nodes: int = 0  # of the chain that a long match gives beside a head, with its root
    is_default: bool = False  # no flag asked for it, so it gives way where it does not fit
    hindrance: str = ""  # why the checkpoint's draft layer is not used, though no flag forbids it

    @classmethod
    def choose(cls, config: Config, model: Model, ranks: Group, device: torch.device) -> "Speculation":
        """All `ranks` call it together. What a flag asks for and cannot be had raises StartupError."""
        if names_assistant(config):
            config = replace(config, speculation=replace(config.speculation, speculative_algorithm="FROZEN_KV_MTP"))
            compatibility.check(config, *model.traits)
        if compatibility.SPECULATION.is_flagged(config):
            return cls._load(config, model, device)
        if config.speculation.speculative_algorithm == "NONE" or compatibility.NO_DRAFT_LAYER in model.traits:
            return cls()
        try:
            chosen = cls._load_default(config, model, device)
        except StartupError as error:
            chosen = cls(hindrance=" ".join(str(error).split()))
        if model.embedding.is_meta:  # an outline has no other ranks
            return chosen
        hindrance = common_hindrance(chosen.hindrance, ranks, device)
        return cls(hindrance=hindrance) if hindrance else chosen

    @classmethod
    def _load_default(cls, config: Config, model: Model, device: torch.device) -> "Speculation":
        config = replace(config, speculation=replace(config.speculation, speculative_algorithm="NEXTN"))
        pooling = [compatibility.POOLING] if model.pooling else []
        compatibility.check(config, *model.traits, *pooling)
        if compatibility.DISAGGREGATION.is_flagged(config):
            raise StartupError(PEERS_MUST_AGREE)
        if config.model.load_format == "dummy" and not model.embedding.is_meta:
            raise StartupError(RANDOM_WEIGHTS)
        return replace(cls._load(config, model, device), is_default=True)

    @classmethod
    def _load(cls, config: Config, model: Model, device: torch.device) -> "Speculation":
        settings = config.speculation
        is_recurrent = any(isinstance(cache.retention, Snapshot) for cache in model.caches)
        trees = tree_shapes(settings, chains_only=is_recurrent)
        if not compatibility.DRAFT_HEAD.is_flagged(config):
            return cls(settings.speculative_algorithm, trees)
        head = load_head(config, model)
        rounded_output = _round_output(head, settings, device)
        return cls(settings.speculative_algorithm, trees, head, rounded_output, copied_nodes(settings, trees[0]))

    @property
    def most_nodes(self) -> int:
        """Of a slot's drafts, with the root."""
        return max(self.trees[0].nodes, self.copied_nodes) if self.trees else 1

    def weights(self) -> list[Tensor]:
        head_weights = self.head.parameters.tensors() if self.head else ()
        return [*head_weights, *(self.rounded_output.tensors if self.rounded_output else ())]

    def describe(self) -> str:
        if self.hindrance:
            return f"none, since the checkpoint's draft layer cannot be used. {self.hindrance}"
        if self.is_default:
            return "NEXTN, the checkpoint's own draft layer. --speculative-algorithm NONE turns it off."
        return self.algorithm or "none"


def common_hindrance(own: str, ranks: Group, device: torch.device) -> str:
    """Ranks draft together or not at all, and only some of them may lack the memory."""
    hindered = ranks.sum(torch.tensor([float(bool(own))], device=device)).item()
    return own or ("Another rank cannot use it." if hindered else "")


def _round_output(head: DraftHead, settings: SpeculationConfig, device: torch.device) -> RoundedOutput | None:
    """Gives a head that reads a whole output matrix, the model's or an assistant's own, a cheaper copy of it."""
    owner = head.decoder if isinstance(head, AssistantHead) and not head.clusters else head.target
    if head.output is not owner.head:
        return None
    rounded = RoundedOutput.of(owner, settings, device)
    if rounded:
        head.output = rounded.matmul
    return rounded
