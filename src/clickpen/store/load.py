"""Loads stored JSON into a run tree for the current machine, migrating its data if need be."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.errors import OutcomeUnknown, format_error
from clickpen.core.events import Failed, state_name
from clickpen.core.lifecycle import suspension
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.core.signals import Finished
from clickpen.core.snapshot import (
    SEPARATOR,
    FlowPath,
    Frame,
    PendingWork,
    Snapshot,
    Task,
    initial_frame,
    parent_of,
    root_of,
)
from clickpen.core.step_state import work_id_of
from clickpen.core.typecheck import format_type
from clickpen.store import last_errors
from clickpen.store.alignment import Aligner, Pair
from clickpen.store.codec import Codec, as_unreadable, codec_of, strip_metadata
from clickpen.store.errors import NewerVersion, Unreadable
from clickpen.store.kept_fields import exchange_fields
from clickpen.store.layout import has_same_flows, layout_of
from clickpen.store.records import (
    FrameRecord,
    SnapshotRecord,
    StepRecord,
    blank_fields,
    fields_in,
    tag_of,
)
from clickpen.store.rewrap import Flows, Removed, Rewrapper
from clickpen.store.row_reader import Row, RowReader


def versions_of(machine: AnyMachine) -> dict[str, int]:
    """Return the data versions other than 1, by the path of the flow that declares each."""
    members = blueprint(machine).machines.items()
    return {path: v for path, member in members if (v := member.machine.data_version) != 1}


@contextmanager
def opening_run(id: str) -> Iterator[None]:
    try:
        with as_unreadable():
            yield
    except Unreadable as error:
        raise type(error)(f"cannot open the run {id!r}: {error}") from error.__cause__


def reason_of(error: object, id: str) -> str:
    """Return an error's text for a listing, which has the run's id beside it."""
    return str(error).removeprefix(f"cannot open the run {id!r}: ")


def read_rows(id: str, rows: Iterable[Row]) -> RowReader:
    with opening_run(id):
        return RowReader(rows)


def load_tree(machine: AnyMachine, id: str, reader: RowReader, now: float | None = None) -> RunTree:
    """Return the run as today's machine would have it. A new wrapper starts at `now`."""
    with opening_run(id):
        loader = _Loader(machine, reader)
        if has_same_flows(reader.layout, layout_of(machine)):
            tree = loader.tree(id)
        else:
            tree = loader.realigned_tree(id, time.time() if now is None else now)
        reader.carried = loader.carried()
    return tree


def missing_tools(tree: RunTree, reader: RowReader) -> list[str]:
    """Return the tools that waiting or running calls need, and only the run's last code had."""
    members, had = blueprint(tree.machine).machines, reader.layout.get("tools", ())
    frames = (frame for run in tree.runs.values() if not run.outcome for frame in run.frames)
    names = {n for f in frames for n in _calls_without_tool(members[f.place.flow], f).values()}
    return sorted(name for name in names if name in had or not reader.layout)


def _calls_without_tool(member: MachineInfo, frame: Frame) -> dict[str, str]:
    find = getattr(member.machine, "_missing_tools", None)
    return find(frame.data) if find and frame.modules else {}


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


