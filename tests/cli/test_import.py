"""`rolegate import casbin`, against stock Casbin."""

from itertools import pairwise, product
from random import Random

import casbin
import pytest

from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.request import Request
from rolegate.store.files.folder import read_folder
from tests.cli.in_process import run

PLAIN = "p, editor, notes, write\np, bob, notes, read\ng, alice, editor\n"
ALLOW = "some(where (p.eft == allow))"


def model(domains=False, effects=False, more=""):
    dom = "dom, " * domains
    return f"""
[request_definition]
r = sub, {dom}obj, act
[policy_definition]
p = sub, {dom}obj, act{", eft" * effects}
[role_definition]
g = _, _{", _" * domains}
[policy_effect]
e = {ALLOW}{" && !some(where (p.eft == deny))" * effects}
[matchers]
m = g(r.sub, p.sub{", r.dom" * domains}) && {"r.dom == p.dom && " * domains}\
r.obj == p.obj && r.act == p.act{more}
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def imported(home):
    def imported(source, *flags):
        (home / "policy.csv").write_bytes(source if isinstance(source, bytes) else source.encode())
        return run("import", "casbin", "policy.csv", *flags)

    return imported


def allows(policy, user, workspace, tool):
    return decide(policy, Request(Caller(user), workspace, tool)).allowed


def granted(folder):
    policy = read_folder(folder).policy()
    return {
        f"{user} {tool}"
        for name, workspace in policy.workspaces.items()
        for user, tool in product(workspace.people, policy.catalog.tools)
        if allows(policy, user, name, tool)
    }


def left(ran):
    return {problem["line"]: problem["message"] for problem in ran.json["problems"]}


def test_a_plain_policy_becomes_a_valid_folder(imported, home):
    ran = imported(PLAIN, "--workspace", "acme", "--json")
    files = ["catalog.toml", "roles.csv"]
    assert ran.json == {"files": files, "rules": 4, "roles": ["editor"], "problems": []}
    assert ran.code == 0
    assert run("validate", "--policies", "policy").out == "Valid: 4 rules, 2 tools\n"
    assert granted(home / "policy") == {"alice notes:write", "bob notes:read"}
    assert run("check", "bob", "acme", "notes:read", "--policies", "policy").code == 0


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace(", ", ";").replace("\n", ";;\r\n").encode("utf-8-sig"),
        PLAIN.replace(", ", "\t").encode("utf-16"),
        "Access rules\nptype,v0,v1,v2\n\n# Ours\n" + PLAIN + PLAIN,
        "".join('"' + line.replace(", ", '","') + '"\n' for line in PLAIN.splitlines()),
    ],
)
def test_a_file_is_read_however_it_was_saved(imported, home, saved):
    assert imported(saved).code == 0
    assert granted(home / "policy") == {"alice notes:write", "bob notes:read"}


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("p, bob, *, write", "pattern"),
        ("p, *, notes, write", "pattern"),
        ("p, bob, /notes/:id, write", "pattern"),
        ("p, bob, notes, (read)|(write)", "pattern"),
        ("g, *, editor", "pattern"),
        ("p, r.sub.age > 18, notes, write", "condition"),
        ("g, bob, editor, _, 2020-01-01 00:00:00", "condition"),
        ("g2, notes, papers", "group resources"),
        ("p2, bob, notes, write", "another policy"),
        ("p, bob, notes, write, maybe", "its cells are not"),
        ("p, bob, notes, write, Allow", "effect"),
        ("p, bob, , write", "empty"),
        ('p, "bob, jr", notes, write', "comma"),
        ("p, bob, no\x1btes, write", "control"),
        ("g, ROLE:bob, editor", "may not start"),
        ("p, role:editor, notes, read", "one role"),
        ("g, bob, idle", "no permission"),
        ("g, editor, editor", "cycle"),
        ("P, bob, notes, write", "does not read it"),
        ("p; bob; notes; write", "reads it otherwise"),
        ("p, bob, notes, write # not yet", "reads it otherwise"),
        ("g, bob\u200b, editor", "reads it otherwise"),
        ('p, "bob, notes, write', "quote"),
        ("p, carol, notes, write, deny", "no deny rules"),
    ],
)
def test_a_line_that_cannot_be_carried_over_is_named_and_grants_nothing(imported, home, line, why):
    ran = imported(f"{PLAIN}{line}\n", "--json")
    assert (ran.code, list(left(ran))) == (1, [4])
    assert why in left(ran)[4]
    assert granted(home / "policy") == {"alice notes:write", "bob notes:read"}


@pytest.mark.parametrize(
    "lines",
    [
        "p, alice, notes, write, deny",
        "P, alice, notes, write, DENY",
        "p, alice, no*, *, deny",
        "p, *, notes, write, deny",
        "p, banned, notes, write, deny\ng, alice, temp\ng, temp, banned",
        "p, banned, notes, write, deny\ng, alice, banned, _, _",
        "p, banned, notes, write, deny\ng, al*, banned",
        'p, banned, notes, write, deny\ng, "alice, banned',
        "p, alice, papers, write, deny\ng2, notes, papers",
    ],
)
def test_a_deny_takes_with_it_the_lines_that_it_overrode(imported, home, lines):
    assert left(imported(f"{PLAIN}{lines}\n", "--json"))[1] == "it would give what line 4 denies"
    assert granted(home / "policy") == {"bob notes:read"}


@pytest.mark.parametrize(
    "line", ['p, "alice, notes, write, deny', "p, 1, alice, notes, write, deny"]
)
def test_nothing_is_written_past_a_deny_that_cannot_be_read(imported, home, line):
    ran = imported(f"{PLAIN}{line}\n")
    assert (ran.code, (home / "policy").exists()) == (1, False)
    assert ran.out.endswith("Wrote nothing, and left 4 lines behind.\n")


def test_a_deny_counts_even_under_a_model_that_has_none(imported, home):
    (home / "model.conf").write_text(model())
    imported(f"{PLAIN}p, alice, notes, write, deny\np, bob, leave, deny\n", "--model", "model.conf")
    assert granted(home / "policy") == {"bob notes:read", "bob leave:deny"}


def test_rows_that_start_with_an_id_are_not_taken_for_titles(imported):
    assert list(left(imported("id,ptype,v0,v1\n7,g,alice,editor\n" + PLAIN, "--json"))) == [2]


def test_names_that_would_meet_are_kept_apart(imported, home):
    source = """p, al, a:b, c
        p, bo, a, b:c
        p, al, x, read
        p, Al, y, read
        p, user:al, z, read
        g, bo, user:al
        p, bo, q\\"], read"""
    assert list(left(imported(source, "--json"))) == [1, 2, 7]
    assert granted(home / "policy") == {"al x:read", "Al y:read", "bo z:read"}


