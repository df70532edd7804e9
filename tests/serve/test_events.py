"""Server-sent events."""

import asyncio

import pytest

from clickpen import Runtime
from clickpen.serve import create_app, sse
from clickpen.store import Store
from tests.serve.served import (
    Add,
    Till,
    add,
    client_of,
    events_of,
    listening,
    ok,
    refused,
    serving,
    start,
)
from tests.stores import sql

pytestmark = pytest.mark.real_time

CLOSE = {"message": "close"}


async def whole(client, **headers):
    return [each async for each in events_of(await client.get("/runs/a/events", headers=headers))]


def ids(events):
    return [id for id, _, _ in events if id]


async def test_a_client_resumes_on_another_server_and_misses_nothing(store):
    async with listening(Till(), store) as one, listening(Till(), store) as two:
        await start(one)
        received = []
        for reader, writer in ((one, one), (two, one), (one, two)):
            ok(await writer.post("/runs/a/call", json=add(1)))  # while nobody listens
            last = {"Last-Event-ID": received[-1][0]} if received else {}
            async with reader.stream("GET", "/runs/a/events", headers=last) as response:
                async for id, kind, data in events_of(response):
                    if kind == "step":
                        received.append((id, kind, data))
                    elif data["step"] % 2:
                        break
                    elif not data["unread"]:
                        ok(await writer.post("/runs/a/call", json=add(1)))
        assert ids(received) == list("1234567")
        emitted = [u for _, _, step in received for u in step["updates"] if u["kind"] == "emitted"]
        assert [each["value"]["total"] for each in emitted] == [1, 2, 3, 4, 5, 6]


async def test_the_end_is_told_once(file):
    async with serving(Till(), file) as client:
        await start(client)
        ok(await client.post("/runs/a/cast", json=CLOSE), 202)
        events = await whole(client)
        assert ids(events) == ["1", "2", "2-end"]
        assert (events[-1][1], events[-1][2]["status"]) == ("end", "done")
        assert ids(await whole(client, **{"Last-Event-ID": "2"})) == ["2-end"]
        ok(await client.get("/runs/a/events", headers={"Last-Event-ID": "2-end"}), 204)
        assert "no step 3" in refused(await client.get("/runs/a/events?after=3"), 409)
        refused(await client.get("/runs/a/events", headers={"Last-Event-ID": "x"}), 422)


async def test_progress_stands_between_the_steps_that_it_came_between(file):
    async with listening(Till(), file) as client:
        await start(client, input={"total": 30})
        order = []
        async with client.stream("GET", "/runs/a/events?after=1") as response:
            async for id, kind, data in events_of(response):
                if kind == "status" and data["step"] == 1 and not data["unread"]:
                    await client.post("/runs/a/cast", json={"message": "chatter"})
                elif kind != "status":
                    order.append(id or data["value"])
        rounds = [each for step in range(2, 32) for each in (str(step), 0, 1, 2)]
        assert order == [*rounds, "32", "32-end"]


async def test_a_client_that_falls_behind_catches_up_from_the_store(file, monkeypatch):
    monkeypatch.setattr(sse, "BUFFER_SIZE", 5)
    monkeypatch.setattr(sse, "PAGE_SIZE", 7)
    async with Runtime(store=file, machines=[till := Till()]) as runtime:
        ref = await runtime.spawn(till, id="a")
        streams = sse.EventStreams(runtime.store, runtime, {"Till": till})
        info = await runtime.store.run("a")
        slow, quick = streams.events(info, 0), streams.events(info, 0)
        received = await anext(slow)
        await asyncio.gather(*(ref.cast(Add(1)) for _ in range(40)))
        await ref.cast("close")
        for events, before in ((quick, []), (slow, received)):
            all = before + [each async for batch in events for each in batch]
            assert [each.id for each in all if each.id] == [*map(str, range(1, 43)), "42-end"]
        assert sse.SseEvent("gap", {"steps": 0}) in all


async def test_pruned_steps_are_a_gap(file):
    async with Runtime(store=file) as runtime:
        ref = await runtime.spawn(Till(), id="a")
        await asyncio.gather(*(ref.cast(Add(1)) for _ in range(400)))
        await ref.call(Add(1))
    async with Store(file) as store:
        await store.prune(0)
    ((first,),) = sql(str(file), "SELECT min(number) FROM clickpen_steps")
    assert first > 100
    async with serving(Till(), file) as client:
        assert [s["number"] for s in ok(await client.get("/runs/a/history?limit=2"))] == [
            first,
            first + 1,
        ]
        await client.post("/runs/a/cast", json=CLOSE)
        events = await whole(client)
        assert events[0] == (None, "gap", {"steps": first - 1})
        assert ids(events) == [*map(str, range(first, 404)), "403-end"]


async def test_a_stream_stops_when_its_run_is_deleted_and_leaves_nothing_behind(file, monkeypatch):
    monkeypatch.setattr(sse, "PING_SECONDS", 0)
    async with serving(Till(), file) as client:
        await start(client)
    async with listening((), file) as client, Store(file) as store:
        async with client.stream("GET", "/runs/a/events") as response:
            lines = response.aiter_lines()
            while await anext(lines) != ": ping":
                pass
            await store.delete("a")
            assert {line async for line in lines} <= {"", ": ping"}
        assert not [each for each in asyncio.all_tasks() if "Follower" in repr(each)]


async def test_stopping_ends_streams_and_tells_callers_to_come_again(file):
    app = create_app(Till(), store=file)
    async with client_of(app) as client:
        async with app.lifespan():
            await start(client)
            stream = asyncio.create_task(whole(client))
            call = asyncio.create_task(client.post("/runs/a/call", json={"type": "Later"}))
            while ok(await client.get("/runs/a"))["step"] < 2:
                pass
        assert "end" not in [kind for _, kind, _ in await stream]
        assert "stopping" in refused(await call, 503)
        assert "stopping" in refused(await client.get("/runs"), 503)
