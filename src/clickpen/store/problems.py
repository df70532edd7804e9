"""What went wrong in a step, as text for a person. No run depends on it.

A snapshot does not keep an error that a flow has handled, a traceback, or the fact that a message
was ignored. So the process that takes a step writes these in the step's row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from clickpen.core import effects
from clickpen.core.errors import (
    Crashed,
    Stopped,
    Suspended,
    Unhandled,
    error_location,
    format_error,
)
from clickpen.core.events import Done, Failed
from clickpen.core.run_tree import Envelope, RunEffect
from clickpen.core.signals import Finished, WoundUp
from clickpen.core.updates import Transition
from clickpen.store.tags import DETAILED_RESULT, is_tagged

MAX_PROBLEMS = 20  # in one step
MAX_CAUSE = 2_000  # characters

Kind = Literal["failed", "ignored", "refused", "finding"]


class Problem(NamedTuple):
    run: str
    kind: Kind
    cause: str
    crash: str = ""  # the machine, state and event, if a state function crashed
    location: str = ""  # the file and line that raised the error, if they are known
    child: str = ""  # the name or key of the run, since a child can start and end in one step


def split_tool_error(envelope: Envelope | None) -> tuple[Envelope | None, list[Problem]]:
    """Move the line at which a tool raised out of its result, which programs read in a history."""
    if envelope and type(signal := envelope[1]) is Finished and type(signal.outcome) is Done:
        result = signal.outcome.value
        if is_tagged(result, DETAILED_RESULT) and result.location:
            problem = Problem(envelope[0], "failed", result.text[:MAX_CAUSE], "", result.location)
            plain = replace(signal, outcome=replace(signal.outcome, value=result.plain()))
            return (envelope[0], plain), [problem]
    return envelope, []


def problems_in(envelope: Envelope | None, run_effects: Iterable[RunEffect]) -> list[Problem]:
    """Return each problem of a step once, with the run in which it arose. A stop is no problem."""
    found: dict[tuple[Kind, str, str], Problem] = {}
    # A supervisor hears of a child's failure after the step that has recorded it.
    is_report = envelope is not None and type(envelope[1]) is WoundUp
    for run, effect in run_effects:
        if type(effect) is Transition:  # This is most effects, and a class pattern is slower.
            if type(effect._event) is not Failed or is_report:
                continue
            problem = _problem(run.id, "failed", effect._event.error)
        else:
            problem = _problem_in_effect(run.id, effect)
        if problem:
            if run.enclosing:
                problem = problem._replace(child=run.name or run.frames[0].place.path[-1])
            kind = "failed" if problem.kind == "refused" else problem.kind
            known = found.setdefault((kind, problem.cause, problem.crash), problem)
            if known.kind != problem.kind == kind:  # A caller was told of this failure first.
                found[kind, problem.cause, problem.crash] = problem
            if len(found) == MAX_PROBLEMS:
                break
    return list(found.values())


def _problem_in_effect(run: str, effect: effects.Effect) -> Problem | None:
    match effect:
        case effects.End(Failed(error)) | effects.Fall(Failed(error)):
            return _problem(run, "failed", error)
        case effects.Log(error=Exception() as error):
            return _problem(run, "failed", error)
        case effects.Log(message, ignored=True):
            return Problem(run, "ignored", message[:MAX_CAUSE])
        case effects.Respond(outcome=Failed(Unhandled() as error)):
            return Problem(run, "ignored", str(error)[:MAX_CAUSE])
        case effects.Respond(outcome=Failed(error)) | effects.Refuse(error):
            return _problem(run, "refused", error)
    return None


def _problem(run: str, kind: Kind, error: BaseException) -> Problem | None:
    error = error.error if isinstance(error, Suspended) else error
    if isinstance(error, Stopped):
        return None
    crash, cause = "", error
    if isinstance(error, Crashed):
        crash, cause = error.origin or error.headline, error.error
    try:
        text = format_error(cause)
    except Exception:  # Its `__str__` has failed.
        text = type(cause).__name__
    return Problem(run, kind, text[:MAX_CAUSE], crash, error_location(error))
