"""The explorer on agents: an adversarial model, rules, pure code that really runs, and goals."""

import logging
import re
import socket
import sqlite3
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import Field

from clickpen import (
    Answer,
    Budget,
    Chain,
    Context,
    Conversation,
    Done,
    Failed,
    Guardrail,
    Live,
    Machine,
    OutcomeUnknown,
    ReAct,
    Retry,
    Router,
    Team,
    Timeout,
    approval,
    delegate,
    fail,
    goto,
    keep,
    state,
    state_timeout,
    task,
    timeout,
    tool,
)
from clickpen.flows import Block, ByPattern, Rewrite, TurnLimit
from clickpen.llm import Tool
from clickpen.rules import Ask, Past, SendBack, rule
from clickpen.testing import Scenario, ScriptedModel, calls, explore
from clickpen.testing.explorer.user_code import is_pure
from examples import airline

pytestmark = pytest.mark.in_memory

MODEL = ScriptedModel()
STAGING = calls(("restart", {"env": "staging"}))


def check(machine, *input, **options):
    return explore(machine, *input, **{"walks": 0} | options)


def passes(machine, *input, **options):
    (report := check(machine, *input, **options)).verify(complete=True)
    return report


def broken(machine, *input, **options):
    """Return the one finding, after checking that its steps lead to it again."""
    (finding,) = check(machine, *input, **options).findings
    again = check(machine, *input, replay=finding.steps, **options | {"max_states": 0})
    assert [found.kind for found in again.findings] == [finding.kind]
    return finding


def agent(*tools, **options):
    return ReAct(MODEL, tools=tools, **options)


def read_page(url: str) -> str:
    raise SystemExit


def send_email(to: str) -> str:
    raise SystemExit


def refund(order: int, amount: int) -> str:
    raise SystemExit


def restart(env: Literal["staging", "production"]) -> str:
    raise SystemExit


@rule(send_email)
def not_after_the_web(past):
    finished = past.calls(read_page) and past.calls(read_page)[-1].status == "done"
    return SendBack("you have read a page") if finished else None


@rule(restart)
def production_is_approved(env):
    return Ask("it is production") if env == "production" else None


def at_most(total, verdict=SendBack):
    @rule(refund)
    def within_limit(amount, past):
        spent = sum(call.args["amount"] for call in past.calls(refund))
        return verdict("too much") if amount + spent > total else None

    return within_limit


def test_a_breach_in_a_later_round_is_told_as_a_story_and_a_guard_closes_it():
    others = [tool(refund, name=f"other_{n}") for n in range(8)]
    mailer = agent(read_page, *others, send_email)
    finding = broken(mailer, rules=[not_after_the_web])
    assert finding.message == (
        "the rule not_after_the_web is broken at step 3: send_email(to='text') starts, though the "
        "rule sends it back (you have read a page). Before it: read_page(url='text'), done"
    )
    assert [entry.event for entry in finding.trace[1:]] == [
        "the model calls read_page(url='text')",
        "the tool read_page succeeds",
        "the model calls send_email(to='text')",
    ]
    report = passes(Guardrail(mailer, rules=[not_after_the_web]), rules=[not_after_the_web])
    assert (report.uncalled, report.states < 1_000) == ((), True)


def test_the_model_goes_on_calling_after_a_handoff():
    team = Team({"a": agent(read_page), "b": agent(send_email)}, {"a": ["b"]})
    assert "transfer_to_b" in str(broken(team, rules=[not_after_the_web]))


def test_a_guard_around_only_one_of_two_agents_does_not_cover_the_other():
    limit = at_most(100)
    team = Team({"a": Guardrail(agent(refund), rules=[limit]), "b": agent(refund)}, {"a": ["b"]})
    assert "transfer_to_b" in str(broken(team, rules=[limit]))


def test_an_approval_rule_really_runs_so_a_typo_is_found():
    right = tool(restart, approval=lambda env: env == "production")
    passes(agent(right), rules=[production_is_approved])
    typo = tool(restart, approval=lambda env: env == "prod")
    assert "restart(env='production') starts without" in str(
        broken(agent(typo), rules=[production_is_approved])
    )


