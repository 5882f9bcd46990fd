import pytest
from markdown_it import MarkdownIt

from tests.cli.in_process import run
from tests.support.policies import append, copy_shipped, edit


@pytest.fixture
def old(tmp_path):
    return copy_shipped(tmp_path / "old")


def test_an_edit_that_changes_no_access_is_no_difference(old, policies):
    append(policies / "roles.csv", "# a note", "g, mina, role:Viewer, acme")
    assert run("diff", old, policies)[:2] == (0, "No one's access changes.\n")


def test_diff_names_who_gains_and_who_loses(old, policies):
    edit(policies / "roles.csv", "g, vera, role:Viewer", "g, vera, role:Triage")
    edit(
        policies / "addresses.csv", "mina, acme, support@acme.example, write", "mina, acme, *, read"
    )
    ran = run("diff", old, policies)
    assert ran.code == 1
    assert ran.out.splitlines() == [
        "Tools",
        "  vera in acme (Viewer → Triage)",
        "    + archiveThread, createDraft, labelThread",
        "",
        "Addresses",
        "  mina in acme (Member)",
        "    + read on * (apart from sales@acme.example, support@acme.example)",
        "    - write on support@acme.example",
        "",
        "2 members gain access, 1 loses access.",
    ]


@pytest.mark.parametrize("workspaces", [1, 500])
def test_a_change_to_a_role_with_5000_members_reads_in_a_few_lines(old, policies, workspaces):
    members = [f"g, u{n}, role:Developer, w{n % workspaces}" for n in range(5000)]
    edit(old / "roles.csv", "g, devi, role:Developer, acme", "\n".join(members))
    (policies / "roles.csv").write_text((old / "roles.csv").read_text())
    append(policies / "roles.csv", "p, role:Developer, *, audit:read")
    text = run("diff", old, policies).out
    assert len(text.splitlines()) == 5 and len(text) < 250
    assert "5,000 members of" in text and "+ readAuditLog" in text
    [group] = run("diff", old, policies, "--json").json["tools"]
    assert (group["gained"]["tools"], len(group["people"])) == (["readAuditLog"], 5000)


def test_a_long_diff_shows_gains_first_and_says_what_it_left_out(old, policies):
    for folder in (old, policies):
        append(folder / "roles.csv", *(f"g, u{n}, role:Viewer, acme" for n in range(40)))
    append(old / "addresses.csv", *(f"p, u{n}, acme, u{n}@a.example, read" for n in range(40)))
    append(policies / "addresses.csv", "p, vera, acme, *, write")
    text = run("diff", old, policies).out
    assert text.splitlines()[1] == "  vera in acme (Viewer)"
    assert "and 11 more changes, which --all shows" in text
    assert run("diff", old, policies, "--all").out.count("- read on u") == 40


def test_a_tool_that_stops_checking_its_address_is_shown(old, policies):
    bound = 'requires = ["emails:send"]\naddresses = { from = "write" }'
    edit(policies / "catalog.toml", bound, 'requires = ["emails:send"]')
    ran = run("diff", old, policies)
    assert ran.code == 1 and "now: requires emails:send; checks no address" in ran.out
    [change] = run("diff", old, policies, "--json").json["catalog"]
    assert (change["name"], change["after"]["addresses"]) == ("sendEmail", {})


def test_a_tool_made_public_is_a_gain_for_non_members(old, policies):
    edit(policies / "catalog.toml", 'requires = ["audit:read"]', "public = true")
    assert "anyone who is not a member\n    + readAuditLog" in run("diff", old, policies).out


@pytest.mark.parametrize("name", ["[a](http://b)", "`<img src=x>`", "a``b", "__x__", "@org/team"])
def test_names_stay_text_in_markdown(old, policies, name):
    append(policies / "roles.csv", f"g, {name}, role:Billing, {name}")
    blocks = MarkdownIt().parse(run("diff", old, policies, "--markdown").out)
    spans = [span for block in blocks for span in block.children or ()]
    assert [span.type for span in spans if span.content == name] == ["code_inline"] * 2
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}


def test_an_invalid_side_is_named_and_is_not_a_difference(old, policies):
    append(policies / "roles.csv", "g, ana, Viewer, acme")
    ran = run("diff", old, policies)
    assert (ran.code, ran.out) == (2, "")
    assert "lacks the prefix" in ran.err and "NEW is invalid" in ran.err
    assert "an argument is empty" in run("diff", "", policies).err
