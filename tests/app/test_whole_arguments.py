"""What a client or an engine gives the service of a call: its numbers, and all that is approved."""

from decimal import Decimal

import pytest

from rolegate.client import Caller, InvalidRequest
from tests.support import shop
from tests.support.payments import approve, waiting

pytestmark = pytest.mark.policy.with_args(shop)


@pytest.fixture
def check(on_files):
    client = on_files.client()
    return lambda *call, user="mina", **more: client.check(Caller(user), "acme", *call, **more)


def test_a_number_is_judged_with_all_its_digits(check):
    for amount in (500, 500.0, "500", Decimal("499.99"), Decimal("5E+2")):
        assert check("pay", {"amount": amount}), amount
    doubtful = [Decimal("500.00000000000000001"), "500.00000000000000001", Decimal("NaN")]
    for amount in (*doubtful, float("inf"), float("nan"), 2**64 + 1, 10**400, True, False):
        assert check("pay", {"amount": amount}).refusal.code == "invalid_object", amount


def test_an_empty_path_is_absent_only_for_a_caller_who_will_drop_it(check):
    assert check("search", {"path": ""}).refusal.code == "invalid_object"
    decision = check("search", {"path": ""}, drops_empty=True)
    assert (decision.allowed, decision.empty_selectors) == (True, ("path?",))


def test_an_approval_is_for_every_argument_and_a_recheck_needs_none(check, on_files):
    whole = {"since": None, "rows": (1, {"price": Decimal("0.10")})}
    first = check("export", {"since": None}).approval_id  # before the client knows the tool
    others = [{}, whole, whole | {"rows": [1, {"price": 0.11}]}]
    assert len({first, "", *(check("export", each).approval_id for each in others)}) == 5
    assert check("export", {"since": None}).approval_id == first
    approve(on_files.client(), check("export", whole).approval_id)
    assert check("export", whole, preliminary=True).preliminary
    assert check("export", whole) and check("export", whole, recheck=True)
    assert check("export", whole).refusal.code == "approval_required"


def test_arguments_that_would_change_on_the_way_never_reach_an_approver(check, on_files):
    deep = []
    for _ in range(200):
        deep = [deep]
    before = len(waiting(on_files.client()))
    for value in (2**53 + 1, float("nan"), Decimal("0.1234567890123456789"), "\ud800", b"a", deep):
        try:
            refusal = check("export", {"id": value}).refusal
            assert (refusal.code, refusal.approval_id) == ("approval_required", "")
        except InvalidRequest as error:
            assert 'an approver must see "id" exactly' in str(error)
        assert check("export", {"id": value}, user="abe").refusal.code == "missing_permission"
        assert not check("export", {"id": value}, audit_only=True)
    assert len(waiting(on_files.client())) == before
