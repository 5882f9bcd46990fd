"""Explain, WhoCan and GetMatrix about the present."""

from datetime import UTC, datetime

import pytest

from tests.support import tenants
from tests.support.policies import append
from tests.support.rpc import call, fails, pages
from tests.support.tenants import refused

pytestmark = pytest.mark.policy(tenants)

HELP, ELSEWHERE = "help@acme.example", "desk@globex.example"
ADAM, MINA = ({"on_behalf_of": {"user": user}} for user in ("adam", "mina"))


@pytest.fixture
def client(on_any):
    return on_any.client()


def explain(client, user, sender=HELP, **fields):
    fields = {"workspace": "acme", "tool": "send", "arguments": {"from": sender}} | fields
    return call(client, "Explain", user=user, **fields)


def who(client, **fields):
    found = pages(client, "WhoCan", **{"workspace": "acme", "tool": "send"} | fields)
    return [
        " ".join(filter(None, (h.user or f"group:{h.group}", h.key_id and "key", h.app)))
        + "?" * h.conditional
        for page in found
        for h in page.holders
    ]


def approve(client, *allowlist, workspaces=("acme", "globex")):
    narrowed = {"address_allowlist": {"addresses": allowlist}}
    call(client, "ApproveApp", user="mina", app="notes", workspaces=workspaces, **narrowed)


def test_explain_gives_the_steps_with_their_lines_and_what_would_allow_the_call(client):
    answer = explain(client, "vera", **MINA)
    assert (answer.allowed, answer.refusal.code) == (False, "missing_permission")
    assert [(step.about, step.passed) for step in answer.steps] == [
        ("catalog", True),
        ("membership", True),
        ("permission", False),
        ("address", False),
    ]
    assert answer.steps[1].lines == ["g, vera, role:Viewer, acme"]
    least = answer.remedies[0]
    assert least.lines == ["g, vera, role:Member, acme", f"p, vera, acme, {HELP}, write"]
    assert least.sufficient
    assert explain(client, "adam").allowed
    assert explain(client, "adam", scopes={}).refusal.code == "missing_scope"
    assert "asserted group:admins" in explain(client, "new", groups=["admins"]).steps[1].message


def test_no_answer_names_another_workspace(client):
    answers = [
        explain(client, "mina", ELSEWHERE.replace("globex", "other"), **ADAM),
        explain(client, "globx-boss", groups=["globx-staff"], **ADAM),
        explain(client, "mina", workspace="globx"),
        call(client, "WhoCan", workspace="acme", tool="open", **ADAM),
        call(client, "WhoCan", workspace="globx", tool="open"),
        call(client, "GetMatrix", workspace="acme", **ADAM),
    ]
    assert "globex" not in str(answers).lower()


def test_each_question_needs_its_task(client):
    vera, now = {"on_behalf_of": {"user": "vera"}}, datetime.now(UTC)
    for ask in (
        lambda: explain(client, "vera", **vera),
        lambda: who(client, **vera),
        lambda: call(client, "GetMatrix", workspace="acme", **vera),
        lambda: explain(client, "mina", key_id="key_1", **MINA),
        lambda: explain(client, "mina", app="notes", **MINA),
        lambda: who(client, time=now, **MINA),
    ):
        with refused("missing_permission"):
            ask()
    for fields in ({}, {"time": now}):
        with refused("not_a_member"):
            who(client, workspace="globex", tool="nonesuch", **ADAM, **fields)
    assert who(client, time=now, **ADAM) == who(client)


def test_explain_follows_a_key_of_that_user_in_that_workspace_only(client):
    def key(workspace, **fields):
        return call(
            client, "CreateApiKey", name="k", user="mina", workspace=workspace, **fields
        ).key.id

    def code(user, key_id):
        return explain(client, user, "ceo@acme.example", key_id=key_id, **ADAM).refusal.code

    assert code("mina", key("acme")) == ""
    assert code("mina", key("acme", scopes={"permissions": ["read"]})) == "missing_scope"
    assert code("mina", key("acme", address_allowlist={})) == "address_not_granted"
    assert code("mina", key("globex")) == code("olga", key("acme")) == "invalid_token"


