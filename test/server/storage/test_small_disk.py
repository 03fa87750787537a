"""A server whose data folder is on a small tmpfs, which fills up or turns read-only."""

import asyncio
import contextlib
import json
import random
import shutil
import subprocess

import openai
import pytest

from banyan.settings.config import StorageConfig
from banyan.storage.folder import DataFolder
from serving import Server, wait_until
from tokenizer_kinds import write_agent_model

URL = "/v1/completions"
MB = 1 << 20
LINE_BYTES = 10_000
ENDED = ("completed", "failed", "expired", "cancelled")


class Disk:
    def __init__(self, path):
        self.path = path
        self.folder = path / "data"

    def remount(self, options):
        subprocess.run(["mount", "-o", f"remount,{options}", self.path], check=True)

    def free(self):
        return shutil.disk_usage(self.path).free

    def fill(self):
        """Takes the last byte, as another program would."""
        with (self.path / "filler").open("ab", buffering=0) as filler, contextlib.suppress(OSError):
            while True:
                filler.write(bytes(MB))

    def unfill(self):
        (self.path / "filler").unlink(missing_ok=True)


@contextlib.contextmanager
def mounted(path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield Disk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("model"), "{{ messages[-1].content }}")


def serve(model, disk):
    return Server(model, "--file-storage-path", disk.folder, "--batch-lease-seconds", 1, scripted=True)


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    with mounted(tmp_path_factory.mktemp("disk")) as disk, serve(model, disk) as server:
        yield disk, server.openai()


@pytest.fixture
def disk(shared):
    disk, client = shared
    yield disk
    disk.unfill()
    disk.remount("size=6m")
    for file in client.files.list():
        client.files.delete(file.id)


@pytest.fixture
def client(shared):
    return shared[1]


def noise(size, seed=0):
    """Text that compresses to no less than half."""
    return random.Random(seed).randbytes(size // 2).hex()


def submit(client, count):
    """A batch whose answers each repeat their line's number to some LINE_BYTES."""
    lines = []
    for index in range(count):
        script = f"«{index:04}{'.' * (LINE_BYTES // 50 - 120)}»"
        body = {"prompt": script, "n": 50, "max_tokens": 200, "priority": 200}
        lines.append(json.dumps({"custom_id": f"c{index}", "url": URL, "body": body}))
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=URL, completion_window="24h")


def watch(client, batch, condition=lambda batch: batch.status in ENDED):
    return wait_until(lambda: condition(current := client.batches.retrieve(batch.id)) and current, 120)


def rows(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()] if file_id else []


def assert_each_line_answered_once(client, batch, count):
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    answers = rows(client, batch.output_file_id)
    assert [row["custom_id"] for row in answers] == [f"c{index}" for index in range(count)]
    assert [int(row["response"]["body"]["choices"][0]["text"][:4]) for row in answers] == list(range(count))


def test_full_disk_can_be_emptied_and_used_again(disk, client):
    files = [client.files.create(file=("a", bytes(size)), purpose="user_data") for size in (1, MB)]
    responses = [client.responses.create(input=f"«a»{noise(20_000, seed)}") for seed in range(20)]
    replica = DataFolder(StorageConfig(str(disk.folder)))
    with contextlib.closing(replica.database):  # no prompt that fits the model makes a response of this size
        asyncio.run(replica.responses.add({"id": "resp_large"}, [noise(2 * MB)]))
    client.responses.create(input="«after the large one, so that its pages are not the last»")

    disk.fill()
    with pytest.raises(openai.InternalServerError, match="No space left"):
        client.files.create(file=("a", b"a"), purpose="user_data")
    for response in responses:
        client.responses.delete(response.id)
        disk.fill()
    assert client.files.delete(files[0].id).deleted
    disk.fill()
    client.responses.delete("resp_large")
    assert disk.free() > MB // 2
    disk.fill()
    assert client.files.delete(files[1].id).deleted
    assert client.files.create(file=("a", bytes(MB // 4)), purpose="user_data").bytes == MB // 4


def test_batch_whose_answers_fit_only_once_completes(disk, client):
    batch = watch(client, submit(client, 330))
    assert client.files.retrieve(batch.output_file_id).bytes > 3 * MB
    assert_each_line_answered_once(client, batch, 330)


def test_batch_that_does_not_fit_says_why_and_goes_on_when_it_does(disk, client):
    disk.remount("size=2m")
    batch = watch(client, submit(client, 200), lambda batch: batch.errors)
    assert batch.status == "in_progress" and "No space left" in batch.errors.data[0].message
    disk.remount("size=6m")
    assert_each_line_answered_once(client, watch(client, batch), 200)


def test_batch_that_filled_the_disk_can_be_cancelled_and_keeps_its_answers(disk, client):
    disk.remount("size=2m")
    batch = watch(client, submit(client, 200), lambda batch: batch.errors)
    disk.fill()
    client.batches.cancel(batch.id)
    batch = watch(client, batch)
    answers, rest = rows(client, batch.output_file_id), rows(client, batch.error_file_id)
    assert (batch.status, batch.errors) == ("cancelled", None) and answers and rest
    assert sorted(row["custom_id"] for row in answers + rest) == sorted(f"c{index}" for index in range(200))


def test_folder_that_was_read_only_or_full_at_the_start_recovers(model, tmp_path):
    with mounted(tmp_path) as disk:
        with serve(model, disk) as first:
            file = first.openai().files.create(file=("a", b"kept"), purpose="user_data")
            batch = submit(first.openai(), 100)
            first.process.kill()  # which leaves SQLite's log, so that the folder can be read
            first.popen.wait()
        disk.remount("ro")
        with serve(model, disk) as second:
            client = second.openai()
            assert client.files.content(file.id).content == b"kept"
            assert "read-only" in client.batches.retrieve(batch.id).errors.data[0].message
            with pytest.raises(openai.InternalServerError, match="read-only"):
                client.files.delete(file.id)
            disk.remount("rw")
            assert client.files.delete(file.id).deleted
            batch = watch(client, batch)
            assert_each_line_answered_once(client, batch, 100)
        disk.fill()
        with serve(model, disk) as third:
            assert third.openai().files.delete(batch.output_file_id).deleted
