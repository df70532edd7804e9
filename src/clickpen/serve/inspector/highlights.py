"""Says in words what happened in a step: its failures first, and then all else that is notable.

Causes come from the step's stored values, so they are known for rows of any version. The row's
`problems` add what no value keeps, such as a crash's file and line.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from clickpen.core.approvals import Approval
from clickpen.core.errors import Crashed, Failure, OffEdge, Raised, Stopped, Suspended
from clickpen.core.events import Call, Cast, Done, Failed
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.record import Verdict
from clickpen.core.signals import Decide, Expired, Finished
from clickpen.core.snapshot import Task
from clickpen.core.supervisor import Restarting
from clickpen.core.updates import Emitted, Retrying
from clickpen.flows.client import MessageTaken
from clickpen.flows.conversation import Answered
from clickpen.flows.orchestrate import Subtask
from clickpen.flows.reflect import Critique
from clickpen.flows.router import Route
from clickpen.flows.team import Speaker
from clickpen.flows.toolset import DetailedResult
from clickpen.flows.verdicts import SendBack
from clickpen.llm.errors import ChainTooLong, ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.messages import ToolResult
from clickpen.llm.output import InvalidOutput
from clickpen.serve.errors import redact
from clickpen.serve.inspector.timeline import MODEL_TASK, SUMMARY_TASK, AppliedStep, work_name
from clickpen.store.problems import Problem
from clickpen.store.records import (
    Json,
    fields_in,
    format_value,
    is_a,
    may_contain,
    tag_of,
    view,
    view_as,
)
from clickpen.store.tags import class_name

Kind = Literal["error", "warning", "person", "other"]

_DESCRIBED = Route, Speaker, Critique, Subtask, MessageTaken  # Their `__str__` is in words.
_MODEL_ERRORS = ModelError, ModelUnavailable, ModelRefused, ChainTooLong, InvalidOutput
_MODEL_REQUEST = "model request"
_VERDICT_KINDS: dict[str, Kind] = {"ask": "person", "send_back": "warning"}


class Highlight(NamedTuple):
    kind: Kind
    title: str  # what happened, in a few words; empty if the text says all
    text: str
    run: str = ""
    crash: str = ""
    location: str = ""


def may_have_failure(body: str) -> bool:
    """Return False if a row has no problem, error, failed result or verdict. Nothing is parsed."""
    marks = '"problems":', '"$args":', '"error":true'
    return any(mark in body for mark in marks) or may_contain(body, Verdict)


def highlights_of(step: AppliedStep) -> list[Highlight]:
    """Return the step's highlights. One cause has one highlight, under its widest consequence."""
    found: list[Highlight] = []
    failures: dict[str, int] = {}  # the index of each cause
    for highlight in dict.fromkeys(_from_values(step)):
        if highlight.kind != "error" or failures.setdefault(highlight.text, len(found)) == len(
            found
        ):
            found.append(highlight)
    for problem in step.record.problems:
        _add_problem(found, problem._replace(cause=redact(problem.cause)))
    if step.postponed:
        found.append(Highlight("person", "postponed", "it waits until the state changes"))
    return sorted(found, key=lambda highlight: highlight.kind != "error")


def _add_problem(found: list[Highlight], problem: Problem) -> None:
    run, kind, cause, crash, location, _ = problem
    for index, known in enumerate(found):
        is_same = known.text and (known.text in cause or cause in known.text)
        if is_same and known.title and known.kind in ("error", "warning") and kind != "finding":
            if kind == "failed" and location and not known.location:
                found[index] = known._replace(run=run, crash=crash, location=location)
            return
    if kind == "finding":
        found.insert(0, Highlight("error", kind, cause, run))
    elif kind == "failed":
        found.append(Highlight("error", "crashed" if crash else kind, cause, run, crash, location))
    elif not any(known.kind == "error" for known in found):  # Callers are told of a failure too.
        found.append(Highlight("warning", kind, cause, run))


def _from_values(step: AppliedStep) -> Iterator[Highlight]:
    for run, update in step.updates:
        emitted = view_as(Emitted, update)
        if emitted and (answer := view_as(Answered, emitted.value)) and answer.error:
            yield _unanswered(step, answer.error, run)
    for run, outcome in step.endings:
        if failed := view_as(Failed, outcome):
            yield _failure("failed" if run else "run failed", failed.error, run)
    match step.signal:
        case Finished(outcome=Failed(error)):
            yield _failure(f"{task_title(step)} failed", error, step.record.run)
        case Expired() if isinstance(step.work, Task) and step.work.running:
            late = f"did not finish in {step.work.timeout:g} s"
            yield Highlight("error", f"{task_title(step)} timed out", late, step.record.run)
        case Finished(outcome=Done(value)):
            details = view_as(DetailedResult, value)
            for memory in details.memory if details else ():
                yield Highlight("other", "", f"memory is now {format_value(memory)}")
            if result := view_as(ToolResult, value):
                yield from _tool_error(step, result, step.record.run)
    for run, update in step.updates:
        yield from _from_update(step, update, run)


