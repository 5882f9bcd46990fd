"""AccountService: one person's API keys and connected apps."""

from collections.abc import Collection

from google.protobuf.message import Message

from rolegate.app import messages
from rolegate.app.context import CallContext
from rolegate.app.messages import allowlist_message, scopes_message, scopes_of, time_message
from rolegate.app.paging import Page
from rolegate.model import expiry, limits, names
from rolegate.model.errors import Malformed
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import changes
from rolegate.store.credentials.listing import ApiKey, ConnectedApp, Hold
from rolegate.store.credentials.store import CredentialStore
from rolegate.v1 import account_pb2 as pb
from rolegate.v1 import common_pb2


class AccountService:
    def __init__(self, store: CredentialStore) -> None:
        self._store = store

    async def CreateApiKey(
        self, request: pb.CreateApiKeyRequest, context: CallContext
    ) -> pb.CreateApiKeyResponse:
        user, workspace = names.user(request.user), names.workspace(request.workspace)
        name, restrictions = names.display_name(request.name), read_restrictions(request)
        if not name.strip():
            raise Malformed("name is empty")
        if request_id := names.label(request.request_id, "request_id"):
            # Each user has ids of their own, so nobody can take, or probe for, another user's.
            request_id = messages.fingerprint(f"key\n{user}\n{request_id}")
        fingerprint = messages.fingerprint("CreateApiKey", request)
        change = changes.CreateKey(user, workspace, name, restrictions, request_id, fingerprint)
        secret, key = await self._store.commit(change, context.author(request))
        return pb.CreateApiKeyResponse(token=secret, key=_key_message(key))

    async def ListApiKeys(
        self, request: pb.ListApiKeysRequest, _: CallContext
    ) -> pb.ListApiKeysResponse:
        user, page = names.user(request.user), Page(request)
        workspace = request.workspace and names.workspace(request.workspace)
        fetched, max_age = await self._store.list_keys(
            user, workspace, page.after, page.fetch, unused=request.unused
        )
        keys, token = page.cut(fetched, lambda key: key.id)
        response = pb.ListApiKeysResponse(keys=map(_key_message, keys), next_page_token=token)
        if max_age:
            response.max_age.FromTimedelta(max_age)
        return response

    async def RotateApiKey(
        self, request: pb.RotateApiKeyRequest, context: CallContext
    ) -> pb.RotateApiKeyResponse:
        change = changes.RotateKey(names.user(request.user), names.name(request.id, "id"))
        secret, key = await self._store.commit(change, context.author(request))
        return pb.RotateApiKeyResponse(token=secret, key=_key_message(key))

    async def RevokeApiKey(
        self, request: pb.RevokeApiKeyRequest, context: CallContext
    ) -> pb.RevokeApiKeyResponse:
        change = changes.RevokeKey(names.user(request.user), names.name(request.id, "id"))
        changed = await self._store.commit(change, context.author(request))
        return pb.RevokeApiKeyResponse(changed=changed)

    async def RestoreApiKey(
        self, request: pb.RestoreApiKeyRequest, context: CallContext
    ) -> pb.RestoreApiKeyResponse:
        change = changes.RestoreKey(names.user(request.user), names.name(request.id, "id"))
        changed = await self._store.commit(change, context.author(request))
        return pb.RestoreApiKeyResponse(changed=changed)

    async def ApproveApp(
        self, request: pb.ApproveAppRequest, context: CallContext
    ) -> pb.ApproveAppResponse:
        change = changes.ApproveApp(
            user=names.user(request.user),
            app=names.name(request.app, "app"),
            name=names.display_name(request.name),
            restrictions=read_restrictions(request),
            workspaces=read_workspaces(request.workspaces),
            lifted=_read_lifted(request),
        )
        app = await self._store.commit(change, context.author(request))
        return pb.ApproveAppResponse(app=_app_message(app))

    async def NarrowApp(
        self, request: pb.NarrowAppRequest, context: CallContext
    ) -> pb.NarrowAppResponse:
        change = changes.NarrowApp(
            user=names.user(request.user),
            app=names.name(request.app, "app"),
            workspaces=read_workspaces(request.workspaces),
            restrictions=read_restrictions(request),
        )
        app = await self._store.commit(change, context.author(request))
        return pb.NarrowAppResponse(app=_app_message(app))

    async def ListConnectedApps(
        self, request: pb.ListConnectedAppsRequest, _: CallContext
    ) -> pb.ListConnectedAppsResponse:
        user, page = names.user(request.user), Page(request)
        fetched = await self._store.list_apps(user, page.after, page.fetch)
        apps, token = page.cut(fetched, lambda app: app.app)
        return pb.ListConnectedAppsResponse(apps=map(_app_message, apps), next_page_token=token)

    async def IssueAppToken(
        self, request: pb.IssueAppTokenRequest, context: CallContext
    ) -> pb.IssueAppTokenResponse:
        change = changes.IssueAppToken(
            user=names.user(request.user),
            app=names.name(request.app, "app"),
            restrictions=read_restrictions(request),
            resource=read_resource(request.resource),
        )
        token, end = await self._store.commit(change, context.author(request))
        return pb.IssueAppTokenResponse(token=token, expire_time=time_message(end))

    async def RevokeApp(
        self, request: pb.RevokeAppRequest, context: CallContext
    ) -> pb.RevokeAppResponse:
        change = changes.RevokeApp(names.user(request.user), names.name(request.app, "app"))
        changed = await self._store.commit(change, context.author(request))
        return pb.RevokeAppResponse(changed=changed)

    async def RestoreApp(
        self, request: pb.RestoreAppRequest, context: CallContext
    ) -> pb.RestoreAppResponse:
        user, app = names.user(request.user), names.name(request.app, "app")
        change = changes.RestoreApp(user, app, names.workspace(request.workspace))
        changed = await self._store.commit(change, context.author(request))
        return pb.RestoreAppResponse(changed=changed)

    async def RevokeUser(
        self, request: pb.RevokeUserRequest, context: CallContext
    ) -> pb.RevokeUserResponse:
        change = changes.RevokeUser(names.user(request.user))
        keys, apps = await self._store.commit(change, context.author(request))
        return pb.RevokeUserResponse(keys=keys, apps=apps)


