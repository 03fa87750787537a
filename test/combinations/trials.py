"""Runs a draw's crowd, and then holds each reply against that of its request alone."""

import dataclasses
import random
import time
from collections import defaultdict
from dataclasses import asdict
from functools import cache, partial

import numpy as np
import pytest
from msgspec.structs import replace

from banyan.frontend.handoffs import only_prompt
from banyan.grammar.compiler import load_vocabulary
from banyan.grammar.masks import Grammars
from banyan.protocol.control import (
    ControlMessage,
    Flush,
    FromDisk,
    LoadAdapter,
    Pause,
    ReleaseMemory,
    Resume,
    ResumeMemory,
)
from banyan.protocol.messages import Abort, Finish, Handoff, Load, Submit
from banyan.protocol.transfer import HostCopy
from banyan.runner.model_runner import ModelRunner
from banyan.scheduler.scheduler import Scheduler
from banyan.settings import compatibility
from banyan.settings.config import ModelConfig, TransferConfig
from banyan.text.tokenizer import Tokenizer
from banyan.workers.dp_attention import Lockstep
from banyan.workers.loop import Loop
from combinations.crowds import JOBS, crowd
from combinations.draws import SPLITS
from combinations.peer import Peer
from runner.driving import AtOnce, tokens_of

TOLERANCE = 1e-3
MIDDLE = 4  # the prompt before which the event comes
MOST_TURNS = 3000
MEMORY = "weights", "kv_cache"


@cache
def vocabulary(folder, size):
    return load_vocabulary(Tokenizer.load(ModelConfig(folder)), size)


def _prepare_at_once(runner, prepare, order):
    """Or a seed's course would depend on a thread's pace."""
    prepare(order)
    while not runner.is_prepared():
        time.sleep(0.002)


class _Connector:
    """Has each copy end by the next turn, for the same reason as in _prepare_at_once."""

    def __init__(self, inner, note):
        self._inner, self._note = inner, note

    def start_transfer(self, transfer):
        self._note({"host hit": isinstance(transfer, HostCopy) and not transfer.to_host})
        self._inner.start_transfer(transfer)

    def poll_transfers(self, wait=False):
        return self._inner.poll_transfers(True)


