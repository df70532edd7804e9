"""A user's own SDK client routes and signs each request, makes one attempt, and stays theirs."""

import anthropic
import openai
import pytest

from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.names import load_model
from tests.fake_server import Say
from tests.llm.providers import CHAT, CLAUDE, HELLO, KEY, RESPONSES, failure_of

pytestmark = pytest.mark.real_time


def azure(url, **credentials):
    root = url.removesuffix("/v1")
    credentials = credentials or {"api_key": KEY}
    return openai.AsyncAzureOpenAI(azure_endpoint=root, api_version="2026", **credentials)


CLIENTS = {
    "Azure, chat": (CHAT, azure, "/openai/deployments/gpt/chat/completions"),
    "Azure, responses": (RESPONSES, azure, "/openai/responses"),
    "Azure, token": (
        RESPONSES,
        lambda url: azure(url, azure_ad_token_provider=lambda: KEY),
        "/openai/responses",
    ),
    "proxy": (
        CLAUDE,
        lambda url: anthropic.AsyncAnthropic(base_url=f"{url}/gateway", api_key=KEY),
        "/gateway/v1/messages",
    ),
    "Vertex": (
        CLAUDE,
        lambda url: anthropic.AsyncAnthropicVertex(
            base_url=url, region="r", project_id="p", access_token=KEY
        ),
        "/projects/p/locations/r/publishers/anthropic/models/claude-haiku-4-5:streamRawPredict",
    ),
}


@pytest.mark.parametrize("name", CLIENTS)
async def test_a_clients_routing_and_credentials_apply(name):
    provider, connect, path = CLIENTS[name]
    with provider.fake(key=KEY, path=path) as server:
        server.check = server.check if name != "Vertex" else lambda body: body["anthropic_version"]
        server.replies.extend(["Hi", server.error(503)])
        async with connect(server.url) as client:
            model = load_model(provider.name, client=client)
            assert (await model.complete(HELLO)).message.text == "Hi"
            assert isinstance(await failure_of(model.complete(HELLO)), ModelUnavailable)
            assert (client.is_closed(), client.max_retries) == (False, 2)
    assert len(server.requests) == 2


async def test_bedrock_routes_by_the_model_and_its_key_is_hidden():
    path = "/model/claude-haiku-4-5/invoke-with-response-stream"
    with CLAUDE.fake(key="another", path=path) as server:
        settings = {"base_url": server.url, "aws_region": "r", "api_key": KEY}
        async with anthropic.AsyncAnthropicBedrock(**settings) as client:
            failure = await failure_of(load_model(CLAUDE.name, client=client).complete(HELLO))
    assert "provided: ***): check the client's credentials" in str(failure)
    assert server.paths == [path] and "model" not in server.requests[0]


async def test_a_token_that_a_client_fetched_is_hidden():
    with RESPONSES.fake(key="another", path="/openai/responses") as server:
        async with azure(server.url, azure_ad_token_provider=lambda: "eyJh.secret.c2ln") as client:
            failure = await failure_of(load_model(RESPONSES.name, client=client).complete(HELLO))
    assert "provided: ***" in str(failure)


async def test_a_client_that_cannot_get_its_credentials_says_why():
    def token():
        raise LookupError("not logged in")

    with RESPONSES.fake() as server:
        async with azure(server.url, azure_ad_token_provider=token) as client:
            failure = await failure_of(load_model(RESPONSES.name, client=client).complete(HELLO))
    assert "(LookupError: not logged in)" in str(failure)


async def test_a_clients_timeout_applies():
    with CLAUDE.fake(Say(then="hang")) as server:
        async with anthropic.AsyncAnthropic(base_url=server.url, api_key=KEY, timeout=0.05) as c:
            failure = await failure_of(load_model(CLAUDE.name, client=c).complete(HELLO))
    assert isinstance(failure, ModelUnavailable) and "in time" in str(failure)


async def test_a_wrong_client_is_refused_at_once():
    with CHAT.fake() as server:
        settings = {"base_url": server.url, "api_key": KEY}
        with openai.OpenAI(**settings) as client, pytest.raises(ModelError, match="not an async"):
            load_model(CHAT.name, client=client)
        async with openai.AsyncOpenAI(**settings) as client:
            with pytest.raises(ModelError, match="of the anthropic package, not AsyncOpenAI"):
                load_model(CLAUDE.name, client=client)
            with pytest.raises(ModelError, match="its own base URL and key"):
                load_model(CHAT.name, client=client, api_key=KEY)