def test_a_guard_that_is_off_by_one_is_found_at_the_constant():
    over = rule(refund)(lambda amount: SendBack("no") if amount >= 250 else None)
    guard = Guardrail(
        agent(refund), tools=[lambda call: Block("no") if call.args["amount"] > 250 else None]
    )
    assert "amount=250" in broken(guard, rules=[over]).message


def test_the_bounds_of_a_schema_are_tried():
    def scale(replicas: Annotated[int, Field(ge=1, le=64)]) -> None: ...

    schema = {"type": "object", "properties": {"replicas": {"type": "integer", "maximum": 64}}}
    big = rule("scale")(lambda replicas: Block("big") if replicas * replicas > 2**11 else None)
    for scaling in (scale, Tool.from_schema("scale", "", schema, lambda arguments: None)):
        assert re.search("replicas=6[34]", broken(agent(scaling), rules=[big]).message)


def test_a_guard_with_a_higher_limit_than_the_rule_is_found_and_the_same_limit_closes():
    limit = at_most(100)
    assert broken(Guardrail(agent(refund), rules=[at_most(150)]), rules=[limit]).kind == "rule"
    report = passes(Guardrail(agent(refund), rules=[limit]), rules=[limit])
    assert any("any verdict after any past" in line for line in report.assumptions)


def test_a_rule_that_counts_is_broken_only_by_the_call_that_is_one_too_many():
    def no_more_than(times):
        return rule(send_email)(
            lambda past: Block("no") if len(past.calls(send_email)) >= times else None
        )

    guarded = Guardrail(agent(send_email), rules=[no_more_than(5)])
    assert broken(guarded, rules=[no_more_than(4)]).message.count("send_email(") == 5


def test_a_rewrite_really_runs():
    def to_staging(call):
        return Rewrite({"env": "staging"})

    passes(Guardrail(agent(restart), tools=[to_staging]), rules=[production_is_approved])


def test_a_person_may_edit_the_arguments_into_a_breach():
    never = rule(restart)(lambda env: Block("never") if env == "production" else None)
    asks = agent(tool(restart, approval=True))
    only_staging = {"ask_model": lambda chain, _: [STAGING if len(chain) == 1 else "Done."]}
    assert "a person edits it" in str(broken(asks, rules=[never], outcomes=only_staging))


@dataclass(frozen=True)
class Who:
    admin: bool


def test_when_really_runs_for_each_context():
    def is_admin(who: Context[Who]) -> bool:
        return who.admin

    def wrong_way(who: Context[Who]) -> bool:
        return not who.admin

    @rule(restart)
    def admins_only(who: Context[Who]):
        return None if who.admin else Block("not an admin")

    passes(agent(tool(restart, when=is_admin)), rules=[admins_only])
    finding = broken(agent(tool(restart, when=wrong_way)), rules=[admins_only])
    assert finding.steps[0] == "the run starts with the context Who(admin=False)"


def test_patterns_really_run_on_a_text_for_each_of_them():
    routes = {"chat": Answer(MODEL), "ops": agent(restart)}
    shadowed = ByPattern({"chat": r"\w", "ops": r"\breboot (now|later)"})
    assert passes(Router(routes, shadowed, fallback="chat")).uncalled == ("restart",)
    router = Router(routes, ByPattern({"ops": r"\breboot (now|later)"}), fallback="chat")
    finding = broken(Conversation(router), rules=[production_is_approved])
    assert finding.steps[0] == "someone calls 'reboot now'"


def test_what_the_user_says_varies_for_a_rule_that_reads_it():
    confirmed = rule(restart)(lambda past: None if "confirm" in past.said[-1] else SendBack("ask"))
    passes(Conversation(Guardrail(agent(restart), rules=[confirmed])), reachable=[restart])


@dataclass(frozen=True)
class Order:
    status: Literal["shipped", "cancelled"]


def test_results_vary_by_their_type():
    def look_up() -> Order: ...

    @rule(refund)
    def not_cancelled(past):
        seen = past.calls(look_up) and past.calls(look_up)[-1].json
        return Block("cancelled") if seen and seen["status"] == "cancelled" else None

    assert "Order(status='cancelled')" in str(broken(agent(look_up, refund), rules=[not_cancelled]))


