"""A strict fake of Responses, which stores nothing. `fake_server` says how to script it."""

import json
from itertools import pairwise
from typing import Any

from tests.fake_openai import check_format, error
from tests.fake_server import FakeServer, Response, Say, events, legal, need

USAGE = {
    "input_tokens": 10,
    "output_tokens": 5,
    "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
    "output_tokens_details": {"reasoning_tokens": 2},
}
_PARTS = {"input_text": "text", "input_image": "detail", "input_file": "type"}


def message(text: str, **more: Any) -> dict[str, Any]:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": "assistant", "content": [part], **more}


def done(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "response.output_item.done", "item": item}


def delta(text: str) -> dict[str, Any]:
    return {"type": "response.output_text.delta", "delta": text}


def ending(reason: str | None = None, **more: Any) -> dict[str, Any]:
    status = "incomplete" if reason else "completed"
    response = {"status": status, "incomplete_details": reason and {"reason": reason}}
    return {"type": f"response.{status}", "response": response | {"usage": USAGE} | more}


class FakeResponses(FakeServer):
    path = "/v1/responses"

    def __init__(self, *replies: Any, **settings: Any) -> None:
        super().__init__(*replies, **settings)
        self._before: dict[str, str] = {}  # This maps an item's id to its reasoning's id.
        self._encrypted: dict[str, tuple[str, str]] = {}

    def error(self, status: int, message: str = "no", **headers: str) -> Response:
        return error(status, message, **headers)

    def check(self, body: dict[str, Any]) -> None:
        need(body["model"] and body["input"], "model and input are required")
        need("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
        for tool in (tool for tool in body.get("tools", []) if tool["type"] == "function"):
            need(legal(tool["name"]) and tool["parameters"], "a tool's definition is flat")
            if tool.get("strict", True):
                check_format({"name": "tool", "schema": tool["parameters"], "strict": True})
        if form := body.get("text", {}).get("format"):
            check_format(form)
        called, waiting = set(), set()
        for previous, item in pairwise([{}, *body["input"], {"type": "end"}]):
            wanted = self._before.get(item.get("id", ""))
            need(wanted in (None, previous.get("id")), "an item came without its reasoning")
            need(wanted or previous.get("type") != "reasoning", "reasoning lacks its next item")
            if item["type"] == "reasoning":
                given = item.get("encrypted_content"), body["model"]
                need(given == self._encrypted.get(item["id"]), "reasoning cannot be decrypted")
                need(isinstance(item["summary"], list), "summary is required")
            elif item["type"] == "function_call":
                need(item["call_id"] not in called and len(item["call_id"]) <= 64, "bad call_id")
                need(legal(item["name"]) and json.loads(item["arguments"]) is not None, "bad call")
                called.add(item["call_id"])
                waiting.add(item["call_id"])
            elif item["type"] == "function_call_output":
                need(item["call_id"] in waiting, "no call was found for an output")
                waiting.remove(item["call_id"])
                parts = [] if isinstance(item["output"], str) else item["output"]
                need(all(_PARTS[p["type"]] in p for p in parts), "invalid output")
            elif item["type"] == "web_search_call":
                need(item["id"] and item["action"] and item["status"], "invalid search")
            elif item.get("role") == "user":
                need(all(_PARTS[p["type"]] in p for p in item["content"]), "invalid content")
            elif item["type"] != "end" and not isinstance(item["content"], str):
                need(item["id"] and item["status"], "an output message has an id and a status")
                need(all(p["type"] == "output_text" for p in item["content"]), "invalid content")
        need(not waiting, f"no output was found for {waiting}")

    def render(self, say: Say, body: dict[str, Any]) -> Response:
        n, items = len(self.requests), list[dict[str, Any]]()
        if say.finish == "refusal":
            part = {"type": "refusal", "refusal": say.text}
            items.append(message("", id=f"msg_{n}", content=[part]))
        elif say.text:
            phase = {"phase": "commentary" if say.calls else "final_answer"} if say.thinking else {}
            items.append(message(say.text, id=f"msg_{n}", status="completed", **phase))
        for index, (id, name, arguments) in enumerate(say.made("fake_")):
            call = {"call_id": id, "name": name, "arguments": arguments, "status": "completed"}
            items.append({"type": "function_call", "id": f"fc_{n}_{index}", **call})
        if say.thinking:
            self._before |= {item["id"]: f"rs_{n}" for item in items[:1]}
            self._encrypted[f"rs_{n}"] = say.thinking, body["model"]
            reasoning = {"id": f"rs_{n}", "summary": [], "encrypted_content": say.thinking}
            items.insert(0, {"type": "reasoning", "content": None, **reasoning})
        sent: list[dict[str, Any]] = [{"type": "response.created", "response": {}}]
        for item in items:
            partial = {"content": [], "arguments": "", "encrypted_content": "part"}
            begun = {name: partial.get(name, value) for name, value in item.items()}
            sent.append({"type": "response.output_item.added", "item": begun})
            if item["type"] == "message":
                kind = f"response.{item['content'][0]['type']}.delta"
                sent += [{"type": kind, "item_id": item["id"], "delta": w} for w in say.words]
            if item["type"] == "reasoning":
                kind = "response.reasoning_summary_text.delta"
                pieces = say.thinking[:2], say.thinking[2:]
                sent += [{"type": kind, "summary_index": 0, "delta": piece} for piece in pieces]
            sent.append(done(item))
        if say.then:
            return events(*sent, then=say.then)
        reason = "max_output_tokens" if say.finish == "length" else None
        return events(*sent, ending(reason, output=items))
