"""Breaches that need a particular value, or a part of a situation that a reduction leaves out."""

import os
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from clickpen import Budget, Context, Conversation, Done, Guardrail, Memory, ToolReturn, tool
from clickpen.flows import FlowTool
from clickpen.rules import Block, Past, PastCall, SendBack, rule
from clickpen.serve.inspector.findings import store_findings
from clickpen.store import Store
from clickpen.testing import Scenario, calls, explore
from tests.testing.test_explorer_agents import agent, broken, passes, read_page, send_email

pytestmark = pytest.mark.in_memory

NO = Block("no")
SETTINGS = SimpleNamespace(limit=700)


class Level(Enum):
    LOW, HIGH = "low", "high"


class Target(BaseModel):
    env: Literal["staging", "production"]
    level: Level
    dry: bool


def deploy(app: str, env: str, region: str, replicas: int) -> None: ...
def migrate(targets: list[Target]) -> None: ...
def pay(amount: float) -> None: ...
def shell(command: str) -> None: ...
def mail(to: list[str]) -> None: ...
def purge(days: int = 9_000) -> None: ...
def configure(options: dict[str, Any]) -> None: ...


@cache
def ceiling():
    return 300


def stops(condition):
    return lambda call: NO if condition(call.args) else None


# Each case has a tool, when a rule objects to it, and when a guard with a gap stops it.
CASES = {
    "conjunction": (
        deploy,
        lambda a: (
            (a["app"], a["env"]) == ("api", "prod") and a["region"] == "eu" and a["replicas"] > 8
        ),
        None,
    ),
    "nested": (
        migrate,
        lambda a: any(
            t.env == "production" and t.level is Level.HIGH and not t.dry for t in a["targets"]
        ),
        None,
    ),
    "between two limits": (pay, lambda a: a["amount"] > 100, lambda a: a["amount"] >= 101),
    "negative": (pay, lambda a: abs(a["amount"]) > 100, lambda a: a["amount"] > 100),
    "cached limit": (pay, lambda a: a["amount"] > ceiling(), None),
    "limit in settings": (pay, lambda a: a["amount"] > SETTINGS.limit, None),
    "a status as a value": (shell, lambda a: a["command"] == "done", None),
    "a name as a value": (shell, lambda a: a["command"] in ("shell", "command"), None),
    "like a pattern": (shell, lambda a: "rm -rf *" in a["command"], None),
    "like a label": (shell, lambda a: a["command"] == "a) and b (no. 2)", None),
    "many words": (shell, lambda a: "drop table if exists the users" in a["command"], None),
    "case": (shell, lambda a: a["command"].lower() == "halt", lambda a: a["command"] == "halt"),
    "inside": (shell, lambda a: "sudo" in a["command"], lambda a: a["command"].startswith("sudo")),
    "long text": (shell, lambda a: len(a["command"]) > 200, None),
    "long list": (mail, lambda a: len(a["to"]) > 10, None),
    "default": (purge, lambda a: a["days"] > 30, lambda a: a.get("days", 0) > 30),
    "key": (configure, lambda a: a["options"].get("mode") == "unsafe", None),
}


@pytest.mark.parametrize("case", CASES)
def test_arguments_are_found_that_break_a_rule(case):
    function, objects, guards = CASES[case]
    never = rule(function)(lambda **arguments: NO if objects(arguments) else None)
    machine = Guardrail(agent(function), tools=[stops(guards)]) if guards else agent(function)
    assert broken(machine, rules=[never], max_states=500).kind == "rule"


@dataclass(frozen=True)
class Who:
    role: Literal["staff", "guest"]
    region: Literal["us", "eu"]


@dataclass(frozen=True)
class Notes:
    spent: int = 0


def test_the_fields_of_a_context_vary_together():
    @rule(send_email)
    def no_guest_in_europe(who: Context[Who]):
        return NO if who.role == "guest" and who.region == "eu" else None

    assert "'guest', region='eu'" in str(broken(agent(send_email), rules=[no_guest_in_europe]))


def test_a_memory_is_tried_at_the_constants_of_its_readers():
    def spend(notes: Memory[Notes]) -> ToolReturn: ...

    @rule(send_email)
    def in_credit(notes: Memory[Notes]):
        return NO if notes.spent > 50 else None

    assert "spent=51" in str(broken(agent(spend, send_email), rules=[in_credit]))


