"""What AuthZEN's questions mean in rolegate, and that the answers are those of gRPC."""

import json
from itertools import product

import pytest

from rolegate.client import Caller
from rolegate.store.shipped import SHIPPED
from tests.support.authzen import HTTP, Pdp, code_of, tool_call, user
from tests.support.company import MAIL
from tests.support.metrics import scrape
from tests.support.oauth import RESOURCE, App
from tests.support.policies import VIEWER_REFUSAL, edit
from tests.support.processes import eventually
from tests.support.rpc import call
from tests.support.services import apply

CALLS = [
    ("send", MAIL),
    ("send", MAIL | {"BCC": "spy@evil.example"}),
    ("send", MAIL | {"from": "olga@acme.example"}),
    ("send", MAIL | {"files": [{"path": "/projects/a"}, {"path": "/payroll/a"}]}),
    ("send", {}),
    ("log", {"query": {"repo": 7}}),
    ("log", {"query": {"repo": "acme/web"}}),
    ("read", {"path": "/projects/../payroll"}),
    ("attach", {"message": {}}),
    ("erase", {"path": "/projects/a"}),
    ("shell", {}),
    ("nothing", {}),
]


def on(subject, name, type, id, **properties):
    return {
        "subject": user(subject),
        "action": {"name": name, "properties": properties},
        "resource": {"type": type, "id": id},
    }


def test_every_answer_is_that_of_grpc(firm_server, firm):
    callers = [
        *((name, {}) for name in ("olga", "kim", "tia", "lee", "zoe")),
        ("zoe", {"groups": ["contractors"]}),
        ("kim", {"scopes": []}),
        ("kim", {"scopes": ["files:read"]}),
    ]
    asked, client, codes = list(product(callers, CALLS)), firm_server.client(), set()
    items = [tool_call(user(name, **more), *used) for (name, more), used in asked]
    answers = firm.ask("evaluations", {"evaluations": items})["evaluations"]
    for ((name, more), used), answer in zip(asked, answers, strict=True):
        decision = client.check(Caller(name, **more), "acme", *used)
        assert answer["decision"] is decision.allowed
        assert answer.get("context", {}).get("message") == (
            decision.refusal and decision.refusal.message
        )
        codes.add(code_of(answer))
    assert len(codes) > 10, codes


