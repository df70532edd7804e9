"""All that the page shows of one step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clickpen.core.approvals import Approval
from clickpen.core.events import Call, Done
from clickpen.core.signals import Decide, Expired, Finished
from clickpen.core.snapshot import PendingWork, Task, Timer
from clickpen.core.updates import Emitted
from clickpen.flows.conversation import Answered
from clickpen.serve.inspector import chains, timeline
from clickpen.serve.inspector.changes import changes
from clickpen.serve.inspector.charts import Chart
from clickpen.serve.inspector.drawing import Drawing, Running
from clickpen.serve.inspector.layout import laid_out
from clickpen.serve.inspector.player import Player
from clickpen.serve.inspector.scene import Flow, Scene, cut, scene
from clickpen.serve.inspector.survey import Survey
from clickpen.store import records
from clickpen.store.codec import bare, reading
from clickpen.store.records import Json, fields_in, spoken, stored_state, view_as
from clickpen.store.row_reader import Row
from clickpen.store.tags import class_name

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

    def of(self, reader: Player, row: Row, wishes: Wishes) -> dict[str, Any]:
        """The row that comes next on this reel."""
        with reading():
            before = scene(reader)
            played = timeline.play(reader, row)
            after = scene(reader)
            values = (u.value for u in played.step.updates if isinstance(u, records.UpdateRecord))
            emitted = [reader.expand(e.value) for node in values if (e := view_as(Emitted, node))]
            answers = [answer for node in emitted if (answer := view_as(Answered, node))]
            found, root = chains.chains(after, played), after[()].snapshot
            if answers:
                found.sort(key=lambda each: each.sent)  # the last reply may have been a critic's
            which = wishes.chain if wishes.chain < len(found) else 0
            told = {
                "event": played.stored_signal and _said(_shown(played)),
                "moves": _some(map(_move, played.moves)),
                "emitted": _some(map(_said, emitted)),
                "changes": _some(self._changes(before, after)),
                "pending": _some(self._pending(after, row.time)),
                "data": _some(map(self._data, after.values())),
                "ended": root.outcome is not None,
                "outcome": _said(records.output_of(root.result))
                if records.is_a(root.outcome, Done)
                else None,
                # The chain does not show why a conversation has no answer.
                "refusal": next((_said(answer.error) for answer in answers if answer.error), None),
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
            data = flow.frame.data
            if via in before:
                found: Iterable[Any] = changes(before[via].frame.data, data)
            else:
                found = [("", None, spoken(data))] * (data is not None)
            for path, *values in found:
                old, new = (value and cut(value, MAX_VALUE) for value in values)
                yield {"flow": self._who(flow), "path": path, "before": old, "after": new}

    def _pending(self, flows: Scene, now: float) -> Iterator[dict[str, Any]]:
        for flow in reversed(flows.values()):
            for kind, name, detail, timer in _waits(flow):
                left = timer.due - now if timer and math.isfinite(timer.due) else None
                what = {"kind": kind, "name": cut(name, 200), "detail": cut(detail, MAX_VALUE)}
                yield what | {"flow": self._who(flow), "left": left}

    def _data(self, flow: Flow) -> dict[str, Any]:
        data = flow.frame.data
        contents = next(iter(data.values())) if isinstance(data, dict) else None
        fields = bare(contents) if isinstance(contents, dict) else {"data": data}
        if not flow.name and flow.snapshot.context is not None:
            fields = {"(context)": flow.snapshot.context} | fields
        return {
            "flow": self._who(flow),
            "state": stored_state(flow.frame.state),
            "fields": _some([name, _said(value)] for name, value in fields.items()),
        }


def _waits(flow: Flow) -> Iterator[tuple[str, str, str, Timer | None]]:
    """A kind, a name, details, and any timer."""
    for work in flow.frame.work:
        name = timeline.work_name(work)
        match work:
            case Task():
                attempt = f" (attempt {work.attempt})" if work.attempt > 1 else ""
                arguments = ", ".join(map(spoken, work.args))
                yield "task" if work.running else "retry", name + attempt, arguments, work.timer
            case PendingWork(approval=Approval(arguments=asked)):
                yield "approval", name, spoken(asked), None
            case PendingWork() if work.kind != "delegate":  # which the diagram shows
                yield work.kind, name, "", None
    for slot, timer in flow.frame.timers.items():
        assert timer.event  # only a task's timer has none
        content = "" if timer.event.content is None else spoken(timer.event.content)
        yield "timer", timer.event.name or f"{slot} timeout", content, timer
    if flow.down:
        yield "down", flow.key, spoken(flow.down), None
    held = flow.snapshot.held if flow.key else []
    for kind, events in (("postponed", flow.frame.postponed), ("held", held)):
        for event in events:
            content = spoken(fields_in(event).get("message", event))
            yield kind, class_name(records.tag_of(event)), content, None


def _shown(played: timeline.Played) -> Json:
    """What a state function is given, records.without the runtime's numbers."""
    match played.signal:
        case Finished():
            return fields_in(played.stored_signal)["outcome"]
        case Decide():
            return fields_in(played.stored_signal)["decision"]
        case Call() | Expired():
            return records.without(played.stored_signal, "caller", "id")
    return played.stored_signal


def _move(move: timeline.Move) -> dict[str, Any]:
    source = None if move.event is None else stored_state(move.source)
    return move._asdict() | {"source": source, "target": stored_state(move.target)}


def _said(value: Any) -> str:
    return cut(spoken(value), MAX_VALUE)


def _some(items: Iterable[Any]) -> dict[str, Any]:
    found = list(islice(items, MAX_ITEMS + 1))
    return {"items": found[:MAX_ITEMS], "more": len(found) > MAX_ITEMS}
