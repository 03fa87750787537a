"""What a request costs the server. Times are processor time, so a busy machine does not change them."""

import json
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

MB = 10**6
CAP_BYTES = 1500 * MB  # that each process may add to what it holds at first


@dataclass
class Cost:
    status: int
    start: bytes  # of the reply
    reply_bytes: int
    seconds: float  # of the HTTP process and the detokenizer, which all requests share
    memory: int  # the most that each process held beyond what it did before, summed
    longest_gap: float  # for which the HTTP process answered nobody else

    def __str__(self):
        sizes = f"reply {self.reply_bytes / MB:.1f} MB, memory {self.memory / MB:.0f} MB"
        return f"{self.status}, {sizes}, {self.seconds:.2f} s, longest gap {self.longest_gap:.2f} s"


def processes(server):
    return [server.process, server.child("detokenizer"), server.child("scheduler")]


def cap_memory(server):
    for process in processes(server):
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + CAP_BYTES, resource.RLIM_INFINITY))


def measure(server, path, body):
    """Sends the body, while a neighbour keeps asking for the server's health."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    _touch_free_memory()
    front, detokenizer, _ = watched = processes(server)
    for process in watched:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets its peak
    memory_before = sum(map(_peak_memory, watched))
    seconds_before = _seconds(front) + _seconds(detokenizer)
    longest_gap = 0
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(_read, server, path, content)
        while not reading.done():
            began = _seconds(front)
            assert server.request("/health")[0] == 200
            longest_gap = max(longest_gap, _seconds(front) - began)
            time.sleep(0.02)
    seconds = _seconds(front) + _seconds(detokenizer) - seconds_before
    return Cost(*reading.result(), seconds, sum(map(_peak_memory, watched)) - memory_before, longest_gap)


def _touch_free_memory():
    """A virtual machine may hand its free pages back, and the host's time to restore one counts as the toucher's.

    So the test takes that cost, and not the server, whose own page faults still count.
    """
    bytearray(b"x") * (400 * MB)


def _read(server, path, content):
    with server.open(path, content) as response:
        start = response.read(1000)
        size = len(start)
        while piece := response.read(1 << 20):
            size += len(piece)
        return response.status, start, size


def _seconds(process):
    return sum(process.cpu_times()[:2])


def _peak_memory(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
