"""PolicyService: makes sure of a fresh policy and the callers' credentials, then answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, TypeVar

from grpc.aio import EOF

from rolegate.decision.policy import Policy
from rolegate.model import limits, names
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed
from rolegate.server import answers, wire
from rolegate.server.changes import ChangeFeed
from rolegate.server.grpc.dispatcher import Context, Gate
from rolegate.server.telemetry.decision_log import Checked, DecisionLog
from rolegate.server.telemetry.metrics import Metrics
from rolegate.store.credentials.claims import Claim, Claims
from rolegate.store.source import RuleSource
from rolegate.store.sql.database import Database
from rolegate.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from rolegate.server.telemetry.tracing import Tracing

_T = TypeVar("_T")


class PolicyService:
    def __init__(
        self,
        source: RuleSource,
        database: Database,
        gate: Gate,
        feed: ChangeFeed,
        metrics: Metrics | None,
        decision_log: DecisionLog | None,
        tracing: "Tracing | None",
    ) -> None:
        self._source = source
        self._claims = Claims(database)
        self._gate = gate
        self._feed = feed
        self._metrics = metrics
        self._decision_log = decision_log
        self._tracing = tracing
        self._observed = bool(metrics or decision_log or tracing)
        self._time_message = metrics.timer("StreamCheckInvoke") if metrics else None

    async def CheckInvoke(
        self, request: pb.CheckInvokeRequest, context: Context
    ) -> pb.CheckInvokeResponse:
        response = pb.CheckInvokeResponse()
        await self._check_all((request,), lambda: response, context)
        if response.HasField("error"):
            raise Malformed(response.error.message)
        return response

    async def BatchCheckInvoke(
        self, request: pb.BatchCheckInvokeRequest, context: Context
    ) -> pb.BatchCheckInvokeResponse:
        response = pb.BatchCheckInvokeResponse()
        await self._check_all(request.checks, response.results.add, context)
        return response

    async def StreamCheckInvoke(self, _: object, context: Context) -> None:
        """One message at a time, so a client that stops reading stops being read."""
        with self._gate.stream() as stream:
            while (message := await stream.idle(context.read)) is not EOF:
                started = perf_counter()
                self._gate.readmit(context)
                checks = pb.BatchCheckInvokeRequest.FromString(message).checks
                response = pb.BatchCheckInvokeResponse()
                await self._check_all(checks, response.results.add, context)
                if self._time_message:
                    self._time_message(perf_counter() - started)
                await context.write(response)

    async def ListAllowedTools(
        self, request: pb.ListAllowedToolsRequest, context: Context
    ) -> bytes:
        return await self._describe("ListAllowedTools", answers.list_tools, request, context)

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: Context) -> pb.WhoAmIResponse:
        return await self._describe("WhoAmI", answers.who_am_i, request, context)

    async def WatchPolicy(self, _: pb.WatchPolicyRequest, context: Context) -> None:
        with self._gate.stream() as stream, self._feed.watch() as watcher:
            while True:
                change = await stream.idle(watcher.next)
                self._gate.readmit(context)
                await context.write(change)

    async def _describe(
        self,
        method: str,
        answer: Callable[[Policy, Caller, str], _T],
        request: pb.ListAllowedToolsRequest | pb.WhoAmIRequest,
        context: Context,
    ) -> _T:
        started = perf_counter()
        caller = _read_caller(request.caller)
        policy = self._source.current() or await self._refreshed(context)
        if isinstance(caller, Claim):
            caller = (await self._resolve([request.caller], context))[caller]
        response = answer(policy, caller, request.workspace)
        if self._tracing:
            self._tracing.answered(method, context, perf_counter() - started, policy)
        return response

    async def _check_all(
        self,
        requests: Sequence[pb.CheckInvokeRequest],
        next_response: Callable[[], pb.CheckInvokeResponse],
        context: Context,
    ) -> None:
        started = perf_counter()
        if len(requests) > limits.BATCH_CHECKS:
            raise Malformed(f"the batch is over the limit of {limits.BATCH_CHECKS:,} checks")
        policy = self._source.current() or await self._refreshed(context)
        known: dict[Claim, Caller] | None = None
        checked: list[Checked] = []
        for request in requests:
            response = next_response()
            try:
                caller = _read_caller(request.caller)
                if isinstance(caller, Claim):
                    known = known or await self._resolve([r.caller for r in requests], context)
                    caller = known[caller]
                refusal = answers.check(policy, caller, request, response)
                if self._observed:
                    checked.append((request, caller, refusal))
            except Malformed as error:
                response.allowed, response.revision = False, policy.revision
                response.error.code, response.error.message = "INVALID_ARGUMENT", str(error)
                checked.append((request, None, error.with_traceback(None)))

        if self._metrics:
            self._metrics.decided([outcome for _, _, outcome in checked])
        if self._decision_log and not self._decision_log.write(policy, checked) and self._metrics:
            self._metrics.unlogged.inc(len(checked))
        if self._tracing:
            self._tracing.checked(context, perf_counter() - started, policy, checked)

    async def _refreshed(self, context: Context) -> Policy:
        async with self._gate.waiting(context):
            return await self._source.refreshed()

    async def _resolve(self, callers: list[pb.Caller], context: Context) -> dict[Claim, Caller]:
        """Looks up all the credentials of a request together."""
        claims = set()
        for message in callers:
            with suppress(Malformed):
                if isinstance(claim := _read_caller(message), Claim):
                    claims.add(claim)
        async with self._gate.waiting(context):
            return await self._claims.resolve(claims)


def _read_caller(message: pb.Caller) -> Caller | Claim:
    user, token = message.user, message.token
    scopes = wire.read_scopes(message.scopes) if wire.caller_has(message, "scopes") else None
    if token:
        if user or wire.caller_has(message, "app"):
            raise Malformed("a caller with a token has no user or app; the token says both")
        return Claim.to_secret(token, scopes, message.resource)
    if not user:
        raise Malformed("the caller needs a user or a token")
    if wire.caller_has(message, "app"):
        return Claim(scopes, user=names.user(user), app=names.name(message.app, "app"))
    return Caller(names.user(user), scopes)
