"""The RPCs that list workspaces, roles, people, groups and grants.

Each page is made in a thread, since the first one sorts the workspace, and a search passes over it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime
from functools import cache, partial
from heapq import merge, nsmallest
from itertools import chain, groupby, islice, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

from rolegate.app.admin.changes import read_grantee
from rolegate.app.admin.gate import Gate
from rolegate.app.admin.suspensions import SOURCE_NUMBERS
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, GROUP_SOURCE_NUMBERS, read_search, time_message
from rolegate.app.paging import Page
from rolegate.common.text import folded
from rolegate.decision.directory import Directory
from rolegate.decision.holders import NO_HOLDER, Holder, key_of
from rolegate.decision.member import is_member
from rolegate.decision.partial import PolicyView
from rolegate.decision.roster import fold, role_ends
from rolegate.decision.workspace import Workspace
from rolegate.formats.catalog_file import CATALOG
from rolegate.model import limits, names
from rolegate.model.addresses import Access
from rolegate.model.cancellation import cancellable
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.people import EVERYWHERE, DirectoryLink
from rolegate.model.rules import (
    Definition,
    GroupMembership,
    Inclusion,
    Membership,
    PermissionGrant,
    RoleGrant,
    has_ended,
)
from rolegate.store.sql import profiles
from rolegate.store.sql.database import Database
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import common_pb2, suspension_pb2, workspace_pb2

_GRANTS_SHOWN = 10  # for each member, group or role in a list

_T = TypeVar("_T")
_GROUP = attrgetter("group")


class _GroupRow(NamedTuple):
    group: str
    user: str = ""  # empty for a group that has nobody


class Lists:
    def __init__(self, gate: Gate, database: Database | None) -> None:
        self._gate = gate
        self._database = database

    async def ListWorkspaces(
        self, request: workspace_pb2.ListWorkspacesRequest, _: CallContext
    ) -> workspace_pb2.ListWorkspacesResponse:
        page, policy, at = Page(request), await self._gate.source.refreshed(), datetime.now(UTC)
        search = read_search(request.search)

        def answer() -> workspace_pb2.ListWorkspacesResponse:
            with_rules = (name for name, one in policy.workspaces.items() if one.rule_count)
            found, token = page.of((name for name in with_rules if search in name.casefold()), str)
            response = workspace_pb2.ListWorkspacesResponse(
                revision=policy.revision, next_page_token=token
            )
            for workspace in map(policy.workspace, found):
                response.workspaces.add(
                    name=workspace.name,
                    member_count=workspace.roster.member_count(at),
                    rule_count=workspace.rule_count,
                    suspended=policy.directory.suspends_workspace(workspace.name),
                )
            return response

        return await self._gate.in_thread(answer)

    async def ListRoles(
        self, request: pb.ListRolesRequest, context: CallContext
    ) -> pb.ListRolesResponse:
        workspace, page = names.workspace_or_any(request.workspace), Page(request)
        policy = await self._gate.policy(request, context, "view")
        found, token = await self._gate.in_thread(lambda: _roles(policy, workspace, page))
        return pb.ListRolesResponse(roles=found, revision=policy.revision, next_page_token=token)

    async def ListMembers(
        self, request: pb.ListMembersRequest, context: CallContext
    ) -> pb.ListMembersResponse:
        only = [request.user] if request.user else []
        members, fields = await self._people(request, context, only, with_directory=False)
        return pb.ListMembersResponse(members=members, **fields)

    async def ListPeople(
        self, request: pb.ListPeopleRequest, context: CallContext
    ) -> pb.ListPeopleResponse:
        for field, texts in (("users", request.users), ("named", request.named)):
            if len(texts) > limits.NAMED_PEOPLE:
                raise Malformed(f"{field} is over the limit of {limits.NAMED_PEOPLE:,}")
        if request.users and request.named:
            raise Malformed("set users or named, but not both")
        only = await self._named(request, context) if request.named else request.users
        if request.named and not only:
            policy = await self._gate.policy(request, context, "view")
            return pb.ListPeopleResponse(revision=policy.revision)
        people, fields = await self._people(request, context, only, with_directory=True)
        return pb.ListPeopleResponse(people=people, **fields)

    async def ListGroups(
        self, request: pb.ListGroupsRequest, context: CallContext
    ) -> pb.ListGroupsResponse:
        workspace, page = names.workspace(request.workspace), Page(request)
        only, search = request.group and names.group(request.group), read_search(request.search)
        policy, at = await self._gate.whole_workspace(request, context, "view"), datetime.now(UTC)
        if not policy.catalog.groups:
            raise FailedPrecondition(
                f"the catalog has no groups; write groups = true at the top of {CATALOG}"
            )
        index = policy.workspace(workspace)

        def answer(named: Iterable[str]) -> pb.ListGroupsResponse:
            rows = _group_rows(index, request, named, page.after, at)
            found, token = page.cut(rows, "\t".join)
            response = pb.ListGroupsResponse(revision=policy.revision, next_page_token=token)
            for name, some in groupby(found, lambda row: row.group):
                group = response.groups.add(name=name)
                _add_holdings(group, index, GROUP_PREFIX + name, at, request.include_objects)
                for user in filter(None, (row.user for row in some)):
                    places = _places(index.people[user], at, name)
                    group.members.add(
                        user=user,
                        suspended_by=_suspended_by(policy.directory, workspace, user),
                        **_place_fields(places),
                    )
            return response

        if only and search:
            start = page.after.partition(f"{only}\t")[2]
            return await self._with_profiles(request, context, (), start, answer)
        return await self._gate.in_thread(lambda: answer(()))

    async def ListAddresses(
        self, request: pb.ListAddressesRequest, context: CallContext
    ) -> pb.ListAddressesResponse:
        page, (policy, workspace) = Page(request), await self._workspace(request, context)
        last_user, _, last_address = page.after.partition("\t")

        def answer() -> pb.ListAddressesResponse:
            keys = workspace.grant_index.addresses(request.user, (last_user, ADDRESS, last_address))
            found, token = page.cut(keys, lambda key: f"{key[0]}\t{key[2]}")
            response = pb.ListAddressesResponse(revision=policy.revision, next_page_token=token)
            for key in found:
                response.addresses.add(user=key[0], address=key[2], access=_access(workspace, *key))
            return response

        return await self._gate.in_thread(answer)

    async def ListObjects(
        self, request: pb.ListObjectsRequest, context: CallContext
    ) -> pb.ListObjectsResponse:
        name, page = names.workspace_or_any(request.workspace), Page(request)
        only, workspace = request.user and read_grantee(request.user), None
        if name == ANY or only.startswith(ROLE_PREFIX):
            policy = await self._gate.policy(request, context, "view")
        else:
            policy, workspace = await self._workspace(request, context)
        search, after = read_search(request.search), tuple(page.after.split("\t"))

        def answer() -> pb.ListObjectsResponse:
            to_roles = _role_grants(policy, name)
            later = (
                k for k in to_roles if k > after and only in ("", k[0]) and search in fold(k[2])
            )
            to_people = workspace.grant_index.grants(only, search, after) if workspace else ()
            found, token = page.cut(merge(to_people, sorted(later)), "\t".join)
            response = pb.ListObjectsResponse(revision=policy.revision, next_page_token=token)
            for key in found:
                grant = response.objects.add(user=key[0], kind=key[1], object=key[2])
                if key in to_roles:
                    grant.workspace, grant.access = key[3], ACCESS_NUMBERS[to_roles[key]]
                elif workspace:
                    grant.workspace, grant.access = name, _access(workspace, *key)
            return response

        return await self._gate.in_thread(answer)

    async def _people(
        self,
        request: pb.ListMembersRequest | pb.ListPeopleRequest,
        context: CallContext,
        only: Collection[str],
        *,
        with_directory: bool,
    ) -> tuple[list[pb.Member], dict[str, Any]]:
        """Returns a page of the members, or of all in the directory too, and its other fields."""
        name, page, at = names.workspace(request.workspace), Page(request), datetime.now(UTC)
        only, search = sorted({*map(names.user, only)}), read_search(request.search)
        policy, _ = await self._gate.authorize(request, context, "view", only or None)
        workspace = policy.workspace_for(name, *only) if only else policy.only(name).workspace(name)
        role = _read_role(request)

        @cache
        def given_by(group: str) -> dict[str, Any]:
            ends = _roles_of(workspace.holder(GROUP_PREFIX + group), at)
            return {"roles": list(ends), "timed_roles": _timed(ends)}

        def is_listed(user: str, has_profile: bool) -> bool:
            if role:
                ends = role_ends(workspace.people.get(user, NO_HOLDER), workspace.groups)
                return any(held == role and (end is None or end > at) for held, end in ends)
            if user in workspace.people and is_member(workspace, user, at):
                return True
            links = policy.directory.links_of(name, user)
            return with_directory and (has_profile or not all(has_ended(x, at) for x in links))

        def member(user: str) -> pb.Member:
            one = pb.Member(user=user, suspended_by=_suspended_by(policy.directory, name, user))
            if holder := workspace.people.get(user):
                _add_holdings(one, workspace, user, at, request.include_objects)
                places = sorted(_places(holder, at), key=_GROUP)
                for group, some in groupby(places, _GROUP):
                    one.groups.add(name=group, **given_by(group), **_place_fields([*some]))
            return one

        def cut(named: Iterable[str]) -> tuple[list[pb.Member], str]:
            chosen = (user for user in only if user > page.after and search in user.casefold())
            by_id = chosen if only else workspace.roster.users(search, page.after, role)
            listed = (one[0] for one in cancellable(_merged(by_id, named)) if is_listed(*one))
            return page.fill(map(member, listed), lambda one: one.user)

        if search or with_directory:
            members, token = await self._with_profiles(request, context, only, page.after, cut)
        else:
            members, token = await self._gate.in_thread(lambda: cut(()))
        return members, {
            "revision": policy.revision,
            "next_page_token": token,
            "workspace_suspended": policy.directory.suspends_workspace(name),
        }

    async def _named(self, request: pb.ListPeopleRequest, context: CallContext) -> list[str]:
        """Returns the first users whose id, display name or email is in the request's `named`."""
        name, page = names.workspace(request.workspace), Page(request)
        given = [names.label(text, "name") for text in request.named]
        policy = await self._gate.whole_workspace(request, context, "view")
        texts = await self._gate.in_thread(lambda: {*map(folded, given)} - {""})
        everyone = cancellable(policy.workspace(name).people)
        found = await self._gate.in_thread(lambda: {u for u in everyone if folded(u) in texts})
        if database := self._database:
            found |= await database.read(lambda c: profiles.named(c, name, texts))
        return nsmallest(limits.NAMED_PEOPLE + 1, (user for user in found if user > page.after))

    async def _with_profiles(
        self,
        request: pb.ListMembersRequest | pb.ListPeopleRequest | pb.ListGroupsRequest,
        context: CallContext,
        only: Collection[str],
        after: str,
        consume: Callable[[Iterable[str]], _T],
    ) -> _T:
        """Hands `consume` the users whose profiles match the request's search, in order."""
        if self._database is None:
            return await self._gate.in_thread(lambda: consume(()))
        where = request.workspace, request.search, only, after
        read = partial(self._database.read, lambda c: consume(profiles.search(c, *where)))
        return await self._gate.read(request, context, "view", read)

    async def _workspace(
        self, request: pb.ListAddressesRequest | pb.ListObjectsRequest, context: CallContext
    ) -> tuple[PolicyView, Workspace]:
        """Returns the policy, and the workspace's rules for the request's user or for all."""
        workspace = names.workspace(request.workspace)
        if request.user:
            policy = await self._gate.policy(request, context, "view", names.user(request.user))
            return policy, policy.workspace_for(workspace, request.user)
        policy = await self._gate.whole_workspace(request, context, "view")
        return policy, policy.workspace(workspace)


