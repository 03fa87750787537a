"""Both ends of a transfer in this process, over real sockets and NIXL, with faults at chosen moments."""

import asyncio
import queue
import socket
import threading

import pytest
import torch

import banyan
from banyan.kv_transfer import agent, pages
from banyan.kv_transfer.link import Link
from banyan.kv_transfer.pages import PageCopier
from banyan.protocol.messages import Handoff
from banyan.protocol.transfer import Available, Cancel, Done, Fetch, PageRun, ReceiveKV, SendKV
from banyan.settings.config import Config, StartupError, TransferConfig
from operation.support import free_port
from serving import wait_until

pytest.importorskip("nixl")

PAGE = 2, 2, 2, 16, 64  # layers, planes, heads, tokens, dim


class End:
    def __init__(self, mode, port, timeout=60, identity=None):
        self.kv, self.port, self._news = torch.randn(*PAGE[:2], 20, *PAGE[2:]), port, queue.Queue()
        config = TransferConfig(
            disaggregation_mode=mode, disaggregation_bootstrap_port=port, disaggregation_timeout=timeout
        )
        self.link = Link(Config(transfer=config), rank=0)
        self.link.open(
            PageCopier([self.kv.flatten(0, 1).flatten(2).view(torch.uint8)]),
            identity or {"--page-size": "16"},
            self._news.put,
        )

    def hear(self):
        return self._news.get(timeout=50)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pages, "BLOCK_BYTES", 3 * torch.empty(PAGE).nbytes)
    monkeypatch.setattr(agent, "SLOW_POLL_SECONDS", 0.01)


def meet(prefill, decode, id):
    handoff = Handoff(str(id), b"digest", "127.0.0.1", prefill.port)
    prefill.link.start(SendKV(id, handoff, [[9, 8, 7, 1, 2, 3], [6, 4, 5]], 96, 32))
    decode.link.start(ReceiveKV(id, handoff))
    return decode.hear()


def transfer(prefill, decode, id):
    expected = decode.kv.clone()
    expected[:, :, 11:18] = prefill.kv[:, :, [8, 7, 1, 2, 3, 4, 5]]
    assert meet(prefill, decode, id) == Available(id, 96, 32)
    decode.link.start(Fetch(id, [PageRun(0, 1, list(range(11, 16))), PageRun(1, 1, [16, 17])]))
    assert (decode.hear(), prefill.hear()) == (Done(id), Done(id))
    assert torch.equal(decode.kv, expected)


@pytest.mark.parametrize("ending", ["abort", "prefill's timeout", "decode's timeout"])
def test_read_that_lands_after_its_transfer_has_ended_touches_no_page(monkeypatch, ending):
    port, stalled = free_port(), threading.Event()
    prefill, decode = End("prefill", port), End("decode", port)
    transfer(prefill, decode, 0)
    sender, receiver = prefill.link._sender, decode.link._receiver

    async def stall(_):
        stalled.set()
        await asyncio.Event().wait()

    before = decode.kv.clone()
    with monkeypatch.context() as patch:
        patch.setattr(agent.Agent, "serve", stall)
        if ending != "abort":
            patch.setattr(sender if ending == "prefill's timeout" else receiver, "_stall", 0.3)
        meet(prefill, decode, 1)
        decode.link.start(Fetch(1, [PageRun(0, 0, [1, 2, 3])]))
        assert stalled.wait(50)
        if ending == "abort":
            wait_until(lambda: len(receiver._agent._free) < agent.BLOCKS)
            decode.link.start(Cancel(1))
        assert prefill.hear().failure.status == (504 if ending == "prefill's timeout" else 502)
    if ending == "prefill's timeout":  # the read succeeds, from a block that may have been reused
        serving = asyncio.run_coroutine_threadsafe(sender._agent.serve(), prefill.link._loop)
        assert decode.hear().failure.status == 502
        serving.cancel()
    else:
        failure = decode.hear().failure
        assert failure.reason == "abort" if ending == "abort" else failure.status == 504
        assert ending == "abort" or len(receiver._agent._free) == agent.BLOCKS - 1, "its block is in use again"
    transfer(prefill, decode, 2)  # which lets the old read land
    wait_until(lambda: len(receiver._agent._free) == agent.BLOCKS)
    assert torch.equal(decode.kv[:, :, :11], before[:, :, :11])