class Server:
    """The scheduler process without its sockets, audited after every turn. `reached` names what has happened in it."""

    def __init__(self, config, runners, peer=None, role="null"):
        self.capacity, self.copies = runners[0].capacity, len(runners)
        if peer:
            self.capacity = replace(self.capacity, host_pages=0, disaggregation_mode=role)
        self.rows, self.receipts, self.reached = defaultdict(list), [], set()
        self.served_by = {}  # by a request's id: the number of its set of ranks
        self._inbox = []
        size, self._schedulers = self.capacity.vocab_size, []
        adaptive = not config.speculation.disable_adaptive_speculation
        for runner in runners:
            grammars = Grammars(lambda: vocabulary(config.model.model_path, size), size, lambda: None, AtOnce())
            connector = _Connector(peer or runner, self.note)
            self._schedulers.append(Scheduler(config.scheduler, self.capacity, grammars, adaptive, connector))
            self._note_arrivals(self._schedulers[-1], len(self._schedulers) - 1)
            runner.forward = self._noting_plans(runner.forward)
            runner.prepare = partial(_prepare_at_once, runner, runner.prepare)
        depth = 0 if config.scheduler.disable_overlap_schedule else self.capacity.stages
        kind, served = (Lockstep, (self._schedulers, runners)) if runners[1:] else (Loop, self._schedulers + runners)
        self._loop = kind(*served, depth, self._receive, self.receipts.append)

    def send(self, message):
        """It arrives at the next turn."""
        self._inbox.append(message)

    def turn(self, *messages):
        messages, self._inbox = [*self._inbox, *messages], []
        busy = self._loop.turn(messages)
        for scheduler in self._schedulers:
            scheduler.admissions.audit()
            self.note({"retraction": scheduler.totals.retractions})
        return busy or self._loop.awaits_transfers

    def obey(self, *orders):
        """Whether it did all of them."""
        self.receipts.clear()
        for count, order in enumerate(orders, 1):
            self.turn(ControlMessage(count, order))
            while len(self.receipts) < count:
                assert self.turn() or len(self.receipts) == count, f"{order} is never answered"
        return not any(receipt.refused for receipt in self.receipts)

    def finish(self):
        assert not all(self.turn() for _ in range(MOST_TURNS)), "it never ends"
        assert self._loop.load == Load(), "it is stuck, or holds KV when idle"

    def _receive(self, batch):
        for row in batch.rows:
            assert not any(earlier.finish for earlier in self.rows[row.id]), "a request has output after its end"
            self.rows[row.id].append(row)
            self.note(
                {
                    "accepted drafts": row.verified and len(row.token_ids) > 1,
                    "cache hit": row.opening and row.opening.cached_tokens,
                    "abort midway": row.finish == Finish("abort") and len(self.rows[row.id]) > 1,
                }
            )

    def _note_arrivals(self, scheduler, number):
        add = scheduler.add

        def noted(requests, *rest):
            requests = list(requests)
            self.served_by |= {request.id: number for request in requests}
            add(requests, *rest)

        scheduler.add = noted

    def _noting_plans(self, forward):
        unfinished = set()  # slots whose last row stopped short of sampling

        def noted(plan):
            self.note(
                {
                    "jump": plan.forced,
                    "chunk": unfinished.intersection(plan.slots) - {admission.slot for admission in plan.admitted},
                    "adapter": any(admission.adapter for admission in plan.admitted),
                    "image": plan.multimodal or any(encoding.items for encoding in plan.encodings),
                    "prompt logprobs": plan.scorings,
                    "long copy": plan.drafts and max(plan.drafts) >= self.capacity.drafts[0].nodes,
                    "recent outputs": any(admission.recent_outputs for admission in plan.admitted),
                }
            )
            unfinished.difference_update(plan.slots)
            unfinished.update(slot for slot, samples in zip(plan.slots, plan.samples) if not samples)
            forward(plan)

        return noted

    def note(self, happenings):
        self.reached.update(name for name, happened in happenings.items() if happened)


