from dataclasses import dataclass
from datetime import timedelta

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Enter,
    Failed,
    Info,
    Internal,
    Machine,
    NotRunning,
    Stopped,
    Timeout,
    Unhandled,
    delegate,
    emit,
    fail,
    goto,
    internal,
    keep,
    postpone,
    refuse,
    repeat,
    reply,
    state,
    state_timeout,
    task,
    timeout,
)
from clickpen.core import InvalidAction, effects, signals, transition
from clickpen.runtime import Transition
from tests.driver import Driver
from tests.machines import OutOfStock, Probe, Question


def test_unhandled_call_fails_its_caller_alone():
    run = Driver(Probe())
    run.call(Question())
    assert isinstance(run.answers[1], Unhandled)
    assert str(run.answers[1]) == "Probe.a does not handle Call(Question)"
    assert run.snapshot.outcome is None


@pytest.mark.parametrize("kind", [Cast, Info])
def test_unhandled_cast_or_info_is_logged(kind):
    run = Driver(Probe())
    run.signal(kind("ping"))
    assert run.of(effects.Log) == [effects.Log(f"Probe.a does not handle {kind.__name__}('ping')")]
    assert run.snapshot.outcome is None


def test_unhandled_enter_is_ignored():
    class Entering(Probe):
        state_enter = True

    seen = []
    run = Driver(Entering(lambda self, state, event, data: seen.append(event)))
    assert (seen, run.snapshot.outcome) == ([Enter("a")], None)


@pytest.mark.parametrize(
    ("first", "then", "event"),
    [
        (lambda self: [internal("x")], lambda run: None, "Internal('x')"),
        (lambda self: [state_timeout(1)], lambda run: run.advance(1), "Timeout(state)"),
        (lambda self: [task(self.work)], lambda run: run.finish("work"), "Done(work)"),
        (lambda self: [task(self.work)], lambda run: run.finish("work", OSError()), "Failed(work)"),
    ],
)
def test_unhandled_event_of_its_own_crashes_the_machine(first, then, event):
    run = Driver(Probe(first=first))
    then(run)
    assert isinstance(run.error, Crashed)
    assert (run.error.machine, run.error.state, run.error.event) == ("Probe", "a", event)


@pytest.mark.parametrize("event", [Internal(), Timeout(), Done(), Enter("a")])
def test_machines_own_events_cannot_come_from_outside(event):
    with pytest.raises(TypeError, match="cannot come from outside"):
        Driver(Probe()).signal(event)


def test_equal_requests_kept_in_data_are_each_answered_to_their_own_caller():
    def on(self, state, event, held):
        if isinstance(event, Call):
            return keep(data=[*held, event.message])
        return keep(reply(held[1], "second"), refuse(held[0], OutOfStock("tea", 0)))

    run, question = Driver(Probe(on), []), Question("same")
    run.call(question)
    run.call(question)
    run.cast("now")
    assert run.answers[2] == "second"
    assert isinstance(run.answers[1], OutOfStock)
    assert question.caller is None


def test_request_that_came_by_cast_cannot_be_answered():
    run = Driver(Probe(lambda self, state, event, data: keep(reply(event.message, "hi"))))
    run.cast(Question())
    assert "cannot answer this Question" in str(run.error)


def test_timer_that_fired_before_it_was_cancelled_never_delivers():
    def on(self, state, event, data):
        return keep(emit(event)) if isinstance(event, Timeout) else keep(timeout("t", 9, "new"))

    run = Driver(Probe(on, lambda self: [timeout("t", timedelta(seconds=1), "old")]))
    (fired,) = run.timers
    run.cast("restart it")
    run.signal(signals.Expired(fired))
    assert run.emitted == []
    run.advance(9)
    assert run.emitted == [Timeout("new", "named", "t")]


@pytest.mark.parametrize("time", [-1, float("nan"), "5", timedelta(-1)])
def test_time_that_makes_no_sense_is_refused(time):
    with pytest.raises(InvalidAction, match="seconds or a timedelta"):
        state_timeout(time)


@dataclass(frozen=True)
class Tenant:
    name: str


class Scoped(Machine[None, None, None, Tenant]):
    accepts = str

    def init(self, input):
        return goto(self.only)

    @state
    def only(self, event, data):
        return keep(emit((self.now, self.run_id, self.context.name)))


