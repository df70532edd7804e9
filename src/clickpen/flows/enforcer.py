"""Keeps a run's record, and holds each call to the rules of the guardrails around it.

The engine has an `Enforcer` only for a machine with rules. A call is judged and recorded in the
step that starts it, so nothing can come between the two, in any flow of the tree.

A `ToolLoop` brings its calls here itself, since it can send one back to the model. Any other task
of the user's is stopped where the engine starts it. A call's place is the suffix of its run's id,
and then its work id, or a space and the model's id for it.
"""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from clickpen.core import work
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import Blueprint, MachineInfo
from clickpen.core.effects import Log, Publish
from clickpen.core.errors import OutcomeUnknown, TimedOut
from clickpen.core.events import Done, Failed
from clickpen.core.orders import Consult, RequestApproval, RunTask
from clickpen.core.questions import UserAnswer
from clickpen.core.record import CallState, Grant, Record, RecordedCall, Verdict
from clickpen.core.snapshot import SEPARATOR, Frame, lineage, root_of
from clickpen.core.typecheck import is_model
from clickpen.core.updates import Emitted
from clickpen.flows.past import Past, record_of, user_texts
from clickpen.flows.protocol import RuleBlocked
from clickpen.flows.rule import Rule
from clickpen.flows.task_kinds import first_of, kind_of, own_tasks, tools_of
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.toolset import error_result
from clickpen.flows.turn import Turn
from clickpen.flows.verdicts import Blocked
from clickpen.functions import InvalidArguments
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, ToolResult, User
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.core.step_state import StepState, WorkingFrame

_SEVERITY = {"ask": 1, "send_back": 2, "error": 2, "block": 3}


class Candidate(NamedTuple):
    """A call that is about to start. A task of the user's own has no `tool`."""

    call: ToolCall
    tool: Tool | None
    recorded: RecordedCall
    place: str = ""  # set for the call of a `ToolLoop`

    def arguments(self) -> dict[str, Any]:
        """Return a fresh copy for each rule, or raise `InvalidArguments`."""
        if self.tool:
            values = self.tool.validate(self.call.arguments)
            for name, value in values.items():  # NaN passes any limit, and so does a sum with it.
                if _has_nan(value) and value is not self.tool.defaults.get(name):
                    raise InvalidArguments(
                        f"{self.tool.name} did not run. {name}: it is not a number"
                    )
            return values
        pairs = self.recorded.arguments
        return self.call.args if isinstance(pairs, str) else dict(pairs)


class Ruling(NamedTuple):
    """The objections to one call. The gravest decides."""

    verdicts: list[Verdict]

    @property
    def gravest(self) -> list[Verdict]:
        severity = max(_SEVERITY[verdict.action] for verdict in self.verdicts)
        return [verdict for verdict in self.verdicts if _SEVERITY[verdict.action] == severity]

    @property
    def action(self) -> str:
        return self.gravest[0].action

    @property
    def reason(self) -> str:
        """The words for a person who is asked, or for the model whose call is sent back."""
        if self.action == "ask":
            return "; ".join(f"{v.rule}: {v.reason}" if v.reason else v.rule for v in self.gravest)
        failed = "the rule {0.rule} failed, so the call was stopped: {0.reason}".format
        return " ".join(failed(v) if v.action == "error" else v.reason for v in self.gravest)


def call_parameters(flows: Iterable[MachineInfo]) -> dict[str, list[Collection[str]]]:
    """Return the parameters of each tool and task that a rule could be about, by its name."""
    found: dict[str, list[Collection[str]]] = {}
    for flow in flows:
        for name, tool in tools_of(flow).items():
            if _is_tool_loop(flow) or not hasattr(tool, "flow"):  # A child is no task.
                found.setdefault(name, []).append(tool._parameter_names())
        for name, signature in own_tasks(flow).items():
            found.setdefault(name, []).append(list(signature.parameters))
    return found


