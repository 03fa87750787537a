"""Low-rank adapters (LoRA) on a model's matmuls: fixed LoRA slots on the device, and the host images that fill them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import EmbeddingOrHead, ExpertMatmul, Linear
from banyan.protocol.sizes import cdiv
from banyan.settings.config import StartupError
from banyan_kernel import add_adapters, expert_terms
from banyan_kernel.adapters import BAND, LoraBank

# These matmuls have a row for each of a step's tokens.
ADAPTABLE = re.compile(r"model\.layers\.\d+\.(self_attn|linear_attn|mixer|mlp|moe|per_layer_\w+)\b")
EXPERTS = "experts"  # in --lora-target-modules, both matmuls of all routed experts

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


@dataclass(frozen=True, eq=False)
class _Adapted:
    """One matmul's stretch of a band: its A for each piece, and then its B."""

    matmul: Adaptable
    layout: MatmulLayout
    offset: int

    @property
    def experts(self) -> Shard:
        """A dense matmul is its own only expert."""
        return self.matmul.experts if isinstance(self.matmul, ExpertMatmul) else Shard.of(1)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(shard.size for shard in self.layout.pieces.values())

    @property
    def stop(self) -> int:
        return self._middle + self.experts.size * BAND * sum(self.widths)

    @property
    def _middle(self) -> int:
        return self.offset + self.experts.size * len(self.widths) * BAND * self.layout.inputs.size

    def views(self, bands: Tensor) -> tuple[Tensor, Tensor]:
        """[..., experts, pieces, BAND, inputs] and [..., experts, BAND, outputs]."""
        down = bands[..., self.offset : self._middle].unflatten(-1, (self.experts.size, len(self.widths), BAND, -1))
        up = bands[..., self._middle : self.stop].unflatten(-1, (self.experts.size, BAND, -1))
        return down, up


class _Destination(NamedTuple):
    """Where a module's factors go."""

    adapted: _Adapted
    pieces: dict[int, Shard]  # by their numbers in the matmul, each with its rows of b
    expert: int | None = 0  # None for a whole stack


def target_of(module: str) -> str:
    """Its name in --lora-target-modules."""
    return EXPERTS if f".{EXPERTS}." in module else module.rpartition(".")[2]


class AdapterBanks:
    """An image is [bands, elements]. A band holds BAND ranks of every matmul, so one copy fills it.

    The experts' elements come last, and the image of an adapter that has nothing for them ends before those.
    """

    def __init__(
        self, matmuls: Iterable[Adaptable], targets: Collection[str], lora_slots: int, rank: int, like: Tensor
    ) -> None:
        """`targets` choose among the dense matmuls. None, or `all`, means every one that can take an adapter."""
        self._max_rank = rank
        self._destinations: dict[str, _Destination] = {}
        self._dense_elements = 0
        chosen = []
        elements = 0
        for matmul in sorted(matmuls, key=lambda matmul: isinstance(matmul, ExpertMatmul)):
            if matmul.layout is None:
                continue
            adapted = _Adapted(matmul, matmul.layout, elements)
            destinations = dict(_destinations(adapted))
            if not _is_targeted(matmul, destinations, targets):
                continue
            chosen.append(adapted)
            self._destinations |= destinations
            elements = adapted.stop
            if not isinstance(matmul, ExpertMatmul):
                self._dense_elements = elements

        self._targets = set(map(target_of, self._destinations))
        if unknown := set(targets) - self._targets - {"all"}:
            raise StartupError(f"--lora-target-modules has {min(unknown)}, and the model takes no adapter there.")
        self.memory = _reserve(like, lora_slots, cdiv(rank, BAND), elements)
        self._banks = {adapted.matmul: self._bank(adapted) for adapted in chosen}

    @contextmanager
    def attached(self, choices: Mapping[int, Tensor]) -> Iterator[None]:
        """Meanwhile, a matmul of n rows gains the adapters of `choices[n]`. At other times it runs as without them."""
        for matmul, bank in self._banks.items():
            if isinstance(matmul, ExpertMatmul):
                matmul.lora_delta = partial(_expert_lora_delta, bank, choices)
            else:
                matmul.lora_delta = partial(_add_lora_delta, bank, choices)
        try:
            yield
        finally:
            for matmul in self._banks:
                matmul.lora_delta = None

    def keep_attached(self, head: EmbeddingOrHead, choices: Tensor) -> bool:
        """From now on it goes by the first rows of `choices`, and not by `attached`. False if it takes no adapters."""
        bank = self._banks.pop(head, None)
        if bank is None:
            return False
        head.lora_delta = lambda x, product, beside=False: add_adapters(x, product, bank, choices[: len(x)])
        return True

    def image(self, adapter: Mapping[str, Factors]) -> Tensor:
        """This rank's shard of an adapter, on the host."""
        for name, factors in adapter.items():
            self._check(name, factors)
        rank = max((factors.rank for factors in adapter.values()), default=0)
        has_experts = EXPERTS in map(target_of, adapter)
        elements = self.memory.shape[-1] if has_experts else self._dense_elements
        image = torch.zeros(cdiv(rank, BAND), elements, dtype=self.memory.dtype, pin_memory=self.memory.is_cuda)
        for name, factors in adapter.items():
            _write(factors, self._destinations[name], image)
        return image

    def fill(self, lora_slot: int, image: Tensor) -> None:
        for band, given in zip(self.memory[lora_slot], image):
            band[: len(given)].copy_(given, non_blocking=True)
            band[len(given) :].zero_()

    def _bank(self, adapted: _Adapted) -> LoraBank:
        down, up = adapted.views(self.memory)
        if not isinstance(adapted.matmul, ExpertMatmul):
            down = down.squeeze(2)
            up = up.squeeze(2)
        edges = self.memory.new_tensor([0, *accumulate(adapted.widths)], dtype=torch.int32)
        return LoraBank(down, up, edges, adapted.widths)

    def _check(self, name: str, factors: Factors) -> None:
        module = factors.module
        destination = self._destinations.get(name)
        if destination is None:
            known = ", ".join(sorted(self._targets))
            lacking = "" if target_of(name) in self._targets else f", without {target_of(name)}"
            raise StartupError(
                f"The model takes no adapter at {module}. Its --lora-target-modules are {known}{lacking}."
            )
        rows = next(iter(destination.pieces.values()))
        expected = [rows.whole, destination.adapted.layout.inputs.whole]
        if destination.expert is None:
            expected.insert(0, destination.adapted.experts.whole)
        given = [*factors.b.shape[:-1], factors.a.shape[-1]]
        if given != expected:
            raise StartupError(f"It is for another model: its {module} is {given} instead of {expected}.")
        if factors.rank > self._max_rank:
            raise StartupError(f"Its {module} has the rank {factors.rank}, and --max-lora-rank is {self._max_rank}.")


