"""Stored responses. Each holds its whole input, so it outlives those that came before it."""

import time
import zlib
from sqlite3 import Connection
from typing import Any

import orjson

from banyan.protocol.messages import RequestError
from banyan.storage.database import Database

Json = dict[str, Any]

SWEEP_ROWS = 500  # in one transaction, so that other writers get their turns


class ResponseStore:
    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._seconds = seconds

    async def add(self, response: Json, items: list[Json]) -> None:
        def insert(connection: Connection) -> None:
            row = (response["id"], time.time() + self._seconds, _pack(response), _pack(items))
            connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)

        await self._database.add(insert)

    async def get(self, response_id: str, param: str) -> Json:
        return await self._database.read(lambda connection: _find(connection, "response", response_id, param))

    async def get_input(self, response_id: str, param: str) -> list[Json]:
        return await self._database.read(lambda connection: _find(connection, "input", response_id, param))

    async def delete(self, response_id: str) -> None:
        def remove(connection: Connection) -> None:
            _find(connection, "response", response_id, "response_id")
            connection.execute("DELETE FROM responses WHERE id = ?", (response_id,))

        await self._database.write(remove)

    async def sweep(self) -> None:
        query = "DELETE FROM responses WHERE id IN (SELECT id FROM responses WHERE expires_at <= ? LIMIT ?)"

        def delete_some(connection: Connection) -> int:
            return connection.execute(query, (time.time(), SWEEP_ROWS)).rowcount

        while await self._database.write(delete_some):
            pass


def _pack(value: Any) -> bytes:
    return zlib.compress(orjson.dumps(value), 1)  # a conversation repeats its tools and history at every turn


def _find(connection: Connection, column: str, response_id: str, param: str) -> Any:
    query = f"SELECT {column} FROM responses WHERE id = ? AND expires_at > ?"
    row = connection.execute(query, (response_id, time.time())).fetchone()
    if not row:
        raise RequestError(
            f"There is no stored response {response_id[:80]!r}. It may have expired, been deleted, "
            "or been made with store set to false.",
            param,
            404,
        )
    return orjson.loads(zlib.decompress(row[0]))
