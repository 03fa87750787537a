"""What the processes say to each other.

TokenizerManager -> Scheduler:  Submit, Abort, Command
Scheduler -> Detokenizer:       TokenBatch, one a step
Detokenizer -> TokenizerManager: OutputBatch, one a step
Detokenizer -> Scheduler:       Stop
Scheduler -> TokenizerManager:  EngineTotals, about one a second; a Receipt for each Command

Values are validated before they are sent, so receivers trust them. Every submitted request
gets exactly one Output with a `finish`, and none after it.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from msgspec import Struct


class RequestError(Exception):
    """A request that cannot be served. The message names the limit, and `param` the field."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code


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


class Decoding(Struct, frozen=True, omit_defaults=True):
    """How tokens become text."""

    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    marker_ids: tuple[int, ...] = ()  # tokens that a parser looks for: never skipped, and their places reported
    interval: int = 1  # an Output is sent once it has this many tokens
    stop_after: int = 0  # a stop string that ends within this many tokens does not count


class Constraint(Struct, frozen=True, omit_defaults=True):
    """What the output may be. Reasoning, if the output starts inside it, is free of the grammar."""

    grammar: str | None = None  # in llguidance's form
    reasoning_end: tuple[int, ...] = ()  # the tokens that close the reasoning; empty if there is none
    reasoning_budget: int | None = None  # after this many tokens, `reasoning_end` is forced


class Placement(Struct, frozen=True, array_like=True):
    """Where a picture lies, for a model whose positions have three axes: time, row and column."""

    time: int
    corner: int  # the position of its first row, and of its first column
    shift: int  # the text after it has its tokens' indices plus this


class Picture(Struct, frozen=True, array_like=True):
    """What a vision tower reads as one: an image, a tile of one, or frames of a video. Its vectors replace tokens."""

    start: int
    length: int
    digest: bytes  # of the whole image or video, and of which part this is
    shape: tuple[int, int, int]  # frames, height and width
    pixels: bytes  # [frames, 3, height, width] uint8. Empty if the request before it in its Submit has the same.
    grid: tuple[int, int] = (1, 1)  # rows and columns
    place: Placement | None = None

    @property
    def stop(self) -> int:
        return self.start + self.length


class Hooks(Struct, frozen=True, omit_defaults=True):
    """Where a request reaches into the model. Steps that take or give vectors run eagerly, unless they pool.

    Vectors travel as float32, row after row.
    """

    embeds: bytes = b""  # the prompt, whose token ids then only hold places
    hidden_states: bool = False  # the last layer's, after its norm, for every position that is computed
    processor: str = ""  # one of Capacity.processors
    params: str = "{}"  # the processor's, as JSON
    pooled: bool = False  # it asks for no tokens, and its states are the prompt's one vector
    second_segment: int | None = None  # where a pair's second text begins, for a model that tells them apart
    pictures: tuple[Picture, ...] = ()  # in order


class Span(Struct, frozen=True, array_like=True):
    """Prompt positions whose KV depends on more than the tokens up to them, such as an image's."""

    start: int
    stop: int
    digest: bytes  # of all that they depend on
    whole: bool = False  # its tokens see one another, so one step computes them all, and no hit ends among them


class Handoff(Struct, frozen=True):
    """Where a prompt's KV passes from a prefill server to a decode server."""

    room: str  # the same on both, for this choice alone
    digest: bytes  # of all that the KV is computed from
    host: str = ""  # the prefill server's, as the decode server is told them
    port: int = 0


class GenerateRequest(Struct, frozen=True, omit_defaults=True):
    """One choice of one prompt. `n` choices are `n` requests."""

    id: int  # minted by the server
    token_ids: list[int]
    sampling: Sampling
    decoding: Decoding = Decoding()
    logprobs: Logprobs | None = None
    constraint: Constraint | None = None
    priority: int = 0
    background: bool = False  # yields to every request that is not
    cache_salt: str = ""
    hooks: Hooks | None = None
    handoff: Handoff | None = None
    replica: int | None = None  # the one that it must go to, if any
    spans: tuple[Span, ...] = ()  # in order, none empty and none overlapping
    adapter: str = ""  # a name, for which the scheduler puts the key of the load that has it on arrival


