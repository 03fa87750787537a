"""Low-rank adapters on a model's products: fixed places on the device, and the images that fill them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import EmbeddingOrHead, ExpertMatmul, Linear
from banyan.settings.config import StartupError
from banyan_kernel import add_adapters, expert_terms
from banyan_kernel.adapters import BAND, Bank

# These matmuls have a row for each of a step's tokens.
ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn|linear_attn|mlp|moe|per_layer_\w+)\b")
EXPERTS = "experts"  # in --lora-target-modules, both products of all routed experts

Adaptable = Linear | EmbeddingOrHead | ExpertMatmul


class Factors(NamedTuple):
    """The module's weight gains scale * b @ a. Those of a whole stack begin with a dimension of experts."""

    module: str  # as the adapter names it
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class _Site(NamedTuple):
    """Where a module's factors go."""

    product: int
    pieces: dict[int, Shard]  # by their numbers in the product, each with its rows of b
    expert: int | None = 0  # None for a whole stack. A dense product is its own only expert


def target_of(module: str) -> str:
    """Its name in --lora-target-modules."""
    return EXPERTS if f".{EXPERTS}." in module else module.rpartition(".")[2]


class AdapterBanks:
    """An image is [bands, elements]. A band holds BAND ranks of every product, so one copy fills it.

    The experts' elements come last, and the image of an adapter that has nothing for them ends before those.
    """

    def __init__(
        self, products: Iterable[Adaptable], targets: Collection[str], places: int, rank: int, like: Tensor
    ) -> None:
        """`targets` choose among the dense products. None, or `all`, means every one that can take an adapter."""
        ordered = sorted(products, key=lambda product: isinstance(product, ExpertMatmul))
        chosen = [(product, product.layout) for product in ordered if product.layout and _takes(product, targets)]
        self._layouts = [layout for _, layout in chosen]
        self._experts = [product.experts if isinstance(product, ExpertMatmul) else Shard.of(1) for product, _ in chosen]
        self._sites = {name: site for i, (product, _) in enumerate(chosen) for name, site in _sites(i, product)}
        self._targets = set(map(target_of, self._sites))
        if unknown := set(targets) - self._targets - {"all"}:
            raise StartupError(f"--lora-target-modules has {min(unknown)}, and the model takes no adapter there.")
        self._rank, self._sizes = rank, []
        for layout, experts in zip(self._layouts, self._experts):
            inputs, outputs = len(layout.pieces) * layout.inputs.size, sum(_widths(layout))
            self._sizes += [experts.size * BAND * inputs, experts.size * BAND * outputs]
        self._dense = sum(not isinstance(product, ExpertMatmul) for product, _ in chosen)
        self.memory = _reserve(like, places, -(-rank // BAND), sum(self._sizes))
        self._banks: dict[Adaptable, Bank] = {}
        for (product, layout), (down, up) in zip(chosen, self._views(self.memory, len(chosen))):
            edges = like.new_tensor([0, *accumulate(_widths(layout))], dtype=torch.int32)
            if not isinstance(product, ExpertMatmul):
                down, up = down.squeeze(2), up.squeeze(2)
            self._banks[product] = Bank(down, up, edges, _widths(layout))

    @contextmanager
    def attached(self, choices: Mapping[int, Tensor]) -> Iterator[None]:
        """Meanwhile, a product of n rows gains the adapters of `choices[n]`. At other times it runs as without them."""
        for product, bank in self._banks.items():
            if isinstance(product, ExpertMatmul):
                product.lora_delta = partial(_terms, bank, choices)
            else:
                product.lora_delta = partial(_add_lora_delta, bank, choices)
        try:
            yield
        finally:
            for product in self._banks:
                product.lora_delta = None

    def keep_attached(self, end: EmbeddingOrHead, choices: Tensor) -> bool:
        """From now on it goes by the first rows of `choices`, and not by `attached`. False if it takes no adapters."""
        if bank := self._banks.pop(end, None):
            end.lora_delta = lambda x, product, beside=False: add_adapters(x, product, bank, choices[: len(x)])
        return bank is not None

    def image(self, adapter: Mapping[str, Factors]) -> Tensor:
        """This rank's share of an adapter, on the host."""
        for name, factors in adapter.items():
            self._check(name, factors)
        bands = -(-max((factors.rank for factors in adapter.values()), default=0) // BAND)
        products = len(self._layouts) if EXPERTS in map(target_of, adapter) else self._dense
        elements = sum(self._sizes[: 2 * products])
        image = torch.zeros(bands, elements, dtype=self.memory.dtype, pin_memory=self.memory.is_cuda)
        views = list(self._views(image, products))
        for name, factors in adapter.items():
            self._write(factors, self._sites[name], *views[self._sites[name].product])
        return image

    def fill(self, place: int, image: Tensor) -> None:
        for band, given in zip(self.memory[place], image):
            band[: len(given)].copy_(given, non_blocking=True)
            band[len(given) :].zero_()

    def _write(self, factors: Factors, site: _Site, down: Tensor, up: Tensor) -> None:
        a, b = factors.a.to(down.dtype), (factors.b.float() * factors.scale).to(up.dtype).mT
        if not (a.isfinite().all() and b.isfinite().all()):  # a masked NaN would still reach other requests
            raise StartupError(f"The factors of {factors.module} are not all finite as {down.dtype}.")
        layout, held = self._layouts[site.product], self._experts[site.product]
        if site.expert is None:
            a, b = a[held.within()], b[held.within()]
        elif held.start <= site.expert < held.stop:
            down, up = down[:, site.expert - held.start], up[:, site.expert - held.start]
        else:
            return
        for down_band, up_band, a_band, b_band in zip(down, up, a.split(BAND, -2), b.split(BAND, -2)):
            ranks, ups = a_band.shape[-2], up_band.split(list(_widths(layout)), -1)
            for piece, rows in site.pieces.items():
                down_band[..., piece, :ranks, :] = a_band[..., layout.inputs.within()]
                ups[piece][..., :ranks, :] = b_band[..., rows.within()]

    def _check(self, name: str, factors: Factors) -> None:
        module, a, b, _ = factors
        if (site := self._sites.get(name)) is None:
            known = ", ".join(sorted(self._targets))
            lacking = "" if target_of(name) in self._targets else f", without {target_of(name)}"
            raise StartupError(
                f"The model takes no adapter at {module}. Its --lora-target-modules are {known}{lacking}."
            )
        shape = [self._experts[site.product].whole] if site.expert is None else []
        shape += [next(iter(site.pieces.values())).whole, self._layouts[site.product].inputs.whole]
        if (given := [*b.shape[:-1], a.shape[-1]]) != shape:
            raise StartupError(f"It is for another model: its {module} is {given} instead of {shape}.")
        if factors.rank > self._rank:
            raise StartupError(f"Its {module} has the rank {factors.rank}, and --max-lora-rank is {self._rank}.")

    def _views(self, bands: Tensor, products: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The first products' parts, as [..., experts, pieces, BAND, inputs] and [..., experts, BAND, outputs]."""
        parts = bands.split(self._sizes[: 2 * products], -1)
        for layout, experts, down, up in zip(self._layouts, self._experts, parts[0::2], parts[1::2]):
            count, pieces = experts.size, len(layout.pieces)
            yield down.unflatten(-1, (count, pieces, BAND, -1)), up.unflatten(-1, (count, BAND, -1))


def _reserve(like: Tensor, places: int, bands: int, elements: int) -> Tensor:
    try:
        return like.new_zeros(places, bands, elements)
    except torch.OutOfMemoryError as error:
        size = places * bands * elements * like.itemsize / (1 << 30)
        raise StartupError(
            f"Places for {places} adapters of rank {bands * BAND} take {size:.1f} GiB, which the device lacks. "
            "Lower --max-device-loras or --max-lora-rank."
        ) from error


def _add_lora_delta(
    bank: Bank, choices: Mapping[int, Tensor], x: Tensor, product: Tensor, beside: bool = False
) -> None:
    add_adapters(x, product, bank, choices[len(x)], beside)


def _terms(bank: Bank, choices: Mapping[int, Tensor], x: Tensor, chosen: Tensor) -> Tensor:
    return expert_terms(x, chosen, bank, choices[len(chosen)])


def _widths(layout: MatmulLayout) -> tuple[int, ...]:
    return tuple(shard.size for shard in layout.pieces.values())


def _takes(product: Adaptable, targets: Collection[str]) -> bool:
    if isinstance(product, ExpertMatmul):
        return True
    names = [name for name, _ in _sites(0, product) if isinstance(product, EmbeddingOrHead) or ADAPTABLE.match(name)]
    return any(not targets or "all" in targets or target_of(name) in targets for name in names)


def _sites(number: int, product: Adaptable) -> Iterator[tuple[str, _Site]]:
    layout = product.layout
    assert layout is not None
    shards, stacked = list(layout.pieces.values()), isinstance(product, ExpertMatmul)
    for piece, module in enumerate(layout.pieces):
        if isinstance(product, ExpertMatmul):
            parent, _, last = module.rpartition(".")
            for expert in range(product.experts.whole):
                yield f"{parent}.{expert}.{last}", _Site(number, {piece: shards[piece]}, expert)
        else:
            yield module, _Site(number, {piece: shards[piece]})
    if layout.whole:  # the pieces share its a
        *firsts, whole = accumulate((shard.whole for shard in shards), initial=0)
        shifted = (Shard(first + shard.start, first + shard.stop, whole) for first, shard in zip(firsts, shards))
        yield layout.whole, _Site(number, dict(enumerate(shifted)), None if stacked else 0)
