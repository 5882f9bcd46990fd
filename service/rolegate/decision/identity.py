"""Works out what a caller is told: WhoAmI, and their list of tools, prompts and resources."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from rolegate.decision.decide import caller_refusal, entry_refusal, out_of_scope
from rolegate.decision.member import Member
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.model.addresses import READ, WRITE, Access, overlap, patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, Catalog, Entry, Kind
from rolegate.model.decision import Refusal
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import Holding

Listing = dict[Kind, list[Entry]]

_T = TypeVar("_T")

_MOST_SCOPINGS = 16  # listings that are kept for one set of roles


@dataclass(slots=True)
class Identity:
    workspace: str
    default_workspace: str = ""
    refusal: Refusal | None = None
    roles: tuple[str, ...] = ()
    permissions: list[str] = field(default_factory=list)
    addresses: dict[str, Access] = field(default_factory=dict)
    objects: list[ObjectAccess] = field(default_factory=list)
    protected: list[ObjectAccess] = field(default_factory=list)  # left out of `objects`
    groups: list[str] = field(default_factory=list)
    ending: list[Holding] = field(default_factory=list)  # the soonest first
    memberships: dict[str, tuple[str, ...]] = field(default_factory=dict)  # no roles if suspended
    tools: list[Entry] = field(default_factory=list)
    hidden: dict[str, Refusal] = field(default_factory=dict)


def identify(
    policy: PolicyView,
    caller: Caller,
    workspace: str,
    memberships: bool = True,
    access: bool = True,
    grants: bool = True,
) -> Identity:
    """Describes the caller in `workspace` or, if that is empty, in their credential's default."""
    credential = caller.credential
    default = credential.default_workspace if credential else ""
    me = Identity(workspace or default, default)
    me.refusal = caller_refusal(policy, caller, me.workspace)
    if memberships and caller.rejected is None:
        reach = credential.workspaces if credential else None
        for name, roles in policy.memberships(caller.user, reach, caller.groups).items():
            me.memberships[name] = () if policy.suspension(name, caller.user) else roles
    if me.refusal:
        return me

    member = policy.member_for(caller, me.workspace)
    if member:
        me.roles, me.groups = member.roles, sorted(member.groups)
    if not access:
        return me

    held = member.role_set() if member else None
    for tool in policy.catalog.tools.values():
        if held is None and not tool.is_open_to_all:
            continue  # someone who is not a member learns of the public tools alone
        if refusal := entry_refusal(policy.catalog, caller, held, tool):
            me.hidden[tool.name] = refusal
        else:
            me.tools.append(tool)
    if member and held:
        timed = (line for line in member.holdings() if line.until)
        me.ending = sorted(timed, key=lambda line: str(line.until))
        permissions = policy.catalog.permissions
        unscoped = set(out_of_scope(policy.catalog, caller, permissions))
        me.permissions = [name for name in permissions if held.has(name) and name not in unscoped]
    if member and grants:
        kinds = member.granted(credential.addresses if credential else None)
        me.addresses = dict(sorted(kinds.pop(ADDRESS, {}).items()))
        me.objects = _objects(policy.catalog, caller.user, kinds)
        me.protected = _left_out(policy.catalog, member, me.objects)
    return me


def try_allowlist(
    granted: Mapping[str, Access], allowlist: set[str]
) -> tuple[dict[str, Access], set[str]]:
    """Returns what an allowlist leaves of granted addresses, and its patterns that leave none."""
    left = {
        pattern: WRITE if WRITE in map(granted.get, patterns_over(pattern)) else READ
        for pattern in sorted(overlap(granted, allowlist))
    }
    return left, allowlist.difference(*map(patterns_over, left))


def _objects(
    catalog: Catalog, user: str, kinds: dict[str, dict[str, Access]]
) -> list[ObjectAccess]:
    """Fills in {user}, and keeps the highest access where that makes two patterns alike."""
    found: dict[tuple[str, str], Access] = {}
    for kind, patterns in kinds.items():
        for pattern, access in patterns.items():
            own = catalog.type_of(kind).for_person(pattern, user)
            if own and found.get((kind, own)) != WRITE:
                found[kind, own] = access
    return sorted(ObjectAccess(*key, access) for key, access in found.items())


def _left_out(catalog: Catalog, member: Member, objects: list[ObjectAccess]) -> list[ObjectAccess]:
    """Returns the protections that the member's wildcards reach into, and that they lack."""
    found: dict[tuple[str, str], Access] = {}
    for kind, pattern, most in objects:
        type_ = catalog.type_of(kind)
        for one in type_.protections.cut_from(pattern) if type_.protections else ():
            lacking = (a for a in (READ, most) if not member.may_use(kind, type_, one, a))
            if access := next(lacking, None):
                found[kind, one] = access
    return sorted(ObjectAccess(*key, access) for key, access in found.items())


def size_of_identity(
    policy: PolicyView, caller: Caller, workspace: str, memberships: bool, grants: bool
) -> int:
    """Returns about how many workspaces and grants `identify` would have to look at."""
    size, credential = 0, caller.credential
    if memberships and not credential and isinstance(policy, Policy):
        size = len(policy.workspaces) * (1 + len(caller.groups))
    workspace = workspace or (credential.default_workspace if credential else "")
    if grants and not caller_refusal(policy, caller, workspace):
        member = policy.member_for(caller, workspace)
        size += member.grant_count() if member else 0
        kinds = policy.catalog.objects.values()
        size += sum(len(kind.protected_patterns) for kind in kinds)
    return size


def _listing(catalog: Catalog, caller: Caller, held: RoleSet | None) -> Listing:
    def listed(entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry_refusal(catalog, caller, held, entry) is None]

    return {kind: listed(catalog.section(kind).values()) for kind in KINDS}


class ListingCache(Generic[_T]):
    """Caches each rendered listing, which all members with the same roles and scopes share."""

    def __init__(self, render: Callable[[Listing], _T]) -> None:
        self._render = render
        self._kept: WeakKeyDictionary[RoleSet, tuple[Catalog, dict[object, _T]]] = (
            WeakKeyDictionary()
        )

    def get(self, policy: PolicyView, caller: Caller, workspace: str) -> _T:
        if caller_refusal(policy, caller, workspace):
            return self._render({kind: [] for kind in KINDS})
        member = policy.member_for(caller, workspace)
        held = member.role_set() if member else None
        if held is None:
            return self._render(_listing(policy.catalog, caller, held))
        catalog, kept = self._kept.get(held, (None, {}))
        if catalog is not policy.catalog or len(kept) > _MOST_SCOPINGS:
            self._kept[held] = policy.catalog, (kept := {})
        # All that `out_of_scope` reads of a caller.
        scopes = caller.scopes, caller.asked, caller.credential and caller.credential.scopes
        if scopes not in kept:
            kept[scopes] = self._render(_listing(policy.catalog, caller, held))
        return kept[scopes]
