"""Supervisor: running, and restarting or stopping when children must be stopped in order.

It is a machine like any other, so it nests, is stored, and is drawn. It only decides: how a child
goes down and comes up again is in `life`.
"""

from __future__ import annotations

import math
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
    explain,
)
from clickpen.core.events import (
    Call,
    Done,
    Event,
    Failed,
    Info,
    Internal,
    Request,
    Shutdown,
    Timeout,
)
from clickpen.core.hints import spell
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action, RunFlow, Steer
from clickpen.core.retry import Retry
from clickpen.core.signals import Leave, Revive
from clickpen.core.states import state
from clickpen.core.work import MAX_WORK

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
Status: TypeAlias = Literal["running", "stopping", "restarting", "resuming", "parked"]

SHUTDOWN = 5.0  # seconds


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
        grace(self.machine, self.shutdown)  # and a bad time

    def misfit(self, input: object) -> str | None:
        """Why the machine cannot start with this input."""
        root = blueprint(self.machine).root
        if root.fits_input(input):
            return None
        return f"{root.label} takes {spell(root.input_type)} as input, not {spell(type(input))}"


@dataclass(frozen=True)
class AddChild(Request[None]):
    """Start a child of one of the supervisor's `kinds`. With no input, it gets that kind's."""

    name: str
    kind: str
    input: Any = None


@dataclass(frozen=True)
class RemoveChild(Request[None]):
    """Stop a child for good. The reply comes when it is down."""

    name: str


@dataclass(frozen=True)
class RetryChild(Request[None]):
    """Let a parked child take the event that crashed it again, or go on without that event."""

    name: str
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
    removers: tuple[RemoveChild, ...] = ()


@dataclass(frozen=True)
class Tree:
    children: dict[str, Kept]
    restarts: tuple[float, ...] = ()  # their times
    group: tuple[str, ...] = ()  # those that restart together
    wait: float = 0
    verdict: Exception | None = None  # what it ends with, once its children have stopped

    def having(self, name: str, **changes: Any) -> Tree:
        return replace(
            self, children=self.children | {name: replace(self.children[name], **changes)}
        )

    def without(self, name: str) -> Tree:
        return replace(self, children={n: kept for n, kept in self.children.items() if n != name})


