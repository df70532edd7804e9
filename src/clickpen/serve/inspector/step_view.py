"""Everything that the page shows for one step: its event, data changes, chains and pending work."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from clickpen.core.approvals import Approval
from clickpen.core.errors import Stopped
from clickpen.core.events import Call, Done, Failed
from clickpen.core.questions import Question
from clickpen.core.signals import Decide, Expired, Finished
from clickpen.core.snapshot import PendingWork, Task, Timer
from clickpen.core.updates import Emitted
from clickpen.flows.conversation import Answered
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from clickpen.serve.inspector import timeline
from clickpen.serve.inspector.chain_view import ChainPane
from clickpen.serve.inspector.diagram import BoxBuilder, Chart, FlowInstance, lay_out
from clickpen.serve.inspector.highlights import (
    Highlight,
    emitted_highlight,
    error_text,
    highlights_of,
)
from clickpen.serve.inspector.stats import RunStats
from clickpen.serve.inspector.step_summary import timeline_entry
from clickpen.serve.inspector.timeline import AppliedStep, FlowNode, FlowTree, truncate
from clickpen.store import records
from clickpen.store.codec import as_unreadable, strip_metadata
from clickpen.store.records import Json, fields_in, format_value, stored_state, view_as
from clickpen.store.row_reader import Row
from clickpen.store.tags import class_name

MAX_ITEMS = 200  # in each list
MAX_VALUE = 10_000  # characters

# A diff shows these whole.
_ATOMIC = (Usage, Reply, ToolCall, ToolResult, User, Assistant, Image, Document)

Change = tuple[str, str | None, str | None]  # path, value before, value after; None is absent


@dataclass(frozen=True)
class StepView:
    machine: str  # the run's machine, as the store names it
    declared: Mapping[str, Chart]
    stats: RunStats  # supplies the charts if the machine is unknown
    expanded: Mapping[str, bool]  # the boxes that the user has opened or closed
    aspect: float
    pane: ChainPane
    width: int = 0  # of the window, if the diagram may be abridged to fit it

    def render(self, reader: timeline.CachingReader, row: Row) -> dict[str, Any]:
        """Apply the reader's next row, and return the page's JSON for that step."""
        with as_unreadable():
            before = timeline.flow_tree(reader)
            step = timeline.apply_step(reader, row)
            after = timeline.flow_tree(reader)
            emitted = [e.value for _, node in step.updates if (e := view_as(Emitted, node))]
            highlights, usage = highlights_of(step), timeline.step_usage(step.record)
            root = after[()].snapshot
            succeeded = records.is_a(root.outcome, Done)
            details = {
                "event": step.stored_signal and _format(_user_event(step)),
                "highlights": _capped(_highlight_json(highlight, step) for highlight in highlights),
                "usage": usage and asdict(usage),
                "moves": _capped(map(_transition_json, step.transitions)),
                "emitted": _capped(filter(None, map(_emitted_text, emitted))),
                "changes": _capped(self._changes(before, after)),
                "pending": _capped(self._pending(after, row.time)),
                "data": _capped(map(self._data, after.values())),
                "ended": root.outcome is not None,
                "ending": _ending(root.outcome, step),
                "outcome": _format(records.output_of(root.result)) if succeeded else None,
            }
            details |= self.pane.render(reader, step, before, after)[0]
        roots = [FlowInstance("", tree[()], tree is after) for tree in (after, before) if tree]
        box = BoxBuilder(self._chart, step.transitions, self.expanded).build("", roots)
        details["diagram"] = lay_out(box, self.aspect, self.width)
        return timeline_entry(step, highlights) | details

    def _chart(self, name: str) -> Chart:
        return self.declared.get(name) or self.stats.chart(self._label(name))

    def _label(self, name: str) -> str:
        if name in self.declared:
            return self.declared[name].label
        return self.stats.labels.get(name) or name or self.machine

    def _flow_title(self, flow: FlowNode) -> str:
        label = self._label(flow.frame.flow)
        return f"{label} ({flow.key})" if flow.key else label

    def _changes(self, before: FlowTree, after: FlowTree) -> Iterator[dict[str, Any]]:
        """The innermost flow comes first, because outer flows mostly just update counters."""
        for via, flow in reversed(after.items()):
            if via in before:
                changes: Iterable[Change] = diff(before[via].frame.data, flow.frame.data)
            else:
                changes = (
                    [] if flow.frame.data is None else [("", None, format_value(flow.frame.data))]
                )
            for path, *values in changes:
                old, new = (value and truncate(value, MAX_VALUE) for value in values)
                yield {"flow": self._flow_title(flow), "path": path, "before": old, "after": new}

    def _pending(self, flows: FlowTree, now: float) -> Iterator[dict[str, Any]]:
        for flow in reversed(flows.values()):
            for kind, name, detail, timer in _pending_items(flow):
                left = timer.due - now if timer and math.isfinite(timer.due) else None
                item = {"kind": kind, "name": truncate(name), "detail": truncate(detail, MAX_VALUE)}
                yield item | {"flow": self._flow_title(flow), "left": left}

    def _data(self, flow: FlowNode) -> dict[str, Any]:
        data = flow.frame.data
        contents = next(iter(data.values())) if isinstance(data, dict) else None
        fields = strip_metadata(contents) if isinstance(contents, dict) else {"data": data}
        if not flow.frame.flow and flow.snapshot.context is not None:
            fields = {"(context)": flow.snapshot.context} | fields
        return {
            "flow": self._flow_title(flow),
            "state": stored_state(flow.frame.state),
            "fields": _capped([name, _format(value)] for name, value in fields.items()),
        }


def _pending_items(flow: FlowNode) -> Iterator[tuple[str, str, str, Timer | None]]:
    """Yield the kind, name, detail and timer of everything that the flow is waiting for."""
    for work in flow.frame.work:
        name = timeline.work_name(work)
        match work:
            case Task():
                attempt = f" (attempt {work.attempt})" if work.attempt > 1 else ""
                arguments = ", ".join(map(format_value, work.args))
                yield "task" if work.running else "retry", name + attempt, arguments, work.timer
            case PendingWork(approval=Approval() as approval):
                yield "approval", name, format_value(approval.arguments), None
            case PendingWork(approval=Question() as question):
                yield "question", name, question.text, None
            case PendingWork() if work.kind != "delegate":  # The diagram shows delegates.
                yield work.kind, name, "", None
    for slot, timer in flow.frame.timers.items():
        assert timer.event  # Only a task's timer has no event.
        content = "" if timer.event.content is None else format_value(timer.event.content)
        yield "timer", timer.event.name or f"{slot} timeout", content, timer
    if flow.down:
        failed = view_as(Failed, flow.down)
        yield "down", flow.key, error_text(failed.error) if failed else "it has ended", None
    held = flow.snapshot.held if flow.key else []
    for kind, events in (("postponed", flow.frame.postponed), ("held", held)):
        for event in events:
            content = format_value(fields_in(event).get("message", event))
            yield kind, class_name(records.tag_of(event)), content, None


def _ending(outcome: Json, step: AppliedStep) -> str:
    """Return how the run has ended, or "" if it has not. A finding is a failure in any case."""
    if any(problem.kind == "finding" for problem in step.record.problems):
        return "failed"
    if failed := view_as(Failed, outcome):
        return "stopped" if records.is_a(failed.error, Stopped) else "failed"
    return "done" if outcome else ""


def _highlight_json(highlight: Highlight, step: AppliedStep) -> dict[str, Any]:
    child = step.child_names.get(highlight.run, "")
    return highlight._asdict() | {"text": truncate(highlight.text, MAX_VALUE), "child": child}


def _emitted_text(value: Json) -> str | None:
    """Return None for a value that a highlight has told of."""
    if call := view_as(ToolCall, value):
        return truncate(f"starts {call.name} with {call.arguments}", MAX_VALUE)
    if result := view_as(ToolResult, value):
        return truncate(f"the model is told: {result.text}", MAX_VALUE)
    if answer := view_as(Answered, value):
        return None if answer.error else f"answers {_format(answer.output)}"
    return None if emitted_highlight(value) else _format(value)


def _user_event(step: AppliedStep) -> Json:
    """Return the signal as a state function receives it, without the runtime's ids."""
    match step.signal:
        case Finished():
            return fields_in(step.stored_signal)["outcome"]
        case Decide():
            return fields_in(step.stored_signal)["decision"]
        case Call() | Expired():
            return records.blank_fields(step.stored_signal, "caller", "id")
    return step.stored_signal


