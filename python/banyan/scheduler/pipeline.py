"""Deals the running requests out among the steps that a pipeline holds at once."""

from banyan.scheduler.request import Allocation


def microbatch(seats: list[Allocation], stages: int, oldest_in_flight: int) -> list[Allocation]:
    """The seats that the next step may hold. The others sit it out.

    A token reaches the first stage by way of the host, so its seat waits for the commit. A prompt's chunks do not wait.
    """
    chunks, decodes, drawing = [], [], 0
    for seat in seats:
        seat.count = 0
        draws = seat.decoding or seat.forced is not None
        drawing += draws
        if not draws:
            chunks.append(seat)
        elif seat.last_step < oldest_in_flight:
            decodes.append(seat)
    decodes.sort(key=lambda seat: seat.last_step)
    return decodes[: -(-drawing // stages)] + chunks
