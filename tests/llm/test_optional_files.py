"""A tool's files on a model that cannot take them."""

import json

import pytest

from clickpen import Conversation, ReAct, Runtime, ToolReturn, run
from clickpen.llm import ChainTooLong, Document, Image, ModelError
from clickpen.testing import ScriptedModel, calls
from tests.fake_openai import FakeOllama
from tests.fake_server import Say
from tests.llm.providers import OLLAMA

pytestmark = pytest.mark.real_time

LOOK = Say(calls=(("look", {}),))


def agent(model, *files):
    async def look():
        return ToolReturn("Here.", files)

    return ReAct(model, tools=[look])


async def test_a_file_that_failed_its_turn_does_not_fail_the_next():
    with FakeOllama(LOOK, "I cannot read it.") as server:
        flow = agent(OLLAMA.model(server), Document(b"%PDF", "application/pdf", "a.pdf"))
        async with Runtime() as runtime:
            ref = await runtime.spawn(Conversation(flow))
            with pytest.raises(ModelError, match="takes no document of type application/pdf"):
                await ref.call("Look")
            assert await ref.call("Well?") == "I cannot read it."
    line = "[a.pdf, application/pdf, 4 bytes: not shown, as it is not text]"
    assert server.requests[-1]["messages"][2]["content"] == f"Here.\n{line}"


async def test_an_image_still_goes_to_a_model_that_takes_no_documents():
    files = Image(b"png", "image/png", optional=True), Document(url="https://a/b", optional=True)
    with FakeOllama(LOOK, "ok") as server:
        outcome = await run(agent(OLLAMA.model(server), *files), "Look", full=True)
    sent = json.dumps(server.requests[-1])
    assert "data:image/png" in sent and "[https://a/b: not shown" in sent
    assert outcome.chain[2].attachments == files


@pytest.mark.parametrize(("error", "requests"), [(ModelError("no"), 3), (ChainTooLong("no"), 2)])
async def test_an_error_with_another_cause_is_still_raised(error, requests):
    model = ScriptedModel(calls(("look", {})), error, error)
    with pytest.raises(type(error), match="no"):
        await run(agent(model, Image(b"png", "image/png", optional=True)), "Look")
    assert len(model.chains) == requests
