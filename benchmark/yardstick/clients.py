"""Sends a workload to an OpenAI-compatible server from several processes and times the answers."""

import asyncio
import itertools
import json
import multiprocessing
import time
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from workloads import User, Workload

PROCESSES = 4


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str
    sent: float
    arrivals: list[float]  # when each piece of the answer came

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def send(workload: Workload, url: str, model: str, patience: float) -> list[Exchange]:
    count = min(PROCESSES, len(workload.users))
    start = time.monotonic() + 0.3
    shares = [(replace(workload, users=workload.users[i::count]), url, model, start, patience) for i in range(count)]
    with multiprocessing.get_context("fork").Pool(count) as pool:
        return list(itertools.chain.from_iterable(pool.starmap(_send_share, shares)))


def _send_share(workload: Workload, url: str, model: str, start: float, patience: float) -> list[Exchange]:
    async def converse(http: aiohttp.ClientSession, user: User) -> list[Exchange]:
        exchanges, context = [], workload.system + user.history
        for turn in user.turns:
            await asyncio.sleep(turn.pause)
            exchanges.append(await _ask(http, workload, model, context + turn.text, turn.max_tokens))
            if workload.keeps_history:
                context += turn.text + exchanges[-1].answer
        return exchanges

    async def run() -> list[Exchange]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
            await asyncio.sleep(start - time.monotonic())
            users = await asyncio.gather(*(converse(http, user) for user in workload.users))
        return list(itertools.chain.from_iterable(users))

    try:
        return asyncio.run(asyncio.wait_for(run(), patience))
    except (aiohttp.ClientError, TimeoutError) as error:  # aiohttp's errors cannot cross processes
        raise RuntimeError(f"request failed: {error!r}") from None


async def _ask(http: aiohttp.ClientSession, workload: Workload, model: str, prompt: str, tokens: int) -> Exchange:
    body: dict[str, Any] = dict(model=model, max_tokens=tokens, ignore_eos=True, stream=workload.stream)
    body |= {"messages": [{"role": "user", "content": prompt}]} if workload.chat else {"prompt": prompt}
    route = "/v1/chat/completions" if workload.chat else "/v1/completions"
    pieces, arrivals, sent = [], [], time.monotonic()
    async with http.post(route, json=body | workload.sampling) as response:
        if response.status != 200:
            raise RuntimeError(f"{route} answered {response.status}: {await response.text()}")
        if not workload.stream:
            pieces, arrivals = [_text(await response.json())], [time.monotonic()]
        else:
            async for line in response.content:
                if line.startswith(b"data: {") and (piece := _text(json.loads(line[6:]))):
                    pieces.append(piece)
                    arrivals.append(time.monotonic())
    answer = "".join(pieces)
    if len(answer.split()) != tokens:
        raise RuntimeError(f"asked for {tokens} tokens, got {len(answer.split())}: {answer[:80]!r}")
    return Exchange(prompt, answer, sent, arrivals)


def _text(reply: dict[str, Any]) -> str:
    if "error" in reply:
        raise RuntimeError(f"error in a stream: {reply['error']}")
    return "".join(
        c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in reply["choices"]
    )
