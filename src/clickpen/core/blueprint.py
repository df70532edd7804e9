"""A machine and every machine in its fields, by name, checked once.

A snapshot holds no object: flows, modules and tasks are names, and this is what they are looked up
in. The root is `""`, and the rest are paths of fields, such as `"routes[math].critic"`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_origin, get_type_hints

from clickpen.core.declared import Declared
from clickpen.core.errors import InvalidAction, InvalidMachine, Unstorable
from clickpen.core.events import Request, state_name
from clickpen.core.hints import Check, alternatives, checker, spell
from clickpen.core.machine import AnyMachine, Machine, overrides, warn_of_unreachable
from clickpen.core.states import covers, suggest
from clickpen.core.table import Table

_CACHE = "_clickpen_blueprint"
_MAX_CONTAINER_DEPTH = 4  # how far into a field's lists, dicts and dataclasses machines are sought


class Member:
    """One machine of the tree, with its checks compiled.

    Declarations are read from the instance, since each `Table` has its own.
    """

    def __init__(self, name: str, machine: AnyMachine) -> None:
        cls = type(machine)
        self.name, self.machine, self.label = name, machine, cls.__name__
        self.graph = machine._graph
        self.input_type, self.data_type, self.result_type, _ = machine._types
        self.fits_input, self.fits_result = checker(self.input_type), checker(self.result_type)
        self.fits_data = checker(self.data_type, deep=False)  # on each step, so in constant time
        self.fits_by_class = all(get_origin(h) is not Literal for h in alternatives(self.data_type))
        self.passed: type | None = None  # the class of the last data that was checked
        self.accepts, self.answers = checker(machine.accepts), checker(machine.answers)
        self.intercepts = checker(machine.intercepts)
        self.is_flow = overrides(cls, "init")  # else it is only a module
        self.parts: list[tuple[str, Member]] = []  # the machines in its own fields
        self.paths: dict[Member, list[str]] = {}  # the same, by machine
        self.tasks: dict[str, tuple[Any, Check]] = {}  # what each method returns

    def family(self) -> list[Member]:
        """This member and all below it, nearest first."""
        family, seen = [self], {self}
        for member in family:
            family += [part for part in member.paths if part not in seen]
            seen.update(member.paths)
        return family

    def accepted(self) -> dict[str, Any]:
        """The types of the messages that this flow, or one inside it, takes, by their names."""
        hints = (hint for each in self.family() for hint in alternatives(each.machine.accepts))
        return {spell(hint): hint for hint in hints}

    def rests_in(self, state: object) -> bool:
        return any(covers(node, state) for node in self.machine.rests)

    def is_a(self, name: str) -> bool:
        return any(base.__name__ == name for base in type(self.machine).__mro__)


class Blueprint:
    """All that `step` needs to know about a machine."""

    def __init__(self, root: AnyMachine) -> None:
        self.root = Member("", root)
        self.members = {"": self.root}
        self._by_identity = {id(root): self.root}
        self.declared = Declared()
        pending = [self.root]
        for member in pending:
            for path, machine in _parts(member.machine):
                if id(machine) not in self._by_identity:
                    name = f"{member.name}.{path}" if member.name else path
                    self.members[name] = self._by_identity[id(machine)] = Member(name, machine)
                    pending.append(self.members[name])
                member.parts.append((path, self._by_identity[id(machine)]))
                member.paths.setdefault(self._by_identity[id(machine)], []).append(path)
        for member in pending:
            self._check_edges(member)
            self._declare(member)
            self._check_answers(member)

    def member(self, machine: object, what: str) -> Member:
        if isinstance(machine, Machine) and id(machine) in self._by_identity:
            return self._by_identity[id(machine)]
        name = machine.__name__ if isinstance(machine, type) else type(machine).__name__
        raise InvalidAction(
            f"{what} takes a machine that is a field of this one, and this {name} is not. "
            f"Declare it as `flow: {name}`, and pass self.flow."
        )

    def module(self, flow: Member, module: object) -> Member:
        """The module that an action names: as itself, or by its class."""
        if isinstance(module, type):
            found = [member for member in flow.family() if type(member.machine) is module]
            if len(found) > 1:
                many = f"{flow.label} has {len(found)} of {module.__name__}"
                raise InvalidAction(f"{many}: pass the one that you mean")
            module = found[0].machine if found else module
        member = self.member(module, "a module action")
        for name in ("answers", "intercepts"):
            own = alternatives(getattr(flow.machine, name))
            if any(each not in own for each in alternatives(getattr(member.machine, name))):
                raise InvalidAction(
                    f"{member.label}.{name} has no effect on a module: declare it on {flow.label}"
                )
        return member

    def task(self, method: Callable[..., object]) -> tuple[Member, str]:
        """The machine and the name of a task's method."""
        member = self._by_identity.get(id(getattr(method, "__self__", None)))
        name = getattr(method, "__name__", "")
        if member is None or getattr(member.machine, name, None) != method:
            raise InvalidAction(
                "a task is a method of the machine, so that it can be found again by name: "
                f"write a method that calls {name or 'it'}, and pass task(self.that_method)"
            )
        if name not in member.tasks:
            self._declare_task(member, name)  # it failed before, and now says why
        return member, name

    def check_context(self, context: object) -> None:
        """Raise unless this is the context that every flow and tool asks for."""
        for member in self.members.values():
            for hint in member.machine.context_types():
                if not checker(hint)(context):
                    raise TypeError(
                        f"{member.label} needs a context of type {spell(hint)}, but got "
                        f"{spell(type(context))}: start the run with context=..."
                    )
        try:
            self.declared.require(context, "the context")
        except Unstorable:
            name = type(context).__name__
            raise TypeError(
                f"nothing in {self.root.label} asks for a context of type {name}: declare it as "
                f"Machine[Input, Data, Result, {name}], or in a tool as Context[{name}]"
            ) from None

    def check_message(self, message: object, flow: str) -> None:
        """Raise if this flow, and those inside it, could take this message in no state."""
        member = self.members[flow]
        if not (member.accepts(message) or any(each.accepts(message) for each in member.family())):
            raise TypeError(not_accepted(member, message))
        self.declared.require(message, "the message", "accepts")

    def _check_edges(self, member: Member) -> None:
        cls = type(member.machine)
        if not member.graph.edges:
            raise InvalidMachine(
                f"{member.label} has no states: mark methods with @state, or give it "
                "handle_event and edges = {state: [the states that it may go to], ...}"
            )
        if not member.graph.functions and not overrides(cls, "handle_event"):
            raise InvalidMachine(f"{member.label} has edges, but no handle_event")
        for source, module, target in member.graph.foreign():
            found = [other for other in self.members.values() if other.is_a(module)]
            edge = f"{member.label}.{state_name(source)} has an edge to '{module}.{target}'"
            if not found:
                raise InvalidMachine(f"{edge}, but no field of the machine holds a {module}")
            if not any(other.graph.has(target) for other in found):
                hint = suggest(target, found[0].graph.edges)
                raise InvalidMachine(f"{edge}, but {module} has no such state. {hint}")
        if member.graph.foreign() and member.is_flow:
            warn_of_unreachable(cls, [other.graph for other in member.family()])

    def _check_answers(self, member: Member) -> None:
        """A guard that has the wrong declaration would never be asked, and so let everything by."""
        inside = [each.machine for each in member.family()[1:]]
        consulted = [hint for machine in inside for hint in alternatives(machine.events)]
        for hint in alternatives(member.machine.accepts):
            is_request = isinstance(hint, type) and issubclass(hint, Request)
            if (
                is_request
                and hint in consulted
                and hint not in alternatives(member.machine.answers)
            ):
                raise InvalidMachine(
                    f"{member.label} accepts {hint.__name__}, which a flow inside it consults "
                    f"with: declare answers = {hint.__name__}, or it will not be asked"
                )

    def _declare(self, member: Member) -> None:
        cls, add = type(member.machine), self.declared.add
        for part, hint in zip(("input", "data", "result"), member.machine._types, strict=False):
            add(hint, f"the {part} of {member.label}")
        add(tuple(member.machine.context_types()), f"the context of {member.label}")
        add(tuple(member.machine.extra_types()), f"a type of {member.label}")
        for name in ("accepts", "answers", "events", "raises"):
            add(getattr(member.machine, name), f"{member.label}.{name}")
        for node in member.graph.edges:
            add(node if isinstance(node, type) else type(node), f"a state of {member.label}")
        # Tasks carry no mark, so any method may be one. One that cannot be is refused when started.
        for name in dir(cls):
            if name not in vars(Machine) and inspect.isfunction(inspect.getattr_static(cls, name)):
                with contextlib.suppress(Unstorable):
                    self._declare_task(member, name)

    def _declare_task(self, member: Member, name: str) -> None:
        where = f"the task {member.label}.{name}"
        try:
            hints = get_type_hints(getattr(member.machine, name))
        except (NameError, TypeError, AttributeError) as error:
            raise Unstorable(f"cannot read the annotations of {where}: {error}") from None
        for parameter, hint in hints.items():
            self.declared.add(hint, f"{parameter!r} of {where}")
        returns = hints.get("return", Any)
        member.tasks[name] = returns, checker(returns)


