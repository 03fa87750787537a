"""CUDA graphs, and the sizes that they are captured for."""

import gc
import sys
from bisect import bisect_left
from collections.abc import Callable

import torch
from tqdm import tqdm

from banyan.runner.batch import Shape
from banyan.settings.config import StartupError


def buckets(largest: int) -> list[int]:
    """Sizes up to `largest`. Above 64, padding to the next one adds at most an eighth."""
    sizes = []
    size = 1
    while size < largest:
        sizes.append(size)
        size += size if size < 8 else max(8, 1 << (size.bit_length() - 4))
    return [*sizes, largest] if largest > 0 else []


class Graphs:
    """One launch, at any shape. A CPU captures nothing, but pads to the same shapes as a GPU."""

    def __init__(self, launch: Callable[[Shape], object], device: torch.device) -> None:
        self._launch = launch
        self._device = device
        self._shapes: list[Shape] = []
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def fit(self, needed: Shape) -> Shape | None:
        """The cheapest captured shape that holds `needed`."""
        first = bisect_left(self._shapes, needed.tokens, key=lambda shape: shape.tokens)
        return next((shape for shape in self._shapes[first:] if shape.holds(needed)), None)

    def run(self, shape: Shape) -> None:
        if shape in self._graphs:
            self._graphs[shape].replay()
        else:
            self._launch(shape)

    def run_padded(self, needed: Shape) -> None:
        """For a launch whose padding needs no preparation."""
        self.run(self.fit(needed) or needed)

    def capture(self, shapes: list[Shape], description: str) -> None:
        """The shapes come cheapest first. Earlier graphs are dropped."""
        self._shapes = shapes
        self._graphs = {}
        if self._device.type != "cuda" or not shapes:
            return
        # Nothing in the pool outlives a replay, so the largest graph's memory serves all the others.
        pool = torch.cuda.graph_pool_handle()
        interval = 0.1 if sys.stderr.isatty() else 10
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        gc.disable()  # freeing a graph or an event would end the capture
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                for shape in tqdm(shapes[::-1], description, mininterval=interval, delay=0.5):
                    self._graphs[shape] = graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._launch(shape)
                    finally:
                        graph.capture_end()
        except RuntimeError as error:
            raise StartupError(
                f"A CUDA graph could not be captured: {str(error).splitlines()[0]} Lower --mem-fraction-static, "
                "--max-total-tokens or --cuda-graph-max-bs, or start with --disable-cuda-graph."
            ) from error
        finally:
            gc.enable()
