"""The logger `clickpen`, whose records say which run, machine and state they come from."""

import logging
from typing import Any

from clickpen.core.blueprint import blueprint
from clickpen.core.effects import Log, Refuse
from clickpen.core.events import state_name
from clickpen.core.machine import CURRENT_SCOPE, AnyMachine
from clickpen.core.registry import unwanted_bounce
from clickpen.core.run_tree import Envelope, RunTree
from clickpen.core.snapshot import Snapshot


class RunFilter(logging.Filter):
    """Adds `run`, `machine` and `state` to each record. They are None outside a run.

    clickpen's own records always have them. Add this filter to a handler to set them on all its
    records, such as those of your tools, tasks and state functions. It drops no record.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        scope, fields = CURRENT_SCOPE.get(), vars(record)
        # A run's callbacks see the scope of whatever started it, which may be another run's task.
        if scope and "run" not in fields:
            known = log_fields(scope.run_id, *scope.at)
        else:
            known = log_fields(None)
        for name, value in known.items():
            fields.setdefault(name, value)
        return True


log = logging.getLogger("clickpen")
log.addFilter(RunFilter())


def log_fields(run: str | None, machine: str | None = None, state: Any = None) -> dict[str, Any]:
    """Return the `extra` of a log record."""
    return {"run": run, "machine": machine, "state": None if state is None else state_name(state)}


def run_log_fields(root: AnyMachine, run: Snapshot) -> dict[str, Any]:
    """Return the `extra` for a run of the machine `root`, or for a child of such a run."""
    return log_fields(run.id, blueprint(root).machines[run.frames[0].place.flow].label, run.state)


def log_run(
    level: int, root: AnyMachine, run: Snapshot, error: Exception | None, *message: object
) -> None:
    log.log(level, *message, exc_info=error, extra=run_log_fields(root, run), stacklevel=2)


def log_effect(root: AnyMachine, run: Snapshot, effect: Log | Refuse) -> None:
    if isinstance(effect, Refuse):
        dropped = "a message to the run %r was dropped: %s"
        log_run(logging.ERROR, root, run, None, dropped, run.id, effect.error)
    else:
        level = logging.ERROR if effect.error else logging.WARNING
        log_run(level, root, run, effect.error, "%s (run %r)", effect.message, run.id)


def log_unwanted_bounce(tree: RunTree, envelope: Envelope) -> bool:
    """If this is a bounce that its run does not accept, log it and return True."""
    if notice := unwanted_bounce(tree, envelope):
        sender, run = envelope[0], tree.runs.get(envelope[0])
        text = "what the run %r sent to %r was not delivered: %s"
        extra = run_log_fields(tree.machine, run) if run else log_fields(sender)
        log.warning(text, sender, notice.name, notice.reason, extra=extra)
    return notice is not None
