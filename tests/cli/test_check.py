import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.in_memory

ROOT = Path(__file__).parents[2]
RACE = ROOT / "examples/find_a_race.py"


def test_a_finding_exits_1_with_the_trace_that_the_docs_show(cli):
    done = cli("check", f"{RACE}:buggy")
    assert done.returncode == 1
    for page in ("README.md", "docs/explorer.md"):
        (shown,) = re.findall(r"```text\n(invariant.*?)```", (ROOT / page).read_text("utf-8"), re.S)
        assert done.stdout.startswith(shown)
    assert "explore(buggy, replay=steps).verify()" in done.stdout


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
