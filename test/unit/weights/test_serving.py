"""Quantized models under the real scheduler and runner: in bfloat16, and in CUDA graphs where there is a GPU."""

import pytest

from checkpoints import load_reference, write_checkpoint
from models.comparison import logprob_errors
from models.test_models import load
from models.variants import EXPERTS
from runner.driving import ON_GPU
from weights.writers import awq, fp8_block, fp8_tensor, gptq, modelopt_nvfp4, quantize_checkpoint

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
EXACT_INPUTS, ROUNDED_INPUTS = 0.4, 1.0  # bounds on a logprob's error. The first is that of unquantized bfloat16.


def assert_near(folder, reference, bound, dtype="bfloat16", **flags):
    assert logprob_errors(folder, dtype, reference, **flags).quantile(0.75) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("writer", "bound"),
    [
        pytest.param(fp8_tensor(static=True), ROUNDED_INPUTS, id="static"),
        pytest.param(fp8_block(), ROUNDED_INPUTS, id="blocks"),
        pytest.param(gptq(64, act_order=True), EXACT_INPUTS, id="gptq"),
        pytest.param(awq(128), EXACT_INPUTS, id="awq"),
        pytest.param(modelopt_nvfp4(), EXACT_INPUTS, id="nvfp4"),
    ],
)
def test_quantized_checkpoint_is_served(writer, bound, family, tmp_path):
    settings = WIDE if family == "llama" else WIDE | EXPERTS | {"moe_intermediate_size": 128}
    quantized, expanded = quantize_checkpoint(
        write_checkpoint(tmp_path / "plain", family, **settings), tmp_path, writer
    )
    assert_near(quantized, load_reference(expanded), bound)


@pytest.mark.parametrize(
    ("flag", "value", "bound"),
    [
        ("quantization", "fp8", ROUNDED_INPUTS),
        ("quantization", "bitsandbytes", EXACT_INPUTS),
        ("torchao_config", "int8wo", EXACT_INPUTS),
        pytest.param("torchao_config", "int8dq", ROUNDED_INPUTS, marks=pytest.mark.gpu),
        pytest.param("torchao_config", "int4wo-32", EXACT_INPUTS, marks=pytest.mark.gpu),
        pytest.param("torchao_config", "fp8wo", EXACT_INPUTS, marks=pytest.mark.gpu),
        pytest.param("torchao_config", "fp8dq-per_row", ROUNDED_INPUTS, marks=pytest.mark.gpu),
        pytest.param("torchao_config", "gemlite-4-64", EXACT_INPUTS, marks=pytest.mark.gpu),
    ],
)
def test_model_quantized_on_load_is_served_with_the_weights_that_it_reads_back(flag, value, bound, tmp_path):
    for library in "torchao", "bitsandbytes", "gemlite":
        if library in flag + value:
            pytest.importorskip(library)
    reference = load_reference(write_checkpoint(tmp_path, **WIDE))
    dtype = "float16" if "gemlite" in value else "bfloat16"
    weights = load(tmp_path, "cuda" if ON_GPU else "cpu", dtype=dtype, **{flag: value}).parameters
    assert len(weights.quantized) == 4
    for name, original in reference.state_dict().items():
        rounded = weights.read(name).float().cpu()
        assert (rounded - original).norm() < 0.12 * original.norm()
        original.copy_(rounded)
    assert_near(tmp_path, reference, bound, dtype, **{flag: value})
