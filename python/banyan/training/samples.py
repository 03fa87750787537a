"""The text that a head learns from: prompts with the model's own answers."""

import random
from collections.abc import Sequence

import msgspec

from banyan.settings.config import StartupError

LOOP_WINDOW = 12
MOST_HELD_OUT = 256  # prompts


class Sample(msgspec.Struct, frozen=True):
    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    seconds: float = 0.0  # of generation, by the time that it was made

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


def loops(tokens: Sequence[int]) -> bool:
    """Whether over a quarter of the runs of LOOP_WINDOW tokens repeat an earlier run."""
    runs = [tuple(tokens[start : start + LOOP_WINDOW]) for start in range(len(tokens) - LOOP_WINDOW + 1)]
    return len(set(runs)) < 0.75 * len(runs)


def split(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on and those to hold out. They share no prompt, and are the same on every run."""
    prompts = sorted({sample.prompt for sample in samples})
    if len(prompts) < 2:
        raise StartupError(
            f"Training needs usable answers to at least 2 different prompts, and has them for {len(prompts)}. "
            "Give more prompts, or raise --generate-seconds, --generate-tokens or --sample-tokens."
        )
    held = set(random.Random(0).sample(prompts, min(1 + len(prompts) // 20, MOST_HELD_OUT)))
    training = [sample for sample in samples if sample.prompt not in held]
    held_out = [sample for sample in samples if sample.prompt in held]
    return training, held_out
