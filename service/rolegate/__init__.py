"""An authorization service for MCP servers.

The public names are those in the `__all__` of `rolegate.client` and `rolegate.mcp` (and its
adapters), and the generated `rolegate.v1`. Everything else may change in any release.
"""
