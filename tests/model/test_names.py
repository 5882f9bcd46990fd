import casbin
import pytest
from casbin.persist.adapter import load_policy_line
from hypothesis import given, settings
from hypothesis import strategies as st

from rolegate.model import names
from rolegate.model.errors import Malformed
from rolegate.model.rules import Membership, line_of
from rolegate.store.shipped import SHIPPED


@pytest.mark.parametrize(
    "user", ["auth0|5f7c", "ana@example.org", "josé", "deploy[bot]", "Ana Lima", "a#b", "x" * 255]
)
def test_real_user_ids_are_valid(user):
    assert names.user(user) == user


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ("", "is empty"),
        ("x" * 256, "limit of 255"),
        (" ana", "padded"),
        ("ana\xa0", "padded"),
        ("," + "x" * 252, "counts as 4"),
        ("a*%2Cb", 'a "*"'),
        ("*", 'a "*"'),
        ("ana\n", "control"),
        ("ana\x00", "control"),
        ("an\u200ba", "invisible"),
        ("role:Owner", "may not start"),
        ("ROLE:Owner", "may not start"),
    ],
)
def test_an_invalid_user_id_is_refused_with_its_cause(user, cause):
    with pytest.raises(Malformed) as caught:
        names.user(user)
    assert cause in str(caught.value)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("validate", [names.role, names.workspace])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a, b", "a comma"),
        ('a"b', "double quote"),
        ("a #1", "comment"),
        ("#a", "comment"),
        ("a)", "unbalanced"),
        ("[a)", "unbalanced"),
    ],
)
def test_roles_and_workspaces_hold_nothing_that_needs_quotes(validate, text, cause):
    with pytest.raises(Malformed, match=cause):
        validate(text)


@settings(max_examples=300)
@given(st.text(" \t,;\"'#*[]()\\\xa0\x1c\x85aé:", max_size=5))
def test_stock_casbin_gives_every_valid_name_back_unchanged(text):
    try:
        rule = Membership(names.user(text), names.role(text), names.workspace(text))
    except Malformed:
        return
    model = casbin.Enforcer.new_model(str(SHIPPED / "roles.conf"))
    load_policy_line(line_of(rule), model)
    assert model["g"]["g"].policy == [list(rule.cells()[1:])]
