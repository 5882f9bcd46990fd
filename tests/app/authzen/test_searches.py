import pytest

from tests.support.authzen import tool_call, user
from tests.support.company import MAIL
from tests.support.rpc import tool_names

TOOLS = {"action": {"name": "tools/call"}, "resource": {"type": "tool"}}


@pytest.mark.parametrize("name", ["olga", "kim", "lee", "zoe"])
def test_the_tools_found_are_those_listed(firm_server, firm, name):
    listed = tool_names(firm_server.client(), name)
    assert firm.found("resource", TOOLS | {"subject": user(name)}) == sorted(listed)


def test_prompts_and_resources_are_found_by_their_names_in_the_catalog(firm):
    def found(name, type):
        body = {"subject": user("kim"), "action": {"name": name}, "resource": {"type": type}}
        return firm.found("resource", body)

    assert found("prompts/get", "prompt") == ["summary"]
    assert found("resources/read", "resource") == ["file:///{+path}"]


def test_objects_are_listed_and_wildcards_are_set_apart(firm):
    def search(subject, name, type="file"):
        body = {"subject": subject, "action": {"name": name}, "resource": {"type": type}}
        answer = firm.ask("search/resource", body)
        return [found["id"] for found in answer["results"]], answer.get("context")

    projects = {"patterns": ["/projects/**"]}
    assert search(user("kim"), "read") == (["/notes/a", "/notes/b"], projects)
    assert search(user("kim"), "erase") == (["/notes/a"], projects)
    assert search(user("kim"), "inbox", "address") == (["help@acme.example"], None)
    assert search(user("kim", scopes=[]), "read") == ([], None)
    assert search(user("lee"), "read") == ([], None)


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        (None, False),
        ({"source": "/payroll", "target": "/projects/a"}, False),
        ({"source": "/notes/b", "target": "/projects/a"}, False),
        ({"source": "/projects/b", "target": "/projects/a"}, True),
    ],
)
def test_a_wildcard_is_given_only_if_what_it_covers_would_be_allowed(firm, arguments, allowed):
    action = {"name": "copy", "properties": {"arguments": arguments}}
    body = {"subject": user("kim"), "action": action, "resource": {"type": "file"}}
    patterns = firm.ask("search/resource", body).get("context")
    assert patterns == ({"patterns": ["/projects/**"]} if allowed else None)
    covered = body | {"resource": {"type": "file", "id": "/projects/x"}}
    assert firm.ask("evaluation", covered)["decision"] is allowed


@pytest.mark.parametrize("what", ["subject", "resource", "action"])
def test_an_unknown_type_of_subject_finds_nothing_and_says_why(firm, what):
    answer = firm.ask(f"search/{what}", tool_call({"type": "User", "id": "kim"}))
    assert answer["results"] == []
    assert '"user"' in answer["context"]["error"]["message"]


def test_subjects_are_found_through_groups_and_not_after_their_end(firm):
    assert firm.found("subject", tool_call("anyone", "send", MAIL)) == ["kim", "tia"]
    assert firm.found("subject", tool_call("anyone", "send", None)) == ["kim", "olga", "tia"]
    assert firm.found("subject", tool_call("anyone", "send", {})) == []


def test_actions_are_the_tools_that_the_object_is_enough_for(firm):
    body = {"subject": user("kim"), "resource": {"type": "file", "id": "/notes/a"}}
    assert firm.found("action", body) == ["attach", "erase", "read"]


def test_pages_give_each_result_once(firm):
    body, found, token = TOOLS | {"subject": user("kim")}, [], None
    while token != "":
        answer = firm.ask("search/resource", body | {"page": {"limit": 2, "token": token}})
        assert 0 < answer["page"]["count"] == len(answer["results"]) <= 2
        found += [result["id"] for result in answer["results"]]
        token = answer["page"]["next_token"]
    assert found == firm.found("resource", body)


@pytest.mark.parametrize("page", [[], {"limit": -1}, {"limit": "2"}, {"limit": True}, {"token": 1}])
def test_a_bad_page_is_400(firm, page):
    status, message = firm.refuses("search/subject", tool_call("kim") | {"page": page})
    assert (status, message.startswith("page")) == (400, True)