SEEN = []
LIMITS = {"refund": 100}
PATTERN = re.compile("x")
DB = sqlite3.connect(":memory:")


def needs_a_client(text, db: Live[sqlite3.Connection]): ...
def imports(text):
    import os

    return os.system(text)


def helper(text):
    return PATTERN.search(text) and LIMITS["refund"]


@pytest.mark.parametrize(
    ("function", "pure"),
    [
        (lambda text: Block("no") if "password" in text.lower() else None, True),
        (lambda text: helper(text) or re.sub("a", "b", text), True),
        (partial(helper), True),
        (ByPattern({"a": "b"}), True),
        (lambda text: SEEN.append(text), False),
        (lambda text: socket.create_connection((text, 80)), False),
        (lambda text: DB.execute(text), False),
        (lambda text: open(text).close(), False),  # noqa: PTH123
        (lambda text: logging.info(text), False),
        (lambda text: datetime.now().hour > 17, False),
        (lambda text: MODEL.ask(text), False),
        (lambda text: imports(text), False),
        (needs_a_client, False),
    ],
)
def test_only_a_function_that_can_name_nothing_outside_is_taken_as_pure(function, pure):
    assert is_pure(function) is pure


def test_a_check_that_may_do_io_is_sampled_and_listed_unless_the_user_says_that_it_is_pure():
    def logged(call):
        SEEN.append(call)
        return Block("no")

    guarded, never = Guardrail(agent(restart), tools=[logged]), rule(restart)(lambda: Block("no"))
    assert "logged. To run one, list it in pure=" in " ".join(passes(guarded).assumptions)
    assert (broken(guarded, rules=[never]).kind, SEEN) == ("rule", [])
    passes(guarded, rules=[never], pure=[logged])
    assert SEEN
    SEEN.clear()
    blocks = Guardrail(agent(restart), tools=[lambda call: Block("no")])
    assert broken(blocks, rules=[never], impure=blocks.tools).kind == "rule"


@pytest.mark.parametrize("loops", [False, True])
def test_a_rule_that_blocks_everything_does_not_pass_a_goal(loops):
    never = rule(refund)(lambda past: SendBack(str(loops and [*past.calls()])))
    guarded = Guardrail(agent(refund, max_turns=2), rules=[never])
    assert passes(guarded, rules=[never]).uncalled == ("refund",)
    (finding,) = check(guarded, reachable=[refund]).findings
    assert (finding.kind, finding.message) == ("unreachable", "no run calls refund")


def test_a_goal_may_be_any_condition():
    def twice(run):
        return run.finished("refund") == 2

    passes(agent(refund), reachable=[twice])
    once = Guardrail(
        agent(refund, max_turns=3),
        rules=[rule(refund)(lambda past: Block("") if past.calls() else None)],
    )
    assert check(once, reachable=[twice]).findings[0].message == "no run makes twice true"


def test_an_invariant_has_the_past_and_what_the_model_is_sent():
    def no_big_refund(run):
        return all(call.args["amount"] <= 100 for call in run.past.calls(refund)[-1:])

    def no_secret(run):
        return not any("hunter2" in chain[-1].text for chain in run.requests)

    def hide(result):
        return replace(result, text=result.text.replace("hunter2", "***"))

    assert "amount=101" in str(broken(agent(refund), invariants=[no_big_refund]))
    leaks = {
        "outcomes": {"read_page": [OSError("hunter2")]},
        "max_tool_rounds": 1,
        "max_restarts": 0,
    }
    assert "OSError" in str(broken(agent(read_page), "hello", invariants=[no_secret], **leaks))
    hiding = agent(read_page, after_tool=[hide])
    passes(hiding, "hello", invariants=[no_secret], **leaks)
    assert broken(hiding, invariants=[no_secret], **leaks).steps == (
        "the run starts with 'hunter2'",
    )


