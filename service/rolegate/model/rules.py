"""The four kinds of rule, and their form as the cells of a Casbin line or row."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from sys import intern
from typing import Literal

from rolegate.model import addresses, names
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, ROLE_PREFIX, quoted

Model = Literal["roles", "addresses"]
MODELS: tuple[Model, ...] = ("roles", "addresses")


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

    def cells(self) -> tuple[str, ...]:
        return "g", self.user, ROLE_PREFIX + self.role, self.workspace


@dataclass(frozen=True, slots=True)
class AddressGrant:
    user: str
    workspace: str
    pattern: str
    access: Access

    def cells(self) -> tuple[str, ...]:
        return "p", self.user, self.workspace, self.pattern, self.access


Definition = PermissionGrant | Inclusion  # the lines that define a role
Rule = Definition | Membership | AddressGrant

_SHAPES = {
    ("roles", "p"): "p, role:NAME, WORKSPACE or *, PERMISSION or *",
    ("roles", "g"): "g, USER or role:NAME, role:NAME, WORKSPACE",
    ("addresses", "p"): "p, USER, WORKSPACE, ADDRESS or *@DOMAIN or *, read or write",
}
_WIDTHS = {key: shape.count(",") + 1 for key, shape in _SHAPES.items()}

_DENY = "deny rules do not exist", "policy only allows, so remove the grant instead"
_ONE_WORKSPACE = 'a user\'s line names one workspace, never "*"'
_NAME_FIX = "type the name again without that, or use another"


class BadRule(Malformed):
    """Cells that make no rule, and how to mend them."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


def model_of(rule: Rule) -> Model:
    return "addresses" if isinstance(rule, AddressGrant) else "roles"


def line_of(rule: Rule) -> str:
    return ", ".join(rule.cells())


def parse_rule(model: Model, cells: Sequence[str]) -> Rule:
    """The rule that clean cells spell. Raises BadRule."""
    if len(cells) != _WIDTHS.get((model, cells[0])):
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
        if user[: len(ROLE_PREFIX)].lower() == ROLE_PREFIX:
            message = f"{quoted(user)} is a role, and addresses are granted to users"
            raise BadRule(message, "write a line for each user")
        return AddressGrant(
            _user(user), _one_workspace(workspace), _pattern(pattern), _access(access)
        )
    if cells[0] == "p":
        _, role, workspace, permission = cells
        return PermissionGrant(
            _role(role), intern(names.workspace_or_any(workspace)), _permission(permission)
        )
    _, holder, role, workspace = cells
    if holder.startswith(ROLE_PREFIX):
        return Inclusion(_role(holder), _role(role), intern(names.workspace_or_any(workspace)))
    if workspace == ANY:
        written = quoted(ROLE_PREFIX + holder)
        raise BadRule(_ONE_WORKSPACE, f"write a line for each, or {written} if this is a role")
    return Membership(_user(holder), _role(role), _one_workspace(workspace))


def _misshapen(model: Model, cells: Sequence[str]) -> BadRule:
    kind = (model, cells[0])
    if kind not in _WIDTHS:
        shapes = " or as: ".join(shape for (m, _), shape in _SHAPES.items() if m == model)
        if not cells[0]:
            return BadRule("the first cell is empty", f"write it as: {shapes}")
        if cells[0] == "g":
            return BadRule('a "g" line gives a role, not an address', "move it to roles.csv")
        fix = f'write it as: {shapes} (or start a comment with "#")'
        return BadRule(f"{quoted(cells[0])} does not start a rule", fix)
    width = _WIDTHS[kind]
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
    return BadRule(f"a cell is extra: there are {len(cells)}, not {width}", fix)


def _user(cell: str) -> str:
    return intern(names.user(cell))


def _role(cell: str) -> str:
    if not cell.startswith(ROLE_PREFIX):
        name = cell[len(ROLE_PREFIX) :] if cell.lower().startswith(ROLE_PREFIX) else cell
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
