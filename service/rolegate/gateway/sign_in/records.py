"""Keeps what the provider last said of each person, asks it again, and acts on its answer.

An answer counts for a day, so an outage of a night costs nobody anything. The person's groups are
recorded for that long too. The service thus ends them by itself, even if no gateway is running.
"""

import asyncio
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from time import time

from grpc import StatusCode

from rolegate.client import AsyncClient, Caller, InvalidRequest, RolegateError, Unavailable
from rolegate.client.paging import all_pages
from rolegate.embedded import AsyncEngine
from rolegate.gateway.settings import SignIn as SignInSettings
from rolegate.gateway.sign_in.claims import Claims, user_id, verified_email
from rolegate.gateway.sign_in.errors import SignInError
from rolegate.gateway.sign_in.provider import Provider
from rolegate.gateway.vault import Item, Vault, WrongKey
from rolegate.mcp._failures import ThrottledLog, logger
from rolegate.mcp._groups import TokenGroups
from rolegate.model import limits
from rolegate.model.names import quoted
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import Hold

# Times are in seconds.
SESSION_LIFETIME = 12 * 3600
ANSWER_LIFETIME = 24 * 3600
_HOUR = 3600
_REFRESH_AFTER = (40 * 60, 50 * 60)  # a range, so that a morning's sign-ins drift apart
_RETRY_AFTER = 5 * 60
# Apps are not removed before this many tries have failed, since the network may just be starting.
_TRIES = 4
_POLL = 30
_AT_ONCE = 8  # refreshes
_MOST_SESSIONS = 20  # of one person
_ACTOR = "sign-in"  # in the history


@dataclass(repr=False)
class Record:
    """One person's sign-in, as the vault holds it. Times are Unix times."""

    sub: str
    refresh_token: str = ""
    answer_time: float = 0  # when the provider last vouched for them; 0 once it has stopped
    failures: int = 0  # of the refreshes since then
    email: str = ""  # if it is verified
    groups_end: float | None = None
    sessions: dict[str, float] = field(default_factory=dict)  # the end of each, by its id

    @property
    def vouched(self) -> bool:
        return time() < self.answer_time + ANSWER_LIFETIME


