"""A run tree that is loaded in a new process continues, after whichever advance it was lost."""

from collections import Counter, deque

import pytest

from clickpen import Call, Caller, Cast, Done, Failed, goto, keep, state_timeout, task
from clickpen.core import effects
from clickpen.core.engine import initial_snapshot
from clickpen.core.run_tree import RunTree
from clickpen.core.signals import Begin, Expired, Finished, Leave, WoundUp
from clickpen.store import Codec
from clickpen.supervision import AddChild, Child, RemoveChild, RetryChild, Supervisor
from tests.machines import Probe
from tests.runtime.workers import Notes, Tidy

pytestmark = pytest.mark.in_memory  # `lose` goes through JSON

A, B, C = (f"root~{number}" for number in (1, 2, 3))


class Simulation:
    """A runtime without a loop. `script` has (time, run, signal), and outlasts the process."""

    def __init__(self, machine, script, lost_after=(), result=None):
        self.machine, self.codec, self.now = machine, Codec(machine), 0
        self.tree = RunTree(machine, initial_snapshot(machine, "root", None))
        self.timers, self.tasks, self.envelopes = {}, {}, deque()
        self.answers, self.started, self.advances = [], Counter(), 0
        self.script, self.result = deque([(0, "root", Begin(None)), *script]), result
        while not self.tree.root.outcome and (self.tree.pending or self.advance()):
            envelope = None if self.tree.pending else self.envelopes.popleft()
            self.carry_out(self.tree.advance(envelope, self.now))
            self.advances += 1
            for _ in range(lost_after.count(self.advances)):
                self.lose()

    def advance(self):
        if not self.envelopes:
            due = [(at, (run, Expired(id))) for (run, id), at in self.timers.items()]
            due += [each for each in self.tasks.values() if self.result]
            due += [(at, (run, signal)) for at, run, signal in list(self.script)[:1]]
            if not due:
                return False
            self.now, (run, signal) = min(due, key=lambda each: each[0])
            if isinstance(signal, Expired | Finished):
                del (self.timers if isinstance(signal, Expired) else self.tasks)[run, signal.id]
            else:
                self.script.popleft()
            self.envelopes.append((run, signal))
        return True

    def carry_out(self, run_effects):
        for run, effect in run_effects:
            match effect:
                case effects.StartTimer(id, due):
                    self.timers[run.id, id] = due
                case effects.CancelTimer(id):
                    self.timers.pop((run.id, id), None)
                case effects.StartTask(id, attempt):
                    end = Finished(id, self.result, attempt)
                    self.tasks[run.id, id] = self.now + 2, (run.id, end)
                    self.started[effect.idempotency_key] += 1
                case effects.CancelTask(id):
                    self.tasks.pop((run.id, id), None)
                case effects.WindUp():
                    self.envelopes.append((run.id, WoundUp()))
                case effects.Respond(caller, outcome):
                    self.answers.append((caller.id, type(outcome).__name__))

    def lose(self):
        old = self.tree
        runs, pending = self.codec.loads(self.codec.dumps([old.runs, list(old.pending)]))
        self.tree = RunTree(self.machine, runs["root"])
        self.tree.runs, self.tree.pending = runs, deque(pending)
        self.timers, self.tasks, self.envelopes = {}, {}, deque()
        self.carry_out(self.tree.restart(self.now))

    def seen(self):
        root, runs = self.tree.root, self.tree.runs
        return {
            "end": root.outcome and type(root.outcome.error).__name__,
            "at": self.now,
            "children": {name: kept.status for name, kept in root.data.children.items()},
            "data": [run.data for run in runs.values() if isinstance(run.data, int | str)],
            "answers": self.answers,
            "tasks": len(self.tasks),
        }


class Steady(Tidy):
    """Its task is safe to repeat, so a lost process changes nothing for it."""

    def init(self, total):
        if total == -1:
            raise ValueError("cannot start")
        self.note(f"+{self.name}")
        return goto(self.working, task(self.idle, idempotent=True), data=total or 0)


def order(at, request):
    return at, "root", Call(request, Caller(at, "root"))


CRASH = [(1, A, Cast(1)), (1, B, Cast(1)), (2, A, Cast("crash")), (2.5, A, Cast(5))]
LEAVE = (9, "root", Leave(float("inf")))

