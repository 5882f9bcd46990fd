"""`can` and `filter`, which let code that is no tool use the policy."""

from decimal import Decimal
from pathlib import PurePosixPath

import pytest

from rolegate.cli.logs import _decision_row
from rolegate.client import Caller, InvalidRequest
from rolegate.embedded import Engine
from rolegate.mcp import current_call
from rolegate.testing import acting_as
from rolegate.v1 import policy_pb2 as pb
from tests.support import shop
from tests.support.rpc import call
from tests.support.templates import migrated

pytestmark = [pytest.mark.policy.with_args(shop), pytest.mark.anyio]

MINA = Caller("mina")


def test_can_tests_the_role_the_scopes_and_each_object(on_files):
    def code(caller, *question):
        decision = on_files.client().can(caller, "acme", *question)
        return "allowed" if decision else decision.refusal.code

    mine = [("amount", Decimal("499.50"), "write"), ("address", "a@acme.example", "read")]
    assert code(MINA, "use") == code(MINA, "use", mine) == "allowed"
    assert code(MINA, "use", [*mine, ("order", 8, "read")]) == "object_not_granted"
    assert code(MINA, "use", [("order", None, "read")]) == "invalid_object"
    assert code(MINA, "approve") == "missing_permission"
    assert code(Caller("mina", scopes=[]), "use") == "missing_scope"
    assert code(MINA, "search") == code(MINA, "*") == "unknown_tool"
    assert code(Caller("eve"), "use") == "not_a_member"
    for question in (("",), ("use", mine * 51), ("use", [("nothing", "a", "read")]), ("use", [1])):
        with pytest.raises(InvalidRequest):
            code(MINA, *question)


def test_the_rpcs_say_who_was_checked_and_why_not(on_files):
    def ask(method, user, **fields):
        return call(on_files.client(), method, caller={"user": user}, workspace="acme", **fields)

    order = {"kind": "order", "object": "8", "access": "ACCESS_READ"}
    yes, no = (ask("Can", "mina", permission="use", objects=some) for some in ([], [order]))
    assert (yes.allowed, yes.HasField("refusal"), yes.user) == (True, False, "mina")
    assert (no.HasField("allowed"), no.allowed, no.refusal.object) == (True, False, "8")
    orders = {"kind": "order", "access": "ACCESS_READ"}
    assert ask("Filter", "mina", values=["7", "8", "7"], **orders).values == ["7", "7"]
    stranger = ask("Filter", "eve", values=["7"], **orders)
    assert (stranger.refusal.reason, stranger.values) == (pb.REFUSAL_REASON_NOT_A_MEMBER, [])
    for wrong in ({"values": ["7"] * 1001}, {"kind": "nothing"}, {"access": 0}):
        with pytest.raises(InvalidRequest):
            ask("Filter", "mina", **orders | wrong)


def test_filter_returns_the_granted_values_as_they_were_given(on_files):
    def granted(kind, values, access="read", caller=MINA):
        return list(map(repr, on_files.client().filter(caller, "acme", kind, values, access)))

    for kind, good, bad in (
        ("order", ["eu/1", 7, True, 7.0, "7", Decimal("7.0")], [8, False, None, "", 70, "eu/../x"]),
        ("amount", [0, -0.0, 0.1, 1e-7, 500, Decimal("5E+2")], [True, -1, 500.01, 10**400]),
        ("amount", [], [float("nan"), Decimal("500.00000000000000001"), Decimal("1E+999999")]),
        (
            "file",
            [PurePosixPath("/srv/a"), "/srv/b/"],
            ["/etc", "/srv/\udc80", "/srv/" + "a" * 5000],
        ),
    ):
        assert granted(kind, iter([*bad, *good, *bad])) == list(map(repr, good))
    assert granted("order", [7], "write") == granted("order", [7], caller=Caller("eve")) == []
    with pytest.raises(InvalidRequest, match="a dict cannot name an object"):
        granted("order", [{"id": 7}])
    with pytest.raises(TypeError, match="not one string"):
        granted("order", "7")


async def test_a_filter_may_be_longer_and_larger_than_a_request(on_files):
    many = [f"{('us', 'eu')[n % 2]}/{n}" for n in range(2100)]
    large = [f"eu/{n}{'x' * 4000}" for n in range(300)]
    async with on_files.async_client() as client:
        assert (
            await client.filter(MINA, "acme", "order", many + large, "read") == many[1::2] + large
        )
        assert await client.can(MINA, "acme", "use")


async def test_a_handler_under_test_can_ask_and_cannot_forget_to_await(tmp_path):
    with Engine(shop.write(tmp_path)) as engine, acting_as(engine, "mina", "acme"):
        running = current_call()
        assert await running.can("use") and not running.can_blocking("approve")
        assert running.filter_blocking("order", [8, 7], "read") == [7]
        await running.require_object("amount", Decimal("0.10"), "write")
        with pytest.raises(TypeError, match="await this answer"):
            bool(running.can("approve"))


def test_the_log_keeps_each_can_and_no_filter(tmp_path):
    policy, database = shop.write(tmp_path / "policy"), migrated(f"sqlite:///{tmp_path}/r.db")
    with Engine(policy, database=database, decision_log="database") as engine:
        engine.filter(MINA, "acme", "order", range(50), "read")
        engine.can(MINA, "acme", "use", [("order", 8, "read")])
        engine.close()  # writes the log
        (logged,) = call(engine, "ListDecisions", tool="use").decisions
        assert len(call(engine, "ListDecisions").decisions) == 1
    assert (logged.kind, logged.code) == (pb.KIND_PERMISSION, "object_not_granted")
    assert _decision_row(logged)[4:7] == ["can use", "object_not_granted", "order 8"]
