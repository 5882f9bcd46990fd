"""The types for real servers' spellings, and the spellings that must not get round a protection."""

import ntpath
import posixpath
from dataclasses import replace
from random import Random
from urllib.parse import unquote, urlsplit

import pytest

from rolegate.common.protected import Protected
from rolegate.common.selectors import parse
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.errors import Malformed
from rolegate.model.objects import TYPES
from rolegate.model.protections import protectable
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, PermissionGrant
from tests.support.small_policies import build

NFC, NFD = "caf\u00e9", "cafe\u0301"


def judge(name, *granted, protected=(), own=(), depth="unknown"):
    """Says whether kim may use a value, given these grants."""
    type_ = TYPES[name]
    type_ = type_.protecting([protectable(type_.family, type_.pattern(p)) for p in protected])
    tool = Entry("use", ("x",), objects=(Binding("it", parse("it"), "thing", "read", depth),))
    catalog = Catalog({"x": "X"}, {"use": tool}, objects={"thing": type_})
    rules = {Grant("kim", "acme", "thing", type_.pattern(p), "read") for p in granted}
    policy = build(
        catalog, {*rules, PermissionGrant("A", "*", "x"), Membership("kim", "A", "acme")}
    )
    assert not policy.all_problems()
    policy = replace(policy, protected=Protected(own))

    def allowed(value):
        request = Request(Caller("kim"), "acme", "use", {"it": value}, selectors=None)
        return decide(policy, request).allowed

    return allowed


def check(allowed, yes, no):
    assert [value for value in yes if not allowed(value)] == []
    assert [value for value in no if allowed(value)] == []


def test_windows_paths():
    check(
        judge("windows-path", r"d:\Work\**", r"\\NAS\team\**", r"C:\Users\{user}\**"),
        [
            *(r"D:\Work", r"d:/Work\a b.txt", r"\\?\D:\Work\a", "file:///d%3A/Work/a%20b"),
            *(r"\\nas\team\a", r"\\?\UNC\Nas\team\a", r"C:\Users\kim\a", r"D:\Work\~$a.docx"),
            *("D:/Work/\u4f1a\u8bae\uff1a\u7eaa\u8981\uff1f.docx", "D:/Work/and\u2026/a"),
        ],
        [
            *(r"C:\Work\a", r"D:\work\a", r"D:Work\a", r"\Work\a", r"D:\Work\..\a", r"\\.\D:\Work"),
            *(r"D:\Work\NUL", r"D:\Work\con .txt", "D:/Work/COM\u00b9", r"D:\Work\.%EMPTY%.\a"),
            *(r"\\nas\other\a", r"C:\Users\bo", r"C:\Users\{user}\a", "file://nas/team/a"),
            "D:/Work/a\uff1a\uff1a$DATA",
        ],
    )


@pytest.mark.parametrize("where", ["protected", "own"])
def test_no_windows_spelling_reaches_what_is_kept_out(where):
    check(
        judge("windows-path", "*", "//localhost/**", **{where: [r"D:\Work\Pay roll"]}),
        [r"D:\Work\Notes", r"C:\Work\Pay roll"],
        [
            *(r"d:\WORK\pay ROLL\a", r"D:\Work\Pay roll.\a", r"D:\Work\Pay roll \a", "D:\\"),
            *(r"D:\Work\PAYROL~1\a", r"D:\Work\PA3F2A~1", r"D:\Work\Pay roll::$INDEX_ALLOCATION\a"),
            *(r"D:\Work\Pay<", r"D:\Work\*~1", r"D:\Work", r"\\?\D:\Work\Pay roll\a"),
            *(r"\\localhost\D$\Work\Pay roll", r"\\this-pc\Work\Pay roll", "file:///D:/Work"),
        ],
    )


