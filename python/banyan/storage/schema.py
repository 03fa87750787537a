"""The data folder's tables, and the way from each older format to the current one.

A folder is upgraded by the first transaction that adds something to it. Until then it is read, and deleted from, in the
format that it has. So an old folder is still of use on a disk that is full or read-only.
"""

from sqlite3 import Connection

FORMAT_VERSION = 2  # covers the tables, the records inside them and the folder's layout

_FORMAT_1 = """
CREATE TABLE files (id TEXT PRIMARY KEY, purpose TEXT NOT NULL, expires_at INTEGER, record BLOB NOT NULL);
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    model TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    output_seconds INTEGER NOT NULL,
    stop_at REAL NOT NULL,  -- from then on no line is run: the deadline, or the moment of cancelling
    ended_at REAL,
    holder TEXT,
    held_until REAL NOT NULL DEFAULT 0,
    record BLOB NOT NULL
);
CREATE INDEX batches_by_end ON batches (ended_at);
CREATE TABLE answers (
    batch_id TEXT NOT NULL,
    line INTEGER NOT NULL,
    succeeded INTEGER NOT NULL,
    text BLOB NOT NULL,
    PRIMARY KEY (batch_id, line)
);
CREATE TABLE responses (id TEXT PRIMARY KEY, expires_at REAL NOT NULL, response BLOB NOT NULL, input BLOB NOT NULL);
CREATE INDEX responses_by_expiry ON responses (expires_at);
"""

# A format -> the statements that make it from the one before.
_UPGRADES = {
    2: (
        "CREATE TABLE conversations (id TEXT PRIMARY KEY, record BLOB NOT NULL)",
        """CREATE TABLE conversation_items (
            position INTEGER PRIMARY KEY,
            conversation_id TEXT NOT NULL,
            id TEXT NOT NULL,
            record BLOB NOT NULL,
            UNIQUE (conversation_id, id)
        )""",
    ),
}

SCHEMA = _FORMAT_1 + "".join(f"{statement};\n" for statements in _UPGRADES.values() for statement in statements)


def format_of(connection: Connection) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return version


def upgrade(connection: Connection) -> None:
    """Runs inside the caller's transaction, so a kill leaves either the old format or the new one."""
    for version in range(format_of(connection) + 1, FORMAT_VERSION + 1):
        for statement in _UPGRADES[version]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {version}")
