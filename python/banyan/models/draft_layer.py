"""A checkpoint's built-in draft (MTP) layer, without its weights. speculative/mtp.py runs it."""

from dataclasses import dataclass

from banyan.layers.block import LayerSpec
from banyan.weights.names import WeightMap


@dataclass(frozen=True)
class DraftLayout:
    """How a family's checkpoints name a draft layer's weights."""

    prefix: str  # of all of them. {index} stands for a layer's number, counted on from the model's own layers.
    # What follows the prefix:
    blocks: str
    embedding_norm: str
    state_norm: str
    join: str  # the matmul over the normed embedding and the normed state
    final_norm: str
    weight_map: WeightMap  # in place of the family's


@dataclass(frozen=True)
class DraftLayerSpec:
    blocks: LayerSpec
    layout: DraftLayout
    indices: range  # of all the draft layers in the checkpoint. The first serves at every depth.

    @property
    def prefixes(self) -> list[str]:
        return [self.layout.prefix.format(index=index) for index in self.indices]
