"""A mixture of experts (MoE): a few of many experts for each token, and perhaps one that all tokens share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from banyan.layers import sharding
from banyan.layers.forward_batch import ForwardBatch
from banyan.layers.layout import MatmulLayout, Shard
from banyan.layers.linear import ExpertMatmul, Linear
from banyan.layers.mixers.interface import Mixer, MixerSite, MixerSpec, Split
from banyan.layers.mixers.mlp import Mlp, MlpSpec
from banyan.layers.parameters import Parameters, Pieces
from banyan.settings.config import ParallelConfig
from banyan_kernel import Normed, mix_experts, norm
from banyan_kernel.experts import MX_BLOCK, Clamp, ExpertActivation, Experts, Router, Routing, Stack
from banyan_kernel.fusion import Accumulator
from banyan_kernel.moe import Mixed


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
    latent_size: int | None = None  # the routed experts work on a projection of this width, and not on the stream

    def build(self, site: MixerSite) -> Mixer:
        moe = Moe(self, site.hidden_size, site.name, site.parameters)
        return sharding.feed_forward(site.parameters.parallel, moe.output, routes=True) or moe

    def splits(self, sizes: ParallelConfig) -> Iterator[Split]:
        yield Split(self.experts, "experts", sizes.expert_sets)
        ranks_per_expert = sizes.tp_size // sizes.expert_sets
        if self.mxfp4:
            yield Split(self.expert.width // MX_BLOCK, "MXFP4 blocks of each expert", ranks_per_expert, evenly=False)
        else:
            yield Split(self.expert.width, "columns of each expert", ranks_per_expert)
        if self.shared:
            yield Split(self.shared.width, "columns of the shared expert", sizes.tp_size)

    @property
    def activation(self) -> ExpertActivation:
        if self.expert.gated:
            return self.clamp or self.expert.gate_activation
        assert self.expert.activation == "relu2"
        return "relu2"

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def activation_width(self) -> int:
        return self.routing.top_k * self.expert.width + (self.shared.width if self.shared else 0)


class Moe:
    def __init__(self, spec: MoeSpec, hidden_size: int, name: str, parameters: Parameters) -> None:
        self.gate = parameters.linear({f"{name}.gate": spec.experts}, hidden_size, spec.router_bias)
        self.router = _build_router(spec, self.gate, f"{name}.gate", parameters)

        # Each rank holds both projections whole. The way back is linear, so it may take a rank's partial sum.
        self._to_latent = self._from_latent = None
        if spec.latent_size:
            self._to_latent = parameters.linear({f"{name}.fc1_latent_proj": spec.latent_size}, hidden_size)
            self._from_latent = parameters.linear({f"{name}.fc2_latent_proj": hidden_size}, spec.latent_size)

        block = MX_BLOCK if spec.mxfp4 else parameters.input_block
        own, width = sharding.experts(parameters.parallel, spec.experts, spec.expert.width, block)
        build = partial(_build_stack, spec, f"{name}.experts", parameters, own)
        inputs = Shard.of(spec.latent_size or hidden_size)
        if spec.expert.gated:
            gate_up, gate_up_matmul = build("gate_up_proj", {"gate_proj": width, "up_proj": width}, inputs)
        else:
            gate_up, gate_up_matmul = build("up_proj", {"up_proj": width}, inputs)
        down, down_matmul = build("down_proj", {"down_proj": inputs.size}, width)
        among = None if own.size == spec.experts else (own.start, spec.experts)
        self.experts = Experts(gate_up, down, spec.activation, among)
        self._matmuls = [gate_up_matmul, down_matmul]
        parameters.stacks += self._matmuls

        self.shared = Mlp(spec.shared, hidden_size, f"{name}.shared_expert", parameters) if spec.shared else None
        shared_gate = {f"{name}.shared_expert_gate": 1}
        self.shared_gate = parameters.linear(shared_gate, hidden_size) if spec.shared_gate else None
        self._with_shared = self._take_in_shared_expert()
        parameters.mixtures.append(self._with_shared or (self.router, self.experts))

    def __call__(self, x: Tensor | Normed, batch: ForwardBatch, output: Accumulator) -> None:
        assert isinstance(x, Normed), "routing folds the norm in"
        output.defer(self._parts(x))

    def output(self, x: Normed) -> Tensor:
        """Returns the block's output instead."""
        return self._parts(x).sum(0)

    def _take_in_shared_expert(self) -> tuple[Router, Experts] | None:
        """The mixture in which the shared expert is every token's last pick, and so takes no launches of its own."""
        shared, experts = self.shared, self.experts
        if shared is None or experts.among or self._to_latent:
            return None
        if shared.spec.bias or shared.spec.activation != experts.activation:
            return None
        gate_up = experts.gate_up.with_shared(shared.gate_up.weight)
        down = experts.down.with_shared(shared.down.weight)
        if gate_up is None or down is None:
            return None
        shared_gate = self.shared_gate.matrix if self.shared_gate else None
        router = replace(self.router, picks_shared=True, shared_gate=shared_gate)
        return router, replace(experts, gate_up=gate_up, down=down)

    def _parts(self, x: Normed) -> Tensor:
        """[parts, tokens, hidden], which add up to the block's output."""
        if self._with_shared and not self._shared_has_adapters():
            return self._mix(x, *self._with_shared).parts
        mixed = self._mix(x, self.router, self.experts)
        if self.shared is not None:
            shared = self.shared.output(mixed.normed)
            if self.shared_gate is None:
                mixed.parts[0].add_(shared)
            else:
                mixed.parts[0].addcmul_(shared, self.shared_gate(mixed.normed).sigmoid_())
        return mixed.parts

    def _shared_has_adapters(self) -> bool:
        """Those are a dense block's, so the shared expert then runs as one."""
        assert self.shared is not None
        linears = self.shared.gate_up, self.shared.down, self.shared_gate
        return any(linear and linear.lora_delta for linear in linears)

    def _mix(self, x: Normed, router: Router, experts: Experts) -> Mixed:
        logit_deltas = None
        if self.gate.lora_delta:  # routing folds the norm in, so an adapter needs one of its own
            normed = norm(x if router.norm_weight is None else replace(x, weight=router.norm_weight))
            logit_deltas = normed.new_zeros(len(normed), len(router.weight))
            self.gate.lora_delta(normed, logit_deltas)
        lora_terms = [matmul.lora_delta for matmul in self._matmuls]
        mixed = mix_experts(x, router, experts, logit_deltas, lora_terms, self._to_latent)
        if self._from_latent is None:
            return mixed
        return mixed._replace(parts=self._from_latent(mixed.parts.sum(0))[None])