STORIES = {
    "backoff": (
        lambda w: Supervisor(w, backoff=2),
        [*CRASH, (2.5, A, Call(1, Caller(1, A)))],
        {"data": [6, 1], "answers": [(1, "Done")], "tasks": 2},
    ),
    "group": (
        lambda w: Supervisor(w, strategy="one_for_all", backoff=2),
        CRASH,
        {"data": [5, 0], "children": {"a": "running", "b": "running"}},
    ),
    "escalation": (
        lambda w: Supervisor({"in": Supervisor(w, max_restarts=0)}, max_restarts=1),
        [(1, A + "~1", Cast("crash")), (3, A + "~3", Cast("crash"))],
        {"end": "TooManyRestarts", "at": 4, "tasks": 0},
    ),
    "shutdown": (
        lambda w: Supervisor({"a": w["a"], "b": Child(w["b"], shutdown=0.5)}),
        [LEAVE],
        {"end": "Stopped", "at": 10.5, "tasks": 0},
    ),
    "deadline": (
        lambda w: Supervisor(w),
        [(9, "root", Leave(1.5))],
        {"end": "Stopped", "at": 10.5, "tasks": 0},
    ),
    "orders": (
        lambda w: Supervisor({"a": w["a"]}, kinds={"b": w["b"]}),
        [
            order(1, AddChild("b", "b", 7)),
            order(2, AddChild("c", "b", -1)),
            order(3, RemoveChild("a")),
        ],
        {"data": [7], "answers": [(1, "Done"), (2, "Failed"), (3, "Done")], "tasks": 1},
    ),
    "parked": (
        lambda w: Supervisor({"a": Child(w["a"], resume=True), "b": w["b"]}, backoff=1),
        CRASH,
        {"data": [1, 1], "children": {"a": "parked", "b": "running"}, "tasks": 2},
    ),
    "skipped": (
        lambda w: Supervisor({"a": Child(w["a"], resume=True), "b": w["b"]}, backoff=1),
        [*CRASH, order(9, RetryChild("a", skip=True))],
        {"data": [6, 1], "children": {"a": "running", "b": "running"}, "tasks": 2},
    ),
    "stopped while parked": (
        lambda w: Supervisor({"a": Child(w["a"], resume=True), "b": w["b"]}),
        [*CRASH, LEAVE],
        {"end": "Stopped", "at": 10, "tasks": 0},
    ),
}


@pytest.fixture(autouse=True, params=[1, 500], ids=["signals stay pending", "whole advances"])
def max_steps(request, monkeypatch):
    monkeypatch.setattr("clickpen.core.run_tree.MAX_STEPS", request.param)


def losses(advances):
    """After each advance; and twice after every one."""
    return [*([n] for n in range(1, advances + 1)), [*range(1, 10 * advances)] * 2]


@pytest.mark.parametrize("story", STORIES)
def test_lost_process_changes_nothing_in_any_phase_of_a_childs_life(story):
    make, script, expected = STORIES[story]
    notes = Notes()
    machine = make(notes.workers("ab", Steady))
    calm = Simulation(machine, script)
    assert calm.seen() == calm.seen() | expected
    happened = notes.take()
    for lost in losses(calm.advances):
        assert (Simulation(machine, script, lost).seen(), notes.take()) == (
            calm.seen(),
            happened,
        ), lost


def payer(handles, **options):
    """Pays once, and crashes on a cast. Its data is what it has heard of the payment."""

    def on(self, state, event, data):
        if isinstance(event, Done) or (isinstance(event, Failed) and handles):
            return keep(data=data + (event.value if isinstance(event, Done) else "unknown"))
        return None if isinstance(event, Failed) else 1 / 0

    probe = Probe(on, lambda self: [task(self.work, **options)])
    return Supervisor({"a": Child(probe, "", resume=True)}, backoff=1)


@pytest.mark.parametrize("idempotent", [False, True])
def test_task_of_a_suspended_child_ends_once_and_an_unsafe_one_starts_once(idempotent):
    machine = payer(True, idempotent=idempotent)
    script = [(1, A, Cast("crash")), order(9, RetryChild("a", skip=True))]
    heard = set()
    for lost in losses(Simulation(machine, script, result=Done("paid")).advances):
        world = Simulation(machine, script, lost, Done("paid"))
        heard.update(world.seen()["data"])
        assert len(world.started) == 1 and (idempotent or world.started.total() == 1), lost
    assert heard == ({"paid"} if idempotent else {"paid", "unknown"})


def test_lost_task_that_a_child_does_not_handle_parks_it_and_never_runs_again():
    begun = Simulation(payer(False), []).advances
    for lost in ([begun], [begun, begun], range(begun, 100)):
        world = Simulation(payer(False), [], lost)
        assert (world.seen()["children"], world.started.total()) == ({"a": "parked"}, 1), lost


def test_timeout_that_suspended_a_child_is_handled_once():
    def on(self, state, event, data):
        return keep(data=data + 1 // faults.pop())

    probe = Probe(on, lambda self: [state_timeout(1)])
    machine, faults = Supervisor({"a": Child(probe, 0, resume=True)}, backoff=1), [1, 0]
    for lost in losses(Simulation(machine, []).advances):
        faults = [1, 1, 0]
        assert Simulation(machine, [], lost).seen()["data"] == [1], lost
