"""One suite, for every place where a run can be."""

import uuid

import pytest

from clickpen import Runtime
from clickpen.testing import Driver

BACKENDS = ["memory", "sqlite", "postgres", "temporal"]


@pytest.fixture(params=BACKENDS)
def opened(request, tmp_path):
    """Gives a runtime for some machines."""
    return opener(request, tmp_path)


@pytest.fixture(params=[*BACKENDS, "driver"])
def opened_or_driver(request, tmp_path):
    return Driver if request.param == "driver" else opener(request, tmp_path)


def opener(request, tmp_path, **store_options):
    if request.param == "memory":
        return lambda *machines: Runtime()
    if request.param == "temporal":
        from clickpen.temporal import TemporalRuntime

        address, queue = request.getfixturevalue("cluster").address, uuid.uuid4().hex
        return lambda *machines: TemporalRuntime(
            address, machines=machines, task_queue=queue, lease=2
        )
    store = tmp_path / "runs.db"
    if request.param == "postgres":
        store = request.getfixturevalue("postgres").new_store()
    return lambda *machines: Runtime(store=store, machines=machines, **store_options)


@pytest.fixture
def name():
    """A cluster is shared by all tests."""
    return uuid.uuid4().hex