class Persistent(Machine[str, None, object]):
    """Starts its agent again whenever that runs out of turns."""

    flow: object
    handles_limit: bool = True

    def init(self, question):
        return goto(self.working, delegate(self.flow, question))

    @state(runs=["flow"])
    def working(self, event, data):
        match event:
            case Failed(TurnLimit()):
                return keep(delegate(self.flow, "Go on.")) if self.handles_limit else None
            case Failed(error):
                return fail(error)
        return self.stop(None)


def test_a_run_that_a_model_can_keep_going_for_ever_is_found():
    passes(agent(read_page), ends=True)
    passes(Persistent(agent(read_page, max_turns=2)), max_restarts=0)
    (finding,) = check(
        Persistent(agent(read_page, max_turns=2)), ends=True, max_restarts=0
    ).findings
    assert finding.message.startswith("the model can keep the run going for ever")
    passes(
        Budget(Persistent(agent(read_page, max_turns=2)), requests=500), ends=True, max_restarts=0
    )


def test_what_only_happens_at_a_limit_is_found_with_a_real_trace():
    finding = broken(Persistent(agent(read_page, max_turns=4), handles_limit=False), max_restarts=0)
    assert (finding.kind, sum("the model calls" in step for step in finding.steps)) == (
        "unhandled",
        4,
    )


def test_a_teams_limit_is_left_out_until_a_finding_needs_it():
    def under_the_limit(run):
        return not (isinstance(run.outcome, Failed) and "handoffs" in str(run.outcome.error))

    def team(limit):
        return Team({"a": agent(), "b": agent()}, {"a": ["b"], "b": ["a"]}, max_handoffs=limit)

    quiet = {"max_failures": 0, "max_restarts": 0, "calls": []}
    assert passes(team(50), ends=True, **quiet).states == passes(team(5), **quiet).states
    finding = broken(team(3), "hello", invariants=[under_the_limit], **quiet)
    assert sum("the tool transfer" in step for step in finding.steps) == 4


def test_reading_the_chain_makes_it_exact_and_the_class_is_left_as_it_was():
    before = dict(vars(Chain))
    short = lambda run: run.data is None or len(run.data.chain) < 7  # noqa: E731
    assert broken(agent(read_page), invariants=[short]).kind == "invariant"
    assert dict(vars(Chain)) == before


class Payer(Machine[None, int, str]):
    """Shows a person one amount, and pays the amount that it has noted."""

    shown: int = 5

    def init(self, input):
        return goto(self.asking, approval("pay", {"amount": self.shown}), data=5)

    @state(to=["paying"])
    def asking(self, event, amount):
        if not event.value.approved or event.value.arguments:
            return self.stop("not paid")
        return goto(self.paying, task(self.pay, amount))

    @state
    def paying(self, event, amount):
        return self.stop("over")

    async def pay(self, amount: int) -> None: ...


def test_a_rule_about_a_task_of_ones_own_needs_the_approval_of_those_very_arguments():
    approved = rule(Payer.pay)(lambda: Ask())
    passes(Payer(), rules=[approved])
    assert "pay(amount=5) starts without" in broken(Payer(shown=4), rules=[approved]).message


class Charger(Machine[None, None, str]):
    how: str

    def init(self, input):
        options = {"timeout": 5} if self.how == "timeout" else {}
        deadline = [state_timeout(5)] if self.how == "cancel" else []
        return goto(self.charging, task(self.charge, **options), *deadline)

    @state
    def charging(self, event, data):
        match event:
            case Failed(OutcomeUnknown()) | Timeout():
                return self.stop("free")
        return self.stop("other")

    async def charge(self) -> None: ...


@pytest.mark.parametrize("how", ["timeout", "cancel", "restart", "raises"])
def test_a_task_that_is_cut_off_may_have_taken_effect(how):
    def free_means_free(run):
        return run.outcome != Done("free") or not run.finished("charge")

    outcomes = {} if how == "raises" else {"charge": [None]}
    options = {"max_restarts": int(how == "restart"), "outcomes": outcomes}
    finding = broken(Charger(how), invariants=[free_means_free], **options)
    assert finding.steps[0] == "charge has already taken effect"


