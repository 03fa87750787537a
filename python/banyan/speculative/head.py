"""An EAGLE head: one decoder layer that goes from a token's state and the next token to that token's state."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import Attention
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.mixers.mlp import Mlp, MlpSpec
from banyan.layers.parameters import Parameters
from banyan.models.transformer import Decoder, LayerSpec
from banyan_kernel import Normed, Residual, norm, take_rows

LAYER = "layers.0"


@dataclass(frozen=True)
class HeadSpec:
    layer: LayerSpec
    hidden_size: int
    norm_eps: float
    taps: tuple[int, ...]  # the target's layers whose input the head reads; one past the last is its output
    is_eagle3: bool = False  # EAGLE-3, to which all but the next field belong
    fc_bias: bool = False
    vocab_size: int = 0
    own_embedding: bool = False
    fuses_taps: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


class Head:
    """Its tensors go by their published names."""

    def __init__(self, spec: HeadSpec, target: Decoder, parameters: Parameters) -> None:
        hidden, attention, target_hidden = spec.hidden_size, spec.layer.attention, target.spec.hidden_size
        self.spec, self.target = spec, target
        self.cache = attention.cache
        inputs = 2 * hidden if spec.is_eagle3 else hidden
        self._attention = Attention(
            replace(attention, input_size=inputs), MixerSite(f"{LAYER}.self_attn", hidden, spec.norm_eps, parameters)
        )
        self._mlp_norm = parameters.weight(f"{LAYER}.post_attention_layernorm", hidden)
        assert isinstance(spec.layer.mlp, MlpSpec)
        self._mlp = Mlp(spec.layer.mlp, hidden, f"{LAYER}.mlp", parameters)
        self._embedding, self._output = target.embedding, target.head
        if not spec.is_eagle3:
            self._fc = parameters.linear({"fc": hidden}, 2 * hidden, spec.fc_bias)
        else:
            self._embedding_norm = parameters.weight(f"{LAYER}.input_layernorm", hidden)
            self._state_norm = parameters.weight(f"{LAYER}.hidden_norm", hidden)
            self._final_norm = parameters.weight("norm", hidden)
            self._output = parameters.linear({"lm_head": spec.vocab_size}, hidden)
        if spec.own_embedding:
            self._embedding = parameters.weight("embed_tokens", target.spec.vocab_size, hidden)
        if spec.fuses_taps:
            taps, joined = range(len(spec.taps)), len(spec.taps) * target_hidden
            self._tap_norms = [parameters.weight(f"fc_norm.{i}", target_hidden) for i in taps if spec.fc_norm]
            self._joined_norm = parameters.weight("input_norm", joined) if spec.norm_before_fc else None
            self._fc = parameters.linear({"fc": hidden}, joined, spec.fc_bias)
        # The token id of each column of logits.
        columns = spec.vocab_size if spec.is_eagle3 else target.spec.vocab_size
        self.vocabulary = torch.arange(columns, dtype=torch.int32, device=self._embedding.device)
        products = self._attention.qkv, self._attention.output, self._output
        read = 3 * hidden * spec.layer.mlp.width + sum(math.prod(product.weight.shape) for product in products)
        self.share = read / sum(weight.numel() for weight in target.weights)  # of what a step of the model reads

    def states(self, tapped: list[Tensor]) -> Tensor:
        """The states of tokens that the target has computed."""
        if not self.spec.fuses_taps:
            return self.target.final_states(tapped[0])
        if self._tap_norms:
            tapped = [self._normed(x, weight) for x, weight in zip(tapped, self._tap_norms)]
        joined = torch.cat(tapped, 1)
        return self._fc(joined if self._joined_norm is None else self._normed(joined, self._joined_norm))

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        """Stores the KV of each state with the token after it."""
        self._attention.store(self._enter(states, batch)[0], batch)

    def _enter(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        embedded = take_rows(Residual(self._embedding), batch.input_ids)
        if self.spec.is_eagle3:
            normed = self._normed(states, self._state_norm)
            x = torch.cat([self._normed(embedded, self._embedding_norm), normed], 1)
            stream = Residual(normed if self.spec.norm_before_residual else states)
        else:
            x = self._fc(torch.cat([embedded, states], 1))
            stream = Residual(x)
        return x, stream

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        """The logits that follow the batch's tokens, and those tokens' states. `states` may be overwritten."""
        x, stream = self._enter(states, batch)
        self._attention(x, batch, stream)
        self._mlp.output(Normed(stream, self._mlp_norm, self.spec.norm_eps), stream)
        final = norm(Normed(stream, self._final_norm, self.spec.norm_eps)) if self.spec.is_eagle3 else take_rows(stream)
        return self._output(final), Residual(final) if self.spec.norm_output else stream

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return norm(Normed(Residual(x), weight, self.spec.norm_eps))
