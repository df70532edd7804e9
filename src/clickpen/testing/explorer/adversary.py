"""The values that the explorer tries for an agent: its calls, their results, and what people say.

A value varies only where some code of the user's could tell the difference, and then it is tried at
and beside each constant in that code. Tools that nothing can tell apart are tried as one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Annotated, Any, Literal, Union

from clickpen.core.blueprint import Blueprint, MachineInfo
from clickpen.core.events import Done
from clickpen.core.record import Record, RecordedCall
from clickpen.core.typecheck import alternatives
from clickpen.flows.guardrail import Guardrail
from clickpen.flows.past import Past
from clickpen.flows.protocol import Outcome
from clickpen.flows.reflect import Reflect
from clickpen.flows.router import Router
from clickpen.flows.rule import Rule
from clickpen.flows.task_kinds import tools_of
from clickpen.functions import InvalidArguments
from clickpen.injection import MemoryScope, call_with_context, hints_of
from clickpen.llm.messages import ToolCall
from clickpen.llm.tools import Tool, ToolReturn
from clickpen.testing.explorer.copied_loop import without_settings
from clickpen.testing.explorer.inline import InlineRunner
from clickpen.testing.explorer.mutation import new_verdicts
from clickpen.testing.explorer.precision import Precision
from clickpen.testing.explorer.rule_checks import SAID, RuleChecker
from clickpen.testing.explorer.samples import (
    MAX_COMBINATIONS,
    MAX_SAMPLES,
    MAX_TEXT,
    MAX_WORDS,
    combinations,
    distinct,
    field_hints,
    samples,
    texts_in,
    whole_samples,
)
from clickpen.testing.explorer.scenario import Scenario
from clickpen.testing.explorer.user_code import attributes_in, is_users, mentions, named_by

_NOT_VALUES = {"allowed", "running", "done", "failed", "unknown"}  # the statuses of calls


class Observers:
    """The user's code in a scenario, by what it may look at."""

    def __init__(self, scenario: Scenario, plan: Blueprint, runner: InlineRunner) -> None:
        self.scenario, self.runner = scenario, runner
        self._more_arguments: dict[Hashable, list[str]] = {}
        machines = [info.machine for info in plan.machines.values()]
        self.tools = {info: tools_of(info) for info in plan.machines.values()}
        self.own_machines = [machine for machine in machines if is_users(type(machine))]
        self.guards = [machine for machine in machines if isinstance(machine, Guardrail)]
        self.routers = [m for m in machines if isinstance(m, Router) and callable(m.classify)]
        critics = [m.critic for m in machines if isinstance(m, Reflect) and callable(m.critic)]
        self.hooks = [hook for m in machines for name in _HOOKS for hook in getattr(m, name, ())]
        conditions = [
            getattr(m, name, None) for m in machines for name in ("stop_condition", "filter")
        ]
        self.of_input = [check for guard in self.guards for check in guard.input]
        self.of_input += [router.classify for router in self.routers]  # type: ignore[misc]
        self.of_output = [*(check for guard in self.guards for check in guard.output), *critics]
        # These can look at any call, and at more than calls.
        self.of_all = [*scenario.invariants, *self.own_machines, *scenario.goal_predicates()]
        self.of_calls = [*self.of_all, *self.hooks, *(c for g in self.guards for c in g.tools)]
        self.of_calls += [f for f in (*scenario.outcomes.values(), *conditions) if _is_users(f)]
        self.rules = list(
            dict.fromkeys([*scenario.rules, *(r for g in self.guards for r in g.rules)])
        )
        # These may branch on the text of an answer, and are not tasks.
        self.of_answers = [f for f in conditions if _is_users(f)]
        self.of_answers += [m for m in self.own_machines if _reads_answers(m)]
        self.systems = [m.system for m in machines if callable(getattr(m, "system", None))]  # type: ignore[attr-defined]

    @property
    def exist(self) -> bool:
        every = [tool for tools in self.tools.values() for tool in tools.values()]
        options = any(callable(tool.approval) or tool._when for tool in every)
        return bool(options or self.of_calls or self.of_input or self.of_output or self.rules)

    def constants(self, code: Iterable[object]) -> list[Any]:
        """Return what this code may compare with. It ends in None, so that it is never empty."""
        names = {name for tools in self.tools.values() for name in tools} | _NOT_VALUES
        named = named_by(_readable(code))
        return [*(v for v in named if not (isinstance(v, str) and v in names)), None]

    def contexts(self) -> list[Any]:
        """Return the contexts to start with: the given one, or samples of its type."""
        context = self.scenario.context
        if context is None or not self.scenario.is_sampled("context"):
            return [context]
        return distinct([context, *self._read_samples(type(context))])

    def memories(self, cls: type) -> list[Any]:
        """Return the values to which a tool may set a memory."""
        return self._read_samples(cls) or samples(cls, 1)[:4]

    def _read_samples(self, cls: type) -> list[Any]:
        """Return the samples of a context or a memory, if some code that runs may read it."""
        every = [tool for tools in self.tools.values() for tool in tools.values()]
        options = [f for tool in every for f in (tool.approval, tool._when and tool._when.function)]
        code = [*filter(callable, options), *self.of_input, *self.of_output, *self.of_calls]
        readers = [f for f in (*code, *self.rules) if _takes(f, cls) or cls in named_by([f])]
        return whole_samples(cls, self.constants(readers)) if readers else []

    def texts_of_invariants(self, *attributes: str) -> list[str]:
        """Return the texts in the invariants and goals that read one of these attributes."""
        code = [*self.scenario.invariants, *self.scenario.goal_predicates()]
        readers = [f for f in code if attributes_in([f]).intersection(attributes)]
        return list(_short(texts_in(self.constants(readers))))

    def more_arguments(self, tool: Tool, found: list[str], rules: Sequence[Rule]) -> list[str]:
        """Return arguments on which the pure functions give verdicts that those found do not."""
        rules = [
            r for r in rules if r._arguments or r._takes_all or ToolCall in r._special.values()
        ]
        checks = [check for guard in self.guards for check in guard.tools]
        asks = [tool.approval] if callable(tool.approval) else []
        checks, asks = (list(filter(self.runner.may_run, each)) for each in (checks, asks))
        if (key := (tool, *found, *rules)) not in self._more_arguments:
            named = named_by(_readable([*rules, *checks, *asks]))
            judge = partial(self._verdicts, tool, rules, checks, bool(asks))
            self._more_arguments[key] = new_verdicts(found, named, judge) if named else []
        return self._more_arguments[key]

    def _verdicts(
        self, tool: Tool, rules: Sequence[Rule], checks: Sequence[Any], asks: bool, text: str
    ) -> Hashable | None:
        try:
            arguments = tool.validate(text)
        except ValueError:
            return None
        call, found = ToolCall("", tool.name, text), list[Hashable]()
        for context in self._few_contexts:
            for rule, past in product(rules, self._pasts):
                verdict = rule.judge(call, arguments, past, context)
                found.append(verdict and verdict.action)
            works = [partial(call_with_context, check, call, context) for check in checks]
            works += [partial(tool.why_ask, text, context=context)] if asks else []
            for work in works:
                with MemoryScope(()):
                    outcome, *_ = next(self.runner.outcomes(work, context, lambda f: [None]))
                found.append(type(getattr(outcome, "value", outcome)).__name__)
        return tuple(found)

    @cached_property
    def _few_contexts(self) -> list[Any]:
        return self.contexts()[:4]

    @cached_property
    def _pasts(self) -> tuple[Past, Past]:
        """A past with no calls, and one with a call of each tool."""
        tools = {name: [tool] for each in self.tools.values() for name, tool in each.items()}
        full = empty = Record().saying("hello")
        for name, (tool,) in tools.items():
            arguments = _sample_arguments(tool, [], [])[0]
            full = full.adding(RecordedCall(name, arguments, "done", None, "ok"))
        return Past(empty, tools), Past(full, tools)

    def texts(self, first: str, checks: Sequence[Any], more: Iterable[str] = ()) -> list[str]:
        """Return `first`, and a text for each other way in which the pure checks can respond."""
        pure = [check for check in checks if self.runner.may_run(check)]
        constants = self.constants(pure)
        lengths = ["x" * (n + 1) for n in constants if type(n) is int and 1 < n < MAX_TEXT]
        found: dict[Hashable, str] = {}
        patterns = texts_in(c for c in constants if isinstance(c, re.Pattern))
        for text in (first, *patterns, "something else", *texts_in(constants), *lengths):
            found.setdefault(tuple(self._response(check, text) for check in pure), text)
        return list(dict.fromkeys([*found.values(), *more]))

    def _response(self, check: Callable[..., Any], text: str) -> Hashable:
        work = partial(call_with_context, check, text, self.scenario.context)
        outcome, *_ = next(self.runner.outcomes(work, self.scenario.context, lambda f: [None]))
        if not isinstance(outcome, Done):
            return type(outcome.error).__name__
        fallbacks = (router.fallback for router in self.routers if router.classify is check)
        value: Any = next(fallbacks, None) if outcome.value is None else outcome.value
        if hasattr(value, "value") and not hasattr(value, "name"):  # a rewrite, and not an enum
            return bool(value.value == text)
        return repr(getattr(value, "accepted", getattr(value, "route", value)))[:60]


