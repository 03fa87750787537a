"""What a request's unset sampling fields are: the operator's choice, or else the checkpoint's, or else neutral."""

import logging
from collections.abc import Mapping
from typing import Any

from banyan.frontend.job import BOUNDS, Bounds
from banyan.protocol.messages import Sampling
from banyan.settings.config import ChatConfig, StartupError

logger = logging.getLogger(__name__)

_NEUTRAL = {name: getattr(Sampling(max_tokens=0), name) for name in BOUNDS}
_LENGTH = "max_new_tokens"


def sampling_defaults(config: ChatConfig, generation_config: Mapping[str, Any]) -> tuple[dict[str, float], int | None]:
    """A default for each field that has bounds, and the operator's default for `max_tokens`, if there is one."""
    defaults = _checkpoint_defaults(generation_config if config.sampling_defaults == "model" else {})
    preferred = config.preferred_sampling_params or {}
    settable = BOUNDS | {_LENGTH: Bounds(1, 2**31)}
    for name, value in preferred.items():
        if name not in settable:
            raise StartupError(f"--preferred-sampling-params has {name!r}, and may set {', '.join(settable)}.")
        kind = int if name == _LENGTH else type(_NEUTRAL[name])
        bounds = settable[name]
        if type(value) not in (int, kind) or not bounds.lowest <= value <= bounds.highest:
            raise StartupError(
                f"--preferred-sampling-params needs {name} from {bounds.lowest:,} to {bounds.highest:,}."
            )
        if name in defaults:
            defaults[name] = kind(value)
    return defaults, preferred.get(_LENGTH)


def _checkpoint_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    defaults = dict(_NEUTRAL)
    for name, bounds in BOUNDS.items():
        value = generation_config.get(name)
        if isinstance(value, int | float) and bounds.lowest <= value <= bounds.highest:
            defaults[name] = type(_NEUTRAL[name])(value)
        elif value is not None:
            logger.warning("Ignoring %s=%r in generation_config.json: it is out of range.", name, value)
    return defaults
