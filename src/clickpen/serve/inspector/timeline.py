"""Steps in a few words each."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from clickpen.serve.inspector.player import Player
from clickpen.serve.inspector.scene import cut, entries
from clickpen.serve.inspector.survey import cost
from clickpen.store.codec import reading
from clickpen.store.reel import Reel, Row
from clickpen.store.tagged import every, spoken, stored_state

WIDTH = 200  # of an entry's texts

_PLAIN = {
    "@Stop": "stopped",
    "@Leave": "asked to stop",
    "@Restarted": "restarted",
    "@Revive": "restarted",
    "@Withdrawn": "a caller left",
    "@WoundUp": "wound up",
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

    body: dict[str, Any]
    signal: Any
    work: Any
    moves: list[Move]
    after: float | None  # seconds since the step before


def play(reel: Player, row: Row) -> Played:
    with reading():
        # A patch changes the tree in place, so the work is looked up first.
        work = _work(reel, *event) if row.body and (event := _event(row)) else None
        after = None if reel.time is None else max(0, row.time - reel.time)
        body = reel.play(row)
        moves = [_move(reel, *update) for update in body["updates"] if len(update) > 2]
        return Played(
            body, reel.expand(body["event"][1]) if "event" in body else None, work, moves, after
        )


def _move(
    reel: Reel, run: str, source: Any, target: Any, machine: str, path: list[str], event: str | None
) -> Move:
    frames = tree["@Snapshot"]["frames"]["tuple"] if (tree := reel.tree["runs"].get(run)) else []
    lives = any(each["@Frame"]["place"]["@Place"]["path"]["tuple"] == path for each in frames)
    return Move(
        machine, reel.expand(source), reel.expand(target), event, len(path) if lives else -1
    )


def _event(row: Row) -> Any:
    return json.loads(row.body).get("event")


def _work(reel: Reel, run: str, signal: Any) -> Any:
    ((tag, fields),) = signal.items()
    if tag in ("@Finished", "@Decide") and (tree := reel.tree.get("runs", {}).get(run)):
        for frame in tree["@Snapshot"]["frames"]["tuple"]:
            for id, work in entries(frame["@Frame"]["work"]):
                if id == fields["id"]:
                    return reel.expand(work)
    return None


def page(reel: Player, rows: list[Row]) -> list[dict[str, Any]]:
    return [entry(row, play(reel, row)) for row in rows]


def entry(row: Row, played: Played) -> dict[str, Any]:
    with reading():
        kind, title, detail = _words(played)
        if note := played.body.get("note"):
            title, detail = note, ""
        changes = [m for m in played.moves if m.event is None or m.source != m.target]
        changes.sort(key=lambda move: move.depth)
        usage = cost(played.body)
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


def work_name(work: Any) -> str:
    """That of a task's tool if it has one, and else of its method."""
    match work:
        case {"@Task": {"method": "run_tool", "args": {"tuple": [{"@ToolCall": call}]}}}:
            return str(call["name"])
        case {"@Task": {"method": name}} | {"@Job": {"approval": {"@Approval": {"name": name}}}}:
            return str(name)
        case {"@Job": {"key": key}}:
            return str(key)
    return "work"


def _words(played: Played) -> tuple[str, str, str]:
    """A kind, which the page has a colour for; a title; and what else there is room to say."""
    name = work_name(played.work)
    match played.signal:
        case {"@Begin": {"input": input}}:
            return "other", "started", _brief(input)
        case {"@Call": {"message": said}} | {"@Cast": {"message": said}}:
            return "message", next(iter(played.signal))[1:].lower(), _brief(said)
        case {"@Info": {"message": said}}:
            return "message", "info", _brief(said)
        case {"@Finished": {"outcome": {"@Done": result}}} if replies := every("@Reply", result):
            said = replies[-1]["message"]["@Assistant"]
            calls = ", ".join(each["@ToolCall"]["name"] for each in said["calls"]["tuple"])
            return "model", "model", f"calls {calls}" if calls else said["text"]
        case {"@Finished": {"outcome": {"@Done": {"value": {"@ToolResult": result}}}}}:
            return "error" if result["error"] else "task", name, result["text"]
        case {"@Finished": {"outcome": {"@Done": {"value": value}}}}:
            return "task", name, _brief(value)
        case {"@Finished": {"outcome": {"@Failed": {"error": error}}}}:
            return "error", f"{name} failed", _brief(error)
        case {"@Decide": {"decision": {"@Decision": decision}}}:
            by = f" by {decision['by']}" if decision["by"] else ""
            return "person", "approved" if decision["approved"] else "denied", name + by
        case {"@Expired": _}:
            return "timer", "timer", next((m.event for m in played.moves if m.event), "")
        case dict():
            return "other", _PLAIN.get(tag := next(iter(played.signal)), tag[1:]), ""
    return "other", "carried on", ""


def _brief(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else spoken(value)
