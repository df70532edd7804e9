"""One request's settings, forced tools, and a schema beside tools."""

import asyncio
import json
from dataclasses import dataclass, replace

import pytest

from clickpen import Chain, Model, ReAct, load_model, run
from clickpen.llm import (
    Assistant,
    ModelError,
    Reply,
    Schema,
    ToolResult,
    request_options,
    request_settings,
    stream_reasoning,
)
from clickpen.llm.model import length_advice
from clickpen.testing import ScriptedModel
from tests.fake_anthropic import FakeAnthropic
from tests.fake_openai import chunk, stream
from tests.fake_responses import done, ending, message
from tests.fake_server import Say, events
from tests.llm.providers import (
    ADD,
    CHAT,
    CLAUDE,
    HELLO,
    NOW,
    OLLAMA,
    RESPONSES,
    SERVED,
    each,
    failure_of,
    now,
)

pytestmark = pytest.mark.real_time


async def complete(model, /, tools=(ADD, NOW), **settings):
    with request_options(settings=settings):
        return await model.complete(HELLO, tools)


@each(*SERVED)
async def test_settings_change_only_their_own_request(provider):
    with provider.fake("a", "b", "c") as server:
        model = provider.model(server, temperature=1, top_p=0.5)
        await asyncio.gather(complete(model, temperature=0, top_p=None), complete(model, seed=7))
        await model.complete(HELLO)
    seen = {tuple(map(body.get, ("temperature", "top_p", "seed"))) for body in server.requests}
    assert seen == {(0, None, None), (1, 0.5, 7), (1, 0.5, None)}


@each(*SERVED)
@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"model": "other"}, "clickpen decides it"),
        ({"seed": {1}}, "must be JSON"),
        ({"tool_choice": "ad"}, "required or one of add, now"),
        ({"tool_choice": "required", "tools": ()}, "offers no tools"),
    ],
)
async def test_wrong_settings_are_refused_before_anything_is_sent(provider, settings, problem):
    with provider.fake() as server:
        assert problem in str(await failure_of(complete(provider.model(server), **settings)))
    assert not server.requests


FORCED = {
    RESPONSES: {"type": "function", "name": "now"},
    CHAT: {"type": "function", "function": {"name": "now"}},
    CLAUDE: {"type": "tool", "name": "now"},
}


@each(*FORCED)
async def test_tool_choice_is_translated_and_the_providers_own_form_passes(provider):
    with provider.fake(*["ok"] * 5) as server:
        for choice in ("now", FORCED[provider], "required", "auto", "none"):
            await complete(provider.model(server), tool_choice=choice)
    modes = ["required", "auto", "none"]
    if provider is CLAUDE:
        modes = [{"type": "any"}, {"type": "auto"}, {"type": "none"}]
    assert [body["tool_choice"] for body in server.requests] == [FORCED[provider]] * 2 + modes


@dataclass
class Time:
    said: str


@each(RESPONSES, CLAUDE)
async def test_an_agent_forces_a_tool_once_and_gets_its_type_with_no_further_request(provider):
    def force(request):
        return replace(request, settings={"tool_choice": "now"}) if request.first else None

    with provider.fake(Say(calls=(("now", {}),)), '{"said": "noon"}') as server:
        agent = ReAct(provider.model(server), tools=[now], output=Time, before_model=[force])
        assert await run(agent, "Time?") == Time("noon")
    assert [body.get("tool_choice") for body in server.requests] == [FORCED[provider], None]


async def test_a_fallback_translates_the_choice_for_itself():
    with CLAUDE.fake() as first, CHAT.fake("ok") as second:
        first.replies.append(first.error(529))
        await complete(CLAUDE.model(first, fallback=CHAT.model(second)), tool_choice="now")
    assert second.requests[0]["tool_choice"] == FORCED[CHAT]


@pytest.mark.parametrize(
    ("name", "problem", "requests"),
    [("claude-opus-5-5", "cannot be forced", 0), ("claude-next", "unable to force", 1)],
)
async def test_a_claude_that_cannot_be_forced_says_so(name, problem, requests):
    with FakeAnthropic() as server:
        model = load_model(f"anthropic:{name}", base_url=server.url)
        assert problem in str(await failure_of(complete(model, tool_choice="now")))
    assert len(server.requests) == requests


async def test_ollama_follows_the_choices_that_it_can_and_refuses_what_it_would_ignore():
    with OLLAMA.fake("a", "b") as server:
        model = OLLAMA.model(server)
        await complete(model, tool_choice="auto")
        await complete(model, tool_choice="none")
        assert "cannot be forced" in str(await failure_of(complete(model, tool_choice="now")))
        for ignored in ({"num_ctx": 9}, {"tool_choice": FORCED[CHAT]}):
            assert "would ignore" in str(await failure_of(complete(model, **ignored)))
    assert [("tools" in b, "tool_choice" in b) for b in server.requests] == [
        (True, False),
        (False, False),
    ]


async def test_a_model_of_ones_own_reads_the_settings_and_streams_reasoning():
    class Own(Model):
        async def request(self, chain, tools, schema, on_text):
            stream_reasoning("Hm")
            return Reply(Assistant(json.dumps(dict(request_settings()))))

    reasoning = []
    with request_options(settings={"a": 1}, on_reasoning=reasoning.append):
        replies = [await Own().complete(HELLO), await complete(Own(), b=2)]
    replies.append(await Own().complete(HELLO))
    assert [reply.message.text for reply in replies] == ['{"a": 1}', '{"b": 2}', "{}"]
    assert (reasoning, replies[0].usage.models) == (["Hm", "Hm"], ("Own",))


