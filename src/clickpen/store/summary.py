"""Maintains a run tree's `Summary`, looking only at the runs that each step changes."""

from collections.abc import Iterable
from typing import NamedTuple

from clickpen.core.approvals import Approval
from clickpen.core.errors import format_error
from clickpen.core.events import Done, state_name
from clickpen.core.lifecycle import suspension
from clickpen.core.questions import Question
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import PendingWork, Snapshot, Task
from clickpen.store.codec import compact_json
from clickpen.store.commits import Summary
from clickpen.store.history import state_column
from clickpen.store.inbox import builtin_codec
from clickpen.store.load import versions_of


class _RunSummary(NamedTuple):
    busy: bool  # True if the run has a task
    parked: str | None  # the reason
    approvals: list[Approval | Question]
    postponed: int


class SummaryBuilder:
    def __init__(self, tree: RunTree) -> None:
        self._tree, self._versions = tree, compact_json(versions_of(tree.machine))
        self._parts: dict[str, _RunSummary] = {}  # only the runs that affect the summary
        self.update(tree.runs)

    def update(self, changed: Iterable[str]) -> None:
        self._root, self._has_pending = self._tree.root, bool(self._tree.pending)
        for id in changed:
            run = self._tree.runs.get(id)
            if run and any(part := _summarize(run)):
                self._parts[id] = part
            else:
                self._parts.pop(id, None)

    def summary(self) -> Summary:
        """Return the summary as of the last `update`, even if the tree has advanced since."""
        root, parts = self._root, self._parts.values()
        approvals = [approval for part in parts for approval in part.approvals]
        error = next((part.parked for part in parts if part.parked), None)
        if isinstance(root.outcome, Done):
            status, error, approvals = "done", None, []
        elif root.outcome:
            status, error, approvals = "failed", format_error(root.outcome.error), []
        elif error:
            status = "parked"
        elif self._has_pending or any(part.busy for part in parts):
            status = "running"
        else:
            status = "waiting" if approvals else "idle"
        return Summary(
            self._versions,
            status,
            state_column(state_name(root.state)),
            error and compact_json(error),
            builtin_codec().dumps(approvals) if approvals else "[]",
            max((part.postponed for part in parts), default=0),
        )


def _summarize(run: Snapshot) -> _RunSummary:
    busy, approvals, postponed = False, [], len(run.life.held) if run.life else 0
    for frame in run.frames:
        postponed += len(frame.postponed)
        for work in frame.work.values():
            busy = busy or isinstance(work, Task)
            if isinstance(work, PendingWork) and work.approval:
                approvals.append(work.approval)
    suspended = suspension(run.life)
    parked = f"{run.name or run.id}: {suspended}" if suspended and suspended.parked else None
    return _RunSummary(busy, parked, approvals, postponed)
