"""The flags that `banyan train-draft` has beside the server's."""

from dataclasses import dataclass

from banyan.settings.config import flag
from banyan.settings.ranges import POSITIVE


@dataclass(frozen=True)
class TrainOptions:
    """Training."""

    generate_seconds: float = flag(300.0, "No answer is begun after this much generation.", valid=POSITIVE)
    generate_tokens: int = flag(
        100_000_000, "No answer is begun once there are this many tokens of answers.", valid=POSITIVE
    )
    answer_tokens: int = flag(384, "The longest answer.", valid=POSITIVE)
    sample_tokens: int = flag(
        2048, "The longest prompt with its answer. Prompts that leave no room are skipped.", valid=POSITIVE
    )
    train_seconds: float = flag(600.0, "Training ends, annealed, after this long.", valid=POSITIVE)
    train_steps: int = flag(
        1_000_000, "Training ends, annealed, after this many steps, if that is sooner.", valid=POSITIVE
    )
    batch_tokens: int = flag(8192, "Tokens in a training step.", valid=POSITIVE)
    learning_rate: float = flag(1.5e-3, "The peak learning rate.", valid=POSITIVE)
    draft_vocab_size: int = flag(16384, "How many of the most frequent tokens the head can draft.", valid=POSITIVE)
    save_seconds: float = flag(120.0, "Seconds of training between saves.", valid=POSITIVE)