def blueprint(machine: AnyMachine) -> Blueprint:
    """The blueprint of a machine, which is immutable, so that it is worked out once."""
    cached: Blueprint | None = getattr(machine, _CACHE, None)
    if cached is not None and cached.root.machine is machine:  # a copy carries its original's
        return cached
    if isinstance(machine, type) and issubclass(machine, Machine):
        raise TypeError(f"expected a machine, not its class: write {machine.__name__}(...)")
    if not isinstance(machine, Machine):
        raise TypeError(f"expected a machine, not {type(machine).__name__}")
    cached = vars(machine)[_CACHE] = Blueprint(machine)
    return cached


def not_accepted(member: Member, message: object) -> str:
    if isinstance(message, type):
        return f"{member.label} was sent the class {message.__name__}: send an instance of it"
    kind = type(message).__name__
    what = repr(message) if isinstance(message, str) and len(message) < 40 else kind
    fix = f"Add to its `accepts`, as in accepts = {kind}."
    if isinstance(member.machine, Table):
        fix = "Send a member of that enum."
    return (
        f"{member.label} does not accept {what}: it accepts {spell(member.machine.accepts)}. {fix}"
    )


def field_of(path: str) -> str:
    """The field in which a part's path begins."""
    return path.replace("[", ".").partition(".")[0]


def _parts(machine: AnyMachine) -> Iterator[tuple[str, AnyMachine]]:
    for field in dataclasses.fields(machine):
        yield from _search(getattr(machine, field.name, None), field.name, _MAX_CONTAINER_DEPTH)


def _search(value: object, path: str, depth: int) -> Iterator[tuple[str, AnyMachine]]:
    if isinstance(value, Machine):
        yield path, value
    elif depth and isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _search(item, f"{path}[{state_name(key)}]", depth - 1)
    elif depth and dataclasses.is_dataclass(type(value)):
        for field in dataclasses.fields(value):  # type: ignore[arg-type]
            yield from _search(getattr(value, field.name, None), f"{path}.{field.name}", depth - 1)
