"""The outcomes that the explorer tries for a task: the user's, or samples by kind or type.

The samples of a type have one value for each case that a `match` could tell apart.
"""

from __future__ import annotations

import builtins
import inspect
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints
from uuid import UUID

from typing_extensions import is_typeddict

from clickpen.core.blueprint import MachineInfo, blueprint
from clickpen.core.events import Done, Failed, Request
from clickpen.core.machine import AnyMachine
from clickpen.core.typecheck import alternatives, format_type, is_model
from clickpen.flows.answer import Answer
from clickpen.flows.conversation import Conversation
from clickpen.flows.guardrail import Guardrail
from clickpen.flows.protocol import Outcome
from clickpen.flows.request import DetailedReply, TypedReply
from clickpen.flows.router import Router
from clickpen.flows.task_kinds import first_of, kind_of, tools_of
from clickpen.flows.team import Team
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.toolset import ResultWithMemory
from clickpen.flows.verdicts import Block, Blocked, Rewrite, SendBack
from clickpen.functions import to_text
from clickpen.injection import hints_of
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage, User
from clickpen.llm.output import Attempt, represent
from clickpen.llm.tools import Tool, ToolReturn
from clickpen.stateless import AgentError, Server, Spawn, Stop
from clickpen.stateless.server import RunResult
from clickpen.testing.simulation import RunningTask

GivenOutcomes = Mapping[str, Sequence[Any] | Callable[..., Sequence[Any]]]

SAMPLE_USAGE = Usage(1, 100, 10, dollars=0.01)
MAX_SHOWN = 70  # A trace shows at most this many characters of a value.
MAX_SAMPLES = 24
MAX_NESTING = 4
_FAILURE = RuntimeError("a sample failure")


class Ending(NamedTuple):
    label: str
    outcome: Done | Failed
    fails: bool = False  # A failure counts against `max_failures`.


def printable(line: str) -> str:
    return line if line.isprintable() else ascii(line)[1:-1]


def show(value: object) -> str:
    text = repr(value)
    if is_dataclass(value) and not isinstance(value, type) and len(text) > MAX_SHOWN:
        shown = [(f, getattr(value, f.name)) for f in fields(value) if f.repr]
        non_default = [(f.name, v) for f, v in shown if v not in (f.default, None, (), [], {})]
        text = f"{type(value).__name__}({', '.join(f'{n}={show(v)}' for n, v in non_default)})"
    text = printable(text)
    return text if len(text) <= MAX_SHOWN else text[: MAX_SHOWN - 3] + "..."


