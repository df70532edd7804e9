"""Servers that call themselves compatible: what each really sends, and what each wants back."""

import json
from dataclasses import dataclass
from typing import Literal

import pytest

from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, ToolCall, ToolResult, Usage
from clickpen.llm.names import load_model
from clickpen.llm.providers.ollama import url_of_host
from clickpen.llm.tools import Tool
from tests.fake_openai import FakeOpenAI, chunk, error, stream
from tests.fake_server import Response, Say
from tests.llm.providers import CHAT, DEEPSEEK, GEMINI, HELLO, KEY, NOW, OLLAMA, each, failure_of

pytestmark = pytest.mark.real_time

FOREIGN = HELLO.add(Assistant("", (ToolCall("a", "now"),)), ToolResult("a", "noon"))
CALL = {"id": "a", "function": {"name": "now", "arguments": "{}"}}


async def replayed(*chunks, name=CHAT.name, system=None):
    """A reply, and the message that it goes back as."""
    with FakeOpenAI(stream(*chunks, chunk("stop")), "ok") as server:
        server.check = lambda body: None
        said = (await CHAT.model(server).complete(HELLO, [NOW])).message
        chain = HELLO.add(said, *(ToolResult(call.id, "") for call in said.calls)).user("And?")
        await load_model(name, base_url=server.url).complete(chain.with_system(system), [NOW])
    return said, next(m for m in server.requests[1]["messages"] if m["role"] == "assistant")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("pieces", [["Hm", "m"], [""]])
async def test_reasoning_goes_back_under_its_own_name_and_only_to_its_model(field, pieces):
    chunks = [*(chunk(**{field: piece}) for piece in pieces), chunk(content="Hi")]
    said, sent = await replayed(*chunks)
    assert said.text == "Hi"
    assert sent == {"role": "assistant", "content": "Hi", field: "".join(pieces)}
    assert field not in (await replayed(*chunks, name="openai-chat:other"))[1]


async def test_an_unknown_field_is_kept_but_not_sent_back():
    said, sent = await replayed(chunk(content="Hi", channel="final"))
    assert "final" in said.native.json and "channel" not in sent


SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}


@pytest.mark.parametrize(
    "fragments",
    [[CALL | SIGNED], [CALL, SIGNED], [SIGNED, CALL], [CALL | {"index": 0}, SIGNED]],
)
async def test_geminis_signature_goes_back_on_its_call_whichever_delta_had_it(fragments):
    second = {"id": "b", "function": {"name": "now", "arguments": "{}"}}
    _, sent = await replayed(*(chunk(tool_calls=[each]) for each in [*fragments, second]))
    assert sent["tool_calls"] == [
        CALL | SIGNED | {"type": "function"},
        second | {"type": "function"},
    ]


async def test_gemini_and_deepseek_get_stand_ins_on_calls_that_were_not_theirs():
    with GEMINI.fake("ok") as gemini, DEEPSEEK.fake("ok") as deepseek:
        await GEMINI.model(gemini).complete(FOREIGN)
        await DEEPSEEK.model(deepseek).complete(FOREIGN)
    assert "skip_thought_signature_validator" in json.dumps(gemini.requests[0]["messages"][1])
    assert deepseek.requests[0]["messages"][1]["reasoning_content"] == ""


async def test_openrouters_reasoning_is_joined_and_claudes_is_left_out_after_an_edit():
    claude = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "format": "google-gemini-v1", "index": 0, "data": "x"}
    pieces = [{"text": "Let", "signature": ""}, {"text": " me"}, {"signature": "sig"}]
    details = [*(claude | piece for piece in pieces), sealed, sealed]
    chunks = [*(chunk(reasoning="r", reasoning_details=[d]) for d in details), chunk(content="Hi")]
    _, sent = await replayed(*chunks)
    whole = claude | {"text": "Let me", "signature": "sig"}
    assert sent["reasoning_details"] == [whole, sealed, sealed] and "reasoning" not in sent
    assert (await replayed(*chunks, system="New"))[1]["reasoning_details"] == [sealed, sealed]


async def test_openrouters_comments_between_chunks_are_skipped():
    body = ": OPENROUTER PROCESSING\n\n" + stream(chunk("stop", content="Hi")).body
    assert (await CHAT.reply_to(Response(body, 200, "text/event-stream"))).message.text == "Hi"


@pytest.mark.parametrize(
    ("more", "usage"),
    [
        ({"total_tokens": 45}, Usage(1, 10, 35)),
        ({"prompt_cache_hit_tokens": 8}, Usage(1, 10, 5, 8)),
    ],
    ids=["Gemini's thinking", "DeepSeek's cache"],
)
async def test_usage_is_found_where_a_server_puts_it(more, usage):
    counts = {"prompt_tokens": 10, "completion_tokens": 5} | more
    assert (await CHAT.reply_to(stream(chunk("stop") | {"usage": counts}))).usage == usage


