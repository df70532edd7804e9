"""A strict fake of Anthropic's Messages. `fake_server` says how to script it.

It signs each thinking block over the system prompt, the set of tools, all earlier turns and the
blocks before it, less cache marks, and verifies each one that comes back.
"""

import hashlib
import json
import re
from itertools import pairwise
from typing import Any

from tests.fake_server import FakeServer, Response, Say, events, legal, need, nodes

USAGE = {"input_tokens": 3, "cache_creation_input_tokens": 3, "cache_read_input_tokens": 4}
START = {"type": "message_start", "message": {"content": [], "usage": USAGE | {"output_tokens": 1}}}

_KEYWORDS = {"$defs", "$ref", "additionalProperties", "anyOf", "const", "description", "enum"}
_KEYWORDS |= {"format", "items", "properties", "required", "title", "type"}
_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


def block(index: int, start: dict[str, Any], *deltas: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def text(index: int, *words: str) -> list[dict[str, Any]]:
    deltas = ({"type": "text_delta", "text": word} for word in words)
    return block(index, {"type": "text", "text": "", "citations": None}, *deltas)


def ending(reason: str, **more: Any) -> list[dict[str, Any]]:
    usage = {"output_tokens": 5, "input_tokens": None}
    delta = {"type": "message_delta", "delta": {"stop_reason": reason, **more}, "usage": usage}
    return [delta, {"type": "message_stop"}]


def _unmarked(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{k: v for k, v in each.items() if k != "cache_control"} for each in blocks]


def _signature(body: dict[str, Any], turns: int, earlier: list[Any], thinking: str) -> str:
    tools = {tool["name"]: tool for tool in _unmarked(body.get("tools", []))}
    history = [[turn["role"], _unmarked(turn["content"])] for turn in body["messages"][:turns]]
    covered = [_unmarked(body.get("system", [])), tools, history, _unmarked(earlier), thinking]
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


class FakeAnthropic(FakeServer):
    root, path = "", "/v1/messages"

    def error(self, status: int, message: str = "no", **headers: str) -> Response:
        error = {"type": _TYPES.get(status, "api_error"), "message": message}
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return Response(json.dumps({"type": "error", "error": error}), status, headers=headers)

    def check(self, body: dict[str, Any]) -> None:
        turns, tools = body["messages"], body.get("tools", [])
        need(body["max_tokens"] and turns, "max_tokens and messages are required")
        need(body.get("stream"), "a reply this long must be streamed")
        need("cache_control" not in body, "cache_control: extra inputs are not permitted")
        need(json.dumps(body).count('"cache_control"') <= 4, "too many cache marks")
        need(tools or "tool_choice" not in body, "tool_choice needs tools")
        self._check_choice(body.get("tool_choice", {"type": "auto"}), tools, body.get("model", ""))
        for tool in tools:  # A hosted tool has a type in place of a schema.
            need(legal(tool["name"], 128), "bad tool name")
            need(tool.get("type") or tool["input_schema"]["type"], "bad tool")
            for name in tool.get("input_schema", {}).get("properties", ()):
                need(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), "bad property key")
        need(all(each["text"].strip() for each in body.get("system", [])), "empty system block")
        if form := body.get("output_config", {}).get("format"):
            need("-4-2025" not in body.get("model", ""), "this model has no output format")
            self._check_schema(form["schema"])
        need(turns[0]["role"] == "user", "the first turn must be the user's")
        need(all(a["role"] != b["role"] for a, b in pairwise(turns)), "roles must alternate")
        ids, waiting = set(), set()
        for number, turn in enumerate(turns):
            blocks = turn["content"]
            need(blocks and "thinking" not in blocks[-1]["type"], "a turn must end in content")
            results = {each.get("tool_use_id") for each in blocks[: len(waiting)]}
            need(results == waiting, "each call needs its result first in the next turn")
            answered, waiting = len(waiting), set()
            for at, each in enumerate(blocks):
                match each:
                    case {"type": "text"}:
                        need(each["text"].strip(), "text blocks must not be empty")
                    case {"type": "tool_result"}:
                        need(at < answered, "a result has no call")
                        self._check_result(each)
                        need("content" in each or not each.get("is_error"), "an error needs text")
                    case {"type": "tool_use"}:
                        need(tools, "earlier calls need tools to be defined")
                        need(legal(each["id"]) and each["id"] not in ids, "bad call id")
                        need(legal(each["name"]) and isinstance(each["input"], dict), "bad call")
                        ids.add(each["id"])
                        waiting.add(each["id"])
                    case {"type": "server_tool_use"}:
                        ids.add(each["id"])
                    case {"type": "web_search_tool_result"}:
                        need(each["tool_use_id"] in ids, "a search result has no call")
                    case {"type": "thinking"}:
                        signature = _signature(body, number, blocks[:at], each["thinking"])
                        need(each["signature"] == signature, "invalid signature in thinking")
                    case {"type": "redacted_thinking"}:
                        need(each["data"] == _signature(body, number, blocks[:at], ""), "bad data")
        need(not waiting, "each call needs its result")
        if turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1]).get("text"):
            need("-4-5" in body.get("model", ""), "this model does not support prefill")
            need(last["text"] == last["text"].rstrip(), "a prefill cannot end in whitespace")

    def _check_choice(self, choice: Any, tools: list[dict[str, Any]], model: str) -> None:
        need(isinstance(choice, dict), "tool_choice: input should be an object")
        need(choice["type"] in ("auto", "none") or "-4-" in model, "tool_choice cannot force here")
        need(
            choice["type"] != "tool" or choice["name"] in (t["name"] for t in tools), "no such tool"
        )

    def _check_result(self, result: dict[str, Any]) -> None:
        content = result.get("content", "x")
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "text":
                need(part["text"].strip(), "text must not be empty")
            else:
                need(part["type"] in ("image", "document") and part["source"], "bad content")
                need(not result.get("is_error"), "an error's content must all be text")

    def _check_schema(self, schema: dict[str, Any]) -> None:
        for node in nodes(schema):
            need(node.keys() <= _KEYWORDS, f"not supported: {node.keys() - _KEYWORDS}")
            need(node.keys() & {"type", "anyOf", "$ref"}, "a schema must have a type")
            closed = node.get("additionalProperties") is False
            need(closed or node.get("type") != "object", "objects must be closed")
        for name, defined in schema.get("$defs", {}).items():
            need(f'"#/$defs/{name}"' not in json.dumps(defined), "recursion is not supported")

    def render(self, say: Say, body: dict[str, Any]) -> Response:
        """With `thinking`, it thinks first, and again in a redacted block before its calls."""
        sent, blocks, turns = [START, {"type": "ping"}], [], len(body["messages"])
        if say.thinking:
            signature = _signature(body, turns, [], say.thinking)
            pieces = (say.thinking[:2], say.thinking[2:])
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces]
            deltas.append({"type": "signature_delta", "signature": signature})
            sent += block(0, {"type": "thinking", "thinking": "", "signature": ""}, *deltas)
            blocks.append({"type": "thinking", "thinking": say.thinking, "signature": signature})
        if say.text and say.finish != "refusal":
            sent += text(len(blocks), *say.words)
            blocks.append({"type": "text", "text": say.text})
        if say.thinking and say.calls:
            hidden = {"type": "redacted_thinking", "data": _signature(body, turns, blocks, "")}
            sent += block(len(blocks), hidden)
            blocks.append(hidden)
        for index, (id, name, arguments) in enumerate(say.made("fake_"), len(blocks)):
            pieces = ("", arguments[:5], arguments[5:])
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            sent += block(index, {"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas)
        if say.then:
            return events(*sent, then=say.then)
        if say.finish == "refusal":
            return events(*sent, *ending("refusal", stop_details={"explanation": say.text}))
        reason = "max_tokens" if say.finish == "length" else "tool_use" if say.calls else "end_turn"
        return events(*sent, *ending(reason))
