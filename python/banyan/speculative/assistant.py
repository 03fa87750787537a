"""Gemma 4's assistant: a small decoder that keeps no KV, and attends over that of the model which it drafts for."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.attention import Attention
from banyan.layers.mixers.interface import Mixer
from banyan.layers.parameters import Parameters
from banyan.models.spec import TransformerSpec
from banyan.models.transformer import NEVER_DRAWN, Transformer
from banyan_kernel import Residual, linear, take_rows

MOST_GATHERED = 1 / 4  # of the output matrix's rows. Beyond that, it is cheaper to multiply by all of them.


@dataclass(frozen=True)
class ClusterSpec:
    """The vocabulary falls into equal clusters. Only the tokens of those with the best centroids get logits."""

    count: int
    top_k: int


@dataclass(frozen=True)
class AssistantSpec:
    decoder: TransformerSpec  # each attention block's `kv_source` is a block of the target
    clusters: ClusterSpec | None


class AssistantHead:
    """Implements DraftHead. Its states have the target's size, and stand for the target's after the final norm."""

    def __init__(self, spec: AssistantSpec, target: Transformer, parameters: Parameters) -> None:
        target_hidden = target.spec.hidden_size
        hidden = spec.decoder.hidden_size
        self.decoder = decoder = Transformer(spec.decoder, parameters)
        self._pre_projection = parameters.linear({"pre_projection": hidden}, 2 * target_hidden)
        self._post_projection = parameters.linear({"post_projection": target_hidden}, hidden)
        self.clusters = ClusteredLogits(spec.clusters, decoder.embedding, parameters) if spec.clusters else None
        for attention, *_ in decoder.layers:
            _take_kv_scales(attention.mixer, target)

        self.target = target
        self.parameters = parameters
        self.caches = decoder.caches
        self.hidden_size = target_hidden
        self.taps: tuple[int, ...] = (len(target.layers),)
        self.vocabulary = torch.arange(spec.decoder.vocab_size, dtype=torch.int32, device=parameters.device)
        self.output = decoder.head

    def states(self, tapped: list[Tensor]) -> Tensor:
        return self.target.final_states(tapped[0])

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        raise AssertionError("an assistant has no KV of its own")

    def step(self, states: Tensor, batch: ForwardBatch) -> tuple[Tensor, Residual]:
        """The batch's positions are those of the last keys. Every draft stands at the position after them."""
        target_spec = self.target.spec
        embedded = take_rows(Residual(self.target.embedding), batch.input_ids).mul_(target_spec.embedding.scale)
        entering = self._pre_projection(torch.cat([embedded, states], 1))
        positions = (batch.positions + 1).clamp_(max=target_spec.context_length - 1)
        stream = self.decoder.forward(replace(batch, positions=positions, entering=entering))
        final = self.decoder.final_states(take_rows(stream))
        logits = self.clusters(final) if self.clusters else self.output(final)
        return logits, Residual(self._post_projection(final))


class ClusteredLogits:
    """The centroid-masked head of the small assistants. Each rank computes all of it."""

    def __init__(self, spec: ClusterSpec, matrix: Tensor, parameters: Parameters) -> None:
        """`matrix` has a row for each token id."""
        vocab_size, hidden = matrix.shape
        self._matrix = matrix
        self._top_k = spec.top_k
        self._centroids = parameters.linear({"masked_embedding.centroids": spec.count}, hidden)
        # The token ids of each cluster. The loader overwrites them with the checkpoint's.
        self.members = torch.arange(vocab_size, device=parameters.device).view(spec.count, -1)

    def __call__(self, x: Tensor) -> Tensor:
        best_clusters = self._centroids(x).topk(self._top_k, sorted=False).indices
        tokens = torch.embedding(self.members, best_clusters).flatten(1)
        if tokens.numel() <= MOST_GATHERED * len(self._matrix):
            rows = torch.embedding(self._matrix, tokens)
            own_logits = torch.bmm(x[:, None], rows.mT)[:, 0]
        else:
            own_logits = linear(x, self._matrix).gather(1, tokens)
        return x.new_full((len(x), len(self._matrix)), NEVER_DRAWN).scatter_(1, tokens, own_logits)


def _take_kv_scales(attention: Mixer, target: Transformer) -> None:
    """An FP8 cache is read with the scales that the target wrote it with."""
    assert isinstance(attention, Attention) and attention.spec.kv_source
    attention.kv_scales = target.parameters.kv_scales(attention.spec.kv_source.module)
