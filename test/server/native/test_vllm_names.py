"""vLLM's names for the routes that steer the engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import banyan
from banyan.settings.config import AccessConfig, StartupError
from native_support import ENDLESS, GREEDY, continuation
from serving import wait_until

PROMPT = list(range(20, 44))


def call(server, path):
    status, text = server.admin(path)
    assert status == 200, text
    return json.loads(text)


def cached(server):
    return server.generate(PROMPT)["meta_info"]["cached_tokens"]


@pytest.fixture
def pool(server):
    with ThreadPoolExecutor(2) as pool:
        yield pool
        server.admin("/abort_request", abort_all=True)
        server.admin("/wake_up")


def start(server, pool, params=ENDLESS):
    running = pool.submit(server.generate, [1, 2, 3], params)
    wait_until(lambda: server.load() == (1, 0))
    return running


def test_version_is_the_packages(server):
    assert server.request("/version") == (200, {"version": banyan.__version__})


def test_reset_says_whether_the_cache_was_emptied(server, pool):
    cached(server)
    running = start(server, pool)
    assert call(server, "/reset_prefix_cache") == {"success": False}
    assert cached(server) == 20
    assert call(server, "/reset_prefix_cache?reset_running_requests=True") == {"success": True}
    assert cached(server) == 0 and not running.done()


def test_pause_keeps_aborts_or_waits_for_open_requests(server, pool):
    running = start(server, pool)
    assert call(server, "/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    assert server.request("/is_paused")[1] == {"is_paused": True} and server.load() == (1, 0)
    assert call(server, "/resume") == {"status": "resumed"}
    call(server, "/pause")
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    call(server, "/resume")

    running = start(server, pool)
    pausing = pool.submit(call, server, "/pause?mode=wait")
    wait_until(lambda: server.request("/generate", {"input_ids": [1], "sampling_params": GREEDY})[0] == 503)
    assert not running.done() and not pausing.done()
    server.admin("/abort_request", abort_all=True)
    assert pausing.result() == {"status": "paused"}


def test_sleep_releases_memory_until_every_part_has_woken(server, reference, pool):
    assert call(server, "/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert sorted(server.request("/server_info")[1]["released"]) == ["cuda_graph", "kv_cache", "weights"]
    waiting = pool.submit(server.generate, PROMPT)
    assert call(server, "/wake_up?tags=weights")["status"] == "sleeping"
    assert server.request("/is_sleeping")[1] == {"is_sleeping": True} and not waiting.done()
    assert call(server, "/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
    assert waiting.result()["output_ids"] == continuation(reference, PROMPT)


def test_release_and_resume_answer_in_json(server):
    assert call(server, "/release_memory_occupation")["success"] is True
    assert call(server, "/resume_memory_occupation")["success"] is True


@pytest.mark.parametrize("path", ["/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache"])
def test_they_need_the_admin_key(server, path):
    assert server.request(path, {})[0] == 401


def test_admin_routes_cannot_be_both_open_and_keyed():
    with pytest.raises(StartupError, match="one of the two"):
        AccessConfig(admin_api_key="key", open_admin_routes=True)
