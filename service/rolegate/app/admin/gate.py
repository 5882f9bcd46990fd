"""Lets an admin RPC read one workspace, after authorizing a request that has `on_behalf_of`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from google.protobuf.descriptor import FieldDescriptor

from rolegate.app import messages
from rolegate.app.checks import Checks
from rolegate.app.context import CallContext
from rolegate.decision.authorize import authorize
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.roster import Roster
from rolegate.decision.workspace import Workspace
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.errors import Malformed
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.concurrency import Threads
from rolegate.store.source import RuleSource
from rolegate.v1 import policy_pb2

_T = TypeVar("_T")


class WorkspaceRequest(Protocol):
    """A request about one workspace, which may be made on someone's behalf."""

    workspace: str

    @property
    def on_behalf_of(self) -> policy_pb2.Caller: ...

    def HasField(self, field_name: Literal["on_behalf_of"], /) -> bool: ...

    def ListFields(self) -> Sequence[tuple[FieldDescriptor, Any]]: ...


class Gate:
    """Each method raises Refused unless the request's caller may do `task` in its workspace."""

    def __init__(self, source: RuleSource, checks: Checks) -> None:
        self.source = source
        self._checks = checks
        # Runs work that can take long, so that checks do not wait for it.
        self.in_thread = Threads(3, "analysis").run

    async def authorize(
        self,
        request: WorkspaceRequest,
        context: CallContext,
        task: Task | None,
        subjects: Iterable[str] | None,
    ) -> tuple[PolicyView, Caller | None]:
        """Returns a policy that answers for `subjects` (None: for all there), and the caller."""
        workspace = request.workspace
        selection = Selection({workspace: None if subjects is None else {ROLE_LINES, *subjects}})
        if caller := read_delegate(request):
            caller = await self._checks.resolve(caller, workspace, context.deadline)
            selection = selection.union(Selection.for_caller(caller, workspace))
        policy = await self.source.refreshed_for(lambda: selection)
        if caller:
            authorize(policy, caller, workspace, task)
            policy = policy.seen_from(workspace)
        return policy, caller

    async def policy(
        self, request: WorkspaceRequest, context: CallContext, task: Task, *subjects: str
    ) -> PolicyView:
        """Returns a policy that answers for the workspace's roles, and for these subjects."""
        policy, _ = await self.authorize(request, context, task, subjects)
        return policy

    async def whole_workspace(
        self, request: WorkspaceRequest, context: CallContext, task: Task | None
    ) -> Policy:
        """Returns a policy that has all of the request's workspace, and no other."""
        policy, _ = await self.authorize(request, context, task, None)
        return policy.only(request.workspace)

    async def read(
        self,
        request: WorkspaceRequest,
        context: CallContext,
        task: Task | None,
        work: Callable[[], Awaitable[_T]],
    ) -> _T:
        """Authorizes again after `work`, since the name may have passed to another customer."""
        if not request.HasField("on_behalf_of"):
            return await work()
        await self.authorize(request, context, task, ())
        found = await work()
        await self.authorize(request, context, task, ())
        return found

    async def roster(self, workspace: Workspace) -> Roster:
        """Returns the workspace's roster, which is made in a thread the first time."""
        if not workspace.has_roster:
            await self.in_thread(lambda: workspace.roster)
        return workspace.roster


def read_delegate(request: WorkspaceRequest) -> Caller | None:
    """Returns on whose behalf a request is made. Their key or app has yet to be looked up."""
    if not request.HasField("on_behalf_of"):
        return None
    if not request.workspace:
        raise Malformed("a request with on_behalf_of must name its workspace")
    if getattr(request, "include_former", False):
        raise Malformed("include_former cannot go with on_behalf_of")
    require_short_lists(request)
    return messages.read_caller(request.on_behalf_of)


def require_short_lists(request: WorkspaceRequest) -> None:
    for field, value in request.ListFields():
        if field.is_repeated and len(value) > limits.DELEGATED_LIST:
            raise Malformed(f"{field.name} is over the limit of {limits.DELEGATED_LIST:,}")
    for change in getattr(request, "changes", ()):
        for _, part in change.ListFields():
            require_short_lists(part)
