"""Puts the trace of a decision into words."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Literal, NamedTuple

from rolegate.analysis.conditions import approval_words, limit_words
from rolegate.analysis.subjects import SOURCE_NAMES
from rolegate.analysis.who_can import approvers
from rolegate.common import plain_words
from rolegate.decision.policy import Policy
from rolegate.decision.refusals import APP_NOT_APPROVED, MOST_NAMED, flaw_in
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
from rolegate.model.plain_events import PLAIN_SOURCES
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


@dataclass(frozen=True, slots=True)
class _Terms:
    """Names things as the policy's files do or, if `plain`, as a workspace's admins know them."""

    plain: bool
    labels: Mapping[str, str]

    def either(self, for_files: str, for_admins: str) -> str:
        return for_admins if self.plain else for_files

    def subject(self, name: str) -> str:
        return self.either(name, plain_words.subject(name))

    def permissions(self, names: Iterable[str]) -> str:
        return plain_words.permissions(names, self.labels) if self.plain else " and ".join(names)

    def argument(self, selector: str) -> str:
        return self.either(selector, plain_words.argument(selector))

    def until(self, end: datetime | None) -> str:
        return f" until {self.either(expiry.written(end), plain_words.moment(end))}" if end else ""


def explain(policy: Policy, decision: Decision, plain: bool = False) -> Iterator[Finding]:
    """Yields a finding for each step of a traced decision. `policy` gives labels and hints."""
    say = _Terms(plain, policy.catalog.permissions)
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
                if plain and refusal is APP_NOT_APPROVED:  # its "you" is not the reader
                    words = f"{request.caller.user} has not approved this app, or no longer does"
            case "suspension":
                words = "; ".join(_suspensions(policy, request))
            case "catalog":
                words = _catalog(say, policy, request, entry)
            case "membership":
                if not needs_member:
                    continue
                words = "; ".join(_membership(say, policy, request, step))
            case "permission":
                words = _permission(say, step)
            case "scope":
                among = say.either("in the scopes", "among what the key or app may do")
                words = f"{say.permissions([step.permission])} is {negation}{among}"
            case "address" | "object":
                assert isinstance(step, UseStep)
                step = _with_near_grants(policy, request, step)
                words = _use(say, request.caller.user, step, is_member)
            case "confirmation":
                words = f"the person has {negation}confirmed this call"
            case "approval":
                assert entry and entry.approval
                words = _approval(say, policy, request, entry.approval)
        absent = isinstance(step, UseStep) and step.obstacle == "absent"
        stored = tuple(r for r in step.rules + step.expired if not isinstance(r, DirectoryLink))
        yield Finding(step.about, step.passed, words, stored, absent)
    if entry and any(step.about == "catalog" for step in trace):
        needs_approval = any(step.about == "approval" for step in trace)
        yield from _conditions(say, request, entry, needs_approval)


def _conditions(
    say: _Terms, request: Request, entry: Entry, needs_approval: bool
) -> Iterator[Finding]:
    """Yields what bears on the call, though `decide` made no test of it."""
    for selector in request.empty:
        words = f"the argument {quoted(say.argument(selector))} is empty, and so counts as absent"
        yield Finding("object", True, words, ())
    if entry.approval and not needs_approval:
        over = entry.approval.over
        within = (f"{quoted(say.argument(one.selector))} is at most {one.most}" for one in over)
        yield Finding("approval", True, f"it needs no approval, since {' and '.join(within)}", ())
    if entry.rates:
        rates = say.either(limit_words(entry.rates), plain_words.rates(entry.rates))
        words = f"the limit is {rates} for each person; no calls are counted here"
        yield Finding("limit", True, words, ())


def _approval(say: _Terms, policy: Policy, request: Request, rule: ApprovalRule) -> str:
    if request.approved:
        return "a second person has approved this call"
    user, workspace = request.caller.user, request.workspace
    first = islice(approvers(policy, workspace, rule, user), _MOST_APPROVERS + 1)
    found = [in_a_list(say.subject(str(subject))) for subject in first]
    names = ", ".join(found[:_MOST_APPROVERS]) + " or others" * (len(found) > _MOST_APPROVERS)
    who = f"{names} could give it" if found else f"nobody else in {workspace} could give it"
    return f"it needs {say.either(approval_words(rule), 'approval')}; {who}"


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


def _catalog(say: _Terms, policy: Policy, request: Request, entry: Entry | None) -> str:
    if entry is None:
        hint = Speller().did_you_mean(request.name, policy.catalog.section(request.kind))
        none = say.either("the catalog has no", "there is no")
        return with_hint(f"{none} {request.kind} {quoted(request.name)}", hint)
    if request.kind == "permission":
        has = say.either("the catalog has", "the check asks for")
        return f"{has} the permission {say.permissions([entry.name])}"
    if entry.disabled:
        off = say.either("disabled", "switched off")
        return f"{entry.name} is {off} for everyone: {entry.disabled}"
    if entry.requires:
        return f"{entry.name} requires {say.permissions(entry.requires)}"
    return f"{entry.name} {say.either('is public', 'requires no permission')}"


def _membership(say: _Terms, policy: Policy, request: Request, step: Step) -> Iterator[str]:
    """Yields the clauses of one sentence: the user's roles, then expiries and unknown groups."""
    caller, workspace = request.caller, request.workspace
    user, compiled = caller.user, policy.workspace(workspace)
    if step.passed:
        yield f"{user} is {' and '.join(_roles(say, user, step))} in {workspace}"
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
                    yield _place(say, line, "is" if verb == "holds" else "was")
            elif isinstance(line, Holding) and line.until:
                holder, held = map(say.subject, line.cells()[1:3])
                if say.plain and isinstance(line, GroupMembership):
                    held = f"a place in {held}"
                yield f"{holder} {verb} {held}{say.until(line.until)}"
    yield from _idle_groups(say, policy, request, step)


