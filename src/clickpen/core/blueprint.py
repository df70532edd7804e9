"""The index of a machine and of every machine in its fields, built and checked once.

A snapshot refers to flows, modules and tasks by name, and the blueprint resolves those names. The
root's name is `""`. Any other machine is named by its path of fields, as in
`"routes[math].critic"`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_origin

from clickpen.core.errors import InvalidAction, InvalidMachine, Unstorable
from clickpen.core.events import Request, state_name
from clickpen.core.machine import AnyMachine, Machine, overrides, warn_of_unreachable
from clickpen.core.states import covers, suggest
from clickpen.core.storable import StorableTypes
from clickpen.core.table import Table
from clickpen.core.typecheck import Check, alternatives, checker, format_type, type_hints

_CACHE = "_clickpen_blueprint"
_MAX_CONTAINER_DEPTH = 4  # levels of lists, dicts and dataclasses to search for machines


class MachineInfo:
    """One machine of the tree, with its type checks compiled.

    Declarations are read from the instance, because each `Table` has its own.
    """

    def __init__(self, name: str, machine: AnyMachine) -> None:
        cls = type(machine)
        self.name, self.machine, self.label = name, machine, cls.__name__
        self.graph, self.state_enter = machine._graph, machine.state_enter
        self.input_type, self.data_type, self.result_type, _ = machine._types
        self.fits_input, self.fits_result = checker(self.input_type), checker(self.result_type)
        self.fits_data = checker(self.data_type, deep=False)  # shallow, since every step runs it
        self.fits_by_class = all(get_origin(h) is not Literal for h in alternatives(self.data_type))
        self.checked_data_class: type | None = None  # the last class to pass, if `fits_by_class`
        self.accepts, self.answers = checker(machine.accepts), checker(machine.answers)
        self.intercepts = checker(machine.intercepts)
        self.is_flow = overrides(cls, "init")  # With no `init`, it is only a callback module.
        self.parts: list[tuple[str, MachineInfo]] = []  # the machines in its fields, with paths
        self.paths: dict[MachineInfo, list[str]] = {}  # the paths of each of those machines
        self.tasks: dict[str, tuple[Any, Check]] = {}  # each method's return type and its check

    def subtree(self) -> list[MachineInfo]:
        """Return this machine and all those below it, nearest first."""
        found, seen = [self], {self}
        for info in found:
            found += [part for part in info.paths if part not in seen]
            seen.update(info.paths)
        return found

    def accepted(self) -> dict[str, Any]:
        """Return the message types that this flow or any flow inside it accepts, by name."""
        hints = (hint for inner in self.subtree() for hint in alternatives(inner.machine.accepts))
        return {format_type(hint): hint for hint in hints}

    def input_error(self, input: object) -> str | None:
        """Return the reason why the machine cannot start with this input, or None."""
        if self.fits_input(input):
            return None
        expected, actual = format_type(self.input_type), format_type(type(input))
        return f"{self.label} takes {expected} as input, not {actual}"

    def rests_in(self, state: object) -> bool:
        return any(covers(node, state) for node in self.machine.rests)

    def is_a(self, name: str) -> bool:
        return any(base.__name__ == name for base in type(self.machine).__mro__)


class Blueprint:
    """Everything that `step` needs to know about a machine."""

    def __init__(self, root: AnyMachine) -> None:
        self.root = MachineInfo("", root)
        self.machines = {"": self.root}
        self._by_identity = {id(root): self.root}
        self.storable = StorableTypes()
        pending = [self.root]
        for info in pending:
            for path, machine in _machines_in_fields(info.machine, "", _MAX_CONTAINER_DEPTH):
                if id(machine) not in self._by_identity:
                    name = f"{info.name}.{path}" if info.name else path
                    self.machines[name] = self._by_identity[id(machine)] = MachineInfo(
                        name, machine
                    )
                    pending.append(self.machines[name])
                info.parts.append((path, self._by_identity[id(machine)]))
                info.paths.setdefault(self._by_identity[id(machine)], []).append(path)
        for info in pending:
            self._check_edges(info)
            self._declare(info)
            self._check_answers(info)
        # A guardrail with rules supplies the object that judges and records the tree's calls.
        makers = (getattr(info.machine, "_make_enforcer", None) for info in pending)
        self.enforcer: Any = next(filter(None, (make(self) for make in makers if make)), None)

    def info_of(self, machine: object, what: str) -> MachineInfo:
        if isinstance(machine, Machine) and id(machine) in self._by_identity:
            return self._by_identity[id(machine)]
        name = machine.__name__ if isinstance(machine, type) else type(machine).__name__
        raise InvalidAction(
            f"{what} takes a machine that is a field of this one, and this {name} is not. "
            f"Declare it as `flow: {name}`, and pass self.flow."
        )

    def module(self, flow: MachineInfo, module: object) -> MachineInfo:
        """Resolve the module of a module action, which is a machine or a machine's class."""
        if isinstance(module, type):
            found = [info for info in flow.subtree() if type(info.machine) is module]
            if len(found) > 1:
                many = f"{flow.label} has {len(found)} of {module.__name__}"
                raise InvalidAction(f"{many}: pass the one that you mean")
            module = found[0].machine if found else module
        info = self.info_of(module, "a module action")
        for name in ("answers", "intercepts"):
            own = alternatives(getattr(flow.machine, name))
            if any(hint not in own for hint in alternatives(getattr(info.machine, name))):
                raise InvalidAction(
                    f"{info.label}.{name} has no effect on a module: declare it on {flow.label}"
                )
        return info

    def task(self, method: Callable[..., object]) -> tuple[MachineInfo, str]:
        """Return the machine that owns a task's method, and the method's name."""
        info = self._by_identity.get(id(getattr(method, "__self__", None)))
        name = getattr(method, "__name__", "")
        if info is None or getattr(info.machine, name, None) != method:
            raise InvalidAction(
                "a task is a method of the machine, so that it can be found again by name: "
                f"write a method that calls {name or 'it'}, and pass task(self.that_method)"
            )
        if name not in info.tasks:
            self._declare_task(info, name)  # This failed silently in `_declare`, and now raises.
        return info, name

    def check_context(self, context: object) -> None:
        """Raise unless the context has the type that every flow and tool asks for."""
        for info in self.machines.values():
            for hint in info.machine.context_types():
                if not checker(hint)(context):
                    raise TypeError(
                        f"{info.label} needs a context of type {format_type(hint)}, but got "
                        f"{format_type(type(context))}: start the run with context=..."
                    )
        try:
            self.storable.require(context, "the context")
        except Unstorable:
            name = type(context).__name__
            raise TypeError(
                f"nothing in {self.root.label} asks for a context of type {name}: declare it as "
                f"Machine[Input, Data, Result, {name}], or in a tool as Context[{name}]"
            ) from None

    def check_message(self, message: object, flow: str) -> None:
        """Raise unless this flow, or a flow inside it, accepts the message's type."""
        info = self.machines[flow]
        if not (info.accepts(message) or any(inner.accepts(message) for inner in info.subtree())):
            raise TypeError(not_accepted(info, message))
        self.storable.require(message, "the message", "accepts")

    def _check_edges(self, info: MachineInfo) -> None:
        cls = type(info.machine)
        if not info.graph.edges:
            raise InvalidMachine(
                f"{info.label} has no states: mark methods with @state, or give it "
                "handle_event and edges = {state: [the states that it may go to], ...}"
            )
        if not info.graph.functions and not overrides(cls, "handle_event"):
            raise InvalidMachine(f"{info.label} has edges, but no handle_event")
        for source, module, target in info.graph.module_edges():
            found = [other for other in self.machines.values() if other.is_a(module)]
            edge = f"{info.label}.{state_name(source)} has an edge to '{module}.{target}'"
            if not found:
                raise InvalidMachine(f"{edge}, but no field of the machine holds a {module}")
            if not any(other.graph.has(target) for other in found):
                hint = suggest(target, found[0].graph.edges)
                raise InvalidMachine(f"{edge}, but {module} has no such state. {hint}")
        if info.graph.module_edges() and info.is_flow:
            warn_of_unreachable(cls, [other.graph for other in info.subtree()])

    def _check_answers(self, info: MachineInfo) -> None:
        """Catch `accepts` in place of `answers`, since a guard that is never asked allows all."""
        inside = [inner.machine for inner in info.subtree()[1:]]
        consulted = [hint for machine in inside for hint in alternatives(machine.events)]
        for hint in alternatives(info.machine.accepts):
            is_request = isinstance(hint, type) and issubclass(hint, Request)
            if is_request and hint in consulted and hint not in alternatives(info.machine.answers):
                raise InvalidMachine(
                    f"{info.label} accepts {hint.__name__}, which a flow inside it consults "
                    f"with: declare answers = {hint.__name__}, or it will not be asked"
                )

    def _declare(self, info: MachineInfo) -> None:
        cls, add = type(info.machine), self.storable.add
        for part, hint in zip(("input", "data", "result"), info.machine._types, strict=False):
            add(hint, f"the {part} of {info.label}")
        add(tuple(info.machine.context_types()), f"the context of {info.label}")
        add(tuple(info.machine.extra_types()), f"a type of {info.label}")
        for name in ("accepts", "answers", "events", "raises"):
            add(getattr(info.machine, name), f"{info.label}.{name}")
        for node in info.graph.edges:
            add(node if isinstance(node, type) else type(node), f"a state of {info.label}")
        # Any method may be a task. One with unstorable types is only an error if it is started.
        for name in dir(cls):
            if name not in vars(Machine) and inspect.isfunction(inspect.getattr_static(cls, name)):
                with contextlib.suppress(Unstorable):
                    self._declare_task(info, name)

    def _declare_task(self, info: MachineInfo, name: str) -> None:
        where = f"the task {info.label}.{name}"
        try:
            hints = type_hints(getattr(info.machine, name))
        except (NameError, TypeError, AttributeError) as error:
            raise Unstorable(f"cannot read the annotations of {where}: {error}") from None
        for parameter, hint in hints.items():
            self.storable.add(hint, f"{parameter!r} of {where}")
        returns = hints.get("return", Any)
        info.tasks[name] = returns, checker(returns)


