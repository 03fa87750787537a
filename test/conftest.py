import os
import shutil
import signal

import pytest

if not shutil.which("nvidia-smi"):  # Triton reads this as it is imported, which collecting any test may do
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with SIGINT ignored, and the job's children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu:
        return
    import torch  # takes seconds, which runs of the torch-free tests need not pay

    for item in on_gpu:
        item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))
