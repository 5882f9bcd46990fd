"""Edits to groups, objects and their catalog: whole, broken, half saved, and read in part."""

from itertools import product
from random import Random

import pytest

from rolegate.client import Caller, InvalidRequest
from rolegate.embedded import Engine
from rolegate.store.files import partial_save, source
from rolegate.store.files.folder import read_folder
from tests.store.test_large_changes import stuck_load  # noqa: F401
from tests.support import company
from tests.support.policies import append, edit
from tests.support.rpc import call, fails, verdict
from tests.support.services import apply

PLAN = {"path": "/projects/x/plan"}
CALLERS = [
    *map(Caller, ("kim", "tia", "lee", "group:contractors")),
    *(Caller(user, groups=["contractors"]) for user in ("cy", "lee")),
]
CALLS = [("read", PLAN), ("read", {"path": "/payroll/a"}), ("send", company.MAIL)]
LINES = [
    *(("roles.csv", line) for line in company.ROLES.splitlines()[6:]),
    *(("objects.csv", line) for line in company.OBJECTS.splitlines()),
    ("addresses.csv", company.ADDRESSES.strip()),
    ("roles.csv", "g, lee, group:contractors, acme"),
    ("roles.csv", "g2, group:contractors, role:Staff, acme, 2999-01-01"),
    ("objects.csv", "p, cy, acme, file, /payroll/a, read"),
]


@pytest.fixture
def folder(tmp_path):
    return company.write(tmp_path / "company")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(partial_save, "STILL", 0)
    monkeypatch.setattr(source, "_STILL_IF_UNFINISHED", 0)


def allowed(engine):
    def allows(caller, tool, given):
        try:
            return engine.check(caller, "acme", tool, given).allowed
        except InvalidRequest:
            return False

    asked = product(CALLERS, enumerate(CALLS))
    return {(caller, number) for caller, (number, use) in asked if allows(caller, *use)}


def afresh(folder):
    with Engine(folder) as engine:
        return allowed(engine)


def toggle(folder, name, line):
    lines = (folder / name).read_text().splitlines()
    lines = [other for other in lines if other != line] if line in lines else [*lines, line]
    (folder / name).write_text("".join(f"{each}\n" for each in lines))


def test_while_a_load_goes_on_a_change_to_a_group_counts_for_its_people(
    folder,
    database,
    stuck_load,  # noqa: F811
):
    random = Random(1)
    with Engine(database=apply(database, folder), rules="database", timeout=20) as engine:
        for _ in range(8):
            assert allowed(engine) == afresh(folder)
            with stuck_load():
                for change in random.sample(LINES, 2):
                    toggle(folder, *change)
                apply(database, folder)
                assert allowed(engine) == afresh(folder)


@pytest.mark.parametrize("seed", range(3))
def test_a_valid_edit_counts_whole_and_a_broken_one_gives_nothing(folder, quick, seed):
    random, catalog = Random(seed), folder / "catalog.toml"
    catalogs = [
        *[company.CATALOG] * 3,
        company.CATALOG.replace("groups = true", ""),
        company.CATALOG.replace('file = "path"', 'file = "name"'),
    ]
    with Engine(folder) as engine:
        good = allowed(engine)
        for _ in range(25):
            toggle(folder, *random.choice(LINES))
            catalog.write_text(random.choice(catalogs))
            if read_folder(folder).in_force():
                good = afresh(folder)
                assert allowed(engine) == good
            else:
                assert allowed(engine) <= good


def test_a_removal_counts_beside_a_typo(folder):
    with Engine(folder) as engine:
        edit(folder / "objects.csv", "file, /projects/**", "flie, /projects/**")
        assert verdict(engine, "kim", "acme", "read", PLAN) == "object_not_granted"
        assert verdict(engine, "kim", "acme", "send", company.MAIL) == "allowed"


def test_objects_csv_may_come_and_go_but_must_be_readable(folder):
    objects = folder / "objects.csv"
    objects.unlink()
    with Engine(folder) as engine:
        assert verdict(engine, "kim", "acme", "read", PLAN) == "object_not_granted"
        objects.write_text(company.OBJECTS)
        assert verdict(engine, "kim", "acme", "read", PLAN) == "allowed"
        objects.write_bytes(b"p, jos\xe9, acme, file, *, read\n")
        with fails("UNAVAILABLE", "objects.csv"):
            verdict(engine, "kim", "acme", "read", PLAN)
        objects.unlink()
        assert verdict(engine, "kim", "acme", "read", PLAN) == "object_not_granted"


@pytest.mark.parametrize("content", [b"id,name\n1,chair\n", b"\xff\x00\xe9"])
def test_a_folder_that_uses_no_objects_may_have_other_files_of_those_names(policies, content):
    revision = read_folder(policies).revision
    for name in ("objects.csv", "objects.conf"):
        (policies / name).write_bytes(content)
    with Engine(policies) as engine:
        assert verdict(engine, "mina") == "allowed"
        assert call(engine, "GetStatus").revision == revision


@pytest.mark.parametrize(
    ("lost", "tool", "code"),
    [
        ('objects = { path = "file:read" }', "read", "object_not_granted"),
        ("confirm = true", "erase", "confirmation_required"),
        ('disabled = "INC-42"', "shell", "tool_disabled"),
    ],
)
def test_a_catalog_that_is_cut_short_keeps_its_restrictions(folder, lost, tool, code):
    path = "/payroll/a" if tool == "read" else "/projects/a"
    with Engine(folder) as engine:
        (folder / "catalog.toml").write_text(company.CATALOG[: company.CATALOG.index(lost)])
        assert verdict(engine, "kim", "acme", tool, {"path": path}) == code


def test_a_date_that_is_cut_short_does_not_make_a_line_last_longer(folder):
    line = "g2, max, group:ops, acme, 2999-01-01"
    append(folder / "roles.csv", line + "T00:00:00+14:00")
    with Engine(folder) as engine:
        (folder / "roles.csv").write_text(company.ROLES + line)
        assert verdict(engine, "max", "acme", "read", PLAN) == "not_a_member"
