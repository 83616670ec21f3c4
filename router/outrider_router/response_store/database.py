"""The SQLite database of stored responses, bounded in age and size.

A response has its own items and a link to the one that it continues, so a conversation grows
linearly. When a response is deleted or evicted, its items stay for as long as a later response has
them as its history, and go with the last of those.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from outrider_router.errors import InvalidRequestError
from outrider_runtime.errors import StartupError

FILE_NAME = "responses.sqlite3"
SCHEMA_VERSION = 1

_ROW_BYTES = 160  # about what a row and its index entries take, besides the content
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS responses (
    id TEXT PRIMARY KEY,
    previous_id TEXT,
    stored_at REAL,  -- NULL once it is only the history of later responses
    cache_salt TEXT,
    input_count INTEGER NOT NULL,  -- the rest of its items are its output
    item_bytes INTEGER NOT NULL,
    history_bytes INTEGER NOT NULL,  -- of its items, and those of all earlier responses
    body BLOB  -- NULL when stored_at is
);
CREATE INDEX IF NOT EXISTS responses_by_previous ON responses (previous_id);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (stored_at) WHERE stored_at IS NOT NULL;
CREATE TABLE IF NOT EXISTS items (
    response_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    id TEXT,  -- NULL if the client chose it
    body BLOB NOT NULL,
    PRIMARY KEY (response_id, position)
);
CREATE INDEX IF NOT EXISTS items_by_id ON items (id) WHERE id IS NOT NULL;
CREATE TABLE IF NOT EXISTS size AS SELECT 0 AS bytes;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_CONVERSATION = """
WITH RECURSIVE chain (id, previous_id, depth) AS (
    SELECT id, previous_id, 0 FROM responses WHERE id = ?
    UNION ALL
    SELECT r.id, r.previous_id, depth + 1 FROM responses r JOIN chain ON r.id = chain.previous_id
)
SELECT depth, position, body FROM chain JOIN items ON response_id = chain.id
"""


class StoredItem(msgspec.Struct):
    """An item as JSON. Only an id that the server has made, so no client can guess, finds it."""

    id: str | None
    body: bytes


class StoredResponse(msgspec.Struct):
    """A response as JSON, with the items that it adds to its conversation."""

    id: str
    previous_id: str | None
    cache_salt: str | None
    body: bytes
    input: list[StoredItem]
    output: list[StoredItem]


class StoredConversation(msgspec.Struct):
    """All that led to a response, oldest first, and what it answered."""

    input: list[bytes]
    output: list[bytes]
    cache_salt: str | None


def check_size(conversation_bytes: int, max_bytes: int) -> None:
    if conversation_bytes > max_bytes:
        raise InvalidRequestError(
            f"store: the conversation is over this server's {max_bytes} bytes for stored "
            "responses; send it with store set to false"
        )


class ResponseDatabase:
    """Its methods block, and only one may run at a time. They raise `sqlite3.Error`."""

    def __init__(
        self,
        state_dir: Path | None,
        max_bytes: int,
        max_age_seconds: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """In memory without a `state_dir`. Raises `StartupError`."""
        self._max_bytes, self._max_age_seconds, self._clock = max_bytes, max_age_seconds, clock
        try:
            self._db = _connect(state_dir)
            self.evict()
        except (OSError, sqlite3.Error) as error:
            raise StartupError(
                f"--state-dir: cannot use {state_dir}/{FILE_NAME}: {error}"
            ) from None

    def close(self) -> None:
        self._db.close()

    def put(self, response: StoredResponse) -> bool:
        """False, with nothing stored, if the response that it continues has gone."""
        items = [*response.input, *response.output]
        item_bytes = _ROW_BYTES + len(response.cache_salt or "")
        item_bytes += sum(_ROW_BYTES + len(item.body) for item in items)
        with self._transaction():
            history_bytes = item_bytes
            if response.previous_id is not None:
                query = "SELECT history_bytes FROM responses WHERE id = ?"
                if not (previous := self._db.execute(query, (response.previous_id,)).fetchone()):
                    return False
                history_bytes += previous[0]
            check_size(history_bytes + len(response.body), self._max_bytes)
            head = (response.id, response.previous_id, self._clock(), response.cache_salt)
            self._db.execute(
                "INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (*head, len(response.input), item_bytes, history_bytes, response.body),
            )
            self._db.executemany(
                "INSERT INTO items VALUES (?, ?, ?, ?)",
                [(response.id, index, item.id, item.body) for index, item in enumerate(items)],
            )
            self._grow(item_bytes + len(response.body))
            self._evict(keep=response.id)
        return True

    def get(self, response_id: str) -> bytes | None:
        query = "SELECT body FROM responses WHERE id = ? AND stored_at > ?"
        row = self._db.execute(query, (response_id, self._expired_at())).fetchone()
        return row[0] if row else None

    def conversation(self, response_id: str) -> StoredConversation | None:
        with self._transaction():
            query = "SELECT input_count, cache_salt FROM responses WHERE id = ? AND stored_at > ?"
            if not (row := self._db.execute(query, (response_id, self._expired_at())).fetchone()):
                return None
            rows = self._db.execute(_CONVERSATION, (response_id,)).fetchall()
        found = StoredConversation([], [], row[1])
        # Sorted here, since SQLite would spill a large sort to a temporary file.
        for depth, position, body in sorted(rows, key=lambda one: (-one[0], one[1])):
            (found.output if depth == 0 and position >= row[0] else found.input).append(body)
        return found

    def items(self, item_ids: Sequence[str], max_bytes: int) -> list[bytes | None]:
        """None for each that is not stored. Refuses to read over `max_bytes`."""
        query = """SELECT items.body FROM items JOIN responses ON responses.id = response_id
            WHERE items.id = ? AND stored_at > ?"""
        found, size = list[bytes | None](), 0
        for item_id in item_ids:
            row = self._db.execute(query, (item_id, self._expired_at())).fetchone()
            if row and (size := size + len(row[0])) > max_bytes:
                raise InvalidRequestError(f"input: its references are over {max_bytes} bytes")
            found.append(row[0] if row else None)
        return found

    def delete(self, response_id: str) -> bool:
        with self._transaction():
            if is_stored := self.get(response_id) is not None:
                self._remove(response_id)
        return is_stored

    def evict(self) -> None:
        """Erases what is past the bounds. An expired response is not served even before this."""
        with self._transaction():
            self._evict()

    def _transaction(self) -> sqlite3.Connection:
        self._db.execute("BEGIN IMMEDIATE")  # another server may have the same file
        return self._db

    def _expired_at(self) -> float:
        return self._clock() - self._max_age_seconds

    def _grow(self, size_bytes: int) -> None:
        self._db.execute("UPDATE size SET bytes = bytes + ?", (size_bytes,))

    def _evict(self, keep: str = "") -> None:
        oldest = """SELECT id, stored_at, (SELECT bytes FROM size) FROM responses
            WHERE stored_at IS NOT NULL AND id != ? ORDER BY stored_at LIMIT 1"""
        while row := self._db.execute(oldest, (keep,)).fetchone():
            response_id, stored_at, size_bytes = row
            if size_bytes <= self._max_bytes and stored_at > self._expired_at():
                return
            self._remove(response_id)

    def _remove(self, response_id: str) -> None:
        execute = self._db.execute
        query = "SELECT length(body) FROM responses WHERE id = ?"
        self._grow(-execute(query, (response_id,)).fetchone()[0])
        execute("UPDATE responses SET stored_at = NULL, body = NULL WHERE id = ?", (response_id,))
        unused = """SELECT previous_id, item_bytes FROM responses WHERE id = :id AND body IS NULL
            AND NOT EXISTS (SELECT 1 FROM responses WHERE previous_id = :id)"""
        while row := execute(unused, {"id": response_id}).fetchone():
            execute("DELETE FROM items WHERE response_id = ?", (response_id,))
            execute("DELETE FROM responses WHERE id = ?", (response_id,))
            self._grow(-row[1])
            response_id = row[0]


def _connect(state_dir: Path | None) -> sqlite3.Connection:
    path: Path | str = ":memory:"
    if state_dir is not None:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        path = state_dir.absolute() / FILE_NAME
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        os.chmod(path, 0o600)  # SQLite gives its journal the same mode
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise StartupError(
                f"--state-dir: {path} is from a newer Outrider (schema version {version}, and "
                f"this one reads {SCHEMA_VERSION}); upgrade, or give another folder"
            )
        db.execute("PRAGMA secure_delete = ON")
        db.executescript(_SCHEMA)
    except BaseException:
        db.close()
        raise
    return db
