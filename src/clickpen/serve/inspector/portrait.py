"""All that the page shows of one step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clickpen.serve.inspector import chains, timeline
from clickpen.serve.inspector.changes import changes
from clickpen.serve.inspector.charts import Chart
from clickpen.serve.inspector.drawing import Drawing, Running
from clickpen.serve.inspector.layout import laid_out
from clickpen.serve.inspector.player import Player
from clickpen.serve.inspector.scene import Flow, Scene, cut, entries, scene
from clickpen.serve.inspector.survey import Survey
from clickpen.store.codec import SEQ, bare, reading
from clickpen.store.reel import Row
from clickpen.store.tagged import spoken, stored_state

MAX_ITEMS = 200  # in each list
MAX_VALUE = 10_000  # characters


@dataclass(frozen=True)
class Wishes:
    """How the person wants it: see `Drawing`, `laid_out`, and `chains.shown`."""

    chosen: Mapping[str, bool]
    aspect: float
    chain: int
    messages: int


@dataclass(frozen=True)
class Portrait:
    """Without the run's machine, which the store calls `stored`, only `survey` has charts."""

    stored: str
    declared: Mapping[str, Chart]
    survey: Survey

    def of(self, reel: Player, row: Row, wishes: Wishes) -> dict[str, Any]:
        """The row that comes next on this reel."""
        with reading():
            before = scene(reel)
            played = timeline.play(reel, row)
            after = scene(reel)
            updates = (reel.expand(u[1]) for u in played.body["updates"] if len(u) == 2)
            emitted = [each["@Emitted"]["value"] for each in updates if "@Emitted" in each]
            found = chains.chains(after, played)
            if any(isinstance(each, dict) and "@Answered" in each for each in emitted):
                found.sort(key=lambda each: each.sent)  # the last reply may have been a critic's
            which = wishes.chain if wishes.chain < len(found) else 0
            told = {
                "event": played.signal and _said(_shown(played.signal)),
                "moves": _some(map(_move, played.moves)),
                "emitted": _some(map(_said, emitted)),
                "changes": _some(self._changes(before, after)),
                "pending": _some(self._pending(after, row.time)),
                "data": _some(map(self._data, after.values())),
                "ended": after[()].snapshot["outcome"] is not None,
                "outcome": _outcome(after[()].snapshot["outcome"]),
                "refusal": next(filter(None, map(_refusal, emitted)), None),
                "chains": [each.title for each in found],
                "chain": chains.shown(found[which], wishes.messages) if found else None,
            }
        entry = timeline.entry(row, played)
        roots = [Running("", flows[()], flows is after) for flows in (after, before) if flows]
        box = Drawing(self.chart, played.moves, wishes.chosen).box("", roots)
        return entry | told | {"diagram": laid_out(box, wishes.aspect)}

    def chart(self, name: str) -> Chart:
        return self.declared.get(name) or self.survey.chart(self._label(name))

    def _label(self, name: str) -> str:
        if name in self.declared:
            return self.declared[name].label
        return self.survey.labels.get(name) or name or self.stored

    def _who(self, flow: Flow) -> str:
        label = self._label(flow.name)
        return f"{label} ({flow.key})" if flow.key else label

    def _changes(self, before: Scene, after: Scene) -> Iterator[dict[str, Any]]:
        """The innermost flow's come first, since those around it mostly keep count."""
        for via, flow in reversed(after.items()):
            data = flow.frame["data"]
            if via in before:
                found: Iterable[Any] = changes(before[via].frame["data"], data)
            else:
                found = [("", None, spoken(data))] * (data is not None)
            for path, *values in found:
                old, new = (value and cut(value, MAX_VALUE) for value in values)
                yield {"flow": self._who(flow), "path": path, "before": old, "after": new}

    def _pending(self, flows: Scene, now: float) -> Iterator[dict[str, Any]]:
        for flow in reversed(flows.values()):
            for kind, name, detail, timer in _waits(flow):
                due = timer and timer["@Timer"]["due"]
                left = due - now if isinstance(due, int | float) else None  # else it is infinite
                what = {"kind": kind, "name": cut(name, 200), "detail": cut(detail, MAX_VALUE)}
                yield what | {"flow": self._who(flow), "left": left}

    def _data(self, flow: Flow) -> dict[str, Any]:
        data = flow.frame["data"]
        contents = next(iter(data.values())) if isinstance(data, dict) else None
        fields = bare(contents) if isinstance(contents, dict) else {"data": data}
        if not flow.name and flow.snapshot["context"] is not None:
            fields = {"(context)": flow.snapshot["context"]} | fields
        return {
            "flow": self._who(flow),
            "state": stored_state(flow.frame["state"]),
            "fields": _some([name, _said(value)] for name, value in fields.items()),
        }


def _waits(flow: Flow) -> Iterator[tuple[str, str, str, Any]]:
    """A kind, a name, details, and any timer."""
    for _, work in entries(flow.frame["work"]):
        name = timeline.work_name(work)
        match work:
            case {"@Task": task}:
                attempt = f" (attempt {task['attempt']})" if task["attempt"] > 1 else ""
                arguments = ", ".join(map(spoken, task["args"]["tuple"]))
                kind = "task" if task["running"] else "retry"
                yield kind, name + attempt, arguments, task["timer"]
            case {"@Job": {"approval": {"@Approval": approval}}}:
                yield "approval", name, spoken(approval["arguments"]), None
            case {"@Job": {"kind": kind}} if kind != "delegate":  # which the diagram shows
                yield kind, name, "", None
    for name, timer in entries(flow.frame["timers"]):
        event = timer["@Timer"]["event"]["@Timeout"]
        content = "" if event["content"] is None else spoken(event["content"])
        yield "timer", event["name"] or f"{name} timeout", content, timer
    if flow.down:
        yield "down", flow.key, spoken(flow.down), None
    life = flow.key and flow.snapshot["life"]
    held = life["@Life"]["held"][SEQ] if life else []
    for kind, events in (("postponed", flow.frame["postponed"][SEQ]), ("held", held)):
        for event in events:
            event = event["@Routed"]["event"] if "@Routed" in event else event
            yield kind, next(iter(event))[1:], spoken(_content(event)), None


def _shown(signal: Any) -> Any:
    """What a state function is given, without the runtime's numbers."""
    match signal:
        case {"@Finished": {"outcome": outcome}} | {"@Decide": {"decision": outcome}}:
            return outcome
        case {"@Call": {"message": message}}:
            return {"@Call": {"message": message}}
        case {"@Expired": _}:
            return {"@Expired": {}}
    return signal


def _content(event: Any) -> Any:
    (fields,) = event.values()
    return fields.get("message", event)


def _move(move: timeline.Move) -> dict[str, Any]:
    source = None if move.event is None else stored_state(move.source)
    return move._asdict() | {"source": source, "target": stored_state(move.target)}


def _outcome(outcome: Any) -> str | None:
    match outcome:
        case {"@Done": {"value": {"@Outcome": {"output": value}}}} | {"@Done": {"value": value}}:
            return _said(value)
    return None


def _refusal(emitted: Any) -> str | None:
    """Why a conversation has no answer, which its chain does not show."""
    match emitted:
        case {"@Answered": {"error": error}} if error:
            return _said(error)
    return None


def _said(value: Any) -> str:
    return cut(spoken(value), MAX_VALUE)


def _some(items: Iterable[Any]) -> dict[str, Any]:
    found = list(islice(items, MAX_ITEMS + 1))
    return {"items": found[:MAX_ITEMS], "more": len(found) > MAX_ITEMS}
