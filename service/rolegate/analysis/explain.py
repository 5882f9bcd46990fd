"""Puts the trace of a decision into words."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

from rolegate.decision.policy import Policy
from rolegate.decision.refusals import flaw_in
from rolegate.model import limits
from rolegate.model.catalog import Entry
from rolegate.model.decision import (
    CatalogStep,
    CredentialStep,
    Decision,
    MembershipStep,
    PermissionStep,
    ScopeStep,
    UseStep,
)
from rolegate.model.names import quoted
from rolegate.model.request import Request
from rolegate.model.rules import Rule
from rolegate.model.spelling import Speller, with_hint


class Finding(NamedTuple):
    about: Literal["credential", "catalog", "membership", "permission", "scope", "address"]
    passed: bool
    words: str
    rules: tuple[Rule, ...]


def explain(policy: Policy, decision: Decision) -> Iterator[Finding]:
    """A finding for each step of a traced decision. `policy` gives labels and spelling hints."""
    request = decision.request
    is_member = all(step.passed for step in decision.trace if isinstance(step, MembershipStep))
    for step in decision.trace:
        found = partial(Finding, passed=step.passed, rules=step.rules)
        match step:
            case CredentialStep():
                refusal = None if step.passed else decision.refusal
                words = refusal.sentence if refusal else "the key or app may be used here"
                yield found("credential", words=words)
            case CatalogStep():
                yield found("catalog", words=_catalog(policy, request, decision.entry))
            case MembershipStep():
                yield found("membership", words=_membership(policy, request, step))
            case PermissionStep():
                yield found("permission", words=_permission(policy, step))
            case ScopeStep():
                words = f"{step.permission} is {'' if step.passed else 'not '}in the scopes"
                yield found("scope", words=words)
            case UseStep():
                yield found("address", words=_address(request.caller.user, step, is_member))


def _catalog(policy: Policy, request: Request, entry: Entry | None) -> str:
    if entry is None:
        hint = Speller().did_you_mean(request.name, policy.catalog.section(request.kind))
        return with_hint(f"the catalog has no {request.kind} {quoted(request.name)}", hint)
    needs = f"requires {' and '.join(entry.requires)}" if entry.requires else "is public"
    return f"{entry.name} {needs}"


def _membership(policy: Policy, request: Request, step: MembershipStep) -> str:
    user, workspace = request.caller.user, request.workspace
    if step.passed:
        return f"{user} is {' and '.join(step.roles)} in {workspace}"
    words = f"{user} has no role in {workspace}"
    place = policy.workspaces.get(workspace)
    if place is None:
        hint = Speller().did_you_mean(workspace, policy.workspaces)
        return with_hint(f"{words}, which no rule names", hint)
    hint = "" if user in place.people else Speller().did_you_mean(user, place.people)
    return with_hint(words, hint)


def _permission(policy: Policy, step: PermissionStep) -> str:
    what = f"{step.permission} ({quoted(policy.catalog.permissions[step.permission])})"
    if step.passed:
        return f"{step.roles[0]} has {what}"
    return f"no line grants {what} to {' or '.join(step.roles)}"


def _address(user: str, step: UseStep, is_member: bool) -> str:
    use = step.use
    match step.obstacle:
        case None:
            return f"{user} may {use.access} {use.value}"
        case "absent":
            return f"the argument {quoted(str(use.argument))} must name an address to {use.access}"
        case "invalid":
            return f"{quoted(str(use.given))} is not exactly one address"
        case "too many":
            return f"the argument {quoted(str(use.argument))} has over {limits.ADDRESSES} addresses"
        case "not on the allowlist":
            return f"{use.value} is not on the allowlist of the key or app"
        case "read only":
            return f"{user} may only read {use.value}"
        case "not granted":
            if is_member:
                return f"no line grants {use.value} to {user}"
            return f"{use.value} is not granted: an address counts only for a member"
    return flaw_in(use)
