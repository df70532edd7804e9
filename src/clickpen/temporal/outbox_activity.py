"""The activity that delivers a committed step's outbox, and the registry of names that it uses.

The activity is safe to repeat. A name is an idle workflow with the id "~NAME", whose memo says
which run holds the name.
"""

import contextlib
import json
import time
from typing import NamedTuple

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from clickpen.core.errors import Overloaded, Unstorable
from clickpen.core.events import Down
from clickpen.core.registry import NO_SUCH_NAME, down_signal, name_clash, name_taken
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.store.inbox import bounce, builtin_codec
from clickpen.temporal import payloads
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.history import HistoryReader
from clickpen.temporal.payloads import NAME_WORKFLOW, InboxItem, signal_item

START_TIMEOUT = 30  # seconds. A claim whose run has not started by then counts as abandoned.


class OutboxActivity:
    def __init__(self, client: TemporalClient, machine: str) -> None:
        self._client, self._machine = client, machine

    @activity.defn(name=payloads.OUTBOX_ACTIVITY)
    async def run(self, run: str, outbox: str) -> list[InboxItem]:
        """Deliver the outbox, and return a `clash` item for each child whose name is taken."""
        client, info, clashes = self._client, activity.info(), []
        for index, (verb, *args) in enumerate(json.loads(await client.blobs.get(run, outbox))):
            activity.heartbeat()
            key = payloads.message_key(f"{info.workflow_run_id}", f"{info.activity_id} {index}")
            if verb == "claim" and not await claim_name(client, self._machine, *args):
                child, stop = name_clash(args[1], args[0])
                clashes.append(InboxItem("clash", child, builtin_codec().dumps(stop)))
            elif verb == "release":
                await release_name(client, *args)
            elif verb == "post":
                await self._send(InboxItem(**args[0]), key)
            elif verb == "name":
                await self._send_by_name(args[0], InboxItem(**args[1]), key)
        return clashes

    async def _send(self, item: InboxItem, key: str) -> bool:
        item.time = time.time()
        if item.kind == "signal":
            item.key, item.keep = key, True
        return await self._client.send(item)

    async def _send_by_name(self, name: str, item: InboxItem, key: str) -> None:
        reason = NO_SUCH_NAME
        if claim := await find_claim(self._client, name):
            item.target = claim.holder
            try:
                if await self._send(item, key):
                    return
            except (Overloaded, Unstorable) as error:
                reason = str(error)
        if item.kind == "watch":
            await self._send(signal_item(*down_signal(item.key, Down(name, reason))), key)
        elif item.sender:
            await self._send(signal_item(*bounce(item.sender, reason)), key)


class NameClaim(NamedTuple):
    holder: str
    machine: str  # the machine of the holder's root
    time: float
    history_id: str

    def is_recent(self) -> bool:
        return time.time() - self.time < START_TIMEOUT


async def find_claim(client: TemporalClient, name: str) -> NameClaim | None:
    found = await client.describe(SEPARATOR + name, NAME_WORKFLOW)
    if found is None or found.status != WorkflowExecutionStatus.RUNNING:
        return None
    memo = await found.memo()
    return NameClaim(memo["holder"], memo["machine"], found.start_time.timestamp(), found.run_id)


async def claim_name(client: TemporalClient, machine: str, name: str, holder: str) -> bool:
    """Give the name to `holder`. Return False if another run has it."""
    id, queue = SEPARATOR + name, client.queue(machine)
    memo = {"holder": holder, "machine": machine}
    while True:
        with client.rpc_errors(), contextlib.suppress(WorkflowAlreadyStartedError):
            await client.sdk.start_workflow(NAME_WORKFLOW, id=id, task_queue=queue, memo=memo)
            return True
        if claim := await find_claim(client, name):
            if claim.holder == holder or await _is_live(client, claim):
                return claim.holder == holder
            await _end_claim(client, name, claim)


async def claim_names(client: TemporalClient, machine: str, names: list[tuple[str, str]]) -> None:
    """Give each name to its holder. If one is taken, give none and raise `NameTaken`."""
    for index, (name, holder) in enumerate(names):
        if not await claim_name(client, machine, name, holder):
            for claimed in names[:index]:
                await release_name(client, *claimed)
            raise name_taken(name)


async def release_name(client: TemporalClient, name: str, holder: str) -> None:
    if (claim := await find_claim(client, name)) and claim.holder == holder:
        await _end_claim(client, name, claim)


async def _is_live(client: TemporalClient, claim: NameClaim) -> bool:
    """Check the holder, since a run frees its name just after it ends, and never if terminated."""
    try:
        return (await HistoryReader.open(client, root_of(claim.holder))).is_alive(claim.holder)
    except LookupError:
        return claim.is_recent()


async def _end_claim(client: TemporalClient, name: str, claim: NameClaim) -> None:
    handle = client.sdk.get_workflow_handle(SEPARATOR + name, run_id=claim.history_id)
    with client.rpc_errors(missing_ok=True):
        await handle.terminate(reason="the name is free")
