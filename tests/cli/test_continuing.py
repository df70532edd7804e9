"""`ask`, `run`, `chat` and `retry` with a store, and the decisions that they wait for."""

import asyncio
import sys
import time
from pathlib import Path

import pytest

from clickpen import Runtime
from clickpen.cli.loading import load_file
from tests.cli.command import one_line
from tests.durable.machines import status_is
from tests.fake_openai import FakeOpenAI, calls, error

KEPT = "--store", "runs.db", "--id", "a"
REFUND = calls(("refund", {"amount": 500}))


def model(server):
    return "--model", "openai-chat:fake", "--base-url", server.url


def test_run_waits_for_a_decision_goes_on_and_then_only_prints_its_result(cli, store, ledger):
    command = "run", "shop.py:agent", "refund 500", "--store", store, "--id", "a", "--json"
    first, second = cli(*command), cli(*command)
    assert (first.returncode, second.returncode, first.json) == (3, 3, second.json)
    (waits,) = first.json["waiting"]
    assert (first.json["status"], waits["name"]) == ("waiting", "refund")
    assert (waits["arguments"], waits["why"]) == ({"amount": 500, "to": "ada"}, "it is above $100")
    assert "clickpen approve a --store" in first.stderr and "postgres@" not in first.stderr
    assert cli("approve", "a", "--store", store).returncode == 0 and ledger() == []
    result = {"id": "a", "status": "done", "output": "Refunded 500 to ada.", "error": None}
    assert [cli(*command).json, cli(*command).json] == [result, result]
    assert ledger() == ["refund 500 ada"]


def test_each_of_several_calls_is_decided_by_its_id_with_who_and_why(cli, ledger):
    command = "run", "shop.py:agent", "refund 200 300", *KEPT
    small, large = cli(*command, "--json").json["waiting"]
    assert large["id"] in one_line(cli("approve", "a"), 2) and "--call" in cli(*command).stderr
    assert "'x' is not waiting" in one_line(cli("approve", "a", "--call", "x"), 1)
    cli("approve", "a", "--call", small["id"], "--arguments", '{"amount": 7}', "--by", "ann")
    assert cli(*command, "--json").json["waiting"] == [large]
    denied = cli("deny", "a", "--call", large["key"], "--by", "mo", "--why", "twice", "--json")
    assert (denied.json["output"]["approval"], denied.json["output"]["by"]) == (large, "mo")
    assert "nothing in the run 'a' waits" in one_line(cli("approve", "a"), 1)
    assert (cli(*command).stdout, ledger()) == ("Not run: denied by mo: twice\n", ["refund 7 ada"])
    assert "Decision(approved=False, by='mo', why='twice')" in cli("show", "a").stdout


def test_waiting_is_reported_only_once_other_work_is_committed(cli, ledger):
    assert (cli("run", "shop.py:Order", *KEPT).returncode, ledger()) == (3, ["packed"])
    cli("approve", "a")
    assert (cli("run", "shop.py:Order", *KEPT).stdout, ledger()) == ("sent\n", ["packed"])


def test_deadline_that_passed_meanwhile_is_acted_on(cli):
    command = "run", "shop.py:hasty", "refund 500", *KEPT, "--json"
    for waits in cli(*command).json.get("waiting", ()):
        time.sleep(max(0, waits["since"] + 0.5 - time.time()))
    assert cli(*command).json["output"] == "Not run: nobody approved it in time."


def test_approval_with_no_store_and_no_terminal_does_not_hang(cli, ledger):
    done = cli("run", "shop.py:Order", "--json", input="approve\n")
    assert (done.returncode, done.json["status"], ledger()) == (3, "waiting", ["packed"])
    assert "--store" in done.json["error"] and not Path("runs.db").exists()


