"""The RPC that tries a change without making it."""

from collections.abc import Collection
from dataclasses import replace
from heapq import nsmallest

import sqlalchemy as sa

from rolegate.analysis.impact import Held, Impact
from rolegate.app.admin.base import AdminBase, read_author, read_delegate, require_short_lists
from rolegate.app.admin.edits import file_for, read_edit
from rolegate.app.context import CallContext
from rolegate.app.messages import ACCESS_NUMBERS, KIND_NUMBERS
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.catalog import KINDS
from rolegate.model.errors import Malformed
from rolegate.model.rules import Definition, Inclusion, Membership, Rule, line_of
from rolegate.store.sql import revisions
from rolegate.store.sql.rule_changes import Judged, RuleChange, judge_change
from rolegate.v1 import admin_pb2
from rolegate.v1 import analysis_pb2 as pb

_MOST_LINES, _MOST_EFFECTS = 100, 50


class Previews(AdminBase):
    async def PreviewChange(
        self, request: admin_pb2.PreviewChangeRequest, context: CallContext
    ) -> pb.PreviewChangeResponse:
        workspace, caller = names.workspace(request.workspace), read_delegate(request)
        if (which := request.WhichOneof("change")) is None:
            raise Malformed("set one change")
        asked = getattr(request, which)
        if asked.workspace != workspace or asked.HasField("on_behalf_of"):
            raise Malformed("the change must name the same workspace, and have no on_behalf_of")
        self._require_database(file_for(asked))
        task, edit = read_edit(asked)
        if caller is not None:
            require_short_lists(asked)
            caller = await self._checks.resolve(caller, workspace, context.deadline)
        user = getattr(asked, "user", "")
        # With no claim left, judging takes no lock.
        delegate = None if caller is None else (replace(caller, claim=None), task)
        change = RuleChange(
            read_author(asked, context), workspace, user, edit, on_behalf_of=delegate
        )

        def read(connection: sa.Connection) -> tuple[int, Judged]:
            return revisions.newest(connection), judge_change(connection, change)

        found = await self._read(request, context, "view", read, rules=True)
        assert found is not None  # the database holds the rules
        revision, (_, _, added, removed) = found
        # It may be newer than the revision. If that matters, `if_revision` stops the change.
        policy = await self._policy_for(request, context, "view", None)

        def describe() -> pb.PreviewChangeResponse:
            impact = Impact(
                policy, workspace, {*added, *_idle_rows(policy, workspace, added)}, removed
            )
            response = _effects(impact, user, added, removed)
            response.leaves_no_owner = caller is None and bool(removed) and impact.leaves_no_owner()
            response.revision = str(revision)
            return response

        await self._indexed(policy, workspace)  # first, so that the trial inherits the directory
        return await self._apart(describe)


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


def _idle_rows(policy: Policy, workspace: str, added: Collection[Rule]) -> list[Rule]:
    """Those that name a role which does not exist yet, and would count once it does."""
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
