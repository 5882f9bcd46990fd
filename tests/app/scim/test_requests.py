"""Searches, and requests that must be refused."""

import pytest

from rolegate.app.scim.service import MOST_CANDIDATES
from tests.support.scim import ENTERPRISE, GROUP, PATCH, USER, members, op
from tests.support.services import sql

pytestmark = pytest.mark.parametrize("server", ["sqlite", "postgresql"], indirect=True)


def test_filters_find_exactly_what_matches(idp):
    emails = [{"type": "work", "value": "Ana@acme.example"}, {"value": "ana@home.example"}]
    ana = idp.add_user("Ana", externalId="X1", displayName="Ána", emails=emails)
    bo = idp.add_user("bo", active=False, **{ENTERPRISE: {"department": "Sales"}})
    staff, empty = idp.add_group("Staff", ana), idp.add_group("empty")
    for filter, expected in {
        'userName eq "ANA"': [ana],
        f'{USER}:USERNAME EQ "ana"': [ana],
        'externalId eq "X1"': [ana],
        'externalId eq "x1"': [],
        'displayName eq "áNA"': [ana],
        'emails[type eq "work"].value eq "ana@acme.example"': [ana],
        'emails[type eq "work"].value eq "ana@home.example"': [],
        f'id eq "{bo}" or userName eq "ana"': [ana, bo],
        f'id eq "{staff}" or id eq "\\u0000" or userName eq "\\u0000\\ud800"': [],
        'userName eq "ana" and active eq false': [],
        'userName eq "ana" or active eq false': [ana, bo],
        'not (userName eq "ana")': [bo],
        'userName sw "a"': [ana],
        f'{ENTERPRISE}:department eq "sales"': [bo],
        f'groups.value eq "{staff}"': [ana],
        'meta.lastModified gt "2020-01-01T00:00:00Z"': [ana, bo],
    }.items():
        assert idp.found("/Users", filter) == expected, filter
    for filter, expected in {
        'displayName eq "staff"': [staff],
        f'id eq "{staff}" and members[value eq "{ana}"]': [staff],
        f'id eq "{staff}" and members eq "{bo}"': [],
        f'members.value eq "{ana}"': [staff],
        f'not (members[value eq "{ana}"])': [empty],
    }.items():
        assert idp.found("/Groups", filter) == expected, filter
    for filter in ("members pr", 'members.display eq "Ana"', "nonsense eq 1", "id eq", ""):
        assert idp.refused("GET", "/Groups", filter=filter) == (400, "invalidFilter"), filter
    for filter in ("(" * 11 + "id pr" + ")" * 11, "id pr or " * 500 + "id pr"):
        assert idp.refused("GET", "/Users", filter=filter) == (400, "invalidFilter")
    assert "members" not in idp.ok("GET", f"/Groups/{staff}", excludedAttributes="members")
    both = idp.ok("POST", "/.search", {"filter": 'displayName eq "staff" or userName eq "bo"'})
    assert [one["id"] for one in both["Resources"]] == [bo, staff]


def test_pages_are_in_order_of_creation(idp):
    ids = [*map(idp.add_user, "cab")]
    for parameters, expected in [
        ({"startIndex": 2, "count": 1}, ids[1:2]),
        ({"startIndex": -5, "count": 10**30}, ids),
        ({"startIndex": 10**30}, []),
        ({"count": -1}, []),
        ({"startIndex": 3, "filter": "userName pr"}, ids[2:]),
    ]:
        page = idp.ok("GET", "/Users", **parameters)
        assert ([one["id"] for one in page["Resources"]], page["totalResults"]) == (expected, 3)
    assert idp.refused("GET", "/Users", count="many") == (400, "invalidValue")


