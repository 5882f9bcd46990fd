"""OAuth for an MCP server, with a consent page and a Connected apps page."""

from rolegate.mcp.oauth._server import AuthorizationServer
from rolegate.mcp.oauth._urls import Resource

__all__ = ["AuthorizationServer", "Resource"]
