"""Log-probabilities, or under --logprobs-mode the logits themselves."""

import numpy as np
import torch
from torch import Tensor

from banyan.protocol.messages import Logprobs, TokenLogprob
from banyan.runner.host_copies import download, upload

IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI reports


class Scores:
    """The logprob of `targets[i]` under `logits[i]`, with what `wanted[i]` asks for, on their way to the host."""

    def __init__(self, logits: Tensor, targets: Tensor, wanted: list[Logprobs]) -> None:
        self._wanted = wanted
        values = _values(logits.float(), wanted)
        own = values.gather(1, targets.long()[:, None])
        top = values.topk(min(max(asked.top for asked in wanted), logits.shape[1]))
        named = upload(_named_ids(wanted), logits.device)
        self._targets = download(targets)
        self._own = download(own[:, 0])
        self._top = download(top.indices), download(top.values)
        self._named = download(values.gather(1, named))
        self._ranks = None
        if any(asked.ranked for asked in wanted):
            self._ranks = download((values > own).sum(1, dtype=torch.int32) + 1)

    def read(self) -> list[TokenLogprob]:
        """Call it once the step has finished."""
        top = _pairs(*(column.numpy() for column in self._top))
        named = _pairs(_named_ids(self._wanted), self._named.numpy())
        ranks = [0] * len(self._wanted) if self._ranks is None else self._ranks.tolist()
        rows = zip(self._wanted, self._targets.tolist(), self._own.tolist(), ranks)
        return [
            TokenLogprob(
                token_id,
                logprob,
                packed_top=top[row, : asked.top].tobytes(),
                packed_chosen=named[row, : len(asked.token_ids)].tobytes(),
                rank=rank if asked.ranked else 0,
            )
            for row, (asked, token_id, logprob, rank) in enumerate(rows)
        ]


def _values(logits: Tensor, wanted: list[Logprobs]) -> Tensor:
    values = logits.log_softmax(-1)
    wants_logits = np.array([asked.mode.endswith("logits") for asked in wanted], np.int32)
    if wants_logits.any():
        values = torch.where(upload(wants_logits, logits.device)[:, None] > 0, logits, values)
    return values.nan_to_num_(nan=IMPOSSIBLE).clamp_(min=IMPOSSIBLE)


def _named_ids(wanted: list[Logprobs]) -> np.ndarray:
    named = np.zeros((len(wanted), max(len(asked.token_ids) for asked in wanted)), np.int64)
    for row, asked in zip(named, wanted):
        row[: len(asked.token_ids)] = asked.token_ids
    return named


def _pairs(token_ids: np.ndarray, logprobs: np.ndarray) -> np.ndarray:
    """Laid out as messages.PAIR."""
    pairs = np.empty(token_ids.shape, [("token_id", np.int32), ("logprob", np.float32)])
    pairs["token_id"] = token_ids
    pairs["logprob"] = logprobs
    return pairs
