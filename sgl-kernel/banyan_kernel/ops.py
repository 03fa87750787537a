"""The public operations, other than matmuls and mixtures of experts."""

from collections.abc import Callable

from torch import Tensor

from banyan_kernel.adapters import LoraBank, LoraChoice
from banyan_kernel.devices import kernels_for
from banyan_kernel.fusion import Accumulator, Deferred, Residual, Rope
from banyan_kernel.slots import AcceptRows, Beam, SampleRows, Setting, Slots, StepTokens, Trees

Truncate = Callable[[Tensor, Tensor, Tensor], None]


def expert_terms(x: Tensor, chosen: Tensor, bank: LoraBank, choices: Tensor) -> Tensor:
    """The LoRA deltas, as `Terms` describes them, of each token's adapter for the experts that the token chose."""
    return kernels_for(x).expert_terms(x, chosen, bank, choices)


def add_adapters(x: Tensor, out: Tensor, bank: LoraBank, choices: Tensor, beside: bool = False) -> None:
    """Adds to each row of `out` the LoRA delta of its token's adapter. `choices` is [tokens, len(LoraChoice)].

    For an embedding, x is the token ids. `beside` is as in LoraDelta.
    """
    kernels = kernels_for(x)
    if x.is_floating_point():
        low = kernels.shrink(x, bank, choices, beside)
    else:
        low = bank.down[choices[:, LoraChoice.LORA_SLOT], :, :, :, x].float().contiguous()[None]
    kernels.expand(low, bank, choices, out)


def take_rows(stream: Residual, rows: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """The stream's value at these tokens, or at all of them."""
    if out is None:
        count = len(stream.total) if rows is None else len(rows)
        out = stream.total.new_empty(count, stream.total.shape[1])
    kernels_for(out).take_rows(stream.total, stream.pending, rows, out)
    return out


def add_normed(output: Accumulator, x: Deferred, weight: Tensor, eps: float, scale: Tensor | None = None) -> None:
    """Adds the RMS norm of x to `output`. A `scale` [1] then multiplies all of that, which must be a settled stream."""
    assert x.pending is not None
    kernels = kernels_for(weight)
    if isinstance(output, Residual):
        assert scale is None or output.pending is None
        kernels.add_normed(output.total, x.pending, weight, eps, scale)
        return
    assert scale is None
    if output.pending is None:
        output.defer(kernels.add_normed(None, x.pending, weight, eps, None)[None])
    else:
        kernels.add_normed(output.pending[0], x.pending, weight, eps, None)


def rope_and_store(projected: Tensor, rope: Rope) -> Tensor:
    """Runs the Rope epilogue as a kernel of its own."""
    return kernels_for(projected).rope_and_store(projected[None], rope)


def prepare_tokens(
    slots: Slots, token_slots: Tensor, offsets: Tensor, nodes: Tensor, base: Setting = Setting.LENGTH, lead: int = 0
) -> StepTokens:
    """The tokens that lie `offsets` past their slots' `base`.

    A token's id is that of its node in the slot's tree, or for node 0 that of the slot's text, `lead` tokens later.
    """
    return kernels_for(offsets).prepare_tokens(slots, token_slots, offsets, nodes, base, lead)


def adjust_logits(logits: Tensor, slots: Slots, rows: SampleRows) -> Tensor:
    """The float32 logits that `sample` truncates and draws from: after mask, bias, penalties and temperature."""
    return kernels_for(logits).adjust_logits(logits, slots, rows)


def sample(logits: Tensor, slots: Slots, rows: SampleRows, truncate: Truncate | None = None) -> None:
    """Draws each row's next token into `rows.chosen`. A node's penalties count the drafts above it.

    The order is mask and bias, penalties, temperature, top-k, top-p, min-p, draw. The draw is the argmax of
    the logits plus Gumbel noise hashed from (seed, position, token), so it has no state. `truncate`, given
    the adjusted logits, top-k and top-p, takes over those two steps.
    """
    kernels = kernels_for(logits)
    if truncate is not None:
        logits = kernels.adjust_logits(logits, slots, rows)
        settings = slots.settings.index_select(0, rows.slots)
        top_p = settings[:, Setting.TOP_P].contiguous().view(logits.dtype)
        truncate(logits, settings[:, Setting.TOP_K].contiguous(), top_p)
    kernels.sample(logits, slots, rows, truncate is not None)


def accept(slots: Slots, rows: AcceptRows, chosen: Tensor, mask_rows: Tensor) -> None:
    """Follows each row's tree for as long as a child is its parent's draw, and appends those draws to the slot."""
    kernels_for(chosen).accept(slots, rows, chosen, mask_rows)


def gather_paths(kv: Tensor, slots: Slots, row_slots: Tensor, paths: Tensor) -> None:
    """Moves the KV of the accepted nodes together, in kv [lanes, planes, pages, kv_heads, page_size, head_dim].

    The first two dimensions may have any stride that is a whole number of pages.
    """
    kernels_for(kv).gather_paths(kv, slots, row_slots, paths)


def rescore_shortlist(logits: Tensor, x: Tensor, matrix: Tensor) -> None:
    """Makes some of the rough `logits` of x @ matrix.T exact: the best of each class of token ids modulo SHORTLIST.

    Unlike a top-k, that needs no sort. All three tensors are contiguous, and the vocabulary is a multiple of SHORTLIST.
    """
    kernels_for(logits).rescore_shortlist(logits, x, matrix)


def branch(logits: Tensor, vocabulary: Tensor, slots: Slots, beam: Beam, level: int) -> None:
    """Adds a level to the slots' trees: the likeliest children of the level before, whose logits are given.

    logits is [rows * width, len(vocabulary)], and `vocabulary` has the columns' token ids. At level 0, a row's first
    logits are the root's. A slot that samples is drafted under its own noise, so its likely draw ranks first.
    """
    kernels_for(logits).branch(logits, vocabulary, slots, beam, level)


def prune(grown: Trees, beam: Beam, nodes: int, trees: Trees) -> None:
    """Copies the best of the first `nodes` of `grown` into `trees`, best first, so that any first few are a tree."""
    kernels_for(beam.slots).prune(grown, beam, nodes, trees)


def continue_matches(slots: Slots, row_slots: Tensor, texts: Tensor) -> None:
    """Drafts a chain: what followed the longest, and then the latest, earlier match of the end of the slot's text.

    A row of `texts` ends with the slot's row of tokens. Whatever it has before them is searched too.
    """
    kernels_for(row_slots).continue_matches(slots, row_slots, texts)


def copy_long_matches(slots: Slots, row_slots: Tensor, grown: int, copied: Tensor) -> None:
    """Where the last LONG_MATCH tokens of a slot's text occur earlier, what followed there replaces its tree.

    `copied` gets a 1 for each such row, and a 0 for the others. Those keep their first `grown` nodes, and their other
    nodes become a chain below the last of these, so that any first few nodes are still a tree.
    """
    kernels_for(row_slots).copy_long_matches(slots, row_slots, grown, copied)
