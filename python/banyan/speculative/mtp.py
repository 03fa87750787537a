"""Multi-token prediction (MTP, or NEXTN): a draft head that some checkpoints hold as one more of their own layers."""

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
from banyan.models.options import allocating
from banyan.models.transformer import Transformer, build_layer
from banyan.settings.config import ModelConfig, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule
from banyan_kernel import Residual, norm, take_rows


class MtpHead:
    """Implements DraftHead. Its states, like those that it reads from the target, are normed for the logits."""

    def __init__(self, target: Transformer, parameters: Parameters) -> None:
        spec = target.spec
        num_layers = len(spec.layers)
        name = spec.layer_name(num_layers)
        hidden = spec.hidden_size
        like = spec.layers[-1]
        cache = like[0].mixer.cache
        assert cache is not None

        self.target = target
        self.parameters = parameters
        self.cache = cache
        self.hidden_size = hidden
        self.taps: tuple[int, ...] = (num_layers,)
        self.vocabulary = torch.arange(spec.vocab_size, dtype=torch.int32, device=parameters.device)
        self.cost = 2 / num_layers  # one layer, and about as much again for the logits
        self._embedding_norm = Norm.allocate(parameters, f"{name}.enorm", hidden, spec.norm_eps)
        self._state_norm = Norm.allocate(parameters, f"{name}.hnorm", hidden, spec.norm_eps)
        self._final_norm = Norm.allocate(parameters, f"{name}.shared_head.norm", hidden, spec.norm_eps)
        self._join = parameters.linear({f"{name}.eh_proj": hidden}, 2 * hidden)
        self._layer = build_layer(like, replace(target.site, name=name, parameters=parameters))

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
        return self.target.head(final), Residual(final)

    def _enter(self, states: Tensor, batch: ForwardBatch) -> Residual:
        embedded = take_rows(Residual(self.target.embedding), batch.input_ids)
        halves = self._embedding_norm.apply(embedded), self._state_norm.apply(states)
        return Residual(self._join(torch.cat(halves, 1)))


def load_mtp_head(config: ModelConfig, target: Transformer) -> MtpHead:
    """The first of the checkpoint's MTP layers, which serves at every depth."""
    keys = read_model_config(config)
    device = target.embedding.device
    prefix = f"{target.spec.layer_name(len(target.spec.layers))}."
    # The layer is saved with copies of the target's embedding and output matrix.
    others = NameRule(rf"^(?!{re.escape(prefix)})|\.(embed_tokens|shared_head\.head)\.", None)
    rules = others, *find_family(keys).weight_map
    weights = Weights(config, keys, rules, target.dtype, device, target.spec.context_length)
    if not weights.sources and config.load_format != "dummy":
        raise StartupError(f"NEXTN needs the draft layer, and the checkpoint was saved without it ({prefix}*).")
    with allocating(target.dtype, device):
        head = MtpHead(target, weights)
        weights.load()
    return head
