"""Summarises a step in one row of the timeline, with its most informative words first."""

from pathlib import PurePath
from typing import Any

from clickpen.core import signals
from clickpen.core.approvals import Decision
from clickpen.core.events import Call, Cast, Done, Failed, Info
from clickpen.core.questions import UserAnswer
from clickpen.core.signals import Begin, Decide, Expired, Finished
from clickpen.flows.conversation import CancelTurn
from clickpen.flows.protocol import Outcome
from clickpen.flows.question_tools import ToolQuestion
from clickpen.flows.verdicts import Block, SendBack
from clickpen.llm.messages import Reply, ToolResult, User
from clickpen.serve.inspector.highlights import Highlight, error_text, highlights_of, task_title
from clickpen.serve.inspector.timeline import (
    SUMMARY_TASK,
    AppliedStep,
    step_usage,
    truncate,
    work_name,
)
from clickpen.store import records
from clickpen.store.codec import as_unreadable
from clickpen.store.records import Json, find_all, format_value, is_a, view, view_as
from clickpen.store.tags import class_name

_SIGNAL_TITLES = {
    signals.Stop: "stopped",
    signals.Leave: "asked to stop",
    signals.Restarted: "restarted",
    signals.Revive: "restarted",
    signals.Withdrawn: "a caller left",
    signals.WoundUp: "wound up",
}
_CHECKS = {
    "check_input": "input check",
    "check_steering": "message check",
    "check_call": "tool check",
    "check_output": "output check",
}
_TASK_TITLES = {"screen": "call check", "read_answer": "answer read"}
_UNHANDLED = ("ignored", "refused", "postponed")  # These replace the title of a row.

Summary = tuple[str, str, str]  # the kind, which selects the colour, the title and the detail


def timeline_entry(step: AppliedStep, highlights: list[Highlight] | None = None) -> dict[str, Any]:
    with as_unreadable():
        highlights = highlights_of(step) if highlights is None else highlights
        kind, title, detail = _with_highlights(step, highlights)
        changes = [t for t in step.transitions if t.event is None or t.source != t.target]
        changes.sort(key=lambda transition: transition.depth)
        usage = step_usage(step.record)
    return {
        "number": step.row.number,
        "time": step.row.time,
        "after": step.elapsed,
        "kind": kind,
        "child": step.child_names.get(
            highlights[0].run if kind == "error" else step.record.run, ""
        ),
        "title": truncate(title),
        "detail": truncate(detail),
        "state": truncate(records.stored_state(changes[-1].target)) if changes else "",
        "tokens": usage.tokens if usage else 0,
        "dollars": usage.dollars if usage else None,
    }


def _with_highlights(step: AppliedStep, highlights: list[Highlight]) -> Summary:
    note = step.record.note
    if highlights and (failure := highlights[0]).kind == "error":
        where = f" ({PurePath(failure.location).name})" if failure.location else ""
        return "error", note or failure.title, failure.text.partition("\n")[0] + where
    kind, title, detail = signal_summary(step)
    texts = ["" if note else detail]
    for highlight in highlights:
        if highlight.title in _UNHANDLED and highlight.run in ("", step.record.run):
            kind, title = highlight.title, f"{note}: {highlight.title}" if note else highlight.title
            note = ""
        if highlight.title != "postponed":
            texts.append(highlight.text)
        if highlight.kind == "warning" and kind not in _UNHANDLED:
            kind = "warning"
        elif highlight.kind == "person" and kind == "task":
            kind = "person"
    if kind == "message" and step.changed_nothing and not isinstance(step.signal, Call):
        kind, texts = "ignored", [*texts, "changed nothing"]
    return kind, note or title, " · ".join(filter(None, texts))


def signal_summary(step: AppliedStep) -> Summary:
    """Summarise the signal that the step took, whatever came of it."""
    name = work_name(step.work)
    match step.signal:
        case None:
            return "other", "carried on", ""
        case Begin(input):
            return "other", "started", _as_text(input)
        case Call(message) | Cast(message) if is_a(message, CancelTurn):
            return "other", "cancel", ""
        case Call(message) | Cast(message) | Info(message):
            return "message", type(step.signal).__name__.lower(), _as_text(message)
        case Finished(outcome=Done(value)):
            return _result_summary(name, value)
        case Finished(outcome=Failed(error)):
            return "other", name, error_text(error)
        case Decide(decision=Decision() as decision):
            title = "approved" if decision.approved else "denied"
            by = f" by {decision.by}" if decision.by else ""
            edited = "" if decision.arguments is None else ", with edited arguments"
            return "person", title, name + by + edited + (decision.why and f": {decision.why}")
        case Decide(decision=UserAnswer(value, by=by, declined=declined)):
            who = f"{name} by {by}" if by else name
            if declined:
                return "person", "declined", who
            return "person", "answered", f"{who}: {_as_text(value)}"
        case Expired() if step.work:
            return "timer", "retry", task_title(step)
        case Expired():
            return "timer", "timer", next((t.event for t in step.transitions if t.event), "")
    title = _SIGNAL_TITLES.get(type(step.signal)) or class_name(records.tag_of(step.stored_signal))
    return "other", title, ""


def _result_summary(name: str, value: Json) -> Summary:
    if name == "summarize" and is_a(value, Outcome):  # A conversation's chain starts with it.
        messages = records.chains_in(value)[0].messages
        return "model", "summary", _as_text(messages[0]) if messages else ""
    if replies := find_all(Reply, value):
        message = view(Reply, replies[-1]).message
        calls = ", ".join(call.name for call in message.calls)
        title = "summary" if name == SUMMARY_TASK else "model"
        return "model", title, f"calls {calls}" if calls else message.text
    if is_a(value, ToolQuestion):  # A highlight has the question.
        return "person", name, ""
    if result := view_as(ToolResult, value):
        return "task", name, result.text
    if sent_back := view_as(SendBack, value):
        return "warning", _CHECKS.get(name, name), f"sends it back: {sent_back.feedback}"
    if block := view_as(Block, value):
        return "warning", _CHECKS.get(name, name), f"blocks it: {block.reason}"
    if name in _CHECKS and isinstance(value, dict) and records.tag_of(value).startswith("@"):
        return "task", _CHECKS[name], "passed"
    if name == "screen" and value is False:
        return "task", _TASK_TITLES[name], "passed"
    return "task", _TASK_TITLES.get(name, name), _as_text(value)


def _as_text(value: Json) -> str:
    if isinstance(message := view(User, value), User):
        files = (file.name or type(file).__name__.lower() for file in message.attachments)
        return " ".join([message.text, *(f"[{file}]" for file in files)]).strip()
    return "" if value is None else value if isinstance(value, str) else format_value(value)
