"""How groups, objects and expiry are written, and what is said when they are written wrongly."""

import pytest

from rolegate.model.problems import errors_in
from rolegate.model.rules import line_of
from rolegate.store.files.folder import read_folder
from tests.support import company
from tests.support.policies import append, edit

UNTIL = "g2, max, role:Staff, acme, "


@pytest.fixture
def folder(tmp_path):
    return company.write(tmp_path)


def only_error(folder):
    [problem] = errors_in(read_folder(folder).problems)
    assert problem.line and problem.text and problem.fix
    return str(problem)


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("roles", UNTIL + "2027-01-02", UNTIL + "2027-01-02T00:00:00Z"),
        ("roles", UNTIL + "2027-01-02 09:00 UTC", UNTIL + "2027-01-02T09:00:00Z"),
        ("roles", UNTIL + "2027-01-02t09:00:00.5+01:00", UNTIL + "2027-01-02T08:00:00Z"),
        ("roles", '"G2";"max";"Role: Staff";"acme";"2027-01-02";', UNTIL + "2027-01-02T00:00:00Z"),
        ("roles", "g, max, Group: Sales EU, acme", "g, max, group:Sales EU, acme"),
        ("roles", "g, GROUP:sales, role:Staff, acme", "g, group:sales, role:Staff, acme"),
        ("objects", "p, ROLE: Staff, *, file, /a, Read", "p, role:Staff, *, file, /a, read"),
        ("objects", "P;kim;acme;file;/My Files/**;READ", "p, kim, acme, file, /My Files/**, read"),
        (
            "objects",
            "p, Group:ops, acme, recipient, *@Partner.Example, write",
            "p, group:ops, acme, recipient, *@partner.example, write",
        ),
        (
            "objects",
            "p, kim, acme, site, HTTPS://Docs.Example:443/, read",
            "p, kim, acme, site, https://docs.example, read",
        ),
    ],
)
def test_a_line_as_people_type_it_is_read_like_a_clean_one(folder, name, written, meant):
    before = read_folder(folder).rules.keys()
    append(folder / f"{name}.csv", written)
    after = read_folder(folder)
    assert (errors_in(after.problems), [*map(line_of, after.rules - before)]) == ([], [meant])


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        *(
            ("roles", UNTIL + date, "a spreadsheet may have respelled it")
            for date in ("1/2/2027", "02.01.2027", "46389", "20270102", "2-Jan-27", "1/2/27 9:00")
        ),
        ("roles", UNTIL + "2027-01-02 09:00:00", "no time zone"),
        ("roles", UNTIL + "2027-02-30", "no such date"),
        ("roles", UNTIL, "a cell is missing"),
        ("roles", "g, max, role:Staff, acme, 2027-01-02", "write a line that ends as: g2"),
        ("roles", "g2, role:Staff, role:Reader, acme, 2027-01-02", "includes another for good"),
        ("roles", "g2, max, role:Stfaf, acme, 2027-01-02", 'did you mean "role:Staff"?'),
        ("roles", "g, group:ops, group:all, acme", "groups do not nest"),
        ("roles", "g, group:ops, role:Staff, *", "one workspace"),
        ("roles", "g, group:, role:Staff, acme", "group is empty"),
        ("objects", "p, kim, acme, flie, /a, read", 'did you mean "file"?'),
        ("objects", "p, kim, acme, address, a@b.example, read", "move it to addresses.csv"),
        ("addresses", "p, role:Staff, acme, a@b.example, read", "is a role"),
        ("objects", "p, kim, acme, file, /a/*, read", 'did you mean "/a/**"?'),
        ("objects", "p, kim, acme, file, /a/../b/**, read", "not an absolute path"),
        ("objects", "p, kim, acme, file, /a/*.txt, read", "not an absolute path"),
        ("objects", "p, kim, acme, file, /a,b, read", "put straight quotes"),
        ("objects", "p, kim, acme, repo, acme*, read", "PARENT/*"),
        ("objects", "p, kim, acme, site, https://a.example/docs, read", "has no path"),
        ("addresses", "p, kim, acme, file, /a, read", "belongs in objects.csv"),
    ],
)
def test_a_wrong_line_is_an_error_that_names_the_cause(folder, name, line, words):
    append(folder / f"{name}.csv", line)
    assert words in only_error(folder)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("groups = true", 'groups = "true"', "groups is not true or false"),
        ('repo = "name"', 'repo = "nmae"', 'did you mean "name"?'),
        ('repo = "name"', 'repo = "name"\naddress = "address"', "built in"),
        ('repo = "name"', 'repo = "name"\ngroups = true', "move it to the top"),
        ('"query.repo" =', "query.repo =", 'quote a selector with a dot: "query.repo"'),
        ('"query.repo"', '"query..repo"', "is not a selector"),
        ('"query.repo"', '"query[0].repo"', "is not a selector"),
        ('"repo:read"', '"read"', 'not bound as "KIND:read"'),
        ('"repo:read"', '"rpeo:read"', 'did you mean "repo"?'),
        ("confirm = true", 'confirm = "yes"', "confirm is not true or false"),
        ('disabled = "INC-42"', "disabled = true", "the reason for disabled"),
        ('disabled = "INC-42"', 'disabled = ""', "the reason for disabled"),
        ('{+path}"]', '{+path}"]\nconfirm = true', "only a tool can be confirmed"),
        ("{+path}", "{+path}/{more}", "must be the last"),
        ("{+path}", "{+file}", 'no variable "path"'),
    ],
)
def test_a_wrong_catalog_has_one_error_and_brings_none_to_the_rules(folder, old, new, words):
    edit(folder / "catalog.toml", old, new)
    assert words in only_error(folder)


def test_a_group_is_an_error_unless_the_catalog_has_groups(policies):
    append(policies / "roles.csv", "g, kim, group:ops, acme")
    assert "write groups = true" in only_error(policies)
