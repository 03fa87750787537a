"""Turns what the parser reads into Start, Delta and End events, and drops the whitespace around markup."""

from banyan.chat.events import Delta, End, Event, Kind, Start

_SPACE = " \t\r\n"


class Emitter:
    def __init__(self) -> None:
        self.kind: Kind | None = None  # of the open block
        self._index = -1
        self._has_text = False
        self._events: list[Event] = []
        self._pieces: list[str] = []  # of the next Delta
        self._space: list[str] = []  # held until it is known whether text or markup follows

    def take(self) -> list[Event]:
        self._flush()
        events = self._events
        self._events = []
        return events

    def start_call(self, call_id: str, name: str) -> None:
        self.end()
        self._start("tool_call", call_id, name)

    def arguments(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def verbatim(self, text: str, kind: Kind = "text") -> None:
        """Text that is sent as it is, after any whitespace that was held."""
        if self.kind != kind:
            self._start(kind)
            if kind == "text":
                if self._has_text:  # clients join the text blocks of a reply
                    self._space.insert(0, "\n\n")
                self._has_text = True
        if self._space:
            self._pieces += self._space
            self._space = []
        self._pieces.append(text)

    def prose(self, text: str, kind: Kind = "text") -> None:
        """Text whose last whitespace is dropped if markup follows."""
        body = text.rstrip(_SPACE)
        if body:
            self.verbatim(body, kind)
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def end(self, complete: bool = True) -> None:
        self._space = []
        if self.kind:
            self._flush()
            self._events.append(End(self._index, self.kind, complete))
            self.kind = None

    def finish(self) -> None:
        """A call that is still open was cut off."""
        if self._space and (self.kind == "text" or self._index < 0):
            self.verbatim(self._space.pop())
        self.end(self.kind != "tool_call")

    def _start(self, kind: Kind, call_id: str = "", name: str = "") -> None:
        self._index += 1
        self.kind = kind
        self._events.append(Start(self._index, kind, call_id, name))

    def _flush(self) -> None:
        if self._pieces and self.kind:
            self._events.append(Delta(self._index, self.kind, "".join(self._pieces)))
            self._pieces = []
