from email.utils import getaddresses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolegate.model.addresses import address, overlap, pattern
from rolegate.model.errors import Malformed


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("Support@ACME.example", "support@acme.example"),
        ("Acme Support <support@acme.example>", "support@acme.example"),
        ('"Support, Acme" <support@acme.example>', "support@acme.example"),
        ("José (desk) <support@acme.example>", "support@acme.example"),
        ("<support@acme.example>", "support@acme.example"),
        ("support+vip@acme.example", "support+vip@acme.example"),
        ("a@bücher.example", "a@xn--bcher-kva.example"),
        ("a@XN--BCHER-KVA.example", "a@xn--bcher-kva.example"),
        ("a@faß.example", "a@xn--fa-hia.example"),
        ("Émile@acme.example", "Émile@acme.example"),
        ("\u212aim@acme.example", "\u212aim@acme.example"),  # lower() makes the Kelvin sign a k
    ],
)
def test_only_ascii_case_and_domain_spelling_are_folded(written, canonical):
    assert address(written) == canonical


@pytest.mark.parametrize(
    "written",
    [
        "",
        "support",
        "a@acme.example, b@acme.example",
        "a@acme.example b@acme.example",
        "a@acme.example;b@acme.example",
        '["a@acme.example", "b@acme.example"]',
        "ceo@acme.example <support@acme.example>",
        '"ceo@acme.example" <support@acme.example>',
        "<support@acme.example> <ceo@acme.example>",
        "Ceo, Support <support@acme.example>",
        "Team: support@acme.example;",
        "a@evil.example@acme.example",
        "support@acme.example\nBcc: a@evil.example",
        "support@acme.example\n",
        "=?utf-8?q?ceo=40acme.example?= <support@acme.example>",
        "support@acme.example.",
        "support@ａcme.example",
        "*@acme.example",
        "*",
        "a" * 250 + "@acme.example",
    ],
)
def test_anything_but_exactly_one_address_is_no_address(written):
    assert address(written) is None


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*' <>",;:()\\@.', "a@x.example", "B@y.example", "N"]), max_size=7))
def test_a_mail_library_finds_the_same_one_address(pieces):
    written = "".join(pieces)
    if found := address(written):
        assert [spec.lower() for _, spec in getaddresses([written])] == [found]


@pytest.mark.parametrize("written", ["*acme.example", "*@*.acme.example", "a*@acme.example", "*@"])
def test_a_pattern_is_an_address_a_whole_domain_or_everything(written):
    with pytest.raises(Malformed):
        pattern(written)


def test_the_overlap_of_patterns_is_the_narrower_of_each_pair():
    ours, theirs = {"*@a.example", "1@b.example"}, {"1@a.example", "*@c.example"}
    assert overlap(ours, theirs) == {"1@a.example"}
    assert overlap(ours, {"*"}) == ours
    assert overlap(ours, set()) == set()
