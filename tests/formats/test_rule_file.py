import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolegate.formats.cells import split_cells
from rolegate.formats.rule_file import RuleFile, write_rules
from rolegate.model import addresses, names
from rolegate.model.errors import Malformed
from rolegate.model.problems import errors_in
from rolegate.model.rules import (
    MODELS,
    Grant,
    Inclusion,
    Membership,
    PermissionGrant,
    model_of,
)
from tests.support.soak import sliced_examples

ANA = Membership("ana", "Admin", "acme")
FIRST = {
    "roles": "g, bo, role:Viewer, acme",
    "addresses": "p, bo, acme, bo@acme.example, read",
    "objects": "p, bo, acme, file, /a/**, read",
}


def read_rules(model, text):
    file, _ = RuleFile(model).edited(text)
    return file.numbered(), list(file.problems)


def only_problem(model, line):
    rules, [problem] = read_rules(model, f"{FIRST[model]}\n{line}\n")
    assert list(rules.values()) == [1]
    assert (problem.source, problem.line, problem.warning) == (f"{model}.csv", 2, False)
    assert problem.text and problem.fix
    return str(problem)


@pytest.mark.parametrize(
    "line",
    [
        "g,ana,role:Admin,acme",
        "g;ana;role:Admin;acme",
        "g\tana\trole:Admin\tacme",
        "g,\tana,\trole:Admin,\tacme",
        "g\t,ana\t,role:Admin\t,acme",
        '"g","ana","role:Admin","acme"',
        ' "g" ;\xa0"ana"\xa0; " role:Admin " ; "acme" ',
        '"g"\t"ana"\t"role:Admin"\t"acme"\t""',
        '"g, ana, role:Admin, acme",,',
        '"g, ana, role:Admin, acme";;',
        "\ufeff\xa0g\u202f,\u3000ana\u200b, role:Admin, acme\xa0",
        "g, ana, role:Admin, acme, , ,",
        "g;ana;role:Admin;acme;;",
        'g, ana, role:Admin, acme # until May, "or so; deny',
        "g, ana, role:Admin, acme\t#temporary",
        "g\tana\trole:Admin\tacme\t# until May, or so",
        'g,ana,role:Admin,"acme # until May, or so"',
        'g,ana,role:Admin,acme,"# until May, or so"',
        'g,ana,role:Admin,"acme" # until May',
        'g\tana\trole:Admin\t"acme" # until May',
        "G, ana, Role:Admin, acme",
        "g, ana, role: Admin, acme",
        "g, ana, ROLE :\xa0Admin, acme",
    ],
)
def test_a_line_as_people_save_it_is_the_same_rule(line):
    assert read_rules("roles", line) == ({ANA: 1}, [])


def test_the_role_prefix_is_forgiven_in_every_place():
    rules, problems = read_rules("roles", "P, Role: A, *, x\nG, ROLE: B, role: A, *")
    assert (list(rules), problems) == (
        [PermissionGrant("A", "*", "x"), Inclusion("B", "A", "*")],
        [],
    )


def test_addresses_and_access_ignore_case_while_users_and_workspaces_keep_it():
    rules, problems = read_rules("addresses", "P, Ana, Acme, Help@ACME.example, WRITE")
    assert (rules, problems) == (
        {Grant("Ana", "Acme", "address", "help@acme.example", "write"): 1},
        [],
    )


@pytest.mark.parametrize(
    "line",
    [
        "",
        " \xa0\t",
        ",,,",
        ";; ;",
        '"","",""',
        "# g, ana, role:Admin, acme",
        "# it's \"odd",
        '"# who, and where",,,',
        '"# g";"ana";"role:Admin";"acme"',
        '"""# quoted, twice"""',
        ",,# a note in the third column",
    ],
)
def test_a_blank_row_or_comment_is_neither_rule_nor_problem(line):
    assert read_rules("roles", line) == ({}, [])


