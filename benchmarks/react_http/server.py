"""The mock. It keeps no state, so a contender gets on only if it sends the whole history."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks.react.trial import WIDTH, calls

_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}


@contextmanager
def serving(turns: int) -> Iterator[str]:
    """Gives the base URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = -1  # so that a response is one write

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            kind, body = _response(request, turns)
            self.send_response_only(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def _response(request: Any, turns: int) -> tuple[str, str]:
    if request["tools"][0]["function"]["name"] != "add":
        raise AssertionError("the request does not offer the tool")
    results = [each for each in request["messages"] if each["role"] == "tool"]
    turn = len(results) // WIDTH
    head = {"id": f"chatcmpl-{turn}", "created": 1700000000, "model": request["model"]}
    asks = [
        {"id": id, "type": "function", "function": {"name": "add", "arguments": json.dumps(given)}}
        for id, given in (calls(turn) if turn < turns else ())
    ]
    text, reason = (None, "tool_calls") if asks else (f"done {results[-1]['content']}", "stop")
    if not request.get("stream"):
        message = {"role": "assistant", "content": text} | ({"tool_calls": asks} if asks else {})
        choice = {"index": 0, "message": message, "finish_reason": reason}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": _USAGE}
        return "application/json", json.dumps(whole)
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": text}]
    deltas += [{"tool_calls": [ask | {"index": index}]} for index, ask in enumerate(asks)]
    choices: list[Any] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reason})
    head["object"] = "chat.completion.chunk"
    chunks = [head | {"choices": [choice]} for choice in choices]
    chunks.append(head | {"choices": [], "usage": _USAGE})
    events = [*map(json.dumps, chunks), "[DONE]"]
    return "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
