"""What every provider does, through its real SDK and against a strict fake of its server.

The embedded model has no fake: `test_contract_embedded` holds it to the same, for real.
"""

import asyncio
import base64
import gc
import json
import socket
from dataclasses import dataclass
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Document, Image, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.model import request_options
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool
from tests.fake_server import Response, Say
from tests.llm.providers import (
    ADD,
    CHAT,
    CLAUDE,
    DEEPSEEK,
    EVERY,
    HELLO,
    KEY,
    NOW,
    OLLAMA,
    RESPONSES,
    SERVED,
    each,
    failure_of,
)

pytestmark = pytest.mark.real_time

PNG, PDF = Image(b"\x89PNG picture", "image/png"), Document(b"%PDF-1.7 page", "application/pdf")


def sent(server, index=-1):
    return json.dumps(server.requests[index], ensure_ascii=False)


@each(*SERVED)
async def test_text_is_streamed_and_usage_includes_cached_tokens(provider):
    pieces = []
    with provider.fake("Hi there") as server:
        chain = Chain("Be brief.").user("Hello")
        reply = await provider.model(server).complete(chain, on_text=pieces.append)
    assert pieces == ["Hi ", "there"]
    assert reply == Reply(Assistant("Hi there"), Usage(1, 10, 5, 4), "stop")
    assert "Be brief." in sent(server) and "Hello" in sent(server)
    assert server.requests[0]["model"] == provider.name.partition(":")[2]


@each(*EVERY)
async def test_calls_and_their_results_make_a_round_trip(provider):
    first = Say("Let me see.", (("add", {"a": 1, "b": 2}), ("now", "")), thinking="Hmm, sums")
    with provider.fake(first, "3 at noon") as server:
        model = provider.model(server)
        asked = (await model.complete(HELLO, [ADD, NOW])).message
        assert [(c.name, json.loads(c.arguments)) for c in asked.calls] == [
            ("add", {"a": 1, "b": 2}),
            ("now", {}),
        ]
        results = [ToolResult(c.id, f"result of {c.name}") for c in reversed(asked.calls)]
        reply = await model.complete(HELLO.add(asked, *results), [ADD, NOW])
    assert (asked.text, reply.message.text) == ("Let me see.", "3 at noon")
    for said in ("Add two numbers.", "Let me see.", "result of add", "result of now"):
        assert sent(server).count(said) == 1


@each(*EVERY)
async def test_a_history_of_any_origin_is_accepted_with_or_without_tools(provider):
    odd = [ToolCall("functions.add:0", "add", '{"a": 1e999}'), ToolCall("x" * 99, "no.such", "{")]
    chain = Chain("  ").add(Assistant("Welcome")).user("").user("One").assistant(" ").user("Two")
    for text in ("first", ""):  # the same ids in two turns
        results = ToolResult(odd[0].id, text), ToolResult(odd[1].id, "", error=True)
        chain = chain.add(Assistant("\n", tuple(odd)), *results)
    chain = chain.user("Three")
    with provider.fake("a", "b") as server:
        await provider.model(server).complete(chain, [ADD])
        await provider.model(server).complete(chain)
    assert all(word in sent(server) for word in ("Welcome", "One", "Two", "first", "Three"))


@each(*SERVED)
async def test_an_unsendable_chain_is_not_sent(provider):
    with provider.fake() as server, pytest.raises(UnsendableChain):
        await provider.model(server).complete(HELLO.add(Assistant("", (ToolCall("1", "add"),))))
    assert server.requests == []


TAKEN = {
    "image": (PNG, SERVED),
    "image by URL": (Image(url="https://example.com/a.png"), [RESPONSES, CHAT, CLAUDE]),
    "odd image": (Image(b"II*", "image/tiff"), [CHAT]),
    "PDF": (PDF, [RESPONSES, CHAT, CLAUDE]),
    "PDF by URL": (Document(url="https://example.com/a.pdf"), [RESPONSES, CLAUDE]),
    "odd document": (Document(b"PK", "application/msword", "a.doc"), [RESPONSES]),
}


@each(*SERVED)
@pytest.mark.parametrize("kind", TAKEN)
async def test_an_attachment_is_sent_or_refused_and_never_dropped(provider, kind):
    attachment, takers = TAKEN[kind]
    with provider.fake("I see") as server:
        request = provider.model(server).complete(Chain().user("Look", attachment))
        if provider in takers:
            await request
            assert (attachment.url or base64.b64encode(attachment.data).decode()) in sent(server)
            assert "Look" in sent(server)
        else:
            assert f"{provider.name} takes no " in str(await failure_of(request))
            assert server.requests == []


