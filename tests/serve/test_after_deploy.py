from dataclasses import dataclass

from fastapi.testclient import TestClient

from clickpen import Answer, Budget, Conversation
from clickpen.serve import Access, create_app
from clickpen.testing import ScriptedModel


@dataclass(frozen=True)
class Who:
    name: str


def test_an_agent_need_not_use_the_context_that_authenticate_gives(tmp_path):
    app = create_app(
        Answer(ScriptedModel("hi")),
        store=tmp_path / "runs.db",
        authenticate=lambda request: Access("ann", context=Who("ann")),
    )
    with TestClient(app, "http://localhost") as client:
        assert client.post("/runs", json={"input": "hello"}).status_code == 201


def test_a_run_is_reached_after_a_wrapper_has_changed_its_machines_name(tmp_path):
    chat, store = Conversation(Answer(ScriptedModel("hi"))), tmp_path / "runs.db"
    with TestClient(create_app(chat, store=store), "http://localhost") as client:
        client.post("/runs", json={"id": "r"}).raise_for_status()
    app = create_app(Budget(chat, requests=5), store=store)
    with TestClient(app, "http://localhost") as client:
        answer = client.post("/runs/r/call", json={"message": "hello"})
        assert (answer.status_code, "hi" in answer.text) == (200, True), answer.text
        assert client.get("/runs/r").json()["machine"] == "Budget"
