"""The operations of an OAuth authorization server, each in a transaction of its own."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

import sqlalchemy as sa

from rolegate.common.budgets import Budgets
from rolegate.model.catalog import by_new_names
from rolegate.model.errors import Exhausted, NotFound
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.oauth import oauth_clients, oauth_grants, signed_ids
from rolegate.store.oauth.oauth_clients import (
    AuthorizationClaim,
    AuthorizationRequest,
    Client,
    Registration,
)
from rolegate.store.oauth.oauth_grants import CodeBinding, Consent, Exchange, Replay, Tokens
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author

_T = TypeVar("_T")

_ANONYMOUS_QUEUE = 64  # the most writes that may wait for callers who have shown no secret
_FULL_SECONDS = 5  # for which a pool that was found full is not tried again
EXCHANGES = 10, 300  # of one person's codes and refresh tokens: each second, and at once


class OAuthStore:
    """Anyone who can reach a front end can cause these calls, so they must not delay revocations.

    A secret is therefore verified by a read before the write lock is taken for it, and the writes
    that need no secret wait in a short queue of their own. Look-ups raise NotFound.
    """

    def __init__(self, database: Database, credentials: CredentialStore) -> None:
        self._database = database
        self._credentials = credentials
        self._anonymous_turn = asyncio.Lock()
        self._anonymous_waiting = 0
        self._full = Budgets(rate=1, burst=0)  # a pool is in debt while it counts as full
        self._exchanges = Budgets(*EXCHANGES)
        self._key: str | None = None

    async def register(self, new: Registration) -> tuple[str, Client]:
        """Returns the client's secret, which is empty for a public client, and the client."""
        url, known = new.document_url, None
        if url:
            # Such a client registers at every sign-in, so it skips the queue if nothing changed.
            known = await self._database.read(lambda c: oauth_clients.find(c, url))
            if known and new.describes(known):
                return "", known
        pool = "changed documents" if known else "clients"
        if stored := await self._write_anonymously(pool, lambda c: oauth_clients.register(c, new)):
            return stored
        if known:
            raise Exhausted("too many registrations and authorizations are waiting")
        if url:
            return "", new.client(url)
        return oauth_clients.register_unstored(await self._signing_key(), new)

    async def client(self, client_id: str, document: Registration | None = None) -> Client:
        """`document` stands in for a client that `register` had no room for."""
        try:
            return await self._database.read(lambda c: oauth_clients.get(c, client_id))
        except NotFound:
            if document is None:
                raise
            return document.client(client_id)

    async def start_authorization(
        self, client: Client, asked: AuthorizationRequest, document: Registration | None
    ) -> str:
        """Returns the request's secret id."""
        if client.stored:
            document = None
            if secret := await self._write_anonymously(
                ("requests", client.approved),
                lambda c: oauth_clients.start_authorization(c, client.id, asked),
            ):
                return secret
        return oauth_clients.start_unstored(await self._signing_key(), client.id, asked, document)

    async def authorization(self, claim: AuthorizationClaim) -> tuple[AuthorizationRequest, Client]:
        """Returns the request, with its scopes under their current names."""
        read_renames = await self._credentials.renames_reader()

        def read(connection: sa.Connection) -> tuple[AuthorizationRequest, Client]:
            asked, client = oauth_clients.get_authorization(connection, claim)
            if asked.scopes:
                scopes = by_new_names(asked.scopes, read_renames(connection))
                asked = replace(asked, scopes=sorted(scopes))
            return asked, client

        return await self._database.read(read)

    async def approve(self, consent: Consent, author: Author) -> str:
        """Records a person's consent, and returns the authorization code."""
        return await self._credentials.commit(consent, author)

    async def deny(self, claim: AuthorizationClaim) -> None:
        await self._database.write(lambda c: oauth_clients.deny(c, claim))

    async def code_binding(self, client_id: str, code: str) -> CodeBinding:
        grant = await self._database.read(lambda c: oauth_grants.of_code(c, client_id, code))
        return CodeBinding(grant.code_challenge, grant.redirect_uri, grant.redirect_uri_omitted)

    async def exchange(self, exchange: Exchange, author: Author) -> Tokens | Replay:
        grant = await self._database.read(exchange.check)
        # A thief must not be able to put off the end of a grant by using up its owner's share.
        if not exchange.is_replay(grant):
            if self._exchanges.wait(grant.user_id):
                raise Exhausted("this user's apps are asking for tokens too often")
            self._exchanges.spend(grant.user_id)
        return await self._credentials.commit(exchange, author)

    async def revoke_token(
        self, client: oauth_clients.ClientClaim, token: str, author: Author
    ) -> bool:
        """Returns False if the client has no such token."""
        if not await self._database.read(lambda c: oauth_grants.knows_token(c, client, token)):
            return False
        return await self._credentials.commit(oauth_grants.RevokeToken(client.id, token), author)

    async def _signing_key(self) -> str:
        self._key = (
            self._key
            or await self._database.read(signed_ids.find_key)
            or await self._database.write(signed_ids.make_key)
        )
        return self._key

    async def _write_anonymously(
        self, pool: Hashable, work: Callable[[sa.Connection], _T | None]
    ) -> _T | None:
        """Runs these writes one at a time, so at most one is ahead of a revocation or a refresh.

        Returns None if the queue or the pool is full. `work` says the latter in the same way.
        """
        if self._anonymous_waiting >= _ANONYMOUS_QUEUE or self._full.wait(pool):
            return None
        self._anonymous_waiting += 1
        try:
            async with self._anonymous_turn:
                if self._full.wait(pool):
                    return None
                if (done := await self._database.write(work)) is None:
                    self._full.spend(pool, _FULL_SECONDS)
                return done
        finally:
            self._anonymous_waiting -= 1
