"""The ways in which a model wants an image cut up, and written in a prompt.

Pixels stay bytes until they are on the device. The front end calls `image` and `video`, and the runner `features`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banyan.protocol.messages import Placement
from banyan.protocol.sizes import cdiv

Pixels = NDArray[np.uint8]  # [frames, 3, height, width]
VIDEO_FRAME_TOKENS = 768  # the most that Qwen's models were trained on
LONGEST_PADDED_SIDE = 4096


class Cut(NamedTuple):
    """An image, a tile of one or some frames, as a layout gives it. The reader makes a MultimodalItem of it."""

    pixels: Pixels
    token_id: int
    length: int  # of its vectors
    grid: tuple[int, int] = (1, 1)
    placement: Placement | None = None  # as if its run of adjacent items began the prompt
    row_break: str = ""  # text between two rows of its grid


Parts = list[str | int | Cut]
"""What replaces a placeholder: text, token ids and items."""


def arange_beside(tensor: Any, count: int) -> Any:
    """`torch.arange` on the tensor's device. Layouts import no torch, since the HTTP process imports them."""
    return tensor.new_ones(count, dtype=int).cumsum(0) - 1


class Layout(ABC):
    """Has transformers' settings and PIL image processor for the model. Any thread may use it."""

    inline = "{}"  # what surrounds a placeholder, where the chat template does not write it
    packs = False  # its tower lays all patches end to end, and attends within spans of them
    rope_sections: Sequence[int] = ()  # under M-RoPE, how many of a head's pairs turn with each of the three axes
    default_max_pixels: int | None = None  # lowers the checkpoint's limit, unless the operator sets one
    interleaves_rope = False  # the axes take turns among a head's pairs
    deepstack_layers = 0  # a token's vector is followed by one to add after each of so many layers of the text model
    wraps_frames = False  # `video` writes `inline` around each frame, so its tokens around the video are dropped

    def __init__(self, settings: Any, processor: Any) -> None:
        self.settings = settings
        self.processor = processor
        self.image_id: int = settings.image_token_id
        self.video_id = self.image_id

    @property
    @abstractmethod
    def largest(self) -> tuple[tuple[int, int, int], int]:
        """The shape and the length of the largest item."""

    @abstractmethod
    def image(self, image: Any) -> Parts:
        """For a PIL image in RGB."""

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        """The frames are decoded as they are asked for, have one size, and are `interval` seconds apart.

        A model that knows no videos gets each frame as an image.
        """
        return [part for frame in frames for part in self.image(frame)]

    @abstractmethod
    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        """The arguments of `get_image_features`, from a normalized tensor [items, frames, 3, height, width]."""

    def features(self, module: Any, pixels: Any) -> Any:
        """The items' vectors from transformers' model, as one tensor or several."""
        return module.get_image_features(**self.tower_inputs(pixels), return_dict=True).pooler_output

    def _process(self, image: Any, **options: Any) -> tuple[Pixels, Any]:
        found = self.processor(images=[image], do_rescale=False, do_normalize=False, **options)
        pixels = np.asarray(found["pixel_values"]).astype(np.uint8, copy=False)
        return pixels.reshape(-1, *pixels.shape[-3:]), found


