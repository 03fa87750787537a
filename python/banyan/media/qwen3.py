"""The layouts of Qwen3-VL and of Qwen 3.5 and later. Images are cut as Qwen2-VL's are."""

from collections.abc import Iterable
from typing import Any

from banyan.media.layouts import Parts, Patches


class Qwen3Patches(Patches):
    """Each pair of a video's frames is written as an image, after its time."""

    default_sections = (11, 11, 10)
    interleaves_rope = True
    wraps_frames = True
    # A screenshot in 4K fits. The published limit is twice as high, which would double the memory kept for the tower.
    default_max_pixels = 1 << 23

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        scaled = self._scale_frames(frames, least=self._side**2)
        opening, closing = self.inline.split("{}")
        parts: Parts = []
        for index, pixels in enumerate(self._group(scaled)):
            first = index * self._frames
            last = min(first + self._frames, len(scaled)) - 1
            seconds = (first + last) / 2 * interval
            [cut] = self._cuts([pixels], self.video_id, step=0)
            parts += [f"<{seconds:.1f} seconds>{opening}", cut, closing]
        return parts


class DeepstackPatches(Qwen3Patches):
    """Qwen3-VL's: some layers of the tower give vectors too, which are added after the text model's first layers."""

    default_sections = (24, 20, 20)

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        self.deepstack_layers = len(settings.vision_config.deepstack_visual_indexes)
        if self.deepstack_layers >= settings.text_config.num_hidden_layers:
            raise ValueError("the text model must have more layers than there are deepstack_visual_indexes")

    def features(self, module: Any, pixels: Any) -> Any:
        inputs = self.tower_inputs(pixels)
        found = module.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"], return_dict=True)
        levels = [found.pooler_output, *found.deepstack_features]
        width = found.pooler_output.shape[1]
        vectors = found.pooler_output.new_empty(len(found.pooler_output), len(levels) * width)
        for part, level in zip(vectors.split(width, dim=1), levels):
            part.copy_(level)
        return vectors
