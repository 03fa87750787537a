"""Has the model answer prompts until the budget is spent."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from banyan.engine import Engine
from banyan.protocol.messages import RequestError
from banyan.settings.config import Config, StartupError
from banyan.text.tokenizer import Tokenizer
from banyan.training import prompts
from banyan.training.options import TrainOptions
from banyan.training.progress import Timer, say
from banyan.training.prompt_file import FilePrompt
from banyan.training.samples import Sample, loops

TEMPERATURE = 0.7
SHORTEST_ANSWER = 4  # a shorter one teaches nothing about the deepest draft
HOPELESS = 1000  # generation gives up after this many prompts without one usable answer


class Generation:
    """Goes on from `samples`, and hands each new one to `keep`."""

    def __init__(self, options: TrainOptions, samples: list[Sample], keep: Callable[[Sample], None]) -> None:
        self._options = options
        self._keep = keep
        self._seen = {(sample.prompt, sample.answer) for sample in samples}
        self._tokens = sum(len(sample.answer) for sample in samples)
        self._earlier_seconds = samples[-1].seconds if samples else 0.0
        self._dropped: Counter[str] = Counter()
        self._began = time.monotonic()
        self._reports = Timer()

    def run(self, config: Config, tokenizer: Tokenizer, chat: bool, given: list[FilePrompt] | None) -> None:
        """The engine has left the device by the time that this returns."""
        with _start_engine(config) as engine:
            info = engine.server_info()
            done = len(self._seen)
            limit = min(self._options.sample_tokens, info["max_req_input_len"])
            rng = random.Random(done)
            if given is not None:
                source = prompts.from_file(engine, given, done)
            elif chat:
                source = prompts.user_turns(engine, tokenizer, rng, limit)
            else:
                source = prompts.documents(tokenizer, rng)
            self._began = time.monotonic()
            workers = info["max_running_requests"] * 9 // 8  # a few requests always wait, so that no slot is idle
            asyncio.run(self._work_together(engine, source, limit, workers))
        self._report()

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _wants_more(self) -> bool:
        if not self._seen and self._dropped.total() >= HOPELESS:
            return False
        return self._seconds < self._options.generate_seconds and self._tokens < self._options.generate_tokens

    async def _work_together(self, engine: Engine, source: prompts.Source, limit: int, workers: int) -> None:
        try:
            await asyncio.gather(*(self._work(engine, source, limit) for _ in range(workers)))
        except RequestError as error:
            raise StartupError(f"Generation failed: {error.message} Run again to resume.") from None

    async def _work(self, engine: Engine, source: prompts.Source, limit: int) -> None:
        while self._wants_more():
            prompt = await source()
            if prompt is None:
                return
            if len(prompt) + SHORTEST_ANSWER > limit:
                self._dropped["too long"] += 1
                continue
            max_tokens = min(self._options.answer_tokens, limit - len(prompt))
            reply = await engine.async_generate(prompt, {"temperature": TEMPERATURE, "max_new_tokens": max_tokens})
            self._judge(Sample(tuple(prompt), tuple(reply["output_ids"]), round(self._seconds, 2)))
            if self._reports.is_due():
                self._report()

    def _judge(self, sample: Sample) -> None:
        if len(sample.answer) < SHORTEST_ANSWER:
            self._dropped["too short"] += 1
        elif loops(sample.answer):
            self._dropped["looping"] += 1
        elif (sample.prompt, sample.answer) in self._seen:
            self._dropped["duplicate"] += 1
        else:
            self._seen.add((sample.prompt, sample.answer))
            self._tokens += len(sample.answer)
            self._keep(sample)

    def _report(self) -> None:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self._dropped.most_common()) or "none"
        say(
            f"Generating: {self._seconds:.0f} s, {len(self._seen):,} answers, {self._tokens:,} tokens, "
            f"{self._tokens / self._seconds:,.0f} tokens/s. Dropped: {dropped}."
        )


def _start_engine(config: Config) -> Engine:
    """An engine with the flags that differ from their defaults."""
    defaults = asdict(Config())
    changed: dict[str, Any] = {}
    for section, flags in asdict(config).items():
        changed |= {name: value for name, value in flags.items() if value != defaults[section][name]}
    return Engine(**changed)
