"""Derives a step's costs from the weights and the caches that this rank holds. It reads only their shapes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from msgspec import structs

from banyan.layers.parameters import Parameters, memory_of
from banyan.models.interface import Model
from banyan.models.transformer import Transformer
from banyan.protocol.cache_spec import CacheSpec, Snapshot, Window
from banyan.protocol.capacity import DrafterTraits
from banyan.protocol.step_cost import AttentionCost, PassCost, StepCosts
from banyan.runner.caches.layout import CacheDtypes
from banyan.runner.loaded import LoadedModel
from banyan.speculative.draft_head import DraftHead, own_cache
from banyan_kernel.experts import Stack
from banyan_kernel.gated_delta_net import MAX_PENDING
from banyan_kernel.weights import Foreign, Fp8, Weight


class Rates(NamedTuple):
    """What a device sustains."""

    bandwidth: float  # bytes a second
    # Operations a second:
    matmul: float  # in 16 bits. FP8 has twice as many.
    attention: float
    recurrence: float
    # Seconds:
    launch: float  # that a kernel takes, however small
    search: float  # for one token of a text


RATES = {
    "cuda": Rates(
        bandwidth=3.0e12, matmul=690e12, attention=400e12, recurrence=30e12, launch=2.5e-6, search=1e-9
    ),  # H100
    "cpu": Rates(bandwidth=20e9, matmul=100e9, attention=20e9, recurrence=5e9, launch=50e-6, search=20e-9),
}

# How many kernels, roughly, wait for one another in:
BLOCK_LAUNCHES = 3
ROUTING_LAUNCHES = 4  # a block with experts, beyond those
COMMIT_LAUNCHES = 2  # one recurrent layer's commit
SAMPLING_LAUNCHES = 6
CATCH_UP_LAUNCHES = 10
LEVEL_LAUNCHES = 15  # a level of drafts, beside its blocks

STATE_OPERATIONS = 6  # for each element of a recurrent state and each token
VERIFYING_MOVES = 3  # a step with drafts reads a state twice, and writes it once


def drafter_traits(loaded: LoadedModel, dtypes: CacheDtypes, device: torch.device) -> DrafterTraits:
    speculation = loaded.speculation
    if speculation.algorithm is None:
        return DrafterTraits()
    costs = step_costs(loaded.model, speculation.head, dtypes, device)
    return DrafterTraits(speculation.algorithm, costs, speculation.copied_nodes, loaded.limits.recent_tokens)


def step_costs(model: Model, head: DraftHead | None, dtypes: CacheDtypes, device: torch.device) -> StepCosts:
    rates = RATES[device.type]
    caches = [model.caches[index] for index in model.held_caches]
    forward = _with_caches(_model_matmuls(model, rates), caches, dtypes, rates)
    states = [cache for cache in caches if isinstance(cache.retention, Snapshot)]
    verifying_states = VERIFYING_MOVES * sum(_cache_bytes(cache, dtypes) for cache in states) / rates.bandwidth
    commit = PassCost(
        launches=len(states) * COMMIT_LAUNCHES * rates.launch,
        state=verifying_states - forward.state,
        state_token=forward.state_token,
    )
    if head is None:
        return StepCosts(forward, commit, search=rates.search)

    blocks = 2 * len(head.caches)
    level = _matmuls(head.parameters, head.output.weight, BLOCK_LAUNCHES * blocks + LEVEL_LAUNCHES, rates)
    level = _with_caches(level, head.caches, dtypes, rates)
    # Storing KV takes only the head's first matmuls. Counting all its dense ones errs on the safe side.
    dense = [linear.weight for linear in head.parameters.linears if linear is not head.output]
    catch_up = _dense_matmuls(dense, CATCH_UP_LAUNCHES, rates) if own_cache(head) else PassCost()
    return StepCosts(forward, commit, catch_up, level, rates.search)


def _model_matmuls(model: Model, rates: Rates) -> PassCost:
    if isinstance(model, Transformer):
        launches = BLOCK_LAUNCHES * sum(map(len, model.layers)) + SAMPLING_LAUNCHES
        return _matmuls(model.parameters, model.head.weight, launches, rates)
    # transformers' code does not say which weights are experts, so all count as dense.
    matrices = [weight for weight in model.weights if weight.ndim > 1]
    return _dense_matmuls(matrices, BLOCK_LAUNCHES * 2 * model.num_layers + SAMPLING_LAUNCHES, rates)


def _matmuls(parameters: Parameters, output: Weight, launches: int, rates: Rates) -> PassCost:
    """All of the parameters' matmuls. `output` makes the logits, and need not be one of them."""
    dense = [linear.weight for linear in parameters.linears if linear.weight is not output]
    launches += ROUTING_LAUNCHES * len(parameters.mixtures)
    cost = _dense_matmuls([*dense, output], launches, rates)
    if not parameters.mixtures:
        return cost

    router, first_experts = parameters.mixtures[0]
    share = router.routing.top_k / first_experts.routed
    stacks = [stack for _, experts in parameters.mixtures for stack in (experts.gate_up, experts.down)]
    return structs.replace(
        cost,
        experts=sum(map(_stack_bytes, stacks)) / rates.bandwidth,
        expert_share=share,
        token=cost.token + share * sum(_stack_token_seconds(stack, rates) for stack in stacks),
    )


