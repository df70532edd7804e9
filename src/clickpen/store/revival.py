"""From stored JSON to a family that today's machine can step, or to an error that says why not."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from clickpen.core.blueprint import Blueprint, Member, blueprint
from clickpen.core.errors import explain
from clickpen.core.events import state_name
from clickpen.core.family import Family
from clickpen.core.hints import spell
from clickpen.core.machine import AnyMachine
from clickpen.core.snapshot import Frame, Snapshot, Task
from clickpen.store.codec import bare, codec_of, reading
from clickpen.store.errors import Unreadable
from clickpen.store.records import SnapshotRecord, StepRecord, without
from clickpen.store.reel import Reel, Row


def versions_of(machine: AnyMachine) -> dict[str, int]:
    """The data versions above 1, by the path of the flow that declares each."""
    members = blueprint(machine).members.items()
    return {path: v for path, member in members if (v := member.machine.data_version) != 1}


def too_new(machine: AnyMachine, versions: str | dict[str, int]) -> str | None:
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
def opening(id: str) -> Iterator[None]:
    try:
        with reading():
            yield
    except Unreadable as error:
        raise Unreadable(f"cannot open the run {id!r}: {error}") from error.__cause__


def played(id: str, rows: Iterable[Row]) -> Reel:
    with opening(id):
        return Reel(rows)


def revive(machine: AnyMachine, id: str, reel: Reel) -> Family:
    with opening(id):
        if why := too_new(machine, reel.tree["versions"]):
            raise Unreadable(why)
        root, *children = [_run(machine, reel, tree) for tree in reel.tree["runs"].values()]
        family = Family(machine, root)
        family.runs |= {child.id: child for child in children}
        mail = reel.read(codec_of(machine), reel.tree["mail"])
        family.mail.extend((id + suffix, signal) for suffix, signal in mail)
    return family


def check_same_start(first: Row, family: Family, input: object) -> None:
    """Raise unless the run whose first row this is had the same input and context."""
    reel, codec = Reel(), codec_of(family.machine)
    if (signal := StepRecord(reel.play(first)).signal) is None:  # a fork
        return
    with suppress(Unreadable):  # its classes have changed since
        begun = reel.read(codec, signal)
        context = reel.read(codec, reel.root.context)
        compared = ("input", begun.input, input), ("context", context, family.root.context)
        for what, then, now in compared:
            if then != now and codec.dumps(then) != codec.dumps(now):
                raise ValueError(
                    f"the run {family.id!r} is in the store with another {what}: use a new id, "
                    "or runtime.get(id) to go on with that run"
                )


def _run(machine: AnyMachine, reel: Reel, tree: Any) -> Snapshot:
    plan, codec = blueprint(machine), codec_of(machine)
    run: Snapshot = reel.read(codec, without(tree, "frames"))
    frames = []
    for stored in SnapshotRecord(tree).frames:
        frame: Frame = reel.read(codec, without(stored.node, "state", "data"))
        member = _member(plan, frame.place.flow)
        version = reel.tree["versions"].get(member.name, 1)
        if frame.modules and version < member.machine.data_version:
            state = reel.read(codec, stored.state, lenient=True)
            data = _old_data(machine, reel, stored.data)
            try:
                frame.state, frame.data = member.machine.migrate(version, state, data)
            except Exception as error:
                why = f"migrating {member.label} from version {version} failed: {explain(error)}"
                raise Unreadable(why) from error
        else:
            frame.state, frame.data = reel.read(codec, [stored.state, stored.data])
        if frame.modules and not run.outcome:
            _check(plan, member, frame)
        frames.append(frame)
    for path in run.enclosing:
        _member(plan, path)
    run.frames = tuple(frames)
    return run


def _old_data(machine: AnyMachine, reel: Reel, node: Any) -> Any:
    if isinstance(node, dict) and "dict" not in node:
        (contents,) = node.values()
        if isinstance(contents, dict):
            return bare(reel.read(codec_of(machine), {"dict": contents}, lenient=True))
    return reel.read(codec_of(machine), node, lenient=True)


def _member(plan: Blueprint, path: str) -> Member:
    if path not in plan.members:
        raise Unreadable(f"it uses the flow {path!r}, which {plan.root.label} no longer has")
    return plan.members[path]


def _check(plan: Blueprint, member: Member, frame: Frame) -> None:
    advice = "raise its data_version, and write migrate"
    top = [_member(plan, path) for path in frame.modules][-1]
    if not top.graph.has(frame.state):
        state = state_name(frame.state)
        raise Unreadable(f"it is in {state!r}, a state that {top.label} no longer has: {advice}")
    if not member.fits_data(frame.data):
        raise Unreadable(
            f"its data is {spell(type(frame.data))}, and that of {member.label} is "
            f"{spell(member.data_type)}: {advice}"
        )
    for work in frame.work.values():
        if (
            isinstance(work, Task)
            and work.method not in (owner := _member(plan, work.module)).tasks
        ):
            raise Unreadable(f"it runs the task {owner.label}.{work.method}, which is gone")
