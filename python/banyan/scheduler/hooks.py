"""What a step does for the requests that have Hooks. A step without such a request never comes here."""

from dataclasses import replace

import msgspec

from banyan.protocol.messages import GenerateRequest
from banyan.protocol.plan import Embedding, PictureRow, Pool, Processing, StepPlan
from banyan.scheduler.request import Seat


def add_hooks(plan: StepPlan, seats: list[Seat]) -> StepPlan:
    embeddings, captures, pools = [], [], []
    pictures: list[PictureRow] = []
    shifts: list[tuple[int, int]] = []
    for row, seat in enumerate(seats):
        request, start = seat.request, plan.starts[row]
        if (hooks := request.source.hooks) is None:
            continue
        if hooks.embeds and start < request.num_prompt:
            width = len(hooks.embeds) // request.num_prompt
            embeddings.append(Embedding(row, hooks.embeds[start * width : (start + plan.counts[row]) * width]))
        if hooks.pictures and start < seat.prefill_end:
            end = start + plan.counts[row]
            pictures += [PictureRow(row, each) for each in hooks.pictures if each.start < end and start < each.stop]
            shifts += [(seat.slot, each.place.shift) for each in hooks.pictures if each.place and each.stop <= start][
                -1:
            ]
        if hooks.hidden_states:
            captures.append(row)
        if hooks.pooled and start + plan.counts[row] == request.num_prompt:
            pools.append(Pool(row, request.num_prompt if hooks.second_segment is None else hooks.second_segment))
    return replace(plan, embeddings=embeddings, captures=captures, pools=pools, pictures=pictures, shifts=shifts)


def with_pixels(requests: list[GenerateRequest]) -> list[GenerateRequest]:
    """The choices of a prompt send its pixels once. Here each gets them."""
    for index, request in enumerate(requests):
        if request.hooks and request.hooks.pictures and not request.hooks.pictures[0].pixels:
            requests[index] = msgspec.structs.replace(request, hooks=requests[index - 1].hooks)
    return requests


def processings(plan: StepPlan, seats: list[Seat]) -> list[Processing]:
    """Once the step before has been committed, the host has every token that these rows follow."""
    found = []
    for row, seat in enumerate(seats):
        request, hooks = seat.request, seat.request.source.hooks
        if hooks and hooks.processor and plan.samples[row] and request.status != "finished":
            own = request.preface.prompt if request.preface else range(request.num_prompt)
            prompt, output = request.tokens[own.start : own.stop], request.tokens[request.num_prompt :]
            found.append(Processing(row, hooks.processor, hooks.params, [] if hooks.embeds else prompt, output))
    return found
