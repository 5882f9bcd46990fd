import os
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolegate.model import limits
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy, errors_in
from rolegate.store.files.folder import POLICY_FILES, Folder, read_folder
from rolegate.store.shipped import SHIPPED
from tests.support.policies import append, copy_shipped, edit
from tests.support.small_policies import rules_of
from tests.support.soak import sliced_examples

CLEAN = read_folder(SHIPPED)

SAVED_AS = {
    "a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def problems(folder):
    return [str(problem) for problem in read_folder(folder).problems]


def test_the_shipped_policy_has_no_error_and_no_warning():
    assert CLEAN.problems == []


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_give_the_same_policy_however_they_are_saved(policies, form):
    for name in POLICY_FILES:
        (policies / name).write_bytes(SAVED_AS[form](CLEAN.texts[name]))
    folder = read_folder(policies)
    assert (folder.catalog, folder.rules, folder.problems) == (CLEAN.catalog, CLEAN.rules, [])


def test_a_legacy_code_page_is_an_error_at_its_line(policies):
    (policies / "roles.csv").write_bytes("\r\ng, josé, role:Owner, acme\r\n".encode("cp1252"))
    folder = read_folder(policies)
    [problem] = folder.problems
    assert (problem.source, problem.line) == ("roles.csv", 2)
    assert problem.text == r"g, jos\xe9, role:Owner, acme"
    assert "legacy code page" in problem.message and "UTF-8" in problem.fix
    assert "roles.csv" not in folder.texts


def test_utf16_that_is_cut_short_is_an_error_at_its_line(policies):
    (policies / "addresses.csv").write_bytes("# a\r\n# b\r\n# c".encode("utf-16")[:-1])
    assert [problem.line for problem in read_folder(policies).problems] == [3]


def test_every_error_in_every_file_is_reported_at_once(policies):
    edit(policies / "catalog.toml", 'requires = ["audit:read"]', 'requires = ["audit:raed"]')
    (policies / "roles.csv").write_text(
        "p, role:Viewer, *, emails:read\ng, ana role:Viewer, acme\ng, bo, role:Veiwer, acme\n"
        "p, role:Viewer, *, email:send\n"
    )
    (policies / "addresses.csv").write_text("p, bo, acme, *acme.example, write\n")
    found = read_folder(policies).problems
    assert [(problem.source, problem.text) for problem in errors_in(found)] == [
        ("addresses.csv", "p, bo, acme, *acme.example, write"),
        ("catalog.toml", 'requires = ["audit:raed"]'),
        ("roles.csv", "g, ana role:Viewer, acme"),
        ("roles.csv", "g, bo, role:Veiwer, acme"),
        ("roles.csv", "p, role:Viewer, *, email:send"),
    ]
    assert all(problem.line and problem.fix for problem in found)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("g, ana, role:Veiwer, acme", 'unknown role "role:Veiwer"; did you mean "role:Viewer"?'),
        ("g, ana, role:viewer, acme", 'did you mean "role:Viewer"?'),
        ("g, ana, role:Traige, acme", 'did you mean "role:Triage"?'),
        ("g, role:Billing, role:VIEWER, *", 'did you mean "role:Viewer"?'),
        ("g, ana, role:Zzz, acme", "define it: p, role:Zzz, acme, PERMISSION"),
        ("p, role:viewer, *, emails:send", 'only in case; did you mean "role:Viewer"?'),
        ("p, role:owner, acme, emails:send", 'only in case; did you mean "role:Owner"?'),
        ("p, role:Viewer, *, email:send", 'did you mean "emails:send"?'),
        ("p, role:Viewer, *, Emails:Send", 'did you mean "emails:send"?'),
        ("g, role:Viewer, role:Triage, acme", "roles include each other in a cycle"),
    ],
)
def test_a_rule_that_names_something_wrongly_is_an_error(policies, line, words):
    append(policies / "roles.csv", line)
    folder = read_folder(policies)
    assert [p for p in errors_in(folder.problems) if p.text == line and words in str(p)]
    with pytest.raises(InvalidPolicy):
        folder.policy()


def test_one_misspelling_in_many_workspaces_gets_its_suggestion_every_time(policies):
    append(policies / "roles.csv", *(f"g, ana, role:Veiwer, w{n}" for n in range(500)))
    assert [p.fix for p in read_folder(policies).problems] == ['did you mean "role:Viewer"?'] * 500


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("addresses.csv", "p, vera, globex, *, read", '"vera" is not a member of "globex"'),
        ("roles.csv", "g, Vera, role:Viewer, acme", '"Vera" differs from "vera" only in case'),
        ("roles.csv", "g, vera, role:Viewer, ACME", '"ACME" differs from "acme" only in case'),
        ("roles.csv", "g, ｖera, role:Viewer, acme", "how its letters are encoded"),
        ("roles.csv", "g, “ana”, role:Viewer, acme", "quotation mark"),
        ("roles.csv", "g, 1.08E+20, role:Viewer, acme", "spreadsheet rounded"),
        ("roles.csv", "g, josÃ©, role:Viewer, acme", "wrong encoding"),
        ("roles.csv", "g, ana, role:Viewer, acme // new", "a comment starts with"),
        ("roles.csv", "g, Triage, role:Billing, acme", 'write "role:Triage"'),
        ("roles.csv", "p, role:Veiwer, *, rules:read", 'did you mean "role:Viewer"?'),
        ("roles.csv", "g, ana, role:Triage, globex", "only other workspaces give it permissions"),
    ],
)
def test_a_likely_mistake_is_a_warning_that_leaves_the_policy_valid(policies, name, line, words):
    append(policies / name, line)
    folder = read_folder(policies)
    [problem] = folder.problems
    assert (problem.warning, problem.source, problem.text) == (True, name, line)
    assert words in str(problem)
    assert folder.policy().member("vera", "acme")


