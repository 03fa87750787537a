"""A process that compiles grammars only to see whether they compile.

A short grammar can overflow llguidance's stack or keep it busy for minutes, and neither can be stopped in a thread.
Here each is tried in a fork, so the vocabulary outlives it. Lines of JSON come on stdin: first the vocabulary, and then
each grammar with its seconds. Each is answered on stdout with its fault, with "" if it has none, or with the number of
the signal that ended its fork. The process ends with its stdin, and so with its parent.
"""

import json
import os
import resource
import signal
import sys
import threading
import warnings
from contextlib import suppress
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Every optional property of an object is an item in one row of llguidance's parser, whose own limit is 2,000.
LIMITS = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # less than the scheduler's threads have, so that what passes here passes there


def _fault(vocabulary: LLTokenizer, grammar: str) -> str:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error() or "\n".join(matcher.get_grammar_warnings())


def _answer(vocabulary: LLTokenizer, grammar: str, seconds: float) -> NoReturn:
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so that a busy machine refuses no more
        fault = _fault(vocabulary, grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)
        os._exit(0)
    finally:
        os.abort()  # an exception counts as a crash


def _serve() -> None:
    source, size, eos_ids = json.loads(sys.stdin.buffer.readline())
    vocabulary = LLTokenizer(source, n_vocab=size, eos_token=eos_ids)
    print('""', flush=True)
    for line in sys.stdin.buffer:
        grammar, seconds = json.loads(line)
        if os.fork() == 0:
            _answer(vocabulary, grammar, seconds)
        _, status = os.wait()
        if status:
            print(os.WTERMSIG(status), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    warnings.simplefilter("ignore", DeprecationWarning)  # forking is safe: the other thread only waits for this one
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
