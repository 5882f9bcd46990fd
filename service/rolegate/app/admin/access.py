"""The RPC that tells an admin screen what to offer. The judge of changes answers it too."""

from collections.abc import Iterable, Iterator, Sequence

from rolegate.app.admin.base import AdminBase, require_short_lists
from rolegate.app.context import CallContext
from rolegate.app.messages import object_message
from rolegate.decision.delegation import Delegate, roles_in
from rolegate.decision.policy import Policy
from rolegate.decision.rights import FOREVER, Right
from rolegate.model import limits, names
from rolegate.model.addresses import WRITE
from rolegate.model.catalog import TASKS
from rolegate.model.decision import Refused
from rolegate.model.names import ANY, GROUP_PREFIX
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import GroupMembership, Holding, Membership
from rolegate.v1 import workspace_pb2 as pb


class Access(AdminBase):
    async def GetAdminAccess(
        self, request: pb.GetAdminAccessRequest, context: CallContext
    ) -> pb.GetAdminAccessResponse:
        workspace = names.workspace(request.workspace)
        require_short_lists(request)
        users = list(dict.fromkeys(map(names.user, request.users)))
        policy, caller = await self._unjudged(request, context, *users)
        delegate = None if caller is None else Delegate(policy, caller, workspace, None)
        response = await self._apart(lambda: _access(policy, workspace, delegate, users))
        response.rules_from_files = self._source.kind == "files"
        if response.rules_from_files and {"members", "roles"}.intersection(response.tasks):
            response.policy_folder = self._source.name
        return response


def _access(
    policy: Policy, workspace: str, delegate: Delegate | None, users: Sequence[str]
) -> pb.GetAdminAccessResponse:
    """With no delegate, it is the admin token's."""
    catalog = policy.catalog
    kinds = [ADDRESS, *catalog.objects]
    tasks = [task for task in TASKS if not (delegate and delegate.task_refusal(task))]
    response = pb.GetAdminAccessResponse(
        tasks=tasks,
        workspace_noun=catalog.workspace_noun,
        has_groups=catalog.groups,
        unknown_workspace=workspace not in policy.workspaces,
        kinds=(pb.ObjectKind(name=kind, type=catalog.type_of(kind).name) for kind in kinds),
    )
    if delegate:
        rights = delegate.lasting_rights()
    else:
        rights = [*map(Right, (*catalog.permissions, ANY)), *(Right(ANY, k, WRITE) for k in kinds)]

    def givable(lines: Iterable[tuple[str, Holding]]) -> Iterator[pb.Givable]:
        for name, line in lines:
            if end := delegate.latest_end(line) if delegate else FOREVER:
                message = pb.Givable(name=name)
                if end != FOREVER:
                    message.expire_time.FromDatetime(end)
                yield message

    if "view" in tasks:
        roles = sorted(roles_in(policy.place(workspace)))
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
    if delegate and {"view", "credentials"}.intersection(tasks):
        for user in users:
            try:
                delegate.require_peer(user)
            except Refused:
                response.beyond_own_access.append(user)
    return response
