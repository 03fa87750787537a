"""Banyan, an OpenAI-compatible LLM serving runtime."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from banyan.engine import Engine as Engine
    from banyan.protocol.messages import RequestError as RequestError
    from banyan.settings.config import StartupError as StartupError

__version__ = "0.2.0"
_EXPORTS = {
    "Engine": "banyan.engine",
    "RequestError": "banyan.protocol.messages",
    "StartupError": "banyan.settings.config",
}


def __getattr__(name: str) -> Any:
    """Imports on first use: every process imports this package, and most need none of these."""
    if name not in _EXPORTS:
        raise AttributeError(f"module 'banyan' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)
