"""What an entry of the decision log holds, through either transport."""

import json
from types import SimpleNamespace

import pytest

from rolegate.client import Caller, InvalidRequest
from rolegate.embedded import Engine
from tests.support import company
from tests.support.company import MAIL
from tests.support.processes import Server, eventually
from tests.support.rpc import call

KIM = Caller("kim")


@pytest.fixture(scope="module")
def transports(tmp_path_factory):
    """A service and an engine, which share a policy, a database and a log."""
    home = tmp_path_factory.mktemp("logged")
    policies, log = company.write(home / "policies"), home / "decisions.log"
    url = f"sqlite:///{home}/rolegate.db"
    with (
        Server(home, "--policies", policies, "--database", url, "--decision-log", log) as server,
        Engine(policies, database=url, decision_log=log, timeout=20) as engine,
    ):
        yield SimpleNamespace(grpc=server.client(), embedded=engine, log=log)


@pytest.fixture
def client(transports, transport):
    return getattr(transports, transport)


@pytest.fixture
def logged(transports, client):
    """Checks, and gives the one entry that the check adds, less what every entry has."""

    def check(caller, tool, arguments=None, **more):
        start = transports.log.stat().st_size
        client.check(caller, "acme", tool, arguments, **more)
        (line,) = transports.log.read_bytes()[start:].splitlines()
        assert line.isascii() and len(line) < 2**20
        entry = json.loads(line)
        for key in ("time", "revision", "workspace", "format"):
            del entry[key]
        return entry

    return check


def test_a_dry_run_logs_the_real_verdict_and_only_the_bound_arguments(logged):
    mail = MAIL | {"files": [{"path": "/projects/a", "content": "Confidential"}]}
    assert logged(Caller("nobody"), "send", mail, audit_only=True) == {
        "caller": {"user": "nobody"},
        "tool": "send",
        "allowed": False,
        "code": "not_a_member",
        "enforced": False,
        "arguments": {"from": MAIL["from"], "to": MAIL["to"], "files": [{"path": "/projects/a"}]},
        "bound": [["from"], ["to"], ["bcc"], ["files", "path"]],
    }
    for tool, given in (("log", {"query": '{"note": "Confidential"}'}), ("unknown", MAIL)):
        assert "Confidential" not in str(logged(KIM, tool, given, audit_only=True))


def test_a_body_is_not_logged_when_the_front_end_sends_every_argument(transports, client):
    check = {"caller": {"user": "kim"}, "workspace": "acme", "tool": "send", "arguments": MAIL}
    assert call(client, "CheckInvoke", **check, all_arguments=True, audit_only=True).allowed
    entry = json.loads(transports.log.read_text().splitlines()[-1])
    assert entry["arguments"] == {"from": MAIL["from"], "to": MAIL["to"]}


def test_selectors_that_the_front_end_was_silent_on_are_not_logged_as_bound(logged):
    assert logged(KIM, "send", None, audit_only=True)["bound"] == [["from"]]


def test_an_enforced_check_logs_no_argument_but_the_refused_object(logged):
    assert logged(KIM, "send", MAIL) == {"caller": {"user": "kim"}, "tool": "send", "allowed": True}
    assert logged(KIM, "move", {"source": "/projects/a", "destination": "/payroll/b/"}) == {
        "caller": {"user": "kim"},
        "tool": "move",
        "allowed": False,
        "code": "object_not_granted",
        "kind": "file",
        "object": "/payroll/b",
    }
    assert "Confidential" not in str(logged(KIM, "read", {"path": "Confidential"}))
    assert "projects" not in str(logged(KIM, "erase", {"path": "/projects/a"}))
    assert "projects" not in str(logged(KIM, "file:///projects/a", kind="resource"))


def test_a_dry_run_still_enforces_the_refusal_of_a_key(logged):
    entry = logged(Caller(token="rgk_unknown"), "send", MAIL, audit_only=True)
    assert (entry["code"], entry.keys() & {"enforced", "arguments"}) == ("invalid_token", set())


def test_an_entry_has_all_else_that_its_verdict_depends_on(logged, client):
    caller = Caller("cy", groups=["ops", "not in the policy"], scopes=["files:write"])
    resolved = [("site", "https://wiki.acme.example/?token=t", "read"), ("file", "Dear", "read")]
    entry = logged(caller, "erase", {"path": "/a"}, confirmed=True, resolved_objects=resolved)
    assert entry["caller"] == {"user": "cy", "scopes": ["files:write"], "groups": [*caller.groups]}
    assert entry["confirmed"] is True
    assert entry["resolved"] == [
        ["site", "https://wiki.acme.example", "read"],
        ["file", None, "read"],
    ]

    narrowed = {
        "scopes": {"permissions": ["mail:send"]},
        "address_allowlist": {"addresses": ["*@a.b"]},
    }
    key = call(client, "CreateApiKey", user="kim", workspace="acme", name="k", **narrowed)
    assert logged(Caller(token=key.token), "send", MAIL)["caller"] == {
        "user": "kim",
        "key": key.key.id,
        "allowlist": ["*@a.b"],
        "scopes": ["mail:send"],
    }


def test_a_long_list_of_groups_is_seldom_repeated_but_each_file_has_it(
    logged, transports, transport
):
    caller = Caller(transport, groups=[f"group-{n}" for n in range(1000)])
    first, *later = (logged(caller, "shell")["caller"] for _ in range(3))
    assert first.pop("groups") == [*caller.groups]
    assert first in later  # one of them may begin a new period

    def has_followed(name):
        getattr(transports, name).check(Caller(f"via-{name}"), "acme", "shell")
        return f"via-{name}" in transports.log.read_text()

    transports.log.replace(transports.log.with_suffix(".1"))
    eventually(
        lambda: transports.log.exists() and has_followed("grpc") and has_followed("embedded")
    )
    assert logged(caller, "shell")["caller"]["groups"] == [*caller.groups]


def test_an_entry_is_one_bounded_line_whatever_the_text(logged):
    text = 'x"}\n{"allowed":true,\u2028\x1b[2J\\'
    entry = logged(Caller("kim", groups=[text]), "read", {"path": text}, audit_only=True)
    assert (entry["caller"]["groups"], entry["arguments"]) == ([text], {"path": text})

    many = ["\x01" * 200] * 1000
    entry = logged(Caller("kim", groups=many), "read", {"path": many}, audit_only=True)
    assert (entry["caller"]["groups"], entry["arguments"]) == (None, None)


def test_a_key_in_the_wrong_place_is_masked(logged):
    key = "rgk_" + "a" * 43
    caller = Caller("kim", groups=[key], scopes=[key])
    assert key not in str(logged(caller, "read", {"path": f"/{key}"}, audit_only=True))
    assert "a" * 20 not in logged(KIM, "x" * 210 + key)["tool"]


def test_a_call_id_is_logged_and_one_that_is_no_plain_word_is_refused(logged):
    assert logged(KIM, "shell", call_id="Call_1-a")["call_id"] == "Call_1-a"
    for bad in ('a"b', "a\n", "é", "a" * 65, 7):
        with pytest.raises(InvalidRequest):
            logged(KIM, "shell", call_id=bad)
