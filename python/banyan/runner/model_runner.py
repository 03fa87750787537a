"""Runs the scheduler's plans on the device."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch

from banyan.distributed.groups import ALONE, ParallelContext
from banyan.kv_transfer.connector import connect
from banyan.kv_transfer.link import Link
from banyan.protocol.capacity import Capacity
from banyan.protocol.control import AsyncControlRequest, StartProfile
from banyan.protocol.messages import MultimodalItem, RequestError
from banyan.protocol.plan import TIMED_TOKENS, Processing, StepPlan, StepResult, TokenMasks
from banyan.protocol.transfer import Transfer, TransferEvent
from banyan.runner.batch import StepBuffer
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.caches.pool import DevicePool
from banyan.runner.caches.sizing import device_memory, pool_budget
from banyan.runner.control.profiler import Profile
from banyan.runner.control.release import Release
from banyan.runner.control.requests import RunnerControl
from banyan.runner.control.updates import Updates
from banyan.runner.device import choose_device
from banyan.runner.draft_room import lack_of_room
from banyan.runner.forward import ForwardPass
from banyan.runner.host_copies import Stopwatch, fence
from banyan.runner.in_flight import InFlightStep
from banyan.runner.inputs.lora import LoraInput
from banyan.runner.inputs.selection import step_inputs
from banyan.runner.loaded import LoadedModel
from banyan.runner.outputs.draft_costs import drafter_traits
from banyan.runner.outputs.processors import Processors
from banyan.runner.outputs.selection import step_output
from banyan.runner.slots import SlotTable
from banyan.runner.step import Step
from banyan.runner.warm_up import drop_graphs, warm_up
from banyan.settings.config import Config, StartupError
from banyan.speculative.choice import common_hindrance

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ModelRunner:
    """Implements plan.Runner. Of a step's calls, only `collect` waits for the device."""

    def __init__(self, config: Config, parallel: ParallelContext = ALONE) -> None:
        self.device = choose_device(config.runner)
        self._config = config
        self._parallel = parallel
        self._processors = Processors(config.chat.custom_logit_processors or ())
        self._profile: Profile | None = None
        self._in_flight: deque[InFlightStep] = deque()
        # The link comes before the weights, so that a missing package or a taken port is found at once.
        link = Link(config, parallel.rank) if config.transfer.disaggregation_mode != "null" else None
        try:
            self.loaded = LoadedModel.load(config, parallel, self.device)
            self._build()
            warm_up(self.forward_pass)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"{self.device} ran out of memory while warming up. Lower --mem-fraction-static, --max-total-tokens, "
                "--chunked-prefill-size or --max-running-requests."
            ) from error
        model = self.loaded.model
        self.connector = connect(config, self.pool, model.weights, link, generates=model.pooling is None)
        self.capacity = self._capacity()
        self._control = self._new_control()

    def forward(self, plan: StepPlan) -> None:
        step = Step.of(plan)
        if not plan.slots:
            self.forward_pass.run(step)
            return
        if self._profile:
            self._profile.before_step(plan)
        is_timed = self.device.type == "cuda" and step.rows.tokens >= TIMED_TOKENS
        stopwatch = Stopwatch() if is_timed else None
        padded_tokens, stream = self.forward_pass.run(step)
        if stopwatch:
            stopwatch.stop()
        in_flight = InFlightStep(
            plan, step.rows, padded_tokens, step.commits, failures=step.failures, stopwatch=stopwatch
        )
        self.forward_pass.output.after_forward(in_flight, stream)
        self._in_flight.append(in_flight)

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        in_flight = self._in_flight[-1]
        self.forward_pass.output.finish(in_flight, masks, processings)
        in_flight.wait = fence(self.device)
        if self._profile:
            self._profile.after_step()

    def collect(self) -> StepResult:
        return self._in_flight.popleft().collect()

    def start_encoding(self, items: Sequence[MultimodalItem]) -> None:
        assert self.loaded.vision is not None
        self.loaded.vision.start_ahead(items)

    def continue_encoding(self, seconds: float) -> bool:
        assert self.loaded.vision is not None
        return self.loaded.vision.tower.slices.run(seconds)

    def start_transfer(self, transfer: Transfer) -> None:
        assert self.connector is not None
        self.connector.start_transfer(transfer)

    def poll_transfers(self, wait: bool = False) -> list[TransferEvent]:
        assert self.connector is not None
        return self.connector.poll_transfers(wait)

    def start_profile(self, request: StartProfile) -> None:
        if self._profile and self._profile.is_active:
            raise RequestError("A profile is being recorded. Call /stop_profile first.")
        self._profile = Profile(request, self.device)

    def stop_profile(self) -> str:
        profile = self._profile
        if profile is None:
            raise RequestError("No profile is being recorded. Call /start_profile first.")
        self._profile = None
        return profile.stop()

    def prepare(self, request: AsyncControlRequest) -> None:
        self._control.prepare(request)

    def is_prepared(self) -> bool:
        return self._control.is_prepared()

    def check(self, request: AsyncControlRequest) -> None:
        self._control.check(request)

    def perform(self, request: AsyncControlRequest) -> str:
        return self._control.perform(request)

    def _build(self) -> None:
        """Makes the tables, then the pool in the memory that is left, then the passes over them."""
        config = self._config
        model = self.loaded.model
        limits = self.loaded.limits
        layout = self.loaded.cache_layout(config, self.device)
        slots = SlotTable(limits, model.spec.vocab_size, layout.num_page_tables, layout.state_columns, self.device)
        self.adapters = LoraInput(config, model, slots, limits.most_logits) if config.lora.enabled else None
        self._or_without_tower(self._working_bytes)  # which runs the tower's trial
        self._settle_drafts()
        self.pool = pool = self._or_without_tower(self._new_pool)
        loaded = self.loaded

        buffer = StepBuffer(limits.rows, limits.logits, limits.tokens, slots.padding_slot, self.device)
        groups = CacheGroups(config, model, pool, slots, buffer, limits)
        self.forward_pass = ForwardPass(
            model=model,
            slots=slots,
            buffer=buffer,
            inputs=step_inputs(loaded, self.adapters, groups, self._parallel),
            groups=groups,
            output=step_output(config, loaded, self.adapters, self._processors, groups, self._parallel),
            limits=limits,
            parallel=self._parallel,
            has_adapters=self.adapters is not None,
        )

    def _or_without_tower(self, attempt: Callable[[], T]) -> T:
        """If the attempt is refused, an optional vision tower is given up, and it is made again."""
        try:
            return attempt()
        except StartupError as error:
            if not self.loaded.has_optional_tower:
                raise
            self.loaded = self.loaded.without_tower(f"With the vision tower, the start failed: {error}")
        gc.collect()  # so that the pool gets the tower's memory
        return attempt()

    def _new_pool(self) -> DevicePool:
        layout = self.loaded.cache_layout(self._config, self.device)
        return DevicePool.in_free_memory(layout, self._config, self.loaded.limits, self._working_bytes(), self.device)

    def _working_bytes(self) -> int:
        loaded = self.loaded
        adapter_bytes = self.adapters.working_bytes(loaded.limits.tokens) if self.adapters else 0
        return loaded.working_bytes(loaded.cache_layout(self._config, self.device), self._parallel) + adapter_bytes

    def _settle_drafts(self) -> None:
        """Lets go of a draft layer that no flag asked for, if it leaves the pool too little. Says what drafts."""
        if self.loaded.speculation.is_default:
            on_gpu = self.device.type == "cuda"
            budget = pool_budget(self._config, device_memory(self.device), self._working_bytes(), on_gpu)
            lack = lack_of_room(self.loaded, self._config, self._parallel, self.device, budget)
            if hindrance := common_hindrance(lack, self._parallel.tensor, self.device):
                self.loaded = self.loaded.without_drafts(hindrance)
        speculation = self.loaded.speculation
        if speculation.hindrance:
            gc.collect()  # so that the pool gets the layer's memory
        is_leader = self._parallel.samples and self._parallel.tensor.rank == 0
        if is_leader and (speculation.hindrance or speculation.is_default):
            logger.info("Drafts: %s", speculation.describe())

    def _capacity(self) -> Capacity:
        loaded = self.loaded
        spec = loaded.model.spec
        encoder = loaded.model.cross_encoder
        size = self.pool.size
        return Capacity(
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            vocab_size=spec.vocab_size,
            context_length=spec.context_length,
            page_size=loaded.limits.page_size,
            num_pages=size.num_pages,
            max_running_requests=size.max_running_requests,
            drafts=self.forward_pass.output.offers,
            drafter=drafter_traits(loaded, self.pool.layout.dtypes, self.device),
            hidden_size=spec.hidden_size,
            processors=self._processors.names,
            spreads_prompts=loaded.spreads_prompts,
            pooling=loaded.model.pooling.about if loaded.model.pooling else None,
            encoder_decoder=encoder.about if encoder else None,
            has_tower=loaded.vision is not None,
            why_text_only=loaded.why_text_only,
            crosses_to_images=encoder is not None and encoder.about is None,
            whole_image_tokens=loaded.limits.whole_image_tokens,
            groups=size.groups,
            extra_pages=size.extra_pages,
            has_full_layers=bool(self.pool.layout.full),
            host_pages=self.connector.host_pages if self.connector else 0,
            ready_host_pages=self.connector.ready_host_pages if self.connector else 0,
            disaggregation_mode=self._config.transfer.disaggregation_mode,
            lora_slots=self._config.lora.max_device_loras if self.adapters else 0,
            adapters=tuple(self.adapters.images) if self.adapters else (),
            stages=self._parallel.stages.size,
        )

    def _new_control(self) -> RunnerControl:
        weights = self.loaded.weights()
        if self.adapters:
            weights.append(self.adapters.banks.memory)
        release = Release(
            weights,
            self.pool.banks,
            self.device,
            drop_graphs=partial(drop_graphs, self.forward_pass),
            warm_up=partial(warm_up, self.forward_pass),
        )
        updates = Updates(self._config.model, self.loaded.model, self.loaded.vision, self.loaded.speculation)
        return RunnerControl(self.adapters, updates, release, self.device)