def _transition_json(transition: timeline.TransitionRow) -> dict[str, Any]:
    source = None if transition.event is None else stored_state(transition.source)
    return transition._asdict() | {"source": source, "target": stored_state(transition.target)}


def _format(value: Json) -> str:
    return truncate(format_value(value), MAX_VALUE)


def _capped(items: Iterable[Any]) -> dict[str, Any]:
    first = list(islice(items, MAX_ITEMS + 1))
    return {"items": first[:MAX_ITEMS], "more": len(first) > MAX_ITEMS}


def diff(old: Json, new: Json, path: str = "") -> Iterator[Change]:
    if _same(old, new):
        return
    (tag, before), (new_tag, after) = _unpack(old), _unpack(new)
    if tag != new_tag or tag is None or records.is_a(new, *_ATOMIC):
        yield path, format_value(old), format_value(new)
    elif tag == records.CHAIN:  # Its usage is skipped, because the replies already show it.
        yield from diff(before["messages"], after["messages"], path)
        for name in ("system", "opening"):
            yield from diff(before[name], after[name], f"{path}.{name}")
        if "memory" in before and "memory" in after:  # A chain from 0.1.0 has no such field.
            yield from diff(before["memory"], after["memory"], f"{path}.memory")
    elif isinstance(before, dict):
        for name in before | after:
            subpath = f"{path}[{name}]" if tag == "dict" else f"{path}.{name}".lstrip(".")
            if name in before and name in after:
                yield from diff(before[name], after[name], subpath)
            elif name in before:
                yield subpath, format_value(before[name]), None
            else:
                yield subpath, None, format_value(after[name])
    else:
        yield from _diff_lists(before, after, path)


