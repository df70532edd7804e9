"""Loads stored JSON into a run tree for the current machine, migrating its data if need be."""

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
from clickpen.store.codec import Codec, as_unreadable, codec_of, strip_metadata
from clickpen.store.errors import Unreadable
from clickpen.store.records import SnapshotRecord, StepRecord, blank_fields, fields_in
from clickpen.store.row_reader import Row, RowReader


def versions_of(machine: AnyMachine) -> dict[str, int]:
    """Return the data versions other than 1, by the path of the flow that declares each."""
    members = blueprint(machine).machines.items()
    return {path: v for path, member in members if (v := member.machine.data_version) != 1}


def newer_version_reason(machine: AnyMachine, versions: str | dict[str, int]) -> str | None:
    """Return why this code cannot load a run that newer code wrote, or None if it can."""
    members = blueprint(machine).machines
    stored: dict[str, int] = json.loads(versions) if isinstance(versions, str) else versions
    for path, version in stored.items():
        if path in members and version > (ours := members[path].machine.data_version):
            label = members[path].label
            return f"{label} is stored with data_version {version}, and here is {ours}"
    return None


@contextmanager
def opening_run(id: str) -> Iterator[None]:
    try:
        with as_unreadable():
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
        root, *children = [_load_run(machine, reader, n) for n in reader.document["runs"].values()]
        tree = RunTree(machine, root)
        tree.runs |= {child.id: child for child in children}
        pending = reader.read(codec_of(machine), reader.document["mail"])
        tree.pending.extend((id + suffix, signal) for suffix, signal in pending)
    return tree


def check_same_start(first: Row, tree: RunTree, input: object) -> None:
    """Raise unless the stored run, whose first row is `first`, has this input and context."""
    reader, codec = RowReader(), codec_of(tree.machine)
    if (signal := StepRecord(reader.apply(first)).signal) is None:  # a fork has no input
        return
    with suppress(Unreadable):  # the classes have changed, so nothing can be compared
        begin = reader.read(codec, signal)
        context = reader.read(codec, reader.root.context)
        compared = ("input", begin.input, input), ("context", context, tree.root.context)
        for what, stored, given in compared:
            if stored != given and codec.dumps(stored) != codec.dumps(given):
                raise ValueError(
                    f"the run {tree.id!r} is in the store with another {what}: use a new id, "
                    "or runtime.get(id) to go on with that run"
                )


def _load_run(machine: AnyMachine, reader: RowReader, node: Any) -> Snapshot:
    plan, codec = blueprint(machine), codec_of(machine)
    run: Snapshot = reader.read(codec, blank_fields(node, "frames"))
    run.frames = ()
    for stored in SnapshotRecord(node).frames:
        frame: Frame = reader.read(codec, blank_fields(stored.node, "state", "data"))
        member = _machine_info(plan, frame.place.flow)
        version = reader.document["versions"].get(member.name, 1)
        if frame.modules and version < member.machine.data_version:
            state = reader.read(codec, stored.state, lenient=True)
            data = _read_old_data(codec, reader, stored.data)
            try:
                frame.state, frame.data = member.machine.migrate(version, state, data)
            except Exception as error:
                what = f"migrating {member.label} from version {version}"
                raise Unreadable(f"{what} failed: {format_error(error)}") from error
        else:
            frame.state, frame.data = reader.read(codec, [stored.state, stored.data])
        if frame.modules and not run.outcome:
            _check_frame(plan, member, frame)
        run.frames += (frame,)
    for path in run.enclosing:
        _machine_info(plan, path)
    return run


def _read_old_data(codec: Codec, reader: RowReader, node: Any) -> Any:
    """Read data for `migrate`, which gets an object as a dict of its fields."""
    if isinstance(node, dict) and "dict" not in node and isinstance(fields_in(node), dict):
        return strip_metadata(reader.read(codec, {"dict": fields_in(node)}, lenient=True))
    return reader.read(codec, node, lenient=True)


def _machine_info(plan: Blueprint, path: str) -> MachineInfo:
    if path not in plan.machines:
        raise Unreadable(f"it uses the flow {path!r}, which {plan.root.label} no longer has")
    return plan.machines[path]


def _check_frame(plan: Blueprint, member: MachineInfo, frame: Frame) -> None:
    advice = "raise its data_version, and write migrate"
    top = [_machine_info(plan, path) for path in frame.modules][-1]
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
            and work.method not in (flow := _machine_info(plan, work.module)).tasks
        ):
            raise Unreadable(f"it runs the task {flow.label}.{work.method}, which is gone")
