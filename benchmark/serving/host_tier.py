#!/usr/bin/env python3
"""Measures the time to first token of a long prefix: computed, cached on the device, and back from the host tier.

One server serves all rounds. Its KV pool holds little more than the prefix, so one other prompt evicts all of it.
The last column is the longest pause of another request's stream while the prefix comes back, beside its usual one.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

YARDSTICK = Path(__file__).parents[1] / "yardstick"
sys.path.insert(0, str(YARDSTICK))

from run import serving  # noqa: E402
from shapes import BYTE_TOKENS, SHAPES  # noqa: E402

QUESTION, SPARE, STREAMED = 16, 1024, 100  # tokens: after the prefix, in the pool beside it, and of the other stream


def post(url: str, prompt: list[int], tokens: int, stream: bool = False) -> Any:
    params = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps({"input_ids": prompt, "sampling_params": params, "stream": stream}).encode()
    return urllib.request.urlopen(urllib.request.Request(f"{url}/generate", body, {"Content-Type": "application/json"}))


def first_token(url: str, prompt: list[int], cached: int) -> tuple[float, int]:
    """The milliseconds that it took, and the token."""
    time.sleep(0.3)  # a tool's run
    began = time.perf_counter()
    reply = json.load(post(url, prompt, 1))
    elapsed = 1000 * (time.perf_counter() - began)
    if (found := reply["meta_info"]["cached_tokens"]) != cached:
        raise RuntimeError(f"{found} tokens were cached, and {cached} should have been")
    return elapsed, reply["output_ids"][0]


def pauses(url: str, own: list[int], returning: list[int]) -> list[float]:
    """The milliseconds between a stream's tokens, while another request starts."""
    time.sleep(0.3)
    arrivals = []
    with ThreadPoolExecutor() as pool:
        for line in post(url, own, STREAMED, stream=True):
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                if len(arrivals) == 10:
                    pool.submit(post, url, returning, 1)
    return [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]


def measure(url: str, length: int, vocabulary: range, seed: int) -> list[float]:
    draw = random.Random(seed)
    prompt = draw.choices(vocabulary, k=length + QUESTION)
    filler = draw.choices(vocabulary, k=length + SPARE - 1)
    (computed, _), (on_device, expected) = first_token(url, prompt, 0), first_token(url, prompt, length)
    first_token(url, filler, 0)
    from_host, token = first_token(url, prompt, length)
    if token != expected:
        raise RuntimeError("the prefix came back changed")
    post(url, filler, 1).read()
    gaps = pauses(url, draw.choices(vocabulary, k=QUESTION), prompt)
    return [computed, on_device, from_host, statistics.median(gaps), max(gaps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=8192, help="in the prefix: a multiple of the page size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", default="", help="more of the server's")
    parser.add_argument("--workdir", type=Path, default=Path("/tmp/yardstick"))
    args = parser.parse_args()
    checkpoint, log = args.workdir / args.shape, args.workdir / "host_tier.log"
    subprocess.run([sys.executable, YARDSTICK / "checkpoints.py", args.shape, checkpoint], check=True)
    command = f"{sys.executable} -m server --model-path {{model}} --port {{port}} {args.flags}"
    command += f" --max-total-tokens {args.tokens + SPARE} --enable-hierarchical-cache --hicache-ratio 3"
    vocabulary = range(BYTE_TOKENS, SHAPES[args.shape]["vocab_size"] - 3)
    with serving(command, checkpoint, log, 300) as (url, start_up):
        _, *rounds = [measure(url, args.tokens, vocabulary, seed) for seed in range(1 + args.rounds)]
    print(
        *(line for line in log.read_text().splitlines() if "host tier" in line),
        f"Started in {start_up:.1f} s.",
        sep="\n",
    )
    print("| Computed, ms | On the device, ms | From the host, ms | Sooner | Other stream: usual, longest pause, ms |")
    print("|---|---|---|---|---|")
    for computed, on_device, from_host, usual, longest in rounds:
        times = f"{computed:.1f} | {on_device:.1f} | {from_host:.1f}"
        print(f"| {times} | {computed / from_host:.1f}x | {usual:.1f}, {longest:.1f} |")


if __name__ == "__main__":
    main()
