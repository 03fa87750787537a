"""Gated DeltaNet on the recurrent kernels. On Hopper, a CUDA kernel takes the short rows."""

from torch import Tensor

from banyan_kernel.cuda import gated_delta_net as cuda_kernel
from banyan_kernel.gated_delta_net import DeltaNetInputs, DeltaNetState, DeltaNetWeights, KeptInputs
from banyan_kernel.state_rows import SHORT_ROW, StateRows
from banyan_kernel.triton.recurrent.layer import new_layer, sizes_of
from banyan_kernel.triton.recurrent.run import run_long_rows, run_short_rows


def gated_delta_rule(
    inputs: DeltaNetInputs,
    weights: DeltaNetWeights,
    state: DeltaNetState,
    rows: StateRows,
    kept: KeptInputs | None = None,
) -> Tensor:
    q, k, v, z, *_ = inputs
    out = v.new_empty(len(v), v.shape[1] * v.shape[2])
    sizes = sizes_of(state.conv, state.ssm, delta_rule=True)
    in_cuda = cuda_kernel.supports(inputs, state.ssm)
    if in_cuda:
        cuda_kernel.run(inputs, weights, state, rows, kept, out)
        if not len(rows.long_routes):
            return out

    # The CUDA kernel keeps the inputs of short rows itself. The Triton kernels keep none.
    if kept and (not in_cuda or kept.max_row_tokens > SHORT_ROW):
        kept.copy_from(inputs)
    b, a = inputs.b_and_a()
    layer = new_layer(q=q, k=k, v=v, z=z, b=b, a=a, weights=weights, out=out)
    if not in_cuda:
        run_short_rows(layer, sizes, rows, *state)
    run_long_rows(layer, sizes, rows, *state)
    return out
