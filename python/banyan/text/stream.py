"""Turns one request's tokens into text. Text that has been sent is final, and never holds part of a stop string."""

import time
from codecs import utf_8_decode

from banyan.protocol.messages import Finish, Opening, Output, TokenLogprob, Tokens, VersionSpan
from banyan.text.stop_regex import StopSearch, TooSlow
from banyan.text.vocabulary import Vocabulary

SLOW_REGEX = Finish("error", message="`stop_regex` takes too long to search this output. Simplify it.", status=400)


class TextStream:
    """An incremental detokenizer: `push` takes each step's tokens, and `take` gives what has built up as an Output."""

    def __init__(self, request_id: int, opening: Opening, vocabulary: Vocabulary, weight_version: str) -> None:
        self.finish: Finish | None = None
        self._id = request_id
        self._vocabulary = vocabulary
        self._settings = opening.decoding
        self._marker_ids = frozenset(self._settings.marker_ids)
        self._skipped_ids = vocabulary.special_ids if self._settings.skip_special_tokens else frozenset()
        self._stop_initials = frozenset(stop[0] for stop in self._settings.stop)
        self._cached_tokens = opening.cached_tokens
        self._prompt_logprobs = opening.prompt_logprobs
        self._opens_text = self._skipped_ids.issuperset(opening.prompt_tail)  # no text precedes the next token
        self._start = (opening.admitted, time.monotonic()) if opening.admitted else None
        self._count = 0  # tokens decoded so far
        self._verifications = 0
        self._verified_tokens = 0
        self._hidden_tokens = 0  # a stop token that has no text, and so is not in `_count`
        self._version = weight_version
        self._earlier_versions: list[VersionSpan] = []
        self._partial = b""  # the first bytes of a character
        self._held = ""  # the end of the text, while it could still become a stop string

        # What the next Output carries. Markers are spans of `_parts` joined, followed by `_held`.
        self._parts: list[str] = []
        self._length = 0
        self._markers: list[tuple[int, int]] = []
        self._token_ids: list[int] = []
        self._ends: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._states: list[bytes] = []

    def push(self, row: Tokens) -> bool:
        """Takes a step's tokens, up to any stop string. Returns whether an Output is due."""
        finish = row.finish
        token_ids = row.token_ids
        ends_with_stop_token = finish is not None and isinstance(finish.matched, int)
        shown = token_ids[:-1] if ends_with_stop_token and not self._settings.keep_stop else token_ids
        for index, token_id in enumerate(shown):
            self._count += 1
            self._add(self._decode(token_id))
            self._ends.append(self._length)
            if self.finish:
                token_ids = token_ids[: index + 1]
                break
        self._token_ids += token_ids
        if row.verified:
            self._verifications += 1
            self._verified_tokens += len(token_ids)
        if row.logprobs:
            self._logprobs += row.logprobs[: len(token_ids)]
        if row.states:
            self._states.append(row.states)
        if finish and not self.finish:
            self._hidden_tokens = len(token_ids) - len(shown)
            self._add(self._partial.decode(errors="replace"))
            self._release(len(self._held))
            self.finish = self.finish or finish
        return self.finish is not None or self._settings.interval <= len(self._token_ids)

    @property
    def holds_tokens(self) -> bool:
        return bool(self._token_ids)

    def change_weights(self, version: str) -> None:
        self._earlier_versions = self._version_spans()
        self._version = version

    def take(self) -> Output:
        text = "".join(self._parts)
        output = Output(self._id, text, self._token_ids, self._cached_tokens, finish=self.finish)
        if self._verifications:
            output.verifications = self._verifications
            output.verified_tokens = self._verified_tokens
        if len(self._token_ids) > 1:
            output.ends = [*self._ends[: len(self._token_ids) - 1], len(text)]
        self._parts = []
        self._length = 0
        self._token_ids = []
        self._ends = []
        if self._markers:
            sent = len(text)
            output.markers = [start for start, end in self._markers if end <= sent]
            self._markers = [(start - sent, end - sent) for start, end in self._markers if end > sent]
        if self._logprobs:
            output.logprobs = self._logprobs
            self._logprobs = []
        if self._states:
            output.states = b"".join(self._states)
            self._states = []
        if self._prompt_logprobs is not None:
            output.prompt_logprobs = self._prompt_logprobs
            self._prompt_logprobs = None
        if self._start is not None:
            output.start = self._start
            self._start = None
        if self.finish is not None:
            output.versions = self._version_spans() or [VersionSpan(self._version, 0, 0)]
        return output

    def _version_spans(self) -> list[VersionSpan]:
        """Which weights made each of the tokens so far. No span is empty, and adjacent spans differ in version."""
        spans = self._earlier_versions
        start = spans[-1].end if spans else 0
        end = self._count + self._hidden_tokens
        if start == end:
            return spans
        if spans and spans[-1].version == self._version:
            return [*spans[:-1], VersionSpan(self._version, spans[-1].start, end)]
        return [*spans, VersionSpan(self._version, start, end)]

    def _decode(self, token_id: int) -> str:
        if token_id in self._marker_ids:
            broken = self._partial.decode(errors="replace")
            marker = self._vocabulary.text(token_id)
            start = self._length + len(self._held) + len(broken)
            self._markers.append((start, start + len(marker)))
            self._partial = b""
            self._opens_text = False
            return broken + marker
        if token_id in self._skipped_ids:
            return ""
        if self._opens_text:
            data = self._vocabulary.opening(token_id)
            self._opens_text = False
        else:
            data = self._partial + self._vocabulary[token_id]
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def _add(self, text: str) -> None:
        """Appends a token's text. It finishes at a stop string, and holds back what could still become one."""
        if not self._stop_initials or (not self._held and self._stop_initials.isdisjoint(text)):
            self._parts.append(text)
            self._length += len(text)
            return
        seen = len(self._held)
        self._held += text
        found = []
        for stop in self._settings.stop:
            start = self._held.find(stop, max(0, seen - len(stop) + 1))  # a match has to end in the new text
            if start >= 0:
                found.append((start + len(stop), start, stop))
        if found and self._count > self._settings.stop_after:
            end, start, stop = min(found)
            self._release(end if self._settings.keep_stop else start)
            self.finish = Finish("stop", stop)
            return
        safe = self._length + self._unfinished_start(self._held)
        if self._markers:  # a parser gets each marker whole
            safe = next((start for start, end in self._markers if start < safe < end), safe)
        self._release(safe - self._length)

    def _unfinished_start(self, text: str) -> int:
        """Where the longest ending of `text` begins that more text could turn into a stop string.

        What lies before it is released, so each character is passed over once, however long the stops are.
        """
        for start, character in enumerate(text):
            if character in self._stop_initials:
                ending = text[start:]
                if any(stop.startswith(ending) and stop != ending for stop in self._settings.stop):
                    return start
        return len(text)

    def _release(self, count: int) -> None:
        """Moves the first `count` characters that are held back into the next Output."""
        self._parts.append(self._held[:count])
        self._length += count
        self._held = self._held[count:]


class RegexTextStream(TextStream):
    """Also ends after a match of `stop_regex`. The match stays in the text, so nothing is held back for it."""

    def __init__(self, request_id: int, opening: Opening, vocabulary: Vocabulary, weight_version: str) -> None:
        super().__init__(request_id, opening, vocabulary, weight_version)
        self._search = StopSearch(opening.decoding.stop_regex)

    def _add(self, text: str) -> None:
        try:
            match = self._search.feed(text) if text else None
        except TooSlow:
            self.finish = SLOW_REGEX
            return
        if match is None or self._count <= self._settings.stop_after:
            super()._add(text)
            return
        super()._add(match.kept)
        if self.finish is None:  # a stop string that ends first wins
            self._release(len(self._held))
            self.finish = Finish("stop", match.pattern)


def open_stream(request_id: int, opening: Opening, vocabulary: Vocabulary, weight_version: str) -> TextStream:
    kind = RegexTextStream if opening.decoding.stop_regex else TextStream
    return kind(request_id, opening, vocabulary, weight_version)
