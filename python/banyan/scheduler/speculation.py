"""Chooses how much to draft, so that speculation never costs more than it brings."""

from banyan.protocol.capacity import VERIFIED_TOKENS, Draft
from banyan.protocol.control import Tune
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Drafting
from banyan.scheduler.request import Allocation
from banyan.scheduler.step import Verification

GUIDED_DRAFTS = 64  # in a step: the host builds a mask for each
HOPED_FOR = 0.7  # the share of drafts that are accepted, until there is evidence
HOPE = 3.0  # the weight of that guess, in verifications
MEMORY = 0.995  # of evidence from one step to the next. As it fades, an offer that did badly is tried again.


class DraftPolicy:
    """`offers` are the runner's, largest first. Unless `adaptive`, the largest that fits a step is always taken."""

    def __init__(self, offers: tuple[Draft, ...], max_length: int, adaptive: bool) -> None:
        self.offers = offers
        self.reach = max((offer.reach for offer in offers), default=0)
        self._max_length = max_length  # no slot's KV may pass it
        self._adaptive = adaptive
        self._most_nodes = VERIFIED_TOKENS
        # For each offer: the run length that is hoped for, and the verifications so far with the tokens that they gave.
        self._hoped = [sum(HOPED_FOR**depth for depth in range(offer.depth + 1)) for offer in offers]
        self._trials = [0.0] * len(offers)
        self._tokens = [0.0] * len(offers)

    def tune(self, settings: Tune) -> None:
        nodes = settings.speculative_num_draft_tokens
        sizes = [1, *sorted(offer.nodes for offer in self.offers)]
        if nodes is not None and nodes not in sizes:
            message = f"`speculative_num_draft_tokens` must be one of {sizes}, the sizes that were set up at the start."
            raise RequestError(message, "server_args.speculative_num_draft_tokens")
        if nodes is not None:
            self._most_nodes = nodes
        if settings.disable_adaptive_speculation is not None:
            self._adaptive = not settings.disable_adaptive_speculation

    def allot(self, allocations: list[Allocation], step_tokens: int) -> None:
        """Sets how many drafts each verifies. Drafts leave a token for each request, and half the rest for prompts."""
        if not self.offers:
            return
        spare = min(VERIFIED_TOKENS, (step_tokens - len(allocations)) // 2)
        spare_guided = GUIDED_DRAFTS
        for allocation in allocations:
            request = allocation.request
            allocation.drafts = 0
            if not allocation.decoding or allocation.offer is None:
                continue
            drafted = self.offers[allocation.offer].nodes - 1
            until_end = request.max_length - 2 - allocation.planned_len
            drafts = max(0, min(drafted, until_end, spare))
            if request.matcher:
                drafts = min(drafts, spare_guided)
                spare_guided -= drafts
            spare -= drafts
            allocation.drafts = drafts

    def verifying(self, rows: list[Allocation]) -> dict[int, Verification]:
        """The rows of the step being planned that hold drafts."""
        if not self.offers:
            return {}
        return {row: Verification(each.offer or 0, each.drafts) for row, each in enumerate(rows) if each.drafts}

    def draft_next(self, rows: list[Allocation], samples: list[bool]) -> Drafting | None:
        """What the step being planned drafts for the step after it."""
        if not self.offers:
            return None
        offer = self.choose(len(rows))
        for allocation, is_sampled in zip(rows, samples):
            fits = allocation.planned_len + self.reach <= min(allocation.reserved_len, self._max_length)
            is_drafted = is_sampled and fits and not allocation.request.stepwise
            allocation.offer = offer if is_drafted else None
        drafted = [allocation.offer is not None for allocation in rows]
        if offer is None or not any(drafted):
            return None
        reported = [row for row, allocation in enumerate(rows) if drafted[row] and allocation.request.matcher]
        return Drafting(offer, drafted, reported)

    def record(self, offer: int, run_length: int) -> None:
        self._trials[offer] += 1
        self._tokens[offer] += run_length

    def choose(self, rows: int) -> int | None:
        """The offer with the most tokens for its time, if it beats plain decoding. Call it once a step."""
        best = None
        best_speed = 1.0
        for index, offer in enumerate(self.offers):
            self._trials[index] *= MEMORY
            self._tokens[index] *= MEMORY
            if rows * offer.nodes > VERIFIED_TOKENS or offer.nodes > self._most_nodes:
                continue
            if not self._adaptive:
                return index
            run_length = (self._tokens[index] + HOPE * self._hoped[index]) / (self._trials[index] + HOPE)
            speed = run_length / (1 + offer.cost + rows * (offer.nodes - 1) * offer.token_cost)
            if speed > best_speed:
                best = index
                best_speed = speed
        return best
