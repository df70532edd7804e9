"""What the list of runs says about a family, kept up to date from the runs that change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from clickpen.core.approvals import Approval
from clickpen.core.errors import explain
from clickpen.core.events import Done, state_name
from clickpen.core.family import Family
from clickpen.core.life import suspension
from clickpen.core.snapshot import Job, Snapshot, Task
from clickpen.store.codec import compact
from clickpen.store.history import printable
from clickpen.store.inbox import plain
from clickpen.store.ledger import Summary
from clickpen.store.revival import versions_of


class _Part(NamedTuple):
    busy: bool
    parked: str | None
    approvals: list[Approval]
    aside: int


class Tally:
    def __init__(self, family: Family) -> None:
        self._family, self._versions = family, compact(versions_of(family.machine))
        self._parts: dict[str, _Part] = {}  # only of the runs that have anything to say
        self.count(family.runs)

    def count(self, changed: Iterable[str]) -> None:
        self._root, self._has_mail = self._family.root, bool(self._family.mail)
        for id in changed:
            run = self._family.runs.get(id)
            if run and any(part := _part(run)):
                self._parts[id] = part
            else:
                self._parts.pop(id, None)

    def summary(self) -> Summary:
        """As of the last count."""
        root, parts = self._root, self._parts.values()
        approvals = [each for part in parts for each in part.approvals]
        error = next((part.parked for part in parts if part.parked), None)
        if isinstance(root.outcome, Done):
            status, error, approvals = "done", None, []
        elif root.outcome:
            status, error, approvals = "failed", explain(root.outcome.error), []
        elif error:
            status = "parked"
        elif self._has_mail or any(part.busy for part in parts):
            status = "running"
        else:
            status = "waiting" if approvals else "idle"
        return Summary(
            self._versions,
            status,
            printable(state_name(root.state)),
            error and compact(error),
            plain().dumps(approvals) if approvals else "[]",
            max((part.aside for part in parts), default=0),
        )


def _part(run: Snapshot) -> _Part:
    busy, approvals, aside = False, [], len(run.life.held) if run.life else 0
    for frame in run.frames:
        aside += len(frame.postponed)
        for work in frame.work.values():
            busy = busy or isinstance(work, Task)
            if isinstance(work, Job) and work.approval:
                approvals.append(work.approval)
    down = suspension(run.life)
    parked = f"{run.name or run.id}: {down}" if down and down.parked else None
    return _Part(busy, parked, approvals, aside)
