"""How long a decode step takes, with and without drafts. The runner derives the costs, and the scheduler weighs them.

All are in seconds. Only their ratios decide anything, so a card that is slower all round needs no figures of its own.
"""

import math
from typing import NamedTuple

from msgspec import Struct


class Decodes(NamedTuple):
    """The rows of a step, and the lengths of their texts."""

    rows: int
    keys: int  # summed over the rows
    distinct_keys: int  # with each shared prefix counted once, as attention reads it


class AttentionCost(Struct, frozen=True):
    """Attention in all the layers that have the same sliding window, or that have none."""

    window: int | None
    key: float  # reading one position's KV
    pair: float  # the arithmetic of one token with one key

    def seconds(self, decodes: Decodes, tokens: int) -> float:
        keys = decodes.keys
        if self.window is not None:
            keys = min(keys, decodes.rows * self.window)
        reading = min(keys, decodes.distinct_keys) * self.key
        arithmetic = tokens * keys / decodes.rows * self.pair
        return _overlapped(reading, arithmetic)


class PassCost(Struct, frozen=True):
    """One pass through some layers."""

    launches: float = 0.0  # the kernels' latency, whatever their size
    weights: float = 0.0  # reading the weights that every token needs
    token: float = 0.0  # one token's matmuls
    experts: float = 0.0  # reading all the routed experts
    expert_share: float = 0.0  # the fraction of the routed experts that one token is routed to
    attention: tuple[AttentionCost, ...] = ()
    state: float = 0.0  # moving one row's recurrent states
    state_token: float = 0.0  # updating those states with one token

    def seconds(self, decodes: Decodes, tokens: int) -> float:
        """Tokens are taken to pick their experts independently, which is the worst case."""
        touched = 1 - (1 - self.expert_share) ** tokens
        matmuls = _overlapped(self.weights + touched * self.experts, tokens * self.token)
        attention = sum(layers.seconds(decodes, tokens) for layers in self.attention)
        states = _overlapped(decodes.rows * self.state, tokens * self.state_token)
        return self.launches + matmuls + attention + states


class StepCosts(Struct, frozen=True):
    """The parts of a step under speculation."""

    forward: PassCost = PassCost()  # the model with its output matrix
    commit: PassCost = PassCost()  # what a verification adds: applying the accepted tokens to the states
    catch_up: PassCost = PassCost()  # keeps a head's KV current, whether or not the step drafts
    level: PassCost = PassCost()  # grows a head's trees by one level
    search: float = 0.0  # looks for matches, for each token of a row's text

    def model(self, decodes: Decodes, drafts: int = 0) -> float:
        """The model's own part, in a step that verifies so many drafts in all."""
        tokens = decodes.rows + drafts
        seconds = self.forward.seconds(decodes, tokens)
        return seconds + self.commit.seconds(decodes, tokens) if drafts else seconds

    def drafting(self, decodes: Decodes, drafts: int, depth: int, width: int) -> float:
        """The drafter's part, if it grows `depth` levels for the next step."""
        catching_up = self.catch_up.seconds(decodes, decodes.rows + drafts)
        if not depth:
            return catching_up
        return catching_up + depth * self.level.seconds(decodes, decodes.rows * width)

    def searching(self, decodes: Decodes) -> float:
        """The search for n-gram matches. Rows are searched in parallel, so their mean length counts."""
        return self.search * decodes.keys / decodes.rows


def _overlapped(reading: float, arithmetic: float) -> float:
    """A roofline with a round corner: the slower of the two hides most of the other, but not all."""
    return math.hypot(reading, arithmetic)
