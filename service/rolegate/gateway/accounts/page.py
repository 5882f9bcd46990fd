"""The page on which a person connects and disconnects their accounts, and the flow's callback."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import grpc
from starlette.requests import Request
from starlette.responses import Response

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.gateway.accounts.auth import ITEM_PREFIX, AccountAuth
from rolegate.gateway.accounts.network import OAuthError
from rolegate.gateway.accounts.oauth_client import Attempt, logger
from rolegate.gateway.vault import Vault, WrongKey
from rolegate.pages.serving import Form, PageError, Visit, redirect, same
from rolegate.pages.urls import with_query

SessionId = Callable[[Request], Awaitable[str | None]]

_ATTEMPT_PREFIX = "attempt "  # and the server's name
_ATTEMPT_SECONDS = 600
_BEGIN_SECONDS = 30  # for discovery and registration together


class _Row(NamedTuple):
    workspace: str
    server: str
    # "unused" is an account at a server that gateway.toml has lost, or has at another URL.
    state: Literal["absent", "connected", "unreadable", "unused"]
    since: datetime | None
    may_connect: bool


class AccountsPage:
    """`servers` may change at any time."""

    def __init__(
        self,
        client: AccountClient,
        vault: Vault,
        servers: Mapping[str, AccountAuth],
        *,
        url: str,
        link_key: bytes,
        session_id: SessionId,
    ) -> None:
        self._client, self._vault, self._servers = client, vault, servers
        self._url, self._link_key, self._session_id = url, link_key, session_id

    def link(self, server: str, user: str, workspace: str) -> str:
        """Returns a link that offers this one account, and only to this person."""
        tag = hmac.new(self._link_key, f"{server},{user},{workspace}".encode(), sha256)
        return with_query(self._url, server=server, workspace=workspace, to=tag.hexdigest()[:16])

    async def show(self, visit: Visit) -> Response:
        query, rows = visit.request.query_params, await self._rows(visit.user)
        if "server" not in query:
            return visit.render("accounts.html", rows=rows, linked=False, notice=visit.notice())
        server, workspace = query["server"], query.get("workspace", "")
        is_theirs = self.link(server, visit.user, workspace).endswith(f"={query.get('to')}")
        rows = [row for row in rows if is_theirs and row[:2] == (workspace, server)]
        notice = {} if rows else {"outcome": "not_offered" if is_theirs else "other_person"}
        status = 200 if rows else 403
        return visit.render("accounts.html", status, rows=rows, linked=True, notice=notice)

    async def submit(self, visit: Visit, form: Form) -> Response:
        server, workspace = form.get("server", ""), form.get("workspace", "")
        auth = self._servers.get(server)
        if form.get("action") == "disconnect" and workspace:
            if auth:
                await auth.disconnect((visit.user, workspace))
            else:
                await self._vault.delete(visit.user, workspace, ITEM_PREFIX + server)
            return self._tell(visit, "disconnected", server)
        if form.get("action") != "connect":
            raise PageError("bad_request")
        if not (auth and (await self._workspaces(visit.user)).get(workspace)):
            return self._tell(visit, "not_offered")
        session, again = await self._session(visit), await self._pending(visit.user, server)
        try:
            async with asyncio.timeout(_BEGIN_SECONDS):
                url, attempt = await auth.oauth.begin(again=bool(again))
        except (OAuthError, TimeoutError) as error:
            return self._failed(visit, server, error)
        value = {"attempt": attempt.model_dump(), "workspace": workspace, "session": session}
        await self._vault.put(visit.user, "", _ATTEMPT_PREFIX + server, value)
        return redirect(url)

    async def callback(self, visit: Visit) -> Response:
        """Finishes only what this person began in this session, so a passed-on URL does nothing."""
        server, query = visit.request.path_params["server"], dict(visit.request.query_params)
        auth = self._servers.get(server)
        if not (auth and (pending := await self._pending(visit.user, server))):
            return self._tell(visit, "expired")
        attempt = Attempt.model_validate(pending["attempt"])
        if not (
            same(query.get("state", ""), attempt.state)
            and same(await self._session(visit), pending["session"])
            and await self._vault.delete(visit.user, "", _ATTEMPT_PREFIX + server)
            and time.time() < attempt.account.time + _ATTEMPT_SECONDS
            and auth.oauth.serves(attempt.account)
        ):
            return self._tell(visit, "expired")
        try:
            account = await auth.oauth.finish(attempt, query)
            await auth.connect((visit.user, pending["workspace"]), account)
        except OAuthError as error:
            if error.code == "access_denied":
                return self._tell(visit, "denied", server)
            return self._failed(visit, server, error)
        except RolegateError as error:
            if error.code is not grpc.StatusCode.FAILED_PRECONDITION:
                raise
            return self._tell(visit, "not_offered")  # they have left meanwhile
        return self._tell(visit, "connected", server)

    async def _rows(self, user: str) -> list[_Row]:
        """Returns a row for each account that they have, and for each that they could have."""
        workspaces, servers = await self._workspaces(user), dict(self._servers)
        items = {
            (item.workspace, item.name.removeprefix(ITEM_PREFIX)): item
            for item in await self._vault.list(user)
            if item.name.startswith(ITEM_PREFIX)
        }
        rows = []
        for workspace, server in sorted({*items, *((w, s) for w in workspaces for s in servers)}):
            item, auth = items.get((workspace, server)), servers.get(server)
            row = _Row(workspace, server, "absent", None, bool(auth and workspaces.get(workspace)))
            if account := auth and auth.account_in(item):
                since = datetime.fromtimestamp(account.time, UTC)
                row = row._replace(state="connected", since=since)
            elif item:
                row = row._replace(state="unused")
            else:
                try:
                    await self._vault.get(user, workspace, ITEM_PREFIX + server)
                except WrongKey:  # the list leaves these out
                    row = row._replace(state="unreadable")
            rows.append(row)
        return rows

    async def _workspaces(self, user: str) -> dict[str, bool]:
        """Maps each of their workspaces to whether they are free of suspension there."""
        found = (await self._client.who_am_i(Caller(user))).memberships
        return {m.workspace: not m.suspended for m in found}

    async def _pending(self, user: str, server: str) -> dict[str, Any] | None:
        with suppress(WrongKey):
            if item := await self._vault.get(user, "", _ATTEMPT_PREFIX + server):
                return item.value
        return None

    async def _session(self, visit: Visit) -> str:
        if not (session := await self._session_id(visit.request)):
            raise PageError("forbidden")
        return sha256(session.encode()).hexdigest()

    def _failed(self, visit: Visit, server: str, error: Exception) -> Response:
        why = str(error) or "it is too slow"
        logger.warning("an account at %s could not be connected: %s", server, why)
        return self._tell(visit, "failed", server)

    def _tell(self, visit: Visit, outcome: str, server: str = "") -> Response:
        return visit.redirect_with_notice(self._url, outcome=outcome, server=server)
