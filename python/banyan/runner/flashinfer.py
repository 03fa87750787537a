"""FlashInfer as an optional backend: attention over rows whose lengths the host knows, and top-k and top-p."""

import contextlib
import functools
import os
import sysconfig
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from banyan.layers.forward_batch import Attend
from banyan.protocol.cache_spec import CacheSpec, Window
from banyan.runner.batch import Rows
from banyan.runner.caches.paged_kv import PagedKV
from banyan.runner.slots import PageTable
from banyan.runner.step import Launch, Step
from banyan.settings.config import StartupError
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.mla import Expansion

Variant = tuple[float, int | None]
"""A layer's scale and window. FlashInfer fixes both when it plans, so each variant has a plan of its own."""

HEAD_DIMS = (64, 128, 256)
SCHEDULE_BYTES = 8 << 20  # FlashInfer's own size for a plan's work list


def obstacle(variant: AttentionVariant) -> str | None:
    """What keeps FlashInfer from serving a cache group."""
    if variant.latent_dim is not None or variant.soft_cap or variant.sinks or variant.bias:
        return "attention that is latent, or has a soft cap, sinks or a bias"
    if variant.kv_dtype not in (torch.bfloat16, torch.float16):
        return f"a cache of {variant.kv_dtype}"
    if variant.head_dim not in HEAD_DIMS:
        return f"heads of {variant.head_dim}"
    return None


class FlashInferKernel:
    """Implements caches.attention.AttentionKernel, for a full group."""

    name = "FlashInfer's"

    def __init__(self, caches: list[CacheSpec], kv: PagedKV, max_rows: int) -> None:
        traits = [cache.attention for cache in caches if cache.attention]
        windows = [cache.retention.size if isinstance(cache.retention, Window) else None for cache in caches]
        variants = [(each.scale, window) for each, window in zip(traits, windows)]
        [table] = kv.tables
        self._pages = table.column.host
        self._max_rows = max_rows
        self._attention = FlashInferAttention(
            traits[0].heads, kv.planes[0, 0], max_rows, self._pages.shape[1], variants
        )
        self._attends: dict[int | None, Attend] = {}  # by the rows of the graph that they serve

    def prepare(self, step: Step) -> None:
        step.before_launch.append(self._plan)

    def prepare_padding(self, tokens: int) -> None:
        graph_rows = min(tokens, self._max_rows)
        rows = Rows.none()
        self._attends[tokens] = self._attention.plan(rows.counts, rows.ends, self._pages[rows.slots], graph_rows)

    def bind(self, launch: Launch, table: PageTable) -> Attend:
        return self._attends[launch.shape.tokens if launch.step is None else None]

    def _plan(self, step: Step) -> None:
        rows = step.rows
        attend = self._attention.plan(rows.counts, rows.ends, self._pages[rows.slots], step.graph_tokens)
        self._attends[step.graph_tokens] = attend