def test_own_files_are_found_from_both_sides_of_wsl():
    own = ["/mnt/c/rules", "/etc/rolegate"]
    check(
        judge("windows-path", "*", "//wsl$/Debian/**", own=own),
        ["C:/notes", "//wsl$/Debian/srv"],
        ["C:/Rules/a", "//wsl$/Debian/etc/rolegate/a", "//wsl$/Debian"],
    )


def test_file_uris():
    check(
        judge("file-uri", "file:///srv/**", protected=["/srv/pay roll"], own=["/srv/policy"]),
        ["file:///srv/a%20b.pdf", "FILE:///srv/caf%C3%A9/", "/srv/a"],
        [
            *("file:///srv/pay%20roll/a", "file:///srv/policy/a", "file:///srv", "file:///%73rv/a"),
            *(
                "file:///srv/a%2Fb",
                "file:///srv/%252e%252e/a",
                "file:///srv/a?b",
                "file:///srv/%ff",
            ),
            *("file://localhost/srv/a", "file:////srv/a", "https:///srv/a", "file:///srv/a%00"),
        ],
    )
    assert not judge("file-uri", "*")("file:///C:/PROGRA~1")


def test_relative_paths():
    check(
        judge("relative-path", "./Projects/**", "People/{user}/**"),
        ["Projects", "./Projects/Garden/", "People/kim/a.md"],
        [".", "", "/Projects/a", ".//Projects", "Projects/../a", "People/bo", "Projects2"],
    )
    check(
        judge("relative-path", "*", protected=["Diary", "#private"]),
        ["Notes/Diary", "Meeting: May.md", "Notes/#1.md"],
        [
            *("./diary/a", ".", "D*", "DIARY~1/a", "Diary::$INDEX_ALLOCATION/a", "#private/a"),
            *("~", "./~/a", " ~kim/a", "$HOME/a", "%HOME%/a", "C:/a", "c:a", "file:a", "/", "-o/a"),
            *('["/etc/passwd"]', "https://a.example", ":(top)a"),
        ],
    )
    assert judge("relative-path", "*", "Diary/**", protected=["Diary"], depth="deep")("./")
    assert not judge("relative-path", ".", depth="deep")(".")


def test_a_relative_path_could_start_anywhere_above_own_files():
    own = ["/home/kim/vault/rules"]
    inside = [
        "rules/roles.csv",
        "vault/Rules",
        "home/kim/vault/rules/a",
        "r*/a",
        "proc/self/environ",
    ]
    check(judge("relative-path", "*", own=own), ["Notes/rules", "vault/a"], [*inside, ".", "vault"])
    check(judge("relative-path", "*", own=own, depth="shallow"), [".", "vault"], inside)


def test_only_macos_takes_both_forms_of_an_accent_for_one():
    check(judge("macos-path", f"/{NFD}/**"), [f"/{NFC}/a", f"/{NFD}/a"], ["/cafe/a"])
    check(judge("path", f"/{NFC}/**"), [f"/{NFC}/a"], [f"/{NFD}/a"])
    check(
        judge("macos-path", "*", protected=[f"/Users/{NFC}"]),
        ["/Users/kim"],
        [f"/users/{NFD}/a", f"/System/Volumes/Data/Users/{NFC}", "/.vol/1/2"],
    )


def test_recipients_in_one_string():
    check(
        judge("address-list", "*@a.example", protected=["ceo@a.example"]),
        ["x@a.example; y@a.example; ", '"Doe, Jo" <x@a.example>,Y <y@a.example>', ["x@a.example"]],
        [
            *("x@a.example, e@b.example", "x@a.example, CEO+1@a.example", ",", "x@a.example, e"),
            *('"e@b.example, " <x@a.example>', "Doe, Jo <x@a.example>", "x@a.example y@a.example"),
            *('x@a.example, "e@b.example', "x@a.example,\ny@a.example", "x@a.example" + " " * 4096),
        ],
    )


