"""A small mail MCP server, guarded by rolegate. Run it with `python -m rolegate.demo`."""

from rolegate.demo.server import mail_server

__all__ = ["mail_server"]
