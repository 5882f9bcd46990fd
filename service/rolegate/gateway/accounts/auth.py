"""Puts each person's own token on their requests to one server, and keeps that token fresh."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import httpx2

from rolegate.client import RolegateError, Unavailable
from rolegate.gateway.accounts.network import OAuthError
from rolegate.gateway.accounts.oauth_client import Account, OAuthClient, logger
from rolegate.gateway.vault import Item, Vault, WrongKey
from rolegate.mcp._failures import Undecided, refused, undecided
from rolegate.mcp.proxy.settings import Person
from rolegate.mcp.proxy.upstream.settings import UpstreamError

ITEM_PREFIX = "account "  # and the server's name
_HANDOVER = 1.0  # seconds for which a request may use what `require` has just read
_SAVE_PAUSES = 0.2, 1, 3, 5, 10, 15  # seconds

Owner = tuple[str, str]  # a user and a workspace


class AccountAuth:
    """The `UpstreamAuth` of a server with `auth = "oauth"`.

    Every call reads the vault, so a disconnect counts at once on every replica.
    """

    needs_person = True

    def __init__(
        self,
        oauth: OAuthClient,
        vault: Vault,
        link: Callable[[str, str, str], str],
        on_change: Callable[[str, str, str], None],
        refreshes: dict[tuple[object, ...], asyncio.Task[Account | None]],
    ) -> None:
        self.oauth, self.name = oauth, oauth.name
        self._vault, self._item = vault, ITEM_PREFIX + oauth.name
        self._link, self._on_change, self._refreshes = link, on_change, refreshes
        self._bearers: WeakValueDictionary[Owner, _Bearer] = WeakValueDictionary()

    async def require(self, person: Person) -> None:
        """Raises Refused if they must connect an account, and Undecided in an outage."""
        owner, why = person[:2], ""
        try:
            account = await self.usable(owner)
        except WrongKey as error:
            logger.error("an account at %s cannot be used: %s", self.name, error)
            account, why = None, " Their earlier one was stored under another secret_key."
        except RolegateError as error:
            raise undecided(error) from None
        except OAuthError:
            message = f'Unavailable: "{self.name}" cannot renew your sign-in. Try again shortly.'
            raise Undecided("unavailable", message, retryable=True) from None
        if bearer := self._bearers.get(owner):
            bearer.handed = account, time.monotonic()
            if bearer.account_id not in ("", account and account.id):  # perhaps on another replica
                self._changed(owner)
        if account is None:
            raise refused("account_not_connected", f'"{self.name}" {self.advice(owner)}{why}')

    def auth_for(self, person: Person | None) -> httpx2.Auth:
        if person is None:
            return httpx2.Auth()
        return self._bearers.setdefault(person[:2], _Bearer(self, person[:2]))

    def advice(self, owner: Owner) -> str:
        return (
            "needs the user to connect their own account. Give them this link, and try again once "
            f"they have: {self._link(self.name, *owner)} (it works only for them)."
        )

    async def connect(self, owner: Owner, account: Account) -> None:
        try:
            await self._vault.put(*owner, self._item, account.model_dump())
        except RolegateError:
            await self.oauth.revoke(account)
            raise
        self._changed(owner)

    async def disconnect(self, owner: Owner) -> None:
        item = None
        try:
            # A refresh may store newer tokens meanwhile, which are then the ones to revoke.
            while item := await self._vault.get(*owner, self._item):
                if await self._vault.delete(*owner, self._item, version=item.version):
                    break
        except WrongKey:
            await self._vault.delete(*owner, self._item)
        self._changed(owner)
        if account := self.account_in(item):
            await self.oauth.revoke(account)

    def account_in(self, item: Item | None) -> Account | None:
        """Returns the item's account, unless it is for a URL or an issuer that has been edited."""
        account = Account.model_validate(item.value) if item else None
        return account if account and self.oauth.serves(account) else None

    async def usable(self, owner: Owner) -> Account | None:
        """Returns their account, refreshed if that is due. Raises OAuthError and RolegateError."""
        account = self.account_in(await self._vault.get(*owner, self._item))
        if account and account.refresh_time and account.refresh_time <= time.time():
            try:
                return await self.refreshed(owner, account)
            except (OAuthError, Unavailable):
                if (account.expire_time or 0) <= time.time():
                    raise
        return account

    async def refreshed(self, owner: Owner, stale: Account) -> Account | None:
        """Waits for the one refresh of these tokens. It goes on even if every caller gives up."""
        key = self, owner, stale.access_token

        def done(task: asyncio.Task[Account | None]) -> None:
            del self._refreshes[key]
            if error := not task.cancelled() and task.exception():
                logger.warning("a token of %s could not be refreshed: %s", self.name, error)

        if key not in self._refreshes:
            self._refreshes[key] = asyncio.create_task(self._refresh(owner, stale))
            self._refreshes[key].add_done_callback(done)
        return await asyncio.shield(self._refreshes[key])

    async def _refresh(self, owner: Owner, stale: Account) -> Account | None:
        async with self._vault.exclusively(*owner, self._item) as item:
            if not item or self.account_in(item) != stale:
                return self.account_in(item)  # another replica has refreshed or replaced it
            fresh = await self.oauth.refresh(stale)
            if fresh is None:
                await self._vault.delete(*owner, self._item, version=item.version)
            elif await self._save(item, fresh):
                return fresh
            # They may have disconnected, left or connected again meanwhile.
            account = self.account_in(await self._vault.get(*owner, self._item))
        if fresh and not account:
            await self.oauth.revoke(fresh)
        return account

    async def _save(self, item: Item, account: Account) -> Item | None:
        """Outlasts a short outage of the database, since the old refresh token is spent."""
        value = account.model_dump()
        for pause in _SAVE_PAUSES:
            with suppress(Unavailable):
                return await self._vault.put(*item[:3], value, version=item.version)
            await asyncio.sleep(pause)
        return await self._vault.put(*item[:3], value, version=item.version)

    def _changed(self, owner: Owner) -> None:
        """Ends their upstreams, since a session that one account began must not serve another."""
        if bearer := self._bearers.pop(owner, None):
            bearer.handed = None, 0
        self._on_change(self.name, *owner)


class _Bearer(httpx2.Auth):
    """Authenticates the upstreams of one person in one workspace, as one account."""

    def __init__(self, auth: AccountAuth, owner: Owner) -> None:
        self._auth, self._owner = auth, owner
        self._rejected = ""  # a token that got a 401 although it was new, so a refresh is no cure
        self.account_id = ""
        self.handed: tuple[Account | None, float] = None, 0  # by `require`, and when

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        auth, owner = self._auth, self._owner
        (account, since), self.handed = self.handed, (None, 0)
        try:
            if account is None or time.monotonic() - since > _HANDOVER:
                account = await auth.usable(owner)
            for is_retry in (False, True):
                if account is None:
                    break
                self.account_id = self.account_id or account.id
                request.headers["authorization"] = f"Bearer {account.access_token}"
                if (yield request).status_code != 401:
                    self._rejected = ""
                    return
                if is_retry or account.access_token == self._rejected:
                    self._rejected = account.access_token
                    break
                account = await auth.refreshed(owner, account)
        except (OAuthError, RolegateError) as error:
            raise UpstreamError("cannot renew your sign-in", str(error), sent=False) from None
        raise UpstreamError(auth.advice(owner).removesuffix("."), sent=False, status=401)
