"""Masks for `allowed_token_ids` and `bad_words`, laid over whatever a grammar allows."""

from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from banyan.grammar.matcher import GrammarMatcher, Mask, bar
from banyan.protocol.messages import Constraint, Finish

NO_TOKEN = Finish(
    "error",
    message="No token can come next: `allowed_token_ids` or `bad_words` bars all those that could.",
    status=400,
)


class BadWords:
    """An index of a constraint's bad words, which all the choices under that constraint share."""

    def __init__(self, words: tuple[tuple[int, ...], ...]) -> None:
        self._words = words  # kept alive, because Matchers knows them by their identity
        self._endings: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(beginning) for beginning in self._endings}
        self.reach = max(self._lengths, default=1)  # how many of the output's last tokens matter

    def barred_after(self, tail: tuple[int, ...]) -> list[int]:
        return [token for length in self._lengths for token in self._endings.get(tail[-length:], ())]


class FilteredMatcher(GrammarMatcher):
    """A bad word's last token is barred wherever the output ends with the word's other tokens."""

    def __init__(
        self,
        constraint: Constraint,
        stop_ids: frozenset[int],
        grammar: LLMatcher | None,
        vocabulary: LLTokenizer | None,
        bad_words: BadWords,
    ) -> None:
        super().__init__(constraint, stop_ids, grammar, vocabulary)
        self._allowed = np.frombuffer(constraint.allowed_tokens, np.uint8)
        self._bad_words = bad_words
        self._output_tail: tuple[int, ...] = ()

    @property
    def restricts(self) -> bool:
        return True

    def advance(self, token: int) -> Finish | None:
        self._output_tail = (*self._output_tail, token)[-self._bad_words.reach :]
        return super().advance(token)

    def complete_mask(self, mask: Mask) -> Finish | list[int]:
        """No tokens are forced, since each has to pass the filter in its turn."""
        if super().restricts:
            outcome = super().complete_mask(mask)
            if isinstance(outcome, Finish):
                return outcome
        else:
            mask[:] = 0xFFFFFFFF
        mask_bytes = mask.view(np.uint8)
        mask_bytes[: len(self._allowed)] &= self._allowed
        mask_bytes[len(self._allowed) :] = 0
        for token in self._bad_words.barred_after(self._output_tail):
            bar(mask, token)
        return [] if mask.any() else NO_TOKEN


class Matchers:
    """Makes each request's matcher. The choices of one body arrive with one and the same tuple of bad words."""

    def __init__(self) -> None:
        self._indexes: WeakValueDictionary[int, BadWords] = WeakValueDictionary()

    def new(
        self,
        constraint: Constraint,
        stop_ids: frozenset[int],
        grammar: LLMatcher | None,
        vocabulary: LLTokenizer | None,
    ) -> GrammarMatcher:
        if not constraint.allowed_tokens:
            return GrammarMatcher(constraint, stop_ids, grammar, vocabulary)
        bad_words = self._indexes.get(id(constraint.bad_words))
        if bad_words is None:
            bad_words = BadWords(constraint.bad_words)
            self._indexes[id(constraint.bad_words)] = bad_words
        return FilteredMatcher(constraint, stop_ids, grammar, vocabulary, bad_words)
