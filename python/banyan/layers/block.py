"""A block is a mixer and its norms. A layer is a tuple of blocks, each of which adds to the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.norm import Norm
from banyan.settings.config import ParallelConfig
from banyan_kernel import Normed, Residual, add_normed, norm, take_rows
from banyan_kernel.fusion import Accumulator, Deferred


@dataclass(frozen=True)
class BlockSpec:
    """Its strings name weights within the layer. The block has only the norms that are named."""

    name: str  # of the mixer's module, or empty if the mixer's weights lie directly in the layer
    mixer: MixerSpec
    input_norm: str | None = None  # pre-norm, as in Llama
    output_norm: str | None = None  # of the mixer's output, before it joins the stream, as in Gemma
    post_norm: str | None = None  # of the stream, after the output has joined it, as in BERT
    stream_scale: str | None = None  # a number that then multiplies the stream. It needs `output_norm`.
    output_norm_eps: float | None = None  # if it differs from the other norms'


LayerSpec = tuple[BlockSpec, ...]


class Block:
    def __init__(self, spec: BlockSpec, layer: MixerSite) -> None:
        """`layer` has the name of the block's layer."""

        def optional_norm(name: str | None, eps: float = layer.norm_eps) -> Norm | None:
            if name is None:
                return None
            module = f"{layer.name}.{name}"
            return Norm.allocate(layer.parameters, module, layer.hidden_size, eps, layer.layer_norms)

        self.cache_index = layer.cache_index if spec.mixer.cache else None
        self.input_norm = optional_norm(spec.input_norm)
        self.mixer = spec.mixer.build(replace(layer, name=f"{layer.name}.{spec.name}") if spec.name else layer)
        output_eps = layer.norm_eps if spec.output_norm_eps is None else spec.output_norm_eps
        self._output_norm = optional_norm(spec.output_norm, output_eps)
        self._post_norm = optional_norm(spec.post_norm)
        self._stream_scale = None
        if spec.stream_scale:
            assert spec.output_norm
            self._stream_scale = layer.parameters.tensor(f"{layer.name}.{spec.stream_scale}", 1)

    def __call__(self, stream: Residual, batch: ForwardBatch) -> None:
        self.add_output(stream, batch, stream)
        if self._post_norm:
            stream.total = norm(self._post_norm(stream))

    def add_output(self, stream: Residual, batch: ForwardBatch, output: Accumulator) -> None:
        x = self.mixer_input(stream)
        if self._output_norm is None:
            self.mixer(x, batch, output)
            return
        unnormed = Deferred()
        self.mixer(x, batch, unnormed)
        add_normed(output, unnormed, self._output_norm.weight, self._output_norm.eps, self._stream_scale)

    def mixer_input(self, stream: Residual) -> Tensor | Normed:
        if self.input_norm:
            return self.input_norm(stream)
        if stream.pending is not None:
            stream.total = take_rows(stream)
            stream.pending = None
        return stream.total


@dataclass(frozen=True)
class ParallelBlocksSpec(MixerSpec):
    """Blocks without caches that all read the same stream, and whose outputs are summed."""

    blocks: tuple[BlockSpec, ...]

    def build(self, site: MixerSite) -> Mixer:
        return ParallelBlocks([Block(block, site) for block in self.blocks])

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        for block in self.blocks:
            yield from block.mixer.splits(sizes)

    @property
    def activation_width(self) -> int:
        return sum(block.mixer.activation_width for block in self.blocks)

    @property
    def top_k(self) -> int:
        return sum(block.mixer.top_k for block in self.blocks)


@dataclass(frozen=True)
class ParallelBlocks:
    blocks: list[Block]

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Tensor), "each of the blocks has an input norm of its own"
        for block in self.blocks:
            block.add_output(Residual(x), batch, output)
