"""What the admin RPCs share: reading about one workspace, and making one change.

Each of these judges a request that has `on_behalf_of`, so no RPC reads or writes in another way.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from rolegate.app import messages
from rolegate.app.admin.edits import file_for, read_edit
from rolegate.app.checks import Checks
from rolegate.app.context import CallContext
from rolegate.app.monitor import Monitor
from rolegate.decision.delegation import Delegate
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model import limits, names
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.source import RuleSource
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_changes import RuleChange, commit
from rolegate.store.sql.rule_edits import Edit
from rolegate.store.sql.threads import Threads

_T = TypeVar("_T")


class AdminBase:
    def __init__(
        self,
        source: RuleSource,
        database: Database | None,
        checks: Checks,
        monitor: Monitor,
        departures: MembershipTracker | None,
    ) -> None:
        self._departures = departures
        self._source = source
        self._database = database
        self._checks = checks
        self._monitor = monitor

    async def _policy_for(
        self, request: Any, context: CallContext, task: Task, *subjects: str | None
    ) -> Policy:
        """Right for the roles of the request's workspace, and for some users and groups there.

        None stands for all of them.
        """
        policy, caller = await self._unjudged(request, context, *subjects)
        if caller is not None:
            Delegate(policy, caller, request.workspace, task)
        return policy

    async def _unjudged(
        self, request: Any, context: CallContext, *subjects: str | None
    ) -> tuple[Policy, Caller | None]:
        """That policy, and the caller whom a Delegate must now judge by it."""
        workspace, caller = request.workspace, read_delegate(request)
        wanted = Selection({workspace: {ROLE_LINES}})
        if caller is not None:
            caller = await self._checks.resolve(caller, workspace, context.deadline)
            wanted = Selection.for_caller(caller, workspace)
        wanted.add(workspace, *filter(None, subjects))
        if None in subjects:
            wanted[workspace] = None
        return await self._source.refreshed_for(lambda: wanted), caller

    async def _apart(self, work: Callable[[], _T]) -> _T:
        """For work that can take long, for which checks must not wait."""
        return await self._thread.run(work)

    @cached_property
    def _thread(self) -> Threads:
        """So few, since each that is busy takes a share of the interpreter from the checks."""
        return Threads(1, "analysis")

    async def _indexed(self, policy: Policy, workspace: str) -> Workspace:
        """The workspace, with its directory made."""
        if not (place := policy.place(workspace)).has_directory:
            await self._apart(lambda: place.directory)
        return place

    async def _read(
        self,
        request: Any,
        context: CallContext,
        task: Task,
        work: Callable[[sa.Connection], _T],
        *,
        rules: bool = False,
    ) -> _T | None:
        """What `work` finds in the database, if there is one. See `Database.read` for `rules`."""
        delegated = request.HasField("on_behalf_of")
        if delegated:
            await self._policy_for(request, context, task)
        if task == "credentials" and self._departures:
            await self._departures.try_to_catch_up()
        found = await self._database.read(work, rules=rules) if self._database else None
        if delegated:  # again, since the name could have passed to another customer meanwhile
            await self._policy_for(request, context, task)
        return found

    def _require_database(self, file: str) -> None:
        if self._source.kind == "files":
            path = Path(self._source.name) / file
            raise FailedPrecondition(
                f"rules come from files: edit {path}, or serve with --rules database"
            )

    async def _edit(self, request: Any, context: CallContext) -> dict[str, Any]:
        """Makes one of the changes that `read_edit` knows."""
        self._require_database(file_for(request))
        return await self._change(request, context, *read_edit(request))

    async def _change(
        self, request: Any, context: CallContext, task: Task, edit: Callable[[sa.Connection], Edit]
    ) -> dict[str, Any]:
        author, caller = read_author(request, context), read_delegate(request)
        workspace = getattr(request, "workspace", names.ANY)
        request_id = names.label(request.request_id, "request_id")
        if caller is not None:
            # Only to record the use of a key. The transaction looks it up for itself.
            await self._checks.resolve(caller, workspace, context.deadline)
            if request_id:  # so that nobody can take, or probe for, the ids of others
                request_id = messages.digest(f"{workspace}\n{request_id}", request.on_behalf_of)
        change = RuleChange(
            author,
            workspace,
            getattr(request, "user", ""),
            edit,
            request.if_revision if _has(request, "if_revision") else None,
            request_id,
            messages.digest(author.action, request),
            None if caller is None else (caller, task),
        )
        assert self._database is not None  # it holds the rules
        revision, changed = await self._database.write(lambda c: commit(c, change), Lock.RULES)
        return {"revision": revision, "changed": changed}


def read_delegate(request: Any) -> Caller | None:
    """On whose behalf a request is made, if anyone's. Their key or app has yet to be looked up."""
    if not _has(request, "on_behalf_of"):
        return None
    if not request.workspace:
        raise Malformed("a request with on_behalf_of must name its workspace")
    if getattr(request, "include_former", False):
        raise Malformed("include_former cannot go with on_behalf_of")
    require_short_lists(request)
    return messages.read_caller(request.on_behalf_of)


def require_short_lists(request: Any) -> None:
    for field, value in request.ListFields():
        if field.is_repeated and len(value) > limits.DELEGATED_LIST:
            raise Malformed(f"{field.name} is over the limit of {limits.DELEGATED_LIST:,}")


def read_author(request: Any, context: CallContext) -> Author:
    action = request.DESCRIPTOR.name.removesuffix("Request")
    return Author(action, context.sender, messages.read_actor(request.actor))


def read_filter(request: Any) -> tuple[str, str | None]:
    """The workspace to list, and the one user to list there, if any."""
    return names.workspace(request.workspace), names.user(request.user) if request.user else None


def _has(request: Any, field: str) -> bool:
    return field in request.DESCRIPTOR.fields_by_name and request.HasField(field)
