import importlib
import time
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field

from clickpen import (
    Call,
    Cast,
    Done,
    Failed,
    Info,
    Machine,
    Retry,
    Timeout,
    delegate,
    goto,
    keep,
    postpone,
    reply,
    send,
    spawn,
    state,
    state_timeout,
    task,
)
from clickpen.core import InvalidMachine
from clickpen.supervision import Name, Supervisor, Undelivered, monitor
from clickpen.testing import Scenario, explore
from clickpen.testing.explorer.samples import samples
from tests.machines import OutOfStock, Probe, Question
from tests.testing.bugs import BUGS, Auction, Billing, Get, Poller, Search, Upload, charged_once

pytestmark = pytest.mark.in_memory


class Resting(Probe):
    rests = ["a"]

    async def flip(self) -> bool: ...


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_caught_with_its_shortest_trace(name):
    scenario, kind, steps = BUGS[name]
    (finding,) = explore(scenario(False)).findings
    assert (finding.kind, list(finding.steps), finding.shortest) == (kind, steps, True)
    if len(steps) > 1:
        assert not explore(scenario(False), max_depth=len(steps) - 1, walks=0).findings


@pytest.mark.parametrize("name", BUGS)
def test_its_mended_twin_passes(name):
    explore(BUGS[name][0](True)).verify(complete=True)


@pytest.mark.parametrize("name", BUGS)
def test_the_test_that_a_finding_offers_fails_until_the_bug_is_mended(name):
    scenario, kind, _ = BUGS[name]
    source = explore(scenario(False)).findings[0].as_test("scenario")
    exec(source, names := {"explore": explore, "scenario": scenario(False)})
    with pytest.raises(AssertionError, match=f"{kind}: "):
        names[f"test_{kind}"]()
    names["scenario"] = scenario(True)
    names[f"test_{kind}"]()


def test_a_trace_reads_as_a_story():
    assert str(explore(Upload(False)).findings[0]) == (
        "unhandled: Upload.indexing has no case for Timeout(slow), so it crashes\n"
        "   0. the run starts\n"
        "        Upload starts in sending\n"
        "        starts work\n"
        "   1. the task work succeeds\n"
        "        Upload goes from sending to indexing\n"
        "        starts work\n"
        "   2. 60 s later, the timeout 'slow' of Upload fires\n"
        "        cancels work\n"
        "        the run crashes"
    )


def test_a_replay_that_can_no_longer_happen_says_so_and_still_searches():
    report = explore(Search(False), replay=["the task lookup returns []"])
    assert kinds(report) == ["crash"]
    assert "'the task lookup returns []' can no longer happen" in report.summary


def test_a_message_is_also_tried_late_enough_for_its_timer_to_follow_another():
    (finding,) = explore(Auction()).findings
    assert finding.steps == (
        "wait 595.0010 s",
        "someone sends 'bid'",
        "the timeout 'close' of Auction fires",
    )
    assert kinds(explore(Auction(), replay=finding.steps, max_states=0, walks=0)) == ["unhandled"]


def test_timers_never_fire_out_of_their_order():
    def on(m, state, event, data):
        return m.stop(None) if event.content == "first" else None

    def first(m):
        return [state_timeout(1, "first"), task(m.flip, timeout=2, idempotent=True)]

    machine = Resting(
        lambda m, s, e, d: on(m, s, e, d) if isinstance(e, Timeout) else keep(), first
    )
    explore(machine, casts=[]).verify(complete=True)


def test_a_message_is_also_tried_after_a_time_that_the_machine_has_noted():
    def on(m, state, event, expires):
        if expires is None:
            return keep(data=m.now + 3600)
        return keep() if m.now < expires else 1 / 0

    (finding,) = explore(Resting(on), casts=["use"], walks=0).findings
    assert finding.steps[1] == "wait 3600.0010 s"


def test_situations_that_differ_only_in_ids_and_clock_merge():
    def on(m, state, event, data):
        if isinstance(event, Timeout):
            return keep(task(m.flip, idempotent=True), data=None)
        return keep(state_timeout(7), data=m.now + 7)

    machine = Resting(on, lambda m: [state_timeout(7)])
    report = explore(machine, casts=[], max_failures=0, max_restarts=0)
    assert (report.findings, report.cut, report.states) == ((), None, 3)


@pytest.mark.parametrize(("bound", "size"), [("max_states", 50), ("max_depth", 20)])
def test_a_search_that_is_cut_says_by_what_and_is_no_proof(bound, size):
    counter = Resting(
        lambda m, s, e, n: keep(state_timeout(1), data=n + 1), lambda m: [state_timeout(1)]
    )
    report = explore(counter, 0, casts=[], **{bound: size})
    assert report.cut == bound
    assert f"NOT complete: {bound}={size} cut it" in str(report)
    assert "is complete" not in str(report)
    report.verify()
    with pytest.raises(AssertionError, match="NOT complete"):
        report.verify(complete=True)


