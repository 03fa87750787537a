"""Drives the real runner with the real scheduler, in this process."""

import contextlib
import random
from concurrent.futures import Executor, Future
from functools import partial

import torch

from banyan.grammar.compiler import load_vocabulary
from banyan.grammar.masks import Grammars
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.scheduler.scheduler import Scheduler
from banyan.scheduler.statistics import Totals
from banyan.settings.config import Config, ModelConfig, RunnerConfig, SchedulerConfig, SpeculationConfig
from banyan.text.tokenizer import Tokenizer
from banyan.workers.dp_attention import Lockstep
from banyan.workers.loop import Loop
from checkpoints import VOCAB_SIZE
from no_sync import no_sync

ON_GPU = torch.cuda.is_available()


class AtOnce(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def configure(folder, dtype="float32", chunk=200, **runner):
    runner = {"max_total_tokens": 8192, "cuda_graph_max_bs": 64} | runner
    scheduler = SchedulerConfig(chunked_prefill_size=chunk, max_running_requests=12)
    model = ModelConfig(str(folder), dtype=dtype)
    return Config(model, scheduler, RunnerConfig(**runner), speculation=SpeculationConfig("NONE"))


def generate(config, requests, runner=None, turns=None, adaptive=False):
    """Each request's rows of output. `turns` holds each turn's messages, by default one request.

    `runner` may be a list, with one for each scheduler of several ranks.
    """
    runners, rows = runner if isinstance(runner, list) else [runner or ModelRunner(config)], []
    capacity, size = runners[0].capacity, runners[0].capacity.vocab_size
    grammars = partial(Grammars, lambda: load_vocabulary(Tokenizer.load(config.model), size), size, lambda: None)
    totals = Totals()
    schedulers = [Scheduler(config.scheduler, capacity, grammars(AtOnce()), adaptive, each, totals) for each in runners]
    make = partial(Lockstep, schedulers, runners) if runners[1:] else partial(Loop, *schedulers, *runners)
    loop = make(capacity.stages, lambda batch: rows.extend(batch.rows))
    with no_sync() if config.parallel.ranks == 1 else contextlib.nullcontext():  # gloo passes through the host
        for messages in turns or [[Submit([request])] for request in requests]:
            loop.turn(messages)
        while loop.turn([]) or loop.awaits_transfers:
            pass
    for scheduler in schedulers:
        scheduler.admissions.audit()
    return [[row for row in rows if row.id == request.id] for request in requests]


def tokens_of(rows):
    return [token for row in rows for token in row.token_ids]


def conversations(count, logprobs=None, **sampling):
    """Prompts under two long prefixes, one inside the other, and under none."""
    draw = random.Random(0)
    long = draw.choices(range(VOCAB_SIZE), k=900)
    prompts = [long[: draw.choice([0, 520, 900, 900])] + draw.choices(range(VOCAB_SIZE), k=3 + i) for i in range(count)]
    return [
        GenerateRequest(i, prompt, Sampling(draw.randint(1, 40), seed=i, **sampling), logprobs=logprobs)
        for i, prompt in enumerate(prompts)
    ]
