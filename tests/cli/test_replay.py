"""`rolegate replay`, on logs that an engine or a service wrote."""

import json
import re

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.support import company
from tests.support.company import MAIL
from tests.support.policies import append, edit
from tests.support.services import apply

KIM = Caller("kim")
OWN, PAYROLL = {"path": "/projects/x/a"}, {"path": "/payroll/a"}


@pytest.fixture
def policies(tmp_path):
    return company.write(tmp_path / "policies")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "decisions.log"


@pytest.fixture
def check(policies, log):
    with Engine(policies, decision_log=log) as engine:

        def logged(caller, tool, arguments=None, audit_only=True, **more):
            engine.check(caller, "acme", tool, arguments, audit_only=audit_only, **more)

        yield logged


@pytest.fixture
def replay(policies, log):
    return lambda *flags: run("replay", log, "--policies", policies, *flags)


def counts(ran):
    return {change: count for change, count in ran.json["counts"].items() if count}


def doubts(ran):
    return [group["sentence"] for group in ran.json["groups"] if group["change"] == "cannot_tell"]


def test_the_report_leads_with_new_allows_and_shows_what_is_still_refused(check, policies, replay):
    for n in range(300):
        check(Caller(f"u{n % 30}", groups=["auditors"]), "read", {"path": f"/projects/x/{n}"})
    check(Caller("u1", groups=["auditors"]), "read", PAYROLL)
    check(KIM, "read", {"path": "/etc/passwd"})
    check(KIM, "erase", OWN)
    check(Caller("olga"), "read", OWN)
    append(policies / "roles.csv", "g, group:auditors, role:Reader, acme")
    edit(policies / "objects.csv", "p, olga, acme", "p, group:auditors, acme")
    ran = replay()
    assert ran.code == 1
    assert re.fullmatch(".*".join(map(re.escape, REPORT.split("…"))), ran.out), ran.out
    assert "1  u1  read  file:read /payroll/a\n" in replay("--all").out


REPORT = """\
NEWLY ALLOWED: 301 calls
  301 calls in acme by u1, u0, u2, u3 and 26 more (Reader)
    read
    file:read 300 in /projects/x/**, /payroll/a
    not_a_member → allowed

Newly refused: 1 call
  1 call in acme by olga (Owner)
    read
    file:read /projects/x/a
    allowed → object_not_granted: … the file "/projects/x/a" is not granted to you for reading

Still refused: 1 call
  1 call in acme by kim (Staff)
    read
    file:read /etc/passwd
    object_not_granted: … the file "/etc/passwd" is not granted to you for reading

Would still ask the person: 1 call
  1 call in acme by kim (Staff)
    erase
    asks the person

Of 304 calls, the draft decides 302 differently (301 newly allowed) and 2 as before.
"""


def test_expiry_is_judged_at_the_time_of_the_call(check, log, replay):
    check(Caller("lee"), "read", PAYROLL)  # whose role ended on 2020-01-02
    entry = json.loads(log.read_text())
    for time, change in (("01T23:59:59.999999", "newly_allowed"), ("02T00:00:00", "still_refused")):
        log.write_text(json.dumps(entry | {"time": f"2020-01-{time}Z"}))
        assert counts(replay("--json")) == {change: 1}


def test_an_argument_that_only_the_draft_binds_is_never_taken_as_absent(check, policies, replay):
    check(KIM, "send", MAIL | {"cc": "x@evil.example"})
    check(Caller("nobody"), "send", MAIL)
    edit(policies / "catalog.toml", '"bcc?"', '"cc?" = "recipient:write", "bcc?"')
    ran = replay("--json")
    assert (ran.code, counts(ran)) == (2, {"cannot_tell": 1, "still_refused": 1})
    assert doubts(ran) == [
        'the draft binds "cc?", which the log lacks; make a dry run with the draft\'s catalog'
    ]


