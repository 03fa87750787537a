"""SmolLM2 in float32 over HTTP, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from checkpoints import load_reference
from serving import SMOL, Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions

FLAGS = ("--device", "cpu", "--dtype", "float32")
OPENINGS = [
    "The history of the city of Oslo begins in the eleventh century, when a small trading post was built beside the",
    "To bake a good loaf of bread at home you need only flour, water, salt, yeast and a great deal of patience, and",
    "Once upon a time there was a lighthouse keeper who had never once seen the sea by day, because he always slept",
    "In computer science, a radix tree is a data structure that stores strings so that common prefixes are kept only",
    "Dear colleagues, I am writing to let you know that the meeting on Thursday has been moved to the large room on",
    "The tides are caused by the pull of the moon and the sun on the oceans, and their height at any one port depends",
    "def fibonacci(n):\n    # Returns the nth number of the sequence, without using any recursion at all.\n    a, b =",
    "A banyan is a fig tree that begins its life on another plant, and sends down roots from its branches until they",
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def reference():
    return load_reference(SMOL)


def greedy_cases(tokenizer, reference, tokens):
    """Eight prompts of 20 tokens, each with transformers' greedy output. Neither side stops at EOS."""
    prompts = torch.tensor([tokenizer.encode(text)[:20] for text in OPENINGS])
    settings = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None}
    outputs = reference.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)[:, 20:]
    assert outputs.shape == (8, tokens)
    return list(zip(prompts.tolist(), outputs.tolist()))


@pytest.fixture(scope="module")
def cases(tokenizer, reference):
    return greedy_cases(tokenizer, reference, 20)


@pytest.fixture(scope="module")
def server():
    with Server(SMOL, *FLAGS, "--max-total-tokens", 4096) as server:
        yield server


def complete(server, prompt, tokens, **fields):
    extra = {"ignore_eos": True, "return_token_ids": True, **fields}
    return server.openai().completions.create(
        model=SMOL, prompt=prompt, max_tokens=tokens, temperature=0, extra_body=extra
    )


def test_greedy_output_alone_equals_transformers_cold_and_cached(server, cases, tokenizer):
    prompt, expected = cases[0]
    for cached_tokens in 0, 16:
        reply = complete(server, prompt, 20, cache_salt="alone")
        assert reply.usage.prompt_tokens_details.cached_tokens == cached_tokens
        assert reply.choices[0].token_ids == expected
        assert reply.choices[0].text == tokenizer.decode(expected, skip_special_tokens=True)


def test_greedy_output_in_a_batch_equals_transformers_cold_and_cached(server, cases):
    for cached_tokens in 0, 8 * 16:
        reply = complete(server, [prompt for prompt, _ in cases], 20, cache_salt="batch")
        assert reply.usage.prompt_tokens_details.cached_tokens == cached_tokens
        assert [choice.token_ids for choice in reply.choices] == [expected for _, expected in cases]


@pytest.mark.parametrize(("tokens", "pool_tokens"), [(60, 512), pytest.param(150, 384, marks=pytest.mark.slow)])
def test_greedy_output_equals_transformers_through_chunking_and_retraction(tokens, pool_tokens, tokenizer, reference):
    cases = greedy_cases(tokenizer, reference, tokens)
    flags = ("--chunked-prefill-size", 32, "--max-total-tokens", pool_tokens)
    with Server(SMOL, *FLAGS, *flags) as server, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda case: complete(server, case[0], tokens), cases))
        assert "retracted" in server.log()
    assert [reply.choices[0].token_ids for reply in replies] == [expected for _, expected in cases]


def test_streamed_chat_reply_equals_transformers(server, tokenizer, reference):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt_tokens = inputs["input_ids"].shape[1]
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)[0, prompt_tokens:]
    options = {"temperature": 0, "max_completion_tokens": 40, "stream_options": {"include_usage": True}}
    with server.openai().chat.completions.stream(model=SMOL, messages=messages, **options) as stream:
        reply = stream.get_final_completion()
    assert reply.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in reply.choices[0].message.content and reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, len(expected))