def test_a_large_workspace_answers_only_indexed_filters(server, idp):
    mina = idp.add_user("mina")
    sql(
        server.database,
        f"""INSERT INTO rolegate_scim_resource
        WITH RECURSIVE numbers(n) AS (
            SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {MOST_CANDIDATES})
        SELECT id || n, workspace, kind, name || n, collection, user_id_attribute, document,
            create_time, update_time
        FROM rolegate_scim_resource, numbers""",
    )
    assert idp.found("/Users", 'active eq true and userName eq "mina"') == [mina]
    assert idp.refused("GET", "/Users", filter="active eq true") == (400, "tooMany")


def test_bad_input_gets_a_scim_error_and_changes_nothing(server, idp):
    mina, adam = idp.add_user("mina"), idp.add_user("adam")
    user, group = f"/Users/{mina}", f"/Groups/{idp.add_group('staff', mina)}"
    tables = ("scim_resource", "scim_term", "history", "suspension", "in_group")

    def stored():
        return [sql(server.database, f"SELECT * FROM rolegate_{table}") for table in tables]

    before = stored()
    for body in (b"", b"[]", b"{", b"\xff", b'{"a": 1, "a": 2}', b"[" * 5000, b'{"a": "\\ud800"}'):
        assert idp.refused("POST", "/Users", body) == (400, "invalidSyntax"), body
    for name in (
        "",
        None,
        5,
        "a*b",
        "a\0",
        "x" * 256,
        "*",
        "Group:admins",
        "role:Owner",
        "erased:0",
    ):
        body = {"schemas": [USER], "userName": name}
        assert idp.refused("POST", "/Users", body) == (400, "invalidValue"), name
    for name in ("", None, "a" * 250, "a\0"):
        body = {"schemas": [GROUP], "displayName": name}
        assert idp.refused("POST", "/Groups", body) == (400, "invalidValue"), name

    first = {user: op("replace", "active", False), group: op("add", "members", members(adam))}
    for path, operation, expected in [
        (user, op("replace", "actve", False), (400, "invalidPath")),
        (user, op("replace", "emails[", "x"), (400, "invalidPath")),
        (user, op("replace", 5, "x"), (400, "invalidPath")),
        (user, op("replace", "active", "maybe"), (400, "invalidValue")),
        (user, op("replace", "id", adam), (400, "mutability")),
        (user, op("replace", None, {"id": adam}), (400, "mutability")),
        (user, op("replace", None, "x"), (400, "invalidValue")),
        (user, op("replace", "userName", "ADAM"), (409, "uniqueness")),
        (user, op("replace", "userName", ""), (400, "invalidValue")),
        (user, op("add", "roles", [{"value": "r"}] * 201), (400, "invalidValue")),
        (user, op("add", "title", "x" * 70_000), (413, None)),
        (user, op("remove", "userName"), (400, "mutability")),
        (user, op("remove"), (400, "noTarget")),
        (user, op("move", "title", "x"), (400, "invalidSyntax")),
        (user, "remove", (400, "invalidSyntax")),
        (group, op("add", "members", members("unknown")), (400, "invalidValue")),
        (group, op("add", "members", [adam]), (400, "invalidValue")),
        (group, op("remove", "members", [{}]), (400, "invalidValue")),
        (group, op("replace", "members"), (400, "invalidValue")),
        (group, op("remove", 'members[display eq "mina"]'), (400, "invalidFilter")),
        (group, op("remove", "members.value"), (400, "invalidPath")),
        (group, op("remove", "membership"), (400, "invalidPath")),
        (group, op("replace", "displayName", "a\0"), (400, "invalidValue")),
    ]:
        body = {"schemas": [PATCH], "Operations": [first[path], operation]}
        assert idp.refused("PATCH", path, body) == expected, operation
    assert idp.refused("PATCH", user, {"schemas": [PATCH]}) == (400, "invalidSyntax")
    assert (
        idp.refused("DELETE", f"/Groups/{mina}") == idp.refused("GET", "/Users/%00") == (404, None)
    )
    assert idp.refused("DELETE", "/Users/") == (405, None)
    assert idp.refused("POST", "/Bulk", {}) == (501, None)
    assert stored() == before