def _build_router(spec: MoeSpec, gate: Linear, module: str, parameters: Parameters) -> Router:
    router = Router(spec.routing, gate.matrix, gate.bias)
    if spec.score_correction_bias:
        correction = parameters.tensor(f"{module}.e_score_correction_bias", spec.experts, dtype=torch.float32)
        router = replace(router, correction_bias=correction)
    if spec.router_norm:
        router = replace(router, norm_weight=parameters.weight(f"{module}.norm", gate.matrix.shape[1]))
    if spec.expert_scales:
        router = replace(router, expert_scales=parameters.tensor(f"{module}.per_expert_scale", spec.experts))
    return router


def _build_stack(
    spec: MoeSpec, module: str, parameters: Parameters, own: Shard, whole: str, pieces: Pieces, inputs: Shard
) -> tuple[Stack, ExpertMatmul]:
    """One matmul of this rank's `own` experts: its weights, and what adapters need of it."""
    shards = {f"{module}.{piece}": Shard.of(size) for piece, size in pieces.items()}
    matmul = ExpertMatmul(MatmulLayout(shards, inputs, f"{module}.{whole}"), own)
    outputs = list(pieces.values())
    bias = parameters.tensor(f"{module}.{whole}_bias", own, outputs) if spec.expert.bias else None
    if inputs.start:  # the first of the ranks that split an expert adds it
        bias = None
    if not spec.mxfp4:
        return Stack(parameters.stacked(module, whole, own, pieces, inputs), bias), matmul
    blocks = own, outputs, Shard._make(edge // MX_BLOCK for edge in inputs)
    codes = parameters.tensor(f"{module}.{whole}_blocks", *blocks, MX_BLOCK // 2, dtype=torch.uint8)
    exponents = parameters.tensor(f"{module}.{whole}_scales", *blocks, dtype=torch.uint8)
    return Stack(codes, bias, exponents), matmul