def blueprint(machine: AnyMachine) -> Blueprint:
    """Return a machine's blueprint. It is cached on the machine, which is immutable."""
    cached: Blueprint | None = getattr(machine, _CACHE, None)
    if cached is not None and cached.root.machine is machine:  # A copy has its original's cache.
        return cached
    if isinstance(machine, type) and issubclass(machine, Machine):
        raise TypeError(f"expected a machine, not its class: write {machine.__name__}(...)")
    if not isinstance(machine, Machine):
        raise TypeError(f"expected a machine, not {type(machine).__name__}")
    cached = vars(machine)[_CACHE] = Blueprint(machine)
    return cached


def not_accepted(info: MachineInfo, message: object) -> str:
    if isinstance(message, type):
        return f"{info.label} was sent the class {message.__name__}: send an instance of it"
    kind = type(message).__name__
    what = repr(message) if isinstance(message, str) and len(message) < 40 else kind
    fix = f"Add to its `accepts`, as in accepts = {kind}."
    if isinstance(info.machine, Table):
        fix = "Send a member of that enum."
    accepted = format_type(info.machine.accepts)
    return f"{info.label} does not accept {what}: it accepts {accepted}. {fix}"


def field_of(path: str) -> str:
    return path.replace("[", ".").partition(".")[0]


def _machines_in_fields(value: Any, prefix: str, depth: int) -> Iterator[tuple[str, AnyMachine]]:
    for field in dataclasses.fields(value):
        yield from _find_machines(getattr(value, field.name, None), prefix + field.name, depth)


def _find_machines(value: object, path: str, depth: int) -> Iterator[tuple[str, AnyMachine]]:
    if isinstance(value, Machine):
        yield path, value
    elif depth and isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, str | int | float):
                yield from _find_machines(item, f"{path}[{state_name(key)}]", depth - 1)
    elif depth and dataclasses.is_dataclass(type(value)):
        yield from _machines_in_fields(value, f"{path}.", depth - 1)
