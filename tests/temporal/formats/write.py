"""Record a sample of today's histories: `python -m tests.temporal.formats.write`.

A sample that has been released must not be written again. Raise `record.FORMAT` instead.
"""

import asyncio
import json
from pathlib import Path

from temporalio.client import Client

from clickpen import Cast, keep, spawn, state_timeout, task
from clickpen.temporal import TemporalRuntime
from clickpen.temporal.record import FORMAT
from tests.clusters import running
from tests.machines import Probe
from tests.temporal.histories import histories


async def body(self):
    return "worked"


def on(self, state, event, data):
    if not isinstance(event, Cast):
        return self.stop(event.value)
    return keep(spawn(child, None, name="child"), task(self.work, key="cancelled", timeout=60))


def ends_with_its_child(self, state, event, data):
    return keep() if getattr(event, "key", "") == "cancelled" else on(self, state, event, data)


child = Probe(on, lambda self: [task(self.work)], body=body)
parent = Probe(ends_with_its_child, lambda self: [state_timeout(600)], child, body=body)


async def main(address):
    client = await Client.connect(address, identity="sample")
    async with TemporalRuntime(client, machines=[parent]) as runtime:
        ref = await runtime.spawn(parent, id="sample", name="parent")
        await ref.cast("go")
        assert await ref.result() == "worked"
        await client.get_workflow_handle("sample").result()
        await client.get_workflow_handle("sample~2").result()
        found = [
            (id, each) for id in ("sample", "sample~2") for each in await histories(runtime, id)
        ]
    saved = [json.dumps([id, each.to_json_dict()], separators=(",", ":")) for id, each in found]
    Path(__file__).with_name(f"{FORMAT}.json").write_text("[\n" + ",\n".join(saved) + "\n]\n")


if __name__ == "__main__":
    with running(**{"limit.historyCount.suggestContinueAsNew": 10}) as cluster:
        asyncio.run(main(cluster.address))
