#!/usr/bin/env python3
"""Measures what a streamed token costs the HTTP process and the detokenizer.

Both are the real ones. The scheduler is replaced by one that needs no model, and gives every request a random token
at a steady pace. A process that spends x µs on a token can stream 1,000,000 / x tokens a second on a core of its own.
"""

import argparse
import asyncio
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil

from banyan import cli
from banyan.process import launch
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Finish, Load, Opening, Submit, TokenBatch, Tokens
from banyan.text.tokenizer import Tokenizer

STEP_SECONDS = 0.005
PROMPTS = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}


def main(child: launch.Child) -> None:
    """The stand-in for the scheduler process."""
    size = Tokenizer.load(child.config.model).backend.get_vocab_size()
    detokenizer, left = child.outbox("detokenizer"), {}
    child.ready(Capacity("none", size, 1 << 16, 16, 1 << 16, 4096))
    while True:
        began, messages = time.monotonic(), child.receive(0 if left else None)
        new = [request for message in messages if isinstance(message, Submit) for request in message.unpack()]
        left |= {request.id: request.sampling.max_tokens for request in new}
        openings = {r.id: Opening(r.decoding, r.token_ids[-8:], 0, None, began) for r in new}
        rows = [
            Tokens(i, [random.randrange(size)], None, openings.get(i), Finish("length") if count == 1 else None)
            for i, count in left.items()
        ]
        left = {i: count - 1 for i, count in left.items() if count > 1}
        detokenizer.send(TokenBatch(rows, Load()))
        time.sleep(max(0.0, began + STEP_SECONDS - time.monotonic()))


def stream_all(port: int, path: str, streams: int, tokens: int) -> int:
    """Returns the number of events. Sockets are read seldom, so that the client leaves the cores to the server."""
    body = json.dumps(PROMPTS[path] | {"max_tokens": tokens, "stream": True}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    received = {socket.create_connection(("127.0.0.1", port)): bytearray() for _ in range(streams)}
    for connection in received:
        connection.sendall(head.encode() + body)
    unfinished = set(received)
    while unfinished:
        time.sleep(0.1)
        for connection in list(unfinished):
            received[connection] += (piece := connection.recv(1 << 20))
            if not piece:
                unfinished.remove(connection)
                connection.close()
    assert all(b'"finish_reason":"length"' in reply for reply in received.values())
    return sum(reply.count(b"data: {") for reply in received.values())


def measure(model: str, streams: int, tokens: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model-path", model, "--port", str(port), "--log-level", "error"]
    server = subprocess.Popen([sys.executable, __file__, "serve", *flags])
    try:
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        front = psutil.Process(server.pid)
        processes = {"http": front, "detokenizer": next(c for c in front.children() if "detok" in c.cmdline()[0])}
        for path in PROMPTS:
            stream_all(port, path, streams, 10)
            before, began = {role: sum(p.cpu_times()[:2]) for role, p in processes.items()}, time.monotonic()
            events, total = stream_all(port, path, streams, tokens), streams * tokens
            print(f"{path}: {total / (time.monotonic() - began):,.0f} tokens/s, {total / events:.2f} tokens an event")
            for role, process in processes.items():
                cost = (sum(process.cpu_times()[:2]) - before[role]) / total
                print(f"  {role}: {cost * 1e6:.1f} µs of CPU a token, {process.memory_info().rss >> 20} MiB")
    finally:
        server.terminate()
        server.wait()


async def measure_encoding(model: str) -> None:
    from banyan.frontend.prompt_encoder import PromptTokenizer
    from banyan.settings.config import ModelConfig

    tokenizer = Tokenizer.load(ModelConfig(model))
    words = [word for word in sorted(tokenizer.backend.get_vocab()) if word.isascii() and word.isalpha()]
    shared = " ".join(random.choices(words, k=4096))
    prompts = [" ".join([shared, *random.choices(words, k=100)]) for _ in range(96)]
    encoder, began = PromptTokenizer(tokenizer), time.monotonic()
    ours = await asyncio.gather(*(encoder.encode(prompt, True, "", 1 << 20) for prompt in prompts))
    middle = time.monotonic()
    assert ours == [tokenizer.encode(prompt) for prompt in prompts]
    print(f"96 prompts of about {len(ours[0]):,} tokens with one prefix: {1e3 * (middle - began):.0f} ms,", end=" ")
    print(f"against {1e3 * (time.monotonic() - middle):.0f} ms for full encodes in turn")


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        launch.CHILDREN["scheduler"] = "front_end"
        cli.main()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1000)
    arguments = parser.parse_args()
    measure(arguments.model_path, arguments.streams, arguments.tokens)
    asyncio.run(measure_encoding(arguments.model_path))
