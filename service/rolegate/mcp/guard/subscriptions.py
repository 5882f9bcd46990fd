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
from rolegate.mcp.guard.actors import Actor, Context
from rolegate.mcp.guard.call import RequestScope, Target
from rolegate.mcp.guard.changes import ListChanges, Listener
from rolegate.mcp.guard.lists import Section, readable

EVENTS: Mapping[Section, ServerEvent] = {
    "tools": ToolsListChanged(),
    "prompts": PromptsListChanged(),
    "resources": ResourcesListChanged(),
}
_LISTENER = "rolegate.listener"


def session_listener(changes: ListChanges, session: Connection, actor: Actor) -> Listener:
    """It ends with the session."""

    async def notify(section: Section) -> None:
        await session.notify(f"notifications/{section}/list_changed", None)

    if _LISTENER not in session.state:
        session.state[_LISTENER] = changes.listen(actor, notify)
        session.exit_stack.callback(changes.drop, session.state[_LISTENER])
    listener: Listener = session.state[_LISTENER]
    return listener


def follow_token(session: Connection, actor: Actor) -> None:
    """A refreshed token may have other groups or scopes, and so other lists."""
    listener: Listener | None = session.state.get(_LISTENER)
    if listener and listener.actor.caller != actor.caller:
        listener.actor = replace(listener.actor, caller=actor.caller)
        listener.stir()


async def serve_listen(
    client: PolicyClient, changes: ListChanges, actor: Actor, ctx: Context, call_next: CallNext
) -> HandlerResult:
    """The SDK's bus reaches every listener, so a change for one user is sent on the stream here."""
    params = dict(ctx.params or {})
    wanted = SubscriptionsListenRequestParams.model_validate(params, by_name=False).notifications
    acknowledged = asyncio.Event()

    async def notify(section: Section) -> None:
        await acknowledged.wait()  # which must be the stream's first message
        event = event_to_notification(EVENTS[section], {SUBSCRIPTION_ID_META_KEY: ctx.request_id})
        await ctx.session.send_notification(event, related_request_id=ctx.request_id)

    listener = changes.listen(actor, notify)
    try:
        sections = [section for section in EVENTS if getattr(wanted, f"{section}_list_changed")]
        view = await listener.show(actor, sections)
        if uris := wanted.resource_subscriptions:
            kept = await readable(client, view.actor, view.listed, uris)
            narrowed = {"resourceSubscriptions": [uri for uri in uris if uri in kept]}
            params["notifications"] = params["notifications"] | narrowed
        screen = updates_while_readable(client, view.actor, acknowledged)
        return await screen(replace(ctx, params=params), call_next)
    finally:
        changes.drop(listener)


def updates_while_readable(
    client: PolicyClient, actor: Actor, sent: asyncio.Event | None = None
) -> OutgoingMiddleware:
    """A subscription outlives its check, so each update is checked again."""

    async def screen(message: Any, send: Any) -> HandlerResult:
        if message.method == "notifications/resources/updated":
            target = Target("resource", message.params["uri"])
            try:
                await RequestScope(client, actor.later(), probe=True).check(target)
            except Failure:
                return None
        result: HandlerResult = await send(message)
        if sent is not None:
            sent.set()
        return result

    return OutgoingMiddleware(screen)
