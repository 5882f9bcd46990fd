"""The kinds of rule, and their form as the cells of a Casbin line or row."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from sys import intern
from typing import Literal

from rolegate.common.rule_lines import join_line
from rolegate.model import addresses, expiry, names
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, has_prefix, quoted
from rolegate.model.objects import ADDRESS

Model = Literal["roles", "addresses", "objects"]
MODELS: tuple[Model, ...] = ("roles", "addresses", "objects")

# In every rule, `user` is as it is written, so it may be "group:NAME".


@dataclass(frozen=True, slots=True)
class PermissionGrant:
    role: str
    workspace: str
    permission: str

    def cells(self) -> tuple[str, ...]:
        return "p", ROLE_PREFIX + self.role, self.workspace, self.permission


@dataclass(frozen=True, slots=True)
class Inclusion:
    role: str
    included: str
    workspace: str

    def cells(self) -> tuple[str, ...]:
        return "g", ROLE_PREFIX + self.role, ROLE_PREFIX + self.included, self.workspace


@dataclass(frozen=True, slots=True)
class Membership:
    user: str
    role: str
    workspace: str
    until: datetime | None = None

    def cells(self) -> tuple[str, ...]:
        return _link(self.user, ROLE_PREFIX + self.role, self.workspace, self.until)


@dataclass(frozen=True, slots=True)
class GroupMembership:
    user: str
    group: str
    workspace: str
    until: datetime | None = None

    def cells(self) -> tuple[str, ...]:
        return _link(self.user, GROUP_PREFIX + self.group, self.workspace, self.until)


def _link(user: str, held: str, workspace: str, until: datetime | None) -> tuple[str, ...]:
    if until is None:
        return "g", user, held, workspace
    # An end needs its own line type. Casbin would ignore an extra cell on "g", and grant for ever.
    return "g2", user, held, workspace, expiry.written(until)


@dataclass(frozen=True, slots=True)
class Grant:
    """Access to the objects of one kind that fit a pattern. An address is one kind of object.

    Only the catalog knows the type of any other kind, so its pattern is validated on compiling.
    """

    user: str
    workspace: str
    kind: str
    pattern: str
    access: Access

    def cells(self) -> tuple[str, ...]:
        kind = () if self.kind == ADDRESS else (self.kind,)  # addresses have a file of their own
        return "p", self.user, self.workspace, *kind, self.pattern, self.access


@dataclass(frozen=True, slots=True)
class RoleGrant:
    """A grant of objects to all who have a role. The kind `address` cannot be granted so."""

    role: str
    workspace: str
    kind: str
    pattern: str
    access: Access

    def cells(self) -> tuple[str, ...]:
        return "p", ROLE_PREFIX + self.role, self.workspace, self.kind, self.pattern, self.access


AnyGrant = Grant | RoleGrant
PermissionSource = PermissionGrant | Inclusion  # the lines that make a role exist
Definition = PermissionSource | RoleGrant  # all lines about a role itself
Holding = Membership | GroupMembership  # the lines that give a role or a group, and may end
Rule = Definition | Holding | Grant

_SHAPES = {
    ("roles", "p"): "p, role:NAME, WORKSPACE or *, PERMISSION or *",
    ("roles", "g"): "g, USER or role:NAME, role:NAME, WORKSPACE",
    ("roles", "g2"): "g2, USER, role:NAME or group:NAME, WORKSPACE, YYYY-MM-DD",
    ("addresses", "p"): "p, USER, WORKSPACE, ADDRESS or *@DOMAIN or *, read or write",
    ("objects", "p"): "p, USER or group:NAME or role:NAME, WORKSPACE, KIND, PATTERN, read or write",
}
# How many cells each type of line has.
WIDTHS = {
    model: {type_: shape.count(",") + 1 for (m, type_), shape in _SHAPES.items() if m == model}
    for model in MODELS
}

_DENY = "deny rules do not exist", "policy only allows, so remove the grant instead"
_ONE_WORKSPACE = 'a user\'s line names one workspace, never "*"'
_QUOTE_FIX = 'if a name or pattern holds a comma, put straight quotes (") around its whole cell'
_NAME_FIX = "type the name again without that, or use another"


class BadRule(Malformed):
    """Raised for cells that do not form a rule. `fix` says how to correct them."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


