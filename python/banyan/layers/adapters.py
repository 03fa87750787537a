"""Low-rank adapters on a model's products: fixed places on the device, and the images that fill them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from banyan.config import StartupError
from banyan.layers.layout import Cut, Layout
from banyan.layers.linear import End, Linear
from banyan_kernel import add_adapters
from banyan_kernel.adapters import BAND, Bank

# The products that take each of a step's tokens. A router's is folded into another kernel.
ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn|linear_attn|mlp)\.(?!gate$)")


class Factors(NamedTuple):
    """The module's weight gains scale * b @ a."""

    module: str  # as the adapter names it
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class _Site(NamedTuple):
    """Where a module's factors go."""

    product: int
    pieces: dict[int, Cut]  # by their numbers in the product, each with its rows of b


class AdapterBanks:
    """An image is [bands, elements]. A band holds BAND ranks of every product, so one copy fills a place."""

    def __init__(
        self, linears: Iterable[Linear | End], targets: Collection[str], places: int, rank: int, like: Tensor
    ) -> None:
        """`targets` are the last parts of modules' names. With none, every product that can take an adapter does."""
        chosen = [(linear, linear.layout) for linear in linears if linear.layout and _takes(linear, targets)]
        self._layouts = [layout for _, layout in chosen]
        self._sites = {name: site for i, layout in enumerate(self._layouts) for name, site in _sites(i, layout)}
        if unknown := set(targets) - {name.rpartition(".")[2] for name in self._sites}:
            raise StartupError(f"--lora-target-modules has {min(unknown)}, and the model takes no adapter there.")
        self._rank, self._sizes = rank, []
        for layout in self._layouts:
            self._sizes += [len(layout.pieces) * BAND * layout.inputs.size, BAND * sum(_widths(layout))]
        self.memory = like.new_zeros(places, -(-rank // BAND), sum(self._sizes))
        self._banks = {
            linear: Bank(*views, like.new_tensor([0, *accumulate(_widths(layout))], dtype=torch.int32), _widths(layout))
            for (linear, layout), views in zip(chosen, self._cut(self.memory))
        }

    @contextmanager
    def attached(self, choices: Mapping[int, Tensor]) -> Iterator[None]:
        """Meanwhile, a product of n rows gains the adapters of `choices[n]`. At other times it runs as without them."""
        for linear, bank in self._banks.items():
            linear.amend = partial(_amend, bank, choices)
        try:
            yield
        finally:
            for linear in self._banks:
                linear.amend = None

    def keep_attached(self, end: End, choices: Tensor) -> bool:
        """From now on it goes by the first rows of `choices`, and not by `attached`. False if it takes no adapters."""
        if bank := self._banks.pop(end, None):
            end.amend = lambda x, product: add_adapters(x, product, bank, choices[: len(x)])
        return bank is not None

    def image(self, adapter: Mapping[str, Factors]) -> Tensor:
        """This rank's share of an adapter, on the host."""
        for name, factors in adapter.items():
            self._check(name, factors)
        bands = -(-max((len(factors.a) for factors in adapter.values()), default=0) // BAND)
        image = torch.zeros(bands, sum(self._sizes), dtype=self.memory.dtype, pin_memory=self.memory.is_cuda)
        views = list(self._cut(image))
        for name, (module, a, b, scale) in adapter.items():
            (product, pieces), a, b = self._sites[name], a.to(image.dtype), (b.float() * scale).to(image.dtype)
            if not (a.isfinite().all() and b.isfinite().all()):  # a masked NaN would still reach other requests
                raise StartupError(f"The factors of {module} are not all finite as {image.dtype}.")
            (down, up), layout = views[product], self._layouts[product]
            for band, (a_band, b_band) in enumerate(zip(a.split(BAND), b.T.split(BAND))):
                for piece, rows in pieces.items():
                    down[band, piece, : len(a_band)] = a_band[:, layout.inputs.start : layout.inputs.stop]
                    up[band, : len(b_band)].split(list(_widths(layout)), 1)[piece][:] = b_band[
                        :, rows.start : rows.stop
                    ]
        return image

    def _check(self, name: str, factors: Factors) -> None:
        module, a, b, _ = factors
        if (site := self._sites.get(name)) is None:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in self._sites}))
            raise StartupError(f"The model takes no adapter at {module}. Its --lora-target-modules are {known}.")
        shape = [next(iter(site.pieces.values())).whole, self._layouts[site.product].inputs.whole]
        if [len(b), a.shape[1]] != shape:
            raise StartupError(f"It is for another model: its {module} is {[len(b), a.shape[1]]} instead of {shape}.")
        if len(a) > self._rank:
            raise StartupError(f"Its {module} has the rank {len(a)}, and --max-lora-rank is {self._rank}.")

    def _cut(self, bands: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = bands.split(self._sizes, -1)
        for layout, down, up in zip(self._layouts, parts[0::2], parts[1::2]):
            yield down.unflatten(-1, (len(layout.pieces), BAND, -1)), up.unflatten(-1, (BAND, -1))


def _amend(bank: Bank, choices: Mapping[int, Tensor], x: Tensor, product: Tensor) -> None:
    add_adapters(x, product, bank, choices[len(x)])


def _widths(layout: Layout) -> tuple[int, ...]:
    return tuple(cut.size for cut in layout.pieces.values())


def _takes(linear: Linear | End, targets: Collection[str]) -> bool:
    assert linear.layout is not None
    names = [name for name, _ in _sites(0, linear.layout) if isinstance(linear, End) or ADAPTABLE.match(name)]
    return any(not targets or name.rpartition(".")[2] in targets for name in names)


def _sites(product: int, layout: Layout) -> Iterator[tuple[str, _Site]]:
    cuts = list(layout.pieces.values())
    for piece, module in enumerate(layout.pieces):
        yield module, _Site(product, {piece: cuts[piece]})
    if layout.whole:  # the pieces share its a
        *firsts, whole = accumulate((cut.whole for cut in cuts), initial=0)
        shifted = (Cut(first + cut.start, first + cut.stop, whole) for first, cut in zip(firsts, cuts))
        yield layout.whole, _Site(product, dict(enumerate(shifted)))
