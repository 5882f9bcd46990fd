"""The commands that reason about a policy, with each form of grant, limits and approvals."""

import json

import pytest

from rolegate.client import Caller
from rolegate.embedded import Engine
from tests.cli.in_process import run
from tests.support import refunds
from tests.support.policies import append, edit
from tests.support.rpc import call
from tests.support.services import apply

KIM = Caller("kim")


@pytest.fixture
def policies(tmp_path):
    return refunds.write(tmp_path / "policies")


@pytest.fixture
def ask(policies):
    return lambda line: run(*line.split(), "--policies", policies)


@pytest.mark.parametrize(
    ("question", "allowed"),
    [
        ("kim acme refund --arg amount=100", True),
        ("kim acme refund --arg amount=120", False),
        ("kim acme refund --arg amount=120 --approved", True),
        ("kim acme refund --arg amount=501 --approved", False),
        ("kim acme push --arg force=false", True),
        ("kim acme push --arg force=true", False),
        ("kim acme read --arg path=", True),
        ("olga acme approve --kind permission", True),
        ("kim acme approve --kind permission", False),
    ],
)
def test_check_and_explain_agree(ask, question, allowed):
    assert [ask(f"{command} {question}").code for command in ("check", "explain")] == [
        int(not allowed)
    ] * 2


def test_check_uses_up_nothing_at_a_service(policies, serve):
    server = serve("--policies", policies)

    def check(*call):
        return run("check", "kim", "acme", *call, "--server", server.address).code

    assert [check("mail") for _ in range(3)] == [0, 0, 0]
    assert [check("payout", "--arg", "total=11", *flags) for flags in ([], ["--approved"])] == [
        1,
        0,
    ]
    with server.client() as client:
        assert not call(client, "ListWaitingCalls", workspace="acme").calls
        assert all(client.check(KIM, "acme", "mail") for _ in range(2))
    assert check("mail") == 1


def test_apply_tells_of_a_lifted_protection_and_the_history_keeps_it(policies, tmp_path):
    url = apply(f"sqlite:///{tmp_path}/rules.db", policies)
    with Engine(database=url, rules="database") as engine:
        key = call(engine, "CreateApiKey", user="olga", workspace="acme", name="k").key.id
        edit(policies / "catalog.toml", '"/srv/payroll/**"', "")
        ran = run("apply", "--policies", policies, "--database", url, "--yes")
        assert "+ read on file /srv/payroll/**" in ran.out
        assert f"1 key and 0 apps gain access: key {key} of olga" in ran.out
        history = call(engine, "ListHistory", workspace="*")
    assert "the file /srv/payroll/** is protected" in history.entries[0].removed


def test_explain_names_the_approvers_and_the_limit(ask):
    def step(question, about):
        steps = ask(f"explain {question} --json").json["steps"]
        return next(one["message"] for one in steps if one["about"] == about)

    assert step("kim acme payout --arg total=11", "approval").endswith("; olga could give it")
    assert "nobody else in acme" in step("olga acme payout --arg total=11", "approval")
    assert "needs no approval" in step("kim acme payout --arg total=10", "approval")
    assert "2/hour" in step("kim acme mail", "limit")
    assert ask("explain kim acme payout --arg total=10").err == ""


@pytest.mark.parametrize(
    ("question", "cited", "patterns"),
    [
        ("kim acme refund --arg amount=900", "0..500", ["900", "0..900"]),
        ("olga acme read --arg path=/srv/payroll/a", "/srv/**", ["/srv/payroll/a"]),
        ("olga acme read --arg path=/srv", "/srv/**", ["/srv/payroll/**"]),
        ("olga acme read --arg path=/SRV", "{user}", []),
        ("kim acme read --arg path=/home/mina/a", "{user}", ["/home/mina/a"]),
    ],
)
def test_explain_cites_the_near_grant_and_suggests_the_least(ask, question, cited, patterns):
    report = ask(f"explain {question} --json").json
    [step] = (one for one in report["steps"] if one["about"] == "object")
    assert cited in step["lines"][0]["text"]
    lines = [line["text"] for way in report["remedies"] for line in way["lines"]]
    assert [line.split(", ")[4] for line in lines] == patterns


def test_a_permission_for_a_whole_role_is_said_to_affect_others(ask):
    first, second = ask("explain kim acme approve --kind permission --json").json["remedies"]
    assert (first["lines"][0]["text"], first["role_grants"]) == ("g, kim, role:Manager, acme", 1)
    assert second["other_members"] == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "line", "gaining"),
    [
        (
            "objects.csv",
            "0..500",
            "0..900",
            "read and write on amount 500..900 (apart from 500)",
            3,
        ),
        ("catalog.toml", '"/srv/payroll/**"', "", "read on file /srv/payroll/**", 1),
        ("catalog.toml", "2/hour", "3/hour", "calls of mail, by a looser limit", 3),
        ("catalog.toml", "2/hour", "1/minute", "calls of mail, by a looser limit", 3),
        ("catalog.toml", "total = 10", "total = 11", "calls of payout, by a looser limit", 3),
        ("roles.csv", "Manager, *, approve", "Clerk, *, approve", "permission approve", 2),
    ],
)
def test_diff_tells_who_gains(policies, tmp_path, name, old, new, line, gaining):
    edit((draft := refunds.write(tmp_path / "draft")) / name, old, new)
    ran = run("diff", policies, draft)
    assert (ran.code, f"+ {line}" in ran.out) == (1, True)
    assert ran.out.splitlines()[-1].startswith(f"{gaining} member")
    assert f"- {line.replace('looser', 'stricter')}" in run("diff", draft, policies).out


