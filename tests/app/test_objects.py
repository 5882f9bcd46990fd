"""Selectors, objects, confirmation and disabled tools, on each transport and source of rules."""

import pytest

from rolegate.client import Caller, InvalidRequest
from tests.support import company
from tests.support.company import MAIL
from tests.support.policies import append, edit
from tests.support.rpc import call, tool_names, verdict

pytestmark = pytest.mark.policy(company)

KIM = Caller("kim")
INVALID, REQUIRED, REFUSED = "invalid_object", "object_required", "object_not_granted"


@pytest.fixture
def service(on_any):
    return on_any


CALLS = [
    ("read", {"path": "/projects/x/a.txt"}, "allowed"),
    ("read", {"path": "/projects"}, "allowed"),
    ("read", {"path": ["/projects/a", "/projects/b/"]}, "allowed"),
    ("read", {"path": ["/projects/a", "/payroll/b"]}, REFUSED),
    ("read", {"path": "/projects-old/a"}, REFUSED),
    ("read", {"path": "/Projects/a"}, REFUSED),
    ("read", {"path": "/projects/../payroll"}, INVALID),
    ("read", {"path": "/projects/%2e%2e/payroll"}, INVALID),
    ("read", {"path": "projects/a"}, INVALID),
    ("read", {"path": "/projects/" + "a" * 5000}, INVALID),
    ("read", {"path": "/projects/\ud800"}, INVALID),
    ("read", {"path": 7}, INVALID),
    ("read", {"path": {}}, INVALID),
    ("read", {"path": [["/projects/a"]]}, INVALID),
    ("read", {"path": ["/projects/a", None]}, INVALID),
    ("read", {"path": ["/projects/a"] * 1001}, INVALID),
    ("read", {"path": "/projects/a", "PATH": "/payroll"}, INVALID),
    ("read", {"path": []}, REQUIRED),
    ("read", {"path": None}, REQUIRED),
    ("read", {}, REQUIRED),
    ("move", {"source": "/projects/a", "destination": "/projects/b"}, "allowed"),
    ("move", {"source": "/projects/a", "destination": "/tmp/b"}, REFUSED),
    ("log", {"query": {"repo": "acme/site", "limit": 3}}, "allowed"),
    ("log", {"query": {"repo": "acme"}}, REFUSED),
    ("log", {"query": {"repo": 12}}, REFUSED),
    ("log", {"query": {"repo": True}}, REFUSED),
    ("log", {"query": {"repo": '["acme/site"]'}}, INVALID),
    ("log", {"query": {"repo": "[" * 4000}}, INVALID),
    ("log", {"query": {"repo": "null"}}, INVALID),
    ("log", {"query": {"repo": "acme/site", "Repo": "rival/site"}}, INVALID),
    ("log", {"query": '{"repo": "acme/site"}'}, INVALID),
    ("log", {"query": [{"repo": "acme/site"}]}, INVALID),
    ("log", {"query": {}}, REQUIRED),
    ("fetch", {"url": "HTTPS://Wiki.acme.example:443/a?b"}, "allowed"),
    ("fetch", {"url": "https://acme.example"}, REFUSED),
    ("fetch", {"url": "http://wiki.acme.example"}, REFUSED),
    ("fetch", {"url": "https://wiki.acme.example@evil.example"}, INVALID),
    ("send", MAIL, "allowed"),
    ("send", MAIL | {"bcc": None, "files": []}, "allowed"),
    ("send", MAIL | {"bcc": ["bo@acme.example"], "files": [{"path": "/projects/a"}]}, "allowed"),
    ("send", MAIL | {"bcc": ["bo@acme.example", "x@evil.example"]}, REFUSED),
    ("send", MAIL | {"bcc": "bo@acme.example, x@evil.example"}, INVALID),
    ("send", MAIL | {"bcc": ""}, "allowed"),
    ("send", MAIL | {"bcc": [""]}, INVALID),
    ("send", MAIL | {"BCC": "x@evil.example"}, INVALID),
    ("send", MAIL | {"From": "boss@acme.example"}, "invalid_address"),
    ("send", MAIL | {"files": [{"path": "/payroll/a"}]}, REFUSED),
    ("send", MAIL | {"files": {"path": "/payroll/a"}}, INVALID),
    ("send", MAIL | {"files": '[{"path": "/payroll/a"}]'}, INVALID),
    ("send", MAIL | {"files": [{"url": "/payroll/a"}]}, REQUIRED),
    # Being allowed to write to an address never means sending as it.
    ("send", MAIL | {"from": "ana@acme.example"}, "address_not_granted"),
]


