"""Llama 3.2 Vision's layout: an image is one token, and cross attention reads the patches of its tiles."""

from typing import Any

from banyan.media.layouts import Cut, Layout, Parts


class Canvas(Layout):
    """An item is the image padded to whole tiles. Its grid has a row for each tile, of a vector for each patch."""

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        vision = settings.vision_config
        self._side = vision.image_size
        self._most = vision.max_num_tiles
        self._patches = (vision.image_size // vision.patch_size) ** 2 + 1
        self._arrangements = list(map(tuple, vision.supported_aspect_ratios))  # rows and columns of tiles, from id 1
        if (processor.size["height"], processor.max_image_tiles) != (self._side, self._most):
            raise ValueError(f"the tower takes up to {self._most} tiles of {self._side} pixels, and it makes others")

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        return (1, self._side, self._most * self._side), self._most * self._patches

    def image(self, image: Any) -> Parts:
        tiles, found = self._process(image)
        side = self._side
        rows, columns = self._arrangements[found["aspect_ratio_ids"][0][0] - 1]
        canvas = tiles[: rows * columns].reshape(rows, columns, 3, side, side).transpose(2, 0, 3, 1, 4)
        return [Cut(canvas.reshape(1, 3, rows * side, -1), self.image_id, 1, (rows * columns, self._patches))]

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        """For one item. The tower takes the most tiles there can be, and a mask of the real ones."""
        side = self._side
        rows, columns = (size // side for size in pixels.shape[-2:])
        real = pixels.view(3, rows, side, columns, side).permute(1, 3, 0, 2, 4).flatten(0, 1)
        tiles = pixels.new_zeros(1, 1, self._most, 3, side, side)
        mask = pixels.new_zeros(1, 1, self._most).long()
        tiles[0, 0, : len(real)] = real
        mask[0, 0, : len(real)] = 1
        ids = mask.new_full((1, 1), self._arrangements.index((rows, columns)) + 1)
        return {"pixel_values": tiles, "aspect_ratio_ids": ids, "aspect_ratio_mask": mask}

    def features(self, module: Any, pixels: Any) -> Any:
        """One item at a time, since even the smallest costs the tower as much as the largest."""
        tiles = pixels.shape[-2] * pixels.shape[-1] // self._side**2
        outputs = (module.vision_model(**self.tower_inputs(each)).last_hidden_state for each in pixels)
        return [module.multi_modal_projector(output[0, 0, :tiles]) for output in outputs]
