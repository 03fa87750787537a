"""Where one request stands in its constraint: first the reasoning, if any, then the grammar."""

import copy
from collections import deque
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from banyan.protocol.messages import Constraint, Finish

Mask = NDArray[np.uint32]  # token t is allowed if bit t % 32 of word t // 32 is set
COMPLETE = Finish("stop")


class GrammarMatcher:
    """`grammar` and its `vocabulary` are None where only the reasoning has a limit."""

    def __init__(
        self,
        constraint: Constraint,
        stop_ids: frozenset[int],
        grammar: LLMatcher | None,
        vocabulary: LLTokenizer | None,
    ) -> None:
        self._compiled = grammar  # which all the requests with this grammar share
        self._stop_ids = stop_ids
        self._vocabulary = vocabulary
        self._eos_ids = vocabulary.eos_tokens if vocabulary else []  # llguidance offers these where the grammar may end
        self._closer = list(constraint.reasoning_end)  # empty once the reasoning is over
        self._recent: deque[int] = deque(maxlen=len(self._closer))
        self._budget = constraint.reasoning_budget

    @cached_property
    def _grammar(self) -> LLMatcher | None:
        """The request's own copy. One that still waits has none."""
        return self._compiled and self._compiled.deep_copy()

    @property
    def grammar(self) -> LLMatcher | None:
        """The grammar, once the reasoning is over and it applies."""
        return None if self._closer else self._grammar

    @property
    def restricts(self) -> bool:
        """Whether the next token needs a mask."""
        return self._compiled is not None or self._must_close()

    def advance(self, token: int) -> Finish | None:
        """Takes an output token. Returns the request's end, if the grammar allows nothing more."""
        if self._closer:
            self._recent.append(token)
            if self._budget is not None:
                self._budget -= 1
            if list(self._recent) == self._closer:
                self._closer = []
        elif self._grammar is not None:
            self._grammar.consume_token(token)
            if self._grammar.is_stopped():
                return failure(self._grammar.get_error()) if self._grammar.is_error() else COMPLETE
        return None

    def after(self, token: int) -> "GrammarMatcher | None":
        """A copy that has taken the token, unless that might end the request."""
        if token in self._stop_ids:
            return None
        other = copy.copy(self)
        other._recent = self._recent.copy()
        other._grammar = self._grammar and self._grammar.deep_copy()
        return None if other.advance(token) else other

    def complete_mask(self, mask: Mask) -> Finish | list[int]:
        """Finishes the next token's mask, which holds `grammar`'s own if there is one.

        Returns the request's end, or else the tokens that must come next, which are usually none.
        """
        grammar = self.grammar
        if grammar is None:
            if self._must_close():
                return self._force(mask, self._rest_of_closer())
            mask[:] = 0xFFFFFFFF
            for token in self._stop_ids:  # to stop inside the reasoning would escape the grammar
                bar(mask, token)
            return []
        if grammar.is_error():
            return failure(grammar.get_error())
        if grammar.is_accepting():
            for token in self._eos_ids:
                bar(mask, token)
            if not mask.any():
                return COMPLETE
            for token in self._stop_ids:
                _allow(mask, token)
            return []
        if forced := grammar.compute_ff_tokens():
            return self._force(mask, self._as_text(forced, grammar))
        self._bar_early_stops(mask, grammar)
        return []

    def _as_text(self, forced: list[int], grammar: LLMatcher) -> list[int]:
        """llguidance tokenizes forced text that spells <think> as that added token, and then refuses the token."""
        assert self._vocabulary is not None
        if not any(map(self._vocabulary.is_special_token, forced)):
            return forced
        if valid := grammar.validate_tokens(forced):
            return forced[:valid]
        spelling = self._vocabulary.decode_str(forced[:1])
        return self._vocabulary.greedy_tokenize(spelling)

    def _must_close(self) -> bool:
        return bool(self._closer) and self._budget is not None and self._budget <= 0

    def _rest_of_closer(self) -> list[int]:
        """The model may have begun to close its reasoning just as the budget ran out."""
        recent = list(self._recent)
        for written in range(len(recent), 0, -1):
            if recent[-written:] == self._closer[:written]:
                return self._closer[written:]
        return self._closer.copy()

    def _force(self, mask: Mask, forced: list[int]) -> list[int]:
        mask[:] = 0
        _allow(mask, forced[0])
        # The sampler bars stop tokens until min_tokens, so only its answer can confirm one.
        return [] if forced[0] in self._stop_ids else forced

    def _bar_early_stops(self, mask: Mask, grammar: LLMatcher) -> None:
        """A stop token that is also text stays if it completes the grammar, or if there is no other way on."""
        early = []
        for token in self._stop_ids:
            if is_allowed(mask, token):
                after = grammar.deep_copy()
                if not (after.consume_token(token) and after.is_accepting()):
                    early.append(token)
                    bar(mask, token)
        if early and not mask.any():
            for token in early:
                _allow(mask, token)


def failure(reason: str) -> Finish:
    return Finish("error", message=f"The output constraint cannot be enforced: {reason.strip()}", status=400)


def is_allowed(mask: NDArray[np.uint32] | NDArray[np.int32], token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def _allow(mask: Mask, token: int) -> None:
    mask[token >> 5] |= 1 << (token & 31)


def bar(mask: Mask, token: int) -> None:
    mask[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