@pytest.mark.parametrize(
    ("reason", "finish"),
    [("repetition", "length"), ("content_filter: PROHIBITED_CONTENT", "refusal")],
)
async def test_a_servers_own_finish_reason_is_understood(reason, finish):
    assert (await CHAT.reply_to(stream(chunk(reason, content="Ha")))).finish == finish


def body(status, value):
    return Response(json.dumps(value), status)


UPSTREAM = {"code": 429, "message": "Provider returned error", "metadata": {"raw": "slow down"}}
VLLM = {"object": "error", "code": 400, "message": "This model's maximum context length is 9"}
FAILURES = {
    "Gemini fails to write a call": (
        stream(chunk("function_call_filter: MALFORMED_FUNCTION_CALL")),
        True,
        "MALFORMED_FUNCTION_CALL",
    ),
    "Gemini lists its error": (body(400, [{"error": {"message": "Bad key"}}]), False, "(Bad key)"),
    "OpenRouter quotes its upstream": (body(429, {"error": UPSTREAM}), True, "slow down"),
    "OpenRouter fails in a choice": (stream({"choices": [{"error": UPSTREAM}]}), True, "429"),
    "vLLM has a flat error": (body(400, VLLM), False, "shorten the chain"),
    "vLLM streams a flat error": (stream(VLLM), False, "shorten the chain"),
    "vLLM aborts": (stream(chunk("abort", content="Ha")), True, "gave up"),
    "DeepSeek is short": (stream(chunk("insufficient_system_resource")), True, "gave up"),
    "Ollama fails midway": (stream(chunk(content="Ha"), chunk(content="")), True, "complete"),
    "llama.cpp is blind": (error(500, "image input is not supported"), False, "takes images"),
    "OpenAI wants Responses": (error(400, "Please use /v1/responses"), False, "openai:gpt"),
}


@pytest.mark.parametrize("case", FAILURES)
async def test_a_servers_own_way_to_fail_is_understood(case):
    response, passing, said = FAILURES[case]
    failure = await failure_of(CHAT.reply_to(response))
    lasting = ChainTooLong if "shorten" in said else ModelError
    assert type(failure) is (ModelUnavailable if passing else lasting)
    assert said in str(failure)


async def test_fields_that_turn_on_a_prefill_go_only_with_one():
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    with FakeOpenAI("Hi", " so") as server:
        model = CHAT.model(server, prefill=fields)
        await model.complete(HELLO)
        await model.complete(HELLO.prefill("It is"))
    assert [fields.items() <= request.items() for request in server.requests] == [False, True]


@pytest.mark.parametrize(
    ("provider", "options", "kind", "told"),
    [
        (CHAT, {}, "json_schema", False),
        (CHAT, {"response_format": {"type": "json_object"}}, "json_object", True),
        (CHAT, {"response_format": None}, None, True),
        (DEEPSEEK, {}, "json_object", True),
        (OLLAMA, {}, "json_schema", True),
    ],
)
async def test_a_model_that_would_not_see_the_schema_is_told_it(provider, options, kind, told):
    with provider.fake('{"value": 3}') as server:
        await provider.model(server, **options).ask("How many?", int)
    (request,) = server.requests
    assert request.get("response_format", {}).get("type") == kind
    assert ("integer" in request["messages"][0]["content"]) == told


@dataclass
class Pizza:
    size: Literal["large"]


@each(OLLAMA, GEMINI)
async def test_references_are_written_out_for_servers_that_skip_them(provider):
    def order(pizza: Pizza) -> None: ...

    with provider.fake("ok") as server:
        await provider.model(server).complete(HELLO, [Tool(order)])
    schema = server.requests[0]["tools"][0]["function"]["parameters"]
    assert schema["properties"]["pizza"]["properties"]["size"]["enum"] == ["large"]
    assert "$" not in json.dumps(schema)


