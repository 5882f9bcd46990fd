"""The levels Basic Core, Batch Core, Search Core and Discovery of the OpenID Foundation's AuthZEN
certification scenario, over HTTPS. The ids are its sections'."""

import ssl
from pathlib import Path

import pytest

from tests.support.authzen import HTTP, Pdp, user
from tests.support.certificates import self_signed
from tests.support.processes import Server

ALICE, BOB, ANYONE = user("alice"), user("bob"), {"type": "user"}
READ, WRITE = {"name": "read"}, {"name": "write"}
RECORD, OTHER = {"type": "record", "id": "record-1"}, {"type": "record", "id": "record-2"}
RECORDS = {"type": "record"}
CONTEXT = {"context": {"time": "2025-06-27T18:03-07:00", "ip": "192.168.1.1"}}


def asking(subject=ALICE, action=READ, resource=RECORD):
    parts = {"subject": subject, "action": action, "resource": resource}
    return {name: part for name, part in parts.items() if part is not None}


def cases(names, **by_section):
    ids = [section.replace("_", "-") for section in by_section]
    return pytest.mark.parametrize(names, by_section.values(), ids=ids)


@pytest.fixture(scope="module")
def pdp(tmp_path_factory):
    home = tmp_path_factory.mktemp("scenario")
    cert, key = self_signed(home, "server")
    flags = ("--policies", Path(__file__).parent / "fixture", "--tls-cert", cert, "--tls-key", key)
    trust, token = ssl.create_default_context(cafile=cert), {"Authorization": "Bearer front"}
    with (
        Server(home, *HTTP, *flags, ROLEGATE_FRONTEND_TOKEN="front") as server,
        Pdp(server, "tenant1", "https", verify=trust, headers=token) as client,
    ):
        yield client


@cases(
    ("body", "decision"),
    c_2_2_1=(asking(), True),
    c_1_4_rule_2=(asking(action=WRITE), True),
    c_1_4_rule_3=(asking(BOB), True),
    c_2_2_2=(asking(BOB, WRITE), False),
    c_2_2_3=(asking() | CONTEXT, True),
    c_2_2_8=(
        asking(
            user("alice", department="Sales", role="manager"),
            READ | {"properties": {"method": "GET"}},
            RECORD | {"properties": {"status": "active", "owner": "bob"}},
        ),
        True,
    ),
    c_2_2_9=(asking() | {"foo": "bar", "futureField": {"nested": True}}, True),
)
def test_an_evaluation_is_the_same_each_time(pdp, body, decision):
    for _ in range(3):  # c-2-6
        answer = pdp.ask("evaluation", body)
        assert answer["decision"] is decision
        assert isinstance(answer.get("context", {}), dict)


@cases(
    "body",
    c_2_4_1_subject=asking(subject=None),
    c_2_4_1_action=asking(action=None),
    c_2_4_1_resource=asking(resource=None),
    c_2_4_2_subject_type=asking({"id": "alice"}),
    c_2_4_2_subject_id=asking(ANYONE),
    c_2_4_2_action_name=asking(action={}),
    c_2_4_2_resource_type=asking(resource={"id": "record-1"}),
    c_2_4_2_resource_id=asking(resource=RECORDS),
    c_2_4_6_subject=asking("alice"),
    c_2_4_6_action_name=asking(action={"name": 123}),
)
@pytest.mark.parametrize("endpoint", ["evaluation", "evaluations"])
def test_a_missing_or_mistyped_field_is_400(pdp, endpoint, body):
    assert pdp.refuses(endpoint, body)[0] == 400


def test_what_is_not_json_is_400(pdp):  # c-2-4-3 to c-2-4-5
    plain, json = {"Content-Type": "text/plain"}, {"Content-Type": "application/json"}
    assert pdp.post("evaluation", json=asking(), headers=plain).status_code == 400
    for content in ('{"subject": ', ""):
        assert pdp.post("evaluation", content=content, headers=json).status_code == 400


@pytest.mark.parametrize("endpoint", ["evaluation", "evaluations", "search/action"])
def test_the_request_id_is_echoed(pdp, endpoint):  # c-2-5
    for body in (asking(), {}):
        response = pdp.post(endpoint, json=body, headers={"X-Request-ID": "bfe9eb29"})
        assert response.headers["x-request-id"] == "bfe9eb29"