def test_an_enforced_log_tells_only_what_needs_no_argument(check, policies, replay):
    check(KIM, "read", OWN, audit_only=False)
    check(KIM, "fetch", {"url": "https://a.acme.example"}, audit_only=False)
    check(KIM, "shell", {}, audit_only=False, resolved_objects=[("file", "/payroll/a/", "read")])
    check(KIM, "shell", {}, audit_only=False, resolved_objects=[("file", "/projects/a", "read")])
    check(KIM, "shell", {}, audit_only=False, resolved_objects=[("file", "no path", "read")])
    edit(policies / "roles.csv", "p, role:Staff, *, web:fetch", "")
    edit(policies / "catalog.toml", 'disabled = "INC-42"', "")
    assert counts(replay("--json")) == {
        "newly_allowed": 1,
        "newly_refused": 1,
        "other_reason": 1,
        "cannot_tell": 2,
    }


@pytest.mark.parametrize(
    ("caller", "path", "words"),
    [
        (KIM, ["/projects/" + "a" * 200] * 1000, "arguments were too long"),
        (KIM, "/projects/large_" + "a" * 43, "masked"),
        (Caller("rgk_" + "a" * 43), "/projects/a", "masked"),
        (Caller("cy", groups=["ops", *["é" * 200] * 999]), "/projects/a", "groups"),
    ],
)
def test_what_the_log_left_out_is_not_guessed(check, replay, caller, path, words):
    check(caller, "read", {"path": path})
    (doubt,) = doubts(replay("--json"))
    assert words in doubt


def test_groups_that_are_listed_in_another_part_of_the_log_are_not_guessed(check, log, replay):
    for _ in range(3):
        check(Caller("cy", groups=["ops", *map(str, range(999))]), "read", OWN)
    assert counts(replay("--json")) == {"still_allowed": 3}
    log.write_text(next(line for line in log.read_text().splitlines() if '"ops"' not in line))
    assert "replay the whole file" in doubts(replay("--json"))[0]


def test_a_uri_that_might_fit_another_resource_of_the_draft_is_not_guessed(check, policies, replay):
    check(KIM, "file:///projects/secret", kind="resource")
    append(policies / "catalog.toml", '[resources."file:///projects/secret"]\npublic = true')
    assert "URI is not logged" in doubts(replay("--json"))[0]


def test_a_kind_that_the_draft_lacks_refuses_the_call(check, policies, replay):
    check(KIM, "read", OWN, resolved_objects=[("repo", "acme/site", "read")])
    for file in policies.iterdir():
        file.write_text(re.sub(r"\brepo(?=[ :,])", "project", file.read_text()))
    assert 'allowed → malformed: the catalog has no kind of object named "repo"' in replay().out


RELEASED = """\
{"time":"2026-12-25T09:30:00.120934Z","revision":"41","caller":{"user":"kim","key":"key_3f9c"},\
"workspace":"acme","tool":"shell","allowed":true}
{"time":"2026-12-25T09:30:00.120934Z","revision":"41","caller":{"user":"kim"},\
"workspace":"acme","tool":"send","allowed":false,"code":"address_not_granted","address":"a@b.c"}
{"time":"2026-12-25T09:30:00.120934Z","revision":"41","allowed":false,"code":"malformed"}
"""


