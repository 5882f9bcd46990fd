"""PolicyService's unary RPCs, which also answer each message of its stream of checks."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter

from rolegate.analysis.subjects import entries_of
from rolegate.app import answers, messages
from rolegate.app.checks import Checks, Outcome, is_final, read_each
from rolegate.app.context import CallContext
from rolegate.decision.identity import size_of_identity
from rolegate.decision.partial import PolicyView
from rolegate.model import limits
from rolegate.model.decision import Decision
from rolegate.model.errors import Malformed
from rolegate.store.concurrency import Threads
from rolegate.v1 import policy_pb2 as pb

_MOST_INLINE = 300  # workspaces and grants that WhoAmI may look at on the event loop
_MOST_FILTERED_INLINE, _MOST_BYTES_INLINE = 50, 4096


class PolicyService:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        # Tool lists wait for WhoAmI, so it does not queue behind an admin's questions.
        self._threads = Threads(2, "identity")
        self._filtering = Threads(2, "filter")

    async def CheckInvoke(
        self, request: pb.CheckInvokeRequest, context: CallContext
    ) -> pb.CheckInvokeResponse:
        _, (outcome,) = await self._check_all((request,), context)
        if isinstance(outcome, Malformed):
            raise outcome
        return answers.check(outcome, pb.CheckInvokeResponse())

    async def BatchCheckInvoke(
        self, request: pb.BatchCheckInvokeRequest, context: CallContext
    ) -> pb.BatchCheckInvokeResponse:
        if len(request.checks) > limits.BATCH_CHECKS:
            raise Malformed(f"the batch is over the limit of {limits.BATCH_CHECKS:,} checks")
        policy, outcomes = await self._check_all(request.checks, context)
        response = pb.BatchCheckInvokeResponse()
        add = response.results.add
        for outcome in outcomes:
            if isinstance(outcome, Decision):
                answers.check(outcome, add())
            else:
                error = pb.CheckError(code=outcome.code, message=str(outcome))
                add(allowed=False, revision=policy.revision, error=error)
        return response

    async def Can(self, request: pb.CanRequest, context: CallContext) -> pb.CanResponse:
        check = pb.CheckInvokeRequest(
            caller=request.caller,
            workspace=request.workspace,
            kind=pb.KIND_PERMISSION,
            tool=request.permission,
            resolved_objects=request.objects[: limits.RESOLVED_OBJECTS + 1],
            call_id=request.call_id,
        )
        answer = await self.CheckInvoke(check, context)
        return pb.CanResponse(
            allowed=answer.allowed,
            refusal=None if answer.allowed else answer.refusal,
            user=answer.user,
            revision=answer.revision,
        )

    async def Filter(self, request: pb.FilterRequest, context: CallContext) -> pb.FilterResponse:
        if (count := len(request.values)) > limits.OBJECTS:
            raise Malformed(f"values are over the limit of {limits.OBJECTS:,}")
        started, caller = perf_counter(), messages.read_caller(request.caller)
        policy, caller = await self._checks.snapshot(caller, request.workspace, context.deadline)
        answer = partial(answers.filtered, policy, caller, request)
        is_small = count <= _MOST_FILTERED_INLINE and request.ByteSize() <= _MOST_BYTES_INLINE
        response = answer() if is_small else await self._filtering.run(answer)
        self._checks.trace("Filter", context, started, policy)
        return response

    async def ReportOutcome(
        self, request: pb.ReportOutcomeRequest, context: CallContext
    ) -> pb.ReportOutcomeResponse:
        await self._checks.report(*messages.read_outcome(request), context.deadline)
        return pb.ReportOutcomeResponse()

    async def ListAllowedTools(
        self, request: pb.ListAllowedToolsRequest, context: CallContext
    ) -> bytes:
        started, caller = perf_counter(), messages.read_caller(request.caller)
        policy, caller = await self._checks.snapshot(caller, request.workspace, context.deadline)
        response = answers.list_tools(policy, caller, request.workspace)
        self._checks.trace("ListAllowedTools", context, started, policy)
        return response

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: CallContext) -> pb.WhoAmIResponse:
        started, caller = perf_counter(), messages.read_caller(request.caller)
        about = request.workspace if request.omit_memberships and request.workspace else None
        policy, caller = await self._checks.snapshot(caller, about, context.deadline)
        workspace, memberships = request.workspace, not request.omit_memberships
        access, grants = not request.omit_access, not (request.omit_access or request.omit_grants)
        answer = partial(answers.who_am_i, policy, caller, workspace, memberships, access, grants)
        if request.HasField("address_allowlist"):
            if not grants:
                raise Malformed("address_allowlist goes with neither omit_access nor omit_grants")
            answer = partial(answer, allowlist=messages.read_allowlist(request.address_allowlist))
        is_small = size_of_identity(policy, caller, workspace, memberships, grants) <= _MOST_INLINE
        response = answer() if is_small else await self._threads.run(answer)
        self._checks.trace("WhoAmI", context, started, policy)
        return response

    async def ListPermissions(
        self, request: pb.ListPermissionsRequest, context: CallContext
    ) -> pb.ListPermissionsResponse:
        started = perf_counter()
        policy = await self._checks.catalog_snapshot(context.deadline)
        names = list(policy.catalog.permissions)
        if prefix := request.entry_prefix:
            entries = (entry for _, entry in entries_of(policy.catalog) if not entry.disabled)
            needed = {name for e in entries if e.name.startswith(prefix) for name in e.requires}
            names = [name for name in names if name in needed]
        permissions = answers.permissions(policy.catalog, names)
        response = pb.ListPermissionsResponse(permissions=permissions)
        self._checks.trace("ListPermissions", context, started, policy)
        return response

    async def GetPathProtection(
        self, request: pb.GetPathProtectionRequest, context: CallContext
    ) -> pb.GetPathProtectionResponse:
        return answers.path_protection(await self._checks.catalog_snapshot(context.deadline))

    async def _check_all(
        self, checks: Sequence[pb.CheckInvokeRequest], context: CallContext
    ) -> tuple[PolicyView, list[Outcome]]:
        started = perf_counter()
        requests = read_each(messages.read_check, checks)
        policy, outcomes = await self._checks.decide_all(requests, context.deadline)
        if tracer := self._checks.tracer:
            seconds = perf_counter() - started
            for check, outcome in zip(checks, outcomes, strict=True):
                if (parent := check.traceparent or context.traceparent) and is_final(outcome):
                    tracer.span("CheckInvoke", parent, seconds, policy, outcome)
        return policy, outcomes
