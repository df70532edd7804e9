from datetime import timedelta

import pytest

from clickpen import (
    Call,
    Cast,
    Conversation,
    Done,
    Info,
    NotRunning,
    ReAct,
    Stopped,
    keep,
    send,
    spawn,
    task,
    tool,
)
from clickpen.core import effects
from clickpen.llm import Assistant, Reply, ToolCall, ToolResult
from clickpen.supervision import Down, Name, Supervisor, Undelivered, monitor
from clickpen.testing import Driver, ScriptedModel, explore
from tests.machines import Probe, Question
from tests.runtime.workers import Worker
from tests.testing.bugs import Billing, Cache, Get, Poller, Upload


def test_events_tasks_and_time_by_hand():
    run = Driver(Poller(True))
    assert [task.name for task in run.tasks] == ["status"]
    run.finish("status", "pending")
    assert (run.state, run.timers, run.tasks) == ("waiting", [5], [])
    assert isinstance(run.effects[-1], effects.StartTimer)
    run.advance(4)
    assert (run.now, run.timers, run.effects) == (4, [1], [])
    run.advance(timedelta(days=3))
    run.finish("status", "done")
    assert (run.result, run.started("status")) == (None, 2)
    assert run.transitions[1] == "Poller.polling: Done(status) -> waiting"


def test_a_reply_is_there_once_the_machine_has_given_it():
    run = Driver(Cache(True))
    first, second = run.call(Get()), run.call(Get())
    assert [type(event) for event in run.postponed] == [Call]
    run.finish("load", "a")
    assert first.value == "a"
    with pytest.raises(AssertionError, match="not been answered"):
        _ = second.value
    run.stop()
    with pytest.raises(NotRunning):
        _ = second.value
    with pytest.raises(Stopped):
        _ = run.result


def test_a_restart_cuts_off_unsafe_work():
    run = Driver(Billing(True))
    run.restart()
    assert run.result == "ask the bank"


def test_an_agent_with_an_approval():
    @tool(approval=True)
    def refund(order: int) -> str: ...

    run = Driver(Conversation(ReAct(ScriptedModel(), tools=[refund])))
    answer = run.call("Refund me")
    run.finish("ask_model", Reply(Assistant(calls=(ToolCall("c", "refund", '{"order": 1}'),))))
    run.finish("screen", "")
    assert [each.arguments for each in run.approvals] == [{"order": 1}]
    run.decide(True)
    run.finish("refund", ToolResult("c", "paid"))
    run.finish("ask_model", Reply(Assistant("Done.")))
    assert (answer.value, run.approved("refund"), run.finished("refund")) == ("Done.", 1, 1)


def test_a_supervised_child_is_reached_by_name_and_restarted():
    run = Driver(Supervisor({"a": Worker()}))
    assert run.call(5, to="a").value == 5
    run.cast("crash", to="a")
    assert run.call(1, to="a").value == 1


def test_a_wrong_step_is_named():
    run = Driver(Upload(True))
    with pytest.raises(LookupError, match=r"no task is 'wrok'.*are: work"):
        run.finish("wrok")
    with pytest.raises(TypeError, match="does not accept"):
        run.cast("x")
    with pytest.raises(AssertionError, match="it is in 'sending'"):
        _ = run.result
    run.fail("work", OSError())
    with pytest.raises(NotRunning):
        run.restart()


def test_the_task_of_a_child_whose_name_is_taken_never_starts():
    child = Probe(first=lambda self: [task(self.work)])
    named = spawn(child, None, name="only")
    run = Driver(
        Probe(
            lambda m, s, e, d: keep(named) if e == Cast("go") else keep(), lambda m: [named], child
        )
    )
    run.cast("go")
    assert (run.started("work"), len(run.tasks)) == (1, 1)


class Widened(ReAct):
    async def run_tool(self, call: ToolCall) -> ToolResult | None: ...


