"""How many drafts have been accepted of late. Evidence fades, so whatever did badly is tried again in time."""

HOPE = 3.0  # the weight of the first guess, in verifications
MEMORY = 0.995  # of evidence, from one step to the next
HOPED_FOR = 0.7  # the share of an offer's drafts that are accepted, until there is evidence
HOPED_FOR_COPIES = 0.85


def chain_run_length(accepted_share: float, drafts: int) -> float:
    """The tokens that a chain gives, if so many of the drafts that it reaches are accepted."""
    return sum(accepted_share**depth for depth in range(drafts + 1))


class OfferAcceptance:
    """Of one of the runner's offers."""

    def __init__(self, depth: int) -> None:
        self._hoped = chain_run_length(HOPED_FOR, depth)
        self._verifications = 0.0
        self._tokens = 0.0

    def record(self, run_length: int) -> None:
        self._verifications += 1
        self._tokens += run_length

    def fade(self) -> None:
        self._verifications *= MEMORY
        self._tokens *= MEMORY

    def run_length(self) -> float:
        return (self._tokens + HOPE * self._hoped) / (self._verifications + HOPE)


class CopyAcceptance:
    """Of chains that continue a long match. It goes by the draft, since chains of several lengths are verified."""

    def __init__(self) -> None:
        self._reached = 0.0
        self._accepted = 0.0

    def record(self, drafts: int, run_length: int) -> None:
        self._reached += min(run_length, drafts)
        self._accepted += run_length - 1

    def fade(self) -> None:
        self._reached *= MEMORY
        self._accepted *= MEMORY

    def run_length(self, drafts: int) -> float:
        return chain_run_length((self._accepted + HOPE * HOPED_FOR_COPIES) / (self._reached + HOPE), drafts)
