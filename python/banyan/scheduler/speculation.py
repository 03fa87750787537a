"""Chooses how much to draft, so that speculation never costs more than it brings."""

from dataclasses import replace

from banyan.protocol.capacity import VERIFIED_TOKENS, Draft
from banyan.protocol.control import Tune
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Drafting, StepPlan
from banyan.scheduler.request import Allocation

GUIDED_DRAFTS = 64  # in a step: the host builds a mask for each
HOPED_FOR = 0.7  # the share of drafts that are accepted, until there is evidence
HOPE = 3.0  # the weight of that guess, in verifications
MEMORY = 0.995  # of evidence from one step to the next. As it fades, an offer that did badly is tried again.


class DraftPolicy:
    """`offers` are the runner's, largest first. Unless `adaptive`, the largest that fits a step is always taken."""

    def __init__(self, offers: tuple[Draft, ...], adaptive: bool) -> None:
        self.offers = offers
        self.reach = max((offer.reach for offer in offers), default=0)
        self._adaptive, self._most_nodes = adaptive, VERIFIED_TOKENS
        self._hoped = [sum(HOPED_FOR**depth for depth in range(offer.depth + 1)) for offer in offers]
        self._trials, self._tokens = [0.0] * len(offers), [0.0] * len(offers)

    def tune(self, order: Tune) -> None:
        nodes, fixed = order.speculative_num_draft_tokens, order.disable_adaptive_speculation
        sizes = [1, *sorted(offer.nodes for offer in self.offers)]
        if nodes is not None and nodes not in sizes:
            message = f"`speculative_num_draft_tokens` must be one of {sizes}, the sizes that were set up at the start."
            raise RequestError(message, "server_args.speculative_num_draft_tokens")
        self._most_nodes = nodes or self._most_nodes
        self._adaptive = self._adaptive if fixed is None else not fixed

    def allot(self, seats: list[Allocation], budget: int) -> None:
        """Sets how many drafts each seat verifies. They leave a token for each seat, and half the rest for prompts."""
        spare, guided = min(VERIFIED_TOKENS, (budget - len(seats)) // 2), GUIDED_DRAFTS
        for seat in seats:
            request, seat.drafts = seat.request, 0
            if seat.decoding and seat.offer is not None:
                most = min(self.offers[seat.offer].nodes - 1, request.max_length - 2 - seat.planned, spare)
                seat.drafts = max(0, min(most, guided) if request.guide else most)
                spare -= seat.drafts
                guided -= seat.drafts if request.guide else 0

    def add_drafts(self, plan: StepPlan, seats: list[Allocation], longest: int) -> StepPlan:
        """The plan, with the drafts that it verifies and those that it makes. No slot's KV may pass `longest`."""
        offer, drafts = self.choose(len(seats)), [seat.drafts for seat in seats]
        for seat, samples in zip(seats, plan.samples):
            fits = seat.planned + self.reach <= min(seat.room, longest)
            seat.offer = offer if samples and fits and not seat.request.stepwise else None
        drafted = [seat.offer is not None for seat in seats]
        reported = [row for row, seat in enumerate(seats) if drafted[row] and seat.request.guide]
        drafting = Drafting(offer, drafted, reported) if offer is not None and any(drafted) else None
        return replace(plan, drafts=drafts if any(drafts) else [], drafting=drafting)

    def record(self, offer: int, run_length: int) -> None:
        self._trials[offer] += 1
        self._tokens[offer] += run_length

    def choose(self, rows: int) -> int | None:
        """The offer with the most tokens for its time, if it beats plain decoding. Call it once a step."""
        best, best_speed = None, 1.0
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
                best, best_speed = index, speed
        return best
