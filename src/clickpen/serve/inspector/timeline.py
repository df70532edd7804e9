"""Reads a run's stored steps from any point, with what each step needs of those before it.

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

from clickpen.core.approvals import Approval
from clickpen.core.events import Call, Cast, Done, Failed, Info, Timeout
from clickpen.core.questions import Question
from clickpen.core.signals import Decide, Expired, Finished, Signal
from clickpen.core.snapshot import PendingWork, Task, lineage, parent_of
from clickpen.flows.protocol import Outcome
from clickpen.flows.turn import Turn
from clickpen.llm.messages import Reply, ToolCall, ToolResult, Usage
from clickpen.serve.errors import redact
from clickpen.store import RunInfo, Store, records
from clickpen.store.codec import REF, as_unreadable
from clickpen.store.records import (
    Json,
    StepRecord,
    UpdateRecord,
    find_all,
    view,
    view_as,
)
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import SEQ

BOOKMARK_INTERVAL = 100  # steps
MAX_BOOKMARKS = 8  # Each is as large as its run.
MAX_LABEL = 200  # characters

# A row stores a task's method and not its kind. Every `ToolLoop` has these methods.
MODEL_TASK, SUMMARY_TASK, TOOL_TASK = "ask_model", "ask_summary", "run_tool"

_TOOL_TASKS = TOOL_TASK, "resume_tool", "review_result"
_TOOL_RESULTS = records.tags_of(ToolResult)
_SEQUENCES_LOCK = threading.RLock()  # Readers in several threads share their `values`.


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
    run: str  # the suffix that its run adds to the root's id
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
            flows[tuple(frame.via)] = FlowNode(run, snapshot, frame, key)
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
    updates: list[UpdateRecord]  # all but the transitions, and those behind a gate too
    endings: list[tuple[str, Json]]  # the outcome of the root, or of a child that has gone down
    child_names: dict[str, str]  # by id suffix
    tool_names: dict[str, str]  # by the id of a call
    postponed: bool  # True if the signal's event now waits among the postponed

    @property
    def changed_nothing(self) -> bool:
        return not (self.record.has_change or self.updates)

    @property
    def judged_calls(self) -> set[str]:
        """The ids of the tool calls to which a rule has objected."""
        verdicts = (records.verdict_in(update.value) for update in self.updates)
        return {verdict.call_id for verdict in verdicts if verdict}


def apply_step(reader: CachingReader, row: Row) -> AppliedStep:
    with as_unreadable():
        # Applying a row changes the document in place, so what it may remove is looked up first.
        record = StepRecord(json.loads(row.body) if row.body else {"updates": []})
        work, tool_names = _find_work(reader, record), _tool_names(reader, record.run)
        stored = [u for u in record.updates if isinstance(u, UpdateRecord)] + record.withheld
        children = {record.run, *(u.run for u in stored), *(p.run for p in record.problems)} - {""}
        child_names = {run: child_name(reader, run) for run in children}
        was_down, waiting = _down(reader, record.run), len(_postponed(reader, record.run))
        elapsed = None if reader.time is None else max(0, row.time - reader.time)
        record = StepRecord(reader.apply(row))
        signal, transitions = reader.expand(record.signal), []
        for run, source, target, machine, path, event in record.transitions:
            depth = len(path) if any(frame.path == path for frame in reader.frames(run)) else -1
            source, target = reader.expand(source), reader.expand(target)
            transitions.append(TransitionRow(machine, source, target, event, depth))
        tool_names |= _tool_names(reader, record.run)
        keys = {t.run: t.path[-1] for t in record.transitions if t.run}
        for run, key in (keys | {p.run: p.child for p in record.problems}).items():
            if child_names.get(run) == "":  # The child has started in this step.
                child_names[run] = child_name(reader, run) or tool_names.get(key, key)
        endings = [
            ("", reader.root.outcome),
            (record.run, not was_down and _down(reader, record.run)),
        ]
        now_waiting = _postponed(reader, record.run)
        return AppliedStep(
            row,
            record,
            signal,
            view(Signal, signal),
            work,
            transitions,
            elapsed,
            [UpdateRecord(run, reader.expand(value)) for run, value in stored],
            [(run, reader.expand(outcome)) for run, outcome in endings if outcome],
            {run: truncate(name) for run, name in child_names.items()},
            tool_names,
            _is_postponed(signal, now_waiting, len(now_waiting) > waiting, transitions),
        )


def _snapshot(reader: RowReader, run: str) -> records.SnapshotRecord | None:
    node = reader.document.get("runs", {}).get(run)
    return records.SnapshotRecord(node) if node else None


def _down(reader: RowReader, run: str) -> Json:
    snapshot = _snapshot(reader, run)
    return snapshot and snapshot.down


def child_name(reader: RowReader, run: str) -> str:
    """Return a child's name, or else its key after those of its parents, or "" if it is gone."""
    if not run or (snapshot := _snapshot(reader, run)) is None:
        return ""
    if snapshot.name:
        return str(reader.expand(snapshot.name))
    key, parent = reader.expand(snapshot.frames[0].path[-1]), parent_of(run)
    key = _tool_names(reader, parent).get(key, key)  # A flow that is a tool has its call's id.
    return "/".join(filter(None, (child_name(reader, parent), key)))


def _tool_names(reader: RowReader, run: str) -> dict[str, str]:
    """Return the tools that a run and its ancestors are calling, by the id of each call."""
    frames = (frame for id in lineage(run) for frame in reader.frames(id))
    turns = [frame.data for frame in frames if records.is_a(frame.data, Turn)]
    calls = map(records.fields_in, find_all(ToolCall, *turns))
    return {reader.expand(call["id"]): reader.expand(call["name"]) for call in calls}


def _postponed(reader: RowReader, run: str) -> list[Json]:
    """Return the events that wait in a run's flows, and the signals that wait for its restart."""
    if (snapshot := _snapshot(reader, run)) is None:
        return []
    return [event for node in snapshot.queues for event in reader.expand(node)[SEQ]]


def _is_postponed(
    signal: Json, waiting: list[Json], has_grown: bool, transitions: list[TransitionRow]
) -> bool:
    """A change of state retries older events, so the queue may gain this one and yet not grow."""
    if not (waiting and (has_grown or any(t.source != t.target for t in transitions))):
        return False
    if records.is_a(signal, Call, Cast, Info):
        return any(records.unrouted(event) == signal for event in reversed(waiting))
    classes = (Timeout,) if records.is_a(signal, Expired) else (Done, Failed)
    return has_grown and records.is_a(waiting[-1], *classes)


def _find_work(reader: RowReader, record: StepRecord) -> Task | PendingWork | None:
    if signal := view_as(Finished, record.signal) or view_as(Decide, record.signal):
        for frame in reader.frames(record.run):
            if node := frame.stored_work.get(signal.id):
                work: Task | PendingWork = view(Task | PendingWork, reader.expand(node))
                return work
    elif expired := view_as(Expired, record.signal):  # It may be a task's backoff or timeout.
        for frame in reader.frames(record.run):
            for node in frame.stored_work.values():
                if (task := view_as(Task, node)) and task.timer and task.timer.id == expired.id:
                    return view_as(Task, reader.expand(node))
    return None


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
        case Task(method=name, args=[arg, *_]) if name in _TOOL_TASKS and (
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


def truncate(text: str, width: int = MAX_LABEL) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