def test_a_broken_line_brings_no_advice_to_remove_the_lines_that_rest_on_it(policies):
    edit(policies / "roles.csv", "g, mina, role:Member", "g, mina role:Member")
    [problem] = problems(policies)
    assert "a cell is missing" in problem


def test_a_tool_that_no_role_reaches_is_a_warning(policies):
    edit(policies / "roles.csv", "p, role:Owner, *, *", "g, role:Owner, role:Admin, *")
    [problem] = read_folder(policies).problems
    assert (problem.warning, problem.text) == (True, "[tools.deleteMailbox]")
    assert problem.fix == 'grant "workspace:delete" to a role'
    append(policies / "roles.csv", "p, role:Triage, acme, workspace:delete")
    assert problems(policies) == []


def test_an_emptied_address_file_is_a_warning(policies):
    (policies / "addresses.csv").write_text("")
    [problem] = read_folder(policies).problems
    assert (problem.warning, problem.source) == (True, "addresses.csv")
    assert 'nobody can use "listThreads", "searchEmails", "sendEmail" and 6 more' in problem.message


def test_a_file_in_place_of_the_folder_is_called_a_file(policies):
    with pytest.raises(Error, match="is a file, not a policy folder"):
        read_folder(policies / "roles.csv")


def test_a_missing_folder_says_how_to_make_one(tmp_path):
    with pytest.raises(Error, match="rolegate init"):
        read_folder(tmp_path / "nowhere")


def test_a_missing_file_is_the_only_problem_reported(policies):
    (policies / "roles.csv").unlink()
    assert problems(policies) == [f"roles.csv: the file is missing; create it in {policies}"]


def test_a_pipe_in_place_of_a_file_is_refused_without_waiting(policies):
    (policies / "addresses.csv").unlink()
    os.mkfifo(policies / "addresses.csv")
    assert "this is not a file" in problems(policies)[0]


def test_a_file_over_the_limit_is_refused_unread(policies):
    os.truncate(policies / "addresses.csv", limits.FILE_BYTES + 1)
    assert "over the limit of 256 MiB" in problems(policies)[0]


def test_a_copy_of_a_model_may_differ_only_in_comments(policies):
    model = (SHIPPED / "roles.conf").read_text()
    (policies / "roles.conf").write_text("# ours\n" + model)
    assert problems(policies) == []
    (policies / "roles.conf").write_text(model.replace("&&", "||"))
    assert "differs from the shipped Casbin model" in problems(policies)[0]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("any-bytes")


@sliced_examples(200)
@given(
    name=st.sampled_from(POLICY_FILES),
    start=st.sampled_from([b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]),
    noise=st.binary(max_size=20) | st.text("[]{}=.\"',;#\n\r\\ pg0", max_size=8).map(str.encode),
    at=st.integers(0, 4000),
    cut=st.sampled_from([0, 1, 10, 10_000]),
)
def test_any_bytes_give_a_policy_or_a_located_error(scratch, name, start, noise, at, cut):
    clean = CLEAN.texts[name].encode()
    at %= len(clean)
    content = start + clean[:at] + noise + clean[at + cut :]
    (copy_shipped(scratch) / name).write_bytes(content)
    folder = read_folder(scratch)
    for problem in folder.problems:
        assert problem.source in POLICY_FILES and problem.fix
        assert problem.line or problem.message.startswith(("the catalog has no", "no address is"))
        assert (str(problem) + problem.text).isprintable()
    if not errors_in(folder.problems):
        assert rules_of(folder.policy()) == set(folder.rules)


def test_a_typo_in_a_roles_only_line_is_one_error_and_not_one_for_each_member(policies):
    lines = ["p, role:Audit, *, audit:raed", "g, role:Lead, role:Audit, *"]
    append(policies / "roles.csv", *lines, "g, zoe, role:Audit, acme", "g, eve, role:Audit, globex")
    assert [(p.line, p.message) for p in read_folder(policies).problems] == [
        (51, 'unknown permission "audit:raed"')
    ]


LINES = [
    *CLEAN.texts["roles.csv"].splitlines()[-12:],
    *CLEAN.texts["addresses.csv"].splitlines()[-4:],
    *("G;Vera;role:Viewer;acme", "g,vera,role:Viewer,acme", "g, zoe, role:Triage, globex"),
    *("p, role:Triage, *, rules:read", "p, role:viewer, acme, rules:read", "p, role:New, *, nope"),
    *("g, role:Viewer, role:Owner, acme", "A title", "vera, acme", "g, zoe role:Owner, acme", ""),
]


@sliced_examples(40)
@given(st.integers(0, 2**32))
def test_a_folder_that_is_edited_step_by_step_reads_like_a_new_one(seed):
    def contents(folder):
        parsed = folder.parsed()
        rules = rules_of(folder.compiled)
        return folder.is_valid(), rules, parsed.rules, sorted(map(str, parsed.problems))

    random, texts = Random(seed), dict(CLEAN.texts)
    folder, _ = Folder().edited(texts, [])
    for _ in range(8):
        name = random.choice(["roles.csv", "roles.csv", "addresses.csv"])
        lines = texts[name].split("\n")
        for _ in range(random.randint(1, 2)):
            at = random.choice([0, len(lines), random.randrange(len(lines) + 1)])
            lines[at : at + random.randint(0, 2)] = random.sample(LINES, random.randint(0, 2))
        texts = texts | {name: "\n".join(lines)}
        folder, _ = folder.edited(texts, [])
        assert contents(folder) == contents(Folder().edited(texts, [])[0])
        assert folder.is_valid() == (not errors_in(folder.parsed().problems))
