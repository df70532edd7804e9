"""Supervisor: running, and restarting or stopping when children must be stopped in order.

It is a machine like any other, so it nests, is stored, and is drawn. It only decides: how a child
goes down and comes up again is in `life`.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Mapping
from dataclasses import KW_ONLY, field, replace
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
from clickpen.core.children import (
    AddChild,
    Child,
    Kept,
    ListChildren,
    Order,
    RemoveChild,
    Restarting,
    RetryChild,
    TooManyRestarts,
    Tree,
)
from clickpen.core.errors import (
    Failure,
    NameTaken,
    NotRunning,
    Overloaded,
    Stopped,
    Suspended,
    explain,
)
from clickpen.core.events import Call, Cast, Done, Event, Failed, Info, Internal, Shutdown, Timeout
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action, RunFlow, Steer
from clickpen.core.retry import Retry
from clickpen.core.signals import Leave, Revive
from clickpen.core.states import state
from clickpen.core.work import MAX_WORK

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]

SHUTDOWN = 5.0  # seconds
# A timer that takes no time, but passes through the runtime: a failure to start comes before it.
NEXT_TURN = math.ulp(0)


class Supervisor(Machine[None, Tree, None, Any]):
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
                checked_name(n): c if isinstance(c, Child) else Child(c) for n, c in given.items()
            }
            object.__setattr__(self, name, specs)
        for name in self.children:
            spec = self._spec(name, Kept(0))
            if why := spec._misfit(spec.input):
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
        if move := self._confirm(event, tree):
            return move
        match event:
            case Done(key=name) | Failed(key=name) if tree.children[name].status == "stopping":
                return self._stopped(event, name, tree)
            case Failed(Suspended(error, parked), name):
                if parked:
                    return keep(data=tree.having(name, status="parked"))
                tree, wait = self._count(name, tree)
                again = _revival(name, wait), emit(Restarting(name, error, wait))
                return keep(*again, data=tree.having(name, status="resuming"))
            case Done(key=name):
                return self._ended(name, None, tree)
            case Failed(error, name):
                return self._ended(name, error, tree)
            case Timeout(name):
                return self._revive([name], tree)
            case Call(AddChild() as order) | Cast(AddChild() as order):
                return self._add(order, tree)
            case Call(Order(name) as asked) | Cast(Order(name) as asked):
                if name not in tree.children:
                    return _refusal(asked, NotRunning(f"there is no child {name!r}"))
                return self._steer(asked, tree)
        return self._otherwise(event, tree)

    @state(to=["running", "stopping"])
    def restarting(self, event: Event, tree: Tree) -> Next[Tree]:
        """Stop the rest of a group, last first. Then wait, and restart it in order."""
        if move := self._confirm(event, tree, internal()):
            return move
        match event:
            case Done(key=name) | Failed(key=name) if name not in tree.spared:
                return self._stopped(event, name, tree, internal())
            case Internal():
                return self._stop_last(tree) or keep(state_timeout(tree.wait))
            case Timeout(kind="state"):
                return self._revive([n for n in tree.children if n not in tree.spared], tree)
            case Done() | Failed() | Timeout() | Call(Order()) | Cast(Order()):
                return keep(postpone())
        return self._otherwise(event, tree)

    @state
    def stopping(self, event: Event, tree: Tree) -> Next[Tree]:
        """Stop every child, last first, and end."""
        match event:
            case Done(key=name) | Failed(key=name):
                return self._stopped(event, name, tree, internal())
            case Internal():
                return self._stop_last(tree) or fail(tree.verdict or "")
            case Timeout() | Info(Shutdown()):
                return keep()
            case Call(Order() as order):
                return _refusal(order, NotRunning("the supervisor is stopping"))
        return self._otherwise(event, tree)

    def _otherwise(self, event: Event, tree: Tree) -> Next[Tree]:
        match event:
            case Info(Shutdown()):
                return self._give_up(Stopped(f"{type(self).__name__} was stopped"), tree)
            case Call(ListChildren() as request):
                return keep(reply(request, {n: kept.status for n, kept in tree.children.items()}))
        return None

    def _give_up(self, verdict: Exception, tree: Tree) -> Next[Tree]:
        """Children that are down end now, so that their callers do not wait for the others."""
        down = [name for name, kept in tree.children.items() if kept.status == "restarting"]
        actions = [action for name in down for action in _forget(name, tree)]
        tree = tree.without(*down)
        tree = replace(tree, verdict=verdict, left=tuple(tree.children))
        return goto(self.stopping, *actions, internal(), data=tree)

    def _ended(self, name: str, error: Exception | None, tree: Tree) -> Next[Tree]:
        """Decide what becomes of a child that has ended without being asked to."""
        restart = self._spec(name, tree.children[name]).restart
        normal = error is None or isinstance(error, Stopped)
        if restart == "temporary" or (restart == "transient" and normal):
            return keep(*_forget(name, tree), data=tree.without(name))
        window = seconds(self.within)
        restarts = (*tree.restarts[bisect(tree.restarts, self.now - window) :], self.now)
        tree, wait = self._count(name, replace(tree, restarts=restarts))
        tree = tree.having(name, status="restarting")
        if len(restarts) > self.max_restarts:
            verdict = TooManyRestarts(
                f"over {self.max_restarts} restarts in {window:g} s. The last was of {name!r}, "
                + (f"after {explain(error)}" if error else "which had ended with a result")
            )
            return self._give_up(verdict, tree)
        notice = emit(Restarting(name, error, wait))
        if self.strategy == "one_for_one":
            return keep(_revival(name, wait), notice, data=tree)
        names = tuple(tree.children)
        first = names.index(name) if self.strategy == "rest_for_one" else 0
        tree = replace(tree, spared=frozenset(names[:first]), left=names[first:], wait=wait)
        return goto(self.restarting, _revival(name, None), notice, internal(), data=tree)

    def _count(self, name: str, tree: Tree) -> tuple[Tree, float]:
        """Count a failure, and give the wait before the restart."""
        kept = tree.children[name]
        failures = kept.failures + 1 if self.now - kept.since < seconds(self.within) else 1
        policy = Retry(failures + 1, backoff=self.backoff, max_wait=self.max_wait)
        wait = policy.wait(Failure(), failures, f"{self.run_id} {name}")
        return tree.having(name, failures=failures), wait or 0

    def _stop_last(self, tree: Tree) -> Next[Tree]:
        """Stop the last child that is left up, or wait while it stops. None if all are down."""
        for index in reversed(range(len(tree.left))):
            kept = tree.children.get(name := tree.left[index])
            if kept and kept.status == "stopping":
                return keep()
            if kept and kept.status != "restarting":
                tree = replace(tree.having(name, status="stopping"), left=tree.left[: index + 1])
                return keep(*self._stop(name, kept), data=tree)
        return None

    def _stopped(self, event: Event, name: str, tree: Tree, *then: Action) -> Next[Tree]:
        """Take in the end of a child that was to stop in any case."""
        if isinstance(event, Failed) and isinstance(event.error, Suspended):
            return keep()  # it has not ended yet
        kept = tree.children[name]
        if tree.verdict or kept.removers or self._spec(name, kept).restart == "temporary":
            return keep(*_forget(name, tree), *then, data=tree.without(name))
        return keep(_revival(name, None), *then, data=tree.having(name, status="restarting"))

    def _revive(self, names: list[str], tree: Tree) -> Next[Tree]:
        signals, children = {}, dict(tree.children)
        for name in names:
            kept = children.get(name)  # a timeout that was postponed can outlast its child
            if kept and kept.status in ("restarting", "resuming"):
                signals[name] = Revive(self._input(name, kept), resume=kept.status == "resuming")
                children[name] = replace(kept, status="running", since=self.now)
        tree = replace(tree, children=children, spared=frozenset(), left=())
        return goto(self.running, Steer(signals), data=tree)

    def _steer(self, order: Order, tree: Tree) -> Next[Tree]:
        name, kept = order.name, tree.children[order.name]
        if isinstance(order, RemoveChild):
            tree = tree.having(name, status="stopping", removers=(*kept.removers, order))
            if kept.status == "restarting":
                return keep(*_forget(name, tree), data=tree.without(name))
            return keep(*self._stop(name, kept), data=tree)
        if kept.status != "parked" or not isinstance(order, RetryChild):
            return _refusal(order, Failure(f"the child {name!r} is not parked"))
        again = Steer({name: Revive(None, True, order.skip)})
        return keep(again, *_agree(order), data=tree.having(name, status="running", since=self.now))

    def _add(self, order: AddChild, tree: Tree) -> Next[Tree]:
        name, kept = order.name, Kept(self.now, order.kind, order.input, adder=order)
        try:
            if name in tree.children:
                raise NameTaken(f"there is a child {name!r} already")
            if order.kind not in self.kinds:
                raise ValueError(f"{order.kind!r} is not one of the kinds {list(self.kinds)}")
            self._check_input(name, kept)
            if len(tree.children) >= MAX_WORK:
                raise Overloaded(f"a supervisor may have {MAX_WORK:,} children")
        except (Failure, TypeError, ValueError) as error:
            return _refusal(order, error)
        started = timeout(f"start {name}", NEXT_TURN, order)
        tree = replace(tree, children=tree.children | {name: kept})
        return keep(self._start(name, kept), started, data=tree)

    def _confirm(self, event: Event, tree: Tree, *then: Action) -> Next[Tree]:
        """Answer an `AddChild`. A child that cannot start costs the others nothing."""
        match event:
            case Timeout(AddChild(name) as order):
                return keep(*_agree(order), data=tree.having(name, adder=None))
            case Failed(error, name) if not isinstance(error, Stopped | Suspended):
                if adder := tree.children[name].adder:
                    told = [refuse(adder, error)] if adder.caller else []
                    told += _forget(name, tree.having(name, adder=None))
                    return keep(*told, *then, data=tree.without(name))
        return None

    def _check_input(self, name: str, kept: Kept) -> None:
        input = self._input(name, kept)
        if why := self._spec(name, kept)._misfit(input):
            raise TypeError(why)
        blueprint(self).declared.require(input, f"the input of {name!r}")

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
        return _revival(name, None), Steer({name: Leave(grace(spec.machine, spec.shutdown))})

    def _spec(self, name: str, kept: Kept) -> Child:
        spec = self.children[name] if kept.kind is None else self.kinds[kept.kind]
        assert isinstance(spec, Child)
        return spec

    def _input(self, name: str, kept: Kept) -> Any:
        return self._spec(name, kept).input if kept.input is None else kept.input


def _revival(name: str, after: float | None) -> Action:
    return timeout(f"restart {name}", after, name)


def _forget(name: str, tree: Tree) -> list[Action]:
    """End a child that is down, and answer those who wait to hear of it."""
    kept = tree.children[name]
    answers = _agree(kept.adder, *kept.removers)
    return [cancel(name), _revival(name, None), timeout(f"start {name}", None), *answers]


def _agree(*orders: Order | None) -> list[Action]:
    return [reply(order, None) for order in orders if order and order.caller]


def _refusal(order: Order, error: Exception) -> Next[Tree]:
    """One that came as a cast is left unhandled, and so is logged."""
    return keep(refuse(order, error)) if order.caller else None


def grace(machine: AnyMachine, given: float | timedelta | None) -> float:
    """How long a machine has to stop. A supervisor needs as long as its children take."""
    if given is None:
        return math.inf if isinstance(machine, Supervisor) else SHUTDOWN
    return seconds(given)
