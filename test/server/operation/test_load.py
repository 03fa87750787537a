"""The real engine under load: what its metrics and probes say, and whom its queue refuses."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from operation.support import COMPLETIONS, ENDLESS, scrape, wait_for_metric, wait_idle
from serving import Server, wait_until

SLOTS, QUEUE, POOL, PAGE = 2, 3, 24000, 16


@pytest.fixture(scope="module")
def shared(tiny_model):
    flags = ["--max-running-requests", SLOTS, "--max-queued-requests", QUEUE, "--served-model-name", "tiny"]
    with Server(tiny_model, "--device", "cpu", "--max-total-tokens", POOL, "--page-size", PAGE, *flags) as server:
        yield server


@pytest.fixture
def server(shared):
    wait_idle(shared)
    return shared


def growth(server):
    """A function that says how much a metric has grown since now, once the server is idle."""
    before = scrape(server)

    def grown(name, **labels):
        wait_idle(server)
        return scrape(server)(name, **labels) - before(name, **labels)

    return grown


def test_counts_are_those_of_the_requests(server):
    grown, body = growth(server), {"prompt": list(range(100, 140)), "ignore_eos": True}
    server.post(COMPLETIONS, **body, max_tokens=70)
    server.stream(COMPLETIONS, **body, max_tokens=5)
    assert server.request("/health_generate")[0] == 200  # its token is not counted
    for streaming, output in ("false", 70), ("true", 5):
        labels = {"is_streaming": streaming, "model_name": "tiny"}
        assert grown("sglang:num_requests_total", **labels) == 1
        assert grown("sglang:prompt_tokens_total", **labels) == 40
        assert grown("sglang:generation_tokens_total", **labels) == output
        assert grown("sglang:time_to_first_token_seconds_count", **labels) == 1
    assert grown("sglang:cached_tokens_total") == 32  # whole pages
    assert grown("sglang:inter_token_latency_seconds_count") == 69 + 4
    assert [grown("sglang:generation_tokens_histogram_bucket", le=le) for le in ("2.0", "5.0", "100.0")] == [0, 1, 2]
    assert grown("sglang:num_aborted_requests_total") == 0
    now = scrape(server)
    assert now("sglang:cache_hit_rate") > 0 and now("sglang:gen_throughput") > 0 and now("sglang:token_usage") == 0
    assert now("sglang:cache_config_info", page_size=str(PAGE), num_pages=str(POOL // PAGE)) == 1


def test_latencies_add_up_though_unstreamed_tokens_travel_in_groups(server):
    grown, began = growth(server), time.monotonic()
    server.post(COMPLETIONS, prompt="Hi", max_tokens=60, ignore_eos=True)
    elapsed = time.monotonic() - began
    queued, first, between, whole = (
        grown(f"sglang:{name}_seconds_sum")
        for name in ("queue_time", "time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < queued < first < whole < elapsed
    assert between > 0 and first + between == pytest.approx(whole)


def test_salts_miss_miss_hit(server):
    hits = []
    for salt in "aba":
        grown = growth(server)
        server.post(COMPLETIONS, prompt=list(range(20)), max_tokens=1, cache_salt=salt)
        hits.append(grown("sglang:cached_tokens_total"))
    assert hits == [0, 0, 16]


def test_full_queue_refuses_at_once_stays_healthy_and_counts_those_who_leave(server):
    grown = growth(server)
    with ExitStack() as streams:
        for count in range(1, SLOTS + QUEUE + 1):
            assert streams.enter_context(server.open(COMPLETIONS, ENDLESS)).status == 200
            wait_for_metric(server, "sglang:num_running_reqs", min(count, SLOTS))
        wait_for_metric(server, "sglang:num_queue_reqs", QUEUE)
        assert scrape(server)("sglang:token_usage") > 0
        messages = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for path, body in (COMPLETIONS, ENDLESS), ("/generate", {"text": "Hi"}), ("/v1/messages", messages):
            with server.open(path, body) as response:
                assert (response.status, response.headers["retry-after"]) == (503, "1")
                assert "--max-queued-requests" in json.load(response)["error"]["message"]
        assert [server.request(path)[0] for path in ("/health", "/health_generate", "/ready")] == [200] * 3
        assert server.post("/tokenize", prompt="Hi")["count"]
    assert grown("sglang:num_aborted_requests_total") == grown("sglang:num_requests_total") == SLOTS + QUEUE
    assert grown("banyan:num_refused_requests_total") == 3
    assert scrape(server)("banyan:http_responses_total", route="/generate", status="503") == 1
    assert len(server.post(COMPLETIONS, prompt="Hi", max_tokens=1, n=20)["choices"]) == 20  # never refused for good


def test_one_request_of_many_prompts_takes_only_its_share_of_the_queue(server):
    with ExitStack() as streams:
        many = streams.enter_context(server.open(COMPLETIONS, ENDLESS | {"prompt": ["Hi"] * 100}))
        wait_for_metric(server, "sglang:num_queue_reqs", 100 - SLOTS)
        started = set()
        while len(started) < SLOTS:
            if (line := many.readline()).startswith(b"data: "):
                started.add(json.loads(line[6:])["choices"][0]["index"])
        statuses = [streams.enter_context(server.open(COMPLETIONS, ENDLESS)).status for _ in range(QUEUE)]
    assert statuses == [200] * (QUEUE - 1) + [503]


def test_burst_cannot_slip_past_the_bound_while_it_is_validated(server):
    body = ENDLESS | {"messages": [{"role": "user", "content": "Hi " * 100}]}
    with ThreadPoolExecutor(20) as threads, ExitStack() as streams:
        responses = threads.map(lambda _: server.open("/v1/chat/completions", body), range(20))
        statuses = [streams.enter_context(response).status for response in responses]
    assert set(statuses) == {200, 503} and QUEUE < statuses.count(200) <= SLOTS + QUEUE


def test_batch_neither_fills_the_queue_nor_is_refused_by_it(server):
    client = server.openai()
    line = {"method": "POST", "url": COMPLETIONS, "body": ENDLESS | {"n": 10}}
    lines = "".join(json.dumps(line | {"custom_id": name}) + "\n" for name in "ab")
    file = client.files.create(file=("lines.jsonl", lines.encode()), purpose="batch")

    def start_batch():
        batch = client.batches.create(input_file_id=file.id, endpoint=COMPLETIONS, completion_window="24h")
        wait_for_metric(server, "banyan:num_background_reqs", 20)
        return batch

    batch = start_batch()
    wait_until(lambda: scrape(server)("sglang:num_queue_reqs") > QUEUE)
    with ExitStack() as streams:
        statuses = [streams.enter_context(server.open(COMPLETIONS, ENDLESS)).status for _ in range(SLOTS + QUEUE + 1)]
        assert statuses == [200] * (SLOTS + QUEUE) + [503]
        client.batches.cancel(batch.id)
        wait_for_metric(server, "banyan:num_background_reqs", 0)
        client.batches.cancel(start_batch().id)
    wait_until(lambda: scrape(server)("sglang:num_retracted_requests_total") >= SLOTS)  # the batch made way


def test_paths_make_no_series(server):
    server.request("/v1/files/zebra"), server.request("/zebra")
    with server.open("/metrics") as response:
        assert b"zebra" not in response.read()
    assert scrape(server)("banyan:http_responses_total", route="/v1/files/{file_id}", status="404") == 1


def test_accept_length_is_what_the_output_implies(tiny_model):
    flags = ["--device", "cpu", "--max-total-tokens", 1024, "--speculative-algorithm", "NGRAM"]
    flags += ["--speculative-num-steps", 3, "--disable-adaptive-speculation"]
    with Server(tiny_model, *flags) as server:
        assert scrape(server)("sglang:spec_accept_length") == 0
        # The model can only repeat the prompt's one token, so all three drafts are accepted, every time.
        server.post(COMPLETIONS, prompt=[7] * 20, max_tokens=41, logit_bias={"7": 100}, temperature=0)
        wait_for_metric(server, "banyan:spec_verified_tokens_total", 40)
        metric = scrape(server)
        assert (metric("sglang:spec_accept_length"), metric("sglang:spec_accept_rate")) == (4, 1)
