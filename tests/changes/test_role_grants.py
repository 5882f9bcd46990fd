"""Grants to roles in the database, and the limits on admins for each form of pattern."""

from datetime import UTC, datetime
from unittest.mock import patch

import pytest

from rolegate.client import Caller
from rolegate.decision.rights import Rights
from rolegate.embedded import Engine
from rolegate.model.objects import ObjectType
from rolegate.store.files.folder import read_folder
from rolegate.store.sql.planning import plan_apply
from tests.changes.test_overtaken import overtaken
from tests.cli.in_process import run
from tests.support import tenants
from tests.support.policies import append, edit
from tests.support.processes import ADMIN_TOKEN
from tests.support.rpc import call, fails, pages, verdict
from tests.support.services import apply, sql
from tests.support.tenants import refused

BEYOND = "beyond_own_access"
END = datetime(2900, 1, 1, tzinfo=UTC)  # of tia's role Admin
KINDS = (
    'file = { type = "path", protected = ["/srv/payroll/**"] }\namount = "number"\nnick = "name"'
)
REFUND = '[tools.refund]\nrequires = ["read"]\nobjects = { amount = "amount:write" }'
INSERT = "INSERT INTO casbin_object_rule (ptype, v0, v1, v2, v3, v4) VALUES "


@pytest.fixture
def folder(tmp_path):
    folder = tenants.write(tmp_path / "policy")
    edit(folder / "catalog.toml", 'file = "path"', KINDS)
    append(folder / "catalog.toml", REFUND)
    append(folder / "roles.csv", "p, role:Clerk, acme, read", "g, carl, role:Clerk, acme")
    append(
        folder / "objects.csv",
        "p, role:Viewer, *, file, /home/{user}/**, write",
        "p, role:Member, *, amount, <=100, write",
        "p, role:Admin, acme, amount, <=500, write",
        "p, role:Admin, acme, file, /srv/**, write",
        "p, role:Clerk, acme, file, /srv/payroll/**, read",
    )
    return folder


@pytest.fixture
def url(tmp_path, folder):
    return apply(f"sqlite:///{tmp_path}/rules.db", folder)


def started(url):
    return Engine(database=url, rules="database", timeout=60)


@pytest.fixture
def engine(url):
    with started(url) as engine:
        yield engine


@pytest.fixture
def by(engine):
    return lambda user, **more: engine.on_behalf_of(Caller(user, **more), "acme")


def grant(engine, user, kind, pattern, workspace="acme"):
    fields = {"workspace": workspace, "user": user, "kind": kind, "object": pattern}
    return call(engine, "GrantObject", **fields, access="ACCESS_WRITE").changed


def refunds(engine, user, amount, workspace="acme"):
    return verdict(engine, user, workspace, "refund", {"amount": amount}) == "allowed"


def opens(engine, user, path):
    return verdict(engine, user, "acme", "open", {"path": path}) == "allowed"


def rows(url, role):
    query = f"SELECT v1, v3 FROM casbin_object_rule WHERE v0 = 'role:{role}' ORDER BY v1, v3"
    return [tuple(row) for row in sql(url, query)]


# Storing


def test_a_change_counts_on_another_replicas_next_call(database, folder):
    with started(apply(database, folder)) as one, started(database) as other:
        assert not refunds(other, "vera", 20)
        assert grant(one, "role:Viewer", "amount", "<=20", "*")
        assert not grant(one, "role:Viewer", "amount", "0..20", "*")
        assert (refunds(other, "vera", 20), refunds(other, "vera", 21)) == (True, False)
        granted = datetime.now(UTC)
        (entry, *_) = call(one, "ListHistory", workspace="*").entries
        assert entry.added == ["p, role:Viewer, *, amount, 0..20, write"]

        where = {"user": "role:Viewer", "kind": "amount", "object": "<=20"}
        assert not call(one, "RevokeObject", workspace="acme", **where).changed
        assert call(one, "RevokeObject", workspace="*", **where).changed
        assert not refunds(other, "vera", 20)
        could = call(other, "WhoCan", workspace="acme", tool="refund", object="20", time=granted)
        assert "vera" in {holder.user for holder in could.holders}

        sql(database, INSERT + "('p', 'role:Viewer', 'acme', 'amount', '0..30', 'write')")
        assert refunds(other, "vera", 30)
        sql(database, "UPDATE casbin_object_rule SET v3 = '0..5' WHERE v3 = '0..30'")
        assert (refunds(other, "vera", 5), refunds(other, "vera", 30)) == (True, False)


