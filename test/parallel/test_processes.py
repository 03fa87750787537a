"""Real servers of several ranks, on loopback. They answer as one rank does, and end together."""

import socket
from contextlib import ExitStack

import psutil
import pytest
import torch

from checkpoints import load_reference, write_checkpoint
from models.variants import VARIANTS
from native_support import ADMIN_KEY, Native
from serving import SMOL, Server, is_gone, read_events, wait_until

PROMPT = list(range(40, 70))
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
SMALL = "--device", "cpu", "--max-total-tokens", 32768


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=30000)


def two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{spare.getsockname()[1]}"


def family(*servers):
    return [process for server in servers for process in (server.process, *server.process.children(recursive=True))]


def assert_is_greedy(server, folder, prompts):
    reference = load_reference(folder)
    for prompt, reply in zip(prompts, server.post("/generate", input_ids=prompts, sampling_params=GREEDY)):
        output = reply["output_ids"]
        assert reference(torch.tensor([prompt + output[:-1]])).logits[0, -12:].argmax(1).tolist() == output


def assert_ends_with_an_error(server, harm):
    endless = {"prompt": "Hi", "max_tokens": 29000, "ignore_eos": True, "stream": True}
    with server.open("/v1/completions", endless) as stream:
        assert stream.readline().startswith(b"data: ")
        harm()
        assert "error" in read_events(stream)[-1]


def assert_all_end(processes, *servers):
    assert [server.popen.wait(20) for server in servers] == [1] * len(servers)
    wait_until(lambda: all(map(is_gone, processes)), 10)


def test_two_nodes_answer_as_one_listen_only_where_told_and_end_when_a_rank_dies(folder):
    flags = "--tp-size", 2, *two_nodes(), *SMALL
    with Server(folder, *flags, "--node-rank", 1, wait=False) as far, Server(folder, *flags) as near:
        assert_is_greedy(near, folder, [PROMPT, PROMPT[:3]])
        processes = family(near, far)
        listeners = [each for p in processes for each in p.net_connections() if each.status == psutil.CONN_LISTEN]
        assert len(listeners) > 3 and {each.laddr.ip for each in listeners} == {"127.0.0.1"}
        assert_ends_with_an_error(near, far.child("rank-1").kill)
        assert_all_end(processes, near, far)
        assert "The rank-1 was killed" in far.log()


def test_a_node_that_never_joins_ends_the_start(folder):
    with Server(folder, "--tp-size", 2, *two_nodes(), "--dist-timeout", 5, *SMALL, wait=False) as server:
        children = server.child("scheduler"), server.child("detokenizer")
        server.popen.wait(120)
        assert_all_end(children, server)
        assert "error: Rank 1 of node 1 did not join in 5 s." in server.log()


@pytest.mark.slow
def test_a_size_that_does_not_divide_the_model_ends_the_start_with_those_that_do(tmp_path):
    write_checkpoint(tmp_path, num_attention_heads=9, num_key_value_heads=3, hidden_size=72)
    with Server(tmp_path, "--tp-size", 2, *SMALL, wait=False) as server:
        children = server.child("scheduler"), server.child("rank-1")
        server.popen.wait(120)
        assert_all_end(children, server)
        assert "9 attention heads do not divide among 2 ranks" in server.log()
        assert "--tp-size may be 1, 3; or --attn-dp-size may be 2." in server.log()


@pytest.mark.slow
def test_a_node_without_a_first_one_gives_up(folder):
    flags = "--tp-size", 2, *two_nodes(), "--dist-timeout", 5, "--node-rank", 1
    with Server(folder, *flags, *SMALL, wait=False) as server:
        assert server.popen.wait(120) == 1
        assert "error: Node 0 did not answer in 5 s" in server.log()


@pytest.mark.slow
def test_nodes_with_different_flags_both_say_so(folder):
    flags = "--tp-size", 2, *two_nodes(), *SMALL
    other = "--node-rank", 1, "--page-size", 8
    with Server(folder, *flags, wait=False) as near, Server(folder, *flags, *other, wait=False) as far:
        for server in near, far:
            assert server.popen.wait(120) == 1
            assert "Every node needs the same --page-size" in server.log()


@pytest.mark.slow
def test_an_idle_group_ends_when_a_node_falls_silent(folder):
    flags = "--pp-size", 2, *two_nodes(), "--dist-timeout", 20, *SMALL
    with Server(folder, *flags, "--node-rank", 1, wait=False) as far, Server(folder, *flags) as near:
        processes = family(near)
        for process in family(far):
            process.suspend()
        near.popen.wait(40)
        assert_all_end(processes, near)
        assert "died or fallen silent" in near.log()
        processes = family(far)
        for process in processes:
            process.resume()
        assert_all_end(processes, far)


@pytest.mark.slow
def test_divided_attention_serves_takes_orders_and_ends_with_its_scheduler(tmp_path):
    family_name, settings = VARIANTS["deepseek v3"]
    write_checkpoint(tmp_path, family_name, max_position_embeddings=30000, **settings)
    flags = "--tp-size", 2, "--ep-size", 2, "--attn-dp-size", 2, "--enable-two-batch-overlap"
    with Native(tmp_path, *flags, *SMALL, "--admin-api-key", ADMIN_KEY) as server:
        info = server.request("/server_info")[1]
        assert (info["tp_size"], info["max_total_num_tokens"]) == (2, 2 * 32768)
        assert_is_greedy(server, tmp_path, [PROMPT, PROMPT[:3], PROMPT[9:]])
        assert server.admin("/flush_cache")[0] == 200
        assert server.post("/generate", input_ids=PROMPT, sampling_params=GREEDY)["meta_info"]["cached_tokens"] == 0
        status, refusal = server.admin("/update_weights_from_disk", model_path=str(tmp_path))
        assert status == 400 and "--attn-dp-size" in str(refusal)
        processes = family(server)
        assert_ends_with_an_error(server, server.child("scheduler").kill)
        assert_all_end(processes, server)


QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "List three prime numbers."]


def answers(server):
    prompts = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS]
    replies = server.post("/generate", text=prompts, sampling_params=GREEDY | {"max_new_tokens": 24})
    return [reply["text"] for reply in replies]


@pytest.fixture(scope="module")
def from_one_process():
    with Server(SMOL, *SMALL) as server:
        found = answers(server)
    assert "Paris" in found[0]
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("flag, size, nodes", [("--tp-size", 3, 1), ("--pp-size", 2, 1), ("--pp-size", 2, 2)])
def test_a_real_model_gives_the_output_of_one_process(from_one_process, flag, size, nodes):
    flags = flag, size, *SMALL, *(two_nodes() if nodes == 2 else ())
    with ExitStack() as servers:
        if nodes == 2:
            servers.enter_context(Server(SMOL, *flags, "--node-rank", 1, wait=False))
        assert answers(servers.enter_context(Server(SMOL, *flags))) == from_one_process
