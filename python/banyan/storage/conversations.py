"""Conversations: lists of items that responses read and add to. Each is kept until it is deleted."""

import time
from sqlite3 import Connection
from typing import Any

import orjson

from banyan.protocol.messages import RequestError
from banyan.storage.database import Database, new_id

Json = dict[str, Any]


class ConversationStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, metadata: dict[str, str], items: list[Json]) -> Json:
        conversation_id = new_id("conv_")
        record = {"id": conversation_id, "object": "conversation", "created_at": int(time.time()), "metadata": metadata}

        def insert(connection: Connection) -> None:
            connection.execute("INSERT INTO conversations VALUES (?, ?)", (conversation_id, orjson.dumps(record)))
            _append(connection, conversation_id, items)

        await self._database.add(insert)
        return record

    async def get(self, conversation_id: str) -> Json:
        return await self._database.read(lambda connection: _find(connection, conversation_id))

    async def set_metadata(self, conversation_id: str, metadata: dict[str, str]) -> Json:
        def update(connection: Connection) -> Json:
            record = _find(connection, conversation_id) | {"metadata": metadata}
            row = (orjson.dumps(record), conversation_id)
            connection.execute("UPDATE conversations SET record = ? WHERE id = ?", row)
            return record

        return await self._database.write(update)

    async def delete(self, conversation_id: str) -> None:
        def remove(connection: Connection) -> None:
            _find(connection, conversation_id)
            connection.execute("DELETE FROM conversation_items WHERE conversation_id = ?", (conversation_id,))
            connection.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))

        await self._database.write(remove)

    async def items(self, conversation_id: str, param: str = "conversation_id") -> list[Json]:
        """All of them, oldest first."""

        def select(connection: Connection) -> list[Json]:
            _find(connection, conversation_id, param)
            query = "SELECT record FROM conversation_items WHERE conversation_id = ? ORDER BY position"
            return [orjson.loads(record) for (record,) in connection.execute(query, (conversation_id,))]

        return await self._database.read(select)

    async def append(self, conversation_id: str, items: list[Json]) -> list[Json]:
        """Returns the items as they were added. One whose id the conversation already has gets a new one."""
        await self.get(conversation_id)  # so that a wrong id makes no folder
        return await self._database.add(lambda connection: _append(connection, conversation_id, items))

    async def get_item(self, conversation_id: str, item_id: str) -> Json:
        return await self._database.read(lambda connection: _find_item(connection, conversation_id, item_id))

    async def delete_item(self, conversation_id: str, item_id: str) -> Json:
        """Returns the conversation."""

        def remove(connection: Connection) -> Json:
            _find_item(connection, conversation_id, item_id)
            query = "DELETE FROM conversation_items WHERE conversation_id = ? AND id = ?"
            connection.execute(query, (conversation_id, item_id))
            return _find(connection, conversation_id)

        return await self._database.write(remove)


def _append(connection: Connection, conversation_id: str, items: list[Json]) -> list[Json]:
    _find(connection, conversation_id)
    added = []
    for item in items:
        query = "SELECT 1 FROM conversation_items WHERE conversation_id = ? AND id = ?"
        if connection.execute(query, (conversation_id, item["id"])).fetchone():
            item = item | {"id": new_id("item_")}
        query = "INSERT INTO conversation_items (conversation_id, id, record) VALUES (?, ?, ?)"
        connection.execute(query, (conversation_id, item["id"], orjson.dumps(item)))
        added.append(item)
    return added


def _find(connection: Connection, conversation_id: str, param: str = "conversation_id") -> Json:
    row = None
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'conversations'").fetchone():  # not in format 1
        row = connection.execute("SELECT record FROM conversations WHERE id = ?", (conversation_id,)).fetchone()
    if not row:
        raise RequestError(f"There is no conversation {conversation_id[:80]!r}. It may have been deleted.", param, 404)
    return orjson.loads(row[0])


def _find_item(connection: Connection, conversation_id: str, item_id: str) -> Json:
    _find(connection, conversation_id)
    query = "SELECT record FROM conversation_items WHERE conversation_id = ? AND id = ?"
    row = connection.execute(query, (conversation_id, item_id)).fetchone()
    if not row:
        raise RequestError(f"The conversation has no item {item_id[:80]!r}.", "item_id", 404)
    return orjson.loads(row[0])
