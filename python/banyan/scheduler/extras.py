"""What a step does for the requests that have RequestExtras. A step without such a request never comes here."""

from dataclasses import replace

import msgspec

from banyan.protocol.messages import GenerateRequest
from banyan.protocol.plan import Embedding, MultimodalRow, Pool, Processing, StepPlan
from banyan.scheduler.request import Allocation


def add_hooks(plan: StepPlan, seats: list[Allocation]) -> StepPlan:
    embeddings, captures, pools = [], [], []
    pictures: list[MultimodalRow] = []
    shifts: list[tuple[int, int]] = []
    for row, seat in enumerate(seats):
        request, start = seat.request, plan.starts[row]
        if (extras := request.source.extras) is None:
            continue
        if extras.embeds and start < request.num_prompt:
            width = len(extras.embeds) // request.num_prompt
            embeddings.append(Embedding(row, extras.embeds[start * width : (start + plan.counts[row]) * width]))
        if extras.pictures and start < seat.prefill_end:
            end = start + plan.counts[row]
            pictures += [MultimodalRow(row, each) for each in extras.pictures if each.start < end and start < each.stop]
            shifts += [(seat.slot, each.place.shift) for each in extras.pictures if each.place and each.stop <= start][
                -1:
            ]
        if extras.hidden_states:
            captures.append(row)
        if extras.pooled and start + plan.counts[row] == request.num_prompt:
            pools.append(Pool(row, request.num_prompt if extras.second_segment is None else extras.second_segment))
    return replace(plan, embeddings=embeddings, captures=captures, pools=pools, pictures=pictures, shifts=shifts)


def with_pixels(requests: list[GenerateRequest]) -> list[GenerateRequest]:
    """The choices of a prompt send its pixels once. Here each gets them."""
    for index, request in enumerate(requests):
        if request.extras and request.extras.pictures and not request.extras.pictures[0].pixels:
            requests[index] = msgspec.structs.replace(request, extras=requests[index - 1].extras)
    return requests


def processings(plan: StepPlan, seats: list[Allocation]) -> list[Processing]:
    """Once the step before has been committed, the host has every token that these rows follow."""
    found = []
    for row, seat in enumerate(seats):
        request, extras = seat.request, seat.request.source.extras
        if extras and extras.processor and plan.samples[row] and request.status != "finished":
            own = request.preface.prompt if request.preface else range(request.num_prompt)
            prompt, output = request.tokens[own.start : own.stop], request.tokens[request.num_prompt :]
            found.append(Processing(row, extras.processor, extras.params, [] if extras.embeds else prompt, output))
    return found
