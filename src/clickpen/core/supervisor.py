"""`Supervisor`, with its child specifications, requests and data.

A supervisor is an ordinary machine, so it can be nested, stored and drawn. It only decides when to
stop and restart a child. `lifecycle` has the rules of how a child goes down and comes up again.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from clickpen.core.actions import (
    cancel,
    checked_name,
    emit,
    internal,
    postpone,
    refuse,
    reply,
    seconds,
    state_timeout,
    timeout,
)
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import (
    Failure,
    NameTaken,
    NotRunning,
    Overloaded,
    Stopped,
    Suspended,
    format_error,
)
from clickpen.core.events import (
    Call,
    Cast,
    Done,
    Event,
    Failed,
    Info,
    Internal,
    Request,
    Shutdown,
    Timeout,
)
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action, RunFlow, SignalChildren
from clickpen.core.retry import Retry
from clickpen.core.signals import Leave, Revive
from clickpen.core.states import state
from clickpen.core.work import MAX_WORK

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

    def __str__(self) -> str:
        ended = f"failed with {format_error(self.error)}" if self.error else "has ended"
        return f"{self.name} {ended}, and restarts in {self.wait:g} s"


class TooManyRestarts(Failure):
    """A supervisor gave up, and has stopped all its children."""


@dataclass(frozen=True)
class ChildState:
    """The supervisor's record of one child. A declared child's input is read from its `Child`."""

    since: float  # the time of its latest start
    kind: str | None = None
    input: Any = None
    status: Status = "running"
    failures: int = 0  # consecutive failures, each within `within` of the last restart
    adder: AddChild | None = None  # the request to answer once the child has started
    removers: tuple[RemoveChild, ...] = ()


@dataclass(frozen=True)
class SupervisorData:
    children: dict[str, ChildState]
    restarts: tuple[float, ...] = ()  # the times of recent restarts
    spared: frozenset[str] = frozenset()  # the children that a group restart leaves running
    left: tuple[str, ...] = ()  # the children that still have to be stopped
    wait: float = 0
    verdict: Exception | None = None  # the error to end with, once the children have stopped

    def with_child(self, name: str, **changes: Any) -> SupervisorData:
        child = replace(self.children[name], **changes)
        return replace(self, children=self.children | {name: child})

    def without(self, *names: str) -> SupervisorData:
        children = self.children.copy()
        for name in names:
            del children[name]
        return replace(self, children=children)


Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]

DEFAULT_SHUTDOWN = 5.0  # seconds
# Unlike a zero timeout, this one goes through the runtime, so a child's failed start arrives first.
MIN_DELAY = math.ulp(0)


class Supervisor(Machine[None, SupervisorData, None, Any]):
    """Starts its children in order, restarts those that end, and stops them in reverse."""

    accepts: ClassVar[Any] = AddChild | RemoveChild | RetryChild | ListChildren | Shutdown
    events: ClassVar[Any] = Restarting
    raises: ClassVar[Any] = TooManyRestarts
    rests = ("running",)

    children: Mapping[str, Child | AnyMachine] = field(default_factory=dict)
    _: KW_ONLY
    kinds: Mapping[str, Child | AnyMachine] = field(default_factory=dict)
    strategy: Strategy = "one_for_one"
    max_restarts: int = 3
    within: float | timedelta = 5
    backoff: float | timedelta = 0
    max_wait: float | timedelta = 60

    def __post_init__(self) -> None:
        for name in ("children", "kinds"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise TypeError(f"a Supervisor's {name} is a dict by name: {{'db': Database()}}")
            specs = {
                checked_name(key): spec if isinstance(spec, Child) else Child(spec)
                for key, spec in given.items()
            }
            object.__setattr__(self, name, specs)
        for name in self.children:
            spec = self._spec(name, ChildState(0))
            if why := blueprint(spec.machine).root.input_error(spec.input):
                raise TypeError(f"{why}: give the child {name!r} as Child(machine, input)")
        if self.strategy not in get_args(Strategy):
            raise ValueError(f"strategy is one of {get_args(Strategy)}, not {self.strategy!r}")
        if not self.max_restarts >= 0:
            raise ValueError("max_restarts cannot be negative")
        for duration in (self.within, self.backoff, self.max_wait):
            seconds(duration)  # This raises on an invalid duration.

    def init(self, input: None) -> Next[SupervisorData]:
        children = {name: ChildState(self.now) for name in self.children}
        starts = [self._start(name, child) for name, child in children.items()]
        return goto(self.running, *starts, data=SupervisorData(children))

    @state(to=["restarting", "stopping"])
    def running(self, event: Event, data: SupervisorData) -> Next[SupervisorData]:
        if move := self._confirm_start(event, data):
            return move
        match event:
            case Done(key=name) | Failed(key=name) if data.children[name].status == "stopping":
                return self._on_child_stopped(event, name, data)
            case Failed(Suspended(error, parked), name):
                if parked:
                    return keep(data=data.with_child(name, status="parked"))
                data, wait = self._count_failure(name, data)
                restart = _restart_timer(name, wait), emit(Restarting(name, error, wait))
                return keep(*restart, data=data.with_child(name, status="resuming"))
            case Done(key=name):
                return self._on_child_exit(name, None, data)
            case Failed(error, name):
                return self._on_child_exit(name, error, data)
            case Timeout(name):
                return self._restart([name], data)
            case Call(AddChild() as request) | Cast(AddChild() as request):
                return self._add(request, data)
            case Call(Order(name) as command) | Cast(Order(name) as command):
                if name not in data.children:
                    return _refuse_request(command, NotRunning(f"there is no child {name!r}"))
                return self._remove_or_retry(command, data)
        return self._handle_common(event, data)

    @state(to=["running", "stopping"])
    def restarting(self, event: Event, data: SupervisorData) -> Next[SupervisorData]:
        """Stop the rest of a group in reverse order, wait, and restart the group in order."""
        if move := self._confirm_start(event, data, internal()):
            return move
        match event:
            case Done(key=name) | Failed(key=name) if name not in data.spared:
                return self._on_child_stopped(event, name, data, internal())
            case Internal():
                return self._stop_last(data) or keep(state_timeout(data.wait))
            case Timeout(kind="state"):
                return self._restart([n for n in data.children if n not in data.spared], data)
            case Done() | Failed() | Timeout() | Call(Order()) | Cast(Order()):
                return keep(postpone())
        return self._handle_common(event, data)

    @state
    def stopping(self, event: Event, data: SupervisorData) -> Next[SupervisorData]:
        """Stop every child in reverse order, and end."""
        match event:
            case Done(key=name) | Failed(key=name):
                return self._on_child_stopped(event, name, data, internal())
            case Internal():
                return self._stop_last(data) or fail(data.verdict or "")
            case Timeout() | Info(Shutdown()):
                return keep()
            case Call(Order() as request):
                return _refuse_request(request, NotRunning("the supervisor is stopping"))
        return self._handle_common(event, data)

    def _handle_common(self, event: Event, data: SupervisorData) -> Next[SupervisorData]:
        match event:
            case Info(Shutdown()):
                return self._shut_down(Stopped(f"{type(self).__name__} was stopped"), data)
            case Call(ListChildren() as request):
                return keep(reply(request, {n: child.status for n, child in data.children.items()}))
        return None

    def _shut_down(self, error: Exception, data: SupervisorData) -> Next[SupervisorData]:
        """Start to stop. Children that are down end now, so that their callers need not wait."""
        down = [name for name, child in data.children.items() if child.status == "restarting"]
        actions = [action for name in down for action in _remove_child(name, data)]
        data = data.without(*down)
        data = replace(data, verdict=error, left=tuple(data.children))
        return goto(self.stopping, *actions, internal(), data=data)

    def _on_child_exit(
        self, name: str, error: Exception | None, data: SupervisorData
    ) -> Next[SupervisorData]:
        """Apply the restart policy to a child that ended without being asked to."""
        restart = self._spec(name, data.children[name]).restart
        normal = error is None or isinstance(error, Stopped)
        if restart == "temporary" or (restart == "transient" and normal):
            return keep(*_remove_child(name, data), data=data.without(name))
        window = seconds(self.within)
        restarts = (*data.restarts[bisect(data.restarts, self.now - window) :], self.now)
        data, wait = self._count_failure(name, replace(data, restarts=restarts))
        data = data.with_child(name, status="restarting")
        if len(restarts) > self.max_restarts:
            reason = TooManyRestarts(
                f"over {self.max_restarts} restarts in {window:g} s. The last was of {name!r}, "
                + (f"after {format_error(error)}" if error else "which had ended with a result")
            )
            return self._shut_down(reason, data)
        notice = emit(Restarting(name, error, wait))
        if self.strategy == "one_for_one":
            return keep(_restart_timer(name, wait), notice, data=data)
        names = tuple(data.children)
        first = names.index(name) if self.strategy == "rest_for_one" else 0
        data = replace(data, spared=frozenset(names[:first]), left=names[first:], wait=wait)
        return goto(self.restarting, _restart_timer(name, None), notice, internal(), data=data)

    def _count_failure(self, name: str, data: SupervisorData) -> tuple[SupervisorData, float]:
        """Count a child's failure. Return the new data and the wait before the restart."""
        child = data.children[name]
        failures = child.failures + 1 if self.now - child.since < seconds(self.within) else 1
        policy = Retry(failures + 1, backoff=self.backoff, max_wait=self.max_wait)
        wait = policy.wait(Failure(), failures, f"{self.run_id} {name}")
        return data.with_child(name, failures=failures), wait or 0

    def _stop_last(self, data: SupervisorData) -> Next[SupervisorData]:
        """Stop the last child that is up, or wait for it to stop. Return None if all are down."""
        for index in reversed(range(len(data.left))):
            child = data.children.get(name := data.left[index])
            if child and child.status == "stopping":
                return keep()
            if child and child.status != "restarting":
                data = replace(data, left=data.left[: index + 1])
                return keep(*self._stop(name, child), data=data.with_child(name, status="stopping"))
        return None

    def _on_child_stopped(
        self, event: Event, name: str, data: SupervisorData, *then: Action
    ) -> Next[SupervisorData]:
        """Handle the end of a child that was going to be stopped anyway."""
        if isinstance(event, Failed) and isinstance(event.error, Suspended):
            return keep()  # A suspended child has not ended yet.
        child = data.children[name]
        if data.verdict or child.removers or self._spec(name, child).restart == "temporary":
            return keep(*_remove_child(name, data), *then, data=data.without(name))
        data = data.with_child(name, status="restarting")
        return keep(_restart_timer(name, None), *then, data=data)

    def _restart(self, names: list[str], data: SupervisorData) -> Next[SupervisorData]:
        signals, children = {}, dict(data.children)
        for name in names:
            child = children.get(name)  # A postponed timeout can outlast its child.
            if child and child.status in ("restarting", "resuming"):
                signals[name] = Revive(self._input(name, child), resume=child.status == "resuming")
                children[name] = replace(child, status="running", since=self.now)
        data = replace(data, children=children, spared=frozenset(), left=())
        return goto(self.running, SignalChildren(signals), data=data)

    def _remove_or_retry(self, request: Order, data: SupervisorData) -> Next[SupervisorData]:
        name, child = request.name, data.children[request.name]
        if isinstance(request, RemoveChild):
            data = data.with_child(name, status="stopping", removers=(*child.removers, request))
            if child.status == "restarting":
                return keep(*_remove_child(name, data), data=data.without(name))
            return keep(*self._stop(name, child), data=data)
        if child.status != "parked" or not isinstance(request, RetryChild):
            return _refuse_request(request, Failure(f"the child {name!r} is not parked"))
        restart = SignalChildren({name: Revive(None, True, request.skip)})
        data = data.with_child(name, status="running", since=self.now)
        return keep(restart, *_acknowledge(request), data=data)

    def _add(self, request: AddChild, data: SupervisorData) -> Next[SupervisorData]:
        name, child = request.name, ChildState(self.now, request.kind, request.input, adder=request)
        try:
            if name in data.children:
                raise NameTaken(f"there is a child {name!r} already")
            if request.kind not in self.kinds:
                raise ValueError(f"{request.kind!r} is not one of the kinds {list(self.kinds)}")
            input = self._input(name, child)
            if why := blueprint(self._spec(name, child).machine).root.input_error(input):
                raise TypeError(why)
            blueprint(self).storable.require(input, f"the input of {name!r}")
            if len(data.children) >= MAX_WORK:
                raise Overloaded(f"a supervisor may have {MAX_WORK:,} children")
        except (Failure, TypeError, ValueError) as error:
            return _refuse_request(request, error)
        started = timeout(f"start {name}", MIN_DELAY, request)
        data = replace(data, children=data.children | {name: child})
        return keep(self._start(name, child), started, data=data)

    def _confirm_start(
        self, event: Event, data: SupervisorData, *then: Action
    ) -> Next[SupervisorData]:
        """Answer a pending `AddChild`. A child that fails to start does not affect the others."""
        match event:
            case Timeout(AddChild(name) as request):
                return keep(*_acknowledge(request), data=data.with_child(name, adder=None))
            case Failed(error, name) if not isinstance(error, Stopped | Suspended):
                if adder := data.children[name].adder:
                    actions = [refuse(adder, error)] if adder.caller else []
                    actions += _remove_child(name, data.with_child(name, adder=None))
                    return keep(*actions, *then, data=data.without(name))
        return None

    def _start(self, name: str, child: ChildState) -> Action:
        spec, input = self._spec(name, child), self._input(name, child)
        address = name if spec.register else None
        resume = False if spec.restart == "temporary" else spec.resume
        return RunFlow("child", spec.machine, input, name, "machine", "live", address, True, resume)

    def _stop(self, name: str, child: ChildState) -> tuple[Action, ...]:
        spec = self._spec(name, child)
        signal = Leave(shutdown_timeout(spec.machine, spec.shutdown))
        return _restart_timer(name, None), SignalChildren({name: signal})

    def _spec(self, name: str, child: ChildState) -> Child:
        spec = self.children[name] if child.kind is None else self.kinds[child.kind]
        assert isinstance(spec, Child)
        return spec

    def _input(self, name: str, child: ChildState) -> Any:
        return self._spec(name, child).input if child.input is None else child.input


def _restart_timer(name: str, after: float | None) -> Action:
    return timeout(f"restart {name}", after, name)


def _remove_child(name: str, data: SupervisorData) -> list[Action]:
    """Return the actions that remove a child that is down, and answer the requests about it."""
    child = data.children[name]
    answers = _acknowledge(child.adder, *child.removers)
    return [cancel(name), _restart_timer(name, None), timeout(f"start {name}", None), *answers]


def _acknowledge(*requests: Order | None) -> list[Action]:
    return [reply(request, None) for request in requests if request and request.caller]


def _refuse_request(request: Order, error: Exception) -> Next[SupervisorData]:
    """Refuse a call. Leave a cast unhandled, so that it is logged."""
    return keep(refuse(request, error)) if request.caller else None


def shutdown_timeout(machine: AnyMachine, given: float | timedelta | None) -> float:
    """Return the seconds that a machine gets to stop. A supervisor has no limit by default."""
    if given is None:
        return math.inf if isinstance(machine, Supervisor) else DEFAULT_SHUTDOWN
    return seconds(given)
