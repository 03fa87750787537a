"""Pixtral's layout, which Mistral 3 has: an image keeps about its size, and a token of text ends each row."""

from typing import Any

import numpy as np

from banyan.media.layouts import Cut, Layout, Parts, arange_beside
from banyan.protocol.sizes import cdiv


class PixtralRows(Layout):
    """The patch merger makes one token of each square of `spatial_merge_size` patches a side."""

    packs = True

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        if settings.vision_feature_layer != -1:
            raise ValueError(f"vision_feature_layer is {settings.vision_feature_layer}, and only -1 is supported")
        self._patch_side: int = settings.vision_config.patch_size
        self._token_side: int = self._patch_side * settings.spatial_merge_size
        self._longest_side = int(processor.size["longest_edge"])

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        rows = cdiv(self._longest_side, self._token_side)
        return (1, rows * self._token_side, rows * self._token_side), rows * rows

    def image(self, image: Any) -> Parts:
        shrink = max(1, max(image.size) / self._longest_side)
        columns, rows = (max(1, cdiv(int(side / shrink), self._token_side)) for side in image.size)
        scaled = image.resize((columns * self._token_side, rows * self._token_side), self.processor.resample)
        pixels = np.asarray(scaled).transpose(2, 0, 1)[None]
        return [Cut(pixels, self.image_id, rows * columns, (rows, columns), row_break="[IMG_BREAK]"), "[IMG_END]"]

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        return {"pixel_values": pixels[:, 0], "image_sizes": [pixels.shape[-2:]] * len(pixels)}

    def features(self, module: Any, pixels: Any) -> Any:
        """`get_image_features` would keep every layer's output, and fails on an image of one token."""
        inputs = self.tower_inputs(pixels)
        patches = pixels.shape[-2] * pixels.shape[-1] // self._patch_side**2
        # transformers 5.17 does not tell attention where the images end.
        bounds = arange_beside(pixels, len(pixels) + 1) * patches
        states = module.vision_tower(**inputs, cu_seq_lens_q=bounds, max_length_q=patches).last_hidden_state
        return module.multi_modal_projector(states[0], inputs["image_sizes"])
