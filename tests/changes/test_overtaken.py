"""A change is judged without the lock, so others can be made between its verdict and its commit."""

import asyncio
import random
import threading
from contextlib import contextmanager
from contextvars import Context
from datetime import UTC, datetime, timedelta
from itertools import count, product
from unittest.mock import patch

import pytest

from rolegate.changes import make
from rolegate.client import AdminRefused, Caller, RolegateError
from rolegate.decision.member import Member
from rolegate.decision.rights import Rights
from rolegate.embedded import Engine
from rolegate.model import limits
from rolegate.model.cancellation import cancellable
from rolegate.store.fairness import Fairness
from rolegate.store.people import invitations
from rolegate.store.sql import optimistic
from rolegate.store.sql.database import Database
from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call, fails
from tests.support.services import apply

ROLES = """
g, olga, role:Owner, {0}
g, otto, role:Owner, {0}
g, adam, role:Admin, {0}
g, group:admins, role:Admin, {0}
g, gail, group:admins, {0}
p, role:Clerk, {0}, read
p, role:Spare, {0}, read
g, carl, role:Clerk, {0}
g, lee, group:idle, {0}
"""
OBJECTS = """
p, olga, {0}, file, *, write
p, adam, {0}, file, /docs/**, write
p, group:admins, {0}, file, /docs/**, write
p, sam, {0}, file, /payroll/**, read
"""
LISTS = ("Members", "Groups", "Roles", "Objects")
# Each is a caller, a method and its arguments. Many are allowed alone, but not after another.
CHANGES = [
    ("adam", "set_member", "group:idle", ["Viewer"]),
    ("adam", "set_member", "lee", ["Viewer"]),
    ("adam", "set_member", "carl", ["Spare"]),
    ("adam", "add_to_group", "sam", "idle"),
    ("adam", "add_to_group", "carl", "idle"),
    ("adam", "remove_member", "carl"),
    ("adam", "update_role", "Clerk", ["send"], []),
    ("gail", "grant", "carl", "/docs/a", "read"),
    ("olga", "grant", "lee", "/payroll/a", "read"),
    ("olga", "grant", "group:idle", "/payroll/b", "read"),
    ("olga", "revoke_grant", "group:admins", "/docs/**"),
    ("olga", "set_member", "carl", ["Billing"]),
    ("olga", "set_member", "adam", ["Viewer"]),
    ("olga", "update_role", "Spare", ["bill"], []),
    ("olga", "delete_role", "Spare"),
    ("olga", "remove_from_group", "gail", "admins"),
    ("olga", "remove_member", "group:idle"),
    ("olga", "remove_member", "olga"),
    ("otto", "remove_member", "otto"),
    ("olga", "suspend", "otto"),
    ("olga", "suspend", "adam"),
]


@pytest.fixture
def start(database, tmp_path, monkeypatch):
    """`start(workspaces, roles, objects)` returns an engine in which each has the rules above."""
    engines = []
    monkeypatch.setattr(Fairness, "rest_due", lambda *_: 0)  # these requests overlap on purpose

    def start(workspaces=("one",), roles="", objects=""):
        folder = tenants.write(tmp_path / "policy")
        append(folder / "roles.csv", "".join(map(ROLES.format, workspaces)) + roles)
        append(folder / "objects.csv", "".join(map(OBJECTS.format, workspaces)) + objects)
        engines.append(Engine(database=apply(database, folder), rules="database", timeout=60))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@contextmanager
def overtaken(by, times=1):
    """Calls `by` after each of the first verdicts. Yields a list of what it returned."""
    read, results, inside = Database.read, [], threading.Lock()

    async def read_and_wait(*arguments, **keywords):
        found = await read(*arguments, **keywords)
        if isinstance(found, optimistic.Judged) and len(results) < times and not inside.locked():
            with inside:
                results.append(await asyncio.to_thread(Context().run, by))
        return found

    with patch.object(Database, "read", read_and_wait):
        yield results


def outcome(engine, workspace, change):
    user, method, *arguments = change
    method = getattr(engine.on_behalf_of(Caller(user), workspace), method)
    try:
        return method(*arguments, **({"kind": "file"} if "grant" in change[1] else {}))
    except RolegateError as error:
        return error.refusal.code if isinstance(error, AdminRefused) else error.code


def change_members(engine, changes):
    olga = {"workspace": "one", "on_behalf_of": {"user": "olga"}}
    return call(engine, "ChangeMembers", changes=changes, **olga).changed


