"""Real weights in bf16, through the server's default kernels and graphs, and the OpenAI SDK."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import SMOL, Server

pytestmark = pytest.mark.gpu

ANSWERS = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}
SYSTEM = "You are a helpful assistant. " + "Answer briefly and truthfully. " * 150


def test_answers_are_sensible_alone_and_behind_a_shared_prompt():
    with Server(SMOL, "--max-total-tokens", 30_000) as server, ThreadPoolExecutor(32) as pool:
        client = server.openai()

        def ask(question, *before):
            messages = [*before, {"role": "user", "content": question}]
            chunks = client.chat.completions.create(
                model=SMOL, messages=messages, temperature=0, max_tokens=40, stream=True
            )
            answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert ANSWERS[question] in answer

        for question in ANSWERS:
            ask(question)
        list(pool.map(lambda question: ask(question, {"role": "system", "content": SYSTEM}), [*ANSWERS] * 16))
        reply = client.completions.create(model=SMOL, prompt="Two and two is ", extra_body={"regex": "[0-9]{3}"})
        assert len(reply.choices[0].text) == 3 and reply.choices[0].text.isdigit()
        assert "KV pool" in server.log() and "Compiling kernels" in server.log()


def test_each_replica_on_the_card_answers_and_so_does_each_api():
    (question, answer), *_ = ANSWERS.items()
    messages, greedy = [{"role": "user", "content": question}], {"model": SMOL, "temperature": 0}
    with Server(SMOL, "--max-total-tokens", 8192, "--dp-size", 2, "--gpu-id-step", 0) as server:
        client = server.openai()
        for rank in range(2):
            reply = client.chat.completions.create(
                messages=messages, max_tokens=40, extra_body={"data_parallel_rank": rank}, **greedy
            )
            assert answer in reply.choices[0].message.content
        assert answer in client.responses.create(input=question, max_output_tokens=40, **greedy).output_text
        other = server.anthropic()
        message = other.messages.create(model=SMOL, messages=messages, max_tokens=40, extra_body={"temperature": 0})
        assert answer in message.content[0].text
