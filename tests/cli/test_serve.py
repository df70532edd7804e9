"""`clickpen serve`, as a process."""

import contextlib
import re
import signal
import socket
from pathlib import Path

import httpx2

from tests.cli.command import one_line, posix, started
from tests.serve.served import TOKEN, ok
from tests.stores import sql

EXAMPLES = Path(__file__).parents[2] / "examples"
DESK = f"""
import sys
sys.path.append({str(EXAMPLES)!r})

import clickpen.flows.wrapper
from clickpen.serve import Access
from clickpen.testing import ScriptedModel, calls

def line(chain):
    asked = chain[-1].text == "Refund 1042"
    return calls(("refund", {{"order": 1042, "amount": 249}})) if asked else chain[-1].text

clickpen.flows.wrapper.load_model = lambda _: ScriptedModel(line)
from support_desk import desk, provide

def hook(request):
    return Access("ada")
"""


@contextlib.contextmanager
def server(*options):
    with started("serve", "desk.py:desk", "--port", "0", *options) as process:
        said = process.stderr.readline()
        url = re.fullmatch(r"clickpen: serving Conversation in runs.db at (\S+) .*\n", said)
        assert url, said
        with httpx2.Client(base_url=url[1], verify=False, timeout=30) as client:
            yield process, client


@posix
def test_a_refund_waits_through_a_stop_and_is_approved_after_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("desk.py").write_text(DESK)
    ask = {"json": {"message": "Refund 1042"}, "headers": {"Idempotency-Key": "1"}}
    with server("--auth", "desk.py:hook") as (process, client):
        ok(client.post("/runs", json={"id": "a"}), 201)
        ok(client.post("/runs/a/call?timeout=0.05", **ask), 202)
        assert ok(client.get("/runs/a?wait=20"))["status"] == "waiting"
        with client.stream("GET", "/runs/a/events") as events:
            process.send_signal(signal.SIGTERM)
            assert b"event: step" in events.read()  # which ends in good order
        assert process.wait() == 0
        (said,) = process.stderr.read().splitlines()
        assert "stopped" in said
        assert sql("runs.db", "SELECT owner FROM clickpen_runs") == [(None,)]
    with server("--token", TOKEN) as (process, client):
        ok(client.get("/runs"), 401)
        client.auth = "ada", TOKEN
        (run,) = ok(client.get("/runs"))
        ok(client.post("/runs/ada:a/approve", json={"approval": run["approvals"][0]["id"]}))
        answer = ok(client.post("/runs/ada:a/call", **ask))
        assert answer == {"reply": "Refunded $249.00 on order 1042."}
    assert sql("shop.db", "SELECT order_id, cents FROM refunds") == [(1042, 24900)]


@posix
def test_a_turn_that_fails_with_no_caller_is_printed_and_is_in_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("desk.py").write_text(
        "from clickpen import Answer, Conversation\n"
        "from clickpen.llm import ModelError\n"
        "from clickpen.serve import Access\n"
        "from clickpen.testing import ScriptedModel\n"
        "desk = Conversation(Answer(ScriptedModel(ModelError('it is down'))))\n"
        "hook = lambda request: Access('ada', may_inspect='x-admin' in request.headers)\n"
    )
    with server("--auth", "desk.py:hook") as (process, client):
        ok(client.post("/runs", json={"id": "a"}), 201)
        ok(client.post("/runs/a/cast", json={"message": "Hi"}), 202)
        run = ok(client.get("/runs/a?wait=20"))
        assert (run["status"], run["turn_error"]) == ("idle", "the last turn failed")
        run = ok(client.get("/runs/a", headers={"x-admin": "1"}))
        assert run["turn_error"] == "ModelError: it is down"
        said = process.stderr.readline()
        assert said == "clickpen: ada:a: the turn failed: ModelError: it is down\n"


def test_what_cannot_be_served_is_said_in_one_line(cli, monkeypatch):
    monkeypatch.delenv("CLICKPEN_TOKEN", raising=False)
    pen = "serve", f"{EXAMPLES}/click_pen.py:Pen"
    for options, why in {
        ("--host", "0.0.0.0"): "set CLICKPEN_TOKEN, or give --auth",
        ("--host", ""): "set CLICKPEN_TOKEN",
        ("--allow-host", "agents.test"): "needs a token",
        ("--token", "short"): "at least 16",
        ("--auth", "shop.py:nobody"): "no function called nobody",
        ("--port", "0", "--store", "mysql://db"): "a store is",
    }.items():
        assert why in one_line(cli(*pen, *options), 2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in one_line(cli(*pen, "--port", taken.getsockname()[1]), 1)
    assert not Path("runs.db").exists()
