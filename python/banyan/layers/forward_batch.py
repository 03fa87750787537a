"""What a model sees of one step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import NamedTuple, Protocol

from torch import Tensor

from banyan_kernel.recurrence import StateRows
from banyan_kernel.worklist import WorkList


class Attend(Protocol):
    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None,
        *, cap: float | None = None, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Causal attention of q [tokens, heads, head_dim] over one layer's pages, as the kernel library's."""


class CrossAttentionWork(NamedTuple):
    """For a model with cross attention."""

    own: WorkList  # over the text's own keys, as `attend` has it
    work: WorkList  # over those of its preface
    sees: Tensor  # [tokens] bool: whether it has any there


class Home(NamedTuple):
    """A layer's pages, in a model with several cache groups. A recurrent layer's are its last inputs and states."""

    table: int  # 0 for the batch's own addresses and attention, or one of its `windows`, counted from 1
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class ForwardBatch:
    """All rows' tokens end to end, then padding."""

    input_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    kv_addresses: Tensor  # [tokens] int32: page * page_size + offset
    kv: Tensor  # [layers, planes (keys, then any values), pages, kv_heads, page_size, head_dim]
    attend: Attend
    wanted: Tensor | None = None  # the tokens whose final states are returned, if not all
    taps: dict[int, Tensor] = field(default_factory=dict)  # filled with the stream that enters these layers
    embeddings: Sequence[tuple[int, Tensor]] = ()  # vectors that replace the tokens from these indices on
    segments: Tensor | None = None  # [tokens] int32: 1 in the second text of a pair
    cos_sin: Tensor | None = None  # takes the place of the model's rope table, and `positions` are then its rows
    across: CrossAttentionWork | None = None
    homes: Sequence[Home] = ()  # by layer, in place of `kv`
    windows: Sequence[tuple[Tensor, Attend]] = ()  # each window group's `kv_addresses` and `attend`
    state_rows: StateRows | None = None
    entering: Tensor | None = None  # [tokens, hidden]: the stream, in a pipeline stage after the first

    def by_layer(self) -> Iterable[tuple["ForwardBatch", Tensor, Tensor]]:
        """The batch as each layer's cache group sees it, and the layer's keys and values."""
        if not self.homes:
            return zip(repeat(self), self.kv[:, 0], self.kv[:, -1])
        views = [self, *(replace(self, kv_addresses=addresses, attend=attend) for addresses, attend in self.windows)]
        return [(views[table], keys, values) for table, keys, values in self.homes]
