"""Compiles grammars off the scheduler's loop, and builds each step's token masks."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import cached_property
from queue import SimpleQueue

import numpy as np
from cachetools import LRUCache
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from banyan.grammar.filters import Matchers
from banyan.grammar.matcher import GrammarMatcher, failure
from banyan.grammar.trial import LIMITS
from banyan.protocol.messages import Constraint, Finish

CACHED_GRAMMARS = 128
COMPILER_THREADS = 4
MASK_THREADS = 8
PARALLEL_ROWS = 4  # for fewer, waking the threads costs more than it saves


class Grammars:
    """Only the loop's thread calls this. `wake` is called, from any thread, when a grammar is ready."""

    def __init__(
        self,
        load_vocabulary: Callable[[], LLTokenizer],
        vocab_size: int,
        wake: Callable[[], None],
        compiler: Executor | None = None,
    ) -> None:
        self._load_vocabulary = load_vocabulary
        self._vocab_size = vocab_size
        self._wake = wake
        self._compiler = compiler or ThreadPoolExecutor(COMPILER_THREADS, "grammar")
        self._compiled: LRUCache[str, Future[LLMatcher]] = LRUCache(CACHED_GRAMMARS)
        self._prepared: SimpleQueue[tuple[int, Constraint, frozenset[int], Future[LLMatcher] | None]] = SimpleQueue()
        self._matchers = Matchers()
        self._mask_tokens = vocab_size  # more, once a tokenizer that is larger than the model has loaded
        self._buffer = np.empty(0, np.int32)

    def read_vocabulary(self) -> None:
        """Reads it now, so that the first grammar need not wait. If that fails, only requests with a grammar do."""
        wait([self._vocabulary])

    def prepare(self, request_id: int, constraint: Constraint, stop_ids: frozenset[int]) -> None:
        def deliver(compiled: Future[LLMatcher] | None) -> None:
            self._prepared.put((request_id, constraint, stop_ids, compiled))
            self._wake()

        grammar = constraint.grammar
        if grammar is None:
            deliver(None)
            return
        if grammar not in self._compiled:
            self._compiled[grammar] = self._compiler.submit(_compile, self._vocabulary, grammar)
        self._compiled[grammar].add_done_callback(deliver)

    def take_prepared(self) -> Iterator[tuple[int, GrammarMatcher | Finish]]:
        """Each request that is ready to run, with its matcher, or that has failed."""
        while not self._prepared.empty():
            request_id, constraint, stop_ids, compiled = self._prepared.get()
            if compiled is None:
                yield request_id, self._matchers.new(constraint, stop_ids, None, None)
            elif error := compiled.exception():
                yield request_id, failure(str(error))
            else:
                vocabulary = self._vocabulary.result()
                self._mask_tokens = vocabulary.vocab_size
                yield request_id, self._matchers.new(constraint, stop_ids, compiled.result(), vocabulary)

    def masks(self, matchers: list[GrammarMatcher]) -> tuple[NDArray[np.int32], list[Finish | list[int]]]:
        """A mask for each matcher, and its outcome: the request's end, or the tokens that must come next.

        The next call overwrites the masks. By then the step that used them has been committed.
        """
        words = _mask_words(self._mask_tokens)
        if len(self._buffer) < len(matchers) * words:
            self._buffer = np.empty(2 * len(matchers) * words, np.int32)
        bits = self._buffer[: len(matchers) * words].reshape(-1, words)
        bound = [(matcher.grammar, row) for row, matcher in enumerate(matchers) if matcher.grammar]
        if len(bound) >= PARALLEL_ROWS and self._threads:
            fill_next_token_bitmask_par(self._threads, bound, bits)
        else:
            for grammar, row in bound:
                fill_next_token_bitmask(grammar, bits, row)
        outcomes = [matcher.complete_mask(mask) for matcher, mask in zip(matchers, bits.view(np.uint32))]
        if self._mask_tokens > self._vocab_size:
            bits = bits[:, : _mask_words(self._vocab_size)].copy()
            outcomes = [self._within_model(outcome) for outcome in outcomes]
        for row, outcome in enumerate(outcomes):
            if isinstance(outcome, Finish):
                bits[row] = -1  # the row's token is discarded, but the sampler must have one to choose
        return bits, outcomes

    def _within_model(self, outcome: Finish | list[int]) -> Finish | list[int]:
        if isinstance(outcome, list) and max(outcome, default=0) >= self._vocab_size:
            return failure(f"it needs token {max(outcome)}, and the model has only {self._vocab_size} tokens.")
        return outcome

    @cached_property
    def _vocabulary(self) -> Future[LLTokenizer]:
        """Building it holds the GIL, and so stops the loop, for a second or two."""
        return self._compiler.submit(self._load_vocabulary)

    @cached_property
    def _threads(self) -> LLExecutor | None:
        """One core is left for the server's other processes."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        count = min(MASK_THREADS, cores - 1)
        return LLExecutor(count) if count > 1 else None


def _mask_words(tokens: int) -> int:
    return (tokens + 31) // 32


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.result(), grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # the first mask builds lexer states, which every copy then starts with
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher
