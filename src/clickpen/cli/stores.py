"""Opens the store that the user named, and implements the commands that read or change it.

These commands run no machine: a worker acts on what they write.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from datetime import datetime
from typing import Any, TypeVar

from clickpen.cli.options import Location
from clickpen.cli.output import CommandResult, WrongUsage, as_text, notice, one_line
from clickpen.cli.terminal import format_call, format_question, format_request, login_name
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Failure
from clickpen.core.events import Event
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next
from clickpen.core.questions import Question
from clickpen.core.record import Verdict
from clickpen.core.signals import Decide, Expired, Finished, Signal
from clickpen.core.states import state
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage
from clickpen.llm.prices import format_dollars
from clickpen.llm.text import escape_controls, to_records
from clickpen.runtime.runtime import Runtime
from clickpen.store import Codec, RunInfo, Step, Store, Unreadable, records
from clickpen.store.codec import as_unreadable
from clickpen.store.listing import error_label
from clickpen.store.problems import Problem

T = TypeVar("T")

_MAX_EVENT_CHARS = 160
_MAX_DATA_CHARS = 10_000
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def make_runtime(location: Location, **options: Any) -> Runtime:
    if isinstance(location, str):
        return Runtime(store=location, **options)
    from clickpen.temporal import TemporalRuntime

    return TemporalRuntime(location.address, store=location.store, **options)


def with_store(
    location: Location, work: Callable[[Store], Awaitable[T]], *, create: bool = False
) -> T:
    """Open the store, and return the result of `work`. No run is started or continued."""

    async def main() -> T:
        if not isinstance(location, str):
            async with make_runtime(location) as runtime:
                return await work(runtime.store)
        async with Store(location, create=create) as store:
            return await work(store)

    with store_errors():
        return asyncio.run(main())


@contextmanager
def store_errors() -> Iterator[None]:
    """Turn an unknown id into a `Failure`, and a bad argument into `WrongUsage`."""
    try:
        yield
    except Unreadable:
        raise
    except (LookupError, Failure) as error:
        raise Failure(str(error)) from None
    except (TypeError, ValueError) as error:
        raise WrongUsage(str(error)) from None


def list_runs(
    location: Location, limit: int, offset: int, filters: dict[str, Any]
) -> CommandResult:
    runs = with_store(location, lambda store: store.runs(**filters, limit=limit + 1, offset=offset))
    if not runs:
        notice("there are no such runs" if any(filters.values()) or offset else "there are no runs")
        return CommandResult([])
    if len(runs) > limit:
        notice(f"there are more: use --offset {offset + limit}, or a higher --limit")
    rows = [["ID", "MACHINE", "STATUS", "STATE", "STEP", "CHANGED", "NOTE"]]
    for run in runs[:limit]:
        note = (
            run.error
            or _last_error(run)
            or ", ".join(
                [*(approval.name for approval in run.approvals), *(q.text for q in run.questions)]
            )
        )
        note = one_line(note, 60) or (f"{run.unread} unread" if _has_unread(run) else "")
        note = note or (f"named {run.name}" if run.name else "")
        cells = run.machine, run.status, run.state, str(run.step), format_time(run.changed), note
        rows.append([escape_controls(run.id), *map(one_line, cells)])
    return CommandResult([_fields(run) for run in runs[:limit]], format_table(rows))


def _last_error(run: RunInfo) -> str:
    cause = run.turn_error or run.call_error
    return f"{error_label(run)}: {cause}" if cause else ""


def format_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def show_run(location: Location, id: str, step: int | None, last: int) -> CommandResult:
    problems: dict[int, list[Problem]] = {}  # by step

    async def read(store: Store) -> tuple[RunInfo, dict[str, Any], list[Step]]:
        run = await store.run(id)
        end = step or run.step
        snapshots, first = await store.dump(id, end), max(1, end - last + 1)
        for row in await store._steps(id, first, end):
            with as_unreadable():
                problems[row.number] = records.StepRecord(json.loads(row.body)).problems
        return run, snapshots, await store.history(id, first, end)

    run, snapshots, steps = with_store(location, read)
    with as_unreadable():
        chain = stored_chain(snapshots[id])
        root = records.SnapshotRecord(snapshots[id])
        result, usage = records.output_of(root.result), records.view_as(Usage, root.usage)
        lines = [*_header(run), *_usage(usage), "", *_timeline(steps, problems)]
        lines += ["", *_flows(snapshots, steps[-1].number)]
        request = records.sent_request(steps[-1].content)
        sent = None if request is None else _load_chain(request.chain)
    if sent is not None:
        lines += ["", f"Sent for step {steps[-1].number}"]
        lines += [f"  {line}" for line in str(sent).split("\n")]
    if chain is not None:
        lines += ["", "Chain", *(f"  {line}" for line in str(chain).split("\n"))]
    if result is not None:
        text = escape_controls(as_text(records.untagged(result)))
        lines += ["", "Result", *(f"  {line}" for line in text.split("\n"))]
    details = {
        "at": steps[-1].number,
        "result": records.untagged(result),
        "usage": usage and _fields(usage),
        "steps": [
            _fields(step, omit="updates")
            | {"content": records.without_file_data(step.content)}
            | ({"verdicts": found} if (found := _verdicts(step)) else {})
            for step in steps
        ],
        "chain": None if chain is None else to_records(chain.system, chain),
        "snapshots": {id: records.without_file_data(node) for id, node in snapshots.items()},
    }
    return CommandResult(_fields(run) | details, "\n".join(lines))


def stored_chain(snapshot: dict[str, Any]) -> Chain | None:
    """Return the snapshot's main chain, without needing the run's own machine."""
    chain = records.SnapshotRecord(snapshot).main_chain
    return None if chain is None else _load_chain(chain)


def _load_chain(record: records.ChainRecord) -> Chain:
    """Load a chain without its memory, whose classes only the run's machine declares."""

    class ChainMachine(Machine[Chain, None, None]):
        @state
        def only(self, event: Event, data: None) -> Next[None]:
            return None

    fields = {
        name: item for name, item in records.fields_in(record.node).items() if name != "memory"
    }
    chain: Chain = Codec(ChainMachine()).loads(json.dumps({records.CHAIN: fields}))
    return chain


