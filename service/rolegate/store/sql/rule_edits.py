"""What each admin change does to the rules. `rule_changes.commit` validates and writes it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import sqlalchemy as sa

from rolegate.analysis.shared_change import has_ended, with_new_permission
from rolegate.decision.rights import FOREVER
from rolegate.formats import switches
from rolegate.model.addresses import Access
from rolegate.model.catalog import EntryName
from rolegate.model.errors import AlreadyExists, FailedPrecondition, Malformed, NotFound
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, is_group, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.problems import Problem
from rolegate.model.rules import (
    GroupMembership,
    Inclusion,
    Membership,
    PermissionGrant,
    Rule,
    grant_of,
    line_of,
    storable_pattern,
)
from rolegate.model.selection import ROLE_LINES, user_of
from rolegate.model.spelling import Speller, with_hint
from rolegate.model.wording import some_of
from rolegate.store.credentials import in_workspace
from rolegate.store.sql.history import Line
from rolegate.store.sql.rule_tables import catalog_text, read_rules, stored_catalog
from rolegate.store.sql.schema import RULE_USER, RULE_WORKSPACE, now

_HELD = sa.column("v1", sa.Text)
_MOST_NAMED = 1000


@dataclass(frozen=True, slots=True)
class CatalogEdit:
    """The catalog's new text, by which every rule means what it did, and words for the history."""

    text: str
    added: list[Line]
    removed: list[Line]


@dataclass(frozen=True, slots=True)
class Edit:
    """The rules `old`, each with the id of its row, become the rules `new`.

    `revoke` ends the credentials that go too, and tells which they were. With `starts_anew`, all
    that goes, and all that went before, belongs to a former workspace of the same name.
    """

    old: Mapping[Rule, int]
    new: set[Rule]
    revoke: Callable[[sa.Connection], list[Line]] | None = None
    catalog: CatalogEdit | None = None
    junk: Sequence[Problem] = ()  # rows that spell no rule, which go too
    starts_anew: bool = False


def definitions(connection: sa.Connection, *workspaces: str) -> dict[Rule, int]:
    """The lines that define roles in some workspaces or, if none is named, in all."""
    where = [RULE_WORKSPACE.in_(workspaces)] if workspaces else []
    return read_rules(connection, RULE_USER == ROLE_LINES, *where, models=["roles"])


def definition(
    workspace: str, role: str, permissions: Collection[str], includes: Collection[str]
) -> set[Rule]:
    if not permissions and not includes:
        raise Malformed("a role needs a permission or an included role")
    grants: set[Rule] = {PermissionGrant(role, workspace, permission) for permission in permissions}
    return grants | {Inclusion(role, included, workspace) for included in includes}


def create_role(connection: sa.Connection, workspace: str, role: str, new: set[Rule]) -> Edit:
    old, new = _lines_of(connection, workspace, role), _by_new_names(connection, new)
    # A second definition would add its permissions to those who hold the first.
    if old and old.keys() != new:
        where = min(rule.workspace for rule in old)
        raise AlreadyExists(f"role {quoted(role)} is already defined for {quoted(where)}")
    if workspace == ANY and not old:
        _require_unused(connection, role)
    return Edit(old, new)


def _require_unused(connection: sa.Connection, role: str) -> None:
    """Rows that name a role which does not exist would start to count in every workspace."""
    for rule in read_rules(connection, _HELD == ROLE_PREFIX + role, models=["roles"]):
        if rule.workspace != ANY and not has_ended(rule, now()):
            raise FailedPrecondition(
                f"role {quoted(role)} would put into effect a row that gives nothing now: "
                f"{line_of(rule)}; delete such rows first, or use another name"
            )


def _by_new_names(connection: sa.Connection, lines: set[Rule]) -> set[Rule]:
    """The request may come from a page that was loaded before a release."""
    renamed = stored_catalog(connection).renamed
    return {with_new_permission(rule, renamed) for rule in lines}


def update_role(
    connection: sa.Connection, workspace: str, role: str, new: set[Rule], in_addition: bool
) -> Edit:
    lines = _lines_of(connection, workspace, role)
    if not any(rule.workspace in (workspace, ANY) for rule in lines):
        raise NotFound(f"role {quoted(role)} is not defined for {quoted(workspace)}")
    # Or an admin who meant to narrow the role here would be told that it had changed.
    if workspace != ANY and not in_addition and any(rule.workspace == ANY for rule in lines):
        raise FailedPrecondition(
            f'role {quoted(role)} is defined for "*", and one workspace can only add to it: '
            "set in_addition (--in-addition), or create a narrower role"
        )
    own = {rule: row for rule, row in lines.items() if rule.workspace == workspace}
    return Edit(own, _by_new_names(connection, new))


