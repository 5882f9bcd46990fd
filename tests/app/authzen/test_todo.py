"""Ownership by `resource.properties`, and the rules that AuthZEN's questions must cope with.

The first test has the roles and people of the OpenID AuthZEN working group's Todo interop scenario.
"""

import json

import pytest

from tests.support.authzen import HTTP, Pdp, code_of, tool_call, user
from tests.support.processes import Server

CATALOG = """
[permissions]
see = "See todos"
change = "Change todos"
approve = "Approve refunds"
[objects]
user = "name"
todo = "name"
updatable = "name"
deletable = "name"
amount = "number"
file = { type = "path", protected = ["/srv/payroll", "/srv/legal", "/vault"] }
[tools]
can_read_user = { requires = ["see"], objects = { id = "user:read" } }
can_read_todos = { requires = ["see"], objects = { id = "todo:read" } }
can_create_todo = { requires = ["change"], objects = { id = "todo:write" } }
can_update_todo = { requires = ["change"], objects = { ownerID = "updatable:write" } }
can_delete_todo = { requires = ["change"], objects = { id = "todo:write", ownerID = "deletable:write" } }
attach = { requires = ["see"], objects = { id = "todo:read", "path?" = "file:read" } }
read = { requires = ["see"], objects = { path = "file:read" } }
pay = { requires = ["see"], objects = { amount = "amount:write" } }
refund = { requires = ["see"], objects = { "amount?" = "amount:write" }, approval = { by = "approve" } }
ping = { requires = ["see"], limit = "1/day" }
"""  # noqa: E501
PEOPLE = {
    "rick": ["admin", "evil_genius"],
    "morty": ["editor"],
    "summer": ["editor"],
    "beth": ["viewer"],
    "jerry": ["viewer"],
}
ROLES = """\
p, role:viewer, *, see
p, role:editor, *, change
p, role:admin, *, approve
g, role:editor, role:viewer, *
g, role:admin, role:editor, *
g, role:evil_genius, role:editor, *
""" + "".join(f"g, {name}, role:{role}, acme\n" for name in PEOPLE for role in PEOPLE[name])
OBJECTS = """\
p, role:viewer, *, user, *, read
p, role:viewer, *, todo, *, read
p, role:editor, *, todo, *, write
p, role:editor, *, updatable, {user}, write
p, role:editor, *, deletable, {user}, write
p, role:evil_genius, *, updatable, *, write
p, role:admin, *, deletable, *, write
p, role:viewer, *, amount, 0..500, write
p, beth, acme, amount, 900, write
p, role:viewer, *, file, /home/{user}/**, read
p, role:viewer, *, file, /cards/{user}.txt, read
p, beth, acme, file, /srv/**, read
p, beth, acme, file, /srv/legal/**, read
"""


@pytest.fixture(scope="module")
def pdp(tmp_path_factory):
    home = tmp_path_factory.mktemp("todo")
    (policies := home / "policies").mkdir()
    files = {"catalog.toml": CATALOG, "roles.csv": ROLES, "objects.csv": OBJECTS}
    for name, text in (files | {"addresses.csv": ""}).items():
        (policies / name).write_text(text)
    with Server(home, *HTTP, "--policies", policies) as server, Pdp(server) as client:
        yield client


def asking(who, action, type_="todo", id_="7", arguments=None, **properties):
    return {
        "subject": user(who),
        "action": {"name": action, "properties": {"arguments": arguments}},
        "resource": {"type": type_, "id": id_, "properties": properties},
    }


@pytest.mark.parametrize("who", PEOPLE)
def test_editors_change_only_their_own_todos(pdp, who):
    edits = "viewer" not in PEOPLE[who]
    assert pdp.verdict(asking(who, "can_read_user", "user", "beth")) == "allowed"
    assert pdp.verdict(asking(who, "can_read_todos")) == "allowed"
    assert (pdp.verdict(asking(who, "can_create_todo")) == "allowed") == edits
    for action in ("can_update_todo", "can_delete_todo"):
        batch = {"evaluations": [asking(who, action, ownerID=owner) for owner in PEOPLE]}
        answers = [one["decision"] for one in pdp.ask("evaluations", batch)["evaluations"]]
        assert answers == [edits and who in ("rick", owner) for owner in PEOPLE]