def test_any_port_of_one_host():
    check(
        judge("url", "http://LOCALHOST:*", "http://[::1]:*/"),
        ["http://localhost:5173/a", "http://localhost:80/", "http://[::1]:3000", "http://[::1]"],
        ["https://localhost:5173", "http://localhost.b.example:1", "http://a.localhost:1"],
    )
    opens = TYPES["url"].opens
    assert opens("http://a.example:*", "http://a.example:1")
    assert not opens("http://a.example", "http://a.example:*")
    assert not opens("http://*.example", "http://a.example:*")
    assert judge("url", "*", "http://localhost:*", protected=["http://localhost"])(
        "http://localhost:1"
    )


@pytest.mark.parametrize(
    ("name", "protected", "spellings"),
    [
        ("name", "main", ["refs/heads/main", "heads/main", "+main", "topic:main", "ma\u200bin"]),
        ("name", "release/*", ["HEAD:refs/heads/release/1"]),
        ("name", "acme/vault", ["acme/vault.git"]),
        ("name", "board", ["#board", "#Board"]),
        ("name", "#board", ["board"]),
        ("name", "42", ["0" * 50 + "42", "4.2e1", "0x2A", "42-title", "\u0664\u0662"]),
        ("name", "0123abcd-0000-4000-8000-0123456789ab", ["0123ABCD0000400080000123456789AB"]),
        ("path", "/srv/admin", ["/srv/adm\u0131n", "/srv/@(admin)", "/srv/;x/admin", "/srv#/a"]),
        ("url", "http://localhost", ["http://127.0.0.2:1", "http://[::1]", "http://0.0.0.0"]),
        ("address", "a.b@gmail.com", ["ab@googlemail.com"]),
    ],
)
def test_other_names_of_a_protected_object_are_protected(name, protected, spellings):
    check(judge(name, "*"), spellings, [])
    check(judge(name, "*", protected=[protected]), [], spellings)


@pytest.mark.parametrize(
    ("name", "written", "canonical"),
    [
        ("windows-path", "d:\\", "D:/"),
        ("windows-path", r"\\NAS\**", "//nas/**"),
        ("windows-path", "D:\\Work\\", None),
        ("windows-path", r"D:\Work\*", None),
        ("windows-path", "/srv/**", None),
        ("relative-path", "./**", "*"),
        ("relative-path", "Projects/*", None),
        ("relative-path", "~/**", None),
        ("file-uri", "file:///a%20b/**", "/a b/**"),
        ("macos-path", "/**", "/**"),
        ("macos-path", "/a/**/**", None),
        ("url", "http://*.example:*", None),
        ("url", "http://a.example:80:*", None),
    ],
)
def test_a_pattern_has_one_spelling(name, written, canonical):
    pattern = TYPES[name].pattern
    if canonical is None:
        with pytest.raises(Malformed):
            pattern(written)
    else:
        assert pattern(written) == pattern(canonical) == canonical


@pytest.mark.parametrize(
    ("name", "start", "resolve", "folder"),
    [
        ("windows-path", "d:\\Work\\", lambda v: ntpath.normpath(v).replace("\\", "/"), "d:/Work/"),
        ("relative-path", "", lambda v: posixpath.normpath(posixpath.join("/r", v)), "/r/"),
        ("file-uri", "file:///r/", lambda v: posixpath.normpath(unquote(urlsplit(v).path)), "/r/"),
        ("macos-path", "/r/", posixpath.normpath, "/r/"),
    ],
)
def test_a_canonical_value_is_what_a_standard_parser_finds(name, start, resolve, folder):
    pieces = [*"aaa../\\ ~:%#?'", "..", "./", "%2e", "%2f", "%25", "%20", "C:", "\uff0e", "\u037e"]
    random, read, valid = Random(name), TYPES[name].canonical, 0
    for _ in range(5000):
        given = start + "".join(random.choices(pieces, k=random.randint(1, 5)))
        if (value := read(given)) is not None:
            valid += 1
            assert (resolve(given) + "/").startswith(folder), given
            assert read(value) == value, given
    assert valid > 100
