"""`save_run` writes a stored run to a file, and `replay_run` compares a machine with that file.

The file has the store's own rows, and they are read as a worker would load them. A new field with a
default, or a change that `migrate` handles, is therefore no difference. A row has an `event`; or a
`note`, if the runtime changed the run; or neither, if the run was loaded or had pending signals.
"""

from __future__ import annotations

import asyncio
import json
import os
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from clickpen.core import effects
from clickpen.core.blueprint import blueprint
from clickpen.core.engine import checked_id, initial_snapshot
from clickpen.core.errors import Crashed, Unstorable, format_error
from clickpen.core.events import Call, Caller, Done, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.signals import Begin
from clickpen.core.snapshot import Snapshot, Task, root_of
from clickpen.core.updates import Transition
from clickpen.flows.answer import Answer
from clickpen.flows.tool_loop import ToolLoop
from clickpen.llm.text import escape_controls
from clickpen.runtime.balance import put_off_tasks
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.store import history
from clickpen.store.codec import as_unreadable, codec_of, compact_json
from clickpen.store.database import Connection
from clickpen.store.errors import Unreadable
from clickpen.store.load import load_tree
from clickpen.store.records import StepRecord, may_contain
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.store import Store
from clickpen.testing import files
from clickpen.testing.diff import ABSENT, Comparer, Difference, changed_lines, format_differences

_FRAME_FIELDS = ("state", "data", "place", "modules", "postponed", "gates", "owed")
_RUN_FIELDS = ("context", "name", "life", "deadline")
_WORK_IDS = "the numbers of its work"  # They are compared because later events refer to them.


class SavedStep(TypedDict):
    step: int
    about: str  # a summary for people who read the file
    time: float
    whole: bool
    body: dict[str, Any]
    says: NotRequired[list[list[Any]]]  # [description, JSON] of each reply and send by name


class SavedRun(TypedDict):
    run: str
    replies: dict[str, Any]  # by caller id
    steps: list[SavedStep]


def save_run(
    store: str | os.PathLike[str],
    id: str,
    path: str | os.PathLike[str],
    machine: AnyMachine | None = None,
) -> None:
    """Write a stored run, with its children, to a file for `replay_run`.

    The store keeps only some replies, and no sends by name. If you pass the run's `machine`, the
    run must replay on it, and the file then has all of them.
    """
    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as pool:  # The caller may already have a running loop.
        rows, replies = pool.submit(asyncio.run, _fetch(store, id)).result()
    steps: list[SavedStep] = [
        {
            "step": row.number,
            "about": next(iter(step.transitions), step.event),
            "time": row.time,
            "whole": bool(row.whole),
            "body": json.loads(row.body),
        }
        for row, step in zip(rows, history.read_steps(rows, 1), strict=True)
    ]
    saved: SavedRun = {"run": id, "replies": replies, "steps": steps}
    if machine is not None:
        replayer = Replayer(saved, machine, f"the run {id!r}")
        replayer.replay(None)
        for step in steps:
            step["says"] = replayer.outgoing.get(step["step"], [])
    head = json.dumps({"clickpen": "saved run", "format": 1, "run": id, "replies": replies})
    lines = ",\n".join(map(compact_json, steps))
    files.write(Path(path), f'{head[:-1]}, "steps": [\n{lines}\n]}}\n')


def replay_run(
    path: str | os.PathLike[str], machine: AnyMachine, *, same_until: int | None = None
) -> Snapshot:
    """Feed a saved run's events to this machine, and return the last snapshot. No task runs.

    Raise `AssertionError` at the first step that differs. Steps after `same_until` are fed but not
    compared, so that a test can assert on how fixed code handles them.
    """
    __tracebackhide__ = True
    saved = files.read(Path(path), "saved run", SavedRun)
    try:
        return Replayer(saved, machine, os.fspath(path)).replay(same_until)
    except Unreadable as error:
        raise ValueError(f"{os.fspath(path)} is damaged: {error}") from None


