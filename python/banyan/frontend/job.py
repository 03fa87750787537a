"""What every API asks of the TokenizerManager. The values have the right types, and are otherwise unchecked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from banyan.protocol.messages import Constraint, Logprobs, RequestExtras


@dataclass(frozen=True)
class Bounds:
    """The values that the validator lets a field have."""

    lowest: float
    highest: float


class SamplingOptions(BaseModel):
    """The sampling fields of every API's body. None takes the server's default.

    A field with Bounds goes to the field of Sampling that has its name, whose default is its neutral value.
    """

    temperature: Annotated[float | None, Bounds(0, 100)] = None
    top_k: Annotated[int | None, Bounds(-1, 2**63 - 1)] = None
    top_p: Annotated[float | None, Bounds(0, 1)] = None
    min_p: Annotated[float | None, Bounds(0, 1)] = None
    frequency_penalty: Annotated[float | None, Bounds(-2, 2)] = None
    presence_penalty: Annotated[float | None, Bounds(-2, 2)] = None
    repetition_penalty: Annotated[float | None, Bounds(0.01, 2)] = None
    seed: int | None = None
    logit_bias: dict[str, float] = Field(default={}, fail_fast=True)  # by token id, in decimal
    allowed_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    bad_words: list[str] = Field(default=[], fail_fast=True)


BOUNDS = {
    name: note
    for name, declared in SamplingOptions.model_fields.items()
    for note in declared.metadata
    if isinstance(note, Bounds)
}


@dataclass(frozen=True, slots=True)
class Truncation:
    """vLLM's `truncate_prompt_tokens` and `truncation_side`."""

    tokens: int  # -1 is as many as leave room for the output
    side: Literal["left", "right"]  # the end that is dropped


@dataclass(frozen=True, slots=True)
class Bootstrap:
    """What a router sends to a prefill server and a decode server alike, for all the prompts of a body."""

    rooms: Sequence[int]
    hosts: Sequence[str | None]
    ports: Sequence[int | None]


@dataclass(frozen=True, slots=True)
class Options:
    """All that a request asks for beside its prompt, in one spelling for every API."""

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    n: int = 1
    max_tokens: int | None = None  # refused if it does not fit
    default_max_tokens: int | None = None  # cut to fit; None is all the room there is
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_regex: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    keep_stop: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_interval: int | None = None
    logprobs: Logprobs | None = None
    priority: int = 0
    cache_salt: str = ""
    adapter: str = ""  # the name of a loaded LoRA adapter
    extras: RequestExtras | None = None  # with `embeds`, the prompt is as many zeros as there are vectors
    bootstrap: Bootstrap | None = None
    replica: int | None = None  # the data-parallel rank, if a router has chosen it
    is_chat: bool = False  # then `max_tokens` is lowered to fit, since agents ask for a large constant
    truncates: bool = True  # whether --allow-auto-truncate may cut the prompt
    truncation: Truncation | None = None
    # What the API calls a field, for errors, where it differs. Keys are the fields here and in SamplingOptions,
    # and "prompt", "top_logprobs", "token_ids_logprob" and "logprob_start".
    names: Mapping[str, str] = field(default_factory=dict)

    def name(self, field_name: str) -> str:
        return self.names.get(field_name, field_name)


# The options of an embedding or classification request. Its seed and penalty are set so that it draws nothing from
# --random-seed, and takes no penalty from the checkpoint's defaults.
POOLED = Options(
    SamplingOptions(seed=0, repetition_penalty=1), max_tokens=0, extras=RequestExtras(pooled=True), truncates=False
)


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, which gets `options.n` choices."""

    prompt: str | list[int]
    options: Options
    add_special_tokens: bool = True
    constraint: Constraint | None = None
    marker_ids: tuple[int, ...] = ()  # special tokens that the reply's parser reads, such as <tool_call>
    history: Callable[[], list[int]] | None = None  # gives a session's tokens, which go before the prompt
    preamble_tokens: int = 0  # of a chat: about how many lead up to its first user message
    call_token_ids: tuple[int, ...] = ()  # of a chat with tools: the markers that only a call has
