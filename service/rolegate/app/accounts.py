"""AccountService: API keys and connected apps."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.app import messages
from rolegate.app.context import CallContext
from rolegate.app.credential_changes import CredentialChanges, read_workspaces
from rolegate.app.departures import try_to_catch_up
from rolegate.app.paging import Page
from rolegate.app.requests import scopes_of
from rolegate.model import limits, names
from rolegate.model.catalog import by_new_names
from rolegate.model.errors import Malformed
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import apps, holds, keys, renames
from rolegate.store.sql import history, retries
from rolegate.store.sql.history import Author
from rolegate.v1 import account_pb2 as pb
from rolegate.v1.common_pb2 import AddressAllowlist, Hold, Scopes

# Each field of ApproveAppRequest that lifts a restriction, with the field and the column for that.
_LIFTING = {
    "whole_role": ("scopes", "scopes"),
    "all_addresses": ("address_allowlist", "addresses"),
    "never_expires": ("expire_time", "expire_time"),
}


class AccountService:
    def __init__(self, changes: CredentialChanges) -> None:
        self._change = changes.change
        self._read = changes.database.read
        self._renames = changes.renames
        self._departures = changes.departures

    async def CreateApiKey(
        self, request: pb.CreateApiKeyRequest, context: CallContext
    ) -> pb.CreateApiKeyResponse:
        user, workspace = names.user(request.user), names.workspace(request.workspace)
        name, asked = names.display_name(request.name), await self._asked(request)
        if not name.strip():
            raise Malformed("name is empty")
        request_id = names.label(request.request_id, "request_id")
        # Joined to the user, so that nobody can take, or probe for, the ids of others.
        retry = request_id and messages.digest(f"key\n{user}\n{request_id}")
        fingerprint = messages.digest("CreateApiKey", request)

        def create(connection: sa.Connection, author: Author) -> tuple[str, keys.Key]:
            if earlier := retries.earlier_outcome(connection, retry, fingerprint):
                return "", keys.get(connection, user, earlier[0])
            secret, key = keys.create(connection, author, user, workspace, name, asked(connection))
            retries.keep_outcome(connection, retry, fingerprint, key.id, True)
            return secret, key

        secret, key = await self._change(
            context, "CreateApiKey", request.actor, create, user=user, member_of=[workspace]
        )
        return pb.CreateApiKeyResponse(token=secret, key=_key_message(key))

    async def ListApiKeys(
        self, request: pb.ListApiKeysRequest, _: CallContext
    ) -> pb.ListApiKeysResponse:
        user, page = names.user(request.user), Page(request)
        workspace = request.workspace and names.workspace(request.workspace)
        rows, renamed = await self._page(
            lambda c: keys.page(c, user, workspace, page.after, page.fetch)
        )
        found, token = page.cut(rows, lambda key: key.id)
        listed = (_key_message(key, renamed) for key in found)
        return pb.ListApiKeysResponse(keys=listed, next_page_token=token)

    async def RotateApiKey(
        self, request: pb.RotateApiKeyRequest, context: CallContext
    ) -> pb.RotateApiKeyResponse:
        user, key_id = names.user(request.user), names.name(request.id, "id")
        secret, key = await self._change(
            context, "RotateApiKey", request.actor, lambda c, by: keys.rotate(c, by, user, key_id)
        )
        return pb.RotateApiKeyResponse(token=secret, key=_key_message(key))

    async def RevokeApiKey(
        self, request: pb.RevokeApiKeyRequest, context: CallContext
    ) -> pb.RevokeApiKeyResponse:
        user, key_id = names.user(request.user), names.name(request.id, "id")
        changed = await self._change(
            context, "RevokeApiKey", request.actor, lambda c, by: keys.revoke(c, by, user, key_id)
        )
        return pb.RevokeApiKeyResponse(changed=changed)

    async def RestoreApiKey(
        self, request: pb.RestoreApiKeyRequest, context: CallContext
    ) -> pb.RestoreApiKeyResponse:
        user, key_id = names.user(request.user), names.name(request.id, "id")
        key = await self._read(lambda c: keys.get(c, user, key_id))
        changed = await self._change(
            context,
            "RestoreApiKey",
            request.actor,
            lambda c, by: holds.restore(c, by, holds.held(c, key.workspace, user, key_id=key_id)),
            user=user,
            member_of=[key.workspace],
        )
        return pb.RestoreApiKeyResponse(changed=bool(changed))

    async def ApproveApp(
        self, request: pb.ApproveAppRequest, context: CallContext
    ) -> pb.ApproveAppResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        name, asked = names.display_name(request.name), await self._asked(request, app)
        workspaces, lifted = read_workspaces(request.workspaces), _read_lifted(request)
        approval = await self._change(
            context,
            "ApproveApp",
            request.actor,
            lambda c, by: apps.approve(c, by, user, app, name, workspaces, asked(c), lifted=lifted),
            user=user,
            member_of=workspaces,
        )
        return pb.ApproveAppResponse(app=_app_message(approval))

    async def NarrowApp(
        self, request: pb.NarrowAppRequest, context: CallContext
    ) -> pb.NarrowAppResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        workspaces, asked = read_workspaces(request.workspaces), await self._asked(request, app)
        if request.default_workspace:
            raise Malformed("an app has no default to choose; leave default_workspace empty")
        approval = await self._change(
            context,
            "NarrowApp",
            request.actor,
            lambda c, by: apps.narrow(c, by, user, app, workspaces, asked(c)),
        )
        return pb.NarrowAppResponse(app=_app_message(approval))

    async def ListConnectedApps(
        self, request: pb.ListConnectedAppsRequest, _: CallContext
    ) -> pb.ListConnectedAppsResponse:
        user, page = names.user(request.user), Page(request)
        rows, renamed = await self._page(lambda c: apps.page(c, user, page.after, page.fetch))
        found, token = page.cut(rows, lambda approval: approval.app)
        listed = (_app_message(approval, renamed) for approval in found)
        return pb.ListConnectedAppsResponse(apps=listed, next_page_token=token)

    async def IssueAppToken(
        self, request: pb.IssueAppTokenRequest, context: CallContext
    ) -> pb.IssueAppTokenResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        asked, resource = await self._asked(request, app), read_resource(request.resource)
        secret, expiry = await self._change(
            context,
            "IssueAppToken",
            request.actor,
            lambda c, author: apps.issue_token(c, author, user, app, asked(c), resource),
        )
        response = pb.IssueAppTokenResponse(token=secret)
        if expiry:
            response.expire_time.FromDatetime(expiry)
        return response

    async def RevokeApp(
        self, request: pb.RevokeAppRequest, context: CallContext
    ) -> pb.RevokeAppResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        changed = await self._change(
            context, "RevokeApp", request.actor, lambda c, by: apps.revoke(c, by, user, app)
        )
        return pb.RevokeAppResponse(changed=changed)

    async def RestoreApp(
        self, request: pb.RestoreAppRequest, context: CallContext
    ) -> pb.RestoreAppResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        workspace = names.workspace(request.workspace)

        def restore(connection: sa.Connection, author: Author) -> int:
            apps.require(connection, user, app)
            some = holds.held(connection, workspace, user, app=app)
            return holds.restore(connection, author, some)

        changed = await self._change(
            context, "RestoreApp", request.actor, restore, user=user, member_of=[workspace]
        )
        return pb.RestoreAppResponse(changed=bool(changed))

    async def RevokeUser(
        self, request: pb.RevokeUserRequest, context: CallContext
    ) -> pb.RevokeUserResponse:
        user = names.user(request.user)

        def revoke(connection: sa.Connection, author: Author) -> pb.RevokeUserResponse:
            own_keys, own_apps = keys.delete(connection, user), apps.delete(connection, user)
            removed = [*map(keys.describe, own_keys), *apps.describe(*own_apps)]
            history.record(connection, author, user, removed=removed)
            return pb.RevokeUserResponse(keys=len(own_keys), apps=len(own_apps))

        return await self._change(context, "RevokeUser", request.actor, revoke)

    async def _asked(self, request: Any, app: str = "") -> Callable[[sa.Connection], Restrictions]:
        """A request's restrictions, in the names that permissions have in its transaction."""
        asked = read_restrictions(request)
        if asked.scopes is None:
            return lambda _: asked
        renamed_in = await self._renames()

        def up_to_date(connection: sa.Connection) -> Restrictions:
            renamed = renamed_in(connection)
            if app:
                renames.rewrite_app(connection, renamed, request.user, app)
            return renames.up_to_date(asked, renamed)

        return up_to_date

    async def _page(
        self, read: Callable[[sa.Connection], list[sa.Row[Any]]]
    ) -> tuple[list[sa.Row[Any]], Mapping[str, str]]:
        await try_to_catch_up(self._departures)
        renamed_in = await self._renames()
        return await self._read(lambda connection: (read(connection), renamed_in(connection)))


