"""Encoder-decoders through the real processes: real weights on /generate, /v1/completions and Engine."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import banyan
from serving import Server

FLAN = "google/flan-t5-small"
TEXTS = ["Translate English to German: The house is wonderful.", "Please answer: what is the capital of Germany?"]
ARTICLE = (
    "The city council voted on Tuesday to rebuild the harbour bridge, which has been closed since a storm damaged it "
    "in March. The work will cost 40 million euros and is expected to take two years. Until then, a ferry will carry "
    "commuters across the bay every twenty minutes. The mayor said that local firms had lost a third of their trade "
    "since the closure, and promised to cut their taxes. Opponents argued that a tunnel would last longer."
)


def answers(model, texts, length):
    """transformers' prompt ids, greedy output ids without the decoder's start, and text, for each text."""
    tokenizer, reference = AutoTokenizer.from_pretrained(model), AutoModelForSeq2SeqLM.from_pretrained(model)
    forced = reference.generation_config.forced_bos_token_id is not None
    reference.generation_config.update(num_beams=1, min_length=0, no_repeat_ngram_size=0, forced_eos_token_id=None)
    found = []
    for ids in tokenizer(texts).input_ids:
        output = reference.generate(torch.tensor([ids]), max_new_tokens=length + forced)[0, 1 + forced :].tolist()
        found.append((ids, output, tokenizer.decode(output, True, clean_up_tokenization_spaces=False)))
    return found


@pytest.fixture(scope="module")
def server():
    with Server(FLAN, "--device", "cpu", "--max-total-tokens", 4096) as server:
        yield server


def test_flan_t5_answers_as_in_transformers_and_counts_only_real_tokens(server):
    for text, (ids, output, expected) in zip(TEXTS, answers(FLAN, TEXTS, 16)):
        parameters = {"temperature": 0, "max_new_tokens": 16}
        reply = server.post("/generate", text=text, sampling_params=parameters, return_logprob=True)
        assert (reply["output_ids"], reply["text"]) == (output, expected)
        counts = [reply["meta_info"][f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")]
        assert counts == [len(ids), 0, len(output)]
        reply = server.post("/v1/completions", model=FLAN, prompt=text, temperature=0, n=2)
        assert [choice["text"] for choice in reply["choices"]] == [expected] * 2
        usage = reply["usage"]
        assert usage["prompt_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] == len(ids)
        assert usage["completion_tokens"] == 2 * len(output)
        chunks = server.stream("/v1/completions", model=FLAN, prompt=text, temperature=0)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


CHAT = {"model": FLAN, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/chat/completions", CHAT, "is an encoder-decoder"),
        ("/v1/messages", CHAT, "is an encoder-decoder"),
        ("/v1/responses", {"model": FLAN, "input": "Hello"}, "is an encoder-decoder"),
        ("/v1/embeddings", {"model": FLAN, "input": "Hello"}, "gives no vectors"),
        ("/v1/completions", {"model": FLAN, "prompt": "Hi", "echo": True, "logprobs": 1}, "needs a causal model"),
        ("/generate", {"text": "Hi", "return_hidden_states": True}, "needs a causal model"),
        ("/generate", {"text": "Hi", "sampling_params": {"regex": "a"}}, "could not load this model's tokenizer"),
        ("/generate", {"input_ids": [5] * 513}, "513 tokens, and the model takes up to 512 of prompt"),
        ("/generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 512}}, "and 511 of output"),
    ],
)
def test_what_it_cannot_serve_is_refused(server, path, body, message):
    status, reply = server.request(path, body)
    assert status == 400 and message in str(reply)


def test_prompt_of_the_greatest_length_still_has_room_for_output(server):
    parameters = {"max_new_tokens": 3, "ignore_eos": True}
    assert len(server.post("/generate", input_ids=[5] * 512, sampling_params=parameters)["output_ids"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/bart-large-cnn", "google-t5/t5-small"])
def test_engine_summarizes_as_transformers_does(model):
    texts = [f"summarize: {ARTICLE}" if "t5" in model else ARTICLE, ARTICLE[:200]]
    expected = answers(model, texts, 32)
    with banyan.Engine(model, max_total_tokens=4096, allow_auto_truncate=True) as engine:
        replies = engine.generate(texts, {"temperature": 0, "max_new_tokens": 32})
        cut = engine.generate(ARTICLE * 20, {"max_new_tokens": 2, "ignore_eos": True})["meta_info"]
    assert [(reply["output_ids"], reply["text"]) for reply in replies] == [answer[1:] for answer in expected]
    assert (cut["prompt_tokens"], cut["completion_tokens"]) == (512 if "t5" in model else 1024, 2)