def test_a_refusal_has_its_parts(firm):
    lacking = firm.ask("evaluation", tool_call(user("zoe", groups=["contractors"]), "send", MAIL))
    assert lacking["context"] == {
        "code": "missing_permission",
        "message": "Refused (missing_permission): "
        'your role in this company is Reader, which does not include "Send email"',
        "roles": ["Reader"],
        "permission": "mail:send",
        "missing_permissions": ["mail:send"],
    }
    parts = firm.ask("evaluation", on("kim", "read", "file", '/pay"roll/ü'))["context"]
    assert (parts["kind"], parts["object"], parts["access"]) == ("file", '/pay"roll/ü', "read")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (on("kim", "read", "file", "/notes/b"), "allowed"),
        (on("kim", "read", "file", "/payroll/a"), "object_not_granted"),
        (on("kim", "read", "file", "/notes/a/../../payroll"), "invalid_object"),
        (on("kim", "erase", "file", "/notes/b"), "object_not_granted"),
        (on("kim", "attach", "file", "/notes/b"), "allowed"),
        (on("kim", "attach", "file", "/payroll/a"), "object_not_granted"),
        (on("kim", "inbox", "address", "Help@acme.example"), "allowed"),
        (on("kim", "inbox", "address", "olga@acme.example"), "address_not_granted"),
        # One object cannot stand for two arguments, nor hide what the arguments name.
        (on("kim", "move", "file", "/notes/a"), "object_required"),
        (on("kim", "send", "address", "help@acme.example"), "address_required"),
        (on("kim", "send", "address", "help@acme.example", arguments=MAIL), "allowed"),
        (on("kim", "send", "file", "/payroll/a", arguments=MAIL), "object_not_granted"),
        (on("kim", "read", "file", "/notes/a", arguments={"path": "/x"}), "object_not_granted"),
        # The object would go unchecked.
        (on("kim", "read", "repo", "acme/web"), "error"),
        (on("kim", "read", "spaceship", "/notes/a"), "error"),
        (on("kim", "nothing", "file", "/notes/a"), "unknown_tool"),
        # Arguments that were not sent are not taken to be absent.
        (on("kim", "tools/call", "tool", "attach"), "object_required"),
        (on("kim", "tools/call", "tool", "attach", arguments=None), "object_required"),
        (on("kim", "tools/call", "prompt", "summary"), "unknown_tool"),
        (on("kim", "prompts/get", "prompt", "summary"), "allowed"),
        (on("olga", "completion/complete", "prompt", "summary"), "allowed"),
        (on("zoe", "prompts/get", "prompt", "summary"), "not_a_member"),
        (on("kim", "resources/read", "resource", "file:///notes/a"), "allowed"),
        (on("kim", "resources/subscribe", "resource", "file:///payroll"), "object_not_granted"),
        (on("kim", "tools/list", "site", "https://mcp.acme.example/mcp"), "allowed"),
        (on("kim", "tools/list", "site", "https://mcp.rival.example/mcp"), "object_not_granted"),
        (tool_call({"type": "identity", "id": "kim"}, "send", MAIL), "allowed"),
        (tool_call({"type": "service", "id": "kim"}, "send", MAIL), "error"),
    ],
)
def test_an_action_on_a_resource(firm, body, expected):
    assert firm.verdict(body) == expected


@pytest.mark.parametrize(
    ("confirmed", "expected"),
    [(True, "allowed"), *((no, "confirmation_required") for no in (False, None, "false", 1))],
)
def test_only_true_confirms(firm, confirmed, expected):
    body = on("kim", "erase", "file", "/notes/a") | {"context": {"confirmed": confirmed}}
    assert firm.verdict(body) == expected


@pytest.mark.parametrize(
    "properties",
    [
        {"scopes": None},
        {"scopes": "files:read"},
        {"scopes": [1]},
        {"scopes": ["s"] * 1001},
        {"app": None},
        {"groups": "ops"},
        {"groups": ["g"] * 1001},
    ],
)
def test_a_mistyped_limit_is_an_error_and_not_left_out(firm, properties):
    status, message = firm.refuses("evaluation", tool_call(user("kim", **properties), "send", MAIL))
    assert (status, next(iter(properties)) in message) == (400, True)


def test_a_default_is_replaced_whole_and_a_fault_fails_alone(firm):
    items = [{}, {"subject": user("zoe")}, {"subject": None}, {"action": {"name": "tools/call"}}]
    body = tool_call(user("zoe", groups=["ops"]), "send", MAIL) | {"evaluations": items}
    answers = firm.ask("evaluations", body)["evaluations"]
    assert [*map(code_of, answers)] == ["allowed", "not_a_member", "error", "address_required"]
    assert answers[2]["context"] == {"error": {"status": 400, "message": "subject is missing"}}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"evaluations": [{}] * 1001}, "limit of 1,000 checks"),
        ({"evaluations": {}}, "list of objects"),
        ({"evaluations": [None]}, "list of objects"),
        ({"options": {"evaluations_semantic": []}}, "execute_all"),
        (tool_call("kim", "send", {"to": "a" * 2000}) | {"evaluations": [{}] * 1000}, "defaults"),
    ],
)
def test_a_bad_batch_is_refused_whole(firm, more, words):
    status, message = firm.refuses("evaluations", tool_call("kim") | more)
    assert (status, words in message) == (400, True)


