"""Retries a failed run as a new workflow with the same id, which begins with a checkpoint.

Unlike a reset, this repeats no task that is unsafe to repeat. The rules are those of a store.
"""

import asyncio

from clickpen.core.events import Cast
from clickpen.core.machine import AnyMachine
from clickpen.core.supervisor import RetryChild
from clickpen.runtime.process import Host
from clickpen.store.codec import codec_of
from clickpen.store.commits import Commit
from clickpen.store.load import load_tree
from clickpen.store.retry import parked_children, retry_commit
from clickpen.store.row_reader import RowReader
from clickpen.store.row_writer import RowWriter
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.history import HistoryReader
from clickpen.temporal.outbox_activity import claim_names
from clickpen.temporal.payloads import InboxItem, RunInput
from clickpen.temporal.step_activity import BatchRunner, offload
from clickpen.temporal.store import TemporalStore
from clickpen.temporal.workflows import WIND_UP_TIMEOUT, count_fitting


async def retry_children(
    client: TemporalClient, machine: AnyMachine, history: HistoryReader, skip: bool
) -> None:
    for supervisor, key in parked_children(load_tree(machine, history.id, history.reader)):
        body = codec_of(machine).dumps(Cast(RetryChild(key, skip)))
        await client.send(InboxItem("signal", supervisor, body))


async def retry_run(
    host: Host, store: TemporalStore, machine: AnyMachine, history: HistoryReader, skip: bool
) -> None:
    id, client = history.id, history.client
    await _wait_until_closed(history)
    step, now = history.reader.step, host.now()
    if history.reader.root.outcome:
        rows = await store._rows(id, max(1, step - 1), step)
        commit = retry_commit(machine, id, [r for r in rows if r.number <= step], skip, "", now)
    elif skip:
        raise ValueError(f"the workflow of the run {id!r} {history.closed}: no message failed it")
    else:
        commit = _checkpoint(machine, history, now)
    tree = load_tree(machine, id, reader := RowReader(commit.rows))
    names = [(run.name, run.id) for run in tree.runs.values() if run.name]
    runner = BatchRunner(host, client.blobs, tree, reader)
    result = runner.reopen(history.metadata, history.history_id, commit, now)
    await offload(client.blobs, id, result)
    # A run that sent one of these messages has been told that it was not delivered.
    unread = [item for item in history.unread if not item.sender]
    name, fitting = history.metadata["about"]["machine"], count_fitting(unread)

    async def start() -> None:
        latest = await client.describe(id)
        if latest and latest.run_id == history.history_id:  # or else another retry came first
            await claim_names(client, name, names)
            input = RunInput(result, client.lease, unread[:fitting])
            if await client.start(id, name, input, retry=True):
                for item in unread[fitting:]:
                    await client.send(item)

    await client.join(client.background(start()), id)  # A cancellation must not strand the names.


async def _wait_until_closed(history: HistoryReader) -> None:
    try:
        async with asyncio.timeout(2 * WIND_UP_TIMEOUT):
            await history.read_until(lambda: False)
    except TimeoutError:
        why = "has failed, but its workflow is still open: start a worker, which closes it"
        raise ValueError(f"the run {history.id!r} {why}") from None


def _checkpoint(machine: AnyMachine, history: HistoryReader, now: float) -> Commit:
    """Return the retry of a workflow that was closed from outside, which has no failing step."""
    reader = history.reader
    writer = RowWriter(load_tree(machine, history.id, reader, now), reader)
    writer.force_checkpoint()
    rows = filter(None, [writer.row(None, now, note="Retried")])
    return Commit(history.id, "", reader.step, 0, 0, now, rows=list(rows))
