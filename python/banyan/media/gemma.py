"""Gemma's layouts. Each item stands between two tokens that open and close it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from banyan.media.layouts import Cut, Layout, Parts, Pixels, arange_beside

# Gemma 3's checkpoints leave these null in the image processor's file.
PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
FRAME_TOKENS = 70  # the most for a frame of Gemma 4's videos


class Gemma3Squares(Layout):
    """An image is squeezed into one square. With pan and scan, crops of a wide or tall one follow it."""

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        # Templates write the opening token as the placeholder, and not the token that vectors replace.
        self.image_id = self.video_id = settings.boi_token_id
        self._side: int = settings.vision_config.image_size
        self._cropping = {name: getattr(processor, name) or default for name, default in PAN_AND_SCAN.items()}
        if (processor.size["height"], processor.size["width"]) != (self._side, self._side):
            raise ValueError(f"the tower takes squares of {self._side} pixels, and it makes others")

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        return (1, self._side, self._side), self.settings.mm_tokens_per_image

    def image(self, image: Any) -> Parts:
        whole, *crops = self._process(image, **self._cropping)[0]
        if not crops:
            return ["\n\n", *self._square(whole), "\n\n"]
        parts: Parts = ["Here is the original image \n\n", *self._square(whole)]
        for index, crop in enumerate(crops):
            lead = " " if index else " and here are some crops to help you see better "
            parts += [f"\n\n{lead}\n\n", *self._square(crop)]
        return [*parts, "\n\n"]

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        parts: Parts = []
        for frame in frames:
            [square] = self._process(frame, do_pan_and_scan=False)[0]
            parts += ["\n\n\n\n" if parts else "\n\n", *self._square(square)]
        return [*parts, "\n\n"]

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        return {"pixel_values": pixels[:, 0]}

    def _square(self, pixels: Pixels) -> Parts:
        settings = self.settings
        cut = Cut(pixels[None], settings.image_token_id, settings.mm_tokens_per_image)
        return [settings.boi_token_id, cut, settings.eoi_token_id]


class Gemma4Budget(Layout):
    """An image keeps its aspect, and is scaled up or down to fill a budget of tokens, `max_soft_tokens`."""

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        settings.audio_config = None  # so that transformers builds no audio tower
        self.video_id = settings.video_token_id
        self._patch_side: int = settings.vision_config.patch_size
        self._pooled: int = settings.vision_config.pooling_kernel_size  # a token's side, in patches
        self._token_side = self._patch_side * self._pooled

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        tokens = self.processor.max_soft_tokens
        return (1, self._token_side, tokens * self._token_side), tokens

    def image(self, image: Any) -> Parts:
        return self._scaled(image, self.image_id, self.processor.max_soft_tokens)

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        parts: Parts = []
        for index, frame in enumerate(frames):
            minutes, seconds = divmod(int(index * interval), 60)
            space = " " if index else ""
            parts += [f"{space}{minutes:02}:{seconds:02} ", *self._scaled(frame, self.video_id, FRAME_TOKENS)]
        return parts

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        """The processor pads every image to its budget. Those of one call have one shape, and need no padding."""
        side = self._patch_side
        rows, columns = (size // side for size in pixels.shape[-2:])
        split = pixels.view(len(pixels), 3, rows, side, columns, side)
        patches = split.permute(0, 2, 4, 3, 5, 1).reshape(len(pixels), rows * columns, -1)
        positions = pixels.new_empty(rows, columns, 2, dtype=int)  # each patch's column and row
        positions[..., 0] = arange_beside(pixels, columns)
        positions[..., 1] = arange_beside(pixels, rows)[:, None]
        return {"pixel_values": patches, "image_position_ids": positions.flatten(0, 1).expand(len(pixels), -1, -1)}

    def _scaled(self, image: Any, token_id: int, budget: int) -> Parts:
        pixels = self.processor.aspect_ratio_preserving_resize(
            image=np.asarray(image).transpose(2, 0, 1),
            patch_size=self._patch_side,
            max_patches=budget * self._pooled**2,
            pooling_kernel_size=self._pooled,
            resample=self.processor.resample,
        )
        cut = Cut(pixels[None], token_id, pixels[0].size // self._token_side**2)
        return [self.settings.boi_token_id, cut, self.settings.eoi_token_id]
