"""top-k, top-p and min-p over whole rows of logits, for processed logprobs. The sampler never builds such rows."""

import torch
from torch import Tensor

NO_TRUNCATION = (0, 1, 0)  # top_k, top_p and min_p
ROWS_AT_ONCE = 16  # sorting a row takes about ten times its memory


def truncate(logits: Tensor, chosen: Tensor, limits: Tensor) -> None:
    """Sets to -inf the logits of the tokens that could not be drawn. Equal logits survive together.

    logits: [rows, vocab] float32, after temperature. limits: [rows, 3] float64, of top_k (0 is off), top_p and min_p.
    """
    for rows, drawn, own_limits in zip(*(tensor.split(ROWS_AT_ONCE) for tensor in (logits, chosen, limits))):
        # The sampler sums in another order, so a token at the very edge may have been drawn all the same.
        floor = torch.minimum(_floor(rows, own_limits), rows.gather(1, drawn.long()[:, None]))
        rows.masked_fill_(rows < floor, -torch.inf)


def _floor(logits: Tensor, limits: Tensor) -> Tensor:
    """Each row's lowest logit that survives, as [rows, 1]."""
    top_k, top_p, min_p = limits.split(1, dim=1)
    ranked = logits.sort(descending=True).values
    best = ranked[:, :1]
    last_of_top_k = torch.where(top_k > 0, top_k.long(), logits.shape[1]) - 1
    in_top_k = ranked >= ranked.gather(1, last_of_top_k)
    mass = ((ranked - best).exp() * in_top_k).cumsum(1, dtype=torch.float64)
    last_of_top_p = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True)
    last = torch.where(top_p < 1, torch.minimum(last_of_top_k, last_of_top_p), last_of_top_k)
    return torch.maximum(ranked.gather(1, last), best + min_p.float().log())
