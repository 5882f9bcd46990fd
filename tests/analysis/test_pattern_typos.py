"""Warnings about patterns that mean only their text, and about approvals that nobody can give."""

import pytest

from rolegate.formats.rule_file import write_rule
from rolegate.model.rules import Grant, RoleGrant
from rolegate.store.files.folder import read_folder
from tests.support import refunds
from tests.support.policies import append, edit


@pytest.fixture
def folder(tmp_path):
    return refunds.write(tmp_path)


def warnings(folder):
    problems = read_folder(folder).problems
    assert all(problem.warning for problem in problems), problems
    return [str(problem) for problem in problems]


TYPOS = {
    ("force", "a negation"): ["!main", "!= main", "not main", "release/!old"],
    ("force", "a comparison"): ["<=500", "> 3", "\u2264500", "=main"],
    ("force", 'the type "number"'): ["0..500", "0-500", "1 to 5", "5.."],
    ("force", "a wildcard"): ["v?", "v[0-9]", "[!a]x", "acme-%"],
    ("force", "a regular expression"): ["^main$", "v.+", "(a|b)"],
    ("force", "a list"): ["main,dev", "main|dev", "main or dev", "{a,b}", "[main, dev]"],
    ("force", 'write "{user}"'): [
        "{User}",
        "${user}",
        "{{user}}",
        "{ user }",
        "{user_id}",
        "$USER",
    ],
    ("force", "a home folder"): ["~/x"],
    ("force", "write true"): ["TRUE", "True"],
    ("force", "a spreadsheet"): ["1,000", "1.2E+11", "1E+3"],
    ("force", "a quotation"): ["'main'", "\u201cmain\u201d"],
    ("file", 'write "/h/{user}/**"'): ["/h/:user/**", "/h/<user>/**", "/h/%USERNAME%/**"],
    ("file", "only {user} is filled in"): ["/h/{workspace}/**"],
    ("file", "a negation"): ["/srv/!payroll/**"],
    ("file", "a list"): ["/a,/b", "/srv/{a,b}/**"],
}
REAL = {
    "force": [
        *("deploy[bot]", "auth0|5f7c", "Sales, EMEA", "CN=Jo,OU=Staff", "#general", "2024-01"),
        *("!abc:matrix.org", "Not Started", "100%", "HOST$", "~kim/repo", "v1.2", "c++", "true"),
        *("What next?", "{user}", "team-{user}/*", "{6f1c2a9e-0000-4000-8000-000000000001}"),
    ],
    "file": ["/a/Report (final), v2.txt", "/a/!Archive/**", "/a/[2024]/**", "/home/user/**"],
}


def test_each_typo_gets_one_warning_that_says_what_to_write(folder):
    cases = [(kind, one, words) for (kind, words), some in TYPOS.items() for one in some]
    lines = (write_rule(RoleGrant("Clerk", "*", kind, one, "read")) for kind, one, _ in cases)
    append(folder / "objects.csv", *lines)
    found = warnings(folder)
    assert len(found) == len(cases)
    assert [(case, w) for case, w in zip(cases, found, strict=True) if case[2] not in w] == []


def test_a_real_name_gets_none(folder):
    grants = (Grant("kim", "acme", kind, one, "read") for kind in REAL for one in REAL[kind])
    append(folder / "objects.csv", *map(write_rule, grants))
    assert warnings(folder) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("addresses.csv", "", "p, kim, acme, {user}@acme.example, read", "grant each user"),
        ("catalog.toml", "/srv/payroll/**", "/srv/{pay,hr}/**", "looks like a list"),
        ("objects.csv", "Manager, acme", "Manager, acne", 'did you mean "acme"?'),
        ("roles.csv", "olga, role:Manager", "olga, role:Clerk", "no second person can approve"),
        (
            "roles.csv",
            "g, kim, role:Clerk, acme\ng, mina, role:Clerk, acme",
            "",
            "no second person",
        ),
    ],
)
def test_other_lines_that_give_nothing(folder, name, old, new, words):
    edit(folder / name, old, new)
    found = warnings(folder)
    assert found and all(words in warning for warning in found)
