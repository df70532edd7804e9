"""The outcomes that the explorer tries for a task: the user's, or samples by kind or type.

A built-in task that calls the user's functions is really run, by `inline`. No other task is.
"""

from __future__ import annotations

import builtins
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from clickpen.core.blueprint import MachineInfo
from clickpen.core.errors import OutcomeUnknown
from clickpen.core.events import Done, Failed
from clickpen.core.typecheck import alternatives, format_type
from clickpen.flows.answer import Answer
from clickpen.flows.classifiers import ByLength, ByPattern
from clickpen.flows.conversation import Conversation
from clickpen.flows.guardrail import Guardrail
from clickpen.flows.protocol import Outcome
from clickpen.flows.reflect import Critique, Reflect
from clickpen.flows.request import DetailedReply, ModelRequest, SentRequest, TypedReply
from clickpen.flows.router import Router
from clickpen.flows.task_kinds import first_of, kind_of
from clickpen.flows.team import Team
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.toolset import ResultWithMemory
from clickpen.flows.verdicts import Block, Blocked, SendBack
from clickpen.functions import to_text
from clickpen.injection import MemoryScope, hints_of
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.output import Attempt, represent
from clickpen.llm.tools import Tool, ToolReturn
from clickpen.stateless import AgentError, Server, Spawn, Stop
from clickpen.stateless.server import RunResult
from clickpen.testing.explorer.adversary import Adversary, Observers
from clickpen.testing.explorer.precision import Part, Precision
from clickpen.testing.explorer.samples import distinct, input_of, samples
from clickpen.testing.explorer.user_code import is_users, named_by
from clickpen.testing.explorer.views import tool_rounds
from clickpen.testing.explorer.wording import show, show_call
from clickpen.testing.simulation import RunningTask

SAMPLE_USAGE = Usage(1, 100, 10, dollars=0.01)
WALK_REPLIES = 12  # A random walk chooses among this many replies with calls.
MAX_CACHED = 20_000  # tasks
_FAILURE = RuntimeError("a sample failure")
_UNKNOWN = OutcomeUnknown("a sample failure")
_REASON = "a sample reason"
_CALLS = "the model calls "
_CALL = re.compile(r"(?: and )?([\w-]+)(\()?")


class Ending(NamedTuple):
    """`label` names the step in a replay, and `story` is its line in a trace, if that differs."""

    label: str
    outcome: Done | Failed
    fails: bool = False  # A failure counts against `max_failures`.
    story: str = ""
    needs: Part | None = None  # set if it is possible only because this part is left out
    instant: bool = False  # True if only pure code ran, so that the task cannot be slow


