import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.in_memory

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text("utf-8")
RACE = ROOT / "examples/find_a_race.py"


def test_a_finding_exits_1_with_the_trace_that_the_docs_show(cli):
    done = cli("check", f"{RACE}:buggy")
    assert done.returncode == 1
    page = (ROOT / "docs/explorer.md").read_text("utf-8")
    (shown,) = re.findall(r"```text\n(invariant.*?)```", page, re.S)
    assert done.stdout.startswith(shown)
    assert "explore(buggy, replay=steps).verify()" in done.stdout


def test_the_readme_shows_a_rules_breach_and_the_complete_search_with_its_guard(cli):
    shown = re.findall(r"\$ clickpen (check .*?)\n(.*?)\n(?=\n|```)", README, re.S)
    assert [command.split(":")[1] for command, _ in shown] == ["unguarded", "guarded --complete"]
    for status, (command, output) in zip((1, 0), shown, strict=True):
        done = cli(*command.replace("examples", str(ROOT / "examples")).split())
        assert done.returncode == status
        assert " ".join(output.split()).removesuffix(" ...") in " ".join(done.stdout.split())


def test_rules_can_be_given_beside_a_machine(cli):
    file = ROOT / "examples/find_a_breach.py"
    done = cli("check", f"{file}:agent", "--rules", f"{file}:not_after_the_web", "--ends")
    assert (done.returncode, done.stdout[:30]) == (1, "rule: the rule not_after_the_w")


CAPS = """
from clickpen.rules import Ask, Past, rule

def pay(units: int) -> str: ...

@rule(pay)
def cap(units: int, past: Past) -> Ask | None:
    return Ask("over") if units + sum(call.args["units"] for call in past.calls(pay)) > 2 else None
"""
GUARDED = """
from clickpen import Guardrail, ReAct
guarded = Guardrail(ReAct(tools=[pay]), rules=[cap])
"""


@pytest.mark.in_memory
@pytest.mark.parametrize("rules", ["desk", "caps"])
def test_rules_from_a_file_are_those_that_its_guardrail_enforces(cli, rules):
    Path("caps.py").write_text(CAPS)
    Path("desk.py").write_text(("from caps import cap, pay" if rules == "caps" else CAPS) + GUARDED)
    options = "--rules", f"{rules}.py:cap", "--complete", "--max-states", 500, "--walks", 0
    done = cli("check", "desk.py:guarded", *options)
    for name in ("desk", "caps"):
        sys.modules.pop(name, None)
    assert done.returncode == 0 and "The search is complete" in done.stdout


def test_a_pass_exits_0_and_says_that_it_is_complete(cli):
    done = cli("check", f"{RACE}:fixed", "--complete")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("Nothing found. The search is complete")


def test_a_cut_search_fails_only_if_asked_to(cli):
    arguments = "check", f"{RACE}:MendedOrder", "--max-depth", 1
    assert [cli(*arguments, *more).returncode for more in ([], ["--complete"])] == [0, 1]
    assert "NOT complete: max_depth=1 cut it" in cli(*arguments).stdout


def test_json_has_the_findings(cli):
    told = cli("check", f"{RACE}:buggy", "--json").json
    (finding,) = told["output"]["findings"]
    assert (told["status"], finding["kind"], len(finding["steps"])) == ("failed", "invariant", 3)


def test_a_wrong_name_lists_machines_and_scenarios(cli):
    done = cli("check", f"{RACE}:bugy")
    assert done.returncode == 2
    assert "Order, MendedOrder, buggy, fixed" in done.stderr
