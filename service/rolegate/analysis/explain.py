"""Puts the trace of a decision into words."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple

from rolegate.analysis.conditions import approval_words, limit_words
from rolegate.analysis.subjects import SOURCE_NAMES
from rolegate.analysis.who_can import approvers
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import MOST_NAMED, flaw_in
from rolegate.decision.workspace import Workspace
from rolegate.model import expiry, limits
from rolegate.model.addresses import READ
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Entry
from rolegate.model.decision import About, Decision, Step, UseStep
from rolegate.model.names import GROUP_PREFIX, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.people import EVERYONE, EVERYWHERE, SUSPENDER_NAMES, DirectoryLink, Suspender
from rolegate.model.request import Request
from rolegate.model.rules import GroupMembership, Holding, Membership, Rule
from rolegate.model.spelling import Speller, with_hint
from rolegate.model.wording import in_a_list, some_of

_MOST_COMPARED = 500
_MOST_APPROVERS = 5
_LIFTERS: dict[Suspender, str] = {
    "operator": "only the operator",
    "admin": "an admin or the operator",
    "scim": "the identity provider or the operator",
}


class Finding(NamedTuple):
    about: About | Literal["limit"]
    passed: bool
    words: str
    rules: tuple[Rule, ...]  # stored ones only; `words` tell what the directory adds
    absent: bool = False  # it failed because the call lacks the argument


def explain(policy: Policy, decision: Decision) -> Iterator[Finding]:
    """Yields a finding for each step of a traced decision. `policy` gives labels and hints."""
    request, entry, trace = decision.request, decision.entry, decision.trace
    is_member = all(step.passed for step in trace if step.about == "membership")
    # A public tool whose optional arguments are all absent needs no member.
    has_uses = any(isinstance(step, UseStep) for step in trace)
    needs_member = has_uses or entry is None or not entry.is_open_to_all
    for step in cancellable(trace):
        negation = "" if step.passed else "not "
        match step.about:
            case "credential":
                refusal = None if step.passed else decision.refusal
                words = refusal.sentence if refusal else "the key or app may be used here"
            case "suspension":
                words = "; ".join(_suspensions(policy, request))
            case "catalog":
                words = _catalog(policy, request, entry)
            case "membership":
                if not needs_member:
                    continue
                words = "; ".join(_membership(policy, request, step))
            case "permission":
                words = _permission(policy, step)
            case "scope":
                words = f"{step.permission} is {negation}in the scopes"
            case "address" | "object":
                assert isinstance(step, UseStep)
                step = _with_near_grants(policy, request, step)
                words = _use(request.caller.user, step, is_member)
            case "confirmation":
                words = f"the person has {negation}confirmed this call"
            case "approval":
                assert entry and entry.approval
                words = _approval(policy, request, entry.approval)
        absent = isinstance(step, UseStep) and step.obstacle == "absent"
        stored = tuple(r for r in step.rules + step.expired if not isinstance(r, DirectoryLink))
        yield Finding(step.about, step.passed, words, stored, absent)
    if entry and any(step.about == "catalog" for step in trace):
        yield from _conditions(request, entry, any(step.about == "approval" for step in trace))


def _conditions(request: Request, entry: Entry, needs_approval: bool) -> Iterator[Finding]:
    """Yields what bears on the call, though `decide` made no test of it."""
    for selector in request.empty:
        words = f"the argument {quoted(selector)} is empty, and so counts as absent"
        yield Finding("object", True, words, ())
    if entry.approval and not needs_approval:
        within = (f"{quoted(one.selector)} is at most {one.most}" for one in entry.approval.over)
        yield Finding("approval", True, f"it needs no approval, since {' and '.join(within)}", ())
    if entry.rates:
        words = (
            f"the limit is {limit_words(entry.rates)} for each person; no calls are counted here"
        )
        yield Finding("limit", True, words, ())


def _approval(policy: Policy, request: Request, rule: ApprovalRule) -> str:
    if request.approved:
        return "a second person has approved this call"
    user, workspace = request.caller.user, request.workspace
    first = islice(approvers(policy, workspace, rule, user), _MOST_APPROVERS + 1)
    found = [in_a_list(str(subject)) for subject in first]
    names = ", ".join(found[:_MOST_APPROVERS]) + " or others" * (len(found) > _MOST_APPROVERS)
    who = f"{names} could give it" if found else f"nobody else in {workspace} could give it"
    return f"it needs {approval_words(rule)}; {who}"


def _with_near_grants(policy: Policy, request: Request, step: UseStep) -> UseStep:
    """Cites a few of the ranges, or of the grants with {user}, that a refused value misses."""
    use = step.use
    member = policy.member_for(request.caller, request.workspace)
    if step.obstacle != "not granted" or step.rules or member is None:
        return step
    is_number = use.type.family == "number"
    lines = (line for line in member.grants() if line.kind == use.kind)
    near = (line for line in lines if is_number or use.type.is_personal(line.pattern))
    is_indexed = use.kind != ADDRESS and member.extent(use.kind, use.type, READ, 1)
    return replace(step, rules=tuple(islice(near, MOST_NAMED))) if is_indexed else step


def _suspensions(policy: Policy, request: Request) -> Iterator[str]:
    """Yields each suspension that keeps the caller out, since every one has to be lifted."""
    user, workspace = request.caller.user, request.workspace
    for where, whom, words in (
        (EVERYWHERE, user, f"{user} is suspended everywhere"),
        (workspace, EVERYONE, f"the whole of {workspace} is suspended"),
        (workspace, user, f"{user} is suspended in {workspace}"),
    ):
        for source in sorted(set(policy.directory.suspenders(where, whom))):
            yield f"{words} by {SUSPENDER_NAMES[source]}, which {_LIFTERS[source]} can lift"


def _catalog(policy: Policy, request: Request, entry: Entry | None) -> str:
    if entry is None:
        hint = Speller().did_you_mean(request.name, policy.catalog.section(request.kind))
        return with_hint(f"the catalog has no {request.kind} {quoted(request.name)}", hint)
    if request.kind == "permission":
        return f"the catalog has the permission {entry.name}"
    if entry.disabled:
        return f"{entry.name} is disabled for everyone: {entry.disabled}"
    needs = f"requires {' and '.join(entry.requires)}" if entry.requires else "is public"
    return f"{entry.name} {needs}"


def _membership(policy: Policy, request: Request, step: Step) -> Iterator[str]:
    """Yields the clauses of one sentence: the user's roles, then expiries and unknown groups."""
    caller, workspace = request.caller, request.workspace
    user, compiled = caller.user, policy.workspace(workspace)
    if step.passed:
        yield f"{user} is {' and '.join(_roles(user, step))} in {workspace}"
    elif workspace not in policy.workspaces:
        hint = Speller().did_you_mean(workspace, policy.workspaces)
        yield with_hint(f"{user} has no role in {workspace}, which no rule names", hint)
        return
    else:
        known = user in compiled.people or caller.groups
        hint = "" if known else Speller().did_you_mean(user, _users_like(user, compiled))
        yield with_hint(f"{user} has no role in {workspace}", hint)

    for verb, lines in (("holds", step.rules), ("held", step.expired)):
        for line in lines:
            if isinstance(line, DirectoryLink):
                if line.group in compiled.groups.by_name:  # a person may be in hundreds of others
                    yield _place(line, "is" if verb == "holds" else "was")
            elif isinstance(line, Holding) and line.until:
                yield f"{line.user} {verb} {line.cells()[2]} until {expiry.written(line.until)}"
    yield from _idle_groups(policy, request, step)


