"""Tries each new grammar in a process of its own, so that a bad one is refused before it reaches the scheduler."""

import json
import re
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any

from banyan.grammar import trial
from banyan.grammar.compiler import GrammarError, vocabulary_arguments
from banyan.protocol.messages import RequestError
from banyan.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2 << 20
SECONDS = 5
QUICK_SECONDS = 0.25
# llguidance's errors point into the generated grammar, which the user never saw.
_SOURCE_POSITIONS = re.compile(r"^(?:at )?\d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|<non-verbose/>", re.MULTILINE)


class SlowGrammar(Exception):
    """A quick attempt has run out of time. The grammar may yet be sound."""


class _CheckerProcess:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(trial.__file__))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)
        weakref.finalize(self, _end, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: Any) -> str | int | None:
        """Sends a line of JSON, and returns the answer.

        That is an error's text, "" for success, the signal that ended the attempt, or None if the process has died.
        """
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(question).encode() + b"\n")
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        return json.loads(answer) if answer else None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:
        pass


class Checker:
    """Any thread may call it. A process starts when none is idle, so a server that sees no grammar has none."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._idle: LifoQueue[_CheckerProcess] = LifoQueue()

    def check(self, grammar: str, quick: bool) -> None:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(
                f"its grammar has {len(grammar):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}."
            )
        process = self._take()
        fault = process.ask([grammar, QUICK_SECONDS if quick else SECONDS])
        if fault is not None:
            self._idle.put(process)
        if quick and fault == signal.SIGPROF:
            raise SlowGrammar
        if not isinstance(fault, str):
            raise GrammarError(f"it is nested too deeply, or takes over {SECONDS} s to compile. Simplify it.")
        if fault.startswith("NoExtension"):
            raise GrammarError("it allows no output.")
        if fault:
            cause = " ".join(_SOURCE_POSITIONS.sub("", fault).split()) or fault
            raise GrammarError(cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}")

    def _take(self) -> _CheckerProcess:
        with suppress(Empty):
            while True:
                process = self._idle.get_nowait()
                if process.is_alive():
                    return process
        process = _CheckerProcess()
        if process.ask(vocabulary_arguments(self._tokenizer, self._vocab_size)) is None:
            raise RequestError("Output cannot be constrained: llguidance could not load this model's tokenizer.")
        return process
