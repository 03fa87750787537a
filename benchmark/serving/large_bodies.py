#!/usr/bin/env python3
"""Measures how long one large body keeps a real server from answering anything else.

    python benchmark/serving/large_bodies.py HuggingFaceTB/SmolLM2-135M-Instruct

Each body has as many values as the limits on JSON allow, and spaces bring it to the default of --max-body-bytes.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from banyan.frontend.json_limits import MARKS, USUAL_SIZE

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))
from run import serving

SPARE = 100  # for the rest of a body
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def bodies() -> Iterator[tuple[str, str, dict[str, Any]]]:
    containers, keys, values = (limit - SPARE for _, limit in MARKS.values())
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    schema = {"enum": [1] * values}
    yield "base64", CHAT, hello | {"unknown": "QUJD" * (USUAL_SIZE // 4 - SPARE)}
    yield "text", COMPLETIONS, {"prompt": "the tide " * (USUAL_SIZE // 9 - SPARE)}
    yield "token ids", COMPLETIONS, {"prompt": [999] * values}
    yield "strings", COMPLETIONS, {"prompt": ["ab"] * values}
    yield "parts", CHAT, hello | {"messages": [{"role": "user", "content": [{"text": "a"}] * containers}]}
    yield "keys", CHAT, hello | {"logit_bias": dict.fromkeys(range(keys), 1)}
    yield "a schema", CHAT, hello | {"json_schema": schema}
    yield "a tool", CHAT, hello | {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}


def status(url: str, content: bytes | None = None) -> int:
    try:
        with urllib.request.urlopen(url, content) as response:
            response.read()
            return response.status
    except urllib.error.HTTPError as refusal:
        return refusal.code


def longest_pause(url: str, path: str, content: bytes) -> tuple[int, float]:
    """The body's status, and the seconds of the slowest probe that was sent meanwhile."""
    longest = 0.0
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(status, url + path, content)
        while not sent.done():
            began = time.perf_counter()
            status(f"{url}/health")
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.002)
    return sent.result(), longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--runs", type=int, default=3, help="Of each body. The median is shown.")
    args = parser.parse_args()
    command = f"{sys.executable} -m server --model-path {{model}} --port {{port}}"
    with tempfile.NamedTemporaryFile() as log, serving(command, args.model, Path(log.name), 300) as (url, _):
        for name, path, body in bodies():
            content = json.dumps(body).encode().ljust(USUAL_SIZE)
            statuses, pauses = zip(*(longest_pause(url, path, content) for _ in range(args.runs)))
            print(f"{name:12}{statuses[0]:5}{statistics.median(pauses):7.2f} s", flush=True)


if __name__ == "__main__":
    main()
