"""Sends change notifications to a client, on its session or on its `subscriptions/listen`."""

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
    """Returns the session's listener, creating one that lasts as long as the session."""

    async def notify(section: Section) -> None:
        await session.notify(f"notifications/{section}/list_changed", None)

    if _LISTENER not in session.state:
        session.state[_LISTENER] = changes.listen(requester, notify)
        session.exit_stack.callback(changes.drop, session.state[_LISTENER])
    listener: Listener = session.state[_LISTENER]
    return listener


def follow_token(session: Connection, requester: Requester) -> None:
    """Refreshes the session's lists if a new token has changed the caller's groups or scopes."""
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
    """Serves `subscriptions/listen`, adding this caller's list changes to the stream.

    They cannot go on the SDK's notification bus, which broadcasts to every listener.
    """
    params = dict(ctx.params or {})
    wanted = SubscriptionsListenRequestParams.model_validate(params, by_name=False).notifications
    acknowledged = asyncio.Event()

    async def notify(section: Section) -> None:
        await acknowledged.wait()  # the acknowledgement must be the first message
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
    """Returns middleware that drops a resource's updates once the caller may not read it."""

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
