"""Looks at the policy and the database, for health, metrics, the log and WatchPolicy.

No verdict depends on this: every request makes its own probe.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import structlog
from grpc_health.v1 import health, health_pb2

from rolegate.decision.policy import Policy
from rolegate.model.errors import Outage
from rolegate.model.problems import errors_in
from rolegate.server.changes import MOST_NAMES, AffectedLists, ChangeFeed, between
from rolegate.server.grpc.dispatcher import Context
from rolegate.server.telemetry.metrics import Metrics
from rolegate.store.coalescer import Coalescer
from rolegate.store.source import RuleSource
from rolegate.store.sql import history
from rolegate.store.sql.database import Database
from rolegate.store.sql.probe import Probe

_PAUSE = 0.5
_HEALTH_PATIENCE = 3.0
_POLICY_SERVICE = "rolegate.v1.PolicyService"

log = structlog.get_logger()


class Monitor(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(
        self,
        source: RuleSource,
        database: Database,
        feed: ChangeFeed,
        metrics: Metrics | None,
        services: list[str],
    ) -> None:
        super().__init__()
        self._source = source
        self._database = database
        self._probe = Coalescer(Probe(database).ask)
        self._feed = feed
        self._metrics = metrics
        self._services = services
        self._outages = {"policy": "", "database": ""}
        self._policy: Policy | None = None
        self._history_seen: int | None = None

    @property
    def in_force(self) -> Policy | None:
        """As of the last look."""
        return None if self._outages["policy"] else self._policy

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> Any:
        """Looks afresh, so that health agrees with what a call would get now."""
        left = context.time_remaining()
        looks = [self._look_at_policy]
        if request.service != _POLICY_SERVICE:
            looks.append(self._look_at_database)
        try:
            async with asyncio.timeout(min(_HEALTH_PATIENCE, (left or _HEALTH_PATIENCE) * 0.8)):
                await asyncio.gather(*(look() for look in looks))
        except TimeoutError:
            return health_pb2.HealthCheckResponse(status="NOT_SERVING")
        return await super().Check(request, context)

    async def look(self) -> str:
        """Why calls would be answered UNAVAILABLE, if they would."""
        await asyncio.gather(self._look_at_policy(), self._look_at_database())
        return self._outages["policy"] or self._outages["database"]

    def chores(self) -> list[Callable[[], Awaitable[None]]]:
        return [self._look_at_policy, self._look_at_database, self.look_at_history]

    async def _look_at_policy(self) -> None:
        try:
            policy = await self._source.refreshed()
        except Outage as outage:
            await self._note("policy", str(outage))
        else:
            await self._note("policy", "")
            before, self._policy = self._policy, policy
            if policy is not before:
                self._feed.revision = policy.revision
                if before is not None and self._feed.watchers:
                    self._feed.publish(between(before, policy))
                if self._metrics:
                    self._metrics.rules.set(policy.rule_count())
        if self._metrics:
            self._metrics.policy_errors.set(len(errors_in(self._source.problems())))

    async def _look_at_database(self) -> None:
        try:
            await self._probe()
        except Outage as outage:
            await self._note("database", str(outage))
        else:
            await self._note("database", "")

    async def look_at_history(self) -> None:
        """Keys and apps change no policy, and may change through another replica."""
        if self._history_seen is not None and not self._feed.watchers:
            return
        look = partial(history.users_since, after=self._history_seen, most=MOST_NAMES)
        try:
            self._history_seen, users = await self._database.read(look)
        except Outage:
            return  # the probe reports it
        self._feed.publish(AffectedLists(users=users))

    async def _note(self, part: str, outage: str) -> None:
        if outage != self._outages[part]:
            if outage:
                log.error(f"{part} unavailable", cause=outage)
            else:
                log.info(f"{part} available")
                self._feed.publish(
                    AffectedLists(everyone=True)
                )  # lists that failed can be had again
        self._outages[part] = outage
        if self._metrics:
            gauge = self._metrics.policy_up if part == "policy" else self._metrics.database_up
            gauge.set(not outage)
        for service in ("", *self._services):
            # From files, a plain user's checks need no database.
            needs = ["policy"] if service == _POLICY_SERVICE else self._outages
            status = health_pb2.HealthCheckResponse.SERVING
            if any(self._outages[need] for need in needs):
                status = health_pb2.HealthCheckResponse.NOT_SERVING
            await self.set(service, status)


async def repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_PAUSE)
        try:
            await chore()
        except Exception:
            log.exception("internal error")