def task_title(step: AppliedStep) -> str:
    name = work_name(step.work)
    return _MODEL_REQUEST if name in (MODEL_TASK, SUMMARY_TASK) else name


def is_failed_request(step: AppliedStep) -> bool:
    """Return True if the step took the failure of a request to a model."""
    match step.signal:
        case Finished(outcome=Failed(error)):
            return is_a(error, *_MODEL_ERRORS) or task_title(step) == _MODEL_REQUEST
    return False


def _unanswered(step: AppliedStep, error: Json, run: str) -> Highlight:
    turn_failed = any(transition.event == "Failed(turn)" for transition in step.transitions)
    if isinstance(step.signal, Call | Cast) and not turn_failed and not is_a(error, Stopped):
        return Highlight("warning", "refused", error_text(error), run)
    return _failure("turn failed", error, run)


def _failure(title: str, error: Json, run: str) -> Highlight:
    if is_a(error, Stopped):
        return Highlight("other", "", error_text(error), run)
    error = fields_in(error)["error"] if is_a(error, Suspended) else error
    if not is_a(error, Crashed, OffEdge):
        return Highlight("error", title, error_text(error), run)
    fields = fields_in(error)
    where = ".".join(filter(None, (fields["machine"], fields["state"])))
    crash = fields["origin"] or f"{where} crashed on {fields['event']}"
    title = "crashed" if title in ("failed", "run failed") else title
    return Highlight("error", title, error_text(error), run, crash)


def error_text(error: Json) -> str:
    """Return a stored error's cause. The library's messages say enough without their class."""
    if is_a(error, Suspended, Crashed, OffEdge):
        return error_text(fields_in(error)["error"])
    tag, fields = tag_of(error), fields_in(error)
    name = "" if tag.startswith("@") else class_name(tag)
    match fields.get("$args"):
        case _ if is_a(error, Raised):
            name, message = fields["type"], fields["message"]
        case [str(message)] if name != "KeyError":
            pass
        case [int(number), str(reason), *files] if "Error" in name:  # as an `OSError` prints
            message = f"[Errno {number}] {': '.join([reason, *map(format_value, files[:1])])}"
        case [argument]:
            message = format_value(argument)
        case _:
            return format_value(error).removesuffix("()")
    return ": ".join(filter(None, (name, message))) or class_name(tag)


def _tool_error(step: AppliedStep, result: ToolResult, run: str) -> Iterator[Highlight]:
    """A call that a person, a rule or a check has turned down has not failed."""
    if not result.error or isinstance(step.signal, Decide) or result.call_id in step.judged_calls:
        return
    name = step.tool_names.get(result.call_id) or work_name(step.work)
    if result.status != "not_run":
        how = "has an unknown outcome" if result.status == "unknown" else "failed"
        yield Highlight("error", f"{name} {how}", result.text, run)
        return
    match step.signal:
        case Finished(outcome=Done(value)) if not is_a(value, SendBack):
            yield Highlight("error", f"{name} did not run", result.text, run)
        case _:
            yield Highlight("warning", f"{name} did not run", result.text, run)


def _from_update(step: AppliedStep, update: Json, run: str) -> Iterator[Highlight]:
    match view(Emitted | Retrying | Approval | Question | UserAnswer | Failed, update):
        case Approval(name=name):
            yield Highlight("person", "", f"{name} waits for approval", run)
        case Question(text=text):
            yield Highlight("person", "", f"asks: {text}", run)
        case UserAnswer() if not isinstance(step.signal, Decide):
            yield Highlight("person", "", "answers the question", run)
        case Retrying(attempt=attempt, wait=wait):
            yield Highlight("other", "", f"attempt {attempt + 1} starts {_when(wait)}", run)
        case Failed(error):  # A named child has ended.
            yield _failure("failed", error, run)
        case Emitted(value):
            if result := view_as(ToolResult, value):
                yield from _tool_error(step, result, run)
            elif highlight := emitted_highlight(value):
                yield highlight._replace(run=run)


def emitted_highlight(value: Json) -> Highlight | None:
    """Return the words for a value that the library emits, or None for any other value."""
    if verdict := view_as(Verdict, value):
        if verdict.action in _VERDICT_KINDS:
            return Highlight(_VERDICT_KINDS[verdict.action], "", str(verdict))
        return Highlight("error", str(verdict).removesuffix(f": {verdict.reason}"), verdict.reason)
    if restart := view_as(Restarting, value):
        return Highlight("warning", "", f"{restart.name} restarts {_when(restart.wait)}")
    if failed := view_as(Failed, value):
        return _failure(f"{failed.key} failed".strip(), failed.error, "")
    if is_a(value, Failure):
        return _failure("failed", value, "")
    for cls in _DESCRIBED:
        if is_a(value, cls):
            return Highlight("other", "", str(view(cls, value)))
    return None


def _when(wait: float) -> str:
    return f"in {round(wait, 2):g} s" if wait else "at once"
