"""A mixture of experts (MoE): a few of many experts for each token, and perhaps one that all tokens share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import ExpertMatmul
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.mixers.mlp import Mlp, MlpSpec
from banyan.layers.parameters import Parameters, Pieces
from banyan.settings.config import ParallelConfig
from banyan_kernel import Normed, mix_experts, norm
from banyan_kernel.experts import MX_BLOCK, Clamp, Experts, Router, Routing, Stack
from banyan_kernel.fusion import Accumulator


@dataclass(frozen=True)
class MoeSpec(MixerSpec):
    experts: int
    expert: MlpSpec
    routing: Routing
    router_bias: bool = False
    score_correction_bias: bool = False
    shared: MlpSpec | None = None
    shared_gate: bool = False  # a sigmoid of the input scales the shared expert's output
    clamp: Clamp | None = None  # takes the place of the experts' activation
    mxfp4: bool = False
    router_norm: bool = False  # the router's input has a norm weight of its own
    expert_scales: bool = False  # each expert's output has a learned factor

    def build(self, site: MixerSite) -> Mixer:
        moe = Moe(self, site.hidden_size, site.name, site.parameters)
        return sharding.feed_forward(site.parameters.parallel, moe.output, routes=True) or moe

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.experts, "experts", sizes.expert_sets)
        ranks_per_expert = sizes.tp_size // sizes.expert_sets
        if self.mxfp4:
            yield Split(self.expert.width // MX_BLOCK, "MXFP4 blocks of each expert", ranks_per_expert)
        else:
            yield Split(self.expert.width, "columns of each expert", ranks_per_expert)
        if self.shared:
            yield Split(self.shared.width, "columns of the shared expert", sizes.tp_size)

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def activation_width(self) -> int:
        return self.routing.top_k * self.expert.width + (self.shared.width if self.shared else 0)


class Moe:
    def __init__(self, spec: MoeSpec, hidden_size: int, name: str, parameters: Parameters) -> None:
        count, (own, width) = spec.experts, sharding.experts(parameters.parallel, spec.experts, spec.expert.width)
        self.gate = parameters.linear({f"{name}.gate": count}, hidden_size, spec.router_bias)
        score_correction_bias = f"{name}.gate.e_score_correction_bias"
        self.router = Router(
            spec.routing,
            self.gate.matrix,
            self.gate.bias,
            parameters.tensor(score_correction_bias, count, dtype=torch.float32)
            if spec.score_correction_bias
            else None,
        )
        if spec.router_norm:
            self.router = replace(self.router, norm_weight=parameters.weight(f"{name}.gate.norm", hidden_size))
        if spec.expert_scales:
            expert_scales = parameters.tensor(f"{name}.gate.per_expert_scale", count)
            self.router = replace(self.router, expert_scales=expert_scales)

        self._stacks: list[ExpertMatmul] = []

        def stack(whole: str, pieces: Pieces, inputs: Shard) -> Stack:
            module, outputs = f"{name}.experts", list(pieces.values())
            shards = {f"{module}.{piece}": Shard.of(size) for piece, size in pieces.items()}
            self._stacks.append(ExpertMatmul(MatmulLayout(shards, inputs, f"{module}.{whole}"), own))
            bias = parameters.tensor(f"{module}.{whole}_bias", own, outputs) if spec.expert.bias else None
            bias = None if inputs.start else bias  # the first of the ranks that split an expert adds it
            if not spec.mxfp4:
                return Stack(parameters.stacked(module, whole, own, pieces, inputs), bias)
            blocks = own, outputs, Shard._make(edge // MX_BLOCK for edge in inputs)
            packed = parameters.tensor(f"{module}.{whole}_blocks", *blocks, MX_BLOCK // 2, dtype=torch.uint8)
            return Stack(packed, bias, parameters.tensor(f"{module}.{whole}_scales", *blocks, dtype=torch.uint8))

        self.experts = Experts(
            stack("gate_up_proj", {"gate_proj": width, "up_proj": width}, Shard.of(hidden_size)),
            stack("down_proj", {"down_proj": hidden_size}, width),
            spec.clamp or spec.expert.gate_activation,
            None if own.size == count else (own.start, count),
        )
        parameters.stacks += self._stacks
        self.shared = Mlp(spec.shared, hidden_size, f"{name}.shared_expert", parameters) if spec.shared else None
        shared_gate = {f"{name}.shared_expert_gate": 1}
        self.shared_gate = parameters.linear(shared_gate, hidden_size) if spec.shared_gate else None
        self._with_shared = self._take_in_shared_expert()
        parameters.mixtures.append(self._with_shared or (self.router, self.experts))

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Normed), "routing folds the norm in"
        normed = self._mix(x)
        if output is x.stream:
            self._add_shared(normed, x.stream.total)
            return
        parts = x.stream.pending
        assert parts is not None
        x.stream.pending = None
        self._add_shared(normed, parts[0])
        output.defer(parts)

    def output(self, x: Normed) -> Tensor:
        """Returns the block's output instead."""
        normed, parts = self._mix(x), x.stream.pending
        assert parts is not None
        x.stream.pending = None
        return self._add_shared(normed, parts.sum(0))

    def _take_in_shared_expert(self) -> tuple[Router, Experts] | None:
        """The mixture in which the shared expert is every token's last pick, and so takes no launches of its own."""
        shared, experts = self.shared, self.experts
        if shared is None or experts.among or shared.spec.bias or shared.spec.activation != experts.activation:
            return None
        gate_up = experts.gate_up.with_shared(shared.gate_up.weight)
        down = experts.down.with_shared(shared.down.weight)
        if gate_up is None or down is None:
            return None
        shared_gate = self.shared_gate.matrix if self.shared_gate else None
        router = replace(self.router, picks_shared=True, shared_gate=shared_gate)
        return router, replace(experts, gate_up=gate_up, down=down)

    def _shared_runs_apart(self) -> bool:
        """It must also while it has adapters, which are those of a dense block."""
        if self.shared is None:
            return False
        linears = self.shared.gate_up, self.shared.down, self.shared_gate
        return self._with_shared is None or any(linear and linear.lora_delta for linear in linears)

    def _mix(self, x: Normed) -> Tensor:
        shifts = None
        if self.gate.lora_delta:  # routing folds the norm in, so an adapter needs one of its own
            normed = norm(x if self.router.norm_weight is None else replace(x, weight=self.router.norm_weight))
            self.gate.lora_delta(normed, shifts := normed.new_zeros(len(normed), len(self.router.weight)))
        router, experts = self.router, self.experts
        if self._with_shared and not self._shared_runs_apart():
            router, experts = self._with_shared
        return mix_experts(x, router, experts, shifts, [stack.lora_delta for stack in self._stacks])

    def _add_shared(self, normed: Tensor, total: Tensor) -> Tensor:
        if self.shared is None or not self._shared_runs_apart():
            return total
        output = self.shared.output(normed)
        if self.shared_gate is None:
            return total.add_(output)
        return total.addcmul_(output, self.shared_gate(normed).sigmoid_())
