"""The draft layer that some checkpoints hold after their last: a head whose block is one of the model's own."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from banyan.hub.checkpoint import read_model_config
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.interface import StoresKV
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.families import find_family
from banyan.models.load import allocating
from banyan.models.transformer import Decoder, Layer
from banyan.settings.config import ModelConfig, StartupError
from banyan.speculative.head import HeadSpec
from banyan.weights.model_weights import Weights
from banyan.weights.names import Rule
from banyan_kernel import Residual, norm, take_rows


class DraftLayer:
    """Has the methods of a Head. Its states, like those that it reads from the model, are normed for the logits."""

    def __init__(self, target: Decoder, parameters: Parameters) -> None:
        model, index = target.whole, len(target.spec.layers)
        name, hidden, layer = f"model.layers.{index}", model.hidden_size, model.layers[-1]
        self.spec, self.target = HeadSpec(layer, hidden, model.norm_eps, (index,)), target
        self.cache = layer.attention.cache
        self._embedding_norm, self._state_norm, self._final_norm = (
            Norm(parameters.weight(f"{name}.{module}", hidden), model.norm_eps)
            for module in ("enorm", "hnorm", "shared_head.norm")
        )
        self._join = parameters.linear({f"{name}.eh_proj": hidden}, 2 * hidden)
        self._layer = Layer(replace(model, layers=(*model.layers, layer)), index, parameters, cache_index=0)
        self.vocabulary = torch.arange(model.vocab_size, dtype=torch.int32, device=target.embedding.device)
        self.share = 2 / index  # one layer, and about as much again for the logits

    def states(self, tapped: list[Tensor]) -> Tensor:
        return self.target.final_states(tapped[0])

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        layer = self._layer
        assert isinstance(layer.attention, StoresKV)
        layer.attention.store(layer.attention_norm(self._enter(states, batch)), batch)

    def _enter(self, states: Tensor, batch: ForwardBatch) -> Residual:
        embedded = Residual(take_rows(Residual(self.target.embedding), batch.input_ids))
        halves = norm(self._embedding_norm(embedded)), norm(self._state_norm(Residual(states)))
        return Residual(self._join(torch.cat(halves, 1)))

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        stream = self._enter(states, batch)
        self._layer.attend(stream, batch)
        self._layer.feed_forward(stream, batch)
        final = norm(self._final_norm(stream))
        return self.target.head(final), Residual(final)


def load_draft_layer(config: ModelConfig, target: Decoder) -> DraftLayer:
    """The first of the checkpoint's draft layers, which serves at every depth."""
    keys, device, prefix = read_model_config(config), target.embedding.device, f"model.layers.{len(target.layers)}."
    # The layer is saved with copies of the model's embedding and output matrix.
    others = Rule(rf"^(?!{re.escape(prefix)})|\.(embed_tokens|shared_head\.head)\.", None)
    rules = others, *find_family(keys).weight_map
    weights = Weights(config, keys, rules, target.dtype, device, target.spec.context_length)
    if not weights.sources and config.load_format != "dummy":
        raise StartupError(f"NEXTN needs the draft layer, and the checkpoint was saved without it ({prefix}*).")
    with allocating(target.dtype, device):
        layer = DraftLayer(target, weights)
        weights.load()
    return layer