TWO_CALLS = Assistant("", (ToolCall("a", "now"), ToolCall("b", "now")))


@each(*SERVED)
@pytest.mark.parametrize("kind", TAKEN)
async def test_an_attachment_of_a_result_is_sent_or_refused_and_never_dropped(provider, kind):
    attachment, takers = TAKEN[kind]
    results = [ToolResult("a", "", attachments=(attachment,))]
    results.append(ToolResult("b", "It broke", error=True, attachments=(attachment,)))
    with provider.fake("I see") as server:
        request = provider.model(server).complete(HELLO.add(TWO_CALLS, *results), [NOW])
        if provider in takers:
            await request
            data = attachment.url or base64.b64encode(attachment.data).decode()
            assert sent(server).count(data) == 2 and "It broke" in sent(server)
        else:
            assert f"{provider.name} takes no " in str(await failure_of(request))
            assert server.requests == []


@each(*SERVED)
async def test_a_text_document_in_a_result_goes_as_its_text(provider):
    result = ToolResult("a", "Found", attachments=(Document(b"1,2", "text/csv", "t.csv"),))
    with provider.fake("ok") as server:
        await provider.model(server).complete(HELLO.add(TWO_CALLS, result, ToolResult("b", "")))
    assert json.dumps('<document name="t.csv">\n1,2\n</document>\n\nFound') in sent(server)


@each(*SERVED)
async def test_usage_names_the_model_that_answered_and_counts_cache_writes(provider):
    with provider.fake("Hi") as server, CHAT.fake() as down:
        down.replies.append(down.error(503))
        model = load_model("openai-chat:down", base_url=down.url, fallback=provider.model(server))
        usage = (await model.complete(HELLO)).usage
    assert (usage.models, usage.cache_write_tokens) == ((provider.name.partition(":")[2],), 3)


@each(RESPONSES, CLAUDE, OLLAMA, DEEPSEEK)
async def test_reasoning_streams_apart_from_the_text(provider):
    reasoning, text = [], []
    with request_options(on_reasoning=reasoning.append):
        await provider.reply_to(Say("Yes", thinking="Let me see"), on_text=text.append)
    assert ("".join(reasoning), text) == ("Let me see", ["Yes"])


@each(*SERVED)
async def test_a_text_document_goes_as_text(provider):
    notes = Document("café, 3 €".encode(), "text/csv", "menu.csv")
    with provider.fake("ok") as server:
        await provider.model(server).complete(Chain().user("", notes))
        with pytest.raises(ModelError, match=r"old\.txt is not UTF-8"):
            old = Document(b"caf\xe9", "text/plain", "old.txt")
            await provider.model(server).complete(Chain().user("", old))
    assert "menu.csv" in sent(server) and "café, 3 €" in sent(server)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str | None = None


class Home(BaseModel):
    first: Cat = Field(description="The oldest")
    pet: Cat | Dog = Field(discriminator="kind")
    tags: list[str] = Field(default_factory=list, max_length=3)


@dataclass
class Tree:
    branches: list["Tree"]


CAT = {"kind": "cat", "lives": 9}
TYPES = {
    "nested": (Home, {"first": CAT, "pet": CAT, "tags": []}, Home(first=CAT, pet=CAT)),
    "recursive": (Tree, {"value": {"branches": [{"branches": []}]}}, Tree([Tree([])])),
    "mapping": (dict[str, int], {"value": {"a": 1}}, {"a": 1}),
    "tuple": (tuple[int, str], {"value": [1, "a"]}, (1, "a")),
    "anything": (list[Any], {"value": [1, "a"]}, [1, "a"]),
}


@each(*EVERY)
@pytest.mark.parametrize("kind", TYPES)
async def test_a_type_is_asked_for_in_a_form_that_the_server_takes(provider, kind):
    hint, written, value = TYPES[kind]
    history = HELLO.add(Assistant("", (ToolCall("1", "now"),)), ToolResult("1", "noon"))
    with provider.fake(json.dumps(written)) as server:
        answer, chain = await provider.model(server).ask(history, hint)
    assert answer == value
    assert chain[:-1] == list(history)
    assert all(name in sent(server) for name in written)
    if kind == "mapping":  # closed, it could only be empty
        assert '"additionalProperties":{"type":"integer"}' in sent(server).replace(
            "\\", ""
        ).replace(" ", "")


