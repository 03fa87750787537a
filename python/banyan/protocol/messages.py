"""What the processes say to each other.

TokenizerManager -> Scheduler:  Submit, Abort, and control.ControlMessage
Scheduler -> Detokenizer:       TokenBatch, one a step
Detokenizer -> TokenizerManager: OutputBatch, one a step
Detokenizer -> Scheduler:       Stop
Scheduler -> TokenizerManager:  EngineTotals, about one a second; a ControlReply for each ControlMessage

Values are validated before they are sent, so receivers trust them. Every submitted request
gets exactly one Output with a `finish`, and none after it.
"""

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from banyan.settings.config import LogprobsMode

# The most tokens that a chat template adds to open the reply. The next turn's prompt may render them differently.
GENERATION_PROMPT_TOKENS = 16
SUBMIT_TOKENS = 1 << 17  # a Submit that holds this many tokens takes no further prompt


class RequestError(Exception):
    """A request that cannot be served. The message names the limit, and `param` the field."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen, and when to stop choosing."""

    max_tokens: int  # 0 only computes the prompt
    min_tokens: int = 0  # stop tokens are barred until the output has this many
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**63), and different for each choice of a request
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # holds the EOS ids, unless the request ignores them


class Logprobs(Struct, frozen=True, omit_defaults=True):
    """Which log-probabilities to report, beside that of each output token."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    prompt_start: int | None = None  # prompt tokens from this index (at least 1) on are scored too
    mode: LogprobsMode = "raw_logprobs"  # a prompt's tokens are not sampled, so they are never processed
    ranked: bool = False

    @property
    def width(self) -> int:
        """How many values are reported for one position."""
        return 1 + self.top + len(self.token_ids)


class DetokenizerSettings(Struct, frozen=True, omit_defaults=True):
    """How tokens become text."""

    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    marker_ids: tuple[int, ...] = ()  # tokens that a parser looks for: never skipped, and their offsets reported
    interval: int = 1  # an Output is sent once it has this many tokens
    stop_after: int = 0  # a stop string that ends within this many tokens does not count
    streamed: bool = True  # if not, Outputs also come by the clock, so that the metrics keep up
    stop_regex: tuple[str, ...] = ()  # a match stays in the text


class Constraint(Struct, frozen=True, omit_defaults=True):
    """What the output may be. Reasoning, if the output starts inside it, is free of the grammar."""

    grammar: str | None = None  # in llguidance's form
    reasoning_end: tuple[int, ...] = ()  # the tokens that close the reasoning; empty if there is none
    reasoning_budget: int | None = None  # after this many tokens, `reasoning_end` is forced
    # These two hold in the reasoning too:
    allowed_tokens: bytes = b""  # a bit for each token, the lowest first. Empty if there is no filter.
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of two tokens or more that the output may not have

    @property
    def bad_word_tokens(self) -> int:
        return sum(map(len, self.bad_words))


class Placement(Struct, frozen=True, array_like=True):
    """A multimodal item's positions under M-RoPE, which has three axes: time, row and column."""

    time: int
    corner: int  # the position of its first row, and of its first column
    shift: int  # the text after it has its tokens' indices plus this


class MultimodalItem(Struct, frozen=True, array_like=True):
    """What a vision tower reads as one: an image, a tile of one, or frames of a video. Its vectors replace tokens."""

    start: int
    length: int
    digest: bytes  # of the whole image or video, and of which part this is
    shape: tuple[int, int, int]  # frames, height and width
    pixels: bytes  # [frames, 3, height, width] uint8
    grid: tuple[int, int] = (1, 1)  # rows and columns
    placement: Placement | None = None
    row_gap: int = 0  # tokens of text between two rows of its grid, which count towards its length

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def num_vectors(self) -> int:
        return self.length - self.row_gap * (self.grid[0] - 1)

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """For each unbroken run of its vectors within positions start:stop, its first position and which vectors."""
        rows, columns = self.grid if self.row_gap else (1, self.length)
        for row in range(rows):
            row_start = self.start + row * (columns + self.row_gap)
            reached = range(max(start, row_start), min(stop, row_start + columns))
            if reached:
                first_vector = row * columns + reached.start - row_start
                yield reached.start, slice(first_vector, first_vector + len(reached))