def read_restrictions(request: Message) -> Restrictions:
    """Reads whichever of `scopes`, `address_allowlist` and `expire_time` the request has set."""
    given = {field.name: value for field, value in request.ListFields()}
    scopes = allowlist = end = None
    if "scopes" in given:
        scopes = scopes_of(given["scopes"].permissions)
        for scope in scopes:
            names.label(scope, "a scope")
    if "address_allowlist" in given:
        allowlist = frozenset(messages.read_allowlist(given["address_allowlist"]).values())
    if "expire_time" in given:
        end = expiry.in_the_future(messages.read_time(given["expire_time"]))
    return Restrictions(scopes, allowlist, end)


def read_workspaces(workspaces: Collection[str]) -> list[str]:
    if not 1 <= len(workspaces) <= limits.APP_WORKSPACES:
        raise Malformed(f"an approval lists 1 to {limits.APP_WORKSPACES} workspaces")
    return list(dict.fromkeys(map(names.workspace, workspaces)))


def read_resource(resource: str) -> str:
    if len(resource) > limits.URI or not resource.isprintable():
        raise Malformed(f"resource is a URL of at most {limits.URI:,} printable characters")
    return resource


def _read_lifted(request: pb.ApproveAppRequest) -> list[str]:
    """Returns the fields of Restrictions that the request clears."""
    lifted, given = [], {field.name for field, _ in request.ListFields()}
    for flag, field, restriction in (
        ("whole_role", "scopes", "scopes"),
        ("all_addresses", "address_allowlist", "addresses"),
        ("never_expires", "expire_time", "expire_time"),
    ):
        if flag in given:
            if field in given:
                raise Malformed(f"set either {field} or {flag}")
            lifted.append(restriction)
    return lifted


def hold_message(hold: Hold) -> common_pb2.Hold:
    return common_pb2.Hold(id=hold.id, workspace=hold.workspace, time=time_message(hold.time))


def _key_message(key: ApiKey) -> pb.ApiKey:
    return pb.ApiKey(
        id=key.id,
        user=key.user,
        workspace=key.workspace,
        name=key.name,
        scopes=scopes_message(key.restrictions.scopes),
        address_allowlist=allowlist_message(key.restrictions.addresses),
        create_time=time_message(key.create_time),
        expire_time=time_message(key.restrictions.expire_time),
        hold=hold_message(key.hold) if key.hold else None,
        last_use_time=time_message(key.last_use_time),
        unused=key.marks.unused,
        outlives_max_age=key.marks.outlives_max_age,
    )


def _app_message(app: ConnectedApp) -> pb.ConnectedApp:
    return pb.ConnectedApp(
        user=app.user,
        app=app.app,
        name=app.name,
        workspaces=app.workspaces,
        scopes=scopes_message(app.restrictions.scopes),
        address_allowlist=allowlist_message(app.restrictions.addresses),
        approve_time=time_message(app.approve_time),
        expire_time=time_message(app.restrictions.expire_time),
        token_count=app.token_count,
        refresh_token_count=app.refresh_token_count,
        redirect_uri=app.redirect_uri,
        default_workspace=app.default_workspace,
        last_token_time=time_message(app.last_token_time),
        holds=map(hold_message, app.holds),
    )
