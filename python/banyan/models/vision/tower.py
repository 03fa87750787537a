"""A vision tower and its projector, on transformers' code."""

import copy
import re

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from banyan.checkpoint import read_model_config
from banyan.config import Config
from banyan.layers.parameters import Parameters
from banyan.media.families import VisionFamily, find_vision
from banyan.media.settings import load_layout
from banyan.models.loader import allocating, fill, fill_at_random
from banyan.models.weight_files import find_tensors
from banyan.models.weight_map import Rule, translate

_SAVED_BUFFERS = Rule(r"\.(position_ids|inv_freq)$", None)


class Tower:
    def __init__(self, family: VisionFamily, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        self.layout = layout = load_layout(family, config)
        self._dtype, processor = dtype, layout.processor
        settings = copy.deepcopy(layout.settings)
        text = settings.text_config  # transformers builds this part too, so it is left next to nothing
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        with allocating(dtype, device), device, no_init_weights():
            self._module = transformers.AutoModel.from_config(settings, dtype=dtype, attn_implementation="sdpa")
        delattr(self._module, family.text_module)
        self._module.eval().requires_grad_(False)
        self.parameters = Parameters(dtype, device, 1)
        self.parameters.targets.update(self._module.state_dict())

        normalizes = processor.do_normalize
        numbers = (processor.image_mean, processor.image_std) if normalizes else (0.0, 1.0)
        self._mean, self._std = (torch.tensor(each, device=device).reshape(-1, 1, 1) for each in numbers)
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """[pictures, length, hidden_size], from bytes [pictures, frames, 3, height, width]. It waits for the device."""
        normalized = pixels.float().mul_(self._scale).sub_(self._mean).div_(self._std).to(self._dtype)
        found = self._module.get_image_features(**self.layout.tower_inputs(normalized), return_dict=True).pooler_output
        vectors = found if isinstance(found, Tensor) else torch.cat(list(found))
        if not vectors.isfinite().all():
            raise ValueError(f"its vectors overflow {self._dtype}")
        return vectors.reshape(len(pixels), -1, vectors.shape[-1])


def load_tower(config: Config, dtype: torch.dtype, device: torch.device) -> Tower:
    family = find_vision(read_model_config(config.model))
    assert family is not None
    tower = Tower(family, config, dtype, device)
    if config.model.load_format == "dummy":
        fill_at_random(tower.parameters.targets)
    else:
        own = {name: stored for name, stored in find_tensors(config.model).items() if re.match(family.tower, name)}
        fill(tower.parameters, translate(own, (_SAVED_BUFFERS, Rule(family.tower, r"\1"))), device)
    return tower
