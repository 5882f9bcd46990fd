"""Guards an MCP server that is built on the official SDK or on FastMCP. Start with `protect`."""

from rolegate.mcp._failures import Refused
from rolegate.mcp._tokens import TokenVerifier
from rolegate.mcp.guard.call import Call, current_call
from rolegate.mcp.guard.protect import protect

__all__ = ["Call", "Refused", "TokenVerifier", "current_call", "protect"]
