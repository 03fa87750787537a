"""The same tests run on a GPU, and without one in Triton's interpreter."""

import os
from dataclasses import replace
from types import SimpleNamespace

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
    if not ON_GPU:
        from triton.runtime import interpreter

        mend_fp8(interpreter, monkeypatch)
        skip_idle_work(interpreter, monkeypatch)
    return kernels


def mend_fp8(interpreter, monkeypatch):
    """The interpreter loses the carry when it rounds to FP8, and misreads its subnormals."""
    convert = interpreter._convert_float

    def mended(values, source, target, rounding):
        if target.is_fp8e4nv():
            return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source.is_fp8e4nv():
            wide = torch.float16 if target.is_fp16() else torch.float32
            return torch.tensor(values).view(torch.float8_e4m3fn).to(wide).numpy()
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", mended)


def skip_idle_work(interpreter, monkeypatch):
    """It computes overflow checks that it never asserts, and patches the language anew for each call in a kernel."""
    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def once_a_launch(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        scope = patch(function)
        return SimpleNamespace(restore=lambda: (patched.clear(), scope.restore()))

    monkeypatch.setattr(interpreter, "_patch_lang", once_a_launch)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))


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
