"""The database of stored responses: its bounds, its chains and its file."""

import random
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from outrider_router.errors import InvalidRequestError
from outrider_router.response_store.database import (
    FILE_NAME,
    ResponseDatabase,
    StoredItem,
    StoredResponse,
)
from outrider_runtime.errors import StartupError

VERSION_1 = Path(__file__).with_name("responses_v1.sql")


def turn(name, previous=None, size=0):
    asked = StoredItem(None, f"{name}?".encode() + b" " * size)
    answered = StoredItem(f"msg_{name}", f"{name}!".encode())
    return StoredResponse(name, previous, None, name.encode(), [asked], [answered])


def said(database, name):
    found = database.conversation(name)
    return found and [item.decode().strip() for item in found.input + found.output]


@pytest.fixture
def opened():
    databases = []

    def open_one(folder=None, max_bytes=1 << 20, max_age=100, clock=lambda: 0):
        databases.append(ResponseDatabase(folder, max_bytes, max_age, clock))
        return databases[-1]

    yield open_one
    for database in databases:
        database.close()


def test_a_deleted_ancestor_stays_as_history_and_is_erased_with_its_last_descendant(
    opened, tmp_path
):
    database = opened(tmp_path)
    for name, previous in [("secret", None), ("b", "secret"), ("c", "secret")]:
        assert database.put(turn(name, previous))
    assert database.delete("secret")
    assert not database.delete("secret")
    assert (database.get("secret"), said(database, "secret")) == (None, None)
    assert database.items(["msg_secret", "msg_b"], 100) == [None, b"b!"]
    database.delete("b")
    assert said(database, "c") == ["secret?", "secret!", "c?", "c!"]
    assert b"secret?" in (tmp_path / FILE_NAME).read_bytes()
    database.delete("c")
    assert b"secret" not in (tmp_path / FILE_NAME).read_bytes()
    assert not database.put(turn("d", "secret"))
    assert database.get("d") is None


def test_an_expired_response_is_not_served_and_a_live_conversation_keeps_its_start(opened):
    now = 0
    database = opened(clock=lambda: now)
    database.put(turn("a"))
    now = 60
    database.put(turn("b", "a"))
    now = 101
    assert (database.get("a"), database.items(["msg_a"], 100)) == (None, [None])
    database.evict()
    assert said(database, "b") == ["a?", "a!", "b?", "b!"]
    now = 161
    database.evict()
    assert not database.put(turn("c", "a"))


def test_under_eviction_every_served_conversation_is_whole_and_the_file_is_bounded(
    opened, tmp_path
):
    clock = iter(range(10**6))
    database, rng = opened(tmp_path, 200_000, 10**9, lambda: next(clock)), random.Random(0)
    database._db.execute("PRAGMA synchronous = OFF")
    expected = {}
    for name in map(str, range(200)):
        served = [one for one in expected if database.get(one)]
        previous = rng.choice(served) if served and rng.random() < 0.6 else None
        assert database.put(turn(name, previous, rng.randrange(10_000)))
        expected[name] = [*expected.get(previous, ()), f"{name}?", f"{name}!"]
        assert said(database, name) == expected[name]
        if served and rng.random() < 0.2:
            database.delete(rng.choice(served))
        assert (tmp_path / FILE_NAME).stat().st_size < 300_000
    served = [name for name in expected if database.get(name)]
    assert 5 < len(served) < 60
    assert all(said(database, name) == expected[name] for name in served)


def test_a_chain_takes_room_for_each_turn_once_and_one_too_large_evicts_nothing(opened):
    database = opened(max_bytes=200_000)
    for number in range(100):
        database.put(turn(str(number), str(number - 1) if number else None, 1000))
    with pytest.raises(InvalidRequestError, match="over this server's 200000 bytes"):
        database.put(turn("large", "99", 100_000))
    assert database.get("0") == b"0"
    assert len(said(database, "99")) == 200


def test_references_cannot_multiply_an_item_without_bound(opened):
    database = opened()
    database.put(turn("a"))
    with pytest.raises(InvalidRequestError, match="over 100 bytes"):
        database.items(["msg_a"] * 51, 100)


def test_the_folder_and_file_are_private(opened, tmp_path):
    opened(folder := tmp_path / "new" / "state")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600]


def test_a_file_of_the_first_version_is_read_and_continued(opened, tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old:
        old.executescript(VERSION_1.read_text())
    database = opened(tmp_path)
    assert (database.get("a"), database.get("b")) == (None, b"b")
    assert database.put(turn("c", "b"))
    assert said(database, "c") == ["a?", "a!", "b?", "b!", "c?", "c!"]


def test_a_file_that_cannot_be_used_is_refused_with_the_cause_and_left_alone(opened, tmp_path):
    path = tmp_path / FILE_NAME
    with closing(sqlite3.connect(path)) as newer:
        newer.execute("PRAGMA user_version = 99")
    for content, cause in [(path.read_bytes(), "version 99"), (b"notes" * 99, "not a database")]:
        path.write_bytes(content)
        with pytest.raises(StartupError, match=f"--state-dir.*{cause}"):
            opened(tmp_path)
        assert path.read_bytes() == content
    with pytest.raises(StartupError, match="Not a directory"):
        opened(path / "below")
