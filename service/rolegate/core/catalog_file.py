"""Reads catalog.toml, and reports all that is wrong with it at once."""

import re
import tomllib
from collections.abc import Callable, Collection
from typing import Any

from rolegate.core import limits, names
from rolegate.core.addresses import READ, WRITE, Access
from rolegate.core.catalog import TEMPLATE_VARIABLE, Catalog, Tool
from rolegate.core.errors import InvalidPolicy, Malformed, Problem, nearest
from rolegate.core.names import printable, quoted

CATALOG = "catalog.toml"

_SECTIONS = ("workspace_noun", "read_only", "permissions", "tools", "prompts", "resources")
_ENTRY_KEYS = ("requires", "public", "addresses")

_Path = tuple[str, ...]


def read_catalog(text: str) -> Catalog:
    """Raises InvalidPolicy."""
    return _Reader(text).catalog()


class _Reader:
    def __init__(self, text: str) -> None:
        self._lines = re.split(r"\r\n|\r|\n", text)
        self._problems: list[Problem] = []
        self._permissions: dict[str, str] = {}

    def catalog(self) -> Catalog:
        document = self._parse()
        self._known_keys((), document, _SECTIONS)
        for name, label in self._table(document, "permissions").items():
            self._valid(("permissions", name), names.name, name, "permission")
            self._permissions[name] = self._words(("permissions", name), label, "a label")
        noun = document.get("workspace_noun", "mailbox")
        catalog = Catalog(
            permissions=self._permissions,
            tools=self._entries(document, "tools"),
            prompts=self._entries(document, "prompts"),
            resources=self._entries(document, "resources"),
            read_only=frozenset(self._list(("read_only",), document.get("read_only", []))),
            workspace_noun=self._words(("workspace_noun",), noun, "workspace_noun"),
        )
        if not self._problems and not (catalog.tools or catalog.prompts or catalog.resources):
            self._report((), "the catalog has no tools", "add a [tools.NAME] table for each")
        if self._problems:
            raise InvalidPolicy(sorted(self._problems, key=lambda problem: problem.line))
        return catalog

    def _parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads("\n".join(self._lines))
        except (ValueError, RecursionError) as error:
            place = re.search(r" \(at line (\d+), column \d+\)", str(error))
            line = int(place[1]) if place else len(self._lines)
            message = f"not valid TOML: {printable(str(error), 200)}"
            text = printable(self._lines[line - 1], 200)
            raise InvalidPolicy([Problem(CATALOG, line, message, text)]) from None

    def _entries(self, document: dict[str, Any], section: str) -> dict[str, Tool]:
        entries = {}
        for name, entry in self._table(document, section).items():
            path = (section, name)
            if section == "resources":
                self._valid(path, _check_uri, name)
            else:
                self._valid(path, names.name, name, section[:-1])
            if not isinstance(entry, dict):
                self._report(path, f"{quoted(name)} is not a table", f"write [{section}.NAME]")
                continue
            self._known_keys(path, entry, _ENTRY_KEYS)
            entries[name] = Tool(name, self._requires(path, entry), self._bindings(path, entry))
        return entries

    def _requires(self, path: _Path, entry: dict[str, Any]) -> tuple[str, ...]:
        what = f"{path[0][:-1]} {quoted(path[1])}"
        public = entry.get("public", False)
        choose = 'give it either requires = ["PERMISSION"] or public = true'
        if not isinstance(public, bool):
            self._report((*path, "public"), f"{what}: public must be true or false, unquoted")
        elif public and "requires" in entry:
            self._report(path, f"{what} is public and also has requires", choose)
        elif not public and "requires" not in entry:
            self._report(path, f"{what} is not public and has no requires", choose)
        elif entry.get("requires") == []:
            self._report((*path, "requires"), f"{what} has an empty requires", choose)
        return self._list((*path, "requires"), entry.get("requires", []))

    def _bindings(self, path: _Path, entry: dict[str, Any]) -> tuple[tuple[str, Access], ...]:
        here = (*path, "addresses")
        example = 'write addresses = { from = "write" }'
        table = entry.get("addresses", {})
        if not isinstance(table, dict):
            self._report(here, "addresses is not a table", example)
            return ()
        for argument, access in table.items():
            self._valid(here, names.name, argument, "argument")
            if access not in (READ, WRITE):
                self._report(
                    here, f'access to {quoted(argument)} is not "read" or "write"', example
                )
            if path[0] == "resources" and argument not in TEMPLATE_VARIABLE.findall(path[1]):
                self._report(here, f"the URI has no variable {quoted(argument)}")
        return tuple(table.items())

    def _list(self, path: _Path, value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self._report(path, f"{path[-1]} is not a list of permissions", 'write ["PERMISSION"]')
            return ()
        for permission in value:
            if permission not in self._permissions:
                fix = _suggest(permission, self._permissions) or "add it to [permissions]"
                self._report(path, f"unknown permission {quoted(permission)}", fix)
        return tuple(dict.fromkeys(value))

    def _words(self, path: _Path, value: object, what: str) -> str:
        if not isinstance(value, str) or not value.strip():
            self._report(path, f"{what} must be some words in quotes")
            return ""
        self._valid(path, names.label, value, what)
        return value

    def _table(self, document: dict[str, Any], key: str) -> dict[str, Any]:
        value = document.get(key, {})
        if isinstance(value, dict):
            return value
        self._report((key,), f"{key} is not a table", f"write [{key}]")
        return {}

    def _known_keys(self, path: _Path, table: dict[str, Any], known: Collection[str]) -> None:
        for key in table:
            if key not in known:
                fix = _suggest(key, known) or f"the keys here are {', '.join(known)}"
                self._report((*path, key), f"unknown key {quoted(key)}", fix)

    def _valid(self, path: _Path, check: Callable[..., object], *arguments: str) -> None:
        try:
            check(*arguments)
        except Malformed as error:
            self._report(path, str(error))

    def _report(self, path: _Path, message: str, fix: str = "") -> None:
        line = self._locate(path)
        text = printable(self._lines[line - 1], 200) if line else ""
        self._problems.append(Problem(CATALOG, line, message, text, fix))

    def _locate(self, path: _Path) -> int:
        """tomllib keeps no positions, so look for each key in turn, below the one before."""
        found = 0
        for key in path:
            written = re.compile(rf"""^(?:[^#]*[\[.{{,])?\s*(["']?){re.escape(key)}\1\s*[\].=]""")
            below = range(max(found - 1, 0), len(self._lines))
            found = next((i + 1 for i in below if written.match(self._lines[i])), found)
        return found


def _suggest(word: str, known: Collection[str]) -> str:
    match = nearest(word, known)
    return f"did you mean {quoted(match)}?" if match else ""


def _check_uri(uri: str) -> None:
    if not uri or len(uri) > limits.URI or not uri.isprintable():
        raise Malformed(f"a resource's URI is 1 to {limits.URI:,} printable characters")
    variables = TEMPLATE_VARIABLE.findall(uri)
    crowded = any(len(TEMPLATE_VARIABLE.findall(part)) > 1 for part in re.split("[/?#]", uri))
    unread = re.search("[{}]", TEMPLATE_VARIABLE.sub("", uri))
    if unread or crowded or len(set(variables)) < len(variables):
        raise Malformed(
            f"{quoted(uri)} is not a simple template: "
            "each {variable} stands once, and no two in one path segment"
        )
