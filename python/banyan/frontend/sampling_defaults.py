"""What a request's unset sampling fields are: the operator's choice, or else the checkpoint's, or else neutral."""

import logging
from collections.abc import Mapping
from typing import Any

from banyan.settings.config import ChatConfig, StartupError

logger = logging.getLogger(__name__)

# A field's neutral value, its lowest and its highest.
RANGES: dict[str, tuple[float, float, float]] = {
    "temperature": (1.0, 0, 100),
    "top_k": (0, -1, 2**63 - 1),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "frequency_penalty": (0.0, -2, 2),
    "presence_penalty": (0.0, -2, 2),
    "repetition_penalty": (1.0, 0.01, 2),
}


def sampling_defaults(config: ChatConfig, generation_config: Mapping[str, Any]) -> tuple[dict[str, float], int | None]:
    """A value for each of RANGES, and the operator's for the output's length."""
    defaults = _of_checkpoint(generation_config if config.sampling_defaults == "model" else {})
    preferred, ranges = config.preferred_sampling_params or {}, RANGES | {"max_new_tokens": (0, 1, 2**31)}
    for name, value in preferred.items():
        if name not in ranges:
            raise StartupError(f"--preferred-sampling-params has {name!r}, and may set {', '.join(ranges)}.")
        neutral, lowest, highest = ranges[name]
        if type(value) not in (int, type(neutral)) or not lowest <= value <= highest:
            raise StartupError(f"--preferred-sampling-params needs {name} from {lowest:,} to {highest:,}.")
        if name in defaults:
            defaults[name] = type(neutral)(value)
    return defaults, preferred.get("max_new_tokens")


def _of_checkpoint(generation_config: Mapping[str, Any]) -> dict[str, float]:
    defaults = {}
    for name, (neutral, lowest, highest) in RANGES.items():
        value = generation_config.get(name)
        if isinstance(value, int | float) and lowest <= value <= highest:
            defaults[name] = type(neutral)(value)
            continue
        if value is not None:
            logger.warning("Ignoring %s=%r in generation_config.json: it is out of range.", name, value)
        defaults[name] = neutral
    return defaults
