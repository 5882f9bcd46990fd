"""The RPCs that manage a workspace's SCIM tokens."""

import re
import secrets
from contextlib import suppress
from typing import cast, get_args

from rolegate.app.admin.gate import Gate
from rolegate.app.admin.suspensions import require_store
from rolegate.app.context import CallContext
from rolegate.app.messages import time_message
from rolegate.model import names
from rolegate.model.errors import Malformed, Outage
from rolegate.model.scim import ScimToken, UserIdAttribute
from rolegate.model.selection import Selection
from rolegate.store.credentials.store import CredentialStore
from rolegate.store.scim import tables
from rolegate.store.scim.tables import StoredToken
from rolegate.store.scim.tokens import CreateToken, RevokeToken, RotateToken, disconnect
from rolegate.store.sql.database import Database
from rolegate.v1 import scim_pb2 as pb

_MOST_LIMITS = 100  # prefixes, and domains, of a token
_DOMAIN = re.compile(r"(?=.{1,253}$)[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*").fullmatch


class ScimTokens:
    def __init__(
        self, gate: Gate, database: Database | None, store: CredentialStore | None
    ) -> None:
        self._gate = gate
        self._database = database
        self._store = store

    async def CreateScimToken(
        self, request: pb.CreateScimTokenRequest, context: CallContext
    ) -> pb.CreateScimTokenResponse:
        token, store = _read_token(request), require_store(self._store)
        warnings = await self._warnings(token.workspace)
        secret, stored = await store.commit(CreateToken(token), context.author(request))
        return pb.CreateScimTokenResponse(secret=secret, token=_message(stored), warnings=warnings)

    async def RotateScimToken(
        self, request: pb.RotateScimTokenRequest, context: CallContext
    ) -> pb.RotateScimTokenResponse:
        change = RotateToken(names.workspace(request.workspace), request.id)
        secret, stored = await require_store(self._store).commit(change, context.author(request))
        return pb.RotateScimTokenResponse(secret=secret, token=_message(stored))

    async def RevokeScimToken(
        self, request: pb.RevokeScimTokenRequest, context: CallContext
    ) -> pb.RevokeScimTokenResponse:
        if not request.id:
            raise Malformed("id is empty")
        change = RevokeToken(names.workspace(request.workspace), request.id)
        changed = await require_store(self._store).commit(change, context.author(request))
        return pb.RevokeScimTokenResponse(changed=changed)

    async def GetScimStatus(
        self, request: pb.GetScimStatusRequest, context: CallContext
    ) -> pb.GetScimStatusResponse:
        workspace = names.workspace(request.workspace)

        async def fetch() -> pb.GetScimStatusResponse:
            if self._database is None:
                return pb.GetScimStatusResponse()
            tokens, (users, groups) = await self._database.read(
                lambda c: (tables.tokens_of(c, workspace), tables.counts(c, workspace))
            )
            return pb.GetScimStatusResponse(
                tokens=map(_message, tokens), user_count=users, group_count=groups
            )

        return await self._gate.read(request, context, "view", fetch)

    async def DisconnectScim(
        self, request: pb.DisconnectScimRequest, context: CallContext
    ) -> pb.DisconnectScimResponse:
        workspace, store = names.workspace(request.workspace), require_store(self._store)
        gone = await disconnect(store, context.author(request), workspace, dry_run=request.dry_run)
        return pb.DisconnectScimResponse(**gone._asdict())

    async def _warnings(self, workspace: str) -> list[str]:
        warnings = []
        with suppress(Outage):  # a token can be made while the rules cannot be read
            policy = await self._gate.source.refreshed_for(lambda: Selection({workspace: None}))
            if not policy.catalog.groups:
                warnings.append("The catalog lacks `groups = true`, so groups will give no access.")
            if not policy.only(workspace).knows(workspace):
                warnings.append(
                    f"No rule names {names.quoted(workspace)}. Check its spelling, or create it "
                    "first, since `rolegate workspaces create` deletes the tokens of its name."
                )
        return warnings


def _read_token(request: pb.CreateScimTokenRequest) -> ScimToken:
    if request.user_id_attribute not in get_args(UserIdAttribute):
        raise Malformed('user_id_attribute must be "userName" or "externalId"')
    if max(len(request.prefixes), len(request.domains)) > _MOST_LIMITS:
        raise Malformed(f"a token may have {_MOST_LIMITS} prefixes, and as many domains")
    for domain in request.domains:
        if not _DOMAIN(domain):
            raise Malformed(f"{names.quoted(domain)} is not a domain such as acme.example")
    return ScimToken(
        names.workspace(request.workspace),
        f"scim_{secrets.token_hex(8)}",
        names.display_name(request.name),
        cast(UserIdAttribute, request.user_id_attribute),
        tuple(names.name(prefix, "a prefix") for prefix in request.prefixes),
        tuple(domain.lower() for domain in request.domains),
    )


def _message(stored: StoredToken) -> pb.ScimToken:
    return pb.ScimToken(
        **vars(stored.token),
        create_time=time_message(stored.create_time),
        last_use_time=time_message(stored.use_time),
    )
