"""Many clients at once, on the real engine: well behaved, mistaken, departing and stalled."""

import asyncio
import json
import random
import re
import resource
from collections import Counter
from contextlib import ExitStack
from http.client import IncompleteRead
from urllib.parse import urlsplit

import aiohttp
import pytest

from operation.support import COMPLETIONS, ENDLESS, scrape, wait_for_metric, wait_idle
from runner.draft_layers import write_model
from serving import ROOT, Server, is_gone, read_events, wait_until

POOL, CLIENTS, ROUNDS = 1024, 64, 5
GROWTH_LIMIT = 3 << 20  # of any process, after the first round
LOG_LINE = re.compile(r'\{"id": "r(\d+)".*?"status": (\d+)')
BEHAVIOURS = {"whole": 30, "stream": 30, "invalid": 15, "leave": 15, "half-sent": 4, "stall": 6}
FAULTS = [
    {"temperature": -1},
    {"n": 10**6},
    {"stop": ["x"] * 99},
    {"regex": "(ab"},
    {"seed": "x"},
]
OVERFLOWS = {
    COMPLETIONS: {"max_tokens": POOL},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a b " * POOL}]},  # its max_tokens is lowered
}
EXTRAS = [{}, {}, {}, {"n": 3}, {"stop": ["e", " a"]}, {"regex": "[a-z]{3,9}"}, {"presence_penalty": 1, "top_k": 5}]
FLAGS = f"""--device cpu --max-total-tokens {POOL} --page-size 4 --max-running-requests 32 --chunked-prefill-size 256
--enable-priority-scheduling --max-queued-requests 44 --log-requests"""


def draw(number):
    """A request's behaviour, path and body, from its number alone."""
    rng = random.Random(number)
    (behaviour,) = rng.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
    # Few enough that the first round fills the cache of tokenized prompts, whose growth would hide a leak.
    prompt = f"topic {rng.randrange(30)} " * rng.randrange(1, 8) + rng.choice("ab")
    path, body = rng.choice(
        [
            (COMPLETIONS, {"prompt": prompt}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}),
        ]
    )
    body |= {"max_tokens": rng.randrange(1, 12), "seed": number, "priority": int(rng.random() < 0.1)} | rng.choice(
        EXTRAS
    )
    body["stream"] = behaviour in ("stream", "stall") or (behaviour != "whole" and rng.random() < 0.5)
    if number % 250 == 0:  # it outgrows the pool, whatever the timing of the others
        return (
            rng,
            "whole",
            COMPLETIONS,
            {"prompt": prompt, "n": 8, "max_tokens": 150, "ignore_eos": True, "stream": False},
        )
    if behaviour == "invalid":
        body |= rng.choice([*FAULTS, OVERFLOWS[path]])
    elif behaviour == "leave":
        body |= {"max_tokens": 500, "ignore_eos": True}
    elif behaviour == "stall":
        body |= {"logprobs": 100} if path == COMPLETIONS else {"logprobs": True, "top_logprobs": 100}
    return rng, behaviour, path, body


class Crowd:
    def __init__(self, url):
        self.url, self.outcomes, self.left = url, Counter(), set()
        self.choices = self.abandoned = 0  # that were received whole; that may have reached the engine and were left

    async def run(self, numbers):
        async def client():
            for number in numbers:
                while (outcome := await self.ask(session, number)) == "refused":
                    self.outcomes[outcome] += 1
                    await asyncio.sleep(0.1)
                self.outcomes[outcome] += 1

        async with aiohttp.ClientSession(self.url, read_bufsize=1024) as session:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def ask(self, session, number):
        rng, behaviour, path, body = draw(number)
        if behaviour in ("leave", "half-sent"):
            content = json.dumps(body).encode()
            head = (
                f"POST {path} HTTP/1.1\r\nHost: a\r\nX-Request-Id: r{number}\r\nContent-Length: {len(content)}\r\n\r\n"
            )
            _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.url).port)
            writer.write(head.encode() + (content if behaviour == "leave" else content[:10]))
            await asyncio.sleep(rng.choice([0, 0.01, 0.1, 0.4]))
            writer.close()
            self.left.add(number)  # it may have been refused, and does not ask again
            self.abandoned += body.get("n", 1) * (behaviour == "leave")
            return behaviour
        async with session.post(path, json=body, headers={"X-Request-Id": f"r{number}"}) as response:
            if behaviour == "stall":
                await asyncio.sleep(rng.uniform(0.2, 1))
            text = await response.text()
        if response.status == 503:
            assert json.loads(text)["code"] == "queue_full"
            return "refused"
        assert response.status == (400 if behaviour == "invalid" else 200), (number, text)
        if response.status == 200:
            self.check(body, text)
        return behaviour

    def check(self, body, text):
        events = [text]
        if body["stream"]:
            *events, last = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
            assert last == "[DONE]"
        ended = [c["index"] for event in events for c in json.loads(event)["choices"] if c["finish_reason"]]
        assert sorted(ended) == list(range(body.get("n", 1)))
        self.choices += len(ended)


