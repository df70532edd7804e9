"""The Model Context Protocol, through its official SDK: use a server's tools, or serve flows."""

from clickpen.extras import requires_extra

with requires_extra("mcp", "MCP"):
    import mcp  # noqa: F401

from clickpen.mcp.server import mcp_server
from clickpen.mcp.tools import MCPTools

__all__ = ["MCPTools", "mcp_server"]
