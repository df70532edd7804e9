"""Reads a run's stored steps from any point, and summarises each in one line.

No machine is needed, so all values stay in the codec's JSON. Errors are redacted as in the API.
"""

from __future__ import annotations

import asyncio
import copy
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from clickpen.core import signals
from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Call, Cast, Done, Failed, Info
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.signals import Begin, Decide, Expired, Finished, Signal
from clickpen.core.snapshot import PendingWork, Task
from clickpen.flows.protocol import Outcome
from clickpen.llm.messages import Reply, ToolCall, ToolResult, Usage
from clickpen.serve.errors import redact
from clickpen.store import RunInfo, Store, records
from clickpen.store.codec import REF, as_unreadable
from clickpen.store.records import Json, StepRecord, find_all, format_value, view, view_as
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import SEQ, class_name

BOOKMARK_INTERVAL = 100  # steps
MAX_BOOKMARKS = 8  # Each is as large as its run.
MAX_LABEL = 200  # characters

# A row stores a task's method and not its kind. Every `ToolLoop` has these methods.
MODEL_TASK, SUMMARY_TASK, TOOL_TASK = "ask_model", "ask_summary", "run_tool"

_TOOL_RESULTS = records.tags_of(ToolResult)
_SEQUENCES_LOCK = threading.RLock()  # Readers in several threads share their `values`.
_SIGNAL_TITLES = {
    signals.Stop: "stopped",
    signals.Leave: "asked to stop",
    signals.Restarted: "restarted",
    signals.Revive: "restarted",
    signals.Withdrawn: "a caller left",
    signals.WoundUp: "wound up",
}


class CachingReader(RowReader):
    """Expands each item of a sequence once, however many chains and steps share it.

    This also makes a long chain quick to compare with its previous version. `values` maps each
    node of a sequence to a list that starts with that node's items, and to their count.
    """

    time: float | None = None  # of the last row

    def apply(self, row: Row) -> dict[str, Any]:
        self.time = row.time
        return super().apply(row)

    def clone(self) -> CachingReader:
        """`values` can be shared, because a reader replaces that dict and never clears it."""
        other = copy.copy(self)
        other.document, other.defined = copy.deepcopy(self.document), self.defined.copy()
        return other

    def expand(self, node: Any, edit: Callable[[str, Any], Any] | None = None) -> Any:
        if not (isinstance(node, dict) and REF in node and type(self.defined[node[REF]]) is list):
            return super().expand(node, _redact_error)
        with _SEQUENCES_LOCK:
            for number in self._node_numbers(node[REF], self.values.__contains__):
                previous, item = self.defined[number]
                items, length = self.values.get(previous) or ([], 0)
                item = self.expand(item)
                items = items if len(items) == length else items[:length]  # A branch needs a copy.
                items.append(item)
                self.values[number] = items, length + 1
            items, length = self.values[node[REF]]
            return {SEQ: items[:length]}


def _redact_error(tag: str, contents: Json) -> Json:
    if tag in _TOOL_RESULTS and contents["error"]:
        return contents | {"text": redact(contents["text"])}
    if tag != "dict" and type(contents) is dict and "$args" in contents:
        return _redact_outside_chains(contents)
    return contents


def _redact_outside_chains(node: Json) -> Json:
    if isinstance(node, list):
        return [_redact_outside_chains(item) for item in node]
    if isinstance(node, dict) and records.CHAIN not in node:
        return {key: _redact_outside_chains(item) for key, item in node.items()}
    return redact(node) if isinstance(node, str) else node