def _place(say: _Terms, link: DirectoryLink, verb: str) -> str:
    source = say.either(SOURCE_NAMES[link.source], PLAIN_SOURCES[link.source])
    group = say.subject(GROUP_PREFIX + link.group)
    return f"{link.user} {verb} in {group} by {source}{say.until(link.until)}"


def _idle_groups(say: _Terms, policy: Policy, request: Request, step: Step) -> Iterator[str]:
    """Yields why some of the caller's groups give them nothing."""
    caller, workspace, directory = request.caller, request.workspace, policy.directory
    if not policy.catalog.groups:
        if_on = say.either("the catalog has groups = true", "the operator switches groups on")
        if caller.groups:
            yield f"{say.either('asserted', 'sign-in')} groups count only if {if_on}"
        if caller.user in directory.links.get(workspace, ()):
            yield f"the directory's groups count only if {if_on}"
        return

    def named(groups: list[str]) -> str:
        return some_of([say.subject(GROUP_PREFIX + group) for group in groups], 3)

    known = policy.workspace(workspace).groups.by_name
    counted = set(step.groups)
    idle = [group for group in caller.groups if group not in counted]
    unknown = list(directory.assertable(workspace, idle))
    if ignored := sorted(set(idle).difference(unknown)):
        yield say.either(
            f"SCIM manages {named(ignored)}, so the front end's assertion is ignored",
            f"the identity provider says who is in {named(ignored)}, and their sign-in does not",
        )
    if not step.passed:
        linked = (line.group for line in step.rules if isinstance(line, DirectoryLink))
        unknown += (group for group in dict.fromkeys(linked) if group not in known)
    if unknown:
        hint = Speller().did_you_mean(unknown[0], known)
        nothing = say.either("no line gives anything", "nothing is given")
        yield with_hint(f"{nothing} to {named(unknown)}", hint)


def _users_like(user: str, compiled: Workspace) -> Collection[str]:
    """Returns candidates for a hint. Comparing spellings is slow, so many are cut down to few."""
    if len(compiled.people) <= _MOST_COMPARED:
        return compiled.people
    return list(islice(compiled.roster.users(user[:3].casefold()), _MOST_COMPARED))


def _roles(say: _Terms, user: str, step: Step) -> Iterator[str]:
    """Yields each role with the groups that give it, unless it is the user's own."""
    holders = defaultdict[str, set[str]](set)
    for line in step.rules:
        if isinstance(line, Membership):
            holders[line.role].add(line.user)
    stored = {GROUP_PREFIX + line.group for line in step.rules if isinstance(line, GroupMembership)}

    def named(group: str) -> str:
        if group in stored:
            return say.subject(group)
        return say.either(f"the asserted {group}", f"{say.subject(group)} in their sign-in")

    for role in step.roles:
        groups = map(named, sorted(holders[role]))
        yield role if user in holders[role] else f"{role} (through {' and '.join(groups)})"


def _permission(say: _Terms, step: Step) -> str:
    name = step.permission
    what = say.either(f"{name} ({quoted(say.labels[name])})", say.permissions([name]))
    if step.passed:
        return f"{step.roles[0]} has {what}"
    roles = " or ".join(step.roles)
    return say.either(
        f"no line grants {what} to {roles}", f"nothing gives {what} to the role {roles}"
    )


def _use(say: _Terms, user: str, step: UseStep, is_member: bool) -> str:
    use = step.use
    if use.selected and use.argument:
        use = replace(use, argument=say.argument(use.argument))
    argument, line = quoted(str(use.argument)), say.either("line", "grant")
    is_address = use.kind == ADDRESS
    what = use.value if is_address else f"the {use.kind} {use.value}"
    holders = [line.cells()[1] for line in step.rules]
    through = f" (through {say.subject(holders[0])})" if holders and user not in holders else ""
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
            among = say.either("on the allowlist", "among the addresses")
            return f"{what} is not {among} of the key or app"
        case "read only":
            return f"{user} may only read {what}{through}"
        case "not granted below":
            return f"{user} may {use.access} {what}{through}, but the call reaches all below it too"
        case "protected":
            protections, pattern = use.type.protections, use.protection
            if pattern != use.value:
                is_inside = protections and pattern in protections.over(str(use.value))
                what = f"{what} {'is in' if is_inside else 'could reach'} {pattern}, which"
            return f"{what} is protected, and no {line} inside that lets {user} {use.access} it"
        case "own files":
            never = say.either("no line can grant", "no grant opens")
            return f"{what} could reach rolegate's own files, which {never}"
        case "not granted":
            if is_member:
                return say.either(
                    f"no line grants {what} to {user}", f"{what} is not granted to {user}"
                )
            one = "an address" if is_address else "an object"
            return f"{what} is not granted: {one} counts only for a member"
    return flaw_in(use)
