"""LoRA adapters, one for each token."""

from collections.abc import Iterator

import torch
from torch import Tensor

from banyan_kernel.adapters import LoraBank


def shrink(x: Tensor, bank: LoraBank, choices: Tensor, beside: bool = False) -> Tensor:
    """Float32 parts [parts, tokens, bands, pieces, BAND] that sum to x times each token's `down`, in its own bands."""
    low = x.new_empty(1, len(x), *bank.down.shape[1:4], dtype=torch.float32)
    for lora_slot, bands, tokens in _users(choices):
        low[0, tokens, :bands] = torch.einsum("ti,bpri->tbpr", x[tokens].float(), bank.down[lora_slot, :bands].float())
    return low


def expand(low: Tensor, bank: LoraBank, choices: Tensor, out: Tensor) -> None:
    """Adds `low` times each token's `up` to `out`."""
    for lora_slot, bands, tokens in _users(choices):
        pieces = low[:, tokens, :bands].sum(0).to(out.dtype).float().unbind(2)
        ups = bank.up[lora_slot, :bands].flatten(0, 1).float().split(list(bank.widths), 1)
        delta = torch.cat([piece.flatten(1) @ up for piece, up in zip(pieces, ups)], 1)
        out[tokens] = (out[tokens] + delta).to(out.dtype)


def expert_terms(x: Tensor, chosen: Tensor, bank: LoraBank, choices: Tensor) -> Tensor:
    """[picks, outputs]: each pick's LoRA delta, from its row of x. Zeros for an expert past the bank's."""
    rows = x.view(len(chosen), -1, x.shape[1]).expand(*chosen.shape, -1)
    terms = x.new_zeros(*chosen.shape, sum(bank.widths))
    for lora_slot, bands, tokens in _users(choices):
        for expert in chosen[tokens][chosen[tokens] < bank.down.shape[2]].unique().tolist():
            among, ranks = torch.where(chosen[tokens] == expert)
            picks = tokens.to(x.device)[among], ranks
            down, up = (factor[lora_slot, :bands, expert].float() for factor in (bank.down, bank.up))
            low = torch.einsum("ti,bpri->tbpr", rows[picks].float(), down)
            delta = torch.einsum("tbpr,brpo->tpo", low, up.unflatten(2, (len(bank.widths), -1)))
            terms[picks] = delta.flatten(1).to(x.dtype)
    return terms.flatten(0, 1)


def _users(choices: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """The LoRA slot, the bands and the tokens of each adapter in use."""
    users: dict[tuple[int, int], list[int]] = {}
    for token, (lora_slot, bands) in enumerate(choices.tolist()):
        users.setdefault((lora_slot, bands), []).append(token)
    for (lora_slot, bands), tokens in users.items():
        if bands:
            yield lora_slot, bands, torch.tensor(tokens)
