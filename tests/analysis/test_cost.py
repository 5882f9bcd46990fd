"""The work of an analysis follows its answer. These tests count the work at two sizes."""

from contextvars import Context
from datetime import timedelta
from itertools import islice

import pytest

from rolegate.analysis.candidates import members_who_might
from rolegate.analysis.diff import compare
from rolegate.analysis.impact import Impact
from rolegate.analysis.past import Change, Past, Period
from rolegate.analysis.remedies import remedies
from rolegate.analysis.who_can import Question, who_can
from rolegate.analysis.who_could import PastSearch
from rolegate.decision.decide import decide
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.callers import Caller
from rolegate.model.cancellation import CANCELLATION, Cancellation
from rolegate.model.errors import Outage
from rolegate.model.request import Request
from rolegate.model.rules import Grant, GroupMembership, Membership, PermissionGrant
from rolegate.model.selection import ROLE_LINES
from tests.analysis.companies import LATER, NOW, build
from tests.support import tenants
from tests.support.work import calls_in

CATALOG = read_catalog(tenants.CATALOG + '[tools.refund]\nrequires = ["read", "bill"]\n')
ROLES = {PermissionGrant("Owner", "*", "*"), PermissionGrant("Viewer", "*", "read")}


def file(subject, pattern):
    return Grant(subject, "acme", "file", pattern, "read")


def company(size):
    """Each person has an end and a team of their own, and is in a group with many grants."""
    rules = {*ROLES, Membership("olga", "Owner", "acme"), file("olga", "*")}
    for n in range(size):
        user, team = f"u{n:03}", f"t{n:03}"
        rules.add(GroupMembership(user, team, "acme", LATER + timedelta(days=n)))
        rules.add(GroupMembership(user, "all", "acme"))
        rules.add(Membership(f"group:{team}", "Viewer", "acme"))
        rules |= {file("group:all", f"/all/{n}/**"), file(user, f"/all/{n}/own")}
    return rules


def indexed(rules):
    policy = build(CATALOG, rules)
    assert policy.workspace("acme").roster
    return policy


def growth(prepare):
    """Returns how many times more calls the work makes in a company four times as large."""
    small, large = (calls_in(prepare(company(size))) for size in (20, 80))
    return large / small


def ask(policy, *question):
    tool, target = Question(*question).by(CATALOG)
    return [str(one.subject) for one in who_can(policy, tool, "acme", target).holders]


@pytest.mark.parametrize(
    ("question", "expected", "most"),
    [
        (["pay"], ["olga"], 2),
        (["open", "/elsewhere"], ["olga"], 1.5),
        (["refund"], ["olga"], 4),  # each team has half of it
    ],
)
def test_who_can_does_not_try_everyone_with_every_group(question, expected, most):
    def prepare(rules):
        policy = indexed(rules)
        assert ask(policy, *question) == expected
        return lambda: ask(policy, *question)

    assert growth(prepare) < most


def test_a_subject_search_is_given_only_those_with_the_permission_and_a_grant():
    policy = indexed(company(5))

    def found(tool, target=None, first=""):
        return list(
            members_who_might(policy, Request(Caller(""), "acme", tool, {}, target=target), first)
        )

    assert found("pay") == found("open", ("file", "/elsewhere")) == ["olga"]
    assert found("open", first="u003") == ["u003", "u004"]


def past_with_grants(rules):
    """The group of everyone got each of its grants in a change of its own."""
    grants = [rule for rule in rules if getattr(rule, "user", "") == "group:all"]
    changes = [Change(NOW + timedelta(seconds=1 + n), [g], [], None) for n, g in enumerate(grants)]
    first = {ROLE_LINES: ROLES, "group:all": set()}
    return Past(
        "acme", Period(NOW, NOW + timedelta(days=1)), indexed(rules), CATALOG, first, changes
    )


def test_a_period_does_not_judge_everyone_at_each_change():
    def prepare(rules):
        past = past_with_grants(rules)
        return lambda: list(PastSearch(past, Question("open", "/all/1/a")).answer().holders)

    assert growth(prepare) < 4.5


def test_a_page_of_a_period_costs_its_own_rows():
    def prepare(rules):
        search = PastSearch(past_with_grants(rules), Question("open"))
        assert next(search.answer().holders)
        return lambda: list(islice(search.answer().holders, 10))

    assert growth(prepare) < 1.5


@pytest.mark.parametrize(
    "line",
    [file("u001", "/new"), file("group:all", "/new"), PermissionGrant("New", "acme", "bill")],
)
def test_an_edit_that_changes_no_role_of_anyones_looks_at_nobody_else(line):
    def prepare(rules):
        policy = indexed(rules)
        impact = Impact(policy, "acme", [line], ())
        assert not list(impact.cohorts())
        return impact.leaves_no_owner

    assert growth(prepare) < 1.5


def test_an_explanation_looks_only_at_the_grants_over_its_objects():
    def prepare(rules):
        policy = indexed(rules)
        call = Request(Caller("u001"), "acme", "open", {"path": "/elsewhere"}, selectors=None)
        [remedy] = remedies(policy, decide(policy, call, traced=True))
        assert remedy.rules == (file("u001", "/elsewhere"),)
        return lambda: remedies(policy, decide(policy, call, traced=True))

    assert growth(prepare) < 1.5


def test_a_diff_does_not_compare_all_of_a_groups_grants_for_each_person():
    def prepare(rules):
        old, new = build(CATALOG, rules), build(CATALOG, {*rules, file("group:all", "/new")})
        return lambda: compare(old, new)

    assert growth(prepare) < 4.5


def test_an_analysis_stops_once_its_caller_has_gone():
    rules, context, cancellation = company(3), Context(), Cancellation()
    policy, search = indexed(rules), PastSearch(past_with_grants(rules), Question("open"))
    impact = Impact(policy, "acme", [Membership("group:all", "Owner", "acme")], ())
    rows = list(PastSearch(past_with_grants(rules), Question("open")).answer().holders)
    context.run(CANCELLATION.set, cancellation)
    cancellation.requested = True
    for work in lambda: ask(policy, "open"), lambda: list(search.answer().holders), impact.effects:
        with pytest.raises(Outage):
            context.run(work)
    assert list(search.answer().holders) == rows  # a search that was cut short can still be used
