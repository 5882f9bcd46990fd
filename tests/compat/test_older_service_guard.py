"""Today's guard makes up for what a released service does not check."""

import pytest

from rolegate.client import AsyncClient
from tests.compat.commits import FIRST
from tests.mcp.office import Office
from tests.mcp.support import NEW, connect, refusal, text
from tests.support.rpc import SUPPORT


@pytest.mark.anyio
async def test_a_sender_in_two_spellings_is_refused(commit, serve_released):
    words = "two spellings" if commit == FIRST else "could be mistaken"  # the guard's, or its own
    async with (
        AsyncClient(serve_released().address, timeout=20) as gate,
        connect(Office("mcp", gate).low, NEW) as client,
    ):
        for twin in ("From", "ｆrom"):
            refused = await client.call_tool("sendEmail", SUPPORT | {twin: "olga@acme.example"})
            assert words in refusal(refused)["message"]
        assert (
            text(await client.call_tool("sendEmail", SUPPORT | {"a": 1, "A": 2})) == "mina in acme"
        )
