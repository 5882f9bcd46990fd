"""Serves the rules of either source together with the directory."""

import asyncio
from collections.abc import Awaitable, Sequence, Set
from functools import partial
from time import monotonic
from typing import Literal, NamedTuple

from rolegate.common.protected import Protected
from rolegate.decision.directory import NO_DIRECTORY
from rolegate.decision.linking import Linked, link, relink
from rolegate.decision.partial import PartialPolicy, PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.problems import Problem
from rolegate.model.selection import Selection
from rolegate.store.concurrency import Coalescer, SlowLoad
from rolegate.store.source import RuleSource, Wanted, seconds_to_read
from rolegate.store.sql import directory
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import DIRECTORY_QUERIES, Probe, State, state_in
from rolegate.store.sql.directory import LEASE

_NOTHING: Set[str] = frozenset()


class _Loaded(NamedTuple):
    state: State  # of the directory
    linked: Linked


class DirectorySource:
    """A RuleSource. Since anyone may have been suspended, it needs the database for every call."""

    def __init__(self, rules: RuleSource, database: Database) -> None:
        self._rules = rules
        self._database = database
        self._probe = Probe(database, DIRECTORY_QUERIES)
        self._loaded: _Loaded | None = None
        self._probed: State | None = None
        self._leased_until = 0.0  # by monotonic(); see LEASE
        self._look = Coalescer(self._probe_and_lease)
        self._reload = SlowLoad(self._load_in_a_thread)

    @property
    def name(self) -> str:
        return self._rules.name

    @property
    def kind(self) -> Literal["files", "database"]:
        return self._rules.kind

    @property
    def revision(self) -> str:
        return self._rules.revision

    @property
    def protected(self) -> Protected:
        return self._rules.protected

    @property
    def directory_state(self) -> State | None:
        """Every policy that is asked for from here on has a directory at least as new as this."""
        return self._loaded.state if self._loaded else None

    def version(self) -> object:
        """Returns a value that differs once any answer has rested on a newer directory."""
        return self._probed, (loaded := self._loaded) and loaded.state

    def current(self, probed: object = None) -> Policy | None:
        rules = self._rules.current(probed)
        if rules is None or not self._is_fresh() or (loaded := self._loaded) is None:
            return None
        return loaded.linked.policy if loaded.linked.rules is rules else None

    async def refreshed(self) -> Policy:
        policy = await self.refreshed_for(lambda: None)
        assert isinstance(policy, Policy)
        return policy

    async def refreshed_for(self, wanted: Wanted) -> PolicyView:
        changed: Set[str] | None
        if self._is_fresh():
            rules, changed = await self._rules.refreshed_for(wanted), _NOTHING
        else:
            look = self._look()  # it runs while the rules are looked at
            try:
                rules, changed = await self._rules.refreshed_for(wanted), await look
            finally:
                if not look.cancel():
                    look.exception()  # or asyncio would log it, after the rules raised first

        if changed is not None and (loaded := self._loaded):
            if not changed and (policy := self._with_directory(rules, loaded)):
                return policy
            selection = wanted() if changed else None
            if selection is not None and changed.isdisjoint(selection):
                self._reload.start_soon()
                part = PartialPolicy(rules, selection) if isinstance(rules, Policy) else rules
                if policy := self._with_directory(part, loaded):
                    return policy
        if isinstance(rules, Policy) and (whole := await self._reload.if_quick()):
            return whole
        if (selection := wanted()) is None:
            return await self._reload()
        seconds = self._loaded and seconds_to_read(selection, self._loaded.linked.policy)
        if seconds and (whole := await self._reload.if_quick(seconds)):
            return whole
        return await self._excerpt(selection)

    def problems(self) -> Awaitable[Sequence[Problem]]:
        return self._rules.problems()

    def close(self) -> None:
        self._probe.close()
        self._rules.close()

    def _is_fresh(self) -> bool:
        """Returns True if the loaded directory is current, and this can be seen without waiting."""
        if (started := monotonic()) < self._leased_until:
            return True
        if is_fresh := bool((loaded := self._loaded) and self._probe.is_at(loaded.state)):
            self._leased_until = started + LEASE
        return is_fresh

    async def _probe_and_lease(self) -> Set[str] | None:
        """Returns the workspaces whose loaded directory is out of date, or None if any may be."""
        started, state = monotonic(), await self._probe.ask()
        self._probed = state
        if (loaded := self._loaded) is None:
            return None
        if loaded.state != state:
            return await self._probe.workspaces_changed(loaded.state, state) or None
        self._leased_until = started + LEASE
        return _NOTHING

    def _with_directory(self, rules: PolicyView, loaded: _Loaded) -> PolicyView | None:
        """Adds the loaded directory to the rules, or returns None if that would take time."""
        if loaded.linked.rules is rules:
            return loaded.linked.policy
        known = loaded.linked.policy.directory
        if isinstance(rules, PartialPolicy):
            return rules.linked_as(*loaded.linked) if known.links else rules.linked(known)
        if known.links:
            return None
        self._loaded = loaded._replace(linked=Linked(rules, policy := link(rules, known)))
        return policy

    async def _excerpt(self, selection: Selection) -> PartialPolicy:
        """Reads only the selected people, so that they need not wait for a large load."""
        known = await self._database.read(partial(directory.read, selection=selection))
        wanted = known.with_groups(selection)
        rules = await self._rules.refreshed_for(lambda: wanted)
        return (PartialPolicy(rules, wanted) if isinstance(rules, Policy) else rules).linked(known)

    async def _load_in_a_thread(self) -> Policy:
        rules = await self._rules.refreshed()
        self._loaded = loaded = await asyncio.to_thread(self._load, rules, self._loaded)
        return loaded.linked.policy

    def _load(self, rules: Policy, old: _Loaded | None) -> _Loaded:
        with self._database.reading() as connection:
            state = state_in(connection, DIRECTORY_QUERIES)
            touched = old and directory.touched_since(connection, *old.state[:2])
            part = NO_DIRECTORY if touched == {} else directory.read(connection, touched)
        if old is None or touched is None:
            return _Loaded(state, Linked(rules, link(rules, part)))
        if not touched and old.linked.rules is rules:
            return old
        known = old.linked.policy.directory
        known = known.updated(touched, part) if touched else known
        return _Loaded(state, Linked(rules, relink(old.linked, rules, known, touched)))
