import random

import pytest

from fuzz.damage import Trials

LONGER = 15  # times as many cases, with --slow


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.fixture
def rounds(request):
    return lambda count: range(count * (LONGER if request.config.getoption("--slow") else 1))


@pytest.fixture
def trials():
    return Trials()


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    from checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("sound"))
