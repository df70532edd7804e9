"""`@rule`: a pure function that may object to a call, given its arguments and the run's past."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import update_wrapper
from typing import Any

from clickpen.core.record import Verdict
from clickpen.core.states import suggest
from clickpen.flows.past import Past, name_of
from clickpen.flows.verdicts import Ask, Block, SendBack
from clickpen.injection import Injector, MemoryScope, Source, bound_names, hints_of, layers, unwrap
from clickpen.llm.messages import ToolCall
from clickpen.llm.tools import Tool

_BY_NAME = {"past": Past, "call": ToolCall}  # parameters that need no annotation


class Rule:
    """A function that `@rule` has marked. It can still be called as before."""

    def __init__(self, function: Callable[..., Any], tools: tuple[Any, ...]) -> None:
        source = unwrap(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        if inspect.iscoroutinefunction(source):
            raise TypeError(
                f"the rule {self.name} is async, but a rule is pure and never waits: for a check "
                "that needs I/O, use Guardrail(tools=[check])"
            )
        update_wrapper(self, function, updated=())
        self.function, self.tools = function, {name_of(tool): tool for tool in tools}
        self._injector = injector = Injector.of(function)
        if any(item.source in (Source.LIVE, Source.KEY) for item in injector.parameters.values()):
            raise TypeError(f"the rule {self.name} is pure, so it takes no client and no key")
        hints, skipped = hints_of(function), bound_names(function) | injector.parameters.keys()
        self._takes_all, self._special = False, dict[str, type]()
        self._arguments: dict[str, bool] = {}  # True for each that has no default
        for name, parameter in inspect.signature(function).parameters.items():
            special = hints.get(name, _BY_NAME.get(name))
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_all = True
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"the rule {self.name} gets its parameters by name, not as {name}")
            elif special is Past or special is ToolCall:
                self._special[name] = special
            elif name not in skipped:
                self._arguments[name] = parameter.default is parameter.empty

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Rule({self.name})"

    def covers(self, name: str) -> bool:
        return name in self.tools or not self.tools

    def check_fit(self, parameters: Mapping[str, list[Collection[str]]], where: str) -> None:
        """Raise unless its tools exist, and have its parameters. Tools may share a name."""
        for tool in self.tools:
            if tool not in parameters:
                hint = suggest(tool, parameters).replace("Its states", "They")
                hint = hint if parameters else "It has none."
                raise ValueError(
                    f"the rule {self.name} names {tool!r}, but {where} has no such tool or task. "
                    + hint
                )
        covered = [(t, own) for t, each in parameters.items() if self.covers(t) for own in each]
        for name, required in self._arguments.items():
            lacking = [(tool, own) for tool, own in covered if name not in own]
            if lacking and (required or len(lacking) == len(covered)):
                tool, own = lacking[0]
                fix = "give it a default" if len(lacking) < len(covered) else "use one of these"
                raise TypeError(
                    f"the rule {self.name} takes {name!r}, but the parameters of {tool} are "
                    f"{', '.join(own) or 'none'}: {fix}"
                )

    def _check_aliases(self, tools: Iterable[Tool]) -> None:
        """Raise if a function that the rule names is also a tool under a name that it does not."""
        for tool in (tool for tool in tools if not self.covers(tool.name)):
            for name, named in self.tools.items():
                if any(layer == named for layer in layers(getattr(tool, "_function", None))):
                    raise ValueError(
                        f"the rule {self.name} is about {name}, and the tool {tool.name} is the "
                        f"same function: name {tool.name!r} too, or give the rule {name!r} as text"
                    )

    def judge(
        self,
        call: ToolCall,
        arguments: Mapping[str, Any],
        past: Past,
        context: object = None,
        memory: Iterable[Any] = (),
        on_error: Callable[[Exception], object] | None = None,
    ) -> Verdict | None:
        """Return the rule's objection to a call, if any. A rule that fails objects too."""
        values = {n: v for n, v in arguments.items() if self._takes_all or n in self._arguments}
        values |= {name: past if cls is Past else call for name, cls in self._special.items()}
        try:
            if self._injector.parameters:
                with MemoryScope(memory if self._injector.memory_types else ()):
                    values |= self._injector.values(context)
            match self.function(**values):
                case None:
                    return None
                case Ask(reason):
                    return Verdict(self.name, "ask", str(reason), call.name, call.id)
                case SendBack(reason):
                    return Verdict(self.name, "send_back", str(reason), call.name, call.id)
                case Block(reason):
                    return Verdict(self.name, "block", str(reason), call.name, call.id)
                case other:
                    raise TypeError(
                        "a rule returns None to pass, or else SendBack(feedback), Block(reason) or "
                        f"Ask(reason), not {other!r:.60}"
                    )
        except Exception as error:
            if on_error:
                on_error(error)
            return Verdict(
                self.name, "error", f"{type(error).__name__}: {error}", call.name, call.id
            )


def rule(*tools: Callable[..., Any] | Tool | str) -> Callable[[Callable[..., Any]], Rule]:
    """Mark a function as a rule about these tools or tasks, or with none given, about all.

    The function takes any of the tool's parameters by name, and `Past`, the `ToolCall`,
    `Context[...]` and `Memory[...]`. It returns None, `SendBack`, `Block` or `Ask`.
    """
    for tool in tools:
        name_of(tool)  # This rejects anything else, such as a list.

    def marks_a_rule(function: Callable[..., Any]) -> Rule:
        if isinstance(function, Rule):
            raise TypeError(f"name all the tools of {function.name} in one @rule(a, b)")
        return Rule(function, tools)

    return marks_a_rule


def checked_rules(rules: object) -> tuple[Rule, ...]:
    """Return a list of rules as a tuple, or raise an error that says what is wrong with it."""
    if not isinstance(rules, Iterable) or isinstance(rules, str):
        raise TypeError("rules is a list: write rules=[one_rule]")
    found = tuple(rules)
    for item in found:
        if not isinstance(item, Rule):
            name = getattr(item, "__name__", repr(item))
            what = (
                "one of these has a bare @rule" if name == "marks_a_rule" else f"{name} is no rule"
            )
            raise TypeError(
                f"{what}: mark each with the tools that it is about, as in @rule(refund)"
            )
    return found