@pytest.mark.parametrize(
    ("user", "kind", "pattern", "workspace", "words"),
    [
        ("role:Veiwer", "amount", "5", "acme", 'did you mean "role:Viewer"'),
        ("role:Clerk", "amount", "5", "*", 'unknown role "role:Clerk"'),
        ("role:Clerk", "amount", "5", "globex", 'unknown role "role:Clerk"'),
        ("role:Viewer", "address", "a@b.example", "acme", "a role cannot have an address"),
        ("role:Viewer", "amount", ">5", "acme", "is not a number"),
        ("role:", "amount", "5", "acme", "role is empty"),
        ("vera", "amount", "5", "*", "workspace"),
    ],
)
def test_a_bad_grant_is_refused(engine, user, kind, pattern, workspace, words):
    with fails("INVALID_ARGUMENT", words):
        grant(engine, user, kind, pattern, workspace)


def test_lists_show_grants_to_roles_in_order(engine, by):
    grant(engine, "role:Member", "amount", "<=100")
    grant(engine, "vera", "amount", "5")

    def listed(**fields):
        found = pages(engine, "ListObjects", page_size=1, **fields)
        return [(g.user, g.object, g.workspace) for page in found for g in page.objects]

    shared = [("role:Member", "0..100", "*"), ("role:Viewer", "/home/{user}/**", "*")]
    own = ("role:Member", "0..100", "acme")
    assert listed(workspace="*") == shared
    assert listed(workspace="acme", user="role:Member") == [shared[0], own]
    assert listed(workspace="acme", search="0..1") == [shared[0], own]
    everything = listed(workspace="acme")
    assert everything[-5:-2] == [shared[0], own, shared[1]]
    assert [user for user, _, _ in everything[-2:]] == ["tia", "vera"]
    assert listed(workspace="acme", user="vera") == [("vera", "5", "acme")]
    assert "role:Clerk" not in {user for user, _, _ in listed(workspace="globex")}
    (admin,) = (r for r in by("adam").roles() if (r.name, r.workspace) == ("Admin", "acme"))
    assert ([one.object for one in admin.objects], admin.object_count) == (["0..500", "/srv/**"], 2)


def test_objects_outlast_an_update_and_go_with_their_role_or_workspace(engine, url):
    clerk = {"workspace": "acme", "name": "Clerk"}
    assert not call(engine, "CreateRole", **clerk, permissions=["read"]).changed
    assert call(engine, "UpdateRole", **clerk, permissions=["read", "send"]).changed
    assert rows(url, "Clerk") == [("acme", "/srv/payroll/**")]
    assert call(engine, "DeleteRole", **clerk, move_members_to="Viewer").changed
    assert (rows(url, "Clerk"), opens(engine, "carl", "/srv/payroll/a")) == ([], False)

    grant(engine, "role:Member", "amount", "7")
    assert call(engine, "DeleteRole", workspace="acme", name="Member").changed
    assert rows(url, "Member") == [("*", "0..100")]

    for workspace in ("*", "globex"):
        grant(engine, "role:Billing", "amount", "7", workspace)
    assert call(
        engine, "DeleteRole", workspace="*", name="Billing", move_members_to="Viewer"
    ).changed
    assert call(engine, "DeleteWorkspace", workspace="acme").changed
    assert rows(url, "Billing") == rows(url, "Admin") == []


