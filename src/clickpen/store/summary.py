"""What the list of runs says about a family, kept up to date from the runs that change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from clickpen.core.approvals import Approval
from clickpen.core.errors import format_error
from clickpen.core.events import Done, state_name
from clickpen.core.lifecycle import suspension
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import PendingWork, Snapshot, Task
from clickpen.store.codec import compact_json
from clickpen.store.commits import Summary
from clickpen.store.history import state_column
from clickpen.store.inbox import builtin_codec
from clickpen.store.load import versions_of


class _Part(NamedTuple):
    busy: bool
    parked: str | None
    approvals: list[Approval]
    aside: int


class SummaryBuilder:
    def __init__(self, tree: RunTree) -> None:
        self._tree, self._versions = tree, compact_json(versions_of(tree.machine))
        self._parts: dict[str, _Part] = {}  # only of the runs that have anything to say
        self.update(tree.runs)

    def update(self, changed: Iterable[str]) -> None:
        self._root, self._has_mail = self._tree.root, bool(self._tree.pending)
        for id in changed:
            run = self._tree.runs.get(id)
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
            status, error, approvals = "failed", format_error(root.outcome.error), []
        elif error:
            status = "parked"
        elif self._has_mail or any(part.busy for part in parts):
            status = "running"
        else:
            status = "waiting" if approvals else "idle"
        return Summary(
            self._versions,
            status,
            state_column(state_name(root.state)),
            error and compact_json(error),
            builtin_codec().dumps(approvals) if approvals else "[]",
            max((part.aside for part in parts), default=0),
        )


def _part(run: Snapshot) -> _Part:
    busy, approvals, aside = False, [], len(run.life.held) if run.life else 0
    for frame in run.frames:
        aside += len(frame.postponed)
        for work in frame.work.values():
            busy = busy or isinstance(work, Task)
            if isinstance(work, PendingWork) and work.approval:
                approvals.append(work.approval)
    down = suspension(run.life)
    parked = f"{run.name or run.id}: {down}" if down and down.parked else None
    return _Part(busy, parked, approvals, aside)
