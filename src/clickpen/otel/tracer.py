"""Makes the spans of model calls, tools, tasks, flows and states.

Spans of flows and states are made from effects as they are carried out. So the engine knows nothing
of spans, and with a store a span shows only what was committed. A run's flows form a stack, so the
run and the length of a path identify a flow. No effect marks a delegate's end: its parent's next
event or the snapshot shows it. A resumed flow gets its span at its first effect in this process.
"""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from clickpen.core import effects
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Stopped, Suspended, class_names, format_error
from clickpen.core.events import Done, Dropped, Enter, Failed, Internal, state_name
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.record import Verdict
from clickpen.core.routing import is_consultation
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.snapshot import Snapshot, parent_of
from clickpen.core.updates import Emitted, Retrying, Transition
from clickpen.flows.conversation import conversation_path
from clickpen.flows.protocol import Outcome, marked_kind
from clickpen.flows.team import Speaker, Team
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Reply, ToolCall, ToolResult
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema, represent
from clickpen.llm.text import with_labels
from clickpen.llm.tools import COLLECTED, Tool
from clickpen.otel import genai
from clickpen.otel.genai import encodable
from clickpen.runtime.logs import log, log_fields
from clickpen.threads import invoke

T = TypeVar("T")

_W3C = TraceContextTextMapPropagator()


class TaskContext(NamedTuple):
    """The attributes and tool call that a task passes to the spans of its requests and tools."""

    attributes: dict[str, Any]
    call: ToolCall | None = None


_CURRENT_TASK: ContextVar[TaskContext] = ContextVar("clickpen.work", default=TaskContext({}))  # noqa: B039


class OtelTracer:
    """Implements `clickpen.tracing.Tracer`."""

    def __init__(self, provider: TracerProvider | None, content: bool) -> None:
        self._tracer = trace.get_tracer("clickpen", version("clickpen"), provider)
        self.content = content

    def run_tracer(self, tree: RunTree, origin: str | None) -> RunSpans:
        return RunSpans(self, tree, origin)

    async def request(
        self,
        model: Model,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        on_text: OnText,
    ) -> Reply:
        attributes = genai.model_attributes(model)
        attributes |= {"gen_ai.operation.name": "chat", "gen_ai.output.type": schema and "json"}
        attributes["clickpen.request.tools"] = [encodable(tool.name) for tool in tools] or None
        name = f"chat {attributes['gen_ai.request.model']}"
        attributes = _CURRENT_TASK.get().attributes | attributes
        with self.activate(self.start(name, None, attributes, SpanKind.CLIENT)) as span:
            if content := self.content and span.is_recording():
                span.set_attributes(genai.chain_attributes(chain))
            reply = await model.request(chain, tools, schema, on_text)
            span.set_attributes(genai.reply_attributes(model, reply, content))
            return reply

    def responding(self, id: str) -> None:
        trace.get_current_span().set_attribute("gen_ai.response.id", encodable(id))

    async def tool(self, name: str, arguments: str, work: Callable[[], Awaitable[T]]) -> T:
        current = _CURRENT_TASK.get()
        id = current.call.id if current.call and current.call.name == name else ""
        call = ToolCall(id, name, arguments)
        attributes = current.attributes | genai.call_attributes(call, self.content)
        with self.activate(self.start(f"execute_tool {name}", None, attributes)) as span:
            result = await work()
            text = encodable(_result_text(result))
            if isinstance(result, ToolResult) and result.error:  # Hooks have replaced the error.
                span.set_attribute("error.type", "tool_error")
                span.set_status(StatusCode.ERROR, text if self.content else None)
            elif self.content:
                span.set_attribute("gen_ai.tool.call.result", text)
            return result

    def start(
        self,
        name: str,
        parent: Context | None,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Start a span, by default under the current span. None attributes are left out."""
        return self._tracer.start_span(encodable(name), parent, kind, _given(attributes))

    @contextmanager
    def activate(self, span: Span, failures: type[BaseException] = BaseException) -> Iterator[Span]:
        """Make a span current for the block, record the block's failure, and end the span."""
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except failures as error:
                self.record_error(span, error)
                raise

    def record_error(self, span: Span, error: BaseException) -> None:
        """Mark a span as failed. An error's text can quote any message, so it counts as content."""
        kind, with_text = class_names(error)[0], self.content and span.is_recording()
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, encodable(format_error(error)) if with_text else None)
        if with_text:
            stack = encodable("".join(traceback.format_exception(error)))
            span.add_event("exception", {"exception.type": kind, "exception.stacktrace": stack})


