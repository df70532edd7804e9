"""How a task may end, since none really runs: as the user says, or else by its kind or type."""

from __future__ import annotations

import builtins
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from clickpen.core.blueprint import Member
from clickpen.core.events import Done, Failed
from clickpen.core.hints import alternatives, spell
from clickpen.flows.answer import Answer
from clickpen.flows.conversation import Conversation
from clickpen.flows.guardrail import Block, Blocked, Guardrail, Rewrite, SendBack
from clickpen.flows.protocol import Outcome
from clickpen.flows.router import Router
from clickpen.functions import hints_of, to_text
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage, User
from clickpen.llm.output import Attempt, represent
from clickpen.llm.tools import Tool
from clickpen.stateless import AgentError, Server, Spawn, Stop
from clickpen.stateless.hosting import Ran
from clickpen.testing.samples import input_of, samples
from clickpen.testing.world import Running

Given = Mapping[str, Sequence[Any] | Callable[..., Sequence[Any]]]

COST = Usage(1, 100, 10)
MAX_SHOWN = 70  # characters of a value


class Ending(NamedTuple):
    words: str  # for a trace
    outcome: Done | Failed
    fault: bool = False  # whether it counts as a failure


def printable(line: str) -> str:
    return line if line.isprintable() else ascii(line)[1:-1]


def show(value: object) -> str:
    text = repr(value)
    if is_dataclass(value) and not isinstance(value, type) and len(text) > MAX_SHOWN:
        shown = [(each, getattr(value, each.name)) for each in fields(value) if each.repr]
        telling = [(f.name, v) for f, v in shown if v not in (f.default, None, (), [], {})]
        text = f"{type(value).__name__}({', '.join(f'{n}={show(v)}' for n, v in telling)})"
    text = printable(text)
    return text if len(text) <= MAX_SHOWN else text[: MAX_SHOWN - 3] + "..."


class Outcomes:
    """`rounds` is how many replies to one question may call tools."""

    def __init__(self, given: Given, rounds: int) -> None:
        self._given, self._rounds = given, rounds
        self._typed: dict[object, Any] = {}

    def of(self, member: Member, running: Running) -> list[Ending]:
        machine, method, args = member.machine, running.task.method, running.args
        returns = member.tasks[method][0]
        call = next((each for each in args if isinstance(each, ToolCall)), None)
        chain = next((each for each in args if isinstance(each, Chain)), None)
        given = self._given.get(f"{member.label}.{running.name}", self._given.get(running.name))
        if given is not None:
            return _given(running, returns, given(*args) if callable(given) else given, call, chain)
        if returns is Reply and chain is not None:
            tools = {} if args[-1] is False else getattr(machine, "_tools", {})
            return self._replies(chain, list(tools.values()))
        if returns is ToolResult and call:
            return _given(running, returns, ["ok", RuntimeError("a sample failure")], call, chain)
        match method, machine:
            case "screen", object(_tools=tools) if call:
                return _screenings(tools[call.name], *args)
            case "ask_model", Answer(output=output) if chain is not None:
                return _attempts(chain, self._samples(output, "an Answer's output"))
            case "check_input" | "check_steering" | "check_call" | "check_output", Guardrail():
                return _verdicts(machine, method, args[0])
            case "choose", Router():
                return self._routes(machine)
            case "summarize", Conversation() if chain is not None:
                return _summaries(chain, args[1])
            case "perform", Server():
                return _performances(machine, *args)
        if (member, method, running.task.retry) not in self._typed:
            values = [*self._samples(returns, f"the task {method}"), *_errors(member, running)]
            self._typed[member, method, running.task.retry] = _given(running, returns, values)
        endings: list[Ending] = self._typed[member, method, running.task.retry]
        return endings

    def _samples(self, hint: Any, what: str) -> list[Any]:
        if id(hint) not in self._typed:
            self._typed[id(hint)] = hint, samples(hint)
        found: list[Any] = self._typed[id(hint)][1]
        if not found:
            raise TypeError(
                f"there are no samples of {spell(hint)}, the type of {what}: give it a more exact "
                "one, or list what may come of it in outcomes={'name': [value, Error()]}"
            )
        return found

    def _replies(self, chain: Chain, tools: list[Tool]) -> list[Ending]:
        def calling(*wanted: tuple[str, str]) -> Ending:
            calls = (ToolCall(f"call_{len(chain)}_{n}", *each) for n, each in enumerate(wanted))
            said = Done(Reply(Assistant(calls=tuple(calls)), COST))
            return Ending(f"the model calls {' and '.join(name for name, _ in wanted)}", said)

        endings = [Ending("the model answers", Done(Reply(Assistant("An answer."), COST)))]
        if tools and _rounds_in(chain) < self._rounds:
            calls = [(tool.name, self._arguments(tool)) for tool in tools]
            pairs = zip(calls, calls[1:] or calls, strict=False)
            endings += [*map(calling, calls), *(calling(*pair) for pair in pairs)]
            endings.append(calling(("no_such_tool", "{}")))
        odd = {
            "the model refuses": Reply(Assistant("No."), COST, "refusal"),
            "the model is cut off": Reply(Assistant("An ans"), COST, "length"),
        }
        return endings + [Ending(k, Done(reply), True) for k, reply in odd.items()] + _MODEL_FAILS

    def _arguments(self, tool: Tool) -> str:
        if tool not in self._typed:
            found = samples(tool._model)
            self._typed[tool] = found[0].model_dump_json(by_alias=True) if found else "{}"
        return str(self._typed[tool])

    def _routes(self, router: Router) -> list[Ending]:
        assert callable(router.classify)
        typed = samples(hints_of(router.classify).get("return", Any))
        records = [c for c in typed if hasattr(c, "route") and router._name(c) in router.routes]
        choices = records or list(router.routes)
        chosen = [Ending(f"the router chooses {router._name(c)}", Done(c)) for c in choices]
        return [*chosen, Ending("the classifier fails", Failed(_FAILURE), True)]


