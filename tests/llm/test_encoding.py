"""A loop of tool calls encodes each message once, and sends what a first request would."""

import asyncio
import gc
import math

import pytest

from clickpen import ReAct, run
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Image, ToolResult
from clickpen.llm.providers import encoding
from clickpen.llm.tools import Tool
from tests.fake_server import Say
from tests.llm.providers import ADD, CHAT, HELLO, SERVED, add, each, failure_of

pytestmark = pytest.mark.real_time

CALLING = Say("", (("add", {"a": 1}, "call_1"),), thinking="Hm")


def cached_encodings():
    gc.collect()
    return sum(type(item) is encoding.EncodedMessages for item in gc.get_objects())


@each(*SERVED)
@pytest.mark.in_memory
async def test_an_agent_encodes_each_message_once_and_its_answer_holds_no_encoding(
    provider, monkeypatch
):
    normalize, written, before = encoding.normalize, [], cached_encodings()

    def counting(messages, *settings):
        written.extend(messages)
        return normalize(messages, *settings)

    monkeypatch.setattr(encoding, "normalize", counting)
    with provider.fake(*[CALLING] * 4, "Two") as server:
        outcome = await run(ReAct(provider.model(server), tools=[add]), "1 + 1?", full=True)
    assert written == outcome.chain[:-1]
    assert cached_encodings() <= before


@each(*SERVED)
@pytest.mark.parametrize("first", range(4))
async def test_forks_of_a_chain_with_a_cached_encoding_are_sent_as_their_copies_are(
    provider, first
):
    with provider.fake(CALLING, *["ok"] * 8) as server:
        model, asked = provider.model(server), Chain().user("1 + 1?")
        called = asked.after(await model.complete(asked, [ADD]))
        forks = [called.add(ToolResult("call_1", text)) for text in ("2", "3")]
        forks += asked, asked.user("Or else")
        forks.insert(0, forks.pop(first))  # The first fork takes the cached encoding.
        await asyncio.gather(*(model.complete(fork, [ADD]) for fork in forks))
        for fork in forks:
            await model.complete(Chain().add(*fork), [ADD])
    assert sorted(server.requests[1:5], key=str) == sorted(server.requests[5:], key=str)


@each(*SERVED)
async def test_results_with_files_are_sent_the_same_from_the_cache_as_without_it(provider):
    with provider.fake(*[CALLING] * 3, "ok", "ok") as server:
        model, chain = provider.model(server), HELLO
        for turn in range(3):
            chain = chain.after(await model.complete(chain, [ADD]))
            image = Image(b"picture %d" % turn, "image/png")
            chain = chain.add(ToolResult(chain.open_calls[0].id, "2", attachments=(image,)))
            chain = chain.user("Go on") if turn == 1 else chain
        await model.complete(chain, [ADD])
        await model.complete(Chain().add(*chain), [ADD])
    assert server.requests[3] == server.requests[4]
    assert str(server.requests[3]).count("image/png") == 3


async def test_a_request_that_json_cannot_hold_is_not_sent():
    odd = Tool(add)
    odd.parameters["properties"]["b"]["default"] = math.inf
    with CHAT.fake("ok") as server:
        failure = await failure_of(CHAT.model(server).complete(HELLO, [odd]))
    assert "the request is not JSON" in str(failure) and not server.requests
