"""The operations of recurrent layers, which take ragged rows' states past their tokens."""

from torch import Tensor

from banyan_kernel.cuda import gated_delta_net as cuda_kernel
from banyan_kernel.devices import kernels_for
from banyan_kernel.gated_delta_net import DeferredProjection, DeltaNetInputs, DeltaNetState, DeltaNetWeights, KeptInputs
from banyan_kernel.mamba2 import Mamba2Weights
from banyan_kernel.matmul import linear
from banyan_kernel.state_rows import StateRows
from banyan_kernel.states import PagedState


def plan_state_rows(routes: Tensor, tokens: int, max_row_tokens: int | None = None) -> StateRows:
    """Sorts routes [rows, ROUTE_COLUMNS] (int32, contiguous) for a step of `tokens`, on the device.

    The result serves one call of each layer. With a `max_row_tokens` of at most SHORT_ROW, a layer is one launch.
    """
    rows = StateRows.zeros(len(routes), tokens, max_row_tokens or tokens, routes.device)
    kernels_for(routes).sort_state_rows(routes, rows)
    return rows


def gated_delta_rule(
    inputs: DeltaNetInputs,
    weights: DeltaNetWeights,
    state: DeltaNetState,
    rows: StateRows,
    kept: KeptInputs | None = None,
) -> Tensor:
    """Takes the rows' states past their tokens, and returns the outputs [tokens, value heads * value_dim].

    q, k and v go through a causal convolution and SiLU, and q and k get unit length. A token decays its head's state
    by exp(g), moves what the state recalls for k towards v by beta, and reads it with q. That is normed and gated by z.
    """
    ba = inputs.ba
    if isinstance(ba, DeferredProjection) and not cuda_kernel.projects(ba, inputs, state.ssm):
        inputs = inputs._replace(ba=linear(ba.x, ba.weight))
    return kernels_for(inputs.q).gated_delta_rule(inputs, weights, state, rows, kept)


def selective_scan(
    projected: Tensor, weights: Mamba2Weights, conv_state: PagedState, ssm_state: PagedState, rows: StateRows
) -> Tensor:
    """Mamba-2 between its two projections, for `projected` [tokens, z | x | B | C | dt]. Returns [tokens, x].

    x, B and C go through a causal convolution and SiLU. A token decays its head's state by exp(A dt), adds B dt x to
    it, and reads it with C. That plus D x is gated by z, and normed by group.
    conv_state is [conv_kernel - 1, x | B | C], and ssm_state [heads, state_size, head_dim] in any float dtype.
    """
    return kernels_for(projected).selective_scan(projected, weights, conv_state, ssm_state, rows)
