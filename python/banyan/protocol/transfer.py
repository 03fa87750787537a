"""What the scheduler and the runner say to each other about pages that move to the host tier or to a peer.

All pages of the pool have the same size, so a runner moves them without knowing what they hold.
"""

from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from banyan.protocol.messages import Finish, Handoff


class GrowTier(Struct, frozen=True, tag=True):
    """Takes the host's memory for so many pages of the tier in all. It fails if the host has too little."""

    id: int
    host_pages: int


class HostCopy(Struct, frozen=True, tag=True):
    """Copies pages to or from the host tier, whose pages are numbered from 1 too. Copies run in order."""

    id: int
    pages: list[int]
    host_pages: list[int]
    to_host: bool


class SendKV(Struct, frozen=True, tag=True):
    """Lets a decode server take what it needs to resume after `length` tokens of a prompt."""

    id: int
    handoff: Handoff
    pages: list[list[int]]  # by cache group. With no list at all, it tells that server not to wait.
    length: int = 0
    cached_tokens: int = 0


class ReceiveKV(Struct, frozen=True, tag=True):
    """Asks a prefill server for a prompt. Once that is Available, a Fetch of the same id says where it goes."""

    id: int
    handoff: Handoff


@dataclass(frozen=True, slots=True)
class PageRun:
    """`pages` take the pages that were offered for a cache group, from number `first` on."""

    group: int
    first: int
    pages: list[int]


class Fetch(Struct, frozen=True, tag=True):
    id: int
    runs: list[PageRun]


class Cancel(Struct, frozen=True, tag=True):
    """Asks for an early Done of a ReceiveKV or a SendKV."""

    id: int


class Available(Struct, frozen=True, tag=True):
    id: int
    length: int  # as in the SendKV
    cached_tokens: int  # on the prefill server


class Done(Struct, frozen=True, tag=True):
    """Each GrowTier, HostCopy, SendKV and ReceiveKV gets exactly one, after which no rank touches its pages."""

    id: int
    failure: Finish | None = None


Transfer = GrowTier | HostCopy | SendKV | ReceiveKV | Fetch | Cancel
TransferEvent = Available | Done


class KVConnector(Protocol):
    """Moves pages beside the steps, and when there are none. No step in flight may write a transfer's pages."""

    def start_transfer(self, transfer: Transfer) -> None:
        """Returns without waiting."""

    def poll_transfers(self, wait: bool = False) -> list[TransferEvent]:
        """The events since the last call. It blocks only with `wait`, until every HostCopy is done."""
