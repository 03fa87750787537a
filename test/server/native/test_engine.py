import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer

import banyan
from native_support import ENDLESS, GREEDY, continuation
from serving import ENVIRONMENT, is_gone, wait_until

SETTINGS = {"device": "cpu", "max_total_tokens": 32768}


@pytest.fixture(scope="module")
def engine(model):
    with banyan.Engine(model, **SETTINGS) as engine:
        yield engine


def running(engine):
    return engine.server_info()["internal_states"][0]["num_running_reqs"]


def test_texts_and_token_ids_continue_as_in_transformers(engine, model, reference):
    texts = ["the tide", "a port on the coast", "e"]
    prompts = AutoTokenizer.from_pretrained(model)(texts).input_ids
    expected = [continuation(reference, ids) for ids in prompts]
    assert [reply["output_ids"] for reply in engine.generate(texts, GREEDY)] == expected
    assert [reply["output_ids"] for reply in engine.generate([np.array(ids) for ids in prompts], GREEDY)] == expected
    assert engine.generate(input_ids=torch.tensor(prompts[0]), sampling_params=GREEDY)["output_ids"] == expected[0]
    assert engine.generate([], GREEDY) == []


def test_list_longer_than_one_request_may_be_keeps_its_order_and_shows_progress(engine, capsys):
    count = 4100
    settings = [{"max_new_tokens": 1, "temperature": 0, "logit_bias": {i % 300: 100}} for i in range(count)]
    replies = engine.generate([[7]] * count, settings, progress=True)
    assert [reply["output_ids"] for reply in replies] == [[i % 300] for i in range(count)]
    assert f"{count}/{count}" in capsys.readouterr().err


def test_bad_prompt_is_named_by_its_place(engine):
    with pytest.raises(banyan.RequestError, match="Prompt 2: `input_ids` holds the token id 999"):
        engine.generate([[1], [2], [999]], ENDLESS)
    with pytest.raises(banyan.RequestError, match="`sampling_params` has 1 values for 2 prompts"):
        engine.generate(["a", "b"], [GREEDY])
    with pytest.raises(banyan.RequestError, match="set is not one"):
        engine.generate("a", {"stop": {"b"}})


def test_chat_answers_one_conversation_or_many_whole_or_streamed(engine, model, reference):
    conversations = [[{"role": "user", "content": text}] for text in ("the tide", "a port")]
    prompts = AutoTokenizer.from_pretrained(model).apply_chat_template(conversations, add_generation_prompt=True)
    fields = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    choices = [reply["choices"][0] for reply in engine.chat(conversations, **fields)]
    assert [choice["token_ids"] for choice in choices] == [continuation(reference, ids) for ids in prompts.input_ids]
    deltas = [chunk["choices"][0]["delta"] for chunk in engine.chat(conversations[0], stream=True, **fields)]
    assert "".join(delta.get("content") or "" for delta in deltas) == choices[0]["message"]["content"]


def test_score_is_the_next_tokens_probability(engine, reference):
    expected = reference(torch.tensor([[1, 2, 3]])).logits[0, -1].softmax(-1)[[5, 9]].tolist()
    assert engine.score([1, 2], [[3]], [5, 9]) == [pytest.approx(expected, rel=1e-3)]


def test_threads_and_a_running_event_loop_share_the_engine(engine, reference):
    expected = [continuation(reference, [first, 2]) for first in range(4)]

    async def cell():
        """A notebook runs each cell inside an event loop."""
        assert engine.generate([0, 2], GREEDY)["output_ids"] == expected[0]
        chunks = [chunk async for chunk in await engine.async_generate([1, 2], GREEDY, stream=True)]
        assert chunks[-1]["output_ids"] == expected[1]
        return await asyncio.gather(*(engine.async_generate([first, 2], GREEDY) for first in range(4)))

    with ThreadPoolExecutor(2) as pool:
        for replies in pool.map(lambda _: asyncio.run(cell()), range(2)):
            assert [reply["output_ids"] for reply in replies] == expected


def test_leaving_a_call_in_any_way_aborts_its_requests(engine):
    for _ in engine.generate([1], ENDLESS, stream=True):
        assert running(engine) == 1
        break
    wait_until(lambda: running(engine) == 0, 5)

    async def cancel():
        call = asyncio.create_task(engine.async_generate([[1], [2]], ENDLESS))
        await asyncio.to_thread(wait_until, lambda: running(engine) == 2)
        call.cancel()

    asyncio.run(cancel())
    wait_until(lambda: running(engine) == 0, 5)

    def interrupt():
        wait_until(lambda: running(engine) == 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate([1], ENDLESS)
    wait_until(lambda: running(engine) == 0, 5)


def test_shutdown_fails_open_calls_and_leaves_no_process_or_thread(model):
    before = set(psutil.Process().children()), set(threading.enumerate())
    engine = banyan.Engine(model, **SETTINGS)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.generate, [1], ENDLESS)
        wait_until(lambda: running(engine) == 1)
        engine.shutdown()
        with pytest.raises(banyan.RequestError, match="shut down"):
            call.result(10)
    engine.shutdown()
    with pytest.raises(banyan.RequestError, match="shut down"):
        engine.generate([1])
    assert set(psutil.Process().children()) <= before[0] and set(threading.enumerate()) <= before[1]


def test_dropped_engine_ends_with_its_last_stream(model):
    before = set(psutil.Process().children())
    stream = banyan.Engine(model, **SETTINGS).generate([1], GREEDY, stream=True)
    assert len(list(stream)[-1]["output_ids"]) == 6
    del stream
    wait_until(lambda: set(psutil.Process().children()) <= before)


def test_failed_start_says_why_and_leaves_no_process(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(banyan.StartupError, match="config.json"):
        banyan.Engine(tmp_path)
    with pytest.raises(banyan.StartupError, match="Did you mean --page-size"):
        banyan.Engine(tmp_path, pag_size=4)
    assert set(psutil.Process().children()) <= before


def test_plain_script_needs_no_main_guard_and_no_shutdown(model, reference, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, psutil, banyan\n"
        f"engine = banyan.Engine({str(model)!r}, **{SETTINGS})\n"
        f"print(engine.generate([1, 2], {GREEDY})['output_ids'], 'torch' in sys.modules)\n"
        f"stream = engine.generate([1], {ENDLESS}, stream=True)\n"
        "next(stream)\n"
        "print(*(child.pid for child in psutil.Process().children()))\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=ENVIRONMENT, timeout=120)
    answer, pids = run.stdout.splitlines()
    assert (run.returncode, answer) == (0, f"{continuation(reference, [1, 2])} False")
    assert "Traceback" not in run.stderr and "Warning" not in run.stderr
    assert len(pids.split()) == 2
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in map(int, pids.split()))
