"""An admin edits the files of a running service."""

import os
import shutil

import pytest

from rolegate.client import Caller
from tests.support.policies import VIEWER_REFUSAL, append, copy_shipped, edit
from tests.support.rpc import SUPPORT, call, fails, tool_names, verdict
from tests.support.transports import serving

MEMBER, VIEWER = "g, mina, role:Member, acme", "g, mina, role:Viewer, acme"
TYPO = "g, zoe role:Owner, acme"


@pytest.fixture
def client(on_files):
    client = on_files.client()
    assert verdict(client, "mina") == "allowed"
    return client


@pytest.fixture
def roles(on_files):
    return on_files.policies / "roles.csv"


def test_demoted_member_is_refused_on_the_next_call(client, roles):
    edit(roles, MEMBER, VIEWER)
    refused = client.check(Caller("mina"), "acme", "sendEmail", SUPPORT)
    assert refused.refusal.message == VIEWER_REFUSAL
    assert "sendEmail" not in tool_names(client, "mina")


@pytest.mark.parametrize("flips", [20, pytest.param(200, marks=pytest.mark.soak)])
def test_flips_of_the_same_size_give_no_stale_answer(client, roles, flips):
    for _ in range(flips // 2):
        edit(roles, MEMBER, VIEWER)
        assert verdict(client, "mina") == "missing_permission"
        edit(roles, VIEWER, MEMBER)
        assert verdict(client, "mina") == "allowed"


def test_an_edit_that_keeps_the_size_and_the_modification_time_counts(client, roles):
    before = roles.stat()
    edit(roles, MEMBER, VIEWER)
    os.utime(roles, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert verdict(client, "mina") == "missing_permission"


def test_an_atomic_rename_counts(client, roles):
    draft = roles.with_suffix(".new")
    draft.write_text(roles.read_text().replace(MEMBER, VIEWER))
    draft.replace(roles)
    assert verdict(client, "mina") == "missing_permission"


def test_a_swapped_symlink_counts_as_kubernetes_makes_it(on_files, client):
    folder = on_files.policies
    copy_shipped(folder / "..v1")
    edit(copy_shipped(folder / "..v2") / "roles.csv", MEMBER, VIEWER)
    (folder / "..data").symlink_to("..v1")
    for name in os.listdir(folder / "..v1"):
        (folder / name).unlink()
        (folder / name).symlink_to(f"..data/{name}")
    for version, expected in [("..v2", "missing_permission"), ("..v1", "allowed")] * 2:
        (folder / "..next").symlink_to(version)
        (folder / "..next").replace(folder / "..data")
        assert verdict(client, "mina") == expected


def test_edits_to_the_addresses_and_the_catalog_count(on_files, client):
    edit(on_files.policies / "addresses.csv", "mina, acme, support@", "mina, acme, helpdesk@")
    assert verdict(client, "mina") == "address_not_granted"
    edit(on_files.policies / "catalog.toml", "[tools.sendEmail]", "[tools.sendMail]")
    assert verdict(client, "mina") == "unknown_tool"


def test_a_typo_is_reported_with_its_place_and_locks_nobody_else_out(on_files, client, roles):
    append(roles, TYPO)
    line = len(roles.read_text().splitlines())
    assert (verdict(client, "mina"), verdict(client, "zoe")) == ("allowed", "not_a_member")
    status = call(client, "GetStatus")
    (problem,) = status.problems
    assert (problem.source, problem.line, problem.text) == ("roles.csv", line, TYPO)
    assert (status.error_count, status.outage, serving(on_files)) == (1, "", True)
    # Casbin, which has built enforcers by now, silences loggers that it finds.
    assert f"roles.csv:{line}: a cell is missing" in on_files.log()


def test_a_broken_edit_takes_away_but_gives_nothing_until_it_is_mended(on_files, client, roles):
    append(roles, TYPO, "g, vera, role:Member, acme", "p, role:Triage, acme, emails:send")
    edit(roles, MEMBER, "")
    append(on_files.policies / "addresses.csv", "p, olga, acme, *, write")
    edit(on_files.policies / "catalog.toml", 'requires = ["audit:read"]', "public = true")

    def verdicts():
        return [
            verdict(client, "mina"),
            verdict(client, "vera"),
            verdict(client, "theo"),
            verdict(client, "olga", arguments={"from": "a@globex.example"}),
            verdict(client, "bill", tool="readAuditLog"),
        ]

    assert "allowed" not in verdicts()
    assert verdict(client, "olga") == "allowed"
    edit(roles, TYPO, "")
    assert verdicts() == ["not_a_member", *["allowed"] * 4]


def test_a_catalog_made_stricter_beside_a_typo_holds(on_files, client, roles):
    append(roles, TYPO)
    edit(on_files.policies / "catalog.toml", '["emails:send"]', '["emails:send", "audit:read"]')
    assert (verdict(client, "mina"), verdict(client, "olga")) == ("missing_permission", "allowed")


def test_a_merge_conflict_gives_neither_side_more_than_the_last_good_policy(client, roles):
    line = "g, vera, role:Viewer, acme"
    edit(roles, line, f"<<<<<<< HEAD\n{line}\n=======\ng, vera, role:Owner, acme\n>>>>>>> other")
    assert (verdict(client, "vera"), verdict(client, "mina")) == ("missing_permission", "allowed")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "addresses.csv").unlink(), "addresses.csv: the file is missing"),
        (lambda folder: (folder / "roles.csv").write_bytes(b"g, jos\xe9\n"), "roles.csv:1"),
        (lambda folder: append(folder / "catalog.toml", "[tools.open]"), "catalog.toml:"),
        (shutil.rmtree, "no policy folder"),
    ],
    ids=["missing", "undecodable", "catalog", "folder"],
)
def test_an_unreadable_policy_is_an_outage_until_it_is_mended(on_files, client, damage, cause):
    damage(on_files.policies)
    with fails("UNAVAILABLE", cause):
        verdict(client, "mina")
    with fails("UNAVAILABLE", cause):
        tool_names(client, "mina")
    assert not serving(on_files)
    assert cause in call(client, "GetStatus").outage
    copy_shipped(on_files.policies)
    assert (verdict(client, "mina"), serving(on_files)) == ("allowed", True)


def test_a_user_who_is_taken_out_of_the_file_has_their_key_put_on_hold(client, roles):
    key = Caller(token=call(client, "CreateApiKey", user="mina", workspace="acme", name="k").token)
    edit(roles, MEMBER, "")
    assert verdict(client, key) == "invalid_token"
    append(roles, MEMBER)
    assert (verdict(client, "mina"), verdict(client, key)) == ("allowed", "invalid_token")


def test_a_change_by_rpc_names_the_file_to_edit(on_files, client):
    with fails("FAILED_PRECONDITION", str(on_files.policies / "roles.csv")):
        call(client, "SetMember", workspace="acme", user="zoe", roles=["Viewer"])
    with fails("FAILED_PRECONDITION", str(on_files.policies / "addresses.csv")):
        call(client, "RevokeAddress", workspace="acme", user="mina", address="*")


def test_a_role_that_only_another_workspace_defines_makes_no_member(client, roles):
    append(roles, "g, zoe, role:Triage, globex")
    (problem,) = call(client, "GetStatus").problems
    assert (problem.warning, verdict(client, "zoe", "globex")) == (True, "not_a_member")
    lines = roles.read_text().splitlines(keepends=True)
    roles.write_text("".join(line for line in lines if "role:Triage, acme" not in line))
    assert verdict(client, "zoe", "globex") == "not_a_member"