class Bookmarks:
    """An LRU cache of readers near recently viewed steps, to avoid replaying from a checkpoint."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, float, int], asyncio.Future[CachingReader]] = {}

    async def seek(
        self, store: Store, run: RunInfo, first: int, last: int
    ) -> tuple[CachingReader, list[Row]]:
        """Return a reader positioned before step `first`, and the unpruned rows up to `last`."""
        mark = (min(first, run.step) - 1) // BOOKMARK_INTERVAL * BOOKMARK_INTERVAL
        rows = await store._steps(run.id, mark + 1, min(last, run.step))
        has_mark = mark and rows and rows[0].number == mark + 1
        start = await self._reader_at(store, run, mark) if has_mark else CachingReader()

        def advance() -> CachingReader:
            reader = start.clone()
            for row in rows:
                if row.number < first:
                    reader.apply(row)
            return reader

        return await asyncio.to_thread(advance), [row for row in rows if row.number >= first]

    async def _reader_at(self, store: Store, run: RunInfo, step: int) -> CachingReader:
        async def load() -> CachingReader:
            try:
                return await asyncio.to_thread(CachingReader, await store._rows(run.id, step, step))
            except BaseException:
                self._cache.pop(key, None)
                raise

        key = run.id, run.started, step  # An id can be deleted and reused.
        loading = self._cache.pop(key) if key in self._cache else asyncio.ensure_future(load())
        self._cache[key] = loading
        if len(self._cache) > MAX_BOOKMARKS:
            del self._cache[next(iter(self._cache))]
        return await asyncio.shield(loading)


@dataclass(slots=True)
class FlowNode:
    snapshot: records.SnapshotRecord
    frame: records.FrameRecord
    key: str  # a child's name or key; empty for the root and for a delegate
    nested: list[FlowNode] = field(default_factory=list)  # delegates and children

    @property
    def module(self) -> str:
        """The blueprint name of the module that has the current state."""
        return self.frame.modules[-1] if self.frame.modules else self.frame.flow

    @property
    def down(self) -> Json:
        """The outcome of a supervised child that is waiting for its restart, or None."""
        return self.snapshot.down if self.key else None


FlowTree = dict[tuple[str, ...], FlowNode]  # keyed by `via`, with parents first


def flow_tree(reader: RowReader) -> FlowTree:
    flows: FlowTree = {}
    for run, node in reader.document.get("runs", {}).items():
        snapshot = records.SnapshotRecord(reader.expand(node))
        for depth, frame in enumerate(snapshot.frames):
            key = (snapshot.name or frame.path[-1]) if run and not depth else ""
            flows[tuple(frame.via)] = FlowNode(snapshot, frame, key)
    flows = dict(sorted(flows.items(), key=lambda pair: len(pair[0])))
    for via, flow in flows.items():
        if via and via[:-1] in flows:
            flows[via[:-1]].nested.append(flow)
    return flows


class TransitionRow(NamedTuple):
    machine: str
    source: Json
    target: Json
    event: str | None  # None for `init`
    depth: int  # of its flow, or -1 if the step ended that flow


class AppliedStep(NamedTuple):
    row: Row
    record: StepRecord
    stored_signal: Json
    signal: Signal | None
    work: Task | PendingWork | None  # the signal's work, as it was before the step
    transitions: list[TransitionRow]
    elapsed: float | None  # seconds since the previous step


def apply_step(reader: CachingReader, row: Row) -> AppliedStep:
    with as_unreadable():
        # Applying a row changes the document in place, so the work is looked up first.
        work = _find_work(reader, StepRecord(json.loads(row.body))) if row.body else None
        elapsed = None if reader.time is None else max(0, row.time - reader.time)
        record = StepRecord(reader.apply(row))
        signal, transitions = reader.expand(record.signal), []
        for run, source, target, machine, path, event in record.transitions:
            depth = len(path) if any(frame.path == path for frame in reader.frames(run)) else -1
            source, target = reader.expand(source), reader.expand(target)
            transitions.append(TransitionRow(machine, source, target, event, depth))
        return AppliedStep(row, record, signal, view(Signal, signal), work, transitions, elapsed)


def _find_work(reader: RowReader, record: StepRecord) -> Task | PendingWork | None:
    if signal := view_as(Finished, record.signal) or view_as(Decide, record.signal):
        for frame in reader.frames(record.run):
            if node := frame.stored_work.get(signal.id):
                work: Task | PendingWork = view(Task | PendingWork, reader.expand(node))
                return work
    return None


def timeline_entry(step: AppliedStep) -> dict[str, Any]:
    with as_unreadable():
        kind, title, detail = _summarize(step)
        if step.record.note:
            title, detail = step.record.note, ""
        changes = [t for t in step.transitions if t.event is None or t.source != t.target]
        changes.sort(key=lambda transition: transition.depth)
        usage = step_usage(step.record)
    return {
        "number": step.row.number,
        "time": step.row.time,
        "after": step.elapsed,
        "kind": kind,
        "title": truncate(title),
        "detail": truncate(detail),
        "state": truncate(records.stored_state(changes[-1].target)) if changes else "",
        "tokens": usage.tokens if usage else 0,
        "dollars": usage.dollars if usage else None,
    }


def step_usage(record: StepRecord) -> Usage | None:
    """Return the usage of the `Outcome`, or else the replies, that a task returned in this step."""
    match view_as(Finished, record.signal):
        case Finished(outcome=Done(result)):
            if nodes := find_all(Outcome, result) or find_all(Reply, result):
                return sum((_usage(records.fields_in(node)["usage"]) for node in nodes), Usage())
    return None


def _usage(node: Json) -> Usage:
    """The row is not expanded, so a very long name of a model is a reference, and is left out."""
    usage: Usage = view(Usage, node)
    return replace(usage, models=tuple(name for name in usage.models if isinstance(name, str)))


def work_name(work: Task | PendingWork | None) -> str:
    """Return the tool's name for a tool task, and the method's name for any other task."""
    match work:
        case Task(method=name, args=[arg, *_]) if name == TOOL_TASK and (
            call := view_as(ToolCall, arg)
        ):
            return call.name
        case Task(method=name):
            return name
        case (
            PendingWork(approval=Approval(name=name) | Question(name=name)) | PendingWork(key=name)
        ):
            return name
    return "work"


def _summarize(step: AppliedStep) -> tuple[str, str, str]:
    """Return the entry's kind, which selects its colour, and its title and detail."""
    name = work_name(step.work)
    match step.signal:
        case None:
            return "other", "carried on", ""
        case Begin(input):
            return "other", "started", _as_text(input)
        case Call(message) | Cast(message) | Info(message):
            return "message", type(step.signal).__name__.lower(), _as_text(message)
        case Finished(outcome=Done(value)) if replies := find_all(Reply, value):
            message = view(Reply, replies[-1]).message
            calls = ", ".join(call.name for call in message.calls)
            title = "summary" if name == SUMMARY_TASK else "model"
            return "model", title, f"calls {calls}" if calls else message.text
        case Finished(outcome=Done(value)) if result := view_as(ToolResult, value):
            return "error" if result.error else "task", name, result.text
        case Finished(outcome=Done(value)):
            return "task", name, _as_text(value)
        case Finished(outcome=Failed(error)):
            return "error", f"{name} failed", _as_text(error)
        case Decide(decision=Decision() as decision):
            by = f" by {decision.by}" if decision.by else ""
            return "person", "approved" if decision.approved else "denied", name + by
        case Decide(decision=UserAnswer(value, by=by, declined=declined)):
            who = f"{name} by {by}" if by else name
            if declined:
                return "person", "declined", who
            return "person", "answered", f"{who}: {_as_text(value)}"
        case Expired():
            return "timer", "timer", next((t.event for t in step.transitions if t.event), "")
    title = _SIGNAL_TITLES.get(type(step.signal)) or class_name(records.tag_of(step.stored_signal))
    return "other", title, ""


def _as_text(value: Json) -> str:
    return "" if value is None else value if isinstance(value, str) else format_value(value)


def truncate(text: str, width: int = MAX_LABEL) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