def _merged(by_id: Iterable[str], named: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Yields each user of two sorted lists once, with whether the second list has them."""
    both = merge(zip(by_id, repeat(False)), zip(named, repeat(True)))
    return (max(same) for _, same in groupby(both, itemgetter(0)))


def _roles(policy: PolicyView, workspace: str, page: Page) -> tuple[list[pb.Role], str]:
    lines = defaultdict(list)
    for where in {ANY, workspace}:
        for rule in policy.definitions(where):
            lines[f"{rule.role}\t{where}"].append(rule)
    keys, token = page.of(lines, str)
    roles = []
    for some in map(lines.__getitem__, keys):
        roles.append(role := pb.Role(workspace=some[0].workspace, name=some[0].role))
        for rule in some:
            if isinstance(rule, Inclusion):
                role.includes.append(rule.included)
            elif isinstance(rule, PermissionGrant):
                role.permissions.append(rule.permission)
        objects = _highest(some)
        for (_, kind, pattern, _), access in islice(objects.items(), _GRANTS_SHOWN):
            role.objects.add(kind=kind, object=pattern, access=ACCESS_NUMBERS[access])
        role.object_count = len(objects)
    return roles, token


def _role_grants(policy: PolicyView, workspace: str) -> dict[tuple[str, ...], Access]:
    """Returns the grants to roles that apply in a workspace, as `_highest` does."""
    return _highest(chain.from_iterable(map(policy.definitions, {ANY, workspace})))


def _highest(lines: Iterable[Definition]) -> dict[tuple[str, ...], Access]:
    """Maps each "role:NAME", kind, pattern and workspace to its access. "write" is sorted last."""
    grants = (line for line in lines if isinstance(line, RoleGrant))
    return {(ROLE_PREFIX + g.role, g.kind, g.pattern, g.workspace): g.access for g in grants}


def _suspended_by(
    directory: Directory, workspace: str, user: str
) -> list[suspension_pb2.SuspensionSource.ValueType]:
    sources = {*directory.suspenders(workspace, user), *directory.suspenders(EVERYWHERE, user)}
    return sorted(SOURCE_NUMBERS[source] for source in sources)


def _add_holdings(
    message: pb.Member | pb.Group, workspace: Workspace, subject: str, at: datetime, grants: bool
) -> None:
    holder = workspace.holder(subject)
    message.roles.extend(holder.roles)
    message.timed_roles.extend(_timed(_roles_of(holder, at)))
    if grants and holder.granted:
        index = workspace.grant_index
        objects = (key for key in index.grants(subject) if key[1] != ADDRESS)
        for key in islice(chain(index.addresses(subject), objects), _GRANTS_SHOWN):
            message.objects.add(kind=key[1], object=key[2], access=_access(workspace, *key))
        message.object_count = len(holder.granted)


def _timed(ends: dict[str, datetime | None]) -> list[pb.TimedRole]:
    return [pb.TimedRole(role=r, expire_time=time_message(end)) for r, end in ends.items() if end]


def _read_role(request: pb.ListMembersRequest | pb.ListPeopleRequest | pb.ListGroupsRequest) -> str:
    role = getattr(request, "role", "")
    return role and names.role(role)


def _access(
    workspace: Workspace, subject: str, kind: str, pattern: str
) -> common_pb2.Access.ValueType:
    return ACCESS_NUMBERS[max(workspace.holder(subject).granted[key_of(kind, pattern)].accesses)]


def _group_rows(
    workspace: Workspace,
    request: pb.ListGroupsRequest,
    named: Iterable[str],
    after: str,
    at: datetime,
) -> Iterator[_GroupRow]:
    """Yields the rows in order, after a page's token. `named` match the search by their profile."""
    roster, search, only = workspace.roster, read_search(request.search), request.group
    role, (last_group, _, last_user) = _read_role(request), after.partition("\t")

    def people(group: str) -> Iterator[_GroupRow]:
        start = last_user if group == last_group else ""
        for user, _ in _merged(roster.users_in(group, search if only else "", start), named):
            if _places(workspace.people.get(user, NO_HOLDER), at, group):
                yield _GroupRow(group, user)

    for group in [only] if only else cancellable(roster.groups(search, last_group)):
        if group < last_group:
            continue
        if role and role not in _roles_of(workspace.holder(GROUP_PREFIX + group), at):
            continue
        first = next(rows := people(group), None)
        if first and not request.omit_members:
            yield first
            yield from rows
        elif group > last_group and (first or group in workspace.groups.by_name):
            yield _GroupRow(group)


def _roles_of(holder: Holder, at: datetime) -> dict[str, datetime | None]:
    """Returns the roles that are still held, sorted, each with the latest end of its lines."""
    timed = (link for link in holder.links if isinstance(link, Membership))
    held = [(link.role, link.until) for link in timed if not has_ended(link, at)]
    held += dict.fromkeys(holder.roles).items()
    return dict(sorted(held, key=lambda line: (line[0], line[1] is None, line[1])))


def _places(holder: Holder, at: datetime, group: str = "") -> list[GroupMembership]:
    """Returns the lines that put someone in a group at present, or in this one group."""
    links = (link for link in holder.links if isinstance(link, GroupMembership))
    return [link for link in links if group in ("", link.group) and not has_ended(link, at)]


def _place_fields(places: Collection[GroupMembership]) -> dict[str, Any]:
    """Returns when someone's place in one group ends, and what puts them there."""
    ends = [link.until for link in places if link.until]
    sources = {link.source if isinstance(link, DirectoryLink) else "rule" for link in places}
    return {
        "expire_time": max(ends) if len(ends) == len(places) else None,
        "sources": sorted(GROUP_SOURCE_NUMBERS[source] for source in sources),
    }
