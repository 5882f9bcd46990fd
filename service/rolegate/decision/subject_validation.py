"""Validates one line about a user or a group against the catalog."""

from rolegate.model import names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import GROUP_PREFIX, has_prefix, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import Definition, Grant, GroupMembership, Rule
from rolegate.model.spelling import Speller


def subject_problem(rule: Rule, catalog: Catalog, speller: Speller) -> RuleProblem | None:
    if isinstance(rule, Definition):
        return None
    found = None
    if not catalog.groups:
        if isinstance(rule, GroupMembership):
            found = "the catalog has no groups", "write groups = true at the top of catalog.toml"
    elif has_prefix(rule.user, GROUP_PREFIX):
        found = _group_fault(rule.user)
        if isinstance(rule, GroupMembership):
            found = "groups do not nest", "put each user in the group, or give both groups the role"
    if found is None and isinstance(rule, Grant) and rule.kind != ADDRESS:
        found = _object_fault(rule, catalog, speller)
    return RuleProblem(rule, *found) if found else None


def _group_fault(subject: str) -> tuple[str, str] | None:
    name = subject[len(GROUP_PREFIX) :].lstrip()
    try:
        meant = GROUP_PREFIX + names.group(name)
    except Malformed as error:
        return str(error), f"write {GROUP_PREFIX}NAME"
    if subject == meant:
        return None
    return f"{quoted(subject)} is neither a user nor a group", f"did you mean {quoted(meant)}?"


def _object_fault(rule: Grant, catalog: Catalog, speller: Speller) -> tuple[str, str] | None:
    if (type_ := catalog.objects.get(rule.kind)) is None:
        fix = speller.did_you_mean(rule.kind, catalog.objects)
        return f"unknown kind {quoted(rule.kind)}", fix or "add it to [objects] in catalog.toml"
    try:
        meant = type_.pattern(rule.pattern)
    except Malformed as error:
        return str(error), f"write a pattern of the type {type_.name}"
    if meant == rule.pattern:
        return None
    # Stock Casbin would not match another spelling.
    return "the pattern is not in its canonical spelling", f"did you mean {quoted(meant)}?"
