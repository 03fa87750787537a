"""A vision tower and its projector, on transformers' code."""

import copy

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.initialization import no_init_weights

from banyan.hub.checkpoint import read_model_config
from banyan.layers.layout import Shard
from banyan.media.families import VisionFamily
from banyan.media.settings import load_layout
from banyan.models.options import allocating
from banyan.models.vision import packed
from banyan.models.vision.slices import Slices
from banyan.settings.config import Config, StartupError
from banyan.weights.model_weights import Weights
from banyan.weights.names import NameRule

_SAVED_BUFFERS = NameRule(r"\.(position_ids|inv_freq)$", None)
# Not cuDNN's, which builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A tower's peak, over the outputs of one layer's matmuls. Measured on Qwen 3.5's, in bfloat16 on a CPU.
ACTIVATIONS_PER_OUTPUT = 2.8


class Tower:
    def __init__(self, family: VisionFamily, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        self.family = family
        self.layout = layout = load_layout(family, config)
        self._dtype = dtype
        processor = layout.processor
        settings = copy.deepcopy(layout.settings)
        text = settings.text_config  # transformers builds this part too, so it is left next to nothing
        text.num_hidden_layers = 0
        text.vocab_size = 1
        text.pad_token_id = None
        try:
            with allocating(dtype, device), device, no_init_weights():
                self._module = transformers.AutoModel.from_config(settings, dtype=dtype, attn_implementation="sdpa")
        except (ValueError, TypeError, KeyError, ImportError) as error:
            raise StartupError(f"transformers cannot build the vision tower: {error!r}") from error
        delattr(self._module, family.text_module)
        self._module.eval().requires_grad_(False)
        if layout.packs:
            self._module.config.vision_config._attn_implementation = packed.NAME

        rules = NameRule(f"^(?!{family.tower})", None), _SAVED_BUFFERS, NameRule(family.tower, r"\1")
        self.weights = weights = Weights(config.model, read_model_config(config.model), rules, dtype, device, 1)
        for name, tensor in self._module.state_dict().items():
            weights.targets[name] = tensor
            weights.shards[name] = [[Shard.of(size)] for size in tensor.shape]
        if not weights.sources and config.model.load_format != "dummy":
            raise StartupError("The checkpoint was saved without its vision tower.")
        weights.load()

        self.slices = Slices(self.layers, device)

        normalizes = processor.do_normalize
        numbers = (processor.image_mean, processor.image_std) if normalizes else (0.0, 1.0)
        self._mean, self._std = (torch.tensor(each, device=device).reshape(-1, 1, 1) for each in numbers)
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0

    @property
    def layers(self) -> list[nn.Module]:
        stacks = (module for module in self._module.modules() if isinstance(module, nn.ModuleList))
        return [layer for stack in stacks for layer in stack]

    def estimate_activation_bytes(self, pixels: int) -> int:
        """The most that `encode` holds at once for a batch of so many pixels, each pair of frames counting once."""
        patches = pixels // self.layout.settings.vision_config.patch_size**2
        outputs = sum(module.out_features for module in self.layers[0].modules() if isinstance(module, nn.Linear))
        return int(ACTIVATIONS_PER_OUTPUT * patches * outputs * self._dtype.itemsize)

    @torch.no_grad()
    @sdpa_kernel(_BACKENDS)
    def encode(self, pixels: Tensor) -> Tensor:
        """[pictures, length, width], from bytes [pictures, frames, 3, rows, columns]. It waits for the device."""
        normalized = pixels.float().mul_(self._scale).sub_(self._mean).div_(self._std).to(self._dtype)
        found = self.layout.features(self._module, normalized)
        vectors = found if isinstance(found, Tensor) else torch.cat(list(found))
        if not vectors.isfinite().all():
            raise ValueError(f"its vectors overflow {self._dtype}")
        return vectors.reshape(len(pixels), -1, vectors.shape[-1])
