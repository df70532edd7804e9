"""Strict fakes of Chat Completions: OpenAI's, and those of servers that have rules of their own.

    with FakeOpenAI(calls(("calculator", {"expression": "2 + 2"})), "It is 4.") as server:
        model = load_model("openai-chat:fake", base_url=server.url)   # or --base-url, in a process
        ...
        assert server.requests[1]["messages"][-1]["content"] == "4"

`fake_server` says how they are scripted. `calls`, `stream`, `error` and `HANG` make raw replies.
"""

import json
from typing import Any, Literal

from tests.fake_server import FakeServer, Response, Say, legal, need, nodes

USAGE = {
    "prompt_tokens": 10,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
}


def chunk(finish: str | None = None, **delta: Any) -> dict[str, Any]:
    """One chunk for `stream`: `chunk(content="Hi")`, `chunk("stop")`."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def stream(*chunks: Any, then: Literal["end", "cut", "hang"] = "end") -> Response:
    """These chunks as server-sent events."""
    events = [*map(json.dumps, chunks), *(["[DONE]"] if then == "end" else [])]
    return Response("".join(f"data: {e}\n\n" for e in events), 200, "text/event-stream", then=then)


def calls(*wanted: tuple[str, dict[str, Any] | str]) -> Response:
    """A reply that calls tools, each a name and its arguments (a string goes as it is)."""
    return FakeOpenAI().render(Say(calls=wanted), {})


def error(status: int, message: str = "no", code: str | None = None, **headers: str) -> Response:
    """An error in OpenAI's form: `error(429, retry_after="2")`."""
    body = json.dumps({"error": {"message": message, "code": code}})
    return Response(body, status, headers={k.replace("_", "-"): v for k, v in headers.items()})


HANG = stream(then="hang")
"""A reply that never comes."""


def check_format(form: dict[str, Any]) -> None:
    """OpenAI's rules for the schema of a reply."""
    need(legal(form["name"]), "the schema's name is invalid")
    need(form["schema"].get("type") == "object", "the schema's root must be an object")
    for node in nodes(form["schema"]) if form.get("strict") else ():
        need(not node.keys() & {"allOf", "default", "oneOf", "prefixItems"}, "not permitted")
        need(node.keys() & {"type", "anyOf", "$ref"}, "a schema must have a type")
        need("$ref" not in node or len(node) == 1, "$ref cannot have keywords")
        if node.get("type") == "object":
            need(node.get("additionalProperties") is False, "additionalProperties must be false")
            need(set(node["required"]) == set(node["properties"]), "all must be required")


class FakeOpenAI(FakeServer):
    path = "/v1/chat/completions"
    parts = ("text", "image_url", "file")
    on_message: tuple[str, ...] = ()  # more fields that it takes
    on_call: tuple[str, ...] = ()

    def error(self, status: int, message: str = "no", **headers: str) -> Response:
        return error(status, message, "invalid_api_key" if status == 401 else None, **headers)

    def check(self, body: dict[str, Any]) -> None:
        need(body["model"] and body["messages"], "model and messages are required")
        need(body.get("tools") != [], "tools must not be empty")
        choices = {"tool_choice", "parallel_tool_calls"} & body.keys()
        need("tools" in body or not choices, f"{choices} are only allowed with tools")
        need(all(legal(t["function"]["name"]) for t in body.get("tools", [])), "bad tool name")
        if form := body.get("response_format"):
            self.check_format(form, body)
        waiting: list[str] = []
        for message in body["messages"]:
            known = {"role", "content", "tool_calls", "tool_call_id", *self.on_message}
            need(message.keys() <= known, f"unknown fields: {message.keys() - known}")
            if message["role"] == "user" and isinstance(message["content"], list):
                need(all(p["type"] in self.parts for p in message["content"]), "invalid content")
            else:
                said = isinstance(message.get("content"), str)
                need(said or message.get("tool_calls"), "a message needs content or tool_calls")
            if message["role"] == "tool":
                need(message["tool_call_id"] in waiting, "a tool message must answer a call")
                waiting.remove(message["tool_call_id"])
                continue
            need(not waiting, f"these calls have no tool message: {waiting}")
            need(message.get("tool_calls") != [], "tool_calls must not be empty")
            for call in message.get("tool_calls", []):
                need(call.keys() <= {"id", "type", "function", *self.on_call}, "unknown fields")
                need(0 < len(call["id"]) <= 40 and call["id"] not in waiting, "bad call id")
                need(legal(call["function"]["name"]), "bad name in a call")
                need(isinstance(json.loads(call["function"]["arguments"]), dict), "bad arguments")
                waiting.append(call["id"])
        need(not waiting, f"these calls have no tool message: {waiting}")

    def check_format(self, form: dict[str, Any], body: dict[str, Any]) -> None:
        if form["type"] == "json_object":
            need("json" in json.dumps(body["messages"]).lower(), "the prompt must mention JSON")
        else:
            check_format(form["json_schema"])

    def thought(self, say: Say) -> list[dict[str, Any]]:
        return []

    def signed(self, index: int) -> list[dict[str, Any]]:
        return []

    def render(self, say: Say, body: dict[str, Any]) -> Response:
        kind = "refusal" if say.finish == "refusal" else "content"
        chunks = [*self.thought(say), *(chunk(**{kind: word}) for word in say.words)]
        for index, (id, name, text) in enumerate(say.made("fake_")):
            opening = {"id": id, "type": "function", "function": {"name": name}}
            pieces = [{"function": {"arguments": piece}} for piece in (text[:5], text[5:])]
            chunks += [chunk(tool_calls=[{"index": index, **part}]) for part in (opening, *pieces)]
            chunks += self.signed(index)
        if say.then:
            return stream(*chunks, then=say.then)
        finish = "length" if say.finish == "length" else "tool_calls" if say.calls else "stop"
        return stream(*chunks, chunk(finish), {"choices": [], "usage": USAGE})


class FakeOllama(FakeOpenAI):
    parts = ("text", "image_url")
    on_message = ("reasoning",)

    def check_format(self, form: dict[str, Any], body: dict[str, Any]) -> None:
        need(form["json_schema"]["schema"], "a schema is required")

    def thought(self, say: Say) -> list[dict[str, Any]]:
        return [chunk(content="", reasoning=say.thinking)] if say.thinking else []


class FakeDeepSeek(FakeOpenAI):
    on_message = ("reasoning_content",)

    def check(self, body: dict[str, Any]) -> None:
        super().check(body)
        for message in body["messages"]:
            returned = "reasoning_content" in message or "tool_calls" not in message
            need(returned, "reasoning_content must be passed back")

    def check_format(self, form: dict[str, Any], body: dict[str, Any]) -> None:
        need(form["type"] == "json_object", "this type of response_format is unavailable")
        super().check_format(form, body)

    def thought(self, say: Say) -> list[dict[str, Any]]:
        return [chunk(reasoning_content=piece) for piece in (say.thinking[:2], say.thinking[2:])]


class FakeGemini(FakeOpenAI):
    on_call = ("extra_content",)

    def check(self, body: dict[str, Any]) -> None:
        super().check(body)
        for first in (m["tool_calls"][0] for m in body["messages"] if "tool_calls" in m):
            signature = first["extra_content"]["google"]["thought_signature"]
            need(signature in ("c2ln", "skip_thought_signature_validator"), "bad signature")

    def signed(self, index: int) -> list[dict[str, Any]]:
        signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
        return [] if index else [chunk(tool_calls=[signature])]