@dataclass(slots=True)
class _FlowSpans:
    path: tuple[str, ...]
    span: Span
    attributes: dict[str, Any]  # shared by all spans inside the flow
    tool_span: Span | None  # encloses `span`, if a model called the flow as a tool
    is_team: bool
    state_span: Span | None = None
    calls: dict[str, ToolCall] = field(default_factory=dict)  # emitted in the current state

    @property
    def current(self) -> Span:
        return self.state_span or self.span


class RunSpans:
    """Implements `clickpen.tracing.RunTracer`."""

    def __init__(self, tracer: OtelTracer, tree: RunTree, origin: str | None) -> None:
        self._tracer, self._tree = tracer, tree
        self._machines = blueprint(tree.machine).machines
        # A stored run continues its own trace, not the trace of the caller that woke it.
        carrier = {"traceparent": origin or ""}
        self._parent = context.get_current() if origin is None else _W3C.extract(carrier, Context())
        self._runs: dict[str, list[_FlowSpans]] = {}
        self._tasks: dict[int, tuple[Span, dict[str, Any]]] = {}  # The key is id(effect).

    def origin(self) -> str:
        carrier: dict[str, str] = {}
        with self._logging_errors():
            root = self._start_flow(self._tree.root, (), self._tree.machine, resumed=False)
            _W3C.inject(carrier, trace.set_span_in_context(root.span))
        return carrier.get("traceparent", "")

    def record(self, run_effects: Sequence[RunEffect]) -> None:
        with self._logging_errors():
            for index, (run, effect) in enumerate(run_effects, 1):
                self._on_effect(run, effect)
                ends_step = index == len(run_effects) or run_effects[index][0] is not run
                if ends_step:
                    self._end_flows(run.id, len(run.frames), "stopped")

    def perform(self, effect: effects.StartTask) -> Callable[[], Awaitable[Any]]:
        parent, attributes = self._tasks.pop(id(effect), (trace.INVALID_SPAN, {}))
        call = next((arg for arg in effect.args if isinstance(arg, ToolCall)), None)

        async def traced() -> Any:
            _CURRENT_TASK.set(TaskContext(attributes, call))
            with trace.use_span(parent, record_exception=False, set_status_on_exception=False):
                if marked_kind(effect.method):  # Its model call or tool makes the span.
                    return await invoke(effect.method, *effect.args)
                own = attributes | {"clickpen.attempt": effect.attempt}
                span = self._tracer.start(f"task {effect.method.__name__}", None, own)
                with self._tracer.activate(span, Exception):  # Cancellation is no error.
                    return await invoke(effect.method, *effect.args)

        return traced

    def leave(self, why: str) -> None:
        with self._logging_errors():
            for run in reversed(list(self._runs)):
                self._end_flows(run, 0, why)

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """Log and swallow errors, so that a sampler that raises cannot hang a run."""
        try:
            yield
        except Exception:
            log.exception("a span was lost", extra=log_fields(self._tree.id))

    def _on_effect(self, run: Snapshot, effect: effects.Effect) -> None:
        match effect:
            case Transition():
                self._on_transition(run, effect)
            case effects.StartTask(place=place, at=(machine, state)):
                flow = self._flow(run, place.path, machine, state)
                self._tasks[id(effect)] = flow.current, flow.attributes
            case effects.Publish(update):
                self._on_update(run, update)
            case effects.End(outcome) | effects.Fall(outcome):
                if isinstance(effect, effects.End) and run.id == self._tree.id:
                    self._flow(run, ())  # A run that is woken only to stop has no span yet.
                self._end_flows(run.id, 1, "stopped")
                self._end_flows(run.id, 0, outcome)

    def _on_transition(self, run: Snapshot, transition: Transition) -> None:
        event, path = transition._event, transition.path
        source, target = transition.source, transition.target
        flows, depth = self._runs.get(run.id, []), _depth(run, path)
        if event is not None:
            inner = flows[depth + 1].path[-1] if len(flows) > depth + 1 else None
            if isinstance(event, Done | Failed | Dropped) and event.key == inner:
                outcome = "stopped" if isinstance(event, Dropped) else event
                self._end_flows(run.id, depth + 2, "stopped")
                self._end_flows(run.id, depth + 1, outcome)
            flow = self._flow(run, path, transition.machine, source)
        elif len(flows) > depth and not flows[depth].state_span and not path:
            flow = flows[depth]  # `origin` has started this span.
        else:
            self._end_flows(run.id, depth, "stopped")
            machine = self._machine(run, path, transition.machine)
            flow = self._start_flow(run, path, machine, resumed=False)
        name = transition.event
        if not self._tracer.content and "('" in name:  # A one-word message may be a user's text.
            name = name.partition("('")[0] + "(str)"
        routine = isinstance(event, Done | Enter | Internal | None) or is_consultation(event)
        if target is not None and (event is None or target != source):
            self._enter_state(flow, target, name)
        elif not routine:
            flow.current.add_event("event", {"clickpen.event": encodable(name)})

    def _on_update(self, run: Snapshot, update: object) -> None:
        match update:
            case Emitted(ToolCall() as call, path):
                self._flow(run, path).calls[call.id] = call
            case Retrying(error, path=path, wait=wait):
                retry: dict[str, Any] = {"error.type": class_names(error)[0], "clickpen.wait": wait}
                self._flow(run, path).current.add_event("retrying", retry)
            case Approval(id=id, name=name, path=path):
                asked = {"clickpen.approval.id": id, "clickpen.approval.name": encodable(name)}
                self._flow(run, path).current.add_event("approval", asked)
            case Decision(approved, id=id):
                decided = {"clickpen.approval.id": id, "clickpen.approval.approved": approved}
                self._innermost(run).span.add_event("decision", _given(decided))
            case Question(id=id, name=name, text=text, path=path):
                question: dict[str, Any] = {"clickpen.question.id": id}
                question["clickpen.question.name"] = name
                question["clickpen.question.text"] = text if self._tracer.content else None
                self._flow(run, path).current.add_event("question", _given(question))
            case UserAnswer(value, declined=declined, id=id):
                answer = {"clickpen.question.id": id, "clickpen.answer.declined": declined}
                if self._tracer.content and not declined:
                    answer["clickpen.answer.value"] = represent(value)
                self._innermost(run).span.add_event("answer", _given(answer))
            case Emitted(Verdict(rule, action, reason, tool, id), path):
                verdict = {"clickpen.rule": rule, "clickpen.verdict.action": action}
                verdict |= {"gen_ai.tool.name": tool, "gen_ai.tool.call.id": id}
                if self._tracer.content:  # A reason can quote the arguments.
                    verdict["clickpen.verdict.reason"] = reason
                self._flow(run, path).current.add_event("verdict", _given(verdict))
            case Emitted(Speaker(name, after), path):
                speaker = {"clickpen.speaker": name, "clickpen.speaker.after": after}
                self._flow(run, path).span.add_event("speaker", _given(speaker))

    def _innermost(self, run: Snapshot) -> _FlowSpans:
        return (self._runs.get(run.id) or [self._flow(run, run.frames[0].place.path)])[-1]

    def _flow(
        self, run: Snapshot, path: tuple[str, ...], label: str | None = None, state: Any = None
    ) -> _FlowSpans:
        """Return the flow at this path. The label and state are used only to start its span."""
        flows, depth = self._runs.get(run.id, []), _depth(run, path)
        if depth < len(flows):
            return flows[depth]
        flow = self._start_flow(run, path, self._machine(run, path, label), resumed=True)
        if state is None and depth < len(run.frames):
            state = run.frames[depth].state
        if state is not None:
            self._enter_state(flow, state, None)
        return flow

    def _machine(self, run: Snapshot, path: tuple[str, ...], label: str | None) -> AnyMachine:
        """Find a flow's machine. A delegate that ended in this step has only its label left."""
        for frame in run.frames:
            if frame.place.path == path:
                return self._machines[frame.place.flow].machine
        labelled = (info.machine for info in self._machines.values() if info.label == label)
        return next(labelled, self._tree.machine)

    def _start_flow(
        self, run: Snapshot, path: tuple[str, ...], machine: AnyMachine, resumed: bool
    ) -> _FlowSpans:
        tracer, name, parent, tool = self._tracer, type(machine).__name__, self._parent, None
        shared = {"clickpen.run.id": run.id, "gen_ai.agent.name": name}
        if conversation_path(self._tree.machine) is not None:
            shared["gen_ai.conversation.id"] = self._tree.id
        if outer := self._parent_flow(run, path):
            parent = trace.set_span_in_context(outer.current)
            if speaker := path[-1] if outer.is_team else outer.attributes.get("clickpen.speaker"):
                shared["clickpen.speaker"] = speaker
            if call := outer.calls.pop(path[-1], None):
                called = outer.attributes | genai.call_attributes(call, tracer.content)
                tool = tracer.start(f"execute_tool {call.name}", parent, called)
                parent = trace.set_span_in_context(tool)
        has_model = any(isinstance(value, Model) for value in vars(machine).values())
        operation = "invoke_agent" if has_model else "invoke_workflow"
        own = {
            "gen_ai.operation.name": operation,
            "clickpen.path": list(map(encodable, path)) or None,
            "clickpen.resumed": resumed or None,
        }
        span = tracer.start(f"{operation} {name}", parent, shared | own)
        flow = _FlowSpans(path, span, shared, tool, isinstance(machine, Team))
        self._runs.setdefault(run.id, []).append(flow)
        return flow

    def _parent_flow(self, run: Snapshot, path: tuple[str, ...]) -> _FlowSpans | None:
        if _depth(run, path):
            return self._flow(run, path[:-1])
        if not path:
            return None
        # With a store, the snapshots may be steps ahead of the effects, so the parent may be gone.
        if parent := self._tree.runs.get(parent_of(run.id)):
            return self._flow(parent, path[:-1])
        outer = [f for f in self._runs.get(parent_of(run.id), ()) if f.path == path[:-1]]
        return outer[0] if outer else self._flow(self._tree.root, ())

    def _enter_state(self, flow: _FlowSpans, state: Any, event: str | None) -> None:
        if flow.state_span:
            flow.state_span.end()
        kind = _bare_state_name(state)
        own = {"clickpen.state": state_name(state) if self._tracer.content else kind}
        attributes = flow.attributes | own | {"clickpen.event": event}
        parent = trace.set_span_in_context(flow.span)
        flow.state_span, flow.calls = self._tracer.start(f"state {kind}", parent, attributes), {}

    def _end_flows(self, run: str, keep: int, outcome: Done | Failed | str) -> None:
        """End a run's innermost flows, until this many are left."""
        flows = self._runs.get(run, [])
        while len(flows) > keep:
            self._end_flow(flows.pop(), outcome)
        if not flows:
            self._runs.pop(run, None)

    def _end_flow(self, flow: _FlowSpans, outcome: Done | Failed | str) -> None:
        error = outcome.error if isinstance(outcome, Failed) else None
        error = error.error if isinstance(error, Suspended) else error
        if isinstance(error, Stopped):
            outcome, error = "stopped", None
        how = outcome if isinstance(outcome, str) else "failed" if error else "done"
        flow.span.set_attribute("clickpen.outcome", how)
        if (dollars := _total_dollars(outcome)) is not None:
            flow.span.set_attribute("clickpen.total_dollars", dollars)
        if flow.tool_span and self._tracer.content and isinstance(outcome, Done):
            result = outcome.value.output if isinstance(outcome.value, HasOutput) else outcome.value
            flow.tool_span.set_attribute("gen_ai.tool.call.result", encodable(represent(result)))
        for span in filter(None, (flow.state_span, flow.span, flow.tool_span)):
            if error:
                self._tracer.record_error(span, error)
            span.end()


def _given(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: encodable(value) for key, value in attributes.items() if value is not None}


def _result_text(result: object) -> str:
    """Return a tool's result, with its attachments by name."""
    if isinstance(result, ToolResult):
        return with_labels(result.text, result.attachments)
    collected = COLLECTED.get()
    return with_labels(str(result), collected.files if collected else ())


def _total_dollars(outcome: Done | Failed | str) -> float | None:
    match outcome:
        case Done(Outcome(usage=usage)) | Failed(partial=Outcome(usage=usage)):
            return usage.dollars
    return None


def _depth(run: Snapshot, path: tuple[str, ...]) -> int:
    return len(path) - len(run.frames[0].place.path)


def _bare_state_name(state: object) -> str:
    """Return a state's name, without the values that a state such as `Paying(card)` holds."""
    if type(state) is tuple:
        return f"({', '.join(map(_bare_state_name, state))})"
    is_plain = isinstance(state, str | int | Enum | type) and not isinstance(state, tuple)
    return state_name(state) if is_plain else type(state).__name__
