"""PolicyService: makes sure of a fresh policy and the callers' credentials, then answers."""

from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, TypeVar

from grpc.aio import EOF

from rolegate.core import limits, names
from rolegate.core.callers import Caller
from rolegate.core.errors import Malformed
from rolegate.core.policy import Policy
from rolegate.server import answers, wire
from rolegate.server.changes import ChangeFeed
from rolegate.server.decision_log import Checked, DecisionLog
from rolegate.server.gate import Context, Gate
from rolegate.server.metrics import Metrics
from rolegate.server.tokens import Level
from rolegate.store.credentials import Claim, digest, resolve
from rolegate.store.database import Database
from rolegate.store.source import RuleSource
from rolegate.v1 import policy_pb2 as pb

if TYPE_CHECKING:
    from rolegate.server.tracing import Tracing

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
        self._database = database
        self._gate = gate
        self._feed = feed
        self._metrics = metrics
        self._decision_log = decision_log
        self._tracing = tracing
        self._time_message = metrics.timer("StreamCheckInvoke") if metrics else None

    async def CheckInvoke(
        self, request: pb.CheckInvokeRequest, context: Context
    ) -> pb.CheckInvokeResponse:
        (response,) = (await self._check_all((request,), context)).results
        if response.HasField("error"):
            raise Malformed(response.error.message)
        return response

    async def BatchCheckInvoke(
        self, request: pb.BatchCheckInvokeRequest, context: Context
    ) -> pb.BatchCheckInvokeResponse:
        return await self._check_all(request.checks, context)

    async def StreamCheckInvoke(self, _: object, context: Context) -> None:
        """One message at a time, so a client that stops reading stops being read."""
        with self._gate.stream() as stream:
            while (message := await stream.idle(context.read)) is not EOF:
                started = perf_counter()
                self._gate.admit(context, Level.FRONTEND)  # the token may have been withdrawn
                checks = pb.BatchCheckInvokeRequest.FromString(message).checks
                response = await self._check_all(checks, context)
                if self._time_message:
                    self._time_message(perf_counter() - started)
                await context.write(response)

    async def ListAllowedTools(
        self, request: pb.ListAllowedToolsRequest, context: Context
    ) -> pb.ListAllowedToolsResponse:
        return await self._describe("ListAllowedTools", answers.list_tools, request, context)

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: Context) -> pb.WhoAmIResponse:
        return await self._describe("WhoAmI", answers.who_am_i, request, context)

    async def WatchPolicy(self, _: pb.WatchPolicyRequest, context: Context) -> None:
        with self._gate.stream() as stream, self._feed.watch() as watcher:
            while True:
                change = await stream.idle(watcher.next)
                self._gate.admit(context, Level.FRONTEND)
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
        if isinstance(caller, Claim):
            policy, known = await self._wait(context, [caller])
            caller = known[caller]
        else:
            policy = self._source.current() or (await self._wait(context, ()))[0]
        response = answer(policy, caller, request.workspace)
        if self._tracing:
            self._tracing.answered(method, context, perf_counter() - started, policy)
        return response

    async def _check_all(
        self, requests: Sequence[pb.CheckInvokeRequest], context: Context
    ) -> pb.BatchCheckInvokeResponse:
        started = perf_counter()
        if len(requests) > limits.BATCH_CHECKS:
            raise Malformed(f"the batch is over the limit of {limits.BATCH_CHECKS:,} checks")
        asked: list[tuple[pb.CheckInvokeRequest, Caller | Claim | Malformed]] = []
        claims = set()
        for request in requests:
            try:
                who = _read_caller(request.caller)
            except Malformed as error:
                asked.append((request, error))
                continue
            asked.append((request, who))
            if type(who) is Claim:
                claims.add(who)

        known: dict[Claim, Caller] = {}
        if claims or (policy := self._source.current()) is None:
            policy, known = await self._wait(context, claims)

        batch = pb.BatchCheckInvokeResponse()
        add = batch.results.add
        checked: list[Checked] = []
        outcomes = []
        for request, asker in asked:
            response = add()
            try:
                if isinstance(asker, Malformed):
                    raise asker
                caller = known[asker] if isinstance(asker, Claim) else asker
                refusal = answers.check(policy, caller, request, response)
            except Malformed as error:
                response.allowed, response.revision = False, policy.revision
                response.error.code, response.error.message = "INVALID_ARGUMENT", str(error)
                checked.append((request, None, error.with_traceback(None)))
                outcomes.append("malformed")
            else:
                checked.append((request, caller, refusal))
                outcomes.append("allowed" if refusal is None else refusal.code)

        if self._metrics:
            self._metrics.decided(outcomes)
        if self._decision_log and not self._decision_log.write(policy, checked) and self._metrics:
            self._metrics.unlogged.inc(len(checked))
        if self._tracing:
            self._tracing.checked(context, perf_counter() - started, policy, checked)
        return batch

    async def _wait(
        self, context: Context, claims: Collection[Claim]
    ) -> tuple[Policy, dict[Claim, Caller]]:
        async with self._gate.waiting(context):
            known = await self._database.read(lambda c: resolve(c, claims)) if claims else {}
            return self._source.current() or await self._source.refreshed(), known


def _read_caller(message: pb.Caller) -> Caller | Claim:
    user, token = message.user, message.token
    scopes = wire.read_scopes(message.scopes) if message.HasField("scopes") else None
    if token:
        if user or message.HasField("app"):
            raise Malformed("a caller with a token has no user or app; the token says both")
        return Claim(scopes, digest(token), message.resource)
    if not user:
        raise Malformed("the caller needs a user or a token")
    if message.HasField("app"):
        return Claim(scopes, user=names.user(user), app=names.name(message.app, "app"))
    return Caller(names.user(user), scopes)