def _header(run: RunInfo) -> list[str]:
    name = f", named {run.name}" if run.name else ""
    lines = [
        f"Run {run.id}: {run.machine}{name}",
        f"Status: {run.status}, in {run.state}, at step {run.step}",
        f"Started {format_time(run.started)}, changed {format_time(run.changed)}",
    ]
    if _has_unread(run):
        lines.append(f"Unread: {run.unread}, until a process carries the run on")
    if run.error:
        lines.append(f"Error: {run.error}")
    if error := _last_error(run):
        lines.append(error[0].upper() + error[1:])
    lines = [one_line(line) for line in lines]
    waiting: list[Approval | Question] = [*run.approvals, *run.questions]
    return lines + [f"Waits ({escape_controls(w.id)}): {format_request(w)}" for w in waiting]


def _usage(usage: Usage | None) -> list[str]:
    if not (usage and usage.requests):
        return []
    parts = [f"{usage.requests:,} request{'' if usage.requests == 1 else 's'}"]
    if usage.tokens:
        parts += [f"{usage.input_tokens:,} tokens in", f"{usage.output_tokens:,} out"]
    if usage.cached_tokens or usage.cache_write_tokens:
        parts += [f"{usage.cached_tokens:,} read from the cache"]
        parts += [f"{usage.cache_write_tokens:,} written to it"]
    cost = "not known" if usage.dollars is None else format_dollars(usage.dollars)
    models = f" ({', '.join(usage.models)})" if usage.models else ""
    return [f"Usage: {', '.join(parts)}", one_line(f"Cost: {cost}{models}")]


