"""PolicyService's unary RPCs, which also answer each message of its stream of checks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import Protocol, TypeVar

from rolegate.app import answers, messages
from rolegate.app.checks import Checks, Outcome, is_final, read_each
from rolegate.app.context import CallContext
from rolegate.decision.partial import PolicyView
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.decision import Decision
from rolegate.model.errors import Malformed
from rolegate.v1 import policy_pb2 as pb

_T = TypeVar("_T")


class Tracer(Protocol):
    """Makes a span for each answer that has a W3C traceparent."""

    def checked(
        self,
        parents: Iterable[str],
        seconds: float,
        policy: PolicyView,
        outcomes: Iterable[Outcome],
    ) -> None: ...

    def answered(self, method: str, parent: str, seconds: float, policy: PolicyView) -> None: ...


class PolicyService:
    def __init__(self, checks: Checks, tracer: Tracer | None) -> None:
        self._checks = checks
        self._tracer = tracer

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

    async def ReportOutcome(
        self, request: pb.ReportOutcomeRequest, context: CallContext
    ) -> pb.ReportOutcomeResponse:
        await self._checks.report(*messages.read_outcome(request), context.deadline)
        return pb.ReportOutcomeResponse()

    async def ListAllowedTools(
        self, request: pb.ListAllowedToolsRequest, context: CallContext
    ) -> bytes:
        return await self._describe(
            "ListAllowedTools", answers.list_tools, request, request.workspace, context
        )

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: CallContext) -> pb.WhoAmIResponse:
        omit = request.omit_memberships
        answer = partial(answers.who_am_i, memberships=not omit)
        about = request.workspace if omit and request.workspace else None
        return await self._describe("WhoAmI", answer, request, about, context)

    async def ListPermissions(
        self, request: pb.ListPermissionsRequest, context: CallContext
    ) -> pb.ListPermissionsResponse:
        started = perf_counter()
        policy = await self._checks.catalog_snapshot(context.deadline)
        response = answers.list_permissions(policy.catalog)
        if self._tracer:
            seconds = perf_counter() - started
            self._tracer.answered("ListPermissions", context.traceparent, seconds, policy)
        return response

    async def GetPathProtection(
        self, request: pb.GetPathProtectionRequest, context: CallContext
    ) -> pb.GetPathProtectionResponse:
        return answers.path_protection(await self._checks.catalog_snapshot(context.deadline))

    async def _describe(
        self,
        method: str,
        answer: Callable[[PolicyView, Caller, str], _T],
        request: pb.ListAllowedToolsRequest | pb.WhoAmIRequest,
        about: str | None,
        context: CallContext,
    ) -> _T:
        started = perf_counter()
        caller = messages.read_caller(request.caller)
        policy, caller = await self._checks.snapshot(caller, about, context.deadline)
        response = answer(policy, caller, request.workspace)
        if self._tracer:
            self._tracer.answered(method, context.traceparent, perf_counter() - started, policy)
        return response

    async def _check_all(
        self, checks: Sequence[pb.CheckInvokeRequest], context: CallContext
    ) -> tuple[PolicyView, list[Outcome]]:
        started = perf_counter()
        requests = read_each(messages.read_check, checks)
        policy, outcomes = await self._checks.decide_all(requests, context.deadline)
        if self._tracer:
            parents = (
                (check.traceparent or context.traceparent) if is_final(outcome) else ""
                for check, outcome in zip(checks, outcomes, strict=True)
            )
            self._tracer.checked(parents, perf_counter() - started, policy, outcomes)
        return policy, outcomes
