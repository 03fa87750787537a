#!/usr/bin/env python3
"""Measures what a feature gains or costs, against the same traffic without it, on the yardstick's checkpoints.

sharing: shared attention, against a copy of the kernels whose tuning table never finds sharing worth it.
schema:  64 users whose answers must fit a JSON schema, against the same requests without it.
tools:   the `agents` traffic as chats behind 30 tools, against the yardstick's own.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import aiohttp

YARDSTICK = Path(__file__).parents[1] / "yardstick"
sys.path.insert(0, str(YARDSTICK))
from clients import PROCESSES, send  # noqa: E402
from run import serving, summarize  # noqa: E402
from shapes import SHAPES, words  # noqa: E402
from workloads import WORKLOADS, Turn, User, Workload, Writer  # noqa: E402

PATIENCE_SECONDS = 300  # for a start, and for a workload
QUOTE = 1  # the id of '"' in the yardstick's tokenizer
RECORD = {"name": {"type": "string"}, "note": {"type": "string"}, "kind": {"enum": ["fig", "oak", "elm"]}}
RECORDS = {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False}
# Both end at max_tokens, as they do without a schema. Random weights never choose a quote, unless a bias favours it.
SCHEMAS = {
    "records": ({"type": "array", "minItems": 100, "items": RECORDS}, 20.5),  # much of their text is forced
    "one string": (RECORDS, -100),  # none of it is, so each token needs a mask
}


class Trial:
    """One server, and the output tokens per second of workloads on it."""

    def __init__(self, url: str, checkpoint: Path, vocabulary: list[str], max_users: int | None) -> None:
        self._url = url
        self._model = str(checkpoint)
        self._vocabulary = vocabulary
        self._max_users = max_users

    def _workload(self, make: Any, seed: str) -> Workload:
        workload = make(Writer(self._vocabulary, seed))
        return replace(workload, users=workload.users[: self._max_users])

    def plain(self, make: Any, name: str) -> float:
        send(self._workload(make, f"warm {name}").warm_up(), self._url, self._model, PATIENCE_SECONDS)
        workload = self._workload(make, f"0 {name}")
        return summarize(workload, send(workload, self._url, self._model, PATIENCE_SECONDS), 0)["output_tok_s"]

    def chats(self, make: Any, name: str) -> float:
        """As conversations of real messages, counted by the server's usage."""
        self._chats(self._workload(make, f"warm {name}").warm_up())
        ends, tokens, shortest_prompts = zip(*self._chats(self._workload(make, f"0 {name}")))
        print(f"  {name}: {sum(tokens)} output tokens; the shortest prompt has {min(shortest_prompts)}")
        return sum(tokens) / max(ends)

    def _chats(self, workload: Workload) -> list[tuple[float, int, int]]:
        start = time.monotonic() + 0.3
        count = min(PROCESSES, len(workload.users))
        shares = [replace(workload, users=workload.users[i::count]) for i in range(count)]
        with multiprocessing.get_context("fork").Pool(count) as pool:
            return pool.starmap(_chat_share, [(share, self._url, self._model, start) for share in shares])


def _chat_share(workload: Workload, url: str, model: str, start: float) -> tuple[float, int, int]:
    usages = []
    fixed = {"model": model, "stream": True, "stream_options": {"include_usage": True}} | workload.sampling

    async def converse(http: aiohttp.ClientSession, turns: list[Turn]) -> None:
        history: list[dict[str, str]] = []
        for turn in turns:
            messages, answer = [*history, {"role": "user", "content": turn.text}], ""
            body = fixed | {"messages": messages, "max_tokens": turn.max_tokens}
            async with http.post("/v1/chat/completions", json=body) as response:
                if response.status != 200:
                    raise RuntimeError(await response.text())
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line[6:])
                        answer += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            usages.append(chunk["usage"])
            if workload.keeps_history:
                history = [*messages, {"role": "assistant", "content": answer}]

    async def run() -> None:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.sleep(start - time.monotonic())
            await asyncio.gather(*(converse(http, user.turns) for user in workload.users))

    asyncio.run(run())
    tokens = sum(usage["completion_tokens"] for usage in usages)
    return time.monotonic() - start, tokens, min(usage["prompt_tokens"] for usage in usages)


