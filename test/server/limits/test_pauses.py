"""The largest requests that the front lets through pause no neighbour in the scheduler or the detokenizer."""

import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from banyan.protocol.messages import Constraint, DetokenizerSettings, GenerateRequest, Logprobs, Sampling
from limits.pauses import CONTEXT, TOKEN, VOCAB_SIZE, Backend

LONGEST_PAUSE = 0.25
ALL_TOKENS = b"\xff" * (VOCAB_SIZE // 8)
STOPS = tuple(f"{number:x>1024}" for number in range(32))


def token_ids(rows, length, seed=0):
    return np.random.default_rng(seed).integers(300, VOCAB_SIZE, (rows, length)).tolist()


def choices(prompts, n=1, max_tokens=40, bias=None, **fields):
    ids = count()
    sampling = Sampling(max_tokens, logit_bias=bias or {})
    return [GenerateRequest(next(ids), prompt, sampling, **fields) for prompt in prompts for _ in range(n)]


def with_own_constraints(constraints):
    return [GenerateRequest(id, [id], Sampling(40), constraint=each) for id, each in enumerate(constraints)]


def bad_words(words, length, seed=0):
    """Each word has two spellings."""
    return Constraint(allowed_tokens=ALL_TOKENS, bad_words=tuple(map(tuple, token_ids(2 * words, length, seed))))


def behind_one_prefix(prompts, length):
    [prefix] = token_ids(1, length - 8)
    return [prefix + own for own in token_ids(prompts, 8)]


def words_of_every_length():
    return Constraint(allowed_tokens=ALL_TOKENS, bad_words=tuple((TOKEN,) * length + (5,) for length in range(1, 128)))


LARGEST = {
    "prompts times choices": lambda: choices(token_ids(32, 2048), n=128),
    "many prompts": lambda: choices(token_ids(4096, 2048)),
    "many prompts behind one prefix": lambda: choices(behind_one_prefix(4096, 2048)),
    "long prompts": lambda: choices(token_ids(64, CONTEXT - 40)),
    "long prompts behind one prefix": lambda: choices(behind_one_prefix(64, CONTEXT - 40)),
    "choices of a long prompt": lambda: choices(token_ids(1, CONTEXT - 40), n=64),
    "logprobs": lambda: choices(token_ids(32, 8), n=128, max_tokens=31, logprobs=Logprobs(128)),
    "logprobs of a long prompt": lambda: choices(token_ids(1, 130_000), logprobs=Logprobs(128, prompt_start=1)),
    "logprobs of many prompts": lambda: choices(token_ids(4096, 30), 1, 1, logprobs=Logprobs(128, prompt_start=1)),
    "allowed tokens": lambda: choices(token_ids(4096, 8), constraint=Constraint(allowed_tokens=ALL_TOKENS)),
    "bad words": lambda: choices(token_ids(256, 8), constraint=bad_words(1024, 8)),
    "long bad words": lambda: choices(token_ids(16, 8), constraint=bad_words(1024, 128)),
    "bad words of every length": lambda: choices(token_ids(256, 8), constraint=words_of_every_length()),
    "bad words for each prompt": lambda: with_own_constraints(bad_words(1024, 8, seed) for seed in range(256)),
    "short bad words for each prompt": lambda: with_own_constraints(bad_words(1024, 2, seed) for seed in range(256)),
    "stops": lambda: choices(token_ids(256, 8), decoding=DetokenizerSettings(STOPS)),
    "stop patterns": lambda: choices(token_ids(256, 8), decoding=DetokenizerSettings(stop_regex=("x{1000}",))),
    "biases": lambda: choices(token_ids(1024, 8), bias=dict.fromkeys(range(1024), 1.0)),
}
QUICK = "prompts times choices", "bad words"


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in LARGEST]
)
def test_largest_request_pauses_nobody_behind_the_front(name):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        pauses = Backend(Path(folder)).measure(LARGEST[name]())
    print(f"{name}: {pauses}")
    assert pauses.tokens
    assert pauses.scheduler < LONGEST_PAUSE and pauses.detokenizer < LONGEST_PAUSE