def _place(link: DirectoryLink, verb: str) -> str:
    until = f" until {expiry.written(link.until)}" if link.until else ""
    return f"{link.user} {verb} in {GROUP_PREFIX}{link.group} by {SOURCE_NAMES[link.source]}{until}"


def _idle_groups(policy: Policy, request: Request, step: Step) -> Iterator[str]:
    """Yields why some of the caller's groups give them nothing."""
    caller, workspace, directory = request.caller, request.workspace, policy.directory
    if not policy.catalog.groups:
        if caller.groups:
            yield "asserted groups count only if the catalog has groups = true"
        if caller.user in directory.links.get(workspace, ()):
            yield "the directory's groups count only if the catalog has groups = true"
        return

    def named(groups: list[str]) -> str:
        return some_of([GROUP_PREFIX + group for group in groups], 3)

    known = policy.workspace(workspace).groups.by_name
    counted = set(step.groups)
    idle = [group for group in caller.groups if group not in counted]
    unknown = list(directory.assertable(workspace, idle))
    if ignored := sorted(set(idle).difference(unknown)):
        yield f"SCIM manages {named(ignored)}, so the front end's assertion is ignored"
    if not step.passed:
        linked = (line.group for line in step.rules if isinstance(line, DirectoryLink))
        unknown += (group for group in dict.fromkeys(linked) if group not in known)
    if unknown:
        hint = Speller().did_you_mean(unknown[0], known)
        yield with_hint(f"no line gives anything to {named(unknown)}", hint)