class Records:
    def __init__(
        self,
        client: AsyncClient | AsyncEngine,
        vault: Vault,
        provider: Provider,
        settings: SignInSettings,
        workspace: str,
    ) -> None:
        self._client = client
        self._vault = vault
        self._provider = provider
        self._settings = settings
        self._workspace = workspace
        # A `sub` and a refresh token are good for one client at one provider.
        client_digest = sha256(f"{settings.issuer} {settings.client_id}".encode()).hexdigest()
        self._name = f"sign-in:{client_digest[:16]}"
        self.groups = TokenGroups(settings.groups_claim, separator=settings.groups_separator)
        self._refreshes: dict[str, asyncio.Task[bool]] = {}
        self._log = ThrottledLog()

    async def current(self, user: str) -> Record | None:
        """Returns the person's record. If an outage has left it over an hour old, it asks first."""
        item = await self._vault.get(user, "", self._name)
        old = item and time() > item.value["answer_time"] + _HOUR
        # A first try that is under way has moved `due` already, and is worth waiting for.
        if item and old and (_is_due(item) or item.value["failures"] == 1):
            await self._refresh_soon(user)
            item = await self._vault.get(user, "", self._name)
        return Record(**item.value) if item else None

    async def sign_in(self, user: str, claims: Claims, refresh_token: str, session: str) -> None:
        """Records a sign-in, and starts or prolongs a browser session. Raises SignInError."""
        try:
            item = await self._vault.get(user, "", self._name)
        except WrongKey as error:
            logger.warning("the last sign-in of %s is replaced, since %s", quoted(user), error)
            await self._vault.delete(user, "", self._name)
            item = None
        if item is None:  # only what exists can be locked
            await self._vault.put(user, "", self._name, asdict(Record(claims["sub"])), version=0)
        async with self._vault.exclusively(user, "", self._name) as item:
            if item is None:
                raise SignInError("expired", f"{quoted(user)} was erased while they signed in")
            if (record := Record(**item.value)).sub != claims["sub"]:
                raise SignInError(
                    "id_taken",
                    f"the id {quoted(user)} belongs to the account {quoted(record.sub)} at the "
                    f"provider, and not to {quoted(claims['sub'])}. To hand it over, run `rolegate "
                    "people erase` for it, and remove its rules",
                )
            record.refresh_token = refresh_token or record.refresh_token
            if not record.refresh_token:
                self._log.warn(
                    "no refresh token",
                    "the provider gave no refresh token, so people must sign in every day, and a "
                    "leaver keeps access for a day: check sign_in.scopes for offline_access, and "
                    "allow the client the refresh_token grant",
                )
            if self._settings.groups_claim and not self._groups_in(user, claims):
                line = f"the provider sent no groups for {quoted(user)}. If they have some, check"
                self._log.warn("no groups", f"{line} sign_in.groups_claim and sign_in.scopes")
            others = [one for one in record.sessions.items() if one[1] > time()]
            record.sessions = dict(others[1 - _MOST_SESSIONS :])
            record.sessions[session] = time() + SESSION_LIFETIME
            await self._accept(item, record, claims)

    async def sign_out(self, user: str, session: str) -> None:
        async with self._vault.exclusively(user, "", self._name) as item:
            if item and (record := Record(**item.value)).sessions.pop(session, None):
                await self._vault.put(
                    user, "", self._name, asdict(record), version=item.version, due=item.due
                )

    async def keep_fresh(self) -> None:
        """Refreshes everyone whose time has come, until it is cancelled."""
        while True:
            try:
                while due := await self._vault.due(self._name, _AT_ONCE):
                    if not any(await asyncio.gather(*(self._refresh_soon(i.user) for i in due))):
                        break
            except RolegateError as error:
                self._log.warn("service", f"sign-ins cannot be refreshed: {error}")
            await asyncio.sleep(_POLL)

    async def remove_apps(self, user: str, only: str = "") -> None:
        """Removes the apps that the person has allowed here, or `only` one of them.

        An MCP client sends its person to sign in again only when its refresh token stops working.
        """
        for app in await self._apps(user):
            here = not self._workspace or self._workspace in app.workspaces
            if here and app.redirect_uri and only in ("", app.app):
                request = pb.RevokeAppRequest(user=user, app=app.app, actor=_ACTOR)
                await self._client.call(self._client.accounts.RevokeApp, request)

    async def aclose(self) -> None:
        await asyncio.gather(*self._refreshes.values())

    def _refresh_soon(self, user: str) -> "asyncio.Future[bool]":
        """Shields the refresh, since cancelling it could lose a rotated refresh token."""
        if user not in self._refreshes:
            self._refreshes[user] = asyncio.create_task(self._try_to_refresh(user))
        return asyncio.shield(self._refreshes[user])

    async def _try_to_refresh(self, user: str) -> bool:
        """Returns False if the record may still be due."""
        try:
            async with self._vault.exclusively(user, "", self._name) as item:
                if item and _is_due(item):  # or else another replica was first
                    await self._refresh(item)
        except RolegateError as error:
            self._log.warn("service", f"sign-ins cannot be refreshed: {error}")
        except Exception:  # one person's odd answer must not stop everyone's refreshes
            logger.exception("the sign-in of %s cannot be refreshed", quoted(user))
        else:
            return True
        finally:
            del self._refreshes[user]
        return False

    async def _refresh(self, item: Item) -> None:
        user, record = item.user, Record(**item.value)
        if not record.refresh_token:
            return await self._end(item, record, "it gave no refresh token", lapsed=True)
        # Whatever fails from here on, this record does not stay at the head of the queue.
        record.failures += 1
        item = await self._save(item, record, _RETRY_AFTER)
        try:
            tokens = await self._provider.refresh(record.refresh_token)
            if (rotated := tokens.get("refresh_token")) and rotated != record.refresh_token:
                record.refresh_token = rotated
                item = await self._save(item, record, _RETRY_AFTER)
            claims = await self._provider.claims(tokens, sub=record.sub)
            if (new := user_id(claims, self._settings.user_claim)) != user:
                raise SignInError("denied", f"their id has become {quoted(new)}")
        except SignInError as error:
            if error.reason in ("denied", "unverified_email"):
                return await self._end(item, record, str(error), lapsed=False)
            error.log(self._log, "a sign-in cannot be refreshed")
            if not record.vouched and record.failures >= _TRIES:
                await self._end(item, record, "it has not answered for a day", lapsed=True)
        else:
            await self._accept(item, record, claims)

    async def _accept(self, item: Item, record: Record, claims: Claims) -> None:
        """Acts on an answer in which the provider vouches for the person."""
        record.answer_time, record.failures, record.email = time(), 0, verified_email(claims)
        wait = random.uniform(*_REFRESH_AFTER) if record.refresh_token else ANSWER_LIFETIME  # noqa: S311
        try:
            await self._record_groups(item.user, record, claims)
        except RolegateError as error:
            if error.code is not StatusCode.NOT_FOUND:
                raise
            self._log.warn("no rules", f"the groups of a sign-in are not recorded: {error}")
            wait = _RETRY_AFTER if record.refresh_token else wait
        await self._set_profiles(item.user, claims.get("name"), record.email)
        await self._save(item, record, wait)

    async def _end(self, item: Item, record: Record, why: str, *, lapsed: bool) -> None:
        """Ends all that rests on the provider's word. `lapsed` means that it never said no."""
        ended = Record(record.sub, groups_end=record.groups_end if lapsed else None)
        if record.groups_end and self._workspace and not lapsed:
            await self._client.record_sign_in(item.user, self._workspace, [], until=_in(0))
        await self.remove_apps(item.user)
        await self._save(item, ended, None)
        logger.warning("the provider does not vouch for %s any more: %s", quoted(item.user), why)

    def _groups_in(self, user: str, claims: Claims) -> list[str]:
        return sorted(set(self.groups.claimed(claims, user)))

    async def _record_groups(self, user: str, record: Record, claims: Claims) -> None:
        groups = self._groups_in(user, claims)
        if not (self._workspace and (self._settings.groups_claim or record.groups_end)):
            return
        if len(groups) > limits.GROUPS:
            line = f"{quoted(user)} has over {limits.GROUPS:,} groups, and the rest do not count"
            self._log.warn("groups", f"{line}: have the provider send only this client's groups")
        recorded = await self._client.record_sign_in(
            user, self._workspace, groups[: limits.GROUPS], until=_in(ANSWER_LIFETIME)
        )
        if record.groups_end and record.groups_end <= time():
            await self._lift_holds(user, since=record.groups_end)
        record.groups_end = recorded.expire_time.seconds or None

    async def _lift_holds(self, user: str, since: float) -> None:
        """Restores the keys and apps that went on hold when the person's groups lapsed.

        A hold guards against an id that has passed to someone else, and this is the same `sub`.
        """

        def by_lapse(hold: Hold) -> bool:
            return hold.workspace == self._workspace and hold.time.seconds >= since

        call, accounts = self._client.call, self._client.accounts
        asked = pb.ListApiKeysRequest(user=user, workspace=self._workspace)
        keys = (await all_pages(partial(call, accounts.ListApiKeys), asked, "keys")).keys
        with _unless(StatusCode.FAILED_PRECONDITION):  # they have no role, or are suspended
            for key in keys:
                if by_lapse(key.hold):
                    restore_key = pb.RestoreApiKeyRequest(user=user, id=key.id, actor=_ACTOR)
                    await call(accounts.RestoreApiKey, restore_key)
            for app in await self._apps(user):
                if any(map(by_lapse, app.holds)):
                    restore_app = pb.RestoreAppRequest(
                        user=user, app=app.app, workspace=self._workspace, actor=_ACTOR
                    )
                    await call(accounts.RestoreApp, restore_app)

    async def _set_profiles(self, user: str, name: object, email: str) -> None:
        """Names the person only where they are a member, since a profile lets admins add them."""
        name = name if isinstance(name, str) else None
        for one in (await self._client.who_am_i(Caller(user))).memberships if name or email else ():
            if self._workspace in ("", one.workspace) and not one.suspended:
                # SCIM may manage the profile, and an odd name must not stop a sign-in.
                with _unless(StatusCode.FAILED_PRECONDITION), suppress(InvalidRequest):
                    await self._client.set_profile(
                        user, one.workspace, display_name=name, email=email or None
                    )

    async def _apps(self, user: str) -> list[pb.ConnectedApp]:
        send = partial(self._client.call, self._client.accounts.ListConnectedApps)
        return list((await all_pages(send, pb.ListConnectedAppsRequest(user=user), "apps")).apps)

    async def _save(self, item: Item, record: Record, wait: float | None) -> Item:
        """Stores the record, to be refreshed after `wait`."""
        due = None if wait is None else _in(wait)
        value, version = asdict(record), item.version
        if saved := await self._vault.put(
            item.user, "", self._name, value, version=version, due=due
        ):
            return saved
        raise Unavailable(f"the sign-in of {quoted(item.user)} was changed or erased meanwhile")


def _is_due(item: Item) -> bool:
    return item.due is not None and item.due <= datetime.now(UTC)


def _in(seconds: float) -> datetime:
    return datetime.fromtimestamp(time() + seconds, UTC)


@contextmanager
def _unless(code: StatusCode) -> Iterator[None]:
    try:
        yield
    except RolegateError as error:
        if error.code is not code:
            raise