class Supervisor(Machine[None, Tree, None, Any]):
    """Starts its children in order, restarts those that end, and stops them in reverse."""

    accepts: ClassVar[Any] = AddChild | RemoveChild | RetryChild | ListChildren | Shutdown
    events: ClassVar[Any] = Restarting
    raises: ClassVar[Any] = TooManyRestarts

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
                checked_name(n): c if isinstance(c, Child) else Child(c) for n, c in given.items()
            }
            object.__setattr__(self, name, specs)
        for name in self.children:
            spec = self._spec(name, Kept(0))
            if why := spec.misfit(spec.input):
                raise TypeError(f"{why}: give the child {name!r} as Child(machine, input)")
        if self.strategy not in get_args(Strategy):
            raise ValueError(f"strategy is one of {get_args(Strategy)}, not {self.strategy!r}")
        if not self.max_restarts >= 0:
            raise ValueError("max_restarts cannot be negative")
        for duration in (self.within, self.backoff, self.max_wait):
            seconds(duration)  # refuses a bad time now

    def init(self, input: None) -> Next[Tree]:
        children = {name: Kept(self.now) for name in self.children}
        starts = [self._start(name, kept) for name, kept in children.items()]
        return goto(self.running, *starts, data=Tree(children))

    @state(to=["restarting", "stopping"])
    def running(self, event: Event, tree: Tree) -> Next[Tree]:
        match event:
            case Done(key=name) | Failed(key=name) if tree.children[name].status == "stopping":
                return self._stopped(event, name, tree)
            case Failed(Suspended(error, parked), name):
                if parked:
                    return keep(data=tree.having(name, status="parked"))
                tree, wait = self._count(name, tree)
                again = timeout(name, wait), emit(Restarting(name, error, wait))
                return keep(*again, data=tree.having(name, status="resuming"))
            case Done(key=name):
                return self._ended(name, None, tree)
            case Failed(error, name):
                return self._ended(name, error, tree)
            case Timeout(name):
                return self._revive([name], tree)
            case Call(AddChild() as request):
                return self._add(request, tree)
            case Call(RemoveChild(name) | RetryChild(name) as asked) if name not in tree.children:
                return keep(refuse(asked, NotRunning(f"there is no child {name!r}")))
            case Call(RemoveChild(name) as request):
                kept = tree.children[name]
                if kept.status == "restarting":
                    return keep(*_forget(name), reply(request, None), data=tree.without(name))
                tree = tree.having(name, status="stopping", removers=(*kept.removers, request))
                return keep(*self._stop(name, kept), data=tree)
            case Call(RetryChild(name, skip) as request):
                if tree.children[name].status != "parked":
                    return keep(refuse(request, f"the child {name!r} is not parked"))
                tree = tree.having(name, status="running", since=self.now)
                return keep(Steer(name, Revive(None, True, skip)), reply(request, None), data=tree)
        return self._otherwise(event, tree)

    @state(to=["running", "stopping"])
    def restarting(self, event: Event, tree: Tree) -> Next[Tree]:
        """Stop the rest of a group, last first. Then wait, and restart it in order."""
        group = [name for name in tree.group if name in tree.children]
        match event:
            case Done(key=name) | Failed(key=name) if name in group:
                return self._stopped(event, name, tree, internal())
            case Internal() if (move := self._stop_last(group, tree)) is not None:
                return move
            case Internal():
                return keep(state_timeout(tree.wait))
            case Timeout(kind="state"):
                return self._revive(group, tree)
            case Done() | Failed() | Timeout() | Call(AddChild() | RemoveChild() | RetryChild()):
                return keep(postpone())
        return self._otherwise(event, tree)

    @state
    def stopping(self, event: Event, tree: Tree) -> Next[Tree]:
        """Stop every child, last first, and end."""
        match event:
            case Done(key=name) | Failed(key=name) if name in tree.children:
                return self._stopped(event, name, tree, internal())
            case Internal():
                return self._stop_last(list(tree.children), tree) or fail(tree.verdict or "")
            case Done() | Failed() | Timeout() | Info():
                return keep()
            case Call(AddChild() | RemoveChild() | RetryChild() as request):
                return keep(refuse(request, NotRunning("the supervisor is stopping")))
        return self._otherwise(event, tree)

    def _otherwise(self, event: Event, tree: Tree) -> Next[Tree]:
        match event:
            case Info(Shutdown()):
                verdict = Stopped(f"{type(self).__name__} was stopped")
                return goto(self.stopping, internal(), data=replace(tree, verdict=verdict))
            case Call(ListChildren() as request):
                return keep(reply(request, {n: kept.status for n, kept in tree.children.items()}))
        return None

    def _ended(self, name: str, error: Exception | None, tree: Tree) -> Next[Tree]:
        """Decide what becomes of a child that has ended without being asked to."""
        restart = self._spec(name, tree.children[name]).restart
        normal = error is None or isinstance(error, Stopped)
        if restart == "temporary" or (restart == "transient" and normal):
            return keep(*_forget(name), data=tree.without(name))
        window = seconds(self.within)
        restarts = (*(time for time in tree.restarts if self.now - time < window), self.now)
        tree, wait = self._count(name, replace(tree, restarts=restarts))
        tree = tree.having(name, status="restarting")
        if len(restarts) > self.max_restarts:
            verdict = TooManyRestarts(
                f"over {self.max_restarts} restarts in {window:g} s. The last was of {name!r}, "
                + (f"after {explain(error)}" if error else "which had ended with a result")
            )
            return goto(self.stopping, internal(), data=replace(tree, verdict=verdict))
        notice = emit(Restarting(name, error, wait))
        if self.strategy == "one_for_one":
            return keep(timeout(name, wait), notice, data=tree)
        names = list(tree.children)
        group = names[names.index(name) if self.strategy == "rest_for_one" else 0 :]
        tree = replace(tree, group=tuple(group), wait=wait)
        return goto(self.restarting, timeout(name, None), notice, internal(), data=tree)

    def _count(self, name: str, tree: Tree) -> tuple[Tree, float]:
        """Count a failure, and give the wait before the restart."""
        kept = tree.children[name]
        failures = kept.failures + 1 if self.now - kept.since < seconds(self.within) else 1
        policy = Retry(failures + 1, backoff=self.backoff, max_wait=self.max_wait)
        wait = policy.wait(Failure(), failures, f"{self.run_id} {name}")
        return tree.having(name, failures=failures), wait or 0

    def _stop_last(self, names: list[str], tree: Tree) -> Next[Tree]:
        """Stop the last of these that is up, or wait while one stops. None if all are down."""
        up = [name for name in names if tree.children[name].status != "restarting"]
        if not up:
            return None
        if (kept := tree.children[up[-1]]).status == "stopping":
            return keep()
        return keep(*self._stop(up[-1], kept), data=tree.having(up[-1], status="stopping"))

    def _stopped(self, event: Event, name: str, tree: Tree, *then: Action) -> Next[Tree]:
        """Take in the end of a child that was to stop in any case."""
        if isinstance(event, Failed) and isinstance(event.error, Suspended):
            return keep()  # it has not ended yet
        kept = tree.children[name]
        if kept.removers or self._spec(name, kept).restart == "temporary":
            replies = [reply(request, None) for request in kept.removers]
            return keep(*_forget(name), *replies, *then, data=tree.without(name))
        return keep(timeout(name, None), *then, data=tree.having(name, status="restarting"))

    def _revive(self, names: list[str], tree: Tree) -> Next[Tree]:
        actions, children = [], dict(tree.children)
        for name in names:
            kept = children[name]
            if kept.status in ("restarting", "resuming"):
                signal = Revive(self._input(name, kept), resume=kept.status == "resuming")
                actions.append(Steer(name, signal))
                children[name] = replace(kept, status="running", since=self.now)
        return goto(self.running, *actions, data=replace(tree, children=children, group=()))

    def _add(self, request: AddChild, tree: Tree) -> Next[Tree]:
        name, kept = request.name, Kept(self.now, request.kind, request.input)
        try:
            if checked_name(name) in tree.children:
                raise NameTaken(f"there is a child {name!r} already")
            if request.kind not in self.kinds:
                raise ValueError(f"{request.kind!r} is not one of the kinds {list(self.kinds)}")
            if why := self._spec(name, kept).misfit(self._input(name, kept)):
                raise TypeError(why)
            if len(tree.children) >= MAX_WORK:
                raise Overloaded(f"a supervisor may have {MAX_WORK:,} children")
        except (Failure, TypeError, ValueError) as error:
            return keep(refuse(request, error))
        tree = replace(tree, children=tree.children | {name: kept})
        return keep(self._start(name, kept), reply(request, None), data=tree)

    def _start(self, name: str, kept: Kept) -> Action:
        spec = self._spec(name, kept)
        known_as = name if spec.register else None
        resume = False if spec.restart == "temporary" else spec.resume
        input = self._input(name, kept)
        return RunFlow(
            "child", spec.machine, input, name, "machine", "live", known_as, True, resume
        )

    def _stop(self, name: str, kept: Kept) -> tuple[Action, ...]:
        spec = self._spec(name, kept)
        return timeout(name, None), Steer(name, Leave(grace(spec.machine, spec.shutdown)))

    def _spec(self, name: str, kept: Kept) -> Child:
        spec = self.children[name] if kept.kind is None else self.kinds[kept.kind]
        assert isinstance(spec, Child)
        return spec

    def _input(self, name: str, kept: Kept) -> Any:
        return self._spec(name, kept).input if kept.input is None else kept.input


def _forget(name: str) -> tuple[Action, ...]:
    return cancel(name), timeout(name, None)


def grace(machine: AnyMachine, given: float | timedelta | None) -> float:
    """How long a machine has to stop. A supervisor needs as long as its children take."""
    if given is None:
        return math.inf if isinstance(machine, Supervisor) else SHUTDOWN
    return seconds(given)
