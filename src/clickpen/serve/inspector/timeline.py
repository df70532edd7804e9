"""Steps in a few words each."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from clickpen.core import signals
from clickpen.core.approvals import Approval
from clickpen.core.events import Call, Cast, Done, Failed, Info
from clickpen.core.signals import Begin, Decide, Expired, Finished, Signal
from clickpen.core.snapshot import PendingWork, Task
from clickpen.llm.messages import Reply, ToolCall, ToolResult
from clickpen.serve.inspector.player import Player
from clickpen.serve.inspector.scene import cut
from clickpen.serve.inspector.survey import cost
from clickpen.store import records
from clickpen.store.codec import reading
from clickpen.store.records import Json, StepRecord, spoken, stored_state, view, view_as
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import class_name

WIDTH = 200  # of an entry's texts

_PLAIN = {
    signals.Stop: "stopped",
    signals.Leave: "asked to stop",
    signals.Restarted: "restarted",
    signals.Revive: "restarted",
    signals.Withdrawn: "a caller left",
    signals.WoundUp: "wound up",
}


class Move(NamedTuple):
    """A transition. Its states are the codec's JSON, and `event` is None for `init`."""

    machine: str
    source: Any
    target: Any
    event: str | None
    depth: int  # of its flow; -1 if the step has ended that


class Played(NamedTuple):
    """`work` is the task or job that the step's signal was about, as it was before."""

    step: StepRecord
    stored_signal: Json
    signal: Signal | None
    work: Task | PendingWork | None
    moves: list[Move]
    after: float | None  # seconds since the step before


def play(reader: Player, row: Row) -> Played:
    with reading():
        # A patch changes the tree in place, so the work is looked up first.
        work = _work(reader, StepRecord(json.loads(row.body))) if row.body else None
        after = None if reader.time is None else max(0, row.time - reader.time)
        step = StepRecord(reader.apply(row))
        signal = reader.expand(step.signal)
        moves = [_move(reader, transition) for transition in step.transitions]
        return Played(step, signal, view(Signal, signal), work, moves, after)


def _move(reader: RowReader, transition: records.TransitionRecord) -> Move:
    run, source, target, machine, path, event = transition
    depth = len(path) if any(frame.path == path for frame in reader.frames(run)) else -1
    return Move(machine, reader.expand(source), reader.expand(target), event, depth)


def _work(reader: RowReader, step: StepRecord) -> Task | PendingWork | None:
    if signal := view_as(Finished, step.signal) or view_as(Decide, step.signal):
        for frame in reader.frames(step.run):
            if node := frame.stored_work.get(signal.id):
                work: Task | PendingWork = view(Task | PendingWork, reader.expand(node))
                return work
    return None


def page(reader: Player, rows: list[Row]) -> list[dict[str, Any]]:
    return [entry(row, play(reader, row)) for row in rows]


def entry(row: Row, played: Played) -> dict[str, Any]:
    with reading():
        kind, title, detail = _words(played)
        if played.step.note:
            title, detail = played.step.note, ""
        changes = [m for m in played.moves if m.event is None or m.source != m.target]
        changes.sort(key=lambda move: move.depth)
        usage = cost(played.step)
    return {
        "number": row.number,
        "time": row.time,
        "after": played.after,
        "kind": kind,
        "title": cut(title, WIDTH),
        "detail": cut(detail, WIDTH),
        "state": cut(stored_state(changes[-1].target), WIDTH) if changes else "",
        "tokens": usage.tokens if usage else 0,
    }


def work_name(work: Task | PendingWork | None) -> str:
    """That of a task's tool if it has one, and else of its method."""
    match work:
        case Task(method="run_tool", args=(argument,)) if call := view_as(ToolCall, argument):
            return call.name
        case Task(method=name) | PendingWork(approval=Approval(name=name)) | PendingWork(key=name):
            return name
    return "work"


def _words(played: Played) -> tuple[str, str, str]:
    """A kind, which the page has a colour for; a title; and what else there is room to say."""
    name = work_name(played.work)
    match played.signal:
        case None:
            return "other", "carried on", ""
        case Begin(input):
            return "other", "started", _brief(input)
        case Call(message) | Cast(message) | Info(message):
            return "message", type(played.signal).__name__.lower(), _brief(message)
        case Finished(outcome=Done(value)) if replies := records.every(Reply, value):
            message = view(Reply, replies[-1]).message
            calls = ", ".join(call.name for call in message.calls)
            return "model", "model", f"calls {calls}" if calls else message.text
        case Finished(outcome=Done(value)) if result := view_as(ToolResult, value):
            return "error" if result.error else "task", name, result.text
        case Finished(outcome=Done(value)):
            return "task", name, _brief(value)
        case Finished(outcome=Failed(error)):
            return "error", f"{name} failed", _brief(error)
        case Decide(decision=decision):
            by = f" by {decision.by}" if decision.by else ""
            return "person", "approved" if decision.approved else "denied", name + by
        case Expired():
            return "timer", "timer", next((m.event for m in played.moves if m.event), "")
    return (
        "other",
        _PLAIN.get(type(played.signal), class_name(records.tag_of(played.stored_signal))),
        "",
    )


def _brief(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else spoken(value)
