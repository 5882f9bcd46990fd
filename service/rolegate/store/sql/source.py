"""Serves the rules from the database. Calls do not wait while a large change is loaded."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

from rolegate.common.own_files import own_files
from rolegate.decision.partial import PartialPolicy, PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.problems import Problem
from rolegate.store.coalescer import Coalescer
from rolegate.store.source import Logger, Wanted
from rolegate.store.sql import locks
from rolegate.store.sql.database import Database
from rolegate.store.sql.loading import Changes, Loaded, changes_since, excerpt, load
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.probe import Lagging, Probe
from rolegate.store.sql.sqlite_files import paths_of
from rolegate.store.sql.triggers import Bypassable, mend_triggers

_PATIENCE = 0.03  # seconds for which calls wait for a load, before they go around it


class SqlSource:
    kind: Final = "database"

    def __init__(self, database: Database, log: Logger, own: Sequence[Path] = ()) -> None:
        """`own` are the process's other files, which are protected as the database is."""
        self.name = database.name
        self.revision = ""
        self.protected = own_files(*paths_of(database.name), *own)
        self._database = database
        self._log = log
        self._probe = Probe(database)
        self._loaded: Loaded | None = None
        self._loading_since: float | None = None
        self._behind: Changes | None = None
        self._problems: tuple[Loaded | None, Sequence[Problem]] = None, ()
        self._look = Coalescer(self._probe_and_wait)
        self._reload = Coalescer(self._load_in_a_thread)

    def current(self, probed: object = None) -> Policy | None:
        loaded = self._loaded
        fresh = loaded and (loaded.state == probed or self._probe.is_at(loaded.state))
        return loaded.policy if loaded and fresh else None

    async def refreshed(self) -> Policy:
        found = await self._look()
        return found if isinstance(found, Policy) else await self._reload()

    async def refreshed_for(self, wanted: Wanted) -> PolicyView:
        found = await self._look()
        if isinstance(found, Policy):
            return found
        if found is not None and (selection := wanted()) is not None:
            read = partial(excerpt, known=found, wanted=selection)
            policy = found.policy_for(selection) or await self._database.read(read, rules=True)
            return PartialPolicy(replace(policy, protected=self.protected), selection)
        return await self._reload()

    async def problems(self) -> Sequence[Problem]:
        if (loaded := self._loaded) is not self._problems[0]:
            self._problems = loaded, loaded.problems() if loaded else ()
        return self._problems[1]

    def close(self) -> None:
        self._probe.close()

    async def _probe_and_wait(self) -> Policy | Changes | None:
        """Returns the policy or, while that is still being loaded, what has changed, if known."""
        try:
            state = await self._probe.ask()
        except Lagging:
            self._loaded = None  # what is copied into a database fires no trigger
            raise
        if self._loaded is not None and self._loaded.state == state:
            return self._loaded.policy

        reload, now = self._reload(), time.monotonic()
        if (left := (self._loading_since or now) + _PATIENCE - now) > 0:
            await asyncio.wait([reload], timeout=left)
        if not reload.cancel():  # which only ends this wait for it
            return reload.result()
        loaded, behind = self._loaded, self._behind
        if behind is None or behind.since is not loaded or behind.state != state:
            behind = None
            with suppress(Bypassable):  # the load is mending that
                behind = self._behind = await self._database.read(
                    partial(changes_since, old=loaded)
                )
        return behind

    async def _load_in_a_thread(self) -> Policy:
        self._loading_since, old = time.monotonic(), self._loaded
        try:
            try:
                loaded = await asyncio.to_thread(self._load, old)
            except Bypassable:
                await self._database.write(mend_triggers, Lock.RULES)
                self._log.warning("triggers were re-enabled, so the whole policy is read again")
                loaded = await asyncio.to_thread(self._load, old)
        finally:
            self._loading_since = self._behind = None
        self._loaded, self.revision = loaded, loaded.policy.revision
        if old is None or old.policy.pool is not loaded.policy.pool:
            self._log.info(
                "policy loaded", revision=self.revision, rules=loaded.policy.rule_count()
            )
        return loaded.policy

    def _load(self, old: Loaded | None) -> Loaded:
        with self._database.reading() as connection:
            locks.pin_rule_tables(connection)
            loaded = load(connection, old)
        if loaded.policy.protected is self.protected:
            return loaded
        return replace(loaded, policy=replace(loaded.policy, protected=self.protected))