_HOOKS = "before_model", "after_model", "after_tool"


class Adversary:
    """The samples for one search. With `widest`, every value varies, as the random walks need."""

    def __init__(
        self, observers: Observers, precision: Precision, rules: RuleChecker | None, *, widest: bool
    ) -> None:
        self._observers, self._scenario, self._checker = observers, observers.scenario, rules
        self._exact, self._read = frozenset(precision.exact), frozenset(precision.read_arguments)
        self._widest, self._mutates = widest or not self._scenario.reduce, not widest
        self._rules = rules.running_rules() if rules and not self._widest else observers.rules
        self._reads = rules.active_reads() if rules else []
        self._given = self._scenario.arguments
        self._arguments: dict[Tool, list[str]] = {}
        self._calls: dict[MachineInfo, list[tuple[str, str]]] = {}
        self.stands_for: dict[str, list[str]] = {}  # the other tools that each tool is tried for

    def calls(self, member: MachineInfo) -> list[tuple[str, str]]:
        """Return the calls that an agent's model may make, as pairs of a name and JSON."""
        if member not in self._calls:
            kinds: dict[Hashable, list[Tool]] = {}
            for tool in self._observers.tools[member].values():
                kinds.setdefault(self._kind(tool), []).append(tool)
            self.stands_for |= {k[0].name: [tool.name for tool in k[1:]] for k in kinds.values()}
            tools = [alike[0] for alike in kinds.values()]
            self._calls[member] = [(t.name, text) for t in tools for text in self.arguments(t)]
        return self._calls[member]

    def arguments(self, tool: Tool) -> list[str]:
        """Return the arguments to try for a tool, as JSON. The first is the plainest."""
        if tool not in self._arguments:
            given, (varied, constants) = self._given.get(tool.name), self._observed_parameters(tool)
            if given is not None:
                found = [_checked(tool, values) for values in given]
            else:
                found = _sample_arguments(tool, varied, constants)
            if given is None and varied and self._mutates:
                covering = [rule for rule in self._rules if rule.covers(tool.name)]
                found += self._observers.more_arguments(tool, found, covering)
            self._arguments[tool] = found if varied or self._widest else found[:1]
        return self._arguments[tool]

    def edits(self, tool: Tool) -> list[str]:
        """Return the arguments that a person may put in place of a call's."""
        found = self.arguments(tool)
        if len(found) == 1 and not (
            self._observers.of_all or self._widest
        ):  # Nothing would notice an edit.
            return []
        return found if len(found) > 1 else _sample_arguments(tool, tool._parameter_names(), [])[:2]

    def results(self, tool: Tool) -> list[Any]:
        """Return what a tool may return: samples of its type, if anything reads its result."""
        unread, in_chain, read = self.results_by_reader(tool)
        if self._widest or any((tool.name, "result") in reads.fields for reads in self._reads):
            return read
        return in_chain if self._observers.hooks or "chain" in self._exact else unread

    def results_by_reader(self, tool: Tool) -> tuple[list[Any], list[Any], list[Any]]:
        """Return the results to try if nothing reads them, or code reads the chain, or the past."""
        try:
            hint = hints_of(tool._function).get("return", Any)
        except TypeError:
            hint = Any
        options, observers = alternatives(hint), self._observers
        useless = ("text",) if len(options) > 1 else ("text", None)

        def typed(constants: list[Any]) -> list[Any]:
            found = [v for v in samples(hint, 1, constants) if v not in useless]
            found = [value for value in found if not isinstance(value, ToolReturn)]
            plain = ["ok"] if not found or str in options or Any in options else []
            return distinct([*plain, *found])[:MAX_COMBINATIONS]

        constants = observers.constants([*observers.rules, *self._scenario.invariants])
        return ["ok"], typed(observers.texts_of_invariants("text")), typed(constants)

    @cached_property
    def questions(self) -> list[str]:
        """The texts that the user may send."""
        said = [r for r in self._rules if self._widest or self._reads_said(r)]
        more = _short(
            texts_in(self._observers.constants(r for r in said if mentions([r.function], "said")))
        )
        more = [*more, *self._observers.texts_of_invariants("said", "question", "text")]
        return self._observers.texts("hello", self._observers.of_input, more[:MAX_SAMPLES])

    @cached_property
    def answers(self) -> list[str]:
        """The texts that a model may answer with."""
        more = self._observers.texts_of_invariants("output", "value", "answer", "text")
        more += _short(texts_in(self._observers.constants(self._observers.of_answers)))
        return self._observers.texts("An answer.", self._observers.of_output, more)

    def _reads_said(self, rule: Rule) -> bool:
        return any(SAID in reads.depths for reads in self._reads)

    def _observed_parameters(self, tool: Tool) -> tuple[list[str], list[Any]]:
        """Return the parameters that some code reads, and the constants in that code."""
        observers, own = self._observers, tool._parameter_names()
        covering = [rule for rule in self._rules if rule.covers(tool.name)]
        code: list[Any] = [rule for rule in covering if rule._arguments]
        names = {name for rule in covering for name in rule._arguments}
        whole: list[Any] = [rule for rule in covering if rule._takes_all]
        if callable(tool.approval) and observers.runner.may_run(tool.approval):
            code.append(tool.approval)
            names.update(tool._rule_params)
        if self._widest or any((tool.name, "arguments") in reads.fields for reads in self._reads):
            whole += [*self._rules, *self._scenario.invariants]
        if self._widest or tool.name in self._read:
            whole += [*observers.of_calls, *covering]
        constants = observers.constants([*code, *whole])
        if whole or not self._scenario.reduce:
            keys = {value for value in constants if isinstance(value, str)} & set(own)
            loops = attributes_in(_readable(whole)) & {"arguments", "values", "items"}
            names.update(own if loops or not keys else keys)
        if "doubts" in self._exact and not (tool.idempotent or names & set(own)):
            return own[:1], []  # A call must be able to differ from one that is in doubt.
        constants = [value for value in constants if not (isinstance(value, str) and value in own)]
        return [name for name in own if name in names], constants

    def _kind(self, tool: Tool) -> Hashable:
        """Return a key that two tools share only if nothing can tell them apart."""
        name, scenario = tool.name, self._scenario
        named = self._widest or self._observers.of_calls or name in scenario.outcomes
        named = named or any(rule.covers(name) for rule in self._rules) or name in self._read
        keys = [key for reads in self._reads for key in reads.depths]
        named = named or any(name in key or not key for key in keys)
        special = tool._when or tool._answer or tool._handoff or hasattr(tool, "flow")
        if named or special or callable(tool.approval):
            return name
        free = self._checker.free if self._checker else []
        judged = self._checker and self._checker.actions_on(name, free)
        return tool.idempotent, tool.approval, tool._timeout, tool._alone, tool._changes, judged


