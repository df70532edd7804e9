"""What only real processes show: kills, signals, workers and a terminal."""

import json
import signal
import time
from pathlib import Path

import pytest

from tests.cli.command import hear, posix, started, terminal
from tests.fake_openai import FakeOpenAI, calls

pytestmark = posix

KEPT = "--store", "runs.db", "--id", "a"
SHIP = "run", "shop.py:agent", "ship", *KEPT


def until(cli, id, status):
    while (run := cli("show", id, "--json").json["output"])["status"] != status:
        time.sleep(0.05)
    return run


def test_ask_that_was_killed_continues_and_repeats_no_tool(cli, ledger):
    with FakeOpenAI(calls(("refund", {"amount": 5})), calls(("ship", {})), "Done.") as server:
        model = "--model", "openai-chat:fake", "--base-url", server.url
        command = "ask", "Well?", *model, "--tools", "shop.py", *KEPT
        with started(*command) as process:
            hear(process, "shipping")
        assert (process.returncode, cli(*command).stdout) == (-signal.SIGKILL, "Done.\n")
    assert ledger() == ["refund 5 ada", "ship"]
    assert "outcome is unknown" in server.requests[2]["messages"][-1]["content"]


def test_second_process_follows_a_live_run(cli, ledger):
    with started(*SHIP) as first:
        hear(first, "shipping")
        with started(*SHIP) as second:
            hear(second, "continuing")
            Path("go").touch()
            assert [each.stdout.read() for each in (first, second)] == ["Shipped.\n"] * 2
    assert ledger() == ["ship"]


@pytest.mark.parametrize(
    ("number", "twice", "answer"),
    [(signal.SIGTERM, False, "Shipped."), (signal.SIGINT, True, "outcome is unknown")],
)
def test_signal_leaves_the_run_to_be_continued(number, twice, answer, cli, ledger):
    with started(*SHIP) as process:
        hear(process, "shipping")
        process.send_signal(number)
        hear(process, "waiting for work to finish")
        process.send_signal(number) if twice else Path("go").touch()
        hear(process, "interrupted: the run is stored. To continue it, repeat this command")
        assert (process.wait(), process.stderr.read()) == (128 + number, "")
    assert answer in cli(*SHIP).stdout and ledger() == ["ship"]


def test_worker_serves_its_machines_alone_and_hands_over_on_sigterm(cli, stored, ledger):
    with FakeOpenAI(calls(("refund", {"amount": 900}))) as server:
        model = "--model", "openai-chat:fake", "--base-url", server.url
        cli("ask", "Well?", *model, "--tools", "shop.py", "--store", "runs.db", "--id", "asked")
    cli("approve", "asked")
    stored("Till", "till")
    cli("send", "till", "--machine", "shop.py:Till", "--data", '{"after": 0.2}')
    cli("chat", "shop.py:desk=desk", *KEPT)
    with started(
        "worker", "shop.py:agent", "shop.py:Till", "shop.py:desk=desk", "--json"
    ) as worker:
        assert until(cli, "till", "done")["result"] == 0
        stored("Till", "short")
        cli("send", "short", "--machine", "shop.py:Till", "--type", "Take", "--data", '{"count":1}')
        hear(worker, r"ValueError: the till is short\x07")
        cli("send", "a", "refund 500")
        hear(worker, "needs approval")
        cli("approve", "a")
        assert cli("chat", "shop.py:desk=desk", *KEPT, input="hi").stdout.endswith("5: hi\n")
        cli("send", "a", "ship")
        hear(worker, "shipping")
        worker.terminate()
        hear(worker, "waiting for work to finish")
        Path("go").touch()
        assert (worker.wait(), json.load(worker.stdout)["status"]) == (0, "done")
    assert cli("chat", "shop.py:desk=desk", *KEPT).stdout == "Shipped.\n"
    assert ledger() == ["refund 500 ada", "ship"]
    assert cli("show", "asked", "--json").json["output"]["unread"] == 1


def test_terminal_prompts_to_approve_deny_and_edit(cli, ledger):
    with terminal("chat", "shop.py:desk") as user:
        user.expect("you> ", "refund 200 300 400\nyes\n")  # typed too soon to be a decision
        user.expect('refund({"amount": 200, "to": "ada"}) needs approval: it is above $100')
        user.expect("[e]dit? ", "\n")
        user.expect("[e]dit? ", "d\n")
        user.expect("Why?", "too late\n")
        user.expect("[e]dit? ", "e\n")
        user.expect("amount [300]: ", "lots\n")
        user.expect("not JSON", "30\n")
        user.expect('to ["ada"]: ', "\n")
        user.expect('refund({"amount": 30, "to": "ada"})', "a\n")
        user.expect('"amount": 400', "a\n")
        user.expect("Refunded 400 to ada.")
        user.expect("you> ", "\x04")
        assert user.process.wait() == 0
    assert sorted(ledger()) == ["refund 30 ada", "refund 400 ada"]
    assert ": too late" in user.screen


def test_prompt_can_be_put_off_and_ends_when_another_process_decides(cli, ledger):
    with terminal("run", "shop.py:agent", "refund 200 300", *KEPT) as user:
        user.expect('"amount": 200')
        user.expect("[l]ater? ")
        first = cli("show", "a", "--json").json["output"]["approvals"][0]
        cli("deny", "a", "--call", first["id"])
        user.expect("no longer waits")
        user.expect("[l]ater? ", "l\n")
        user.expect("clickpen approve a --store runs.db")
        assert (user.process.wait(), ledger()) == (3, [])


def test_ctrl_c_at_the_chat_prompt_leaves_the_conversation_stored(cli):
    cli("chat", "shop.py:desk", *KEPT, input="hi\n")
    with terminal("chat", "shop.py:desk", *KEPT) as user:
        user.expect("assistant: 1: hi")
        user.expect("you> ")
        user.process.send_signal(signal.SIGINT)
        user.expect("To continue it, repeat this command")
        assert user.process.wait() == 130
    assert cli("chat", "shop.py:desk", *KEPT, input="hi\n").stdout == "3: hi\n"
