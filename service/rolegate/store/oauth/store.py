"""The operations of an OAuth authorization server, each in a transaction of its own."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import sqlalchemy as sa

from rolegate.model.catalog import by_new_names
from rolegate.model.errors import Exhausted
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.oauth import oauth_clients, oauth_grants
from rolegate.store.oauth.oauth_clients import AuthorizationClaim, AuthorizationRequest, Client
from rolegate.store.oauth.oauth_grants import CodeBinding, Consent, Exchange, Replay, Tokens
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author

_T = TypeVar("_T")

_ANONYMOUS_QUEUE = 64  # the most writes that may wait for callers who have shown no secret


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

    async def register(self, new: oauth_clients.Registration) -> tuple[str, Client]:
        """Returns the client's secret, which is empty for a public client, and the client."""
        if new.document_url:
            # Such a client registers at every sign-in, so it skips the queue if nothing changed.
            known = await self._database.read(lambda c: oauth_clients.find(c, new.document_url))
            if known and new.describes(known):
                return "", known
        return await self._write_anonymously(lambda c: oauth_clients.register(c, new))

    async def client(self, client_id: str) -> Client:
        return await self._database.read(lambda c: oauth_clients.get(c, client_id))

    async def start_authorization(self, client: Client, asked: AuthorizationRequest) -> str:
        """Stores the request, and returns its secret id."""
        return await self._write_anonymously(
            lambda c: oauth_clients.start_authorization(c, client.id, asked),
            # Users of an approved client must get through while others have filled the queue.
            _ANONYMOUS_QUEUE * (2 if client.approved else 1),
        )

    async def authorization(self, claim: AuthorizationClaim) -> tuple[AuthorizationRequest, Client]:
        """Returns the request, with its scopes under their current names."""
        read_renames = await self._credentials.renames_reader()

        def read(connection: sa.Connection) -> tuple[AuthorizationRequest, Client]:
            row, client = oauth_clients.get_authorization(connection, claim)
            asked = AuthorizationRequest.of(row)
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
        await self._database.read(exchange.check)
        return await self._credentials.commit(exchange, author)

    async def revoke_token(
        self, client: oauth_clients.ClientClaim, token: str, author: Author
    ) -> bool:
        """Returns False if the client has no such token."""
        if not await self._database.read(lambda c: oauth_grants.knows_token(c, client, token)):
            return False
        return await self._credentials.commit(oauth_grants.RevokeToken(client.id, token), author)

    async def _write_anonymously(
        self, work: Callable[[sa.Connection], _T], queue_limit: int = _ANONYMOUS_QUEUE
    ) -> _T:
        """Runs these writes one at a time, so at most one is ahead of a revocation or a refresh."""
        if self._anonymous_waiting >= queue_limit:
            raise Exhausted("too many registrations and authorizations are waiting")
        self._anonymous_waiting += 1
        try:
            async with self._anonymous_turn:
                return await self._database.write(work)
        finally:
            self._anonymous_waiting -= 1
