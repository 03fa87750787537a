"""Where a recurrent state lies in the pool of pages that it shares with the KV cache.

The pool is [lanes, pages, width]: a page is one stretch of `width` elements in each lane. A state takes several pages,
which need not be adjacent. Read end to end, page by page and lane by lane, they make one flat array that holds each
tensor of each recurrent layer at a fixed offset.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NO_STATE = 0  # as a source it stands for zeros, and as a target for no write


class PagedState(NamedTuple):
    """One tensor of one layer, in every state. A state's id is the index in `page_lists` where its pages begin."""

    pool: Tensor  # [lanes, pages, width], contiguous, in this tensor's dtype
    page_lists: Tensor  # flat, int32
    offset: int  # of the tensor's first element in the flat array
    shape: tuple[int, ...]

    def read(self, state: int) -> Tensor:
        return self.pool.view(-1)[self._indices(state)].view(self.shape)

    def write(self, state: int, values: Tensor) -> None:
        self.pool.view(-1)[self._indices(state)] = values.flatten().to(self.pool.dtype)

    def _indices(self, state: int) -> Tensor:
        lanes, pages, width = self.pool.shape
        elements = self.offset + torch.arange(math.prod(self.shape), device=self.pool.device)
        stretches = elements // width
        page = self.page_lists[state + stretches // lanes].long()
        return (stretches % lanes * pages + page) * width + elements % width