def _sample_arguments(tool: Tool, varied: Sequence[str], constants: list[Any]) -> list[str]:
    from pydantic_core import to_json

    if hasattr(tool, "_model"):
        hints = field_hints(tool._model)
    else:
        hints = {name: hint_of(part) for name, part in tool.parameters["properties"].items()}
    choices = {name: samples(hint, 1)[:1] for name, hint in hints.items()}
    choices |= {n: distinct([*choices[n], *samples(hints[n], 0, constants)]) for n in varied}
    found = []
    for values in combinations({name: each for name, each in choices.items() if each}):
        with suppress(ValueError):  # The tool's own validators may reject a sample.
            tool.validate(text := to_json(values, by_alias=True).decode())
            found.append(text)
    return found or ["{}"]


def hint_of(schema: Mapping[str, Any]) -> Any:
    """Return a type whose samples are those of a JSON schema, as far as it is a simple one."""
    from pydantic import Field, create_model

    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else ()):
        return Literal[tuple(c for c in choices if isinstance(c, Hashable))]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return Union[tuple(map(hint_of, options))]  # noqa: UP007
    kind = schema.get("type")
    kind = kind[0] if isinstance(kind, list) and kind else kind
    if kind == "array":
        return list[hint_of(schema.get("items") or {})]  # type: ignore[misc]
    if kind == "object":
        parts = enumerate((schema.get("properties") or {}).items())
        fields: Any = {
            f"field_{n}": (hint_of(part), Field(alias=name)) for n, (name, part) in parts
        }
        return create_model("Sample", **fields)
    limits: Any = {ours: schema[key] for key, ours in _LIMITS.items() if key in schema}
    scalar = {"integer": int, "number": float, "boolean": bool, "null": None}.get(str(kind), str)
    return Annotated[scalar, Field(**limits)] if limits else scalar


