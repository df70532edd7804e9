"""The commands that read and change a store, and run nothing."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.command import one_line
from tests.stores import connect, sql

KEPT = "--store", "runs.db", "--id"
TILL = "--machine", "shop.py:Till"
NASTY = "\x1b]0;title\x07\x9b2J\u202e[red]x[/red]"
ON_A_RUN = [
    ["show", "x"],
    ["approve", "x"],
    ["deny", "x"],
    ["send", "x", "hi"],
    ["fork", "x"],
    ["delete", "x"],
    ["retry", "x", "shop.py:Till"],
]


def ids(cli, *options):
    return [run["id"] for run in cli("runs", "--json", *options).json["output"]]


def test_runs_are_listed_newest_first_and_filtered(cli, store, monkeypatch):
    monkeypatch.setenv("CLICKPEN_STORE", store)
    for id, question in (("a", "hi"), ("b", "refund 500"), ("c", "fail")):
        cli("run", "shop.py:agent", question, "--id", id)
    head, *rows = (line.split() for line in cli("runs").stdout.splitlines())
    assert head[:4] == ["ID", "MACHINE", "STATUS", "STATE"] and rows[1][-1] == "refund"
    assert [row[:3] for row in rows] == [
        ["c", "ReAct", "failed"],
        ["b", "ReAct", "waiting"],
        ["a", "ReAct", "done"],
    ]
    assert (ids(cli, "--status", "done"), ids(cli, "--state", "approving")) == (["a"], ["b"])
    assert (ids(cli, "--machine", "Till"), ids(cli, "--limit", 1, "--offset", 1)) == ([], ["b"])
    assert "--offset 2" in cli("runs", "--limit", 2).stderr


def test_show_needs_no_machine_for_timeline_chain_and_result(cli):
    cli("run", "shop.py:agent", "refund 5", *KEPT, "a")
    Path("shop.py").unlink()
    text, shown = cli("show", "a").stdout, cli("show", "a", "--json").json["output"]
    for part in ("Begin(input='refund 5')", "-> calling_tools", '  call: refund({"amount": 5})'):
        assert part in text
    assert text.endswith("Result\n  Refunded 5 to ada.\n")
    assert [each["role"] for each in shown["chain"]] == ["user", "assistant", "tool", "assistant"]
    assert [each["number"] for each in shown["steps"]] == list(range(1, shown["step"] + 1))
    early = cli("show", "a", "--step", 2, "--last", 1, "--json").json["output"]
    assert (len(early["chain"]), len(early["steps"]), early["result"]) == (2, 1, None)
    assert "has no step 99" in one_line(cli("show", "a", "--step", 99), 1)


def test_show_has_the_chain_of_a_turn_that_still_runs(cli):
    cli("chat", "shop.py:desk", *KEPT, "a", input="hi\nrefund 500\n")
    text = cli("show", "a").stdout
    assert "needs approval: it is above $100" in text and "flow: approving" in text
    assert text.endswith('  user: refund 500\n  call: refund({"amount": 500})\n')


def test_stored_text_stays_text(cli):
    cli("run", "shop.py:agent", NASTY, *KEPT, "a")
    command = "run", "shop.py:agent", "refund 200 300", *KEPT, "b"
    first, second = (each["id"] for each in cli(*command, "--json").json["waiting"])
    edit = '{"amount": 5, "to": "\\u001b[2J\\u009b\\ud800"}'
    told = [
        cli("approve", "b", "--call", first, "--arguments", edit),
        cli("deny", "b", "--call", second, "--by", NASTY, "--why", NASTY, "--json"),
        cli(*command, "--json"),
        *(cli("show", id, *form) for id in "ab" for form in ([], ["--json"])),
    ]
    assert [done.returncode for done in told] == [0, 0, 3, 0, 0, 0, 0]  # the edit is not valid
    screen = "".join(done.stdout + done.stderr for done in told)
    assert screen.replace("\n", "").isprintable() and "[red]x[/red]" in screen


def test_send_takes_json_as_it_is_or_as_a_message_of_the_machine(cli, stored, caplog):
    stored("Till")
    cli("send", "a", "--data", '{"coins": [1, 2]}')
    assert "fits Add and Take" in one_line(cli("send", "a", *TILL, "--data", '{"count": 4}'), 2)
    cli("send", "a", *TILL, "--data", '{"count": 4}', "--type", "Add")
    cli("send", "a", "refused when it is read")
    cli("send", "a", *TILL, "--data", '{"after": 0}')
    assert "4 unread" in cli("runs").stdout
    done = cli("run", "shop.py:Till", *KEPT, "a")
    assert done.stdout == "7\n" and "a message to the run 'a' was dropped" in caplog.text
    assert "is over" in one_line(cli("send", "a", "late"), 1)


def test_send_can_cancel_a_turn(cli):
    cli("chat", "shop.py:desk", *KEPT, "a", input="refund 500\n")
    assert cli("send", "a", "--machine", "shop.py:desk", "--type", "CancelTurn").returncode == 0
    assert "the turn was cancelled" in cli("chat", "shop.py:desk", *KEPT, "a").stderr


def test_fork_can_be_decided_otherwise(cli):
    command = "run", "shop.py:agent", "refund 500", *KEPT
    cli(*command, "a")
    step = cli("show", "a", "--json").json["output"]["step"]
    cli("deny", "a", "--by", "mo")
    assert cli(*command, "a").stdout == "Not run: denied by mo\n"
    assert "fork an earlier one" in one_line(cli("fork", "a"), 2)
    copy = cli("fork", "a", "--step", step).stdout.strip()
    assert cli(*command, copy).returncode == 3 and cli("approve", copy).returncode == 0
    assert cli(*command, copy).stdout == "Refunded 500 to ada.\n"


def test_delete_and_prune(cli):
    for id, question in (("a", "hi"), ("b", "refund 500"), ("c", "hi")):
        cli("run", "shop.py:agent", question, *KEPT, id)
    assert (cli("delete", "c").stdout, ids(cli)) == ("deleted c\n", ["b", "a"])
    sql("runs.db", "UPDATE clickpen_runs SET started = started - 7200, changed = changed - 7200")
    assert cli("prune", "--older-than", "121m").stdout == "deleted 0 runs\n"
    assert cli("prune", "--older-than", "1.5h", "--json").json["output"] == {"deleted": 1}
    assert ids(cli) == ["b"]


@pytest.mark.parametrize("arguments", [*ON_A_RUN, ["runs"], ["prune", "--older-than", "1d"]])
def test_missing_store_is_not_created(arguments, cli):
    assert "there is no store runs.db" in one_line(cli(*arguments), 1)
    assert cli(*arguments, "--json").json["status"] == "failed" and not Path("runs.db").exists()


@pytest.mark.parametrize("arguments", ON_A_RUN)
def test_unknown_id_gets_one_line(arguments, cli, stored):
    stored("Till")
    assert one_line(cli(*arguments), 1) == "clickpen: there is no run 'x' in the store runs.db"


@pytest.mark.parametrize(
    "arguments", [["delete", "a"], ["run", "shop.py:Till", "--id", "b"], ["worker", "shop.py:Till"]]
)
def test_store_that_cannot_be_used_gets_one_line(arguments, cli, stored, monkeypatch):
    def problem():
        return one_line(cli(*arguments, "--store", "runs.db"), 1)

    stored("Till")
    monkeypatch.setattr("clickpen.store.database.DB_TIMEOUT", 0.05)
    with connect("runs.db") as other:
        other.execute("BEGIN IMMEDIATE")
        assert "the store runs.db is locked" in problem()
    sql("runs.db", "UPDATE clickpen_format SET version = 99")
    assert "upgrade clickpen" in problem()
    Path("runs.db").write_bytes(b"not a database" * 100)
    assert "is damaged" in problem()


def test_damaged_step_gets_one_line(cli, stored):
    stored("Till")
    sql("runs.db", "UPDATE clickpen_steps SET body = '{'")
    assert "damaged" in one_line(cli("show", "a"), 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ["runs", "--json", "--store"],
        ["run", "shop.py:Till", "--store"],
        ["worker", "shop.py:Till", "--store"],
        ["runs"],
        ["show", "--json"],
        ["worker"],
    ],
)
@pytest.mark.parametrize(
    "form", ["//ann:s3cret@/db?", "//ann:s3@cret@/db?", "///?password=s3cret&"]
)
def test_password_is_never_printed(arguments, form, cli, tmp_path):
    done = cli(*arguments, f"postgresql:{form}host={tmp_path}")  # a folder with no socket in it
    assert done.returncode in (1, 2) and "cret" not in (done.stdout + done.stderr).replace(
        str(tmp_path), ""
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["approve", "a", "--arguments", "{"], "--arguments is not JSON"),
        (["approve", "a", "--arguments", "null"], "is a JSON object"),
        (["send", "a"], "either as TEXT, or with --data"),
        (["send", "a", "hi", "--data", "1"], "either as TEXT, or with --data"),
        (["send", "a", "--type", "Add"], "--type needs --machine"),
        (["send", "a", *TILL, "--type", "Ad"], "it accepts Add, Take"),
        (["send", "a", *TILL, "--type", "Add"], "count: Field required"),
        (["send", "a", "hi", *TILL], "Till"),
        (["show", "a~1"], "a run's id is"),
        (["runs", "--store", "mysql://db"], "a store is the path of a SQLite file"),
        (["prune", "--older-than", "30"], "such as 30d"),
        (["chat", "shop.py:Till"], "must take str or Chain"),
        (["chat", "shop.py:desk", "--model", "local"], "has its own model"),
        (["worker", "shop.py:agent", "shop.py:hasty"], "as FILE.py:NAME=STORED"),
        (["worker", "shop.py:agent", "shop.py:agent=b"], "is given twice"),
        (["worker", "shop.py:agent", "--grace", "nan"], "--grace is a number"),
    ],
)
def test_wrong_usage_gets_one_line_and_status_2(arguments, message, cli, stored):
    stored("Till")
    assert message in one_line(cli(*arguments), 2)


def test_help_loads_no_store_or_renderer():
    command = [sys.executable, "-X", "importtime", "-m", "clickpen", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "clickpen.cli.commands" in loaded
    assert not {"clickpen.store", "rich", "pydantic", "sqlite3", "openai"} & set(loaded)
