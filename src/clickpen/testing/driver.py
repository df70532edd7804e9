"""Looking at a run, and driving one by hand, with no event loop and no task really running."""

from __future__ import annotations

from typing import Any

from clickpen.core import effects
from clickpen.core.actions import Duration, seconds
from clickpen.core.approvals import Approval, Decision, chosen
from clickpen.core.draft import number
from clickpen.core.events import Call, Caller, Cast, Done, Event, Failed, Info
from clickpen.core.family import Letter
from clickpen.core.life import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Decide, Expired, Finished, Leave, WoundUp
from clickpen.core.snapshot import Routed, Snapshot, parent_of
from clickpen.core.states import suggest
from clickpen.core.supervisor import grace
from clickpen.core.updates import Transition
from clickpen.testing.world import ROOT, Running, World, genesis

MAX_TIMERS = 1_000_000  # that one `advance` fires


class Situation:
    """A run between two steps. An invariant gets one, and a `Driver` is one."""

    def __init__(self, world: World, asked: list[tuple[str, Any]] | None = None) -> None:
        self._world, self._asked = world, asked

    @property
    def state(self) -> Any:
        return self._world.root.state

    @property
    def data(self) -> Any:
        return self._world.root.data

    @property
    def outcome(self) -> Done | Failed | None:
        """None until the run ends."""
        return self._world.root.outcome

    @property
    def snapshots(self) -> list[Snapshot]:
        """The run, and then each child. A snapshot's `frames` has its delegates."""
        return list(self._world.runs.values())

    @property
    def tasks(self) -> list[Running]:
        """What is under way at any depth, each with its `name` and `args`."""
        return list(self._world.tasks())

    @property
    def timers(self) -> list[float]:
        """The seconds until each timer is due, the soonest first."""
        return sorted(each.due - self._world.now for each in self._world.timers())

    @property
    def approvals(self) -> list[Approval]:
        return self._world.approvals()

    @property
    def postponed(self) -> list[Event]:
        frames = (frame for run in self._world.runs.values() for frame in run.frames)
        items = (item for frame in frames for item in frame.postponed)
        return [item.event if isinstance(item, Routed) else item for item in items]

    def started(self, name: str) -> int:
        """How often a task or tool has been started. Repeats of an idempotent one count once."""
        return self._count("started", self._known(name))

    def finished(self, name: str) -> int:
        """How often a task or tool has succeeded."""
        return self._count("finished", self._known(name))

    def approved(self, name: str) -> int:
        """How many approvals of this name have been given."""
        return self._count("approved", name)

    def sent(self, message: object) -> int:
        """How many messages have arrived that equal this, or are of this class."""
        return self._count("sent", message)

    def emitted(self, value: object) -> int:
        """How many emitted values equal this, or are of this class."""
        return self._count("emitted", value)

    def _known(self, name: str) -> str:
        """A misspelt name would count as zero, and so make a check that cannot fail."""
        if not (self._asked and any(name == known for _, known in self._asked)):
            check_name(self._world, name)
        return name

    def _count(self, kind: str, what: object) -> int:
        if self._asked is not None and (kind, what) not in self._asked:
            self._asked.append((kind, what))
        return count(self._world, kind, what)


def count(world: World, kind: str, what: object) -> int:
    values = (value for each, value in reversed(world.history) if each == kind)
    return sum(isinstance(v, what) if isinstance(what, type) else v == what for v in values)


def check_name(world: World, name: str) -> None:
    members = world.plan.members.values()
    names = {method for member in members for method in member.tasks if method[0] != "_"}
    names |= {tool for member in members for tool in getattr(member.machine, "_tools", ())}
    if name not in names and not any(name in member.tasks for member in members):
        hint = suggest(name, sorted(names)).replace("Its states", "They")
        raise LookupError(f"no task or tool is called {name!r}. {hint}")


class Reply:
    """What has come of a call so far."""

    outcome: Done | Failed | None = None

    @property
    def value(self) -> Any:
        """The reply. Raises what the call failed with, or `AssertionError` if it still waits."""
        if self.outcome is None:
            raise AssertionError("the call has not been answered")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.value