def test_offer_without_a_claim_and_claim_without_an_offer_time_out():
    port = free_port()
    prefill, decode = End("prefill", port, timeout=0.5), End("decode", port, timeout=0.2)
    prefill.link.start(SendKV(0, Handoff("a", b""), [[1]]))
    decode.link.start(ReceiveKV(0, Handoff("b", b"", "127.0.0.1", port)))
    assert prefill.hear().failure.status == decode.hear().failure.status == 504
    wait_until(lambda: not prefill.link._sender._claims)


def test_mismatched_peer_is_told_the_difference_and_the_offer_ends():
    port = free_port()
    prefill, decode = End("prefill", port), End("decode", port, identity={"--page-size": "64"})
    message = "The servers differ in --page-size: the prefill server has '16', and the decode server '64'."
    assert meet(prefill, decode, 0).failure.message.endswith(message)
    assert prefill.hear().failure.message.endswith(message)


def test_other_protocols_are_turned_away_at_both_ends():
    port = free_port()
    prefill, decode = End("prefill", port), End("decode", port)
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"not a Banyan server" in client.recv(1000)
    with socket.create_server(("127.0.0.1", 0)) as other:
        decode.link.start(ReceiveKV(0, Handoff("a", b"", *other.getsockname())))
        with other.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 secret\r\n\r\n")
            message = decode.hear().failure.message
    assert "not its bootstrap port" in message and "secret" not in message
    transfer(prefill, decode, 1)


def test_taken_port_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="bootstrap-port"):
        config = TransferConfig(disaggregation_mode="prefill", disaggregation_bootstrap_port=taken.getsockname()[1])
        Link(Config(transfer=config), rank=0)


@pytest.mark.parametrize(
    ("listed", "covered", "others"),
    [
        (None, ["127.0.0.1:8998", "localhost:8998"], ["127.0.0.1:80", "localhost:80", "10.0.0.1:8998"]),
        (["10.0.0.0/24:7000"], ["10.0.0.9:7000"], ["10.0.1.9:7000", "10.0.0.9:8998", "10.0.0.0/24:7000", "x:7000"]),
        (["Prefill-0", "[fd00::/64]"], ["prefill-0:8998", "fd00::5:8998"], ["prefill-0:22", "127.0.0.1:8998"]),
    ],
)
def test_listed_servers_cover_their_own_places_alone(listed, covered, others):
    servers = TransferConfig(disaggregation_prefill_servers=listed).prefill_servers()
    for place in covered + others:
        host, _, port = place.rpartition(":")
        assert any(server.covers(host, int(port)) for server in servers) == (place in covered), place
    with pytest.raises(StartupError, match="takes forms such as"):
        TransferConfig(disaggregation_prefill_servers=["http://prefill-0"])


@pytest.mark.parametrize(
    ("settings", "pair"),
    [
        ({"disaggregation_mode": "decode", "tp_size": 2, "attn_dp_size": 2}, "--disaggregation-mode with --attn-dp"),
        ({"enable_hicache": True, "disable_radix_cache": True}, "with --disable-radix-cache"),
        ({"disaggregation_mode": "decode", "dp_size": 2}, "--disaggregation-mode with --dp-size"),
        ({"disaggregation_mode": "prefill", "enable_lora": True}, "--disaggregation-mode with adapters"),
    ],
)
def test_pairs_that_cannot_work_stop_the_start(settings, pair):
    with pytest.raises(StartupError, match=pair):
        banyan.Engine("unread", **settings)
