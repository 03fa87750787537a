"""A card that the driver lists and torch does not. A script stands in for nvidia-smi."""

import os

import pytest
import torch

from banyan.runner.device import choose_device
from banyan.settings.config import RunnerConfig, StartupError


@pytest.fixture(autouse=True)
def old_driver(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-1f, NVIDIA L4, 23034, 550.127.05'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("cuda", "complaint"),
    [
        ("13.0", "NVIDIA L4.*needs driver 580 or newer, and the driver is 550.127.05"),
        (None, "built for the CPU alone"),
        ("12.8", "CUDA's own error"),
    ],
)
def test_card_that_torch_cannot_use_stops_the_start(monkeypatch, cuda, complaint):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(StartupError, match=complaint):
        choose_device(RunnerConfig())


def test_cpu_may_be_asked_for_by_flag_or_by_hiding_the_card(monkeypatch):
    assert choose_device(RunnerConfig(device="cpu")).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(RunnerConfig()).type == "cpu"
