"""Looks at the policy and the database, for health, metrics, the log and WatchPolicy.

No verdict depends on this: every request makes its own probe.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from rolegate.app.watch import MOST_NAMES, AffectedLists, ChangeFeed, between
from rolegate.decision.policy import Policy
from rolegate.model.errors import Outage
from rolegate.model.problems import errors_in
from rolegate.store.coalescer import Coalescer
from rolegate.store.source import Logger, RuleSource
from rolegate.store.sql import history
from rolegate.store.sql.database import Database
from rolegate.store.sql.probe import Probe


class Monitor:
    """`outages` says why each of "policy" and "database" cannot be used, or is empty for it."""

    def __init__(
        self, source: RuleSource, database: Database | None, feed: ChangeFeed, log: Logger
    ) -> None:
        self.outages = {"policy": "", "database": ""}
        self.listeners: list[Callable[[], Awaitable[None]]] = []  # called after each look
        self._source = source
        self._database = database
        self._probe = Probe(database) if database else None
        self._ask_database = Coalescer(self._probe.ask) if self._probe else None
        self._feed = feed
        self._log = log
        self._policy: Policy | None = None
        self._history_seen: int | None = None

    @property
    def in_force(self) -> Policy | None:
        """As of the last look."""
        return None if self.outages["policy"] else self._policy

    @property
    def error_count(self) -> int:
        return len(errors_in(self._source.problems()))

    async def look(self) -> str:
        """Why calls would be answered UNAVAILABLE, if they would."""
        await asyncio.gather(self.look_at_policy(), self.look_at_database())
        return self.outages["policy"] or self.outages["database"]

    async def look_at_policy(self) -> None:
        try:
            policy = await self._source.refreshed()
        except Outage as outage:
            await self._note("policy", str(outage))
            return
        before, self._policy = self._policy, policy
        if policy is not before:
            self._feed.revision = policy.revision
            if before is not None and self._feed.watchers:
                self._feed.publish(between(before, policy))
        await self._note("policy", "")

    async def look_at_database(self) -> None:
        try:
            if self._ask_database:
                await self._ask_database()
        except Outage as outage:
            await self._note("database", str(outage))
        else:
            await self._note("database", "")

    async def look_at_history(self) -> None:
        """Keys and apps change no policy, and may change through another replica."""
        if self._database is None or (self._history_seen is not None and not self._feed.watchers):
            return
        look = partial(history.users_since, after=self._history_seen, most=MOST_NAMES)
        try:
            self._history_seen, users = await self._database.read(look)
        except Outage:
            return  # the probe reports it
        self._feed.publish(AffectedLists(users=users))

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    async def _note(self, part: str, outage: str) -> None:
        if outage != self.outages[part]:
            if outage:
                self._log.error(f"{part} unavailable", cause=outage)
            else:
                self._log.info(f"{part} available")
                self._feed.publish(AffectedLists(everyone=True))  # failed lists can be had again
        self.outages[part] = outage
        for listener in self.listeners:
            await listener()