class Whole(Layout):
    """LLaVA's: each image or frame is one square."""

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        vision = self.settings.vision_config
        length = (vision.image_size // vision.patch_size) ** 2
        if vision.model_type == "clip_vision_model":  # it has a class token
            length += 1
        if self.settings.vision_feature_select_strategy == "default":  # the first vector is dropped
            length -= 1
        return (1, vision.image_size, vision.image_size), length

    def image(self, image: Any) -> Parts:
        if self.processor.do_pad:  # padding comes before scaling, and would square a long side
            image.thumbnail((LONGEST_PADDED_SIDE, LONGEST_PADDED_SIDE))
        pixels, _ = self._process(image)
        _, length = self.largest
        return [Cut(pixels, self.image_id, length)]

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        return {"pixel_values": pixels[:, 0]}


class Tiles(Layout):
    """Idefics3's: labelled tiles, row by row, and then the whole image at a tile's size."""

    FENCE = "<fake_token_around_image>"

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        side = self.processor.max_image_size["longest_edge"]
        tokens_a_side = side // self.settings.vision_config.patch_size // self.settings.scale_factor
        return (1, side, side), tokens_a_side**2

    def image(self, image: Any, **options: Any) -> Parts:
        pixels, found = self._process(image, do_pad=False, return_row_col_info=True, **options)
        *tiles, whole = (Cut(tile[None], self.image_id, self.largest[1]) for tile in pixels)
        parts: Parts = []
        for index, tile in enumerate(tiles):
            row, column = divmod(index, found["cols"][0][0])
            newline = "\n" if row and not column else ""
            parts += [f"{newline}{self.FENCE}<row_{row + 1}_col_{column + 1}>", tile]
        gap = "\n\n" if tiles else ""
        return [*parts, f"{gap}{self.FENCE}<global-img>", whole, self.FENCE]

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        parts: Parts = []
        for index, frame in enumerate(frames):
            minutes, seconds = divmod(int(index * interval), 60)
            parts += [f"\nFrame from {minutes:02}:{seconds:02}:"]
            parts += self.image(frame, do_resize=False, do_image_splitting=False)
        return [*parts, "\n\n"]

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        return {"pixel_values": pixels}


class Patches(Layout):
    """Qwen2-VL's: an image keeps about its size, frames go in pairs, and positions run along three axes."""

    inline = "<|vision_start|>{}<|vision_end|>"
    packs = True
    default_sections = (16, 24, 24)

    def __init__(self, settings: Any, processor: Any) -> None:
        super().__init__(settings, processor)
        self.video_id = settings.video_token_id
        self.rope_sections = settings.text_config.rope_parameters.get("mrope_section", self.default_sections)
        self._side: int = processor.patch_size * processor.merge_size  # of a token, in pixels
        self._frames: int = processor.temporal_patch_size
        self._least = processor.size["shortest_edge"]
        self._most = processor.size["longest_edge"]

    @property
    def largest(self) -> tuple[tuple[int, int, int], int]:
        tokens = min(self._most // self._side**2, self.settings.text_config.max_position_embeddings)
        rows = int(tokens**0.5)
        columns = cdiv(tokens, rows)
        return (self._frames, rows * self._side, columns * self._side), rows * columns

    def image(self, image: Any) -> Parts:
        pixels = self._scale(image, self._least, self._most)[None]
        return self._cuts([pixels], self.image_id, step=0)

    def video(self, frames: Iterable[Any], interval: float) -> Parts:
        groups = self._group(self._scale_frames(frames, self._least))
        if self.settings.model_type == "qwen2_vl":  # its time counts pairs of frames, however far apart they are
            return self._cuts(groups, self.video_id, step=1)
        step = self.settings.vision_config.tokens_per_second * self._frames * interval
        return self._cuts(groups, self.video_id, step)

    def tower_inputs(self, pixels: Any) -> dict[str, Any]:
        count = len(pixels)
        height, width = pixels.shape[-2:]
        patch = self.processor.patch_size
        merged = self.processor.merge_size
        sides = (height // self._side, merged, patch, width // self._side, merged, patch)
        split = pixels.expand(-1, self._frames, -1, -1, -1).reshape(count, self._frames, 3, *sides)
        # A row for each patch, with the patches of one token together.
        rows = split.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).flatten(5).flatten(0, 4)
        grids = pixels.new_empty(0).long().new_tensor([[1, height // patch, width // patch]] * count)
        return {"pixel_values": rows, "image_grid_thw": grids}

    def _scale_frames(self, frames: Iterable[Any], least: int) -> list[Pixels]:
        most = max(least, min(self._most, VIDEO_FRAME_TOKENS * self._side**2))
        return [self._scale(frame, least, most) for frame in frames]

    def _group(self, frames: list[Pixels]) -> list[Pixels]:
        """Stacks the frames in pairs. An odd frame at the end is repeated."""
        padded = frames + frames[-1:] * (-len(frames) % self._frames)
        return [np.stack(padded[first : first + self._frames]) for first in range(0, len(padded), self._frames)]

    def _scale(self, image: Any, least: int, most: int) -> Pixels:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width = smart_resize(image.height, image.width, self._side, least, most)
        return np.asarray(image.resize((width, height), self.processor.resample)).transpose(2, 0, 1)

    def _cuts(self, groups: list[Pixels], token_id: int, step: float) -> Parts:
        """An item for each group of frames. `step` is how far M-RoPE's time moves from one group to the next."""
        rows, columns = (size // self._side for size in groups[0].shape[-2:])
        parts: Parts = []
        for index, pixels in enumerate(groups):
            time = int(index * step)
            shift = max(time + 1, rows, columns) - (index + 1) * rows * columns
            parts.append(Cut(pixels, token_id, rows * columns, (rows, columns), Placement(time, 0, shift)))
        return parts