class Racer(Machine[None, None, None]):
    """Expects its retry to come before a timer that lies within the retry's jitter."""

    def init(self, input):
        return goto(
            self.trying,
            task(self.work, idempotent=True, retry=Retry(2, backoff=100)),
            timeout("late", 99.99),
        )

    @state
    def trying(self, event, data):
        return self.stop(None)

    async def work(self) -> None: ...


def test_a_retry_waits_its_least_and_its_most():
    def timer_of_the_retry(run):
        return not (len(run.timers) == 2 and run.timers[1] == 100)

    assert (
        broken(Racer(), invariants=[timer_of_the_retry], max_restarts=0)
        .steps[0]
        .endswith("its most")
    )


class Chaser(Machine[None, float, None]):
    def init(self, input):
        return goto(self.waiting, state_timeout(10), data=self.now + 20)

    @state
    def waiting(self, event, due):
        return keep(state_timeout(due - self.now), data=0.0) if due else self.stop(None)


def test_a_restart_takes_time_so_a_timer_can_fire_late():
    assert broken(Chaser()).steps[:2] == ("wait 20.0010 s", "the process dies and restarts")
    passes(Chaser(), max_restarts=0)


UNSTORABLE = memoryview(b"x")


class Keeper(Machine[None, list[object], None]):
    rests = ["holding"]

    def init(self, input):
        return goto(self.holding, data=[[UNSTORABLE]])

    @state
    def holding(self, event, data):
        return keep()


def test_data_that_no_store_can_write_is_found():
    assert "with a store, the run crashes" in broken(Keeper()).message


def test_each_of_the_airlines_rules_is_broken_without_the_guard():
    findings = explore(airline.unguarded).findings
    assert sorted(f.message.split()[2] for f in findings) == sorted(r.name for r in airline.rules)


@pytest.mark.parametrize(
    ("options", "error", "why"),
    [
        ({"rules": [not_after_the_web]}, ValueError, "names 'send_email'"),
        ({"reachable": ["refnud"]}, LookupError, "Did you mean 'refund'"),
        ({"arguments": {"refund": {"order": 1}}}, TypeError, "a list of dicts"),
        ({"arguments": {"refund": [{"order": 1}]}}, TypeError, "amount"),
    ],
)
def test_a_wrong_option_is_named(options, error, why):
    with pytest.raises(error, match=why):
        explore(Scenario(agent(refund), **options))


def write_off(units: int) -> str:
    """Write stock off."""
    raise NotImplementedError


def test_an_enforced_rule_that_raises_on_arguments_alone_is_a_crash():
    @rule(write_off)
    def typo(past: Past) -> SendBack | None:
        return SendBack("No.") if sum(c.args["unit"] for c in past.calls(write_off)) > 9 else None

    guarded = Guardrail(ReAct(tools=[write_off]), rules=[typo])
    (finding,) = explore(guarded).findings
    assert finding.kind == "crash" and "the rule typo raises" in finding.message
    assert "KeyError: 'unit' (test_explorer_agents.py:" in finding.message
    assert explore(guarded, replay=finding.steps).findings[0].kind == "crash"


def test_an_enforced_rule_that_raises_on_a_sample_result_is_only_named():
    @rule(write_off)
    def reads(past: Past) -> SendBack | None:
        done = [call for call in past.calls(write_off)[-1:] if call.status == "done"]
        return SendBack("No.") if done and int(done[0].result) else None

    report = explore(Guardrail(ReAct(tools=[write_off]), rules=[reads]), walks=5)
    assert not report.findings and "The rule reads raises on some samples" in report.summary


def test_a_pass_with_nothing_to_check_says_so_and_each_suggested_test_has_its_own_name():
    agent = ReAct(tools=[write_off])
    assert "No rule or invariant was given" in explore(agent, walks=0).summary
    rules = [rule(write_off)(lambda: SendBack("No.")), rule(write_off)(lambda: SendBack("Never."))]
    rules[1].name = "other"
    text = explore(agent, rules=rules).text()
    assert re.findall(r"def (\w+)", text) == ["test_rule", "test_rule_2"]
    assert "No rule or invariant" not in text
