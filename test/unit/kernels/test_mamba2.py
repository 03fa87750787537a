"""Mamba-2's kernels against their twin, and the twin against transformers."""

import pytest
import torch

from banyan_kernel import reference
from banyan_kernel.mamba2 import Mamba2Weights
from recurrent_steps import Row, Step, random_rows

CONV_KERNEL = 4


def new_step(rows, groups, heads, state_size, head_dim, device, width=128):
    channels = heads * head_dim + 2 * groups * state_size
    return Step(rows, [(CONV_KERNEL - 1, channels), (heads, state_size, head_dim)], 2, width, device)


@pytest.mark.parametrize(
    ("rows", "sizes", "width", "biased"),
    [
        pytest.param(random_rows(0, [1, 70, 3, 0, 17]), (2, 4, 12, 40), 24, False, id="odd sizes"),
        pytest.param(random_rows(1, [2, 130]), (1, 2, 128, 64), 32768, True, id="real heads"),
    ],
)
def test_ragged_rows_in_scattered_pages(rows, sizes, width, biased, device, dtype, triton_kernels, assert_near):
    step = new_step(rows, *sizes, device, width)
    (_, channels), (heads, _, head_dim) = step.shapes
    projected = step.draw_tokens(heads * head_dim + channels + heads, dtype)
    weights = Mamba2Weights(
        conv_weight=step.draw(channels, 1, CONV_KERNEL, dtype=dtype),
        conv_bias=step.draw(channels, dtype=dtype) if biased else None,
        A_log=step.draw(heads) - 2,
        dt_bias=step.draw(heads),
        D=step.draw(heads),
        norm_weight=step.draw(heads * head_dim, dtype=dtype),
        norm_eps=1e-5,
    )
    states = step.draw_states(dtype, torch.float32)

    def operation(kernels, states, rows):
        return kernels.selective_scan(projected, weights, *states, rows)

    step.compare(triton_kernels, operation, states, lambda states, target: states[1].read(target), assert_near)


@torch.no_grad()
def test_twin_in_two_steps_equals_the_mixer_of_nemotron_h(assert_near):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHMamba2Mixer

    sizes = {"n_groups": 2, "mamba_num_heads": 4, "ssm_state_size": 16, "mamba_head_dim": 8}
    mixer = NemotronHMamba2Mixer(NemotronHConfig(hidden_size=24, chunk_size=8, **sizes), layer_idx=0).eval()
    steps = [new_step([row], *sizes.values(), "cpu") for row in (Row(20, 0, 1), Row(3, 1, 1))]
    for parameter in mixer.parameters():
        parameter.copy_(steps[0].draw(*parameter.shape) / 2)
    weights = Mamba2Weights(
        conv_weight=mixer.conv1d.weight,
        conv_bias=mixer.conv1d.bias,
        A_log=mixer.A_log,
        dt_bias=mixer.dt_bias,
        D=mixer.D,
        norm_weight=mixer.norm.weight,
        norm_eps=mixer.norm.variance_epsilon,
    )
    hidden = steps[0].draw(23, 24)
    states = steps[0].draw_states(torch.float32, torch.float32)

    outputs = [
        reference.selective_scan(mixer.in_proj(part), weights, *states, step.plan(reference))
        for step, part in zip(steps, hidden.split([20, 3]))
    ]
    assert_near(mixer.out_proj(torch.cat(outputs)), mixer(hidden[None])[0])
