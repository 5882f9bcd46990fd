"""Names, emails and the directory's groups in the commands."""

import re

from rolegate.model.people import InGroup, Profile
from tests.cli.test_acting_for import cli, rows, service  # noqa: F401
from tests.support.directory import write_facts

# ruff: noqa: F811


def test_people_are_named_listed_and_searched(cli, service):
    assert rows(cli("members list acme"))[0] == ["USER", "ROLES"]
    cli("people set mina acme --name 'Mína Park'")
    cli("people set mina acme --email mp@acme.example")
    write_facts(service.database, [Profile("acme", "sam", "Sam", by_scim=True)])
    cli("people suspend sam acme --as olga")
    done = cli("people record-sign-in mina acme admins a*b --expires-in 12h")
    assert ("mina is in admins until" in done.out, "a*b" in done.err) == (True, True)
    assert "--expires-in is required" in cli("people record-sign-in mina acme admins", 2).err

    header, mina = cli("people list acme --search MINA --as olga").out.splitlines()
    assert header.split() == [
        "USER",
        "DISPLAY",
        "NAME",
        "EMAIL",
        "STATE",
        "SCIM",
        "ROLES",
        "GROUPS",
    ]
    words = "mina Mína Park mp@acme.example active no Admin, Member admins (by sign-in) until"
    assert " ".join(mina.split()).startswith(words)
    sam = "sam Sam - suspended by admin yes none"
    assert rows(cli("people list acme --search sam"))[1] == sam.split()
    assert "Did you mean mina (Mína Park <mp@" in cli("history --workspace acme --user park").err
    cli("people unset mina acme")
    assert cli("people list acme --search park --json").json["people"] == []


def test_each_list_shows_the_name_and_the_id(cli, service):
    cli("people set mina acme --name '=Mina [red]\u202e\u2066Park' --email mp@acme.example")
    cli("groups add mina acme admins")
    cli("keys create mina acme backup")
    cli("invitations create acme Viewer --user zoe --as mina")

    def check(*lines):
        for line in lines:
            shown = cli(line).out
            assert all(word in shown for word in ("mina", "=Mina [red]Park", "mp@acme.example")), (
                line
            )
            assert "--csv" not in line or not re.search('(^|,)"?=', shown, re.MULTILINE), line

    who_can = f"who-can open acme --database {service.url}"
    check(
        "members list acme --search park",
        "groups list acme",
        "addresses list acme",
        "objects list acme --json",
        "credentials list acme --search park",
        "invitations list acme --search zo",
        "people show mina acme",
        "history --workspace acme --user mina",
        "history --workspace acme --csv",
        who_can,
        f"{who_can} --csv",
        f"{who_can} --json",
    )
    cli("people suspend mina acme")
    check("people suspensions --search park", who_can, f"{who_can} --csv")
    assert cli(f"{who_can} --json").json["suspended"] == ["mina"]
    for command in ("credentials list", "invitations list", "people suspensions"):
        assert "mina" not in cli(f"{command} acme --search nobody").out


def test_a_removal_says_what_the_identity_provider_still_gives(cli, service):
    write_facts(service.database, [InGroup("acme", "vera", "admins", "scim")])
    assert "Admin through group:admins (by SCIM)" in cli("members list acme").out
    cli("people suspend vera acme")
    assert "vera (by SCIM)  suspended by operator" in cli("groups list acme").out
    for line in ("groups remove vera acme admins", "members remove vera acme"):
        said = cli(line).err
        assert "through the identity provider" in said
        assert "rolegate people suspend vera acme" in said
    cli("people record-sign-in zoe acme admins --expires-in 1h")
    assert "again at their next sign-in" in cli("members remove zoe acme").err
    assert not cli("members remove bill acme").err
