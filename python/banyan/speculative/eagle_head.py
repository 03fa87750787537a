"""An EAGLE or EAGLE-3 head: one Llama layer, with a checkpoint of its own."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers.block import Block, BlockSpec
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import Attention, AttentionSpec
from banyan.layers.mixers.interface import MixerSite
from banyan.layers.norm import Norm
from banyan.layers.parameters import Parameters
from banyan.models.transformer import Transformer
from banyan_kernel import Residual, norm, take_rows

LAYER = "layers.0"


@dataclass(frozen=True)
class EagleSpec:
    attention: AttentionSpec
    mlp: BlockSpec
    hidden_size: int
    norm_eps: float
    taps: tuple[int, ...]
    fc_bias: bool
    is_eagle3: bool = False
    # Only EAGLE-3 has the rest.
    vocab_size: int = 0
    own_embedding: bool = False
    fuses_taps: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


class EagleHead:
    """Implements DraftHead. Its tensors go by their published names."""

    def __init__(self, spec: EagleSpec, target: Transformer, parameters: Parameters) -> None:
        def allocate_norm(module: str, size: int) -> Norm:
            return Norm.allocate(parameters, module, size, spec.norm_eps)

        hidden = spec.hidden_size
        self._spec = spec
        self.target = target
        self.parameters = parameters
        self.caches = [spec.attention.cache]
        self.hidden_size = hidden
        self.taps = spec.taps

        site = MixerSite(LAYER, hidden, spec.norm_eps, parameters)
        attention = replace(spec.attention, input_size=2 * hidden if spec.is_eagle3 else hidden)
        self._attention = Attention(attention, replace(site, name=f"{LAYER}.self_attn"))
        self._mlp = Block(spec.mlp, site)
        self._embedding = target.embedding
        if spec.own_embedding:
            self._embedding = parameters.weight("embed_tokens", target.spec.vocab_size, hidden)
        self.output = target.head
        if spec.is_eagle3:
            self._embedding_norm = allocate_norm(f"{LAYER}.input_layernorm", hidden)
            self._state_norm = allocate_norm(f"{LAYER}.hidden_norm", hidden)
            self._final_norm = allocate_norm("norm", hidden)
            self.output = parameters.linear({"lm_head": spec.vocab_size}, hidden)
        else:
            self._fc = parameters.linear({"fc": hidden}, 2 * hidden, spec.fc_bias)
        if spec.fuses_taps:
            tap_size = target.spec.hidden_size
            joined_size = len(spec.taps) * tap_size
            normed_taps = len(spec.taps) if spec.fc_norm else 0
            self._tap_norms = [allocate_norm(f"fc_norm.{tap}", tap_size) for tap in range(normed_taps)]
            self._joined_norm = allocate_norm("input_norm", joined_size) if spec.norm_before_fc else None
            self._fc = parameters.linear({"fc": hidden}, joined_size, spec.fc_bias)

        num_logits = spec.vocab_size if spec.is_eagle3 else target.spec.vocab_size
        self.vocabulary = torch.arange(num_logits, dtype=torch.int32, device=parameters.device)

    def states(self, tapped: list[Tensor]) -> Tensor:
        if not self._spec.fuses_taps:
            return self.target.final_states(tapped[0])
        if self._tap_norms:
            tapped = [tap_norm.apply(x) for tap_norm, x in zip(self._tap_norms, tapped)]
        joined = torch.cat(tapped, 1)
        return self._fc(self._joined_norm.apply(joined) if self._joined_norm else joined)

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        x, _ = self._enter(states, batch)
        self._attention.store(x, batch)

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        x, stream = self._enter(states, batch)
        self._attention(x, batch, stream)
        self._mlp(stream, batch)
        final = norm(self._final_norm(stream)) if self._spec.is_eagle3 else take_rows(stream)
        return self.output(final), Residual(final) if self._spec.norm_output else stream

    def _enter(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        """Attention's input, and the residual stream."""
        embedded = take_rows(Residual(self._embedding), batch.input_ids)
        if not self._spec.is_eagle3:
            x = self._fc(torch.cat([embedded, states], 1))
            return x, Residual(x)
        normed = self._state_norm.apply(states)
        x = torch.cat([self._embedding_norm.apply(embedded), normed], 1)
        return x, Residual(normed if self._spec.norm_before_residual else states)
