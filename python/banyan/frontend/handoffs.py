"""Turns a router's `bootstrap_*` fields into each request's Handoff."""

import hashlib
from collections import Counter
from collections.abc import Sequence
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
        self._config, self._allowed = config, config.prefill_servers()

    def attach(self, prompts: list[list[GenerateRequest]], given: Bootstrap) -> list[list[GenerateRequest]]:
        """A field has one value, or one for each prompt, or one for each choice."""
        total, place = sum(map(len, prompts)), 0
        seen: Counter[int] = Counter()
        attached: list[list[GenerateRequest]] = [[] for _ in prompts]

        def pick(values: Sequence[T], param: str) -> T:
            if len(values) not in (1, len(prompts), total):
                raise RequestError(f"`{param}` has {len(values):,} values for {total:,} choices.", param)
            return values[place if len(values) == total else index % len(values)]

        for index, requests in enumerate(prompts):  # noqa: B007
            first = requests[0]
            computed_from = first.token_ids, first.cache_salt, first.adapter, first.spans
            digest = hashlib.sha256(msgspec.msgpack.encode(computed_from)).digest()
            for request in requests:
                check_range(room := pick(given.rooms, "bootstrap_room"), -(2**63), 2**64 - 1, "bootstrap_room")
                handoff = Handoff(f"{room}/{seen[room]}", digest)
                if self._config.disaggregation_mode == "prefill":
                    request = only_prompt(request)
                else:
                    host, port = self._peer(pick(given.hosts, "bootstrap_host"), pick(given.ports, "bootstrap_port"))
                    handoff = replace(handoff, host=host, port=port)
                attached[index].append(replace(request, handoff=handoff))
                seen[room] += 1
                place += 1
        return attached

    def _peer(self, host: str | None, port: int | None) -> tuple[str, int]:
        """The client chooses where this server connects, so only among the places that the operator has listed."""
        if host is None:
            raise RequestError("`bootstrap_room` needs `bootstrap_host`.", "bootstrap_host")
        host = host.removeprefix("[").removesuffix("]")
        port = self._config.disaggregation_bootstrap_port if port is None else port
        if not any(peer.covers(host, port) for peer in self._allowed):
            message = f"{host[:80]!r} port {port} is not among this server's --disaggregation-prefill-servers."
            raise RequestError(message, "bootstrap_host")
        return host, port


def only_prompt(request: GenerateRequest) -> GenerateRequest:
    extras = request.extras and replace(request.extras, hidden_states=False, processor="")
    return replace(request, sampling=Sampling(0), logprobs=None, constraint=None, extras=extras)