@each(*SERVED)
async def test_the_schema_can_be_given_in_ones_own_words(provider):
    with provider.fake('{"value": 1}') as server:
        await provider.model(server, schema_prompt="En JSON : {schema}").ask("Combien ?", int)
    assert 'En JSON : {\\"properties\\":{\\"value\\"' in sent(server)


@each(*EVERY)
async def test_a_tool_keeps_its_nested_types_mappings_and_defaults(provider):
    def adopt(home: Home, family: Tree, counts: dict[str, int], note: str = "none") -> None: ...

    with provider.fake("ok") as server:
        await provider.model(server).complete(HELLO, [Tool(adopt)])
    (tool,) = server.requests[0]["tools"]
    schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    assert schema["required"] == ["home", "family", "counts"]
    assert schema["properties"]["counts"]["additionalProperties"] == {"type": "integer"}
    assert "lives" in json.dumps(schema) and "Tree" in schema["$defs"]


@each(*SERVED)
async def test_a_refusal_is_marked_and_calls_nothing(provider):
    reply = await provider.reply_to(Say("I will not.", (("add", {"a": 1}),), "refusal"))
    assert reply == Reply(Assistant("I will not."), Usage(1, 10, 5, 4), "refusal")


@each(*SERVED)
@pytest.mark.parametrize("arguments", ['{"a": 1', ""])
async def test_a_reply_that_was_cut_off_is_marked_and_not_made_to_look_whole(provider, arguments):
    reply = await provider.reply_to(Say("So", (("add", arguments),), "length"))
    assert (reply.finish, reply.message.text) == ("length", "So")
    assert [call.arguments for call in reply.message.calls] == [arguments]


@each(*SERVED)
async def test_a_reply_has_at_most_256_calls_with_ids_of_their_own(provider):
    calls = (await provider.reply_to(Say(calls=(("now", {}, "same"),) * 256))).message.calls
    assert len({call.id for call in calls}) == 256
    failure = await failure_of(provider.reply_to(Say(calls=(("now", {}),) * 257)))
    assert "more than 256 tool calls" in str(failure)


@each(*SERVED)
async def test_options_pass_through_and_no_sampling_is_set_unasked(provider):
    with provider.fake("a", "b", "c") as server:
        await provider.model(server).complete(HELLO)
        model = provider.model(server, temperature=0.5, novel={"a": [1]}, parallel_tool_calls=False)
        await model.complete(HELLO)
        await model.complete(HELLO, [ADD])
    plain, tuned, with_tools = server.requests
    assert not plain.keys() & {"temperature", "top_p", "stop", "tools", "tool_choice", "thinking"}
    assert tuned == plain | {"temperature": 0.5, "novel": {"a": [1]}}
    assert with_tools["parallel_tool_calls"] is False


@each(CHAT, CLAUDE, OLLAMA)
@pytest.mark.parametrize(("opening", "whole"), [("It is", "It is so"), ("It is\n", "It is\nso")])
async def test_a_prefill_is_continued(provider, opening, whole):
    pieces = []
    with provider.fake(" so") as server:
        model = provider.model(server, prefill=True)
        reply = await model.complete(HELLO.prefill(opening), on_text=pieces.append)
    assert reply.message.text == "".join(pieces) == whole
    last = server.requests[0]["messages"][-1]
    assert last["role"] == "assistant" and '"It is"' in json.dumps(last["content"])


@each(RESPONSES, CHAT, OLLAMA)
async def test_a_prefill_is_refused_where_it_might_be_ignored(provider):
    with provider.fake() as server:
        failure = await failure_of(provider.model(server).complete(HELLO.prefill("It is")))
    assert "prefill" in str(failure) and server.requests == []


@each(*SERVED)
async def test_text_that_is_not_valid_unicode_is_still_sent(provider):
    with provider.fake("ok") as server:
        await provider.model(server).complete(Chain().user("caf\udce9 é"))
    assert "caf? é" in sent(server)


@each(*SERVED)
async def test_an_error_is_classified_after_one_attempt(provider):
    passing, lasting = (408, 409, 429, 500, 529), (400, 401, 402, 403, 404, 413, 422)
    with provider.fake() as server:
        model = provider.model(server, api_key=KEY)
        for status in (*passing, *lasting):
            server.replies.append(server.error(status, f"no\nfor {KEY}", retry_after="900"))
            failure = await failure_of(model.complete(HELLO))
            assert f"answered {status} (no for ***): " in str(failure)
            lasts = ChainTooLong if status == 413 else ModelError
            assert type(failure) is (ModelUnavailable if status in passing else lasts)
            assert status in lasting or failure.retry_after == 900
    assert len(server.requests) == len(passing + lasting)