_FAILURE = RuntimeError("a sample failure")
_MODEL_FAILS = [
    Ending("the model is unavailable", Failed(ModelUnavailable("overloaded")), True),
    Ending("the model rejects the request", Failed(ModelError("bad request")), True),
    Ending("the model finds the chain too long", Failed(ChainTooLong("too long")), True),
]


def _given(
    running: Running,
    returns: Any,
    values: Sequence[Any],
    call: ToolCall | None = None,
    chain: Chain | None = None,
) -> list[Ending]:
    """A tool's values and errors become its result, and text or `calls` a model's reply."""
    if isinstance(values, str | bytes) or not isinstance(values, Sequence) or not values:
        raise TypeError(f"the outcomes of {running.name} are a list of values and exceptions")
    endings, who = [], f"the task {running.name}"
    for value in values:
        if isinstance(value, type) and issubclass(value, Exception):
            value = value()
        failed = isinstance(value, Exception)
        words, outcome = f"{'raises' if failed else 'returns'} {show(value)}", value
        if returns is ToolResult and call and not isinstance(value, ToolResult):
            text = f"{type(value).__name__}: {value}" if failed else to_text(value)
            who, outcome = f"the tool {running.name}", ToolResult(call.id, text, failed)
        elif returns is Reply and chain is not None and isinstance(value, str | Assistant):
            said = Assistant(value) if isinstance(value, str) else value
            named = [replace(c, id=f"call_{len(chain)}_{n}") for n, c in enumerate(said.calls)]
            outcome = Reply(replace(said, calls=tuple(named)), COST)
            asked = " and ".join(f"{c.name}({c.arguments})" for c in named)
            who, words = (
                "the model",
                f"calls {show(asked)[1:-1]}" if named else f"says {show(value)}",
            )
        ending = Failed(outcome) if isinstance(outcome, Exception) else Done(outcome)
        endings.append(Ending(f"{who} {words}", ending, failed))
    return endings