def read_restrictions(request: Any) -> Restrictions:
    """From whichever of `scopes`, `address_allowlist` and `expire_time` a request has set."""
    given = {field.name: value for field, value in request.ListFields()}
    scopes = scopes_of(given["scopes"].permissions) if "scopes" in given else None
    for scope in scopes or ():
        names.label(scope, "a scope")
    return Restrictions(
        scopes,
        messages.read_allowlist(given["address_allowlist"])
        if "address_allowlist" in given
        else None,
        messages.read_expiry(given["expire_time"]) if "expire_time" in given else None,
    )


def _read_lifted(request: Any) -> list[str]:
    asked = [flag for flag in _LIFTING if getattr(request, flag)]
    for flag in asked:
        if request.HasField(field := _LIFTING[flag][0]):
            raise Malformed(f"set either {field} or {flag}")
    return [_LIFTING[flag][1] for flag in asked]


def read_resource(resource: str) -> str:
    if len(resource) > limits.URI or not resource.isprintable():
        raise Malformed(f"resource is a URL of at most {limits.URI:,} printable characters")
    return resource


def scopes_message(
    scopes: Iterable[str] | None, renamed: Mapping[str, str] | None = None
) -> Scopes | None:
    if scopes is None:
        return None
    return Scopes(permissions=sorted(by_new_names(scopes, renamed or {})))


