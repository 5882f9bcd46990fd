"""Serves the rules from the database.

After a change it reads only what that touched. Calls about other workspaces do not wait for that,
and no call waits while a large change is loaded.
"""

import asyncio
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Final

import sqlalchemy as sa

from rolegate.common.own_files import own_files
from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.partial import PartialPolicy, PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.names import ANY
from rolegate.model.problems import Problem
from rolegate.model.rules import Rule, line_of, model_of
from rolegate.model.selection import Selection
from rolegate.store.concurrency import Coalescer, SlowLoad
from rolegate.store.shipped import enforcers
from rolegate.store.source import Logger, Wanted, seconds_to_read
from rolegate.store.sql import revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import Lagging, Probe, State, state_in
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.revisions import Bypassable, mend_triggers
from rolegate.store.sql.rule_tables import TABLES
from rolegate.store.sql.sqlite_files import paths_of

_FEW_WORKSPACES = 500


@dataclass(frozen=True, slots=True)
class _Invalid:
    """One workspace's well-formed rules that are invalid, such as those with an unknown role."""

    row_ids: dict[Rule, int]
    problems: list[Problem]


@dataclass(frozen=True)
class _Loaded:
    state: State
    policy: Policy
    unreadable: list[rule_tables.UnreadableRow]
    invalid: dict[str, _Invalid]

    @cached_property
    def problems(self) -> list[Problem]:
        invalid = (problem for rows in self.invalid.values() for problem in rows.problems)
        return [*(row.problem for row in self.unreadable), *invalid]


@dataclass(frozen=True, slots=True)
class _Changes:
    """How the database, in some `state`, differs from a policy that was loaded from it."""

    since: _Loaded | None
    state: State
    touched: Selection | None  # None if any rule may differ

    def policy_for(self, wanted: Selection) -> Policy | None:
        """Returns the old policy if no change has affected `wanted`."""
        if self.since is None or self.touched is None or ANY in self.touched:
            return None
        return None if wanted.affected_by(self.touched) else self.since.policy


@dataclass(frozen=True, slots=True)
class _Outdated:
    """A loaded policy, which is still right for all but the `changed` workspaces."""

    since: _Loaded
    state: State
    changed: set[str]
    policy: Policy  # with the revision of `state`


def _changes_since(connection: sa.Connection, old: _Loaded | None) -> _Changes:
    state = state_in(connection)
    if old is None or old.state.layout != state.layout:
        revisions.require_triggers(connection)
        return _Changes(old, state, None)
    touched = revisions.touched_since(connection, old.state.revision, old.state.stamp)
    return _Changes(old, state, touched)


