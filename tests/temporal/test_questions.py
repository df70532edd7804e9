"""A served team's questions, on a real cluster."""

import pytest

from clickpen import Conversation
from clickpen.serve import create_app
from clickpen.testing import calls
from tests.serve.served import client_of, echo, ok, refused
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