def restriction_fields(
    row: sa.Row[Any], renamed: Mapping[str, str] | None = None
) -> dict[str, Any]:
    addresses = row.addresses
    return {
        "scopes": scopes_message(row.scopes, renamed),
        "address_allowlist": None if addresses is None else AddressAllowlist(addresses=addresses),
        "expire_time": row.expire_time,
    }


def hold_message(row: sa.Row[Any], workspace: str) -> Hold | None:
    if (hold := (row.holds or {}).get(workspace)) is None:
        return None
    message = Hold(id=hold["id"], workspace=workspace)
    message.time.FromDatetime(datetime.fromisoformat(hold["time"]))
    return message


def _key_message(key: keys.Key, renamed: Mapping[str, str] | None = None) -> pb.ApiKey:
    return pb.ApiKey(
        id=key.id,
        user=key.user_id,
        workspace=key.workspace,
        name=key.name,
        create_time=key.create_time,
        hold=hold_message(key, key.workspace),
        **restriction_fields(key, renamed),
    )


def _app_message(
    approval: apps.Approval, renamed: Mapping[str, str] | None = None
) -> pb.ConnectedApp:
    sole = approval.sole_workspace
    return pb.ConnectedApp(
        user=approval.user_id,
        app=approval.app,
        name=approval.name,
        workspaces=approval.workspaces,
        approve_time=approval.approve_time,
        token_count=approval.token_count,
        refresh_token_count=approval.refresh_token_count,
        redirect_uri=approval.redirect_uri,
        default_workspace=sole if approval.workspaces == [sole] else "",
        holds=filter(None, (hold_message(approval, name) for name in approval.workspaces)),
        last_token_time=approval.last_token_time,
        **restriction_fields(approval, renamed),
    )