def test_a_repeated_rule_keeps_its_first_line():
    assert read_rules("roles", "\ng, ana, role:Admin, acme\nG;ana;role:Admin;acme") == (
        {ANA: 2},
        [],
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("g, ana@example.org role:Admin, acme", "a cell is missing: there are 3, not 4; look for"),
        ("g, ana, role:Admin, acme, globex", "a cell is extra"),
        ("g, ana, , acme", 'write "role:NAME"'),
        ("g, , role:Admin, acme", "user is empty; write it as: g, USER"),
        (", g, ana, role:Admin, acme", "the first cell is empty"),
        (";g, ana, role:Admin, acme", "the first cell is empty"),
        ("// g, ana, role:Admin, acme", 'start a comment with "#"'),
        ("g, ana, Admin, acme", 'lacks the prefix "role:"; write "role:Admin"'),
        ("p, Admin, *, emails:read", 'write "role:Admin"'),
        ("g, Admin, role:Member, *", '"role:Admin" if this is a role'),
        ("p, role:Admin, *, emails:send, deny", "deny rules do not exist"),
        ("p, role:Admin, *, emails:send, DENY", "deny rules do not exist"),
        ("p, role:Admin, *, emails:send, allow", 'remove "allow"'),
        ("p, role:Admin, *, emails:*", "a line for each permission"),
        ("p, ana, acme, ana@acme.example, write", "belongs in addresses.csv"),
        ('g, ana, role:Admin, "acme', "a quote is not closed"),
        ('"# a comment over two lines', "a quote is not closed"),
        ('g, ana, role:Admin, "acme"-eu', "text follows a closing quote"),
        ('g, ana, role:Admin, "Team #2"', "would start a comment"),
        ("g, ana, role:Admin, acme;;", "could be a separator or part of a name"),
        ("g, ana;role:Admin;acme", "a cell is missing"),
        ("g, a\x1b[2Jna, role:Admin, acme", 'user "a\\x1b[2Jna" holds a control'),
        ("# note\u2028g, ana, role:Admin, acme", "a line break that is not CR or LF"),
        ("g\0,\0 \0a\0", "UTF-16 without a BOM"),
        ("<<<<<<< HEAD", "a merge-conflict marker"),
        ("||||||| base", "a merge-conflict marker"),
        ("=======", "a merge-conflict marker"),
        (">>>>>>> theirs", "a merge-conflict marker"),
        ("Members of globex", "does not start a rule"),
    ],
)
def test_a_bad_role_line_gives_no_rule_and_says_how_to_mend_it(line, words):
    assert words in only_problem("roles", line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("p, ana, acme, *acme.example, write", 'did you mean "*@acme.example"?'),
        ("p, ana, acme, @acme.example, write", 'did you mean "*@acme.example"?'),
        ("p, ana, acme, *@*.acme.example, write", "no pattern covers subdomains"),
        ("p, ana, acme, *@BÜCHER.example, write", 'did you mean "*@xn--bcher-kva.example"?'),
        ("p, ana, acme, help*@acme.example, write", "write one address"),
        ("p, ana, acme, Ana <ana@acme.example>, write", 'did you mean "ana@acme.example"?'),
        ("p, ana, acme, ana@acme.example", "a cell is missing"),
        ("p, ana, acme, ana@acme.example, wirte", "write read or write"),
        ("p, ana, acme, ana@acme.example, deny", "deny rules do not exist"),
        ("p, ana, acme, ana@acme.example, write, deny", "deny rules do not exist"),
        ("p, ana, *, ana@acme.example, write", "one workspace"),
        ("p, role:Admin, acme, *, write", "addresses are granted to users"),
        ("g, ana, role:Admin, acme", "move it to roles.csv"),
    ],
)
def test_a_bad_address_line_gives_no_rule_and_says_how_to_mend_it(line, words):
    assert words in only_problem("addresses", line)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "title",
    [
        "Mail permissions",
        "Access to acme, exported Dec 25, 2026;;;",
        "Exported by ana@acme.example",
        "Report generated: 2026-01-05 09:30",
        "sep=;",
        "ptype,v0,v1,v2,v3",
        "type, user, workspace, address, read or write",
        "p, sub, dom, obj, act",
        '"Typ";"Benutzer";"Rolle";"Postfach"',
        "================",
    ],
)
def test_a_title_above_the_first_rule_is_skipped_with_a_warning(model, title):
    rules, [problem] = read_rules(model, f"{title}\n\n{FIRST[model]}")
    assert list(rules.values()) == [3]
    assert (problem.line, problem.warning, problem.text) == (1, True, title)


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("roles", "q, role:Admin, *, emails:send"),
        ("roles", "gg, ana, Admin, globex"),
        ("roles", "g ana Admin globex"),
        ("roles", "g2, ana, role:Admin, acme"),
        ("roles", "ana role:Admin acme"),
        ("roles", "Admin, *, all"),
        ("roles", "Admin, globex, emails:send"),
        ("roles", "ana, Viewer, acme"),
        ("roles", "g, user, role:Member"),
        ("roles", "<<<<<<< HEAD"),
        ("addresses", "pp, ana, globex, ana@acme.example, write"),
        ("addresses", "ana, globex, ana@acme.example"),
        ("addresses", "ana globex ana@acme.example write"),
        ("addresses", "pana, globex, *, read"),
    ],
)
def test_a_first_rule_with_a_typo_does_not_pass_as_a_title(model, line):
    _, problems = read_rules(model, f"{line}\n{FIRST[model]}")
    assert [problem.line for problem in errors_in(problems)] == [1]


