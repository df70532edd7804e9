"""Clients that exist only once the app has started."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from clickpen import Decision, FromContext, Runtime, tool
from clickpen.serve import Access, create_app
from clickpen.store import Store
from tests.pools import Pool, agent, query, until_waiting
from tests.serve.served import ok, serving

pytestmark = pytest.mark.real_time


def test_a_stored_run_continues_only_after_the_lifespan_has_opened_the_clients(file):
    desk, log = agent(tool(query, approval=True)), []

    async def leave_a_due_run():
        async with Runtime(store=file, provide={Pool: Pool("old")}) as runtime:
            await until_waiting(await runtime.spawn(desk, "Go", id="a"))
        async with Store(file) as store:
            await store.decide("a", Decision(True))

    async def clients():
        await asyncio.sleep(0.1)
        log.append("open")
        yield {Pool: Pool("new")}
        log.append("close")

    asyncio.run(leave_a_due_run())
    app = create_app(desk, store=file, provide=clients)
    assert log == []
    with TestClient(app, "http://localhost") as client:
        assert ok(client.get("/runs/a?wait=20"))["output"] == "new: SELECT 1"
    assert log == ["open", "close"]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("by_function", [True, False])
def test_a_mounted_app_gets_the_pool_of_the_outer_lifespan(file, nested, by_function):
    filled_later = {}
    provide = (lambda: {Pool: app.state.pool}) if by_function else filled_later
    agents = create_app(agent(), store=file, provide=provide)

    @asynccontextmanager
    async def lifespan(app):
        app.state.pool = filled_later[Pool] = Pool("outer")
        if nested:
            async with agents.lifespan():
                yield
        else:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/agents", agents)
    with TestClient(app, "http://localhost") as client:
        ok(client.post("/agents/runs", json={"id": "a", "input": "Go"}), 201)
        assert ok(client.get("/agents/runs/a?wait=20"))["output"] == "outer: SELECT 1"


async def test_each_caller_gets_the_client_of_its_own_context(file):
    def authenticate(request):
        return Access(request.headers["user"], context=request.headers["user"])

    options = {"authenticate": authenticate, "provide": {Pool: FromContext(Pool)}}
    async with serving(agent(), file, **options) as client:
        for user in "acme", "bolt":
            client.headers["user"] = user
            ok(await client.post("/runs", json={"id": "a", "input": "Go"}), 201)
            assert ok(await client.get("/runs/a?wait=20"))["output"] == f"{user}: SELECT 1"


async def test_an_app_without_its_clients_does_not_start(file):
    with pytest.raises(TypeError, match=r"needs Live\[Pool\]"):
        create_app(agent(), store=file)
    with pytest.raises(TypeError, match=r"needs Live\[Pool\]"):
        await create_app(agent(), store=file, provide={}).lifespan().__aenter__()
    with pytest.raises(TypeError, match=r"give provide=\.\.\. to the runtime"):
        create_app(Runtime(store=file, machines=[agent()]), provide={Pool: Pool()})