class TokenLogprob(Struct, frozen=True, array_like=True):
    """Finite, and from the raw logits: before masks, penalties and temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    chosen: list[tuple[int, float]]  # for Logprobs.token_ids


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


VERIFIED_TOKENS = 256  # the most drafts in a step: beyond it, each costs as much as a token of its own


class Draft(Struct, frozen=True):
    """A tree that the runner offers to draft. Costs are in plain decode steps."""

    nodes: int  # with the root
    depth: int
    reach: int  # places past a slot's length that drafting writes
    cost: float
    token_cost: float  # of verifying one node


Task = Literal["generate", "embed", "classify"]


class Pooling(Struct, frozen=True):
    """A model that gives one vector for each prompt, and generates nothing."""

    task: Task
    size: int  # of the vector
    whole: bool  # a prompt is computed in one step, and none of it comes from the cache
    normalized: bool = False
    # How the checkpoint wants its texts prepared, and its scores read:
    max_text_tokens: int | None = None  # a longer text is cut
    lowercase: bool = False
    prefix: str = ""
    padding_id: int | None = None  # dropped from a prompt's end
    sigmoid: bool = False  # for a pair's score


PREFACE_UNIT = 64  # attention's ranges of keys start at multiples of this


def preface_places(tokens: int) -> int:
    """The room that so many tokens take before a text that attends across to them."""
    return -(-tokens // PREFACE_UNIT) * PREFACE_UNIT


def picture_places(pictures: Sequence[Picture]) -> list[int]:
    """Where each picture's vectors start in a preface, and where that ends. Adjacent pictures lie back to back."""
    places = [0]
    for picture, after in zip_longest(pictures, pictures[1:]):
        stop = places[-1] + picture.grid[0] * picture.grid[1]
        places.append(stop if after and after.start == picture.stop else preface_places(stop))
    return places


class EncoderDecoder(Struct, frozen=True):
    """A model whose prompt is its encoder's input."""

    max_tokens: int  # of the prompt, and of the start tokens with the output
    start_ids: tuple[int, ...]  # that the decoder's text begins with


class SideGroup(Struct, frozen=True):
    """A pool beside the full group's, for the layers that have one window, or with none for the recurrent layers."""

    num_pages: int  # numbered from 1
    window: int | None = None


class Capacity(Struct, frozen=True):
    """What the loaded model and its KV pool can hold. The scheduler reports it once it is warm."""

    device: str
    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int  # usable pages, numbered from 1: page 0 takes the writes of padding
    max_running_requests: int  # slots, numbered from 0
    drafts: tuple[Draft, ...] = ()  # largest first
    hidden_size: int = 0
    processors: tuple[str, ...] = ()  # the names of the custom logit processors
    weight_bound: bool = False  # whether reading the weights takes most of a decode step
    pooling: Pooling | None = None
    encoder_decoder: EncoderDecoder | None = None
    crosses_to_pictures: bool = False  # a picture is one token, and the vectors of its grid go in a preface
    side_groups: tuple[SideGroup, ...] = ()  # numbered from 1
    adapter_places: int = 0  # the most adapters in a step
    adapters: tuple[str, ...] = ()  # those loaded at start, whose names are their keys
    stages: int = 1  # of the pipeline, each of which can be busy with a step of its own
    schedulers: int = 1  # under data-parallel attention. Each has `num_pages` and `max_running_requests`.

    @property
    def pool_tokens(self) -> int:
        return self.schedulers * self.num_pages * self.page_size

    @property
    def max_request_tokens(self) -> int:
        """A request whose prompt and max_tokens sum to no more than this always gets to finish."""
        return min(self.context_length, self.num_pages * self.page_size)


class Submit(Struct, frozen=True, tag=True):
    requests: list[GenerateRequest]


class Abort(Struct, frozen=True, tag=True):
    ids: list[int]


class Stop(Struct, frozen=True, tag=True):
    """The detokenizer met a stop string and has ended these requests. It is no abort."""

    ids: list[int]


class Flush(Struct, frozen=True, tag=True):
    """Empties the prefix cache."""


class Pause(Struct, frozen=True, tag=True):
    retract: bool  # whether running requests give up their KV, and compute it again when they resume


