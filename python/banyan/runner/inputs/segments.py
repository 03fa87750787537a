"""Tells an encoder such as BERT which tokens belong to the second text of a pair."""

from dataclasses import replace

import numpy as np

from banyan.layers.forward_batch import ForwardBatch
from banyan.runner.batch import StepBuffer
from banyan.runner.inputs.interface import StepInput
from banyan.runner.step import Launch, Step
from banyan_kernel.attention.worklist import ordinals


class Segments(StepInput):
    def __init__(self, buffer: StepBuffer, step_tokens: int) -> None:
        self._section = buffer.add_section(step_tokens)

    def prepare(self, step: Step) -> None:
        plan = step.plan
        assert len(plan.pools) == len(plan.slots) and not any(plan.starts), "a bidirectional text is never split"
        second_starts = np.array([pool.second_segment for pool in plan.pools]).repeat(step.rows.counts)
        step.sections[self._section] = (ordinals(step.rows.counts) >= second_starts).astype(np.int64)

    def bind(self, batch: ForwardBatch, launch: Launch) -> ForwardBatch:
        return replace(batch, segments=launch.inputs.sections[self._section][: launch.shape.tokens])