def test_random_walks_go_past_the_bound_and_their_trace_is_trimmed():
    machine = Resting(lambda m, s, e, n: keep(data=n + (e.message == "up") + 0 // (n - 8)))
    assert not explore(machine, 0, casts=["up", "stay"], walks=0).findings
    first, second = (explore(machine, 0, casts=["up", "stay"], seed=3).findings for _ in "12")
    assert first == second
    assert (first[0].shortest, first[0].steps[:8]) == (False, ("someone sends 'up'",) * 8)
    assert len(first[0].steps) == 9


def test_the_bound_on_messages_is_not_taken_for_a_machine_that_is_stuck():
    def on(m, state, event, n):
        if isinstance(event, Call):
            return keep(postpone()) if state == "a" else m.stop(None, reply(event.caller, "ok"))
        return keep(data=n + 1) if n < 6 else goto("b")

    report = explore(Probe(on), 0, casts=["coin"], calls=["get"], max_messages=1, walks=0)
    report.verify(complete=True)


def test_a_machine_that_never_ends_is_told_to_declare_where_it_rests():
    (finding,) = explore(Probe(), casts=["x"]).findings
    assert (finding.kind, finding.steps) == ("stuck", ())
    assert "declare rests = ['a']" in finding.message
    with pytest.raises(InvalidMachine, match="rests has 'c', which is no state"):

        class Lost(Probe):
            rests = ["c"]


@pytest.mark.parametrize(("how", "kind"), [("casts", "postponed"), ("calls", "unanswered")])
def test_a_message_that_the_end_of_the_run_leaves_behind_is_found(how, kind):
    machine = Probe(
        lambda m, s, e, d: m.stop(None) if isinstance(e, Timeout) else keep(postpone()),
        lambda m: [state_timeout(1)],
    )
    assert kinds(explore(machine, **{how: ["x"]})) == [kind]
    explore(machine, **{how: ["x"]}, ignore=[kind]).verify(complete=True)


def test_a_call_that_is_kept_and_never_answered_is_found():
    (finding,) = explore(Resting(lambda m, s, e, d: keep(postpone())), calls=["x"]).findings
    assert finding.message == "the call 'x' is never answered: Resting.a has postponed it"


def test_a_call_that_is_passed_on_by_name_is_for_that_run_to_answer():
    machine = Resting(lambda m, s, e, d: keep(send(Name("other"), e.message)))
    explore(machine, calls=[Question()]).verify(complete=True)


def test_a_crash_is_found_though_the_flow_around_it_carries_on():
    outer = Probe(
        lambda m, s, e, d: m.stop(None), lambda m: [delegate(m.inner, None)], Search(False)
    )
    (finding,) = explore(outer, casts=[]).findings
    assert finding.message == (
        "Search.searching crashed on Done(search): IndexError: list index out of range"
    )


def test_retries_are_used_up_within_one_failure():
    machine = Probe(
        lambda m, s, e, d: m.stop(None) if isinstance(e, Done) else None,
        lambda m: [task(m.count, retry=Retry(3, on=ConnectionError), idempotent=True)],
    )
    outcomes = {"count": [[1], ConnectionError]}
    (finding,) = explore(machine, casts=[], outcomes=outcomes, walks=0).findings
    assert (finding.kind, len(finding.steps)) == ("unhandled", 5)


def test_a_bound_of_zero_binds_the_walks_too():
    options = {"outcomes": {"charge": [None]}, "invariants": [charged_once]}
    explore(Billing(False), max_restarts=0, **options).verify(complete=True)


def test_an_invariant_that_counts_only_later_still_sees_every_history():
    def on(m, state, event, data):
        return goto("b") if event == Cast("go") else keep()

    def never_armed(run):
        return run.state == "a" or not run.sent("arm")

    report = explore(Probe(on), casts=["go", "arm"], invariants=[never_armed], ignore=["stuck"])
    assert [len(finding.steps) for finding in report.findings] == [2]


def test_reading_the_clock_in_a_step_is_impure():
    assert kinds(explore(Resting(lambda m, s, e, d: keep(data=time.time())))) == ["impure"]


def test_edges_that_were_never_taken_are_listed_and_fail_nothing():
    report = explore(Poller(True), outcomes={"status": ["done"]})
    assert report.untaken == ("Poller: polling -> waiting", "Poller: waiting -> polling")
    report.verify(complete=True)


def test_children_are_reached_by_name_and_through_what_they_send_and_monitor():
    def on(m, state, event, data):
        return keep(send(Name("b"), "boom")) if event == Cast("go") else keep()

    def fragile(m, state, event, data):
        return 1 / 0 if event == Cast("boom") else keep()

    tree = Supervisor({"a": Resting(on, lambda m: [monitor("b")]), "b": Resting(fragile)})
    (finding,) = explore(tree, casts=["go"]).findings
    assert finding.steps == ("someone sends 'go' to a", "Cast(message='boom') is delivered")
    explore(tree, casts=["go"], ignore=["crash"]).verify(complete=True)


def test_no_task_runs_and_text_stays_text():
    class Hostile(Machine[None, None, None]):
        def init(self, input):
            return goto(self.waiting, task(self.work))

        @state
        def waiting(self, event, data):
            raise ValueError("\x1b[2J" + getattr(event, "value", ""))

        def work(self) -> str:
            raise SystemExit

    report = explore(Hostile(), outcomes={"work": ["\x1b[31m\nred"]})
    assert kinds(report)[0] == "crash"
    assert "\x1b" not in str(report)


def test_a_long_search_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("clickpen.testing.explorer.explore.PROGRESS_SECONDS", 0)
    explore(Poller(True))
    assert "exploring: 2 of at most 20,000 situations, 1 steps deep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "why"),
    [
        ({"outcomes": {"chrage": [None]}}, LookupError, "Did you mean 'charge'"),
        ({"outcomes": {"charge": "ok"}}, TypeError, "a list of values and exceptions"),
        ({"invariants": [lambda run: run.started("chrage") < 2]}, LookupError, "Did you mean"),
        ({"invariants": [lambda run: None]}, TypeError, "must return True or False"),
        ({"invariants": charged_once}, TypeError, r"write invariants=\[\.\.\.\]"),
        ({"casts": ["pay"]}, TypeError, "does not accept 'pay'"),
        ({"ignore": ["stuk"]}, ValueError, "not 'stuk'"),
        ({"max_states": -1}, ValueError, "whole number"),
        ({"input": 5}, TypeError, "takes None as input"),
    ],
)
def test_a_wrong_option_is_named(options, error, why):
    with pytest.raises(error, match=why):
        explore(Billing(True), **options)


def test_a_task_with_no_return_type_asks_for_outcomes():
    with pytest.raises(TypeError, match=r"no samples of Any, the type of the task work.*outcomes="):
        explore(Probe(first=lambda m: [task(m.work)]))


def test_default_messages_come_from_what_is_accepted():
    class Colour(Enum):
        RED, BLUE = 1, 2

    class Lamp(Probe):
        accepts = Colour | Get | Literal["off"]

    scenario = Scenario(Lamp())
    assert (scenario.casts, scenario.calls) == ([*Colour, "off"], [Get()])


@pytest.mark.parametrize("target", ["click_pen:Pen", "weekday_weekend:Person", "agent_table:table"])
def test_a_machine_that_matches_calls_is_called(target):
    module, name = target.split(":")
    machine = getattr(importlib.import_module(f"examples.{module}"), name)
    report = explore(machine() if isinstance(machine, type) else machine, max_messages=4)
    report.verify(complete=True)
    assert len(report.untaken) < 3


class Ticket(BaseModel):
    level: Literal["low", "high"]
    hours: int = Field(ge=5)
    note: str | None = None


@dataclass(frozen=True)
class Tree:
    children: "tuple[Tree, ...]"


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (bool | None, [True, False, None]),
        (Annotated[int, Field(gt=7)], [8]),
        (list[str], [["text", "other"], ["text"], []]),
        (dict[str, bool], [{"text": True}, {"text": False}, {}]),
        (tuple[int, bool], [(1, True), (1, False)]),
        (Any, []),
        (
            Ticket,
            [
                Ticket(level="low", hours=5, note="text"),
                Ticket(level="high", hours=5, note="text"),
                Ticket(level="low", hours=5, note=None),
            ],
        ),
    ],
)
def test_samples_of_a_type(hint, values):
    assert samples(hint) == values