class Outcomes:
    """Lists each task's endings. At most `tool_rounds` replies to one question call tools."""

    def __init__(self, given: GivenOutcomes, tool_rounds: int) -> None:
        self._given, self._tool_rounds = given, tool_rounds
        self._cache: dict[object, Any] = {}

    def of(self, member: MachineInfo, running: RunningTask) -> list[Ending]:
        machine, method, args = member.machine, running.task.method, running.args
        name, kind, chain = running.name, kind_of(member, method, args), first_of(Chain, args)
        given = self._given.get(f"{member.label}.{name}", self._given.get(name))
        if given is not None:
            return _endings(name, given(*args) if callable(given) else given, kind, args)
        if kind == "model":
            with_tools = next((arg for arg in reversed(args) if isinstance(arg, bool)), True)
            tools = self._tools(member) if with_tools else {}
            replies = self._replies(chain, list(tools.values()))
            return replies + self._typed_replies(machine) if with_tools else replies
        if kind == "tool":
            return _endings(name, ["ok", RuntimeError("a sample failure")], kind, args)
        if kind == "screen":
            return _screenings(self._tools(member)[first_of(ToolCall, args).name], *args[:3])
        match method, machine:
            case "ask_model", Answer(output=output) if chain is not None:
                return _attempts(chain, self._samples(output, "an Answer's output"))
            case "check_input" | "check_steering" | "check_call" | "check_output", Guardrail():
                return _verdicts(machine, method, args[0])
            case "choose", Router():
                return self._routes(machine)
            case "review_result", ToolLoop():
                return [Ending("the hooks pass the result", Done(args[1]))]
            case "read_answer", ToolLoop():
                return _readings(self._tools(member)[args[0].name], *args[:2])
            case "filter_chain", Team():
                failure = Ending("the team's filter fails", Failed(_FAILURE), True)
                return [Ending("the team's filter passes the chain", Done(chain)), failure]
            case "summarize", Conversation() if chain is not None:
                return _summaries(chain, args[1])
            case "perform", Server():
                return _server_runs(machine, *args)
        key = member, method, running.task.retry
        if key not in self._cache:
            values = self._samples(member.tasks[method][0], f"the task {method}")
            self._cache[key] = _endings(name, [*values, *_errors(member, running)], kind, args)
        endings: list[Ending] = self._cache[key]
        return endings

    def _tools(self, member: MachineInfo) -> Mapping[str, Tool]:
        if member not in self._cache:
            self._cache[member] = tools_of(member)
        tools: Mapping[str, Tool] = self._cache[member]
        return tools

    def _samples(self, hint: Any, what: str) -> list[Any]:
        if id(hint) not in self._cache:
            self._cache[id(hint)] = hint, samples(hint)
        found: list[Any] = self._cache[id(hint)][1]
        if not found:
            raise TypeError(
                f"there are no samples of {format_type(hint)}, the type of {what}: give it a more "
                "exact one, or list what may come of it in outcomes={'name': [value, Error()]}"
            )
        return found

    def _replies(self, chain: Chain, tools: list[Tool]) -> list[Ending]:
        def calling(*requests: tuple[str, str]) -> Ending:
            calls = (ToolCall(f"call_{len(chain)}_{n}", *call) for n, call in enumerate(requests))
            reply = Done(Reply(Assistant(calls=tuple(calls)), SAMPLE_USAGE))
            return Ending(f"the model calls {' and '.join(name for name, _ in requests)}", reply)

        endings = [Ending("the model answers", Done(Reply(Assistant("An answer."), SAMPLE_USAGE)))]
        if tools and _count_tool_rounds(chain) < self._tool_rounds:
            calls = [(tool.name, self._arguments(tool)) for tool in tools]
            pairs = zip(calls, calls[1:] or calls, strict=False)
            endings += [*map(calling, calls), *(calling(*pair) for pair in pairs)]
            endings.append(calling(("no_such_tool", "{}")))
        unusable = {
            "the model refuses": Reply(Assistant("No."), SAMPLE_USAGE, "refusal"),
            "the model is cut off": Reply(Assistant("An ans"), SAMPLE_USAGE, "length"),
        }
        endings += [Ending(label, Done(reply), True) for label, reply in unusable.items()]
        return endings + _MODEL_ERRORS

    def _typed_replies(self, machine: AnyMachine) -> list[Ending]:
        """Return the replies of a model that takes the agent's output type beside its tools."""
        if not (isinstance(machine, ToolLoop) and machine._direct):
            return []
        if (output := machine.typed_output()) is str:
            return []

        def typed(text: str, read: TypedReply) -> Done:
            return Done(DetailedReply(Assistant(text), SAMPLE_USAGE, typed=read))

        endings = [
            Ending(f"the model answers {show(v)}", typed(represent(v) or '""', TypedReply(v)))
            for v in self._samples(output, "an agent's output")
        ]
        invalid = typed("Not valid.", TypedReply(None, "a sample"))
        return [*endings, Ending("the model's reply is not valid", invalid, True)]

    def _arguments(self, tool: Tool) -> str:
        if tool not in self._cache:
            found = samples(tool._model)
            self._cache[tool] = found[0].model_dump_json(by_alias=True) if found else "{}"
        return str(self._cache[tool])

    def _routes(self, router: Router) -> list[Ending]:
        assert callable(router.classify)
        typed = samples(hints_of(router.classify).get("return", Any))
        name_of = router._route_name
        records = [c for c in typed if hasattr(c, "route") and name_of(c) in router.routes]
        choices = records or list(router.routes)
        chosen = [Ending(f"the router chooses {name_of(c)}", Done(c)) for c in choices]
        return [*chosen, Ending("the classifier fails", Failed(_FAILURE), True)]


