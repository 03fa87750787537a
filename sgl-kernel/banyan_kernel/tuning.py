"""Block sizes and crossovers, by compute capability. benchmark/kernels/kernel_speed.py measures the candidates."""

import functools
import logging
from importlib import resources
from typing import ClassVar

import msgspec
import torch

from banyan_kernel.cuda import nvrtc

logger = logging.getLogger(__name__)

LARGEST_REHEARSED = 2048  # tokens. The start-up rehearses the powers of two up to this, and the largest step


class Tile(msgspec.Struct, frozen=True):
    """One attention kernel. A block takes `rows` (token, head) pairs against `keys` keys at a time."""

    rows: int
    keys: int
    warps: int
    stages: int
    blocks_per_sm: int  # how many the work is cut for
    overhead: int  # what starting an item costs, in keys
    merging: int  # what launching the merge costs, in keys
    many_waves: int = 2  # with this many waves of items, an uneven last wave is not worth cutting


class Streaming(msgspec.Struct, frozen=True):
    """The fused linear kernel."""

    max_rows: int  # above this, the split kernel is faster
    warps: int
    segment: int  # elements of a weight row that a warp takes at a time
    ring_bytes: int


class Narrow(msgspec.Struct, frozen=True):
    """The narrow linear kernel."""

    max_outputs: int
    max_blocks: int  # of 8 outputs and 8 tokens each


class Splitting(msgspec.Struct, frozen=True):
    """The split linear kernel, for up to `rows` rows."""

    rows: int
    panels: int  # in a block, for weights that have more of them than the device has multiprocessors
    least_inputs: int  # in a split
    ring_bytes: int
    room_bytes: int = 72 << 10  # how much of the ring it gives up to a kernel that runs beside it


class Unpacking(msgspec.Struct, frozen=True):
    """The CUDA kernel for quantized weights, for steps of up to `tokens`."""

    tokens: int
    rows: int  # of those, in a block
    warpgroups: int  # of 64 weight rows each, for weights that have enough rows to fill the device
    narrow_warpgroups: int  # for the others
    nvfp4_warpgroups: tuple[int, ...]  # NVFP4 takes the first of these that shares out its weight most evenly
    batch: int  # tensor-core instructions that are issued together
    least_inputs: int = 512  # in a split
    ring_bytes: int = 224 << 10
    nvfp4_batch: int | None = None  # if it differs from `batch`


class MatmulTile(msgspec.Struct, frozen=True):
    """The tiled matmul kernel. A block takes `tokens` rows of x against two halves of `half` weight rows."""

    tokens: int
    half: int
    transposed: bool = True


class DenseTiling(msgspec.Struct, frozen=True):
    """A dense matmul in tiled_matmul.cu, for steps of up to `tokens`. The last entry takes all larger ones."""

    tokens: int
    tile: MatmulTile
    max_splits: int = 8
    keeps_remainders: bool = False  # of the inputs' rounding, which doubles the tensor cores' work


class ExpertTiling(msgspec.Struct, frozen=True):
    """Experts in tiled_matmul.cu, while an average one has up to `load` picks, or any number if that is None.

    Each load is at least twice the one before, so that every entry serves some rehearsed size.
    """

    load: float | None
    tile: MatmulTile


class Persistent(msgspec.Struct, frozen=True):
    """The CUDA attention kernel."""

    blocks_per_sm: ClassVar[int] = 1
    least_keys: int  # a step of a few tokens with fewer keys than this goes to the narrow kernel, which starts sooner
    overhead: int
    merging: int
    many_waves: int
    light_key_costs: tuple[float, float]  # as in the planner's KernelLane
    fp8_light_key_costs: tuple[float, float]
    ring_bytes: int
    sweep: int
    expansion_bytes: int  # for MLA's expanded keys and values, in a step with long chunks
    widening_bytes: int  # likewise, for those of an FP8 cache


class TritonTile(msgspec.Struct, frozen=True):
    """A matmul in Triton. A block takes `columns` weight rows, `inputs` at a time."""

    columns: int
    inputs: int
    warps: int
    stages: int
    flipped: bool = False  # weights times tokens, rather than tokens times weights


class Tiling(msgspec.Struct, frozen=True):
    """A dense Triton matmul with quantized weights, for steps of up to `tokens`. The last entry takes all others."""

    tokens: int
    rows: int
    tile: TritonTile
    blocks_per_sm: int = 1  # how many its inputs are split for
    yields: bool = False  # whether cuBLAS runs instead, for weights that it takes or that can be expanded for it


class Mixing(msgspec.Struct, frozen=True):
    """A mixture of experts, for steps of up to `tokens`. The last entry takes all larger ones."""

    sparsity: ClassVar[int] = 16  # `tokens` is for one expert chosen in this many. Denser routing fills tiles sooner
    tokens: int
    rows: int  # of one expert's tokens, in a block
    up: TritonTile
    down: TritonTile
    router_splits: int = 8
    router_inputs: int = 128
    grouped: bool = True  # otherwise each token reads its experts for itself, and starts sooner


class Recurrent(msgspec.Struct, frozen=True):
    """The kernels of Gated DeltaNet and Mamba-2."""

    scan_stages: int = 2
    cuda_decode: bool = False  # whether gated_delta_net.cu takes short rows


class Tuning(msgspec.Struct, frozen=True):
    wide: Tile
    narrow: Tile
    latent: Tile  # in place of `wide`, for latent attention
    mixing: tuple[Mixing, ...]
    tiling: tuple[Tiling, ...]
    min_saving: int = 2048  # in keys read: a shared span that saves less is not worth a merge
    persistent: Persistent | None = None
    splitting: tuple[Splitting, ...] = ()
    unpacking: tuple[Unpacking, ...] = ()
    block_fp8: tuple[DenseTiling, ...] = ()
    experts: dict[str, tuple[ExpertTiling, ...]] = {}  # by weight format
    streaming: Streaming | None = None
    recurrent: Recurrent = Recurrent()
    narrow_linear: Narrow | None = None
    dependent_launch: bool = False
    adapter_inputs: int = 1 << 30  # the most at a time, on a card with little shared memory


@functools.cache
def tuning(device: torch.device) -> Tuning:
    tables = _tables()
    if device.type != "cuda":
        return tables["cpu"]
    major, minor = torch.cuda.get_device_capability(device)
    own = tables.get(f"sm{major}{minor}")
    if own is None:
        return tables["gpu"]
    if obstacle := nvrtc.obstacle():
        logger.warning("This card's own kernels cannot be compiled (%s), so slower ones run.", obstacle)
        return tables["gpu"]
    return own


def mixing(x: torch.Tensor, top_k: int, experts: int) -> Mixing:
    """The entry for tokens x. float32 runs without tensor cores, and so takes the CPU's small tiles."""
    entries = (_tables()["cpu"] if x.dtype == torch.float32 else tuning(x.device)).mixing
    load = len(x) * top_k * Mixing.sparsity
    return next((entry for entry in entries if load <= entry.tokens * experts), entries[-1])


def tiling(device: torch.device, tokens: int, dtype: torch.dtype) -> Tiling:
    entries = (_tables()["cpu"] if dtype == torch.float32 else tuning(device)).tiling
    return next((entry for entry in entries if tokens <= entry.tokens), entries[-1])


@functools.cache
def _tables() -> dict[str, Tuning]:
    text = resources.files("banyan_kernel").joinpath("tuning.json").read_bytes()
    return msgspec.json.decode(text, type=dict[str, Tuning])


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
