"""validate, init, explain, test, who-can and matrix."""

import csv
import io
import pty
import shlex
import subprocess
from xml.etree import ElementTree

import pytest

from rolegate.store.shipped import SHIPPED
from tests.cli.in_process import run
from tests.support.policies import VIEWER_REFUSAL, append, edit
from tests.support.processes import ROLEGATE, clean_env, rolegate


def on_shipped(*arguments):
    return run(*arguments, ROLEGATE_POLICIES=SHIPPED)


@pytest.fixture
def starter(tmp_path):
    assert run("init", tmp_path / "new" / "policy", "--example", "mail").code == 0
    return tmp_path / "new" / "policy"


def test_init_writes_a_small_policy_and_prints_commands_that_work_on_it(tmp_path):
    folder = tmp_path / "my policy"
    printed = run("init", folder).out.splitlines()[2:]
    assert sorted(file.name for file in folder.iterdir()) == [
        "catalog.toml",
        "expectations.toml",
        "roles.csv",
    ]
    check, explain, validate, test, serve = (shlex.split(line)[1:] for line in printed)
    assert run(*check).code == 0
    assert run(*explain).code == 1
    assert run(*validate)[:2] == (0, "Valid: 7 rules, 3 tools\n")
    assert run(*test)[:2] == (0, "3 tests passed\n")
    assert serve == ["serve", "--policies", str(folder)]


def test_the_mail_example_is_the_shipped_policy_and_passes_its_tests(starter):
    names = ["addresses.csv", "catalog.toml", "expectations.toml", "roles.csv"]
    written = {file.name: file.read_bytes() for file in starter.iterdir()}
    assert written == {name: (SHIPPED / name).read_bytes() for name in names}
    assert run("validate", "--policies", starter, "--json").json["problems"] == []
    assert run("test", "--policies", starter)[:2] == (0, "10 tests passed\n")


def test_init_writes_nothing_if_one_of_its_files_is_there(tmp_path):
    (tmp_path / "roles.csv").write_text("ours")
    ran = run("init", tmp_path)
    assert ran.code == 2 and "already has roles.csv" in ran.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"roles.csv": "ours"}


def test_validate_shows_each_error_with_its_place_text_and_fix(policies):
    (policies / "addresses.csv").write_text("Addresses\np, olga, acme, *, read\np, olga, acme\n")
    ran = run("validate", ROLEGATE_POLICIES=policies)
    assert ran.code == 1
    assert ran.out.startswith("addresses.csv:3: a cell is missing: there are 3, not 5; write it as")
    assert "\n    p, olga, acme\n" in ran.out
    assert ran.out.endswith("Invalid: 1 error, 1 warning\n")
    report = run("validate", "--policies", policies, "--json").json
    assert not report["valid"]
    assert [(p["line"], p["warning"]) for p in report["problems"]] == [(3, False), (1, True)]


def test_a_warning_alone_is_valid(policies):
    append(policies / "addresses.csv", "p, zed, acme, *, read")
    ran = run("validate", "--policies", policies)
    assert ran.code == 0 and "warning" in ran.out


def test_output_is_coloured_on_a_terminal_and_plain_in_a_pipe(policies):
    append(policies / "roles.csv", "g, [red]\x1b]0;title\x07, role:Viewer, acme")
    command = [*ROLEGATE, "validate", "--policies", policies]
    env = clean_env(TERM="xterm")
    for name in ("NO_COLOR", "FORCE_COLOR"):
        env.pop(name, None)
    assert b"\x1b" not in subprocess.run(command, env=env, capture_output=True).stdout
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(command, env=env, stdout=terminal)
        shown = screen.read(4096)
    assert b"\x1b[31m" in shown and b"[red]\\x1b]0;title\\x07" in shown


