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
    """Gives each record `run`, `machine` and `state`, which are None outside a run.

    clickpen's own records have them. Add this to a handler, and so do all that it gets, such as
    those of your tools, tasks and state functions. It drops none.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        scope, fields = CURRENT_SCOPE.get(), vars(record)
        # A run's callbacks see the scope of whatever started it, which may be another run's task.
        known = (
            log_fields(scope.run_id, *scope.at)
            if scope and "run" not in fields
            else log_fields(None)
        )
        for name, value in known.items():
            fields.setdefault(name, value)
        return True


log = logging.getLogger("clickpen")
log.addFilter(RunFilter())


def log_fields(run: str | None, machine: str | None = None, state: Any = None) -> dict[str, Any]:
    """The `extra` of a record."""
    return {"run": run, "machine": machine, "state": None if state is None else state_name(state)}


def run_log_fields(root: AnyMachine, run: Snapshot) -> dict[str, Any]:
    """The same for a snapshot of the machine `root`, or of a child of that."""
    return log_fields(run.id, blueprint(root).members[run.frames[0].place.flow].label, run.state)


def log_run(
    level: int, root: AnyMachine, run: Snapshot, error: Exception | None, *message: object
) -> None:
    log.log(level, *message, exc_info=error, extra=run_log_fields(root, run), stacklevel=2)


def log_effect(root: AnyMachine, run: Snapshot, effect: Log | Refuse) -> None:
    """What a step has nobody else to tell."""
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
