import asyncio
import contextlib
import errno
import io
import itertools
import json
import sqlite3
import stat
import time

import pytest

from banyan.batches.runner import LineRunner
from banyan.batches.worker import BatchWorker
from banyan.protocol.messages import RequestError
from banyan.settings.config import Config, StorageConfig
from banyan.storage import results
from banyan.storage.batch_record import LineResult
from banyan.storage.folder import DataFolder
from banyan.storage.leases import LeaseLost

URL = "/v1/completions"
DAY = 86400


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def replica(path):
    with contextlib.ExitStack() as stack:

        def connect():
            folder = DataFolder(StorageConfig(str(path), response_ttl=DAY))
            stack.callback(folder.database.close)
            return folder

        yield connect


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(seconds):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + seconds)

    return skip


async def add_batch(folder, lines=3, model="m"):
    content = "\n".join(json.dumps({"custom_id": f"c{i}", "url": URL, "body": {"n": i}}) for i in range(lines))
    file = await folder.files.add(io.BytesIO(content.encode()), "in.jsonl", "batch", None)
    return await folder.batches.add(file.id, URL, model, None, DAY)


@contextlib.asynccontextmanager
async def working(folder, endpoint, model="m", concurrency=2):
    config = Config(storage=StorageConfig(batch_lease_seconds=1))
    task = asyncio.create_task(BatchWorker(folder, LineRunner({URL: endpoint}, concurrency), model, config).run())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def until(folder, batch, condition):
    async with asyncio.timeout(60):
        while not condition(batch := await folder.batches.get(batch.id)):
            await asyncio.sleep(0.01)
    return batch


def rows(folder, file_id):
    return [json.loads(line) for line in folder.files.path(file_id).read_bytes().splitlines()]


async def echo(body):
    return 200, body


async def answer_only_the_first(body):
    if body["n"]:
        await asyncio.Event().wait()
    return 200, body


