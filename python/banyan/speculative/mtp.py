"""Multi-token prediction (MTP, or NEXTN): a draft head that some checkpoints hold beside their own layers."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from banyan.hub.checkpoint import read_model_config
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.interface import StoresKV
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.draft_layer import DraftLayerSpec
from banyan.models.options import allocating
from banyan.models.transformer import Transformer, build_layer
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule
from banyan_kernel import Residual, norm, take_rows


class MtpHead:
    """Implements DraftHead. Its states, like those that it reads from the target, are normed for the logits."""

    def __init__(self, draft: DraftLayerSpec, target: Transformer, parameters: Parameters) -> None:
        spec = target.spec
        num_layers = len(spec.layers)
        prefix = draft.prefixes[0]
        layout = draft.layout
        hidden = spec.hidden_size
        cache = draft.blocks[0].mixer.cache
        assert cache is not None

        self.target = target
        self.parameters = parameters
        self.caches = [cache]
        self.hidden_size = hidden
        self.taps: tuple[int, ...] = (num_layers,)
        # On the meta device, torch.arange imports sympy, which would slow the start.
        self.vocabulary = torch.arange(spec.vocab_size, dtype=torch.int32, device="cpu").to(parameters.device)
        self.output = target.head
        self._embedding_norm = Norm.allocate(parameters, prefix + layout.embedding_norm, hidden, spec.norm_eps)
        self._state_norm = Norm.allocate(parameters, prefix + layout.state_norm, hidden, spec.norm_eps)
        self._final_norm = Norm.allocate(parameters, prefix + layout.final_norm, hidden, spec.norm_eps)
        self._join = parameters.linear({prefix + layout.join: hidden}, 2 * hidden)
        name = (prefix + layout.blocks).removesuffix(".")
        self._layer = build_layer(draft.blocks, replace(target.site, name=name, parameters=parameters))

    def states(self, tapped: list[Tensor]) -> Tensor:
        return self.target.final_states(tapped[0])

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        attention = self._layer[0]
        assert isinstance(attention.mixer, StoresKV)
        attention.mixer.store(attention.mixer_input(self._enter(states, batch)), batch)

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        stream = self._enter(states, batch)
        for block in self._layer:
            block(stream, batch)
        final = norm(self._final_norm(stream))
        return self.output(final), Residual(final)

    def _enter(self, states: Tensor, batch: ForwardBatch) -> Residual:
        embedded = take_rows(Residual(self.target.embedding), batch.input_ids)
        halves = self._embedding_norm.apply(embedded), self._state_norm.apply(states)
        return Residual(self._join(torch.cat(halves, 1)))


def load_mtp_head(config: ModelConfig, target: Transformer) -> MtpHead:
    """The first of the checkpoint's MTP layers, which serves at every depth."""
    draft = target.spec.draft_layer
    assert draft is not None, "the compatibility table refuses a model without one"
    keys = read_model_config(config)
    device = target.embedding.device
    prefix = draft.prefixes[0]
    rules = *draft.layout.weight_map, NameRule(rf"^(?!{re.escape(prefix)})", None)
    weights = Weights(config, keys, rules, target.dtype, device, target.spec.context_length)
    if not weights.sources and config.load_format != "dummy":
        raise StartupError(f"NEXTN needs the draft layer, and the checkpoint was saved without it ({prefix}*).")
    with allocating(target.dtype, device):
        head = MtpHead(draft, target, weights)
        weights.load()
    return head
