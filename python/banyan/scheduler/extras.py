"""Restores what a Submit leaves out to save the wire."""

import msgspec

from banyan.protocol.messages import GenerateRequest


def with_pixels(requests: list[GenerateRequest]) -> list[GenerateRequest]:
    """The choices of a prompt send its pixels once. Here each gets them."""
    for index, request in enumerate(requests):
        if request.extras and request.extras.pictures and not request.extras.pictures[0].pixels:
            requests[index] = msgspec.structs.replace(request, extras=requests[index - 1].extras)
    return requests
