"""Runs a tower a slice of time at once.

Its code is transformers', and has no way to stop halfway. So it runs in a greenlet, and a hook after each of its layers
switches back to the caller once the time is up. It shares the caller's thread and stream, so nothing needs a lock.
"""

import time
from collections.abc import Callable, Iterable

import torch
from greenlet import getcurrent, greenlet
from torch import nn


class Slices:
    def __init__(self, layers: Iterable[nn.Module], device: torch.device) -> None:
        self._device = device
        self._work: greenlet | None = None
        self._deadline = 0.0
        for layer in layers:
            layer.register_forward_hook(lambda *_: self._pause_if_late())

    def start(self, work: Callable[[], object]) -> None:
        """Nothing runs yet. Any earlier work is dropped."""
        self.cancel()
        self._work = greenlet(work)

    def cancel(self) -> None:
        if self._work is not None:
            self._work.throw()  # which unwinds it
            self._work = None

    def run(self, seconds: float) -> bool:
        """For so long, and then to the end of a layer. Returns whether the work is done."""
        if self._work is None:
            return True
        self._wait_for_device()
        self._deadline = time.monotonic() + seconds
        self._work.switch()
        if self._work.dead:
            self._work = None
        return self._work is None

    def _pause_if_late(self) -> None:
        work = self._work
        if work is None or work is not getcurrent():
            return
        self._wait_for_device()
        if time.monotonic() >= self._deadline:
            work.parent.switch()

    def _wait_for_device(self) -> None:
        """So that the host's clock measures the tower's work, and not the step before it or the launches alone."""
        if self._device.type == "cuda":
            event = torch.cuda.Event()
            event.record()
            event.synchronize()
