"""The parts of a weight format: a scheme finds stored tensors, which are read as pieces, which a format stores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import msgspec
import torch
from torch import Tensor

from banyan.layers.layout import Shard
from banyan.layers.parameters import Matrix, WeightFormat
from banyan.settings.config import StartupError
from banyan.weights.files import FLOATS, Stored

EVERY_LINEAR = "Linear"  # in a config's list of modules

FormatByInputs = Callable[[int], WeightFormat | None]
"""What holds a matmul of so many inputs quantized, if anything does."""


class FetchRegion(Protocol):
    def __call__(self, stored: Stored, *region: slice) -> Tensor:
        """Part of a tensor, on the device. In a stack, it is of the expert that is being read."""


class Encoded(ABC):
    """The stored tensors that together make one quantized weight."""

    # Whether `read`, and its format's `store`, also work when all that is fetched has a leading dimension of experts.
    # The tensors that `read` fetches must then be fields.
    reads_stacks: ClassVar[bool] = False

    @property
    @abstractmethod
    def loaded_shape(self) -> tuple[int, ...]: ...

    @property
    def order(self) -> Tensor | None:
        """The group of each input, if groups are not runs of inputs. Fused pieces must agree on it."""
        return None

    @abstractmethod
    def weight_format(self, inputs: Shard) -> WeightFormat | None:
        """What keeps these inputs of it quantized as they are, if anything does."""

    @abstractmethod
    def read(self, fetch: FetchRegion, rows: slice, columns: slice) -> Tensor | Matrix: ...


Source = Stored | Encoded


def common_format(matrices: list[list[Source]], inputs: Shard) -> WeightFormat | None:
    """What holds every piece of every matrix as it is stored, if they agree."""
    formats = set()
    for pieces in matrices:
        encoded = [piece for piece in pieces if isinstance(piece, Encoded)]
        orders = [piece.order for piece in encoded if piece.order is not None]
        if len(encoded) < len(pieces) or not all(torch.equal(order, orders[0]) for order in orders[1:]):
            return None
        formats |= {piece.weight_format(inputs) for piece in encoded}
    return formats.pop() if len(formats) == 1 else None


@dataclass(frozen=True)
class Parts:
    """Takes a module's tensors out of a checkpoint's."""

    tensors: dict[str, Stored]
    stem: str

    def __contains__(self, suffix: str) -> bool:
        return self.stem + suffix in self.tensors

    def take(self, suffix: str, types: Collection[str] = FLOATS.keys(), *shape: int | None) -> Stored:
        """With a `shape`, the tensor must have it. None stands for any size."""
        name = self.stem + suffix
        stored = self.tensors.pop(name, None)
        if stored is None:
            raise StartupError(f"{name} is missing, and the other tensors of its quantized weight need it.")
        if stored.type_name not in types:
            raise StartupError(f"{name} is {stored.type_name}, and its quantization needs {' or '.join(types)}.")
        found = stored.loaded_shape
        fits = len(shape) == len(found) and all(needed in (None, size) for needed, size in zip(shape, found))
        if shape and not fits:
            needed = ", ".join("any" if size is None else str(size) for size in shape)
            raise StartupError(f"{name} is {list(found)}, and its quantization_config calls for [{needed}].")
        return stored

    def spare(self, suffix: str) -> None:
        name = self.stem + suffix
        self.tensors[name] = replace(self.tensors[name], spare=True)

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self.tensors.pop(self.stem + suffix, None)


class Target(NamedTuple):
    """Modules as a config lists them, and how it quantizes them."""

    modules: Collection[str]
    weight_format: FormatByInputs


class Scheme(msgspec.Struct, kw_only=True):
    """A quantization_config. Where there are tensors, they say which modules are quantized, and not its lists."""

    markers: ClassVar[tuple[str, ...]] = ()  # the name of one tensor of each quantized weight ends with one of these

    def encoded(self, parts: Parts) -> Encoded:
        raise NotImplementedError

    def weight_format(self, inputs: int) -> WeightFormat | None:
        """For weights that come unquantized, in a scheme that treats all modules alike."""
        raise NotImplementedError

    def targets(self) -> list[Target]:
        """For random weights. The first target that lists a module gives its format."""
        return [Target([EVERY_LINEAR], self.weight_format)]

    def check(self, device: torch.device) -> None:
        """Refuses a device that cannot run it."""

    def gather(self, tensors: dict[str, Stored]) -> dict[str, Source]:
        rest = dict(tensors)
        found = dict[str, Source]()
        for name in tensors:
            marker = next(filter(name.endswith, self.markers), None)
            if marker is None or name not in rest:
                continue
            stem = name.removesuffix(marker)
            is_stack = stem in rest  # experts that are one tensor have no `.weight`
            found[stem if is_stack else f"{stem}.weight"] = self.encoded(Parts(rest, stem))
        return found | rest
