"""How much of the host's memory this process may use."""

from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 1 << 30


class MemoryStatus(NamedTuple):
    """In bytes."""

    free: int
    total: int
    held: int  # by this process


def host_memory() -> MemoryStatus:
    """Within the container's limit, if there is one."""
    machine = psutil.virtual_memory()
    held = psutil.Process().memory_info().rss
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else "max"
    total = min(machine.total, int(limit)) if limit.isdigit() else machine.total
    return MemoryStatus(min(machine.available, total - held), total, held)
