"""Tools that the provider runs."""

import pytest

from clickpen import Chain, load_model
from clickpen.llm import Assistant, HostedTool, Schema, ToolResult, request_options
from tests import fake_anthropic as claude
from tests import fake_responses as responses
from tests.fake_server import events
from tests.llm.providers import CHAT, CLAUDE, HELLO, NOW, OLLAMA, RESPONSES, each, failure_of

pytestmark = pytest.mark.real_time

CLAUDE_SEARCH = HostedTool({"type": "web_search_20250305", "name": "web_search", "max_uses": 2})
CALL = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [{"url": "u"}]}
BLOCKS = [{"type": "text", "text": "Looking. "}, CALL, FOUND]
BLOCKS.append({"type": "text", "text": "{}", "citations": [{"url": "u"}]})

OPENAI_SEARCH = HostedTool({"type": "web_search", "search_context_size": "low"})
CITED = {"type": "output_text", "text": "{}", "annotations": [{"type": "url_citation"}]}
ITEMS = [
    responses.message("Looking.", id="msg_1", status="completed"),
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "q"}},
    responses.message("", id="msg_2", status="completed", content=[CITED]),
]


def blocks_reply(blocks, reason="end_turn"):
    sent = (event for n, block in enumerate(blocks) for event in claude.block(n, block))
    return events(claude.START, *sent, *claude.ending(reason))


def items_reply(items):
    return events(*map(responses.done, items), responses.ending())


CASES = {
    CLAUDE: (CLAUDE_SEARCH, blocks_reply(BLOCKS)),
    RESPONSES: (OPENAI_SEARCH, items_reply(ITEMS)),
}


@each(*CASES)
@pytest.mark.parametrize("schema", [None, Schema("Any", {"type": "object", "properties": {}})])
async def test_definition_passes_and_blocks_go_back_whole_even_under_a_new_prompt(provider, schema):
    search, response = CASES[provider]
    with provider.fake(response, "ok", "ok") as server:
        model = provider.model(server)
        reply = await model.complete(HELLO, [search, NOW], schema=schema)
        for system in (None, "Be brief."):
            await model.complete(HELLO.after(reply).user("And?").with_system(system), [search, NOW])
    assert server.requests[0]["tools"][0] == search.definition
    assert not reply.message.calls
    assert reply.message.text.split() == (["{}"] if schema else ["Looking.", "{}"])
    for body in server.requests[1:]:
        if provider is CLAUDE:
            assert body["messages"][1]["content"] == BLOCKS
        else:
            assert body["input"][1:4] == ITEMS


@each(*CASES)
async def test_another_model_gets_only_the_text(provider):
    search, response = CASES[provider]
    with provider.fake(response, "ok") as server:
        reply = await provider.model(server).complete(HELLO, [search])
        other = load_model(provider.name.partition(":")[0] + ":other", base_url=server.url)
        await other.complete(HELLO.after(reply).user("And?"))
    assert "Looking." in str(server.requests[1]) and "web_search" not in str(server.requests[1])


async def test_a_result_in_the_next_reply_is_left_out_once_its_call_is_cut():
    ours = {"type": "tool_use", "id": "a", "name": "now", "input": {}}
    script = blocks_reply([CALL, ours], "tool_use"), blocks_reply(BLOCKS[2:]), "ok", "ok"
    with CLAUDE.fake(*script) as server:
        model, tools = CLAUDE.model(server), [CLAUDE_SEARCH, NOW]
        chain = HELLO.after(await model.complete(HELLO, tools)).add(ToolResult("a", "noon"))
        chain = chain.after(await model.complete(chain, tools)).user("And?")
        await model.complete(chain, tools)
        await model.complete(Chain().add(chain[0], *chain[3:]), tools)
    assert server.requests[2]["messages"][3]["content"] == BLOCKS[2:]
    assert server.requests[3]["messages"][1]["content"] == BLOCKS[3:]


async def test_a_forced_search_is_not_forced_again_when_its_turn_pauses():
    script = blocks_reply(BLOCKS[:2], "pause_turn"), blocks_reply(BLOCKS[2:])
    with CLAUDE.fake(*script) as server, request_options(settings={"tool_choice": "web_search"}):
        await CLAUDE.model(server).complete(HELLO, [CLAUDE_SEARCH])
    choices = [body.get("tool_choice") for body in server.requests]
    assert choices == [{"type": "tool", "name": "web_search"}, None]


async def test_responses_forces_a_hosted_tool_by_its_type():
    with RESPONSES.fake("ok") as server, request_options(settings={"tool_choice": "web_search"}):
        reply = await RESPONSES.model(server).complete(HELLO, [OPENAI_SEARCH])
    assert server.requests[0]["tool_choice"] == {"type": "web_search"}
    assert reply.message == Assistant("ok")


async def test_a_hosted_call_that_waits_for_approval_says_how_to_turn_that_off():
    response = items_reply([{"type": "mcp_approval_request"}])
    assert "require_approval" in str(await failure_of(RESPONSES.reply_to(response)))


@each(CHAT, OLLAMA)
async def test_a_provider_without_hosted_tools_refuses_one(provider):
    failure = await failure_of(provider.reply_to("no", tools=[OPENAI_SEARCH]))
    assert f"{provider.name} cannot run the hosted tool web_search" in str(failure)


@pytest.mark.parametrize(
    "definition", ["web_search", {}, {"type": "x", "a": {1}}, {"type": "function"}]
)
def test_a_definition_that_no_provider_runs_is_refused(definition):
    with pytest.raises((TypeError, ValueError), match=r"hosted tool|no provider runs"):
        HostedTool(definition)
