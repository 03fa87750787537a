import pytest

from checkpoints import load_reference, write_checkpoint
from native_support import ADMIN_KEY, Native
from serving import ROOT


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)


@pytest.fixture(scope="package")
def reference(model):
    return load_reference(model).requires_grad_(False)


@pytest.fixture(scope="package")
def server(model):
    flags = ("--device", "cpu", "--max-total-tokens", 65536, "--page-size", 4, "--chunked-prefill-size", 32)
    drafts = ("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4, "--disable-adaptive-speculation")
    processors = (
        "--custom-logit-processors",
        "logit_processors:faulty",
        f"up={ROOT}/test/support/logit_processors.py:count_up",
    )
    with Native(
        model, *flags, *drafts, *processors, "--max-running-requests", 8, "--admin-api-key", ADMIN_KEY
    ) as server:
        yield server
