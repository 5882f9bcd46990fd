"""Looks at the policy and the database, for health, metrics, the log and WatchPolicy.

No verdict depends on this: every request makes its own probe.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from rolegate.app.watch import ChangeFeed, Expiries
from rolegate.decision.affected import MOST_NAMES, AffectedLists, between
from rolegate.decision.policy import Policy
from rolegate.model.errors import Outage
from rolegate.model.problems import Problem, errors_in
from rolegate.model.selection import Selection
from rolegate.store.source import Logger, RuleSource
from rolegate.store.sql.database import Database
from rolegate.store.sql.monitoring import DatabaseMonitor

_MOST_LOGGED = 20

PATIENCE = 3.0  # seconds that a health check waits for a look


class Monitor:
    """`outages` says why each of "policy" and "database" cannot be used, or is empty for it."""

    def __init__(
        self, source: RuleSource, database: Database | None, feed: ChangeFeed, log: Logger
    ) -> None:
        self.outages = {"policy": "", "database": ""}
        self.listeners: list[Callable[[], Awaitable[None]]] = []  # called after each look
        self.problems: Sequence[Problem] = ()
        self.error_count = 0
        self._source = source
        self._database = DatabaseMonitor(database, source.kind == "database") if database else None
        self._feed = feed
        self._log = log
        self._policy: Policy | None = None
        self._expiries = Expiries()
        self._has_read_history = False
        self._gaps_noted: Policy | None = None  # the policy as of which they are

    @property
    def in_force(self) -> Policy | None:
        """As of the last look."""
        return None if self.outages["policy"] else self._policy

    async def look(self) -> None:
        """Brings `outages` up to date, and waits no longer than a call would."""
        await asyncio.gather(self.look_at_policy(), self.look_at_database())

    async def look_at_policy(self) -> None:
        try:
            await self._source.refreshed_for(Selection)  # of nobody
        except Outage as outage:
            await self._note("policy", str(outage))
        else:
            await self._note("policy", "")

    async def can_decide(self) -> bool:
        """Whether a plain user's check would be answered now."""
        try:
            await asyncio.wait_for(self.look_at_policy(), PATIENCE)
        except TimeoutError:
            return False
        return not self.outages["policy"]

    async def follow_policy(self) -> None:
        """Waits for the whole policy, and tells the watchers and the log what has changed."""
        try:
            policy = await self._source.refreshed()
        except Outage as outage:
            await self._note("policy", str(outage))
        else:
            before, self._policy, self._feed.revision = self._policy, policy, policy.revision
            await self._note("policy", "")
            if before is not None and before is not policy and self._feed.watchers:
                self._feed.publish(await asyncio.to_thread(between, before, policy))
            if self._feed.watchers and self._expiries.due(policy):
                self._feed.publish(await asyncio.to_thread(self._expiries.ended, policy))
        problems = await self._source.problems()
        if problems != self.problems:
            self.problems, self.error_count = problems, len(errors_in(problems))
            self._report()
            await self._tell_listeners()

    async def blocked(self) -> str:
        """What keeps changes waiting, if anything. It takes a second or two to find that out."""
        with suppress(Outage):  # the probe reports it
            if self._database:
                return await self._database.blocker()
        return ""

    async def look_at_database(self) -> None:
        try:
            if self._database:
                await self._database.ping()
        except Outage as outage:
            await self._note("database", str(outage))
        else:
            await self._note("database", "")

    async def look_at_history(self) -> None:
        await asyncio.gather(self._publish_credential_changes(), self._note_gaps())

    def close(self) -> None:
        if self._database:
            self._database.close()

    async def _note_gaps(self) -> None:
        policy = self.in_force
        if self._database and policy not in (None, self._gaps_noted):
            with suppress(Outage, TimeoutError):  # the next round tries again
                await self._database.note_history_gaps()
                self._gaps_noted = policy

    async def _publish_credential_changes(self) -> None:
        """Finds them in the history, since another replica may have made them."""
        if self._database and (self._feed.watchers or not self._has_read_history):
            with suppress(Outage):  # `look_at_database` reports it
                users = await self._database.changed_users(MOST_NAMES)
                self._has_read_history = True
                self._feed.publish(AffectedLists(users=users))

    async def _note(self, part: str, outage: str) -> None:
        if outage != self.outages[part]:
            if outage:
                self._log.error(f"{part} unavailable", cause=outage)
            else:
                self._log.info(f"{part} available")
                self._feed.publish(AffectedLists(everyone=True))  # failed lists can be had again
        self.outages[part] = outage
        await self._tell_listeners()

    async def _tell_listeners(self) -> None:
        for listener in self.listeners:
            await listener()

    def _report(self) -> None:
        for problem in self.problems[:_MOST_LOGGED]:
            write = self._log.warning if problem.warning else self._log.error
            write("policy problem", problem=str(problem), text=problem.text)
        if self.error_count:
            self._log.error("policy has errors", errors=self.error_count, see="rolegate status")