def test_a_row_for_no_role_is_not_inherited_unjudged(engine, url, by):
    row = "('p', 'role:{}', '{}', 'amount', '0..9000', 'write')"
    sql(url, INSERT + row.format("Old", "acme"), INSERT + row.format("Everywhere", "*"))
    with refused(BEYOND, '"0..9000" is not granted to you'):
        by("adam").create_role("Old", ["read"])
    for name in ("Old", "Everywhere"):
        with fails("FAILED_PRECONDITION", "would put into effect a row"):
            call(engine, "CreateRole", workspace="*", name=name, permissions=["read"])

    assert by("adam").revoke_grant("role:Old", "0..9000", kind="amount")
    assert by("adam").create_role("Old", ["read"])
    assert by("adam").create_role("Everywhere", ["read"])
    assert by("adam").set_member("zoe", ["Old", "Everywhere"])
    assert not refunds(engine, "zoe", 1)


def test_patterns_are_stored_canonical_wherever_they_come_in(engine, by):
    made = by("adam").invite(["Viewer"], user="zoe", objects={("amount", "<=50.0"): "write"})
    assert [one.object for one in made.invitation.grants] == ["0..50"]
    assert [one.object for one in by("adam").invitations()[0].grants] == ["0..50"]
    first = [{"kind": "amount", "object": "<=9", "access": "ACCESS_WRITE"}]
    call(engine, "CreateWorkspace", workspace="new", owner="nora", objects=first)
    (own,) = call(engine, "ListObjects", workspace="new", user="nora").objects
    assert own.object == "0..9"


