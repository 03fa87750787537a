"""What a model sees of one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from banyan_kernel.mla import Expansion
from banyan_kernel.state_rows import StateRows
from banyan_kernel.states import PagedState


class Attend(Protocol):
    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        *,
        cap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        gates: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        """Attention of q [tokens, heads, head_dim] over one layer's pages, as AttentionBackend.run describes it."""


@dataclass(frozen=True, slots=True)
class KVCache:
    """One attention block's pages in this step."""

    keys: Tensor  # [pages, kv_heads, page_size, head_dim]
    values: Tensor  # the same tensor again, if the block caches one latent
    addresses: Tensor  # [tokens] int32, where the tokens' KV goes: page * page_size + offset
    attend: Attend
    sees: Tensor | None = None  # [tokens] bool, in cross attention: whether the token has any key


@dataclass(frozen=True, slots=True)
class Kept:
    """Under speculation, a recurrent block copies its inputs at `tokens` into `inputs`.

    Once the drafts are verified, it is run again on those, with rows that end at the last accepted token.
    """

    tokens: Tensor
    max_row_tokens: int  # of a row with drafts
    inputs: Sequence[Tensor]  # [kept tokens, width], for each of CacheSpec.input_widths


@dataclass(frozen=True, slots=True)
class StateCache:
    """One recurrent block's state in this step."""

    tensors: Sequence[PagedState]  # in the order of its CacheSpec
    rows: StateRows
    kept: Kept | None = None


LayerCache = KVCache | StateCache


@dataclass(frozen=True)
class ForwardBatch:
    """All rows' tokens end to end, then padding."""

    input_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    caches: Mapping[int, LayerCache]  # by index among the model's `caches`
    wanted: Tensor | None = None  # the tokens whose final states are returned, if not all
    taps: dict[int, Tensor] = field(default_factory=dict)  # filled with the stream that enters these layers
    embeddings: Sequence[tuple[int, Tensor]] = ()  # vectors that replace the tokens from these indices on
    # Qwen3-VL's [n, layers, hidden]: added to the tokens from these indices on, after each of the first layers
    deepstack: Sequence[tuple[int, Tensor]] = ()
    segments: Tensor | None = None  # [tokens] int32: 1 in the second text of a pair
    cos_sin: Tensor | None = None  # takes the place of the model's rope table, and `positions` are then its rows
    entering: Tensor | None = None  # [tokens, hidden]: the stream, in a pipeline stage after the first
    attention_bias: Tensor | None = None  # [heads, distances]: T5's relative positions
    layer_inputs: Tensor | None = None  # [tokens, this rank's layers, width]: Gemma's per-layer embeddings

    def kv(self, index: int) -> KVCache:
        cache = self.caches[index]
        assert isinstance(cache, KVCache)
        return cache

    def state(self, index: int) -> StateCache:
        cache = self.caches[index]
        assert isinstance(cache, StateCache)
        return cache


def no_attention(*_: object, **__: object) -> Tensor:
    """The `attend` of a batch that only stores KV."""
    raise AssertionError("this batch has no work list")
