"""An MCP server on stdio with the workload's tools, which do nothing.

python -m tests.bench.mcp_server [POLICIES USER WORKSPACE]
"""

import sys

from mcp.server.mcpserver import MCPServer

from tests.bench.workload import TOOLS


async def tool(mailbox: str = "") -> str:
    return f"done {mailbox}"


def main(policies=None, user=None, workspace=None):
    server = MCPServer("tools", log_level="ERROR")
    for name in TOOLS:
        server.add_tool(tool, name)
    if policies:
        # Imported late, so that the unguarded server holds nothing of rolegate.
        from rolegate.embedded import AsyncEngine
        from rolegate.mcp import protect

        protect(server, AsyncEngine(policies), user=user, workspace=workspace, pinned=True)
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