def test_every_value_that_a_selector_finds_must_be_granted(service):
    client = service.client()
    got = [(tool, given, verdict(client, KIM, "acme", tool, given)) for tool, given, _ in CALLS]
    assert got == CALLS


def test_a_refusal_names_the_kind_and_the_value(service):
    contractor = Caller("cy", groups=["contractors"])
    refusal = service.client().check(contractor, "acme", "read", {"path": "/payroll/a"}).refusal
    assert refusal.message == (
        "Refused (object_not_granted): your role in this company is Reader, which includes "
        '"Read files", but the file "/payroll/a" is not granted to you for reading'
    )
    assert (refusal.kind, refusal.object, refusal.arguments) == ("file", "/payroll/a", ["path"])


def test_absence_is_stated_and_never_inferred(service):
    def ask(**fields):
        request = {"caller": {"user": "kim"}, "workspace": "acme", "tool": "send"}
        return call(service.client(), "CheckInvoke", **request, arguments=MAIL, **fields)

    selectors = ["to", "bcc?", "files?[].path"]
    for partly in ({}, {"selectors": selectors[:2]}):
        refusal = ask(**partly).refusal
        assert (refusal.code, refusal.selectors) == (REQUIRED, selectors)
    assert ask(selectors=selectors).allowed
    assert ask(all_arguments=True).allowed


def test_a_selector_that_the_catalog_gains_counts_on_the_next_call(service):
    client, mail = service.client(), MAIL | {"cc": "x@evil.example"}
    assert verdict(client, KIM, "acme", "send", mail) == "allowed"
    edit(service.policies / "catalog.toml", '"bcc?"', '"cc?" = "recipient:write", "bcc?"')
    company.publish(service)
    assert verdict(client, KIM, "acme", "send", mail) == REFUSED


def test_a_grant_counts_on_the_next_call_and_so_does_its_removal(service):
    client, objects = service.client(), service.policies / "objects.csv"
    line, payroll = "p, kim, acme, file, /payroll/a, read", {"path": "/payroll/a"}
    assert verdict(client, KIM, "acme", "read", payroll) == REFUSED
    append(objects, line)
    company.publish(service)
    assert verdict(client, KIM, "acme", "read", payroll) == "allowed"
    assert verdict(client, KIM, "acme", "erase", payroll, confirmed=True) == REFUSED
    edit(objects, line, "")
    company.publish(service)
    assert verdict(client, KIM, "acme", "read", payroll) == REFUSED


def test_objects_that_a_handler_resolved_are_checked_too(service):
    def also(*used):
        given = {"path": "/projects/a"}
        return verdict(service.client(), KIM, "acme", "read", given, resolved_objects=used)

    assert (
        also(("repo", "acme/site", "read"), ("address", "help@acme.example", "read")) == "allowed"
    )
    assert also(("repo", "acme/site", "write")) == REFUSED
    with pytest.raises(InvalidRequest, match='no kind of object named "rpeo"'):
        also(("rpeo", "acme/site", "read"))
    with pytest.raises(InvalidRequest, match="over the limit of 100"):
        also(*[("repo", "acme/site", "read")] * 101)


def test_a_path_in_a_resource_uri_is_an_object(service):
    def read(uri):
        return verdict(service.client(), KIM, "acme", uri, None, kind="resource")

    assert read("file:///projects/x/a%20b.txt") == "allowed"
    assert read("file:///payroll/a") == REFUSED
    for uri in (
        "file:///projects/../payroll",
        "file:///projects/..%2Fpayroll",
        "file://projects/a",
    ):
        assert read(uri) == "unknown_tool"


def test_confirmation_is_asked_for_last_and_lifts_nothing_else(service):
    client, own = service.client(), {"path": "/projects/a/"}
    refusal = client.check(KIM, "acme", "erase", own).refusal
    assert refusal.code == "confirmation_required"
    assert [(used.kind, used.object) for used in refusal.objects] == [("file", "/projects/a")]
    assert verdict(client, KIM, "acme", "erase", own, confirmed=True) == "allowed"
    for confirmed in (False, True):
        assert verdict(client, KIM, "acme", "erase", {"path": "/a"}, confirmed=confirmed) == REFUSED


def test_a_disabled_tool_is_hidden_and_refused_even_for_an_owner(service):
    client = service.client()
    assert "shell" not in tool_names(client, "olga")
    assert client.check(Caller("olga"), "acme", "shell", {}).refusal.message == (
        'Refused (tool_disabled): "shell" is switched off for everyone: INC-42'
    )


def test_a_dry_run_changes_no_verdict(service):
    for tool, given, expected in CALLS:
        assert verdict(service.client(), KIM, "acme", tool, given, audit_only=True) == expected
