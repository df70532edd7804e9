"""A stored run as a file: its rows as the store has them, so they are read by the same code.

The store keeps a reply only while someone may ask for it, and no message that a run sent by name.
So, given the machine, each step also gets what today's code `says` in it.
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
from clickpen.core.run_tree import Envelope, RunEffect, RunTree
from clickpen.core.signals import Begin
from clickpen.core.snapshot import Snapshot, Task, root_of
from clickpen.core.updates import Transition
from clickpen.llm.text import escape_controls
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.store import history
from clickpen.store.codec import codec_of, compact_json, reading
from clickpen.store.connection import Connection
from clickpen.store.errors import Unreadable
from clickpen.store.load import load_tree
from clickpen.store.records import StepRecord, may_hold
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.store import Store
from clickpen.testing import files
from clickpen.testing.diff import ABSENT, Comparer, Difference, changed_lines, report


def save_run(
    store: str | os.PathLike[str],
    id: str,
    path: str | os.PathLike[str],
    machine: AnyMachine | None = None,
) -> None:
    """Write a stored run, with its children, to a file for `replay_run`.

    Args:
        machine: The run's own. The run must replay on it, and the file then has every reply and
            every message to another run, where the store keeps only some replies.
    """
    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as pool:  # so that it works with or without a running loop
        rows, replies = pool.submit(asyncio.run, _fetch(store, id)).result()
    steps: list[SavedStep] = [
        {
            "step": row.number,
            "about": next(iter(told.transitions), told.event),
            "time": row.time,
            "whole": bool(row.whole),
            "body": json.loads(row.body),
        }
        for row, told in zip(rows, history.steps(rows, 1), strict=True)
    ]
    saved: Saved = {"run": id, "replies": replies, "steps": steps}
    if machine is not None:
        rerun = Rerun(saved, machine, f"the run {id!r}")
        rerun.play(None)
        for step in steps:
            step["says"] = rerun.said.get(step["step"], [])
    head = json.dumps({"clickpen": "saved run", "format": 1, "run": id, "replies": replies})
    lines = ",\n".join(map(compact_json, steps))
    files.write(Path(path), f'{head[:-1]}, "steps": [\n{lines}\n]}}\n')


def replay_run(
    path: str | os.PathLike[str], machine: AnyMachine, *, same_until: int | None = None
) -> Snapshot:
    """Feed a saved run's events to this machine, with no task run, and give the run as it ends.

    Raises `AssertionError` at the first step that differs.

    Args:
        same_until: The last step to compare. Later events are fed all the same, so that a test can
            assert on what mended code makes of them.
    """
    __tracebackhide__ = True
    saved = files.read(Path(path), "saved run", Saved)
    try:
        return Rerun(saved, machine, os.fspath(path)).play(same_until)
    except Unreadable as error:
        raise ValueError(f"{os.fspath(path)} is damaged: {error}") from None


async def _fetch(where: str | os.PathLike[str], id: str) -> tuple[list[Row], dict[str, Any]]:
    async with Store(where) as store:
        return await store._db_thread.read(_everything, checked_id(id))


def _everything(db: Connection, id: str) -> tuple[list[Row], dict[str, Any]]:
    kept = "run = ? AND kind = 'call' AND reply IS NOT NULL ORDER BY number"
    replies = db.rows(f"SELECT number, reply FROM clickpen_messages WHERE {kept}", id)
    return history.rows(db, id, 1, None), {str(n): json.loads(reply) for n, reply in replies}


# MERGED: Taking a stored run's turns again with today's machine, and comparing each with its row.
# MERGED:
# MERGED: A row has an `event`; or a `note`, when the runtime changed the run; or neither, when the run was
# MERGED: loaded or went on with its own mail. The stored side is read as a worker would load it, so a field
# MERGED: that has a default, or that `migrate` handles, is no difference.


class SavedStep(TypedDict):
    step: int
    about: str  # for a reader
    time: float
    whole: bool
    body: dict[str, Any]
    says: NotRequired[list[list[Any]]]  # each to whom, and the codec's JSON of what


class Saved(TypedDict):
    run: str
    replies: dict[str, Any]  # by the number of the call
    steps: list[SavedStep]


class Rerun:
    def __init__(self, saved: Saved, machine: AnyMachine, name: str) -> None:
        self._saved, self._machine, self._name, self._id = saved, machine, name, saved["run"]
        self._codec, self._plan, self._comparer = codec_of(machine), blueprint(machine), Comparer()
        # Today's code gets values of its own, since it may change them in place.
        self._fed, self._stored = RowReader(), RowReader()
        self._unanswered: dict[str, SavedStep] = {}
        self._tree: RunTree
        self._minutes: CommitBuilder  # for what a follower is shown
        self._found: list[Difference] = []  # by the latest comparison
        self.said: dict[int, list[list[Any]]] = {}

    def play(self, same_until: int | None) -> Snapshot:
        __tracebackhide__ = True
        steps = self._saved["steps"]
        if not steps:
            raise Unreadable("it has no steps")
        first, last = steps[0]["step"], steps[-1]["step"]
        if same_until is not None and not first - 1 <= same_until <= last:
            raise ValueError(f"{self._name} has the steps {first} to {last}, not {same_until}")
        for step in steps:
            row = Row(step["step"], step["time"], step["whole"], compact_json(step["body"]))
            body, compared = self._fed.apply(row), same_until is None or row.number <= same_until
            self._stored.apply(row)
            if StepRecord(body).note == "Retried" and not compared:
                break  # today's run need not have failed, and would get an event twice
            if row.number == last:  # an old item of a sequence may have been changed in place
                self._comparer = Comparer()
            try:
                lines = self._take(step, body, step is steps[0], compared)
            except Unreadable as error:
                lines = [f"Today's code cannot read it: {error}"]
            if lines:
                raise self._failure(step, lines)
        if len(steps) == 1 and not self.said:
            raise ValueError(
                f"{self._name} has no event to replay: its one step is a starting point"
            )
        for number, step in self._unanswered.items() if same_until is None else ():
            if isinstance(reply := self._read(self._saved["replies"][number]), Done):
                lost = Difference(f"the reply to call {number}", reply, ABSENT)
                raise self._failure(step, report([lost], "stored", "today"))
        return self._tree.root

    def _take(
        self, step: SavedStep, body: dict[str, Any], first: bool, compared: bool
    ) -> list[str]:
        """Take one turn, and give the lines that show how it differs."""
        now, record = step["time"], StepRecord(body)
        envelope = self._letter(record)
        if first and envelope and isinstance(envelope[1], Begin):
            try:
                run_effects = self._begin(record, now)
            except (TypeError, ValueError) as error:
                return [f"Today's code cannot start it: {format_error(error)}"]
            lines = self._compare(step, body, run_effects) if compared else []
            if lines and (lag := _clock_lag(self._found)):
                return self._compare(step, body, self._begin(record, now - lag))
            return lines
        if first or record.note == "Retried":  # pruned, forked, or put back by a step
            self._adopt(load_tree(self._machine, self._id, self._fed))
            return []
        elif record.note:  # handed over, with the results that had come meanwhile
            self._tree.pending = load_tree(self._machine, self._id, self._fed).pending
            run_effects = []
        elif envelope:
            run_effects = self._tree.advance(envelope, now)
            if (
                isinstance(call := envelope[1], Call)
                and str(call.caller.id) in self._saved["replies"]
            ):
                self._unanswered[str(call.caller.id)] = step
        elif self._tree.pending and not self._was_loaded(now):
            run_effects = self._tree.advance(None, now)
        else:
            run_effects = self._tree.restart(now)
        return self._compare(step, body, run_effects) if compared else []

    def _letter(self, record: StepRecord) -> Envelope | None:
        if record.signal is None:
            return None
        with reading():
            return self._id + record.run, self._fed.read(self._codec, record.signal)

    def _begin(self, record: StepRecord, now: float) -> list[RunEffect]:
        with reading():
            root = self._fed.root
            context, name = self._fed.read(self._codec, [root.context, root.name])
        self._adopt(
            tree := RunTree(
                self._machine, initial_snapshot(self._machine, self._id, context, name, True)
            )
        )
        run_effects = tree.advance(self._letter(record), now)
        while tree.starting:
            run_effects += tree.advance(None, now)
        return run_effects

    def _adopt(self, tree: RunTree) -> None:
        self._tree, self._minutes = tree, CommitBuilder(tree, "", 0)

    def _was_loaded(self, now: float) -> bool:
        """Tell the two kinds of row without an event apart, by trying both on copies."""
        stored, distances = load_tree(self._machine, self._id, self._stored), []
        for loaded in (True, False):
            runs, mail = self._copy([list(self._tree.runs.values()), list(self._tree.pending)])
            tree = RunTree(self._machine, runs[0])
            tree.runs, tree.pending = {run.id: run for run in runs}, deque(mail)
            tree.restart(now) if loaded else tree.advance(None, now)
            distances.append(sum(1 for _ in self._differences(stored, tree, Comparer())))
        return distances[0] <= distances[1]

    def _copy(self, value: Any) -> Any:
        return self._codec.loads(self._codec.dumps(value))

    def _read(self, node: Any) -> Any:
        return self._stored.read(self._codec, node)

    def _compare(
        self, step: SavedStep, body: dict[str, Any], run_effects: list[RunEffect]
    ) -> list[str]:
        shown = [
            (run.id, u)
            for run, each in run_effects
            if (u := self._minutes._visible_update(run, each))
        ]
        with reading():
            updates = [self._update(*each) for each in body["updates"]]
        (old_moves, old_values), (new_moves, new_values) = map(self._sorted, (updates, shown))
        lines, found = [], list(self._replies(step, run_effects))
        if old_moves != new_moves:
            lines = ["transitions (- stored, + today)"]
            lines += [escape_controls(f"  {line}") for line in changed_lines(old_moves, new_moves)]
        try:
            stored = load_tree(self._machine, self._id, self._stored)
        except Unreadable as error:
            return [*lines, f"Today's code cannot read the run as it was stored: {error}"]
        found += self._differences(stored, self._tree, self._comparer)
        found += self._comparer.differences("emitted", old_values, new_values)
        self._found = found = [each for each in found if not each.where.endswith(_NUMBERS)] or found
        match stored.root.outcome:
            case Failed(Crashed(event="a step", error=Unstorable() as why)) if lines or found:
                return [
                    f"It could not be stored, so only its crash was: {escape_controls(str(why))}",
                    f"To compare the steps before it, pass same_until={step['step'] - 1}.",
                ]
        return lines + report(found, "stored", "today")

    def _update(self, suffix: str, *parts: Any) -> tuple[str, object]:
        return self._id + suffix, self._stored.update(self._codec, parts)

    def _sorted(self, updates: list[tuple[str, object]]) -> tuple[list[str], list[object]]:
        """Transitions as text, and the other updates."""
        moves = [f"{self._child(id)}{u}" for id, u in updates if isinstance(u, Transition)]
        return moves, [update for _, update in updates if not isinstance(update, Transition)]

    def _child(self, id: str) -> str:
        return "" if id == self._id else f"child {id}, "

    def _replies(self, step: SavedStep, run_effects: list[RunEffect]) -> Iterator[Difference]:
        said: list[tuple[str, Any]] = []
        for _, effect in run_effects:
            if isinstance(effect, effects.SendTo):
                said.append((f"the message to {effect.name!r}", effect.message))
                if may_hold(self._codec.dumps(effect.message), Caller):  # for that run to answer
                    self._unanswered.clear()
            elif isinstance(effect, effects.Respond):
                number, outcome = str(effect.caller.id), effect.outcome
                if not isinstance(outcome, Done):
                    outcome = replace(outcome, error=self._plan.storable.plain(outcome.error))
                said.append((where := f"the reply to call {number}", outcome))
                ours = root_of(effect.caller.run) == self._id
                asked = self._unanswered.pop(number, None) if ours else None
                if asked and "says" not in step:
                    stored = self._read(self._saved["replies"][number])
                    if isinstance(stored, Done) or not isinstance(outcome, Done):
                        yield from self._comparer.differences(where, stored, outcome)
        self.said[step["step"]] = [[to, json.loads(self._codec.dumps(what))] for to, what in said]
        with reading():
            before = [(to, self._read(what)) for to, what in step.get("says", ())]
        for old, new in zip_longest(before, said, fillvalue=("", ABSENT)) if "says" in step else ():
            if old[0] == new[0] or not (old[0] and new[0]):
                yield from self._comparer.differences(old[0] or new[0], old[1], new[1])
            else:
                yield Difference("what it says", old, new)

    def _differences(
        self, stored: RunTree, today: RunTree, comparer: Comparer
    ) -> Iterator[Difference]:
        old, new = self._parts(stored), self._parts(today)
        for name in old | new:
            yield from comparer.differences(name, old.get(name, ABSENT), new.get(name, ABSENT))

    def _parts(self, tree: RunTree) -> dict[str, Any]:
        """All that a family holds, under names for a reader."""
        parts: dict[str, Any] = {}
        for run in tree.runs.values():
            child = self._child(run.id)
            parts[f"{child}outcome"] = run.outcome
            for frame in run.frames:
                flow = self._plan.members[frame.place.flow].label
                flow = (
                    child + flow + (f" ({'/'.join(frame.place.path)})" if frame.place.path else "")
                )
                parts |= {f"{flow}, {name}": getattr(frame, name) for name in _OF_A_FRAME}
                parts |= {f"{flow}, {slot} timer": each for slot, each in frame.timers.items()}
                seen = Counter[str]()
                for work in frame.work.values():
                    what = f"task {work.method}" if isinstance(work, Task) else work.kind
                    seen[what] += 1
                    parts[f"{flow}, {what}" + f" {seen[what]}" * (seen[what] > 1)] = work
            ids = [id for frame in run.frames for id in frame.work]
            parts[child + _NUMBERS] = f"{ids} of {run.counter}"
            parts |= {child + name: getattr(run, name) for name in _OF_A_RUN}
        return parts | {"mail": list(tree.pending)}

    def _failure(self, step: SavedStep, lines: list[str]) -> AssertionError:
        number, last = step["step"], self._saved["steps"][-1]["step"]
        about = escape_controls(f" ({step['about']})" if step["about"] else "")
        head = f"{self._name} differs at step {number} of {last}{about}"
        return AssertionError("\n  ".join([head, *lines]))


def _clock_lag(differences: list[Difference]) -> float:
    """Return the seconds by which a first step's stored time is after the `now` that it saw, or 0.

    Early releases read the clock again to store a first step, so each time that the step derived
    from `now` is a little earlier than in a replay. A round difference is a change in the code.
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


_OF_A_FRAME = ("state", "data", "place", "modules", "postponed", "gates", "owed")
_OF_A_RUN = ("context", "name", "life", "deadline")
_NUMBERS = "the numbers of its work"  # by which later events name that
