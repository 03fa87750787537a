"""The front's one door to the engine: prompts go in as validated ids, and outputs come back to whoever waits."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from banyan.frontend.control import ControlClient
from banyan.frontend.handoffs import Handoffs
from banyan.frontend.job import Job
from banyan.frontend.metrics import CallStats, Metrics
from banyan.frontend.output_queue import OutputQueue
from banyan.frontend.prompt_encoder import PromptTokenizer
from banyan.frontend.replicas import Replica, Replicas
from banyan.frontend.token_filters import TokenFilters
from banyan.frontend.totals import PROMPT_TOKENS, RequestTotals
from banyan.frontend.validator import MAX_COUNTED_TOKENS, Validator, check_range
from banyan.process.launch import Processes
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import (
    ControlRequest,
    ReleaseMemory,
    Update,
)
from banyan.protocol.messages import EngineTotals, GenerateRequest, Load, OutputBatch, RequestError
from banyan.settings.config import Config
from banyan.text.tokenizer import TooManyTokens

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
DRAIN_SECONDS = 0.02
QUEUE_SHARE = 1 / 4  # of --max-queued-requests, which the prompts and choices of one caller may take


class TokenizerManager:
    """Lives on one event loop, and is made on it.

    A request goes through `prepare` (tokenize and validate), `submit` (send, and get a queue of outputs) and `release`.
    """

    def __init__(
        self,
        processes: Processes,
        capacity: Capacity,
        encoder: PromptTokenizer,
        validator: Validator,
        config: Config,
    ) -> None:
        self.capacity = capacity  # of one replica
        self.encoder = encoder
        self.validator = validator
        self.replicas = Replicas(processes.folders, capacity, config)
        self.control = ControlClient(self.replicas, self._fail_diverged)
        self._processes = processes
        self._max_queued = config.http.max_queued_requests
        self.metrics = Metrics(queue_share=max(1, int(QUEUE_SHARE * (self._max_queued or 0))))
        self._handoffs = None if config.transfer.disaggregation_mode == "null" else Handoffs(config.transfer)
        self._open: dict[int, OutputQueue] = {}  # by request id
        self._closed: str | None = None  # the reason, once it is closed
        self._divergence: str | None = None  # how replicas came to hold different weights
        self._drains = 0  # callers that wait for the live requests to finish
        self._loop = asyncio.get_running_loop()
        for replica in self.replicas:
            self._loop.add_reader(replica.inbox.fileno(), self._receive, replica)
            self._receive(replica)

    @property
    def load(self) -> Load:
        """As the schedulers last reported it, all together."""
        return self.replicas.load

    @property
    def paused(self) -> bool:
        return self.control.paused

    @property
    def max_running_requests(self) -> int:
        return self.capacity.max_running_requests * self.capacity.schedulers * len(self.replicas)

    async def prepare(self, jobs: Sequence[Job], background: bool = False) -> list[list[GenerateRequest]]:
        """For each job, the requests of its choices. Nothing is sent, so one bad job costs the engine nothing."""
        self._check_open()
        self.validator.check_jobs(jobs)
        if not background:
            self.check_queue()
        totals = RequestTotals(jobs, self.capacity.hidden_size)
        filters = TokenFilters(self.validator, self.encoder.tokenizer, self.capacity.vocab_size)
        prepared = []
        for job in jobs:
            requests = await self._requests(job, totals, filters)
            if background:
                requests = [replace(request, background=True) for request in requests]
            prepared.append(requests)
            if len(jobs) > 1:
                await asyncio.sleep(0)  # encoding a short or cached prompt does not yield the event loop
        bootstrap = jobs[0].options.bootstrap
        if self._handoffs and bootstrap:
            return self._handoffs.attach(prepared, bootstrap)
        return prepared

    def check_queue(self) -> None:
        """Refuses a caller while the queue is full. One that passes is taken whole, however many choices it has."""
        if self._drains:
            raise RequestError("The server is about to pause. Try again shortly.", status=503)
        if self._max_queued is None:
            return
        # While requests wait, the running batch is as large as the KV pool allows. That says nothing if some of it is
        # background requests, which would yield to live ones.
        is_batch_full = self.load.waiting and not self.metrics.background
        can_run = self.load.running if is_batch_full else self.max_running_requests
        queued = self.metrics.live - max(can_run, 1) - self.metrics.beyond_share
        if queued >= self._max_queued:
            self.metrics.refused += 1
            message = f"The queue is full: --max-queued-requests is {self._max_queued:,}. Try again shortly."
            raise RequestError(message, status=503, code="queue_full")

    def submit(
        self, requests: list[GenerateRequest], stats: CallStats, labels: Mapping[int, str | None]
    ) -> OutputQueue:
        """Starts the requests. The caller must call `release`, however it leaves."""
        self._check_open()
        output_queue = OutputQueue(labels)
        self.metrics.open(requests, stats)
        self.replicas.submit(requests)
        self._open.update((request.id, output_queue) for request in requests)
        return output_queue

    def release(self, requests: Sequence[GenerateRequest]) -> None:
        """Forgets the requests, and aborts those that have not finished."""
        unfinished = [request.id for request in requests if self._open.pop(request.id, None)]
        if unfinished:
            logger.debug("Aborting %d requests whose caller left.", len(unfinished))
            self.replicas.abort(unfinished)

    def abort(self, label: str | None) -> None:
        """Ends the live requests that have the label, or with None all of them. Their callers are told."""
        self._check_open()
        aborted = []
        for request_id, output_queue in self._open.items():
            if request_id not in output_queue.labels:  # a background request
                continue
            if label is None or output_queue.labels[request_id] == label:
                aborted.append(request_id)
        self.replicas.abort(aborted)

    async def command(self, request: ControlRequest) -> str:
        """Waits until every scheduler has carried out the request, and returns their text. A refusal is raised."""
        self._check_open()
        if self._handoffs and isinstance(request, Update | ReleaseMemory):
            raise RequestError("Under --disaggregation-mode the weights cannot change, since peers must share them.")
        reply = await asyncio.shield(self.control.send(request))
        self._check_open()
        assert reply is not None
        if reply.refused:
            raise RequestError(reply.text, reply.param)
        return reply.text

    async def drain(self) -> None:
        """Waits for the live requests to finish, and refuses new ones meanwhile. A pause ends the wait."""
        self._drains += 1
        try:
            while self.metrics.live and not self.paused:
                self._check_open()
                await asyncio.sleep(DRAIN_SECONDS)
        finally:
            self._drains -= 1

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
        for output_queue in self._open.values():
            output_queue.fail(RequestError(reason, status=503))
        self._open.clear()
        self.control.close()

    def _check_open(self) -> None:
        if self._closed is not None:
            raise RequestError(self._closed, status=503)

    async def _requests(self, job: Job, totals: RequestTotals, filters: TokenFilters) -> list[GenerateRequest]:
        options = job.options
        token_ids = await self._encode(job)
        if job.history:
            token_ids = job.history() + token_ids
        totals.count(PROMPT_TOKENS, options.name("prompt"), len(token_ids) * options.n)
        if options.truncation:
            token_ids = self._truncate(job, token_ids)
        constraint = await filters.constraint(job)
        if constraint is not job.constraint:
            job = dataclasses.replace(job, constraint=constraint)
        job = totals.fit(job, len(token_ids))
        requests = self.validator.requests(job, token_ids)
        totals.add(options, requests[0])
        if options.replica is None:
            return requests
        check_range(options.replica, 0, len(self.replicas) - 1, "routed_dp_rank")
        return [replace(request, replica=options.replica) for request in requests]

    async def _encode(self, job: Job) -> list[int]:
        if not isinstance(job.prompt, str):
            return job.prompt
        options = job.options
        usable = self.capacity.context_length
        limit = 4 * usable  # so that a prompt that is only somewhat too long is told its exact length
        if options.truncation or self.validator.truncates(options):
            usable = limit = max(limit, MAX_COUNTED_TOKENS)
        try:
            return await self.encoder.encode(job.prompt, job.add_special_tokens, options.cache_salt, limit, usable)
        except TooManyTokens as error:
            size = f"The prompt has more than {error.bound:,} tokens"
            raise self.validator.too_long(size, options.name("prompt"), options.is_chat) from None

    def _truncate(self, job: Job, token_ids: list[int]) -> list[int]:
        """The special tokens that the tokenizer has put around a text stay, if there is room for more than them."""
        assert job.options.truncation is not None
        kept = self.validator.kept_tokens(job.options)
        if len(token_ids) <= kept:
            return token_ids
        leading = len(self.encoder.before)
        trailing = len(self.encoder.after)
        has_special_tokens = isinstance(job.prompt, str) and job.add_special_tokens
        if not has_special_tokens or kept <= leading + trailing:
            leading = trailing = 0
        head = leading if job.options.truncation.side == "left" else kept - trailing
        tail = kept - head
        return token_ids[:head] + token_ids[len(token_ids) - tail :]

    def _fail_diverged(self, reason: str) -> None:
        self._divergence = reason
        self._loop.call_soon(self.close, reason)

    def _receive(self, replica: Replica) -> None:
        for message in replica.inbox.drain():
            if isinstance(message, OutputBatch):
                self._deliver(replica, message)
            elif isinstance(message, EngineTotals):
                replica.totals = message
                self.metrics.note(self.replicas.totals)
            else:
                self.control.receive(message)

    def _deliver(self, replica: Replica, batch: OutputBatch) -> None:
        replica.load = batch.load
        self.metrics.observe(batch.rows)
        for output in batch.rows:
            if output_queue := self._open.get(output.id):
                output_queue.put(output)
            if output.finish is not None:
                replica.finished += 1
                self._open.pop(output.id, None)
