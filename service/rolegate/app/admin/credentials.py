"""The RPCs about all keys and apps in a workspace. AccountService has those about one person's."""

from collections.abc import Iterable
from functools import partial

from rolegate.app.accounts import hold_message
from rolegate.app.admin.gate import Gate, read_delegate
from rolegate.app.context import CallContext
from rolegate.app.messages import allowlist_message, scopes_message, time_message
from rolegate.app.paging import BadPageToken, Page
from rolegate.decision import refusals
from rolegate.decision.authorize import authorize, is_peer
from rolegate.decision.member import Member
from rolegate.decision.workspace import Workspace
from rolegate.model import names
from rolegate.model.addresses import overlap
from rolegate.model.callers import Caller
from rolegate.model.catalog import by_new_names
from rolegate.model.decision import Refused
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS
from rolegate.store.credentials.changes import RestoreHeld, RevokeInWorkspace
from rolegate.store.credentials.listing import Position, WorkspaceCredential, WorkspaceFilter
from rolegate.store.credentials.store import CredentialStore, OnBehalf
from rolegate.v1 import workspace_pb2 as pb


class Credentials:
    """`store` is None if there is no database, in which case there are no keys or apps."""

    def __init__(self, gate: Gate, store: CredentialStore | None) -> None:
        self._gate = gate
        self._store = store

    async def ListCredentials(
        self, request: pb.ListCredentialsRequest, context: CallContext
    ) -> pb.ListCredentialsResponse:
        where = WorkspaceFilter(
            names.workspace(request.workspace),
            request.user and names.user(request.user),
            names.label(request.search, "search"),
            names.label(request.hold_id, "hold_id"),
            request.unused,
        )
        page = Page(request)
        after = _read_position(page.after)

        async def fetch() -> list[WorkspaceCredential]:
            store = self._store
            return await store.list_in_workspace(where, after, page.fetch) if store else []

        fetched = await self._gate.read(request, context, "credentials", fetch)
        items, token = page.cut(fetched, lambda item: "\t".join(item.position))
        found = [one for one in map(_message, items) if where.hold_id in ("", one.hold.id)]
        if narrowed := [c for c in found if c.scopes.permissions or c.address_allowlist.addresses]:
            owners = (one.user for one in narrowed)
            policy = await self._gate.policy(request, context, "credentials", *owners)
            for one in narrowed:
                # With rules in files, stored scopes can still have a renamed permission's old name.
                if scopes := one.scopes.permissions:
                    scopes[:] = sorted(by_new_names(scopes, policy.catalog.renamed))
                if one.app and (allowlist := one.address_allowlist.addresses):
                    workspace = policy.workspace_for(where.workspace, one.user)
                    allowlist[:] = allowlist_in(workspace, one.user, allowlist)
        return pb.ListCredentialsResponse(credentials=found, next_page_token=token)

    async def RevokeCredential(
        self, request: pb.RevokeCredentialRequest, context: CallContext
    ) -> pb.RevokeCredentialResponse:
        workspace, user = names.workspace(request.workspace), names.user(request.user)
        caller = read_delegate(request)
        if bool(request.key_id) == bool(request.app):
            raise Malformed("set either key_id or app")
        key_id = request.key_id and names.name(request.key_id, "key_id")
        app = request.app and names.name(request.app, "app")
        author = context.author(request)
        if caller:  # the operator's revocation must work even while the rules are unreadable
            await self._gate.policy(request, context, "credentials", user)
        if self._store is None:
            return pb.RevokeCredentialResponse(changed=False)
        change = RevokeInWorkspace(workspace, user, key_id, app)
        changed = await self._store.commit(change, author, _on_behalf(caller, workspace, user))
        return pb.RevokeCredentialResponse(changed=changed)

    async def RestoreCredentials(
        self, request: pb.RestoreCredentialsRequest, context: CallContext
    ) -> pb.RestoreCredentialsResponse:
        caller, author = read_delegate(request), context.author(request)
        if caller:  # authorize first, so that no other error tells an outsider anything
            await self._gate.policy(request, context, "credentials")
            if caller.claim:
                raise Refused(refusals.person_needed("key" if caller.claim.key_hash else "app"))
        change = _read_restore(request)
        if self._store is None:
            return pb.RestoreCredentialsResponse()
        on_behalf = _on_behalf(caller, change.workspace, change.user)
        restored, still_held = await change.commit(self._store, author, on_behalf)
        return pb.RestoreCredentialsResponse(restored=restored, still_held=still_held)


def allowlist_in(workspace: Workspace, user: str, allowlist: Iterable[str]) -> list[str]:
    """Returns the part of an app's allowlist that its owner is granted in this workspace.

    The rest may name addresses of another workspace, which this one's admins must not see.
    """
    granted = Member(workspace, user, (), None).granted().get(ADDRESS, {})
    return sorted(overlap(granted, set(allowlist)))


def _on_behalf(caller: Caller | None, workspace: str, user: str) -> OnBehalf | None:
    """An admin may manage the credentials only of people who have no permission that they lack."""
    if caller is None:
        return None
    return OnBehalf(
        caller,
        workspace,
        user,
        authorize=partial(authorize, workspace=workspace, task="credentials", peer=user),
        may_manage=lambda policy, admin, owner: is_peer(policy, admin, workspace, owner),
    )


def _read_restore(request: pb.RestoreCredentialsRequest) -> RestoreHeld:
    key_id, app = names.label(request.key_id, "key_id"), names.label(request.app, "app")
    hold_id = names.label(request.hold_id, "hold_id")
    if not request.user and (key_id or app or not hold_id):
        raise Malformed("set user, or else hold_id with neither key_id nor app")
    if key_id and app:
        raise Malformed("set at most one of key_id and app")
    workspace = "" if hold_id and not request.workspace else names.workspace(request.workspace)
    return RestoreHeld(workspace, request.user and names.user(request.user), key_id, app, hold_id)


def _read_position(token: str) -> Position:
    match token.split("\t"):
        case [""]:
            return Position()
        case ["key" | "app" as kind, user, id_]:
            return Position(kind, user, id_)
    raise BadPageToken


def _message(item: WorkspaceCredential) -> pb.Credential:
    kind, user, id_ = item.position
    return pb.Credential(
        user=user,
        key_id=id_ if kind == "key" else "",
        app=id_ if kind == "app" else "",
        name=item.name,
        scopes=scopes_message(item.restrictions.scopes),
        address_allowlist=allowlist_message(item.restrictions.addresses),
        create_time=time_message(item.create_time),
        expire_time=time_message(item.restrictions.expire_time),
        last_use_time=time_message(item.last_use_time),
        hold=hold_message(item.hold) if item.hold else None,
        unused=item.marks.unused,
        outlives_max_age=item.marks.outlives_max_age,
    )
