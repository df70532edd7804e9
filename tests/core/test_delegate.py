import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Dropped,
    Failed,
    Internal,
    NotRunning,
    Stopped,
    Timeout,
    Unhandled,
    cancel,
    consult,
    delegate,
    emit,
    goto,
    internal,
    keep,
    next_event,
    postpone,
    push_module,
    refuse,
    reply,
    send,
    state,
    state_timeout,
    task,
    timeout,
)
from clickpen.core import InvalidMachine, effects, signals
from tests.driver import Driver
from tests.machines import Deaf, Listener, Permit, Probe, Question


def around(inner, on=None, kind=Probe, **options):
    """A flow that delegates at once. By default it emits its events, and leaves on "leave"."""
    return kind(on or report, lambda self: [delegate(self.inner, "input", **options)], inner)


def report(self, state, event, data):
    return goto(self.b) if event == Cast("leave") else keep(emit(event))


def test_delegate_has_its_own_data_and_timers_and_ends_as_done():
    inner = Probe(lambda self, _, event, data: self.stop(data), lambda self: [state_timeout(5)])
    outer = Probe(report, lambda self: [delegate(self.inner, "its"), state_timeout(9)], inner)
    run = Driver(outer, "mine")
    run.advance(9)
    assert (run.emitted, run.data) == ([Done("its", "inner"), Timeout()], "mine")


def test_delegates_crash_comes_back_as_failed_with_what_it_had():
    inner = Probe(lambda *_: 1 / 0, keeps=lambda data, inner: f"{data} so far")
    run = Driver(around(inner))
    run.cast("go")
    (failed,) = run.emitted
    assert isinstance(failed.error, Crashed) and isinstance(failed.error.error, ZeroDivisionError)
    assert (failed.key, failed.partial) == ("inner", "input so far")


def test_message_goes_to_the_innermost_flow_that_accepts_it_and_then_outward():
    def inner(self, state, event, data):
        return keep(emit("inner")) if event == Cast("mine") else None

    run = Driver(around(around(Probe(inner), lambda *_: keep(emit("never")), Deaf)))
    run.cast("mine")
    run.cast("yours")
    assert run.emitted == ["inner", Cast("yours")]


def test_no_flows_postpone_can_swallow_a_type_that_it_does_not_accept():
    run = Driver(around(Deaf(lambda *_: keep(postpone()))))
    run.cast("leave")
    assert (run.state, len(run.snapshot.frames)) == ("b", 1)


def test_flows_own_events_never_travel_outward():
    run = Driver(around(Probe(first=lambda self: [next_event(Cast("own")), internal("own")])))
    assert [type(event) for event in run.emitted] == [Failed]
    assert len(run.of(effects.Log)) == 1


def test_parent_sends_to_its_delegate_and_does_not_get_it_back():
    def inner(self, state, event, data):
        return keep(emit(event)) if event == Cast(1) else None

    def first(self):
        return [delegate(self.inner, None), send("inner", 1), send("inner", 2)]

    run = Driver(Probe(report, first, Probe(inner)))
    assert run.emitted == [Cast(1)]


def test_send_to_a_key_that_is_not_running_is_an_error():
    run = Driver(Probe(first=lambda self: [send("nobody", 1)]))
    assert "no delegate or child runs under the key 'nobody'" in str(run.error)


def test_parent_inherits_postponed_messages_in_order_after_the_result():
    def inner(self, state, event, data):
        return self.stop(0) if isinstance(event, Timeout) else keep(postpone())

    def outer(self, state, event, data):
        return keep(reply(event.message, "late")) if isinstance(event, Call) else keep(emit(event))

    run = Driver(around(Probe(inner, lambda self: [internal(), state_timeout(1)]), outer))
    run.cast("one")
    run.call(Question())
    run.cast("two")
    run.advance(1)
    assert run.emitted == [Done(0, "inner"), Cast("one"), Cast("two")]
    assert run.answers == {1: "late"}


def busy(**options):
    return Deaf(first=lambda self: [task(self.work), timeout("t", 5)], **options)


def test_dropped_flow_settles_first_through_every_level():
    endings = []
    inner = busy(keeps=lambda data, _: "refund made", last=lambda end, *_: endings.append(end))
    run = Driver(around(around(inner, kind=Deaf)))
    run.cast("leave")
    assert run.emitted == [Dropped("refund made", "inner")]
    assert (run.tasks, run.timers) == ({}, {})
    assert [type(end.error) for end in endings] == [Stopped]


