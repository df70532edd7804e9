"""examples/on_call.py under uvicorn, with fakes of the model and of the tenants' service."""

import json
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest

from tests.cli.command import clickpen, environment, posix
from tests.fake_openai import FakeOpenAI
from tests.fake_server import Say
from tests.serve.served import ok, refused

EXAMPLE = Path(__file__).parent.parent / "examples/on_call.py"
TOKENS = {"e": ["acme", "engineer"], "m": ["acme", "manager"], "g": ["globex", "manager"]}
MANAGER, GLOBEX = {"Authorization": "Bearer m"}, {"Authorization": "Bearer g"}


class Model(FakeOpenAI):
    """Replies by the last message alone, so a request that is repeated gets the same reply."""

    def render(self, _, body):
        last = body["messages"][-1]["content"]
        for words, name, arguments in [
            ("It is down", "transfer_to_specialist", {}),
            ("now with specialist", "ask_user", {"question": "Which environment?"}),
            ("The live one", "restart", {"env": "production"}),
            ("unknown", "restart", {"env": "production"}),
            ("denied", "logs", {"env": "production"}),
            ("Is production well?", "status", {"env": "production"}),
        ]:
            if words in last:
                return super().render(Say(calls=((name, arguments),)), body)
        return super().render(Say(last), body)


class Ops(BaseHTTPRequestHandler):
    """Records each POST. The first to each path gets no answer, so its sender can be killed."""

    def do_GET(self):
        self.answer(f"{self.path} is fine")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        is_first = self.path not in self.server.paths
        self.server.paths.append(self.path)
        self.server.posts.put((self.path, self.headers["Idempotency-Key"], body))
        if is_first:
            self.rfile.read()
        else:
            self.answer("ok")

    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def ops():
    with ThreadingHTTPServer(("127.0.0.1", 0), Ops) as server:
        server.paths, server.posts = [], queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def model():
    with Model(*[""] * 1000) as server:
        yield server


@pytest.fixture
def deployed(tmp_path, ops, model):
    """Serves the example with these replacements in its source. The block ends with SIGKILL."""
    url = f"http://127.0.0.1:{ops.server_port}"
    env = environment(
        ON_CALL_TOKENS=json.dumps(TOKENS),
        OPS_URL=url,
        WEBHOOK_URL=f"{url}/approvals",
        CLICKPEN_MODEL="openai-chat:fake",
        OPENAI_BASE_URL=model.url,
        OPENAI_API_KEY="none",
        PYTHONDONTWRITEBYTECODE="1",
    )

    @contextmanager
    def deployed(replacements):
        source = EXAMPLE.read_text("utf-8")
        for old, new in replacements.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "on_call.py").write_text(source, "utf-8")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, base = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/agents"
            command = [sys.executable, "-m", "uvicorn", "on_call:app", "--fd", str(fd)]
            process = subprocess.Popen(command, cwd=tmp_path, env=env, pass_fds=[fd])
        headers = {"Authorization": "Bearer e"}
        with process, httpx2.Client(base_url=base, headers=headers, timeout=60) as client:
            try:
                yield client
            finally:
                process.kill()

    return deployed


def report_outage(client, headers=None):
    ok(client.post("/runs", json={"machine": "incident", "id": "api"}, headers=headers), 201)
    ok(client.post("/runs/api/cast", json={"message": "It is down."}, headers=headers), 202)
    (question,) = ok(client.get("/runs/api?wait=50", headers=headers))["questions"]
    return question


def tools_offered(model, prompt):
    request = [r for r in model.requests if prompt in str(r["messages"][0]["content"])][-1]
    return {tool["function"]["name"] for tool in request["tools"]} - {"transfer_to_triage"}


@posix
def test_production_is_restarted_once_through_two_kills_and_a_deploy(deployed, ops, model):
    with deployed({"Budget(team, requests=20)": "team", "restart, logs]": "restart]"}) as client:
        assert report_outage(client, GLOBEX)["text"] == "Which environment?"
        assert tools_offered(model, "servers of globex") == {"ask_user", "status"}
        question = report_outage(client)
        assert tools_offered(model, "servers of acme") == {"ask_user", "status", "restart"}
        answer = {"question": question["id"], "answer": "The live one."}
        ok(client.post("/runs/api/answer", json=answer))
        told = _, key, notice = ops.posts.get(timeout=50)
        assert (notice["arguments"], notice["why"]) == (
            {"env": "production"},
            "customers will notice",
        )

    with deployed({}) as client:
        assert key and ops.posts.get(timeout=50) == told
        route, decision = f"/runs/{notice['run']}/approve", {"approval": notice["id"]}
        refused(client.post(route, json=decision), 403)
        refused(client.post(route, json=decision, headers=GLOBEX), 404)
        ok(client.post(route, json=decision, headers=MANAGER))
        assert ops.posts.get(timeout=50)[0] == "/acme/production/restart"

    with deployed({'"0 9 * * *"': '"* * * * * *"'}) as client:
        while (post := ops.posts.get(timeout=50)) == told:  # The kill may have cut this off too.
            pass
        path, new_key, repeat = post
        assert path == "/approvals" and new_key != key and "may already" in repeat["why"]
        for resent in (notice["id"], notice["key"]):  # This model gives every call the same id.
            refused(client.post(route, json={"approval": resent}, headers=MANAGER), 409)
        ok(client.post("/runs/api/deny", json={"approval": repeat["id"]}, headers=MANAGER))
        assert ok(client.get("/runs/api?wait=50"))["status"] == "idle"
        chain = ok(client.post("/runs/api/call", json={"type": "GetChain"}))["reply"]
        assert chain[-1]["text"] == "/acme/production/logs is fine"
        assert '"machine":"Budget"' in client.get("/runs/api/history").text

        reply = client.post("/runs/api/call", json={"message": "The live one."}, headers=GLOBEX)
        assert "no tool called 'restart'" in ok(reply)["reply"]
        for name, headers in (("acme", MANAGER), ("globex", GLOBEX)):
            while not (done := ok(client.get("/runs?machine=report&status=done", headers=headers))):
                time.sleep(0.05)
            report = ok(client.get(f"/runs/{done[0]['id']}", headers=headers))
            assert report["output"] == f"/{name}/production/status is fine"
    assert [path for path in ops.paths if path != "/approvals"] == ["/acme/production/restart"]


def test_the_explorer_finds_nothing():
    bounds = "--max-messages", 2, "--max-failures", 0, "--max-states", 2_500, "--walks", 20
    done = clickpen("check", f"{EXAMPLE}:incident", *bounds)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "approving -> calling_tools" not in done.stdout  # It lists the edges that it missed.
