"""Deals the running requests out among the steps that a pipeline holds at once."""

from banyan.protocol.sizes import cdiv
from banyan.scheduler.request import Allocation


def microbatch(allocations: list[Allocation], stages: int, oldest_in_flight: int) -> list[Allocation]:
    """The allocations that the next step may hold. The others sit it out.

    A sampled token reaches the first stage by way of the host, so its request waits for the commit. A prompt's chunks
    do not wait.
    """
    chunks = []
    ready = []
    num_sampling = 0
    for allocation in allocations:
        allocation.count = 0
        if not allocation.decoding and allocation.forced is None:
            chunks.append(allocation)
            continue
        num_sampling += 1
        if allocation.last_step < oldest_in_flight:
            ready.append(allocation)
    ready.sort(key=lambda allocation: allocation.last_step)
    return ready[: cdiv(num_sampling, stages)] + chunks
