"""The queries that the service's monitor makes in the background. Each raises Outage."""

import asyncio
from functools import partial

from rolegate.store.concurrency import Coalescer
from rolegate.store.sql import history, locks, revisions
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import Probe
from rolegate.store.sql.locks import Lock

_BLOCKED_AFTER = 1.0  # seconds


class DatabaseMonitor:
    def __init__(self, database: Database, holds_rules: bool) -> None:
        self._database = database
        self._holds_rules = holds_rules
        self._probe = Probe(database)
        self._newest_entry: int | None = None
        # Concurrent health checks and status requests share one query.
        self.ping = Coalescer(self._probe.ask)
        self.blocker = Coalescer(self._find_blocker)

    async def changed_users(self, limit: int) -> set[str]:
        """Returns the users named by history entries since the last call, and none at the first."""
        read = partial(history.users_since, after=self._newest_entry, most=limit)
        self._newest_entry, users = await self._database.read(read)
        return users

    async def note_history_gaps(self) -> None:
        """Records that plain SQL has changed the rules, if it has. Raises TimeoutError if blocked.

        The sooner this happens, the shorter the period for which the history is uncertain.
        """
        if self._holds_rules:
            async with asyncio.timeout(_BLOCKED_AFTER):
                if not await self._database.read(revisions.gaps_are_noted):
                    await self._database.write(revisions.note_gaps, Lock.RULES)

    def close(self) -> None:
        self._probe.close()

    async def _find_blocker(self) -> str:
        """Returns a sentence about the transaction that keeps changes waiting, or "" if none."""
        if holder := await self._holder(Lock.CREDENTIALS):
            return f"every change, revocations too, waits for {holder}"
        if self._holds_rules and (holder := await self._holder(Lock.RULES)):
            return f"changes to rules, new keys and new approvals wait for {holder}"
        return ""

    async def _holder(self, lock: Lock) -> str:
        return await self._database.read(lambda c: locks.holder(c, lock, _BLOCKED_AFTER))
