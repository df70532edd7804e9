"""From stored JSON to a family that today's machine can step, or to an error that says why not."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.errors import format_error
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import Frame, Snapshot, Task
from clickpen.core.typecheck import format_type
from clickpen.store.codec import bare, codec_of, reading
from clickpen.store.errors import Unreadable
from clickpen.store.records import SnapshotRecord, StepRecord, without
from clickpen.store.row_reader import Row, RowReader


def versions_of(machine: AnyMachine) -> dict[str, int]:
    """The data versions above 1, by the path of the flow that declares each."""
    members = blueprint(machine).members.items()
    return {path: v for path, member in members if (v := member.machine.data_version) != 1}


def newer_version_reason(machine: AnyMachine, versions: str | dict[str, int]) -> str | None:
    """Why this code must leave a run alone, if newer code has written it."""
    members = blueprint(machine).members
    stored: dict[str, int] = json.loads(versions) if isinstance(versions, str) else versions
    for path, version in stored.items():
        if path in members and version > (ours := members[path].machine.data_version):
            return (
                f"{members[path].label} is stored with data_version {version}, and here is {ours}"
            )
    return None


@contextmanager
def opening_run(id: str) -> Iterator[None]:
    try:
        with reading():
            yield
    except Unreadable as error:
        raise Unreadable(f"cannot open the run {id!r}: {error}") from error.__cause__


def read_rows(id: str, rows: Iterable[Row]) -> RowReader:
    with opening_run(id):
        return RowReader(rows)


def load_tree(machine: AnyMachine, id: str, reader: RowReader) -> RunTree:
    with opening_run(id):
        if why := newer_version_reason(machine, reader.document["versions"]):
            raise Unreadable(why)
        root, *children = [_run(machine, reader, node) for node in reader.document["runs"].values()]
        tree = RunTree(machine, root)
        tree.runs |= {child.id: child for child in children}
        mail = reader.read(codec_of(machine), reader.document["mail"])
        tree.pending.extend((id + suffix, signal) for suffix, signal in mail)
    return tree


def check_same_start(first: Row, tree: RunTree, input: object) -> None:
    """Raise unless the run whose first row this is had the same input and context."""
    reader, codec = RowReader(), codec_of(tree.machine)
    if (signal := StepRecord(reader.apply(first)).signal) is None:  # a fork
        return
    with suppress(Unreadable):  # its classes have changed since
        begun = reader.read(codec, signal)
        context = reader.read(codec, reader.root.context)
        compared = ("input", begun.input, input), ("context", context, tree.root.context)
        for what, then, now in compared:
            if then != now and codec.dumps(then) != codec.dumps(now):
                raise ValueError(
                    f"the run {tree.id!r} is in the store with another {what}: use a new id, "
                    "or runtime.get(id) to go on with that run"
                )


def _run(machine: AnyMachine, reader: RowReader, tree: Any) -> Snapshot:
    plan, codec = blueprint(machine), codec_of(machine)
    run: Snapshot = reader.read(codec, without(tree, "frames"))
    frames = []
    for stored in SnapshotRecord(tree).frames:
        frame: Frame = reader.read(codec, without(stored.node, "state", "data"))
        member = _member(plan, frame.place.flow)
        version = reader.document["versions"].get(member.name, 1)
        if frame.modules and version < member.machine.data_version:
            state = reader.read(codec, stored.state, lenient=True)
            data = _old_data(machine, reader, stored.data)
            try:
                frame.state, frame.data = member.machine.migrate(version, state, data)
            except Exception as error:
                why = (
                    f"migrating {member.label} from version {version} failed: {format_error(error)}"
                )
                raise Unreadable(why) from error
        else:
            frame.state, frame.data = reader.read(codec, [stored.state, stored.data])
        if frame.modules and not run.outcome:
            _check(plan, member, frame)
        frames.append(frame)
    for path in run.enclosing:
        _member(plan, path)
    run.frames = tuple(frames)
    return run


def _old_data(machine: AnyMachine, reader: RowReader, node: Any) -> Any:
    if isinstance(node, dict) and "dict" not in node:
        (contents,) = node.values()
        if isinstance(contents, dict):
            return bare(reader.read(codec_of(machine), {"dict": contents}, lenient=True))
    return reader.read(codec_of(machine), node, lenient=True)


def _member(plan: Blueprint, path: str) -> MachineInfo:
    if path not in plan.members:
        raise Unreadable(f"it uses the flow {path!r}, which {plan.root.label} no longer has")
    return plan.members[path]


def _check(plan: Blueprint, member: MachineInfo, frame: Frame) -> None:
    advice = "raise its data_version, and write migrate"
    top = [_member(plan, path) for path in frame.modules][-1]
    if not top.graph.has(frame.state):
        state = state_name(frame.state)
        raise Unreadable(f"it is in {state!r}, a state that {top.label} no longer has: {advice}")
    if not member.fits_data(frame.data):
        raise Unreadable(
            f"its data is {format_type(type(frame.data))}, and that of {member.label} is "
            f"{format_type(member.data_type)}: {advice}"
        )
    for work in frame.work.values():
        if (
            isinstance(work, Task)
            and work.method not in (owner := _member(plan, work.module)).tasks
        ):
            raise Unreadable(f"it runs the task {owner.label}.{work.method}, which is gone")
