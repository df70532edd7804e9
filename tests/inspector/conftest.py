"""Stores with runs, Chromium, and a server for it. A test that takes Chromium cannot be async."""

import contextlib
import os
import shutil
import socket
import threading

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from clickpen.serve import create_app
from tests.inspector.fetching import cast, inspecting
from tests.inspector.troubles import RUNS
from tests.serve.served import serving, settled, start

expect.set_options(timeout=30_000)


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "runs.db")


@pytest.fixture
def run(file):
    """Plays one of `RUNS`, and gives a client that inspects it without the machine."""

    async def play(name):
        make, *messages = RUNS[name]
        async with serving(make(), file) as client:
            await start(client)
            await settled(client)
            for message in messages:
                await cast(client, message)
        return inspecting(file)

    return play


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Any exception, or any breach of the page's policy, fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        yield page
    assert faults == []


@pytest.fixture
def serve(tmp_path, page):
    """Mounts an app under /agents, in a thread, and gives a client."""

    def serve(machines, **options):
        agents = create_app(machines, store=tmp_path / "runs.db", grace=0, **options)
        app = FastAPI(lifespan=agents.lifespan)
        app.mount("/agents", agents)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(page.close)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/agents/"
        return stack.enter_context(httpx2.Client(base_url=url, verify=False, timeout=30))

    with contextlib.ExitStack() as stack:
        yield serve