class Resume(Struct, frozen=True, tag=True):
    pass


class Tune(Struct, frozen=True, tag=True):
    """The settings that can change while the server runs. None leaves one as it is."""

    chunked_prefill_size: int | None = None
    schedule_policy: Literal["fcfs", "lpm"] | None = None
    speculative_num_draft_tokens: int | None = None
    disable_adaptive_speculation: bool | None = None


class StartProfile(Struct, frozen=True, tag=True):
    output_dir: str
    activities: tuple[str, ...] = ("CPU", "GPU")
    num_steps: int | None = None  # in each trace; None records until StopProfile
    start_step: int = 0  # how many steps to let pass first
    by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    pass


class LoadAdapter(Struct, frozen=True, tag=True):
    name: str
    path: str
    pinned: bool = False  # it keeps its place on the device once it has one
    replaces: bool = False
    key: str = ""  # minted by the scheduler, and different for each load


class UnloadAdapter(Struct, frozen=True, tag=True):
    name: str


class ForgetAdapter(Struct, frozen=True, tag=True):
    """For the runner alone: the last request of an unloaded adapter has ended."""

    key: str


class FromDisk(Struct, frozen=True, tag=True):
    path: str
    load_format: str = "auto"


class FromTensors(Struct, frozen=True, tag=True):
    files: list[bytes]  # in the safetensors format


class FromGroup(Struct, frozen=True, tag=True):
    group: str
    tensors: list[tuple[str, str, tuple[int, ...]]]  # the name, dtype and shape of each broadcast


class JoinGroup(Struct, frozen=True, tag=True):
    name: str
    address: str
    port: int
    rank: int  # of the model's first
    size: int
    backend: str
    seconds: float  # to wait for the others, then and at each broadcast


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class ReadWeight(Struct, frozen=True, tag=True):
    name: str
    rows: int


Part = Literal["kv_cache", "weights", "cuda_graph"]


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Its Receipt lists the parts that are now released, as does ResumeMemory's."""

    parts: tuple[Part, ...]


class ResumeMemory(Struct, frozen=True, tag=True):
    parts: tuple[Part, ...]


Update = FromDisk | FromTensors | FromGroup
# Orders that may take many steps. They are done in turn, so their Receipts can come after those of later orders.
Chore = (
    LoadAdapter
    | UnloadAdapter
    | ForgetAdapter
    | Update
    | JoinGroup
    | LeaveGroup
    | ReadWeight
    | ReleaseMemory
    | ResumeMemory
)
Order = Flush | Pause | Resume | Tune | StartProfile | StopProfile | Chore


class Command(Struct, frozen=True, tag=True):
    """Is obeyed between steps, with none in flight."""

    id: int
    order: Order


class Receipt(Struct, frozen=True, tag=True):
    id: int
    text: str
    refused: bool = False
    param: str | None = None


class Opening(Struct, frozen=True, array_like=True):
    """What the detokenizer needs to know about a request, sent with its first Tokens."""

    decoding: Decoding
    prompt_tail: list[int]  # the prompt's last few tokens, which decide the first token's leading space
    cached_tokens: int
    prompt_logprobs: list[TokenLogprob] | None
    admitted: float | None = None  # by time.monotonic, which all processes share


class Tokens(Struct, array_like=True, gc=False):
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


class Output(Struct, array_like=True, gc=False):
    """The next part of a request's output. Tokens past a stop string are dropped, and never counted."""

    id: int
    text: str
    token_ids: list[int]
    cached_tokens: int = 0
    markers: list[int] | None = None  # where in `text` each token of Decoding.marker_ids begins
    logprobs: list[TokenLogprob] | None = None  # one for each of token_ids
    prompt_logprobs: list[TokenLogprob] | None = None  # in the first Output only
    finish: Finish | None = None
    ends: list[int] | None = None  # where in `text` each token ends, if there are several; the last ends with it
    start: tuple[float, float] | None = None  # in the first Output: when it was admitted, and when its first token came
    verifications: int = 0  # so far: steps that verified drafts
    verified_tokens: int = 0  # so far: the tokens that those steps gave
    states: bytes | None = None  # the hidden states since the last Output


class OutputBatch(Struct, frozen=True, tag=True):
    rows: list[Output]
    load: Load
