"""Finds the tool calls with which a model ends its reasoning, when it does not close the reasoning first.

A call that more reasoning follows is only a plan, and must not be run. So each is held back until that is known.
"""

from contextlib import suppress

from banyan.chat.calls import CallReader, CallRules
from banyan.chat.emitter import Emitter
from banyan.chat.events import End, Start
from banyan.chat.markup import Markup
from banyan.chat.scanner import CutOff, Reading, Scanner, Sink


class _Candidate:
    """Reads on from one opener, only to see whether whole calls follow, and nothing else."""

    def __init__(self, rules: CallRules, markup: Markup) -> None:
        self.is_text = False
        self._has_call = False
        self._scanner = Scanner(markup)
        self._emitter = Emitter()
        self._reading = self._read(CallReader(rules, self._scanner, self._emitter))

    def add(self, spelled: str) -> None:
        self._scanner.add(spelled)
        next(self._reading, None)
        self._read_events()

    def finish(self) -> None:
        self._scanner.ended = True
        with suppress(CutOff):
            next(self._reading, None)
        self._emitter.finish()
        self._read_events()
        self.is_text |= not self._has_call

    def _read(self, reader: CallReader) -> Reading[None]:
        yield from reader.group(has_opener=True)
        yield from self._scanner.skip_space()
        self.is_text = True

    def _read_events(self) -> None:
        for event in self._emitter.take():
            if isinstance(event, Start):
                self.is_text |= event.kind != "tool_call"
            elif isinstance(event, End):
                self.is_text |= not event.complete
                self._has_call = True


class CallsInReasoning:
    """Passes reasoning on to `sink`, and holds back the run of calls at its end so far."""

    def __init__(self, rules: CallRules, markup: Markup, sink: Sink) -> None:
        self._rules = rules
        self._markup = markup
        self._sink = sink
        self._held: list[str] = []
        self._candidate: _Candidate | None = None

    def begin(self, spelled_opener: str) -> None:
        self._finish_candidate()
        self._candidate = _Candidate(self._rules, self._markup)
        self.add(spelled_opener)

    def add(self, spelled: str) -> None:
        if self._candidate is None:
            self._sink(self._markup.plain(spelled))
            return
        self._held.append(spelled)
        self._candidate.add(spelled)
        if self._candidate.is_text:
            self._release_as_reasoning()

    def take_calls(self) -> str:
        """The calls with which the reasoning ends, as they are spelled, or ""."""
        self._finish_candidate()
        calls = "".join(self._held)
        self._held = []
        return calls

    def _finish_candidate(self) -> None:
        if self._candidate is not None:
            self._candidate.finish()
            if self._candidate.is_text:
                self._release_as_reasoning()
            self._candidate = None

    def _release_as_reasoning(self) -> None:
        self._sink(self._markup.plain("".join(self._held)))
        self._held = []
        self._candidate = None