@each(*SERVED)
@pytest.mark.parametrize("then", ["end", "cut"])
async def test_a_stream_that_closes_early_is_no_reply(provider, then):
    failure = await failure_of(provider.reply_to(Say("Half", (("now", {}),), then=then)))
    assert isinstance(failure, ModelUnavailable)


@each(*SERVED)
async def test_a_web_page_is_no_reply(provider):
    failure = await failure_of(provider.reply_to(Response("<html>", content_type="text/html")))
    assert type(failure) is ModelError and "check the base URL" in str(failure)


@each(*SERVED)
async def test_an_unreachable_server_is_named_without_its_credentials(provider):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        where = f"127.0.0.1:{closed.getsockname()[1]}/v1"
        model = load_model(provider.name, base_url=f"http://me:secret@{where}?token=secret")
        failure = await failure_of(model.complete(HELLO))
    assert isinstance(failure, ModelUnavailable)
    assert str(failure).startswith(f"cannot reach http://{where} (")


@each(*SERVED)
@pytest.mark.parametrize(
    ("key", "said"), [("", "needs a key, so set {}"), (KEY, "key in {}"), (f"a\n{KEY}", "break")]
)
async def test_a_missing_wrong_or_garbled_key_is_explained(provider, key, said):
    with provider.fake(key="right") as server:
        failure = await failure_of(provider.model(server, api_key=key).complete(HELLO))
    assert said.format(provider.key_variable) in str(failure)


@each(RESPONSES, CHAT, CLAUDE)
def test_the_hosted_service_needs_a_key(provider):
    with pytest.raises(ModelError, match=f"set {provider.key_variable}"):
        load_model(provider.name)._connect()


@each(*SERVED)
async def test_key_and_url_are_read_from_the_environment_at_use(provider, monkeypatch):
    model = load_model(provider.name)
    with provider.fake("ok", key="sk-from-a-file") as server:
        monkeypatch.setenv(provider.key_variable, "sk-from-a-file\n")
        monkeypatch.setenv(provider.url_variable, server.url)
        assert (await model.complete(HELLO)).message.text == "ok"


@each(*SERVED)
async def test_a_server_of_ones_own_needs_no_key_and_gets_no_other(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    with provider.fake("ok") as server:
        await provider.model(server).complete(HELLO)
    assert not server.headers[0].keys() & {"authorization", "x-api-key"}


@each(*SERVED)
async def test_an_unavailable_model_falls_back_to_one_given_by_name(provider, monkeypatch):
    with provider.fake() as server, CLAUDE.fake("Here") as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
        server.replies.append(server.error(503))
        model = provider.model(server, fallback=CLAUDE.name)
        assert (await model.complete(HELLO)).message.text == "Here"


@each(*SERVED)
@pytest.mark.parametrize("limit", [None, 1])
async def test_requests_run_side_by_side_up_to_the_limit(provider, limit):
    with provider.fake(*map(str, range(8))) as server:
        model = provider.model(server, max_concurrent=limit)
        replies = await asyncio.gather(*(model.complete(HELLO) for _ in range(8)))
    assert sorted(int(reply.message.text) for reply in replies) == list(range(8))
    assert (server.connections == 1) == (limit == 1)


@each(*SERVED)
def test_a_model_keeps_one_connection_for_each_event_loop_and_closes_it(provider):
    async def twice():
        return [(await model.complete(HELLO)).message.text for _ in range(2)]

    with provider.fake("a", "b", "c", "d") as server:
        model = provider.model(server)
        assert asyncio.run(twice()) == ["a", "b"]
        assert server.disconnected()
        assert asyncio.run(twice()) == ["c", "d"]
        assert server.disconnected()
        assert server.connections == 2
    gc.collect()  # an unclosed socket would warn here


@each(*SERVED)
async def test_cancelling_closes_the_connection_and_leaves_no_task(provider):
    started = asyncio.Event()
    with provider.fake(Say("Once", then="hang"), "again") as server:
        model = provider.model(server)
        task = asyncio.create_task(model.complete(HELLO, on_text=lambda _: started.set()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(server.disconnected)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert (await model.complete(HELLO)).message.text == "again"


@each(*SERVED)
async def test_an_error_in_on_text_is_the_callers_own_and_ends_the_request(provider):
    def closed(text):
        raise BrokenPipeError

    with provider.fake(Say("Once", then="hang")) as server:
        with pytest.raises(BrokenPipeError):
            await provider.model(server).complete(HELLO, on_text=closed)
        assert await asyncio.to_thread(server.disconnected)