@pytest.mark.in_memory
def test_a_tool_is_counted_by_its_name_when_run_tool_has_a_wider_annotation():
    def refund(order: int) -> str: ...

    def never_started(run):
        return run.started("refund") == 0

    def never_finished(run):
        return run.finished("refund") == 0

    agent = Widened(ScriptedModel(), tools=[refund])
    for invariant in never_started, never_finished:
        report = explore(agent, invariants=[invariant], max_messages=0, max_restarts=0, walks=0)
        assert [finding.kind for finding in report.findings] == ["invariant"]
        assert "starts refund" in str(report)


class Bouncing(Probe):
    accepts = Undelivered


def collect(self, state, event, seen):
    match event:
        case Info(value) | Done(value):
            return keep(data=(*seen, value))
    return keep()


def test_only_a_name_that_is_not_outside_bounces_and_is_down():
    def first(self):
        return [act for name in ("bank", "nobody") for act in (monitor(name), send(Name(name), 1))]

    run = Driver(Bouncing(collect, first), (), outside=["bank"])
    reason = "no run has that name"
    assert run.data == (Down("nobody", reason), Undelivered("nobody", reason))
    assert effects.SendTo("bank", 1) in run.effects


def test_a_call_that_is_passed_to_a_run_outside_keeps_waiting():
    def forward(self, state, event, data):
        return keep(send(Name("desk"), Question("help", caller=event.caller)))

    run = Driver(Probe(forward), outside=["desk"])
    assert run.call("help").outcome is None
    assert [effect.name for effect in run.effects if type(effect) is effects.SendTo] == ["desk"]


def test_a_child_may_take_a_name_that_is_outside():
    def on(self, state, event, seen):
        if event == Cast("spawn"):
            return keep(spawn(kid, None, name="bank"))
        if event == Cast("send"):
            return keep(send(Name("bank"), "end"))
        return collect(self, state, event, seen)

    class Parent(Probe):
        accepts = str | Undelivered

    kid = Probe(lambda self, state, event, data: self.stop("ended"))
    run = Driver(Parent(on, lambda self: [monitor("bank")], kid), (), outside=["bank"])
    for message in "spawn", "send", "send":
        run.cast(message)
    assert run.data == ("ended", Down("bank", None))


def test_a_name_that_is_outside_reaches_a_child_in_the_step_that_spawns_it():
    def on(self, state, event, seen):
        if event == Cast(1):
            return keep(monitor("bank"), spawn(kid, None, name="bank"), send(Name("bank"), "end"))
        return collect(self, state, event, seen)

    kid = Probe(lambda self, state, event, data: self.stop("ended"))
    run = Driver(Probe(on, inner=kid), (), outside=["bank"])
    run.cast(1)
    assert run.data == ("ended", Down("bank", None))


def test_outside_is_a_list_of_names():
    with pytest.raises(TypeError, match=r"write outside=\['bank'\]"):
        Driver(Probe(), outside="bank")


@pytest.mark.parametrize(
    ("name", "messages", "bounces"),
    [
        ("kid", [1.5], True),
        ("kid", ["end", "late"], True),
        ("kid", ["end"], False),
        ("outside", ["end"], False),
    ],
)
def test_the_explorer_bounces_too_but_takes_a_run_outside_to_exist(name, messages, bounces):
    def first(self):
        return [spawn(kid, None, name="kid"), *(send(Name(name), each) for each in messages)]

    def on(self, state, event, data):
        return keep(data="bounced") if isinstance(event, Info) else keep()

    def never_bounced(run):
        return run.data != "bounced"

    kid = Probe(lambda self, state, event, data: self.stop(None))
    options = {
        "casts": [],
        "calls": [],
        "invariants": [never_bounced],
        "ignore": ["stuck"],
        "walks": 0,
    }
    report = explore(Bouncing(on, first, kid), None, **options)
    assert [finding.kind for finding in report.findings] == (["invariant"] if bounces else [])
