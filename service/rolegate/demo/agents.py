"""The team's agents, whose calls wait for approval.

An approval counts only for the caller who asked, so a visitor's own app cannot repeat these calls.
"""

from dataclasses import dataclass
from pathlib import Path

from mcp import Client
from mcp.types import TextContent

from rolegate.client.interface import PolicyClient
from rolegate.demo.server import mail_server
from rolegate.demo.team import WORKSPACE

_CALLS: dict[str, tuple[str, dict[str, object]]] = {
    "sam": (
        "sendVoucher",
        {"from": "support@acme.example", "to": "ana@customer.example", "amount": 120},
    ),
    "lena": (
        "sendCampaign",
        {
            "from": "news@acme.example",
            "audience": "customers/europe",
            "subject": "Free delivery until Sunday",
            "body": "Order by Sunday, and we deliver for free.\n\nLena, at Acme",
        },
    ),
}


@dataclass(frozen=True, slots=True)
class Answer:
    user: str
    tool: str
    refusal: str  # empty if the call ran


class Agents:
    """MCP clients in this process. Each has a server that acts as its person, so needs no key."""

    def __init__(self, client: PolicyClient, maildir: Path) -> None:
        self.answers: list[Answer] = []  # the latest
        self._servers = {
            user: mail_server(client, maildir, user=user, workspace=WORKSPACE, offers=True)
            for user in _CALLS
        }

    async def call(self) -> None:
        """Makes each call. An approved one runs, and one that has run or expired waits anew."""
        self.answers = [await self._call_as(user) for user in _CALLS]

    async def _call_as(self, user: str) -> Answer:
        tool, arguments = _CALLS[user]
        async with Client(self._servers[user]) as agent:
            result = await agent.call_tool(tool, arguments)
        said = " ".join(part.text for part in result.content if isinstance(part, TextContent))
        return Answer(user, tool, said if result.is_error else "")
