"""A rank's model without its weights. It is built by the real loaders on torch's meta device, from config.json alone.

So whatever a loader would refuse without reading a weight is refused here, before one is fetched.
"""

from dataclasses import replace

import torch

from banyan.distributed.groups import ParallelContext
from banyan.hub.checkpoint import locate, read_model_config
from banyan.models.load import runs_natively
from banyan.process.memory import GIB
from banyan.runner.loaded import LoadedModel
from banyan.settings import compatibility
from banyan.settings.config import Config, ModelConfig, StartupError

META = torch.device("meta")


def check_before_loading(config: Config, parallel: ParallelContext, device: torch.device) -> None:
    loaded = outline(config, parallel, device, with_tower=False)  # the front reads the tower's settings meanwhile
    if loaded and device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        required = loaded.without_drafts() if loaded.speculation.is_default else loaded
        check_weights_fit(config, required.weight_bytes, free_bytes)


def outline(config: Config, parallel: ParallelContext, device: torch.device, with_tower: bool) -> LoadedModel | None:
    """None for a model on transformers' code, whose layers are known only once it has run."""
    keys = read_model_config(config.model)
    if not runs_natively(config.model, keys):
        from banyan.models.fallback.loader import check_config  # importing transformers takes seconds

        check_config(config.model, keys)
        compatibility.check(config, compatibility.FALLBACK, compatibility.NO_DRAFT_LAYER)
        return None
    runner = replace(config.runner, enable_torch_compile=False)
    weightless = replace(config, model=_without_files(config.model, device), runner=runner)
    return LoadedModel.load(weightless, parallel, device, storage=META, with_tower=with_tower)


def _without_files(config: ModelConfig, device: torch.device) -> ModelConfig:
    """The same model with random weights. What the load format or the device implied is said outright."""
    if config.load_format == "gguf":
        config = replace(config, model_path=str(locate(config.model_path, config)))
    if config.load_format == "bitsandbytes":
        config = replace(config, quantization="bitsandbytes")
    if config.dtype == "auto" and device.type == "cpu":
        config = replace(config, dtype="float32")
    return replace(config, load_format="dummy", torchao_config=None)


def check_weights_fit(config: Config, weight_bytes: int, free_bytes: int) -> None:
    if weight_bytes > free_bytes and has_exact_weights(config):
        raise StartupError(
            f"A rank's weights take {weight_bytes / GIB:.1f} GiB, and its card has {free_bytes / GIB:.1f} GiB free. "
            "Raise --tp-size or --pp-size, or choose a quantized checkpoint or a smaller model."
        )


def has_exact_weights(config: Config) -> bool:
    """An outline counts weights of torchao and of GGUF files as unquantized, since config.json does not size them."""
    is_gguf = read_model_config(config.model).get("quantization_config", {}) == {"quant_method": "gguf"}
    return config.model.torchao_config is None and not is_gguf