async def test_a_script_records_tools_and_settings_and_can_reason():
    model, reasoning = ScriptedModel(lambda chain: stream_reasoning("Hm") or "Yes"), []
    with request_options(on_reasoning=reasoning.append):
        assert (await complete(model, tool_choice="now")).message.text == "Yes"
    with pytest.raises(ModelError, match="does not offer"):
        await complete(model, tool_choice="then")
    assert (model.tools, model.settings) == ([[ADD, NOW]], [{"tool_choice": "now"}])
    assert reasoning == ["Hm"]


THOUGHT = {"type": "reasoning", "summary": [{"text": "One"}], "content": [{"text": "two"}]}


@pytest.mark.parametrize(
    ("provider", "response"),
    [
        (RESPONSES, events(done(THOUGHT), done(message("Hi")), ending())),
        (
            RESPONSES,
            events(
                {"type": "response.reasoning_text.delta", "content_index": 0, "delta": "One"},
                {"type": "response.reasoning_text.delta", "content_index": 1, "delta": "two"},
                ending(output=[THOUGHT, message("Hi")]),
            ),
        ),
        (
            CHAT,
            stream(
                chunk(reasoning="One", reasoning_content="One"),
                chunk(reasoning_details=[{"type": "reasoning.text", "text": "\n\n"}]),
                chunk(content=[{"type": "thinking", "thinking": [{"text": "two"}]}]),
                chunk("stop", content="Hi"),
            ),
        ),
    ],
)
async def test_reasoning_in_any_form_streams_once(provider, response):
    reasoning = []
    with request_options(on_reasoning=reasoning.append):
        assert (await provider.reply_to(response)).message.text == "Hi"
    assert "".join(reasoning) == "One\n\ntwo"


ELSEWHERE = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("name", "options", "takes"),
    [
        ("openai:m", ELSEWHERE, True),
        ("anthropic:m", ELSEWHERE, True),
        ("openai-chat:m", {}, True),
        ("openai-chat:m", ELSEWHERE, False),
        ("ollama:m", {}, False),
        ("local", {}, False),
        ("openai:m", {"schema_with_tools": False}, False),
        ("openai-chat:m", {"schema_with_tools": True, **ELSEWHERE}, True),
        ("local", {"schema_with_tools": True}, True),
        ("openai:m", {"fallback": "ollama:m"}, False),
        ("openai:m", {"fallback": "anthropic:m"}, True),
    ],
)
def test_which_models_take_a_schema_beside_tools(name, options, takes):
    model = load_model(name, **options)
    for scripted in (False, True):
        with ScriptedModel(schema_with_tools=scripted).standing_in():
            assert model.takes_schema_with_tools() is scripted
    assert model.takes_schema_with_tools() is takes


def schema_of(total):
    return Schema("Sum", {"type": "object", "properties": {"total": total}, "required": ["total"]})


@each(RESPONSES, CHAT, CLAUDE)
async def test_a_schema_goes_natively_beside_tools(provider):
    with provider.fake(Say(calls=(("now", {}),))) as server:
        schema = schema_of({"type": "integer"})
        reply = await provider.model(server).complete(HELLO, [NOW], schema=schema)
    (body,) = server.requests
    form = body.get("text") or body.get("response_format") or body["output_config"]
    assert "total" in str(form) and str(body).count("Sum") <= 1 and len(body["tools"]) == 1
    assert [call.name for call in reply.message.calls] == ["now"]


@pytest.mark.parametrize(
    ("name", "total"),
    [("claude-sonnet-4-20250514", {"type": "integer"}), ("claude-haiku-4-5", {"type": "object"})],
)
async def test_a_schema_in_words_ends_the_system_prompt_so_that_thinking_stays_valid(name, total):
    with FakeAnthropic(Say(calls=(("now", {}),), thinking="Hm"), "{}") as server:
        model, chain = load_model(f"anthropic:{name}", base_url=server.url), Chain("Be.").user("Hi")
        chain = chain.after(await model.complete(chain, [NOW], schema=schema_of(total)))
        chain = chain.add(ToolResult(chain.open_calls[0].id, "noon"))
        await model.complete(chain, [NOW], schema=schema_of(total))
    body = server.requests[1]
    assert body["system"][0]["text"].startswith("Be.\n\nCall tools")
    assert "total" in body["system"][0]["text"] and "output_config" not in body
    assert body["messages"][1]["content"][0]["thinking"] == "Hm"


@pytest.mark.parametrize(
    ("name", "options", "option"),
    [
        ("openai:m", {}, "max_output_tokens"),
        ("openai-chat:m", {}, "max_completion_tokens"),
        ("openai-chat:m", {"max_tokens": 5}, "max_tokens"),
        ("openai-chat:m", ELSEWHERE, "max_tokens"),
        ("anthropic:m", {}, "max_tokens"),
        ("ollama:m", {}, "max_tokens"),
        ("local", {}, "max_tokens"),
    ],
)
def test_advice_on_a_cut_off_reply_names_the_providers_option(name, options, option):
    assert f"load_model({name!r}, {option}=...)" in length_advice(load_model(name, **options))
