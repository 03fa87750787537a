"""The sizes of a runner's tables and steps."""

from dataclasses import dataclass

import torch

from banyan.models.interface import Model
from banyan.protocol.capacity import VERIFIED_TOKENS
from banyan.settings.config import Config

SCORED_AT_ONCE = 256  # prompt tokens, each of which takes a row of logits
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

    @property
    def most_logits(self) -> int:
        """Rows of logits at one time, for sampling or for scoring a prompt."""
        return max(self.logits, SCORED_AT_ONCE)
