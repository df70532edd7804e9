"""Audits a store's runs, by following each one's steps as JSON. No machine is loaded or stepped.

A call starts in the step in which its task, child or question first appears as a flow's work, and
ends in the step in which that work is gone. So only calls that really started are judged, with the
arguments that they ran with. This holds for runs with no rules, for muted flows, and for 0.1.0.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from clickpen import flows
from clickpen.audit.auditor import Auditor, Breach, Finding, Unaudited, takes_arguments
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import OutcomeUnknown, TimedOut
from clickpen.core.events import Call, Cast, Done, Failed
from clickpen.core.questions import UserAnswer
from clickpen.core.record import CallState, Grant, Record, RecordedCall, Verdict
from clickpen.core.signals import Begin, Decide, Finished, Signal
from clickpen.core.snapshot import SEPARATOR, PendingWork, Task
from clickpen.core.updates import Emitted
from clickpen.flows.conversation import ConversationData
from clickpen.flows.doubts import status_of
from clickpen.flows.past import Past, PastCall, record_of, user_texts
from clickpen.flows.question_tools import ToolQuestion
from clickpen.injection import hints_of
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Reply, ToolCall, ToolResult, User
from clickpen.llm.tools import Tool
from clickpen.runtime.schedules import RECORD_MACHINE
from clickpen.store import Codec, Store, Unreadable, records
from clickpen.store.codec import as_unreadable
from clickpen.store.records import FrameRecord, Json, StepRecord, is_a, view
from clickpen.store.row_reader import Row, RowReader

PAGE = 1_000  # runs in a listing, and steps in a read

# The tasks of the library's own machines, other than `run_tool`. They are no calls.
LIBRARY_TASKS = {
    *("ask_model", "ask_summary", "screen", "review_result", "read_answer", "summarize"),
    *("check_input", "check_steering", "check_call", "check_output", "choose", "criticise"),
    *("filter_chain", "send", "perform", "report", "resume_tool"),
}


async def list_runs(store: Store, machine: str | None) -> list[str]:
    """Return the ids, oldest first. A run that starts meanwhile moves the others to later pages."""
    ids: dict[str, None] = {}
    offset, limit = 0, PAGE
    while page := await store.runs(machine=machine, limit=limit, offset=offset):
        ids |= dict.fromkeys(run.id for run in page if run.machine not in RECORD_MACHINE)
        offset, limit = offset + limit, min(limit * 2, 100 * PAGE)
    return list(reversed(ids))


class StoreAudit:
    def __init__(self, auditor: Auditor, store: Store) -> None:
        self._auditor, self._store = auditor, store
        self._codec = _codec_for(auditor)

    async def findings(self, id: str) -> AsyncIterator[Finding]:
        """Yield what one run has broken, in the order in which the calls started."""
        run = _Run(self._auditor, self._codec, id)
        try:
            first, last = await self._store._step_range(id)
            if first > 1:
                yield Unaudited(f"run {id}", f"the steps before {first} were pruned")
            for start in range(first, last + 1, PAGE):
                for row in await self._store._steps(id, start, min(last, start + PAGE - 1)):
                    with as_unreadable():
                        run.follow(row)
        except (Unreadable, LookupError) as error:
            yield Unaudited(f"run {id}, step {run.step}", str(error))
        self._auditor.histories += 1
        for breach in run.breaches():
            yield breach


@dataclass(slots=True)
class _Started:
    """A call that has started. Its `verdicts` are dropped if it turns out not to have run."""

    step: int
    tool_call: ToolCall | None
    verdicts: list[Verdict]
    outcome: Json = None  # of its latest attempt


class _TaskArguments:
    """A task's arguments, which get their names only when a rule reads them."""

    def __init__(self, auditor: Auditor, name: str, values: list[Any]) -> None:
        self._auditor, self._name, self._values = auditor, name, values

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self._auditor.task_arguments(self._name, self._values)