class Outcomes:
    """Lists each task's endings. Unless `pairs` is True, a reply has at most one call."""

    def __init__(
        self, observers: Observers, adversary: Adversary, precision: Precision, *, pairs: bool
    ) -> None:
        self._observers, self._adversary, self.pairs = observers, adversary, pairs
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

    def requests(self, member: MachineInfo, running: RunningTask, context: object) -> list[Chain]:
        """Return a request's chain as the agent's pure hooks would send it."""
        chain = first_of(Chain, running.args)
        sent = self._prepared(member, running, context)
        return [chain] if sent is None else [o.value[0].chain for o in sent if isinstance(o, Done)]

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
            found = _as_endings(name, values, kind, args)
            return (
                [self._reviewed(machine, args, end, context) for end in found]
                if built_in
                else found
            )
        if kind == "model":
            found = _as_endings(name, given, kind, args) if given is not None else []
            return self._through_hooks(
                member, running, context, found or self._replies(member, args, only)
            )
        if given is not None:
            return _as_endings(name, given, kind, args)
        if kind == "screen":
            return self._screenings(member, running, context, built_in)
        match method, machine:
            case "ask_model", Answer(output=output) if chain is not None:
                return _attempts(
                    chain,
                    self._texts() if output is str else self._samples(output, "an Answer's output"),
                )
            case "check_input" | "check_steering" | "check_call" | "check_output", Guardrail():
                return self._verdicts(machine, method, args, context)
            case "choose", Router():
                return self._routes(machine, args, context)
            case "criticise", Reflect() if built_in:
                critiques = [*samples(Critique), _FAILURE]
                return self._run(machine.criticise, args, context, lambda f: critiques, name)
            case "review_result" | "read_answer", ToolLoop() if built_in:
                return self._run(getattr(machine, method), args, context, lambda f: [None], name)
            case "filter_chain", Team() if built_in:
                return self._run(
                    machine.filter_chain, args, context, lambda f: [chain, _FAILURE], name
                )
            case "summarize", Conversation() if chain is not None:
                return _summaries(chain, args[1])
            case "perform", Server():
                return _server_runs(machine, *args)
        key = member, method, running.task.retry
        if key not in self._cache:
            values = self._samples(member.tasks[method][0], f"the task {method}")
            self._cache[key] = _as_endings(name, [*values, *_errors(member, running)], kind, args)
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

    def _texts(self) -> list[str]:
        """Return a model's answers. A long one takes a conversation over its `summarize_at`."""
        if "texts" not in self._cache:
            machines = (info.machine for info in self._observers.tools)
            limits = [m.summarize_at for m in machines if isinstance(m, Conversation) and m.model]
            size = max(filter(None, limits), default=0)
            self._cache["texts"] = [*self._adversary.answers, *(["Long. " * size] if size else [])]
        texts: list[str] = self._cache["texts"]
        return texts

    def _replies(self, member: MachineInfo, args: tuple[Any, ...], only: Any) -> list[Ending]:
        chain, bound = first_of(Chain, args), self._scenario.max_tool_rounds
        with_tools = next((arg for arg in reversed(args) if isinstance(arg, bool)), True)
        texts = self._texts() if with_tools else ["An answer."]
        endings = [Ending(_answer_label(t), Done(Reply(Assistant(t), SAMPLE_USAGE))) for t in texts]
        if with_tools and (bound is None or tool_rounds(chain) < bound):
            endings += self._calling(member, len(chain), only)
        unusable = {
            "the model refuses": Reply(Assistant("No."), SAMPLE_USAGE, "refusal"),
            "the model is cut off": Reply(Assistant("An ans"), SAMPLE_USAGE, "length"),
        }
        endings += [Ending(label, Done(reply), True) for label, reply in unusable.items()]
        return endings + _MODEL_ERRORS + (self._typed_replies(member.machine) if with_tools else [])

    def _calling(self, member: MachineInfo, length: int, only: Any) -> list[Ending]:
        """Return the replies with calls: each call, each ordered pair, and an unknown tool."""
        if not (calls := self._adversary.calls(member)):
            return []
        tools = self._observers.tools[member]
        plainest = {name: self._adversary.arguments(tool)[0] for name, tool in tools.items()}

        def ending(requests: Sequence[tuple[str, str]]) -> Ending:
            made = tuple(ToolCall(f"call_{length}_{n}", *call) for n, call in enumerate(requests))
            names = (n if plainest.get(n, "{}") == text else f"{n}({text})" for n, text in requests)
            story = _CALLS + " and ".join(show_call(n, json.loads(text)) for n, text in requests)
            reply = Done(Reply(Assistant(calls=made), SAMPLE_USAGE))
            return Ending(_CALLS + " and ".join(names), reply, story=story)

        unknown = [("no_such_tool", "{}")]
        if isinstance(only, str):
            named = _calls_in(only, plainest) if only.startswith(_CALLS) else None
            return [ending(named)] if named else []
        if only is not None:
            by_tool = [[call for call in calls if call[0] == name] for name in tools]
            groups = [*filter(None, by_tool), unknown]
            sizes = (1 + n % 3 // 2 for n in range(WALK_REPLIES))
            return [ending([only.choice(only.choice(groups)) for _ in range(n)]) for n in sizes]
        if (member, length) not in self._cache:
            pairs = product(calls, repeat=2) if self.pairs else ()
            self._cache[member, length] = [*map(ending, (*zip(calls), *pairs, unknown))]
        endings: list[Ending] = self._cache[member, length]
        return endings

    def _typed_replies(self, machine: object) -> list[Ending]:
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

    def _prepared(
        self, member: MachineInfo, running: RunningTask, context: object
    ) -> list[Done | Failed] | None:
        """Return what an agent's prompt, `when` and hooks make of a request, if it has any."""
        agent, args = member.machine, running.args
        if not isinstance(agent, ToolLoop | Answer) or is_users(
            getattr(agent, running.task.method)
        ):
            return None
        is_loop, requester = isinstance(agent, ToolLoop), agent._requester
        if not (requester.hooks or (isinstance(agent, ToolLoop) and agent._toolset.hides_some)):
            return None
        tools = agent._toolset.all if isinstance(agent, ToolLoop) and args[1] else ()
        purpose: Any = "summary" if is_loop and running.task.method == "ask_summary" else "reply"
        request = ModelRequest(args[0], tools, agent.model or "", purpose=purpose)
        conditions = [tool._when.function for tool in tools if tool._when]

        def sampled(function: object) -> list[Any]:
            return ["A prompt." if function is agent.system else function in conditions or None]

        with MemoryScope(request.chain.memory):
            work = partial(requester.prepare, request, context)
            return [outcome for outcome, *_ in self._runner.outcomes(work, context, sampled)]

    def _through_hooks(
        self, member: MachineInfo, running: RunningTask, context: object, endings: list[Ending]
    ) -> list[Ending]:
        if (prepared := self._prepared(member, running, context)) is None:
            return endings
        if isinstance(outcome := prepared[0], Failed):
            return [Ending(f"a hook raises {show(outcome.error)}", outcome)]
        (request, system), requester = outcome.value, member.machine._requester  # type: ignore[attr-defined]
        sent = SentRequest(request.chain, tuple(tool.name for tool in request.tools), "", {})

        def hooked(ending: Ending) -> Ending:
            if not isinstance(reply := getattr(ending.outcome, "value", None), Reply):
                return ending
            with MemoryScope(request.chain.memory):
                work = partial(requester.review, reply, context)
                seen, *_ = next(self._runner.outcomes(work, context, lambda function: [None]))
            if isinstance(seen, Done):
                parts = seen.value.message, seen.value.usage, seen.value.finish
                seen = Done(DetailedReply(*parts, sent, system, getattr(reply, "typed", None)))
            return ending._replace(outcome=seen)

        return list(map(hooked, endings))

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
            self._cache[key] = [*distinct(values), _FAILURE, _UNKNOWN]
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
        work = partial(agent._toolset.review, args[0], result, context, memory, changed)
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
            _FAILURE,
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
            choose, sampled = Router.choose.__get__(router), [*choices, _FAILURE]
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


_MODEL_ERRORS = [
    Ending("the model is unavailable", Failed(ModelUnavailable("overloaded")), True),
    Ending("the model rejects the request", Failed(ModelError("bad request")), True),
    Ending("the model finds the chain too long", Failed(ChainTooLong("too long")), True),
]


def _answer_label(value: object) -> str:
    if isinstance(value, str) and value.startswith("Long. "):
        return "the model answers at length"
    return "the model answers" if value == "An answer." else f"the model answers {show(value)}"


def _calls_in(label: str, plainest: dict[str, str]) -> list[tuple[str, str]] | None:
    """Read the calls back from a label, such as `the model calls a and b({"n":1})`."""
    calls, at = [], len(_CALLS)
    while found := _CALL.match(label, at):
        text, at = plainest.get(found[1], "{}"), found.end()
        if found[2]:
            try:
                end = json.JSONDecoder().raw_decode(label, at)[1]
            except ValueError:
                return None
            text, at = label[at:end], end + 1
        if found[1] not in (*plainest, "no_such_tool"):
            return None
        calls.append((found[1], text))
    return calls


def _as_endings(
    name: str, values: Sequence[Any], kind: str | None, args: tuple[Any, ...]
) -> list[Ending]:
    """Make an ending of each value, wrapped as a `ToolResult` or `Reply` if the kind needs that."""
    if isinstance(values, str | bytes) or not isinstance(values, Sequence) or not values:
        raise TypeError(f"the outcomes of {name} are a list of values and exceptions")
    endings = []
    for value in values:
        value = value() if isinstance(value, type) and issubclass(value, Exception) else value
        failed, outcome = isinstance(value, Exception), value
        subject = f"the {'tool' if kind == 'tool' else 'task'} {name}"
        label = f"{'raises' if failed else 'returns'} {show(value)}"
        if failed:
            story = "may or may not have taken effect" if value is _UNKNOWN else label
            story = "fails" if value is _FAILURE else story
        else:
            story = "succeeds" if value in (None, "ok") else f"returns {show(value, 300)}"
        if kind == "tool" and not isinstance(value, ToolResult | OutcomeUnknown):
            outcome = _tool_result(first_of(ToolCall, args).id, value)
        elif kind == "model" and isinstance(value, str | Assistant):
            message = Assistant(value) if isinstance(value, str) else value
            length = len(first_of(Chain, args))
            calls = [replace(c, id=f"call_{length}_{n}") for n, c in enumerate(message.calls)]
            subject = "the model"
            outcome = Reply(replace(message, calls=tuple(calls)), SAMPLE_USAGE)
            listed = " and ".join(f"{call.name}({call.arguments})" for call in calls)
            story = label = f"calls {show(listed)[1:-1]}" if calls else f"says {show(value)}"
        ending = Failed(outcome) if isinstance(outcome, Exception) else Done(outcome)
        endings.append(Ending(f"{subject} {label}", ending, failed, f"{subject} {story}"))
    return endings


def _tool_result(id: str, value: object) -> ToolResult:
    if isinstance(value, Exception):
        return ToolResult(id, f"{type(value).__name__}: {value}", True, (), "failed")
    if not isinstance(value, ToolReturn):
        return ToolResult(id, to_text(value), False, (), "done")
    changed = value.memory if isinstance(value.memory, tuple) else (value.memory,)
    memory, files = tuple(item for item in changed if item is not None), tuple(value.attachments)
    return ResultWithMemory(id, to_text(value.value), False, files, "done", memory=memory)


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
    yield _FAILURE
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


def _attempts(chain: Chain, values: list[Any]) -> list[Ending]:
    def attempt(reply: Reply, value: object, problem: str | None = None) -> Done:
        return Done(Attempt(chain.after(reply), reply, value, problem))

    endings = []
    for value in values:
        reply = Reply(Assistant(represent(value).strip() or json.dumps("")), SAMPLE_USAGE)
        endings.append(Ending(_answer_label(value), attempt(reply, value)))
    invalid = attempt(Reply(Assistant("Not valid."), SAMPLE_USAGE), None, "a sample")
    refusal = attempt(Reply(Assistant("No."), SAMPLE_USAGE, "refusal"), None, "it was a refusal")
    endings.append(Ending("the model's reply is not valid", invalid, True))
    endings.append(Ending("the model refuses", refusal, True))
    return endings + _MODEL_ERRORS


def _summaries(chain: Chain, keep: int) -> list[Ending]:
    start = Chain(chain.system, memory=chain.memory).note("A summary.")
    kept = [m if len(m.text) < 1_000 else replace(m, text="Long.") for m in chain.last(keep)]
    summarised = Done(Outcome(None, start.add(*kept) if chain else chain, SAMPLE_USAGE))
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
