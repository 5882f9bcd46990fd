"""Tells the decision log what became of a call, where no check has said so."""

from typing import Any

from rolegate.client import Caller, InvalidRequest, RolegateError
from rolegate.client.interface import PolicyClient
from rolegate.mcp._throttle import ThrottledLog

ALLOWED = "allowed"

_log = ThrottledLog()


def as_probe(client: PolicyClient) -> dict[str, Any]:
    """The keywords that keep a check out of the log."""
    return {"probe": True} if _keeps_log(client) else {}


async def report(
    client: PolicyClient, caller: Caller, workspace: str, name: str, outcome: str, **details: Any
) -> None:
    """It never fails, since the call has its answer either way."""
    if not _keeps_log(client):
        return
    try:
        await client.report_outcome(caller, workspace, name, outcome, **details)
    except InvalidRequest:  # such as a workspace that is no valid name
        pass
    except RolegateError as error:
        _log.warn("outcome", f"the decision log was not told what became of a call: {error}")


def _keeps_log(client: object) -> bool:
    """A client class of the user's own need not."""
    return hasattr(client, "report_outcome")
