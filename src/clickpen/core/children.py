from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from typing import Any, Literal, TypeAlias, get_args

from clickpen.core.actions import checked_name, seconds
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Failure
from clickpen.core.events import Request
from clickpen.core.machine import AnyMachine

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
Status: TypeAlias = Literal["running", "stopping", "restarting", "resuming", "parked"]


@dataclass(frozen=True)
class Child:
    """A supervisor's child specification. docs/supervision.md explains each field."""

    machine: AnyMachine
    input: Any = None
    _: KW_ONLY
    restart: Restart = "permanent"
    shutdown: float | timedelta | None = None
    register: bool = True
    resume: bool | None = None

    def __post_init__(self) -> None:
        blueprint(self.machine)  # This raises on anything but a valid machine.
        if self.restart not in get_args(Restart):
            raise ValueError(f"restart is one of {get_args(Restart)}, not {self.restart!r}")
        if self.resume and self.restart == "temporary":
            raise ValueError("a temporary child is never restarted, so it cannot resume")
        if self.shutdown is not None:
            seconds(self.shutdown)  # This raises on an invalid duration.


@dataclass(frozen=True)
class Order(Request[None]):
    """A request about one child. It may also come as a cast."""

    name: str

    def __post_init__(self) -> None:
        checked_name(self.name)


@dataclass(frozen=True)
class AddChild(Order):
    """Start a child of one of the supervisor's `kinds`. The input defaults to that kind's.

    The reply comes once the child runs. The call fails if `init` fails or the name is taken.
    """

    kind: str
    input: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kind, str):
            raise TypeError(
                f"AddChild takes the name of a kind, not a {type(self.kind).__name__}: declare "
                "Supervisor(kinds={'worker': machine}), and send AddChild(name, 'worker')"
            )


@dataclass(frozen=True)
class RemoveChild(Order):
    """Stop a child for good. The reply comes when it is down."""


@dataclass(frozen=True)
class RetryChild(Order):
    """Make a parked child retry the event that crashed it, or `skip` that event."""

    skip: bool = False


@dataclass(frozen=True)
class ListChildren(Request[dict[str, Status]]):
    """Return the children in order, each with its status."""


@dataclass(frozen=True)
class Restarting:
    """Emitted when a child is down and will be restarted. `error` is None if it had a result."""

    name: str
    error: Exception | None
    wait: float


class TooManyRestarts(Failure):
    """A supervisor gave up, and has stopped all its children."""


@dataclass(frozen=True)
class Kept:
    """The supervisor's record of one child. A declared child's input is read from its `Child`."""

    since: float  # the time of its latest start
    kind: str | None = None
    input: Any = None
    status: Status = "running"
    failures: int = 0  # consecutive failures, each within `within` of the last restart
    adder: AddChild | None = None  # the request to answer once the child has started
    removers: tuple[RemoveChild, ...] = ()


@dataclass(frozen=True)
class Tree:
    children: dict[str, Kept]
    restarts: tuple[float, ...] = ()  # the times of recent restarts
    spared: frozenset[str] = frozenset()  # the children that a group restart leaves running
    left: tuple[str, ...] = ()  # the children that still have to be stopped
    wait: float = 0
    verdict: Exception | None = None  # the error to end with, once the children have stopped

    def with_child(self, name: str, **changes: Any) -> Tree:
        return replace(
            self, children=self.children | {name: replace(self.children[name], **changes)}
        )

    def without(self, *names: str) -> Tree:
        children = self.children.copy()
        for name in names:
            del children[name]
        return replace(self, children=children)
