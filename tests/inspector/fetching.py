"""What the tests without a browser ask of the page's routes."""

import contextlib

from clickpen.serve import create_app
from clickpen.serve.inspector.routes import register_machines
from tests.serve.served import client_of, ok, settled


@contextlib.asynccontextmanager
async def inspecting(store, **machines):
    """Serve the store as `clickpen inspect` does."""
    register_machines(app := create_app(store=store), machines)
    async with app.lifespan(), client_of(app) as client:
        yield client


async def get(client, what, headers=None, **query):
    return ok(await client.get(f"/inspector/{what}", params=query, headers=headers))


async def latest(client, run="a", **query):
    step = (await settled(client, run))["step"]
    return await get(client, "step", run=run, step=step, **query)


async def cast(client, message, run="a"):
    ok(await client.post(f"/runs/{run}/cast", json={"message": message}), 202)
    return await settled(client, run)
