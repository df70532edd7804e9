"""Whatever is done to a chain, every provider takes it, and untouched history keeps its thought."""

import asyncio
import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Image, ToolResult
from tests.fake_server import Say
from tests.llm.providers import ADD, CHAT, CLAUDE, DEEPSEEK, EVERY, GEMINI, NOW, OLLAMA, RESPONSES

TEXTS = st.sampled_from(["", " ", "Yes", "Très bien.\n"])
CALL = st.tuples(
    st.sampled_from(["add", "now", "made.up"]),
    st.sampled_from(['{"b": 2, "a": 1}', "{}", '{"a": ', "[1]"]),
    st.sampled_from(["call_1", "call_2", "functions.add:0", ""]),
)
ASK = st.tuples(st.just("ask"), st.sampled_from(["", "So.", "Well, "]), st.lists(CALL, max_size=2))
OPERATIONS = st.one_of(
    ASK,
    st.tuples(st.just("user"), TEXTS, st.booleans()),
    st.tuples(st.sampled_from(["with_system", "prefill", "assistant"]), TEXTS),
    st.tuples(st.just("rewrite"), st.integers(0, 5), st.sampled_from(["[removed by a check]", ""])),
    st.tuples(st.sampled_from(["last", "within", "fork", "summarize"]), st.integers(1, 8)),
    st.tuples(st.sampled_from(["dictionaries", "typed"])),
    st.tuples(st.just("tools"), st.sampled_from([(NOW, ADD), (ADD, NOW), (ADD,), ()])),
    st.tuples(st.just("switch"), st.sampled_from([CLAUDE, *EVERY])),
)


@pytest.fixture(scope="module")
def world():
    with ExitStack() as stack, asyncio.Runner() as runner:
        servers = {provider: stack.enter_context(provider.fake()) for provider in EVERY}
        yield runner, servers, {p: p.model(servers[p], prefill=True) for p in EVERY}


class Conversation:
    def __init__(self, servers, models, provider):
        self.servers, self.models, self.provider = servers, models, provider
        self.chain, self.tools = Chain("Be brief.").user("Hello"), (ADD, NOW)
        self.untouched = []  # each thought since the last edit, and whose it is
        self.numbers = count()
        self.calling = None  # whose last reply had calls

    def ready(self, provider):
        chain = self.chain.user("And?") if isinstance(self.chain[-1], Assistant) else self.chain
        return chain.prefill("") if provider is RESPONSES else chain

    async def send(self, provider, say):
        """The fake answers 400, and this raises, if the request breaks one of its rules."""
        server, chain = self.servers[provider], self.ready(provider)
        resumed = self.calling is provider
        if resumed:  # A copy shares no cached encoding.
            server.replies.append(Say("Fine"))
            copy = Chain(chain.system).add(*chain).prefill(chain.opening)
            await self.models[provider].complete(copy, self.tools)
        server.replies.append(say)
        reply = await self.models[provider].complete(chain, self.tools)
        sent = json.dumps(server.requests[-1])
        assert not resumed or sent == json.dumps(server.requests[-2])
        self.calling = provider if reply.message.calls else None
        assert all(json.dumps(message.text.strip())[1:-1] in sent for message in chain)
        for whose, thought in self.untouched:
            assert (thought in sent) == (whose is provider)
        return chain, reply

    async def ask(self, text, calls):
        thought = f"<thought {next(self.numbers)}>"
        chain, reply = await self.send(self.provider, Say(text, tuple(calls), thinking=thought))
        results = [ToolResult(c.id, text, error=c.name != "add") for c in reply.message.calls]
        self.chain = chain.after(reply).add(*results)
        if calls and not self.tools:  # the tools that stand in for earlier calls have changed
            self.edited()
        elif self.provider not in (CHAT, GEMINI) and (text or calls) and not chain.opening:
            self.untouched.append((self.provider, thought))

    def edited(self):
        self.untouched.clear()

    async def take(self, step):
        before, model = self.chain, self.models[self.provider]
        match step:
            case "ask", text, calls:
                return await self.ask(text, calls)
            case "user", text, picture:
                self.chain = before.user(text, *[Image(b"png", "image/png")] * picture)
            case "switch", provider:
                self.provider = provider
            case "tools", tools:
                if set(tools) != set(self.tools):
                    self.edited()
                self.tools = tools
            case "rewrite", index, text:  # as a guardrail does
                changed, index = list(before), index % len(before)
                changed[index] = replace(changed[index], text=text)
                self.chain = Chain(before.system).add(*changed)
            case "within", size:
                with suppress(ValueError):  # the last turn alone may be over the budget
                    self.chain = before.within(size * 10)
            case "summarize", keep:
                self.servers[self.provider].replies.append(Say("In short.", thinking="Sum up"))
                self.chain = await model.summarize(before, keep=keep)
                self.servers[self.provider].replies.clear()
            case ("dictionaries",):
                self.chain = Chain.from_openai(before.to_openai())
            case ("typed",):
                self.servers[self.provider].replies.append(Say('{"value": {}}', thinking="Hm"))
                _, self.chain = await model.ask(self.ready(RESPONSES), dict[str, int])
            case name, argument:
                self.chain = getattr(before, name)(argument)
        if (self.chain.system, self.chain[: len(before)]) != (before.system, list(before)):
            self.edited()


@settings(max_examples=40)
@given(
    st.sampled_from([CLAUDE, RESPONSES, DEEPSEEK, OLLAMA]),
    st.lists(st.tuples(ASK, OPERATIONS), min_size=6, max_size=10),
)
def test_any_sequence_of_operations_leaves_a_chain_that_every_provider_takes(world, first, rounds):
    async def converse():
        for asking, operation in rounds:
            await conversation.take(asking)
            await conversation.take(operation)
            await conversation.send(first, Say("Fine"))
        for provider in EVERY:
            await conversation.send(provider, Say("Fine"))

    runner, servers, models = world
    for server in servers.values():
        server.replies.clear()
    conversation = Conversation(servers, models, first)
    runner.run(converse())
