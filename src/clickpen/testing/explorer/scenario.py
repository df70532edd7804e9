"""`Scenario` holds a machine, what may happen to it, its invariants and the search's bounds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.events import Info, Request, Shutdown, Undelivered
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.states import State
from clickpen.core.supervisor import AddChild, ListChildren, RemoveChild, Supervisor
from clickpen.core.typecheck import alternatives, format_type
from clickpen.flows.conversation import CancelTurn, Conversation, GetChain
from clickpen.flows.enforcer import call_parameters
from clickpen.flows.past import name_of
from clickpen.flows.protocol import GetAnswer
from clickpen.flows.rule import Rule, checked_rules
from clickpen.flows.task_kinds import check_task_name
from clickpen.llm.tools import Tool
from clickpen.stateless import Command, GetAgent, Pause, Resume, Server
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.samples import distinct, input_of, samples

Kind: TypeAlias = Literal[
    "crash",
    "unhandled",
    "edge",
    "unanswered",
    "postponed",
    "stuck",
    "endless",
    "chain",
    "invariant",
    "impure",
    "rule",
    "unreachable",
]

GivenOutcomes: TypeAlias = Mapping[str, Sequence[Any] | Callable[..., Sequence[Any]]]

SAMPLE: Any = object()


@dataclass(frozen=True)
class Scenario:
    """The arguments of `explore`, as a value for `clickpen check`. See docs/explorer.md."""

    machine: AnyMachine
    input: Any = SAMPLE
    _: KW_ONLY
    context: Any = SAMPLE
    casts: Sequence[Any] | None = None
    calls: Sequence[Any] | None = None
    outcomes: GivenOutcomes = field(default_factory=dict)
    invariants: Sequence[Callable[[Situation], bool]] = ()
    rules: Sequence[Rule] = ()
    reachable: Sequence[Callable[..., Any] | Tool | str] = ()
    ends: bool = False
    arguments: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    pure: Sequence[Callable[..., Any]] = ()
    impure: Sequence[Callable[..., Any]] = ()
    reduce: bool = True
    ignore: Sequence[Kind] = ()
    max_messages: int = 3
    max_failures: int = 1
    max_restarts: int = 1
    max_tool_rounds: int | None = None
    max_depth: int = 100
    max_states: int = 20_000
    walks: int = 100
    seed: int = 0
    _samples: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        plan = blueprint(self.machine)
        for name in ("casts", "calls", "invariants", "ignore", "reachable", "pure", "impure"):
            if not isinstance(getattr(self, name), list | tuple | None):
                raise TypeError(f"{name} is a list: write {name}=[...]")
        for name, value in vars(self).items():
            is_bound = name.startswith(("max_", "walks")) and (name, value) != (
                "max_tool_rounds",
                None,
            )
            if is_bound and not (type(value) is int and value >= 0):
                raise ValueError(f"{name} is a whole number from 0, not {value!r}")
        for kind in set(self.ignore) - set(get_args(Kind)):
            raise ValueError(f"ignore takes some of {get_args(Kind)}, not {kind!r}")
        if "impure" in self.ignore:
            raise ValueError("an impure machine cannot be explored, so that cannot be ignored")
        self._check_names(plan)
        missing = [name for name in ("input", "context") if getattr(self, name) is SAMPLE]
        missing += ["calls"] if self.casts is None and self.calls is None else []
        if self.input is SAMPLE:
            object.__setattr__(self, "input", input_of(self.machine))
        if self.context is SAMPLE:
            hints = [h for member in plan.machines.values() for h in member.machine.context_types()]
            hints += [hint for rule in self.rules for hint in rule._injector.context_types]
            values = (value for hint in alternatives(hints) for value in samples(hint))
            object.__setattr__(self, "context", next(values, None))
        if self.casts is None and self.calls is None:
            casts, calls = _default_messages(plan.root)
            object.__setattr__(self, "casts", casts)
            object.__setattr__(self, "calls", calls)
        for message in (*(self.casts or ()), *(self.calls or ())):
            plan.check_message(message.message if isinstance(message, Info) else message, "")
        sampled = {**self._samples, **{name: getattr(self, name) for name in missing}}
        object.__setattr__(self, "_samples", sampled)

    def is_sampled(self, name: str) -> bool:
        """Return True if the explorer chose the `input`, `context` or `calls`, and may vary it."""
        return name in self._samples and self._samples[name] is getattr(self, name)

    def goal_tools(self) -> list[Any]:
        """Return the items of `reachable` that are tools or tasks."""
        names = call_parameters(blueprint(self.machine).machines.values())
        return [goal for goal in self.reachable if isinstance(goal, str) or name_of(goal) in names]

    def goal_predicates(self) -> list[Any]:
        """Return the items of `reachable` that are functions of a situation."""
        tools = self.goal_tools() if self.reachable else []
        return [goal for goal in self.reachable if goal not in tools]

    def _check_names(self, plan: Blueprint) -> None:
        object.__setattr__(self, "rules", checked_rules(self.rules))
        for rule in self.rules:
            rule.check_fit(call_parameters(plan.machines.values()), plan.root.label)
        named = [goal for goal in self.reachable if isinstance(goal, str)]
        for name in (*self.arguments, *named, *(key.rpartition(".")[2] for key in self.outcomes)):
            check_task_name(plan, name)
        for name, given in self.arguments.items():
            if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
                raise TypeError(f"the arguments of {name} are a list of dicts, one for each call")


def bounds(scenario: Scenario) -> tuple[int, int, int]:
    return scenario.max_messages, scenario.max_failures, scenario.max_restarts


def _default_messages(root: MachineInfo) -> tuple[list[Any], list[Any]]:
    """Return the casts and calls to try, from the types that a machine and its flows accept."""
    casts: list[Any] = []
    calls: list[Any] = []
    for member in root.subtree():
        match member.machine:
            case Conversation():
                calls += "hello", CancelTurn(), GetChain()
            case Server():
                calls += Command(), Pause(), Resume(), GetAgent()
            case Supervisor(children=children, kinds=kinds):
                calls += ListChildren(), *map(RemoveChild, children)
                calls += [AddChild(f"new {kind}", kind) for kind in kinds]
            case machine:
                found = _sample_messages(member, alternatives(machine.accepts))
                plain = [m for m in found if not isinstance(m, Request)]
                calls += [m for m in found if isinstance(m, Request)]
                names = names_used_by(type(machine))
                called = "Call" in names and (found == plain or "Cast" not in names)
                calls += [m for m in plain if called and not isinstance(m, Info)]
                casts += [m for m in plain if "Cast" in names or not called or isinstance(m, Info)]
    if not root.accepts(GetAnswer()):  # It is meant only for an agent as a whole.
        calls = [m for m in calls if m != GetAnswer()]
    return distinct(casts), distinct(calls)


def names_used_by(cls: type) -> set[str]:
    """Return the names in a class's code, which show if it expects calls, casts or both."""
    members = (item for base in cls.__mro__ if base is not Machine for item in vars(base).values())
    functions = (value.function if isinstance(value, State) else value for value in members)
    return {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}


def _sample_messages(member: MachineInfo, hints: list[Any]) -> list[Any]:
    found: list[Any] = []
    for hint in hints:
        if not (values := samples(hint, 1)):
            raise TypeError(
                f"there are no samples of {format_type(hint)}, which {member.label} accepts: "
                "list the messages to try, in casts=[...] and calls=[...]"
            )
        if hint is not Shutdown:
            found += map(Info, values) if hint is Undelivered else values
    return found