def test_a_batch_ends_where_it_is_told_and_only_what_is_answered_is_logged(serve, tmp_path):
    log = tmp_path / "decisions"
    server = serve(*HTTP, "--decision-log", log, "--metrics", "127.0.0.1:0")

    def batch(semantic, *users):
        items = [tool_call(name) | {"context": {"call_id": "c-1"}} for name in users]
        body = {"evaluations": items, "options": {"evaluations_semantic": semantic}}
        return [answer["decision"] for answer in pdp.ask("evaluations", body)["evaluations"]]

    with Pdp(server) as pdp:
        assert batch("deny_on_first_deny", "mina", "vera", "olga") == [True, False]
        assert batch("permit_on_first_permit", "bill", "olga", "mina") == [False, True]
        assert pdp.found("action", tool_call("mina")) == ["tools/call"]
        assert pdp.refuses("evaluation", {})[0] == 400
    eventually(lambda: log.read_text().count("\n") >= 4)
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["caller"]["user"], line["call_id"]) for line in lines[:4]] == [
        (name, "c-1") for name in ("mina", "vera", "bill", "olga")
    ]
    counts = scrape(server)
    assert counts["rolegate_decisions_total", "allowed"] == 2
    assert counts["rolegate_request_seconds_count", "Evaluations"] == 2
    assert counts["rolegate_request_failures_total", "Evaluation", "INVALID_ARGUMENT"] == 1


def test_an_edit_counts_at_once_and_an_outage_is_no_decision(serve, policies):
    with Pdp(serve(*HTTP, "--policies", policies)) as pdp:
        assert pdp.ask("evaluation", tool_call("mina")) == {"decision": True}
        edit(policies / "roles.csv", "mina, role:Member", "mina, role:Viewer")
        assert pdp.ask("evaluation", tool_call("mina"))["context"]["message"] == VIEWER_REFUSAL
        assert pdp.get(f"{pdp.origin}/healthz").status_code == 200

        edit(policies / "catalog.toml", "[permissions]", "[unreadable")
        body = tool_call("olga") | {"evaluations": [{}]}
        for endpoint in ("evaluation", "evaluations", "search/subject", "search/resource"):
            assert pdp.refuses(endpoint, body)[0] == 503
        assert pdp.get(f"{pdp.origin}/healthz").status_code == 503


def test_changes_on_one_replica_count_at_once_on_another(serve, database):
    flags = ("--rules", "database", "--database", apply(database, SHIPPED))
    admin = serve(*flags).client()
    made = call(admin, "CreateApiKey", user="mina", workspace="acme", name="k")
    app = App(admin)
    key = {"type": "token", "id": made.token}
    token = {"type": "token", "id": app.connect().access_token}
    bound = token | {"properties": {"resource": RESOURCE}}
    with Pdp(server := serve(*HTTP, *flags)) as pdp, Pdp(server, "globex") as elsewhere:
        for subject in (key, bound, user("mina", app=app.id)):
            answer = pdp.ask("evaluation", tool_call(subject))
            assert answer == {"decision": True, "context": {"user": "mina"}}
            assert elsewhere.verdict(tool_call(subject)) == "workspace_not_allowed"
        assert pdp.verdict(tool_call(token)) == "invalid_token"
        assert pdp.verdict(tool_call(key | {"properties": {"scopes": []}})) == "missing_scope"
        assert pdp.found("subject", tool_call("anyone")) == ["mina", "olga"]

        call(admin, "SetMember", workspace="acme", user="mina", roles=["Viewer"])
        assert pdp.found("subject", tool_call("anyone")) == ["olga"]
        refused = pdp.ask("evaluation", tool_call(key))["context"]
        assert (refused["user"], refused["message"]) == ("mina", VIEWER_REFUSAL)

        call(admin, "RevokeApiKey", user="mina", id=made.key.id)
        assert pdp.verdict(tool_call(key)) == "invalid_token"
        nothing = pdp.ask("search/resource", tool_call(key))
        assert (nothing["results"], nothing["context"]["code"]) == ([], "invalid_token")