class Driver(Situation):
    """A run that takes one event at a time, from you. Its clock starts at 0.

    `effects` has what the latest event asked for, and `transitions` all that there have been.
    """

    def __init__(self, machine: AnyMachine, input: Any = None, *, context: Any = None) -> None:
        world, first = genesis(machine, input, context, 0)
        super().__init__(world)
        self.effects: list[effects.Effect] = []
        self.transitions: list[str] = []
        self._replies: dict[int, Reply] = {}
        self._act(first)

    @property
    def now(self) -> float:
        return self._world.now

    @property
    def result(self) -> Any:
        """The run's result. Raises what it failed with, or `AssertionError` if it goes on."""
        if self.outcome is None:
            raise AssertionError(f"the run has not ended: it is in {self.state!r}")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.value

    def cast(self, message: object, *, to: str | None = None) -> None:
        """Send a message to the run, or `to` the child that has this name."""
        self._act((self._admit(message, to), Cast(message)))

    def info(self, message: object, *, to: str | None = None) -> None:
        self._act((self._admit(message, to), Info(message)))

    def call(self, message: object, *, to: str | None = None) -> Reply:
        caller = Caller(self._world.callers + 1, self._admit(message, to))
        reply = self._replies[caller.id] = Reply()
        self._act((caller.run, Call(message, caller)))
        return reply

    def finish(self, task: str | Running, value: object = None) -> None:
        """End a task with a result. Give its name or key, or one of `tasks`."""
        self._end(task, Done(value))

    def fail(self, task: str | Running, error: Exception) -> None:
        """End a task with an error, which its retry policy then sees."""
        self._end(task, Failed(error))

    def decide(self, decision: Decision | bool, which: str | None = None) -> None:
        """Approve or deny. `which` is an approval's id or key, if several wait."""
        id = chosen(self.approvals, which).id
        said = decision if isinstance(decision, Decision) else Decision(decision)
        self._act((parent_of(id), Decide(number(id), said)))

    def advance(self, time: Duration) -> None:
        """Let time pass, and fire each timer that comes due."""
        until, self.effects = self.now + seconds(time), []
        for _ in range(MAX_TIMERS):
            timer = min(self._world.timers(), key=lambda each: each.due, default=None)
            if timer is None or timer.due > until:
                self._world.now = until
                return
            self._take((timer.run, Expired(timer.timer.id)), max(self.now, timer.due))
        raise RuntimeError(f"{MAX_TIMERS:,} timers have fired: advance by less")

    def restart(self) -> None:
        """Lose the process with its tasks, and go on from the last step, as with a store."""
        self._act(None)

    def stop(self) -> None:
        self._act((ROOT, Leave(grace(self._world.plan.root.machine, None))))

    def _admit(self, message: object, to: str | None) -> str:
        if (run := self._world.root if to is None else self._world.named(to)) is None:
            raise LookupError(f"no child has the name {to!r}")
        self._world.plan.check_message(message, run.frames[0].place.flow)
        return run.id

    def _end(self, task: str | Running, outcome: Done | Failed) -> None:
        tasks = self.tasks
        found = [each for each in tasks if task in (each, each.name, each.task.key)]
        if len(found) != 1:
            listed = ", ".join(each.name for each in tasks) or "none"
            problem = "several tasks are" if found else "no task is"
            name = task if isinstance(task, str) else task.name
            raise LookupError(f"{problem} {name!r}. Those under way, in `tasks`, are: {listed}")
        self._act((found[0].run, Finished(found[0].id, outcome, found[0].task.attempt)))

    def _act(self, letter: Letter | None) -> None:
        if self.outcome:
            raise not_running(ROOT, self.outcome)
        self.effects = []
        self._take(letter, self.now)

    def _take(self, letter: Letter | None, now: float) -> None:
        """One event, and all that follows from it at once."""
        winding: list[Letter] = []
        for _ in range(MAX_TIMERS):
            self._world, deeds = self._world.after(letter, now)
            for run, effect in deeds:
                self._see(effect)
                if isinstance(effect, effects.WindUp):
                    winding.append((run.id, WoundUp()))
            soon = [each for each in self._world.timers() if each.due - now < 1e-9]
            if self._world.post or winding:
                letter = self._world.post[0] if self._world.post else winding.pop(0)
            elif soon:
                letter = soon[0].run, Expired(soon[0].timer.id)
            else:
                return
        raise RuntimeError("the run and its children send to each other without end")

    def _see(self, effect: effects.Effect) -> None:
        self.effects.append(effect)
        if isinstance(effect, Transition):
            self.transitions.append(str(effect))
        elif isinstance(effect, effects.Respond) and effect.caller.id in self._replies:
            self._replies.pop(effect.caller.id).outcome = effect.outcome
        elif isinstance(effect, effects.End) and effect.outcome is self.outcome:
            while self._replies:
                self._replies.popitem()[1].outcome = Failed(not_running(ROOT, effect.outcome))
