"""Whatever path or URL is allowed, the parsers that servers use find it inside its grant."""

import json
import os
import posixpath
import re
import subprocess
from functools import partial
from ipaddress import ip_address
from random import Random
from unicodedata import normalize
from urllib.parse import unquote, urlsplit

import pytest

from rolegate.common.selectors import parse
from rolegate.decision.decide import decide
from rolegate.model.callers import Caller
from rolegate.model.catalog import Binding, Catalog, Entry
from rolegate.model.objects import TYPES
from rolegate.model.request import Request
from rolegate.model.rules import Grant, Membership, PermissionGrant
from tests.support.needs import program
from tests.support.processes import ROOT
from tests.support.small_policies import build

CASES = 6000  # for each grant

PLAIN = ["a", "x", "b.txt", "payroll", ".git", "é", "two words", "50%", "$id.tsx"]
IN_A_PATH = [
    *[".", ".", ".", "..", "..", "/", "/", "/", "//", "\\", "~", " ", "\t", "\n", "\0", "'", '"'],
    *["%2e", "%2E", "%2f", "%5c", "%252e", "%252f", "%00", "%20", "%", "%2", "e", "%c0%ae"],
    *["．", "․", "‥", "﹒", "／", "＼", "％", "%ef%bc%8e", "\xa0", "\u0301", "\ufeff", "\u200b"],
    *[";", "?", "#", "*", "-old", "$EMPTY", "${EMPTY}", "$ROOT", "${ROOT}", "$"],
]
IN_A_URL = [
    *["@", "@", ":", ":", "/", "/", "//", "\\", "?", "#", ".", ".", "-", "_", ";", "[", "]", "*"],
    *[" ", "\t", "\n", "\r", "\0", "%2e", "%2f", "%40", "%", "。", "．", "／", "＠", "℀", "\xad"],
    *["ß", "ſ", "\u212a", "İ", "xn--", "0", "1", "0x", "80", "443", ":443", ":8443", ":0443"],
    *["outside.example", "@outside.example", ".outside.example", "a.", "A", "http://", "::"],
]


def judge(type_, pattern):
    """Says whether a value is allowed to someone whose only grant is `pattern`."""
    tool = Entry("use", ("x",), objects=(Binding("it", parse("it"), "thing", "read"),))
    catalog = Catalog({"x": "X"}, {"use": tool}, objects={"thing": TYPES[type_]})
    grant = Grant("ana", "acme", "thing", pattern, "read")
    role = PermissionGrant("A", "*", "x"), Membership("ana", "A", "acme")
    policy = build(catalog, {grant, *role})
    assert not policy.all_problems()
    request = partial(Request, Caller("ana"), "acme", "use", selectors=None)
    return lambda value: decide(policy, request({"it": value})).allowed


def mangled(random, text, pieces):
    for _ in range(random.randint(0, 2)):
        at = random.randint(0, len(text))
        text = text[:at] + random.choice(pieces) + text[at + random.choice([0, 0, 0, 1]) :]
    return text


def by_node(reader, texts):
    command = [program("node"), ROOT / "tests/node/parse.mjs", reader]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts).encode()))


def some_path(random, folder):
    def segment():
        odd = random.choices(IN_A_PATH, k=random.randint(1, 3))
        return random.choice(PLAIN) if random.random() < 0.4 else "".join(odd)

    start = mangled(random, folder, IN_A_PATH) if random.random() < 0.2 else folder
    return "/".join([start, *(segment() for _ in range(random.randint(0, 3)))])


def respellings(path):
    """What a server may make of a path, in up to two steps, before it resolves it."""
    steps = [
        unquote,
        partial(normalize, "NFC"),
        partial(normalize, "NFKC"),
        os.path.expandvars,
        lambda text: text.strip().strip("\"'"),
        lambda text: text.replace("\\", "/"),
        lambda text: re.split("[?#\0]", text)[0],
        lambda text: re.sub(";[^/]*", "", text),
    ]
    found = {path}
    for _ in range(2):
        found |= {step(text) for text in found for step in steps}
    return found


def test_no_path_that_is_allowed_resolves_to_outside_its_grant(monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.setenv("ROOT", "/")
    random, readings = Random(1), []
    for folder in ("/projects/x", "/a", "/srv/two words/v1.0"):
        paths = {some_path(random, folder) for _ in range(CASES)}
        allowed = sorted(filter(judge("path", f"{folder}/**"), paths))
        assert 0.15 < len(allowed) / len(paths) < 0.85
        readings += [(folder, path, text) for path in allowed for text in respellings(path)]

    resolved = by_node("path", [text for _, _, text in readings])
    for (folder, path, text), by_nodes_rules in zip(readings, resolved, strict=True):
        for place in (posixpath.normpath(text), by_nodes_rules):
            assert f"{place}/".startswith(f"{folder}/"), (path, text)


@pytest.mark.parametrize(
    "name", ["Outer$Inner.class", "$id.tsx", "$RECYCLE.BIN", "a..b", "~$a.doc"]
)
def test_a_dollar_or_two_dots_alone_do_not_spoil_a_path(name):
    assert judge("path", "/projects/x/**")(f"/projects/x/{name}")


DEFAULT_PORTS = {"http": 80, "https": 443}
# A grant, a URL within it, and the scheme, hosts and port that it stands for.
SITES = [
    ("https://acme.example", "https://acme.example", ("https", r"acme\.example", 443)),
    ("https://*.kiss.example", "https://a.kiss.example", ("https", r".+\.kiss\.example", 443)),
    ("http://*.a.example:8443", "http://b.a.example:8443", ("http", r".+\.a\.example", 8443)),
    ("https://xn--fa-hia.test", "https://XN--fa-hia.test", ("https", r"xn--fa-hia\.test", 443)),
    ("http://192.0.2.10", "http://192.0.2.10", ("http", r"192\.0\.2\.10", 80)),
    ("http://[2001:db8::1]", "http://[2001:db8:0::1]", ("http", r"2001:db8::1", 80)),
]


def by_python(url):
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port


def test_no_url_that_is_allowed_is_read_as_another_host():
    """Nothing is fetched."""
    random, cases = Random(1), []
    for pattern, within, granted in SITES:
        ends = ["", "/", "/a?b=c#d", "?a", "#a", "/@outside.example"]
        urls = {mangled(random, within + random.choice(ends), IN_A_URL) for _ in range(CASES)}
        allowed = sorted(filter(judge("url", pattern), urls))
        assert 200 < len(allowed) < len(urls) / 2, pattern
        cases += [(url, granted) for url in allowed]

    parsed = by_node("url", [url for url, _ in cases])
    assert parsed.count(None) < len(parsed) / 100  # those that Node.js refuses go nowhere
    for (url, (scheme, hosts, port)), by_nodes_rules in zip(cases, parsed, strict=True):
        readings = {
            (s, str(ip_address(h.strip("[]"))) if ":" in h else h, int(p or DEFAULT_PORTS[s]))
            for s, h, p in filter(None, [by_python(url), by_nodes_rules])
        }
        assert len(readings) == 1, url
        (found,) = readings
        assert (found[0], found[2]) == (scheme, port) and re.fullmatch(hosts, found[1]), url
