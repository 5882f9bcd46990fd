"""Warnings about groups, objects and expiry."""

import pytest

from rolegate.store.files.folder import read_folder
from tests.support import company
from tests.support.policies import append, edit


@pytest.fixture
def folder(tmp_path):
    edit(company.write(tmp_path) / "roles.csv", "2020-01-02", "2999-01-02")
    return tmp_path


def problems(folder):
    return [str(problem) for problem in read_folder(folder).problems]


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("roles.csv", "g2, ana, role:Staff, acme, 2020-01-02", "ended at 2020-01-02T00:00:00Z"),
        ("roles.csv", "g2, kim, group:ops, acme, 2999-01-02", "this never ends"),
        ("roles.csv", "g2, olga, role:Owner, acme, 2020-01-02", "this never ends"),
        ("roles.csv", "g, ana, group:opps, acme", 'did you mean "group:ops"?'),
        ("roles.csv", "g, ana, group:ops, globex", 'gives "group:ops" anything in "globex"'),
        ("roles.csv", "g, group:Ops, role:Reader, acme", 'group "Ops" differs from "ops"'),
        ("roles.csv", "g, group:1.08E+20, role:Reader, acme", "spreadsheet rounded"),
        ("objects.csv", "p, ops, acme, file, /a, read", 'write "group:ops"'),
        ("objects.csv", "p, kim, globex, file, /a, read", 'not a member of "globex"'),
        ("objects.csv", "p, group:ops, acne, file, /a, read", 'not a member of "acne"'),
    ],
)
def test_a_likely_mistake_is_one_warning_at_its_line(folder, name, line, words):
    append(folder / name, line)
    [problem] = read_folder(folder).problems
    assert (problem.warning, problem.source, problem.text) == (True, name, line)
    assert words in str(problem)


def test_ordinary_uses_of_groups_bring_no_warning(folder):
    append(folder / "roles.csv", "g, group:Staff, role:Staff, acme", "g, kim, group:pay, acme")
    append(folder / "objects.csv", "p, group:pay, acme, file, /pay/**, read")
    append(folder / "addresses.csv", "p, group:sales, acme, *, read", "p, zed, acme, *, read")
    assert problems(folder) == []


def test_a_group_in_a_catalog_without_groups_is_a_warning(policies):
    append(policies / "roles.csv", "g, group:ops, role:Viewer, acme")
    [problem] = problems(policies)
    assert "warning" in problem and "write groups = true" in problem


def test_a_bound_kind_that_nobody_is_granted_is_a_warning(folder):
    edit(folder / "objects.csv", "p, group:ops, acme, repo, acme/*, read\n", "")
    [problem] = read_folder(folder).problems
    assert (problem.warning, problem.text) == (True, 'repo = "name"')
    assert 'no call can pass one to "log"' in problem.message


def test_a_line_that_cannot_be_read_brings_no_warning_about_what_it_would_give(folder):
    append(folder / "roles.csv", "g, kim, group:git, acme")
    edit(folder / "objects.csv", "group:ops, acme, repo,", "group:git, acme repo,")
    [problem] = problems(folder)
    assert "a cell is missing" in problem
