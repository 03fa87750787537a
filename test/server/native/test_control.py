import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from native_support import ENDLESS, GREEDY, continuation
from serving import wait_until

PROMPT = list(range(20, 61))


@pytest.fixture
def start(server):
    """Starts a call in the background. Whatever a test leaves open or paused is put right afterwards."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
        server.admin("/abort_request", abort_all=True)
        server.admin("/continue_generation")
    wait_until(lambda: server.load() == (0, 0))


def ending(call):
    return call.result(30)["meta_info"]["finish_reason"]["type"]


def test_abort_ends_the_exact_id_and_its_caller_keeps_what_it_has(server, start):
    one = start(server.generate, [1], ENDLESS, rid="job1")
    ten = start(server.generate, [2], ENDLESS, rid="job10")
    completion = start(server.post, "/v1/completions", prompt=[3], max_tokens=30000, ignore_eos=True, rid="job1")
    wait_until(lambda: server.load() == (3, 0))
    server.generate([4])  # meanwhile, each of them gets tokens
    assert server.admin("/abort_request", rid="job1") == (200, "")
    assert ending(one) == completion.result(30)["choices"][0]["finish_reason"] == "abort"
    assert one.result()["meta_info"]["completion_tokens"] == len(one.result()["output_ids"]) > 0
    wait_until(lambda: server.load() == (1, 0))
    assert server.request("/get_load")[1][0]["num_tokens"] > 0
    assert server.admin("/abort_request", rid="")[0] == 400 and not ten.done()
    server.admin("/abort_request", abort_all=True)
    assert ending(ten) == "abort"


def test_flush_empties_the_cache_but_not_under_a_running_request(server, start):
    server.generate(PROMPT)
    assert server.generate(PROMPT)["meta_info"]["cached_tokens"] == 40
    assert server.admin("/flush_cache") == (200, "Cache flushed.\n")
    assert server.generate(PROMPT)["meta_info"]["cached_tokens"] == 0

    start(server.generate, [1], ENDLESS)
    wait_until(lambda: server.load() == (1, 0))
    status, text = server.admin("/flush_cache")
    assert status == 400 and "1 running request" in text
    patient = start(server.admin, "/flush_cache?timeout=60")
    time.sleep(0.2)
    assert not patient.done()
    server.admin("/abort_request", abort_all=True)
    assert patient.result(30)[0] == 200


@pytest.mark.parametrize(("mode", "load", "flush"), [("in_place", (1, 1), 400), ("retract", (0, 2), 200)])
def test_paused_requests_go_on_as_if_nothing_had_happened(server, start, mode, load, flush):
    params = {"max_new_tokens": 400, "ignore_eos": True, "sampling_seed": 1}
    first = start(server.generate, PROMPT, params)
    wait_until(lambda: server.load() == (1, 0))
    assert server.admin("/pause_generation", mode=mode)[0] == 200
    second = start(server.generate, PROMPT, params)
    wait_until(lambda: server.load() == load)
    assert server.admin("/flush_cache")[0] == flush
    assert [server.request(path)[0] for path in ("/health", "/health_generate", "/ready")] == [200, 200, 503]
    assert not first.done() and server.load() == load
    server.admin("/continue_generation")
    assert first.result(60)["output_ids"] == second.result(60)["output_ids"]
    assert server.request("/ready")[0] == 200


def test_pause_aborts_by_default(server, start):
    call = start(server.generate, [1], ENDLESS)
    wait_until(lambda: server.load() == (1, 0))
    server.admin("/pause_generation")
    assert ending(call) == "abort" and server.request("/server_info")[1]["paused"]


def test_abort_of_all_spares_the_lines_of_a_batch(server, start):
    client, body = server.openai(), {"prompt": [1], "max_tokens": 3, "ignore_eos": True}
    line = json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body})
    server.admin("/pause_generation")
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    wait_until(lambda: server.load() == (0, 1))
    server.admin("/abort_request", abort_all=True)
    server.admin("/continue_generation")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    assert json.loads(client.files.content(output).text)["response"]["body"]["usage"]["completion_tokens"] == 3


def test_speculation_shows_in_replies_and_can_be_turned_off_and_on(server):
    def repeat():
        return server.generate([40] * 9, GREEDY | {"max_new_tokens": 41, "logit_bias": {"40": 100}})["meta_info"]

    def tune(nodes):
        assert server.admin("/set_internal_state", server_args={"speculative_num_draft_tokens": nodes}) == (
            200,
            "[true]",
        )

    # The prompt's step gives one token, and each later step accepts all of its drafts.
    assert (repeat()["spec_verify_ct"], repeat()["spec_accept_length"]) == (10, 4)
    assert 1 < server.request("/server_info")[1]["internal_states"][0]["avg_spec_accept_length"] <= 4
    tune(1)
    assert repeat()["spec_verify_ct"] == 0 and server.request("/server_info")[1]["speculative_num_draft_tokens"] == 1
    tune(4)
    assert repeat()["spec_verify_ct"] == 10


def test_new_policy_keeps_the_queue_and_a_refused_change_changes_nothing(server, start, reference):
    server.admin("/pause_generation")
    calls = [start(server.generate, [first, 2]) for first in range(3)]
    wait_until(lambda: server.load() == (0, 3))
    refused = [
        ({"schedule_policy": "lpm", "chunked_prefill_size": 33}, "must be from 8 to 32"),
        ({"schedule_policy": "lpm", "speculative_num_draft_tokens": 3}, "must be one of [1, 2, 4]"),
        ({"port": 1}, "`port` cannot change"),
    ]
    for settings, complaint in refused:
        status, text = server.admin("/set_internal_state", server_args=settings)
        assert status == 400 and complaint in text
    assert server.request("/server_info")[1]["schedule_policy"] == "fair"
    for policy in "lpm", "fcfs", "fair":
        assert server.admin("/set_internal_state", server_args={"schedule_policy": policy})[0] == 200
    server.admin("/continue_generation")
    assert [call.result(30)["output_ids"] for call in calls] == [continuation(reference, [i, 2]) for i in range(3)]


def test_profile_shows_each_step_under_the_budget_that_was_set(server, tmp_path):
    assert server.admin("/stop_profile")[0] == server.admin("/start_profile", output_dir="/dev/null/traces")[0] == 400
    server.admin("/set_internal_state", server_args={"chunked_prefill_size": 16})
    assert server.admin("/start_profile", output_dir=str(tmp_path))[0] == 200
    assert "being recorded" in server.admin("/start_profile")[1]
    server.generate(PROMPT, {"max_new_tokens": 1}, cache_salt="profile")
    text = server.admin("/stop_profile")[1]
    server.admin("/set_internal_state", server_args={"chunked_prefill_size": 32})
    [trace] = tmp_path.iterdir()
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    steps = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert str(trace) in text and steps == [f"prefill step: 1 rows, {tokens} tokens" for tokens in (16, 16, 9)]


def test_routes_that_steer_the_server_need_the_admin_key(server):
    paths = "abort_request flush_cache set_internal_state start_profile stop_profile pause_generation"
    assert {server.request(f"/{path}", {})[0] for path in [*paths.split(), "continue_generation"]} == {401}