def sign_in(engine, user, groups):
    return engine.record_sign_in(user, "one", groups, until=datetime.now(UTC) + timedelta(days=1))


def state(engine, workspace):
    lists = [call(engine, f"List{what}", workspace=workspace) for what in LISTS]
    return [str(getattr(one, what.lower())) for one, what in zip(lists, LISTS, strict=True)]


@pytest.mark.parametrize("every_pair", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_change_that_is_overtaken_ends_as_if_it_had_come_second(start, every_pair):
    pairs = list(product(CHANGES, repeat=2))
    known = [(0, 3), (3, 0), (0, 9), (1, 8), (2, 14), (14, 2), (7, 10), (17, 18), (17, 19), (5, 20)]
    if not every_pair:
        pairs = [(CHANGES[a], CHANGES[b]) for a, b in known] + random.Random(1).sample(pairs, 5)
    engine = start([f"{way}{n}" for n in range(len(pairs)) for way in ("raced", "serial")])
    refused = 0
    for number, (slow, quick) in enumerate(pairs):
        raced, serial = f"raced{number}", f"serial{number}"
        expected = outcome(engine, serial, quick), outcome(engine, serial, slow)
        with overtaken(lambda: outcome(engine, raced, quick)) as results:  # noqa: B023
            second = outcome(engine, raced, slow)
        if results:  # or it was refused at once, or is no change to the rules
            assert (results[0], second) == expected, (slow, quick)
            assert str(state(engine, raced)).replace(raced, serial) == str(state(engine, serial))
            refused += not isinstance(second, bool)
    assert refused >= len(known)


def test_another_customer_removes_a_member_while_a_change_is_judged(start):
    engine = start(["one", "two"])
    removal = "olga", "remove_member", "carl"
    authorize, results = make.authorize_edit, []

    def authorize_slowly(admin, edited, *edit):
        if edited.name == "one":
            results.append(outcome(engine, "two", removal))
        authorize(admin, edited, *edit)

    with patch.object(make, "authorize_edit", authorize_slowly):
        assert outcome(engine, "one", CHANGES[0]) is True
    assert results == [True]  # and so it was judged only once
    assert not engine.check(Caller("carl"), "two", "pay")


def test_a_change_is_not_overtaken_by_other_peoples_roles_or_sign_ins(start):
    engine = start()
    with overtaken(lambda: outcome(engine, "one", CHANGES[11]), times=2) as results:
        assert outcome(engine, "one", CHANGES[1]) is True
    assert len(results) == 1
    with overtaken(lambda: sign_in(engine, "lee", ["idle"]), 2) as results:
        assert outcome(engine, "one", CHANGES[0]) is True
    assert len(results) == 1


def test_an_admin_who_loses_the_group_of_their_sign_in_meanwhile_is_refused(start):
    engine = start()
    sign_in(engine, "sid", ["admins"])
    with overtaken(lambda: sign_in(engine, "sid", [])):
        assert outcome(engine, "one", ("sid", "remove_member", "carl")) == "not_a_member"


def test_an_invitation_is_judged_again_if_its_sender_is_demoted_while_it_is_accepted(start):
    engine, read = start(), Database.read
    adam = engine.on_behalf_of(Caller("adam"), "one")
    first, second = (adam.invite(user=user, roles=["Member"]).secret for user in ("ivy", "ian"))

    async def read_and_demote(*arguments, **keywords):
        found = await read(*arguments, **keywords)
        if getattr(found, "verdict", None):
            await asyncio.to_thread(Context().run, outcome, engine, "one", CHANGES[12])
        return found

    with patch.object(invitations, "make_change", side_effect=AssertionError("under the lock")):
        engine.accept_invitation(first, "ivy")
    with patch.object(Database, "read", read_and_demote), fails("FAILED_PRECONDITION", "any more"):
        engine.accept_invitation(second, "ian")
    assert [engine.who_am_i(Caller(user), "one").roles for user in ("ivy", "ian")] == [
        ["Member"],
        [],
    ]


def test_if_revision_covers_what_the_change_did_not_read(start):
    engine = start()
    revision = call(engine, "ListMembers", workspace="one").revision
    with overtaken(lambda: outcome(engine, "one", CHANGES[11])), fails("ABORTED", "have changed"):
        call(engine, "RemoveMember", workspace="one", user="lee", if_revision=revision)


def test_only_a_customers_large_change_gives_up_when_it_keeps_being_overtaken(start, monkeypatch):
    engine, numbers = start(), count()

    def hoard():
        return outcome(engine, "one", ("olga", "grant", "lee", f"/docs/{next(numbers)}", "read"))

    monkeypatch.setattr(optimistic, "_QUICK", 600)
    with overtaken(hoard, times=9):
        assert outcome(engine, "one", CHANGES[1]) is True
    monkeypatch.setattr(optimistic, "_QUICK", -1)
    with overtaken(hoard, times=19):
        with fails("ABORTED", "kept changing"):
            engine.on_behalf_of(Caller("olga"), "one").remove_member("group:idle")
        with fails("ABORTED", "kept changing"):
            change_members(engine, [{"remove_member": {"user": one}} for one in ("lee", "carl")])
        assert call(engine, "RemoveMember", workspace="one", user="group:idle").changed
        assert outcome(engine, "one", ("olga", "remove_member", "lee")) is True
    assert not call(engine, "ListObjects", workspace="one", user="lee").objects


def test_a_customer_cannot_rewrite_too_many_rules_at_once_except_to_remove_someone(
    start, monkeypatch
):
    engine = start()
    monkeypatch.setattr(limits, "DELEGATED_EDIT", 1)
    olga = engine.on_behalf_of(Caller("olga"), "one")
    with fails("FAILED_PRECONDITION", "add and remove 3 rules"):
        olga.delete_role("Clerk", move_members_to="Spare")
    assert olga.remove_member("adam")
    assert call(
        engine, "DeleteRole", workspace="one", name="Clerk", move_members_to="Spare"
    ).changed


def test_a_groups_grants_are_judged_once_however_its_places_end(start):
    first = datetime(2900, 1, 1, tzinfo=UTC)
    ends = [f"{first + timedelta(seconds=n):%Y-%m-%dT%H:%M:%SZ}" for n in range(100)]
    engine = start(
        roles="".join(f"g2, u{n}, group:idle, one, {end}\n" for n, end in enumerate(ends)),
        objects="".join(f"p, group:idle, one, file, /docs/{n}/**, read\n" for n in range(100)),
    )
    with patch.object(Rights, "until", autospec=True, side_effect=Rights.until) as asked:
        assert outcome(engine, "one", CHANGES[0]) is True
    assert 100 <= asked.call_count < 300


def test_a_groups_grants_are_judged_once_however_many_join_it_or_get_a_new_end(start):
    engine = start(
        roles="g, group:idle, role:Viewer, one\n",
        objects="".join(f"p, group:idle, one, file, /docs/{n}/**, read\n" for n in range(50)),
    )
    for year in (2900, 2800, 2950):
        ends = (datetime(year, 1, 1, tzinfo=UTC) + timedelta(days=n) for n in range(50))
        places = ({"user": f"u{n}", "group": "idle", "expire_time": e} for n, e in enumerate(ends))
        with patch.object(Rights, "add", autospec=True, side_effect=Rights.add) as added:
            assert change_members(engine, [{"add_group_member": one} for one in places])
        assert 50 <= added.call_count < 500


def test_groups_that_lose_the_same_objects_share_the_work_of_finding_their_people(start):
    engine = start(
        roles="".join(
            f"g, u{n}, group:g{n}, one\ng, group:g{n}, role:Spare, one\n" for n in range(50)
        ),
        objects="".join(f"p, role:Spare, one, file, /other/{n}, read\n" for n in range(50)),
    )
    changes = [{"set_member": {"user": f"group:g{n}", "roles": ["Viewer"]}} for n in range(50)]
    with (
        patch.object(Member, "__init__", autospec=True, side_effect=Member.__init__) as seen,
        patch.object(Rights, "add", autospec=True, side_effect=Rights.add) as added,
    ):
        assert change_members(engine, changes)
    assert 50 <= seen.call_count < 500 and 50 <= added.call_count < 500


def test_judging_stops_when_its_caller_has_gone(start):
    engine, judge = start(), optimistic.judge

    def judge_for_ever(*arguments, **keywords):
        try:
            for _ in cancellable(range(6000)):
                threading.Event().wait(0.01)
        except Exception as error:
            errors.append(str(error))
            raise
        finally:
            stopped.set()
        return judge(*arguments, **keywords)

    errors, stopped = [], threading.Event()
    with patch.object(optimistic, "judge", judge_for_ever), fails("UNAVAILABLE", ""):
        call(engine, "RemoveMember", workspace="one", user="carl", timeout=0.5)
    assert stopped.wait(70)
    assert errors == ["the caller gave up"]
    assert call(engine, "ListMembers", workspace="one", user="carl").members
