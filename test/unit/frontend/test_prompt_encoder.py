import asyncio
import base64
import random
from pathlib import Path

import pytest

from banyan.frontend import prompt_encoder
from banyan.frontend.prompt_encoder import PromptTokenizer
from banyan.protocol.messages import RequestError
from banyan.settings.config import ModelConfig
from banyan.text.safe_cuts import find_cuts
from banyan.text.tokenizer import Tokenizer, TooManyTokens
from serving import SMOL
from tokenizer_kinds import KINDS, awkward_text, train

NO_LIMIT = 1 << 30
BASE64 = base64.b64encode(random.Random(0).randbytes(3_000_000)).decode()
SHARED = " ".join(f"the tide at port {number}" for number in range(2000))


class Counting:
    """The real backend, with a count of the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self.backend.encode_batch_fast(texts, **options)


def encoder_of(backend, **options):
    return PromptTokenizer(Tokenizer(backend, {}, Path(), ()), **options)


def encode_together(encoder, texts, special=True, salt="", limit=NO_LIMIT):
    async def run():
        return await asyncio.gather(*(encoder.encode(text, special, salt, limit) for text in texts))

    return asyncio.run(run())


@pytest.mark.parametrize("kind", [*KINDS, SMOL])
@pytest.mark.parametrize("piece_characters", [1, 40])
def test_pieces_give_exactly_the_ids_of_a_full_encode(kind, piece_characters):
    backend = Tokenizer.load(ModelConfig(SMOL)).backend if kind == SMOL else train(kind, multilingual=True)
    encoder, rng = encoder_of(backend, piece_characters=piece_characters, cache_bytes=50_000), random.Random(2)
    prefix = awkward_text(rng, 200, multilingual=True)
    endings = [awkward_text(rng, rng.randrange(150), multilingual=True) for _ in range(150)]
    texts = ["", " ", *(prefix[: rng.randrange(400)] + ending for ending in endings)]
    for special in True, False:
        expected = [backend.encode(text, add_special_tokens=special).ids for text in texts]
        assert encode_together(encoder, texts, special) == expected


def test_common_kinds_can_be_cut_and_the_others_are_left_whole():
    assert [kind for kind in KINDS if find_cuts(train(kind))] == [
        k for k in KINDS if k not in ("prepending", "unsplit")
    ]


def test_shared_prefix_is_encoded_once_for_each_salt():
    backend = Counting(train("llama3"))
    encoder, prompts = encoder_of(backend), [f"{SHARED} question {number}" for number in range(8)]
    encode_together(encoder, prompts)
    encode_together(encoder, [SHARED + " later"])
    assert len(SHARED) <= backend.characters < 1.3 * len(SHARED)
    encode_together(encoder, [SHARED], salt="another tenant")
    assert backend.characters >= 2 * len(SHARED)


def test_caller_that_leaves_does_not_cancel_the_pieces_that_another_waits_for():
    async def run():
        encoder = encoder_of(train("llama3"))
        first, second = (asyncio.create_task(encoder.encode(SHARED, True, "", NO_LIMIT)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        return await second

    assert asyncio.run(run()) == train("llama3").encode(SHARED).ids


def test_overlong_prompt_is_given_up_early():
    backend, rng = Counting(train("llama3")), random.Random(3)
    text = awkward_text(rng, 400_000)
    with pytest.raises(TooManyTokens):
        encode_together(encoder_of(backend), [text], limit=100_000)
    assert backend.characters < len(text) / 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [BASE64, "A" * 4_000_000], ids=["random", "zeros"])
def test_overlong_text_without_spaces_is_never_encoded_whole(kind, text):
    backend = Counting(train(kind))
    with pytest.raises(TooManyTokens):
        encode_together(encoder_of(backend), [text], limit=50_000)
    assert backend.characters < 200_000


@pytest.mark.parametrize("kind", ["llama3", "unsplit"])
def test_long_piece_that_fits_gives_the_ids_of_a_full_encode(kind):
    text = "the tide " * 200 + "the" * 60_000 + " port"
    expected = train(kind).encode(text).ids
    assert encode_together(encoder_of(train(kind)), [text], limit=len(expected)) == [expected]


def test_run_too_long_to_encode_is_refused_though_its_tokens_would_fit(monkeypatch):
    monkeypatch.setattr(prompt_encoder, "MAX_PIECE_CHARACTERS", 150_000)
    with pytest.raises(RequestError, match="run of more than 150,000 characters"):
        encode_together(encoder_of(train("gpt2")), [" " * 300_000])


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "qwen2", "o200k", "gemma"])
def test_next_turn_of_a_chinese_history_encodes_only_what_is_new(kind):
    rng = random.Random(4)
    history = "".join("".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(12)) + "。" for _ in range(3000))
    backend = Counting(train(kind))
    encoder = encoder_of(backend)
    encode_together(encoder, [history])
    backend.characters = 0
    assert encode_together(encoder, [history + "雪？"]) == [train(kind).encode(history + "雪？").ids]
    assert backend.characters < 2000
