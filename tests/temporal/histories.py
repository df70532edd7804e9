"""Fetch the histories that Temporal has recorded for a run."""

from temporalio.client import Client


async def histories(runtime, id):
    """Return the run's histories, oldest first."""
    client = runtime if isinstance(runtime, Client) else runtime._durable.client.sdk
    found, run = [], None
    while run != "":
        found.insert(0, await client.get_workflow_handle(id, run_id=run).fetch_history())
        run = (
            found[0]
            .events[0]
            .workflow_execution_started_event_attributes.continued_execution_run_id
        )
    return found


async def events(runtime, id):
    return [event for each in await histories(runtime, id) for event in each.events]


async def size(runtime, id):
    return sum(event.ByteSize() for event in await events(runtime, id))
