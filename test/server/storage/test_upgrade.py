"""The data folder that release 0.1.0 wrote moves to the current format."""

import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from banyan.protocol.messages import RequestError
from banyan.settings.config import StorageConfig
from banyan.storage.folder import DataFolder
from serving import ROOT

ITEM = {"id": "msg_1", "type": "message"}


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(ROOT / "test/data/releases/0.1.0/data", tmp_path / "data")


@pytest.fixture
def replica():
    with contextlib.ExitStack() as stack:

        def connect(path):
            folder = DataFolder(StorageConfig(str(path)))
            stack.callback(folder.database.close)
            return folder

        yield connect


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path / "banyan.db")) as connection:
        return connection.execute(sql).fetchall()


def old_rows(path):
    return [query(path, f"SELECT * FROM {table}") for table in ("files", "batches", "answers", "responses")]


def test_old_folder_keeps_its_format_while_it_is_only_read(replica, path):
    folder = replica(path)
    assert asyncio.run(folder.files.page(None, None, 10, True))
    with pytest.raises(RequestError, match="no conversation"):
        asyncio.run(folder.conversations.get("conv_1"))
    assert query(path, "PRAGMA user_version") == [(1,)]


def test_replicas_upgrade_it_together_and_every_row_stays(replica, path, tmp_path):
    before = old_rows(path)

    async def main():
        made = await asyncio.gather(*(replica(path).conversations.add({}, [ITEM]) for _ in range(4)))
        assert [await replica(path).conversations.items(each["id"]) for each in made] == [[ITEM]] * 4
        await replica(tmp_path / "new").conversations.add({}, [])

    asyncio.run(main())
    assert all(before) and old_rows(path) == before
    assert query(path, "PRAGMA user_version") == [(2,)]
    tables = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert query(path, tables) == query(tmp_path / "new", tables)


def test_upgrade_is_undone_with_the_write_that_fails(replica, path):
    folder = replica(path)
    with pytest.raises(RequestError, match="no such table"):
        asyncio.run(folder.database.add(lambda connection: connection.execute("INSERT INTO nowhere VALUES (1)")))
    assert query(path, "PRAGMA user_version") == [(1,)]
    assert asyncio.run(folder.conversations.add({"k": "v"}, []))["metadata"] == {"k": "v"}
