"""Libraries that only some features need."""

import importlib
from typing import Any

from banyan.settings.config import StartupError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StartupError(f"This needs {module} ({error}). Run: pip install 'banyan-serve[{extra}]'") from error
