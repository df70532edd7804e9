"""`Situation` inspects a run, and `Driver` steps it by hand. No event loop or real task runs."""

from collections.abc import Iterable, Iterator
from typing import Any

from clickpen.core import effects
from clickpen.core.actions import Duration, seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Call, Caller, Cast, Done, Event, Failed, Info
from clickpen.core.lifecycle import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, select_request, user_answer
from clickpen.core.run_tree import Envelope
from clickpen.core.signals import Begin, Decide, Expired, Finished, Leave, WoundUp
from clickpen.core.snapshot import Snapshot, parent_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import shutdown_timeout
from clickpen.core.updates import Transition
from clickpen.flows.past import Past
from clickpen.flows.task_kinds import check_task_name, first_of, kind_of
from clickpen.llm.chain import Chain
from clickpen.testing.simulation import ROOT, RunningTask, Simulation, new_simulation

MAX_TIMERS = 1_000_000  # One `advance` fires at most this many timers.


class Situation:
    """A run between two steps. It is the argument of an invariant, and the base of `Driver`."""

    def __init__(self, world: Simulation, asked: list[tuple[str, Any]] | None = None) -> None:
        self._sim, self._queries = world, asked

    @property
    def state(self) -> Any:
        return self._sim.root.state

    @property
    def data(self) -> Any:
        return self._sim.root.data

    @property
    def outcome(self) -> Done | Failed | None:
        """The run's outcome, or None until it ends."""
        return self._sim.root.outcome

    @property
    def snapshots(self) -> list[Snapshot]:
        """The snapshots of the run and each child. A snapshot's `frames` has its delegates."""
        return list(self._sim.runs.values())

    @property
    def tasks(self) -> list[RunningTask]:
        """The running tasks at any depth, each with its `name` and `args`."""
        return list(self._sim.tasks())

    @property
    def timers(self) -> list[float]:
        """The seconds until each timer is due, the soonest first."""
        return sorted(timer.due - self._sim.now for timer in self._sim.timers())

    @property
    def approvals(self) -> list[Approval]:
        return [approval for run in self._sim.runs.values() for approval in run.approvals]

    @property
    def questions(self) -> list[Question]:
        return [question for run in self._sim.runs.values() for question in run.questions]

    @property
    def postponed(self) -> list[Event]:
        return self._sim.postponed()

    @property
    def past(self) -> Past:
        """What rules see of the run. A `Driver` has it only if its machine has rules."""
        if (enforcer := self._sim.plan.enforcer) is None:
            raise LookupError("a run keeps its past only if its machine has a Guardrail with rules")
        past: Past = enforcer.past(self._sim.root.record)
        return past

    @property
    def requests(self) -> list[Chain]:
        """The chains that models are being sent now. The explorer also applies the pure hooks."""
        return [chain for _, chain in self._model_tasks()]

    def _model_tasks(self) -> Iterator[tuple[RunningTask, Chain]]:
        for running in self._sim.tasks():
            member, method = self._sim.plan.machines[running.task.module], running.task.method
            is_model = method == "ask_model" or kind_of(member, method, running.args) == "model"
            if is_model and (chain := first_of(Chain, running.args)) is not None:
                yield running, chain

    def started(self, name: str) -> int:
        """Count the starts of a task or tool. Repeats of an idempotent task count once."""
        return self._count("started", self._checked_name(name))

    def finished(self, name: str) -> int:
        """Count the successes of a task or tool."""
        return self._count("finished", self._checked_name(name))

    def approved(self, name: str) -> int:
        """Count the granted approvals of this name."""
        return self._count("approved", name)

    def sent(self, message: object) -> int:
        """Count the received messages that equal this value, or are of this class."""
        return self._count("sent", message)

    def emitted(self, value: object) -> int:
        """Count the emitted values that equal this value, or are of this class."""
        return self._count("emitted", value)

    def _checked_name(self, name: str) -> str:
        """Reject an unknown name, which would count as zero and make a check that cannot fail."""
        if not (self._queries and any(name == known for _, known in self._queries)):
            check_task_name(self._sim.plan, name)
        return name

    def _count(self, kind: str, what: object) -> int:
        if self._queries is not None and (kind, what) not in self._queries:
            self._queries.append((kind, what))
        return self._sim.count(kind, what)


class PendingReply:
    """The reply to `Driver.call`. Its `outcome` is None until the call is answered."""

    outcome: Done | Failed | None = None

    @property
    def value(self) -> Any:
        """The reply. It raises the call's error, or `AssertionError` if the call still waits."""
        if self.outcome is None:
            raise AssertionError("the call has not been answered")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.value