def load(connection: sa.Connection, old: _Loaded | None) -> _Loaded:
    changes = _changes_since(connection, old)
    state, touched, revision = changes.state, changes.touched, str(changes.state.revision)
    if old is not None and old.state == state:
        return old
    # Each touched workspace takes its own queries, so at some point reading all is quicker.
    most = max(_FEW_WORKSPACES, len(old.policy.workspaces) // 2) if old else 0
    if old is None or touched is None or len(touched) > most:
        catalog = rule_tables.stored_catalog(connection)
        rules, unreadable = rule_tables.read_rows(connection)
        policy = compile_policy(catalog, rules, enforcers(), revision)
        return _Loaded(state, policy, unreadable, _locate(connection, policy, rules, None))
    catalog = rule_tables.stored_catalog(connection) if ANY in touched else old.policy.catalog
    rules, unreadable = rule_tables.read_selected(connection, touched)
    unreadable += [row for row in old.unreadable if not touched.has(*row[:2])]
    policy = recompile(old.policy, touched, rules, revision, catalog)
    return _Loaded(state, policy, unreadable, _locate(connection, policy, rules, old))


def _locate(
    connection: sa.Connection, policy: Policy, read: dict[Rule, int], old: _Loaded | None
) -> dict[str, _Invalid]:
    """Finds the row of each of the policy's problems. `read` has the rows that were just read."""
    invalid = dict(old.invalid) if old else {}
    for workspace, found in policy.problems.items():
        if old and found is old.policy.problems.get(workspace):
            continue
        ids = ChainMap({}, read, invalid[workspace].row_ids if workspace in invalid else {})
        # A rule that nobody touched becomes invalid when its role is deleted.
        unseen = Selection.of(problem.rule for problem in found if problem.rule not in ids)
        ids.update(rule_tables.read_selected_rules(connection, unseen))
        row_ids = {problem.rule: ids[problem.rule] for problem in found}
        problems = [p.at(TABLES[model_of(p.rule)], row_ids[p.rule], line_of(p.rule)) for p in found]
        invalid[workspace] = _Invalid(row_ids, problems)
    return {workspace: invalid[workspace] for workspace in policy.problems}


def _excerpt(connection: sa.Connection, known: _Changes, wanted: Selection) -> Policy:
    """Reads the rules for `wanted` alone. The caller must wrap the result as partial."""
    changes = known
    if state_in(connection) != known.state:
        changes = _changes_since(connection, known.since)
    old, touched, revision = changes.since, changes.touched, str(changes.state.revision)
    if old is None or touched is None or ANY in touched:
        return rule_tables.compile_for(connection, wanted, revision)
    stale = Selection({name: wanted[name] for name in wanted.affected_by(touched)})
    rules = rule_tables.read_with_groups(connection, stale)
    return recompile(old.policy, Selection(dict.fromkeys(stale)), rules, revision)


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
        self._loaded: _Loaded | None = None
        self._behind: _Changes | None = None
        self._outdated: _Outdated | None = None
        self._probed: State | None = None
        self._look = Coalescer(self._ask_probe)
        self._wait = Coalescer(self._wait_for_load)
        self._reload = SlowLoad(self._load_in_a_thread)

    def current(self, probed: object = None) -> Policy | None:
        loaded = self._loaded
        fresh = loaded and (loaded.state == probed or self._probe.is_at(loaded.state))
        return loaded.policy if loaded and fresh else None

    async def refreshed(self) -> Policy:
        found = await self._look()
        return found if isinstance(found, Policy) else await self._reload()

    async def refreshed_for(self, wanted: Wanted) -> PolicyView:
        if isinstance(seen := await self._look(), Policy):
            return seen
        if (selection := wanted()) is None:
            return await self._reload()
        if seen and seen.changed.isdisjoint(selection):
            self._reload.start_soon()
            return PartialPolicy(seen.policy, selection)
        if isinstance(found := await self._wait(), Policy):
            return found
        if found is not None:
            if (policy := found.policy_for(selection)) is None:
                seconds = found.since and seconds_to_read(selection, found.since.policy)
                if seconds and (whole := await self._reload.if_quick(seconds)):
                    return whole
                read = partial(_excerpt, known=found, wanted=selection)
                policy = await self._database.read(read, rules=True)
            return PartialPolicy(replace(policy, protected=self.protected), selection)
        return await self._reload()

    async def problems(self) -> Sequence[Problem]:
        return self._loaded.problems if self._loaded else ()

    def close(self) -> None:
        self._probe.close()

    async def _ask_probe(self) -> Policy | _Outdated | None:
        """Returns the loaded policy if it is current, or else where it is not, if that is known."""
        try:
            state = self._probed = await self._probe.ask()
        except Lagging:
            self._loaded = None  # what is copied into a database fires no trigger
            raise
        if (loaded := self._loaded) is None or loaded.state == state:
            return loaded.policy if loaded else None
        if (known := self._outdated) and known.since is loaded and known.state == state:
            return known
        changed = await self._probe.workspaces_changed(loaded.state, state)
        if changed is None:
            return None
        policy = replace(loaded.policy, revision=str(state.revision))
        self._outdated = _Outdated(loaded, state, changed, policy)
        return self._outdated

    async def _wait_for_load(self) -> Policy | _Changes | None:
        """Returns the policy or, while that is still being loaded, what has changed, if known."""
        if policy := await self._reload.if_quick():
            return policy
        loaded, behind, state = self._loaded, self._behind, self._probed
        if behind is None or behind.since is not loaded or behind.state != state:
            behind = None
            with suppress(Bypassable):  # the load is repairing the triggers
                read = partial(_changes_since, old=loaded)
                behind = self._behind = await self._database.read(read)
        return behind

    async def _load_in_a_thread(self) -> Policy:
        old = self._loaded
        try:
            try:
                loaded = await asyncio.to_thread(self._load, old)
            except Bypassable:
                await self._database.write(mend_triggers, Lock.RULES)
                self._log.warning("triggers were re-enabled, so the whole policy is read again")
                loaded = await asyncio.to_thread(self._load, old)
        finally:
            self._behind = self._outdated = None
        self._loaded, self.revision = loaded, loaded.policy.revision
        if old is None or old.policy.pool is not loaded.policy.pool:
            count = loaded.policy.rule_count()
            self._log.info("policy loaded", revision=self.revision, rules=count)
        return loaded.policy

    def _load(self, old: _Loaded | None) -> _Loaded:
        with self._database.reading(rules=True) as connection:
            loaded = load(connection, old)
        if loaded.policy.protected is self.protected:
            return loaded
        return replace(loaded, policy=replace(loaded.policy, protected=self.protected))
