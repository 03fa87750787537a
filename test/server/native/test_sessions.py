from types import SimpleNamespace

import pytest

from banyan.frontend import sessions
from banyan.protocol.messages import RequestError
from native_support import ENDLESS, GREEDY, continuation
from serving import wait_until

FIRST = list(range(10, 30))


@pytest.fixture
def turn(server):
    """Adds a turn to a fresh session, in which the turn "first" has already answered FIRST."""
    session_id = server.post("/open_session", capacity_of_str_len=1000)

    def turn(name, prompt, **params):
        body = {"input_ids": prompt, "rid": name, "sampling_params": GREEDY}
        return server.request("/generate", body | {"session_params": {"id": session_id} | params})

    turn.session_id, turn.answer = session_id, turn("first", FIRST)[1]["output_ids"]
    return turn


def test_turns_continue_and_branch_as_whole_prompts_would(turn, reference):
    history = FIRST + turn.answer
    cases = [
        ({}, history),
        ({"offset": 7}, history[:7]),
        ({"offset": -2}, history[:-2]),
        ({"drop_previous_output": True}, FIRST),
    ]
    for number, (params, kept) in enumerate(cases):
        _, reply = turn(f"branch-{number}", [5, 6], rid="first", **params)
        assert reply["output_ids"] == continuation(reference, [*kept, 5, 6])
        assert reply["meta_info"]["prompt_tokens"] == len(kept) + 2
        assert reply["meta_info"]["cached_tokens"] >= (len(kept) - 1) // 4 * 4
    history = [*history[:7], 5, 6]
    history += continuation(reference, history)
    assert turn("deep", [], rid="branch-1")[1]["output_ids"] == continuation(reference, history)


def test_streamed_text_turn_can_be_continued(server, turn, reference):
    session = {"id": turn.session_id, "rid": "first"}
    last = server.stream("/generate", text="the", sampling_params=GREEDY, session_params=session)[-1]
    history = FIRST + turn.answer + server.post("/tokenize", prompt="the")["tokens"] + last["output_ids"]
    assert turn("next", [9], rid=last["meta_info"]["id"])[1]["output_ids"] == continuation(reference, [*history, 9])


def test_replacing_drops_the_descendants_only_if_it_succeeds(turn):
    assert turn("child", [1], rid="first")[0] == turn("grandchild", [2], rid="child")[0] == 200
    assert turn("child", [3], rid="first")[0] == 409
    assert turn("refused", [9999], rid="first", replace=True)[0] == 400
    assert turn("still", [3], rid="grandchild")[0] == 200
    assert turn("child", [3], rid="first", replace=True)[0] == 200
    assert [turn(f"after-{rid}", [4], rid=rid)[0] for rid in ("grandchild", "child", "first")] == [404, 200, 200]


def test_second_turn_under_the_rid_of_a_running_one_is_refused_until_that_has_left(server, turn):
    body = {"input_ids": [1], "rid": "twin", "session_params": {"id": turn.session_id, "rid": "first"}}
    with server.open("/generate", body | {"sampling_params": ENDLESS, "stream": True}) as running:
        running.readline()
        for stream in False, True:
            status, error = server.request("/generate", body | {"sampling_params": GREEDY, "stream": stream})
            assert (status, error["param"]) == (409, "rid")
    wait_until(lambda: server.load() == (0, 0))
    assert server.request("/generate", body | {"input_ids": [[1], [2]], "sampling_params": GREEDY})[0] == 409
    assert turn("twin", [1], rid="first")[0] == turn("next", [2], rid="twin")[0] == 200


def test_session_is_gone_once_closed(server, turn):
    assert server.request("/open_session", {"session_id": turn.session_id})[0] == 409
    assert turn("far", [1], rid="first", offset=27)[1]["param"] == "session_params.offset"
    assert server.request(f"/close_session?session_id={turn.session_id}") == (200, None)
    status, error = turn("late", [1], rid="first")
    assert (status, error["param"]) == (404, "session_params.id")


def test_caps_refuse_and_idle_sessions_give_their_room_back(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(sessions, "time", clock)
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    monkeypatch.setattr(sessions, "MAX_TOKENS", 1000)
    store = sessions.Sessions()
    store.open("a"), store.open("b")
    with pytest.raises(RequestError, match="2 sessions, which is the limit"):
        store.open("c")
    store.record(store.branch("a", "long", None, 0, False, False), [1] * 1000, [2])
    clock.now = 10.0
    with pytest.raises(RequestError, match="1,000 tokens, which is the limit"):
        store.branch("b", "more", None, 0, False, False)
    clock.now = sessions.IDLE_SECONDS + 1
    store.open("c")
    assert store.branch("b", "more", None, 0, False, False).history() == []
    with pytest.raises(RequestError, match="no session 'a'"):
        store.close("a")
