import asyncio
import contextlib
import shutil
import sqlite3

import pytest

from nvl.controller.store.interface import StoreError, Turn
from nvl.controller.store.sqlite import SqliteStore
from nvl.formats.store_version import FORMAT
from tests.support.waiting import eventually


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(SqliteStore(tmp_path / "store")) as store:
        asyncio.run(store.commit({"a": b"1", "b": b"2", "large": bytes(100_000)}))
        asyncio.run(store.commit({"a": None, "b": b"3"}))
    return store.path


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def test_commits_are_kept_and_each_term_is_new(path):
    with contextlib.closing(SqliteStore(path)) as store:
        assert store.load() == {"b": b"3", "large": bytes(100_000)}
        epoch, term = store.begin_term()
        later = store.begin_term()
        assert later.epoch == epoch
        assert later.term > term
        assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (f"PRAGMA user_version = {FORMAT + 1}", "newer release"),
        (f"UPDATE records SET format = {FORMAT + 1} WHERE key = 'b'", "newer release"),
        ("PRAGMA application_id = 7", "not an nvlctl store"),
    ],
)
def test_a_store_that_is_not_ours_to_write_is_refused_untouched(path, statement, cause):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)
    before = files(path)
    with pytest.raises(StoreError, match=cause):
        SqliteStore(path)
    assert files(path) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:20_000], lambda _: b"junk" * 1000, lambda _: b""]
)
def test_a_damaged_store_is_refused_untouched(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    before = files(path)
    with pytest.raises(StoreError, match="damaged"):
        SqliteStore(path)
    assert files(path) == before


def test_the_log_of_a_store_that_was_moved_away_is_kept_and_not_played(path):
    with contextlib.closing(SqliteStore(path)) as store:
        asyncio.run(store.commit({"c": b"4"}))
        log = files(path)["store-wal"]
    path.unlink()
    path.with_name("store-wal").write_bytes(log)
    with contextlib.closing(SqliteStore(path)) as store:
        assert store.load() == {}
    assert files(path)["store-wal.orphan"] == log


def turn_of(path, latest=Turn):
    with contextlib.closing(SqliteStore(path, latest)) as store:
        return store.begin_term()


def test_the_turn_rises_after_an_older_copy_is_put_back(path):
    copy = shutil.copy(path, path.with_name("copy"))
    last = [turn_of(path) for _ in range(3)][-1]
    shutil.copy(copy, path)
    assert turn_of(path) > last

    with contextlib.closing(SqliteStore(path)) as store:
        asyncio.run(store.replace({}))
    restored = turn_of(path)
    shutil.copy(copy, path)
    assert turn_of(path, lambda: restored) > restored


def has(path, text):
    return any(text in data for data in files(path).values())


async def test_what_a_commit_replaces_leaves_the_file_and_its_log(tmp_path):
    with contextlib.closing(SqliteStore(path := tmp_path / "store")) as store:
        holding = asyncio.create_task(store.hold())
        await store.commit({"small": b"hunter2", "large": b"hunter2" * 9000, "kept": b"stays"})
        assert has(path, b"hunter2")
        await store.commit({"small": None, "large": b"ended"})
        await eventually(lambda: not has(path, b"hunter2"))
        assert has(path, b"stays")
        holding.cancel()


def test_what_the_first_release_left_in_free_space_is_erased(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("UPDATE leadership SET term = 3")
        db.execute("INSERT INTO records VALUES ('job', 1, ?)", (b"hunter2" * 9000,))
        db.execute("DELETE FROM records WHERE key = 'job'")
    assert has(path, b"hunter2")
    turn_of(path)
    assert not has(path, b"hunter2")
