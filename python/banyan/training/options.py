"""The flags that `banyan train-draft` has beside the server's."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from banyan.settings.config import StartupError, flag


@dataclass(frozen=True)
class Options:
    generate_seconds: float = flag(300.0, "No answer is begun after this much generation.")
    generate_tokens: int = flag(100_000_000, "No answer is begun once there are this many tokens of answers.")
    answer_tokens: int = flag(384, "The longest answer.")
    sample_tokens: int = flag(2048, "The longest prompt with its answer. Prompts that leave no room are skipped.")
    train_seconds: float = flag(600.0, "Training ends, annealed, after this long.")
    train_steps: int = flag(1_000_000, "Training ends, annealed, after this many steps, if that is sooner.")
    batch_tokens: int = flag(8192, "Tokens in a training step.")
    learning_rate: float = flag(1.5e-3, "The peak learning rate.")
    draft_vocab_size: int = flag(16384, "How many of the most frequent tokens the head can draft.")
    save_seconds: float = flag(120.0, "Seconds of training between saves.")

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 < (value := getattr(self, field.name)) < float("inf"):
                raise StartupError(f"{_spell(field.name)} must be a number greater than 0, and is {value}.")

    @classmethod
    def add_to(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("Training")
        for field in fields(cls):
            about = f"{field.metadata['help']} Default: {field.default:,}."
            kind = type(field.default)
            group.add_argument(_spell(field.name), type=kind, default=field.default, metavar="N", help=about)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")
