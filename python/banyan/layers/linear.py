"""A matmul and its weights, in any weight format."""

from dataclasses import dataclass, replace

from torch import Tensor

from banyan.layers.layout import MatmulLayout, Shard
from banyan_kernel import gated_linear, linear, partial_sums
from banyan_kernel.experts import Terms
from banyan_kernel.fusion import Deferred, Epilogue, Gate, Input, LoraDelta
from banyan_kernel.weights import Fp8, Weight


@dataclass(slots=True, eq=False)
class EmbeddingOrHead:
    """What adapters need of the embedding or the head: a matmul of the whole vocabulary, however it is computed."""

    layout: MatmulLayout
    lora_delta: LoraDelta | None = None  # the embedding's is given the token ids


@dataclass(slots=True, eq=False)
class ExpertMatmul:
    """What adapters need of one of the experts' matmuls. Its layout is one expert's, named without the number."""

    layout: MatmulLayout
    experts: Shard
    lora_delta: Terms | None = None


@dataclass(slots=True, eq=False)
class Linear:
    weight: Weight
    bias: Tensor | None = None
    layout: MatmulLayout | None = None  # None for a head that is the embedding
    lora_delta: LoraDelta | None = None

    @property
    def matrix(self) -> Tensor:
        """A weight that is known to be unquantized, as a router's always is."""
        assert isinstance(self.weight, Tensor)
        return self.weight

    def __call__(self, x: Input, epilogue: Epilogue | Deferred = None) -> Tensor:
        if isinstance(epilogue, Deferred):
            parts = partial_sums(x, self.weight, self.bias, self.lora_delta)
            epilogue.defer(parts)
            return parts
        return linear(x, self.weight, self.bias, epilogue, self.lora_delta)

    def gated(self, x: Input, gate: Gate, reader: "Linear") -> Input:
        """The input of `reader`, which may have to run the activation as its prologue, or find it rounded already."""
        if isinstance(reader.weight, Fp8) and reader.weight.rounds_input_by_block and reader.lora_delta is None:
            gate = replace(gate, may_round=True)
        return gated_linear(x, self.weight, self.bias, gate, self.lora_delta)