class _StoredPast(Past):
    """Without a machine, some tools are first known when a rule asks for their calls."""

    def __init__(self, auditor: Auditor, record: Record) -> None:
        super().__init__(record, auditor.tools)
        self._auditor = auditor

    def calls(self, *tools: Callable[..., Any] | Tool | str) -> Sequence[PastCall]:
        self._auditor.learn(tools)
        return super().calls(*tools)


class _Run:
    """Rebuilds a run tree's record. A place is the suffix of a run's id, and then its work's."""

    def __init__(self, auditor: Auditor, codec: Codec, id: str) -> None:
        self._auditor, self._codec, self._id, self.step = auditor, codec, id, 0
        self._reader, self._record = RowReader(), Record()
        self._open: dict[str, dict[str, _Started]] = {}  # by suffix, and then by place
        self._objected: list[_Started] = []
        self._asked: dict[str, Grant] = {}  # the approvals that wait, by place
        self._taken: dict[str, tuple[object, int]] = {}  # a Conversation's turn, and its messages
        self._takes_turns = False

    def breaches(self) -> Iterator[Breach]:
        for started in self._objected:
            for verdict in started.verdicts:
                yield self._auditor.breach(self._id, started.step, verdict)

    def follow(self, row: Row) -> None:
        is_first, self.step = not self.step, row.number
        body = self._reader.apply(row)
        step, runs = StepRecord(body), self._reader.document["runs"]
        if is_a(self._reader.root.outcome, Failed):
            return  # Nothing has started, and a retry goes on from the step before.
        patch = body.get("patch", {})
        changed = patch.get("runs", {}) if isinstance(patch, dict) and not row.whole else None
        suffixes = list(changed if isinstance(changed, dict) else self._open | runs)
        frames = {suffix: self._reader.frames(suffix) for suffix in suffixes}
        resumed = is_first and not is_a(step.signal, Begin)  # It was forked or pruned.
        if resumed:
            self._record = self._record_at_start(frames)
        for suffix, each in frames.items():
            self._note_turns(suffix, each, say=not resumed)
        self._take_signal(step.run, step.signal)
        for suffix, signal in (_items(item) for item in self._reader.document["mail"]):
            if is_a(signal, Finished):  # A worker that stops leaves its results in the mail.
                self._take_signal(suffix, signal)
        work = {suffix: dict(self._calls_in(suffix, each)) for suffix, each in frames.items()}
        emitted = self._emitted(step)
        for suffix, each in frames.items():
            for place in [
                place for place in self._open.get(suffix, ()) if place not in work[suffix]
            ]:
                self._end(suffix, place, each, emitted.get(suffix, []))
        for suffix in sorted(frames, key=_child_order):
            for place, (frame, item) in work[suffix].items():
                if place not in self._open.get(suffix, ()):
                    self._start(suffix, place, frame, item, judge=not resumed)
            self._note_instant_calls(suffix, frames[suffix], emitted.get(suffix, []))

    def _read(self, node: Json) -> Any:
        return self._reader.read(self._codec, node, lenient=True)

    def _record_at_start(self, frames: dict[str, list[FrameRecord]]) -> Record:
        """Return the past of a run whose first steps are not here: its record, or its chains'."""
        stored = records.fields_in(self._reader.document["runs"][""]).get("record")
        if isinstance(record := self._read(stored), Record):
            return replace(record, running={})
        record = None
        for each in frames.values():
            data = [_fields(frame.data) for frame in each]
            chains = [self._read(fields.get("chain")) for fields in data]
            chain = max((c for c in chains if isinstance(c, Chain)), key=len, default=Chain())
            results = [r for fields in data for r in self._read(fields.get("results")) or ()]
            record = record_of([*chain, *(results if chain.open_calls else ())], record)
        return record or Record()

    def _note_turns(self, suffix: str, frames: list[FrameRecord], say: bool) -> None:
        """Add what a Conversation has taken. A message that waits for its turn is not said yet."""
        for frame in frames:
            if is_a(frame.data, ConversationData):
                self._takes_turns, place = True, f"{suffix} {frame.path}"
                turn, taken = list(frame.stored_work), _items(_fields(frame.data)["taken"])
                known, count = self._taken.get(place, (None, 0))
                new = taken[count if turn == known else 0 :] if say else []
                texts = (self._read(_fields(_fields(item)["message"])["text"]) for item in new)
                self._record = self._record.saying(*texts)
                self._taken[place] = turn, len(taken)

    def _take_signal(self, suffix: str, node: Json) -> None:
        match view(Signal, node):
            case Begin(input) if not suffix:
                self._say(self._read(input))
            case Call(message) | Cast(message) if not (suffix or self._takes_turns):
                if not is_a(message, Chain):
                    self._say(self._read(message))
            case Finished(id, outcome):
                if started := self._open.get(suffix, {}).get(f"{suffix}{SEPARATOR}{id}"):
                    if isinstance(outcome, Done) and is_a(outcome.value, ToolQuestion):
                        self._keep_open(suffix, f"{suffix}{SEPARATOR}{id}")
                    else:
                        started.outcome = self._read(records.fields_in(node)["outcome"])
                elif isinstance(outcome, Done) and is_a(outcome.value, Reply):
                    # A new reply can use an id again, so the last one's approvals lapse.
                    grants = (
                        g for g in self._record.grants if not g.place.startswith(f"{suffix} ")
                    )
                    self._record = replace(self._record, grants=tuple(grants))
            case Decide(id):
                decision = self._read(records.fields_in(node)["decision"])
                grant = self._asked.pop(f"{suffix}{SEPARATOR}{id}", None)
                if isinstance(decision, UserAnswer) and not decision.declined:
                    value = decision.value
                    self._say(value if isinstance(value, str) else json.dumps(value))
                elif grant and isinstance(decision, Decision) and decision.approved:
                    self._approve(grant, decision)

    def _keep_open(self, suffix: str, place: str) -> None:
        """A call that asks the user outlives its task, so it is known by its own id from now on."""
        started, record = self._open[suffix].pop(place), self._record
        assert started.tool_call
        self._open[suffix][moved := f"{suffix} {started.tool_call.id}"] = started
        running = {moved if at == place else at: call for at, call in record.running.items()}
        self._record = replace(record, running=running)

    def _say(self, message: object) -> None:
        if isinstance(message, Chain):
            self._record = self._record.saying(*user_texts(message))
        elif isinstance(message, str | User):
            self._record = self._record.saying(
                message if isinstance(message, str) else message.text
            )

    def _approve(self, asked: Grant, decision: Decision) -> None:
        arguments = asked.arguments if decision.arguments is None else decision.arguments
        grant = replace(asked, arguments=arguments, decision=replace(decision, id=""))
        others = (g for g in self._record.grants if not grant.place or g.place != grant.place)
        self._record = replace(self._record, grants=(*others, grant))

    def _calls_in(
        self, suffix: str, frames: list[FrameRecord]
    ) -> Iterator[tuple[str, tuple[FrameRecord, Task | Json]]]:
        """Yield the place of each call in progress, with its task or its stored `ToolCall`."""
        for frame in frames:
            data = _fields(frame.data)
            for id, work in zip(frame.stored_work, frame.work, strict=True):
                place, call_place = f"{suffix}{SEPARATOR}{id}", f"{suffix} {work.key}"
                if isinstance(work, Task) and self._is_call(work):
                    yield place, (frame, work)
                elif isinstance(work, PendingWork) and isinstance(work.approval, Approval):
                    name, arguments = work.approval.name, self._read(work.approval.arguments)
                    of_call = call_place if work.key in _fields(data.get("pending")) else ""
                    self._asked[place] = Grant(name, arguments, Decision(False), of_call)
                elif call_place in self._open.get(suffix, ()) or (
                    isinstance(work, PendingWork) and work.kind in ("child", "question")
                ):  # A flow or a question. Other work under its key passes its result to the hooks.
                    calls = [*_items(data.get("running")), *_fields(data.get("pending")).values()]
                    for call in calls:
                        if is_a(call, ToolCall) and self._read(_fields(call)["id"]) == work.key:
                            yield call_place, (frame, call)

    def _is_call(self, task: Task) -> bool:
        return task.method not in LIBRARY_TASKS or task.method in self._auditor.tasks

    def _emitted(self, step: StepRecord) -> dict[str, list[Json]]:
        found: dict[str, list[Json]] = {}
        for update in step.updates:
            if isinstance(update, records.UpdateRecord) and is_a(update.value, Emitted):
                found.setdefault(update.run, []).append(_fields(update.value)["value"])
        return found

    def _note_instant_calls(
        self, suffix: str, frames: list[FrameRecord], emitted: list[Json]
    ) -> None:
        """Find the flows that were called and ended in this one step, and so never were work."""
        calls: dict[str, Json] = {}
        for node in emitted:
            if is_a(node, ToolCall):
                calls[self._read(_fields(node)["id"])] = node
            elif is_a(node, ToolResult) and calls:
                id = self._read(_fields(node)["call_id"])
                if id in calls and (place := f"{suffix} {id}") not in self._open.get(suffix, ()):
                    self._start(suffix, place, None, calls.pop(id), judge=True)
                    self._end(suffix, place, frames, emitted)

    def _start(
        self, suffix: str, place: str, frame: FrameRecord | None, item: Task | Json, judge: bool
    ) -> None:
        auditor, nodes = self._auditor, item.args if isinstance(item, Task) else [item]
        stored_call = next((node for node in nodes if is_a(node, ToolCall)), None)
        tool_call = None
        if stored_call and not (isinstance(item, Task) and item.method in auditor.tasks):
            call = tool_call = self._read(stored_call)
            recorded = RecordedCall(call.name, call.arguments)
        else:
            pairs: Any = _TaskArguments(auditor, item.method, self._read(list(nodes)))
            call, recorded = ToolCall(item.key, item.method), RecordedCall(item.method, pairs)
            with suppress(LookupError, TypeError):
                call = replace(call, arguments=_as_json(dict(pairs)))
        recorded = replace(recorded, approval=self._use_grant(call, f"{suffix} {call.id}"))
        started = _Started(self.step, tool_call, [])
        if judge:
            auditor.calls += 1
            if verdicts := self._judge(suffix, frame, call, recorded):
                started.verdicts = verdicts
                self._objected.append(started)
        self._open.setdefault(suffix, {})[place] = started
        self._record = self._record.starting(place, recorded)

    def _judge(
        self, suffix: str, frame: FrameRecord | None, call: ToolCall, recorded: RecordedCall
    ) -> list[Verdict]:
        def arguments() -> dict[str, Any]:
            if isinstance(recorded.arguments, str):
                return self._auditor.arguments(call)
            return dict(recorded.arguments) if any(map(takes_arguments, rules)) else {}

        if not (rules := self._auditor.rules_for(call.name)):
            return []
        context, memory = None, []
        if any(rule._injector.parameters for rule in rules):
            context, memory = self._read(self._reader.root.context), self._memories(suffix, frame)
        try:
            past = _StoredPast(self._auditor, self._record)
            verdicts = self._auditor.judge(call, arguments, past, context, memory)
        except (LookupError, TypeError, ValueError) as error:
            why = f"its arguments cannot be read: {error}"
            return [Verdict(rule.name, "error", why, call.name, call.id) for rule in rules]
        waits = [work for work in (frame.work if frame else ()) if work.key == call.id]
        is_question = any(getattr(work, "kind", "") == "question" for work in waits)
        asked = recorded.approval or is_question  # A question goes to a person anyway.
        return [verdict for verdict in verdicts if not (verdict.action == "ask" and asked)]

    def _memories(self, suffix: str, frame: FrameRecord | None) -> list[Any]:
        """Return the memories of the flows around a call, outermost first."""
        parts = suffix.split(SEPARATOR)
        lineage = [SEPARATOR.join(parts[: depth + 1]) for depth in range(len(parts))]
        frames = [each for run in lineage for each in self._reader.frames(run)]
        around = (f for f in frames if frame is None or f.via == frame.via[: len(f.via)])
        chains = (_fields(each.data).get("chain") for each in around)
        return [value for c in chains for value in self._read(_fields(c).get("memory")) or ()]

    def _use_grant(self, call: ToolCall, place: str) -> Decision | None:
        """Return the decision that approved these very arguments, and use it up."""
        for grant in self._record.grants:
            if grant.name == call.name and grant.place in ("", place):
                with suppress(ValueError):
                    given, tools = call.args, self._auditor.tools.get(call.name, ())
                    forms = [given, *(tool.shown(given) for tool in tools)]
                    if grant.place and not tools:  # The person also saw defaults that we lack.
                        forms.append(grant.arguments | given)
                    if grant.arguments in forms:
                        grants = tuple(g for g in self._record.grants if g is not grant)
                        self._record = replace(self._record, grants=grants)
                        return grant.decision
        return None

    def _end(self, suffix: str, place: str, frames: list[FrameRecord], emitted: list[Json]) -> None:
        started = self._open[suffix].pop(place)
        if not self._open[suffix]:
            del self._open[suffix]
        outcome = started.outcome
        if started.tool_call and not isinstance(outcome, Done):  # Its flow has written the result.
            results = [r for frame in frames for r in _items(_fields(frame.data).get("results"))]
            for node in (*results, *emitted):
                result = self._read(node) if is_a(node, ToolResult) else None
                if isinstance(result, ToolResult) and result.call_id == started.tool_call.id:
                    cut_off = place.startswith(suffix + SEPARATOR) and outcome is None
                    outcome = Done(replace(result, status="unknown") if cut_off else result)
        status, value = _ending(outcome)
        if status is None:
            started.verdicts = []
        self._record = self._record.ending(place, status, value)