def test_a_file_without_rules_may_have_a_header_but_not_prose():
    assert not errors_in(read_rules("addresses", "type,user,workspace,address,access\n")[1])
    assert errors_in(read_rules("roles", "404 Not Found\n")[1])


def valid(texts, check, otherwise):
    def kept(text):
        try:
            return check(text)
        except Malformed:
            return otherwise

    return texts.map(kept)


PIECES = [*"ab;#:' \xa0\\=é-|", "(a)", "role", "Role", "p", "g", "deny", "write", "<<<<<<<"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join) | st.text(max_size=3)
USERS, ROLES = valid(TEXT, names.user, "ana"), valid(TEXT, names.role, "Admin")
NAMES = valid(TEXT, names.workspace, "acme")
PATTERNS = valid(TEXT.map("{}@A.example".format), addresses.pattern, "*@a.example")
RULES = st.one_of(
    st.builds(PermissionGrant, ROLES, NAMES | st.just("*"), NAMES | st.just("*")),
    st.builds(Inclusion, ROLES, ROLES, NAMES | st.just("*")),
    st.builds(Membership, USERS, ROLES, NAMES),
    st.builds(
        Grant, USERS, NAMES, st.just("address"), PATTERNS, st.sampled_from(["read", "write"])
    ),
)


@sliced_examples(150)
@given(st.lists(RULES, max_size=6))
def test_writing_then_reading_changes_nothing(rules):
    for model in MODELS:
        text = write_rules(model, set(rules))
        read, problems = read_rules(model, text)
        assert (set(read), problems) == ({rule for rule in rules if model_of(rule) == model}, [])
        assert write_rules(model, read) == text


FRAGMENTS = [*',;\t"# \xa0*\0', ", ", "p", "g", "ana", "role:Admin", "acme", "a@b.example", "read"]
LINES = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join) | st.sampled_from(
    [*FIRST.values(), "g;ana;role:Admin;acme", '"g","ana","role:Admin","acme', "Title"]
)


@sliced_examples(200)
@given(st.sampled_from(MODELS), st.lists(LINES, max_size=6))
def test_no_line_hides_or_bends_another_and_none_is_dropped_in_silence(model, lines):
    rules, problems = read_rules(model, "\n".join(lines))
    alone = [read_rules(model, line) for line in lines]
    assert set(rules) == {rule for own, _ in alone for rule in own}
    assert [p.line for p in problems] == [n for n, (_, bad) in enumerate(alone, 1) if bad]
    for line, outcome in zip(lines, alone, strict=True):
        assert any(outcome) or not line.partition("#")[0].strip(' ,;\t"\xa0')


@sliced_examples(200)
@given(st.lists(st.sampled_from([*',;\t" ', '","', '";"', "a", "é*"]), max_size=8), st.booleans())
def test_padding_a_line_changes_none_of_its_cells(pieces, quote):
    def cells(line):
        try:
            return split_cells(line)
        except Malformed as error:
            return str(error)

    line = '"' * quote + "g" + "".join(pieces)
    assert cells(line) == cells(f" {line} ")


@pytest.mark.parametrize("piece", ['"', " ", ",", '" ', "#", " #", "a", ";", "\t", "*", "@"])
def test_an_enormous_line_is_an_error_that_is_shown_short(piece):
    [problem] = errors_in(read_rules("roles", f"x{piece * 100_000}x")[1])
    assert len(str(problem)) + len(problem.text) < 1000


@pytest.mark.parametrize("model", ["addresses", "objects"])
def test_a_pattern_that_many_are_granted_is_kept_once(model):
    line = FIRST[model]
    (bo, cy), _ = read_rules(model, f"{line}\n{line.replace('p, bo', 'p, cy')}\n")
    assert bo.pattern is cy.pattern
