"""Compiles grammars off the scheduler's loop, and builds each step's token masks."""

import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import cached_property
from queue import SimpleQueue

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from banyan.grammar.filters import new_matcher
from banyan.grammar.matcher import GrammarMatcher, failure
from banyan.protocol.messages import Constraint, Finish

CACHED_GRAMMARS = 128
COMPILER_THREADS = 4
MASK_THREADS = 8
PARALLEL_ROWS = 4  # for fewer, waking the threads costs more than it saves


class Grammars:
    """Only the loop's thread calls this. `wake` is called, from any thread, when `take_prepared` has news."""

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
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._prepared: SimpleQueue[tuple[int, Constraint, frozenset[int], Future[LLMatcher] | None]] = SimpleQueue()
        self._mask_tokens = vocab_size  # more, once a tokenizer that is larger than the model has loaded
        self._buffer = np.empty(0, np.int32)

    def read_vocabulary(self) -> None:
        """Now, and not for the first grammar. If it cannot be read, only the requests with a grammar fail."""
        wait([self._vocabulary])

    def prepare(self, request_id: int, constraint: Constraint, stop_ids: frozenset[int]) -> None:
        def deliver(compiled: Future[LLMatcher] | None) -> None:
            self._prepared.put((request_id, constraint, stop_ids, compiled))
            self._wake()

        grammar = constraint.grammar
        if grammar is None:
            deliver(None)
            return
        compiled = self._compiled.pop(grammar, None) or self._compiler.submit(_compile, self._vocabulary, grammar)
        self._compiled[grammar] = compiled
        if len(self._compiled) > CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        compiled.add_done_callback(deliver)

    def take_prepared(self) -> Iterator[tuple[int, GrammarMatcher | Finish]]:
        """Each request that is ready to run, with its guide, or that has failed."""
        while not self._prepared.empty():
            request_id, constraint, stop_ids, compiled = self._prepared.get()
            if compiled is None:
                yield request_id, new_matcher(constraint, stop_ids, None, [])
            elif error := compiled.exception():
                yield request_id, failure(str(error))
            else:
                vocabulary = self._vocabulary.result()
                self._mask_tokens = vocabulary.vocab_size
                yield (
                    request_id,
                    new_matcher(constraint, stop_ids, compiled.result().deep_copy(), vocabulary.eos_tokens),
                )

    def masks(self, guides: list[GrammarMatcher]) -> tuple[NDArray[np.int32], list[Finish | list[int]]]:
        """A mask for each guide, and its outcome: the request's end, or the tokens that must come next.

        The next call overwrites the masks. By then the step that used them has been committed.
        """
        words = -(-self._mask_tokens // 32)
        if len(self._buffer) < len(guides) * words:
            self._buffer = np.empty(2 * len(guides) * words, np.int32)
        bits = self._buffer[: len(guides) * words].reshape(-1, words)
        matchers = [(matcher, row) for row, guide in enumerate(guides) if (matcher := guide.matcher)]
        if len(matchers) >= PARALLEL_ROWS and self._threads:
            fill_next_token_bitmask_par(self._threads, matchers, bits)
        else:
            for matcher, row in matchers:
                fill_next_token_bitmask(matcher, bits, row)
        outcomes = [guide.complete_mask(mask) for guide, mask in zip(guides, bits.view(np.uint32))]
        if self._mask_tokens > self._vocab_size:
            bits = bits[:, : -(-self._vocab_size // 32)].copy()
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
        """Building it holds Python's lock, and so stops the loop, for a second or two."""
        return self._compiler.submit(self._load_vocabulary)

    @cached_property
    def _threads(self) -> LLExecutor | None:
        """One core is left for the server's other processes."""
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        count = min(MASK_THREADS, cores - 1)
        return LLExecutor(count) if count > 1 else None


def _compile(vocabulary: Future[LLTokenizer], grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary.result(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # the first mask builds lexer states, which every copy then starts with
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher
