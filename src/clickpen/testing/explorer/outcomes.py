"""The outcomes that the explorer tries for a task: the user's, or samples by kind or type.

A built-in task that calls the user's functions is really run, by `inline`. No other task is.
replies.py has the outcomes of a model's tasks.
"""

from __future__ import annotations

import builtins
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from clickpen.core.blueprint import MachineInfo
from clickpen.core.events import Done, Failed
from clickpen.core.typecheck import alternatives
from clickpen.flows.answer import Answer
from clickpen.flows.classifiers import ByLength, ByPattern
from clickpen.flows.conversation import Conversation
from clickpen.flows.guardrail import Guardrail
from clickpen.flows.reflect import Critique, Reflect
from clickpen.flows.router import Router
from clickpen.flows.task_kinds import first_of, kind_of
from clickpen.flows.team import Team
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.toolset import with_details
from clickpen.flows.verdicts import Block, Blocked, SendBack
from clickpen.injection import hints_of
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.llm.tools import Tool, ToolReturn
from clickpen.stateless import AgentError, Server, Spawn, Stop
from clickpen.stateless.server import RunResult
from clickpen.testing.explorer.adversary import Adversary, Observers
from clickpen.testing.explorer.endings import (
    FAILURE,
    UNKNOWN,
    Ending,
    as_endings,
    required_samples,
)
from clickpen.testing.explorer.precision import Precision
from clickpen.testing.explorer.replies import Replies, summaries
from clickpen.testing.explorer.samples import distinct, input_of, samples
from clickpen.testing.explorer.user_code import is_users, named_by
from clickpen.testing.explorer.wording import show
from clickpen.testing.simulation import RunningTask

MAX_CACHED = 20_000  # tasks
_REASON = "a sample reason"