class FlashInferAttention:
    """Every step runs on the fa2 paged prefill kernel, so there is one module to compile, and one more for windows.

    Build it before any capture. `max_rows` bounds `graph_rows` too.
    """

    def __init__(
        self, heads: int, keys: Tensor, max_rows: int, max_pages_per_row: int, variants: Iterable[Variant]
    ) -> None:
        self._heads = heads
        self._dtype = keys.dtype
        self._device = keys.device
        self._kv_heads, self._page_size, self._head_dim = keys.shape[1:]
        with _compiling("--attention-backend", keys.device):
            # Steps run in stream order, so all batch sizes share these.
            self._partials = self._empty(self._partials_bytes(max_rows), torch.uint8)
            self._schedules = {variant: self._empty(SCHEDULE_BYTES, torch.uint8) for variant in set(variants)}
            self._pages = self._empty(max_rows * max_pages_per_row, torch.int32)
            self._wrappers: dict[int | None, dict[Variant, Any]] = {}
            self._fence = self._empty(1, torch.uint8)

            attend = self.plan(np.ones(1, np.int32), np.ones(1, np.int32), np.zeros((1, 1), np.int32), None)
            for scale, window in self._schedules:
                attend(keys.new_zeros(1, heads, self._head_dim), keys, keys, scale, window)

    def plan(
        self,
        counts: NDArray[np.integer],
        ends: NDArray[np.integer],
        page_table: NDArray[np.integer],
        graph_rows: int | None,
    ) -> Attend:
        """Attention for rows of `counts` queries that bring their lengths to `ends`. It holds until the next plan.

        With `graph_rows`, every count is 1. The result may then be captured, and any later plan with the same
        `graph_rows` sets what a replay does. Planning itself is never captured, and never waits for the device.
        """
        page_counts = -(-ends // self._page_size)
        widest = page_counts.max(initial=0)
        pages = page_table[:, :widest][np.arange(widest) < page_counts[:, None]]
        if graph_rows is not None:  # a padding row is one token on page 0
            padding = np.ones(graph_rows - len(counts), np.int32)
            counts, ends, page_counts = (np.append(column, padding) for column in (counts, ends, page_counts))
            pages = np.append(pages, np.zeros_like(padding))
        rows = (
            _pinned(np.append(0, counts.cumsum())),
            _pinned(np.append(0, page_counts.cumsum())),
            _pinned(pages).to(self._device, non_blocking=True),  # FlashInfer's own upload of these blocks
            _pinned((ends - 1) % self._page_size + 1),
        )
        if graph_rows not in self._wrappers:
            self._wrappers[graph_rows] = {variant: self._wrapper(variant, graph_rows) for variant in self._schedules}
        wrappers = self._wrappers[graph_rows]
        for (scale, window), wrapper in wrappers.items():
            with self._own_staging(wrapper):
                wrapper.plan(
                    *rows,
                    num_qo_heads=self._heads,
                    num_kv_heads=self._kv_heads,
                    head_dim_qk=self._head_dim,
                    page_size=self._page_size,
                    causal=True,
                    sm_scale=scale,
                    window_left=-1 if window is None else window - 1,
                    q_data_type=self._dtype,
                    seq_lens=_pinned(ends),
                    max_token_per_sequence=int(counts.max()),
                )
        tokens = int(counts.sum())

        def attend(
            q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None,
            *, cap: float | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
            gates: Tensor | None = None, expansion: Expansion | None = None,
        ) -> Tensor:  # fmt: skip
            assert all(option is None for option in (cap, sinks, bias, expansion)), "such a group takes another backend"
            out = q.new_empty(q.shape)
            out[tokens:].zero_()
            wrappers[scale, window].run(q[:tokens], (keys, values), out=out[:tokens])
            return out if gates is None else out.mul_(gates)

        return attend

    @contextlib.contextmanager
    def _own_staging(self, wrapper: Any) -> Iterator[None]:
        """Gives one plan fresh pinned memory. A wrapper would overwrite its own while an upload is queued."""
        staging = torch.empty(SCHEDULE_BYTES, dtype=torch.uint8, pin_memory=True)
        wrapper._pin_memory_int_workspace_buffer = staging
        yield
        # torch cannot see FlashInfer's upload. It keeps the block from reuse until this later copy has run.
        self._fence.copy_(staging[:1], non_blocking=True)
        wrapper._pin_memory_int_workspace_buffer = None

    def _wrapper(self, variant: Variant, graph_rows: int | None) -> Any:
        graph: dict[str, Any] = {}
        if graph_rows is not None:
            graph = {
                "use_cuda_graph": True,
                "qo_indptr_buf": self._empty(graph_rows + 1, torch.int32),
                "paged_kv_indptr_buf": self._empty(graph_rows + 1, torch.int32),
                "paged_kv_indices_buf": self._pages,
                "paged_kv_last_page_len_buf": self._empty(graph_rows, torch.int32),
            }
        wrapper = _library().BatchPrefillWithPagedKVCacheWrapper(self._partials, "HND", backend="fa2", **graph)
        wrapper.reset_workspace_buffer(self._partials, self._schedules[variant])
        return wrapper

    def _partials_bytes(self, max_rows: int) -> int:
        """The most that FlashInfer sets aside for split rows: a float32 output and log-sum per tile row and head."""
        group = self._heads // self._kv_heads
        blocks = 2 * torch.cuda.get_device_properties(self._device).multi_processor_count // self._kv_heads
        eager = blocks * 128  # it splits only as far as fills the device, in tiles of up to 128 rows
        captured = (max_rows + 1) * ((16 if group <= 16 else 128) + group)  # it always splits
        return (max(eager, captured) + 1) * self._heads * (self._head_dim + 1) * 4

    def _empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)


def prepare_truncate(device: torch.device) -> None:
    """Compiles the kernels of `truncate` and allocates their state. Call it once, before any capture."""
    with _compiling("--sampling-backend", device):
        top_k = torch.ones(1, dtype=torch.int32, device=device)
        truncate(torch.zeros(1, 8, device=device), top_k, top_k.float())


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Sets what top-k and then top-p exclude to -inf, in place. Ties with the last token kept are kept too.

    logits is [rows, vocab] float32, top_k is [rows] int32 with 0 for off, and top_p is [rows] float32.
    """
    sampling = _library().sampling
    kept = sampling.top_k_mask_logits(logits.contiguous(), torch.where(top_k > 0, top_k, logits.shape[1]))
    probs = kept.softmax(-1).nan_to_num_(0.0)  # the threshold search assumes that its values are ordered
    nucleus = sampling.top_p_renorm_probs(probs, top_p.contiguous(), is_deterministic=True)
    # At top_p = 1, rounding alone would cut the tail.
    logits.copy_(kept.masked_fill_((nucleus == 0) & (top_p < 1)[:, None], -torch.inf))


@functools.cache
def _library() -> Any:
    try:
        import flashinfer
    except ImportError as error:
        raise StartupError(
            f"FlashInfer could not be imported ({error}). Install the flashinfer extra: pip install '.[flashinfer]'"
        ) from error
    # It builds with the ninja on PATH, which lacks the environment's own unless that was activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return flashinfer


@contextlib.contextmanager
def _compiling(flag: str, device: torch.device) -> Iterator[None]:
    _library()
    if device.type != "cuda":
        raise StartupError(f"{flag} flashinfer needs a CUDA device. Use {flag} triton.")
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, OSError) as error:
        raise StartupError(f"{flag} flashinfer could not build or run its kernels, which need nvcc: {error}") from error


def _pinned(array: NDArray[np.integer]) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()
