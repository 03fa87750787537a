"""Records steps with torch's profiler, and writes Chrome traces."""

import logging
import secrets
import time
from contextlib import ExitStack

import torch
from torch.profiler import ProfilerActivity

from banyan.protocol.control import StartProfile
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import StepPlan
from banyan.settings.config import user_path

logger = logging.getLogger(__name__)


class Profile:
    """One trace, or one for each stage. A stage's trace is of its first unbroken run of steps."""

    def __init__(self, request: StartProfile, device: torch.device) -> None:
        self._order, self._folder = request, user_path(request.output_dir).absolute()
        kinds = {"CPU": ProfilerActivity.CPU} | ({"GPU": ProfilerActivity.CUDA} if device.type == "cuda" else {})
        self._activities = [kind for name, kind in kinds.items() if name in request.activities]
        if not self._activities:
            raise RequestError(f"`activities` must hold {' or '.join(kinds)} on this device.", "activities")
        self._name = f"banyan-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / self._name).touch()
            (self._folder / self._name).unlink()
        except (OSError, ValueError) as error:
            raise RequestError(f"Cannot write in `output_dir`: {error}", "output_dir") from None
        self._unseen = {"prefill", "decode"} if request.by_stage else {"all"}
        self._skips, self._steps, self._stage = request.start_step, 0, ""
        self._recorder: torch.profiler.profile | None = None
        self._span = ExitStack()  # that marks the current step in the trace
        self._report: list[str] = []

    @property
    def is_active(self) -> bool:
        return bool(self._unseen) or self._recorder is not None

    def before_step(self, plan: StepPlan) -> None:
        if self._skips or not self.is_active:
            self._skips = max(0, self._skips - 1)
            return
        has_prompts = bool(plan.admitted) or sum(plan.counts) - sum(plan.drafts) > len(plan.counts)
        stage = "all" if not self._order.by_stage else "prefill" if has_prompts else "decode"
        if stage != self._stage:
            self._write()
        if stage in self._unseen:
            self._unseen.remove(stage)
            self._stage, self._steps = stage, 0
            self._recorder = torch.profiler.profile(
                activities=self._activities, with_stack=self._order.with_stack, record_shapes=self._order.record_shapes
            )
            self._recorder.start()
        if self._recorder:
            label = f"{'prefill' if has_prompts else 'decode'} step: {len(plan.slots)} rows, {sum(plan.counts)} tokens"
            self._span.enter_context(torch.profiler.record_function(label))

    def after_step(self) -> None:
        self._span.close()
        self._steps += 1
        if self._steps == self._order.num_steps:
            self._write()

    def stop(self) -> str:
        """What was written, a line for each trace."""
        self._unseen.clear()
        self._write()
        return "\n".join(self._report) or "No step ran, so no trace was written."

    def _write(self) -> None:
        if (recorder := self._recorder) is None:
            return
        self._recorder, path = None, self._folder / f"{self._name}-{self._stage}.trace.json.gz"
        try:
            recorder.stop()
            recorder.export_chrome_trace(str(path))
            self._report.append(f"Wrote {path}")
        except (OSError, RuntimeError) as error:  # a full disk is no reason to stop serving
            self._report.append(f"Could not write {path}: {error}")
        logger.info("%s", self._report[-1])
