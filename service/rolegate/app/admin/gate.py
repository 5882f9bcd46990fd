"""Lets an admin RPC read one workspace, after authorizing a request that has `on_behalf_of`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from rolegate.app import messages
from rolegate.app.checks import Checks
from rolegate.app.context import CallContext
from rolegate.decision.authorize import authorize
from rolegate.decision.directory import Directory
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.errors import Malformed
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.concurrency import Threads
from rolegate.store.source import RuleSource
from rolegate.store.sql.history import Author
from rolegate.v1 import policy_pb2

_T = TypeVar("_T")


class WorkspaceRequest(Protocol):
    """A request about one workspace, which may be made on someone's behalf."""

    workspace: str

    @property
    def on_behalf_of(self) -> policy_pb2.Caller: ...

    def HasField(self, field_name: Literal["on_behalf_of"], /) -> bool: ...

    def ListFields(self) -> Sequence[tuple[FieldDescriptor, Any]]: ...


class AuthoredRequest(Protocol):
    actor: str

    @property
    def DESCRIPTOR(self) -> Descriptor: ...


class Gate:
    """Each method raises Refused unless the request's caller may do `task` in its workspace."""

    def __init__(self, source: RuleSource, checks: Checks) -> None:
        self._source = source
        self._checks = checks
        # Only one, since each busy thread takes a share of the interpreter from the checks.
        self._thread = Threads(1, "analysis")

    async def policy(
        self, request: WorkspaceRequest, context: CallContext, task: Task | None, *subjects: str
    ) -> PolicyView:
        """Returns a policy that answers for the workspace's roles, and for these subjects."""
        return (await self.policy_and_caller(request, context, task, *subjects))[0]

    async def policy_and_caller(
        self, request: WorkspaceRequest, context: CallContext, task: Task | None, *subjects: str
    ) -> tuple[PolicyView, Caller | None]:
        selection = Selection({request.workspace: {ROLE_LINES, *subjects}})
        return await self._authorized(request, context, task, selection)

    async def whole_workspace(
        self, request: WorkspaceRequest, context: CallContext, task: Task | None
    ) -> Policy:
        """Returns a policy that has all of the request's workspace, and no other."""
        selection = Selection({request.workspace: None})
        policy, _ = await self._authorized(request, context, task, selection)
        return policy.only(request.workspace)

    async def read(
        self,
        request: WorkspaceRequest,
        context: CallContext,
        task: Task,
        work: Callable[[], Awaitable[_T]],
    ) -> _T:
        """Authorizes again after `work`, since the name may have passed to another customer."""
        if not request.HasField("on_behalf_of"):
            return await work()
        await self.policy(request, context, task)
        found = await work()
        await self.policy(request, context, task)
        return found

    async def in_thread(self, work: Callable[[], _T]) -> _T:
        """Runs work that can take long, so that checks do not wait for it."""
        return await self._thread.run(work)

    async def directory(self, workspace: Workspace) -> Directory:
        """Returns the workspace's directory, which is made in a thread the first time."""
        if not workspace.has_directory:
            await self.in_thread(lambda: workspace.directory)
        return workspace.directory

    async def _authorized(
        self,
        request: WorkspaceRequest,
        context: CallContext,
        task: Task | None,
        selection: Selection,
    ) -> tuple[PolicyView, Caller | None]:
        if caller := read_delegate(request):
            caller = await self._checks.resolve(caller, request.workspace, context.deadline)
            selection = selection.union(Selection.for_caller(caller, request.workspace))
        policy = await self._source.refreshed_for(lambda: selection)
        if caller:
            authorize(policy, caller, request.workspace, task)
        return policy, caller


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


def read_author(request: AuthoredRequest, context: CallContext) -> Author:
    action = request.DESCRIPTOR.name.removesuffix("Request")
    return Author(action, context.sender, messages.read_actor(request.actor))
