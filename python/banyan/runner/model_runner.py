"""Runs the scheduler's plans on the device."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from banyan.config import Config, RunnerConfig, StartupError
from banyan.messages import Capacity
from banyan.models.loader import load_model
from banyan.plan import StepPlan, StepResult, TokenMasks
from banyan.runner import flashinfer
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.forward import ForwardPass
from banyan.runner.graphs import buckets
from banyan.runner.kv_storage import allocate_kv, working_bytes
from banyan.runner.logprobs import Scores
from banyan.runner.sampler import Sampler
from banyan.runner.slots import SlotTable
from banyan.runner.transfer import download, fence, reserve_staging, upload
from banyan_kernel import Residual, attention_planner

logger = logging.getLogger(__name__)

SCORED_AT_ONCE = 256  # prompt tokens, each of which takes a row of logits
COMPILED_SIZES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 1024]  # any other step runs the kernels of one of these


@dataclass(frozen=True)
class Defaults:
    page_size: int
    max_running_requests: int
    captured_tokens: int


DEFAULTS = {"cuda": Defaults(64, 512, 2048), "cpu": Defaults(16, 64, 16)}


@dataclass(slots=True)
class Flight:
    """A step between its launch and its collection."""

    plan: StepPlan
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)  # with their rows
    scored_rows: list[int] = field(default_factory=list)
    scores: Scores | None = None
    chosen: Tensor | None = None
    wait: Callable[[], None] | None = None


class ModelRunner:
    """Implements plan.Runner. Only `collect` waits for the device."""

    def __init__(self, config: Config) -> None:
        self._device = device = _choose_device(config.runner)
        self._model = load_model(config.model, device)
        self._flights: deque[Flight] = deque()
        try:
            self._allocate(config)
            self._warm_up()
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"{device} ran out of memory while warming up. Lower --mem-fraction-static, --max-total-tokens, "
                "--chunked-prefill-size or --max-running-requests."
            ) from error

    def _allocate(self, config: Config) -> None:
        model, device, runner, defaults = self._model, self._device, config.runner, DEFAULTS[self._device.type]
        spec, page_size = model.spec, runner.page_size or defaults.page_size
        rows = config.scheduler.max_running_requests or defaults.max_running_requests
        length = min(spec.context_length, runner.max_total_tokens or spec.context_length)
        chunk = config.scheduler.chunked_prefill_size
        self._step_tokens = tokens = max(chunk, rows) if chunk > 0 else length + rows
        captured = 0 if runner.disable_cuda_graph else runner.cuda_graph_max_bs or defaults.captured_tokens
        self._captures_prefill = not runner.disable_prefill_cuda_graph and runner.attention_backend == "triton"
        self._captured_tokens = min(captured, tokens if self._captures_prefill else rows)

        self._slots = slots = SlotTable(rows, length, page_size, spec.vocab_size, device)
        truncate = None
        if runner.sampling_backend == "flashinfer":
            flashinfer.prepare_truncate(device)
            truncate = flashinfer.truncate
        working = working_bytes(model, tokens + self._captured_tokens, max(rows, SCORED_AT_ONCE))
        kv, attention = allocate_kv(model, runner, page_size, working, device), None
        if runner.attention_backend == "flashinfer":
            variants = [(layer.attention.scale, layer.attention.window) for layer in spec.layers]
            attention = flashinfer.FlashInferAttention(spec.heads, kv, rows, slots.host_pages.shape[1], variants)
        planner = attention_planner(kv[0, 0], spec.heads)
        buffer = StepBuffer(rows, Shape(tokens, planner.largest_size(tokens, rows)), slots.padding_slot, device)
        self._sampler = Sampler(model, slots.device, buffer.inputs(0), truncate)
        self._forward = ForwardPass(model, kv, slots, buffer, self._sampler.hidden, planner, attention)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self.capacity = Capacity(name, spec.vocab_size, spec.context_length, page_size, kv.shape[2] - 1, rows)

    def _warm_up(self) -> None:
        """Compiles every kernel and captures every graph, so that no request waits for either."""
        rows = self.capacity.max_running_requests
        if self._device.type == "cuda":
            logger.info("Compiling kernels. This is slow only the first time.")
            reserve_staging(self._device)
            for shape in self._forward.shapes([min(size, self._step_tokens) for size in COMPILED_SIZES]):
                self._forward.warm_up(shape)
                self._sampler.sample_eagerly(min(shape.tokens, rows))
        self._forward.capture(buckets(self._captured_tokens), self._captures_prefill)
        self._sampler.capture(buckets(min(self._captured_tokens, rows)))
        if self._device.type == "cuda":  # the largest step has to fit, and its memory stays in torch's cache
            self._forward.warm_up(self._forward.shapes([self._step_tokens])[-1])
            self._sampler.sample_eagerly(rows)
            torch.cuda.synchronize()

    def forward(self, plan: StepPlan) -> None:
        flight = Flight(plan)
        self._slots.apply(plan)
        stream = self._forward.run(Rows.of(plan), plan.shared, keep_stream=bool(plan.scorings))
        if stream is not None and plan.scorings:
            flight.prompt_scores = self._score_prompts(plan, stream)
        self._flights.append(flight)

    def _score_prompts(self, plan: StepPlan, stream: Residual) -> list[tuple[int, Scores]]:
        hidden, found = stream.value(), []
        for scoring in plan.scorings:
            first = sum(plan.counts[: scoring.row]) + scoring.offset
            wanted = self._slots.logprobs[plan.slots[scoring.row]]
            states = hidden[first : first + len(scoring.targets)].split(SCORED_AT_ONCE)
            for part, targets in zip(states, upload(np.array(scoring.targets), self._device).split(SCORED_AT_ONCE)):
                found.append((scoring.row, Scores(self._model.logits(part), targets, [wanted] * len(part))))
        return found

    def sample(self, masks: TokenMasks | None) -> None:
        flight, sampler, wanted = self._flights[-1], self._sampler, self._slots.logprobs
        slots, samples = flight.plan.slots, flight.plan.samples
        if masks is not None:
            sampler.set_masks(masks)
        if wanted:
            flight.scored_rows = [row for row, slot in enumerate(slots) if slot in wanted and samples[row]]
        if flight.scored_rows:
            logits, scored = sampler.sample_eagerly(len(slots)), upload(np.array(flight.scored_rows), self._device)
            asked = [wanted[slots[row]] for row in flight.scored_rows]
            flight.scores = Scores(logits.index_select(0, scored), sampler.chosen.index_select(0, scored), asked)
        else:
            sampler.sample(len(slots))
        flight.chosen, flight.wait = download(sampler.chosen[: len(slots)]), fence(self._device)

    def collect(self) -> StepResult:
        flight = self._flights.popleft()
        assert flight.wait is not None and flight.chosen is not None, "the step has not been sampled"
        flight.wait()
        runs = [[token] if samples else [] for token, samples in zip(flight.chosen.tolist(), flight.plan.samples)]
        result = StepResult(flight.plan.step, runs)
        if flight.scores is not None:
            result.logprobs.update((row, [found]) for row, found in zip(flight.scored_rows, flight.scores.read()))
        for row, scores in flight.prompt_scores:
            result.prompt_logprobs.setdefault(row, []).extend(scores.read())
        return result


def _choose_device(config: RunnerConfig) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise StartupError("--device cuda was given, and torch finds no GPU. Check the driver, or use --device cpu.")
    return torch.device("cpu")