def four_prompts(writer: Writer) -> Workload:
    agents = WORKLOADS["agents"](writer)
    prompts = [writer.text(2048) for _ in range(4)]
    users = []
    for user, prompt in zip(agents.users, itertools.cycle(prompts)):
        first, *later = user.turns
        users.append(User([replace(first, text=prompt + first.text), *later]))
    return replace(agents, users=users, system="")


def json_users(writer: Writer, schema: dict[str, Any] | None, quote_bias: float) -> Workload:
    """The same texts and lengths under any schema. The salt keeps one run from finding another's prompts cached."""
    fields = {"temperature": 0.7, "top_p": 0.9, "logit_bias": {QUOTE: quote_bias}, "ignore_eos": True}
    if schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "trees", "schema": schema}}
    salt = f"{bool(schema)} {quote_bias}"
    return Workload(writer.users(64, 2, (128, 512), (128, 384)), sampling=fields | {"cache_salt": salt})


def tool_users(writer: Writer) -> Workload:
    def tool(index: int) -> dict[str, Any]:
        fields = {name: {"type": "string", "description": writer.text(6)} for name in ("path", "query")}
        parameters = {"type": "object", "properties": fields, "required": ["path"]}
        function = {"name": f"tool_{index}", "description": writer.text(12), "parameters": parameters}
        return {"type": "function", "function": function}

    agents = WORKLOADS["agents"](writer)
    return replace(agents, sampling=agents.sampling | {"tools": [tool(i) for i in range(30)], "ignore_eos": True})


@contextlib.contextmanager
def trial(shape: str, workdir: Path, max_users: int | None, sharing: bool = True) -> Iterator[Trial]:
    checkpoint = workdir / shape
    subprocess.run([sys.executable, YARDSTICK / "checkpoints.py", shape, checkpoint], check=True)
    command = f"{sys.executable} -m server --model-path {{model}} --port {{port}} --context-length 32768"
    with tempfile.TemporaryDirectory() as folder:
        if not sharing:
            table = Path(
                shutil.copytree(str(resources.files("banyan_kernel")), f"{folder}/banyan_kernel"), "tuning.json"
            )
            tables = json.loads(table.read_text())
            table.write_text(json.dumps({device: entry | {"min_saving": 1 << 60} for device, entry in tables.items()}))
            command = f"PYTHONPATH={folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')} {command}"
        with serving(command, checkpoint, workdir / "server.log", PATIENCE_SECONDS) as (url, _):
            yield Trial(url, checkpoint, words(SHAPES[shape]), max_users)


def report(name: str, with_it: float, without: float) -> None:
    print(f"{name}: {with_it:.0f} tok/s with, {without:.0f} without, {with_it / without:.3f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only", default="sharing,schema,tools", help="comma-separated")
    parser.add_argument("--users", type=int, help="fewer than the workloads', for a quick trial")
    parser.add_argument("--workdir", type=Path, default=Path("/tmp/yardstick"))
    args = parser.parse_args()
    shared = {"four prompts": four_prompts, "chat": WORKLOADS["chat"]} if "sharing" in args.only else {}

    with trial(args.shape, args.workdir, args.users) as server:
        with_sharing = {name: server.plain(make, name) for name, make in shared.items()}
        if "schema" in args.only:
            free = server.chats(partial(json_users, schema=None, quote_bias=-100), "json")
            for name, (schema, bias) in SCHEMAS.items():
                report(
                    f"schema, {name}", server.chats(partial(json_users, schema=schema, quote_bias=bias), "json"), free
                )
        if "tools" in args.only:
            report("tools", server.chats(tool_users, "agents"), server.plain(WORKLOADS["agents"], "agents"))
    if shared:
        with trial(args.shape, args.workdir, args.users, sharing=False) as server:
            for name, make in shared.items():
                report(f"sharing, {name}", with_sharing[name], server.plain(make, name))


if __name__ == "__main__":
    main()