class Bench:
    def __init__(self, folders, ranks, steady):
        """`ranks` gives the function that loads a config on two ranks."""
        self._folders, self._ranks, self._steady = folders, ranks, steady

    def load(self, config):
        self._steady.roundings.begin(config)
        if config.parallel.ranks == 1:
            return config, [ModelRunner(config)]
        sizes = {name: value for name, value in asdict(config.parallel).items() if name != "gpu_id_step"}
        return self._ranks()(config, **sizes)

    def start(self, config):
        return Server(*self.load(config))

    def start_with_crowd(self, draw, config):
        if draw.prefixes != "from a peer":
            server = self.start(config)
            return server, crowd(draw, config, server.capacity), None
        compatibility.check(config)
        config, runners = self.load(dataclasses.replace(config, transfer=TransferConfig(True, hicache_size=0.2)))
        peer = Peer(runners[0])
        prefill = Server(config, runners, peer, "prefill")
        submits = crowd(draw, config, prefill.capacity)
        submits = [[replace(each, handoff=Handoff(str(each.id), b"")) for each in submit] for submit in submits]
        for submit in submits:
            prefill.send(Submit([only_prompt(request) for request in submit]))
        prefill.finish()
        assert prefill.obey(ReleaseMemory(("kv_cache",)), ResumeMemory(("kv_cache", "cuda_graph")))  # which zeroes it
        return Server(config, runners, peer, "decode"), submits, peer

    def run(self, draw):
        """Returns what the crowd reached."""
        rng, folder = random.Random(f"course {draw.seed}"), self._folders.get(draw)
        (server, submits, peer), self._steady.spans = self.start_with_crowd(draw, draw.config(folder)), 0
        requests = [request for submit in submits for request in submit]
        aborts, changes = {}, {}  # by id: the turns until its abort, and its weights and adapter
        for index, submit in enumerate(submits):
            if index == MIDDLE:
                changes = self._intervene(draw, server, requests, submit[0].id)
            if index == JOBS:
                server.finish()
            aborts |= {request.id: rng.randrange(1, 9) for request in submit if rng.random() < 0.15}
            server.send(Submit(submit))
            for _ in range(rng.choice([0, 0, 0, 1, 3, 7])):
                aborts = {id: turns - 1 for id, turns in aborts.items()}
                server.turn(Abort([id for id, turns in aborts.items() if turns == 0]))
        server.finish()
        server.note({"shared span": self._steady.spans, draw.event: changes, "handoff": peer and peer.fetched_groups})

        start_plain = cache(lambda weights: self.start(draw.plain_config(weights)))
        served = [(*changes.get(each.id, (folder, each.adapter)), each) for each in requests]
        for weights, adapter, request in sorted(served, key=lambda each: each[0]):  # ranks hold one model at a time
            rows = server.rows[request.id]
            cut = request.id in aborts and rows[-1].finish == Finish("abort")
            copies = run_alone(start_plain(weights), replace(request, adapter=adapter, handoff=None))
            alone = copies[server.served_by[request.id] % len(copies)]
            compare(rows, alone, cut, f"{draw}, request {request.id}")
        return server.reached

    def _intervene(self, draw, server, requests, next_id):
        """Does the draw's event. Returns the weights and the adapter of each request for which it changes them."""
        folder, lockstep = self._folders.get(draw), "attn_dp_size" in SPLITS[draw.split]
        server.turn()
        if draw.event == "pause":
            assert server.obey(Pause(retract=True), Flush(), Resume()), server.receipts
        elif draw.event == "release":
            obeyed = server.obey(ReleaseMemory(MEMORY), ResumeMemory((*MEMORY, "cuda_graph")))
            assert obeyed != lockstep, server.receipts
        elif draw.event == "reload":
            assert server.obey(LoadAdapter("a", str(folder / "c"), replaces=True)), server.receipts
            return {each.id: (folder, "c") for each in requests if each.id >= next_id and each.adapter == "a"}
        elif draw.event == "update":
            retrained = self._folders.get(draw, retrained=True)
            fixed = lockstep or compatibility.FALLBACK in draw.model.traits
            assert server.obey(FromDisk(str(retrained))) != fixed, server.receipts
            ended = {id for id, rows in server.rows.items() if rows and rows[-1].finish}
            return {} if fixed else {each.id: (retrained, each.adapter) for each in requests if each.id not in ended}
        return {}


def run_alone(server, request):
    """Under DP attention, a copy goes to each set of ranks, since each remembers only its own roundings."""
    server.rows.clear()
    server.send(Submit([replace(request, id=copy) for copy in range(server.copies)]))
    server.finish()
    return [server.rows[copy] for copy in range(server.copies)]


def compare(rows, alone, cut, name):
    assert alone[-1].finish.reason != "error", alone[-1].finish
    tokens = tokens_of(rows)
    assert tokens == tokens_of(alone)[: len(tokens) if cut else None], name
    assert cut or rows[-1].finish == alone[-1].finish, name
    for found, expected in zip(numbers(rows), numbers(alone)):
        assert found == pytest.approx(expected[: len(found) if cut else None], abs=TOLERANCE), name


def numbers(rows):
    """The prompt's logprobs, the output's, and the hidden states."""
    scored = rows[0].opening.prompt_logprobs or [], [entry for row in rows for entry in row.logprobs or ()]
    for entries in scored:
        pairs = [pair for each in entries for pair in ((each.token_id, each.logprob), *each.top, *each.chosen)]
        yield np.array([logprob for _, logprob in pairs])
    yield np.frombuffer(b"".join(row.states or b"" for row in rows), np.float32)
