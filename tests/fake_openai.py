"""A strict fake of Chat Completions, on loopback and on a thread.

    with FakeOpenAI(calls(("calculator", {"expression": "2 + 2"})), "It is 4.") as server:
        model = load_model("openai-chat:fake", base_url=server.url)   # or --base-url, in a process
        ...
        assert server.requests[1]["messages"][-1]["content"] == "4"

Each request takes the next reply: a string (streamed word by word), or what `calls`, `stream`,
`error`, `Response` or `HANG` makes. Like the real service, the fake answers 401 to a wrong key, 404
to a wrong path and 400 to a history or tool list that is not sendable; these take no reply. It
also answers 400 once the replies have run out.
"""

import json
import re
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

USAGE = {
    "prompt_tokens": 10,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 4},
}


@dataclass(frozen=True)
class Response:
    """Any HTTP response. After the body, "cut" drops the connection and "hang" keeps it waiting."""

    body: str
    status: int = 200
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)
    then: Literal["end", "cut", "hang"] = "end"


def chunk(finish: str | None = None, **delta: Any) -> dict[str, Any]:
    """One chunk for `stream`: `chunk(content="Hi")`, `chunk("stop")`."""
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def stream(*chunks: Any, then: Literal["end", "cut", "hang"] = "end") -> Response:
    """These chunks as server-sent events."""
    events = [*map(json.dumps, chunks), *(["[DONE]"] if then == "end" else [])]
    return Response("".join(f"data: {e}\n\n" for e in events), 200, "text/event-stream", then=then)


def calls(*wanted: tuple[str, dict[str, Any] | str]) -> Response:
    """A reply that calls tools, each a name and its arguments (a string goes as it is)."""
    chunks = []
    for index, (name, arguments) in enumerate(wanted):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        opening = {"id": f"fake_{index}", "type": "function", "function": {"name": name}}
        pieces = [{"function": {"arguments": piece}} for piece in (text[:5], text[5:])]
        chunks += [chunk(tool_calls=[{"index": index, **part}]) for part in (opening, *pieces)]
    return stream(*chunks, chunk("tool_calls"), {"choices": [], "usage": USAGE})


def error(status: int, message: str = "no", code: str | None = None, **headers: str) -> Response:
    """An error in OpenAI's form: `error(429, retry_after="2")`."""
    body = json.dumps({"error": {"message": message, "code": code}})
    return Response(body, status, headers={k.replace("_", "-"): v for k, v in headers.items()})


HANG = stream(then="hang")
"""A reply that never comes."""


class FakeOpenAI:
    """The server, as a context manager. With a `key`, it refuses any other.

    Attributes:
        url: The base URL.
        requests: The body of each request so far, and `headers` the headers of each.
        connections: How many connections were accepted.
        asked: Set once a request has arrived.
    """

    def __init__(self, *replies: str | Response, key: str | None = None) -> None:
        self.requests: list[dict[str, Any]] = []
        self.headers: list[dict[str, str]] = []
        self.connections = 0
        self.asked = threading.Event()
        self._replies = deque(replies)
        self._key = key
        self._open: set[socket.socket] = set()
        self._changed = threading.Condition()

    def __enter__(self) -> "FakeOpenAI":
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._thread.join()
        with self._changed:
            for connection in self._open:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()

    def disconnected(self) -> bool:
        """Wait, for up to 10 seconds, until the clients have closed every connection."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._open, timeout=10)

    def _answer(self, path: str, headers: dict[str, str], body: dict[str, Any]) -> Response:
        with self._changed:
            self.requests.append(body)
            self.headers.append(headers)
            self.asked.set()
            if path.partition("?")[0] != "/v1/chat/completions":
                return error(404, f"Invalid URL (POST {path})")
            given = headers.get("authorization", "").removeprefix("Bearer ")
            if self._key is not None and given != self._key:
                return error(401, f"Incorrect API key provided: {given}", "invalid_api_key")
            if headers.get("content-type") != "application/json":
                return error(400, "the body must be sent as application/json")
            if problem := _problem(body):
                return error(400, problem)
            reply = self._replies.popleft() if self._replies else error(400, "no reply is left")
        if isinstance(reply, Response):
            return reply
        words = [chunk(content=word) for word in re.findall(r"\s+|\S+\s*", reply)]
        return stream(*words, chunk("stop"), {"choices": [], "usage": USAGE})


def _problem(body: dict[str, Any]) -> str | None:
    if not body.get("model") or not body.get("messages"):
        return "model and messages are required"
    if body.get("tools") == []:
        return "tools must not be empty"
    if "tools" not in body and {"tool_choice", "parallel_tool_calls"} & body.keys():
        return "tool_choice and parallel_tool_calls are only allowed with tools"
    for tool in body.get("tools", []):
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool["function"]["name"]):
            return "a tool's name is invalid"
    waiting: list[str] = []
    for message in body["messages"]:
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            return "a message needs content or tool_calls"
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a tool message must answer a preceding call"
            waiting.remove(message["tool_call_id"])
            continue
        if waiting:
            break
        if message.get("tool_calls") == []:
            return "tool_calls must not be empty"
        for call in message.get("tool_calls", []):
            if not call["id"] or call["id"] in waiting:
                return "each call needs an id of its own"
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return "a call's arguments are not JSON"
            waiting.append(call["id"])
    return f"these calls have no tool message: {waiting}" if waiting else None


class _Server(ThreadingHTTPServer):
    daemon_threads = False  # so that closing the server waits for them
    request_queue_size = 128
    fake: FakeOpenAI

    def process_request(self, request: Any, client_address: Any) -> None:
        with self.fake._changed:
            self.fake.connections += 1
            self.fake._open.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self.fake._changed:
            super().shutdown_request(request)
            self.fake._open.discard(request)
            self.fake._changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.fake._answer(self.path, headers, body)
        self.send_response(response.status)
        framing = {"Content-Type": response.content_type, "Transfer-Encoding": "chunked"}
        for name, value in (framing | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        data = response.body.encode()
        ending = b"0\r\n\r\n" if response.then == "end" else b""
        self.wfile.write((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + ending)
        if response.then == "hang":
            self.rfile.read()
        self.close_connection |= response.then != "end"

    def log_message(self, *_: Any) -> None:
        pass
