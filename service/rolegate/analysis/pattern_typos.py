"""Warns about patterns that look like another language's, and are read as plain text.

Real names hold punctuation too, as "deploy[bot]", "auth0|42" and "Sales, EMEA" do. So each test is
for a shape that few names have.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rolegate.analysis.subjects import protections_of
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.toml_file import TomlFile
from rolegate.model.catalog import Catalog
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS, ObjectType
from rolegate.model.personal import USER
from rolegate.model.problems import Problem, RuleProblem
from rolegate.model.rules import AnyGrant, Rule

# Most patterns are this plain, and need no closer look.
_PLAIN = re.compile(r"(?!(?:true|false|[\d.-]+)$)[\w@/*.-]+", re.IGNORECASE).fullmatch

_WHO = r"(?:(?:current_?)?user(?:[_. -]?(?:id|name))?|uid|login|caller|principal|self|me|sub)"
_PLACEHOLDER = re.compile(
    rf"[$#%]?\{{+\s*\.?{_WHO}\s*\}}+|\$\({_WHO}\)|%{_WHO}%|%\({_WHO}\)s|<{_WHO}>"
    rf"|(?<![^/])(?:[$:]{_WHO}|\[{_WHO}\]|%u)(?![^/@])",
    re.IGNORECASE,
)

_NUMBER = r"-?\d+(?:\.\d+)?"
_WORD = r"[a-z][\w./-]*"
_EACH = "grant each value separately"
_WILDCARDS = {"name": "PARENT/*", "path": "/FOLDER/**", "address": "*@DOMAIN"}
_EACH_OR_ALL = f"{_EACH}, or {{wildcard}} for all below"
_ALL_BUT = 'to leave a value out, list it under protected = […] for the kind, and grant "*"'
_AS_NUMBER = 'give the kind the type "number", and write LOW..HIGH'
_AS_TEXT = "write plain digits, one value a line, and format the column as text"
# In place of the fixes that take an edit to a file.
_FOR_ADMINS = {
    _ALL_BUT: "grant only the values that they may use",
    _AS_NUMBER: _EACH,
    _AS_TEXT: "write plain digits",
}

# What a pattern looks like, the families in which to look, how to tell, and what to write instead.
_LOOKS = [
    (what, families.split(), re.compile(shape).search, fix)
    for what, families, shape, fix in (
        ("a home folder", "name", r"^(?:~|\$HOME)(?:/|$)", f'write it out, as "/home/{USER}/*"'),
        ("a home folder", "path", r"/(?:~|\$HOME)(?:/|$)", f'write it out, as "/home/{USER}/**"'),
        (
            "a variable",
            "name path address",
            r"\{\s*(?!user\})[A-Za-z_][A-Za-z_.]*\s*\}",
            f"only {USER} is filled in, so write the value out",
        ),
        # "!room:server" is a Matrix room, and "!Archive" a folder that sorts first.
        ("a negation", "name address", r"^![^:]*$|^<>", _ALL_BUT),
        ("a negation", "name", r"^(?:not|NOT|except|all but)[ (:]", _ALL_BUT),
        ("a negation", "name path", r"/![a-z(]", _ALL_BUT),
        (
            "a comparison",
            "name",
            rf"^(?:[<>]=?|=<|[\u2264\u2265])\s*[$\u20ac]?{_NUMBER}",
            _AS_NUMBER,
        ),
        ("a comparison", "name", r"^==?\s*\w", "write the value alone"),
        (
            "a range",
            "name",
            rf"^(?:{_NUMBER}\s*(?:\.\.\.?|\u2026|\u2013| to )\s*(?:{_NUMBER})?|[01] ?- ?\d+)$",
            _AS_NUMBER,
        ),
        (
            "a number that a spreadsheet changed",
            "name",
            r"^(?:\d(?:[.,]\d+)?E\+\d+|\d+(?:,\d+)+)$",
            _AS_TEXT,
        ),
        (
            "a regular expression",
            "name path address",
            r"^\^|^regexp?:|\.\+|\([^()]*\|[^()]*\)",
            _EACH_OR_ALL,
        ),
        (
            "a wildcard",
            "name path address",
            r"^[^ =]*\?[^ =]*$|\[(?:[!^]\w+|(?:[0-9]-[0-9]|[a-z]-[a-z]|[A-Z]-[A-Z])+)\]"
            r"|[A-Za-z_/-]%$",
            _EACH_OR_ALL,
        ),
        ("a list", "name path", r"\{[^{}]*(?:,|\.\.)[^{}]*\}|[,;|]\s*/", _EACH),
        (
            "a list",
            "name",
            rf"^[\[(]?{_WORD}(?:(?:[,;] ?| or | \| ){_WORD})+[\])]?$|^[a-z/-]+(?:\|[a-z/-]+)+$",
            _EACH,
        ),
        (
            "a quotation",
            "name path",
            r"^['`\u2018\u201c\u201e].*['`\u2019\u201c\u201d]$",
            'remove the marks, or use plain quotes (")',
        ),
        ("text in the wrong encoding", "name path", r"\ufffd|\xc3[\xa0-\xbf]", "type it again"),
    )
]


def in_grants(rules: Iterable[Rule], catalog: Catalog) -> Iterator[RuleProblem]:
    for rule in rules:
        if not isinstance(rule, AnyGrant) or _PLAIN(rule.pattern):
            continue
        is_known = rule.kind == ADDRESS or rule.kind in catalog.objects
        if is_known and (found := _typo(catalog.type_of(rule.kind), rule.pattern)):
            yield RuleProblem(rule, *found, warning=True)


def warning_for(rules: Iterable[Rule], catalog: Catalog, *, plain: bool = False) -> str:
    """Returns the first warning about the grants of a change, or "". `plain` is for an admin."""
    for one in in_grants(rules, catalog):
        return f"{one.message}; {_FOR_ADMINS.get(one.fix, one.fix) if plain else one.fix}"
    return ""


def in_protections(catalog: Catalog, catalog_text: str) -> list[Problem]:
    """Warns of typos in protected patterns, which leave open what they should protect."""
    file = TomlFile(CATALOG, catalog_text)
    for kind, pattern in protections_of(catalog):
        if found := _typo(catalog.type_of(kind), pattern):
            fix = "list each value that is to be protected, or a parent of them"
            file.report(("objects", kind), found[0], fix, pattern)
    return [replace(problem, warning=True) for problem in file.problems]


def _typo(type_: ObjectType, pattern: str) -> tuple[str, str] | None:
    """Returns a message and a fix."""
    name, meant = quoted(pattern), _PLACEHOLDER.sub(USER, pattern)
    if USER in meant and type_.family == "address" and not type_.personal:
        message = f"{name} is read as plain text, since an address never follows from a user's id"
        return message, "grant each user their own address"
    if meant != pattern and type_.personal:
        return f"{name} is not how to write the caller's id", f"write {quoted(meant)}"
    if type_.family == "name" and pattern.lower() in ("true", "false") and not pattern.islower():
        return f"{name} does not match the boolean", f"write {pattern.lower()}"
    for what, families, search, fix in _LOOKS:
        if type_.family in families and search(pattern):
            fix = fix.replace("{wildcard}", _WILDCARDS[type_.family])
            return f"{name} looks like {what}, but is read as plain text", fix
    return None
