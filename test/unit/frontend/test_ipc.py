import pickle

import zmq

from banyan.process.ipc import Inbox, Outbox
from banyan.protocol.messages import Abort, Load, TokenBatch
from serving import wait_until


def test_junk_and_messages_for_another_role_are_dropped(tmp_path_factory, caplog):
    folder = tmp_path_factory.mktemp("ipc")
    inbox, outbox, received = Inbox(folder, "scheduler"), Outbox(folder, "scheduler"), []
    with zmq.Context.instance().socket(zmq.PUSH) as raw:
        raw.connect(f"ipc://{folder}/scheduler")
        raw.send(pickle.dumps(Abort([1])))
        outbox.send(TokenBatch([], Load()))
        outbox.send(Abort([2]))
        wait_until(lambda: received.extend(inbox.drain()) or (received and len(caplog.records) == 2))
    inbox.close()
    outbox.close()
    assert received == [Abort([2])]
