"""The front's one door to the engine: prompts go in as validated ids, and outputs come back to whoever waits."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from itertools import chain, count

from msgspec.structs import asdict, replace

from banyan.frontend.handoffs import Handoffs
from banyan.frontend.job import Job
from banyan.frontend.metrics import Metrics, Origin
from banyan.frontend.prompt_encoder import PromptEncoder
from banyan.frontend.replicas import Replica, Replicas, agree
from banyan.frontend.validator import MAX_COUNTED_TOKENS, MAX_PROMPT_TOKENS, Validator, check_range, check_size
from banyan.process.launch import Processes
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import (
    ControlMessage,
    ControlReply,
    ControlRequest,
    Flush,
    LoadAdapter,
    Pause,
    ReleaseMemory,
    Resume,
    Tune,
    UnloadAdapter,
    Update,
)
from banyan.protocol.messages import EngineTotals, GenerateRequest, Load, Output, RequestError
from banyan.settings.config import Config

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.5


class Mailbox:
    """The outputs of one caller's requests. Putting never waits, so a slow reader delays nobody else."""

    def __init__(self, labels: Mapping[int, str | None]) -> None:
        self.labels = labels  # of the requests that may be aborted by name: what their client calls them
        self._outputs: list[Output] = []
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
        """All that has arrived, which is at least one output."""
        while not self._outputs:
            if self._error:
                raise self._error
            self._waiter = self._loop.create_future()
            await self._waiter
        outputs, self._outputs = self._outputs, []
        return outputs

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class TokenizerManager:
    """Lives on one event loop, and is made on it."""

    def __init__(
        self,
        processes: Processes,
        capacity: Capacity,
        encoder: PromptEncoder,
        validator: Validator,
        config: Config,
    ) -> None:
        self.capacity, self.encoder, self.validator = capacity, encoder, validator
        self.replicas = Replicas(processes.folders, capacity, config)  # `capacity` is that of each
        self.metrics = Metrics()
        self._processes, self._max_queued = processes, config.http.max_queued_requests
        self._handoffs = None if config.transfer.disaggregation_mode == "null" else Handoffs(config.transfer)
        self._open: dict[int, Mailbox] = {}
        self._closed: str | None = None
        self._divergence: str | None = None  # how replicas came to hold different weights
        self.paused = False  # as the scheduler last confirmed, as are the settings that have changed since the start
        self.tuned: dict[str, object] = {}
        self._commands: dict[int, tuple[ControlRequest, list[ControlReply], asyncio.Future[ControlReply | None]]] = {}
        self._command_ids = count()
        self._loop = asyncio.get_running_loop()
        for replica in self.replicas:
            self._loop.add_reader(replica.inbox.fileno(), self._receive, replica)
            self._receive(replica)

    @property
    def load(self) -> Load:
        """As the schedulers last reported it, all together."""
        return self.replicas.load

    @property
    def max_running_requests(self) -> int:
        return self.capacity.max_running_requests * self.capacity.schedulers * len(self.replicas)

    async def prepare(self, jobs: Sequence[Job], background: bool = False) -> list[list[GenerateRequest]]:
        """For each job, the requests of its choices. Nothing is sent, so one bad job costs the engine nothing."""
        self._check_open()
        self.validator.check_jobs(jobs)
        if not background:
            self.check_room()
        prepared, tokens = [], 0
        for job in jobs:
            token_ids = await self._encode(job)
            if job.history:
                token_ids = job.history() + token_ids
            tokens += len(token_ids) * job.options.n
            check_size(tokens, MAX_PROMPT_TOKENS, "tokens over all its choices", job.options.name("prompt"))
            requests = self.validator.requests(job, token_ids)
            if (rank := job.options.replica) is not None:
                check_range(rank, 0, len(self.replicas) - 1, "routed_dp_rank")
                requests = [replace(request, replica=rank) for request in requests]
            prepared.append([replace(request, background=True) for request in requests] if background else requests)
            if len(jobs) > 1:
                await asyncio.sleep(0)  # short and remembered prompts are encoded without giving way
        self.validator.check_vectors(chain.from_iterable(prepared))
        if self._handoffs and (bootstrap := jobs[0].options.bootstrap):
            return self._handoffs.attach(prepared, bootstrap)
        return prepared

    def check_room(self) -> None:
        """Refuses a caller while the queue is full. One that passes is taken whole, however many choices it has."""
        if self._max_queued is None:
            return
        # When requests wait, the batch is as large as KV allows. With background ones about, its size says nothing.
        is_full = self.load.waiting and not self.metrics.background
        places = self.load.running if is_full else self.max_running_requests
        if self.metrics.live - max(places, 1) >= self._max_queued:
            self.metrics.refused += 1
            message = f"The queue is full: --max-queued-requests is {self._max_queued:,}. Try again shortly."
            raise RequestError(message, status=503, code="queue_full")

    def submit(self, requests: list[GenerateRequest], origin: Origin, labels: Mapping[int, str | None]) -> Mailbox:
        """Starts the requests. The caller owes a `release`, however it leaves."""
        self._check_open()
        mailbox = Mailbox(labels)
        self.metrics.open(requests, origin)
        self.replicas.submit(requests)
        self._open.update((request.id, mailbox) for request in requests)
        return mailbox

    def release(self, requests: Sequence[GenerateRequest]) -> None:
        """Forgets the requests, and aborts those that have not finished."""
        if unfinished := [request.id for request in requests if self._open.pop(request.id, None)]:
            logger.debug("Aborting %d requests whose caller left.", len(unfinished))
            self.replicas.abort(unfinished)

    def abort(self, label: str | None) -> None:
        """Ends the live requests that have the label, or with None all of them. Their callers are told."""
        self._check_open()
        live = ((i, mailbox.labels[i]) for i, mailbox in self._open.items() if i in mailbox.labels)
        self.replicas.abort([i for i, own in live if label is None or own == label])

    async def command(self, order: ControlRequest) -> str:
        """Waits until every scheduler has obeyed, and returns what they have to say. A refusal is raised."""
        self._check_open()
        if self._handoffs and isinstance(order, Update | ReleaseMemory):
            raise RequestError("Under --disaggregation-mode the weights cannot change, since peers must share them.")
        command, answered = ControlMessage(next(self._command_ids), order), self._loop.create_future()
        self.replicas.command(command)
        self._commands[command.id] = order, [], answered
        receipt = await asyncio.shield(answered)
        self._check_open()
        if receipt.refused:
            raise RequestError(receipt.text, receipt.param)
        return receipt.text

    def is_healthy(self) -> bool:
        return self._closed is None and self._processes.is_healthy()

    async def watch(self) -> str:
        """Returns why the server cannot go on, once that is so, after failing every open request."""
        while not (fault := self._divergence or self._processes.find_fault()):
            await asyncio.sleep(WATCH_SECONDS)
        self.close(fault)
        return fault

    def close(self, reason: str) -> None:
        """Fails every open request, and all later ones, with a 503."""
        if self._closed is not None:
            return
        self._closed = reason
        for replica in self.replicas:
            self._loop.remove_reader(replica.inbox.fileno())
            replica.inbox.close()
            replica.scheduler.close()
        while self._open:
            self._open.popitem()[1].fail(RequestError(reason, status=503))
        while self._commands:
            self._commands.popitem()[1][-1].set_result(None)

    def _check_open(self) -> None:
        if self._closed is not None:
            raise RequestError(self._closed, status=503)

    async def _encode(self, job: Job) -> list[int]:
        if not isinstance(job.prompt, str):
            return job.prompt
        # Well past the limit, so that a prompt that is only somewhat too long is told its exact length.
        limit = 4 * self.capacity.context_length
        if self.validator.truncates(job.options):
            limit = max(limit, MAX_COUNTED_TOKENS)
        token_ids = await self.encoder.encode(job.prompt, job.add_special_tokens, job.options.cache_salt, limit)
        if token_ids is None:
            size = f"The prompt has more than {limit:,} tokens"
            raise self.validator.too_long(size, job.options.name("prompt"), job.options.is_chat)
        return token_ids

    def _note(self, receipt: ControlReply) -> None:
        """Keeps track of what was obeyed, even if whoever ordered it has left."""
        order, receipts, answered = self._commands[receipt.id]
        receipts.append(receipt)
        if len(receipts) < len(self.replicas):
            return
        del self._commands[receipt.id]
        answered.set_result(receipt := agree(receipts))
        if receipt.refused and not all(each.refused for each in receipts):
            self._reconcile(order, receipt.text)
        if isinstance(order, Pause | Resume):
            self.paused = isinstance(order, Pause)
        elif isinstance(order, Flush | Update | ReleaseMemory) and not receipt.refused:
            self.replicas.router.forget()
        elif isinstance(order, Tune) and not receipt.refused:
            self.tuned |= {name: value for name, value in asdict(order).items() if value is not None}

    def _reconcile(self, order: ControlRequest, refusal: str) -> None:
        """After an order that only some replicas obeyed. No two may serve different weights under one name."""
        if isinstance(order, LoadAdapter) and not order.replaces:
            undoing = ControlMessage(next(self._command_ids), UnloadAdapter(order.name))
            self.replicas.command(undoing)
            self._commands[undoing.id] = undoing.order, [], self._loop.create_future()
        elif isinstance(order, LoadAdapter | Update):
            self._divergence = f"Some replicas took the new weights, and another refused them: {refusal}"
            self._loop.call_soon(self.close, self._divergence)

    def _receive(self, replica: Replica) -> None:
        for batch in replica.inbox.drain():
            if isinstance(batch, EngineTotals):
                replica.totals = batch
                self.metrics.note(self.replicas.totals)
                continue
            if isinstance(batch, ControlReply):
                self._note(batch)
                continue
            replica.load = batch.load
            self.metrics.observe(batch.rows)
            for output in batch.rows:
                if mailbox := self._open.get(output.id):
                    mailbox.put(output)
                if output.finish is not None:
                    replica.finished += 1
                    self._open.pop(output.id, None)