def model_of(rule: Rule) -> Model:
    if isinstance(rule, AnyGrant):
        return "addresses" if rule.kind == ADDRESS else "objects"
    return "roles"


def has_ended(rule: Rule, now: datetime) -> bool:
    return isinstance(rule, Holding) and rule.until is not None and rule.until <= now


def names_a_group(rule: Rule) -> bool:
    """Returns whether the rule's meaning depends on `groups = true` in the catalog."""
    if isinstance(rule, Definition):
        return False
    return isinstance(rule, GroupMembership) or has_prefix(rule.user, GROUP_PREFIX)


def storable_pattern(pattern: str) -> str:
    """Returns `pattern` if a CSV file and a row can hold it. Raises Malformed."""
    if names.ESCAPE in pattern:
        raise Malformed(f'pattern {quoted(pattern)} holds "{names.ESCAPE}"')
    try:
        names.punctuated(pattern.replace(ANY, "\u2217"), "pattern")  # a look-alike of "*"
    except Malformed as error:
        raise Malformed(str(error).replace("\u2217", ANY)) from None
    return pattern


def line_of(rule: Rule) -> str:
    return join_line(rule.cells())


def stored_cells(rule: Rule) -> list[str]:
    """Returns the cells of a row or an exported line, which Casbin's own adapters can load."""
    return [*map(names.escaped, rule.cells())]


def parse_rule(model: Model, cells: Sequence[str]) -> Rule:
    """Parses the trimmed cells of a line or row. Raises BadRule."""
    if len(cells) != WIDTHS[model].get(cells[0]):
        raise _misshapen(model, cells)
    try:
        return _rule(model, cells)
    except BadRule:
        raise
    except Malformed as error:
        fix = _NAME_FIX if all(cells) else f"write it as: {_SHAPES[model, cells[0]]}"
        raise BadRule(str(error), fix) from None


def _rule(model: Model, cells: Sequence[str]) -> Rule:
    if model == "addresses":
        _, user, workspace, pattern, access = cells
        who, where = _address_holder(user), _one_workspace(workspace)
        return Grant(who, where, ADDRESS, _pattern(pattern), _access(access))
    if model == "objects":
        _, user, workspace, kind, pattern, access = cells
        if has_prefix(user, ROLE_PREFIX):
            who, where = _role(user), intern(names.workspace_or_any(workspace))
            return RoleGrant(who, where, _kind(kind), _object_pattern(pattern), _access(access))
        who, where = _user(user), _one_workspace(workspace)
        return Grant(who, where, _kind(kind), _object_pattern(pattern), _access(access))
    if cells[0] == "p":
        _, role, workspace, permission = cells
        return PermissionGrant(
            _role(role), intern(names.workspace_or_any(workspace)), _permission(permission)
        )
    _, holder, held, workspace, *end = cells
    if holder.startswith(ROLE_PREFIX):
        if end:
            raise BadRule("a role includes another for good", 'write "g", and no date')
        return Inclusion(_role(holder), _role(held), intern(names.workspace_or_any(workspace)))
    if workspace == ANY:
        written = quoted(ROLE_PREFIX + holder)
        raise BadRule(_ONE_WORKSPACE, f"write a line for each, or {written} if this is a role")
    user, until = _user(holder), _until(end[0]) if end else None
    if held.startswith(GROUP_PREFIX):
        group = intern(names.group(held.removeprefix(GROUP_PREFIX)))
        return GroupMembership(user, group, _one_workspace(workspace), until)
    return Membership(user, _role(held), _one_workspace(workspace), until)


