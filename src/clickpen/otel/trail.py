"""A family's effects, read as spans: one for each flow, and under it one for each stay in a state.

Effects are seen as they are carried out, so with a store a span shows only what was committed. The
step knows nothing of spans. A flow is told by its run and the length of its path, since a run's
flows are a stack. No effect marks a delegate's end: its parent's next event does, or the snapshot.
A flow that was under way when this process took the run gets its span with its first effect here.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from clickpen.core import effects
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Stopped, Suspended, kinds
from clickpen.core.events import Call, Done, Dropped, Enter, Failed, Internal, state_name
from clickpen.core.family import Deed, Family
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.snapshot import Snapshot, parent_of
from clickpen.core.updates import Emitted, Retrying, Transition
from clickpen.flows.conversation import Conversation
from clickpen.llm.messages import ToolCall
from clickpen.llm.model import Model
from clickpen.llm.output import represent
from clickpen.otel import genai
from clickpen.otel.spans import Spans, encodable
from clickpen.runtime.logs import about, log
from clickpen.threads import invoke

_W3C = TraceContextTextMapPropagator()


class Work(NamedTuple):
    """What the model calls and tools of a task take from it."""

    attributes: dict[str, Any]
    call: ToolCall | None = None


WORK: ContextVar[Work] = ContextVar("clickpen.work", default=Work({}))  # noqa: B039


@dataclass(slots=True)
class _Flow:
    path: tuple[str, ...]
    span: Span
    attributes: dict[str, Any]  # that all spans inside it share
    tool: Span | None  # around its own, if a model called it
    stay: Span | None = None  # in its present state
    calls: dict[str, ToolCall] = field(default_factory=dict)  # that it has emitted there

    @property
    def current(self) -> Span:
        return self.stay or self.span


class Trail:
    def __init__(self, spans: Spans, family: Family, origin: str | None) -> None:
        self._spans, self._family = spans, family
        self._members = blueprint(family.machine).members
        # A stored run goes on in its own trace, and not in that of whoever happened to wake it.
        carrier = {"traceparent": origin or ""}
        self._parent = context.get_current() if origin is None else _W3C.extract(carrier, Context())
        self._runs: dict[str, list[_Flow]] = {}
        self._tasks: dict[int, tuple[Span, dict[str, Any]]] = {}  # by the id() of the effect

    def origin(self) -> str:
        carrier: dict[str, str] = {}
        with self._guarded():
            root = self._open(self._family.root, (), self._family.machine, resumed=False)
            _W3C.inject(carrier, trace.set_span_in_context(root.span))
        return carrier.get("traceparent", "")

    def follow(self, deeds: Sequence[Deed]) -> None:
        with self._guarded():
            for at, (run, effect) in enumerate(deeds, 1):
                self._take(run, effect)
                if at == len(deeds) or deeds[at][0] is not run:  # the end of a step
                    self._close(run.id, len(run.frames), "stopped")

    def perform(self, effect: effects.StartTask) -> Callable[[], Awaitable[Any]]:
        parent, attributes = self._tasks.pop(id(effect), (trace.INVALID_SPAN, {}))
        call = next((each for each in effect.args if isinstance(each, ToolCall)), None)

        async def work() -> Any:
            WORK.set(Work(attributes, call))
            with trace.use_span(parent, record_exception=False, set_status_on_exception=False):
                if effect.method.__module__.startswith("clickpen.flows."):  # a model call or a tool
                    return await invoke(effect.method, *effect.args)
                own = attributes | {"clickpen.attempt": effect.attempt}
                span = self._spans.start(f"task {effect.method.__name__}", None, own)
                with self._spans.around(span, Exception):  # to leave a state is no error
                    return await invoke(effect.method, *effect.args)

        return work

    def leave(self, why: str) -> None:
        with self._guarded():
            for run in reversed(list(self._runs)):
                self._close(run, 0, why)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A sampler that raises must not leave a run hanging."""
        try:
            yield
        except Exception:
            log.exception("a span was lost", extra=about(self._family.id))

    def _take(self, run: Snapshot, effect: effects.Effect) -> None:
        match effect:
            case Transition():
                self._move(run, effect)
            case effects.StartTask(place=place, at=(machine, state)):
                flow = self._flow(run, place.path, machine, state)
                self._tasks[id(effect)] = flow.current, flow.attributes
            case effects.Publish(update):
                self._note(run, update)
            case effects.End(outcome) | effects.Fall(outcome):
                if isinstance(effect, effects.End) and run.id == self._family.id:
                    self._flow(run, ())  # it may have been woken only to be stopped
                self._close(run.id, 1, "stopped")
                self._close(run.id, 0, outcome)

    def _move(self, run: Snapshot, move: Transition) -> None:
        event, depth = move._event, _depth(run, move.path)
        if event is None:
            flows = self._runs.get(run.id, [])
            if len(flows) > depth and not flows[depth].stay and not move.path:
                flow = flows[depth]  # which `origin` has begun
            else:
                self._close(run.id, depth, "stopped")
                flow = self._open(
                    run, move.path, self._machine(run, move.path, move.machine), False
                )
        else:
            inner = self._runs.get(run.id, [])[depth + 1 : depth + 2]
            if (
                isinstance(event, Done | Failed | Dropped)
                and inner
                and inner[0].path[-1] == event.key
            ):
                self._close(run.id, depth + 2, "stopped")
                self._close(run.id, depth + 1, "stopped" if isinstance(event, Dropped) else event)
            flow = self._flow(run, move.path, move.machine, move.source)
        name = move.event if self._spans.content else _without_words(move.event)
        if move.target is not None and (event is None or move.target != move.source):
            self._enter(flow, move.target, name)
        elif not (event is None or isinstance(event, Done | Enter | Internal) or _consults(event)):
            flow.current.add_event("event", {"clickpen.event": encodable(name)})

    def _note(self, run: Snapshot, update: object) -> None:
        match update:
            case Emitted(ToolCall() as call, path):
                self._flow(run, path).calls[call.id] = call
            case Retrying(error, path=path, wait=wait):
                told: dict[str, Any] = {"error.type": kinds(error)[0], "clickpen.wait": wait}
                self._flow(run, path).current.add_event("retrying", told)
            case Approval(id=id, name=name, path=path):
                asked = {"clickpen.approval.id": id, "clickpen.approval.name": encodable(name)}
                self._flow(run, path).current.add_event("approval", asked)
            case Decision(approved, id=id):
                flows = self._runs.get(run.id) or [self._flow(run, run.frames[0].place.path)]
                decided: dict[str, Any] = {"clickpen.approval.id": id}
                decided["clickpen.approval.approved"] = approved
                flows[-1].span.add_event("decision", decided)

    def _flow(
        self, run: Snapshot, path: tuple[str, ...], label: str | None = None, state: Any = None
    ) -> _Flow:
        """The flow at this path. Its label and state are needed only if it has no span yet."""
        flows, depth = self._runs.get(run.id, []), _depth(run, path)
        if depth < len(flows):
            return flows[depth]
        flow = self._open(run, path, self._machine(run, path, label), resumed=True)
        if state is None and depth < len(run.frames):
            state = run.frames[depth].state
        if state is not None:
            self._enter(flow, state, None)
        return flow

    def _machine(self, run: Snapshot, path: tuple[str, ...], label: str | None) -> AnyMachine:
        """A delegate that has ended within its step is no longer in the snapshot."""
        members = self._members
        found = [members[each.place.flow] for each in run.frames if each.place.path == path]
        found += [each for each in members.values() if each.label == label] if not found else []
        return found[0].machine if found else self._family.machine

    def _open(
        self, run: Snapshot, path: tuple[str, ...], machine: AnyMachine, resumed: bool
    ) -> _Flow:
        spans, name, parent, tool = self._spans, type(machine).__name__, self._parent, None
        shared = {"clickpen.run.id": run.id, "gen_ai.agent.name": name}
        if isinstance(self._family.machine, Conversation):
            shared["gen_ai.conversation.id"] = self._family.id
        if outer := self._outer(run, path):
            parent = trace.set_span_in_context(outer.current)
            if call := outer.calls.pop(path[-1], None):
                called = outer.attributes | genai.of_call(call, spans.content)
                tool = spans.start(f"execute_tool {call.name}", parent, called)
                parent = trace.set_span_in_context(tool)
        has_model = any(isinstance(value, Model) for value in vars(machine).values())
        operation = "invoke_agent" if has_model else "invoke_workflow"
        own = {
            "gen_ai.operation.name": operation,
            "clickpen.path": list(map(encodable, path)) or None,
            "clickpen.resumed": resumed or None,
        }
        flow = _Flow(path, spans.start(f"{operation} {name}", parent, shared | own), shared, tool)
        self._runs.setdefault(run.id, []).append(flow)
        return flow

    def _outer(self, run: Snapshot, path: tuple[str, ...]) -> _Flow | None:
        if _depth(run, path):
            return self._flow(run, path[:-1])
        if not path:
            return None
        # With a store, the family may be some steps ahead of the effects, and the parent gone.
        if parent := self._family.runs.get(parent_of(run.id)):
            return self._flow(parent, path[:-1])
        outer = [f for f in self._runs.get(parent_of(run.id), ()) if f.path == path[:-1]]
        return outer[0] if outer else self._flow(self._family.root, ())

    def _enter(self, flow: _Flow, state: Any, event: str | None) -> None:
        if flow.stay:
            flow.stay.end()
        kind = _kind(state)
        own = {"clickpen.state": state_name(state) if self._spans.content else kind}
        attributes = flow.attributes | own | {"clickpen.event": event}
        parent = trace.set_span_in_context(flow.span)
        flow.stay, flow.calls = self._spans.start(f"state {kind}", parent, attributes), {}

    def _close(self, run: str, keep: int, outcome: Done | Failed | str) -> None:
        """End a run's innermost flows, until this many are left."""
        flows = self._runs.get(run, [])
        while len(flows) > keep:
            self._end(flows.pop(), outcome)
        if not flows:
            self._runs.pop(run, None)

    def _end(self, flow: _Flow, outcome: Done | Failed | str) -> None:
        error = outcome.error if isinstance(outcome, Failed) else None
        error = error.error if isinstance(error, Suspended) else error
        if isinstance(error, Stopped):
            outcome, error = "stopped", None
        how = outcome if isinstance(outcome, str) else "failed" if error else "done"
        flow.span.set_attribute("clickpen.outcome", how)
        if flow.tool and self._spans.content and isinstance(outcome, Done):
            result = outcome.value.output if isinstance(outcome.value, HasOutput) else outcome.value
            flow.tool.set_attribute("gen_ai.tool.call.result", encodable(represent(result)))
        for span in filter(None, (flow.stay, flow.span, flow.tool)):
            if error:
                self._spans.blame(span, error)
            span.end()


def _depth(run: Snapshot, path: tuple[str, ...]) -> int:
    return len(path) - len(run.frames[0].place.path)


def _consults(event: object) -> bool:
    return isinstance(event, Call) and event.caller.consults


def _kind(state: object) -> str:
    """A state's name, without the values that a state such as `Paying(card)` holds."""
    if isinstance(state, tuple):
        return f"({', '.join(map(_kind, state))})" if type(state) is tuple else type(state).__name__
    return state_name(state) if isinstance(state, str | int | Enum | type) else type(state).__name__


def _without_words(event: str) -> str:
    """An event's name shows a message of one word, and that may be all that a user has said."""
    kind, quoted, _ = event.partition("('")
    return f"{kind}(str)" if quoted else event