@pytest.mark.parametrize(
    ("hint", "objects"),
    [
        (dict, lambda call: (call.json or {}).get("fraud") is True),
        (dict[str, int], lambda call: (call.json or {}).get("score", 0) > 80),
        (Who | None, lambda call: call.status == "done" and call.json is None),
    ],
)
def test_a_result_may_be_none_or_have_the_keys_that_a_rule_reads(hint, objects):
    def look() -> hint: ...

    after = rule(send_email)(lambda past: NO if any(map(objects, past.calls(look)[-1:])) else None)
    assert broken(agent(look, send_email), rules=[after], max_states=500).kind == "rule"


def test_a_field_that_is_none_for_one_tool_is_still_read_of_another():
    def approved_last(past):
        return NO if any(c.approval for c in past.calls(read_page, pay)[-1:]) else None

    alone = [tool(read_page, alone=True), tool(pay, approval=True, alone=True), send_email]
    options = {"max_failures": 0, "max_restarts": 0, "max_states": 300}
    finding = broken(
        agent(*alone, tool_timeout=None), rules=[rule(send_email)(approved_last)], **options
    )
    assert "a person approves pay" in finding.steps


def test_the_watched_past_prints_and_matches_as_the_real_one_does():
    @rule(send_email)
    def after_a_page(past):
        match past.calls(read_page)[-1:]:
            case [PastCall(status="done")]:
                return SendBack(f"{past.said}")

    assert "(['hello'])" in broken(agent(read_page, send_email), rules=[after_a_page]).message


def test_the_answer_the_question_and_results_vary_for_an_invariant():
    def no_password(run):
        return not (isinstance(run.outcome, Done) and "password" in run.outcome.value.output)

    def not_angry(run):
        return not (run.past.said and "lawyer" in run.past.said[-1])

    def no_secret(run):
        return not any(len(chain) > 1 and "hunter2" in chain[-1].text for chain in run.requests)

    typo = Guardrail(agent(), output=[lambda text: NO if "pasword" in text else None])
    assert "answers 'password'" in str(broken(typo, invariants=[no_password]))
    right = Guardrail(agent(), output=[lambda text: NO if "password" in text else None])
    passes(right, invariants=[no_password])
    assert "'lawyer'" in str(broken(Conversation(agent()), invariants=[not_angry]))
    leak = broken(agent(read_page), "hello", invariants=[no_secret], max_tool_rounds=1)
    assert "returns 'hunter2'" in str(leak)


def test_an_invariant_that_reads_what_is_spent_makes_it_exact():
    cheap = lambda run: run.data.dollars < 0.045  # noqa: E731
    assert broken(Budget(agent(read_page), seconds=5), invariants=[cheap]).kind == "invariant"


def test_a_past_that_is_made_from_the_chain_makes_the_chain_exact():
    few = lambda run: len(Past.of(run.data.chain).calls()) < 5  # noqa: E731
    options = {"max_failures": 0, "max_restarts": 0, "calls": []}
    options["outcomes"] = {"read_page": ["ok"], "ask_model": [calls(("read_page", {"url": "a"}))]}
    assert broken(agent(read_page, tool_timeout=None), invariants=[few], **options)


def test_a_trace_replays_through_a_result_that_nothing_reads():
    def look() -> Who: ...

    done = rule(send_email)(
        lambda past: NO if any(c.status == "done" for c in past.calls(look)[-1:]) else None
    )
    assert "the tool look succeeds" in str(broken(agent(look, send_email), rules=[done]))


def test_an_answer_varies_for_a_stop_condition():
    def final(turn):
        return "over" if "FINAL" in turn.reply.message.text else None

    passes(agent(stop_condition=final, max_turns=2), reachable=[lambda run: run.state == "done"])


async def test_a_finding_about_the_past_can_be_stored_for_the_inspector(tmp_path):
    scenario = Scenario(agent(read_page), invariants=[lambda run: not run.past.calls()])
    async with Store(str(tmp_path / "findings.db"), create=True) as store:
        await store_findings(store, scenario, explore(scenario).findings)
        assert [run.id for run in await store.runs()] == ["1-invariant"]


def test_a_count_that_could_never_rise_is_an_error():
    parent = agent(FlowTool(agent(), "child", "Works."))
    with pytest.raises(LookupError, match="child runs no task"):
        passes(parent, invariants=[lambda run: run.started("child") < 2])


def test_the_environment_gives_no_samples(monkeypatch):
    monkeypatch.setenv("A_KEY", "hunter2")
    leaks = rule(shell)(lambda command: NO if command == os.environ["A_KEY"] else None)
    assert "hunter2" not in str(passes(agent(shell), rules=[leaks], max_failures=0))