_MODEL_ERRORS = [
    Ending("the model is unavailable", Failed(ModelUnavailable("overloaded")), True),
    Ending("the model rejects the request", Failed(ModelError("bad request")), True),
    Ending("the model finds the chain too long", Failed(ChainTooLong("too long")), True),
]


def _endings(
    name: str, values: Sequence[Any], kind: str | None, args: tuple[Any, ...]
) -> list[Ending]:
    """Make an ending of each value, wrapped as a `ToolResult` or `Reply` if the kind needs that."""
    if isinstance(values, str | bytes) or not isinstance(values, Sequence) or not values:
        raise TypeError(f"the outcomes of {name} are a list of values and exceptions")
    endings, subject = [], f"the task {name}"
    for value in values:
        if isinstance(value, type) and issubclass(value, Exception):
            value = value()
        failed = isinstance(value, Exception)
        label, outcome = f"{'raises' if failed else 'returns'} {show(value)}", value
        if kind == "tool" and isinstance(value, ToolReturn):
            changed = value.memory if isinstance(value.memory, tuple) else (value.memory,)
            subject, id, files = f"the tool {name}", first_of(ToolCall, args).id, value.attachments
            memory = tuple(item for item in changed if item is not None)
            outcome = ResultWithMemory(id, to_text(value.value), False, tuple(files), memory=memory)
        elif kind == "tool" and not isinstance(value, ToolResult):
            text = f"{type(value).__name__}: {value}" if failed else to_text(value)
            subject = f"the tool {name}"
            outcome = ToolResult(first_of(ToolCall, args).id, text, failed)
        elif kind == "model" and isinstance(value, str | Assistant):
            message = Assistant(value) if isinstance(value, str) else value
            length = len(first_of(Chain, args))
            calls = [replace(c, id=f"call_{length}_{n}") for n, c in enumerate(message.calls)]
            subject = "the model"
            outcome = Reply(replace(message, calls=tuple(calls)), SAMPLE_USAGE)
            listed = " and ".join(f"{call.name}({call.arguments})" for call in calls)
            label = f"calls {show(listed)[1:-1]}" if calls else f"says {show(value)}"
        ending = Failed(outcome) if isinstance(outcome, Exception) else Done(outcome)
        endings.append(Ending(f"{subject} {label}", ending, failed))
    return endings


def _errors(member: MachineInfo, running: RunningTask) -> list[Exception]:
    """Return a generic error, the errors that the machine declares, and those that are retried."""
    retried = running.task.retry.on if running.task.retry else ()
    builtin = type(member.machine).__module__.startswith("clickpen.")
    classes = [
        *(() if builtin else alternatives(member.machine.raises)),
        *(getattr(builtins, name) for name in retried if name in vars(builtins)),
    ]
    kinds = dict.fromkeys(cls for cls in classes if cls is not Exception)
    return [_FAILURE, *(error for cls in kinds for error in samples(cls))]


def _count_tool_rounds(chain: Chain) -> int:
    tool_rounds = 0
    for message in reversed(chain.messages):
        if isinstance(message, User) and not message.note:
            break
        tool_rounds += isinstance(message, Assistant) and bool(message.calls)
    return tool_rounds


def _screenings(tool: Tool, call: ToolCall, in_doubt: Sequence[str], edited: bool) -> list[Ending]:
    needs = Ending(f"the call of {call.name} needs approval", Done("a sample reason"))
    free = Ending(f"the call of {call.name} needs no approval", Done(False))
    if edited:
        return [free]
    if tool.approval is True or (call.arguments in in_doubt and not tool.idempotent):
        return [needs]
    return [needs, free] if tool.approval else [free]


def _readings(tool: Tool, call: ToolCall, answer: User) -> list[Ending]:
    valid = Ending("the answer is valid", Done(ToolResult(call.id, answer.text, status="done")))
    invalid = Ending("the answer is not valid", Done("a sample problem"), True)
    return [valid] if tool._answer.hint is str else [valid, invalid]