def test_a_report_is_utf8_whatever_the_code_page_of_its_pipe(starter, policies):
    append(policies / "roles.csv", "g, Тазо, role:Viewer, acme")
    ran = rolegate("diff", starter, policies, PYTHONIOENCODING="cp1252")
    assert ran.returncode == 1 and "Тазо in acme (no role → Viewer)" in ran.stdout


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("validate --policies /no/such/folder", "there is no policy folder"),
        ("test --policies /no/such/folder", "there is no policy folder"),
        ("validate --database=", "--database is empty"),
        ("explain role:Owner acme sendEmail", 'may not start with "role:"'),
        ("explain vera * sendEmail", 'holds a "*"'),
        ("explain vera acme sendEmail --arg from", "NAME=VALUE"),
        ("who-can sendMail acme", 'did you mean "sendEmail"?'),
        ("who-can sendEmail acne", 'did you mean "acme"?'),
        ("who-can sendEmail acme *@acme.example", "not exactly one address"),
        ("matrix acne", 'did you mean "acme"?'),
        ("matrix --csv --json", "not both"),
    ],
)
def test_a_mistake_in_a_command_exits_2_with_its_cause(command, words):
    ran = on_shipped(*command.split())
    assert (ran.code, ran.out) == (2, "") and words in ran.err


@pytest.mark.parametrize("command", ["explain vera acme whoAmI", "who-can whoAmI acme", "matrix"])
def test_an_invalid_folder_gets_no_answer(policies, command):
    append(policies / "roles.csv", "g, ana role:Viewer, acme")
    ran = run(*command.split(), "--policies", policies)
    assert (ran.code, ran.out) == (2, "") and "a cell is missing" in ran.err


def test_explain_says_which_arguments_it_did_not_check():
    arguments = "--arg", "from=support@acme.example", "--arg", "to=ceo@acme.example"
    ran = on_shipped("explain", "mina", "acme", "sendEmail", *arguments)
    assert ran.code == 0 and '"to" was not checked' in ran.err and '"from"' not in ran.err


def test_explain_cites_the_file_and_line_of_every_step(policies):
    call = ("adam", "globex", "listThreads", "--arg", "mailbox=a@b.example")
    ran = run("explain", *call, "--policies", policies, "--json")
    cited = [line for step in ran.json["steps"] for line in step["lines"]]
    assert (ran.code, ran.json["allowed"]) == (0, True)
    assert [line["text"] for line in cited] == [
        "[tools.listThreads]",
        "g, adam, role:Admin, globex",
        "g, role:Admin, role:Member, *",
        "g, role:Member, role:Viewer, *",
        "p, role:Viewer, *, emails:read",
        "p, adam, globex, *, write",
    ]
    text = run("explain", *call, "--policies", policies).out
    for line in cited:
        assert (policies / line["source"]).read_text().split("\n")[line["line"] - 1] == line["text"]
        assert f"{line['source']}:{line['line']}  {line['text']}" in text


def test_the_lines_that_explain_offers_allow_the_call(policies):
    call = ("explain", "vera", "acme", "sendEmail", "--arg", "from=ceo@acme.example")
    ran = on_shipped(*call)
    assert ran.code == 1 and VIEWER_REFUSAL in ran.out
    assert "p, role:Viewer, acme, emails:send" in ran.out and "affects 2 other members" in ran.out
    lines = on_shipped(*call, "--json").json["remedies"][0]["lines"]
    assert lines[0]["text"] == "g, vera, role:Member, acme"
    for line in lines:
        append(policies / line["file"], line["text"])
    assert run(*call, "--policies", policies).code == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("mina acme sendEmail", "--arg from=ADDRESS"),
        ("mina acme sendEmail --arg from=sales@acme.example", "mina may only read sales@"),
        ("mina acme sendEmail --arg from=support@acme.example --arg from=x", '"x" is not exactly'),
        ("mina acme getThread --scope emails:send", "no line can give that"),
        ("vera acme sendEmail", "other members.\n\nThe call must name its address"),
        ("vera acme sendEmail --arg from=x", "must give exactly one address"),
        ("mina acme sendemail", 'did you mean "sendEmail"?'),
        ("Mina acme getThread", 'did you mean "mina"?'),
        ("mina acne getThread", 'did you mean "acme"?'),
        ("mina acme getThread --kind prompt", 'no prompt "getThread"'),
    ],
)
def test_explain_says_what_is_wrong_with_the_call_itself(call, words):
    ran = on_shipped("explain", *call.split())
    assert ran.code == 1 and words in ran.out