def assert_every_request_ended_once(server, crowd, count):
    """Returns the metrics."""

    def ends():
        return [int(number) for number, status in LOG_LINE.findall(server.log()) if status != "503"]

    wait_until(lambda: len(set(ends()) | crowd.left) == count)
    assert len(ends()) == len(set(ends()))
    assert {int(number) for number, _ in LOG_LINE.findall(server.log())} == set(range(count))
    assert "Traceback" not in server.log() and crowd.outcomes.keys() >= BEHAVIOURS.keys()
    metric = scrape(server)
    ended, aborted = metric("sglang:num_requests_total"), metric("sglang:num_aborted_requests_total")
    assert crowd.choices + aborted <= ended <= crowd.choices + crowd.abandoned and aborted > 0
    assert metric("banyan:num_failed_requests_total") == 0
    return metric


def assert_no_page_is_lost(server):
    wait_for_metric(server, "sglang:num_used_tokens", 0)
    whole_pool = server.post(COMPLETIONS, prompt=[7] * (POOL - 1), max_tokens=1)  # one lost page would stop it
    assert whole_pool["usage"]["total_tokens"] == POOL


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.slow)])
def test_every_request_ends_once_pages_balance_and_memory_is_flat(tiny_model, count):
    with Server(tiny_model, *FLAGS.split()) as server:
        crowd, sizes = Crowd(server.url), []
        processes = [server.process, server.child("scheduler"), server.child("detokenizer")]
        for start in range(ROUNDS):
            asyncio.run(crowd.run(iter(range(start, count, ROUNDS))))
            wait_idle(server)
            sizes.append([process.memory_info().rss for process in processes])

        metric = assert_every_request_ended_once(server, crowd, count)
        assert_no_page_is_lost(server)

        ended, aborted = metric("sglang:num_requests_total"), metric("sglang:num_aborted_requests_total")
        retractions = metric("sglang:num_retracted_requests_total")
        print(dict(crowd.outcomes), f"{ended:.0f} choices ended, {aborted:.0f} aborted, {retractions:.0f} retractions")
        print("MiB of http, scheduler, detokenizer:", [[round(size / 2**20, 1) for size in row] for row in sizes])
        assert retractions > 0
        assert all(last - first < GROWTH_LIMIT for first, last in zip(sizes[0], sizes[-1]))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_with_the_tier_and_drafts_on_a_recurrent_model_every_request_ends_once_and_no_page_is_lost(tmp_path):
    write_model(tmp_path, "qwen3.5, biases", copying=True, max_position_embeddings=2 * POOL)
    flags = "--enable-hierarchical-cache", "--max-mamba-cache-size", 48, "--dtype", "float32"
    drafts = "--speculative-algorithm", "NEXTN", "--disable-adaptive-speculation"
    template = "--chat-template", ROOT / "test/data/templates/qwen3_5_think.jinja"
    count = 400
    with Server(tmp_path, *FLAGS.split(), *flags, *drafts, *template) as server:
        crowd = Crowd(server.url)
        asyncio.run(crowd.run(iter(range(count))))
        wait_idle(server)
        metric = assert_every_request_ended_once(server, crowd, count)
        assert metric("banyan:restored_tokens_total") > 0 and metric("banyan:spec_verified_tokens_total") > 0
        assert_no_page_is_lost(server)


@pytest.mark.slow
@pytest.mark.parametrize("blow", ["kill", "suspend"])
@pytest.mark.parametrize("role", ["http", "scheduler", "detokenizer"])
def test_blow_to_any_process_gives_errors_and_an_exit_and_leaves_no_orphan(tiny_model, role, blow):
    flags = ["--device", "cpu", "--max-total-tokens", 24000, "--max-running-requests", 2, "--watchdog-timeout", 5]
    with Server(tiny_model, *flags) as server, ExitStack() as stack:
        processes = {"http": server.process} | {name: server.child(name) for name in ("scheduler", "detokenizer")}
        streams = [stack.enter_context(server.open(COMPLETIONS, ENDLESS)) for _ in range(4)]
        wait_for_metric(server, "sglang:num_queue_reqs", 2)
        getattr(processes[role], blow)()
        for stream in streams:
            if role == "http":
                with pytest.raises((IncompleteRead, ConnectionError)):
                    stream.read()
            else:
                assert role in read_events(stream)[-1]["error"]["message"]
        assert server.popen.wait(20) != 0
        wait_until(lambda: all(map(is_gone, processes.values())), 10)


def test_a_thousand_streams_are_open_at_once(tiny_model):
    streams = 1000
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def hold(server):
        body = {"prompt": [1], "max_tokens": 200, "ignore_eos": True, "stream": True}
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            responses = await asyncio.gather(*(session.post(COMPLETIONS, json=body) for _ in range(streams)))
            for response in responses:
                while (line := await response.content.readline()) in (b": keep-alive\n", b"\n"):
                    pass
                assert line.startswith(b"data: {")
            assert scrape(server)("sglang:num_running_reqs") == streams and server.request("/health")[0] == 200
            print(f"{streams} streams: the HTTP process has {server.process.memory_info().rss >> 20} MiB")

    flags = ["--max-running-requests", streams, "--max-total-tokens", 256 * streams, "--context-length", 256]
    with Server(tiny_model, "--device", "cpu", *flags) as server:
        asyncio.run(hold(server))
        wait_idle(server)
        assert scrape(server)("sglang:num_aborted_requests_total") == streams
