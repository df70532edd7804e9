"""The registry. A name is an idle workflow, whose id is "~NAME" and whose memo has the holder."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import WorkflowAlreadyStartedError

from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.temporal.link import Link
from clickpen.temporal.tail import Tail
from clickpen.temporal.wire import NAME

STARTING = 30  # seconds from a claim to its run's start, after which the starter is taken for dead


class Claim(NamedTuple):
    holder: str
    machine: str  # of the holder's root
    time: float
    history: str


async def claim_on(link: Link, name: str) -> Claim | None:
    found = await link.describe(SEPARATOR + name, NAME)
    if found is None or found.status != WorkflowExecutionStatus.RUNNING:
        return None
    memo = await found.memo()
    return Claim(memo["holder"], memo["machine"], found.start_time.timestamp(), found.run_id)


async def claim(link: Link, machine: str, name: str, holder: str) -> bool:
    """False if another run has the name."""
    while True:
        with link.asking(), contextlib.suppress(WorkflowAlreadyStartedError):
            memo = {"holder": holder, "machine": machine}
            queue = link.queue(machine)
            await link.client.start_workflow(NAME, id=SEPARATOR + name, task_queue=queue, memo=memo)
            return True
        if found := await claim_on(link, name):
            if found.holder == holder or await _stands(link, found):
                return found.holder == holder
            await _end(link, name, found)


async def release(link: Link, name: str, holder: str) -> None:
    if (found := await claim_on(link, name)) and found.holder == holder:
        await _end(link, name, found)


def is_young(claim: Claim) -> bool:
    return time.time() - claim.time < STARTING


async def _stands(link: Link, claim: Claim) -> bool:
    """A holder frees its name a moment after its end, and one that is terminated never does."""
    try:
        return (await Tail.open(link, root_of(claim.holder))).has(claim.holder)
    except LookupError:
        return is_young(claim)


async def _end(link: Link, name: str, claim: Claim) -> None:
    handle = link.client.get_workflow_handle(SEPARATOR + name, run_id=claim.history)
    await link.found(handle.terminate(reason="the name is free"))