class RequestExtras(Struct, frozen=True, omit_defaults=True):
    """A request's inputs and outputs beside tokens. Steps that take or give vectors run eagerly, unless they pool.

    Vectors travel as float32, row after row.
    """

    embeds: bytes = b""  # the prompt, whose token ids are then placeholders
    hidden_states: bool = False  # the last layer's, after its norm, for every position that is computed
    processor: str = ""  # one of Capacity.processors
    params: str = "{}"  # the processor's, as JSON
    pooled: bool = False  # it asks for no tokens, and its states are the prompt's one vector
    second_segment: int | None = None  # where a pair's second text begins, for a model that tells them apart
    items: tuple[MultimodalItem, ...] = ()  # in order


class Span(Struct, frozen=True, array_like=True):
    """Prompt positions whose KV depends on more than the tokens up to them, such as an image's."""

    start: int
    stop: int
    digest: bytes  # of all that they depend on
    whole: bool = False  # its tokens see one another, so one step computes them all, and no hit ends among them


class Handoff(Struct, frozen=True):
    """Where a prompt's KV passes from a prefill server to a decode server."""

    room: str  # SGLang's bootstrap room: the same on both servers, and unique to this choice
    digest: bytes  # of all that the KV is computed from
    host: str = ""  # with `port`, where the decode server finds the prefill server
    port: int = 0


class GenerateRequest(Struct, frozen=True, omit_defaults=True):
    """One choice of one prompt. `n` choices are `n` requests."""

    id: int  # minted by the server
    token_ids: list[int]
    sampling: Sampling
    decoding: DetokenizerSettings = DetokenizerSettings()
    logprobs: Logprobs | None = None
    constraint: Constraint | None = None
    priority: int = 0
    background: bool = False  # yields to every request that is not
    cache_salt: str = ""
    extras: RequestExtras | None = None
    handoff: Handoff | None = None
    replica: int | None = None  # the data-parallel replica that it must go to, if any
    spans: tuple[Span, ...] = ()  # in order, none empty and none overlapping
    adapter: str = ""  # a LoRA adapter's name. On arrival, the scheduler replaces it with the key of that load.
    branch_points: tuple[int, ...] = ()  # lengths of the prompt after which later prompts are likely to part from it
    call_token_ids: tuple[int, ...] = ()  # an output that has one of these calls a tool, so its conversation will go on


PAIR = struct.Struct("if")  # a token id and its logprob


class TokenLogprob(Struct, frozen=True, array_like=True, gc=False):
    """One position's logprobs. The values are finite, and of the kind that Logprobs.mode names.

    A request may have millions of alternatives, so they stay packed until the reply is written.
    """

    token_id: int
    logprob: float
    packed_top: bytes = b""
    packed_chosen: bytes = b""  # for Logprobs.token_ids
    rank: int = 0  # among all tokens, from 1, if Logprobs.ranked

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(PAIR.iter_unpack(self.packed_top))

    @property
    def chosen(self) -> list[tuple[int, float]]:
        return list(PAIR.iter_unpack(self.packed_chosen))


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the stop token or string
    message: str | None = None  # for an error, as is its HTTP status
    status: int = 500


