"""Who, and which role, can reach what. Every answer comes from `decisions`."""

from collections.abc import Iterable
from typing import NamedTuple

from rolegate.core.addresses import READ, WRITE, Access
from rolegate.core.callers import Caller
from rolegate.core.catalog import Kind, Tool
from rolegate.core.catalog_file import KINDS
from rolegate.core.decisions import admit, decide, listed
from rolegate.core.names import ANY
from rolegate.core.policy import Policy
from rolegate.core.rules import Membership
from rolegate.core.validation import Definition
from rolegate.core.workspace import Person

# No user or workspace can have this name, so no rule is about it.
NOBODY = ""


class Entry(NamedTuple):
    """A tool, prompt or resource of the catalog."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "tool" else f"{self.kind} {self.name}"


class Able(NamedTuple):
    user: str
    roles: tuple[str, ...]
    addresses: dict[str, Access]


def entries(sections: Iterable[Iterable[Tool]]) -> list[Entry]:
    """Flattens what `listed` returns."""
    return [
        Entry(kind, tool.name)
        for kind, tools in zip(KINDS, sections, strict=True)
        for tool in tools
    ]


def access_to(policy: Policy, member: Person | None, address: str) -> Access | None:
    """The most that a member may do with an address, or with all that a pattern covers."""
    for access in (WRITE, READ):
        if member is not None and member.may_use(address, access, policy.enforcers):
            return access
    return None


def who_can(policy: Policy, tool: Tool, workspace: str, address: str | None = None) -> list[Able]:
    """The members who may call `tool` on `address`, or without one, who have it in their list.

    `address` goes in every bound argument. Where there is none, it must be readable.
    """
    found = []
    for user in sorted(policy.workspaces[workspace].people):
        member, caller = policy.member(user, workspace), Caller(user)
        if member is None or admit(policy, caller, workspace, tool):
            continue
        if address is None:
            needs = {access for _, access in tool.addresses}
            granted = {
                pattern: access
                for pattern, access in sorted(member.addresses().items())
                if access in needs or READ in needs
            }
        else:
            arguments = {name: address for name, _ in tool.addresses}
            if decide(policy, caller, workspace, tool.name, arguments, [(address, READ)]):
                continue
            granted = {address: access_to(policy, member, address) or READ}
        found.append(Able(user, member.standing.roles, granted))
    return found


def definitions(policy: Policy, workspace: str) -> list[Definition]:
    """The lines that define roles in one workspace alone, or with "*" in all."""
    place = policy.shared if workspace == ANY else policy.workspaces.get(workspace)
    return [rule for rule in place.rules() if isinstance(rule, Definition)] if place else []


def role_reach(policy: Policy, workspace: str = ANY) -> dict[str, frozenset[Entry]]:
    """What someone who held just one role would see listed, for each role of a workspace."""
    own = [] if workspace == ANY else definitions(policy, workspace)
    roles = sorted({rule.role for rule in (*definitions(policy, ANY), *own)})
    holders = [Membership(role, role, NOBODY) for role in roles]
    trial = policy.replacing([(NOBODY, [*own, *holders])], policy.revision)
    return {role: frozenset(entries(listed(trial, Caller(role), NOBODY))) for role in roles}