@cases(
    ("defaults", "items", "decisions"),
    c_3_2_1=(asking(resource=None), [{"resource": RECORD}, {"resource": OTHER}], [True, True]),
    c_3_2_2=(asking(BOB, None), [{"action": READ}, {"action": WRITE}], [True, False]),
    c_3_2_5=({}, [asking(), asking(BOB, WRITE)], [True, False]),
    c_3_2_6=(
        asking(resource=None) | CONTEXT,
        [{"resource": RECORD}, {"resource": OTHER, "context": {"source": "batch-override"}}],
        [True, True],
    ),
    c_3_4_1=(
        asking(resource=None) | {"options": {"evaluations_semantic": "execute_all"}},
        [{"resource": RECORD}, {}],
        [True, False],
    ),
)
def test_a_batch_is_answered_in_order(pdp, defaults, items, decisions):
    answer = pdp.ask("evaluations", defaults | {"evaluations": items})
    assert list(answer) == ["evaluations"]
    assert [each["decision"] for each in answer["evaluations"]] == decisions


@cases("more", c_3_4_2={}, c_3_4_3={"evaluations": []})
def test_a_batch_of_none_is_one_evaluation(pdp, more):
    assert pdp.ask("evaluations", asking() | more) == {"decision": True}


@cases(
    ("what", "body", "results"),
    c_4_2_1=("subject", asking(ANYONE), [ALICE, BOB]),
    c_4_2_2=("subject", asking(ANYONE) | CONTEXT, [ALICE, BOB]),
    c_4_2_3=("subject", asking(), [ALICE, BOB]),
    c_4_3_1=("resource", asking(resource=RECORDS), [RECORD, OTHER]),
    c_4_3_2=("resource", asking(resource=RECORDS) | CONTEXT, [RECORD, OTHER]),
    c_4_3_3=("resource", asking(), [RECORD, OTHER]),
    c_4_4_1=("action", asking(action=None), [READ, WRITE]),
    c_4_4_2=("action", asking(action=None) | CONTEXT, [READ, WRITE]),
    c_4_6_1_action=("action", asking(user("nonexistent-user"), None), []),
    c_4_6_1_resource=("resource", asking(user("nonexistent-user")), []),
    c_4_6_1_subject=("subject", asking(resource=RECORDS | {"id": "record-9"}), []),
    c_4_6_2_subject=("subject", asking({"type": "spaceship"}), []),
    c_4_6_2_subject_resource=("subject", asking(resource={"type": "spaceship", "id": "1"}), []),
    c_4_6_2_resource=("resource", asking(resource={"type": "spaceship"}), []),
    c_4_6_2_resource_subject=("resource", asking({"type": "spaceship", "id": "alice"}), []),
    c_4_6_2_action=("action", asking(resource={"type": "spaceship", "id": "1"}), []),
)
def test_a_search_finds(pdp, what, body, results):
    answer = pdp.ask(f"search/{what}", body)
    assert (answer["results"], answer["page"]["next_token"]) == (results, "")


def test_a_search_has_pages(pdp):  # c-4-5
    first = pdp.ask("search/subject", asking(ANYONE) | {"page": {"limit": 1}})
    page = {"page": {"token": first["page"]["next_token"]}}
    last = pdp.ask("search/subject", asking(ANYONE) | page)
    assert (first["results"], last["results"]) == ([ALICE], [BOB])
    assert last["page"] == {"next_token": "", "count": 1}
    assert pdp.refuses("search/subject", asking(ANYONE, WRITE) | page)[0] == 400


@cases(
    ("what", "body"),
    c_4_7_1_subject=("subject", asking(ANYONE, None)),
    c_4_7_1_resource=("resource", asking(None, resource=RECORDS)),
    c_4_7_1_action=("action", asking(action=None, resource=None)),
    c_4_7_2_subject=("subject", asking(ANYONE, resource=RECORDS)),
    c_4_7_2_resource=("resource", asking(ANYONE, resource=RECORDS)),
    c_4_7_2_action=("action", asking(ANYONE, None)),
)
def test_a_search_without_its_input_is_400(pdp, what, body):
    assert pdp.refuses(f"search/{what}", body)[0] == 400


def test_discovery_names_endpoints_that_answer(pdp):  # c-6
    url = f"{pdp.origin}/.well-known/authzen-configuration/tenant1"
    response = pdp.get(url, headers={"Authorization": ""})
    assert (response.status_code, response.headers["content-type"]) == (200, "application/json")
    base = f"{pdp.origin}/tenant1"
    assert response.json() == {
        "policy_decision_point": base,
        "access_evaluation_endpoint": f"{base}/access/v1/evaluation",
        "access_evaluations_endpoint": f"{base}/access/v1/evaluations",
        "search_subject_endpoint": f"{base}/access/v1/search/subject",
        "search_resource_endpoint": f"{base}/access/v1/search/resource",
        "search_action_endpoint": f"{base}/access/v1/search/action",
    }
