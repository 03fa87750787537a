"""What the scheduler and the runner say to each other. Neither imports the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from banyan.protocol.capacity import Capacity
from banyan.protocol.control import AsyncControlRequest, StartProfile
from banyan.protocol.messages import Finish, Logprobs, MultimodalItem, Sampling, TokenLogprob
from banyan.protocol.transfer import KVConnector

TIMED_TOKENS = 512  # in a smaller step, reading the weights hides what the tokens cost
ROUND_TOKENS = 4096  # a round of images that are encoded ahead of their steps ends once it has this many tokens


class CrossAttentionRange(NamedTuple):
    """From position `first` on, a text's cross attention reads the encoder KV at positions start:stop."""

    first: int
    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class EncoderKV:
    """What cross attention reads. It takes the slot's first `length` positions, and the text follows."""

    length: int
    prompt: range  # the positions of the tokens that usage reports as the prompt
    ranges: tuple[CrossAttentionRange, ...]  # each lasts until the next


class StateEntry(IntEnum):
    """The entries of a slot's page table in a recurrent group. Each lists the pages of one state."""

    SOURCE = 0  # the cached checkpoint that the request resumes from
    LIVE = 1  # updated by each of its steps
    CHECKPOINT = 2  # the first of those that a row saves


MAX_CHECKPOINTS_PER_STEP = 2  # for one row
STATE_ENTRIES = StateEntry.CHECKPOINT + MAX_CHECKPOINTS_PER_STEP


class StateRow(NamedTuple):
    """How a row moves its recurrent state. It always ends in LIVE.

    A deferred row verifies drafts, or follows some that are still in flight, so only the device knows how far it
    gets. Its forward pass leaves the state alone, and the accepted tokens are applied after sampling. If it has a
    checkpoint, the count means nothing: the device saves it at the last page's end that those tokens reach, if any.
    """

    source: StateEntry | None  # holds the state before the row's tokens; None at the start of a text
    checkpoints: tuple[int, ...] = ()  # ascending: after so many of the tokens, the next CHECKPOINT entry takes a copy
    deferred: bool = False


@dataclass(frozen=True, slots=True)
class Admission:
    """Resets a slot for a request, new or back from retraction."""

    slot: int
    token_ids: list[int]  # the prompt, then any output so far
    num_prompt: int
    num_cached: int  # tokens whose KV is cached, or made by an Encoding. The slot's first row starts after them.
    sampling: Sampling
    logprobs: Logprobs | None
    embedded: bool = False  # the prompt is vectors, so its token ids mean nothing
    encoder_kv: EncoderKV | None = None
    adapter: str = ""  # as LoadAdapter.key
    lora_slot: int = 0  # where the adapter lies on the device. No other running request has another adapter there.
    recent_outputs: Sequence[int] = ()  # tokens of other requests, which it may draft from


@dataclass(frozen=True, slots=True)
class Encoding:
    """Asks for the part of a row's encoder KV that is not cached, from the encoder's input or from images."""

    row: int
    start: int  # the positions before it are cached
    token_ids: list[int]
    items: list[MultimodalItem]


@dataclass(frozen=True, slots=True)
class PageWrite:
    """Sets a slot's page table in one cache group, from entry `index` on."""

    slot: int
    index: int
    pages: list[int]  # entry after entry, for a group whose entries take several. Page 0 stands for one that is gone.
    group: int = 0  # 0 is full attention, and Capacity.groups follow


@dataclass(frozen=True, slots=True)
class Forced:
    """Output tokens that a grammar dictates. They follow the slot's last sampled token, from `position` on."""

    slot: int
    position: int
    token_ids: list[int]


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks for prompt logprobs: the logits at the row's token `offset + i` score `targets[i]`."""

    row: int
    offset: int
    targets: list[int]


@dataclass(frozen=True, slots=True)
class Embedding:
    """Input embeddings that replace the row's first tokens."""

    row: int
    vectors: bytes  # [tokens, hidden_size] float32


class MultimodalRow(NamedTuple):
    """An image that has tokens in this row. It may begin before the row, and end after it."""

    row: int
    item: MultimodalItem


@dataclass(frozen=True, slots=True)
class Pool:
    """Asks for the vector of the prompt that ends with this row."""

    row: int
    second_segment: int  # where it begins, or the prompt's length


@dataclass(frozen=True, slots=True)
class Processing:
    """A call of a custom processor on the logits of a row that has no drafts."""

    row: int
    name: str
    params: str
    prompt_ids: list[int]
    output_ids: list[int]


