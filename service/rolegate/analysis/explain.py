"""The steps of one decision, each with the rules that settled it.

The verdict is `decide`'s, and each step's is Casbin's. This module only finds the lines to cite.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rolegate.analysis.who_can import definitions
from rolegate.decision.decide import decide
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import Refusal
from rolegate.decision.workspace import Person
from rolegate.model import addresses
from rolegate.model.addresses import Access
from rolegate.model.callers import Caller
from rolegate.model.catalog import Entry, Kind
from rolegate.model.names import ANY, quoted
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule
from rolegate.model.spelling import Speller


@dataclass(frozen=True, slots=True)
class Call:
    caller: Caller
    workspace: str
    name: str
    arguments: Mapping[str, object] = field(default_factory=dict)
    kind: Kind = "tool"

    def refusal(self, policy: Policy) -> Refusal | None:
        return decide(
            policy, self.caller, self.workspace, self.name, self.arguments, kind=self.kind
        )

    def target(self, policy: Policy) -> tuple[Entry | None, Mapping[str, object]]:
        """The catalog's entry, and the arguments, which a resource has in its URI."""
        if self.kind == "resource":
            return policy.catalog.resource(self.name) or (None, {})
        return policy.catalog.section(self.kind).get(self.name), self.arguments


class Step(NamedTuple):
    about: Literal["catalog", "membership", "permission", "scope", "address"]
    passed: bool
    words: str
    rules: tuple[Rule, ...] = ()


def steps(policy: Policy, call: Call) -> Iterator[Step]:
    """All of them, also past the first that fails, so that one edit can mend everything."""
    tool, arguments = call.target(policy)
    if tool is None:
        match = Speller().did_you_mean(call.name, policy.catalog.section(call.kind))
        words = f"the catalog has no {call.kind} {quoted(call.name)}"
        yield Step("catalog", False, f"{words}; {match}" if match else words)
        return
    needs = f"requires {' and '.join(tool.requires)}" if tool.requires else "is public"
    yield Step("catalog", True, f"{tool.name} {needs}")

    member = policy.member(call.caller.user, call.workspace)
    if tool.requires or tool.addresses:
        yield _membership(policy, call, member)
    for permission in tool.requires if member else ():
        yield _permission(policy, call, permission)
    if call.caller.scopes is not None:
        for permission in tool.requires:
            within = permission in call.caller.scopes
            yield Step("scope", within, f"{permission} is {'' if within else 'not '}in the scopes")
    for argument, access in tool.addresses:
        value = arguments.get(argument)
        if value is None or value == []:
            words = f"the argument {quoted(argument)} must name an address to {access}"
            yield Step("address", False, words, _address_grants(call, member))
        for text in value if isinstance(value, list) else [] if value is None else [value]:
            yield _address(policy, call, member, text, access)


def _membership(policy: Policy, call: Call, member: Person | None) -> Step:
    user, workspace = call.caller.user, call.workspace
    if member is not None:
        roles = member.standing.roles
        held = tuple(Membership(user, role, workspace) for role in roles)
        return Step("membership", True, f"{user} is {' and '.join(roles)} in {workspace}", held)
    words = f"{user} has no role in {workspace}"
    if place := policy.workspaces.get(workspace):
        match = "" if user in place.people else Speller().did_you_mean(user, place.people)
    else:
        words += ", which no rule names"
        match = Speller().did_you_mean(workspace, policy.workspaces)
    return Step("membership", False, f"{words}; {match}" if match else words)


def _permission(policy: Policy, call: Call, permission: str) -> Step:
    member = policy.member(call.caller.user, call.workspace)
    assert member is not None
    what = f"{permission} ({quoted(policy.catalog.permissions[permission])})"
    lines = [*definitions(policy, call.workspace), *definitions(policy, ANY)]
    # Breadth first, so that the chain cited is a shortest one.
    chains: dict[str, tuple[Rule, ...]] = dict.fromkeys(member.standing.roles, ())
    queue = list(chains)
    for role in queue:
        for rule in lines:
            if rule.role == role and isinstance(rule, Inclusion) and rule.included not in chains:
                chains[rule.included] = (*chains[role], rule)
                queue.append(rule.included)
    if not member.standing[permission]:
        return Step("permission", False, f"no line grants {what} to {' or '.join(queue)}")
    grant = min(
        (
            rule
            for rule in lines
            if isinstance(rule, PermissionGrant)
            and rule.role in chains
            and rule.permission in (permission, ANY)
        ),
        key=lambda rule: len(chains[rule.role]),
    )
    return Step("permission", True, f"{grant.role} has {what}", (*chains[grant.role], grant))


def _address(
    policy: Policy, call: Call, member: Person | None, text: object, access: Access
) -> Step:
    address = addresses.address(text) if isinstance(text, str) else None
    if address is None:
        return Step("address", False, f"{quoted(str(text))} is not exactly one address")
    user = call.caller.user
    place = policy.workspaces.get(call.workspace)
    over = addresses.patterns_over(address)
    person = place.people.get(user) if place else None
    near = tuple(grant for grant in _address_grants(call, person) if grant.pattern in over)
    if member is None:
        words = f"{address} is not granted: an address counts only for a member"
        return Step("address", False, words, near)
    if not member.may_use(address, access, policy.enforcers):
        if near:
            return Step("address", False, f"{user} may only read {address}", near)
        return Step("address", False, f"no line grants {address} to {user}")
    covering = (g for g in near if policy.enforcers.covers(g.pattern, g.access, address, access))
    return Step("address", True, f"{user} may {access} {address}", (next(covering),))


def _address_grants(call: Call, person: Person | None) -> tuple[AddressGrant, ...]:
    grants = person.address_grants() if person else ()
    return tuple(AddressGrant(call.caller.user, call.workspace, *grant) for grant in grants)
