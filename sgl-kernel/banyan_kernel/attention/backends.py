"""The table of attention kernels. Each cache group takes the first backend that supports its variant, once, at load."""

from typing import Protocol

from torch import Tensor

from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import Planner, WorkList, latent_bundles
from banyan_kernel.cuda import paged_attention
from banyan_kernel.devices import kernels_for


class AttentionBackend(Protocol):
    @property
    def name(self) -> str: ...

    def supports(self, variant: AttentionVariant) -> bool: ...

    def planner(self, variant: AttentionVariant) -> Planner:
        """Cuts a step into items that fit this backend's tiles."""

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
    ) -> Tensor:
        """Causal attention of q [tokens, heads, head_dim] over pages [pages, kv_heads, page_size, head_dim].

        With a window, a token sees itself and the window - 1 before it. A cap makes a scaled score
        cap * tanh(score / cap). sinks [heads] are scores that join the softmax, and have no value.
        bias [heads, 2 * reach + 1] is added to the scaled scores, by how far the key lies past the query.
        In MLA, `values` is a view of the first elements of the keys, and the result has its width.
        Tokens in no work item are left unwritten.
        """


class HopperAttention:
    """paged_attention.cu takes the wide items, and Triton the narrow ones and the merge."""

    name = "hopper"

    def supports(self, variant: AttentionVariant) -> bool:
        return paged_attention.supports(variant)

    def planner(self, variant: AttentionVariant) -> Planner:
        return Planner.for_device(variant.device, variant.heads, variant.kv_heads, persistent=True)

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
    ) -> Tensor:
        return kernels_for(q).attention(q, keys, values, scale, window, work, wide=paged_attention.run)


class PortableAttention:
    """Triton on any GPU, and its torch twin on a CPU."""

    name = "portable"

    def supports(self, variant: AttentionVariant) -> bool:
        return True

    def planner(self, variant: AttentionVariant) -> Planner:
        if variant.latent_dim is not None:
            return Planner.for_device(variant.device, variant.heads, latent_bundles(variant.heads), latent=True)
        return Planner.for_device(variant.device, variant.heads, variant.kv_heads)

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
    ) -> Tensor:
        return kernels_for(q).attention(q, keys, values, scale, window, work, cap, sinks, bias)


BACKENDS: tuple[AttentionBackend, ...] = (HopperAttention(), PortableAttention())


def choose_backend(variant: AttentionVariant) -> AttentionBackend:
    return next(backend for backend in BACKENDS if backend.supports(variant))
