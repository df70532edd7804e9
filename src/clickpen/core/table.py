"""`Table`: a machine defined by two enums and a dict from (state, event) to the next state.

A table is checked and copied once, when it is made. Enum members are compared by identity, because
those of an `IntEnum` or `StrEnum` equal plain values and members of other enums. A cursor and a
spawned run use the same rows, and raise the same errors.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import Enum
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from clickpen.core.actions import refuse, reply
from clickpen.core.errors import InvalidMachine, InvalidTransition
from clickpen.core.events import Call, Cast, Event
from clickpen.core.machine import Machine, transition_observers
from clickpen.core.moves import Next, goto, keep
from clickpen.core.states import Graph

S = TypeVar("S", bound=Enum)
E = TypeVar("E", bound=Enum)

_EXAMPLE = "{(State.A, Event.X): State.B, ...}"


@dataclass(frozen=True, eq=False)
class _Fields(Generic[S, E]):
    """The fields of `Table`, which as a machine may not itself declare one called `initial`."""

    transitions: Mapping[tuple[S, E], S]
    initial: S


class Table(_Fields[S, E], Machine[S | None, None, None]):
    """`Table({(State.A, Event.X): State.B, ...}, initial=State.A)`.

    `start` runs it with no event loop. It is also a machine, whose messages are the events, and
    whose input is the state to start in, if not `initial`. It runs until it is stopped.
    """

    if TYPE_CHECKING:

        @property
        def _rows(self) -> dict[int, dict[int, S]]: ...  # keyed by id(state), then id(event)
        @property
        def _exits(self) -> dict[S, dict[E, S]]: ...

    def __post_init__(self) -> None:
        transitions = _checked_transitions(self.transitions, self.initial)
        states, events = type(self.initial), type(next(iter(transitions))[1])
        exits: dict[S, dict[E, S]] = {state: {} for state in states.__members__.values()}
        for (state, event), target in transitions.items():
            exits[state][event] = target
        edges: dict[Any, Any] = {s: tuple(dict.fromkeys(to.values())) for s, to in exits.items()}
        vars(self).update(
            transitions=MappingProxyType(transitions),
            _exits=exits,
            _rows={id(s): {id(e): target for e, target in to.items()} for s, to in exits.items()},
            # Other machines declare the rest on their class.
            accepts=events,
            rests=tuple(exits),
            _graph=_TableGraph({}, edges, (self.initial,)),
            _types=(states | None, None, None, None),
        )

    def start(self, state: S | None = None) -> Cursor[S, E]:
        """Return a new cursor, in the given state or else in `initial`."""
        if state is None:
            return Cursor(self, self.initial)
        if id(state) not in self._rows:
            name = type(self.initial).__name__
            raise TypeError(
                f"a table starts in a member of {name}, not in {_show(state)}: "
                f"turn a stored value into one with {name}(value), or a name with {name}[name]"
            )
        return Cursor(self, state)

    @property
    def unreachable(self) -> tuple[S, ...]:
        """The states to which no events lead from `initial`, in the enum's order."""
        seen, pending = {self.initial}, [self.initial]
        while pending:
            found = set(self._exits[pending.pop()].values()) - seen
            seen |= found
            pending += found
        return tuple(state for state in self._exits if state not in seen)

    @property
    def dead_ends(self) -> tuple[S, ...]:
        """The states from which no event leads to another state, in the enum's order."""
        return tuple(state for state, to in self._exits.items() if set(to.values()) <= {state})

    def init(self, input: S | None) -> Next[None]:
        return goto(self.start(input).state)

    def handle_event(self, state: S, event: Event, data: None) -> Next[None]:
        if not (isinstance(event, Call | Cast) and isinstance(event.message, self.accepts)):
            return None  # As a pushed module, a table also sees the messages of the machine below.
        match event, self._rows[id(state)].get(id(event.message)):
            case Call(message, caller), None:
                return keep(refuse(caller, self._transition_error(state, message)))
            case _, None:
                return None
            case Call(_, caller), target:
                return goto(target, reply(caller, target))
            case _, target:
                return goto(target)

    def settle(self, state: S, data: None, inner: Any) -> S:
        return state

    def _transition_error(self, state: S, event: object) -> InvalidTransition:
        allowed = ", ".join(map(_show, self._exits[state])) or "no event"
        message = f"{_show(state)} does not allow {_show(event)}: it allows {allowed}"
        if not isinstance(event, self.accepts):
            message += f". An event must be a member of {self.accepts.__name__}."
        return InvalidTransition(message)

    def __reduce__(self) -> tuple[Any, ...]:  # `_rows` has ids, which differ in another process.
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.init}
        given["transitions"] = dict(self.transitions)
        return partial(type(self), **given), ()


