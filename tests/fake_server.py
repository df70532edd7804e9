"""What the strict fakes share: a server on loopback and on a thread, and a script of replies.

Each request takes the next reply: a string, a `Say`, or a raw `Response`. Like the real services, a
fake answers 401 to a wrong key, 404 to a wrong path and 400 to a request that breaks a rule; these
take no reply. It also answers 400 once the replies have run out. The fakes use nothing of clickpen.
"""

import json
import re
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Response:
    """Any HTTP response. After the body, "cut" drops the connection and "hang" keeps it waiting."""

    body: str
    status: int = 200
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)
    then: Literal["end", "cut", "hang"] = "end"


@dataclass(frozen=True)
class Say:
    """A reply in any protocol. It reads 10 tokens (4 from the cache, 3 into it) and writes 5.

    A call is a name, its arguments (a string goes as it is) and maybe an id. With `then`, the
    stream stops short of its ending.
    """

    text: str = ""
    calls: tuple[tuple[Any, ...], ...] = ()
    finish: Literal["stop", "length", "refusal"] = "stop"
    thinking: str = ""
    then: Literal["end", "cut", "hang"] | None = None

    @property
    def words(self) -> list[str]:
        return re.findall(r"\s+|\S+\s*", self.text)

    def made(self, prefix: str) -> list[tuple[str, str, str]]:
        """The id, name and JSON of each call."""
        return [
            (id[0] if id else f"{prefix}{n}", name, a if isinstance(a, str) else json.dumps(a))
            for n, (name, a, *id) in enumerate(self.calls)
        ]


def events(*sent: dict[str, Any], then: Literal["end", "cut", "hang"] = "end") -> Response:
    """Server-sent events, each named after its type."""
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in sent)
    return Response(body, 200, "text/event-stream", then=then)


class Refused(Exception):
    """The request breaks a rule."""


def need(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(rule)


def legal(name: str, longest: int = 64) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9_-]+", name)) and len(name) <= longest


def nodes(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """A JSON schema and all the schemas in it."""
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    inner += [*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])]
    return [schema, *(node for each in inner for node in nodes(each))]


class FakeServer:
    """The server, as a context manager. With a `key`, it refuses any other.

    Attributes:
        url: The base URL.
        requests: The body of each request so far, and `headers` and `paths` those of each.
        connections: How many connections were accepted.
        asked: Set once a request has arrived.
    """

    root, path = "/v1", ""

    def __init__(
        self, *replies: str | Say | Response, key: str | None = None, path: str | None = None
    ) -> None:
        self.paths: list[str] = []
        self.path = path or self.path
        self.requests: list[dict[str, Any]] = []
        self.headers: list[dict[str, str]] = []
        self.connections = 0
        self.asked = threading.Event()
        self.replies = deque(replies)
        self._key = key
        self._open: set[socket.socket] = set()
        self._changed = threading.Condition()

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.root}"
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

    def error(self, status: int, message: str = "no", **headers: str) -> Response:
        """An error in this protocol's form."""
        raise NotImplementedError

    def check(self, body: dict[str, Any]) -> None:
        """Raise `Refused` if the request breaks a rule."""
        raise NotImplementedError

    def render(self, say: Say, body: dict[str, Any]) -> Response:
        raise NotImplementedError

    def _answer(self, path: str, headers: dict[str, str], body: dict[str, Any]) -> Response:
        with self._changed:
            self.requests.append(body)
            self.headers.append(headers)
            self.paths.append(path)
            self.asked.set()
            if path.partition("?")[0] != self.path:
                return self.error(404, f"Invalid URL (POST {path})")
            given = headers.get("authorization", "").removeprefix("Bearer ")
            given = given or headers.get("api-key") or headers.get("x-api-key", "")
            if self._key is not None and given != self._key:
                return self.error(401, f"Incorrect API key provided: {given}")
            try:
                need(headers.get("content-type") == "application/json", "the body must be JSON")
                self.check(body)
                need(self.replies, "no reply is left")
            except (Refused, KeyError, ValueError) as problem:
                return self.error(400, str(problem))
            reply = self.replies.popleft()
            if isinstance(reply, Response):
                return reply
            return self.render(Say(reply) if isinstance(reply, str) else reply, body)


class _Server(ThreadingHTTPServer):
    daemon_threads = False  # so that closing the server waits for them
    request_queue_size = 128
    fake: FakeServer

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