class _Loader:
    def __init__(self, machine: AnyMachine, reader: RowReader) -> None:
        self._machine, self._reader = machine, reader
        self._plan, self._codec = blueprint(machine), codec_of(machine)
        self._versions: dict[str, int] = reader.document["versions"]
        self._added = self._codec.optional.learn(reader.layout.get("defaults", {}))
        self._kept = dict(reader.document.get("kept", {}))
        self._context: list[Any] | None = None
        self._check_versions()

    def carried(self) -> dict[str, Any]:
        """Return what the next checkpoint must repeat. Other code's messages need its defaults."""
        layout = layout_of(self._machine)
        if self._added:
            ours = layout.get("defaults", {})
            added = {tag: ours.get(tag, {}) | fields for tag, fields in self._added.items()}
            layout = layout | {"defaults": ours | added}
        carried = {"layout": layout, "kept": self._kept}
        carried |= {
            key: self._reader.document[key]
            for key in ("not", "was", last_errors.KEY)
            if key in self._reader.document
        }
        return {key: value for key, value in carried.items() if value}

    def tree(self, id: str) -> RunTree:
        runs = []
        for node in self._reader.document["runs"].values():
            runs.append(run := self._snapshot(node))
            for stored in SnapshotRecord(node).frames:
                run.frames += (self._frame(run, stored, self._plan.machines[stored.flow]),)
        return self._assemble(id, runs)

    def realigned_tree(self, id: str, now: float) -> RunTree:
        aligner = Aligner(self._plan, self._codec, self._reader)
        runs: list[Snapshot] = []
        flows: dict[str, Flows] = {}
        owners: dict[str, Pair] = {}  # the flow that owns each piece of work
        cut_off: list[str] = []  # the children that ran as tools which are gone
        for suffix, node in sorted(self._reader.document["runs"].items(), key=lambda r: len(r[0])):
            run, frames = self._snapshot(node), SnapshotRecord(node).frames
            first = frames[0]
            info = self._plan.root
            if run.id in cut_off or (suffix and parent_of(run.id) not in flows):
                continue
            if suffix:
                if owners[run.id][1] is None:
                    raise Unreadable(
                        f"its flow {first.flow!r} is a child of a wrapper that is gone"
                    )
                info = aligner.resolve(owners[run.id], first.flow, first.path[-1])
            runs.append(run)
            closed = run.outcome or (run.life and run.life.down and not suspension(run.life))
            if not first.modules or (closed and not aligner.is_same(first, info)):
                frame = initial_frame(FlowPath(info.name))  # It has ended, or will start afresh.
                state = [first.state, first.data]
                frame.state, frame.data = self._reader.read(self._codec, state, lenient=True)
                flows[run.id] = [frame]
                continue
            pairs = [(first, info)] if closed else aligner.align(frames, info)
            flows[run.id] = [self._flow(run, pair, aligner) for pair in pairs]
            for frame in (flow for flow in flows[run.id] if isinstance(flow, Frame)):
                calls = _calls_without_tool(self._plan.machines[frame.place.flow], frame)
                for number, entry in frame.work.items():
                    if (
                        isinstance(entry, PendingWork)
                        and entry.kind == "child"
                        and entry.key in calls
                    ):
                        cut_off.append(f"{run.id}{SEPARATOR}{number}")
            for pair in pairs:
                work = pair[0].stored_work if pair[0] else ()
                owners |= {f"{run.id}{SEPARATOR}{number}": pair for number in work}
        order = {id + suffix: index for index, suffix in enumerate(self._reader.document["runs"])}
        tree = self._assemble(id, sorted(runs, key=lambda run: order[run.id]))
        Rewrapper(tree, flows, now).apply()
        gone = Failed(OutcomeUnknown("its tool was removed while it ran"))
        tree.pending += [(parent_of(child), Finished(work_id_of(child), gone)) for child in cut_off]
        return tree

    def _assemble(self, id: str, runs: list[Snapshot]) -> RunTree:
        tree = RunTree(self._machine, runs[0])
        tree.runs |= {run.id: run for run in runs}
        pending = self._read(self._reader.document["mail"])
        tree.pending.extend((id + suffix, signal) for suffix, signal in pending)
        return tree

    def _check_versions(self) -> None:
        """Refuse a version that no flow at its place has reached, even if that flow is idle."""
        layout, members = self._reader.layout, self._plan.machines
        labels = {member.label for member in members.values()} if self._versions else ()
        for path, version in self._versions.items():
            if path in layout.get("wrappers", ()) and layout["flows"][path] not in labels:
                continue
            here = [m for name, m in members.items() if _unwrapped(name) == _unwrapped(path)]
            if here:
                _check_version(max(here, key=lambda member: member.machine.data_version), version)

    def _snapshot(self, node: Any) -> Snapshot:
        if self._context is None:  # All the runs of a tree have the same.
            self._context = [self._exchange(SnapshotRecord(node).context, "context")]
        context = self._context[0]
        fields: dict[str, Any] = fields_in(node) | {"frames": {"tuple": []}, "context": context}
        run: Snapshot = self._read({tag_of(node): fields})
        return run

    def _flow(self, run: Snapshot, pair: Pair, aligner: Aligner) -> Frame | MachineInfo | Removed:
        stored, info = pair
        if stored is None:
            assert info
            return info
        if info:
            return self._frame(run, stored, info, lambda name: aligner.resolve(pair, name).name)
        node = blank_fields(stored.node, "state", "data", "timers", "work")
        frame: Frame = self._reader.read(self._codec, node, lenient=True)
        frame.work = dict(enumerate(stored.work))
        self._read(fields_in(node)["postponed"])  # This raises unless each message can be read.
        return Removed(aligner.label(stored), frame)

    def _frame(
        self,
        run: Snapshot,
        stored: FrameRecord,
        member: MachineInfo,
        rename: Callable[[str], str] | None = None,
    ) -> Frame:
        reader, codec, version = self._reader, self._codec, self._versions.get(stored.flow, 1)
        _check_version(member, version)
        frame: Frame = self._read(blank_fields(stored.node, "state", "data"))
        if rename:
            frame.place, frame.modules = FlowPath(member.name), tuple(map(rename, frame.modules))
            for id, work in frame.work.items():
                if isinstance(work, Task):
                    frame.work[id] = replace(work, module=rename(work.module))
        if frame.modules and version < member.machine.data_version:
            state = reader.read(codec, stored.state, lenient=True)
            data = _read_old_data(codec, reader, stored.data)
            try:
                frame.state, frame.data = member.machine.migrate(version, state, data)
            except Exception as error:
                what = f"migrating {member.label} from version {version}"
                raise Unreadable(f"{what} failed: {format_error(error)}") from error
        else:
            place = run.id.removeprefix(root_of(run.id)), _unwrapped(stored.flow)
            frame.state, frame.data = self._read(
                [stored.state, self._exchange(stored.data, *place)]
            )
        if frame.modules and not run.outcome:
            _check_frame(self._plan, member, frame)
        return frame

    def _exchange(self, node: Any, *place: str) -> Any:
        if not (self._added or self._kept):
            return node
        return exchange_fields(self._codec, self._reader, node, place, self._kept)

    def _read(self, node: Any) -> Any:
        return self._reader.read(self._codec, node)


def _unwrapped(path: str) -> str:
    """Return the part of a flow's path that no wrapper changes."""
    return ".".join(field for field in path.split(".") if field != "flow")


def _check_version(member: MachineInfo, stored: int) -> None:
    if stored > (ours := member.machine.data_version):
        raise NewerVersion(
            f"{member.label} is stored with data_version {stored}, and here is {ours}"
        )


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
    if type(member.machine).__module__.startswith("clickpen.flows"):
        advice = (
            "the run was stored with another flow in that place. Give the new machine another "
            "name, and keep serving the old one until its runs end"
        )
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
