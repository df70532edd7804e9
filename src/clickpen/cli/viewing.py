"""`clickpen runs` and `clickpen show`, which read a store without any run's machine."""

import json
from dataclasses import fields
from datetime import datetime
from functools import cache
from typing import Any

from clickpen.cli.options import Place
from clickpen.cli.report import Report, as_text, one_line, say, wanted
from clickpen.cli.stores import visit
from clickpen.core.events import Event
from clickpen.core.machine import Machine
from clickpen.core.moves import Next
from clickpen.core.signals import Decide, Expired, Finished, Signal
from clickpen.core.states import state
from clickpen.llm.chain import Chain
from clickpen.llm.text import escape_controls, to_records
from clickpen.store import Codec, RunInfo, Step, Store
from clickpen.store.codec import reading
from clickpen.store.history import Status
from clickpen.store.records import (
    SnapshotRecord,
    fields_in,
    output_of,
    plain,
    spoken,
    tag_of,
    view,
    without,
)

_WIDTH = 160  # of an event in the timeline
_DETAIL = 10_000  # of a state's data


def listing(
    where: Place,
    status: Status | None,
    state: str | None,
    machine: str | None,
    limit: int,
    offset: int,
) -> Report:
    found = visit(
        where,
        lambda store: store.runs(
            status=status, state=state, machine=machine, limit=limit + 1, offset=offset
        ),
    )
    if not found:
        say(
            "there are no such runs"
            if status or state or machine or offset
            else "there are no runs"
        )
        return Report([])
    if len(found) > limit:
        say(f"there are more: use --offset {offset + limit}, or a higher --limit")
    rows = [["ID", "MACHINE", "STATUS", "STATE", "STEP", "CHANGED", "NOTE"]]
    for run in found[:limit]:
        note = run.error or ", ".join(each.name for each in run.approvals)
        note = _cut(note, 60) or f"{run.unread} unread" * _is_behind(run)
        cells = run.machine, run.status, run.state, str(run.step), _when(run.changed), note
        rows.append([escape_controls(run.id), *map(one_line, cells)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return Report([_fields(run) for run in found[:limit]], "\n".join(lines))


def portrait(where: Place, id: str, step: int | None, last: int) -> Report:
    async def read(store: Store) -> tuple[RunInfo, dict[str, Any], list[Step]]:
        run = await store.run(id)
        upto = step or run.step
        snapshots = await store.dump(id, upto)
        return run, snapshots, await store.history(id, max(1, upto - last + 1), upto)

    run, snapshots, steps = visit(where, read)
    with reading():
        chain, result = (
            chain_in(snapshots[id]),
            output_of(SnapshotRecord(snapshots[id]).result),
        )
        lines = [*_head(run), "", *_timeline(steps), "", *_flows(snapshots, steps[-1].number)]
    if chain is not None:
        lines += ["", "Chain", *(f"  {line}" for line in str(chain).split("\n"))]
    if result is not None:
        lines += [
            "",
            "Result",
            "  " + escape_controls(as_text(plain(result))).replace("\n", "\n  "),
        ]
    details = {
        "at": steps[-1].number,
        "result": plain(result),
        "steps": [{k: v for k, v in _fields(each).items() if k != "updates"} for each in steps],
        "chain": None if chain is None else to_records(chain.system, chain),
        "snapshots": snapshots,
    }
    return Report(_fields(run) | details, "\n".join(lines))


def chain_in(snapshot: dict[str, Any]) -> Chain | None:
    longest = SnapshotRecord(snapshot).main_chain
    return None if longest is None else _codec().loads(json.dumps(longest.node))


@cache
def _codec() -> Codec:
    class OfChains(Machine[Chain, None, None]):
        @state
        def only(self, event: Event, data: None) -> Next[None]:
            return None

    return Codec(OfChains())


def _head(run: RunInfo) -> list[str]:
    name = f", named {run.name}" if run.name else ""
    lines = [
        f"Run {run.id}: {run.machine}{name}",
        f"Status: {run.status}, in {run.state}, at step {run.step}",
        f"Started {_when(run.started)}, changed {_when(run.changed)}",
        *[f"Unread: {run.unread}, until a process carries the run on"] * _is_behind(run),
        *([f"Error: {run.error}"] if run.error else []),
    ]
    waits = (f"Waits ({escape_controls(each.id)}): {wanted(each)}" for each in run.approvals)
    return [*map(one_line, lines), *waits]


def _timeline(steps: list[Step]) -> list[str]:
    """Each step's event, and those of its transitions that changed a state."""
    first, width = steps[0].number, len(str(steps[-1].number))
    lines = ["Timeline" + f" from step {first}" * (first > 1)]
    for step in steps:
        lines.append(f"  {step.number:>{width}}  {_when(step.time)}  {_event(step)}")
        moves = (one_line(each) for each in step.transitions if " -> " in each)
        lines += [f"  {'':{width}}    {move}" for move in moves]
    return lines


def _event(step: Step) -> str:
    match view(Signal, step.content):
        case Decide():  # never cut: it is the record
            return escape_controls(spoken(without(fields_in(step.content)["decision"], "id")))
        case Finished():
            return _cut(spoken(fields_in(step.content)["outcome"]), _WIDTH)
        case Expired():
            return "Timeout"
    return _cut(spoken(step.content) if step.content else step.event or "(no event)", _WIDTH)


def _flows(snapshots: dict[str, Any], step: int) -> list[str]:
    """The state of each flow; and its data, unless that is one of ours, whose chain says it all."""
    lines = [f"After step {step}"]
    for place, (id, snapshot) in enumerate(snapshots.items()):
        for depth, frame in enumerate(SnapshotRecord(snapshot).frames):
            flow, data = frame.flow, frame.data
            who = flow if depth else f"{id} ({flow})" if place else id
            ours = isinstance(data, dict) and tag_of(data).startswith("@")
            held = "" if data is None or ours else f", with {_cut(spoken(data), _DETAIL)}"
            lines.append("  " * (depth + 1) + one_line(f"{who}: {plain(frame.state)}") + held)
    return lines


def _is_behind(run: RunInfo) -> bool:
    return run.unread > 0 and run.status != "done"


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _cut(text: str, width: int) -> str:
    return one_line(text if len(text) <= width else f"{text[:width]}...")


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