def _unpack(node: Json) -> tuple[str | None, Any]:
    """Return a container's tag and contents, or (None, None) for a scalar."""
    if isinstance(node, list):
        return "list", node
    if not isinstance(node, dict):
        return None, None
    ((tag, contents),) = node.items()
    if tag == "dict":
        pairs = contents.items() if isinstance(contents, dict) else contents
        return tag, {format_value(key): item for key, item in pairs}
    return (
        (tag, contents) if tag in records.LIST_TAGS or isinstance(contents, dict) else (None, None)
    )


def _diff_lists(old: list[Json], new: list[Json], path: str) -> Iterator[Change]:
    """Skip the common prefix and suffix, and compare the rest."""
    prefix, suffix, shorter = 0, 0, min(len(old), len(new))
    while prefix < shorter and _same(old[prefix], new[prefix]):
        prefix += 1
    while prefix + suffix < shorter and _same(old[-1 - suffix], new[-1 - suffix]):
        suffix += 1
    removed, added = old[prefix : len(old) - suffix], new[prefix : len(new) - suffix]
    if len(removed) == len(added):
        for index, pair in enumerate(zip(removed, added, strict=True), prefix):
            yield from diff(*pair, f"{path}[{index}]")
        return
    for index, item in enumerate(removed, prefix):
        yield f"{path}[{index}]", format_value(item), None
    for index, item in enumerate(added, prefix):
        yield f"{path}[{index}]", None, format_value(item)


def _same(old: Json, new: Json) -> bool:
    return old is new or (type(old) is type(new) and old == new)
