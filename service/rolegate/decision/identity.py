"""What WhoAmI tells a caller: only what lies within their own reach."""

from dataclasses import dataclass, field

from rolegate.decision.decide import credential_refusal, why_hidden
from rolegate.decision.policy import Policy
from rolegate.model.addresses import WRITE, Access, overlap
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry
from rolegate.model.decision import Refusal


@dataclass(slots=True)
class Identity:
    workspace: str
    default_workspace: str = ""
    refusal: Refusal | None = None
    roles: tuple[str, ...] = ()
    permissions: list[str] = field(default_factory=list)
    addresses: dict[str, Access] = field(default_factory=dict)
    memberships: dict[str, tuple[str, ...]] = field(default_factory=dict)
    tools: list[Entry] = field(default_factory=list)
    hidden: dict[str, Refusal] = field(default_factory=dict)


def identify(policy: Policy, caller: Caller, workspace: str, memberships: bool = True) -> Identity:
    """An empty `workspace` is the credential's default, if there is a credential."""
    credential = caller.credential
    default = credential.default_workspace if credential else ""
    me = Identity(workspace or default, default)
    me.refusal = credential_refusal(policy, caller, me.workspace)
    if memberships and caller.rejected is None:
        reach = credential.workspaces if credential else None
        me.memberships = policy.memberships(caller.user, reach)
    if me.refusal:
        return me

    for tool in policy.catalog.tools.values():
        if refusal := why_hidden(policy, caller, me.workspace, tool):
            me.hidden[tool.name] = refusal
        else:
            me.tools.append(tool)
    member = policy.member(caller.user, me.workspace)
    held = policy.role_set(caller.user, me.workspace)
    if member and held:
        me.roles = member.roles
        me.permissions = [
            permission
            for permission in policy.catalog.permissions
            if held.has(permission) and (caller.scopes is None or permission in caller.scopes)
        ]
        me.addresses = _within(member.addresses(), credential.addresses if credential else None)
    return me


def _within(granted: dict[str, Access], allowlist: frozenset[str] | None) -> dict[str, Access]:
    if allowlist is None:
        return dict(sorted(granted.items()))
    reach: dict[str, Access] = {}
    for pattern, access in granted.items():
        for narrow in overlap({pattern}, allowlist):
            reach[narrow] = WRITE if reach.get(narrow) == WRITE else access
    return dict(sorted(reach.items()))
