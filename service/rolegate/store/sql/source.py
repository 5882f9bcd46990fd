"""Rules from the database. After a change, only the workspaces that it touched are read again."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import sqlalchemy as sa

from rolegate.decision.policy import Policy
from rolegate.decision.validation import Definition, faults
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Outage
from rolegate.model.names import ANY
from rolegate.model.problems import Problem
from rolegate.model.rules import Inclusion, Membership, Rule, line_of, model_of
from rolegate.store.coalescer import Coalescer
from rolegate.store.shipped import enforcers
from rolegate.store.source import log, report
from rolegate.store.sql import rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.probe import Probe, Revision
from rolegate.store.sql.schema import RULE_WORKSPACE
from rolegate.store.sql.triggers import MissingTriggers, require_triggers

_MOST_WORKSPACES = 500  # past this, reading everything is as quick


@dataclass(slots=True)
class _Shard:
    rules: dict[Rule, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def definitions(self) -> Iterator[Definition]:
        return (rule for rule in self.rules if isinstance(rule, Definition))

    def roles(self) -> set[str]:
        return {rule.role for rule in self.definitions()}

    def borrowed(self, shared: set[str]) -> set[str]:
        """Roles that it uses, but that neither it nor "*" defines."""
        used = {rule.role for rule in self.rules if isinstance(rule, Membership)}
        used |= {rule.included for rule in self.rules if isinstance(rule, Inclusion)}
        return used - shared - self.roles()

    def drop_invalid(self, beside: Iterable[Rule], catalog: Catalog) -> None:
        """An invalid row grants nothing."""
        for fault in faults([*self.rules, *beside], catalog):
            if not fault.warning and fault.rule in self.rules:
                table, row = rule_tables.TABLES[model_of(fault.rule)], self.rules.pop(fault.rule)
                self.problems.append(
                    Problem(table, row, fault.message, line_of(fault.rule), fault.fix)
                )


@dataclass(frozen=True, slots=True)
class _Loaded:
    mark: Revision | None = None
    policy: Policy | None = None
    problems: dict[str, list[Problem]] = field(default_factory=dict)
    # Each borrowed role, with a line of each workspace that defines it. A row that uses one is
    # valid while there is any, and this is all that one workspace's rows depend on in another's.
    lenders: dict[str, dict[str, Rule]] = field(default_factory=dict)


class SqlSource:
    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._probe = Probe(database)
        self._loaded = _Loaded()
        self.refreshed = Coalescer(self._refresh)

    def current(self) -> Policy | None:
        loaded = self._loaded
        return loaded.policy if self._probe.at_once() == loaded.mark else None

    def problems(self) -> Sequence[Problem]:
        return [problem for some in self._loaded.problems.values() for problem in some]

    async def audit(self) -> None:
        """Forgets the policy if the triggers have gone, so that calls fail until they are back."""
        try:
            await self._database.read(require_triggers)
        except MissingTriggers:
            self._loaded = _Loaded()
        except Outage:
            pass  # the probe reports it

    async def _refresh(self) -> Policy:
        if await self._probe.ask() != self._loaded.mark:
            before = self._loaded.problems
            self._loaded = await asyncio.to_thread(self._load, self._loaded)
            if self._loaded.problems != before:
                report(self.problems())
        assert self._loaded.policy is not None
        return self._loaded.policy

    def _load(self, old: _Loaded) -> _Loaded:
        with self._database.reading() as connection:
            mark = rule_tables.newest(connection)
            return _patch(connection, old, mark) or _load_all(connection, mark)


def _patch(connection: sa.Connection, old: _Loaded, mark: Revision) -> _Loaded | None:
    if old.mark is None or old.policy is None:
        return None
    touched = rule_tables.touched_since(connection, *old.mark)
    if touched is None or ANY in touched or len(touched) > _MOST_WORKSPACES:
        return None
    shards = {name: _Shard() for name in touched} | _read(connection, RULE_WORKSPACE.in_(touched))
    shared = {rule.role for rule in old.policy.shared.rules() if isinstance(rule, Definition)}
    for name, shard in shards.items():
        lent = {role for role, lenders in old.lenders.items() if name in lenders}
        if (
            lent != shard.roles() & old.lenders.keys()
            or shard.borrowed(shared) - old.lenders.keys()
        ):
            return None
    kept = {name: some for name, some in old.problems.items() if name not in shards}
    policy, problems = _replace(old.policy, shards, old.lenders, mark)
    return _Loaded(mark, policy, kept | problems, old.lenders)


def _load_all(connection: sa.Connection, mark: Revision) -> _Loaded:
    require_triggers(connection)
    catalog = rule_tables.stored_catalog(connection)
    shards = _read(connection)
    connection.rollback()
    shared = shards.pop(ANY, _Shard())
    borrowed = shared.borrowed(set())
    shared.drop_invalid((r for s in shards.values() for r in s.definitions()), catalog)
    everywhere = shared.roles()
    borrowed = borrowed.union(*(shard.borrowed(everywhere) for shard in shards.values()))
    lenders: dict[str, dict[str, Rule]] = {role: {} for role in borrowed}
    for name, shard in shards.items() if borrowed else ():
        for rule in shard.definitions():
            if rule.role in borrowed:
                lenders[rule.role][name] = rule
    empty = Policy.build(catalog, shared.rules, enforcers())
    policy, problems = _replace(empty, shards, lenders, mark)
    if shared.problems:
        problems[ANY] = shared.problems
    log.info("policy loaded", revision=policy.revision, rules=policy.rule_count())
    return _Loaded(mark, policy, problems, lenders)


def _read(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> dict[str, _Shard]:
    shards: defaultdict[str, _Shard] = defaultdict(_Shard)
    for workspace, number, rule in rule_tables.read_rows(connection, *where):
        if isinstance(rule, Problem):
            shards[workspace].problems.append(rule)
        else:
            shards[workspace].rules[rule] = number
    return shards


def _replace(
    policy: Policy, shards: dict[str, _Shard], lenders: dict[str, dict[str, Rule]], mark: Revision
) -> tuple[Policy, dict[str, list[Problem]]]:
    shared = list(policy.shared.rules())
    for shard in shards.values():
        borrowed = shard.borrowed(set()) & lenders.keys() if lenders else ()
        lent = (rule for role in borrowed for rule in islice(lenders[role].values(), 1))
        shard.drop_invalid([*shared, *lent], policy.catalog)
    changed = policy.replacing(((name, s.rules) for name, s in shards.items()), str(mark[0]))
    return changed, {name: shard.problems for name, shard in shards.items() if shard.problems}
