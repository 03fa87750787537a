"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 1 << 30
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class MemoryStatus(NamedTuple):
    """In bytes."""

    free: int
    total: int
    held: int  # by this process


class _CgroupFiles(NamedTuple):
    mount: str  # under CGROUP_ROOT
    limit: str
    usage: str
    page_cache: tuple[str, str]  # keys of memory.stat. The usage includes these, and the kernel can take them back.


CGROUP_V1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def host_memory() -> MemoryStatus:
    """Within the limits of the container, and of any other cgroup that the process is in."""
    machine = psutil.virtual_memory()
    held = psutil.Process().memory_info().rss
    free = machine.available
    total = machine.total
    for folder, files in _cgroups():
        limit = (folder / files.limit).read_text().strip()
        if limit != "max" and int(limit) < machine.total:
            total = min(total, int(limit))
            free = min(free, int(limit) - max(held, _used(folder, files)))
    return MemoryStatus(max(free, 0), total, held)


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """The process's own, and all above it. A container often sees only one of them, at the mount."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(path.lstrip("/"))
        for cgroup in own, *own.parents:
            folder = CGROUP_ROOT / files.mount / cgroup
            if (folder / files.limit).is_file():
                yield folder, files


def _used(folder: Path, files: _CgroupFiles) -> int:
    """By all the cgroup's processes. Some sandboxes give no statistics."""
    usage = int((folder / files.usage).read_text())
    stat = folder / "memory.stat"
    counters = dict(map(str.split, stat.read_text().splitlines())) if stat.is_file() else {}
    return usage - sum(int(counters.get(key, 0)) for key in files.page_cache)
