"""The adapters that a request may name."""

from banyan.protocol.messages import RequestError
from banyan.settings.config import Config


class AdapterNames:
    def __init__(self, config: Config) -> None:
        self.paths = config.lora.adapters()  # by name
        self._enabled = config.lora.enabled
        self._bases = config.model_names

    def check_enabled(self, param: str) -> None:
        if not self._enabled:
            raise RequestError("This server takes no adapters. Start it with --enable-lora.", param)

    def choose(self, model: str | None, lora_path: str | None) -> str:
        """A request's adapter, or "". Where there are adapters, an unknown model is never taken for the base."""
        if lora_path:
            self.check_enabled("lora_path")
            names = (name for name, path in self.paths.items() if path == lora_path)
            if name := lora_path if lora_path in self.paths else next(names, None):
                return name
            raise RequestError(f"No adapter named {lora_path[:256]!r} is loaded. /v1/models lists them.", "lora_path")
        if not (self._enabled and model) or model in self._bases:
            return ""
        without_base = [model.removeprefix(f"{base}:") for base in self._bases]
        for name in model, *without_base, model.partition(":")[2]:
            if name in self.paths:
                return name
        message = f"There is no model or adapter named {model[:256]!r}. /v1/models lists them."
        raise RequestError(message, "model", 404, "model_not_found")
