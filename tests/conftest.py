"""Async tests run on virtual time, and every step that a runtime takes goes through JSON."""

import asyncio
import gc
import inspect
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from clickpen.testing import run_virtual
from tests import driver
from tests.clusters import cluster  # noqa: F401
from tests.stores import postgres, store  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--corpus", type=Path, help="replay this file of gen_statem traces instead")
    parser.addoption("--kills", type=int, default=20, help="how many workers the crash test kills")
    parser.addoption("--kill-seed", type=int, default=1, help="the crash test's seed")
    parser.addoption("--kill-latency", type=float, default=0, help="its ms to PostgreSQL and back")
    parser.addoption("--kill-backlog", type=int, default=0, help="its unread casts to one run")
    parser.addoption("--kill-rate", type=int, default=0, help="its model's requests a second")
    parser.addoption("--requests", type=int, default=5, help="how many schemathesis sends a route")
    parser.addoption("--fault", help="break the crash test's workers: see kills_faults.py")


# These take longest. They start first, so that no worker is left with one at the end.
LONGEST = (
    "tests/temporal/test_limits.py",
    "tests/durable/test_coding_agent.py",
    "tests/durable/test_kills.py",
    "tests/behaviour/test_new_code.py",
    "tests/temporal/test_processes.py",
    "tests/test_on_call.py",
    "tests/test_docs.py",
    "tests/test_typing.py",
    "tests/testing/",
)
# This one only searches, and its file may not be edited.
RELEASED_SEARCH = "test_copied_react.py::test_the_explorer_finds_its_tools_and_a_seeded_fault"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))
    for item in items:
        if item.nodeid.endswith(RELEASED_SEARCH):
            item.add_marker("in_memory")


def pytest_collection_finish():
    gc.freeze()  # The garbage collector need not scan the libraries that the tests import.
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    run = asyncio.run if pyfuncitem.get_closest_marker("real_time") else run_virtual
    run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}))
    return True


@pytest.fixture(autouse=True)
def snapshots_pass_through_json(request, monkeypatch):
    if not request.node.get_closest_marker("in_memory"):
        monkeypatch.setattr("clickpen.core.run_tree.step", driver.stored_step)


@pytest.fixture(autouse=True, scope="session")
def processes_cache_bytecode():
    """Without this, each process that a test starts may compile all that it imports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(autouse=True, scope="session")
def http_clients_share_the_trusted_certificates():
    """Reading them takes longer than the rest of a typical test of a provider."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("httpcore2"):  # It comes with the extras.
            import httpcore2

            patch.setattr(httpcore2, "default_ssl_context", cache(httpcore2.default_ssl_context))
        yield
