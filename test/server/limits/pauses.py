"""How long one request keeps the scheduler and the detokenizer from all others, in processor time.

Their real code runs here in turns, behind their real sockets. The device takes no time, so that a CPU's forward pass
does not hide the host's work.
"""

import gc
import time
from collections import deque
from dataclasses import dataclass

from banyan.grammar.masks import Grammars
from banyan.process.ipc import READ_SECONDS, Inbox, Outbox
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import PAIR, Abort, Load, OutputBatch, Submit, TokenLogprob
from banyan.protocol.plan import StepResult
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import SchedulerConfig
from banyan.text.vocabulary import Vocabulary
from banyan.workers.detokenizer import Detokenizer
from banyan.workers.loop import Loop
from banyan.workers.scheduler_process import NEVER
from tokenizer_kinds import train

VOCAB_SIZE, CONTEXT = 151_936, 131_072
CAPACITY = Capacity("none", VOCAB_SIZE, CONTEXT, 16, 1 << 16, 512)
TOKEN = 87
TURNS = 60  # after which the client leaves


class InstantRunner:
    def __init__(self):
        self._plans = deque()
        self._asked = {}  # by slot

    def forward(self, plan):
        self._plans.append(plan)

    def sample(self, masks, processings):
        pass

    def collect(self):
        plan = self._plans.popleft()
        self._asked |= {admission.slot: admission.logprobs for admission in plan.admitted}
        result = StepResult(plan.step, [[TOKEN] if samples else [] for samples in plan.samples])
        for row, slot in enumerate(plan.slots):
            if self._asked[slot] and plan.samples[row]:
                result.logprobs[row] = [self._logprob(slot)]
        for scoring in plan.scorings:
            result.prompt_logprobs[scoring.row] = [self._logprob(plan.slots[scoring.row]) for _ in scoring.targets]
        return result

    def _logprob(self, slot):
        return TokenLogprob(TOKEN, -1.0, PAIR.pack(TOKEN, -1.0) * self._asked[slot].top)


@dataclass
class Pauses:
    scheduler: float = 0
    detokenizer: float = 0
    tokens: int = 0  # that the front was sent
    finished: int = 0

    def __str__(self):
        return f"scheduler {self.scheduler:.3f} s, detokenizer {self.detokenizer:.3f} s, {self.tokens:,} tokens"


class Backend:
    def __init__(self, folder):
        roles = "scheduler", "detokenizer", "front"
        self._inboxes = {role: Inbox(folder, role) for role in roles}
        self._outboxes = {role: Outbox(folder, role) for role in roles}
        scheduler = Scheduler(SchedulerConfig(), CAPACITY, Grammars(None, VOCAB_SIZE, lambda: None))
        self._loop = Loop(scheduler, InstantRunner(), 1, self._outboxes["detokenizer"].send)
        self._detokenizer = Detokenizer(Vocabulary(train("gpt2")))
        self._pauses = Pauses()

    def measure(self, requests):
        thresholds = gc.get_threshold()
        gc.collect()
        gc.set_threshold(2000, NEVER, NEVER)  # as in the scheduler's process
        try:
            for part in Submit.pack(requests):
                self._outboxes["scheduler"].send(part)
            self._inboxes["scheduler"].wait(30)
            for _ in range(TURNS):
                self._turn()
            self._outboxes["scheduler"].send(Abort([request.id for request in requests]))
            deadline = time.monotonic() + 60
            while self._pauses.finished < len(requests) or self._loop.load != Load():
                assert time.monotonic() < deadline
                self._turn()
        finally:
            gc.set_threshold(*thresholds)
            for socket in *self._inboxes.values(), *self._outboxes.values():
                socket.close()
        return self._pauses

    def _turn(self):
        pauses = self._pauses
        began = time.thread_time()
        self._loop.turn(self._inboxes["scheduler"].drain(READ_SECONDS))
        pauses.scheduler = max(pauses.scheduler, time.thread_time() - began)

        self._inboxes["detokenizer"].wait(0.01)
        began = time.thread_time()
        outputs, _ = self._detokenizer.process(self._inboxes["detokenizer"].drain(READ_SECONDS))
        self._outboxes["front"].send(OutputBatch(outputs, Load()))
        pauses.detokenizer = max(pauses.detokenizer, time.thread_time() - began)

        for batch in self._inboxes["front"].drain():
            pauses.tokens += sum(len(output.token_ids) for output in batch.rows)
            pauses.finished += sum(output.finish is not None for output in batch.rows)
