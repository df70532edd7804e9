import uuid

import pytest

pytest.importorskip("temporalio")


@pytest.fixture
def id(monkeypatch):
    """A run's id. The test has task queues of that name too, as do the processes that it starts."""
    monkeypatch.setenv("CLICKPEN_TASK_QUEUE", id := uuid.uuid4().hex)
    return id


@pytest.fixture
def on(cluster, id):
    """Return a function that makes a runtime for some machines."""
    from clickpen.temporal import TemporalRuntime

    def runtime(*machines, **options):
        return TemporalRuntime(cluster.address, **{"machines": machines, "lease": 2} | options)

    return runtime