class Enforcer:
    def __init__(self, plan: Blueprint) -> None:
        flows = plan.machines.values()
        self._tools = {flow: tools_of(flow) for flow in flows}
        self._tasks = {flow: own_tasks(flow) for flow in flows}
        self._named: dict[str, list[Tool]] = {name: [] for name in call_parameters(flows)}
        for tools in self._tools.values():
            for name, tool in tools.items():
                self._named.setdefault(name, []).append(tool)
        self._takes_turns = any(flow.is_a("Conversation") for flow in flows)

    def past(self, record: Record | None, allowed: Sequence[RecordedCall] = ()) -> Past:
        return Past(record, self._named, allowed, strict=True)

    # The methods in this group are for `ToolLoop` and `Conversation`.

    def candidate(self, run: StepState, call: ToolCall, tool: Tool) -> Candidate:
        recorded = RecordedCall(call.name, call.arguments)
        return self._with_grant(run, Candidate(call, tool, recorded, _call_place(run, call.id)))

    def clear(self, run: StepState, turn: Turn, tools: Mapping[str, Tool]) -> Turn | RuleBlocked:
        """Judge a reply's calls in order, as if each that is allowed had gone ahead.

        Return the turn in which they are sent back or held, or else the request to end the run.
        """
        flow, allowed = run.flow, list[RecordedCall]()
        waiting = {call.id: call for call in turn.allowed} | turn.pending
        for id in (call.id for call in turn.reply.message.calls if call.id in waiting):
            candidate = self.candidate(run, waiting[id], tools[waiting[id].name])
            try:
                ruling = self.judge(run, flow, candidate, allowed, turn.chain)
            except InvalidArguments as error:
                if id not in turn.held:  # A person who is asked can still mend it.
                    turn = turn.having([error_result(id, error)])
                continue
            if ruling is None:
                if id not in turn.held:
                    allowed.append(replace(candidate.recorded, status="allowed"))
                continue
            self.publish(run, flow, ruling)
            if ruling.action == "block":
                return RuleBlocked(ruling.gravest[0].rule, ruling.reason)
            if ruling.action == "ask":
                turn = turn._holding(waiting[id], ruling.reason)
            elif id in turn.edits:  # The model has not seen the arguments that were judged.
                edited = f"with the arguments {waiting[id].arguments}: {ruling.reason}"
                turn = turn.not_run({id: edited})
            else:
                turn = turn.not_run({id: ruling.reason})
        return turn

    def admits(self, run: StepState, call: ToolCall, tool: Tool, chain: Chain) -> bool:
        """Judge a call again as it starts, and record it. If a rule objects, `clear` says how."""
        candidate = self.candidate(run, call, tool)
        with suppress(InvalidArguments):
            if self.judge(run, run.flow, candidate, (), chain) is None:
                self.start(run, run.flow, candidate, chain)
                return True
        return False

    def judge(
        self,
        run: StepState,
        flow: WorkingFrame,
        candidate: Candidate,
        allowed: Sequence[RecordedCall] = (),
        chain: Chain | None = None,
    ) -> Ruling | None:
        """Return the objections that stand, or raise `InvalidArguments` if no rule can judge."""
        rules = self.rules_around(run, flow)
        verdicts = self.verdicts(run, flow, rules, candidate, allowed, chain)
        return Ruling(verdicts) if verdicts else None

    def verdicts(
        self,
        run: StepState,
        flow: WorkingFrame,
        rules: Iterable[Rule],
        candidate: Candidate,
        allowed: Sequence[RecordedCall],
        chain: Chain | None,
    ) -> list[Verdict]:
        past = self.past(self._record(run), allowed)
        covering = (rule for rule in rules if rule.covers(candidate.call.name))
        found = (
            self.verdict(run, flow, r, candidate, self.past_for(r, past), chain) for r in covering
        )
        return list(filter(None, found))

    def verdict(
        self,
        run: StepState,
        flow: WorkingFrame,
        rule: Rule,
        candidate: Candidate,
        past: Past,
        chain: Chain | None,
    ) -> Verdict | None:
        """Return one rule's objection, unless it asks for an approval that the call has."""
        memory = _memories(run, flow, chain)
        call, failed = candidate.call, partial(self.on_rule_error, run, flow, rule, candidate.call)
        found = rule.judge(call, candidate.arguments(), past, run.context, memory, failed)
        return None if found and found.action == "ask" and candidate.recorded.approval else found

    def on_rule_error(
        self, run: StepState, flow: WorkingFrame, rule: Rule, call: ToolCall, error: Exception
    ) -> None:
        run.effects.append(Log(f"the rule {rule.name} failed on {call.name}", error))

    def past_for(self, rule: Rule, past: Past) -> Past:
        """The explorer overrides this, to see what each rule reads."""
        return past

    def rules_around(self, run: StepState, flow: WorkingFrame) -> list[Rule]:
        outer = [run.blueprint.machines[name] for name in run.before.enclosing]
        guards = (info.machine for info in (*outer, *(f.info for f in run.flows[: flow.depth])))
        return list(
            dict.fromkeys(r for guard in guards for r in getattr(guard, "_guard_rules", ()))
        )

    def publish(self, run: StepState, flow: WorkingFrame, ruling: Ruling) -> None:
        """Emit the verdicts. They bypass the gates, so no flow can hide them."""
        run.effects += [Publish(Emitted(v, flow.place.path), ()) for v in ruling.verdicts]

    def start(
        self, run: StepState, flow: WorkingFrame, candidate: Candidate, chain: Chain | None = None
    ) -> None:
        record = self._record(run)
        if used := self._grant(record, candidate):
            record = replace(record, grants=tuple(g for g in record.grants if g is not used))
        run.record = record.starting(
            candidate.place or _work_place(run, run.counter + 1), candidate.recorded
        )

    def end_call(self, run: StepState, result: ToolResult, status: CallState | None = None) -> None:
        if result.status != "not_run":
            status = status or result.status or ("failed" if result.error else "done")
        run.record = self._record(run).ending(_call_place(run, result.call_id), status, result.text)

    def end_reply(self, run: StepState) -> None:
        """Forget the unused approvals of a reply's calls. Any that still runs was cut off."""
        record, prefix = self._record(run), _call_place(run, "")
        for place in [place for place in record.running if place.startswith(prefix)]:
            record = record.ending(place, "unknown")
        if any(grant.place.startswith(prefix) for grant in record.grants):
            grants = tuple(grant for grant in record.grants if not grant.place.startswith(prefix))
            record = replace(record, grants=grants)
        run.record = record

    def say(self, run: StepState, *texts: str) -> None:
        run.record = self._record(run).saying(*texts)

    # The engine calls the methods in this group.

    def on_begin(self, run: StepState, input: object) -> None:
        texts = [input] if isinstance(input, str) else []
        run.record = Record().saying(*(user_texts(input) if isinstance(input, Chain) else texts))

    def on_message(self, run: StepState, message: object) -> None:
        """Take text from outside as the user's. A `Conversation` says itself what it has taken."""
        if isinstance(message, str | User) and not self._takes_turns:
            self.say(run, message if isinstance(message, str) else message.text)

    def allows_task(self, run: StepState, flow: WorkingFrame, action: RunTask) -> bool:
        """Judge a task, and record it if it may start. Its work id will be the next one."""
        if (candidate := self._task_candidate(run, action)) is None:
            return True
        key = action.method.__name__ if action.key is None else action.key
        try:
            ruling = self.judge(run, flow, candidate)
        except InvalidArguments as error:
            flow.queue.append(Failed(error, key))
            return False
        if ruling is None:
            self.start(run, flow, candidate)
            return True
        self.publish(run, flow, ruling)
        if ruling.action == "ask":
            self._hold_task(run, flow, replace(action, key=key), candidate, ruling.reason)
        elif ruling.action == "block":
            blocked = RuleBlocked(ruling.gravest[0].rule, ruling.reason)
            work.perform(run, flow, Consult(blocked, key, "machine"))
        else:
            flow.queue.append(Failed(Blocked("tool", ruling.reason), key))
        return False

    def on_work_end(self, run: StepState, id: int, outcome: Done | Failed | None) -> None:
        """Record the end of a task. It has no outcome if it was cancelled."""
        record, place = self._record(run), _work_place(run, id)
        status: CallState | None = "unknown"
        match outcome:
            case Done(ToolResult(text=result) as value):
                ended = value.status or ("failed" if value.error else "done")
                status = None if ended == "not_run" else ended
            case Done(result):
                status = "done"
            case Failed(error) if not isinstance(error, OutcomeUnknown | TimedOut):
                status, result = "failed", error
            case _:
                result = None
        if place in record.held:
            record = replace(record, held={p: t for p, t in record.held.items() if p != place})
        run.record = record.ending(place, status, result)

    def on_flow_end(self, run: StepState, flow: WorkingFrame) -> None:
        if _is_tool_loop(flow.info):
            self.end_reply(run)

    def takes_decision(
        self, run: StepState, flow: WorkingFrame, id: int, request: object, decision: object
    ) -> bool:
        """Note a decision or an answer. Return True if it was about a task that a rule held."""
        if isinstance(decision, UserAnswer) and not decision.declined:
            value = decision.value
            self.say(run, value if isinstance(value, str) else json.dumps(value))
        if not (isinstance(request, Approval) and isinstance(decision, Decision)):
            return False
        record = self._record(run)
        held = record.held.get(_work_place(run, id))
        edited = decision.arguments not in (None, request.arguments)
        if decision.approved and request.name in self._named and not (held and edited):
            place = _call_place(run, request.key) if _is_tool_loop(flow.info) else ""
            arguments = decision.arguments if edited else request.arguments
            grant = Grant(request.name, arguments or {}, replace(decision, id=""), place)
            others = (other for other in record.grants if not place or other.place != place)
            run.record = replace(record, grants=(*others, grant))
        if held is None:
            return False
        self.on_work_end(run, id, None)
        if decision.approved and not edited:
            module, method, *rest = held
            work.perform(
                run, flow, RunTask(getattr(run.blueprint.machines[module].machine, method), *rest)
            )
            record = self._record(run)  # If a rule has stopped it after all, the approval lapses.
            run.record = replace(record, grants=tuple(g for g in record.grants if g is not grant))
        else:
            why = f"denied by {decision.by or 'a person'}: {decision.why}".rstrip(": ")
            why = "a task's arguments cannot be edited" if decision.approved else why
            flow.queue.append(Failed(Blocked("tool", why), request.key))
        return True

    def _task_candidate(self, run: StepState, action: RunTask) -> Candidate | None:
        """Return a task as a call, unless it is the library's own or is already recorded."""
        info, method = run.blueprint.task(action.method)
        if kind_of(info, method, action.args) == "tool":
            call: ToolCall = first_of(ToolCall, action.args)
            if _call_place(run, call.id) in self._record(run).running:
                return None
            recorded = RecordedCall(call.name, call.arguments)
            return self._with_grant(
                run, Candidate(call, self._tools[info].get(call.name), recorded)
            )
        if (signature := self._tasks[info].get(method)) is None:
            return None
        bound = signature.bind(*action.args)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            run.blueprint.storable.require(value, f"{name!r} of the task {method}")
        call = ToolCall(action.key or method, method, _as_json(bound))
        recorded = RecordedCall(method, tuple(bound.arguments.items()))
        return self._with_grant(run, Candidate(call, None, recorded))

    def _hold_task(
        self, run: StepState, flow: WorkingFrame, action: RunTask, candidate: Candidate, why: str
    ) -> None:
        info, method = run.blueprint.task(action.method)
        rest = [getattr(action, name) for name in RunTask.__match_args__[1:]]
        record, place = self._record(run), _work_place(run, run.counter + 1)
        run.record = replace(record, held=record.held | {place: (info.name, method, *rest)})
        name, arguments = candidate.call.name, candidate.call.args
        work.perform(
            run, flow, RequestApproval(name, arguments, why, action.key or "", action.scope)
        )

    def _with_grant(self, run: StepState, candidate: Candidate) -> Candidate:
        if grant := self._grant(self._record(run), candidate):
            return candidate._replace(recorded=replace(candidate.recorded, approval=grant.decision))
        return candidate

    def _grant(self, record: Record, candidate: Candidate) -> Grant | None:
        """Return the approval of these very arguments, if there is one that no call has used."""
        for grant in record.grants:
            if (grant.name, grant.place) == (candidate.call.name, candidate.place):
                with suppress(ValueError):
                    given = candidate.call.args
                    if grant.arguments in (given, candidate.tool and candidate.tool.shown(given)):
                        return grant
        return None

    def _record(self, run: StepState) -> Record:
        if run.record is None:
            if run.tree is None and run.before.enclosing:
                raise RuntimeError("rules need the whole run's record: give `step` its `tree`")
            run.record = _record_from_chains(run)
        return run.record


