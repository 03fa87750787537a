"""What the scheduler and the mover of pages say to each other."""

from dataclasses import dataclass
from typing import Protocol

from banyan.protocol.messages import Finish, Handoff


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies pages to or from the host tier, whose pages are numbered from 1 too. Copies run in order."""

    id: int
    pages: list[int]
    host_pages: list[int]
    to_host: bool


@dataclass(frozen=True, slots=True)
class Offer:
    """Lets a decode server take a prompt's pages. With none, it tells that server not to wait."""

    id: int
    handoff: Handoff
    pages: list[int]
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Claim:
    """Asks a prefill server for a prompt. Once that is Available, a Fetch of the same id says where it goes."""

    id: int
    handoff: Handoff


@dataclass(frozen=True, slots=True)
class Fetch:
    id: int
    first: int  # among the prompt's pages
    pages: list[int]


@dataclass(frozen=True, slots=True)
class Cancel:
    """Hastens a Claim's Done."""

    id: int


@dataclass(frozen=True, slots=True)
class Available:
    id: int
    cached_tokens: int  # on the prefill server


@dataclass(frozen=True, slots=True)
class Done:
    """Each Copy, Offer and Claim gets exactly one, after which nothing touches its pages."""

    id: int
    failure: Finish | None = None


Transfer = Copy | Offer | Claim | Fetch | Cancel


class Mover(Protocol):
    """Moves pages beside the steps, and when there are none. No step in flight may write a transfer's pages."""

    @property
    def role(self) -> str:
        """As --disaggregation-mode gives it."""

    @property
    def host_pages(self) -> int: ...

    def start(self, transfer: Transfer) -> None:
        """Returns without waiting."""

    def take_news(self, wait: bool = False) -> list[Available | Done]:
        """All since the last call. With `wait`, every Copy is done first."""
