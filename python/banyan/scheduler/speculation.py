"""Chooses how much to draft, so that speculation never costs more than it brings.

Beside a head, the device copies: where a row's text ends in a long match, what followed the match replaces the head's
drafts. The host learns of that a step late, and from then on verifies a longer chain for the row. Any first few nodes
of a slot's drafts are a tree, so a wrong guess costs only time.
"""

from collections.abc import Iterator
from typing import NamedTuple

from banyan.protocol.capacity import VERIFIED_TOKENS, Capacity, most_logit_rows
from banyan.protocol.control import Tune
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Drafting
from banyan.protocol.step_cost import Decodes
from banyan.scheduler.acceptance import Acceptance
from banyan.scheduler.request import Allocation
from banyan.scheduler.step import Verification

GUIDED_DRAFTS = 64  # in a step: the host builds a mask for each
SEARCH_INTERVAL = 8  # steps. While no draft pays, long matches are looked for so often.


class Choice(NamedTuple):
    offer: int  # among Capacity.drafts
    copied_drafts: int  # that a row with a long match verifies


class DraftPolicy:
    """Unless `adaptive`, the largest offer that fits a step is always taken."""

    def __init__(self, capacity: Capacity, adaptive: bool) -> None:
        self.offers = capacity.drafts
        self.reach = max((offer.reach for offer in self.offers), default=0)
        self._drafter = capacity.drafter
        self._max_length = capacity.max_request_tokens  # no slot's KV may pass it
        self._logit_rows = most_logit_rows(capacity.max_running_requests)
        self._adaptive = adaptive
        self._most_nodes = VERIFIED_TOKENS
        self._acceptance = Acceptance([offer.depth for offer in self.offers])
        self._steps_unsearched = 0
        self._copied_drafts = 0  # as last chosen
        self._allotted = 0  # drafts in the step being planned

    def tune(self, settings: Tune) -> None:
        nodes = settings.speculative_num_draft_tokens
        sizes = sorted({1, self._drafter.copied_nodes or 1, *(offer.nodes for offer in self.offers)})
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
        most = min(VERIFIED_TOKENS, (step_tokens - len(allocations)) // 2, self._logit_rows - len(allocations))
        spare_guided = GUIDED_DRAFTS
        self._allotted = 0
        for allocation in allocations:
            request = allocation.request
            allocation.drafts = 0
            if not allocation.decoding or allocation.offer is None:
                continue
            drafted = self._copied_drafts if allocation.copying else self.offers[allocation.offer].nodes - 1
            until_end = request.max_length - 2 - allocation.planned_len
            drafts = max(0, min(drafted, until_end, most - self._allotted))
            if request.matcher:
                drafts = min(drafts, spare_guided)
                spare_guided -= drafts
            self._allotted += drafts
            allocation.drafts = drafts

    def crowds_out_newcomers(self, running: int) -> bool:
        """Whether the drafts of the step being planned have taken the rows of logits that another request needs."""
        return self._allotted > 0 and running + self._allotted >= self._logit_rows

    def verifying(self, rows: list[Allocation]) -> dict[int, Verification]:
        """The rows of the step being planned that hold drafts."""
        if not self.offers:
            return {}
        return {row: Verification(each.offer or 0, each.drafts) for row, each in enumerate(rows) if each.drafts}

    def draft_next(self, rows: list[Allocation], samples: list[bool], shared: list[int]) -> Drafting | None:
        """What the step being planned drafts for the step after it. `samples` and `shared` are as in its plan."""
        if not self.offers:
            return None
        keys = sum([allocation.planned_len for allocation in rows])
        decodes = Decodes(len(rows), keys, distinct_keys=keys - sum(shared))
        choice = self.choose(decodes, copying=sum([allocation.copying for allocation in rows]))
        if choice is None:
            for allocation in rows:
                allocation.offer = None
            return None

        self._copied_drafts = choice.copied_drafts
        for allocation, is_sampled in zip(rows, samples):
            fits = allocation.planned_len + self.reach <= min(allocation.reserved_len, self._max_length)
            is_drafted = is_sampled and fits and not allocation.request.stepwise
            allocation.offer = choice.offer if is_drafted else None
        drafted = [allocation.offer is not None for allocation in rows]
        if not any(drafted):
            return None
        reported = [row for row, allocation in enumerate(rows) if drafted[row] and allocation.request.matcher]
        return Drafting(choice.offer, drafted, reported)

    def record(self, verification: Verification, run_length: int, was_copied: bool) -> None:
        if was_copied:
            self._acceptance.record_copy(verification.drafts, run_length)
        else:
            self._acceptance.record_offer(verification.offer, run_length)

    def choose(self, decodes: Decodes, copying: int = 0) -> Choice | None:
        """What gives the most tokens for its time, if it beats plain decoding. Call it once a step.

        `copying` of the rows had a long match when they were last drafted for.
        """
        self._acceptance.fade()
        choices = list(self._fitting_choices(decodes.rows, copying))
        if not choices:
            return None
        if not self._adaptive:
            return choices[0]

        costs = self._drafter.costs
        plain_speed = decodes.rows / (costs.model(decodes) + costs.drafting(decodes, drafts=0, depth=0, width=0))
        speed, best = max((self._speed(choice, decodes, copying), choice) for choice in choices)
        if speed > plain_speed:
            return best
        return self._search_now_and_then(choices[-1])

    def _fitting_choices(self, rows: int, copying: int) -> Iterator[Choice]:
        """Largest first."""
        longest_copy = min(self._drafter.copied_nodes, self._most_nodes)
        for index, offer in enumerate(self.offers):
            least_nodes = max(offer.nodes, 2)
            if rows * least_nodes > VERIFIED_TOKENS or least_nodes > self._most_nodes:
                continue
            nodes = longest_copy if copying else 0
            while nodes > least_nodes:
                if (rows - copying) * offer.nodes + copying * nodes <= VERIFIED_TOKENS:
                    yield Choice(index, copied_drafts=nodes - 1)
                nodes //= 2
            yield Choice(index, copied_drafts=least_nodes - 1)

    def _speed(self, choice: Choice, decodes: Decodes, copying: int) -> float:
        """Tokens a second, if every step were like this one."""
        offer = self.offers[choice.offer]
        others = decodes.rows - copying
        tokens = others * self._acceptance.offer_run_length(choice.offer)
        if copying:
            tokens += copying * self._acceptance.copy_run_length(choice.copied_drafts)

        costs = self._drafter.costs
        drafts = others * (offer.nodes - 1) + copying * choice.copied_drafts
        seconds = costs.model(decodes, drafts) + costs.drafting(decodes, drafts, offer.depth, offer.width)
        return tokens / (seconds + costs.searching(decodes))

    def _search_now_and_then(self, smallest: Choice) -> Choice | None:
        """An offer of no depth runs no head, and only looks for long matches."""
        self._steps_unsearched += 1
        if self.offers[smallest.offer].depth or self._steps_unsearched < SEARCH_INTERVAL:
            return None
        self._steps_unsearched = 0
        return smallest
