"""Who decides for `run`, whose caller has no `Ref` to approve through."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NotRunning
from clickpen.runtime.ref import Ref
from clickpen.threads import invoke

Approver: TypeAlias = Callable[[Approval], Decision | bool | Awaitable[Decision | bool]]


async def attended(ref: Ref[Any], approver: Approver | None) -> Any:
    """The run's result, with each approval put to the approver, one at a time."""
    turn, asking = asyncio.Lock(), dict[asyncio.Task[None], Approval]()
    cut = asyncio.timeout(None)  # ends the wait, and leaves it to the runtime to stop the run
    trouble: list[Exception] = []

    async def ask(approval: Approval) -> None:
        try:
            earlier, waiting = list(asking.items()), await ref.approvals()
            for task, other in earlier:  # one whose deadline has passed must not hold this up
                if other not in waiting:
                    task.cancel()
            async with turn:
                if approval in await ref.approvals():
                    decision = await _decision(approver, approval)
                    with contextlib.suppress(LookupError, NotRunning):  # its deadline has passed
                        await ref._to.decide(approval.id, decision)
        except Exception as error:
            trouble.append(error)
            with contextlib.suppress(RuntimeError):  # the wait is ending already
                cut.reschedule(0)

    def asked(approval: Approval) -> None:
        if approval not in asking.values():
            asking[task := asyncio.create_task(ask(approval))] = approval
            task.add_done_callback(asking.pop)

    ref._to.host.asked = asked
    try:
        async with cut:
            for approval in await ref.approvals():  # a stored run may have asked long ago
                asked(approval)
            return await ref.result()
    except Exception:
        if trouble:
            raise trouble[0] from trouble[0].__cause__
        raise
    finally:
        ref._to.host.asked = None
        for task in asking:
            task.cancel()
        if asking:
            await asyncio.wait(asking)


async def _decision(approver: Approver | None, approval: Approval) -> Decision:
    if approver is None:
        raise RuntimeError(
            f"{approval.name} needs approval{f' ({approval.why})' * bool(approval.why)}, and there "
            "is nobody to ask: pass approve=function to run, or use a Runtime and ref.approve()"
        )
    said = await invoke(approver, approval)
    return said if isinstance(said, Decision) else Decision(said)
