from datetime import timedelta

import pytest

from clickpen import (
    Cast,
    Done,
    Failed,
    OutcomeUnknown,
    Raised,
    Retry,
    TimedOut,
    cancel,
    emit,
    goto,
    keep,
    postpone,
    task,
)
from clickpen.core import InvalidAction, effects, signals
from clickpen.runtime import Retrying
from tests.driver import Driver
from tests.machines import OutOfStock, Probe


def report(self, state, event, data):
    match event:
        case Cast("leave"):
            return goto(self.b)
        case Cast(key):
            return keep(cancel(key))
    return keep(emit(event))


def running(**options):
    return Driver(Probe(report, lambda self: [task(self.work, 1, "two", **options)]))


def test_task_ends_as_done_under_its_key():
    run = running(key="mine")
    assert run.task("mine").args == (1, "two")
    run.finish("mine", 3)
    assert run.emitted == [Done(3, "mine")]


@pytest.mark.parametrize("how", ["leave", "work"])
def test_result_that_was_on_its_way_when_the_task_was_cancelled_never_delivers(how):
    run = running(timeout=5)
    started = run.task("work")
    run.cast(how)
    assert (run.tasks, run.timers) == ({}, {})
    run.signal(signals.Finished(started.id, Done(3), started.attempt))
    assert run.emitted == []


def test_task_tied_to_the_machine_outlives_its_state():
    run = running(scope="machine")
    run.cast("leave")
    run.finish("work", 3)
    assert run.emitted == [Done(3, "work")]


def test_task_belongs_to_the_state_in_which_its_transition_ends():
    run = Driver(Probe(lambda self, *_: goto(self.b, task(self.work))))
    run.cast("go")
    run.cast("b again is no change of state")
    assert len(run.tasks) == 2


@pytest.mark.parametrize(("idempotent", "error"), [(True, TimedOut), (False, OutcomeUnknown)])
def test_timeout_says_whether_the_outcome_is_known(idempotent, error):
    run = running(timeout=5, idempotent=idempotent)
    run.advance(5)
    assert type(run.emitted[0].error) is error
    assert run.tasks == {}


def test_retries_back_off_with_one_idempotency_key_and_then_fail():
    run = running(retry=Retry(3, backoff=10), idempotent=True)
    for _ in range(3):
        run.finish("work", ConnectionError("down"))
        run.advance(20)
    first, second = [e.update for e in run.of(effects.Publish) if isinstance(e.update, Retrying)]
    assert 7.5 <= first.wait <= 10 and 15 <= second.wait <= 20
    started = [(each.attempt, each.idempotency_key) for each in run.of(effects.StartTask)]
    assert started == [(1, "run~1"), (2, "run~1"), (3, "run~1")]
    assert [type(event.error) for event in run.emitted] == [ConnectionError]


def test_late_result_of_an_attempt_that_timed_out_is_not_taken_for_the_next():
    run = running(timeout=5, retry=Retry(backoff=1), idempotent=True)
    late = signals.Finished(run.task("work").id, Done("stale"), 1)
    run.advance(5)
    run.signal(late)
    run.advance(1)
    run.signal(late)
    run.finish("work", "fresh")
    assert run.emitted == [Done("fresh", "work")]


class Undeclared(ConnectionError):
    pass


def test_retry_takes_only_the_errors_that_it_names_and_their_subclasses():
    run = running(retry=Retry(5, on=ConnectionError), idempotent=True)
    run.finish("work", Undeclared())
    run.advance(1)
    run.finish("work", KeyError("x"))
    assert [type(event.error) for event in run.emitted] == [KeyError]


def test_retry_obeys_retry_after_up_to_its_longest_wait():
    error = OSError()
    error.retry_after = 30
    assert Retry().wait(error, 1, "seed") == 30
    assert Retry(max_wait=29).wait(error, 1, "seed") is None


def test_unsafe_task_cannot_be_given_a_retry():
    with pytest.raises(InvalidAction, match="idempotent=True"):
        task(Probe().work, retry=Retry())


def test_restart_repeats_safe_work_with_its_key_and_never_unsafe_work():
    def first(self):
        return [task(self.work, key="safe", idempotent=True), task(self.work, key="charge")]

    run = Driver(Probe(report, first))
    key = run.task("safe").idempotency_key
    run.restart()
    assert [(each.key, each.idempotency_key) for each in run.tasks.values()] == [("safe", key)]
    assert [(type(e.error), e.key) for e in run.emitted] == [(OutcomeUnknown, "charge")]


def test_restart_keeps_a_backoffs_deadline():
    run = running(retry=Retry(backoff=10), idempotent=True)
    run.finish("work", OSError())
    timers = dict(run.timers)
    run.restart()
    assert (run.timers, run.tasks) == (timers, {})


def test_failed_keeps_the_class_of_built_in_and_declared_errors_only():
    errors = [FileNotFoundError(2, "gone", "a.txt"), OutOfStock("tea", 2), Undeclared("x")]
    errors.append(ValueError(object()))
    seen = []
    for error in errors:
        run = running()
        run.finish("work", error)
        seen.append(run.emitted[0].error)
    assert seen[:2] == errors[:2]
    assert [e.type for e in seen[2:] if isinstance(e, Raised)] == ["Undeclared", "ValueError"]
    assert isinstance(seen[2], ConnectionError)
    assert seen[2].__cause__ is errors[2]


@pytest.mark.parametrize("value", [None, ["one"], (1,)])
def test_result_that_is_not_of_the_declared_type_fails(value):
    run = Driver(Probe(report, lambda self: [task(self.count)]))
    run.finish("count", value)
    assert isinstance(run.emitted[0], Failed)
    assert "is not the list[int] that it declares" in str(run.emitted[0].error)


def test_task_must_be_a_method_of_the_machine():
    run = Driver(Probe(first=lambda self: [task(print)]))
    assert "a task is a method of the machine" in str(run.error)


def test_work_past_the_limit_is_refused():
    run = Driver(Probe(first=lambda self: [task(self.work)] * 10_001))
    assert "10,000 pieces of work" in str(run.error)
    assert run.tasks == {}


def test_declared_error_keeps_its_class_without_its_live_attributes():
    run, error = running(), OutOfStock("tea", 2)
    error.response = object()
    run.finish("work", error)
    arrived = run.emitted[0].error
    assert (type(arrived), vars(arrived), arrived.__cause__) == (OutOfStock, {"left": 2}, error)


@pytest.mark.parametrize("asked", [30, "30", timedelta(seconds=30)])
def test_retry_after_of_an_undeclared_error_is_obeyed(asked):
    run = running(retry=Retry(on=KeyError | OSError, backoff=timedelta(seconds=1)), idempotent=True)
    error = Undeclared()
    error.retry_after = asked
    run.finish("work", error)
    assert list(run.timers.values()) == [30]


def test_retry_must_be_a_policy():
    with pytest.raises(InvalidAction, match=r"retry=Retry\(3\)"):
        task(Probe().work, retry=3, idempotent=True)


def test_cancel_takes_back_a_result_that_was_postponed():
    def on(self, state, event, data):
        if state == "b":
            return keep(emit(event))
        return goto(self.b, cancel("work")) if event == Cast("leave") else keep(postpone())

    run = Driver(Probe(on, lambda self: [task(self.work), task(self.work, key="kept")]))
    run.finish("work", 1)
    run.finish("kept", 2)
    run.cast("leave")
    assert run.emitted == [Done(2, "kept")]