def test_nothing_is_overwritten_unasked_and_never_the_source(imported, home):
    imported(PLAIN)
    refused = imported("p, eve, notes, write\n")
    assert (refused.code, "--force" in refused.err) == (2, True)
    assert "alice notes:write" in granted(home / "policy")
    assert imported("p, eve, notes, write\n", "--force").code == 0
    assert granted(home / "policy") == {"eve notes:write"}
    (home / "roles.csv").write_text(PLAIN)
    assert run("import", "casbin", "roles.csv", ".", "--force").code == 2
    assert (home / "roles.csv").read_text() == PLAIN


@pytest.mark.parametrize(
    ("source", "flags", "why"),
    [
        ("# Nothing\n", [], "holds no rules"),
        ("p, zoë, notes, read".encode("cp1252"), [], "legacy code page"),
        (PLAIN, ["--workspace", "*"], "workspace"),
        (PLAIN, ["--model", "absent.conf"], "no file"),
        ("p, al, acme, notes, read\n", ["--workspace", "w"], "has domains"),
        ("p, boss, notes, acme, read\ng, al, boss, acme\n", [], "domain after the object"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(imported, home, source, flags, why):
    ran = imported(source, *flags)
    assert (ran.code, (home / "policy").exists()) == (2, False)
    assert why in ran.err


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (model(more=" && r.sub != 'alice'"), "matcher"),
        (model(more=" \\\n && isOpen(r.obj)"), "matcher"),
        (model().replace("g(r.sub, p.sub)", "r.sub == p.sub"), "matcher"),
        (model(effects=True).replace("r.obj == p.obj", "regexMatch(r.obj, p.obj)"), "matcher"),
        (model().replace("e = some", "e = !some"), "effect"),
        (model().replace("_, _", "_, _, (_, _)"), "role definition"),
        (model().replace("r.obj == p.obj", "keyMatch(r.obj, p.obj)"), None),
    ],
)
def test_a_model_that_might_allow_less_is_refused(imported, home, text, why):
    (home / "model.conf").write_text(text)
    ran = imported(PLAIN, "--model", "model.conf")
    assert (ran.code, (home / "policy").exists()) == ((2, False) if why else (0, True))
    assert not why or f"its {why} is" in ran.err


USERS = ["ana", "Ana", "bo", "auth0|1", "group:x"]
ROLES = ["admin", "Admin", "staff", "role:staff", "role:ops", "user:bo"]
PAIRS = [("doc", "read"), ("doc", "write"), ("log", "read"), ("a:b", "c"), ("a", "b:c"), ("*", "*")]


def some_lines(random, domains, effects):
    def place():
        return [random.choice(["acme", "acme", "acme", "globex", "*"])] * domains

    def permit(subject, pair):
        return ["p", subject, *place(), *pair, *[random.choice(["allow"] * 4 + ["deny"])] * effects]

    subjects = USERS + ROLES
    lines = [permit(random.choice(subjects), random.choice(PAIRS)) for _ in range(14)]
    for _ in range(random.randint(1, 12)):
        lines.append(["g", random.choice(subjects), random.choice([*ROLES, "bo"]), *place()])
    chain = ["ana", *(f"r{n}" for n in range(random.randint(7, 12)))]
    lines += [["g", *link, *["acme"] * domains] for link in pairwise(chain)]
    lines.append(permit(chain[-1], PAIRS[2]))
    random.shuffle(lines)
    return [", ".join(line) + "\n" for line in lines]


@pytest.mark.parametrize(("domains", "effects"), list(product([False, True], repeat=2)))
def test_verdicts_equal_casbins_on_the_lines_carried_over_and_never_exceed_the_source(
    imported, home, domains, effects
):
    (home / "model.conf").write_text(model(domains, effects))
    verdicts = set()
    for seed in range(10):
        lines = some_lines(Random(seed), domains, effects)
        ran = imported("".join(lines), "--force", "--json", *["--model", "model.conf"] * (seed % 2))
        if not ran.json["files"]:  # a deny of "*" can take every line with it
            assert effects, seed
            continue
        behind = left(ran)
        kept = [line for number, line in enumerate(lines, 1) if number not in behind]
        (home / "kept.csv").write_text("".join(kept))
        source, carried = (casbin.Enforcer("model.conf", f) for f in ("policy.csv", "kept.csv"))
        policy = read_folder(home / "policy").policy()
        users = [user for user in USERS + ROLES if not user.startswith("role:")]
        for user, place, pair in product(users, ["acme", "globex"][: 1 + domains], PAIRS):
            question = (user, *[place] * domains, *pair)
            ours = allows(policy, user, place if domains else "default", ":".join(pair))
            # A tool stands for the pair that the source names, and for no other.
            if any(line.split(", ")[2 + domains] == pair[0] for line in lines if line[0] == "p"):
                expected = user not in ran.json["roles"] and carried.enforce(*question)
                assert ours == expected, (seed, question)
                assert not ours or source.enforce(*question), (seed, question)
                verdicts.add(ours)
    assert verdicts == {True, False}