def _timeline(steps: list[Step], problems: dict[int, list[Problem]]) -> list[str]:
    """Return a line for each step's event, and for each transition that changed a state."""
    first, width = steps[0].number, len(str(steps[-1].number))
    lines = [f"Timeline from step {first}" if first > 1 else "Timeline"]
    for step in steps:
        lines.append(f"  {step.number:>{width}}  {format_time(step.time)}  {_format_event(step)}")
        changes = [one_line(text) for text in step.transitions if " -> " in text]
        changes += [one_line(str(verdict), _MAX_DATA_CHARS) for verdict in _verdicts(step)]
        for _, kind, cause, crash, location, _ in problems.get(step.number, ()):
            where = f" ({location})" if location else ""
            changes.append(one_line(f"{crash or kind}: {cause}{where}", _MAX_DATA_CHARS))
        if request := records.sent_request(step.content):
            changes.insert(0, one_line(f"sent with {'; '.join(request.facts())}", _MAX_DATA_CHARS))
        lines += [f"  {'':{width}}    {change}" for change in changes]
    return lines


def _verdicts(step: Step) -> list[Verdict]:
    return list(filter(None, map(records.verdict_in, step.updates)))


def _format_event(step: Step) -> str:
    match records.view(Signal, step.content):
        case Decide():  # A decision is never truncated, since it is the audit record.
            decision = records.fields_in(step.content)["decision"]
            return escape_controls(records.format_value(records.blank_fields(decision, "id")))
        case Finished():
            text = records.format_value(records.fields_in(step.content)["outcome"])
        case Expired():
            text = "Timeout"
        case _:
            text = (
                records.format_value(step.content) if step.content else step.event or "(carried on)"
            )
    return one_line(text, _MAX_EVENT_CHARS)


def _flows(snapshots: dict[str, Any], step: int) -> list[str]:
    """Return each flow's state and data. Built-in data is left out, as the chain covers it."""
    lines = [f"After step {step}"]
    for index, (id, snapshot) in enumerate(snapshots.items()):
        for depth, frame in enumerate(records.SnapshotRecord(snapshot).frames):
            flow, data = frame.flow, frame.data
            label = flow if depth else f"{id} ({flow})" if index else id
            lines.append("  " * (depth + 1) + one_line(f"{label}: {records.untagged(frame.state)}"))
            is_builtin = isinstance(data, dict) and records.tag_of(data).startswith("@")
            if data is not None and not is_builtin:
                lines[-1] += f", with {one_line(records.format_value(data), _MAX_DATA_CHARS)}"
    return lines


def _has_unread(run: RunInfo) -> bool:
    return run.unread > 0 and run.status != "done"


def _fields(value: Any, omit: str = "") -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name != omit}


def format_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def decide(
    location: Location,
    id: str,
    approved: bool,
    call: str | None,
    by: str | None,
    why: str,
    arguments: str | None,
) -> CommandResult:
    edited = None if arguments is None else _parse_json(arguments, "--arguments")
    if arguments is not None and not isinstance(edited, dict):
        raise WrongUsage("""--arguments is a JSON object, such as '{"amount": 5}'""")
    with store_errors():
        by = login_name() if by is None else by
        decision = Decision(approved, by=by, why=why, arguments=edited)

    async def record(store: Store) -> Approval:
        info = await store.run(id)
        if not info.approvals:
            why = (
                "it asks a question, so use `answer`" if info.questions else f"it is {info.status}"
            )
            raise LookupError(f"nothing in the run {id!r} waits for approval: {why}")
        if call is None and len(info.approvals) > 1:
            listed = "; ".join(f"{item.id} is {format_call(item)}" for item in info.approvals)
            raise WrongUsage(f"several calls wait, so choose one with --call: {listed}")
        return await store.decide(id, decision, info.approvals[0].id if call is None else call)

    approval = with_store(location, record)
    output = {"approval": approval, "approved": approved, "by": by, "why": why, "arguments": edited}
    verdict = "approved" if approved else "denied"
    if edited is not None:
        notice("the agent has yet to check this edit. If it is not valid, the call waits again")
    return CommandResult(output, f"{verdict} {format_call(approval, edited)}")