def _ending(outcome: object) -> tuple[CallState | None, Any]:
    """Return a call's status and result. The status is None if the call did not run after all."""
    match outcome:
        case Done(ToolResult(text=text) as result):
            status = status_of(result)
            invalid = result.status is None and text.startswith("InvalidArguments: ")  # in 0.1.0
            return None if status == "not_run" or invalid else status, text
        case Done(value):
            return "done", value
        case Failed(error) if not isinstance(error, OutcomeUnknown | TimedOut):
            return "failed", error
    return "unknown", None


def _codec_for(auditor: Auditor) -> Codec:
    """Return a codec for the library's classes, and for those that the rules' annotations name."""
    hints: list[Any] = [Chain, flows.Turn, ToolCall, ToolResult]
    for rule in auditor.rules:
        hints += [*rule._injector.context_types, *rule._injector.memory_types]
    for task in auditor.tasks.values():
        hints += hints_of(task).values()
    if auditor.machine:
        hints += blueprint(auditor.machine).storable.named
    return Codec._of_types(hints)


def _fields(node: Json) -> dict[str, Json]:
    """Return the fields of a stored object or dict, and none for any other value."""
    fields = records.fields_in(node) if isinstance(node, dict) else None
    return fields if isinstance(fields, dict) else {}


def _items(node: Json) -> list[Json]:
    items = node.get("tuple") if isinstance(node, dict) else node
    return items if isinstance(items, list) else []


def _child_order(suffix: str) -> list[int]:
    return [int(number) for number in suffix.split(SEPARATOR)[1:]]


def _as_json(arguments: dict[str, Any]) -> str:
    from pydantic_core import to_json

    return to_json(arguments, fallback=repr, bytes_mode="base64", inf_nan_mode="strings").decode()
