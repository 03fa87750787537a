"""What can be known without one, of cards and machines other than the H100 with torch's own CUDA libraries."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from banyan_kernel import tuning
from banyan_kernel.cuda import nvrtc
from serving import ENVIRONMENT

SHARED_KIB = {80: 163, 89: 99, 100: 227, 120: 99}  # for a block, by compute capability
NO_COMPILER = """
import torch
from banyan.settings.config import RunnerConfig, StartupError
from banyan.runner.model_runner import choose_device
torch.cuda.is_available = lambda: True
try:
    choose_device(RunnerConfig())
except StartupError as error:
    print(error)
"""


def run(*arguments, **variables):
    pytest.importorskip("triton")
    environment = {name: value for name, value in ENVIRONMENT.items() if name not in ("TRITON_INTERPRET", "CC")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment | variables, text=True)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_and_fit_in_shared_memory(capability):
    cases = run(Path(__file__).with_name("compile_for_card.py"), capability).splitlines()
    assert len(cases) > 15
    assert [case for case in cases if int(case.split()[-1]) > SHARED_KIB[capability] << 10] == []


def test_compiled_drafting_keeps_each_token_with_its_score():
    """The interpreter cannot show this. The script fails if the compiler has parted them."""
    assert len(run(Path(__file__).with_name("compile_for_card.py"), 90, "drafts").splitlines()) == 2


@pytest.mark.parametrize(
    ("version", "cause"), [((12, 8), None), ((11, 8), "NVRTC is 11.8"), (None, "cuda-bindings is missing")]
)
def test_hopper_without_nvrtc_takes_the_portable_kernels(version, cause, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.delattr(nvrtc, "nvrtc", raising=False)
    if version:
        monkeypatch.setattr(nvrtc, "nvrtc", SimpleNamespace(nvrtcVersion=lambda: (0, *version)), raising=False)
    table = tuning.tuning.__wrapped__(torch.device("cuda", 0))
    assert bool(table.persistent or table.streaming or table.splitting or table.unpacking) == (cause is None)
    assert cause in caplog.text if cause else not caplog.text


@pytest.mark.slow
def test_machine_where_triton_cannot_start_is_told_before_any_weight_loads(tmp_path):
    assert "It needs a C compiler" in run("-c", NO_COMPILER, PATH=os.devnull, TRITON_CACHE_DIR=str(tmp_path))
