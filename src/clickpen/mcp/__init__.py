"""The Model Context Protocol, through its official SDK: a server's tools, and flows as a server."""

from importlib.util import find_spec

if find_spec("mcp") is None:
    raise ModuleNotFoundError(
        "MCP needs the 'mcp' extra: run pip install \".[mcp]\" in your clone of clickpen",
        name="mcp",
    )

from clickpen.mcp.serving import mcp_server
from clickpen.mcp.tools import MCPTools

__all__ = ["MCPTools", "mcp_server"]