def test_dropped_comes_before_postponed_events_and_may_be_ignored():
    seen = []

    def outer(self, state, event, data):
        if state == "a":
            return goto(self.b) if event == Cast("leave") else keep(postpone())
        return seen.append(event)

    run = Driver(around(busy(keeps=lambda *_: "so far"), outer))
    run.cast("hello")
    run.cast("leave")
    assert (seen, run.snapshot.outcome) == ([Dropped("so far", "inner"), Cast("hello")], None)


def test_stopped_run_hands_over_what_its_delegate_had():
    run = Driver(around(busy(keeps=lambda *_: "so far")))
    run.signal(signals.Stop())
    assert run.snapshot.outcome.partial == "so far"


def test_error_while_a_flow_is_dropped_is_logged():
    run = Driver(around(busy(keeps=lambda *_: 1 / 0)))
    run.cast("leave")
    assert "crashed on settle: ZeroDivisionError" in run.of(effects.Log)[0].message


def test_delegate_that_would_end_at_once_does_not_deliver_after_its_state_is_left():
    def outer(self, state, event, data):
        return goto(self.b) if isinstance(event, Internal) else keep(emit(event))

    inner = Probe(lambda self, *_: self.stop(1), lambda self: [internal()])
    run = Driver(Probe(outer, lambda self: [delegate(self.inner, None), internal()], inner))
    assert (run.state, run.emitted) == ("b", [])


def test_one_delegate_at_a_time_unless_the_first_is_cancelled():
    def again(self, state, event, data):
        return keep(*[cancel("inner")] * event.message, delegate(self.inner, None))

    run = Driver(around(busy(), again))
    run.cast(1)
    assert (run.snapshot.outcome, len(run.tasks)) == (None, 1)
    run.cast(0)
    assert "already has the delegate 'inner'" in str(run.error)


def test_flow_must_be_a_field():
    run = Driver(Probe(first=lambda self: [delegate(Probe(), None)]))
    assert "a field of this one, and this Probe is not" in str(run.error)


def test_flow_that_a_state_declares_runs_in_no_other():
    class Declaring(Probe):
        @state(to=["a"], runs=["inner"])
        def b(self, event, data): ...

    assert "add runs=['inner']" in str(Driver(around(Probe(), kind=Declaring)).error)


def test_machine_may_delegate_to_itself_down_to_the_limit():
    def on(self, state, event, depth):
        match event:
            case Internal():
                return keep(delegate(self, depth - 1)) if depth else self.stop(0)
            case Done(below):
                return self.stop(below + 1)

    machine = Probe(on, lambda self: [internal()])
    assert Driver(machine, 100).snapshot.outcome == Done(100)
    assert "nested 100 deep" in str(Driver(machine, 101).error)


def asking():
    return Deaf(report, lambda self: [consult(Permit(5))])


def test_consulting_nobody_is_done_with_none_in_the_same_step():
    assert Driver(around(asking())).emitted == [Done(None, "Permit")]


def test_nearest_listener_answers_and_may_pass():
    def answer(value):
        return lambda self, state, event, data: keep(reply(event.message, value))

    def chain(middle):
        return around(around(around(asking(), kind=Deaf), middle, Listener), answer(2), Listener)

    assert Driver(chain(answer(1))).emitted == [Done(1, "Permit")]
    assert Driver(chain(lambda *_: None)).emitted == [Done(2, "Permit")]


def test_listener_that_refuses_or_never_rules_fails_the_consultation():
    def refusing(self, state, event, data):
        return keep(refuse(event.message, "over budget"))

    assert str(Driver(around(asking(), refusing, Listener)).emitted[0].error) == "over budget"
    silent = Driver(around(asking(), lambda *_: None, Listener))
    assert isinstance(silent.emitted[0].error, Unhandled)


def test_consultation_can_wait_for_a_message_from_outside():
    def on(self, state, event, held):
        return keep(data=event.message) if isinstance(event, Call) else keep(reply(held, 7))

    run = Driver(around(asking(), on, Listener))
    assert run.emitted == []
    run.restart()
    run.cast("approve")
    assert run.emitted == [Done(7, "Permit")]


def test_postponed_consultation_is_forgotten_with_its_asker():
    def on(self, state, event, data):
        waits = state == "a" and isinstance(event, Call)
        return keep(postpone()) if waits else report(self, state, event, data)

    run = Driver(around(asking(), on, Listener))
    run.cast("leave")
    assert (run.state, run.emitted) == ("b", [])


