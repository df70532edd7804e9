"""A store that is full, locked, damaged or out of reach."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

import pytest

from clickpen import Conversation, ReAct, Runtime
from clickpen.store import Store, StoreError, Unreadable
from clickpen.store.commits import OWNED_BY
from tests.durable.machines import Add, Book, Read, Work, until
from tests.stores import connect, everything, new_server, sql

pytestmark = pytest.mark.real_time


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "runs.db")


async def limit_pages(runtime, room):
    """SQLite fails past this limit just as it does on a full disk."""

    def limit(db):
        db.rows(f"PRAGMA max_page_count = {db.row('PRAGMA page_count')[0] + room}")

    await runtime.store._db_thread.write("", limit)


async def test_a_full_disk_refuses_a_message_and_the_run_goes_on_when_there_is_room(file):
    async with Runtime(store=file) as runtime:
        book = await runtime.spawn(Book())
        await limit_pages(runtime, 0)
        with pytest.raises(StoreError, match=r"runs\.db cannot grow: the disk is full"):
            await book.call(Add("x" * 100_000))
        await limit_pages(runtime, 1000)
        assert await book.call(Add("y")) == 1


async def test_a_step_that_cannot_be_committed_has_no_effect_until_it_is(file, caplog):
    started = []

    async def body(self, name):
        started.append(name)
        return "x" * 100_000 if name == "large" else name

    async with Runtime(store=file, lease=0.5) as runtime:
        book = await runtime.spawn(Book(body))
        await limit_pages(runtime, 3)
        await book.cast(Work("large"))
        await until(lambda: "the disk is full" in caplog.text)
        await book.cast(Work("charge"))
        with pytest.raises(StoreError, match="the disk is full"):
            await book.call(Add("a"), id="m")
        assert started == ["large"]
        await limit_pages(runtime, 1000)
        assert await book.call(Add("a"), id="m") == 2
        await until(lambda: started == ["large", "charge"])


async def test_a_locked_file_is_waited_for_without_blocking_the_loop_and_then_named(
    file, monkeypatch
):
    monkeypatch.setattr("clickpen.store.database.DB_TIMEOUT", 0.5)
    async with Runtime(store=file) as runtime:
        book = await runtime.spawn(Book())
        with connect(file) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="is locked: another process"):
                await book.cast(Add("refused"))
            call = asyncio.create_task(book.call(Add("waits")))
            await asyncio.sleep(0.05)
            assert not call.done()
        assert await call == 1


async def test_a_locked_row_is_waited_for_without_holding_others_and_then_named(
    postgres, monkeypatch
):
    store, lock = postgres.new_store(), "SELECT 1 FROM clickpen_runs WHERE id = '{}' FOR UPDATE"
    async with Runtime(store=store) as runtime:
        a, b = [await runtime.spawn(Book(), id=id) for id in "ab"]
        with connect(store) as other:
            other.execute("BEGIN; SET LOCAL lock_timeout = 900")  # before it looks for deadlocks
            other.execute(lock.format("b"))
            runtime.store._db_thread.write(
                "", lambda db: time.sleep(0.05)
            )  # so they share a commit
            calls = asyncio.gather(a.call(Add(1)), b.call(Add(1)))
            await asyncio.sleep(0.15)
            await asyncio.to_thread(other.execute, lock.format("a"))
        assert await calls == [1, 1]
        monkeypatch.setattr("clickpen.store.database.DB_TIMEOUT", 0.5)
        with connect(store) as other:
            other.execute(f"BEGIN; {lock.format('a')}")
            with pytest.raises(StoreError, match="is locked: another session"):
                await a.cast(Add("refused"))


async def test_postgres_finds_a_workers_run_by_its_id(postgres):
    async with Runtime(store=(store := postgres.new_store())):
        pass
    many = "SELECT md5(n::text), 'Book', 0, 0 FROM generate_series(1, 20000) AS n"
    sql(store, f"INSERT INTO clickpen_runs (id, machine, started, changed) {many}")
    sql(store, "ANALYZE clickpen_runs")  # while none has an owner, as is usual
    sql(store, "UPDATE clickpen_runs SET owner = 'w' WHERE id < '4'")
    plan = sql(store, f"EXPLAIN SELECT * FROM clickpen_runs WHERE {OWNED_BY}".replace("?", "'w'"))
    assert "clickpen_runs_pkey" in str(plan)


@pytest.mark.parametrize("content", [b"id,name\n1,ada\n" * 100, b"SQLite format 3\0" + b"x" * 999])
async def test_a_file_that_is_no_store_is_named_and_left_as_it_is(file, content):
    Path(file).write_bytes(content)
    with pytest.raises(StoreError, match=r"runs\.db is damaged"):
        await Runtime(store=file).__aenter__()
    assert Path(file).read_bytes() == content


async def test_a_file_that_is_cut_short_is_named(file):
    async with Runtime(store=file) as runtime:
        await runtime.spawn(Book(), "x" * 100_000, id="b")
    Path(file).write_bytes(Path(file).read_bytes()[:90_000])
    with pytest.raises(StoreError, match=r"runs\.db is damaged"):
        async with Runtime(store=file) as runtime:
            await runtime.get("b", Book())


@pytest.mark.parametrize(
    "damage", ["DELETE FROM clickpen_steps", "UPDATE clickpen_steps SET body = '{'"]
)
@pytest.mark.parametrize("step", [1, 2, 3])
async def test_a_damaged_run_is_named_and_the_others_go_on(store, damage, step):
    async with Runtime(store=store) as runtime:
        for id in "ab":
            book = await runtime.spawn(Book(), id=id)
            await book.call(Add(1)), await book.call(Add(2))
    sql(store, f"{damage} WHERE run = 'a' AND number = {step}")
    sql(store, "UPDATE clickpen_runs SET due = 0")
    async with Runtime(store=store, machines=[Book()]) as runtime:
        with pytest.raises(Unreadable, match=r"the run 'a'.*damaged"):
            await runtime.get("a")
        assert await (await runtime.get("b")).call(Read()) == (1, 2)


async def test_a_store_shares_a_database_with_other_tables(store):
    sql(store, "CREATE TABLE runs (id TEXT)")
    async with Runtime(store=store) as runtime:
        assert await (await runtime.spawn(Book())).call(Add(1)) == 1


@pytest.mark.parametrize(
    ("where", "error", "why"),
    [
        ("no/folder/runs.db", StoreError, "check that its folder exists"),
        (".", StoreError, "cannot be opened"),
        ("sqlite:///runs.db", ValueError, "path of a SQLite file"),
        ("mysql://app:hunter2@db/runs", ValueError, "path of a SQLite file"),
        (":memory:", ValueError, "path of a SQLite file"),
        ("", ValueError, "path of a SQLite file"),
    ],
)
async def test_a_wrong_place_is_explained(tmp_path, monkeypatch, where, error, why):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=why) as raised:
        await Runtime(store=where).__aenter__()
    assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_reading_makes_no_store(file):
    with pytest.raises(StoreError, match="there is no store"):
        Store(file)
    assert not Path(file).exists()


async def test_a_run_rides_through_a_crash_of_the_database(caplog):
    server, finish = new_server(), asyncio.Event()

    async def body(self, name):
        await finish.wait()
        return name

    try:
        store = server.new_store().replace("postgres@", "postgres:hunter2@")
        async with Runtime(store=store, lease=0.5) as runtime:
            book = await runtime.spawn(Book(body))
            await book.cast(Work("charge"))
            await book.call(Read())
            await asyncio.to_thread(server.stop)
            finish.set()
            with pytest.raises(StoreError, match="cannot be reached"):
                await book.cast(Add("refused"))
            with pytest.raises(StoreError, match="cannot be reached") as raised:
                await book.result()
            await asyncio.to_thread(server.start)
            assert await book.call(Read()) == ("charge",)
    finally:
        server.stop()
        shutil.rmtree(server.folder)
    assert "works again" in caplog.text
    assert "hunter2" not in f"{caplog.text} {raised.value} {raised.value.__context__}"


async def test_a_commit_whose_answer_was_lost_counts_once(store, monkeypatch):
    started = []

    async def body(self, name):
        started.append(name)
        return name

    async with Runtime(store=store) as runtime:
        book, db = await runtime.spawn(Book(body), id="b"), runtime.store._db_thread.db
        commit, lost = db.commit, []

        def flaky():
            (step,) = db.row("SELECT step FROM clickpen_runs")
            commit()
            if step == 2 and not lost and sql(store, "SELECT step FROM clickpen_runs") == [(2,)]:
                lost.append(True)
                raise db.errors("the connection was lost")

        monkeypatch.setattr(db, "commit", flaky)
        await book.cast(Work("charge"))
        await until(lambda: started)
        assert await until(lambda: book.call(Read())) == ("charge",)
    assert (lost, started) == ([True], ["charge"])


async def test_no_credential_is_stored(store, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "clickpen")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2-0123456789")
    store = store.replace("postgres@", "postgres:hunter2@")

    async def refuse(reader, writer):
        await reader.read(65_536)
        body = b'{"error": {"message": "Incorrect API key provided: sk-hunter2-0123456789"}}'
        writer.write(b"HTTP/1.1 401 No\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        monkeypatch.setenv(
            "OPENAI_BASE_URL", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        async with Runtime(store=store) as runtime:
            chat = await runtime.spawn(Conversation(ReAct("openai-chat:any")))
            with pytest.raises(Exception, match="Incorrect API key"):
                await chat.call("hello", id="m")
    held = str(everything(store))
    assert "Incorrect API key" in held
    assert "hunter2" not in held + caplog.text