class Load(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # KV that cannot be evicted
    waiting_tokens: int = 0


class EngineTotals(Struct, frozen=True, tag=True):
    """The metrics that only the scheduler knows."""

    retractions: int = 0
    compiling: int = 0  # requests that wait for their grammars
    verifications: int = 0
    drafted_tokens: int = 0
    verified_tokens: int = 0  # the drafts accepted, and one more for each verification
    resident_tokens: int = 0  # prompt tokens that were cached on the device
    restored_tokens: int = 0  # prompt tokens that came back from the host tier
    recomputed_tokens: int = 0  # prompt tokens that were computed again, having been evicted


class Sibling(Struct, frozen=True, array_like=True):
    """How a request differs from the one before it, when it is another choice or prompt of the same HTTP body."""

    id: int
    seed: int
    handoff: Handoff | None
    token_ids: list[int] | None  # None if they are the same

    def after(self, previous: GenerateRequest) -> GenerateRequest:
        return replace(
            previous,
            id=self.id,
            token_ids=previous.token_ids if self.token_ids is None else self.token_ids,
            sampling=replace(previous.sampling, seed=self.seed),
            handoff=self.handoff,
        )


class Submit(Struct, frozen=True, tag=True):
    """What requests have in common, such as a prompt or a grammar, travels once, and the scheduler holds it once."""

    requests: list[GenerateRequest]
    siblings: dict[int, list[Sibling]] = {}  # by the id of the one of `requests` that they follow
    continues: bool = False  # its requests have the same client as those of the Submit before

    @classmethod
    def pack(cls, requests: list[GenerateRequest]) -> Iterator[Self]:
        """One client's requests, in parts that are small enough for the scheduler to take between two steps."""
        submit = cls(requests[:1])
        tokens = sum(map(_tokens_sent, requests[:1]))
        for previous, request in pairwise(requests):
            own_ids = None if request.token_ids is previous.token_ids else request.token_ids
            sibling = Sibling(request.id, request.sampling.seed, request.handoff, own_ids)
            if own_ids is not None and tokens >= SUBMIT_TOKENS:
                yield submit
                submit = cls([request], continues=True)
                tokens = _tokens_sent(request)
            elif sibling.after(previous) == request:
                submit.siblings.setdefault(submit.requests[-1].id, []).append(sibling)
                tokens += len(own_ids or ())
            else:
                submit.requests.append(request)
                tokens += _tokens_sent(request)
        yield submit

    def unpack(self) -> Iterator[GenerateRequest]:
        for request in self.requests:
            yield request
            for sibling in self.siblings.get(request.id, ()):
                request = sibling.after(request)
                yield request


def _tokens_sent(request: GenerateRequest) -> int:
    return len(request.token_ids) + (request.constraint.bad_word_tokens if request.constraint else 0)


class Abort(Struct, frozen=True, tag=True):
    ids: list[int]


class Stop(Struct, frozen=True, tag=True):
    """The detokenizer met a stop string and has ended these requests. It is no abort."""

    ids: list[int]


class Opening(Struct, frozen=True, array_like=True):
    """What the detokenizer needs to know about a request, sent with its first Tokens."""

    decoding: DetokenizerSettings
    prompt_tail: list[int]  # the prompt's last few tokens, which decide the first token's leading space
    cached_tokens: int
    prompt_logprobs: list[TokenLogprob] | None
    admitted: float | None = None  # by time.monotonic, which all processes share


class Tokens(Struct, array_like=True, gc=False):
    """What one step gave one request."""

    id: int
    token_ids: list[int]  # ends with the stop token, if one was met
    logprobs: list[TokenLogprob] | None = None
    opening: Opening | None = None
    finish: Finish | None = None
    verified: bool = False  # whether they come from a step that verified drafts
    states: bytes | None = None  # the hidden states since the last Tokens


class TokenBatch(Struct, frozen=True, tag=True):
    rows: list[Tokens]
    load: Load
    next_version: str | None = None  # the weights' new name, which holds for the tokens of later batches


class VersionSpan(Struct, frozen=True):
    """The output tokens from `start` up to `end` were made under this version of the weights."""

    version: str
    start: int
    end: int


class Output(Struct, array_like=True, gc=False):
    """The next part of a request's output. Tokens past a stop string are dropped, and never counted."""

    id: int
    text: str
    token_ids: list[int]
    cached_tokens: int = 0
    markers: list[int] | None = None  # where in `text` each token of DetokenizerSettings.marker_ids begins
    logprobs: list[TokenLogprob] | None = None  # one for each of token_ids
    prompt_logprobs: list[TokenLogprob] | None = None  # in the first Output only
    finish: Finish | None = None
    ends: list[int] | None = None  # where in `text` each token ends, if there are several; the last ends with it
    start: tuple[float, float] | None = None  # in the first Output: when it was admitted, and when its first token came
    verifications: int = 0  # so far: steps that verified drafts
    verified_tokens: int = 0  # so far: the tokens that those steps gave
    states: bytes | None = None  # the hidden states since the last Output
    versions: list[VersionSpan] | None = None  # in the last Output: at least one, in order and without gaps


class OutputBatch(Struct, frozen=True, tag=True):
    rows: list[Output]
    load: Load