def test_explain_tells_nothing_of_an_apps_other_workspaces(client):
    def answers():
        return [explain(client, "mina", sender, app="notes", **ADAM) for sender in senders]

    senders = ("ceo@acme.example", ELSEWHERE)
    unknown = answers()
    approve(client, ELSEWHERE, workspaces=["globex"])
    assert answers() == unknown
    approve(client, senders[0], workspaces=["acme"])
    here_only = answers()
    approve(client, *senders)
    assert answers() == here_only
    assert [answer.allowed for answer in here_only] == [True, False]
    assert here_only[1].steps[-1].message == f"no line grants {ELSEWHERE} to mina"


def test_who_can_lists_keys_and_apps_to_those_who_may_see_them(client):
    approve(client, "ceo@acme.example", ELSEWHERE)
    for fields in ({}, {"scopes": {"permissions": ["read"]}}, {"address_allowlist": {}}):
        call(client, "CreateApiKey", name="k", user="olga", workspace="acme", **fields)
    ceo = {"object": "Ceo <CEO@acme.example>"}
    everyone = ["mina", "mina notes", "olga", "olga key"]
    assert who(client, **ceo, **ADAM) == who(client, **ceo, page_size=1) == everyone
    page = call(client, "WhoCan", workspace="acme", tool="send", **ceo, **ADAM)
    assert page.holders[1].address_allowlist.addresses == ["ceo@acme.example"]
    assert (page.credentials_omitted, list(page.uncertainties)) == (False, [])
    assert who(client, **ceo, **MINA) == ["mina", "olga"]
    assert call(client, "WhoCan", workspace="acme", tool="send", **MINA).credentials_omitted
    assert who(client, page_size=1)[:2] == ["group:admins", "adam"]


def test_the_matrix_sets_roles_against_permissions_and_tools(on_any):
    append(on_any.policies / "roles.csv", "p, role:Viewer, globex, bill")
    client = tenants.publish(on_any).client()
    found = list(pages(client, "GetMatrix", workspace="globex", page_size=2))
    roles = {role.name: role for page in found for role in page.roles}
    assert list(roles) == ["Admin", "Billing", "GlobexClerk", "Member", "Owner", "Viewer"]
    kinds = [
        (roles[name].shared, roles[name].custom) for name in ("GlobexClerk", "Viewer", "Owner")
    ]
    assert kinds == [(False, True), (True, True), (True, False)]
    assert roles["Member"].permissions == ["read", "send", "bill", "view"]
    assert roles["Viewer"].tools == ["open", "pay"]
    assert roles["Owner"].permissions == [permission.name for permission in found[0].permissions]
    assert [entry.name for entry in found[0].entries] == ["open", "send", "pay"]
    assert call(client, "GetMatrix", workspace="*").roles[-1].tools == ["open"]


def test_a_question_that_means_nothing_says_why(client):
    now, later = datetime.now(UTC), datetime(2999, 1, 1, tzinfo=UTC)
    for status, words, fields in [
        ("NOT_FOUND", 'did you mean "send"', {"tool": "sedn"}),
        ("NOT_FOUND", 'did you mean "send"', {"tool": "sedn", "time": now}),
        ("NOT_FOUND", 'no kind "x"', {"object": "a", "object_kind": "x"}),
        ("INVALID_ARGUMENT", "object_kind names another kind", {"object": "/a"}),
        ("INVALID_ARGUMENT", "needs an object", {"object_kind": "file"}),
        ("INVALID_ARGUMENT", "future", {"time": later}),
        ("INVALID_ARGUMENT", "31 days", {"time": now, "end_time": later}),
        ("INVALID_ARGUMENT", "need a time", {"end_time": now}),
        ("INVALID_ARGUMENT", "not a valid time", {"time": {"seconds": 2**62}}),
        ("INVALID_ARGUMENT", "page_token", {"page_token": "YQ=="}),
        ("INVALID_ARGUMENT", "workspace", {"workspace": "*"}),
    ]:
        with fails(status, words):
            who(client, **fields)
    with fails("INVALID_ARGUMENT", "at most one"):
        explain(client, "mina", app="notes", groups=["admins"])
