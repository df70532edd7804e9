"""A served team's questions, on a real cluster."""

import pytest

from clickpen import Conversation, ReAct
from clickpen.mcp import MCPTools
from clickpen.serve import create_app
from clickpen.testing import ScriptedModel, calls
from tests.ecosystem.conftest import http_office, protocol  # noqa: F401
from tests.serve.served import client_of, echo, ok, refused, settled, start
from tests.serve.test_agui import Thread
from tests.serve.test_questions import WHERE, team

pytestmark = pytest.mark.real_time


async def test_a_question_is_answered_by_a_message_and_by_the_route(on, id):
    class OwnThread(Thread):
        def body(self, *args, **more):
            return super().body(*args, **more) | {"threadId": id}

    app = create_app(on(Conversation(team(calls(WHERE), calls(WHERE), echo))))
    async with app.lifespan(), client_of(app) as client:
        thread = OwnThread(client)
        (first,) = (await thread.turn("Go")).outcome.interrupts
        (second,) = (await thread.turn("staging")).outcome.interrupts
        route = f"/runs/{id}/answer"
        refused(await client.post(route, json={"question": first.id, "answer": "staging"}), 409)
        refused(await client.post(route, json={"question": second.id, "answer": "moon"}), 422)
        ok(await client.post(route, json={"question": second.id, "answer": "production"}))
        await thread.turn()
        assert thread.shown[-1] == "production"


async def test_an_mcp_servers_question_is_answered(on, id, protocol, http_office):  # noqa: F811
    async with MCPTools(http_office.url, elicitation=True) as tools:
        model = ScriptedModel(calls(("book", {"who": "Ann"})), echo)
        app = create_app(on(ReAct(model, tools=[*tools])))
        async with app.lifespan(), client_of(app) as client:
            await start(client, id, input="Go")
            (question,) = (await settled(client, id))["questions"]
            answer = {"question": question["id"], "answer": "red"}
            ok(await client.post(f"/runs/{id}/answer", json=answer))
            assert (await settled(client, id))["output"] == "Ann: red"
