"""The four kinds of rule, and their form as the cells of a Casbin line or row."""

from collections.abc import Sequence
from dataclasses import dataclass
from sys import intern
from typing import Literal

from rolegate.core import addresses, names
from rolegate.core.addresses import READ, WRITE, Access
from rolegate.core.errors import Malformed
from rolegate.core.names import ANY, ROLE_PREFIX, quoted

Model = Literal["roles", "addresses"]
MODELS: tuple[Model, ...] = ("roles", "addresses")


@dataclass(frozen=True, slots=True)
class Grant:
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


Rule = Grant | Inclusion | Membership | AddressGrant

_SHAPES = {
    ("roles", "p"): "p, role:NAME, WORKSPACE or *, PERMISSION or *",
    ("roles", "g"): "g, USER or role:NAME, role:NAME, WORKSPACE",
    ("addresses", "p"): "p, USER, WORKSPACE, ADDRESS or *@DOMAIN or *, read or write",
}
_WIDTHS = {key: shape.count(",") + 1 for key, shape in _SHAPES.items()}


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
    """The rule that clean cells spell. Raises Malformed."""
    kind = (model, cells[0])
    if kind not in _WIDTHS:
        shapes = " or as: ".join(shape for (m, _), shape in _SHAPES.items() if m == model)
        raise BadRule(f"{quoted(cells[0])} does not start a rule", f"write it as: {shapes}")
    if cells[-1].lower() == "deny" and len(cells) >= _WIDTHS[kind] + (model == "roles"):
        raise BadRule("deny rules do not exist", "policy only allows, so remove the grant instead")
    if len(cells) != _WIDTHS[kind]:
        fault = "missing" if len(cells) < _WIDTHS[kind] else "extra"
        raise BadRule(
            f"a cell is {fault}: there are {len(cells)}, not {_WIDTHS[kind]}",
            f"write it as: {_SHAPES[kind]}",
        )
    if model == "addresses":
        _, user, workspace, pattern, access = cells
        return AddressGrant(
            _user(user), _one_workspace(workspace), addresses.pattern(pattern), _access(access)
        )
    if cells[0] == "p":
        _, role, workspace, permission = cells
        if permission != ANY:
            names.name(permission, "permission")
        return Grant(_role(role), intern(names.workspace_or_any(workspace)), intern(permission))
    _, holder, role, workspace = cells
    if holder.startswith(ROLE_PREFIX):
        return Inclusion(_role(holder), _role(role), intern(names.workspace_or_any(workspace)))
    return Membership(_user(holder), _role(role), _one_workspace(workspace))


def _user(cell: str) -> str:
    return intern(names.user(cell))


def _role(cell: str) -> str:
    if not cell.startswith(ROLE_PREFIX):
        raise BadRule(
            f'role {quoted(cell)} lacks the prefix "{ROLE_PREFIX}"',
            f"write {quoted(ROLE_PREFIX + cell)}",
        )
    return intern(names.role(cell[len(ROLE_PREFIX) :]))


def _one_workspace(cell: str) -> str:
    if cell == ANY:
        raise BadRule('a user\'s line names one workspace, never "*"', "write a line for each")
    return intern(names.workspace(cell))


def _access(cell: str) -> Access:
    if cell not in (READ, WRITE):
        raise BadRule(f"unknown access {quoted(cell)}", "write read or write")
    return READ if cell == READ else WRITE
