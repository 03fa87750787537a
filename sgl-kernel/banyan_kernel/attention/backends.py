"""The table of attention kernels. Each cache group takes the first backend that supports its variant, once, at load."""

from dataclasses import replace
from functools import partial
from typing import Protocol

from torch import Tensor

from banyan_kernel.attention.expansion import ExpandingPlanner, Workspace, attend_expanded, attend_widened
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import KernelLane, WorkList, WorkPlanner, latent_bundles
from banyan_kernel.cuda import paged_attention
from banyan_kernel.devices import kernels_for
from banyan_kernel.mla import Expansion, project_heads
from banyan_kernel.tuning import tuning


class AttentionBackend(Protocol):
    @property
    def name(self) -> str: ...

    def supports(self, variant: AttentionVariant) -> bool: ...

    def planner(self, variant: AttentionVariant) -> WorkPlanner:
        """Cuts a step into items that fit this backend's tiles."""

    def workspace_bytes(self, variant: AttentionVariant) -> int:
        """The memory that the backend allocates at its first long step, and keeps."""

    def run(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        work: WorkList,
        cap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        gates: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        """Causal attention of q [tokens, heads, head_dim] over pages [pages, kv_heads, page_size, head_dim].

        With a window, a token sees itself and the window - 1 before it. A cap makes a scaled score
        cap * tanh(score / cap). sinks [heads] are scores that join the softmax, and have no value.
        bias [heads, 2 * reach + 1] is added to the scaled scores, by how far the key lies past the query.
        `gates` are contiguous, shaped like the result, and multiply it.
        In MLA, `values` is a view of the first elements of the keys, and the result has its width. With an
        `expansion`, the result is carried out of the latent space, and has the width of a head's own values.
        Tokens in no work item are left unwritten.
        """


class HopperAttention:
    """paged_attention.cu takes the wide items, and Triton the narrow ones and the merge."""

    name = "hopper"

    def supports(self, variant: AttentionVariant) -> bool:
        return paged_attention.supports(variant)

    def planner(self, variant: AttentionVariant) -> WorkPlanner:
        device = variant.device
        heads = variant.heads
        settings = paged_attention.settings(device)

        def lane_for(rows: int, kv_heads: int) -> KernelLane:
            merging = settings.merging * 128 // max(128, variant.head_dim)  # the table counts in keys of 128
            lane = replace(KernelLane.of(settings, rows, device, heads, kv_heads), merging=merging)
            if rows <= paged_attention.WARPGROUP_ROWS:  # then every tile takes both warpgroups
                return lane
            is_fp8 = variant.kv_dtype.itemsize == 1
            return replace(lane, light_key_costs=settings.fp8_light_key_costs if is_fp8 else settings.light_key_costs)

        rows = paged_attention.tiling_for(variant).rows
        if variant.latent_dim is None:
            portable = WorkPlanner.for_device(device, heads, variant.kv_heads)
            in_place = replace(portable, wide=lane_for(rows, variant.kv_heads), all_wide_from=settings.least_keys)
        else:
            wide = lane_for(rows, paged_attention.latent_bundles(heads, rows))
            in_place = WorkPlanner(wide, narrow=wide, min_saving=tuning(device).min_saving, all_wide_from=0)

        workspace = self._workspace(variant)
        if workspace is None:
            return in_place
        expanded = paged_attention.tiling(
            workspace.key_dim, workspace.value_dim, fp8=False, ring_bytes=settings.ring_bytes
        )
        return ExpandingPlanner.around(in_place, lane_for(expanded.rows, workspace.heads), variant, workspace)

    def workspace_bytes(self, variant: AttentionVariant) -> int:
        workspace = self._workspace(variant)
        return workspace.size if workspace else 0

    def _workspace(self, variant: AttentionVariant) -> Workspace | None:
        """Where long chunks are expanded, if they are."""
        settings = paged_attention.settings(variant.device)
        if variant.window:
            return None
        if variant.latent_dim is None and variant.kv_dtype.itemsize == 1:
            return Workspace(settings.widening_bytes, variant.kv_heads, variant.head_dim, variant.head_dim)
        dims = variant.expanded_dims
        if dims is None or not paged_attention.takes_heads(*dims):
            return None
        key_dim, value_dim = dims
        # Keys wider than their values, as DeepSeek's are, compile but have never been checked on a card.
        return Workspace(settings.expansion_bytes, variant.heads, *dims) if key_dim == value_dim else None

    def run(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        work: WorkList,
        cap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        gates: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        settings = paged_attention.settings(q.device)
        attend = partial(kernels_for(q).attention, cap=cap, sinks=sinks, gates=gates, wide=paged_attention.run)
        out: Tensor = attend(q, keys, values, scale, window, work)
        if expansion is None:
            if work.size.expanded_items:
                attend_widened(attend, q, (keys, values), scale, work, out, settings.widening_bytes)
            return out
        out = project_heads(out, expansion.to_values.mT)
        if work.size.expanded_items:
            attend_expanded(attend, q, keys, scale, work, expansion, out, settings.expansion_bytes)
        return out


class PortableAttention:
    """Triton on any GPU, and its torch twin on a CPU."""

    name = "portable"

    def supports(self, variant: AttentionVariant) -> bool:
        return True

    def planner(self, variant: AttentionVariant) -> WorkPlanner:
        if variant.latent_dim is not None:
            return WorkPlanner.for_device(variant.device, variant.heads, latent_bundles(variant.heads), latent=True)
        return WorkPlanner.for_device(variant.device, variant.heads, variant.kv_heads)

    def workspace_bytes(self, variant: AttentionVariant) -> int:
        return 0

    def run(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        work: WorkList,
        cap: float | None = None,
        sinks: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        gates: Tensor | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        out: Tensor = kernels_for(q).attention(q, keys, values, scale, window, work, cap, sinks, bias, gates=gates)
        return out if expansion is None else project_heads(out, expansion.to_values.mT)


BACKENDS: tuple[AttentionBackend, ...] = (HopperAttention(), PortableAttention())


def choose_backend(variant: AttentionVariant) -> AttentionBackend:
    return next(backend for backend in BACKENDS if backend.supports(variant))