def test_state_function_reads_the_time_id_and_context_of_its_step():
    run = Driver(Scoped(), context=Tenant("acme"))
    run.advance(42)
    run.cast("go")
    assert run.emitted == [(42, "run", "acme")]
    with pytest.raises(RuntimeError, match="only while a state function runs"):
        _ = run.machine.now


def test_context_must_be_the_one_that_is_declared():
    with pytest.raises(TypeError, match="Scoped needs a context of type Tenant, but got None"):
        Driver(Scoped())
    with pytest.raises(TypeError, match="needs a context of type Tenant"):
        Driver(Probe(inner=Scoped()), context="acme")
    with pytest.raises(TypeError, match="nothing in Probe asks for a context of type Tenant"):
        Driver(Probe(), context=Tenant("acme"))


def flip(self, state, event, data):
    return goto("b" if state == "a" else "a", internal("flip"))


def test_endless_internal_events_hit_the_limit_and_name_their_cycle():
    run = Driver(Probe(flip, lambda self: [internal("flip")]))
    assert "100,000 events in one step" in str(run.error)
    assert sorted(str(run.error).split("The cycle is: ")[1].split("; ")) == [
        "Probe.a: Internal('flip') -> b",
        "Probe.b: Internal('flip') -> a",
    ]


class Entering(Probe):
    state_enter = True


@pytest.mark.parametrize(
    "machine",
    [
        Probe(lambda *_: keep(state_timeout(0)), lambda self: [state_timeout(0)]),
        Probe(lambda s, at, *_: goto("ba"[at == "b"], postpone()), lambda self: [internal()]),
        Entering(lambda *_: repeat()),
        Probe(  # a parent that starts its looping delegate again cannot hide the loop
            lambda self, *_: keep(delegate(self.inner, None)),
            lambda self: [internal()],
            Probe(flip, lambda self: [internal()]),
        ),
    ],
)
def test_every_way_of_looping_hits_the_limit(machine, monkeypatch):
    monkeypatch.setattr(transition, "MAX_CALLBACKS", 500)
    assert isinstance(Driver(machine).error.error, RecursionError)


def test_terminate_runs_however_the_machine_ends_and_may_answer_held_callers():
    def on(self, state, event, data):
        match event:
            case Call(question):
                return keep(data=question)
            case Cast("stop"):
                return self.stop(1)
            case Cast("fail"):
                return fail("no")
        raise KeyError("bug")

    def last(outcome, state, held):
        return [reply(held, type(getattr(outcome, "error", outcome)).__name__)]

    endings = {"Done": Cast("stop"), "Failure": Cast("fail"), "Crashed": Cast("crash")}
    for name, signal in (endings | {"Stopped": signals.Stop()}).items():
        run = Driver(Probe(on, last=last))
        run.call(Question())
        run.signal(signal)
        assert run.answers == {1: name}


def test_error_in_terminate_is_a_crash_that_keeps_the_first_failure():
    run = Driver(Probe(last=lambda *_: 1 / 0))
    run.signal(signals.Stop())
    assert run.error.event == "terminate"
    assert isinstance(run.error.__cause__.__context__, Stopped)


def test_ended_run_cancels_everything_and_refuses_calls():
    run = Driver(Probe(first=lambda self: [timeout("t", 5), task(self.work, timeout=9)]))
    run.signal(signals.Stop())
    assert (run.timers, run.tasks) == ({}, {})
    assert isinstance(run.last[-1].outcome, Failed)
    run.call("late")
    assert isinstance(run.answers[1], NotRunning)


def test_reply_of_the_wrong_type_is_refused_at_run_time_too():
    run = Driver(Probe(lambda self, state, event, data: keep(reply(event.message, False))))
    run.call(Question())
    assert "the reply to Question is str, not bool" in str(run.error)


def test_transition_names_a_word_and_nothing_that_could_be_a_secret():
    run = Driver(Probe(lambda *_: keep()))
    for message in ("coin", "sk_live_4242", "my address"):
        run.cast(message)
    assert [e.event for e in run.of(Transition)[1:]] == ["Cast('coin')", "Cast(str)", "Cast(str)"]
