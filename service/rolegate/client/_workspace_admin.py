"""AdminService for one caller in one workspace, as plain methods."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from rolegate.client._errors import InvalidRequest
from rolegate.client._values import Caller
from rolegate.client.requests import admin_request, fill_caller
from rolegate.v1 import admin_pb2, analysis_pb2, decisions_pb2, policy_pb2, workspace_pb2

Access = Literal["read", "write"]
Send = Callable[[str, Any], Awaitable[Any]]  # calls an RPC of AdminService by its name

_P = ParamSpec("_P")
_T = TypeVar("_T")
_PAGE = 1000


class AsyncWorkspaceAdmin:
    """What a client's `on_behalf_of` gives. It reaches no further than its caller.

    Each method raises `AdminRefused` if the caller may not, and `RolegateError` for all else. Lists
    fetch every page. Changes return False if things were already so. Wherever a `user` gets or
    loses something, it may also be "group:NAME".
    """

    def __init__(self, send: Send, caller: Caller, workspace: str) -> None:
        if not isinstance(caller, Caller):
            raise TypeError("`caller` is a Caller, such as Caller(user) or Caller(token=key)")
        self._send, self._caller, self._workspace = send, caller, workspace

    async def members(self, user: str = "") -> list[admin_pb2.Member]:
        return await self._list("ListMembers", "members", user=user)

    async def set_member(
        self, user: str, roles: Collection[str] | Mapping[str, datetime | None]
    ) -> bool:
        """Gives exactly these roles. A mapping has the end of each, or None for never.

        In a list, a role keeps its end, or takes that of the roles that it replaces, or else that
        of the membership. It fails if that end has passed, or if they end at different times.
        """
        if not isinstance(roles, Mapping):
            return await self._change("SetMember", user=user, roles=_names(roles))
        permanent = [role for role, end in roles.items() if end is None]
        timed = [{"role": r, "expire_time": _aware(roles[r])} for r in roles if r not in permanent]
        fields = {"user": user, "permanent_roles": permanent, "timed_roles": timed}
        return await self._change("SetMember", **fields)

    async def remove_member(self, user: str) -> bool:
        """Their roles, groups, grants, keys and app access here all end."""
        return await self._change("RemoveMember", user=user)

    async def groups(self) -> list[admin_pb2.Group]:
        return whole_groups(await self._list("ListGroups", "groups"))

    async def add_to_group(
        self, user: str, group: str, *, until: datetime | None = None, permanent: bool = False
    ) -> bool:
        """Without `until` or `permanent`, they keep their end in it, or their membership's."""
        end = {"expire_time": _aware(until), "permanent": permanent}
        return await self._change("AddGroupMember", user=user, group=group, **end)

    async def remove_from_group(self, user: str, group: str) -> bool:
        return await self._change("RemoveGroupMember", user=user, group=group)

    async def grants(self, user: str = "") -> list[admin_pb2.ObjectGrant]:
        """The addresses and objects that are granted."""
        return await self._list("ListObjects", "objects", user=user)

    async def grant(
        self, user: str, pattern: str, access: Access, *, kind: str = "address"
    ) -> bool:
        """Sets the access to an address or, with `kind`, to an object."""
        fields = {"user": user, "kind": kind, "object": pattern, "access": access_name(access)}
        return await self._change("GrantObject", **fields)

    async def revoke_grant(self, user: str, pattern: str, *, kind: str = "address") -> bool:
        return await self._change("RevokeObject", user=user, kind=kind, object=pattern)

    async def roles(self) -> list[admin_pb2.Role]:
        """The workspace's own, and those that all share."""
        return await self._list("ListRoles", "roles")

    async def create_role(
        self, name: str, permissions: Collection[str] = (), includes: Collection[str] = ()
    ) -> bool:
        fields = {"permissions": _names(permissions), "includes": _names(includes)}
        return await self._change("CreateRole", name=name, **fields)

    async def update_role(
        self,
        name: str,
        permissions: Collection[str] | None = None,
        includes: Collection[str] | None = None,
        *,
        in_addition: bool = False,
    ) -> bool:
        """Replaces its definition or, `in_addition`, what this workspace adds to a shared role.

        You can leave out only a list that is empty already.
        """
        lists = {"permissions": permissions, "includes": includes}
        fields = {field: _names(given) for field, given in lists.items() if given is not None}
        omitted = lists.keys() - fields.keys()
        for role in await self.roles() if omitted else ():
            for field in omitted:
                if (role.name, role.workspace) == (name, self._workspace) and getattr(role, field):
                    raise InvalidRequest(f"this would drop the role's {field}; give them, or []")
        return await self._change("UpdateRole", name=name, in_addition=in_addition, **fields)

    async def delete_role(self, name: str, *, move_members_to: str = "") -> bool:
        return await self._change("DeleteRole", name=name, move_members_to=move_members_to)

    async def credentials(self, user: str = "") -> list[workspace_pb2.Credential]:
        """The keys and apps that reach the workspace."""
        return await self._list("ListCredentials", "credentials", user=user)

    async def revoke_key(self, user: str, key_id: str) -> bool:
        return await self._change("RevokeCredential", user=user, key_id=key_id)

    async def revoke_app(self, user: str, app: str) -> bool:
        """The app keeps its other workspaces."""
        return await self._change("RevokeCredential", user=user, app=app)

    async def restore_credentials(
        self, user: str = "", *, key_id: str = "", app: str = "", hold_id: str = ""
    ) -> workspace_pb2.RestoreCredentialsResponse:
        """Ends the holds on a user's keys and apps, on one of them, or on all with a `hold_id`."""
        fields = {"user": user, "key_id": key_id, "app": app, "hold_id": hold_id}
        outcome: workspace_pb2.RestoreCredentialsResponse = await self._ask(
            "RestoreCredentials", **fields
        )
        return outcome

    async def explain(
        self, user: str, tool: str, arguments: Mapping[str, object] | None = None
    ) -> analysis_pb2.ExplainResponse:
        """Each step by which that user's call would be decided."""
        response: analysis_pb2.ExplainResponse = await self._ask(
            "Explain", user=user, tool=tool, arguments=dict(arguments or {})
        )
        return response

    async def who_can(
        self,
        tool: str,
        value: str = "",
        *,
        kind: str = "",
        at: datetime | None = None,
        until: datetime | None = None,
    ) -> analysis_pb2.WhoCanResponse:
        """Who may call a tool, on the address or object `value` if one is given.

        With `at`, it is who could then, or from then to `until`. Mind the `uncertainties`.
        """
        request = self._request(
            "WhoCan",
            tool=tool,
            object=value,
            object_kind=kind,
            time=_aware(at),
            end_time=_aware(until),
        )
        response: analysis_pb2.WhoCanResponse = await pages(
            self._send, "WhoCan", request, "holders"
        )
        return response

    async def matrix(self) -> analysis_pb2.GetMatrixResponse:
        response: analysis_pb2.GetMatrixResponse = await pages(
            self._send, "GetMatrix", self._request("GetMatrix"), "roles"
        )
        return response

    async def history(self, user: str = "", *, limit: int = 100) -> list[admin_pb2.HistoryEntry]:
        """The newest `limit` changes."""
        return await self._list("ListHistory", "entries", limit, user=user)

    async def decisions(
        self,
        user: str = "",
        *,
        tool: str = "",
        app: str = "",
        key_id: str = "",
        refused: bool = False,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
    ) -> decisions_pb2.ListDecisionsResponse:
        """The newest `limit` checks that match, and the `gaps` in which some were lost."""
        fields = {"user": user, "tool": tool, "app": app, "key_id": key_id, "refused": refused}
        times = {"since": _aware(since), "until": _aware(until)}
        request = self._request("ListDecisions", **fields, **times)
        response: decisions_pb2.ListDecisionsResponse = await pages(
            self._send, "ListDecisions", request, "decisions", limit
        )
        return response

    async def delete_workspace(self) -> bool:
        """Ends its rules, keys and app access."""
        return await self._change("DeleteWorkspace")

    async def _change(self, method: str, /, **fields: object) -> bool:
        return bool((await self._ask(method, **fields)).changed)

    async def _list(
        self, method: str, field: str, limit: int | None = None, /, **fields: object
    ) -> list[Any]:
        whole = await pages(self._send, method, self._request(method, **fields), field, limit)
        return list(getattr(whole, field))

    async def _ask(self, method: str, /, **fields: object) -> Any:
        return await self._send(method, self._request(method, **fields))

    def _request(self, method: str, /, **fields: object) -> Any:
        try:
            fill_caller(caller := policy_pb2.Caller(), self._caller)
        except (UnicodeError, TypeError) as error:
            raise InvalidRequest(f"the request cannot be sent: {error}") from None
        return admin_request(method, workspace=self._workspace, on_behalf_of=caller, **fields)


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Any, _P], _T]:
    """The same method for an object whose `_async` sends by a blocking client, so never waits."""

    @wraps(method)
    def run(self: Any, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            method(self._async, *arguments, **keywords).send(None)
        except StopIteration as ended:
            result: _T = ended.value
            return result
        raise AssertionError("a blocking call was suspended")

    return run


class WorkspaceAdmin:
    """`AsyncWorkspaceAdmin` for a blocking client, with the same methods."""

    def __init__(self, admin: AsyncWorkspaceAdmin) -> None:
        self._async = admin

    members = blocking(AsyncWorkspaceAdmin.members)
    set_member = blocking(AsyncWorkspaceAdmin.set_member)
    remove_member = blocking(AsyncWorkspaceAdmin.remove_member)
    groups = blocking(AsyncWorkspaceAdmin.groups)
    add_to_group = blocking(AsyncWorkspaceAdmin.add_to_group)
    remove_from_group = blocking(AsyncWorkspaceAdmin.remove_from_group)
    grants = blocking(AsyncWorkspaceAdmin.grants)
    grant = blocking(AsyncWorkspaceAdmin.grant)
    revoke_grant = blocking(AsyncWorkspaceAdmin.revoke_grant)
    roles = blocking(AsyncWorkspaceAdmin.roles)
    create_role = blocking(AsyncWorkspaceAdmin.create_role)
    update_role = blocking(AsyncWorkspaceAdmin.update_role)
    delete_role = blocking(AsyncWorkspaceAdmin.delete_role)
    credentials = blocking(AsyncWorkspaceAdmin.credentials)
    revoke_key = blocking(AsyncWorkspaceAdmin.revoke_key)
    revoke_app = blocking(AsyncWorkspaceAdmin.revoke_app)
    restore_credentials = blocking(AsyncWorkspaceAdmin.restore_credentials)
    explain = blocking(AsyncWorkspaceAdmin.explain)
    who_can = blocking(AsyncWorkspaceAdmin.who_can)
    matrix = blocking(AsyncWorkspaceAdmin.matrix)
    history = blocking(AsyncWorkspaceAdmin.history)
    decisions = blocking(AsyncWorkspaceAdmin.decisions)
    delete_workspace = blocking(AsyncWorkspaceAdmin.delete_workspace)


async def pages(send: Send, method: str, request: Any, field: str, limit: int | None = None) -> Any:
    """The first page, with the items of the others added to its `field`, up to `limit`."""
    if limit is not None and limit < 1:
        raise InvalidRequest("limit must be 1 or more")
    request.page_size = min(limit or _PAGE, _PAGE)
    whole = page = await send(method, request)
    items = getattr(whole, field)
    while page.next_page_token and (limit is None or len(items) < limit):
        request.page_token = page.next_page_token
        page = await send(method, request)
        items.extend(getattr(page, field))
        for gap in getattr(page, "gaps", ()):  # a page of decisions has those of its own time
            if gap not in whole.gaps:
                whole.gaps.append(gap)
    del items[limit or len(items) :]
    whole.ClearField("next_page_token")
    return whole


def whole_groups(parts: Iterable[admin_pb2.Group]) -> list[admin_pb2.Group]:
    """A large group spans pages."""
    groups: dict[str, admin_pb2.Group] = {}
    for part in parts:
        if (group := groups.setdefault(part.name, part)) is not part:
            group.members.extend(part.members)
    return list(groups.values())


def access_name(access: str) -> str:
    if access not in ("read", "write"):
        raise InvalidRequest('access must be "read" or "write"')
    return f"ACCESS_{access.upper()}"


def _names(names: Collection[str]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidRequest('give a list of names, such as ["Viewer"]')
    return list(names)


def _aware(time: datetime | None) -> datetime | None:
    # Without a zone, protobuf would take local time for UTC.
    if time is not None and getattr(time, "tzinfo", None) is None:
        raise InvalidRequest("a time is a datetime with its zone, such as datetime.now(UTC)")
    return time
