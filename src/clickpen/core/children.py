"""A supervisor's children: how they are declared, what can be asked about them, and its data."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from typing import Any, Literal, TypeAlias, get_args

from clickpen.core.actions import checked_name, seconds
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Failure
from clickpen.core.events import Request
from clickpen.core.hints import spell
from clickpen.core.machine import AnyMachine

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
Status: TypeAlias = Literal["running", "stopping", "restarting", "resuming", "parked"]


@dataclass(frozen=True)
class Child:
    """How a supervisor keeps one machine. docs/supervision.md explains each field."""

    machine: AnyMachine
    input: Any = None
    _: KW_ONLY
    restart: Restart = "permanent"
    shutdown: float | timedelta | None = None
    register: bool = True
    resume: bool | None = None

    def __post_init__(self) -> None:
        blueprint(self.machine)  # refuses what is no machine
        if self.restart not in get_args(Restart):
            raise ValueError(f"restart is one of {get_args(Restart)}, not {self.restart!r}")
        if self.resume and self.restart == "temporary":
            raise ValueError("a temporary child is never restarted, so it cannot resume")
        if self.shutdown is not None:
            seconds(self.shutdown)  # and a bad time

    def _misfit(self, input: object) -> str | None:
        """Why the machine cannot start with this input."""
        root = blueprint(self.machine).root
        if root.fits_input(input):
            return None
        return f"{root.label} takes {spell(root.input_type)} as input, not {spell(type(input))}"


@dataclass(frozen=True)
class Order(Request[None]):
    """A request about one child. It may also come as a cast."""

    name: str

    def __post_init__(self) -> None:
        checked_name(self.name)


@dataclass(frozen=True)
class AddChild(Order):
    """Start a child of one of the supervisor's `kinds`. With no input, it gets that kind's.

    The reply comes when it runs. If its `init` fails or its name is taken, that is the error.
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
    """Let a parked child take the event that crashed it again, or go on without that event."""

    skip: bool = False


@dataclass(frozen=True)
class ListChildren(Request[dict[str, Status]]):
    """The children in their order, each with its status."""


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
    """One child. The input of a declared one is read from its `Child`."""

    since: float
    kind: str | None = None
    input: Any = None
    status: Status = "running"
    failures: int = 0  # each soon after the restart before it
    adder: AddChild | None = None  # until it is known to have started
    removers: tuple[RemoveChild, ...] = ()


@dataclass(frozen=True)
class Tree:
    children: dict[str, Kept]
    restarts: tuple[float, ...] = ()  # their times
    spared: frozenset[str] = frozenset()  # by the restart of a group
    left: tuple[str, ...] = ()  # those that are yet to be stopped
    wait: float = 0
    verdict: Exception | None = None  # what it ends with, once its children have stopped

    def having(self, name: str, **changes: Any) -> Tree:
        return replace(
            self, children=self.children | {name: replace(self.children[name], **changes)}
        )

    def without(self, *names: str) -> Tree:
        children = self.children.copy()
        for name in names:
            del children[name]
        return replace(self, children=children)
