"""The RPCs that an admin screen calls before a change: what can be given, and what would happen."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from heapq import nsmallest
from itertools import chain, islice, starmap

from rolegate.analysis.impact import MOST_NAMED, Held, Impact
from rolegate.analysis.pattern_diff import GrantChange
from rolegate.analysis.pattern_typos import warning_for
from rolegate.analysis.subjects import entries_of, highest
from rolegate.app.admin.changes import Changes, DelegableRequest, parts_of
from rolegate.app.admin.gate import Gate, read_delegate, require_short_lists
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, KIND_NUMBERS, object_message, time_message
from rolegate.decision.authorize import AdminRights, task_refusal
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right
from rolegate.model import limits, names
from rolegate.model.addresses import READ, WRITE
from rolegate.model.callers import Caller
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import KINDS, TASKS, Catalog, Task
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import (
    GroupMembership,
    Inclusion,
    Membership,
    PermissionSource,
    RoleGrant,
    Rule,
    line_of,
)
from rolegate.v1 import admin_pb2, workspace_pb2
from rolegate.v1 import analysis_pb2 as pb
from rolegate.v1.common_pb2 import ACCESS_UNSPECIFIED
from rolegate.v1.invitation_pb2 import LeaveWorkspaceRequest

_MOST_LINES, _MOST_EFFECTS = 100, 50


class Previews:
    def __init__(self, gate: Gate, changes: Changes) -> None:
        self._gate = gate
        self._changes = changes

    async def PreviewChange(
        self, request: admin_pb2.PreviewChangeRequest, context: CallContext
    ) -> pb.PreviewChangeResponse:
        workspace, caller = names.workspace(request.workspace), read_delegate(request)
        if (which := request.WhichOneof("change")) is None:
            raise Malformed("set one change")
        asked: DelegableRequest | LeaveWorkspaceRequest = getattr(request, which)
        if asked.workspace != workspace or asked.HasField("on_behalf_of"):
            raise Malformed("the change must name the same workspace, and have no on_behalf_of")
        if caller:
            require_short_lists(asked)
        self._changes.require_database(asked)

        task: Task | None = None if isinstance(asked, LeaveWorkspaceRequest) else "view"
        dry_run = partial(self._changes.dry_run, asked, caller, context)
        revision, _, edit = await self._gate.read(request, context, task, dry_run)
        # This may be newer than the revision. If that matters, `if_revision` stops the change.
        policy = await self._gate.whole_workspace(request, context, task)

        def describe() -> pb.PreviewChangeResponse:
            added, removed = edit.added, edit.removed
            in_effect = {*added, *_dormant_rows(policy, workspace, added)}
            # Removing a member also forgets the groups that were seen at their sign-ins.
            links = (policy.directory.links_of(workspace, user) for user in edit.revoked_users)
            forgotten = [link for link in chain(*links) if link.source != "scim"]
            impact = Impact(policy, workspace, in_effect, {*removed, *forgotten})
            subjects = {getattr(part, "user", "") for part in parts_of(asked)} - {""}
            response = _effects(impact, subjects | {*edit.revoked_users}, added, removed)
            if removed or forgotten:
                _add_last_rights(response, impact.last_rights(caller))
            response.leaves_no_owner = caller is None and bool(removed) and impact.leaves_no_owner()
            response.warning = warning_for(added, policy.catalog, plain=True)
            response.changed |= bool(forgotten)
            response.revision = revision
            return response

        return await self._gate.in_thread(describe)

    async def GetAdminAccess(
        self, request: workspace_pb2.GetAdminAccessRequest, context: CallContext
    ) -> workspace_pb2.GetAdminAccessResponse:
        workspace = names.workspace(request.workspace)
        require_short_lists(request)
        users = list(dict.fromkeys(map(names.user, request.users)))
        policy, caller = await self._gate.authorize(request, context, None, users)
        if not policy.knows(workspace):  # a partial policy may only have missed it
            policy = await self._gate.whole_workspace(request, context, None)
        access = partial(_access, policy, workspace, caller, users, request.omit_grants)
        response = await self._gate.in_thread(access)
        response.rules_from_files = self._gate.source.kind == "files"
        if response.rules_from_files and {"members", "roles"}.intersection(response.tasks):
            response.policy_folder = self._gate.source.name
        return response


def _effects(
    impact: Impact, subjects: Collection[str], added: Collection[Rule], removed: Collection[Rule]
) -> pb.PreviewChangeResponse:
    effects, grants = impact.effects(), defaultdict[GrantChange, list[str]](list)
    for subject in cancellable(sorted(subjects)):
        for change in impact.grant_changes(subject):
            grants[change].append(subject)
    longest = max(map(len, (added, removed, grants)))
    response = pb.PreviewChangeResponse(
        changed=bool(added or removed),
        added=nsmallest(_MOST_LINES, map(line_of, added)),
        removed=nsmallest(_MOST_LINES, map(line_of, removed)),
        truncated=longest > _MOST_LINES or len(effects) > _MOST_EFFECTS,
    )
    for effect, users, count in effects[:_MOST_EFFECTS]:
        gained, lost = ([one for one in some if isinstance(one, Held)] for some in effect[:2])
        objects = [one for one in effect.gained if isinstance(one, GrantChange)]
        objects += (one.reversed() for one in effect.lost if isinstance(one, GrantChange))
        response.truncated |= len(objects) > _MOST_LINES
        response.role_effects.add(
            users=users,
            user_count=count,
            gained=_entries(gained),
            lost=_entries(lost),
            gained_permissions=[name for what, name in gained if what == "permission"],
            lost_permissions=[name for what, name in lost if what == "permission"],
            joins=Held("membership") in gained,
            leaves=Held("membership") in lost,
            start_time=effect.start,
            end_time=effect.until,
            objects=map(_object_effect, objects[:_MOST_LINES]),
        )
    response.object_effects.extend(starmap(_object_effect, islice(grants.items(), _MOST_LINES)))
    return response


def _add_last_rights(response: pb.PreviewChangeResponse, lost: Collection[Right]) -> None:
    grants = highest(ObjectAccess(one.kind, one.name, one.access) for one in lost if one.access)
    response.last_grants.extend(map(object_message, grants[:_MOST_LINES]))
    response.last_permissions.extend(sorted(one.name for one in lost if not one.kind))
    response.truncated |= len(grants) > _MOST_LINES


def _object_effect(change: GrantChange, users: Sequence[str] = ()) -> pb.ObjectEffect:
    return pb.ObjectEffect(
        kind=change.kind,
        object=change.pattern,
        before=ACCESS_NUMBERS[change.before] if change.before else ACCESS_UNSPECIFIED,
        after=ACCESS_NUMBERS[change.after] if change.after else ACCESS_UNSPECIFIED,
        excepted=change.excepted[:_MOST_LINES],
        users=users[:MOST_NAMED],
        user_count=len(users),
    )


def _dormant_rows(policy: Policy, workspace: str, added: Collection[Rule]) -> list[Rule]:
    """Returns the rows that name a role which does not exist yet, but which `added` defines."""
    defined = {rule.role for rule in added if isinstance(rule, PermissionSource)}
    idle = (problem.rule for problem in policy.problems.get(workspace, ()) if problem.unknown_role)
    return [
        rule
        for rule in idle
        if (isinstance(rule, Membership | RoleGrant) and rule.role in defined)
        or (isinstance(rule, Inclusion) and rule.included in defined)
    ]


def _entries(held: Collection[Held]) -> list[pb.EntryName]:
    entries = ((kind, name) for kind in KINDS for what, name in held if what == kind)
    return [pb.EntryName(name=name, kind=KIND_NUMBERS[kind]) for kind, name in entries]


def _only_written(catalog: Catalog) -> set[str]:
    """Returns the kinds of object that some tool takes, but none just to read."""
    uses = {(one.kind, one.access) for _, entry in entries_of(catalog) for one in entry.objects}
    uses.update(
        (ADDRESS, access) for _, entry in entries_of(catalog) for _, access in entry.addresses
    )
    return {kind for kind, _ in uses if (kind, READ) not in uses}


def _access(
    policy: PolicyView,
    workspace: str,
    caller: Caller | None,
    users: Sequence[str],
    omit_grants: bool,
) -> workspace_pb2.GetAdminAccessResponse:
    """With no caller, it describes the admin token, which may do anything."""
    admin = caller and AdminRights(
        policy, caller, workspace, users, unsafe_ignore_grants=omit_grants
    )
    catalog = policy.catalog
    kinds = [ADDRESS, *catalog.objects]
    tasks = [t for t in TASKS if not (caller and task_refusal(policy, caller, workspace, t))]
    response = workspace_pb2.GetAdminAccessResponse(
        tasks=tasks,
        workspace_noun=catalog.workspace_noun,
        has_groups=catalog.groups,
        has_approvals=any(tool.approval for tool in catalog.tools.values()),
        unknown_workspace=not policy.knows(workspace),
        workspace_suspended=policy.directory.suspends_workspace(workspace),
    )
    only_written = _only_written(catalog) if "view" in tasks else ()
    for kind in kinds:
        type_ = catalog.type_of(kind)
        protected = type_.protected_patterns if "view" in tasks else ()
        response.kinds.add(
            name=kind,
            type=type_.name,
            protected=protected[: limits.DELEGATED_LIST],
            only_written=kind in only_written,
        )
    if admin:
        rights = admin.permanent_rights()
        if (last := admin.member_until) != FOREVER:
            response.expire_time.FromDatetime(last)
    else:
        rights = [*map(Right, (*catalog.permissions, ANY)), *(Right(ANY, k, WRITE) for k in kinds)]

    def givable(name: str, line: Membership | GroupMembership) -> Iterator[workspace_pb2.Givable]:
        if end := admin.latest_end(line) if admin else FOREVER:
            until = None if end == FOREVER else time_message(end)
            yield workspace_pb2.Givable(name=name, expire_time=until)

    if "view" in tasks:
        for role in cancellable(sorted(policy.workspace_for(workspace).roles())):
            response.roles.extend(givable(role, Membership("", role, workspace)))
    if "roles" in tasks:
        response.permissions.extend(right.name for right in rights if not right.kind)
    if {"members", "roles"}.intersection(tasks) and not omit_grants:
        held = sorted(ObjectAccess(r.kind, r.name, r.access) for r in rights if r.access)
        response.objects.extend(map(object_message, held[: limits.DELEGATED_LIST]))
    if "members" in tasks and not omit_grants:
        for subject in filter(names.is_group, cancellable(users) if catalog.groups else ()):
            group = subject.removeprefix(GROUP_PREFIX)
            response.groups.extend(givable(group, GroupMembership("", group, workspace)))
    if admin and {"view", "credentials"}.intersection(tasks):
        response.beyond_own_access.extend(user for user in users if not admin.is_peer(user))
    return response
