"""The operations around multi-head latent attention (MLA).

The cache has one row a token, for all heads: a latent vector, and then a rotated key. A head's own keys and values are
linear in the latent. So attention can run on the rows as they are, if each query is carried into the latent space and
each result back out.
"""

from dataclasses import dataclass

from torch import Tensor

from banyan_kernel.devices import kernels_for


@dataclass(frozen=True)
class Rotation:
    """The rope of a query's or a key's last elements. The result has the pairs' first elements, then their second."""

    cos_sin: Tensor  # [positions, rotary] float32: the cosines, then the sines
    positions: Tensor  # [tokens] int32
    interleaved: bool  # whether the input's pairs are adjacent elements, rather than half the width apart


@dataclass(frozen=True)
class LatentNorms:
    latent: Tensor  # [rank]
    query: Tensor | None  # for a model whose queries come from a latent of their own
    eps: float


@dataclass(frozen=True)
class Expansion:
    """How the heads' own keys and values come from the latent."""

    queries: Tensor  # [tokens, heads, plain]: the part of the heads' own queries that does not rotate
    weight: Tensor  # [heads, plain + value_dim, rank], contiguous

    @property
    def to_keys(self) -> Tensor:
        return self.weight[:, : self.queries.shape[2]]

    @property
    def to_values(self) -> Tensor:
        return self.weight[:, self.queries.shape[2] :]


def store_latents(
    projected: Tensor, norms: LatentNorms, rotation: Rotation, kv_addresses: Tensor, rows: Tensor
) -> Tensor:
    """Stores the normed latent and the rotated key of a contiguous `projected` [tokens, query | latent | key].

    rows is the cache, [pages, 1, page_size, rank + rotary]. Returns the query's part, normed if it has a norm.
    """
    return kernels_for(projected).store_latents(projected, norms, rotation, kv_addresses, rows)


def absorb_queries(q: Tensor, to_keys: Tensor, rotation: Rotation) -> Tensor:
    """Makes q [tokens, heads, plain | rotary] a query against the cache's rows, with to_keys [heads, plain, rank]."""
    return kernels_for(q).absorb_queries(q, to_keys, rotation)


def project_heads(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each head of x [tokens, heads, inputs] by its own matrix of weight [heads, inputs, outputs]."""
    return kernels_for(x).project_heads(x, weight)