def test_folder_is_made_by_the_first_thing_stored_and_is_private(replica, path):
    async def main(folder):
        assert await folder.files.page(None, None, 10, True) == []
        assert await folder.batches.claim("m", 10) is None
        with pytest.raises(RequestError, match="no stored response"):
            await folder.responses.delete("resp_1")
        await folder.sweep()
        assert not path.exists()
        await add_batch(folder)

    asyncio.run(main(replica()))
    modes = {stat.S_IMODE(entry.stat().st_mode) for entry in [path, *path.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_replicas_may_create_the_folder_at_the_same_moment(replica):
    async def main():
        await asyncio.gather(*(add_batch(replica()) for _ in range(8)))
        assert len(await replica().batches.page(None, 100)) == 8

    asyncio.run(main())


def test_folder_in_another_format_is_refused_and_left_alone(replica, path, skip_ahead):
    async def main(folder):
        batch = await add_batch(folder)
        with contextlib.closing(sqlite3.connect(path / "banyan.db")) as newer:
            newer.execute("PRAGMA user_version = 3")
            newer.execute("DELETE FROM files")
            newer.commit()
        skip_ahead(DAY)
        for attempt in (folder.batches.get(batch.id), replica().sweep(), add_batch(replica())):
            with pytest.raises(RequestError, match="in format 3, and this release reads formats 1 to 2"):
                await attempt
        assert [file.name for file in (path / "files").iterdir()] == [batch.input_file_id]

    asyncio.run(main(replica()))


@pytest.mark.parametrize(("obstacle", "cause"), [(".", "File exists"), ("banyan.db", "not a database")])
def test_unusable_folder_is_named_with_the_cause(replica, path, obstacle, cause):
    (path / obstacle).parent.mkdir(exist_ok=True)
    (path / obstacle).write_text("something else " * 100)
    with pytest.raises(RequestError, match=f"--file-storage-path.*{cause}"):
        asyncio.run(add_batch(replica()))


def test_expired_things_vanish_at_once_and_the_sweep_frees_their_space(replica, path, skip_ahead):
    async def main(folder):
        brief, lasting = [await folder.files.add(io.BytesIO(b"x"), "x", "user_data", s) for s in (DAY, None)]
        await folder.responses.add({"id": "resp_1"}, [])
        for left_behind in (f"file-{'0' * 40}", "notes.txt"):
            (path / "files" / left_behind).touch()
        await folder.sweep()
        assert len(list((path / "files").iterdir())) == 4
        assert await folder.responses.get("resp_1", "id") == {"id": "resp_1"}

        skip_ahead(DAY + 1)
        assert await folder.files.page(None, None, 10, True) == [lasting]
        for attempt in (folder.files.get(brief.id), folder.responses.get("resp_1", "id")):
            with pytest.raises(RequestError, match="may have expired"):
                await attempt
        await folder.sweep()
        assert {file.name for file in (path / "files").iterdir()} == {lasting.id, "notes.txt"}
        assert await folder.database.read(lambda c: c.execute("SELECT id FROM responses").fetchall()) == []

    asyncio.run(main(replica()))


def test_replica_that_wakes_after_a_takeover_can_change_nothing(replica, path, skip_ahead):
    async def main(one, two):
        batch = await add_batch(one, lines=2)
        assert await two.batches.claim("another model", 10) is None
        old = await one.batches.claim("m", 10)
        await old.start(2)
        await old.record([LineResult(1, True, b"old 1\n")])
        assert await two.batches.claim("m", 10) is None

        skip_ahead(11)
        new = await two.batches.claim("m", 10)
        assert await new.answered_lines() == {1}
        for attempt in (old.record([LineResult(2, True, b"old 2\n")]), old.end("completed"), old.renew()):
            with pytest.raises(LeaseLost):
                await attempt
        await old.release()
        await new.record([LineResult(2, True, b"new 2\n"), LineResult(1, True, b"new 1\n")])
        await new.end("completed")

        batch = await one.batches.get(batch.id)
        assert (batch.status, batch.totals.completed) == ("completed", 2)
        assert one.files.path(batch.output_file_id).read_bytes() == b"old 1\nnew 2\n"
        assert len(list((path / "files").iterdir())) == 2

    asyncio.run(main(replica(), replica()))


def test_stopped_worker_hands_its_batch_back_and_the_input_outlives_its_deletion(replica, path, skip_ahead):
    asked = []

    async def note(body):
        asked.append(body["n"])
        return 200, body

    async def main(one, two):
        batch = await add_batch(one)
        async with working(one, answer_only_the_first):
            await until(one, batch, lambda batch: batch.totals.completed == 1)
        await (await two.batches.claim("m", 10)).release()
        await one.files.delete(batch.input_file_id)
        skip_ahead(DAY / 2)
        await one.sweep()
        async with working(two, note):
            batch = await until(one, batch, lambda batch: not one.files.path(batch.input_file_id).exists())
        assert (batch.status, sorted(asked)) == ("completed", [1, 2])
        assert [row["response"]["body"] for row in rows(one, batch.output_file_id)] == [{"n": n} for n in range(3)]

    asyncio.run(main(replica(), replica()))


def test_overdue_batch_keeps_its_answers_and_any_replica_winds_it_up(replica, skip_ahead):
    async def main(folder):
        batch = await add_batch(folder)
        async with working(folder, answer_only_the_first):
            await until(folder, batch, lambda batch: batch.totals.completed == 1)
        skip_ahead(DAY)
        async with working(folder, echo, model="another model"):
            batch = await until(folder, batch, lambda batch: batch.status != "in_progress")
        assert batch.status == "expired"
        assert [row["custom_id"] for row in rows(folder, batch.output_file_id)] == ["c0"]
        assert [(row["custom_id"], row["error"]["code"]) for row in rows(folder, batch.error_file_id)] == [
            ("c1", "batch_expired"),
            ("c2", "batch_expired"),
        ]
        skip_ahead(31 * DAY)
        await folder.sweep()
        assert await folder.batches.page(None, 10) == []

    asyncio.run(main(replica()))


def test_unavailable_is_never_a_lines_answer(replica):
    statuses = [200, 503]

    async def busy_at_first(body):
        return statuses.pop(), body

    async def main(folder):
        batch = await add_batch(folder, lines=1)
        async with working(folder, busy_at_first):
            batch = await until(folder, batch, lambda batch: batch.status == "completed")
        assert (batch.totals.completed, batch.error_file_id, statuses) == (1, None, [])

    asyncio.run(main(replica()))


def test_short_batch_does_not_wait_for_a_long_one(replica):
    async def main(folder):
        long, short = await add_batch(folder, lines=20_000), await add_batch(folder)
        async with working(folder, echo):
            await until(folder, short, lambda batch: batch.status == "completed")
            assert (await folder.batches.get(long.id)).status != "completed"

    asyncio.run(main(replica()))


def test_batch_whose_replica_dies_while_expiring_it_still_ends_as_expired(replica, skip_ahead):
    async def main(folder):
        batch = await add_batch(folder)
        lease = await folder.batches.claim("m", 10)
        await lease.start(3)
        skip_ahead(DAY)
        await lease.record([LineResult(line, False, b"{}") for line in (1, 2, 3)])
        async with working(folder, echo):
            batch = await until(folder, batch, lambda batch: batch.status in ("expired", "completed"))
        assert batch.status == "expired"

    asyncio.run(main(replica()))


@pytest.mark.parametrize("cancel", [False, True])
def test_answers_that_were_half_moved_are_neither_lost_nor_doubled(replica, monkeypatch, skip_ahead, cancel):
    """The replica fails after it has written its third page, and before it has recorded that."""
    append = results._append
    pages = itertools.count(1)

    def fail_once(*arguments):
        append(*arguments)
        if next(pages) == 3:
            raise OSError(errno.EIO, "Input/output error")

    async def main(one, two):
        batch = await add_batch(one, lines=6)
        lease = await one.batches.claim("m", 10)
        await lease.start(6)
        await lease.record([LineResult(line, line != 2, b"%d\n" % line) for line in range(1, 7)])
        with pytest.raises(RequestError, match="Input/output error"):
            await lease.end("completed")
        if cancel:
            await two.batches.cancel(batch.id)
        skip_ahead(DAY / 2)
        await two.sweep()
        async with working(two, echo):
            batch = await until(two, batch, lambda batch: batch.has_ended)
        assert batch.status == ("cancelled" if cancel else "completed")
        assert (rows(two, batch.output_file_id), rows(two, batch.error_file_id)) == ([1, 3, 4, 5, 6], [2])

    monkeypatch.setattr(results, "MAX_PAGE_BYTES", 1)
    monkeypatch.setattr(results, "_append", fail_once)
    asyncio.run(main(replica(), replica()))


def test_batch_says_why_its_lines_are_unavailable(replica):
    async def unavailable(body):
        return 503, {"message": "No space left on device."}

    async def main(folder):
        batch = await add_batch(folder)
        async with working(folder, unavailable):
            batch = await until(folder, batch, lambda batch: batch.obstacle)
        assert (batch.status, batch.obstacle) == ("in_progress", "No space left on device.")

    asyncio.run(main(replica()))