class Outcomes:
    """Lists each task's endings. Unless `pairs` is True, a reply has at most one call."""

    def __init__(
        self, observers: Observers, adversary: Adversary, precision: Precision, *, pairs: bool
    ) -> None:
        self._observers, self._adversary = observers, adversary
        self.replies = Replies(observers, adversary, pairs=pairs)
        self._scenario, self._runner = observers.scenario, observers.runner
        self._exact = frozenset(precision.exact)
        self._cache: dict[object, Any] = {}
        self._by_task: dict[tuple[int, int], tuple[object, list[Ending]]] = {}

    def of(
        self,
        member: MachineInfo,
        running: RunningTask,
        context: object,
        only: random.Random | str | None = None,
    ) -> list[Ending]:
        """`only` limits a model's calls to a random few, or to those that one label names."""
        key = id(running.task), id(context)
        if only is not None:
            return self._endings(member, running, context, only)
        if key not in self._by_task:
            self._by_task = {} if len(self._by_task) > MAX_CACHED else self._by_task
            self._by_task[key] = running.task, self._endings(member, running, context, None)
        return self._by_task[key][1]

    def _endings(
        self, member: MachineInfo, running: RunningTask, context: object, only: Any
    ) -> list[Ending]:
        machine, method, args = member.machine, running.task.method, running.args
        name, kind, chain = running.name, kind_of(member, method, args), first_of(Chain, args)
        outcomes = self._scenario.outcomes
        given = outcomes.get(f"{member.label}.{name}", outcomes.get(name))
        given = given(*args) if callable(given) else given
        built_in = not is_users(getattr(machine, method))
        if kind == "tool":
            values = self._results(member, name, isinstance(only, str)) if given is None else given
            found = as_endings(name, values, kind, args)
            return (
                [self._reviewed(machine, args, end, context) for end in found]
                if built_in
                else found
            )
        if kind == "model":
            found = as_endings(name, given, kind, args) if given is not None else []
            return self.replies.of(member, running, context, found, only)
        if given is not None:
            return as_endings(name, given, kind, args)
        if kind == "screen":
            return self._screenings(member, running, context, built_in)
        match method, machine:
            case "ask_model", Answer(output=output) if chain is not None:
                return self.replies.attempts(chain, output)
            case "check_input" | "check_steering" | "check_call" | "check_output", Guardrail():
                return self._verdicts(machine, method, args, context)
            case "choose", Router():
                return self._routes(machine, args, context)
            case "criticise", Reflect() if built_in:
                critiques = [*samples(Critique), FAILURE]
                return self._run(machine.criticise, args, context, lambda f: critiques, name)
            case "review_result" | "read_answer", ToolLoop() if built_in:
                return self._run(getattr(machine, method), args, context, lambda f: [None], name)
            case "filter_chain", Team() if built_in:
                return self._run(
                    machine.filter_chain, args, context, lambda f: [chain, FAILURE], name
                )
            case "summarize", Conversation() if chain is not None:
                return summaries(chain, args[1])
            case "perform", Server():
                return _server_runs(machine, *args)
        key = member, method, running.task.retry
        if key not in self._cache:
            values = required_samples(member.tasks[method][0], f"the task {method}")
            self._cache[key] = as_endings(name, [*values, *_errors(member, running)], kind, args)
        endings: list[Ending] = self._cache[key]
        return endings

    def _run(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        context: object,
        sampled: Callable[[object], Sequence[Any]],
        label: str | Callable[[Any], str | None],
        failure: str = "",
    ) -> list[Ending]:
        """Run a built-in task. `label` is the task's name, or words a value that it returns."""
        endings: dict[str, Ending] = {}
        for outcome, by_sample, pure in self._runner.outcomes(
            partial(method, *args), context, sampled
        ):
            if isinstance(outcome, Failed):
                text = failure or f"the task {method.__name__} raises {show(outcome.error)}"
                story = "" if by_sample or not failure else f"{failure}: {show(outcome.error)}"
                endings.setdefault(text, Ending(text, outcome, by_sample, story, instant=pure))
            elif callable(label):
                text = label(outcome.value) or ""
                endings.setdefault(text + repr(outcome.value), Ending(text, outcome, instant=pure))
            else:
                text = f"the task {label} returns {show(outcome.value)}"
                endings[text] = Ending(text, outcome, instant=pure)
        return list(endings.values())

    def _results(self, member: MachineInfo, name: str, replaying: bool) -> list[Any]:
        """A replay may name a result of any search, however little of it that one read."""
        if (key := (member, name, replaying)) not in self._cache:
            tool = self._observers.tools[member].get(name)
            groups = [self._adversary.results(tool) if tool else ["ok"]]
            groups += self._adversary.results_by_reader(tool) if tool and replaying else ()
            classes = tool._changes if tool else ()
            changes = [value for cls in classes for value in self._observers.memories(cls)]
            values = [value for group in groups for value in group]
            values += [ToolReturn(group[0], memory=new) for group in groups for new in changes]
            self._cache[key] = [*distinct(values), FAILURE, UNKNOWN]
        results: list[Any] = self._cache[key]
        return results

    def _reviewed(
        self, agent: Any, args: tuple[Any, ...], ending: Ending, context: object
    ) -> Ending:
        """Pass a tool's result through the agent's pure `after_tool` hooks."""
        result = getattr(ending.outcome, "value", None)
        if not (isinstance(result, ToolResult) and agent._toolset.hooks):
            return ending
        changed = getattr(result, "memory", ())
        result = ToolResult(
            result.call_id, result.text, result.error, result.attachments, result.status
        )
        memory = (*(args[1] if args[1:] else ()), *changed)

        async def work() -> ToolResult:
            shown = await agent._toolset.review(args[0], result, context, memory)
            return with_details(shown, changed)

        return ending._replace(
            outcome=next(self._runner.outcomes(work, context, lambda f: [None]))[0]
        )

    def _screenings(
        self, member: MachineInfo, running: RunningTask, context: object, built_in: bool
    ) -> list[Ending]:
        call, in_doubt, edited, *rest = running.args
        tool = self._observers.tools[member][call.name]
        if not built_in:
            return _sample_screenings(tool, call, in_doubt, edited)

        def label(value: object) -> str:
            if isinstance(value, ToolResult):
                return f"the call of {call.name} is not valid"
            return f"the call of {call.name} needs {'no ' if value is False else ''}approval"

        def screened(doubts: tuple[str, ...]) -> list[Ending]:
            def sampled(function: object) -> list[Any]:
                return [_REASON, False] if function is tool.approval else [None]

            method = getattr(member.machine, running.task.method)
            return self._run(method, (call, doubts, edited, *rest), context, sampled, label)

        endings = screened(in_doubt)
        if in_doubt and "doubts" not in self._exact:  # Any arguments may be the ones in doubt.
            others = (*screened(()), *screened((call.arguments,)))
            labels = {ending.label for ending in endings}
            endings += [e._replace(needs="doubts") for e in others if e.label not in labels]
        return endings

    def _verdicts(
        self, guard: Guardrail, method: str, args: tuple[Any, ...], context: object
    ) -> list[Ending]:
        what = {"check_call": "tool", "check_output": "output"}.get(method, "input")
        verdicts = [
            None,
            Block(_REASON),
            *([] if what == "input" else [SendBack(_REASON)]),
            FAILURE,
        ]

        def label(value: object) -> str:
            if not getattr(guard, "tools" if what == "tool" else what):
                return f"the {what} has no check"
            does = "sends it back" if isinstance(value, SendBack) else "passes"
            return f"the {what} check {'blocks' if isinstance(value, Block | Blocked) else does}"

        run = getattr(Guardrail, method).__get__(guard)
        return self._run(run, args, context, lambda f: verdicts, label, f"the {what} check fails")

    def _routes(self, router: Router, args: tuple[Any, ...], context: object) -> list[Ending]:
        assert callable(router.classify)
        typed, name_of = samples(hints_of(router.classify).get("return", Any)), router._route_name
        records = [c for c in typed if hasattr(c, "route") and name_of(c) in router.routes]
        choices = records or list(router.routes)

        def label(choice: object) -> str:
            return f"the router chooses {name_of(choice) or router.fallback}"

        def chosen(question: str) -> list[Ending]:
            choose, sampled = Router.choose.__get__(router), [*choices, FAILURE]
            return self._run(
                choose, (question,), context, lambda f: sampled, label, "the classifier fails"
            )

        if isinstance(router.classify, ByPattern | ByLength):
            return chosen(args[0])
        if router not in self._cache:  # Some other text may take a route that no sample takes.
            taken = {e.label for text in self._adversary.questions for e in chosen(text)}
            self._cache[router] = [
                Ending(label(c), Done(c)) for c in choices if label(c) not in taken
            ]
        found = chosen(args[0])
        return found + [e for e in self._cache[router] if e.label not in [f.label for f in found]]


def _errors(member: MachineInfo, running: RunningTask) -> Iterator[Exception]:
    """Yield a generic error, and those that the machine declares, names in its code or retries."""
    retried, machine = running.task.retry.on if running.task.retry else (), member.machine
    classes = [getattr(builtins, name) for name in retried if name in vars(builtins)]
    if is_users(type(machine)):
        named = (v for v in named_by([type(machine)]) if isinstance(v, type))
        classes = [
            *alternatives(machine.raises),
            *classes,
            *(c for c in named if issubclass(c, Exception)),
        ]
    yield FAILURE
    for cls in dict.fromkeys(cls for cls in classes if cls not in (Exception, RuntimeError)):
        yield from samples(cls)


def _sample_screenings(
    tool: Tool, call: ToolCall, in_doubt: Sequence[str], edited: bool
) -> list[Ending]:
    """Stand in for the `screen` of a machine of the user's own."""
    needs = Ending(f"the call of {call.name} needs approval", Done(_REASON))
    free = Ending(f"the call of {call.name} needs no approval", Done(False))
    if edited:
        return [free]
    if tool.approval is True or (call.arguments in in_doubt and not tool.idempotent):
        return [needs]
    return [needs, free] if tool.approval else [free]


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
