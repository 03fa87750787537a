"""The same tests run on a GPU, and without one in Triton's interpreter."""

import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture
def triton_kernels(monkeypatch):
    kernels = pytest.importorskip("banyan_kernel.triton")
    if not ON_GPU:  # the interpreter loses the carry when it rounds to FP8, and misreads its subnormals
        from triton.runtime import interpreter

        convert = interpreter._convert_float

        def mended(values, source, target, rounding):
            if target.is_fp8e4nv():
                return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            if source.is_fp8e4nv():
                wide = torch.float16 if target.is_fp16() else torch.float32
                return torch.tensor(values).view(torch.float8_e4m3fn).to(wide).numpy()
            return convert(values, source, target, rounding)

        monkeypatch.setattr(interpreter, "_convert_float", mended)
    return kernels


# The interpreter gets bf16 arithmetic wrong.
@pytest.fixture(params=[torch.float32, torch.bfloat16 if ON_GPU else torch.float16], ids=["fp32", "half"])
def dtype(request):
    return request.param


@pytest.fixture
def assert_near():
    def check(actual, expected):
        """Compares each token's vector, so that one wrong token cannot hide among many."""
        tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[actual.dtype]
        assert actual.shape == expected.shape
        actual, expected = actual.flatten(1).double().cpu(), expected.flatten(1).double().cpu()
        error = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
        assert error.max() < tolerance

    return check
