"""How many drafts have been accepted of late. Evidence fades, so whatever did badly is tried again in time."""

HOPE = 3.0  # the weight of a guess, in verifications
MEMORY = 0.995  # of evidence, from one step to the next
HOPED_FOR = 0.7  # the share of a drafter's drafts that are accepted, until there is evidence
HOPED_FOR_COPIES = 0.85


def chain_run_length(accepted_share: float, drafts: int) -> float:
    """The tokens that a chain gives, if so many of the drafts that it reaches are accepted."""
    return sum(accepted_share**depth for depth in range(drafts + 1))


class _Mean:
    """A fading average, which leans on a guess while it has little evidence."""

    def __init__(self) -> None:
        self._total = 0.0
        self._count = 0.0

    def add(self, total: int, count: int) -> None:
        self._total += total
        self._count += count

    def fade(self) -> None:
        self._total *= MEMORY
        self._count *= MEMORY

    def value(self, guess: float) -> float:
        return (self._total + HOPE * guess) / (self._count + HOPE)


class Acceptance:
    def __init__(self, depths: list[int]) -> None:
        """`depths` are those of the runner's offers."""
        self._depths = depths
        self._run_lengths = [_Mean() for _ in depths]
        # Of the drafts that a verification reached, the share that it accepted:
        self._drafted_share = _Mean()
        self._copied_share = _Mean()

    def record_offer(self, offer: int, run_length: int) -> None:
        self._run_lengths[offer].add(run_length, count=1)
        depth = self._depths[offer]
        self._drafted_share.add(min(run_length - 1, depth), count=min(run_length, depth))

    def record_copy(self, drafts: int, run_length: int) -> None:
        self._copied_share.add(run_length - 1, count=min(run_length, drafts))

    def fade(self) -> None:
        for mean in *self._run_lengths, self._drafted_share, self._copied_share:
            mean.fade()

    def offer_run_length(self, offer: int) -> float:
        """Where short chains do better than was hoped, a longer one is expected to as well."""
        share = max(self._drafted_share.value(HOPED_FOR), HOPED_FOR)
        return self._run_lengths[offer].value(guess=chain_run_length(share, self._depths[offer]))

    def copy_run_length(self, drafts: int) -> float:
        return chain_run_length(self._copied_share.value(HOPED_FOR_COPIES), drafts)