@dataclass(frozen=True, slots=True)
class Drafting:
    """Asks for the next step's drafts, at the end of this one."""

    offer: int  # an index into Capacity.drafts
    rows: list[bool]  # whether to draft for each row. A row that drafts has pages for that Draft's reach.
    reported: list[int]  # rows whose trees the host needs


class Tree(NamedTuple):
    """A draft tree's nodes from 1 on. Node 0 is the row's last token, and any first few nodes are a tree too."""

    token_ids: list[int]
    parents: list[int]


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step. After `step`, the first five lists have an entry for each row, and a slot is in at most one row.

    A row computes KV for its slot's next `counts` tokens, and if it `samples`, appends what follows
    them. The device owns the newest tokens and the exact lengths. `starts` is the host's upper bound
    on each row's first position, exact unless drafts are in flight.

    Rows come in the radix tree's order, so the rows under any node are adjacent, and `shared` is how
    many leading tokens a row holds in the same full, committed pages as the row before it.
    """

    step: int
    slots: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[bool]
    shared: list[int]
    # Changes to the slot table:
    admitted: Sequence[Admission] = ()
    page_writes: Sequence[PageWrite] = ()  # applied in order
    forced: Sequence[Forced] = ()
    relayed: Sequence[Forced] = ()  # tokens that a pipeline's last stage drew, for the stages before it
    # Speculation:
    drafts: Sequence[int] = ()  # how many of each row's tokens are drafts; empty if none are
    drafting: Drafting | None = None
    # Recurrent layers:
    state_rows: Sequence[StateRow] = ()  # by row
    # Inputs beside token ids:
    embeddings: Sequence[Embedding] = ()
    multimodal: Sequence[MultimodalRow] = ()  # a row's come in order
    rope_shifts: Sequence[tuple[int, int]] = ()  # slots whose chunks begin after an image, with its Placement.shift
    encodings: Sequence[Encoding] = ()
    # Outputs beside tokens:
    scorings: Sequence[Scoring] = ()
    captures: Sequence[int] = ()  # rows, without drafts, whose hidden states are wanted
    pools: Sequence[Pool] = ()


NO_ROWS = StepPlan(0, [], [], [], [], [])


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """Row `rows[i]` of the logits may choose token t only if bit t % 32 of `bits[i, t // 32]` is set.

    Each row of the plan has a row of logits, followed by one for each of its drafts.
    """

    rows: list[int]
    bits: NDArray[np.int32]  # [len(rows), ceil(vocab_size / 32)]
    barred: list[int] = field(default_factory=list)  # the rows of logits of drafts that may not be accepted


@dataclass(frozen=True, slots=True)
class StepResult:
    step: int
    token_ids: list[list[int]]  # by row: the accepted run, which is empty for a row that does not sample
    logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)  # by row, for slots that ask
    prompt_logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)  # by row, for each Scoring
    trees: dict[int, Tree] = field(default_factory=dict)  # by row, for Drafting.reported
    copied: Sequence[int] = ()  # by row, if the step drafted beside a head: 1 where a long match gave the drafts
    states: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # by row, for StepPlan.captures and pools
    failures: dict[int, Finish] = field(default_factory=dict)  # by row, where a processor or a tower raised
    seconds: float | None = None  # the step's time on a GPU, if it has at least TIMED_TOKENS


class Runner(KVConnector, Protocol):
    """The loop is forward(N + 1), collect() of N, sample() of N + 1, so masks are built while the device works."""

    capacity: Capacity

    def forward(self, plan: StepPlan) -> None:
        """Launches the model and returns without waiting.

        A plan without rows only keeps step with ranks that have some. It is neither sampled nor collected.
        """

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        """Launches sampling for the last forward, and returns without waiting."""

    def collect(self) -> StepResult:
        """Waits for the oldest sampled step. Of a step's calls, only this one waits for the device."""

    def start_encoding(self, items: Sequence[MultimodalItem]) -> None:
        """Names the images that coming steps will need, in place of any that were named before."""

    def continue_encoding(self, seconds: float) -> bool:
        """Runs the vision tower on the named images for about so long, and waits. Returns whether all are done."""

    def start_profile(self, request: StartProfile) -> None:
        """Starts the profiler. Like `stop_profile`, it raises RequestError if it cannot."""

    def stop_profile(self) -> str:
        """Stops the profiler, and returns a message that says what was written."""

    def prepare(self, request: AsyncControlRequest) -> None:
        """Starts, on a thread, the part of a control request that is slow and changes nothing."""

    def is_prepared(self) -> bool: ...

    def check(self, request: AsyncControlRequest) -> None:
        """Waits for `prepare`, and raises RequestError if the request must fail. All ranks check before any acts."""

    def perform(self, request: AsyncControlRequest) -> str:
        """Carries out a checked request. Nothing is running while weights change or memory is released."""
