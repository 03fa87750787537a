"""Log-probabilities, from the raw logits."""

import numpy as np
from torch import Tensor

from banyan.protocol.messages import Logprobs, TokenLogprob
from banyan.runner.host_copies import download, upload

IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI reports


class Scores:
    """The logprob of `targets[i]` under `logits[i]`, with what `wanted[i]` asks for, on their way to the host."""

    def __init__(self, logits: Tensor, targets: Tensor, wanted: list[Logprobs]) -> None:
        logprobs = logits.float().log_softmax(-1).nan_to_num_(nan=IMPOSSIBLE).clamp_(min=IMPOSSIBLE)
        named = np.zeros((len(wanted), max(len(asked.token_ids) for asked in wanted)), np.int64)
        for row, asked in zip(named, wanted):
            row[: len(asked.token_ids)] = asked.token_ids
        top = logprobs.topk(min(max(asked.top for asked in wanted), logits.shape[1]))
        own, chosen = logprobs.gather(1, targets.long()[:, None]), logprobs.gather(1, upload(named, logits.device))
        self._wanted = wanted
        self._columns = [download(column) for column in (targets, own[:, 0], top.indices, top.values, chosen)]

    def read(self) -> list[TokenLogprob]:
        """Call it once the step has finished."""
        return [
            TokenLogprob(token, own, list(zip(top_ids[: asked.top], top)), list(zip(asked.token_ids, chosen)))
            for asked, token, own, top_ids, top, chosen in zip(self._wanted, *(c.tolist() for c in self._columns))
        ]
