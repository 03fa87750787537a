"""Custom logit processors: the operator's own functions, which a request can only name."""

import json
import logging
import pkgutil
import runpy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from banyan.protocol.messages import Finish
from banyan.protocol.plan import Processing
from banyan.settings.config import StartupError

logger = logging.getLogger(__name__)

# (logits, prompt_ids, output_ids, params). It edits the logits in place, or returns new ones.
Processor = Callable[[Tensor, list[int], list[int], dict[str, Any]], Tensor | None]
MAX_MESSAGE_CHARACTERS = 500


class Processors:
    """Each of `specs` is [NAME=]MODULE:FUNCTION or [NAME=]FILE.py:FUNCTION."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._installed: dict[str, Processor] = {}
        for spec in specs:
            name, _, path = spec.rpartition("=")
            source, _, attribute = path.rpartition(":")
            if not (source and attribute):
                raise StartupError(f"--custom-logit-processors takes NAME=MODULE:FUNCTION, and got {spec!r}.")
            if (name := name or attribute) in self._installed:
                raise StartupError(f"Two logit processors are named {name!r}.")
            self._installed[name] = _load(source, attribute)
        self.names = tuple(self._installed)

    def apply(self, call: Processing, logits: Tensor) -> Finish | None:
        """Changes one row of logits, or leaves it alone and returns how its request ends."""
        try:
            given = logits.float().clone()
            returned = self._installed[call.name](given, call.prompt_ids, call.output_ids, json.loads(call.params))
            result = given if returned is None else returned
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise TypeError(f"it must return None, or a tensor of shape {list(logits.shape)}")
            logits.copy_(result.detach())
        except (Exception, SystemExit) as error:
            refused = isinstance(error, ValueError)  # which is how a processor says that the parameters are wrong
            if not refused:
                logger.exception("The logit processor %r failed.", call.name)
            cause = f"{type(error).__name__}: {error}"[:MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
            message = f"The logit processor {call.name!r} raised {cause}"
            return Finish("error", message=message, status=400 if refused else 500)
        return None


def _load(source: str, attribute: str) -> Processor:
    path = f"{source}:{attribute}"
    try:
        found = runpy.run_path(source)[attribute] if source.endswith(".py") else pkgutil.resolve_name(path)
    except Exception as error:
        raise StartupError(f"Cannot load the logit processor {path}: {type(error).__name__}: {error}") from error
    if not callable(found) or isinstance(found, type):
        raise StartupError(f"The logit processor {path} must be a function, or an object that can be called.")
    return found
