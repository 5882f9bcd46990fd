"""Looks at the policy and the database, for health, metrics, the log and WatchPolicy.

No verdict depends on this: every request makes its own probe.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from rolegate.app.watch import MOST_NAMES, AffectedLists, ChangeFeed, Expiries, between
from rolegate.decision.policy import Policy
from rolegate.model.errors import Outage
from rolegate.model.problems import Problem, errors_in
from rolegate.model.selection import Selection
from rolegate.store.coalescer import Coalescer
from rolegate.store.files.readings import RecordingFileSource
from rolegate.store.source import Logger, RuleSource
from rolegate.store.sql import history, history_gaps, locks
from rolegate.store.sql.database import Database
from rolegate.store.sql.features import UnknownFeature
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.probe import Probe

_MOST_LOGGED = 20
_BLOCKED_AFTER = 1.0  # seconds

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
        self._database = database
        self._probe = Probe(database) if database else None
        self._ask_database = Coalescer(self._probe.ask) if self._probe else None
        self._find_blocker = (
            Coalescer(partial(_blocker, database, source.kind == "database")) if database else None
        )
        self._feed = feed
        self._log = log
        self._policy: Policy | None = None
        self._expiries = Expiries()
        self._history_seen: int | None = None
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
            if self._find_blocker:
                return await self._find_blocker()
        return ""

    async def look_at_database(self) -> None:
        try:
            if self._ask_database:
                await self._ask_database()
        except Outage as outage:
            if isinstance(outage, UnknownFeature):
                self._halt_files(str(outage))
            await self._note("database", str(outage))
        else:
            self._halt_files("")
            await self._note("database", "")

    def _halt_files(self, outage: str) -> None:
        """With rules in files, a plain user's check makes no query that could find this out."""
        if isinstance(self._source, RecordingFileSource):
            self._source.outage = outage

    async def look_at_history(self) -> None:
        await asyncio.gather(self._publish_credential_changes(), self._note_gaps())

    async def _note_gaps(self) -> None:
        """The sooner plain SQL is noted, the less of the past it leaves uncertain."""
        database, policy = self._database, self.in_force
        if database is None or self._source.kind == "files" or policy in (None, self._gaps_noted):
            return
        with suppress(Outage, TimeoutError):  # the next look tries again
            async with asyncio.timeout(_BLOCKED_AFTER):
                if not await database.read(history_gaps.is_noted):
                    await database.write(history_gaps.note, Lock.RULES)
            self._gaps_noted = policy

    async def _publish_credential_changes(self) -> None:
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


async def _blocker(database: Database, holds_rules: bool) -> str:
    if holder := await database.read(lambda c: locks.holder(c, Lock.CREDENTIALS, _BLOCKED_AFTER)):
        return f"every change, revocations too, waits for {holder}"
    if holds_rules and (
        holder := await database.read(lambda c: locks.holder(c, Lock.RULES, _BLOCKED_AFTER))
    ):
        return f"changes to rules, new keys and new approvals wait for {holder}"
    return ""
