"""The RPC that says what one person can reach, and through what."""

from datetime import datetime
from functools import partial

from google.protobuf.timestamp_pb2 import Timestamp

from rolegate.analysis.reach import HeldGrant, HeldRole, Reach, grants_of, reach_of
from rolegate.app import messages
from rolegate.app.admin.conditions import approval_message
from rolegate.app.admin.credentials import Credentials
from rolegate.app.admin.gate import Gate, read_delegate
from rolegate.app.admin.suspensions import suspension_message
from rolegate.app.context import CallContext
from rolegate.app.paging import Page
from rolegate.decision.authorize import task_refusal
from rolegate.decision.partial import PolicyView
from rolegate.decision.rights import FOREVER
from rolegate.model import names
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.objects import ObjectType
from rolegate.model.people import EVERYWHERE
from rolegate.model.selection import Selection
from rolegate.store.people.suspensions import Dated, list_suspensions
from rolegate.store.sql.database import Database
from rolegate.v1 import reach_pb2 as pb
from rolegate.v1.workspace_pb2 import ListCredentialsRequest

_MOST_EXCEPTED = 10


class Reaches:
    def __init__(self, gate: Gate, database: Database | None, credentials: Credentials) -> None:
        self._gate = gate
        self._database = database
        self._credentials = credentials

    async def GetReach(
        self, request: pb.GetReachRequest, context: CallContext
    ) -> pb.GetReachResponse:
        user, asker = names.user(request.user), read_delegate(request)
        if not request.workspace:
            return await self._overview(user)
        workspace, page = names.workspace(request.workspace), Page(request)
        search = messages.read_search(request.search)
        # A key, an app or a narrowed token must not learn what else its owner has.
        is_own = asker and asker.user == user and asker.claim is None and asker.scopes is None
        own = asker if is_own else None

        async def authorized() -> tuple[PolicyView, Caller | None]:
            if own is None:
                return await self._gate.authorize(request, context, "view", [user])
            wanted = partial(Selection.for_caller, own, workspace)
            return await self._gate.source.refreshed_for(wanted), own

        # It authorizes twice, as `Gate.read` does, since the name may pass to another customer.
        await authorized()
        suspensions = await self._suspensions(workspace, user)
        theirs = ListCredentialsRequest(workspace=workspace, user=user)
        listed = await self._credentials.ListCredentials(theirs, context)
        policy, caller = await authorized()
        if policy.catalog.groups and names.is_group(user):
            raise Malformed(f'{quoted(user)} starts with "{GROUP_PREFIX}", but this is for people')

        def describe() -> pb.GetReachResponse:
            reach = reach_of(policy, workspace, user, own.groups if own else ())
            if own and (suspensions or task_refusal(policy, own, workspace, None)):
                # Whoever is kept out must not go on watching what their groups are given.
                reach = Reach([], [], {}, [] if suspensions else reach.entries, [])
            return _response(policy, workspace, user, reach, search, page)

        response = await self._gate.in_thread(describe)
        response.workspace = workspace
        no_reasons = own or (caller and task_refusal(policy, caller, workspace, "members"))
        for one in suspensions:
            if one[0].workspace == EVERYWHERE and policy.directory.hides(user):
                continue
            message = suspension_message(one, redacted=caller is not None)
            message.reason = "" if no_reasons else message.reason
            response.suspensions.append(message)
        if caller and not own and task_refusal(policy, caller, workspace, "credentials"):
            response.credentials_omitted = True
        else:
            response.credentials.extend(listed.credentials)
            response.more_credentials = bool(listed.next_page_token)
        return response

    async def _overview(self, user: str) -> pb.GetReachResponse:
        suspensions = await self._suspensions(None, user)
        policy = await self._gate.source.refreshed()
        found = await self._gate.in_thread(
            lambda: {name for name, index in policy.workspaces.items() if user in index.people}
        )
        found.update(suspension.workspace for suspension, _ in suspensions)
        return pb.GetReachResponse(
            user=user,
            suspensions=(suspension_message(one, redacted=False) for one in suspensions),
            workspaces=sorted(found - {EVERYWHERE}),
            has_groups=policy.catalog.groups,
            revision=policy.revision,
        )

    async def _suspensions(self, workspace: str | None, user: str) -> list[Dated]:
        if self._database is None:
            return []
        return await self._database.read(partial(list_suspensions, workspace=workspace, user=user))


def _response(
    policy: PolicyView, workspace: str, user: str, reach: Reach, search: str, page: Page
) -> pb.GetReachResponse:
    response = pb.GetReachResponse(
        user=user,
        roles=map(_role, reach.roles),
        has_groups=policy.catalog.groups,
        revision=policy.revision,
    )
    for group, source, until in reach.places:
        number = messages.GROUP_SOURCE_NUMBERS[source]
        response.groups.add(group=group, source=number, expire_time=_end(until))
    for name, through in reach.permissions.items():
        label = policy.catalog.permissions[name]
        response.permissions.add(name=name, label=label, through=map(_role, through))
    for (kind, name), entry, through in reach.entries:
        of_kind, roles = messages.KIND_NUMBERS[kind], map(_role, through)
        response.entries.add(
            name=name,
            kind=of_kind,
            confirm=entry.confirm,
            through=roles,
            limits=map(str, entry.rates),
            approval=approval_message(entry.approval),
        )

    index, after = policy.workspace_for(workspace, user), page.after.split("\t")
    later = grants_of(policy.catalog, index, user, reach, search, after)
    found, response.next_page_token = page.cut(later, lambda grant: "\t".join(grant[:4]))
    response.grants.extend(_grant(one, policy.catalog.type_of(one.kind), user) for one in found)
    return response


def _grant(grant: HeldGrant, type_: ObjectType, user: str) -> pb.HeldGrant:
    own = type_.for_person(grant.pattern, user) or grant.pattern
    return pb.HeldGrant(
        kind=grant.kind,
        object=grant.pattern,
        access=messages.ACCESS_NUMBERS[grant.access],
        group=grant.group,
        role=grant.role,
        expanded="" if own == grant.pattern else own,
        excepted=type_.protections.cut_from(own)[:_MOST_EXCEPTED] if type_.protections else (),
    )


def _role(role: HeldRole) -> pb.HeldRole:
    return pb.HeldRole(name=role.name, group=role.group, expire_time=_end(role.until))


def _end(until: datetime) -> Timestamp | None:
    return messages.time_message(None if until == FOREVER else until)