def _write(factors: Factors, destination: _Destination, image: Tensor) -> None:
    a = factors.a.to(image.dtype)
    b = (factors.b.float() * factors.scale).to(image.dtype).mT
    if not (a.isfinite().all() and b.isfinite().all()):  # a masked NaN would still reach other requests
        raise StartupError(f"The factors of {factors.module} are not all finite as {image.dtype}.")
    adapted = destination.adapted
    held = adapted.experts
    down, up = adapted.views(image)
    if destination.expert is None:
        a = a[held.within()]
        b = b[held.within()]
    elif held.start <= destination.expert < held.stop:
        down = down[:, destination.expert - held.start]
        up = up[:, destination.expert - held.start]
    else:
        return
    for down_band, up_band, a_band, b_band in zip(down, up, a.split(BAND, -2), b.split(BAND, -2)):
        ranks = a_band.shape[-2]
        up_pieces = up_band.split(list(adapted.widths), -1)
        for piece, rows in destination.pieces.items():
            down_band[..., piece, :ranks, :] = a_band[..., adapted.layout.inputs.within()]
            up_pieces[piece][..., :ranks, :] = b_band[..., rows.within()]


def _reserve(like: Tensor, lora_slots: int, bands: int, elements: int) -> Tensor:
    try:
        return like.new_zeros(lora_slots, bands, elements)
    except torch.OutOfMemoryError as error:
        size = lora_slots * bands * elements * like.itemsize / (1 << 30)
        raise StartupError(
            f"Slots for {lora_slots} adapters of rank {bands * BAND} take {size:.1f} GiB, which the device lacks. "
            "Lower --max-device-loras or --max-lora-rank."
        ) from error


def _add_lora_delta(
    bank: LoraBank, choices: Mapping[int, Tensor], x: Tensor, product: Tensor, beside: bool = False
) -> None:
    add_adapters(x, product, bank, choices[len(x)], beside)


def _expert_lora_delta(bank: LoraBank, choices: Mapping[int, Tensor], x: Tensor, chosen: Tensor) -> Tensor:
    return expert_terms(x, chosen, bank, choices[len(chosen)])


def _is_targeted(matmul: Adaptable, modules: Iterable[str], targets: Collection[str]) -> bool:
    if isinstance(matmul, ExpertMatmul):
        return True
    if not isinstance(matmul, EmbeddingOrHead):
        modules = filter(ADAPTABLE.match, modules)
    takes_all = not targets or "all" in targets
    return any(takes_all or target_of(module) in targets for module in modules)


def _destinations(adapted: _Adapted) -> Iterator[tuple[str, _Destination]]:
    """Each name under which an adapter may have factors for the matmul."""
    layout = adapted.layout
    is_stack = isinstance(adapted.matmul, ExpertMatmul)
    for piece, (module, shard) in enumerate(layout.pieces.items()):
        if not is_stack:
            yield module, _Destination(adapted, {piece: shard})
            continue
        parent, _, last = module.rpartition(".")
        for expert in range(adapted.experts.whole):
            yield f"{parent}.{expert}.{last}", _Destination(adapted, {piece: shard}, expert)
    if layout.whole:  # the pieces share its a, and each has some rows of its b
        *first_rows, all_rows = accumulate((shard.whole for shard in layout.pieces.values()), initial=0)
        pieces = {
            piece: Shard(first + shard.start, first + shard.stop, all_rows)
            for piece, (first, shard) in enumerate(zip(first_rows, layout.pieces.values()))
        }
        yield layout.whole, _Destination(adapted, pieces, None if is_stack else 0)
