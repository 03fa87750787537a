"""Where outputs wait for their caller."""

import asyncio
from collections.abc import Mapping

from banyan.protocol.messages import Output, RequestError

MAX_TAKEN_TOKENS = 1 << 14  # at once, since the caller parses them all before it yields the event loop


class OutputQueue:
    """The outputs of one caller's requests. Putting never waits, so a slow reader delays nobody else."""

    def __init__(self, labels: Mapping[int, str | None]) -> None:
        self.labels = labels  # by request id: the client's own id, by which /abort_request finds the request
        self._outputs: list[Output] = []
        self._is_behind = False
        self._error: RequestError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def put(self, output: Output) -> None:
        self._outputs.append(output)
        self._wake()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._wake()

    async def take(self) -> list[Output]:
        """The oldest outputs that have arrived: at least one, and usually all."""
        while not self._outputs:
            if self._error:
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        if len(self._outputs) > 1:
            return await self._take_backlog()
        outputs = self._outputs
        self._outputs = []
        return outputs

    async def _take_backlog(self) -> list[Output]:
        if self._is_behind:
            await asyncio.sleep(0)
        count = tokens = 0
        while count < len(self._outputs) and tokens < MAX_TAKEN_TOKENS:
            tokens += 1 + len(self._outputs[count].token_ids)
            count += 1
        outputs = self._outputs[:count]
        del self._outputs[:count]
        self._is_behind = bool(self._outputs)
        return outputs

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