def _has_nan(value: object) -> bool:
    if isinstance(value, str | int | None):
        return False
    if isinstance(value, float):
        return math.isnan(value)
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, dict) or is_model(type(value)):
        value = list(dict(value).values())  # type: ignore[call-overload]
    return isinstance(value, list | tuple | set | frozenset) and any(map(_has_nan, value))


def _is_tool_loop(flow: MachineInfo) -> bool:
    return isinstance(flow.machine, ToolLoop)


def _suffix(id: str) -> str:
    return id.removeprefix(root_of(id))


def _call_place(run: StepState, id: str) -> str:
    return f"{_suffix(run.id)} {id}"


def _work_place(run: StepState, id: int) -> str:
    return f"{_suffix(run.id)}{SEPARATOR}{id}"


def _as_json(bound: inspect.BoundArguments) -> str:
    from pydantic_core import to_json

    options: dict[str, Any] = {"bytes_mode": "base64", "inf_nan_mode": "strings"}
    return to_json(bound.arguments, fallback=repr, **options).decode()


def _chains(frames: Sequence[Frame]) -> Iterator[Chain]:
    chains = (getattr(frame.data, "chain", None) for frame in frames)
    return (chain for chain in chains if isinstance(chain, Chain))


def _memories(run: StepState, flow: WorkingFrame, own: Chain | None) -> Iterator[Any]:
    """Yield the memories of the flows around a call, outermost first, so that the nearest wins."""
    for id in reversed(lineage(run.id)[1:]):
        if parent := (run.tree or {}).get(id):
            yield from (value for chain in _chains(parent.frames) for value in chain.memory)
    yield from (value for chain in _chains(run.flows[: flow.depth + 1]) for value in chain.memory)
    yield from own.memory if own is not None else ()


def _record_from_chains(run: StepState) -> Record:
    """Begin the record of a run that had no rules until a deploy. Its chains are all it has."""
    stacks: dict[str, Sequence[Frame]] = {id: each.frames for id, each in (run.tree or {}).items()}
    record: Record | None = None
    for id, frames in (stacks | {run.id: run.flows}).items():
        messages = list(max(_chains(frames), key=len, default=()))
        turns = [frame.data for frame in frames if isinstance(frame.data, Turn)]
        results = [result for turn in turns if turn.chain.open_calls for result in turn.results]
        record = record_of([*messages, *results], record)
        for call in (call for turn in turns for call in turn.running):
            place = f"{_suffix(id)} {call.id}"
            record = record.starting(place, RecordedCall(call.name, call.arguments))
    return record or Record()
