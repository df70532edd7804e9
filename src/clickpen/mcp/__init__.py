"""The Model Context Protocol, through its official SDK: a server's tools, and flows as a server."""

from clickpen.extras import needing

with needing("mcp", "MCP"):
    import mcp  # noqa: F401

from clickpen.mcp.serving import mcp_server
from clickpen.mcp.tools import MCPTools

__all__ = ["MCPTools", "mcp_server"]
