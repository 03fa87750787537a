"""Hands a step's residual stream from one pipeline stage to the next."""

from typing import Any

from torch import Tensor

from banyan.distributed.groups import Place


class Relay:
    """The transfers stay outside the graphs, which read and write `states` [tokens, hidden]."""

    def __init__(self, place: Place, states: Tensor) -> None:
        self.states, self._place = states, place
        self._sending: Any = None

    def receive(self, tokens: int) -> None:
        if not self._place.embeds:
            self._place.stages.receive(self.states[:tokens], self._place.stages.rank - 1)

    def send(self, tokens: int) -> None:
        if not self._place.samples:
            if self._sending is not None:
                self._sending.wait()
            self._sending = self._place.stages.send(self.states[:tokens], self._place.stages.rank + 1)
