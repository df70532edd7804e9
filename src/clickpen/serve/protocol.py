"""Uvicorn's HTTP/1.1 protocol, with the deadlines that it lacks. Only `clickpen serve` uses it.

Without them, a client that stalls holds its socket for ever. A body's deadline is in the app.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_SECONDS = 30.0  # for a request's line and headers
WRITE_SECONDS = 60.0  # for a client to take any of what waits for it

_HEAD_TIMEOUT = (
    b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"error":{"type":"RequestTimeout","message":"the headers did not arrive in %g s"}}'
)


class DeadlineProtocol(H11Protocol):
    _head_timer: asyncio.TimerHandle
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any byte that the socket does not take pauses it.
        self._head_timer = self.loop.call_later(HEAD_SECONDS, self._check_head)

    def on_response_complete(self) -> None:
        self._head_timer.cancel()
        if self in self.connections:
            self._head_timer = self.loop.call_later(HEAD_SECONDS, self._check_head)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        if self._write_timer:
            self._write_timer.cancel()
        super().connection_lost(exc)

    def _check_head(self) -> None:
        if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
            return
        if not (self.cycle and self.cycle.more_body):  # If so, that request has its response.
            self.transport.write(_HEAD_TIMEOUT % HEAD_SECONDS)
        self.transport.close()

    def _watch_writing(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._write_timer = self.loop.call_later(WRITE_SECONDS, self._check_writing, unsent)

    def _check_writing(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() == unsent_before:
            self.transport.abort()
        else:
            self._watch_writing()