def _misshapen(model: Model, cells: Sequence[str]) -> BadRule:
    kind = (model, cells[0])
    if kind not in _SHAPES:
        shapes = " or as: ".join(shape for (m, _), shape in _SHAPES.items() if m == model)
        if not cells[0]:
            return BadRule("the first cell is empty", f"write it as: {shapes}")
        if cells[0] in ("g", "g2"):
            what = "an address" if model == "addresses" else "an object"
            return BadRule(f'a "{cells[0]}" line gives a role, not {what}', "move it to roles.csv")
        fix = f'write it as: {shapes} (or start a comment with "#")'
        return BadRule(f"{quoted(cells[0])} does not start a rule", fix)
    width = WIDTHS[model][cells[0]]
    fix = f"write it as: {_SHAPES[kind]}"
    if len(cells) < width:
        if any(" " in cell or "\t" in cell or ";" in cell for cell in cells):
            fix = f"look for a missing comma, and {fix}"
        return BadRule(f"a cell is missing: there are {len(cells)}, not {width}", fix)
    last = cells[-1].lower()
    if last == "deny":
        return BadRule(*_DENY)
    if last == "allow":
        fix = 'remove "allow": every rule allows'
    elif kind == ("roles", "p") and last in (READ, WRITE) and len(cells) == width + 1:
        fix += " (a grant of an address belongs in addresses.csv)"
    elif kind == ("addresses", "p") and last in (READ, WRITE) and len(cells) == width + 1:
        fix += " (a grant of an object belongs in objects.csv)"
    elif kind[0] == "roles" and kind[1] != "p" and last[:1].isdigit():
        fix = f"write a line that ends as: {_SHAPES['roles', 'g2']}"
    if last != "allow" and kind != ("roles", "p"):
        fix += f"; {_QUOTE_FIX}"
    return BadRule(f"a cell is extra: there are {len(cells)}, not {width}", fix)


def _user(cell: str) -> str:
    return intern(names.user(cell))


def _address_holder(cell: str) -> str:
    if has_prefix(cell, ROLE_PREFIX):
        message = f"{quoted(cell)} is a role, and addresses are granted to users"
        raise BadRule(message, "write a line for each user, or for a group")
    return _user(cell)


def _until(cell: str) -> datetime:
    try:
        return expiry.instant(cell)
    except Malformed as error:
        fix = "write 2027-01-02 or 2027-01-02T09:00:00Z, in a column that is formatted as text"
        raise BadRule(str(error), fix) from None


def _kind(cell: str) -> str:
    if cell == ADDRESS:
        raise BadRule(f'the kind "{ADDRESS}" has a file of its own', "move it to addresses.csv")
    return intern(names.name(cell, "kind"))


def _object_pattern(cell: str) -> str:
    try:
        return storable_pattern(cell)
    except Malformed as error:
        raise BadRule(str(error), "grant what lies above it, or give it another name") from None


def _role(cell: str) -> str:
    if not cell.startswith(ROLE_PREFIX):
        name = cell[len(ROLE_PREFIX) :] if has_prefix(cell, ROLE_PREFIX) else cell
        raise BadRule(
            f'role {quoted(cell)} lacks the prefix "{ROLE_PREFIX}"',
            f"write {quoted(ROLE_PREFIX + (name or 'NAME'))}",
        )
    return intern(names.role(cell[len(ROLE_PREFIX) :]))


def _permission(cell: str) -> str:
    if cell == ANY:
        return ANY
    if ANY in cell:
        message = f'permission {quoted(cell)} is a pattern, and only a lone "*" is a wildcard'
        raise BadRule(message, "write a line for each permission")
    return intern(names.name(cell, "permission"))


def _one_workspace(cell: str) -> str:
    if cell == ANY:
        raise BadRule(_ONE_WORKSPACE, "write a line for each")
    return intern(names.workspace(cell))


def _pattern(cell: str) -> str:
    try:
        return addresses.pattern(cell)
    except Malformed as error:
        meant = addresses.address(cell.lower()) or "*@" + cell.lower().lstrip("*@.")
        fix = "write one address, *@DOMAIN for one whole domain, or *"
        with suppress(Malformed):
            if "." in meant:
                fix = f"did you mean {quoted(addresses.pattern(meant))}?"
        if cell.startswith(("*.", "*@*.")):
            fix = "write *@DOMAIN for each domain: no pattern covers subdomains"
        raise BadRule(str(error), fix) from None


def _access(cell: str) -> Access:
    if cell in (READ, WRITE):
        return READ if cell == READ else WRITE
    if cell.lower() == "deny":
        raise BadRule(*_DENY)
    raise BadRule(f"unknown access {quoted(cell)}", "write read or write (which includes read)")
