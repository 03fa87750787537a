"""Progress comes as whole lines, which read as well in a job's log as on a terminal."""

import sys
import time


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Timer:
    def __init__(self, seconds: float = 10.0) -> None:
        self._seconds = seconds
        self._last = time.monotonic()

    def is_due(self) -> bool:
        """True once in each period."""
        if time.monotonic() - self._last < self._seconds:
            return False
        self._last = time.monotonic()
        return True