def _errors(member: Member, running: Running) -> list[Exception]:
    """Any error at all, those that the machine declares, and those that the task retries."""
    retried = running.task.retry.on if running.task.retry else ()
    ours = type(member.machine).__module__.startswith("clickpen.")
    classes = [
        *(() if ours else alternatives(member.machine.raises)),
        *(getattr(builtins, name) for name in retried if name in vars(builtins)),
    ]
    kinds = dict.fromkeys(cls for cls in classes if cls is not Exception)
    return [_FAILURE, *(error for cls in kinds for error in samples(cls))]


def _rounds_in(chain: Chain) -> int:
    rounds = 0
    for message in reversed(chain.messages):
        if isinstance(message, User) and not message.note:
            break
        rounds += isinstance(message, Assistant) and bool(message.calls)
    return rounds


def _screenings(tool: Tool, call: ToolCall, in_doubt: tuple[str, ...], ok: bool) -> list[Ending]:
    needs = Ending(f"the call of {call.name} needs approval", Done("a sample reason"))
    free = Ending(f"the call of {call.name} needs no approval", Done(False))
    if ok:
        return [free]
    if tool.approval is True or (call.arguments in in_doubt and not tool.idempotent):
        return [needs]
    return [needs, free] if tool.approval else [free]


def _attempts(chain: Chain, values: list[Any]) -> list[Ending]:
    def attempt(reply: Reply, value: object, problem: str | None = None) -> Done:
        return Done(Attempt(chain.after(reply), reply, value, problem))

    endings = []
    for value in ["An answer."] if values == ["text", ""] else values:
        words = "the model answers" + f" {show(value)}" * (value != "An answer.")
        text = represent(value).strip() or json.dumps("")
        endings.append(Ending(words, attempt(Reply(Assistant(text), COST), value)))
    bad, no = Reply(Assistant("Not valid."), COST), Reply(Assistant("No."), COST, "refusal")
    endings.append(Ending("the model's reply is not valid", attempt(bad, None, "a sample"), True))
    endings.append(Ending("the model refuses", attempt(no, None, "it was a refusal"), True))
    return endings + _MODEL_FAILS


def _verdicts(guard: Guardrail, method: str, checked: Any) -> list[Ending]:
    what = {"check_call": "tool", "check_output": "output"}.get(method, "input")
    passed = checked if method != "check_steering" else Chain().add(*checked)
    verdicts: dict[str, Any] = {"passes": Rewrite(checked) if what == "output" else passed}
    if not getattr(guard, "tools" if what == "tool" else what):
        return [Ending(f"the {what} has no check", Done(verdicts["passes"]))]
    steering = method == "check_steering"
    verdicts["blocks"] = (
        Blocked("input", "a sample reason") if steering else Block("a sample reason")
    )
    if what != "input":
        verdicts["sends it back"] = SendBack("a sample reason")
    endings = [Ending(f"the {what} check {k}", Done(v)) for k, v in verdicts.items()]
    return [*endings, Ending(f"the {what} check fails", Failed(_FAILURE), True)]


def _summaries(chain: Chain, keep: int) -> list[Ending]:
    short = Chain(chain.system).note("A summary.").add(*chain.last(keep)) if chain else chain
    return [Ending("the model summarises", Done(Outcome(None, short, COST))), _MODEL_FAILS[0]]


def _performances(server: Server[Any], agent: Any, command: object, fresh: bool) -> list[Ending]:
    agent = agent.clear_pending()
    runs = {"ends": Ran(agent, (), False), "asks to stop": Ran(agent, (Stop(),), False)}
    if fresh:
        runs["has more to do"] = Ran(agent, (), True)
        for name, child in server.children.items():
            runs[f"spawns {name}"] = Ran(agent, (Spawn(name, input_of(child)),), False)
    endings = [Ending(f"the agent's run {words}", Done(ran)) for words, ran in runs.items()]
    failure = Failed(AgentError("execution", "a sample failure"))
    return [*endings, Ending("the agent's run fails", failure, True)]
