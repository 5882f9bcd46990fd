"""The commands that read policy, on one with groups, objects, expiry and confirmation."""

import csv
import io
import json
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt

from tests.cli.in_process import run
from tests.support import company
from tests.support.policies import append, edit
from tests.support.services import apply

TIA_ENDS = "2999-01-02T09:00:00Z"


@pytest.fixture
def folder(tmp_path):
    return company.write(tmp_path / "company")


@pytest.fixture
def on(folder):
    return lambda command, *more: run(*shlex.split(command), *more, "--policies", folder)


@pytest.fixture(params=["folder", "server"])
def ask(request, folder):
    where = ["--policies", folder]
    if request.param == "server":
        where = ["--server", company.install(request.getfixturevalue("on_files")).address]
    return lambda command: run(*shlex.split(command), *where, "--state", folder)


@pytest.fixture
def diff(folder, tmp_path):
    """Compares the company's policy with `folder`."""
    return lambda *flags: run("diff", company.write(tmp_path / "old"), folder, *flags)


def lines(ran):
    return [" ".join(line.split()) for line in ran.out.splitlines()]


def test_check_takes_groups_nested_arguments_and_a_confirmation(ask):
    for call, answer in {
        "zed acme read --arg path=/projects/x/a": "not_a_member",
        "zed acme read --arg path=/projects/x/a --group contractors": "Allowed",
        """kim acme log --arguments '{"query": {"repo": "acme/api"}}'""": "Allowed",
        """kim acme log --arguments '{"query": {"repo": 7}}'""": 'the repo "7" is not granted',
        """kim acme send --arg from=help@acme.example --arguments '{"to": "a@acme.example"}'""": (
            "Allowed"
        ),
        "kim acme erase --arg path=/projects/a": "confirmation_required",
        "kim acme erase --arg path=/projects/a --confirmed": "Allowed",
    }.items():
        assert answer in ask(f"check {call}").out, call


def test_tools_and_whoami_show_groups_objects_and_ends(ask):
    assert ask("tools zed acme --group contractors").out == "read\nlog\n"
    assert "Objects file /projects/x/** (read)" in lines(ask("whoami zed acme --group contractors"))
    assert {
        "Groups ops",
        f"Ends group:ops at {TIA_ENDS}",
        "Tools read, move, erase (confirm), log, fetch, send",
    } <= set(lines(ask("whoami tia acme")))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("check kim acme log --arguments [1]", "takes a JSON object"),
        ("check kim acme log --arguments {a:1}", "Expecting property name"),
        ("""check kim acme log --arguments '{"a": 1, "a": 2}'""", "duplicate key"),
        ("""explain kim acme log --arguments '{"a": NaN}'""", "NaN"),
        (f"""explain kim acme log --arguments '{{"a": {"[" * 60}{"]" * 60}}}'""", "JSON object"),
        ("""check kim acme log --arg a=1 --arguments '{"a": 2}'""", 'give "a"'),
        ("tools kim acme --group group:ops", 'may not start with "group:"'),
        ("whoami kim acme --group ops --app x", "only its owner's stored groups"),
        ("who-can read acme projects/x", "not an absolute path"),
        ("who-can read acme /a --object-kind fiel", 'did you mean "file"?'),
        ("who-can read acme --object-kind file", "needs a VALUE"),
    ],
)
def test_a_mistake_in_a_command_exits_2_with_its_cause(on, command, words):
    ran = on(command)
    assert (ran.code, ran.out) == (2, "") and words in ran.err


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("kim acme read --arg path=/projects/a", "read the file /projects/a (through group:ops)"),
        ("zed acme log --group contractors", "Reader (through the asserted group:contractors)"),
        ("zed acme log --group contracters", 'did you mean "contractors"?'),
        ("tia acme log", f"tia holds group:ops until {TIA_ENDS}"),
        ("lee acme log", "lee held role:Staff until 2020-01-02T00:00:00Z\n       roles.csv:12"),
        ("kim acme log", """--arguments '{"query": {"repo": "REPO"}}'"""),
        ("kim acme read --arg path=/projects/../a", "which is not an absolute path"),
        ("kim acme shell", "no   shell is disabled for everyone: INC-42"),
        ("kim acme erase --arg path=/projects/a", "no   the person has not confirmed"),
        ("kim acme erase --arg path=/projects/a --confirmed", "yes  the person has confirmed"),
        ("zed acme fetch --group contractors", "affects everyone in 1 group"),
        ("zed acme fetch --group contractors", "add:\n  roles.csv  g, zed, role:Staff, acme"),
    ],
)
def test_explain_words_each_step(on, call, words):
    assert words in on(f"explain {call}").out


