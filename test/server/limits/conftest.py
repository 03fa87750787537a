import pytest
from tokenizers import Tokenizer

from checkpoints import write_checkpoint
from limits.costs import cap_memory
from serving import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)
    # Real vocabularies have tokens this long, so a text's length alone does not show that it has too many.
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["=" * 128])
    tokenizer.save(str(model / "tokenizer.json"))
    flags = "--device", "cpu", "--max-total-tokens", 65536, "--chunked-prefill-size", 1024
    with Server(model, *flags, "--custom-logit-processors", "logit_processors:upside_down") as server:
        server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], regex="a", max_tokens=1)
        cap_memory(server)
        yield server
