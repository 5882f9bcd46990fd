"""Creating and deleting a whole workspace. `rule_changes.commit` validates and writes it."""

from collections.abc import Iterable
from functools import partial

import sqlalchemy as sa

from rolegate.model.errors import AlreadyExists, FailedPrecondition, Malformed
from rolegate.model.names import GROUP_PREFIX, is_group, quoted
from rolegate.model.problems import Problem
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import Membership, Rule, grant_of
from rolegate.store.credentials import in_workspace
from rolegate.store.sql.rule_edits import Edit, canonical_pattern
from rolegate.store.sql.rule_tables import read_rows, stored_catalog
from rolegate.store.sql.schema import RULE_WORKSPACE


def create(
    connection: sa.Connection, workspace: str, owner: str, grants: Iterable[ObjectAccess]
) -> Edit:
    catalog = stored_catalog(connection)
    if not catalog.admin.owner_role:
        raise FailedPrecondition('the catalog names no owner; write owner_role = "ROLE" in [admin]')
    if catalog.groups and is_group(owner):
        raise Malformed(f'the first owner is a user, and may not start with "{GROUP_PREFIX}"')
    new: set[Rule] = {Membership(owner, catalog.admin.owner_role, workspace)}
    for kind, pattern, access in grants:
        canonical = canonical_pattern(connection, kind, pattern)
        new.add(grant_of(owner, workspace, kind, canonical, access))
    old, junk = _rows(connection, workspace)
    if old.keys() == new and not junk:
        return Edit(old, new)
    if old or junk:
        raise AlreadyExists(f"the {catalog.workspace_noun} {quoted(workspace)} already exists")
    # `apply` and plain SQL can empty a workspace, and leave its keys and history behind.
    return Edit({}, new, partial(in_workspace.revoke_all, workspace=workspace), starts_anew=True)


def delete(connection: sa.Connection, workspace: str) -> Edit:
    old, junk = _rows(connection, workspace)
    revoke = partial(in_workspace.revoke_all, workspace=workspace)
    return Edit(old, set(), revoke, junk=junk, starts_anew=True)


def _rows(connection: sa.Connection, workspace: str) -> tuple[dict[Rule, int], list[Problem]]:
    rules: dict[Rule, int] = {}
    junk = []
    for _, _, number, rule in read_rows(connection, RULE_WORKSPACE == workspace):
        if isinstance(rule, Problem):
            junk.append(rule)
        else:
            rules[rule] = number
    return rules, junk