def test_explain_cites_a_row_of_the_table_of_objects(folder, tmp_path):
    url = apply(f"sqlite:///{tmp_path}/rules.db", folder)
    call = "explain", "olga", "acme", "read", "--arg", "path=/a", "--database", url, "--json"
    step = run(*call).json["steps"][-1]
    [cited] = step["lines"]
    assert (step["about"], cited["text"]) == ("object", "p, olga, acme, file, *, write")
    assert "object" in cited["source"] and not cited["source"].endswith(".csv")


def test_explain_names_nested_arguments_that_it_did_not_check(on):
    mail = company.MAIL | {"files": [{"path": "/projects/a", "also": "/etc/passwd"}]}
    ran = on("explain kim acme send --arguments", json.dumps(mail))
    assert ran.code == 0
    assert [line.split('"')[1] for line in ran.err.splitlines()] == ["body", "files[].also"]


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("/a/b c.txt", "/a/b c.txt"),
        ("/a/b/", "/a/b"),
        ("/a/b,c", '"/a/b,c"'),
        ("/a/b #1/c", "/a/b #1/c"),
        ('/a/"b"', '"/a/""b"""'),
        ("/a/b(", "/a/b("),
        ("/a/*.txt", "/a/**"),
        ("/a/b\u00a0c", "/a/**"),
        ("/a/" + "b" * 300, "/a/**"),
        ("/a*b", None),
    ],
)
def test_a_remedy_is_the_narrowest_line_that_a_file_can_hold(on, folder, path, pattern):
    call = "explain kim acme read --json --arg", f"path={path}"
    ways = on(*call).json["remedies"]
    if pattern is None:
        assert ways == []
        return
    [line] = ways[0]["lines"]
    assert line == {"file": "objects.csv", "text": f"p, kim, acme, file, {pattern}, read"}
    assert ways[0]["wide_patterns"] == [pattern] * ("*" in pattern)
    append(folder / line["file"], line["text"])
    assert on(*call).code == 0


def test_who_can_lists_groups_and_people_with_their_groups_and_ends(on):
    assert lines(on("who-can erase acme /projects/a")) == [
        "USER ROLES THROUGH UNTIL OBJECTS",
        "group:ops Staff - - file /projects/a (write)",
        "kim Staff group:ops - file /projects/a (write)",
        "olga Owner - - file /projects/a (write)",
        f"tia Staff group:ops {TIA_ENDS} file /projects/a (write)",
        "The person must confirm each call.",
    ]
    report = on("who-can send acme a@acme.example --object-kind recipient --json").json
    assert [(m["user"], m["until"]) for m in report["members"]] == [
        ("kim", None),
        ("tia", TIA_ENDS),
    ]
    assert [group["group"] for group in report["groups"]] == ["ops"]
    assert on("who-can shell acme")[:2] == (1, "Nobody, since shell is disabled: INC-42\n")


def test_who_can_lists_those_who_hold_the_grant_and_can_get_the_role_from_a_group(on, folder):
    append(folder / "objects.csv", "p, group:finance, acme, file, /payroll/**, read")
    assert lines(on("who-can read acme /payroll/may"))[-4:] == [
        "Only together with another role or group:",
        "USER ROLES OBJECTS",
        "group:finance none file /payroll/may (read)",
        "lee none file /payroll/may (read)",
    ]


def test_matrix_notes_what_is_disabled_or_confirmed_as_text(on, folder):
    assert {"shell - - - disabled: INC-42", "erase yes yes - confirm"} <= set(lines(on("matrix")))
    report = on("matrix --json").json
    assert (report["confirm"], report["tools"]["shell"]) == (["erase"], [])
    assert report["disabled"] == [{"kind": "tool", "name": "shell", "reason": "INC-42"}]
    edit(folder / "catalog.toml", "INC-42", "=1;=2, 3")
    append(folder / "roles.csv", "p, role:group:ops, *, files:read")
    header, *rows = csv.reader(io.StringIO(on("matrix --csv").out))
    assert ["shell", "no", "no", "no", "no", "disabled: =1;'=2, 3"] in rows
    assert rows[0][header.index("group:ops")] == "yes"


