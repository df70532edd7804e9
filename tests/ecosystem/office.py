"""An MCP server that is made with the SDK, asks questions and changes its tools.

As a script, it speaks on its standard streams.
"""

import contextlib
import os
import socket
import threading
from typing import Annotated, Literal

from mcp import UrlElicitationRequiredError, types
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, MCPServer, Resolve
from pydantic import BaseModel


class Room(BaseModel):
    room: Literal["red", "blue"]


class Party(BaseModel):
    guests: int
    hours: float
    cake: bool = True


def which_room(who: str) -> Elicit[Room]:
    return Elicit(f"Which room for {who}?", Room)


def which_party() -> Elicit[Party]:
    return Elicit("What party?", Party)


def office(**options):
    server = MCPServer("office", log_level="CRITICAL", **options)
    server.booked, server.visits = [], 0

    @server.tool()
    def book(who: str, room: Annotated[ElicitationResult[Room], Resolve(which_room)]) -> str:
        if room.action != "accept":
            return f"{who}: {room.action}"
        server.booked.append((who, room.data.room))
        return f"{who}: {room.data.room}"

    @server.tool()
    def celebrate(
        who: str,
        room: Annotated[Room, Resolve(which_room)],
        party: Annotated[Party, Resolve(which_party)],
    ) -> str:
        return f"{room.room} {party.guests} {party.hours} {party.cake}"

    @server.tool()
    def pay_online() -> str:
        server.visits += 1
        if server.visits == 1:
            page = {"message": "Pay.", "url": "https://pay.example/1", "elicitation_id": "1"}
            raise UrlElicitationRequiredError([types.ElicitRequestURLParams(**page)])
        return "paid"

    @server.tool()
    def pid() -> int:
        return os.getpid()

    @server.tool()
    def whoami(ctx: Context) -> str:
        headers = ctx.request_context.request.headers
        return " ".join(headers.get(name, "-") for name in ("x-user", "x-key", "mcp-session-id"))

    @server.tool()
    async def unlock(ctx: Context) -> str:
        server.add_tool(lambda: "opened", "vault")
        await announce(ctx)
        return "unlocked"

    @server.tool()
    async def notify(ctx: Context) -> str:
        await announce(ctx)
        return "told"

    return server


async def announce(ctx):
    """Each protocol has its own notice."""
    if ctx.protocol_version >= "2026":
        await ctx.notify_tools_changed()
    else:
        await ctx.session.send_notification(types.ToolListChangedNotification(), ctx.request_id)


@contextlib.contextmanager
def listening(make):
    """Serve `make(origin)` on loopback, in a thread, and yield it with its `url` set."""
    import uvicorn

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = make(origin)
        server.url = f"{origin}/mcp"
        web = uvicorn.Server(
            uvicorn.Config(server.streamable_http_app(), log_config=None, ws="none")
        )
        thread = threading.Thread(target=web.run, args=[[listener]])
        thread.start()
        try:
            yield server
        finally:
            web.should_exit = True
            thread.join()


if __name__ == "__main__":
    office().run()