def test_moving_everyones_own_lines_to_a_role_changes_nothing(policies, tmp_path):
    own = "\n".join(f"p, {u}, acme, file, /home/{u}/**, write" for u in ("kim", "mina", "olga"))
    old = refunds.write(tmp_path / "old")
    edit(old / "objects.csv", "p, role:Clerk, *, file, /home/{user}/**, write", own)
    assert run("diff", old, policies).code == 0


def test_who_can_and_matrix(ask):
    assert [m["user"] for m in ask("who-can read acme /home/kim/a --json").json["members"]] == [
        "kim"
    ]
    assert "file /home/mina/** (write)" in ask("who-can read acme").out
    assert ask("who-can read acme /srv --json").json["members"] == []
    assert ask("who-can refund acme 5 --json").json["approval"]["over"] == {"amount": "100"}
    assert ask("who-can approve acme --permission").out.split()[2:] == ["olga", "Manager"]
    matrix = ask("matrix acme --json").json
    assert matrix["conditions"]["mail"] == {"limits": ["2/hour"]}
    assert [len(matrix["objects"][role]) for role in ("Clerk", "Manager")] == [3, 4]


@pytest.fixture
def log(policies, tmp_path):
    """A log with calls over a limit, approved, denied, checked again, and in a dry run."""
    path, database = tmp_path / "decisions.log", f"sqlite:///{tmp_path}/state.db"
    with Engine(policies, database=database, decision_log=path) as engine:
        for _ in range(3):
            engine.check(KIM, "acme", "mail")
        engine.check(KIM, "acme", "mail", recheck=True)
        for verb, total in (("ApproveCall", 20), ("DenyCall", 30)):
            refusal = engine.check(KIM, "acme", "payout", {"total": total}).refusal
            call(engine, verb, id=refusal.approval_id, on_behalf_of={"user": "olga"})
            engine.check(KIM, "acme", "payout", {"total": total})
        for tool, arguments in (
            ("refund", {"amount": 99.5}),
            ("refund", {"amount": 120}),
            ("payout", {"total": 5}),
            ("push", {"force": False}),
            ("push", {"force": True}),
            ("read", {"path": ""}),
        ):
            engine.check(KIM, "acme", tool, arguments, audit_only=True)
        engine.can(KIM, "acme", "use", [("amount", "7", "write")])
    codes = {json.loads(line).get("code") for line in path.read_text().splitlines()}
    assert codes >= {"rate_limited", "approval_required", "approval_denied"}
    return path


def test_replay_finds_no_change_under_the_same_policy_but_each_in_a_draft(ask, policies, log):
    def changes():
        report = ask(f"replay {log} --json").json
        assert not any(report["skipped"].values())
        groups = (one for one in report["groups"] if not one["change"].startswith("still"))
        return sorted((g["change"], c["tool"], c["count"]) for g in groups for c in g["calls"])

    # Only a dry run logs the total that decides whether a payout needs approval.
    assert {change for change, _, _ in changes()} == {"cannot_tell"}
    unknown = changes()
    assert {tool for _, tool, _ in unknown} == {"payout"}
    for old, new, change in (
        ("2/hour", "1/hour", ("newly_refused", "mail", 1)),
        ("2/hour", "3/hour", ("newly_allowed", "mail", 1)),
        ("amount = 100", "amount = 99", ("newly_asks", "refund", 1)),
        ("amount = 100", "amount = 120", ("newly_allowed", "refund", 1)),
    ):
        edit(refunds.write(policies) / "catalog.toml", old, new)
        assert changes() == [*unknown, change]

    edit(refunds.write(policies) / "catalog.toml", ", over = { total = 10 }", "")
    assert changes() == [("newly_asks", "payout", 1)]


def test_replay_of_a_dry_run_shows_what_the_limit_will_refuse(ask, policies, tmp_path):
    with Engine(policies, decision_log=(path := tmp_path / "dry.log")) as engine:
        for _ in range(5):
            engine.check(KIM, "acme", "mail", audit_only=True)
    assert ask(f"replay {path} --json").json["counts"]["newly_refused"] == 3


TESTS = """\
[[tests]]
user = "kim"
workspace = "acme"
tools = ["read", "push", "mail", "refund", "payout"]
calls = [
  { tool = "refund", arguments = { amount = 100.5 }, expect = "approval_required" },
  { tool = "refund", arguments = { amount = 120 }, approved = true, expect = "allowed" },
  { tool = "push", arguments = { force = true }, expect = "object_not_granted" },
  { permission = "use", objects = [{ kind = "amount", object = "501", access = "read" }], expect = "object_not_granted" },
]
"""  # noqa: E501


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("", "", 0, "1 test passed"),
        ("approved = true, ", "", 1, "should be allowed. Refused (approval_required)"),
        ("force = true", "force = false", 1, "push (force = false) should be refused"),
        ('"501"', '"500"', 1, "permission use (amount = 500) should be refused"),
        ('"approval_required"', '"rate_limited"', 1, "depends on earlier calls"),
        ('access = "read"', 'acces = "read"', 1, "objects is not a list of objects"),
    ],
)
def test_expectations(ask, policies, old, new, code, words):
    (policies / "expectations.toml").write_text(TESTS.replace(old, new))
    ran = ask("test")
    assert (ran.code, words in ran.out) == (code, True), ran.out


def test_a_role_that_only_a_grant_names_is_an_error(ask, policies):
    append(policies / "objects.csv", "p, role:Clerck, acme, amount, 5, read")
    ran = ask("validate")
    assert (ran.code, 'did you mean "role:Clerk"?' in ran.out) == (1, True)
