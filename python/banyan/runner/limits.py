"""The sizes of a runner's tables and steps."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from banyan.models.interface import Model
from banyan.protocol.capacity import most_logit_rows
from banyan.settings.config import Config
from banyan.speculative.choice import Speculation
from banyan.speculative.ngram import RECENT_TOKENS

SCORED_AT_ONCE = 256  # prompt tokens, each of which takes a row of logits


class _Defaults(NamedTuple):
    page_size: int
    rows: int
    captured_tokens: int


DEFAULTS = {"cuda": _Defaults(64, 512, 2048), "cpu": _Defaults(16, 64, 16)}


@dataclass(frozen=True)
class Limits:
    """The sizes that the flags and the device set."""

    page_size: int
    length: int  # of a request
    # The most in a step:
    rows: int
    logits: int
    tokens: int
    captured_tokens: int
    captures_prefill: bool
    draft_nodes: int = 1  # of a slot's tree, with the root
    branches: bool = False  # whether drafts may be trees other than chains
    recent_tokens: int = 0  # of other requests' outputs, that a slot holds for NGRAM
    whole_image_tokens: int = 0  # as in Capacity

    @classmethod
    def of(cls, config: Config, model: Model, device: torch.device, speculation: Speculation, whole: bool) -> "Limits":
        """`whole` says that no prompt may be split."""
        runner = config.runner
        defaults = DEFAULTS[device.type]
        rows = config.scheduler.max_running_requests or defaults.rows
        trees = speculation.trees
        logits = most_logit_rows(rows) if trees else rows
        length = min(model.spec.context_length, runner.max_total_tokens or model.spec.context_length)
        chunk = config.scheduler.chunked_prefill_size
        splits_prompts = chunk > 0 and not whole
        tokens = max(chunk, rows if splits_prompts else length + logits)

        captures_prefill = not runner.disable_prefill_cuda_graph and runner.attention_backend == "triton"
        captured_tokens = min(runner.cuda_graph_max_bs or defaults.captured_tokens, tokens)
        if not captures_prefill:
            captured_tokens = min(captured_tokens, logits)
        if runner.disable_cuda_graph or not model.capturable:
            captured_tokens = 0
        return cls(
            page_size=runner.page_size or defaults.page_size,
            length=length,
            rows=rows,
            logits=logits,
            tokens=tokens,
            captured_tokens=captured_tokens,
            captures_prefill=captures_prefill,
            draft_nodes=speculation.most_nodes,
            branches=bool(trees) and trees[0].width > 1,
            recent_tokens=RECENT_TOKENS if speculation.algorithm == "NGRAM" else 0,
        )

    def with_whole_images(self, longest: int) -> "Limits":
        """Leaves room in the fullest step for an image that cannot be split."""
        return replace(self, tokens=self.tokens + longest, whole_image_tokens=longest)

    @property
    def most_logits(self) -> int:
        """Rows of logits at one time, for sampling or for scoring a prompt."""
        return max(self.logits, SCORED_AT_ONCE)
