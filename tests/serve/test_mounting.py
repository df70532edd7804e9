"""The app inside a user's own service."""

import asyncio
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from clickpen import Runtime
from clickpen.serve import create_app
from clickpen.store import Store
from tests.serve.served import Add, Till, add, client_of, ok, refused
from tests.stores import sql

pytestmark = pytest.mark.real_time


def test_with_its_lifespan_it_carries_on_runs_before_any_request(file):
    async def stored_only():
        async with Runtime(store=file) as runtime:
            await runtime.spawn(Till(), id="a")

    async def cast_and_wait():
        async with Store(file) as store:
            await store.send("a", Add(2), machine=Till())
            while (await store.run("a")).unread:
                await asyncio.sleep(0.01)

    asyncio.run(stored_only())
    agents = create_app(Till(), store=file)
    app = FastAPI(lifespan=agents.lifespan)
    app.mount("/agents", agents)
    with TestClient(app, "http://localhost") as client:
        asyncio.run(cast_and_wait())
        assert ok(client.post("/agents/runs/a/call", json=add(1)))["reply"]["total"] == 3
        assert ok(client.get("/agents/openapi.json"))["servers"] == [{"url": "/agents"}]
        refused(client.get("/agents/runs", headers={"Host": "foreign.test"}), 403)


def test_without_it_a_request_opens_the_store_and_the_end_of_the_loop_hands_over(file):
    app = FastAPI()
    app.mount("/agents", create_app(Till(), store=file))
    client = TestClient(app, "http://localhost")  # which has a new event loop for each request
    ok(client.post("/agents/runs", json={"id": "a"}), 201)
    assert sql(str(file), "SELECT owner FROM clickpen_runs") == [(None,)]
    assert ok(client.post("/agents/runs/a/call", json=add(1)))["reply"]["total"] == 1


async def test_a_store_that_cannot_be_opened_is_tried_again(tmp_path, caplog):
    async with client_of(create_app((), store=tmp_path / "runs.db")) as client:
        assert str(tmp_path) not in refused(await client.get("/runs"), 503)
        assert "there is no store" in caplog.text
        async with Runtime(store=tmp_path / "runs.db"):
            assert ok(await client.get("/runs")) == []


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.delitem(sys.modules, "clickpen.serve")
    with pytest.raises(ImportError, match=r"clickpen\[serve\]"):
        import clickpen.serve  # noqa: F401