def delete_role(connection: sa.Connection, workspace: str, role: str, heir: str) -> Edit:
    if heir == role:
        raise Malformed("members cannot move to the role that is being deleted")
    lines = _lines_of(connection, workspace, role)
    own = {rule: row for rule, row in lines.items() if rule.workspace == workspace}
    remains = {rule.workspace for rule in lines} - {workspace}
    if ANY in remains and own and not heir:
        return Edit(own, set())  # only what this workspace added
    if remains:
        where = quoted(min(remains))
        raise FailedPrecondition(f"role {quoted(role)} would stay, since it is defined for {where}")
    if not own:
        return Edit({}, set())

    uses = read_rules(
        connection, _HELD == ROLE_PREFIX + role, *_meeting(workspace), models=["roles"]
    )
    for link in uses:
        if isinstance(link, Inclusion):
            raise FailedPrecondition(
                f"role {quoted(link.role)} includes {quoted(role)}; change that first"
            )
    held = (rule for rule in uses if isinstance(rule, Membership))
    members = [rule for rule in held if rule.until is None or rule.until > now()]
    if members and not heir:
        raise FailedPrecondition(
            f"role {quoted(role)} has {len(members):,} member(s); name a role to move them to"
        )
    moved: set[Rule] = {replace(rule, role=heir) for rule in members}
    among = [_HELD == ROLE_PREFIX + heir, *_meeting(workspace)]
    if len(members) <= _MOST_NAMED:  # the heir may have many more members than this role
        among.append(RULE_USER.in_({rule.user for rule in members}))
    heirs = read_rules(connection, *among, models=["roles"])
    return Edit(own | uses | {rule: row for rule, row in heirs.items() if rule in moved}, moved)


def set_member(
    connection: sa.Connection,
    workspace: str,
    user: str,
    roles: Mapping[str, datetime | None],
    keep_end: Collection[str] = (),
) -> Edit:
    """`roles` has the end of each. For the further roles in `keep_end`, no end was named.

    Such a role keeps its end if it has one. Otherwise it takes that of the roles that it replaces
    or, if it replaces none, that of the membership.
    """
    lines = read_rules(connection, *_of(workspace, user), models=["roles"])
    own = [line for line in lines if isinstance(line, Membership)]
    named = {*roles, *keep_end}
    replaced = [line for line in own if line.role not in named and not has_ended(line, now())]

    def end_of(role: str) -> datetime | None:
        what = f"role {quoted(role)}"
        if same := [line.until for line in own if line.role == role]:
            return _still_to_come(what, same)
        ends = {_last(r.until for r in replaced if r.role == line.role) for line in replaced}
        if len(ends) > 1:
            raise _needs_an_end(what, "the roles that it replaces do not all end together")
        return _still_to_come(what, ends or _ends_of_roles(connection, lines))

    ends = {role: end_of(role) for role in keep_end} | dict(roles)
    old: dict[Rule, int] = {line: lines[line] for line in own}
    return Edit(old, {Membership(user, role, workspace, until) for role, until in ends.items()})


def _ends_of_roles(connection: sa.Connection, lines: Iterable[Rule]) -> list[datetime | None]:
    """Of each role that someone's lines give or gave, directly or through a group."""
    ends: list[datetime | None] = []
    for line in lines:
        if isinstance(line, Membership):
            ends.append(line.until)
        elif isinstance(line, GroupMembership):
            group = _of(line.workspace, GROUP_PREFIX + line.group)
            for its in read_rules(connection, *group, models=["roles"]):
                if isinstance(its, Membership):
                    ends.append(min(filter(None, (line.until, its.until)), default=None))
    return ends


def _last(ends: Iterable[datetime | None]) -> datetime | None:
    """None if one of them is, or there are none."""
    return max(ends, key=lambda end: end or FOREVER, default=None)


def _still_to_come(what: str, ends: Iterable[datetime | None]) -> datetime | None:
    if (end := _last(ends)) and end <= now():
        raise _needs_an_end(what, f"the one that it would keep passed on {end:%Y-%m-%d}")
    return end


def _needs_an_end(what: str, why: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"say when {what} ends, since {why}; give an end (--expires-in), or none (--permanent)"
    )


def remove_member(connection: sa.Connection, workspace: str, user: str) -> Edit:
    old = read_rules(connection, *_of(workspace, user))
    if is_group(user):
        old |= _people_in(connection, user.removeprefix(GROUP_PREFIX), RULE_WORKSPACE == workspace)
    return Edit(old, set(), partial(in_workspace.revoke_users, workspace=workspace, user=user))


