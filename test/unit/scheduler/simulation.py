"""The real loop and scheduler on the fake device, audited after every turn."""

import random
from collections import deque
from concurrent.futures import Executor, Future

from msgspec import structs

from banyan.grammar.masks import Grammars
from banyan.protocol.capacity import Capacity, Draft, DrafterTraits
from banyan.protocol.control import ControlMessage
from banyan.protocol.messages import Abort, Finish, GenerateRequest, Load, Sampling, Stop, Submit
from banyan.protocol.step_cost import PassCost, StepCosts
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import SchedulerConfig
from banyan.workers.loop import Loop
from scheduler.fake_groups import fake_group
from scheduler.fake_model import VOCAB_SIZE, FakeRunner, Reply, run_alone, vocabulary


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def request(id, token_ids, max_tokens=8, stop=(), min_tokens=0, **fields):
    sampling = Sampling(max_tokens, min_tokens, seed=id, stop_token_ids=tuple(stop))
    return GenerateRequest(id, token_ids, sampling, **fields)


class LateCompiler(Executor):
    def __init__(self):
        self.jobs = deque()

    def amend(self, capacity):
        return capacity

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def run_one(self):
        future, function, arguments = self.jobs.popleft()
        try:
            future.set_result(function(*arguments))
        except ValueError as error:
            future.set_exception(error)


class Simulation:
    adapters = {"adapters": ("a", "ab", "abc", "abcd"), "lora_slots": 2}
    connector = None

    def __init__(
        self, page_size=4, pages=256, slots=16, context=1024, depth=1, drafts=0, seed=0,
        groups=(), extra_pages=None, has_full_layers=True, **settings,
    ):  # fmt: skip
        """Unless `extra_pages` says otherwise, the pool is so large that every group can reach its ceiling."""
        offers = (Draft(drafts + 1, drafts, 1, drafts - 1), Draft(2, 1, 1, 0)) if drafts else ()
        costs = StepCosts(forward=PassCost(weights=1, token=0.01), level=PassCost(weights=0.03))
        drafter = DrafterTraits("EAGLE", costs)
        if extra_pages is None:
            extra_pages = sum(group.max_entries * group.pages_per_entry for group in groups)
        capacity = Capacity(
            "fake", VOCAB_SIZE, context, page_size, pages, slots, offers, spreads_prompts=True, drafter=drafter
        )
        pool = {"groups": groups, "extra_pages": extra_pages, "has_full_layers": has_full_layers}
        self.capacity = self.amend(structs.replace(capacity, **self.adapters, **pool))
        self.config = SchedulerConfig(**settings)
        self.compiler = LateCompiler()
        grammars = Grammars(vocabulary, VOCAB_SIZE, self.submit, self.compiler)
        self.scheduler = Scheduler(self.config, self.capacity, grammars, connector=self.connector)
        self.requests, self.replies, self.cached_tokens = {}, {}, {}
        self.runner = FakeRunner(self.capacity, seed, self.cached_pages, self.requests)
        self.runner.groups = [fake_group(group, number, self) for number, group in enumerate(groups, 1)]
        self.loop = Loop(self.scheduler, self.runner, depth, self._receive)
        self.opened, self.ended = [], []  # ids, in order
        self.aborted, self.stopped = set(), set()
        self._inbox = []
        self._busy = False

    def amend(self, capacity):
        return capacity

    def submit(self, *requests):
        self.requests |= {request.id: request for request in requests}
        self._inbox.append(Submit(list(requests)))
        return self

    def abort(self, id):
        self.aborted.add(id)
        self._inbox.append(Abort([id]))

    def stop(self, id):
        self.stopped.add(id)
        self._inbox.append(Stop([id]))

    def command(self, order):
        self._inbox.append(ControlMessage(0, order))

    def turn(self, times=1):
        """As in the real process, a loop that has said that it is idle sleeps until a message comes."""
        for _ in range(times):
            messages, self._inbox = self._inbox, []
            if messages or self._busy:
                self._busy = self.loop.turn(messages)
                self.scheduler.admissions.audit()
        return self

    def run(self):
        """Runs until idle, then checks every reply, and that nothing is left behind."""
        for _ in range(20_000):
            if self.compiler.jobs:
                self.compiler.run_one()
            elif not self._busy and not self._inbox:
                break
            self.turn()
        assert self.loop.load == Load(), "the scheduler is stuck, or holds KV when idle"
        assert not any(group.held() for group in self.scheduler.admissions.memory.groups)
        for id, source in self.requests.items():
            self._check(id, run_alone(source, self.capacity.max_request_tokens))
        if self.config.chunked_prefill_size > 0:
            assert all(sum(plan.counts) <= self.config.chunked_prefill_size for plan in self.runner.plans)
        return self

    @property
    def computed_tokens(self):
        return sum(sum(plan.counts) for plan in self.runner.plans)

    def cached_pages(self):
        return {page for node in self.scheduler.admissions.memory.cache.tree.nodes() for page in node.pages}

    def entries(self, number):
        return self.scheduler.admissions.memory.cache.groups[number - 1]

    def _receive(self, batch):
        for row in batch.rows:
            assert (row.opening is None) == (row.id in self.replies), "the first row, and no other, has the Opening"
            if row.opening:
                self.replies[row.id] = Reply(prompt_logprobs=row.opening.prompt_logprobs)
                self.cached_tokens[row.id] = row.opening.cached_tokens
                self.opened.append(row.id)
            reply = self.replies[row.id]
            assert reply.finish is None, "a request has output after its end"
            reply.tokens += row.token_ids
            reply.logprobs += row.logprobs or []
            if row.finish:
                reply.finish = Finish("error") if row.finish.reason == "error" else row.finish
                self.ended.append(row.id)

    def _check(self, id, expected):
        reply = self.replies.get(id, Reply())
        if (reply.finish is None and id in self.stopped) or (reply.finish == Finish("abort") and id in self.aborted):
            assert reply.tokens == expected.tokens[: len(reply.tokens)]
        else:
            assert reply == expected, f"{self.requests[id]} differs from its run alone: {reply} != {expected}"
