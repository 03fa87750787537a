"""What another server or process sends ends at most its own transfer."""

import asyncio

import msgspec

from banyan.kv_transfer import wire
from banyan.process.ipc import Inbox, Outbox
from banyan.protocol.control import ControlMessage, LoadAdapter
from banyan.protocol.messages import Abort
from banyan.settings.config import TransferConfig
from fuzz.damage import damage_bytes

NESTED = b"\xa1x" + b"\x91" * 5000 + b"\x00"  # a field that is passed over
PEERS = [
    wire.Claim("7/0", b"digest", {"--page-size": "16"}),
    wire.Ready("agent", b"metadata", 300, 0),
    wire.Want(2, 3),
    wire.Staged(1 << 40),
    wire.Refusal("There is no such room."),
]


def damaged(rng, message):
    data = msgspec.msgpack.encode(message)
    if rng.random() < 0.1 and data[0] >> 4 == 8:
        return bytes([data[0] + 1]) + data[1:] + NESTED
    return damage_bytes(rng, data)


def test_bootstrap_messages(rng, rounds, trials):
    async def receive(data, kind):
        reader = asyncio.StreamReader()
        reader.feed_data(len(data).to_bytes(4) + data)
        reader.feed_eof()
        message = await wire.Connection(reader, None).receive(kind)
        assert not isinstance(message, wire.Ready) or message.cached_tokens >= 0  # it is added to a counter

    with asyncio.Runner() as runner:
        for _ in rounds(1500):
            data = damaged(rng, message := rng.choice(PEERS[:-1]))
            with trials.of(data, wire.TransferError):
                runner.run(receive(damaged(rng, PEERS[-1]) if rng.random() < 0.1 else data, type(message)))
    trials.check()


def test_messages_between_processes(tmp_path_factory, rng, rounds, caplog):
    folder = tmp_path_factory.mktemp("ipc")
    inbox, outbox, last = Inbox(folder, "scheduler"), Outbox(folder, "scheduler"), Abort([1 << 60])
    sent, received = [damaged(rng, ControlMessage(1, LoadAdapter("name", "/some/path"))) for _ in rounds(300)], []
    for data in sent:
        outbox._socket.send(data)
    outbox.send(last)
    while last not in received:
        inbox.wait(1)
        received += inbox.drain()
    inbox.close()
    outbox.close()
    dropped = caplog.text.count("Dropped a message that is not ours")
    assert dropped and dropped + len(received) == len(sent) + 1


def test_listed_network_covers_no_address_with_a_zone():
    """Its text is free, and the resolver raises UnicodeError for a long one."""
    [server] = TransferConfig(disaggregation_prefill_servers=["[fd00::/64]:7"]).prefill_servers()
    assert server.covers("fd00::1", 7) and not server.covers("fd00::1%" + "a" * 70, 7)