def test_the_shipped_policy_meets_its_expectations():
    ran = on_shipped("test", "--json")
    assert (ran.code, ran.json["passed"]) == (0, True) and ran.json["tests"]


def test_a_failure_names_the_line_that_gave_too_much_also_in_junit(starter):
    edit(starter / "expectations.toml", "a Developer reads no mail", "<b>&\\uffff")
    append(starter / "roles.csv", "p, role:Developer, *, audit:read")
    report = starter / "reports" / "junit.xml"
    ran = run("test", "--policies", starter, "--junit", report)
    assert ran.code == 1 and ran.out.endswith("9 tests passed, 1 failed\n")
    suite = ElementTree.parse(report).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("10", "1", "0")
    [case] = suite.findall("testcase[failure]")
    assert case.get("name") == "<b>&\\uffff"
    for text in (ran.out, case.find("failure").text):
        assert "readAuditLog is not listed here, but is allowed" in text
        assert "p, role:Developer, *, audit:read" in text


def test_a_folder_without_expectations_does_not_pass(policies, tmp_path):
    ran = run("test", "--policies", policies, "--junit", tmp_path / "junit.xml")
    assert ran.code == 1 and "expectations.toml: the file is missing" in ran.out
    assert "missing" in ElementTree.parse(tmp_path / "junit.xml").find(".//error").text


def test_who_can_lists_members_with_the_addresses_that_the_tool_could_use():
    assert on_shipped("who-can", "sendEmail", "acme").out.splitlines() == [
        "USER  ROLES   ADDRESSES",
        "mina  Member  support@acme.example (write)",
        "olga  Owner   *@acme.example (write)",
    ]


@pytest.mark.parametrize(
    ("tool", "address", "users"),
    [
        ("sendEmail", "Sales@acme.example", ["olga"]),
        ("listThreads", "sales@acme.example", ["mina", "olga"]),
        ("getThread", "sales@acme.example", ["mina", "olga"]),
        ("sendEmail", "help@globex.example", []),
    ],
)
def test_who_can_narrows_to_an_address(tool, address, users):
    ran = on_shipped("who-can", tool, "acme", address, "--json")
    assert [member["user"] for member in ran.json["members"]] == users
    assert ran.code == (0 if users else 1)


def test_who_can_says_that_a_public_tool_is_open_to_non_members():
    assert "non-members have it too" in on_shipped("who-can", "whoAmI", "acme").out


def test_matrix_shows_shared_roles_and_points_to_workspaces_with_their_own():
    ran = on_shipped("matrix")
    table = {line.split()[0]: line.split()[1:] for line in ran.out.splitlines()}
    assert table["TOOL"][:3] == ["Owner", "Admin", "Member"] and "Triage" not in table["TOOL"]
    assert table["sendEmail"] == ["yes", "yes", "yes", "-", "-", "-"]
    assert "acme" in ran.err
    assert "Triage" in on_shipped("matrix", "acme", "--json").json["tools"]["createDraft"]


def test_matrix_csv_keeps_names_as_text_in_a_spreadsheet(policies):
    odd = ["=SUM(1)", "+1", "-x", "@x", "007", "TRUE", "March1"]
    roles = [*odd, "a;=1", "Büro"]
    append(policies / "roles.csv", *(f"p, role:{role}, *, audit:read" for role in roles))
    append(policies / "catalog.toml", '[tools."=cmd|x"]', "public = true")
    text = run("matrix", "--csv", "--policies", policies).out
    assert text.startswith("\ufefftool,")
    header, *rows = csv.reader(io.StringIO(text))
    assert {*(f"'{role}" for role in odd), "a;'=1", "Büro", "Owner"} <= set(header)
    assert rows[-1] == ["'=cmd|x"] + ["yes"] * (len(header) - 1)