def add_to_group(connection: sa.Connection, line: GroupMembership, keep_end: bool) -> Edit:
    old = _people_in(connection, line.group, *_of(line.workspace, line.user))
    if keep_end:  # of their place in the group or, for a newcomer to it, of their membership
        lines = read_rules(connection, *_of(line.workspace, line.user), models=["roles"])
        same = [r.until for r in old if isinstance(r, GroupMembership)]
        what = f"their place in {quoted(line.group)}"
        line = replace(line, until=_still_to_come(what, same or _ends_of_roles(connection, lines)))
    return Edit(old, {line})


def remove_from_group(connection: sa.Connection, workspace: str, user: str, group: str) -> Edit:
    return Edit(_people_in(connection, group, *_of(workspace, user)), set())


def set_grant(
    connection: sa.Connection,
    workspace: str,
    user: str,
    kind: str,
    pattern: str,
    access: Access | None,
) -> Edit:
    """With no `access` it revokes. An address must be canonical already."""
    try:
        canonical = canonical_pattern(connection, kind, pattern)
    except Malformed:
        # A row that the catalog no longer accepts must be revocable, or it could count again.
        if access is None and (old := _grants(connection, workspace, user, kind, pattern)):
            return Edit(old, set())
        raise
    old = _grants(connection, workspace, user, kind, pattern, canonical)
    return Edit(old, {grant_of(user, workspace, kind, canonical, access)} if access else set())


def switch(connection: sa.Connection, name: EntryName, reason: str) -> Edit:
    """Disables an entry of the catalog or, with no `reason`, enables it."""
    entries, old = stored_catalog(connection).section(name.kind), catalog_text(connection) or ""
    was = entries[name.name].disabled if name.name in entries else switches.noted(old).get(name)
    if was is None:
        hint = Speller().did_you_mean(name.name, entries)
        raise NotFound(with_hint(f"the catalog has no {name.kind} {quoted(name.name)}", hint))
    if (text := switches.switched(old, name, reason)) == old:
        return Edit({}, set())

    def words(why: str) -> list[Line]:
        return [(ANY, f"{name.kind} {name.name} is disabled: {why}")] if why else []

    return Edit({}, set(), catalog=CatalogEdit(text, words(reason), words(was)))


def holders_of(connection: sa.Connection, workspace: str, held: Sequence[str]) -> set[str]:
    """The users and groups whose lines name one of `held`, each "role:NAME" or "group:NAME"."""
    where = RULE_WORKSPACE == workspace, RULE_USER != ROLE_LINES, _HELD.in_(held)
    return set(map(user_of, read_rules(connection, *where, models=["roles"]))) if held else set()


def _lines_of(connection: sa.Connection, workspace: str, role: str) -> dict[Rule, int]:
    """The lines that define a role, and that a change in this workspace can meet."""
    # Given the bare column, SQLite puts its value into RULE_USER, which then matches no index.
    own = RULE_USER == ROLE_LINES, sa.column("v0", sa.Text) + "" == ROLE_PREFIX + role
    return read_rules(connection, *own, *_meeting(workspace), models=["roles"])


def _people_in(
    connection: sa.Connection, group: str, *where: sa.ColumnElement[bool]
) -> dict[Rule, int]:
    lines = read_rules(connection, _HELD == GROUP_PREFIX + group, *where, models=["roles"])
    return {rule: row for rule, row in lines.items() if isinstance(rule, GroupMembership)}


def _grants(
    connection: sa.Connection, workspace: str, user: str, kind: str, *patterns: str
) -> dict[Rule, int]:
    whose, v2, v3 = _of(workspace, user), sa.column("v2", sa.Text), sa.column("v3", sa.Text)
    if kind == ADDRESS:
        return read_rules(connection, *whose, v2.in_(patterns), models=["addresses"])
    return read_rules(connection, *whose, v2 == kind, v3.in_(patterns), models=["objects"])


def canonical_pattern(connection: sa.Connection, kind: str, pattern: str) -> str:
    if kind == ADDRESS:
        return pattern
    types = stored_catalog(connection).objects
    if kind not in types:
        kinds = [ADDRESS, *types]
        hint = Speller().did_you_mean(kind, kinds) or f"the kinds are {some_of(kinds, 20)}"
        raise Malformed(f"unknown kind {quoted(kind)}; {hint}")
    return storable_pattern(types[kind].pattern(pattern))


def _of(workspace: str, user: str) -> list[sa.ColumnElement[bool]]:
    return [RULE_WORKSPACE == workspace, RULE_USER == user]


def _meeting(workspace: str) -> list[sa.ColumnElement[bool]]:
    return [] if workspace == ANY else [RULE_WORKSPACE.in_((workspace, ANY))]
