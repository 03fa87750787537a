"""Runs the scheduler's plans on the device."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from banyan import compatibility
from banyan.config import Config, RunnerConfig, StartupError
from banyan.distributed.groups import ALONE, Place
from banyan.distributed.relay import Relay
from banyan.messages import VERIFIED_TOKENS, Capacity, Chore, RequestError, StartProfile
from banyan.models.choice import open_model
from banyan.models.compiled import compile_model
from banyan.models.cross_decoder import CrossDecoder
from banyan.models.decoder import Decoder
from banyan.models.interface import Model
from banyan.models.paired.model import Paired
from banyan.models.pooling.loader import Pooled, load_pooled, pools
from banyan.plan import Processing, StepPlan, StepResult, TokenMasks
from banyan.runner import flashinfer
from banyan.runner.adapters import GRAPH_BYTES, Adapters
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.cache_layout import CacheLayout, Shares
from banyan.runner.chores import RunnerChores
from banyan.runner.crossing import Crossing
from banyan.runner.drafting import DraftPass
from banyan.runner.flight import Flight, PooledFlight
from banyan.runner.forward import ForwardPass
from banyan.runner.graphs import buckets
from banyan.runner.grouped_cache import GroupedCache
from banyan.runner.kv_storage import allocate_groups, allocate_kv, working_bytes
from banyan.runner.logprobs import Scores
from banyan.runner.pooler import Pooler
from banyan.runner.prefaces import EncoderPass, PicturePass
from banyan.runner.processors import Processors
from banyan.runner.profiler import Profile
from banyan.runner.release import Release
from banyan.runner.sampler import Sampler
from banyan.runner.slots import SlotTable
from banyan.runner.transfer import download, fence, reserve_staging, upload
from banyan.runner.updates import Updates
from banyan.runner.viewer import Viewer
from banyan.speculative.drafter import Drafter, TreeShape, tree_shapes
from banyan.speculative.eagle import EagleDrafter
from banyan.speculative.head_files import load_head
from banyan.speculative.ngram import NgramDrafter
from banyan_kernel import Residual, attention_planner, take_rows

logger = logging.getLogger(__name__)

SCORED_AT_ONCE = 256  # prompt tokens, each of which takes a row of logits
COMPILED_SIZES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024, 2048]  # other steps run the kernels of these
HEAVY_WEIGHTS = 4 << 30  # bytes. With fewer, launches and KV take most of a decode step.
DEFAULTS = {"cuda": (64, 512, 2048), "cpu": (16, 64, 16)}  # page size, running requests, captured tokens


@dataclass(frozen=True)
class Limits:
    """The sizes that the flags and the device set."""

    page_size: int
    length: int  # of a request
    rows: int  # in a step, as are the next two
    logits: int
    tokens: int
    captured_tokens: int
    captures_prefill: bool

    @classmethod
    def of(cls, config: Config, model: Model, device: torch.device, whole: bool = False) -> "Limits":
        """`whole` says that no prompt may be split."""
        runner, chunk, context_length = config.runner, config.scheduler.chunked_prefill_size, model.spec.context_length
        page_size, rows, captured = DEFAULTS[device.type]
        rows = config.scheduler.max_running_requests or rows
        logits = rows + (VERIFIED_TOKENS if config.speculation.speculative_algorithm else 0)
        length = min(context_length, runner.max_total_tokens or context_length)
        tokens = max(chunk, rows) if chunk > 0 and not whole else max(chunk, length + logits)
        captured = 0 if runner.disable_cuda_graph or not model.capturable else runner.cuda_graph_max_bs or captured
        prefill = not runner.disable_prefill_cuda_graph and runner.attention_backend == "triton"
        captured = min(captured, tokens, tokens if prefill else logits)
        return cls(runner.page_size or page_size, length, rows, logits, tokens, captured, prefill)


class ModelRunner:
    """Implements plan.Runner. Only `collect` waits for the device."""

    def __init__(self, config: Config, place: Place = ALONE) -> None:
        self._device = device = choose_device(config.runner)
        self._place = place
        trees = tree_shapes(config.speculation)
        compatibility.check(config)
        self._processors = Processors(config.chat.custom_logit_processors or ())
        self._profile: Profile | None = None
        pooled = _open_pooled(config, device) if pools(config.model) else None
        self._model = pooled.model if pooled else open_model(config.model, device, place)
        self._layout = CacheLayout.of(self._model, config)
        compatibility.check(config, *_traits(self._model, self._layout))
        if config.runner.enable_torch_compile:
            compile_model(self._model)
        self._flights: deque[Flight] = deque()
        limits = Limits.of(config, self._model, device, whole=pooled is not None and pooled.about.whole)
        try:
            self._allocate(config, limits, trees, pooled)
            self._warm_up(limits)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"{device} ran out of memory while warming up. Lower --mem-fraction-static, --max-total-tokens, "
                "--chunked-prefill-size or --max-running-requests."
            ) from error
        weights = self._model.weights if isinstance(self._model, Decoder) else []
        weights = [*weights, self._adapters.banks.memory] if self._adapters else weights
        weights = [*weights, *self.viewer.tower.weights.tensors()] if self.viewer else weights
        release = Release(weights, self.pools, device, self._drop_graphs, partial(self._warm_up, limits))
        self._chores = RunnerChores(self._adapters, Updates(config.model, self._model, self.viewer), release, device)

    def _allocate(self, config: Config, limits: Limits, trees: list[TreeShape], pooled: Pooled | None) -> None:
        model, device, spec, rows = self._model, self._device, self._model.spec, limits.rows
        heavy = device.type == "cuda" and torch.cuda.memory_allocated(device) >= HEAVY_WEIGHTS  # only they are there
        head = None
        if config.speculation.speculative_algorithm in ("EAGLE", "EAGLE3", "NEXTN"):
            assert isinstance(model, Decoder)
            head = load_head(config, model)
        logits = max(limits.logits, SCORED_AT_ONCE)
        self._adapters = Adapters(config, model, rows, logits) if config.lora.enabled else None
        nodes, branches = (trees[0].nodes, trees[0].width > 1) if trees else (1, False)
        windows = len(self._layout.windows) if self._layout else 0
        self._slots = slots = SlotTable(rows, limits.length, limits.page_size, spec.vocab_size, nodes, device, windows)
        truncate = None
        if config.runner.sampling_backend == "flashinfer":
            flashinfer.prepare_truncate(device)
            truncate = flashinfer.truncate

        taps, groups = (
            (len(head.spec.taps), [model.cache_group, head.cache_group]) if head else (0, [model.cache_group])
        )
        working = working_bytes(model, limits.tokens + limits.captured_tokens, max(limits.logits, SCORED_AT_ONCE), taps)
        self.viewer = viewer = Viewer.open(config, model, rows, limits.tokens, device)
        compatibility.check(config, *[compatibility.IMAGES] if viewer else [])
        working += viewer.working_bytes() if viewer else 0
        working += GRAPH_BYTES if self._adapters else 0
        place, width = self._place, spec.hidden_size
        working += (place.peers.size - 1) * limits.tokens * (spec.picks + 4) * width * model.dtype.itemsize  # gathered
        relay = Relay(place, model.embedding.new_zeros(limits.tokens, width)) if place.stages.size > 1 else None
        self._groups = grouped = attention = None
        if self._layout:
            shares = Shares(self._layout, config.cache, model.dtype, limits.page_size, limits.tokens, rows)
            stores, head_kv = allocate_groups(shares, groups[1:], config.runner, working, device)
            self._groups = grouped = GroupedCache(shares, stores, slots, spec, limits.logits)
            kv, planner = stores.full[0], grouped.planner
            self.pools = [*stores.full, *stores.windows, *(stores.states or ()), *head_kv]
        else:
            kv, *head_kv = allocate_kv(groups, model.dtype, config.runner, limits.page_size, working, device)
            planner = attention_planner(kv[0, 0], spec.heads, spec.plain_softmax, groups[0].latent)
            self.pools = [kv, *head_kv]
        if pooled and pooled.bidirectional:
            planner = replace(planner, causal=False)
        if config.runner.attention_backend == "flashinfer":
            attention = flashinfer.FlashInferAttention(spec.heads, kv, rows, slots.host_pages.shape[1], spec.softmaxes)
        largest = Shape(limits.tokens, planner.largest_size(limits.tokens, rows))
        buffer = StepBuffer(rows, limits.logits, largest, slots.padding_slot, device)
        paged = grouped.paged if grouped else [(kv, slots.device)]
        inputs = buffer.inputs(limits.tokens)
        self._sampler = Sampler(model, slots.device, inputs, truncate, paged if branches else [], place.attention)

        drafter: Drafter = EagleDrafter(head, head_kv[0], trees, rows, limits.tokens) if head else NgramDrafter()
        draft_planner = None
        if head:
            draft_planner = attention_planner(head_kv[0][0, 0], head.spec.layer.attention.heads, True, groups[1].latent)
        self._drafts = DraftPass(drafter, trees, draft_planner, slots, buffer, self._sampler.tips) if trees else None
        self._pooler = pooler = Pooler(pooled, slots, self._sampler.hidden, limits.tokens) if pooled else None
        self._crossing = None
        if isinstance(model, Paired):
            self._crossing = Crossing(
                EncoderPass(model, kv, planner, slots, limits.tokens), planner, slots, limits.tokens
            )
        elif isinstance(model, CrossDecoder) and viewer:
            self._crossing = Crossing(PicturePass(model, kv, viewer, slots), planner, slots, limits.tokens)
        self._forward = ForwardPass(
            model,
            kv,
            slots,
            buffer,
            self._sampler.hidden,
            planner,
            attention,
            pooler.taps if pooler else drafter.taps,
            branches,
            limits.captures_prefill,
            pooler.spans if pooler else None,
            viewer.mrope if viewer else None,
            crossing=self._crossing,
            groups=grouped,
            adapters=self._adapters,
            place=place,
            relay=relay,
        )
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        offers = self._drafts.offers if self._drafts else ()
        sizes = spec.vocab_size, spec.context_length, limits.page_size, kv.shape[2] - 1, rows
        pooling = pooled.about if pooled else None
        self.capacity = Capacity(
            name, *sizes, offers, spec.hidden_size, self._processors.names, heavy, pooling, stages=place.stages.size
        )
        if self._crossing:
            about = model.about if isinstance(model, Paired) else None
            self.capacity = structs.replace(self.capacity, encoder_decoder=about, crosses_to_pictures=not about)
        if grouped:
            self.capacity = grouped.amend(self.capacity)
        if self._adapters:
            places, names = config.lora.max_device_loras, tuple(self._adapters.images)
            self.capacity = structs.replace(self.capacity, adapter_places=places, adapters=names)

    @property
    def weights(self) -> list[Tensor]:
        """Those that tell this model from another."""
        return self._model.weights if isinstance(self._model, Decoder) else [self._model.embedding]

    def _warm_up(self, limits: Limits) -> None:
        """Compiles every kernel and captures every graph, so that no request waits for either."""
        on_gpu, sizes = self._device.type == "cuda", buckets(limits.captured_tokens)
        if on_gpu:
            logger.info("Compiling kernels. This is slow only the first time.")
            reserve_staging(self._device)
            for shape in self._forward.shapes([min(size, limits.tokens) for size in COMPILED_SIZES]):
                self._rehearse(shape)
        self._forward.capture(sizes)
        if self._place.samples and not self._pooler:
            self._sampler.capture(buckets(min(limits.captured_tokens, limits.logits)))
        if self._drafts:
            self._drafts.capture(sizes)
        if on_gpu:  # the largest step has to fit, and its memory stays in torch's cache
            self._rehearse(self._forward.shapes([limits.tokens])[-1])
            torch.cuda.synchronize()

    def _drop_graphs(self) -> None:
        for part in self._forward, self._sampler, self._drafts:
            if part:
                part.capture([])

    def _rehearse(self, shape: Shape) -> None:
        self._forward.warm_up(shape)
        if self._pooler:
            self._pooler.pool(np.array([shape.tokens]))
        elif self._place.samples:
            self._sampler.sample_eagerly(min(shape.tokens, len(self._sampler.hidden)))
        if self._drafts:
            self._drafts.warm_up(shape.tokens)

    def forward(self, plan: StepPlan) -> None:
        if not plan.slots:
            self._forward.run(Rows.none(), [], False)
            return
        if not self._place.samples:
            plan = replace(plan, scorings=[], captures=())
        if self._profile:
            self._profile.before_step(plan)
        if self._crossing:
            plan = self._crossing.begin(plan)
        rows = Rows.of(plan)
        if self._pooler:
            self._pooler.prepare(plan, rows)
        self._slots.apply(plan)
        if self._adapters and plan.admitted:
            self._adapters.admit(plan.admitted)
        embeddings = self._upload_embeddings(plan) if plan.embeddings else None
        failures = self._crossing.compute_prefaces() if self._crossing else {}
        if self.viewer and plan.showings:
            shown, failures = self.viewer.show(plan)
            embeddings = shown + (embeddings or [])
        if self.viewer and self.viewer.mrope:
            self.viewer.mrope.prepare(plan)
        if self._groups and plan.state_rows:
            self._groups.route(rows, plan.state_rows)
        tokens, stream = self._forward.run(rows, plan.shared, bool(plan.scorings or plan.captures), embeddings)
        flight = Flight(plan, rows, tokens, failures=failures)
        if stream is not None and plan.scorings:
            flight.prompt_scores = self._score_prompts(plan, stream)
        if stream is not None and plan.captures:
            flight.states = self._capture(plan, rows, stream)
        self._flights.append(flight)

    def _upload_embeddings(self, plan: StepPlan) -> list[tuple[int, Tensor]]:
        found = []
        for given in plan.embeddings:
            vectors = np.frombuffer(given.vectors, np.float32).reshape(-1, self.capacity.hidden_size)
            found.append((sum(plan.counts[: given.row]), upload(vectors.copy(), self._device)))
        return found

    def _capture(self, plan: StepPlan, rows: Rows, stream: Residual) -> Tensor:
        tokens = np.flatnonzero(np.isin(np.arange(len(rows.counts)), plan.captures).repeat(rows.counts))
        hidden = take_rows(stream, upload(tokens.astype(np.int32), self._device))
        return download(self._model.final_states(hidden).float())

    def _score_prompts(self, plan: StepPlan, stream: Residual) -> list[tuple[int, Scores]]:
        hidden, found = stream.value(), []
        for scoring in plan.scorings:
            first = sum(plan.counts[: scoring.row]) + scoring.offset
            wanted = self._slots.logprobs[plan.slots[scoring.row]]
            if self._adapters:
                self._adapters.expect_logits([plan.slots[scoring.row]], [SCORED_AT_ONCE])
            states = hidden[first : first + len(scoring.targets)].split(SCORED_AT_ONCE)
            for part, targets in zip(states, self._indices(scoring.targets).split(SCORED_AT_ONCE)):
                found.append((scoring.row, Scores(self._model.logits(part), targets, [wanted] * len(part))))
        return found

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        if self._pooler:
            self._pool(self._pooler)
            return
        if not self._place.samples:
            self._hand_on()
            return
        flight, sampler, wanted = self._flights[-1], self._sampler, self._slots.logprobs
        plan, count = flight.plan, flight.rows.logits
        if self._adapters:
            self._adapters.expect_logits(flight.rows.slots, flight.rows.drafts + 1)
        if masks is not None:
            sampler.set_masks(masks)
        edit = partial(self._process, flight, processings) if processings else None
        rows = zip(flight.logit_rows(), plan.slots, plan.samples) if wanted else ()
        if asked := {index: wanted[slot] for own, slot, samples in rows if samples and slot in wanted for index in own}:
            flight.scored, scored = list(asked), self._indices(list(asked))
            logits = sampler.sample_eagerly(count, edit).index_select(0, scored)
            flight.scores = Scores(logits, sampler.chosen.index_select(0, scored), list(asked.values()))
        elif edit:
            sampler.sample_eagerly(count, edit)
        else:
            sampler.sample(count)
        flight.chosen = download(sampler.chosen[:count])
        if plan.drafts:
            flight.paths = download(sampler.paths[: len(plan.slots)])
        if self._drafts:
            self._drafts.run(flight.tokens, flight.rows, plan.shared, plan.drafting)
        for table in self._slots.device.trees if plan.drafting else ():
            self._place.attention.share(table)  # each rank runs the whole drafter, and rounding may set them apart
        if plan.drafting and plan.drafting.reported:
            slots = self._indices([plan.slots[row] for row in plan.drafting.reported])
            flight.trees = [download(table.index_select(0, slots)) for table in self._slots.device.trees]
        flight.wait = fence(self._device)
        if self._profile:
            self._profile.after_step()

    def _pool(self, pooler: Pooler) -> None:
        step = self._flights.pop()
        vectors = pooler.pool(step.rows.counts) if step.plan.pools else None
        self._flights.append(PooledFlight(step.plan, step.rows, step.tokens, states=vectors, wait=fence(self._device)))
        if self._profile:
            self._profile.after_step()

    def _hand_on(self) -> None:
        """An earlier stage of a pipeline has no result. Its next plans bring the tokens that the last one draws."""
        step = self._flights.pop()
        self._slots.set_lengths(step.rows.slots, step.rows.ends)
        self._flights.append(PooledFlight(step.plan, step.rows, step.tokens, wait=fence(self._device)))
        if self._profile:
            self._profile.after_step()

    def _process(self, flight: Flight, processings: Sequence[Processing], logits: Tensor) -> None:
        own = flight.logit_rows()
        for call in processings:
            if failure := self._processors.apply(call, logits[own[call.row].start]):
                flight.failures[call.row] = failure

    def collect(self) -> StepResult:
        return self._flights.popleft().land()

    def start_profile(self, order: StartProfile) -> None:
        if self._profile and self._profile.is_active:
            raise RequestError("A profile is being recorded. Call /stop_profile first.")
        self._profile = Profile(order, self._device)

    def stop_profile(self) -> str:
        if (profile := self._profile) is None:
            raise RequestError("No profile is being recorded. Call /start_profile first.")
        self._profile = None
        return profile.stop()

    def prepare(self, order: Chore) -> None:
        self._chores.prepare(order)

    def is_prepared(self) -> bool:
        return self._chores.is_prepared()

    def check(self, order: Chore) -> None:
        self._chores.check(order)

    def perform(self, order: Chore) -> str:
        return self._chores.perform(order)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(np.array(values), self._device)


def _open_pooled(config: Config, device: torch.device) -> Pooled:
    compatibility.check(config, compatibility.POOLING)
    return load_pooled(config.model, device)


def _traits(model: Model, layout: CacheLayout | None) -> list[compatibility.Feature]:
    traits = {
        compatibility.FALLBACK: not isinstance(model, Decoder | Paired),
        compatibility.CROSS_ATTENTION: isinstance(model, Paired | CrossDecoder),
        compatibility.UNUSUAL_ATTENTION: not model.spec.plain_softmax or model.cache_group.latent,
        compatibility.SEVERAL_POOLS: layout is not None,
        compatibility.RECURRENT: layout is not None and layout.state is not None,
    }
    return [trait for trait, holds in traits.items() if holds]


def choose_device(config: RunnerConfig) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise StartupError("--device cuda was given, and torch finds no GPU. Check the driver, or use --device cpu.")
    return torch.device("cpu")