class Driver(Situation):
    """A run that takes one event at a time, from you. Its clock starts at 0.

    `effects` has the effects of the latest event, and `transitions` has every transition so far.
    `outside` lists the names of other runs, which take any message and never end.
    """

    def __init__(
        self,
        machine: AnyMachine,
        input: Any = None,
        *,
        context: Any = None,
        outside: Iterable[str] = (),
    ) -> None:
        if isinstance(outside, str):
            raise TypeError(f"outside is a list of names: write outside=[{outside!r}]")
        names = frozenset(outside)
        super().__init__(new_simulation(machine, context, 0, durable=False, outside=names))
        self.effects: list[effects.Effect] = []
        self.transitions: list[str] = []
        self._replies: dict[int, PendingReply] = {}
        self._apply((ROOT, Begin(input)))

    @property
    def now(self) -> float:
        return self._sim.now

    @property
    def result(self) -> Any:
        """The run's result. It raises the run's error, or `AssertionError` before the end."""
        if self.outcome is None:
            raise AssertionError(f"the run has not ended: it is in {self.state!r}")
        if isinstance(self.outcome, Failed):
            raise self.outcome.error
        return self.outcome.value

    def cast(self, message: object, *, to: str | None = None) -> None:
        """Send a message to the run, or `to` the child that has this name."""
        self._apply((self._recipient(message, to), Cast(message)))

    def info(self, message: object, *, to: str | None = None) -> None:
        self._apply((self._recipient(message, to), Info(message)))

    def call(self, message: object, *, to: str | None = None) -> PendingReply:
        caller = Caller(self._sim.call_count + 1, self._recipient(message, to))
        reply = self._replies[caller.id] = PendingReply()
        self._apply((caller.run, Call(message, caller)))
        return reply

    def finish(self, task: str | RunningTask, value: object = None) -> None:
        """End a task with a result. Give its name or key, or one of `tasks`."""
        self._end_task(task, Done(value))

    def fail(self, task: str | RunningTask, error: Exception) -> None:
        """End a task with an error, which its retry policy then sees."""
        self._end_task(task, Failed(error))

    def decide(self, decision: Decision | bool, which: str | None = None) -> None:
        """Approve or deny. `which` is an approval's id or key, if several wait."""
        id = select_request(Approval, self.approvals, which).id
        if not isinstance(decision, Decision):
            decision = Decision(decision)
        self._apply((parent_of(id), Decide(work_id_of(id), decision)))

    def answer(self, answer: object, which: str | None = None) -> None:
        """Answer a question, as `Ref.answer` does."""
        question = select_request(Question, self.questions, which)
        signal = Decide(work_id_of(question.id), user_answer(question, answer, ""))
        self._apply((parent_of(question.id), signal))

    def advance(self, time: Duration) -> None:
        """Let time pass, and fire each timer that comes due."""
        until, self.effects = self.now + seconds(time), []
        for _ in range(MAX_TIMERS):
            timer = min(self._sim.timers(), key=lambda timer: timer.due, default=None)
            if timer is None or timer.due > until:
                self._sim.now = until
                return
            self._deliver((timer.run, Expired(timer.timer.id)), max(self.now, timer.due))
        raise RuntimeError(f"{MAX_TIMERS:,} timers have fired: advance by less")

    def restart(self) -> None:
        """Simulate a crash: lose the tasks, and resume from the last step as with a store."""
        self._apply(None)

    def stop(self) -> None:
        self._apply((ROOT, Leave(shutdown_timeout(self._sim.plan.root.machine, None))))

    def _recipient(self, message: object, to: str | None) -> str:
        if (run := self._sim.root if to is None else self._sim.named(to)) is None:
            raise LookupError(f"no child has the name {to!r}")
        self._sim.plan.check_message(message, run.frames[0].place.flow)
        return run.id

    def _end_task(self, task: str | RunningTask, outcome: Done | Failed) -> None:
        tasks = self.tasks
        found = [running for running in tasks if task in (running, running.name, running.task.key)]
        if len(found) != 1:
            listed = ", ".join(running.name for running in tasks) or "none"
            problem = "several tasks are" if found else "no task is"
            name = task if isinstance(task, str) else task.name
            raise LookupError(f"{problem} {name!r}. Those under way, in `tasks`, are: {listed}")
        self._apply((found[0].run, Finished(found[0].id, outcome, found[0].task.attempt)))

    def _apply(self, envelope: Envelope | None) -> None:
        if self.outcome:
            raise not_running(ROOT, self.outcome)
        self.effects = []
        self._deliver(envelope, self.now)

    def _deliver(self, envelope: Envelope | None, now: float) -> None:
        """Deliver one signal, and then every message and zero timer that results from it."""
        wind_ups: list[Envelope] = []
        for _ in range(MAX_TIMERS):
            self._sim, run_effects = self._sim.after(envelope, now)
            for run, effect in run_effects:
                self._record(effect)
                if isinstance(effect, effects.WindUp):
                    wind_ups.append((run.id, WoundUp()))
            due = [timer for timer in self._sim.timers() if timer.due - now < 1e-9]
            if self._sim.mailbox or wind_ups:
                envelope = self._sim.undelivered[0] if self._sim.mailbox else wind_ups.pop(0)
            elif due:
                envelope = due[0].run, Expired(due[0].timer.id)
            else:
                return
        raise RuntimeError("the run and its children send to each other without end")

    def _record(self, effect: effects.Effect) -> None:
        self.effects.append(effect)
        if isinstance(effect, Transition):
            self.transitions.append(str(effect))
        elif isinstance(effect, effects.Respond) and effect.caller.id in self._replies:
            self._replies.pop(effect.caller.id).outcome = effect.outcome
        elif isinstance(effect, effects.End) and effect.outcome is self.outcome:
            while self._replies:
                self._replies.popitem()[1].outcome = Failed(not_running(ROOT, effect.outcome))