def _attempts(chain: Chain, values: list[Any]) -> list[Ending]:
    def attempt(reply: Reply, value: object, problem: str | None = None) -> Done:
        return Done(Attempt(chain.after(reply), reply, value, problem))

    endings = []
    for value in ["An answer."] if values == ["text", ""] else values:
        label = "the model answers" if value == "An answer." else f"the model answers {show(value)}"
        text = represent(value).strip() or json.dumps("")
        endings.append(Ending(label, attempt(Reply(Assistant(text), SAMPLE_USAGE), value)))
    invalid = attempt(Reply(Assistant("Not valid."), SAMPLE_USAGE), None, "a sample")
    refusal = attempt(Reply(Assistant("No."), SAMPLE_USAGE, "refusal"), None, "it was a refusal")
    endings.append(Ending("the model's reply is not valid", invalid, True))
    endings.append(Ending("the model refuses", refusal, True))
    return endings + _MODEL_ERRORS


def _verdicts(guard: Guardrail, method: str, checked: Any) -> list[Ending]:
    what = {"check_call": "tool", "check_output": "output"}.get(method, "input")
    passed = checked if method != "check_steering" else Chain().add(*checked)
    verdicts: dict[str, Any] = {"passes": Rewrite(checked) if what == "output" else passed}
    if not getattr(guard, "tools" if what == "tool" else what):
        return [Ending(f"the {what} has no check", Done(verdicts["passes"]))]
    steering = method == "check_steering"
    reason = "a sample reason"
    verdicts["blocks"] = Blocked("input", reason) if steering else Block(reason)
    if what != "input":
        verdicts["sends it back"] = SendBack(reason)
    endings = [Ending(f"the {what} check {k}", Done(v)) for k, v in verdicts.items()]
    return [*endings, Ending(f"the {what} check fails", Failed(_FAILURE), True)]


def _summaries(chain: Chain, keep: int) -> list[Ending]:
    short = Chain(chain.system).note("A summary.").add(*chain.last(keep)) if chain else chain
    summarised = Done(Outcome(None, short, SAMPLE_USAGE))
    return [Ending("the model summarises", summarised), _MODEL_ERRORS[0]]


def _server_runs(server: Server[Any], agent: Any, command: object, fresh: bool) -> list[Ending]:
    agent = agent.clear_pending()
    runs = {"ends": RunResult(agent, (), False), "asks to stop": RunResult(agent, (Stop(),), False)}
    if fresh:
        runs["has more to do"] = RunResult(agent, (), True)
        for name, child in server.children.items():
            runs[f"spawns {name}"] = RunResult(agent, (Spawn(name, input_of(child)),), False)
    endings = [Ending(f"the agent's run {label}", Done(result)) for label, result in runs.items()]
    failure = Failed(AgentError("execution", "a sample failure"))
    return [*endings, Ending("the agent's run fails", failure, True)]


_SAMPLES: dict[Any, list[Any]] = {
    type(None): [None],
    bool: [True, False],
    int: [1, 0],
    float: [1.0, 0.0],
    Decimal: [Decimal(1), Decimal(0)],
    str: ["text", ""],
    bytes: [b"bytes", b""],
    UUID: [UUID(int=1)],
    datetime: [datetime(2030, 1, 1, tzinfo=UTC)],
    date: [date(2030, 1, 1)],
    time: [time(12)],
    timedelta: [timedelta(minutes=1)],
    Chain: [Chain().user("hello")],
}
_SECOND_VALUE = {str: "other", int: 2, float: 2.0}
_BOUNDS = ("ge", "gt", "le", "lt")


def samples(hint: Any, depth: int = 0) -> list[Any]:
    """Return samples, or none if the type is too vague. Zero and "" appear only at depth 0."""
    if get_origin(hint) is Annotated:
        return _constrained(hint, depth)
    found = [value for option in alternatives(hint) for value in _samples_of_type(option, depth)]
    return found[:MAX_SAMPLES]


def input_of(machine: AnyMachine) -> Any:
    root = blueprint(machine).root
    for value in (None, "hello", *samples(root.input_type)):
        if root.fits_input(value):
            return value
    hint = format_type(root.input_type)
    raise TypeError(f"there is no sample of {hint}: give {root.label} an input")