@pytest.mark.parametrize(
    "inner", [lambda *_: 1 / 0, lambda s, _, event, d: keep(data=event), lambda s, *_: s.stop(0)]
)
def test_caller_of_a_delegate_that_ends_without_answering_gets_an_error(inner):
    def first(self):
        return [delegate(self.inner, None), state_timeout(1)]

    run = Driver(Probe(lambda self, *_: goto(self.b), first, Probe(inner)))
    run.call(Question())
    run.advance(1)
    assert run.snapshot.outcome is None
    assert [type(e.outcome.error) for e in run.of(effects.Respond)] == [NotRunning]


def test_call_that_a_delegate_answered_or_passed_on_is_not_failed_as_well():
    def inner(self, state, event, data):
        return keep(reply(event.caller, "inner")) if event.message == "mine" else None

    def outer(self, state, event, held):
        if isinstance(event, Call):
            return goto(self.b, internal(), data=event.caller)
        return keep(reply(held, "outer"))

    run = Driver(around(Probe(inner), outer))
    run.call("mine")
    run.call("yours")
    assert [e.outcome for e in run.of(effects.Respond)] == [Done("inner"), Done("outer")]


def test_sent_message_comes_out_as_far_as_the_delegate_that_it_was_sent_to():
    def first(self):
        return [delegate(self.inner, None), state_timeout(1)]

    run = Driver(Probe(lambda self, *_: keep(send("inner", 1)), first, around(Probe())))
    run.advance(1)
    assert [(e.update.value, e.update.path) for e in run.of(effects.Publish)] == [
        (Cast(1), ("inner",))
    ]


def test_inherited_messages_keep_their_order_through_a_second_delegate():
    def inner(self, state, event, first):
        ends = isinstance(event, Timeout) or not first
        return (
            keep(postpone(), *[state_timeout(0)] * ends)
            if isinstance(event, Cast)
            else self.stop(first)
        )

    def outer(self, state, event, data):
        if isinstance(event, Done):
            return keep(delegate(self.inner, False)) if event.value else keep()
        return keep(emit(event.message))

    inner = Probe(inner, lambda self: [state_timeout(5)])
    run = Driver(Probe(outer, lambda self: [delegate(self.inner, True)], inner))
    for number in (1, 2, 3):
        run.cast(number)
    run.advance(5)
    assert run.emitted == [1, 2, 3]


def test_new_delegate_has_first_say_on_what_its_parent_had_postponed():
    def outer(self, state, event, data):
        return goto(self.b, delegate(self.inner, None)) if event == Cast(1) else keep(postpone())

    run = Driver(Probe(outer, inner=Probe(lambda s, _, event, d: keep(reply(event.caller, "in")))))
    run.call("early")
    run.cast(1)
    assert run.answers == {1: "in"}


def test_message_that_is_inserted_again_still_travels_outward():
    def inner(self, state, event, data):
        return goto(self.b, next_event(event)) if state == "a" else None

    run = Driver(around(Probe(inner)))
    run.cast("hello")
    assert run.emitted == [Cast("hello")]


def test_parent_can_intercept_a_type_that_its_delegate_accepts():
    class Intercepting(Probe):
        intercepts = str

    run = Driver(around(Probe(lambda *_: keep(emit("inner"))), kind=Intercepting))
    run.cast("text")
    run.cast(1)
    assert run.emitted == [Cast("text"), "inner"]


def test_one_machine_in_two_fields_needs_a_key():
    twin = Probe()
    run = Driver(Probe(first=lambda self: [delegate(twin, None)], inner=[twin, twin]))
    assert "tell them apart with key=" in str(run.error)


def test_guard_that_would_never_be_asked_is_an_error():
    class Mistaken(Probe):
        accepts = Permit

    with pytest.raises(InvalidMachine, match="declare answers = Permit"):
        Driver(around(asking(), kind=Mistaken))
    run = Driver(Probe(first=lambda self: [push_module(self.inner)], inner=Listener()))
    assert "Listener.answers has no effect on a module" in str(run.error)


def test_call_on_its_way_inward_is_answered_once_if_the_flow_that_held_it_ends():
    def middle(self, state, event, data):
        if state == "b":
            return self.stop(None)
        return (
            keep(postpone())
            if isinstance(event, Call)
            else goto(self.b, delegate(self.inner, 0), internal())
        )

    def outer(self, state, event, data):
        return keep(reply(event.caller, "outer")) if isinstance(event, Call) else keep()

    run = Driver(around(Probe(middle, inner=Probe()), outer))
    run.call("early")
    run.cast("go")
    assert [effect.outcome for effect in run.of(effects.Respond)] == [Done("outer")]
