"""PreviewChange, which tells what a change would do without making it."""

from collections.abc import Collection
from functools import partial
from heapq import nsmallest

from rolegate.analysis.impact import Held, Impact
from rolegate.app.admin.changes import Changes, DelegableRequest
from rolegate.app.admin.gate import Gate, read_delegate, require_short_lists
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, KIND_NUMBERS
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.catalog import KINDS
from rolegate.model.errors import Malformed
from rolegate.model.rules import Definition, Inclusion, Membership, Rule, line_of
from rolegate.v1 import admin_pb2
from rolegate.v1 import analysis_pb2 as pb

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
        asked: DelegableRequest = getattr(request, which)
        if asked.workspace != workspace or asked.HasField("on_behalf_of"):
            raise Malformed("the change must name the same workspace, and have no on_behalf_of")
        if caller:
            require_short_lists(asked)
        self._changes.require_database(asked)

        dry_run = partial(self._changes.dry_run, asked, caller, context)
        revision, _, edit = await self._gate.read(request, context, "view", dry_run)
        # This may be newer than the revision. If that matters, `if_revision` stops the change.
        policy = await self._gate.whole_workspace(request, context, "view")
        await self._gate.directory(policy.workspace(workspace))  # the edited workspace inherits it

        def describe() -> pb.PreviewChangeResponse:
            added, removed = edit.added, edit.removed
            in_effect = {*added, *_dormant_rows(policy, workspace, added)}
            impact = Impact(policy, workspace, in_effect, removed)
            response = _effects(impact, getattr(asked, "user", ""), added, removed)
            response.leaves_no_owner = caller is None and bool(removed) and impact.leaves_no_owner()
            response.revision = revision
            return response

        return await self._gate.in_thread(describe)


def _effects(
    impact: Impact, user: str, added: Collection[Rule], removed: Collection[Rule]
) -> pb.PreviewChangeResponse:
    effects, grants = impact.effects(), impact.grant_changes(user) if user else []
    longest = max(map(len, (added, removed, grants)))
    response = pb.PreviewChangeResponse(
        changed=bool(added or removed),
        added=nsmallest(_MOST_LINES, map(line_of, added)),
        removed=nsmallest(_MOST_LINES, map(line_of, removed)),
        truncated=longest > _MOST_LINES or len(effects) > _MOST_EFFECTS,
    )
    for (gained, lost, start, until), users, count in effects[:_MOST_EFFECTS]:
        response.role_effects.add(
            users=users,
            user_count=count,
            gained=_entries(gained),
            lost=_entries(lost),
            gained_permissions=[name for what, name in gained if what == "permission"],
            lost_permissions=[name for what, name in lost if what == "permission"],
            joins=Held("membership") in gained,
            leaves=Held("membership") in lost,
            start_time=start,
            end_time=until,
        )
    for grant in grants[:_MOST_LINES]:
        response.object_effects.add(
            kind=grant.kind,
            object=grant.pattern,
            before=grant.before and ACCESS_NUMBERS[grant.before],
            after=grant.after and ACCESS_NUMBERS[grant.after],
            excepted=grant.excepted[:_MOST_LINES],
        )
    return response


def _dormant_rows(policy: Policy, workspace: str, added: Collection[Rule]) -> list[Rule]:
    """Returns the rows that name a role which does not exist yet, but which `added` defines."""
    defined = {rule.role for rule in added if isinstance(rule, Definition)}
    idle = (problem.rule for problem in policy.problems.get(workspace, ()) if problem.unknown_role)
    return [
        rule
        for rule in idle
        if (isinstance(rule, Membership) and rule.role in defined)
        or (isinstance(rule, Inclusion) and rule.included in defined)
    ]


def _entries(held: Collection[Held]) -> list[pb.EntryName]:
    entries = ((kind, name) for kind in KINDS for what, name in held if what == kind)
    return [pb.EntryName(name=name, kind=KIND_NUMBERS[kind]) for kind, name in entries]