def test_properties_fill_only_the_bindings_that_they_name(pdp):
    assert pdp.verdict(asking("morty", "can_delete_todo")) == "object_required"
    assert pdp.verdict(asking("morty", "can_update_todo", owner="morty")) == "error"
    assert pdp.verdict(asking("beth", "attach", title="x")) == "object_required"
    assert pdp.verdict(asking("beth", "attach", path="/srv/a", ID=1)) == "allowed"
    assert pdp.verdict(asking("beth", "attach", path="")) == "object_required"
    assert (
        pdp.verdict(asking("beth", "read", "file", "/etc", path="/srv/a")) == "object_not_granted"
    )
    assert pdp.verdict(asking("beth", "read", "file", "/srv/a", path="A title")) == "allowed"
    assert pdp.verdict(asking("beth", "read", "file", "/srv/a", {}, path="/srv/a")) != "allowed"
    assert pdp.verdict(asking("beth", "refund", "order", "1", {}, amount=None)) == "error"
    claimed = asking("morty", "can_update_todo", arguments={"ownerID": "morty"}, ownerID="rick")
    assert pdp.refuses("evaluation", claimed)[0] == 400


def test_searches_use_properties(pdp):
    body = asking("morty", "can_update_todo", ownerID="summer")
    assert pdp.found("subject", body) == ["rick", "summer"]
    assert "can_update_todo" not in pdp.found("action", body)
    assert "can_update_todo" in pdp.found("action", body | {"subject": user("summer")})


def test_a_resource_search_gives_ranges_own_patterns_and_what_they_leave_out(pdp):
    def search(action, type_):
        answer = pdp.ask("search/resource", asking("beth", action, type_))
        return [found["id"] for found in answer["results"]], answer["context"]

    assert search("pay", "amount") == search("refund", "amount")
    assert search("pay", "amount") == (["900"], {"patterns": ["0..500"]})
    patterns = ["/home/beth/**", "/srv/**", "/srv/legal/**"]
    notes = {"patterns": patterns, "protected": ["/srv/payroll/**"]}
    assert search("read", "file") == (["/cards/beth.txt"], notes)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("500.000000000000000000", "allowed"),
        ("4.5e1", "allowed"),
        ("500.00000000000000001", "invalid_object"),
        ("-1e-400", "invalid_object"),
        ("1e99999999999999999999", "invalid_object"),
    ],
)
def test_a_number_that_would_be_rounded_is_refused_only_where_it_is_bound(pdp, written, expected):
    body = json.dumps(tool_call("beth", "pay", {"amount": "A", "note": "B"}))
    body = body.replace('"A"', written).replace('"B"', "0.12345678901234567890")
    answer = pdp.post("evaluation", content=body, headers={"Content-Type": "application/json"})
    assert code_of(answer.json()) == expected


def test_a_limit_of_zero_finds_nothing_and_a_limit_cannot_change(pdp):
    def page(**page):
        return asking("anyone", "can_read_todos") | {"page": page}

    none, two = (pdp.ask("search/subject", page(limit=limit)) for limit in (0, 2))
    assert none["results"] == []
    assert pdp.refuses("search/subject", page(limit=0, token=none["page"]["next_token"]))[0] == 400
    assert pdp.found("subject", page(token=none["page"]["next_token"])) == sorted(PEOPLE)
    assert pdp.found("subject", page(token=two["page"]["next_token"])) == ["morty", "rick"]
    assert pdp.refuses("search/subject", page(limit=3, token=two["page"]["next_token"]))[0] == 400


def test_only_an_evaluation_on_which_a_call_runs_is_counted(pdp):
    call = tool_call("jerry", "ping", {})
    assert "jerry" in pdp.found("subject", call)
    assert pdp.verdict(call | {"context": {"probe": True}}) == "allowed"
    assert pdp.verdict(call) == "allowed"
    assert pdp.verdict(call | {"context": {"recheck": True}}) == "allowed"
    refusal = pdp.ask("evaluation", call)["context"]
    assert (refusal["code"], refusal["retry_after"] > 0) == ("rate_limited", True)


def test_only_whole_arguments_ask_for_an_approval(pdp):
    for partial in (
        asking("jerry", "refund", "amount", "5"),
        asking("jerry", "refund", amount=5),
        asking("jerry", "refund", "amount", "5", arguments={}),
    ):
        refusal = pdp.ask("evaluation", partial)["context"]
        assert (refusal["code"], refusal["all_arguments"]) == ("object_required", True)
    whole = asking("jerry", "refund", "amount", "5", arguments={"amount": 5})
    assert (
        "approval_id" not in pdp.ask("evaluation", whole | {"context": {"probe": True}})["context"]
    )
    assert pdp.ask("evaluation", whole)["context"]["approval_id"]
    assert pdp.verdict(whole | {"context": {"recheck": True}}) == "allowed"