def test_a_log_of_the_release_is_read_from_standard_input_as_far_as_it_tells(policies):
    ran = run("replay", "-", "--policies", policies, "--json", input=RELEASED)
    assert (ran.code, counts(ran)) == (1, {"newly_refused": 1, "cannot_tell": 1})
    assert ran.json["skipped"] == {"other": 0, "damaged": 0, "malformed": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_log_as_people_save_it_reads_the_same(check, log, replay, encoding, newline):
    for _ in range(300):  # more than one read's worth
        check(Caller("josé"), "read", OWN)
    lines = log.read_text().splitlines()
    lines[1] = json.dumps(json.loads(lines[1]), ensure_ascii=False, sort_keys=True)
    lines[2], lines[3] = f"rolegate-1  | {lines[2]}", f"\ufeff{lines[3]}"
    lines[4:4] = ["", "rolegate is ready. Try:", '{"event": "listening"}', "[1]", '{"a":' * 9999]
    text = "\ufeff" * (encoding == "utf-16-be") + newline.join([*lines, lines[0][:-20]])
    log.write_bytes(text.encode(encoding)[:-1])
    ran = replay("--json")
    assert (ran.code, counts(ran)) == (0, {"still_refused": 300})
    assert [row["user"] for row in ran.json["groups"][0]["calls"]] == ["josé"]
    assert ran.json["skipped"] == {"other": 4, "damaged": 1, "malformed": 0}


def test_an_entry_with_any_field_of_another_type_stops_nothing(check, log, replay):
    caller = Caller("kim", groups=list(map(str, range(200))), scopes=["files:read"])
    check(caller, "read", PAYROLL, resolved=[("a@b.c", "read")])
    entry, odd = json.loads(log.read_text()), [None, 7, "\ud800", [], [7], [[7]], {"a": []}, True]
    lines = [entry | {key: value} for key in entry for value in odd]
    lines += [entry | {"caller": entry["caller"] | {k: v}} for k in entry["caller"] for v in odd]
    log.write_text("\n".join(map(json.dumps, lines)))
    ran = replay("--json")
    assert sum(counts(ran).values()) + ran.json["skipped"]["damaged"] == len(lines)
    assert "entries that are cut short or damaged" in replay("--all").out


@pytest.mark.parametrize(
    "held", [b"", b"hello\n", b"\x1f\x8b\x08\xff", RELEASED.encode("utf-16-le")]
)
def test_a_file_with_no_decision_is_an_error(log, replay, held):
    log.write_bytes(held)
    ran = replay()
    assert (ran.code, ran.out, "has no decision" in ran.err) == (2, "", True)


def test_logged_text_stays_text(check, log, replay):
    text = "\x1b[2J\x9b[red]\u202e\nNEWLY ALLOWED"
    check(KIM, text, {})
    check(KIM, "read", {"path": "/[red]\u202e"})
    refused = {"allowed": False, "code": text, "workspace": text, "caller": {"user": text}}
    append(log, json.dumps(json.loads(log.read_text().splitlines()[1]) | refused))
    for flags in ((), ("--all",), ("--json",)):
        out = replay(*flags).out
        assert "[red]" in out
        assert all(line.isprintable() and not line.startswith("NEW") for line in out.split("\n"))


def test_the_draft_may_be_in_a_database_and_must_be_valid(check, log, policies, replay):
    check(KIM, "read", OWN)
    url = apply(f"sqlite:///{log.parent}/rules.db", policies)
    assert run("replay", log, "--database", url).code == 0
    append(policies / "roles.csv", "g, zoe role:Owner, acme")
    assert (replay().code, "the policy is invalid" in replay().err) == (2, True)


def test_the_checks_of_one_call_count_once_and_end_at_its_first_refusal(check, policies, replay):
    payroll = {"resolved_objects": [("file", "/payroll/a", "read")]}
    check(KIM, "read", OWN, call_id="a")
    check(Caller("zoe"), "read", OWN, call_id="b")
    check(KIM, "read", OWN, call_id="a", **payroll)
    check(Caller("zoe"), "read", OWN, call_id="b", **payroll)
    check(KIM, "erase", OWN, call_id="c")
    check(KIM, "erase", OWN, call_id="c", confirmed=True)
    check(Caller("olga"), "read", OWN, call_id="a")
    assert counts(replay("--json")) == {"still_refused": 2, "still_asks": 1, "still_allowed": 1}

    append(policies / "roles.csv", "g, zoe, group:ops, acme")
    append(policies / "objects.csv", "p, kim, acme, file, /payroll/**, read")
    ran = replay("--json")
    changed = {"newly_allowed": 1, "other_reason": 1, "still_asks": 1, "still_allowed": 1}
    assert (counts(ran), "/payroll/a" in str(ran.json["groups"][0])) == (changed, True)


def test_a_new_allow_is_not_hidden_by_a_refusal_that_the_handler_caught(check, policies, replay):
    for path in ("/secret/a", "/payroll/a"):
        check(KIM, "read", OWN, call_id="a", resolved_objects=[("file", path, "read")])
    append(policies / "objects.csv", "p, kim, acme, file, /payroll/**, read")
    assert counts(replay("--json")) == {"newly_allowed": 1}