def test_the_commands_take_and_show_roles(services):
    server = services("grpc", "sqlite", tenants).address

    def cli(line):
        ran = run(*line.split(), ROLEGATE_SERVER=server, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
        assert not ran.code, ran
        return [" ".join(row.split()) for row in ran.out.splitlines()]

    cli("objects grant role:Billing * file /home/{user}/** write")
    assert "role:Billing file /home/{user}/** write *" in cli("objects list acme")
    assert "Billing * bill file /home/{user}/** (write)" in cli("roles list acme")
    cli("objects revoke role:Billing * file /home/{user}/**")
    assert cli("objects list acme")[0] == "USER KIND OBJECT ACCESS"
    typo = ["objects", "grant", "role:Billing", "*", "file", "/home/${user}/**", "write"]
    ran = run(*typo, ROLEGATE_SERVER=server, ROLEGATE_ADMIN_TOKEN=ADMIN_TOKEN)
    assert (ran.code, '"/home/{user}/**"' in ran.err) == (0, True), ran


# Applying


def plan(url, folder, **options):
    return plan_apply(url, read_folder(folder), **options)


def objections(url, folder):
    return {(one.kind, one.text) for one in plan(url, folder, shared_only=True).objections}


def test_an_export_applies_without_a_change_and_a_revocation_survives_an_apply(
    engine, url, folder, tmp_path
):
    call(engine, "RevokeObject", workspace="*", user="role:Member", kind="amount", object="<=100")
    grant(engine, "role:Clerk", "amount", "7")
    assert plan(url, folder).empty
    assert run("export", "--database", url, tmp_path / "out").code == 0
    assert "p, role:Clerk, acme, amount, 7, write" in (tmp_path / "out/objects.csv").read_text()
    assert plan(url, tmp_path / "out", overwrite=True).empty

    # Had the database replaced the role, the folder's new line would go to other people.
    append(folder / "objects.csv", "p, role:Clerk, acme, amount, *, write")
    assert plan(url, folder).conflicts


def test_a_renamed_role_keeps_its_objects_and_inherits_none(engine, url, folder):
    sql(url, INSERT + "('p', 'role:Clerk-custom', 'acme', 'amount', '*', 'write')")
    append(folder / "roles.csv", "p, role:Clerk, *, send")
    append(folder / "objects.csv", "p, role:Clerk, *, amount, 7, write")
    planned = plan(url, folder, shared_only=True)
    assert [clash.new_name for clash in planned.clashes] == ["Clerk-custom-2"]
    planned.commit("")
    assert (opens(engine, "carl", "/srv/payroll/a"), refunds(engine, "carl", 7)) == (True, False)
    assert rows(url, "Clerk") == [("*", "7")]


def test_a_release_stops_for_a_grant_that_it_would_break_revive_or_reinterpret(engine, url, folder):
    grant(engine, "role:Billing", "amount", "7", "globex")
    grant(engine, "role:Viewer", "nick", "7", "globex")
    sql(url, INSERT + "('p', 'role:New', 'globex', 'amount', '*', 'write')")
    edit(folder / "roles.csv", "p, role:Billing, *, bill", "p, role:New, *, bill")
    edit(folder / "roles.csv", "g, bill, role:Billing, acme", "")
    edit(folder / "catalog.toml", 'nick = "name"', 'nick = "number"')
    assert objections(url, folder) >= {
        ("broken", "p, role:Billing, globex, amount, 7, write"),
        ("revived", "p, role:New, globex, amount, *, write"),
        ("reinterpreted", "p, role:Viewer, globex, nick, 7, write"),
    }


def test_a_folder_is_reloaded(folder):
    with Engine(policies=folder) as engine:
        assert not refunds(engine, "vera", 5)
        append(folder / "objects.csv", "p, role:Viewer, *, amount, <=5, write")
        assert refunds(engine, "vera", 5)
        edit(folder / "objects.csv", "role:Viewer, *, amount", "role:Veiwer, *, amount")
        assert not refunds(engine, "vera", 5)


# The limits on admins


@pytest.mark.parametrize("grantee", ["vera", "role:Viewer"])
def test_an_admin_hands_on_only_what_a_check_would_allow_them(by, grantee):
    adam = by("adam")
    for kind, allowed, beyond in (
        ("amount", "<=500 5..100 500", "0..501 -1..5 * 500.01"),
        ("file", "/srv/** /srv/a /srv/{user}/**", "/srv/payroll/** /srv/PAYROLL/x /srv/payroll *"),
        ("file", "/home/adam/docs/** /home/{user}/a", "/home/vera/a /home/** /home/{user}x/a"),
    ):
        for pattern in allowed.split():
            assert adam.grant(grantee, pattern, "write", kind=kind)
        for pattern in beyond.split():
            with refused(BEYOND, f'"{pattern}" is not granted to you'):
                adam.grant(grantee, pattern, "read", kind=kind)


def test_an_id_neither_opens_a_protection_nor_becomes_a_pattern(engine, by):
    for user, kind, held, wanted in (
        ("lit", "file", "/own/lit/**", "/own/{user}/**"),
        ("payroll", "file", "/srv/{user}/**", "/srv/payroll/a"),
        ("a{user}", "nick", "{user}", "a{user}"),
    ):
        call(engine, "SetMember", workspace="acme", user=user, roles=["Admin"])
        grant(engine, user, kind, held)
        with refused(BEYOND):
            by(user).grant("vera", wanted, "read", kind=kind)


def test_a_role_is_given_only_with_its_objects_and_for_as_long(engine, by):
    adam = by("adam")
    call(engine, "SetMember", workspace="acme", user="group:clerks", roles=["Clerk"])
    call(engine, "SetMember", workspace="acme", user="tim", timed_roles=[timed("Clerk")])
    assert adam.create_role("Spare", ["read"])
    assert adam.set_member("sam", ["Spare"])
    for attempt in (
        lambda: adam.set_member("vera", ["Clerk"]),
        lambda: adam.set_member("tim", {"Clerk": None}),
        lambda: adam.add_to_group("vera", "clerks"),
        lambda: adam.invite(["Clerk"], email="zoe@example.com"),
        lambda: adam.create_role("Senior", [], ["Clerk"]),
        lambda: adam.update_role("Spare", ["read"], ["Clerk"]),
        lambda: adam.delete_role("Spare", move_members_to="Clerk"),
    ):
        with refused(BEYOND, '"/srv/payroll/**" is not granted to you'):
            attempt()
    assert adam.set_member("carl", {"Clerk": END})  # which only shortens it

    with refused(BEYOND, "only until 1 Jan 2900"):
        by("tia").grant("vera", "5", "write", kind="amount")
    with refused(BEYOND, "your sign-in's groups"):
        by("sam", groups=["admins"]).grant("role:Spare", "5", "write", kind="amount")


def timed(role):
    return {"role": role, "expire_time": END}


@pytest.mark.parametrize("omit_grants", [False, True])
def test_only_roles_that_can_be_given_are_offered(engine, omit_grants):
    def offered():
        asked = {"workspace": "acme", "on_behalf_of": {"user": "adam"}, "omit_grants": omit_grants}
        return [role.name for role in call(engine, "GetAdminAccess", **asked).roles]

    assert offered() == ["Admin", "Member", "Viewer"]
    grant(engine, "adam", "file", "/srv/payroll/**")
    assert offered() == ["Admin", "Clerk", "Member", "Viewer"]


def test_grants_to_roles_are_the_task_roles_in_one_workspace(tmp_path, folder):
    edit(folder / "catalog.toml", 'roles = "manage"', 'roles = "delete"')
    with started(apply(f"sqlite:///{tmp_path}/tasks.db", folder)) as engine:
        for user, workspace, code in ("adam", "acme", "missing_permission"), ("olga", "*", BEYOND):
            with refused(code):
                admin = engine.on_behalf_of(Caller(user), workspace)
                admin.revoke_grant("role:Member", "<=100", kind="amount")


@pytest.mark.parametrize("holder", ["olga", "group:clerks"])
def test_an_owner_loses_by_no_role_what_the_admin_could_not_give_back(engine, by, holder):
    adam, olga = by("adam"), by("olga")
    olga.add_to_group("olga", "clerks")
    roles = ["Clerk", "Owner"] if holder == "olga" else ["Clerk"]
    call(engine, "SetMember", workspace="acme", user=holder, roles=roles)
    for attempt in (
        lambda: adam.revoke_grant("role:Clerk", "/srv/payroll/**", kind="file"),
        lambda: adam.set_member(holder, ["Viewer"]),
        lambda: adam.delete_role("Clerk", move_members_to="Viewer"),
    ):
        with refused(BEYOND, "change olga"):
            attempt()
    call(engine, "SetMember", workspace="acme", user=holder, roles=["Owner"])
    assert adam.revoke_grant("role:Clerk", "/srv/payroll/**", kind="file")


def test_a_verdict_is_dropped_if_a_role_gains_an_object_before_the_commit(engine, by):
    call(engine, "CreateRole", workspace="acme", name="Spare", permissions=["read"])
    with overtaken(lambda: grant(engine, "role:Spare", "amount", "9999")), refused(BEYOND):
        by("adam").set_member("zoe", ["Spare"])


def test_many_objects_are_judged_once_however_many_people_move(tmp_path, folder):
    ends = (f"2900-01-01T00:{n // 60:02}:{n % 60:02}Z" for n in range(100))
    people = (f"g2, u{n}, role:Spare, acme, {end}" for n, end in enumerate(ends))
    append(folder / "roles.csv", "p, role:Spare, acme, read", *people)
    ranges = (f"p, role:Admin, acme, amount, {n}000..{n}900, write" for n in range(1, 101))
    narrower = (f"p, role:Viewer, acme, amount, {n}001..{n}005, write" for n in range(1, 101))
    append(folder / "objects.csv", *ranges, *narrower)
    with (
        started(apply(f"sqlite:///{tmp_path}/many.db", folder)) as engine,
        patch.object(Rights, "add", autospec=True, side_effect=Rights.add) as added,
        patch.object(ObjectType, "opens", autospec=True, side_effect=ObjectType.opens) as compared,
    ):
        adam = engine.on_behalf_of(Caller("adam"), "acme")
        assert adam.delete_role("Spare", move_members_to="Viewer")
    assert added.call_count + compared.call_count < 2000
