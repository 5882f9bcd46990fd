"""How change notifications reach a client: on its session, or on a stream that it opened."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcp.server import OutgoingMiddleware
from mcp.server.connection import Connection
from mcp.server.context import CallNext, HandlerResult
from mcp.shared.subscriptions import (
    SUBSCRIPTION_ID_META_KEY,
    PromptsListChanged,
    ResourcesListChanged,
    ServerEvent,
    ToolsListChanged,
    event_to_notification,
)
from mcp.types import SubscriptionsListenRequestParams

from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Failure
from rolegate.mcp.guard.call import CallChecker, Target
from rolegate.mcp.guard.list_changes import ListChangeNotifier, Listener
from rolegate.mcp.guard.lists import Section, readable
from rolegate.mcp.guard.protocol import Context
from rolegate.mcp.guard.requesters import Requester

EVENTS: Mapping[Section, ServerEvent] = {
    "tools": ToolsListChanged(),
    "prompts": PromptsListChanged(),
    "resources": ResourcesListChanged(),
}
_LISTENER = "rolegate.listener"


def session_listener(
    changes: ListChangeNotifier, session: Connection, requester: Requester
) -> Listener:
    """It ends with the session."""

    async def notify(section: Section) -> None:
        await session.notify(f"notifications/{section}/list_changed", None)

    if _LISTENER not in session.state:
        session.state[_LISTENER] = changes.listen(requester, notify)
        session.exit_stack.callback(changes.drop, session.state[_LISTENER])
    listener: Listener = session.state[_LISTENER]
    return listener


def follow_token(session: Connection, requester: Requester) -> None:
    """A refreshed token may have other groups or scopes, and so other lists."""
    listener: Listener | None = session.state.get(_LISTENER)
    if listener and listener.requester.caller != requester.caller:
        listener.requester = replace(listener.requester, caller=requester.caller)
        listener.wake()


async def serve_listen(
    client: PolicyClient,
    changes: ListChangeNotifier,
    requester: Requester,
    ctx: Context,
    call_next: CallNext,
) -> HandlerResult:
    """The SDK's bus reaches every listener, so a change for one user is sent on the stream here."""
    params = dict(ctx.params or {})
    wanted = SubscriptionsListenRequestParams.model_validate(params, by_name=False).notifications
    acknowledged = asyncio.Event()

    async def notify(section: Section) -> None:
        await acknowledged.wait()  # which must be the stream's first message
        event = event_to_notification(EVENTS[section], {SUBSCRIPTION_ID_META_KEY: ctx.request_id})
        await ctx.session.send_notification(event, related_request_id=ctx.request_id)

    listener = changes.listen(requester, notify)
    try:
        sections = [section for section in EVENTS if getattr(wanted, f"{section}_list_changed")]
        allowed = await listener.show(requester, sections)
        if uris := wanted.resource_subscriptions:
            kept = await readable(client, allowed.requester, allowed.listed, uris)
            narrowed = {"resourceSubscriptions": [uri for uri in uris if uri in kept]}
            params["notifications"] = params["notifications"] | narrowed
        filter_updates = updates_while_readable(client, allowed.requester, acknowledged)
        return await filter_updates(replace(ctx, params=params), call_next)
    finally:
        changes.drop(listener)


def updates_while_readable(
    client: PolicyClient, requester: Requester, sent: asyncio.Event | None = None
) -> OutgoingMiddleware:
    """A subscription outlives its check, so each update is checked again."""

    async def filter_updates(message: Any, send: Any) -> HandlerResult:
        if message.method == "notifications/resources/updated":
            target = Target("resource", message.params["uri"])
            try:
                await CallChecker(client, requester.refreshed(), probe=True).check(target)
            except Failure:
                return None
        result: HandlerResult = await send(message)
        if sent is not None:
            sent.set()
        return result

    return OutgoingMiddleware(filter_updates)
