"""What the new kinds of rule say when they refuse, and which of them are errors."""

import pytest

from rolegate.decision.decide import decide
from rolegate.decision.identity import identify
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.callers import Caller
from rolegate.model.problems import InvalidPolicy
from rolegate.model.request import Request
from rolegate.model.rules import BadRule, parse_rule
from tests.support.small_policies import build

CATALOG = """
[permissions]
use = "Use"
approve = "Approve refunds"
[objects]
amount = "number"
force = "name"
file = { type = "path", protected = ["/srv/payroll", "/srv/r\u00e9sum\u00e9/**", "/srv/case #1"] }
branch = { type = "name", protected = ["main", "42"] }
[tools.use]
requires = ["use"]
[tools.use.objects]
"amount?" = "amount:write"
"force?" = "force:write"
"file?" = "file:read"
"branch?" = "branch:write"
[tools.refund]
requires = ["use"]
approval = { by = "approve", over = { "items?[].amount?" = 100 } }
"""
LINES = """\
p, role:Staff, *, use
g, kim, role:Staff, acme
p, role:Staff, *, amount, 0..100, write
p, kim, acme, amount, 0..500, write
p, kim, acme, amount, 900, write
p, role:Staff, *, force, false, write
p, role:Staff, acme, file, /home/{user}/**, write
p, kim, acme, file, /srv/**, read
p, kim, acme, branch, *, write"""


def rules(text):
    lines = [line.split(", ") for line in text.splitlines()]
    return [parse_rule("objects" if len(cells) == 6 else "roles", cells) for cells in lines]


def said(tool, arguments, **fields):
    request = Request(Caller("kim"), "acme", tool, arguments, **{"selectors": None, **fields})
    refusal = decide(build(read_catalog(CATALOG), rules(LINES)), request).refusal
    return refusal.sentence.rpartition(", but ")[2] if refusal else "allowed"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"amount": 500, "force": False, "file": "/home/kim/a", "branch": "dev"}, "allowed"),
        (
            {"amount": 500.01},
            "the amount 500.01 is not granted to you; you may use 0 to 500 or 900",
        ),
        ({"amount": True}, 'the argument "amount?" is not a plain number of at most 15 digits'),
        ({"force": True}, 'the force "true" is not granted to you'),
        (
            {"file": "/home/bo"},
            'the file "/home/bo" is not granted to you for reading; your own is "/home/kim/**"',
        ),
        ({"branch": "main"}, 'the branch "main" is protected, and needs a grant of its own'),
        (
            {"file": "/srv"},
            'the file "/srv" could reach "/srv/case #1/**", which is protected, and needs a grant '
            "of its own",
        ),
    ],
)
def test_a_refusal_says_how_far_the_grant_goes(arguments, expected):
    assert said("use", arguments) == expected


def test_no_other_spelling_gets_round_a_protection():
    files = ["PAYROLL/a", "payroll./a", "payroll /a", "payroll;x/a", "%70ayroll", "pay*", "$X/a"]
    files += [
        "\uff50ayroll",
        "pay\u200croll",
        "re\u0301sume\u0301/a",
        "R\u00c9SUM\u00c9",
        "{payroll,a}",
        "payroll?a",
    ]
    branches = [
        "MAIN",
        ":/fix:main",
        "ma\u034fin",
        " main",
        "'main'",
        "main.",
        "ma*",
        "%6dain",
        42,
        42.0,
        "042",
        "+42",
        "42.0",
    ]
    calls = [{"file": f"/srv/{one}"} for one in files] + [{"branch": one} for one in branches]
    assert [call for call in calls if "is protected" not in said("use", call)] == []
    assert said("use", {"file": "/srv/payroll2/a", "branch": "main2"}) == "allowed"


def test_a_protection_leaves_its_neighbours_open():
    def is_open(name):
        return said("use", {"file": f"/srv/{name}"}) == "allowed"

    assert all(map(is_open, ["case #2/a", "case/a", "[draft] plan.md", "p[1].txt", "{a,b}.txt"]))
    closed = [
        "case #1/a",
        "Case #1;x/a",
        "payroll#x/a",
        "[p]ayroll",
        "pay{r,x}oll/a",
        "{a,payroll/a}",
    ]
    closed += [
        "payroll[!a]a.csv",
        "payroll[.-0]a.csv",
        ";x/payroll;y/a",
        "case %231#x",
        "payroll:x",
    ]
    closed += ["a/{..,x}/payroll", "a/{.,x}./payroll"]
    assert [*filter(is_open, closed)] == []


