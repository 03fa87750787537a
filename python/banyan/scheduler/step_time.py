"""Predicts how long a chunk of a prompt adds to a step, so that streams wait a bounded time for their next tokens.

A token costs its matmuls, and attention over the keys before it. Both costs are learned from the steps that the device
has timed, so they need no table of models or cards.
"""

from banyan.protocol.plan import StepPlan

FIRST_KEYS_PER_TOKEN = 32_768  # until there is evidence, attention over so many keys costs as much as the matmuls
LEARNING_RATE = 0.5
MOST_ERROR = 2.0  # a factor. One odd step, such as one that ran a vision tower, moves the costs no further.


class StepTime:
    def __init__(self) -> None:
        self._token_seconds = 0.0  # zero until a step has been timed
        self._key_seconds = 0.0  # for one token and one key

    def record(self, plan: StepPlan, seconds: float) -> None:
        """Moves each cost towards the truth, by the share of the step that it explains."""
        tokens = sum(plan.counts)
        keys = sum(count * (start + count / 2) for start, count in zip(plan.starts, plan.counts))
        if not self._token_seconds:
            self._token_seconds = seconds / (tokens + keys / FIRST_KEYS_PER_TOKEN)
            self._key_seconds = self._token_seconds / FIRST_KEYS_PER_TOKEN
            return
        matmuls = tokens * self._token_seconds
        attention = keys * self._key_seconds
        predicted = matmuls + attention
        error = min(max(seconds / predicted, 1 / MOST_ERROR), MOST_ERROR)
        self._token_seconds *= error ** (LEARNING_RATE * matmuls / max(matmuls, attention))
        self._key_seconds *= error ** (LEARNING_RATE * attention / max(matmuls, attention))

    def seconds_per_token(self, start: int, count: int) -> float:
        """For a chunk of about `count` tokens that follows `start` others."""
        return self._token_seconds + (start + count / 2) * self._key_seconds