def _dense_matmuls(weights: Sequence[Weight], launches: int, rates: Rates) -> PassCost:
    return PassCost(
        launches=launches * rates.launch,
        weights=sum(map(_weight_bytes, weights)) / rates.bandwidth,
        token=sum(_token_seconds(weight, rates) for weight in weights),
    )


def _weight_bytes(weight: Weight) -> int:
    if isinstance(weight, Foreign):  # its library does not say, so take a byte for each weight
        return math.prod(weight.shape)
    return sum(tensor.nbytes for tensor in memory_of(weight))


def _token_seconds(weight: Weight, rates: Rates) -> float:
    speed = 2 * rates.matmul if isinstance(weight, Fp8) else rates.matmul
    return 2 * math.prod(weight.shape) / speed


def _stack_bytes(stack: Stack) -> int:
    return _weight_bytes(stack.weight) + (0 if stack.scales is None else stack.scales.nbytes)


def _stack_token_seconds(stack: Stack, rates: Rates) -> float:
    """For a token that ran all its experts."""
    weights_per_element = 1 if stack.scales is None else 2  # MXFP4 has two in a byte
    return weights_per_element * _token_seconds(stack.weight, rates)


def _cache_bytes(cache: CacheSpec, dtypes: CacheDtypes) -> int:
    """Of one token's KV, or of one state."""
    return sum(math.prod(tensor.shape) * dtypes.of(tensor).itemsize for tensor in cache.tensors)


def _plain_moves(state: CacheSpec) -> float:
    """A plain step reads a state. It writes it too, unless the state can list the update as pending."""
    defers_writes = any(tensor.name == "pending" for tensor in state.tensors)
    return 1 + 1 / (MAX_PENDING + 1) if defers_writes else 2


def _with_caches(cost: PassCost, caches: Iterable[CacheSpec], dtypes: CacheDtypes, rates: Rates) -> PassCost:
    by_window: dict[int | None, AttentionCost] = {}
    state_bytes = 0.0
    state_elements = 0
    for cache in caches:
        num_bytes = _cache_bytes(cache, dtypes)
        if cache.attention is None:
            state_bytes += _plain_moves(cache) * num_bytes
            state_elements += sum(math.prod(tensor.shape) for tensor in cache.tensors)
            continue
        window = cache.retention.size if isinstance(cache.retention, Window) else None
        _, head_dim = cache.tensors[0].shape
        operations = 4 * cache.attention.heads * head_dim  # a multiply and an add, for the score and for the value
        earlier = by_window.get(window, AttentionCost(window, key=0.0, pair=0.0))
        by_window[window] = AttentionCost(
            window, key=earlier.key + num_bytes / rates.bandwidth, pair=earlier.pair + operations / rates.attention
        )
    return structs.replace(
        cost,
        attention=tuple(by_window.values()),
        state=state_bytes / rates.bandwidth,
        state_token=STATE_OPERATIONS * state_elements / rates.recurrence,
    )
