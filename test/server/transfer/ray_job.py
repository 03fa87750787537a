"""A Ray job that loses an actor, and then an Engine's scheduler. test_ray.py runs it in a network of its own."""

import ipaddress
import sys

import psutil
import ray

import banyan
from banyan.ray_data import generate
from serving import is_gone, wait_until

ROWS, EMPTY, CHATS = 1000, 7, range(0, 1000, 10)
FIELDS = {"max_tokens": 8, "temperature": 0}
SETTINGS = {"device": "cpu", "max_total_tokens": 4096, "disable_cuda_graph": True}


def row(id):
    if id in CHATS:
        return {"id": id, "prompt": None, "messages": [{"role": "user", "content": f"{id}?"}]}
    return {"id": id, "prompt": "" if id == EMPTY else f"{id} and", "messages": None}


def schedulers():
    everyone = psutil.Process().children(recursive=True)
    return [process for process in everyone if not is_gone(process) and "banyan::scheduler" in process.cmdline()[:1]]


def main(model, folder):
    # As many CPUs as actors, which must leave some for the other stages.
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, _temp_dir=folder)
    dataset = ray.data.from_items([row(id) for id in range(ROWS)], override_num_blocks=1)
    rows = []
    for found in generate(dataset, model, FIELDS, actors=2, batch_size=20, **SETTINGS).iter_rows():
        rows.append(found)
        if len(rows) == 1:
            listeners = [link.laddr.ip for link in psutil.net_connections() if link.status == psutil.CONN_LISTEN]
            assert listeners and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listeners)
            first, second = wait_until(lambda: len(found := schedulers()) == 2 and found)
            killed = first.parent()
            orphans = killed.children()
            assert len(orphans) == 2
            killed.kill()
            wait_until(lambda orphans=orphans: all(map(is_gone, orphans)), 10)
            assert not is_gone(second)
        elif len(rows) == 200:
            second.kill()
    ray.shutdown()
    wait_until(lambda: not schedulers())

    assert sorted(found["id"] for found in rows) == list(range(ROWS))
    assert {found["id"]: found["error"] for found in rows if found["error"]} == {
        EMPTY: "The prompt is empty. It needs at least one token."
    }
    texts = {found["id"]: found["generated_text"] for found in rows}
    plain = [id for id in range(ROWS) if id not in CHATS and id != EMPTY]
    with banyan.Engine(model, **SETTINGS) as engine:
        replies = engine.generate([row(id)["prompt"] for id in plain], {"max_new_tokens": 8, "temperature": 0})
        assert [texts[id] for id in plain] == [reply["text"] for reply in replies]
        replies = engine.chat([row(id)["messages"] for id in CHATS], **FIELDS)
        assert [texts[id] for id in CHATS] == [reply["choices"][0]["message"]["content"] for reply in replies]
    assert len(set(texts.values())) > 100


if __name__ == "__main__":
    main(*sys.argv[1:])