def _users_like(user: str, compiled: Workspace) -> Collection[str]:
    """Returns candidates for a hint. Comparing spellings is slow, so many are cut down to few."""
    if len(compiled.people) <= _MOST_COMPARED:
        return compiled.people
    return list(islice(compiled.roster.users(user[:3].casefold()), _MOST_COMPARED))


def _roles(user: str, step: Step) -> Iterator[str]:
    """Yields each role with the groups that give it, unless it is the user's own."""
    holders = defaultdict[str, set[str]](set)
    for line in step.rules:
        if isinstance(line, Membership):
            holders[line.role].add(line.user)
    stored = {GROUP_PREFIX + line.group for line in step.rules if isinstance(line, GroupMembership)}
    for role in step.roles:
        groups = (one if one in stored else f"the asserted {one}" for one in sorted(holders[role]))
        yield role if user in holders[role] else f"{role} (through {' and '.join(groups)})"


def _permission(policy: Policy, step: Step) -> str:
    what = f"{step.permission} ({quoted(policy.catalog.permissions[step.permission])})"
    if step.passed:
        return f"{step.roles[0]} has {what}"
    return f"no line grants {what} to {' or '.join(step.roles)}"


def _use(user: str, step: UseStep, is_member: bool) -> str:
    use, argument = step.use, quoted(str(step.use.argument))
    is_address = use.kind == ADDRESS
    what = use.value if is_address else f"the {use.kind} {use.value}"
    holders = [line.cells()[1] for line in step.rules]
    through = f" (through {holders[0]})" if holders and user not in holders else ""
    match step.obstacle:
        case None:
            below = " and all below it" if use.depth == "deep" else ""
            return f"{user} may {use.access} {what}{below}{through}"
        case "absent" | "unstated":
            one = "an address" if is_address else f"the {use.kind}"
            return f"the argument {argument} must name {one} to {use.access}"
        case "invalid" if not use.selected and is_address:
            return f"{quoted(str(use.given))} is not exactly one address"
        case "too many" if not use.selected:
            return f"the argument {argument} has over {limits.ADDRESSES} addresses"
        case "not on the allowlist":
            return f"{what} is not on the allowlist of the key or app"
        case "read only":
            return f"{user} may only read {what}{through}"
        case "not granted below":
            return f"{user} may {use.access} {what}{through}, but the call reaches all below it too"
        case "protected":
            protections, pattern = use.type.protections, use.protection
            if pattern != use.value:
                is_inside = protections and pattern in protections.over(str(use.value))
                what = f"{what} {'is in' if is_inside else 'could reach'} {pattern}, which"
            return f"{what} is protected, and no line inside that lets {user} {use.access} it"
        case "own files":
            return f"{what} could reach rolegate's own files, which no line can grant"
        case "not granted":
            if is_member:
                return f"no line grants {what} to {user}"
            one = "an address" if is_address else "an object"
            return f"{what} is not granted: {one} counts only for a member"
    return flaw_in(use)