def test_a_change_to_a_group_shows_as_the_group_and_its_people(diff, folder):
    edit(folder / "objects.csv", "ops, acme, repo, acme/*, read", "ops, acme, repo, acme/*, write")
    assert diff().out.splitlines() == [
        "Objects",
        "  1 member and 1 group of acme (Staff): group:ops, kim",
        "    + write on repo acme/*",
        f"  tia in acme (Staff), until {TIA_ENDS}",
        "    + write on repo acme/*",
        "",
        "2 members and 1 group gain access, 0 members lose access.",
    ]
    first = diff("--json").json["objects"][0]
    assert (first["people"][0]["user"], first["groups"][0]["group"]) == ("kim", "ops")


@pytest.mark.parametrize(
    ("name", "line", "heading", "change"),
    [
        (
            "roles.csv",
            "p, role:Reader, *, web:fetch",
            "group:contractors in acme (Reader)",
            "fetch",
        ),
        (
            "objects.csv",
            "p, group:finance, acme, file, /pay/**, read",
            "group:finance in acme (no role), only together with another role or group",
            "read on file /pay/**",
        ),
        (
            "addresses.csv",
            "p, zed, acme, *, read",
            "zed in acme (no role), only together with another role or group",
            "read on *",
        ),
        (
            "roles.csv",
            "g, tia, role:Reader, acme",
            f"tia in acme (no role → Reader), from {TIA_ENDS}",
            "log, read, resource file:///{+path}",
        ),
    ],
)
def test_a_gain_that_no_stored_member_has_today_is_shown(diff, folder, name, line, heading, change):
    append(folder / name, line)
    ran = diff()
    assert (ran.code, lines(ran)[1:3]) == (1, [heading, f"+ {change}"])
    report = diff("--json").json
    assert not any(item["people"] for key in ("tools", "addresses") for item in report[key])


@pytest.mark.parametrize(
    ("line", "now", "summary"),
    [
        ("g2, tia, group:ops, acme, 2999-06-01", "until 2999-06-01T00:00:00Z", "1 member gains"),
        ("g2, tia, group:ops, acme, 2998-06-01", "until 2998-06-01T00:00:00Z", "1 loses"),
        ("g, tia, group:ops, acme", "with no end", "1 member gains"),
    ],
)
def test_a_date_that_moves_or_goes_is_a_difference(diff, folder, line, now, summary):
    edit(folder / "roles.csv", f"g2, tia, group:ops, acme, {TIA_ENDS}", line)
    ran = diff()
    assert lines(ran)[-5:-2] == [
        "group:ops of tia in acme",
        f"was: until {TIA_ENDS}",
        f"now: {now}",
    ]
    assert ran.code == 1 and summary in lines(ran)[-1]
    report = diff("--json").json
    assert report["tools"] == [] and report["later"]["tools"] and report["end_dates"]


def test_removing_a_line_that_has_ended_is_no_difference(diff, folder):
    edit(folder / "roles.csv", "g2, lee, role:Staff, acme, 2020-01-02\n", "")
    assert diff().code == 0


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            '"bcc?" = "recipient:write", ',
            "",
            "now: requires mail:send; checks write on from, write",
        ),
        ("confirm = true", "", "was: requires files:write; checks write on file path; asks"),
        ('disabled = "INC-42"', "", "+ shell"),
        ('recipient = "address"', 'recipient = "address"\nteam = "name"', "new: of type name"),
    ],
)
def test_a_change_to_the_catalog_is_shown(diff, folder, old, new, words):
    edit(folder / "catalog.toml", old, new)
    ran = diff()
    assert ran.code == 1 and words in ran.out and "the catalog changes" in ran.out


def test_turning_groups_on_takes_the_role_from_a_user_of_that_name(policies, tmp_path):
    append(policies / "roles.csv", "g, group:ops, role:Billing, acme")
    old = shutil.copytree(policies, tmp_path / "old")
    (policies / "catalog.toml").write_text("groups = true\n" + (old / "catalog.toml").read_text())
    report = run("diff", old, policies, "--json").json
    gain, loss = report["tools"]
    assert (gain["groups"][0]["group"], loss["people"][0]["user"]) == ("ops", "group:ops")
    assert report["groups"] == {"before": False, "after": True}


def test_reasons_patterns_and_groups_stay_text_in_markdown(diff, folder):
    edit(folder / "catalog.toml", "INC-42", "<b>[a](http://b)")
    append(folder / "objects.csv", "p, group:__x__, acme, file, /<i>/**, read")
    spans = [
        s for block in MarkdownIt().parse(diff("--markdown").out) for s in block.children or ()
    ]
    code = {span.content for span in spans if span.type == "code_inline"}
    assert {"<b>[a](http://b)", "group:__x__", "/<i>/**"} <= code
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
