"""A request as the scheduler sees it."""

import sys
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banyan.cache.keys import TOKEN_BYTES, encode, namespace
from banyan.cache.radix_cache import Node
from banyan.grammar.matcher import GrammarMatcher
from banyan.protocol.messages import Finish, GenerateRequest, MultimodalItem, Opening, Sampling, TokenLogprob, Tokens
from banyan.protocol.plan import EncoderKV, Forced, Tree
from banyan.scheduler.prompt import Prompt

PROMPT_TAIL = 8
LENGTH = Finish("length")
_NO_PROMPT = Prompt([0])  # no request is without a token

# A retracted request has left the batch, and holds its allocation until the step in flight commits.
# A loading one has an allocation, and joins the batch when its KV has arrived from a peer.
Status = Literal["waiting", "loading", "running", "retracted", "finished"]
Tier = tuple[bool, int]  # background, then priority; the lower tier goes first


class Turn(NamedTuple):
    """A request's place in the fair queue."""

    cost: int
    due: int  # by the queue's clock
    overdue_at: int  # once so many requests in all have left the queue, none may pass it
    is_cached: bool  # most of its prompt was, when it came


@dataclass(slots=True)
class Client:
    """Shared by the prompts and choices of one client request."""

    last_due: int = 0


class Request:
    """What outlives retraction: the request's text, its grammar and its place in line."""

    def __init__(
        self,
        source: GenerateRequest,
        tier: Tier,
        arrival: int,
        max_length: int,
        prompt: Prompt,
        encoder_kv: EncoderKV | None,
    ) -> None:
        self.source = source
        self.encoder_kv = encoder_kv
        self.text_start = encoder_kv.length if encoder_kv else 0
        self.namespace = namespace(source.cache_salt, source.adapter)
        self.whole_spans = [span for span in source.spans if span.whole]
        self.tier = tier
        self.arrival = arrival
        self.rank = (tier, arrival)  # the lowest is retracted last
        self.client = Client()
        self.turn: Turn | None = None
        self.first_held_step: int | None = None  # when it first waited, to spare other conversations' pages
        self.was_passed = False  # by others in the queue, while its prefix came back from the host tier
        self.resident_len = sys.maxsize  # its hit on the device before that
        self.own_from = 0  # as in returns.Continued, once it is admitted
        self.ended_as: int | None = None  # its number in Returns, once it has ended
        self.status: Status = "waiting"
        self.prompt = prompt
        self.output: list[int] = []
        self.num_prompt = len(prompt.token_ids)
        self.length = self.num_prompt  # with the output
        self.max_length = min(self.num_prompt + source.sampling.max_tokens, max_length)
        self.stop_ids = frozenset(source.sampling.stop_token_ids)
        self.matcher: GrammarMatcher | None = None
        self.allocation: Allocation | None = None
        self.lora_slot: int | None = None  # where its adapter lies on the device, while it holds that slot
        self.cached_tokens: int | None = None  # the hit at its first admission
        self.admitted: float | None = None  # the time of that, for the metrics alone
        self.prompt_logprobs: list[TokenLogprob] = []
        self.captures_states = bool(source.extras and source.extras.hidden_states)
        # The host has to see each of its steps, so it gets no drafts and never jumps ahead.
        self.stepwise = self.captures_states or bool(source.extras and source.extras.processor)
        self._captured = 0 if self.captures_states else None  # positions, reported or not
        self._states: list[bytes] = []  # those not yet reported
        self._output_key = b""  # as far as it has been asked for
        self._opened = self._has_only_tokens = False

    @property
    def precedence(self) -> tuple[Tier, int]:
        """The lowest has its prompt computed first. Without the fair queue, only the tier tells requests apart."""
        return self.tier, self.turn.due if self.turn else 0

    @property
    def items(self) -> tuple[MultimodalItem, ...]:
        return self.source.extras.items if self.source.extras else ()

    @property
    def called_tool(self) -> bool:
        return any(token in self.output for token in self.source.call_token_ids)

    def is_mostly_cached(self, cached_len: int) -> bool:
        return 2 * cached_len >= self.length

    def tokens(self, start: int, end: int) -> list[int]:
        """Of the prompt followed by the output. The caller may not change them."""
        if start == 0 and end == self.num_prompt:
            return self.prompt.token_ids
        in_output = self.output[max(0, start - self.num_prompt) : max(0, end - self.num_prompt)]
        return self.prompt.token_ids[start:end] + in_output

    def key(self, start: int, end: int) -> bytes:
        """`tokens(start, end)` in the prefix cache's form."""
        in_prompt = self.prompt.key[start * TOKEN_BYTES : end * TOKEN_BYTES]
        if end <= self.num_prompt:
            return in_prompt
        start = max(0, start - self.num_prompt)
        end -= self.num_prompt
        self._output_key += encode(self.output[len(self._output_key) // TOKEN_BYTES : end])
        return in_prompt + self._output_key[start * TOKEN_BYTES : end * TOKEN_BYTES]

    def boundary(self, length: int, unit: int = 1) -> int:
        """The last multiple of `unit` up to `length` that is inside no whole span."""
        length -= length % unit
        for span in reversed(self.whole_spans):
            if span.start < length < span.stop:
                length = span.start - span.start % unit
        return length

    def counted(self, length: int) -> int:
        """How many of the client's tokens lie in the slot's first `length` positions."""
        if self.encoder_kv is None:
            return length
        return len(range(self.encoder_kv.prompt.start, min(self.encoder_kv.prompt.stop, length)))

    def unscored(self) -> range:
        """The positions whose logits are still needed for prompt logprobs."""
        asked = self.source.logprobs
        if asked is None or asked.prompt_start is None:
            return range(0)
        return range(asked.prompt_start - 1 + len(self.prompt_logprobs), self.num_prompt - 1)

    def max_cached(self) -> int:
        """How many tokens the cache may supply. Logits come only from tokens that are computed."""
        unscored = self.unscored()
        most = unscored.start if unscored else self.length - 1
        return most if self._captured is None else min(most, self._captured)

    def capture(self, start: int, states: NDArray[np.float32]) -> None:
        """Keeps the hidden states from position `start` on, but for those that came before a retraction."""
        if self.source.extras and self.source.extras.pooled:  # one vector stands for them all
            self._states = [states.tobytes()]
            return
        assert self._captured is not None and start <= self._captured
        new = states[self._captured - start :]
        self._states.append(new.tobytes())
        self._captured += len(new)

    def append(self, run: list[int], logprobs: list[TokenLogprob] | None) -> Tokens:
        """Takes output tokens in order, up to the first that ends the request."""
        finish = None if run else LENGTH  # only a request for no tokens is given none
        for kept, token in enumerate(run, 1):
            self.output.append(token)
            self.length += 1
            if token in self.stop_ids and len(self.output) > self.source.sampling.min_tokens:
                finish = Finish("stop", token)
            elif self.matcher is not None:
                finish = self.matcher.advance(token)
            if finish is None and self.length >= self.max_length:
                finish = LENGTH
            if finish is not None:
                return self.report(run[:kept], logprobs and logprobs[:kept], finish)
        return self.report(run, logprobs, finish)

    def report(self, run: list[int], logprobs: list[TokenLogprob] | None, finish: Finish | None) -> Tokens:
        if self._has_only_tokens:
            return Tokens(self.source.id, run, logprobs, None, finish)
        states = b"".join(self._states) or None
        self._states = []
        opening = None if self._opened else self._opening()
        self._opened = True
        self._has_only_tokens = not self.captures_states
        return Tokens(self.source.id, run, logprobs, opening, finish, states=states)

    def let_go(self) -> None:
        """Once it has ended without an allocation. A queue keeps it for a while yet, so it drops all that is large."""
        self.source = GenerateRequest(self.source.id, _NO_PROMPT.token_ids, Sampling(0), adapter=self.source.adapter)
        self.prompt = _NO_PROMPT
        self.num_prompt = self.length = len(_NO_PROMPT.token_ids)
        self.output = []
        self.whole_spans = []
        self.matcher = None
        self.prompt_logprobs = []
        self._output_key = b""

    def _opening(self) -> Opening:
        source = self.source
        asked = source.logprobs is not None and source.logprobs.prompt_start is not None
        scored = asked and self.cached_tokens is not None and not self.unscored()
        tail = source.token_ids[max(self.text_start, self.num_prompt - PROMPT_TAIL) :]
        scores = self.prompt_logprobs if scored else None
        return Opening(source.decoding, tail, self.cached_tokens or 0, scores, self.admitted)


@dataclass(eq=False, slots=True, repr=False)
class Allocation:
    """One admission of a request: its slot, its pages of full attention, and how far the device has got."""

    request: Request
    slot: int
    node: Node  # of the radix tree, which it has locked
    # Lengths, in tokens:
    prefill_len: int  # of the request, at admission
    resume_len: int  # where its computing starts: after its prefix hit, or after what a transfer brings
    computed_len: int  # whose KV is committed
    planned_len: int  # with KV once the steps in flight have run: an upper bound if they hold drafts
    reserved_len: int = 0  # that every cache group has room for
    encoded_len: int = 0  # the tower has been run for the images before this
    # Pages:
    pages: list[int] = field(default_factory=list)
    tree_pages: int = 0  # so many leading pages are the tree's, and end at `node`
    pages_sent: int = 0  # so many leading pages are in the device's table
    duplicates: list[int] = field(default_factory=list)  # replaced by the tree's, and not yet freed
    # The step being planned:
    count: int = 0  # its tokens
    drafts: int = 0  # how many of them are drafts
    decoding: bool = False  # each next token comes from the device, where before it came from the host
    forced: Forced | None = None  # output that the device has yet to be told
    # The steps before:
    last_step: int = 0  # the newest that has a row for it
    offer: int | None = None  # what that step drafted for it, among Capacity.drafts
    tree: Tree | None = None  # those drafts, once they are known, if it has a grammar
    copying: bool = False  # a long match gave the newest drafts that the host knows of
    spoiled: bool = False  # a step failed for it, so no KV from that step on may be cached

    @property
    def confirmed_len(self) -> int:
        """The tokens that have committed KV. Accepted drafts past a stop token have KV, and are not among them."""
        return min(self.computed_len, self.request.length)

    @property
    def awaits_transfer(self) -> bool:
        return self.computed_len < self.resume_len

    def take_duplicates(self) -> list[int]:
        duplicates = self.duplicates
        self.duplicates = []
        return duplicates
