"""GetAdminAccess, which tells an admin screen what to offer, by the rules that judge changes."""

from collections.abc import Iterable, Iterator, Sequence

from rolegate.app.admin.gate import Gate, require_short_lists
from rolegate.app.context import CallContext
from rolegate.app.messages import object_message
from rolegate.decision.authorize import AdminRights, task_refusal
from rolegate.decision.partial import PolicyView
from rolegate.decision.rights import FOREVER, Right
from rolegate.model import limits, names
from rolegate.model.addresses import WRITE
from rolegate.model.callers import Caller
from rolegate.model.catalog import TASKS
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import GroupMembership, Holding, Membership
from rolegate.store.source import RuleSource
from rolegate.v1 import workspace_pb2 as pb


class Access:
    def __init__(self, source: RuleSource, gate: Gate) -> None:
        self._source = source
        self._gate = gate

    async def GetAdminAccess(
        self, request: pb.GetAdminAccessRequest, context: CallContext
    ) -> pb.GetAdminAccessResponse:
        workspace = names.workspace(request.workspace)
        require_short_lists(request)
        users = list(dict.fromkeys(map(names.user, request.users)))
        policy, caller = await self._gate.policy_and_caller(request, context, None, *users)
        if not policy.knows(workspace):  # a partial policy may only have missed it
            policy = await self._gate.whole_workspace(request, context, None)
        response = await self._gate.in_thread(lambda: _access(policy, workspace, caller, users))
        response.rules_from_files = self._source.kind == "files"
        if response.rules_from_files and {"members", "roles"}.intersection(response.tasks):
            response.policy_folder = self._source.name
        return response


def _access(
    policy: PolicyView, workspace: str, caller: Caller | None, users: Sequence[str]
) -> pb.GetAdminAccessResponse:
    """With no caller, it describes the admin token, which may do anything."""
    admin = AdminRights(policy, caller, workspace, users) if caller else None
    catalog = policy.catalog
    kinds = [ADDRESS, *catalog.objects]
    tasks = [
        task for task in TASKS if not (caller and task_refusal(policy, caller, workspace, task))
    ]
    response = pb.GetAdminAccessResponse(
        tasks=tasks,
        workspace_noun=catalog.workspace_noun,
        has_groups=catalog.groups,
        unknown_workspace=not policy.knows(workspace),
        kinds=(pb.ObjectKind(name=kind, type=catalog.type_of(kind).name) for kind in kinds),
    )
    if admin:
        rights = admin.permanent_rights()
    else:
        rights = [*map(Right, (*catalog.permissions, ANY)), *(Right(ANY, k, WRITE) for k in kinds)]

    def givable(lines: Iterable[tuple[str, Holding]]) -> Iterator[pb.Givable]:
        for name, line in lines:
            if end := admin.latest_end(line) if admin else FOREVER:
                message = pb.Givable(name=name)
                if end != FOREVER:
                    message.expire_time.FromDatetime(end)
                yield message

    if "view" in tasks:
        roles = sorted(policy.workspace_for(workspace).roles())
        response.roles.extend(givable((role, Membership("", role, workspace)) for role in roles))
    if "roles" in tasks:
        response.permissions.extend(right.name for right in rights if not right.kind)
    if "members" in tasks:
        held = sorted(ObjectAccess(r.kind, r.name, r.access) for r in rights if r.access)
        response.objects.extend(map(object_message, held[: limits.DELEGATED_LIST]))
        groups = [
            u.removeprefix(GROUP_PREFIX) for u in users if catalog.groups and names.is_group(u)
        ]
        response.groups.extend(givable((g, GroupMembership("", g, workspace)) for g in groups))
    if admin and {"view", "credentials"}.intersection(tasks):
        response.beyond_own_access.extend(user for user in users if not admin.is_peer(user))
    return response
