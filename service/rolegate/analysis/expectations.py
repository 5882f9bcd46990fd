"""Runs the tests in expectations.toml against a policy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rolegate.analysis.subjects import Subject, entries_of
from rolegate.common.text import printable
from rolegate.decision.decide import decide, why_hidden
from rolegate.decision.policy import Policy
from rolegate.formats.expectations_file import ALLOWED, Expectation
from rolegate.model.catalog import EntryName
from rolegate.model.decision import About
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.request import Request
from rolegate.model.rules import Rule
from rolegate.model.spelling import Speller, with_hint


@dataclass(frozen=True, slots=True)
class Failure:
    line: int
    message: str
    rules: tuple[Rule, ...] = ()  # the rules that wrongly allowed the call, or that have expired


def failures(policy: Policy, expected: Expectation) -> list[Failure]:
    policy = replace(policy, at=expected.at or policy.at)
    # If the caller is wrong, all other failures would only be a result of that.
    wrong_caller = list(_wrong_caller(policy, expected))
    return wrong_caller or [*_wrong_list(policy, expected), *_wrong_calls(policy, expected)]


def _wrong_caller(policy: Policy, expected: Expectation) -> Iterator[Failure]:
    """Finds a misspelt user, group or scope, which would make any expected refusal pass."""
    user, workspace = expected.caller.user, expected.workspace
    compiled, groups = policy.workspace(workspace), expected.caller.groups
    try:
        policy.member_for(expected.caller, workspace)
    except Malformed as error:
        yield Failure(expected.line, f"{error}; name a group in asserted_groups")
        return
    member = Subject(user).member(compiled, policy.at, groups)
    for group in groups if expected.member else ():
        if group not in member.groups:
            match = Speller().did_you_mean(group, compiled.groups.by_name)
            message = f"no line gives the group {quoted(group)} anything in {workspace}"
            yield Failure(expected.line, with_hint(message, match))
    if expected.member and not member.roles:
        message = f"{user} is not a member of {workspace}; if that is meant, write member = false"
        ended = tuple(member.holdings(ended=True))
        message += ", or give `at` an instant before a line below ended" if ended else ""
        yield Failure(expected.line, message, ended)
    elif member.roles and not expected.member:
        message = f"{user} should not be a member of {workspace}"
        yield Failure(expected.line, f"{message}, but is {' and '.join(member.roles)}")
    known = policy.catalog.permissions.keys() | policy.catalog.renamed.keys()
    for scope in sorted((expected.caller.scopes or set()) - known):
        match = Speller().did_you_mean(scope, policy.catalog.permissions)
        message = f"the scope {quoted(scope)} is no permission"
        yield Failure(expected.line, with_hint(message, match))


def _wrong_list(policy: Policy, expected: Expectation) -> Iterator[Failure]:
    speller = Speller()
    for kind, name in expected.listed:
        if name not in (section := policy.catalog.section(kind)):
            message = f"the catalog has no {kind} {quoted(name)}"
            yield Failure(expected.line, with_hint(message, speller.did_you_mean(name, section)))
    listed = set(expected.listed)
    for named, entry in entries_of(policy.catalog):
        refusal = why_hidden(policy, expected.caller, expected.workspace, entry)
        if refusal and named in listed:
            yield Failure(expected.line, f"{named} should be allowed. {refusal.message}")
        elif not refusal and named not in listed:
            how = "allowed" if entry.requires else "public"
            request = Request(expected.caller, expected.workspace, entry.name, kind=named.kind)
            rules = _allowing(policy, request, "permission")
            yield Failure(expected.line, f"{named} is not listed here, but is {how}", rules)


def _wrong_calls(policy: Policy, expected: Expectation) -> Iterator[Failure]:
    for wanted in expected.calls:
        call = wanted.request
        pairs = *call.arguments.items(), *(one[:2] for one in call.resolved)
        given = ", ".join(f"{k} = {str(v).lower() if type(v) is bool else v}" for k, v in pairs)
        name = EntryName(call.kind, call.name)
        what = printable(f"{name} ({given})" if given else str(name), 200)
        should = ALLOWED if wanted.result == ALLOWED else f"refused ({wanted.result})"
        try:
            refusal = decide(policy, call).refusal
        except Malformed as error:
            yield Failure(wanted.line, f"{what} should be {should}, but is malformed: {error}")
            continue
        if refusal is None and wanted.result != ALLOWED:
            rules = _allowing(policy, call, "permission", "address", "object")
            yield Failure(wanted.line, f"{what} should be {should}, but is allowed", rules)
        elif refusal is not None and refusal.code != wanted.result:
            yield Failure(wanted.line, f"{what} should be {should}. {refusal.message}")


def _allowing(policy: Policy, request: Request, *about: About) -> tuple[Rule, ...]:
    trace = decide(policy, request, traced=True).trace
    cited = (rule for step in trace if step.about in about for rule in step.rules)
    return tuple(dict.fromkeys(cited))
