"""Low-rank adapters, one for each token."""

from collections.abc import Iterator

import torch
from torch import Tensor

from banyan_kernel.adapters import Bank


def shrink(x: Tensor, bank: Bank, choices: Tensor, beside: bool = False) -> Tensor:
    """Float32 parts [parts, tokens, bands, pieces, BAND] that sum to x times each token's `down`, in its own bands."""
    low = x.new_empty(1, len(x), *bank.down.shape[1:4], dtype=torch.float32)
    for place, bands, tokens in _users(choices):
        low[0, tokens, :bands] = torch.einsum("ti,bpri->tbpr", x[tokens].float(), bank.down[place, :bands].float())
    return low


def expand(low: Tensor, bank: Bank, choices: Tensor, product: Tensor) -> None:
    """Adds `low` times each token's `up` to the product."""
    for place, bands, tokens in _users(choices):
        pieces = low[:, tokens, :bands].sum(0).to(product.dtype).float().unbind(2)
        ups = bank.up[place, :bands].flatten(0, 1).float().split(list(bank.widths), 1)
        delta = torch.cat([piece.flatten(1) @ up for piece, up in zip(pieces, ups)], 1)
        product[tokens] = (product[tokens] + delta).to(product.dtype)


def expert_terms(x: Tensor, chosen: Tensor, bank: Bank, choices: Tensor) -> Tensor:
    """[picks, outputs]: what each pick's adapter makes of its row of x. Zeros for an expert past the bank's."""
    rows = x.view(len(chosen), -1, x.shape[1]).expand(*chosen.shape, -1)
    terms = x.new_zeros(*chosen.shape, sum(bank.widths))
    for place, bands, tokens in _users(choices):
        for expert in chosen[tokens][chosen[tokens] < bank.down.shape[2]].unique().tolist():
            among, ranks = torch.where(chosen[tokens] == expert)
            picks = tokens.to(x.device)[among], ranks
            down, up = (factor[place, :bands, expert].float() for factor in (bank.down, bank.up))
            low = torch.einsum("ti,bpri->tbpr", rows[picks].float(), down)
            delta = torch.einsum("tbpr,brpo->tpo", low, up.unflatten(2, (len(bank.widths), -1)))
            terms[picks] = delta.flatten(1).to(x.dtype)
    return terms.flatten(0, 1)


def _users(choices: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    users: dict[tuple[int, int], list[int]] = {}
    for token, (place, bands) in enumerate(choices.tolist()):
        users.setdefault((place, bands), []).append(token)
    return ((place, bands, torch.tensor(tokens)) for (place, bands), tokens in users.items() if bands)
