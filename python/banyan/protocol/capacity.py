"""What a loaded model can do and hold. The runner reports it once, to the scheduler and the front end."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from banyan.protocol.messages import MultimodalItem
from banyan.protocol.sizes import round_up
from banyan.protocol.step_cost import StepCosts

SPARE_PAGES = 2  # on the device beside the pool's: page 0 takes the writes of padding, and the last one stays blank
VERIFIED_TOKENS = 256  # the most drafts in a step: beyond it, each costs as much as a token of its own


def most_logit_rows(slots: int) -> int:
    """The most rows of logits in a step under speculation. Only steps of few requests have drafts, which add rows."""
    return min(slots + VERIFIED_TOKENS, max(slots, 2 * VERIFIED_TOKENS))


class Draft(Struct, frozen=True):
    """A tree that the runner offers to draft. With a depth of 0, it only copies from long matches."""

    nodes: int  # with the root
    depth: int
    width: int
    reach: int  # positions past a slot's length that drafting writes


class DrafterTraits(Struct, frozen=True):
    algorithm: str | None = None
    costs: StepCosts = StepCosts()
    copied_nodes: int = 0  # the length, with its root, of a chain that is copied from a long n-gram match
    recent_tokens: int = 0  # how many tokens of other requests' outputs a slot can hold to draft from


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


ENCODER_KV_UNIT = 64  # attention's ranges of keys start at multiples of this


def encoder_kv_length(tokens: int) -> int:
    """How many positions the encoder KV of so many tokens takes in a slot, ahead of the decoder's text."""
    return round_up(tokens, ENCODER_KV_UNIT)


def encoder_kv_starts(items: Sequence[MultimodalItem]) -> list[int]:
    """Where each image's vectors start in the encoder KV, and where that ends. Adjacent images lie back to back."""
    starts = [0]
    for item, following in zip_longest(items, items[1:]):
        stop = starts[-1] + item.grid[0] * item.grid[1]
        is_adjacent = following is not None and following.start == item.stop
        starts.append(stop if is_adjacent else encoder_kv_length(stop))
    return starts


class EncoderDecoder(Struct, frozen=True):
    """A model whose prompt is its encoder's input."""

    max_tokens: int  # of the prompt, and of the start tokens with the output
    start_ids: tuple[int, ...]  # that the decoder's text begins with


class GroupCapacity(Struct, frozen=True):
    """A cache group: the layers that have one sliding window, or, if `window` is None, the recurrent layers.

    Its unit is the entry: one page's worth of tokens in all its layers, or one state.
    """

    max_entries: int  # a ceiling on its share of the pool
    window: int | None = None
    pages_per_entry: int = 1


class Capacity(Struct, frozen=True):
    """What the loaded model and its KV pool can hold. The scheduler reports it once it is warm."""

    device: str
    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int  # the most that full attention may hold
    max_running_requests: int  # slots, numbered from 0
    drafts: tuple[Draft, ...] = ()  # largest first
    hidden_size: int = 0
    processors: tuple[str, ...] = ()  # the names of the custom logit processors
    spreads_prompts: bool = False  # over decode steps, where a few tokens cost little beside reading the weights
    pooling: Pooling | None = None
    encoder_decoder: EncoderDecoder | None = None
    has_tower: bool = False
    why_text_only: str = ""  # set if the checkpoint has a vision tower that is left out
    crosses_to_images: bool = False  # cross attention: an image is one token, and its vectors become encoder KV
    # If an image's tokens see one another, the most that it has. A step may pass its budget by so many.
    whole_image_tokens: int = 0
    groups: tuple[GroupCapacity, ...] = ()  # those beside full attention, which is group 0
    extra_pages: int = 0  # in the pool beyond `num_pages`, so that the longest request finds its windows and states
    has_full_layers: bool = True  # if not, full attention's pages only name the radix tree's nodes, and take no memory
    host_pages: int = 0  # of the host tier, at most
    ready_host_pages: int = 0  # those whose memory is taken at the start
    disaggregation_mode: str = "null"
    lora_slots: int = 0  # the most adapters in a step
    adapters: tuple[str, ...] = ()  # those loaded at start, whose names are their keys
    stages: int = 1  # of the pipeline, each of which can be busy with a step of its own
    drafter: DrafterTraits = DrafterTraits()
    schedulers: int = 1  # under data-parallel attention. Each has `num_pages` and `max_running_requests`.

    @property
    def pool_pages(self) -> int:
        """The pages that all cache groups draw on. They count from 1, since padding writes to page 0."""
        return self.extra_pages + (self.num_pages if self.has_full_layers else 0)

    @property
    def pool_tokens(self) -> int:
        return self.schedulers * self.num_pages * self.page_size

    @property
    def host_tier_tokens(self) -> int:
        """The host tier's size, at as many tokens to a page as `pool_tokens` counts."""
        return self.pool_tokens * self.host_pages // self.pool_pages

    @property
    def whole_prompts(self) -> bool:
        return self.pooling is not None and self.pooling.whole

    @property
    def max_request_tokens(self) -> int:
        """A request whose prompt and max_tokens sum to no more than this always gets to finish."""
        return min(self.context_length, self.num_pages * self.page_size)