class Cursor(Generic[S, E]):
    """The current state of one user of a table. `Table.start` makes one. It is not thread-safe."""

    __slots__ = ("_rows", "_state", "_table")

    def __init__(self, table: Table[S, E], state: S) -> None:
        self._table, self._rows, self._state = table, table._rows, state

    @property
    def state(self) -> S:
        """The current state. Only `transition` changes it."""
        return self._state

    @property
    def allowed(self) -> tuple[E, ...]:
        """The events that the state allows, in the table's order."""
        return tuple(self._table._exits[self._state])

    def transition(self, event: E) -> S:
        """Take an event and return the new state, or raise `InvalidTransition` and stay."""
        target = self._rows[id(self._state)].get(id(event))
        if target is None:
            raise self._table._transition_error(self._state, event)
        if transition_observers:
            for observer in transition_observers:
                observer.on_edge(self._table, self._state, target)
                observer.on_state(self._table, target)
        self._state = target
        return target

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self._table, self._state)

    def __repr__(self) -> str:
        return f"<Cursor in {_show(self._state)}>"


class _TableGraph(Graph):
    """A graph whose nodes are all the members of one enum. A run may start in any of them."""

    __slots__ = ()

    def has(self, state: object) -> bool:
        return type(state) is type(self.initial[0]) and state in self.edges

    starts_at = has


def _checked_transitions(transitions: Mapping[tuple[S, E], S], initial: S) -> dict[tuple[S, E], S]:
    """Return a copy of the transitions, or raise unless they use one state and one event enum."""
    if not isinstance(transitions, Mapping):
        raise InvalidMachine(f"a table is a dict, {_EXAMPLE}, not {type(transitions).__name__}")
    if not transitions:
        raise InvalidMachine(f"a table needs at least one transition: {_EXAMPLE}")
    _require_member(initial, "state", type(initial), "initial")
    copy, events = dict(transitions), None
    for key, target in copy.items():
        if not (isinstance(key, tuple) and len(key) == 2):
            raise InvalidMachine(f"the key {_show(key)} is no (state, event): write {_EXAMPLE}")
        state, event = key
        row = f"({_show(state)}, {_show(event)}): {_show(target)}"
        if type(event) is type(initial) is not type(state):
            raise InvalidMachine(f"in {row}, the state comes first, and then the event")
        events = events or type(event)
        _require_member(state, "state", type(initial), row)
        _require_member(event, "event", events, row)
        _require_member(target, "state", type(initial), row)
    return copy


def _require_member(value: object, role: str, enum: type, where: str) -> None:
    if not isinstance(value, Enum):
        why = "is no member of an enum"
    elif type(value) is not enum:
        first = "initial" if role == "state" else "the first event"
        why = f"is no {enum.__name__}, as {first} is: a table has one enum of {role}s"
    elif value.name not in type(value).__members__:
        why = f"is a combination of flags: give it a name of its own in {enum.__name__}"
    else:
        return
    raise InvalidMachine(f"in {where}, the {role} {_show(value)} {why}")


def _show(value: object) -> str:
    if isinstance(value, Enum) and value.name:
        return f"{type(value).__name__}.{value.name}"
    return reprlib.repr(value)
