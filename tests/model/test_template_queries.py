"""URI templates that end in a query, such as `{?sort,limit}`."""

import pytest

from rolegate.common.uri_templates import entry_for
from rolegate.model.errors import Malformed
from rolegate.model.templates import Templates, check_uri

SHELF = "notes://shelves/{shelf}{?sort,limit,tags*}"
OTHERS = ["notes://shelves/admin", "notes://shelves/{shelf}/secret", "notes://plain/{name}"]
OTHERS += ["notes://all{?q}", "notes://find?q={q}", "notes://find", "file:///{+path}{?lines}"]
TEMPLATES = Templates([SHELF, *OTHERS], withheld=["notes://shelves/gone"])


@pytest.mark.parametrize(
    ("query", "values"),
    [
        ("", {}),
        ("?", {}),
        ("?limit=5&sort=last%20edit", {"limit": "5", "sort": "last edit"}),
        ("?sort=2026%2F01", {"sort": "2026/01"}),
        ("?sort=R%26D", {"sort": "R&D"}),
        ("?tags=a", {"tags": ["a"]}),
        ("?tags=a&tags=b", {"tags": ["a", "b"]}),
        ("?sort=a+b", {"sort": ["a+b", "a b"]}),
        ("?sort=a,b", {"sort": ["a,b", "a", "b"]}),
        ("?sort=a%2Cb", {"sort": "a,b"}),
        ("?sort=", {"sort": [""]}),
    ],
)
def test_a_query_gives_its_parameters_as_arguments(query, values):
    assert TEMPLATES.match(f"notes://shelves/work{query}") == (SHELF, {"shelf": "work"} | values)


@pytest.mark.parametrize(
    "end",
    [
        *("work?shelf=diary", "work?limit=5&shelf=diary", "work?limit=5;shelf=diary"),
        *("work?sort=a%26shelf%3Ddiary", "work?sort=a%2526shelf=diary", "work?sort=a?shelf=diary"),
        *("work?owner=boss", "work?Limit=5", "work?%6Cimit=5", "work?limit", "work?tags*=a"),
        *("work?limit=5&limit=6", "work?limit=5&", "work?limit=5#x", "work?sort=%0A"),
        *("work?sort=/x", "work?sort=%2Fsecret", "work?sort=%2F..%2Fdiary", "work/../a?limit=5"),
        *("?limit=5", "..?limit=5", "admin?limit=5", "ADMIN?limit=5", "admin?", "gone?limit=5"),
    ],
)
def test_a_query_that_could_lead_elsewhere_matches_nothing(end):
    assert TEMPLATES.match(f"notes://shelves/{end}") is None


def test_only_a_template_with_the_ending_takes_a_query():
    assert TEMPLATES.match("notes://plain/a?limit=5") is None
    assert TEMPLATES.match("notes://find?q=a") == ("notes://find?q={q}", {"q": "a"})
    assert TEMPLATES.match("notes://all") == ("notes://all{?q}", {})
    assert TEMPLATES.match("file:///a/b?lines=3")[1] == {"path": "/a/b", "lines": "3"}


@pytest.mark.parametrize(
    "end",
    ["{?shelf}", "{?Shelf}", "{?a-b,a_b}", "{?a,a*}", "{?}", "{?a,}", "{?a}/b", "?a=1{?b}", "{&a}"],
)
def test_a_catalog_cannot_name_a_doubtful_query(end):
    check_uri(SHELF)
    with pytest.raises(Malformed, match="query"):
        check_uri("notes://shelves/{shelf}" + end)


def test_a_servers_template_finds_its_entry_whatever_the_query():
    served = "a://{x}/{path*}{?sort,limit}"
    for entry in ("a://{x}/{+path}", "a://{x}/{+path}{?limit}", "a://{x}/{+path}{?sort,limit}"):
        assert entry_for(served, {entry, "a://{x}"}) == entry
    assert entry_for(served, {"a://{x}", "a://{y}/{+path}"}) is None
