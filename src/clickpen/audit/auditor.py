"""Judges a call that has already been made, and counts what each rule finds."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.record import Verdict
from clickpen.flows.past import Past, name_of
from clickpen.flows.rule import Rule, checked_rules
from clickpen.flows.task_kinds import own_tasks, tools_of
from clickpen.functions import InvalidArguments
from clickpen.llm.messages import ToolCall
from clickpen.llm.tools import Tool

_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Breach(NamedTuple):
    """`message` is the index of a message in a log, or the number of a step in a store."""

    id: Any
    message: int
    verdict: Verdict


class Unaudited(NamedTuple):
    """A part of a log or a store that could not be audited."""

    where: str
    why: str


Finding = Breach | Unaudited


class Auditor:
    """The rules of one audit, with what is known of their tools and tasks."""

    def __init__(self, target: Rule | Iterable[Rule] | AnyMachine) -> None:
        self.machine = target if isinstance(target, Machine) else None
        flows = list(blueprint(self.machine).machines.values()) if self.machine else []
        rules: object = [target] if isinstance(target, Rule) else target
        if self.machine:
            rules = [rule for flow in flows for rule in getattr(flow.machine, "_guard_rules", ())]
        self.rules = tuple(dict.fromkeys(checked_rules(rules)))
        self.tools: dict[str, list[Tool]] = {}
        self.tasks: dict[str, Callable[..., Any]] = {}
        self.histories = self.calls = 0  # how many were read
        self.judged, self.breaches = Counter[str](), Counter[str]()  # by the rule's name
        self._learned: set[object] = set()
        for flow in flows:
            for name, tool in tools_of(flow).items():
                self.tools.setdefault(name, []).append(tool)
            self.tasks |= {name: getattr(flow.machine, name) for name in own_tasks(flow)}
        self.learn(tool for rule in self.rules for tool in rule.tools.values())
        known = {name: [t._parameter_names() for t in tools] for name, tools in self.tools.items()}
        known |= {name: [list(signature_of(task).parameters)] for name, task in self.tasks.items()}
        for rule in self.rules:
            if rule.tools and rule.tools.keys() <= known.keys():
                rule.check_fit({name: [*known[name]] for name in rule.tools}, "the audit")
        self._general = [rule for rule in self.rules if not rule.tools]
        self._by_name = {
            name: [other for other in self.rules if other.covers(name)]
            for rule in self.rules
            for name in rule.tools
        }

    def rules_for(self, name: str) -> list[Rule]:
        return self._by_name.get(name, self._general)

    def learn(self, functions: Iterable[Any]) -> None:
        """Note the signatures of these tools and tasks. A name alone tells nothing."""
        for function in functions:
            if isinstance(function, str) or function in self._learned:
                continue
            self._learned.add(function)
            if (name := name_of(function)) in self.tools or name in self.tasks:
                continue
            if isinstance(function, Tool):
                self.tools[name] = [function]
            elif _is_task(function):
                self.tasks[name] = function
            else:
                with suppress(TypeError):  # Another framework's tool can take what ours cannot.
                    self.tools[name] = [Tool(function)]

    def arguments(self, call: ToolCall) -> dict[str, Any]:
        """Return the arguments, validated, or raise `ValueError` if they are no JSON object.

        The call may have run although today's signature rejects it. Then each argument that is
        valid by itself is validated, and the others stay as the model wrote them.
        """
        tools = self.tools.get(call.name, ())
        for tool in tools:
            try:
                return tool.validate(call.arguments)
            except InvalidArguments:
                pass
        return _validate_each(tools[0], call.args) if tools else call.args

    def judge(
        self,
        call: ToolCall,
        arguments: Callable[[], dict[str, Any]],
        past: Past,
        context: object,
        memory: Sequence[Any] = (),
    ) -> list[Verdict]:
        """Return all objections to a call. No rule can change the arguments of another."""
        verdicts, values = [], arguments()
        is_shared = _IMMUTABLE.issuperset(map(type, values.values()))
        for rule in self.rules_for(call.name):
            own = values if is_shared or not takes_arguments(rule) else arguments()
            if verdict := rule.judge(call, own, past, context, memory):
                verdicts.append(verdict)
            self.judged[rule.name] += 1
        return verdicts

    def breach(self, id: Any, message: int, verdict: Verdict) -> Breach:
        self.breaches[verdict.rule] += 1
        return Breach(id, message, verdict)

    def task_arguments(self, name: str, values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Name a task's arguments by its signature, which a store does not have."""
        if name not in self.tasks:
            raise LookupError(
                f"the parameters of the task {name} are not known: name it by its method, as in "
                f"Order.{name}, or audit with the machine that has the rules"
            )
        bound = signature_of(self.tasks[name]).bind(*values)
        bound.apply_defaults()
        yield from bound.arguments.items()


def takes_arguments(rule: Rule) -> bool:
    return bool(rule._arguments) or rule._takes_all


def signature_of(task: Callable[..., Any]) -> inspect.Signature:
    """Return a task's signature without `self`, whether or not the method is bound."""
    parameters = inspect.signature(task).parameters.values()
    return inspect.Signature([each for each in parameters if each.name != "self"])


def _is_task(function: Callable[..., Any]) -> bool:
    owner = getattr(function, "__self__", None)
    return isinstance(owner, Machine) or "self" in inspect.signature(function).parameters


def _validate_each(tool: Tool, given: dict[str, Any]) -> dict[str, Any]:
    values = tool.defaults | given
    for name, field in getattr(tool, "_fields", {}).items():  # A tool from a schema has none.
        if name in given:
            model = tool._model.model_construct()
            with suppress(ValidationError):
                model.__pydantic_validator__.validate_assignment(model, field, given[name])
                values[name] = getattr(model, field)
    return values
