"""CUDA graphs, and the sizes that they are captured for."""

import gc
import sys
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from tqdm import tqdm

from banyan.config import StartupError

Key = TypeVar("Key", bound=Hashable)
Launch = Callable[[], object]


def buckets(largest: int) -> list[int]:
    """Sizes up to `largest`. Above 64, padding to the next one adds at most an eighth."""
    sizes, size = [], 1
    while size < largest:
        sizes.append(size)
        size += size if size < 8 else max(8, 1 << (size.bit_length() - 4))
    return [*sizes, largest] if largest > 0 else []


def capture(launches: dict[Key, Launch], device: torch.device, description: str) -> dict[Key, Launch]:
    """Turns each launch into a graph's replay. They come smallest first, and their kernels are already compiled.

    A CPU keeps the launches as they are, so it pads as a GPU does.
    """
    if device.type != "cuda" or not launches:
        return launches
    replays: dict[Key, Launch] = {}
    # Nothing in the pool outlives a replay, so the largest graph's memory serves all the others.
    pool, order = torch.cuda.graph_pool_handle(), list(reversed(launches))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    gc.disable()  # freeing a graph or an event would end the capture
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            for key in tqdm(order, description, mininterval=0.1 if sys.stderr.isatty() else 10, delay=0.5):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    launches[key]()
                finally:
                    graph.capture_end()
                replays[key] = graph.replay
    except RuntimeError as error:
        raise StartupError(
            f"A CUDA graph could not be captured: {str(error).splitlines()[0]} Lower --mem-fraction-static, "
            "--max-total-tokens or --cuda-graph-max-bs, or start with --disable-cuda-graph."
        ) from error
    finally:
        gc.enable()
    return {key: replays[key] for key in launches}
