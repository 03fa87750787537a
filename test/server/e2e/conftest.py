import pytest

from checkpoints import write_checkpoint
from serving import Server

ON_CPU = ("--device", "cpu", "--dtype", "float32")


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture(scope="package")
def tiny(tiny_model):
    """The whole server on a random model. Its KV pool is smaller than its context."""
    flags = ("--served-model-name", "org/tiny", "--max-total-tokens", 30000)
    with Server(tiny_model, *ON_CPU, *flags, "--max-running-requests", 8, "--max-body-bytes", 4 << 20) as server:
        yield server