def test_random_id_is_told_and_the_store_can_come_from_the_environment(cli, monkeypatch):
    monkeypatch.setenv("CLICKPEN_STORE", "other.db")
    done = cli("run", "shop.py:agent", "refund 500", "--json")
    id = done.json["id"]
    assert f"`clickpen approve {id}`" in done.stderr and f"with --id {id}" in done.stderr
    assert cli("deny", id).returncode == 0 and not Path("runs.db").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "shop.py:agent=mine", "other"], "with another input: give the same one"),
        (["run", "shop.py:agent", "hi"], "as mine, not ReAct: give its machine, as FILE.py:NAME="),
        (["chat", "shop.py:desk"], "as mine, not Conversation"),
    ],
)
def test_id_of_another_run_is_refused(arguments, message, cli):
    cli("run", "shop.py:agent=mine", "hi", *KEPT)
    assert message in one_line(cli(*arguments, *KEPT), 2)


def test_command_carries_on_no_other_run_of_its_machine(cli, ledger):
    cli("run", "shop.py:agent=mine", "refund 500", *KEPT)
    cli("approve", "a")
    assert cli("run", "shop.py:agent=mine", "refund 900", "--store", "runs.db").returncode == 3
    assert ledger() == []


@pytest.mark.parametrize(
    ("old", "new", "continues"),
    [
        ("Refunded", "Paid", True),
        ("Takes until", "Lasts until", True),
        ("def refund", "def repay", False),
        ('to: str = "ada"', 'to: str = "eve"', False),
        ("@tool\n", "@tool(idempotent=True)\n", False),
    ],
)
def test_ask_continues_only_with_tools_that_mean_the_same(old, new, continues, cli, ledger):
    tools = Path("shop.py").read_text("utf-8").partition("def obey")[0]
    Path("changed.py").write_text(tools.replace(old, new), "utf-8")
    with FakeOpenAI(REFUND, "Done.") as server:
        command = "ask", "Well?", *model(server), *KEPT, "--tools"
        assert cli(*command, "shop.py").returncode == 3
        cli("approve", "a")
        if not continues:
            assert "with other tools" in one_line(cli(*command, "changed.py"), 2)
            assert ledger() == []
        assert cli(*command, "changed.py" if continues else "shop.py").stdout == "Done.\n"
    assert ledger() == ["refund 500 ada"]


def test_failed_ask_stays_failed_until_it_is_retried(cli):
    with FakeOpenAI(error(400, "not today"), "Yes.") as server:
        for _ in range(2):
            done = cli("ask", "Well?", *model(server), *KEPT, "--json")
            assert done.returncode == 1 and "not today" in done.json["error"]
        assert "clickpen retry a" in done.stderr
        assert cli("retry", "a", *model(server)).stdout == "Yes.\n"
        assert "'a' is done" in one_line(cli("retry", "a", *model(server)), 2)


@pytest.mark.parametrize(("options", "total"), [([], -5), (["--skip"], 0)])
def test_retry_repeats_or_skips_the_message_that_a_run_failed_on(options, total, cli, stored):
    stored("Till")
    cli("send", "a", "--machine", "shop.py:Till", "--type", "Take", "--data", '{"count": 5}')
    assert "the till is short" in cli("run", "shop.py:Till", *KEPT).stderr
    Path("overdraft").touch()
    done = cli("retry", "a", "shop.py:Till", *options, "--json")
    assert (done.returncode, done.json["status"]) == (0, "idle")
    assert f"a: open, with {total}\n" in cli("show", "a").stdout


def test_retry_of_a_parked_child_says_whether_it_helped(cli):
    async def park():
        shop = load_file(Path("shop.py"))
        async with Runtime(store="runs.db") as runtime:
            await runtime.spawn(shop.tills, id="a")
            await (await runtime.whereis("till")).cast(shop.Take(5))
            await status_is(runtime, "a", "parked")
        del sys.modules["shop"]

    asyncio.run(park())
    again = cli("retry", "a", "shop.py:tills", "--json")
    assert again.returncode == 1 and "parked again" in again.json["error"]
    Path("overdraft").touch()
    assert cli("retry", "a", "shop.py:tills", "--json").json["status"] == "idle"
    assert "open, with -5" in cli("show", "a").stdout


def test_chat_answers_each_line_with_the_chain_so_far(cli):
    done = cli("chat", "shop.py:agent", input="hi\n\n  \n[b]✓[/b]\nrefund 5")
    assert (done.returncode, done.stdout) == (0, "1: hi\n3: [b]✓[/b]\nRefunded 5 to ada.\n")
    assert not Path("runs.db").exists()