def test_samples_of_a_type_that_contains_itself_and_of_an_exception():
    assert Tree(()) in samples(Tree)
    assert [str(error) for error in samples(OutOfStock)] == ["only text of text"]
    assert Failed(samples(KeyError)[0]).error.args == ("a sample failure",)


def test_a_name_that_a_child_has_freed_differs_from_a_name_that_no_child_has_had():
    class Sender(Probe):
        accepts = str | Undelivered
        rests = ("a",)

    def handle(self, state, event, data):
        match event:
            case Cast("start"):
                return keep(spawn(self.inner, None, name="worker"))
            case Cast("ping"):
                return keep(send(Name("worker"), "hello"))
            case Info(Undelivered()):
                raise RuntimeError("it bounced")
        return keep()

    worker = Probe(lambda self, *_: self.stop(None), lambda self: [state_timeout(0)])
    report = explore(Sender(handle, inner=worker), casts=["start", "ping"], walks=0)
    assert "it bounced" in report.findings[0].message


def test_a_timeout_of_the_test_runner_ends_the_search_and_is_no_finding():
    def interrupted(*_):
        pytest.fail("Timeout (>120.0s) from pytest-timeout.")

    with pytest.raises(pytest.fail.Exception, match="from pytest-timeout"):
        explore(Probe(interrupted, lambda self: [state_timeout(1)]))
