"""The front's one door to the engine: prompts go in as validated ids, and outputs come back to whoever waits."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import asdict, replace

from banyan.frontend.handoffs import Handoffs
from banyan.frontend.job import Job
from banyan.frontend.mailbox import Mailbox
from banyan.frontend.metrics import Metrics, Origin
from banyan.frontend.prompt_encoder import PromptEncoder
from banyan.frontend.replicas import Replica, Replicas, agree
from banyan.frontend.token_filters import TokenFilters
from banyan.frontend.totals import PROMPT_TOKENS, Totals
from banyan.frontend.validator import MAX_COUNTED_TOKENS, Validator, check_range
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
from banyan.protocol.messages import EngineTotals, GenerateRequest, Load, RequestError
from banyan.settings.config import Config
from banyan.text.tokenizer import TooManyTokens

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
DRAIN_SECONDS = 0.02


@dataclass
class _Pending:
    """A control request that some replica has yet to answer."""

    request: ControlRequest
    answered: asyncio.Future[ControlReply | None]  # with None, the manager has closed
    replies: list[ControlReply] = field(default_factory=list)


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
        self._pending: dict[int, _Pending] = {}
        self._control_ids = count()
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
    def max_running_requests(self) -> int:
        return self.capacity.max_running_requests * self.capacity.schedulers * len(self.replicas)

    async def prepare(self, jobs: Sequence[Job], background: bool = False) -> list[list[GenerateRequest]]:
        """For each job, the requests of its choices. Nothing is sent, so one bad job costs the engine nothing."""
        self._check_open()
        self.validator.check_jobs(jobs)
        if not background:
            self.check_room()
        totals = Totals(jobs, self.capacity.hidden_size)
        filters = TokenFilters(self.validator, self.encoder.tokenizer, self.capacity.vocab_size)
        prepared = []
        for job in jobs:
            requests = await self._requests(job, totals, filters)
            prepared.append([replace(request, background=True) for request in requests] if background else requests)
            if len(jobs) > 1:
                await asyncio.sleep(0)  # short and remembered prompts are encoded without giving way
        if self._handoffs and (bootstrap := jobs[0].options.bootstrap):
            return self._handoffs.attach(prepared, bootstrap)
        return prepared

    def check_room(self) -> None:
        """Refuses a caller while the queue is full. One that passes is taken whole, however many choices it has."""
        if self._drains:
            raise RequestError("The server is about to pause. Try again shortly.", status=503)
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

    async def command(self, request: ControlRequest) -> str:
        """Waits until every scheduler has obeyed, and returns what they have to say. A refusal is raised."""
        self._check_open()
        if self._handoffs and isinstance(request, Update | ReleaseMemory):
            raise RequestError("Under --disaggregation-mode the weights cannot change, since peers must share them.")
        reply = await asyncio.shield(self._send(request))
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
        while self._open:
            self._open.popitem()[1].fail(RequestError(reason, status=503))
        while self._pending:
            self._pending.popitem()[1].answered.set_result(None)

    def _check_open(self) -> None:
        if self._closed is not None:
            raise RequestError(self._closed, status=503)

    async def _requests(self, job: Job, totals: Totals, filters: TokenFilters) -> list[GenerateRequest]:
        options = job.options
        token_ids = await self._encode(job)
        if job.history:
            token_ids = job.history() + token_ids
        totals.count(PROMPT_TOKENS, options.name("prompt"), len(token_ids) * options.n)
        if options.truncation:
            token_ids = self._truncate(job, token_ids)
        if (constraint := await filters.constraint(job)) is not job.constraint:
            job = dataclasses.replace(job, constraint=constraint)
        requests = self.validator.requests(totals.fit(job, len(token_ids)), token_ids)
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
        before, after = len(self.encoder.before), len(self.encoder.after)
        if not (isinstance(job.prompt, str) and job.add_special_tokens and kept > before + after):
            before = after = 0
        head = before if job.options.truncation.side == "left" else kept - after
        return token_ids[:head] + token_ids[len(token_ids) - (kept - head) :]

    def _send(self, request: ControlRequest) -> asyncio.Future[ControlReply | None]:
        message = ControlMessage(next(self._control_ids), request)
        self.replicas.command(message)
        self._pending[message.id] = _Pending(request, self._loop.create_future())
        return self._pending[message.id].answered

    def _note(self, reply: ControlReply) -> None:
        """Keeps track of what was obeyed, even if whoever asked for it has left."""
        pending = self._pending[reply.id]
        pending.replies.append(reply)
        if len(pending.replies) < len(self.replicas):
            return
        del self._pending[reply.id]
        request, reply = pending.request, agree(pending.replies)
        pending.answered.set_result(reply)
        if reply.refused and not all(each.refused for each in pending.replies):
            self._reconcile(request, reply.text)
        if isinstance(request, Pause | Resume):
            self.paused = isinstance(request, Pause)
        elif isinstance(request, Flush | Update | ReleaseMemory) and not reply.refused:
            self.replicas.router.forget()
        elif isinstance(request, Tune) and not reply.refused:
            self.tuned |= {name: value for name, value in asdict(request).items() if value is not None}

    def _reconcile(self, request: ControlRequest, refusal: str) -> None:
        """After a request that only some replicas obeyed. No two may serve different weights under one name."""
        if isinstance(request, LoadAdapter) and not request.replaces:
            self._send(UnloadAdapter(request.name))
        elif isinstance(request, LoadAdapter | Update):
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
