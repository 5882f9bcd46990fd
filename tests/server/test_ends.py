"""A change keeps the ends and the lists that it does not name."""

from datetime import UTC, datetime

import pytest

from rolegate.client import Caller, InvalidRequest
from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.support import tenants
from tests.support.processes import ADMIN_TOKEN
from tests.support.rpc import call, fails
from tests.support.services import apply, sql

SOON, LATE = datetime(2800, 1, 1, tzinfo=UTC), datetime(2900, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    home = tmp_path_factory.mktemp("ends")
    url = apply(f"sqlite:///{home}/rules.db", tenants.write(home / "policies"))
    with Engine(database=url, rules="database") as engine:
        engine.url = url
        yield engine


@pytest.fixture
def admin(engine):
    call(engine, "RemoveMember", workspace="acme", user="kim")
    return engine.on_behalf_of(Caller("olga"), "acme")


def ends(client, user="kim"):
    """Of the user's roles and groups."""
    [member] = call(client, "ListMembers", workspace="acme", user=user).members
    timed = {one.role: one for one in member.timed_roles} | {g.name: g for g in member.groups}
    return dict.fromkeys(member.roles) | {
        name: one.expire_time.ToDatetime(UTC) if one.HasField("expire_time") else None
        for name, one in timed.items()
    }


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ({"Viewer": SOON}, {"Viewer": SOON}),
        ({"Viewer": SOON}, {"Member": SOON}),
        ({"Viewer": SOON}, {"Viewer": SOON, "Billing": SOON}),
        ({"Viewer": SOON, "Billing": SOON}, {"Member": SOON}),
        ({"Viewer": LATE, "Billing": SOON}, {"Viewer": LATE, "Member": SOON}),
        ({"Viewer": None, "Admin": SOON}, {"Viewer": None, "Owner": SOON}),
        ({"Viewer": None, "Admin": SOON}, {"Viewer": None, "Admin": SOON, "Billing": None}),
    ],
)
def test_setting_roles_keeps_their_ends_and_passes_them_on(engine, admin, held, expected):
    admin.set_member("kim", held)
    assert admin.set_member("kim", list(expected)) == (held != expected)
    assert ends(engine) == expected
    admin.set_member("kim", dict.fromkeys(expected))
    assert ends(engine) == dict.fromkeys(expected)


@pytest.mark.parametrize("other", [None, LATE])
def test_a_role_that_replaces_several_ends_needs_its_own(engine, admin, other):
    admin.set_member("kim", {"Viewer": other, "Admin": SOON})
    with fails("FAILED_PRECONDITION", "do not all end together"):
        admin.set_member("kim", ["Member"])
    assert ends(engine) == {"Viewer": other, "Admin": SOON}


def test_nothing_that_is_added_outlasts_a_membership_that_ends(engine, admin):
    admin.add_to_group("kim", "admins", until=SOON)
    admin.set_member("kim", ["Viewer"])
    assert ends(engine) == {"Viewer": SOON, "admins": SOON}
    admin.remove_from_group("kim", "admins")
    admin.add_to_group("kim", "admins")
    assert ends(engine) == {"Viewer": SOON, "admins": SOON}


@pytest.mark.parametrize("held", ["role:Viewer", "group:admins"])
def test_someone_whose_end_has_passed_comes_back_only_with_a_new_one_or_none(engine, admin, held):
    row = "g2", "kim", held, "acme", "2020-01-01T00:00:00Z"
    sql(engine.url, f"INSERT INTO casbin_rule (ptype, v0, v1, v2, v3) VALUES {row}")
    for role in ("Viewer", "Member"):
        with fails("FAILED_PRECONDITION", "passed on 2020-01-01"):
            admin.set_member("kim", [role])
    with fails("FAILED_PRECONDITION", "--permanent"):
        admin.add_to_group("kim", "admins")
    admin.set_member("kim", {"Viewer": None})
    admin.add_to_group("kim", "admins", permanent=True)
    assert ends(engine) == {"Viewer": None, "admins": None}


def test_adding_someone_to_a_group_again_keeps_their_end(engine, admin):
    admin.add_to_group("kim", "admins", until=SOON)
    assert not admin.add_to_group("kim", "admins")
    with fails("INVALID_ARGUMENT", "not both"):
        admin.add_to_group("kim", "admins", until=LATE, permanent=True)
    assert ends(engine) == {"admins": SOON}
    assert admin.add_to_group("kim", "admins", permanent=True)
    assert ends(engine) == {"admins": None}


@pytest.mark.parametrize(
    "fields",
    [
        {"timed_roles": [{"role": "Viewer"}]},
        {"timed_roles": [{"role": "Viewer", "expire_time": SOON}], "roles": ["Viewer"]},
        {"timed_roles": [{"role": "Viewer", "expire_time": SOON}], "permanent_roles": ["Viewer"]},
        {"roles": ["Viewer"], "permanent_roles": ["Viewer"]},
    ],
)
def test_a_role_has_one_end(engine, fields):
    with fails("INVALID_ARGUMENT"):
        call(engine, "SetMember", workspace="acme", user="kim", **fields)


def test_deleting_a_role_moves_its_ends_and_updating_one_empties_no_list_unasked(engine, admin):
    admin.create_role("Clerk", ["bill"], ["Viewer"])
    for half in ({"permissions": ["send"]}, {"includes": ["Member"]}):
        with pytest.raises(InvalidRequest, match="would drop"):
            admin.update_role("Clerk", **half)
    assert admin.update_role("Clerk", ["send"], []) and admin.update_role("Clerk", ["bill"])
    admin.set_member("kim", {"Clerk": SOON})
    admin.delete_role("Clerk", move_members_to="Viewer")
    assert ends(engine) == {"Viewer": SOON}


def test_commands_remove_an_end_or_a_list_only_when_told_to(services):
    service = tenants.install(services("grpc", "sqlite"))

    def command(line):
        return run(*line.split(), "--server", service.address, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)

    with service.client() as client:
        assert "tia has Owner until 2900" in command("members set tia acme Viewer Owner").err
        assert ends(client, "tia") == {"Viewer": None, "Owner": LATE}
        command("members set tia acme Owner --permanent Billing")
        assert ends(client, "tia") == {"Billing": None, "Owner": LATE}
        command("members set tia acme --permanent Owner")
        assert ends(client, "tia") == {"Owner": None}
        assert command("members set tia acme").code == 2

        command("groups add tia acme admins --expires-in 8h")
        again = command("groups add tia acme admins")
        assert "Nothing to change" in again.out and "has group:admins until" in again.err
        command("groups add tia acme admins --permanent")
        assert ends(client, "tia") == {"Owner": None, "admins": None}
        command("groups set admins acme Admin --expires-in 8h")
        assert "has Member until" in command("groups set admins acme Member").err
        assert "Member until" in command("groups list acme").out

    ran = command("roles update Admin * --permission manage")
    assert ran.code == 2 and "includes: Member" in ran.err and "--no-includes" in ran.err
    assert "--no-permissions" in command("roles update Admin * --include Viewer").err
    assert "Changed" in command("roles update Admin * --permission manage --no-includes").out
    assert "Changed" in command("roles update Admin * --permission audit").out
