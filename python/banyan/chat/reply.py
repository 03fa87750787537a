"""The one event stream. Every API reads a Reply, so parsing, usage and cancellation happen here and nowhere else."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from msgspec import Struct

from banyan.chat.conversation import Reasoning, Text, ToolCall
from banyan.chat.events import End, Event, collect
from banyan.chat.parser import ReplyParser
from banyan.frontend.metrics import CallStats
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.protocol.messages import Finish, GenerateRequest, Output, RequestError, TokenLogprob, VersionSpan

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Choice:
    """All that one choice has produced so far. Without a parser it has text and no events."""

    def __init__(self, index: int, prompt_index: int, request: GenerateRequest, parser: ReplyParser | None) -> None:
        self.index = index
        self.prompt_index = prompt_index
        self.request = request
        self.events: list[Event] = []
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob] = []
        self.states = bytearray()  # hidden states, in the form that RequestExtras gives
        self.cached_tokens = self.reasoning_tokens = self.verifications = self.verified_tokens = 0
        self.finish: Finish | None = None
        self.versions: list[VersionSpan] = []  # of the weights, once it has finished
        self._parser = parser
        self._pieces: list[str] = []

    def text(self) -> str:
        """The model's own text, markup included."""
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def blocks(self) -> list[Text | Reasoning | ToolCall]:
        return collect(self.events)

    def finish_reason(self) -> FinishReason:
        assert self.finish is not None and self.finish.reason != "error"
        called = (isinstance(event, End) and event.kind == "tool_call" and event.complete for event in self.events)
        return "tool_calls" if self.finish.reason == "stop" and any(called) else self.finish.reason

    def advance(self, outputs: list[Output]) -> "Update":
        """Takes what has arrived. It is all one Update, so a reader that falls behind has less to send."""
        old_events = len(self.events)
        old_pieces = len(self._pieces)
        old_tokens = len(self.token_ids)
        old_logprobs = len(self.logprobs)
        for output in outputs:
            self._take(output)
        merged = outputs[0]
        if len(outputs) > 1:
            merged = Output(
                merged.id,
                "".join(self._pieces[old_pieces:]),
                self.token_ids[old_tokens:],
                logprobs=self.logprobs[old_logprobs:] or None,
                prompt_logprobs=merged.prompt_logprobs,
                finish=self.finish,
            )
        return Update(self, self.events[old_events:], merged)

    def _take(self, output: Output) -> None:
        self._pieces.append(output.text)
        self.token_ids += output.token_ids
        self.cached_tokens = output.cached_tokens
        self.finish = output.finish
        if output.logprobs:
            self.logprobs += output.logprobs
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs
        if output.states:
            self.states += output.states
        if output.finish is not None:
            self.verifications = output.verifications
            self.verified_tokens = output.verified_tokens
            self.versions = output.versions or []
        parser = self._parser
        if parser is None:
            return
        if output.ends is None:
            events = self._feed(parser, output.text, output.markers, len(output.token_ids))
        else:
            events = self._feed_each_token(parser, output.text, output.markers or [], output.ends)
        if output.finish is not None:
            events = events + parser.finish(at_limit=output.finish.reason != "stop")
        self.events += events

    def _feed(self, parser: ReplyParser, text: str, markers: list[int] | None, tokens: int) -> list[Event]:
        was_reasoning = parser.in_reasoning
        events = parser.feed(text, markers)
        if was_reasoning or parser.in_reasoning:
            self.reasoning_tokens += tokens
        return events

    def _feed_each_token(self, parser: ReplyParser, text: str, markers: list[int], ends: list[int]) -> list[Event]:
        """So that the count of reasoning tokens does not depend on how many tokens arrive together."""
        events = []
        start = 0
        for end in ends:
            inside = markers[bisect_left(markers, start) : bisect_left(markers, end)] if markers else []
            events += self._feed(parser, text[start:end], [offset - start for offset in inside] or None, 1)
            start = end
        return events


class Update(Struct, gc=False):
    """What one choice has added since its last Update. It is the choice's last if `output.finish` is set."""

    choice: Choice
    events: list[Event]
    output: Output  # its text, tokens, logprobs and finish; all else is on the choice


class Reply:
    """A validated request and its choices. Nothing runs until it is entered, and leaving aborts what is left.

        with reply:
            async for updates in reply:
                ...

    Each round has at most one Update for a choice. A failure of the engine is raised as a RequestError.
    """

    def __init__(
        self,
        manager: TokenizerManager,
        prompts: list[list[GenerateRequest]],
        new_parser: Callable[[], ReplyParser] | None = None,
    ) -> None:
        numbered = [(prompt_index, request) for prompt_index, requests in enumerate(prompts) for request in requests]
        self.choices = [
            Choice(index, prompt_index, request, new_parser() if new_parser else None)
            for index, (prompt_index, request) in enumerate(numbered)
        ]
        self.stats = CallStats()
        self.labels: Sequence[str | None] = [None] * len(prompts)  # by prompt: the id that its client knows it by
        self._manager = manager
        self._unfinished = {choice.request.id: choice for choice in self.choices}
        self._first_choices = [self._unfinished[requests[0].id] for requests in prompts]
        self._usage: Usage | None = None  # of this round, since each chunk of each choice may ask for it

    def __enter__(self) -> Self:
        requests = [choice.request for choice in self.choices]
        live = [choice for choice in self.choices if not choice.request.background]
        labels = {choice.request.id: self.labels[choice.prompt_index] for choice in live}
        self._outputs = self._manager.submit(requests, self.stats, labels)
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.release([choice.request for choice in self._unfinished.values()])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Update]:
        if not self._unfinished:
            raise StopAsyncIteration
        by_request: dict[int, list[Output]] = {}
        for output in await self._outputs.take():
            by_request.setdefault(output.id, []).append(output)
        self._usage = None
        updates = []
        for request_id, outputs in by_request.items():
            choice = self._unfinished[request_id]
            finish = outputs[-1].finish
            if finish is not None:
                del self._unfinished[request_id]
                if finish.reason == "error":
                    raise RequestError(finish.message or "The engine failed this request.", status=finish.status)
            updates.append(choice.advance(outputs))
        return updates

    async def complete(self) -> None:
        """Runs every choice to its end."""
        with self:
            async for _ in self:
                pass

    def usage(self) -> Usage:
        self._usage = self._usage or Usage(
            prompt_tokens=sum(len(choice.request.token_ids) for choice in self._first_choices),
            cached_tokens=sum(choice.cached_tokens for choice in self._first_choices),
            completion_tokens=sum(len(choice.token_ids) for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )
        return self._usage
