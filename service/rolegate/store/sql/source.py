"""Rules from the database. After a change, only the workspaces that it touched are read again."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.model.errors import Outage
from rolegate.model.names import ANY
from rolegate.model.problems import Problem
from rolegate.model.rules import Rule, line_of, model_of
from rolegate.model.selection import Selection
from rolegate.store.coalescer import Coalescer
from rolegate.store.shipped import enforcers
from rolegate.store.source import Logger, report
from rolegate.store.sql import rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.probe import Probe, Revision
from rolegate.store.sql.schema import RULE_WORKSPACE
from rolegate.store.sql.triggers import MissingTriggers, require_triggers

_MOST_WORKSPACES = 500  # past this, reading everything is as quick


@dataclass(frozen=True, slots=True)
class _Loaded:
    revision: Revision
    policy: Policy
    unreadable: dict[str, list[Problem]]  # the rows that spell no rule, by workspace
    row_ids: dict[Rule, int]  # of the rules that a problem names, or may come to name

    def problems(self) -> list[Problem]:
        found = [problem for some in self.unreadable.values() for problem in some]
        for problem in self.policy.all_problems():
            rule = problem.rule
            table = rule_tables.TABLES[model_of(rule)]
            found.append(problem.at(table, self.row_ids[rule], line_of(rule)))
        return found


class SqlSource:
    kind: Final = "database"

    def __init__(self, database: Database, log: Logger) -> None:
        self.name = database.name
        self.revision = ""
        self._database = database
        self._log = log
        self._probe = Probe(database)
        self._loaded: _Loaded | None = None
        self._problems: Sequence[Problem] = ()
        self.refreshed = Coalescer(self._refresh)

    def current(self) -> Policy | None:
        loaded = self._loaded
        return loaded.policy if loaded and self._probe.is_at(loaded.revision) else None

    def problems(self) -> Sequence[Problem]:
        return self._problems

    async def audit(self) -> None:
        """Forgets the policy if the triggers have gone, so that calls fail until they are back."""
        try:
            await self._database.read(require_triggers)
        except MissingTriggers:
            self._loaded, self._problems = None, ()
        except Outage:
            pass  # the probe reports it

    def close(self) -> None:
        self._probe.close()

    async def _refresh(self) -> Policy:
        newest = await self._probe.ask()
        loaded = self._loaded
        if loaded is None or loaded.revision != newest:
            loaded = self._loaded = await asyncio.to_thread(self._load, loaded)
            self.revision = loaded.policy.revision
            before, self._problems = self._problems, loaded.problems()
            if self._problems != before:
                report(self._log, self._problems)
        return loaded.policy

    def _load(self, old: _Loaded | None) -> _Loaded:
        with self._database.reading() as connection:
            revision = rule_tables.newest(connection)
            if old is not None:
                touched = rule_tables.touched_since(connection, *old.revision)
                if touched is not None and ANY not in touched and len(touched) <= _MOST_WORKSPACES:
                    return _patched(old, connection, touched, revision)
            require_triggers(connection)
            catalog = rule_tables.stored_catalog(connection)
            rules, unreadable = _read(connection)
        policy = compile_policy(catalog, rules, enforcers(), str(revision.number))
        self._log.info("policy loaded", revision=policy.revision, rules=policy.rule_count())
        return _Loaded(revision, policy, unreadable, _ids_to_keep(policy, rules))


def _patched(
    old: _Loaded, connection: sa.Connection, touched: set[str], revision: Revision
) -> _Loaded:
    rules, unreadable = _read(connection, RULE_WORKSPACE.in_(touched))
    policy = recompile(old.policy, Selection(dict.fromkeys(touched)), rules, str(revision.number))
    unreadable = {w: some for w, some in old.unreadable.items() if w not in touched} | unreadable
    return _Loaded(revision, policy, unreadable, _ids_to_keep(policy, old.row_ids | rules))


def _read(
    connection: sa.Connection, *where: sa.ColumnElement[bool]
) -> tuple[dict[Rule, int], dict[str, list[Problem]]]:
    rules: dict[Rule, int] = {}
    unreadable: dict[str, list[Problem]] = {}
    for workspace, number, rule in rule_tables.read_rows(connection, *where):
        if isinstance(rule, Problem):
            unreadable.setdefault(workspace, []).append(rule)
        else:
            rules[rule] = number
    return rules, unreadable


def _ids_to_keep(policy: Policy, row_ids: Mapping[Rule, int]) -> dict[Rule, int]:
    invalid = (problem.rule for problem in policy.all_problems())
    return {rule: row_ids[rule] for rule in (*policy.definitions(ANY), *invalid)}
