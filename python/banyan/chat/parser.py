"""Turns a model's output into events, a piece at a time."""

from banyan.chat.events import Delta, End, Event, Start


class Parser:
    """The parser of one choice. Every split of an output gives the same blocks."""

    def __init__(self) -> None:
        self.in_reasoning = False  # whether the text fed so far ends inside reasoning
        self._open = False

    def feed(self, text: str, markers: list[int] | None = None) -> list[Event]:
        """The events that `text` settles. `markers` is Output.markers."""
        if not text:
            return []
        events: list[Event] = [] if self._open else [Start(0, "text")]
        self._open = True
        return [*events, Delta(0, "text", text)]

    def finish(self) -> list[Event]:
        """The remaining events, once the output has ended for any reason."""
        return [End(0, "text")] if self._open else []
