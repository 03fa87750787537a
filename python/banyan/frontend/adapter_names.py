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
        """The name of a request's adapter, or "" for the base model."""
        if lora_path:
            return self._by_name_or_path(lora_path)
        if not self._enabled or not model or model in self._bases:
            return ""
        # A client may write "adapter" or "base:adapter".
        without_base = [model.removeprefix(f"{base}:") for base in self._bases]
        after_colon = model.partition(":")[2]
        for name in model, *without_base, after_colon:
            if name in self.paths:
                return name
        # An unknown model may be a misspelt adapter, so it is never taken for the base.
        message = f"There is no model or adapter named {model[:256]!r}. /v1/models lists them."
        raise RequestError(message, "model", 404, "model_not_found")

    def _by_name_or_path(self, lora_path: str) -> str:
        self.check_enabled("lora_path")
        if lora_path in self.paths:
            return lora_path
        for name, path in self.paths.items():
            if path == lora_path:
                return name
        raise RequestError(f"No adapter named {lora_path[:256]!r} is loaded. /v1/models lists them.", "lora_path")