async def _fetch(location: str | os.PathLike[str], id: str) -> tuple[list[Row], dict[str, Any]]:
    def read(db: Connection, id: str) -> tuple[list[Row], dict[str, Any]]:
        answered = "run = ? AND kind = 'call' AND reply IS NOT NULL ORDER BY number"
        replies = db.rows(f"SELECT number, reply FROM clickpen_messages WHERE {answered}", id)
        return history.fetch_rows(db, id, 1, None), {
            str(n): json.loads(reply) for n, reply in replies
        }

    async with Store(location) as store:
        return await store._db_thread.read(read, checked_id(id))


class Replayer:
    def __init__(self, saved: SavedRun, machine: AnyMachine, name: str) -> None:
        self._saved, self._machine, self._name, self._id = saved, machine, name, saved["run"]
        self._codec, self._plan, self._comparer = codec_of(machine), blueprint(machine), Comparer()
        # The machine gets its own copy of each value, because it may change values in place.
        self._inputs, self._stored = RowReader(), RowReader()
        self._agent_states = {
            info.label: base._graph.functions
            for info in self._plan.machines.values()
            for base in (ToolLoop, Answer)
            if isinstance(info.machine, base)
        }
        self._unanswered: dict[str, SavedStep] = {}
        self._tree: RunTree
        self._commit_builder: CommitBuilder  # It tells which updates a subscriber would see.
        self._last_differences: list[Difference] = []
        self.outgoing: dict[int, list[list[Any]]] = {}  # the `says` of each compared step

    def replay(self, same_until: int | None) -> Snapshot:
        __tracebackhide__ = True
        steps = self._saved["steps"]
        if not steps:
            raise Unreadable("it has no steps")
        first, last = steps[0]["step"], steps[-1]["step"]
        if same_until is not None and not first - 1 <= same_until <= last:
            raise ValueError(f"{self._name} has the steps {first} to {last}, not {same_until}")
        for step in steps:
            row = Row(step["step"], step["time"], step["whole"], compact_json(step["body"]))
            with as_unreadable():
                record = StepRecord(self._inputs.apply(row))
            self._stored.apply(row)
            compare = same_until is None or row.number <= same_until
            if record.note == "Retried" and not compare:
                break  # The replayed run need not have failed, and would get an event twice.
            if row.number == last:  # An old item of a sequence may have been changed in place.
                self._comparer = Comparer()
            try:
                lines = self._replay_step(step, record, compare)
            except Unreadable as error:
                lines = [f"Today's code cannot read it: {error}"]
            if lines:
                raise self._failure(step, lines)
        if len(steps) == 1 and not self.outgoing:
            why = "its one step is a starting point"
            raise ValueError(f"{self._name} has no event to replay: {why}")
        for number, step in self._unanswered.items() if same_until is None else ():
            if isinstance(reply := self._read(self._saved["replies"][number]), Done):
                missing = Difference(f"the reply to call {number}", reply, ABSENT)
                raise self._failure(step, format_differences([missing], "stored", "today"))
        return self._tree.root

    def _replay_step(self, step: SavedStep, record: StepRecord, compare: bool) -> list[str]:
        """Take one step, and return the lines that describe how it differs."""
        now, first = step["time"], step is self._saved["steps"][0]
        signal = self._inputs.read(self._codec, record.signal)
        if first and isinstance(signal, Begin):
            try:
                run_effects = self._begin(record, now)
            except (TypeError, ValueError) as error:
                return [f"Today's code cannot start it: {format_error(error)}"]
            lines = self._compare(step, record, run_effects) if compare else []
            if lines and (lag := _clock_lag(self._last_differences)):
                return self._compare(step, record, self._begin(record, now - lag))
            return lines
        if first or record.note == "Retried":  # The run was pruned, forked or rolled back.
            self._use_tree(load_tree(self._machine, self._id, self._inputs))
            return []
        if record.note:  # The run was handed over, with the results that had arrived meanwhile.
            self._tree.pending = load_tree(self._machine, self._id, self._inputs).pending
            run_effects = []
        elif signal is not None:
            with as_unreadable():
                run = self._id + record.run
            run_effects = self._tree.advance((run, signal), now)
            if isinstance(signal, Call) and str(signal.caller.id) in self._saved["replies"]:
                self._unanswered[str(signal.caller.id)] = step
        elif self._tree.pending and not self._was_loaded(now):
            run_effects = self._tree.advance(None, now)
        else:
            run_effects = self._tree.restart(now)
        return self._compare(step, record, run_effects) if compare else []

    def _begin(self, record: StepRecord, now: float) -> list[RunEffect]:
        with as_unreadable():
            nodes = [self._inputs.root.context, self._inputs.root.name, record.signal]
        context, name, begin = self._inputs.read(self._codec, nodes)
        root = initial_snapshot(self._machine, self._id, context, name, True)
        self._use_tree(RunTree(self._machine, root))
        run_effects = self._tree.begin(begin.input, now)
        try:
            stored = load_tree(self._machine, self._id, self._stored).runs.values()
        except Unreadable:  # The comparison reports this.
            return run_effects
        work = (item for run in stored for frame in run.frames for item in frame.work.values())
        if any(isinstance(item, Task) and not item.attempt for item in work):
            return put_off_tasks(self._tree, run_effects, now)  # Its worker had no room for it.
        return run_effects

    def _use_tree(self, tree: RunTree) -> None:
        self._tree, self._commit_builder = tree, CommitBuilder(tree, "", 0)

    def _was_loaded(self, now: float) -> bool:
        """Return True if a row without an event is closer to a restart than to an advance."""
        stored, distances = load_tree(self._machine, self._id, self._stored), []
        for loaded in (True, False):
            state = self._codec.dumps([list(self._tree.runs.values()), list(self._tree.pending)])
            runs, pending = self._codec.loads(state)
            tree = RunTree(self._machine, runs[0])
            tree.runs, tree.pending = {run.id: run for run in runs}, deque(pending)
            if loaded:
                tree.restart(now)
            else:
                tree.advance(None, now)
            distances.append(sum(1 for _ in self._differences(stored, tree, Comparer())))
        return distances[0] <= distances[1]

    def _read(self, node: Any) -> Any:
        return self._stored.read(self._codec, node)

    def _compare(self, step: SavedStep, record: StepRecord, today: list[RunEffect]) -> list[str]:
        visible = self._commit_builder._visible_update
        new = [(run.id, update) for run, effect in today if (update := visible(run, effect))]
        with as_unreadable():
            read = self._stored.read_update
            old = [(self._id + run, read(self._codec, parts)) for run, *parts in record.updates]
        old_edges, old_values = self._split_updates(old)
        new_edges, new_values = self._split_updates(new)
        lines, found = [], list(self._compare_outgoing(step, today))
        if old_edges != new_edges:
            lines = ["transitions (- stored, + today)"]
            lines += [escape_controls(f"  {line}") for line in changed_lines(old_edges, new_edges)]
        try:
            stored = load_tree(self._machine, self._id, self._stored)
        except Unreadable as error:
            return [*lines, f"Today's code cannot read the run as it was stored: {error}"]
        found += self._differences(stored, self._tree, self._comparer)
        found += self._comparer.differences("emitted", old_values, new_values)
        found = [item for item in found if not item.where.endswith(_WORK_IDS)] or found
        self._last_differences = found
        match stored.root.outcome:
            case Failed(Crashed(event="a step", error=Unstorable() as why)) if lines or found:
                return [
                    f"It could not be stored, so only its crash was: {escape_controls(str(why))}",
                    f"To compare the steps before it, pass same_until={step['step'] - 1}.",
                ]
        return lines + format_differences(found, "stored", "today")

    def _split_updates(self, updates: list[tuple[str, object]]) -> tuple[list[str], list[object]]:
        """Return the transitions as text, and the other updates as they are."""
        transitions = [(id, update) for id, update in updates if isinstance(update, Transition)]
        edges = [self._child_prefix(id) + text for id, t in transitions if (text := self._edge(t))]
        return edges, [update for _, update in updates if not isinstance(update, Transition)]

    def _edge(self, transition: Transition) -> str:
        """Describe a transition. For an agent's built-in states, only a change of state counts.

        Those skip the consultations that no flow answers, and a run from 0.1.0 has them all.
        """
        machine, source, target = transition.machine, transition.source, transition.target
        if not (isinstance(source, str) and source in self._agent_states.get(machine, ())):
            return str(transition)
        return "" if source == target else f"{machine}.{source} -> {target}"

    def _child_prefix(self, id: str) -> str:
        return "" if id == self._id else f"child {id}, "

    def _compare_outgoing(self, step: SavedStep, today: list[RunEffect]) -> Iterator[Difference]:
        outgoing: list[tuple[str, Any]] = []
        for _, effect in today:
            if isinstance(effect, effects.SendTo):
                outgoing.append((f"the message to {effect.name!r}", effect.message))
                if may_contain(
                    self._codec.dumps(effect.message), Caller
                ):  # The receiver answers it.
                    self._unanswered.clear()
            elif isinstance(effect, effects.Respond):
                number, outcome = str(effect.caller.id), effect.outcome
                if not isinstance(outcome, Done):
                    outcome = replace(
                        outcome, error=self._plan.storable.storable_error(outcome.error)
                    )
                outgoing.append((where := f"the reply to call {number}", outcome))
                own_call = root_of(effect.caller.run) == self._id
                unanswered = self._unanswered.pop(number, None) if own_call else None
                if unanswered and "says" not in step:
                    stored = self._read(self._saved["replies"][number])
                    if isinstance(stored, Done) or not isinstance(outcome, Done):
                        yield from self._comparer.differences(where, stored, outcome)
        saved = [[where, json.loads(self._codec.dumps(value))] for where, value in outgoing]
        self.outgoing[step["step"]] = saved
        if "says" not in step:
            return
        with as_unreadable():
            before = [(where, self._read(node)) for where, node in step["says"]]
        for old, new in zip_longest(before, outgoing, fillvalue=("", ABSENT)):
            if old[0] == new[0] or not (old[0] and new[0]):
                yield from self._comparer.differences(old[0] or new[0], old[1], new[1])
            else:
                yield Difference("what it says", old, new)

    def _differences(self, old: RunTree, new: RunTree, comparer: Comparer) -> Iterator[Difference]:
        return comparer.differences_by_key(self._named_parts(old), self._named_parts(new))

    def _named_parts(self, tree: RunTree) -> dict[str, Any]:
        """Return everything in a run tree, under the names that a failure shows."""
        parts: dict[str, Any] = {}
        for run in tree.runs.values():
            child = self._child_prefix(run.id)
            parts[f"{child}outcome"] = run.outcome
            for frame in run.frames:
                flow = child + self._plan.machines[frame.place.flow].label
                if frame.place.path:
                    flow += f" ({'/'.join(frame.place.path)})"
                parts |= {f"{flow}, {name}": getattr(frame, name) for name in _FRAME_FIELDS}
                parts |= {f"{flow}, {slot} timer": timer for slot, timer in frame.timers.items()}
                seen = Counter[str]()
                for work in frame.work.values():
                    what = f"task {work.method}" if isinstance(work, Task) else work.kind
                    seen[what] += 1
                    parts[f"{flow}, {what}" + (f" {seen[what]}" if seen[what] > 1 else "")] = work
            ids = [id for frame in run.frames for id in frame.work]
            parts[child + _WORK_IDS] = f"{ids} of {run.counter}"
            parts |= {child + name: getattr(run, name) for name in _RUN_FIELDS}
        return parts | {"mail": list(tree.pending)}

    def _failure(self, step: SavedStep, lines: list[str]) -> AssertionError:
        number, last = step["step"], self._saved["steps"][-1]["step"]
        about = escape_controls(f" ({step['about']})" if step["about"] else "")
        head = f"{self._name} differs at step {number} of {last}{about}"
        return AssertionError("\n  ".join([head, *lines]))


def _clock_lag(differences: list[Difference]) -> float:
    """Return the seconds by which a first step's stored time is after the `now` that it saw, or 0.

    Some stores have a first step whose time was read again after it ran. Every time that the step
    derived from `now` is then a little earlier than in a replay.
    A lag that is a multiple of 10 ms is taken for a change to the code, and is not corrected.
    """
    for _, stored, today in differences:
        if isinstance(stored, datetime) and isinstance(today, datetime):
            stored, today = stored.timestamp(), today.timestamp()
        if isinstance(stored, float) and isinstance(today, float):
            lag = today - stored
            is_round = lag > 0.005 and abs(lag - round(lag, 2)) < 1e-6
            if 0 < lag < 1 and not is_round:
                return lag
    return 0
