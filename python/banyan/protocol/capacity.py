"""What a loaded model can do and hold. The runner says so once, and the scheduler and the front rely on it."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from banyan.protocol.messages import MultimodalItem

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


def picture_places(pictures: Sequence[MultimodalItem]) -> list[int]:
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
    def whole_prompts(self) -> bool:
        return self.pooling is not None and self.pooling.whole

    @property
    def max_request_tokens(self) -> int:
        """A request whose prompt and max_tokens sum to no more than this always gets to finish."""
        return min(self.context_length, self.num_pages * self.page_size)
