"""Prefill and decode disaggregation: turns a router's `bootstrap_*` fields into each request's Handoff.

Both servers get the same body, so both derive the same key for a choice's KV transfer.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from banyan.frontend.job import Bootstrap
from banyan.frontend.validator import check_range
from banyan.protocol.messages import GenerateRequest, Handoff, RequestError, Sampling
from banyan.settings.config import TransferConfig

T = TypeVar("T")


class Handoffs:
    def __init__(self, config: TransferConfig) -> None:
        self._config = config
        self._allowed = config.prefill_servers()

    def attach(self, prompts: list[list[GenerateRequest]], given: Bootstrap) -> list[list[GenerateRequest]]:
        """The same requests, each with its handoff. `prompts` has the choices of each prompt."""
        choices = [len(requests) for requests in prompts]
        rooms = _per_choice(given.rooms, choices, "bootstrap_room")
        hosts = _per_choice(given.hosts, choices, "bootstrap_host")
        ports = _per_choice(given.ports, choices, "bootstrap_port")
        room_uses: Counter[int] = Counter()  # choices may share a room, so they are numbered within it
        attached: list[list[GenerateRequest]] = []
        for requests in prompts:
            digest = _kv_digest(requests[0])
            attached.append([])
            for request in requests:
                room = next(rooms)
                check_range(room, -(2**63), 2**64 - 1, "bootstrap_room")
                handoff = Handoff(f"{room}/{room_uses[room]}", digest)
                room_uses[room] += 1
                if self._config.disaggregation_mode == "prefill":
                    request = only_prompt(request)
                else:
                    host, port = self._peer(next(hosts), next(ports))
                    handoff = replace(handoff, host=host, port=port)
                attached[-1].append(replace(request, handoff=handoff))
        return attached

    def _peer(self, host: str | None, port: int | None) -> tuple[str, int]:
        """The prefill server's address. A client chooses it, so it must be one that the operator has listed."""
        if host is None:
            raise RequestError("`bootstrap_room` needs `bootstrap_host`.", "bootstrap_host")
        host = host.removeprefix("[").removesuffix("]")
        port = self._config.disaggregation_bootstrap_port if port is None else port
        if not any(peer.covers(host, port) for peer in self._allowed):
            message = f"{host[:80]!r} port {port} is not among this server's --disaggregation-prefill-servers."
            raise RequestError(message, "bootstrap_host")
        return host, port


def only_prompt(request: GenerateRequest) -> GenerateRequest:
    """The request as a prefill server runs it: the prompt is computed, and nothing is sampled."""
    extras = request.extras and replace(request.extras, hidden_states=False, processor="")
    return replace(request, sampling=Sampling(0), logprobs=None, constraint=None, extras=extras)


def _per_choice(values: Sequence[T], choices: list[int], param: str) -> Iterator[T]:
    """A field has one value, or one for each prompt, or one for each choice. `choices` has each prompt's count."""
    total = sum(choices)
    if len(values) == total:
        yield from values
    elif len(values) == 1:
        yield from repeat(values[0], total)
    elif len(values) == len(choices):
        for value, count in zip(values, choices):
            yield from repeat(value, count)
    else:
        raise RequestError(f"`{param}` has {len(values):,} values for {total:,} choices.", param)


def _kv_digest(request: GenerateRequest) -> bytes:
    """Covers all that the prompt's KV is computed from, so that the two servers can check that they agree."""
    inputs = request.token_ids, request.cache_salt, request.adapter, request.spans
    return hashlib.sha256(msgspec.msgpack.encode(inputs)).digest()