def _samples_of_type(hint: Any, depth: int) -> list[Any]:
    cls, args = get_origin(hint) or hint, get_args(hint)
    if cls is Literal:
        return list(args)
    if cls is Any or cls is object:
        return ["text"] if depth else []
    if not isinstance(cls, type):
        return []
    if cls in _SAMPLES:
        return _SAMPLES[cls] if depth == 0 or cls is bool else _SAMPLES[cls][:1]
    if issubclass(cls, Enum):
        return list(cls)
    if issubclass(cls, BaseException):
        return _sample_errors(cls)
    if is_model(cls) or is_dataclass(cls) or is_typeddict(cls) or hasattr(cls, "_fields"):
        return _records(cls, depth + 1) if depth < MAX_NESTING else []
    return _collections(cls, args, depth + 1) if issubclass(cls, Collection) else []


def _collections(cls: Any, args: tuple[Any, ...], depth: int) -> list[Any]:
    inner = [samples(arg, depth) for arg in args or (Any,) if arg is not ...]
    if cls is tuple and args and args[-1] is not ...:
        return [tuple(items.values()) for items in _vary_fields(dict(enumerate(inner)))]
    if issubclass(cls, Mapping):
        return [*({key: value} for key in inner[0][:1] for value in inner[-1]), {}]
    make = cls if cls in (tuple, set, frozenset) else list
    items = list(inner[0])
    if items and type(items[0]) in _SECOND_VALUE:
        items.append(_SECOND_VALUE[type(items[0])])
    several = [make(items)] if len(items) > 1 else []
    return [*several, *([make(items[:1])] if items else []), make()]


def _records(cls: Any, depth: int) -> list[Any]:
    if is_model(cls):
        hints = {
            field.alias or name: Annotated[field.annotation, *field.metadata, None]
            for name, field in cls.model_fields.items()
        }
    else:
        hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if is_dataclass(cls):
        hints = {field.name: hints[field.name] for field in fields(cls) if field.init}
    if issubclass(cls, Request):
        del hints["caller"]
    choices = {name: found for name, hint in hints.items() if (found := samples(hint, depth))}
    records = []
    for values in _vary_fields(choices):
        with suppress(Exception):  # The class may reject these values, or need another.
            records.append(cls(**values))
    return records


def _vary_fields(choices: dict[Any, list[Any]]) -> list[dict[Any, Any]]:
    """Return the first choice for every field, and then vary one field at a time."""
    if not all(choices.values()):
        return []
    first = {name: values[0] for name, values in choices.items()}
    return [first, *(first | {name: v} for name, values in choices.items() for v in values[1:])]


def _constrained(hint: Any, depth: int) -> list[Any]:
    inner, *metadata = get_args(hint)
    rules = [rule for item in metadata for rule in getattr(item, "metadata", [item]) if rule]
    found = samples(inner, depth)
    if not rules:
        return found
    from pydantic import TypeAdapter

    def valid(values: list[Any]) -> list[Any]:
        accepted = []
        for value in values:
            with suppress(Exception):
                accepted.append(TypeAdapter(hint).validate_python(value))
        return accepted

    bounds = [getattr(rule, name) for rule in rules for name in _BOUNDS if hasattr(rule, name)]
    near = [bound + d for bound in bounds if isinstance(bound, int | float) for d in (0, 1, -1)]
    near += ["x" * rule.min_length for rule in rules if hasattr(rule, "min_length")]
    return valid(found) or valid(near)[:1]


def _sample_errors(cls: type[BaseException]) -> list[Any]:
    arguments: list[Any] = ["a sample failure"]
    with suppress(Exception):
        if inspect.isfunction(cls.__init__):
            hints, parameters = get_type_hints(cls.__init__), inspect.signature(cls).parameters
            needed = [name for name, p in parameters.items() if p.default is p.empty]
            arguments = [samples(hints.get(name, Any), 1)[0] for name in needed]
        return [cls(*arguments)]
    return []
