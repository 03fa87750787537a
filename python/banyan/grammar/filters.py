"""Masks for `allowed_token_ids` and `bad_words`, laid over whatever a grammar allows."""

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from banyan.grammar.matcher import GrammarMatcher, Mask, bar
from banyan.protocol.messages import Constraint, Finish

NO_TOKEN = Finish(
    "error",
    message="No token can come next: `allowed_token_ids` or `bad_words` bars all those that could.",
    status=400,
)


class FilteredMatcher(GrammarMatcher):
    """A bad word's last token is barred wherever the output ends with the word's other tokens."""

    def __init__(
        self,
        constraint: Constraint,
        stop_ids: frozenset[int],
        grammar: LLMatcher | None,
        vocabulary: LLTokenizer | None,
    ) -> None:
        super().__init__(constraint, stop_ids, grammar, vocabulary)
        self._allowed = np.frombuffer(constraint.allowed_tokens, np.uint8)
        self._endings: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in constraint.bad_words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(beginning) for beginning in self._endings}
        self._longest = max(self._lengths, default=1)
        self._output_tail: tuple[int, ...] = ()

    @property
    def restricts(self) -> bool:
        return True

    def advance(self, token: int) -> Finish | None:
        self._output_tail = (*self._output_tail, token)[-self._longest :]
        return super().advance(token)

    def complete_mask(self, mask: Mask) -> Finish | list[int]:
        """No tokens are forced, since each has to pass the filter in its turn."""
        if not super().restricts:
            mask[:] = 0xFFFFFFFF
        elif isinstance(outcome := super().complete_mask(mask), Finish):
            return outcome
        mask_bytes = mask.view(np.uint8)
        mask_bytes[: len(self._allowed)] &= self._allowed
        mask_bytes[len(self._allowed) :] = 0
        for length in self._lengths:
            for token in self._endings.get(self._output_tail[-length:], ()):
                bar(mask, token)
        return [] if mask.any() else NO_TOKEN


def new_matcher(
    constraint: Constraint, stop_ids: frozenset[int], grammar: LLMatcher | None, vocabulary: LLTokenizer | None
) -> GrammarMatcher:
    kind = FilteredMatcher if constraint.allowed_tokens else GrammarMatcher
    return kind(constraint, stop_ids, grammar, vocabulary)