def test_runs_and_show_give_the_cause_of_a_failed_turn(cli):
    cli("chat", "shop.py:desk", *KEPT, input="fail\n")
    assert "turn failed: ModelError: the model is down" in cli("runs").stdout
    shown = cli("show", "a").stdout
    assert "\nTurn failed: ModelError: the model is down\n" in shown
    assert "  failed: ModelError: the model is down\n" in shown
    assert cli("runs", "--json").json["output"][0]["turn_error"] == "ModelError: the model is down"


def test_show_gives_the_line_at_which_a_tool_raised(cli):
    Path("tools.py").write_text("import clickpen\n@clickpen.tool\ndef look() -> str:\n    {}['a']")
    with FakeOpenAI(calls(("look", {})), "Sorry.") as server:
        model = "--model", "openai-chat:fake", "--base-url", server.url
        cli("ask", "Look", "--tools", "tools.py", *model, *KEPT)
    assert f"failed: KeyError: 'a' ({Path('tools.py').resolve()}:4)" in cli("show", "a").stdout
    assert "call failed: KeyError: 'a'" in cli("runs").stdout


def test_chat_says_a_route_a_critique_and_a_subtask_in_words(cli):
    Path("nested.py").write_text(
        """
from clickpen import Orchestrate, Reflect, Router
from clickpen.flows import Critique
from clickpen.testing import ScriptedModel

orders = Orchestrate(ScriptedModel('{"value": ["a", "b"]}', "A", "B", "Both."))
checked = Reflect(orders, critic=lambda output: Critique("It is short.", True))
desk = Router({"orders": checked}, lambda text: "orders", fallback="orders")
"""
    )
    done = cli("chat", "nested.py:desk", input="hi\n")
    assert done.stdout == "Both.\n"
    assert [line.partition("* ")[2] for line in done.stderr.splitlines() if "* " in line] == [
        "routed to orders",
        "subtask: a",
        "subtask: b",
        "the critic accepts the draft: It is short.",
    ]


def test_a_chat_goes_on_when_a_budget_is_put_around_its_conversation(cli):
    assert cli("chat", "shop.py:desk", *KEPT, input="hi\n").stdout == "1: hi\n"
    done = cli("chat", "shop.py:capped", *KEPT, input="a\nb\nc\n")
    assert (done.returncode, done.stdout) == (1, "3: a\n5: b\n")
    assert "budget" in done.stderr


def test_chat_goes_on_after_a_failed_turn_and_says_so(cli):
    done = cli("chat", "shop.py:desk", "--json", input="fail\nhi\n")
    assert (done.returncode, done.json["error"]) == (1, "1 of 2 turns failed")
    assert done.json["output"] == [
        {"messages": ["fail"], "output": None, "error": "the model is down"},
        {"messages": ["hi"], "output": "1: hi", "error": None},
    ]


def test_stored_chat_takes_no_decision_from_a_pipe_and_resumes_its_turn(cli, store, ledger):
    command = "chat", "shop.py:desk", "--store", store, "--id", "a"
    done = cli(*command, input="hi\nrefund 500\napprove\n")
    assert (done.returncode, done.stdout, ledger()) == (3, "1: hi\n", [])
    assert "sent up to line 2," in done.stderr and "without the input that it has" in done.stderr
    cli("approve", "a", "--store", store)
    for _ in range(2):
        cli("send", "a", "once", "--message-id", "m1", "--store", store)
    assert cli(*command, input="bye\n").stdout == "Refunded 500 to ada.\n7: once\n9: bye\n"


def test_chat_with_the_built_in_agent_has_a_stored_name_of_its_own(cli):
    with FakeOpenAI("Hello.", "Ada.") as server:
        said = [cli("chat", *model(server), *KEPT, input=line).stdout for line in ("Hi", "Who?")]
    assert (said, len(server.requests[1]["messages"])) == (["Hello.\n", "Ada.\n"], 3)
    assert cli("runs", "--json").json["output"][0]["machine"].startswith("chat:ask:")


def test_chat_says_when_the_conversation_has_ended(cli):
    assert "the conversation has ended" in one_line(cli("chat", "shop.py:brief", input="hi\n"), 1)