_LIMITS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_LIMITS |= {"minLength": "min_length", "maxLength": "max_length"}


def _checked(tool: Tool, values: Mapping[str, Any]) -> str:
    from pydantic_core import to_json

    try:
        tool.validate(text := to_json(values, by_alias=True).decode())
    except InvalidArguments as error:
        raise TypeError(f"arguments[{tool.name!r}] has {json.loads(text)}, but {error}") from None
    return text


def _short(texts: Iterable[str]) -> Iterable[str]:
    return (text for text in texts if text.strip() and len(text.split()) <= MAX_WORDS)


def _reads_answers(machine: object) -> bool:
    return Outcome in named_by([machine]) or bool(attributes_in([machine]) & {"output", "text"})


def _is_users(value: object) -> bool:
    return callable(value) and is_users(value)


def _readable(code: Iterable[object]) -> list[object]:
    functions = (item.function if isinstance(item, Rule) else item for item in code)
    return [part for function in functions for part in without_settings(function)]


def _takes(function: Any, cls: type) -> bool:
    """Return True if a function has a parameter of this class, or a machine has it as context."""
    if hasattr(function, "context_types"):
        return bool(function.context_types())
    try:
        hints = hints_of(_readable([function])[0]).values()  # type: ignore[arg-type]
    except TypeError:
        return False
    return any(cls in alternatives(hint) for hint in hints)