@pytest.mark.parametrize(
    ("setting", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        (":80", "http://127.0.0.1:80/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (' "box:1234" ', "http://box:1234/v1"),
        ("http://box", "http://box:80/v1"),
        ("https://box/ollama/", "https://box:443/ollama/v1"),
        ("::", "http://[::1]:11434/v1"),
        ("[fe80::2]:1", "http://[fe80::2]:1/v1"),
        ("ollama.com", "https://ollama.com:443/v1"),
    ],
)
def test_ollama_host_may_leave_out_any_part(setting, url):
    assert url_of_host(setting) == url


@pytest.mark.parametrize("setting", ["box:port", "box:70000", "ftp://box"])
def test_a_wrong_ollama_host_is_named(setting):
    with pytest.raises(ModelError, match="OLLAMA_HOST is not valid"):
        url_of_host(setting)


async def test_ollama_gets_nothing_that_was_meant_for_openai_or_a_proxy(monkeypatch):
    with OLLAMA.fake(Say("ok")) as server, FakeOpenAI() as other:
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: {KEY}\nX-Gateway: {KEY}")
        for name in ("OPENAI_BASE_URL", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("no_proxy", "")
        await load_model(OLLAMA.name, base_url=server.url.removesuffix("/v1")).complete(HELLO)
    assert KEY not in json.dumps(server.headers) and other.connections == 0


async def test_ollama_says_how_to_get_a_model():
    failure = await failure_of(OLLAMA.reply_to(error(404, "model 'qwen3:8b' not found")))
    assert "run `ollama pull qwen3:8b`" in str(failure)


async def answer_to(response, name=CHAT.name, **options):
    with FakeOpenAI(response) as server:
        return await load_model(name, base_url=server.url, **options).complete(HELLO, [NOW])


async def test_a_full_context_is_recognised_in_each_servers_words():
    wordings = [
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "Input is too long for requested model.",
        "Your request exceeded model token limit: 262144 (requested: 291351)",
        "the prompt is longer than the context length currently available to the model",
        "Your input exceeds the context window of this model.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Please reduce the length of the messages or completion.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "prompt token count of 9000 exceeds the limit of 8192",
        "invalid params, context window exceeds limit",
        "Input length 9000 exceeds the maximum allowed input length of 8192 tokens.",
        "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000",
        "Prompt exceeds max length",
        "Range of input length should be [1, 129024]",
        "too many tokens: total number of tokens in the prompt cannot exceed 4081",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193.",
        "Trying to keep the first 9000 tokens when context the overflows.",
        "The decoder prompt (length 5951) is longer than the maximum model length of 4096.",
    ]
    others = [(429, "Input tokens exceed the limit per minute"), (400, "max_tokens is too large")]
    errors = [*(error(400, words) for words in wordings), *(error(*other) for other in others)]
    with FakeOpenAI(*errors) as server:
        kinds = [type(await failure_of(CHAT.model(server).complete(HELLO))) for _ in errors]
    assert kinds == [ChainTooLong] * len(wordings) + [ModelUnavailable, ModelError]


@pytest.mark.parametrize(
    ("said", "seconds"),
    [
        ({"details": [{"@type": "google.rpc.RetryInfo", "retryDelay": "6s"}]}, 6),
        ({"message": "Please try again in 1m2.5s."}, 62.5),
        ({"message": "Please try again in 250ms."}, 0.25),
    ],
)
async def test_a_delay_in_the_body_is_the_retry_delay(said, seconds):
    failure = await failure_of(answer_to(Response(json.dumps([{"error": said}]), 429)))
    assert failure.retry_after == seconds


@pytest.mark.parametrize("streamed", [False, True])
async def test_what_groq_rejects_is_a_reply_to_correct_or_else_worth_a_retry(streamed):
    def rejected(code, text):
        body = {"error": {"type": "invalid_request_error", "code": code, "failed_generation": text}}
        return answer_to(stream(body) if streamed else Response(json.dumps(body), 400))

    reply = await rejected("tool_use_failed", '{"name": "now", "arguments": {"zone": 7}}')
    assert [(bool(c.id), c.name, c.args) for c in reply.message.calls] == [
        (True, "now", {"zone": 7})
    ]
    assert (await rejected("json_validate_failed", "{oops")).message.text == "{oops"
    for code in "tool_use_failed", "output_parse_failed":
        assert type(await failure_of(rejected(code, "<function=now{"))) is ModelUnavailable


async def test_without_a_finish_reason_only_usage_that_comes_last_ends_a_reply():
    usage, text = {"usage": {"prompt_tokens": 9, "completion_tokens": 5}}, chunk(content="4")
    for last in {"choices": []}, chunk(content=""):
        assert (await answer_to(stream(text, last | usage))).finish == "stop"
    assert (await answer_to(stream(text, chunk() | usage), max_tokens=5)).finish == "length"
    for running in [text | usage], [text | usage, chunk() | usage]:
        assert "before it was complete" in str(await failure_of(answer_to(stream(*running))))


async def test_mistral_gets_its_form_of_ids_and_its_order_of_roles():
    with FakeOpenAI("ok") as server:
        model = load_model("openai-chat:mistralai/Devstral-Small", base_url=server.url)
        await model.complete(FOREIGN.user("And?"))
    sent = server.requests[0]["messages"]
    assert [m["role"] for m in sent] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(sent[2]["tool_call_id"]) == 9 and sent[2]["tool_call_id"].isalnum()
