"""The flags that `banyan check` has beside the server's."""

from dataclasses import dataclass

from banyan.settings.config import flag
from banyan.settings.ranges import POSITIVE, positive_up_to


@dataclass(frozen=True)
class CheckOptions:
    """What the line is checked against."""

    card_memory: float | None = flag(
        None, "Each card's memory in GiB. Default: that of this machine's cards, if any.", valid=positive_up_to(100_000)
    )
    conversation_tokens: int = flag(32768, "The length of the conversations that are counted.", valid=POSITIVE)
