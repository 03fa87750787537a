"""A trial prompt runs on a model's own attention, and then in chunks on paged attention. The logits must agree.

That catches a model whose tokens meet outside attention, or whose scores have terms that paged attention lacks.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from banyan.layers.forward_batch import ForwardBatch, KVCache
from banyan.protocol.cache_spec import CacheSpec
from banyan_kernel.attention.backends import PortableAttention
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList

CHUNK_LENGTHS = 4, 1, 1, 1, 1  # a prefill, and then decoding
PROMPT_LENGTH = sum(CHUNK_LENGTHS)
PAGE_SIZE = 16
# The error that rounding may leave in a token's logits, as a share of their standard deviation.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.1
TOP_K = torch.topk, Tensor.topk


class Trial:
    """Takes the model's own logits when it is made, so the model must then have its eager attention."""

    def __init__(self, model: Any) -> None:
        embedding = model.get_input_embeddings().weight
        prompt = torch.randint(len(embedding), (PROMPT_LENGTH,), generator=torch.Generator().manual_seed(0))
        prompt[-1] = len(embedding) - 1  # some models have a second table, which the last tokens overrun
        self.prompt = prompt.to(embedding.device)
        self._dtype: torch.dtype = model.dtype
        with _RecordRouting() as routing:
            self.expected: Tensor = model(input_ids=self.prompt[None], use_cache=False).logits[0].float()
        self._picks = routing.picks

    def agrees_with(self, logits_of: Callable[[ForwardBatch], Tensor], specs: list[CacheSpec]) -> bool:
        pages = self._allocate_pages(specs)
        chunk_logits = []
        for start, end in pairwise(accumulate(CHUNK_LENGTHS, initial=0)):
            positions = torch.arange(start, end, dtype=torch.int32, device=self.prompt.device)
            caches = {index: _cache(spec, pages[index], positions, end) for index, spec in enumerate(specs)}
            batch = ForwardBatch(self.prompt[start:end].int(), positions, caches)
            with _ReplayRouting([picks[start:end] for picks in self._picks]):
                chunk_logits.append(logits_of(batch))
        errors = (torch.cat(chunk_logits).float() - self.expected).std(1) / self.expected.std(1)
        decoding_errors = errors[CHUNK_LENGTHS[0] :]
        tolerance = FLOAT32_TOLERANCE if self._dtype == torch.float32 else HALF_TOLERANCE
        return bool(decoding_errors.median() < tolerance)

    def _allocate_pages(self, specs: list[CacheSpec]) -> list[Tensor]:
        """One page of keys and values for each layer."""
        pages: list[Tensor] = []
        for spec in specs:
            if spec.shares is not None:
                pages.append(pages[spec.shares])
                continue
            kv_heads, head_dim = spec.tensors[0].shape
            pages.append(self.prompt.new_zeros(2, 1, kv_heads, PAGE_SIZE, head_dim, dtype=self._dtype))
        return pages


def _cache(spec: CacheSpec, page: Tensor, positions: Tensor, length: int) -> KVCache:
    """For one row, whose one page holds `length` tokens once those at `positions` are stored."""
    assert spec.attention is not None
    kv_heads, head_dim = spec.tensors[0].shape
    variant = AttentionVariant(page.device, page.dtype, page.dtype, spec.attention.heads, kv_heads, head_dim, PAGE_SIZE)
    backend = PortableAttention()
    schedule = backend.planner(variant).plan(np.array([0]), np.array([len(positions)]), np.array([length]), [0])
    ints = partial(torch.tensor, dtype=torch.int32, device=page.device)
    page_table = ints([[0]])
    work = WorkList(
        ints(schedule.bounds), ints(schedule.items), ints(schedule.part_starts), positions, page_table, schedule.size
    )
    keys, values = page
    return KVCache(keys, values, positions, partial(backend.run, work=work))


class _RecordRouting(TorchFunctionMode):
    """Keeps the experts that routers pick: the results of those calls of `topk` that have a row for each token."""

    def __init__(self) -> None:
        super().__init__()
        self.picks: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in TOP_K and _is_routing(args[0], result.indices, PROMPT_LENGTH):
            self.picks.append(result.indices)
        return result


class _ReplayRouting(TorchFunctionMode):
    """Has routers pick the recorded experts again.

    In 16 bits, rounding swaps experts whose scores nearly tie, and one swap can move the logits as far as a fault does.
    """

    def __init__(self, picks: list[Tensor]) -> None:
        super().__init__()
        self._picks = picks  # those still to come

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in TOP_K or not self._picks or result.indices.shape != self._picks[0].shape:
            return result
        scores = args[0]
        picks = self._picks.pop(0)
        return torch.return_types.topk((scores.gather(-1, picks), picks))


def _is_routing(scores: Tensor, picks: Tensor, tokens: int) -> bool:
    return scores.ndim > 1 and len(scores) == tokens and scores.shape[:-1] == picks.shape[:-1]