def test_who_am_i_tells_what_a_wide_grant_leaves_out():
    policy = build(read_catalog(CATALOG), rules(f"{LINES}\np, kim, acme, branch, main, read"))
    left_out = identify(policy, Caller("kim"), "acme").protected
    assert left_out[:2] == [("branch", "42", "read"), ("branch", "main", "write")]
    lines = f"{LINES}\ng, payroll, role:Staff, acme\np, role:Staff, *, file, /srv/{{user}}/**, read"
    told = identify(build(read_catalog(CATALOG), rules(lines)), Caller("payroll"), "acme").objects
    assert [one.object for one in told if one.kind == "file"] == ["/home/payroll/**"]


def test_false_is_no_name_where_it_may_stand_in_for_what_was_trimmed():
    assert "must be a force" in said("use", {"force": False}, exact_booleans=False)


def test_an_empty_path_is_absent_only_if_the_front_end_will_drop_it():
    assert said("use", {"file": ""}, drops_empty=True) == "allowed"
    assert said("use", {"file": ""}, drops_empty=False).endswith("is empty; leave it out instead")


def test_whatever_is_not_plainly_within_the_threshold_needs_approval():
    def needs_approval(*amounts, **more):
        items = [{} if amount is ... else {"amount": amount} for amount in amounts]
        return "must approve" in said("refund", {"items": items, **more})

    assert not any(needs_approval(*some) for some in [(100,), ("99.5",), (40, 60), (0,)])
    over = [(100.01,), (60, 60), (-500,), (), (...,), (5, ...), (None,), ("",), (True,), ("1e1",)]
    assert all(needs_approval(*some) for some in over)
    assert needs_approval(5, Items=[{"amount": 900}])
    assert said("refund", {"items": [{"amount": 900}]}, approved=True) == "allowed"
    assert "must send all" in said("refund", {"items": [{"amount": 5}]}, selectors=())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[objects.n]\ntype = "number"\nprotected = ["5"]', "a number cannot be protected"),
        ('[objects.n]\ntype = "name"\nprotected = ["true"]', "cannot be protected"),
        ('[objects.n]\ntype = "name"\nprotected = ["*"]', "protects everything"),
        ('[objects.n]\ntype = "path"\nprotected = ["/a/%2A%2A"]', "may ignore or expand"),
        ('[objects.n]\ntype = "name"\nprotect = ["a"]', 'unknown key "protect"'),
        ('[objects.n]\ntype = "path"\nprotected = ["/home/{user}/**"]', "the same for everyone"),
        ('[objects.n]\ntype = "path"\nprotected = ["/srv/*"]', 'did you mean "/srv/**"'),
        *(
            (f'[tools.t]\nrequires = ["use"]\n{line}', message)
            for line, message in [
                ('limit = "0/hour"', "limit is not"),
                ('limit = "20/week"', "limit is not"),
                ("limit = 20", "limit is not"),
                ("limit = []", "limit is not"),
                ("approval = true", "does not say who approves"),
                ('approval = { by = "aprove" }', "unknown permission"),
                ('approval = { by = "approve", over = 100 }', "over is not a table"),
                ('approval = { by = "approve", over = {} }', "over is not a table"),
                ('approval = { by = "approve", over = { a = "lots" } }', "with a number"),
                ('approval = { by = "approve", above = { a = 1 } }', 'unknown key "above"'),
            ]
        ),
        ('[tools.t]\npublic = true\napproval = { by = "approve" }', "not public"),
    ],
)
def test_a_restriction_that_would_mean_nothing_is_an_error(text, message):
    with pytest.raises(InvalidPolicy) as raised:
        read_catalog(f"{CATALOG}\n{text}")
    assert message in raised.value.problems[0].message


def test_a_grant_for_every_workspace_names_only_a_shared_role():
    lines = f"{LINES}\np, role:Own, acme, use\np, role:Own, *, amount, 5, write"
    (problem,) = build(read_catalog(CATALOG), rules(lines)).all_problems()
    assert problem.message == 'unknown role "role:Own"'


def test_a_role_never_implies_an_address():
    with pytest.raises(BadRule, match="is a role"):
        parse_rule("addresses", ["p", "role:Staff", "acme", "*", "read"])
    with pytest.raises(BadRule, match="file of its own"):
        parse_rule("objects", ["p", "role:Staff", "acme", "address", "*", "read"])
