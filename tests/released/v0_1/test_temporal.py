"""Temporal histories that the release wrote replay and are read, and their runs go on."""

import asyncio
import gzip
import json

import pytest

pytest.importorskip("temporalio")

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as service
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import DataConverter, DefaultPayloadConverter
from temporalio.plugin import SimplePlugin
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from tests.released.v0_1 import on_temporal
from tests.released.v0_1.cases import DATA

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]

SAVED = json.loads(gzip.decompress((DATA / "temporal.json.gz").read_bytes()))


def ended():
    return {run: WorkflowHistory.from_json(id, history) for id, run, history in SAVED["ended"]}


def start_of(history):
    return history.events[0].workflow_execution_started_event_attributes


def fields_in(value, path=""):
    """Return the path of every key in a JSON value."""
    if isinstance(value, list):
        return {field for item in value for field in fields_in(item, path)}
    if isinstance(value, dict):
        inner = (fields_in(item, f"{path}.{key}") for key, item in value.items())
        return {f"{path}.{key}" for key in value}.union(*inner)
    return set()


class StrictConverter(DefaultPayloadConverter):
    """The SDK drops a field that a dataclass lacks, so a renamed field would go unnoticed."""

    def from_payloads(self, payloads, type_hints=None):
        values = super().from_payloads(payloads, type_hints)
        kept = super().from_payloads(self.to_payloads(values))
        lost = fields_in(super().from_payloads(payloads)) - fields_in(kept)
        if lost:
            raise ValueError(f"these stored fields are not read: {sorted(lost)}")
        return values


async def test_every_history_replays(cluster):
    workflows = set()

    def note(registered):  # the classes are private, so they are taken from a worker
        workflows.update(registered or ())
        return registered

    plugin = SimplePlugin("note", workflows=note)
    client = await Client.connect(cluster.address, plugins=[plugin])
    async with on_temporal.runtime_on(client, {"unused": on_temporal.machines()["watcher"]}):
        pass
    histories = ended().values()
    kinds = {start_of(history).workflow_type.name for history in histories}
    assert kinds == {"clickpen.run", "clickpen.child", "clickpen.name"}
    assert any(start_of(history).continued_execution_run_id for history in histories)

    async def each():
        for history in histories:
            yield history

    replayer = Replayer(
        workflows=[*workflows],
        workflow_runner=UnsandboxedWorkflowRunner(),
        data_converter=DataConverter(StrictConverter),
    )
    await replayer.replay_workflows(each())


async def test_the_steps_in_every_history_are_read(cluster, monkeypatch):
    """A server cannot import a history, so the client gets these from the file."""
    client, histories = await Client.connect(cluster.address), ended()
    latest = {history.workflow_id: run for run, history in histories.items()}

    async def describe(request, **_):
        id = request.execution.workflow_id
        info = WorkflowExecutionInfo(
            execution=WorkflowExecution(workflow_id=id, run_id=latest[id]),
            type=start_of(histories[latest[id]]).workflow_type,
            status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_COMPLETED,
            history_length=len(histories[latest[id]].events),
        )
        return service.DescribeWorkflowExecutionResponse(workflow_execution_info=info)

    async def get_history(request, **_):
        events = histories[request.execution.run_id].events
        return service.GetWorkflowExecutionHistoryResponse(history={"events": events})

    monkeypatch.setattr(client.workflow_service, "describe_workflow_execution", describe)
    monkeypatch.setattr(client.workflow_service, "get_workflow_execution_history", get_history)
    served = on_temporal.machines()
    async with on_temporal.runtime_on(client, served, work=False) as runtime:
        for id, machine in served.items():
            assert await on_temporal.summary(runtime.store, id, machine) == SAVED["read"][id]
        result = await (await runtime.get("agent")).result()
        assert result.output == on_temporal.RESULTS["agent"]


async def test_runs_in_flight_go_on(cluster):
    """Each workflow starts again with the input, memo and signals that the release gave it."""
    client = await Client.connect(cluster.address)
    for id, saved in SAVED["in_flight"]:
        history = WorkflowHistory.from_json(id, saved)
        start = start_of(history)
        await client.workflow_service.start_workflow_execution(
            service.StartWorkflowExecutionRequest(
                namespace=client.namespace,
                workflow_id=id,
                workflow_type=start.workflow_type,
                task_queue=start.task_queue,
                input=start.input,
                memo=start.memo,
            )
        )
        for event in history.events:
            if (signal := event.workflow_execution_signaled_event_attributes).signal_name:
                await client.workflow_service.signal_workflow_execution(
                    service.SignalWorkflowExecutionRequest(
                        namespace=client.namespace,
                        workflow_execution=WorkflowExecution(workflow_id=id),
                        signal_name=signal.signal_name,
                        input=signal.input,
                    )
                )
    async with on_temporal.runtime_on(client, on_temporal.machines()) as runtime:
        async with asyncio.timeout(60):
            assert await on_temporal.finish(runtime) == on_temporal.RESULTS