def answer(
    location: Location, id: str, text: str | None, decline: bool, which: str | None, by: str | None
) -> CommandResult:
    if decline == (text is not None):
        raise WrongUsage("give either the answer as TEXT, or --decline")
    by = login_name() if by is None else by

    async def record(store: Store) -> Question:
        info = await store.run(id)
        if not info.questions:
            why = "it needs `approve` or `deny`" if info.approvals else f"it is {info.status}"
            raise LookupError(f"no question in the run {id!r} waits for an answer: {why}")
        if which is None and len(info.questions) > 1:
            listed = "; ".join(f"{item.id} is {format_question(item)}" for item in info.questions)
            raise WrongUsage(f"several questions wait, so choose one with --question: {listed}")
        chosen = info.questions[0].id if which is None else which
        try:
            return await store.answer(id, text, chosen, by=by)
        except Unreadable:
            raise
        except ValueError as error:
            raise WrongUsage(f"{error}. The question still waits") from None

    question = with_store(location, record)
    output = {"question": question, "answer": text, "declined": decline, "by": by}
    verdict = "declined" if decline else "answered"
    return CommandResult(output, f"{verdict}: {one_line(question.text)}")


def cast(
    location: Location,
    id: str,
    text: str | None,
    data: str | None,
    target: str | None,
    type_name: str | None,
    message_id: str | None,
) -> CommandResult:
    from clickpen.cli.loading import load_named

    if (text is None) == (data is None and type_name is None):
        raise WrongUsage("give the message either as TEXT, or with --data or --type")
    if target is None and type_name is not None:
        raise WrongUsage("--type needs --machine FILE.py:NAME, which declares that class")
    machine = None if target is None else load_named(target, {})[1]
    data = "{}" if data is None else data
    message = _read_data(data, machine, type_name) if text is None else text
    with_store(location, lambda store: store.send(id, message, id=message_id, machine=machine))
    return CommandResult(text=f"sent to {id}")


def _read_data(data: str, machine: AnyMachine | None, type_name: str | None) -> object:
    """Read --data as the named message type, or else as the only accepted type that it fits."""
    from clickpen.cli.loading import read_json

    value = _parse_json(data, "--data")
    if machine is None:
        return value
    accepted = blueprint(machine).root.accepted()

    def read(hint: Any) -> object:
        return value if hint in (Any, object) else read_json(data, hint, "--data")

    if type_name is not None or len(accepted) == 1:
        if (name := type_name or next(iter(accepted))) not in accepted:
            raise WrongUsage(f"the machine takes no {type_name}: it accepts {', '.join(accepted)}")
        return read(accepted[name])
    matches = {}
    for name, hint in accepted.items():
        with suppress(WrongUsage):
            matches[name] = read(hint)
    if len(matches) != 1:
        names = " and ".join(matches) or f"none of {', '.join(accepted) or 'its messages'}"
        raise WrongUsage(f"--data fits {names}: say which it is with --type")
    return matches.popitem()[1]


def fork(location: Location, run: str, step: int | None, id: str | None) -> CommandResult:
    new_id = with_store(location, lambda store: store.fork(run, step, id=id))
    return CommandResult(new_id, new_id, id=new_id)


def delete(location: Location, id: str) -> CommandResult:
    with_store(location, lambda store: store.delete(id))
    return CommandResult(text=f"deleted {id}")


def parse_age(age: str, option: str) -> float:
    if not (parts := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", age)):
        raise WrongUsage(f"{option} is a number and s, m, h or d, such as 30d, not {age!r}")
    return float(parts[1]) * _SECONDS_PER_UNIT[parts[2]]


def prune(location: Location, age: str) -> CommandResult:
    seconds = parse_age(age, "--older-than")
    count = with_store(location, lambda store: store.prune(seconds))
    return CommandResult({"deleted": count}, f"deleted {count:,} run{'' if count == 1 else 's'}")


def _parse_json(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WrongUsage(f"{option} is not JSON: {error}") from None
